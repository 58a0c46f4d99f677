//! Handles runs whose process a driver starts. The driver is asked for the process, and later for its exit status.

use std::collections::{BTreeMap, BTreeSet};

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{self, Exit, Finish, Input, Phase, RunStatus, Witness};
use taskward_runtime::driver::{Boots, Detachment};
use taskward_runtime::error::StartError;
use taskward_runtime::naming;
use taskward_runtime::report::RunUse;
use taskward_supervisor::protocol::{ExternalProcess, Outcome, Request, RunId};

use super::Reconciler;
use crate::action::{Action, ExternalAction};

#[derive(Default)]
pub struct ExternalRuns {
    stages: BTreeMap<RunId, Stage>,
    /// Runs that may belong to an earlier boot. Their drivers keep their records until their ends are stored.
    pub unread: BTreeSet<RunId>,
}

/// What the driver is doing for a run. A run that is simply running has no stage.
enum Stage {
    Starting,
    /// The request for the supervisor. It is kept until it has taken effect, since the supervisor may die first.
    Started(Request),
    Concluding,
    Concluded(Finish),
}

impl ExternalRuns {
    /// An unread run may have finished the allocation's work, so none of its tasks starts while there is one.
    pub fn has_unread(&self, alloc: AllocId) -> bool {
        self.unread.iter().any(|run| run.task.group == naming::group(alloc))
    }

    /// Whether the allocation may have a process that is not yet known as its own.
    pub fn is_starting(&self, alloc: AllocId) -> bool {
        let group = naming::group(alloc);
        self.stages.iter().any(|(run, stage)| run.task.group == group && stage.is_starting())
    }
}

impl Stage {
    fn is_starting(&self) -> bool {
        matches!(self, Self::Starting | Self::Started(_))
    }
}

/// The status of a run whose driver has yet to conclude it.
fn status_before_conclusion(finish: Finish) -> RunStatus {
    /// If a program ends within this time its exec may have failed, and only its driver can say why.
    const BRIEF_NANOS: i64 = 1_000_000_000;
    let has_lasted = finish.process.is_some_and(|process| finish.time - process.started > BRIEF_NANOS);
    // Without an exit slot, only the driver may know of an OOM kill.
    match finish.outcome {
        lifecycle::Outcome::Exited(
            Exit::Code(1.., Witness::Slot)
            | Exit::Signal(_, Witness::Slot)
            | Exit::OutOfMemory(Witness::Slot),
        ) if has_lasted => RunStatus::Died(finish),
        _ => RunStatus::Emptying(finish),
    }
}

impl Reconciler {
    pub(super) fn is_external(&self, id: AllocId, task: &TaskName) -> bool {
        let task = self.alloc(id).and_then(|alloc| alloc.task(task));
        // The placeholder for a lost job names no driver.
        task.map(|task| task.driver.name())
            .is_some_and(|name| !name.is_empty() && !self.settings.forked_drivers.contains(name))
    }

    fn ask_driver(&mut self, run: &RunId, action: ExternalAction) {
        self.actions.push(Action::External(run.clone(), action));
    }

    /// Has the driver start the process of a run that the supervisor has reserved.
    pub(super) fn start_external(&mut self, id: AllocId, task: &TaskName, run: &RunId) {
        let Some(state) = self.alloc(id).and_then(|alloc| alloc.state.tasks.get(task)) else { return };
        // After a crash the supervisor may be ahead of the store.
        let is_ahead = state.run < run.number && !state.is_dead();
        match self.external.stages.get(run) {
            Some(Stage::Started(request)) => self.send(request.clone()),
            Some(_) => {}
            None => {
                self.external.stages.insert(run.clone(), Stage::Starting);
                let is_wanted = is_ahead || self.is_starting(id, task, run.number);
                self.ask_driver(run, ExternalAction::Start { is_wanted });
            }
        }
    }

    pub(super) fn on_external_started(
        &mut self,
        run: RunId,
        result: Result<Option<ExternalProcess>, StartError>,
    ) {
        let Some(stage @ Stage::Starting) = self.external.stages.get_mut(&run) else { return };
        let request = match result {
            Ok(Some(process)) => Request::Attach(run, process),
            Ok(None) => Request::Abandon(run, Outcome::NeverRan),
            Err(error) if error.is_retryable() => Request::Abandon(run, Outcome::Hindered(error.to_string())),
            Err(error) => Request::Abandon(run, Outcome::Failed(error.to_string())),
        };
        *stage = Stage::Started(request.clone());
        self.send(request);
    }

    /// Ends a run that the supervisor cannot watch. The driver is then asked how it ended.
    pub(super) fn on_external_ended(&mut self, run: RunId) {
        if self.supervisor.runs.contains(&run) && !self.external.stages.contains_key(&run) {
            self.send(Request::Abandon(run, Outcome::Unknown("its driver did not say how it ended".into())));
        }
    }

    /// Returns the status to give to the lifecycle. An exit is held back until the driver has completed it.
    pub(super) fn review_external(
        &mut self,
        id: AllocId,
        task: &TaskName,
        run: &RunId,
        status: RunStatus,
    ) -> RunStatus {
        if status == RunStatus::Starting {
            return status;
        }
        if self.external.stages.get(run).is_some_and(Stage::is_starting) {
            self.external.stages.remove(run);
            self.ask_driver(run, ExternalAction::Cancel);
            self.rescan_ports(id);
        }
        if status != RunStatus::Absent {
            self.ask_driver(run, ExternalAction::Track);
        }
        let finish = match status {
            RunStatus::Ended(finish) => finish,
            RunStatus::Emptying(finish) => return status_before_conclusion(finish),
            other => return other,
        };
        let state = self.alloc(id).and_then(|alloc| alloc.state.tasks.get(task));
        let is_current = state.is_some_and(|state| state.run == run.number && state.has_open_run());
        // The agent that saw the reboot may have died before it had asked the driver.
        let is_of_earlier_boot = state
            .is_some_and(|state| matches!(&state.phase, Phase::Ending(ending) if ending.is_of_earlier_boot));
        match self.external.stages.get(run) {
            Some(Stage::Concluded(finish)) => RunStatus::Ended(finish.clone()),
            _ if !is_current => RunStatus::Ended(finish),
            Some(_) => status_before_conclusion(finish),
            None => {
                let is_wanted = self.alloc(id).is_some_and(|alloc| !alloc.is_stopping());
                self.external.unread.extend(is_of_earlier_boot.then(|| run.clone()));
                let boots = if self.external.unread.contains(run) { Boots::Any } else { Boots::This };
                self.external.stages.insert(run.clone(), Stage::Concluding);
                self.ask_driver(run, ExternalAction::Conclude { finish: finish.clone(), boots, is_wanted });
                status_before_conclusion(finish)
            }
        }
    }

    pub(super) fn on_external_concluded(&mut self, run: &RunId, finish: Finish) {
        if let (Some(stage), Some((id, task))) =
            (self.external.stages.get_mut(run), naming::parse_task(&run.task))
        {
            *stage = Stage::Concluded(finish.clone());
            self.step(id, Input::Run(task, run.number, RunStatus::Ended(finish)));
        }
    }

    pub(super) fn hurry(&mut self, run: &RunId) {
        if self.external.stages.contains_key(run) {
            self.ask_driver(run, ExternalAction::Hurry);
        }
    }

    /// An allocation that is being stopped waits less long for an exit that only the driver knows.
    pub(super) fn hurry_external(&mut self, id: AllocId) {
        let tasks = self
            .alloc(id)
            .filter(|alloc| alloc.is_stopping())
            .into_iter()
            .flat_map(|alloc| &alloc.state.tasks);
        let ending = tasks.filter(|(_, task)| matches!(task.phase, Phase::Ending(_)));
        let runs: Vec<RunId> = ending.map(|(name, task)| naming::run(id, name, task.run)).collect();
        runs.iter().for_each(|run| self.hurry(run));
    }

    /// Adds to the supervisor's runs those that it has lost, and whose end the driver may still know.
    pub(super) fn add_unconcluded_runs(&mut self, id: AllocId, runs: &mut Vec<(TaskName, u32, RunStatus)>) {
        for (task, number) in self.open_external_runs(id) {
            let is_lost = runs.iter().all(|(name, run, _)| (name, *run) != (&task, number));
            if let Some(finish) = self.unconcluded(id, &task).filter(|_| is_lost) {
                let run = naming::run(id, &task, number);
                self.external.unread.insert(run.clone());
                let status = self.review_external(id, &task, &run, RunStatus::Ended(finish));
                runs.push((task, number, status));
            }
        }
    }

    /// Asks the driver to resume the output of a run that nothing is relaying.
    pub(super) fn recover_output(&mut self, run: &RunId, detachment: Detachment) {
        self.ask_driver(run, ExternalAction::Recover(detachment));
        if !self.supervisor.runs.contains(run) && detachment != Detachment::Reboot {
            self.ask_driver(run, ExternalAction::Release);
        }
    }

    pub(super) fn release_external(&mut self, run: &RunId) {
        let Some((id, _)) = naming::parse_task(&run.task).filter(|(id, task)| self.is_external(*id, task))
        else {
            return;
        };
        if self.external.stages.remove(run).is_some() {
            self.ask_driver(run, ExternalAction::Cancel);
        }
        self.ask_driver(run, ExternalAction::Release);
        if self.external.unread.remove(run) {
            self.step(id, Input::Tick);
        }
    }

    pub(super) fn use_of(&self, run: &RunId, is_of_this_boot: bool) -> RunUse {
        if !is_of_this_boot {
            return if self.external.unread.contains(run) { RunUse::Needed } else { RunUse::Over };
        }
        let task =
            naming::parse_task(&run.task).and_then(|(id, task)| self.alloc(id)?.state.tasks.get(&task));
        match task.filter(|task| task.run >= run.number) {
            _ if !self.supervisor.is_connected || self.supervisor.runs.contains(run) => RunUse::Needed,
            Some(task) if task.run == run.number && task.has_open_run() => RunUse::Needed,
            Some(_) => RunUse::Over,
            None => RunUse::Unknown,
        }
    }
}
