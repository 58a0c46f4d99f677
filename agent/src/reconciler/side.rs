//! An allocation's side work: its supplies, services, checks and scripts.
//!
//! What should be under way follows from its state after each step, and dropping a handle ends the
//! work. So nothing here outlives its task, and a new agent needs no record to take it up.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::Script;
use taskward_model::job::service::{Service, Status};
use taskward_model::lifecycle::{Alloc, Input, Phase, StopCause};
use taskward_model::time::Span;
use taskward_nomad::messages::calls::CheckResult;
use tokio::sync::watch;

use super::Reconciler;
use crate::blocking::AbortOnDrop;
use crate::drivers::TaskContext;
use crate::services::checks::{self, CheckOutcome, CheckSpec};
use crate::services::{self, Registration};
use crate::supplies::{HookRunner, HookState, States, revocation};
use crate::{exec, naming};

#[derive(Default)]
pub(super) struct SideWork {
    monitors: HashMap<TaskName, HookRunner>,
    checks: BTreeMap<String, Followed>,
    /// One of each at a time: a later change replaces it.
    scripts: HashMap<(TaskName, Vec<String>), AbortOnDrop>,
    /// Some service that should be there is not registered.
    is_short: bool,
    /// Why, as far as has been told.
    problems: Vec<(TaskName, String)>,
}

struct Followed {
    spec: CheckSpec,
    outcome: Option<CheckOutcome>,
    _task: AbortOnDrop,
}

impl Reconciler {
    pub(super) fn tend_side_work(&mut self, id: AllocId) {
        let Some(alloc) = self.alloc(id) else { return };
        let Some(group) = alloc.group() else { return };
        let has_services = !group.services.is_empty();
        let is_supplied =
            |name: &TaskName| group.tasks.get(name).is_some_and(|task| task.hooks().next().is_some());
        let running = alloc.state.tasks.iter().filter(|(name, task)| task.is_running() && is_supplied(name));
        let adopted = running.filter(|(name, _)| !self.allocs[&id].side.monitors.contains_key(name));
        let adopted: Vec<TaskContext> =
            adopted.filter_map(|(name, task)| self.context(id, name, task.run)).collect();
        for (name, _) in alloc.state.tasks.iter().filter(|(name, task)| task.is_dead() && is_supplied(name)) {
            revocation::queue(&self.host.layout, &HookState::new(&self.host.layout, &naming::task(id, name)));
        }

        let Some(entry) = self.allocs.get_mut(&id) else { return };
        let tasks = &entry.alloc.state.tasks;
        entry
            .side
            .monitors
            .extend(adopted.into_iter().map(|context| (context.name.clone(), HookRunner::start(context))));
        entry.side.monitors.retain(|name, _| tasks.get(name).is_some_and(|task| !task.is_dead()));
        entry.side.scripts.retain(|(name, _), _| tasks.get(name).is_some_and(|task| task.is_running()));
        if has_services || self.host.catalog.borrow().contains_key(&id) {
            self.tend_services(id);
        }
    }

    /// For a run that is about to start.
    pub fn hook_id(&mut self, context: TaskContext) -> Option<watch::Receiver<States>> {
        let id = context.alloc.state.id;
        let is_starting = self.is_starting(id, &context.name, context.run);
        let monitors = &mut self.allocs.get_mut(&id).filter(|_| is_starting)?.side.monitors;
        Some(
            monitors
                .entry(context.name.clone())
                .or_insert_with(|| HookRunner::start(context.clone()))
                .serve(context),
        )
    }

    fn tend_services(&mut self, id: AllocId) {
        let Some((alloc, group)) = self.alloc(id).and_then(|alloc| Some((alloc, alloc.group()?))) else {
            return;
        };
        let (mut registrations, mut problems) = (Vec::new(), Vec::new());
        let due = |service: &&Service| services::is_due(alloc, service);
        for service in group.services.iter().filter(due) {
            let Some(context) =
                service.owner.iter().chain(group.tasks.keys()).find_map(|task| self.context(id, task, 0))
            else {
                continue;
            };
            match services::register(&context, service) {
                Ok(registration) => registrations.push(registration),
                Err(problem) => {
                    problems.push((context.name, format!("It is not registered, because {problem}")))
                }
            }
        }
        let is_short = !problems.is_empty() || !group.lasting_services().all(|service| due(&service));
        let specs: Vec<CheckSpec> =
            registrations.iter().flat_map(|registration| specs(alloc, registration)).collect();
        self.host.catalog.send_if_modified(|catalog| match registrations.is_empty() {
            true => catalog.remove(&id).is_some(),
            false => catalog.insert(id, registrations.clone()).is_none_or(|before| before != registrations),
        });

        let Some(side) = self.allocs.get_mut(&id).map(|entry| &mut entry.side) else { return };
        side.checks.retain(|_, followed| specs.contains(&followed.spec));
        for spec in specs {
            side.checks.entry(spec.target.id.clone()).or_insert_with(|| {
                let follow = checks::follow(Arc::clone(&self.host), self.handle.clone(), id, spec.clone());
                Followed { spec, outcome: None, _task: AbortOnDrop::spawn(follow) }
            });
        }
        side.is_short = is_short;
        if std::mem::replace(&mut side.problems, problems.clone()) != problems {
            problems.into_iter().for_each(|(task, text)| self.step(id, Input::Notice(task, text)));
        }
        self.judge_checks(id);
    }

    pub fn checked(&mut self, id: AllocId, check: &str, outcome: Option<CheckOutcome>) {
        if let Some(followed) = self.allocs.get_mut(&id).and_then(|entry| entry.side.checks.get_mut(check)) {
            followed.outcome = outcome;
            self.judge_checks(id);
        }
    }

    fn judge_checks(&mut self, id: AllocId) {
        let Some(entry) = self.allocs.get(&id) else { return };
        let passes = |followed: &Followed| {
            followed.outcome.as_ref().map_or(Status::Critical, |outcome| outcome.status)
                <= followed.spec.target.check.tolerates
        };
        let pass = !entry.side.is_short && entry.side.checks.values().all(passes);
        if pass != entry.alloc.state.passing.is_some() {
            self.step(id, Input::Checked(pass));
        }
    }

    pub fn check_results(&self, id: AllocId) -> BTreeMap<String, CheckResult> {
        let Some(entry) = self.allocs.get(&id) else { return BTreeMap::new() };
        let result = |(id, Followed { spec, outcome, .. }): (&String, &Followed)| {
            let (check, status) = (&spec.target.check, outcome.as_ref().map(|outcome| outcome.status));
            let result = CheckResult {
                id: id.clone(),
                mode: if check.tolerates == Status::Critical { "readiness" } else { "healthiness" }.into(),
                status: status
                    .map_or("pending", |status| if status == Status::Passing { "success" } else { "failure" })
                    .into(),
                output: outcome.as_ref().map(|outcome| outcome.output.clone()).unwrap_or_default(),
                timestamp: outcome.as_ref().map_or(0, |outcome| outcome.time / 1_000_000_000),
                group: entry.alloc.name(),
                task: check.task.as_ref().map(TaskName::to_string).unwrap_or_default(),
                service: spec.service.clone(),
                check: spec.target.name.clone(),
            };
            (id.clone(), result)
        };
        entry.side.checks.iter().map(result).collect()
    }

    pub(super) fn run_script(&mut self, id: AllocId, task: TaskName, script: Script) {
        let (Some(context), Some(entry)) = (self.running_task(id, &task), self.allocs.get_mut(&id)) else {
            return;
        };
        let key = (task.clone(), script.command.clone());
        let work = async move {
            let command = script
                .command
                .iter()
                .map(|word| context.environment(&context.host.node()).expand(word))
                .collect();
            let ran = tokio::time::timeout(
                script.timeout,
                exec::script::run(&context.reconciler, id, &task, command),
            )
            .await;
            // Not its output, which may show what the template holds.
            let failure = match ran {
                Ok(Ok((0, _))) => {
                    return context.tell(Input::Notice(task, "Its change script has run".into())).await;
                }
                Ok(Ok((code, _))) => format!("exited with {code}"),
                Ok(Err(error)) => format!("failed: {error}"),
                Err(_) => format!("took longer than {}", Span(script.timeout)),
            };
            context
                .tell(match script.fail_on_error {
                    true => Input::StopRun(
                        task,
                        context.run,
                        StopCause::FailedScript,
                        format!("its change script {failure}"),
                    ),
                    false => Input::Notice(task, format!("Its change script {failure}")),
                })
                .await;
        };
        entry.side.scripts.insert(key, AbortOnDrop::spawn(work));
    }
}

fn specs<'a>(alloc: &'a Alloc, registration: &'a Registration) -> impl Iterator<Item = CheckSpec> + 'a {
    registration.checks.iter().map(|target| {
        let tasks = alloc
            .state
            .tasks
            .iter()
            .filter(|(name, _)| target.check.task.as_ref().is_none_or(|task| task == *name));
        let runs = tasks
            .filter(|(_, task)| task.phase == Phase::Running)
            .map(|(name, task)| (name.clone(), task.run));
        let service = &registration.service;
        CheckSpec {
            target: target.clone(),
            provider: service.provider,
            service: service.name.clone(),
            runs: runs.collect(),
        }
    })
}
