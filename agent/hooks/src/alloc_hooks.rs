//! All that runs beside one allocation's tasks: their hooks, and its services, checks and change scripts.
//!
//! What should be running follows from the allocation's state, and dropping a handle ends the work. So nothing here
//! outlives its task, and a new agent needs no record to resume it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use taskward_model::ids::TaskName;
use taskward_model::job::service::{Provider, Status};
use taskward_model::job::{Hook, Script};
use taskward_model::lifecycle::{Alloc, Input, Phase, StopCause};
use taskward_model::time::Span;
use taskward_nomad::messages::calls::CheckResult;
use taskward_runtime::blocking::AbortOnDrop;
use taskward_runtime::context::TaskContext;
use taskward_runtime::crashes::{Subject, on_behalf_of};
use taskward_runtime::driver::Drivers;
use taskward_runtime::error::StartError;
use taskward_runtime::report::Reporter;
use tokio::sync::watch;

use crate::script;
use crate::services::checks::{self, CheckContext, CheckOutcome, CheckSpec};
use crate::services::due::DueServices;
use crate::services::failing::FailingCheck;
use crate::services::{self, Registration, Services};
use crate::task_hooks::{HookRunner, Sources};

const MAX_RECORDED_CHECKS: usize = 32;

#[derive(Default)]
pub struct AllocHooks {
    runners: HashMap<TaskName, HookRunner>,
    services: DueServices,
    checks: BTreeMap<String, RunningCheck>,
    /// The runs of the running tasks. It is set once the allocation has had a service.
    running: Option<watch::Sender<Vec<(TaskName, u32)>>>,
    /// The running change scripts. A later change replaces a script that is still running.
    scripts: HashMap<(TaskName, Vec<String>), AbortOnDrop>,
    /// The reasons, already reported, why some services are not registered.
    problems: Vec<(TaskName, String)>,
}

struct RunningCheck {
    spec: CheckSpec,
    outcome: watch::Receiver<Option<CheckOutcome>>,
    _task: AbortOnDrop,
}

impl AllocHooks {
    pub fn is_empty(&self) -> bool {
        self.runners.is_empty()
            && self.services.is_empty()
            && self.checks.is_empty()
            && self.scripts.is_empty()
            && self.problems.is_empty()
    }

    /// The task's hooks, which are started if they are not running yet.
    pub fn runner(&mut self, sources: &Arc<Sources>, context: &TaskContext) -> &HookRunner {
        self.runners
            .entry(context.name.clone())
            .or_insert_with(|| HookRunner::start(sources, context.clone()))
    }

    /// Resumes the hooks of tasks that an earlier agent started, and ends those of dead tasks.
    pub fn update_tasks(&mut self, alloc: &Alloc, sources: &Arc<Sources>, drivers: &Drivers) {
        let tasks = &alloc.state.tasks;
        for name in tasks.keys().filter(|name| has_hooks(alloc, name)) {
            if !self.runners.contains_key(name)
                && let Some(context) = drivers.running_context(alloc, name)
            {
                self.runner(sources, &context).serve(context);
            }
        }
        self.runners.retain(|name, _| tasks.get(name).is_some_and(|task| !task.is_dead()));
        self.scripts.retain(|(name, _), _| tasks.get(name).is_some_and(|task| task.is_running()));
    }

    /// Brings the catalog and the checks up to date, and returns the resulting inputs for the lifecycle.
    pub fn update_services(
        &mut self,
        alloc: &Alloc,
        registry: &Arc<Services>,
        drivers: &Drivers,
        reporter: &Reporter,
    ) -> Vec<Input> {
        let runs = alloc.state.tasks.iter().filter(|(_, task)| task.phase == Phase::Running);
        let runs: Vec<_> = runs.map(|(name, task)| (name.clone(), task.run)).collect();
        let running = self.running.get_or_insert_default().clone();
        let have_runs_changed = running.send_replace(runs) != *running.borrow();
        if self.services.update(alloc, &registry.host.node(), drivers) || have_runs_changed {
            let registrations: Vec<_> = self.services.registrations().cloned().collect();
            registry.set(alloc.state.id, &registrations);
            let shared = Arc::new(alloc.without_tasks());
            let (mut before, oldest) = (std::mem::take(&mut self.checks), oldest_main_task(alloc));
            for spec in registrations.iter().flat_map(|registration| specs(alloc, registration, oldest)) {
                let id = spec.target.id.clone();
                let check = before.remove(&id).filter(|check| check.spec == spec).unwrap_or_else(|| {
                    let (sender, outcome) = watch::channel(None);
                    let context = CheckContext {
                        alloc: Arc::clone(&shared),
                        is_recorded: self.checks.len() < MAX_RECORDED_CHECKS,
                        reporter: reporter.clone(),
                        drivers: drivers.clone(),
                        task: spec
                            .target
                            .check
                            .task
                            .as_ref()
                            .and_then(|task| drivers.running_context(alloc, task))
                            .map(Box::new),
                        running: running.subscribe(),
                        outcome: sender,
                    };
                    let (registry, followed) = (Arc::clone(registry), spec.clone());
                    let follow = Box::pin(async move { checks::follow(&registry, context, followed).await });
                    RunningCheck {
                        spec,
                        outcome,
                        _task: AbortOnDrop::spawn(on_behalf_of(Subject::of(alloc), follow)),
                    }
                });
                self.checks.insert(id, check);
            }
        }

        let problems = self.services.problems();
        let mut lasting = alloc.group().into_iter().flat_map(|group| group.lasting_services());
        let pass = problems.is_empty()
            && lasting.all(|service| services::is_due(alloc, service))
            && self.checks.values().all(RunningCheck::passes);
        let mut inputs = Vec::new();
        if std::mem::replace(&mut self.problems, problems.clone()) != problems {
            inputs.extend(problems.into_iter().map(|(task, text)| Input::Notice(task, text)));
        }
        inputs.extend((pass != alloc.state.passing.is_some()).then_some(Input::Checked(pass)));
        inputs
    }

    pub fn check_results(&self, alloc: &Alloc, only: Option<Provider>) -> BTreeMap<String, CheckResult> {
        let result = |(id, RunningCheck { spec, outcome, .. }): (&String, &RunningCheck)| {
            let outcome = outcome.borrow();
            let (check, status) = (&spec.target.check, outcome.as_ref().map(|outcome| outcome.status));
            let result = CheckResult {
                id: id.clone(),
                mode: if check.tolerates == Status::Critical { "readiness" } else { "healthiness" }.into(),
                status: status
                    .map_or("pending", |status| if status == Status::Passing { "success" } else { "failure" })
                    .into(),
                status_code: outcome.as_ref().map_or(0, |outcome| outcome.status_code),
                output: outcome.as_ref().map(|outcome| outcome.output.clone()).unwrap_or_default(),
                timestamp: outcome.as_ref().map_or(0, |outcome| outcome.time / 1_000_000_000),
                group: alloc.name(),
                task: check.task.as_ref().map(TaskName::to_string).unwrap_or_default(),
                service: spec.service.clone(),
                check: spec.target.name.clone(),
            };
            (id.clone(), result)
        };
        self.checks
            .iter()
            .filter(|(_, check)| only.is_none_or(|only| only == check.spec.provider))
            .map(result)
            .collect()
    }

    pub fn failing_checks(&self) -> Vec<FailingCheck> {
        self.checks
            .values()
            .filter_map(|check| FailingCheck::new(&check.spec, check.outcome.borrow().as_ref()?))
            .collect()
    }

    pub fn run_script(&mut self, drivers: Drivers, context: TaskContext, script: Script) {
        let key = (context.name.clone(), script.command.clone());
        self.scripts.insert(key, AbortOnDrop::spawn(change_script(drivers, context, script)));
    }
}

impl RunningCheck {
    fn passes(&self) -> bool {
        let status = self.outcome.borrow().as_ref().map_or(Status::Critical, |outcome| outcome.status);
        status <= self.spec.target.check.tolerates
    }
}

pub fn has_hooks(alloc: &Alloc, task: &TaskName) -> bool {
    alloc.task(task).is_some_and(|task| task.hooks().next().is_some())
}

async fn change_script(drivers: Drivers, context: TaskContext, script: Script) {
    let (task, node) = (context.name.clone(), context.host.node());
    let (command, expanded) = {
        let environment = context.environment(&node);
        let command: Vec<_> = script.command.iter().map(|word| environment.expand(word)).collect();
        (command, environment.check_expansion())
    };
    let result = match expanded {
        Ok(()) => script::run(&drivers, &context, &command, script.timeout).await,
        Err(error) => Err(StartError::from(error).into()),
    };
    // The event omits the script's output, which may reveal the template's contents.
    let failure = match result {
        Ok(Some((0, _))) => {
            return context.tell(Input::Notice(task, "Its change script has run".into())).await;
        }
        Ok(Some((code, _))) => format!("exited with {code}"),
        Ok(None) => format!("took longer than {}", Span(script.timeout)),
        Err(error) => format!("failed: {error}"),
    };
    let input = match script.fail_on_error {
        true => {
            Input::StopRun(task, context.run, StopCause::FailedScript, format!("its change script {failure}"))
        }
        false => Input::Notice(task, format!("Its change script {failure}")),
    };
    context.tell(input).await;
}

/// The running main task that has been up longest.
fn oldest_main_task(alloc: &Alloc) -> Option<&TaskName> {
    let is_main = |name| alloc.task(name).is_some_and(|task| task.hook == Hook::Main);
    let running =
        alloc.state.tasks.iter().filter(|&(name, task)| task.phase == Phase::Running && is_main(name));
    running.min_by_key(|(_, task)| task.since.instant).map(|(name, _)| name)
}

fn specs(
    alloc: &Alloc,
    registration: &Registration,
    oldest: Option<&TaskName>,
) -> impl Iterator<Item = CheckSpec> {
    registration.checks.iter().map(move |target| {
        let task =
            target.check.task.as_ref().or(oldest).and_then(|name| alloc.state.tasks.get_key_value(name));
        let run = task
            .filter(|(_, task)| task.phase == Phase::Running)
            .map(|(name, task)| (name.clone(), task.run));
        let service = &registration.service;
        CheckSpec { target: target.clone(), provider: service.provider, service: service.name.clone(), run }
    })
}
