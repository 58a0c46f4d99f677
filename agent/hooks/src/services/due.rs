//! The registrations that are due for one allocation.
//!
//! Interpolating a service takes as long as its task's environment is large, and every step of the allocation asks for
//! them. So they are made again only when something that they depend on has changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use taskward_model::environment::{Environment, Node};
use taskward_model::ids::TaskName;
use taskward_model::job::service::Service;
use taskward_model::lifecycle::{Alloc, HookOutputs};
use taskward_model::ports::Port;
use taskward_runtime::driver::Drivers;

use super::{Registration, is_due, register};

/// The services of each task, and those of the group under `None`.
#[derive(Default)]
pub struct DueServices(BTreeMap<Option<TaskName>, Registered>);

struct Registered {
    inputs: Inputs,
    /// The task that hears of problems.
    task: TaskName,
    results: Vec<Result<Arc<Registration>, String>>,
}

/// What a registration depends on.
#[derive(PartialEq)]
struct Inputs {
    node: SameNode,
    version: u64,
    is_canary: bool,
    run: u32,
    ports: Vec<Port>,
    hook_outputs: HookOutputs,
}

/// Compares by address, since the node's facts are replaced as a whole.
struct SameNode(Arc<Node>);

impl PartialEq for SameNode {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl DueServices {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether anything has been made again or removed.
    pub fn update(&mut self, alloc: &Alloc, node: &Arc<Node>, drivers: &Drivers) -> bool {
        let (mut before, mut has_changed) = (std::mem::take(&mut self.0), false);
        let services = alloc.group().map_or(&[][..], |group| &group.services);
        for services in
            services.chunk_by(|a, b| a.owner == b.owner).filter(|services| is_due(alloc, &services[0]))
        {
            let owner = &services[0].owner;
            let name = owner.as_ref().or(alloc.state.tasks.keys().next());
            let Some((name, task)) = name.and_then(|name| alloc.state.tasks.get_key_value(name)) else {
                continue;
            };
            let inputs = Inputs {
                node: SameNode(Arc::clone(node)),
                version: alloc.state.version,
                is_canary: alloc.is_canary(),
                run: task.run,
                ports: alloc.state.ports.clone(),
                hook_outputs: task.hook_outputs.clone(),
            };
            let registered = before.remove(owner).filter(|last| last.inputs == inputs).or_else(|| {
                has_changed = true;
                let context = drivers.context(alloc, name, task.run)?;
                let environment = match owner {
                    Some(_) => context.environment(node),
                    None => Environment::of_group(alloc, node, context.address()),
                };
                let register = |service: &Service| register(&context, &environment, service).map(Arc::new);
                Some(Registered {
                    inputs,
                    task: name.clone(),
                    results: services.iter().map(register).collect(),
                })
            });
            self.0.extend(registered.map(|registered| (owner.clone(), registered)));
        }
        has_changed || !before.is_empty()
    }

    pub fn registrations(&self) -> impl Iterator<Item = &Arc<Registration>> {
        self.0.values().flat_map(|registered| registered.results.iter().flatten())
    }

    /// Why some services cannot be registered, each with the task that is to be told.
    pub fn problems(&self) -> Vec<(TaskName, String)> {
        let results = self.0.values().flat_map(|it| it.results.iter().map(move |result| (&it.task, result)));
        let problems = results.filter_map(|(task, result)| Some((task, result.as_ref().err()?)));
        problems
            .map(|(task, problem)| (task.clone(), format!("It is not registered, because {problem}")))
            .collect()
    }
}
