//! What a container needs beyond other runs: a start by the Engine, and the Engine's word on its end.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::DriverName;
use taskward_model::lifecycle::{Effect, Finish, Input, Phase, RunStatus};
use taskward_supervisor::protocol::{Name, Request, RunId};
use tokio::sync::{oneshot, watch};

use super::{Done, Reconciler};
use crate::drivers::docker::{self, Boots, Detachment};
use crate::naming;

#[derive(Default)]
pub struct Containers {
    errands: HashMap<RunId, Errand>,
    /// Runs that may be of an earlier boot, whose containers stay until their ends are stored.
    pub unread: BTreeSet<RunId>,
}

/// Work with the Engine for one run.
struct Errand {
    stage: Stage,
    /// False once the run is being stopped.
    wanted: watch::Sender<bool>,
    /// Dropping it ends the work.
    _keep: oneshot::Sender<()>,
}

enum Stage {
    Booting,
    /// Kept until the supervisor has acted on it, since that one may die first.
    Booted(Request),
    Concluding,
    Concluded(Finish),
}

impl Containers {
    pub fn unwant(&self, run: &RunId) {
        self.errands.get(run).inspect(|errand| _ = errand.wanted.send_replace(false));
    }

    /// Such a run may have finished the allocation's work, so none of its tasks starts meanwhile.
    pub fn has_unread(&self, alloc: AllocId) -> bool {
        self.unread.iter().any(|run| run.task.group == naming::group(alloc))
    }

    /// Whether the allocation may have a container that is not yet known as its own.
    pub fn is_booting(&self, alloc: AllocId) -> bool {
        let group = naming::group(alloc);
        self.errands.iter().any(|(run, errand)| {
            run.task.group == group && matches!(errand.stage, Stage::Booting | Stage::Booted(_))
        })
    }
}

impl Reconciler {
    pub(super) fn is_container(&self, id: AllocId, task: &TaskName) -> bool {
        self.alloc(id)
            .and_then(|alloc| alloc.task(task))
            .is_some_and(|task| task.driver.name() == DriverName::Docker)
    }

    /// The phase of the task whose current run this is.
    fn phase_of(&self, id: AllocId, task: &TaskName, run: &RunId) -> Option<&Phase> {
        let state = self.alloc(id)?.state.tasks.get(task)?;
        (state.run == run.number && state.has_open_run()).then_some(&state.phase)
    }

    fn begin_errand<F>(
        &mut self,
        run: &RunId,
        stage: Stage,
        is_wanted: bool,
        work: impl FnOnce(watch::Receiver<bool>) -> F,
    ) where
        F: Future<Output = Done> + Send + 'static,
    {
        let ((wanted, wishes), (_keep, called_off)) = (watch::channel(is_wanted), oneshot::channel());
        self.containers.errands.insert(run.clone(), Errand { stage, wanted, _keep });
        let work = work(wishes);
        self.work.spawn(async move {
            tokio::select! {
                done = work => done,
                _ = called_off => Done::CalledOff,
            }
        });
    }

    /// The supervisor waits to be told of the run's container.
    pub(super) fn boot(&mut self, id: AllocId, task: &TaskName, run: &RunId) {
        match (
            self.containers.errands.get(run).map(|errand| &errand.stage),
            self.context(id, task, run.number),
        ) {
            (Some(Stage::Booted(request)), _) => self.send(request.clone()),
            (None, Some(context)) => {
                // After a crash the supervisor may be ahead of the store.
                let is_ahead = self
                    .alloc(id)
                    .and_then(|alloc| alloc.state.tasks.get(task))
                    .is_some_and(|state| state.run < run.number && !state.is_dead());
                let is_wanted = is_ahead || self.is_starting(id, task, run.number);
                self.begin_errand(run, Stage::Booting, is_wanted, |wanted| async move {
                    Done::Booted(context.id(), docker::boot(&context, wanted).await)
                });
            }
            _ => {}
        }
    }

    pub(super) fn on_booted(&mut self, run: &RunId, request: Request) {
        if let Some(errand) =
            self.containers.errands.get_mut(run).filter(|errand| matches!(errand.stage, Stage::Booting))
        {
            errand.stage = Stage::Booted(request.clone());
            self.send(request);
        }
    }

    /// What the lifecycle is to hear of a container's run. An end is held back until the Engine has had its say.
    pub(super) fn review_container(
        &mut self,
        id: AllocId,
        task: &TaskName,
        run: &RunId,
        status: RunStatus,
    ) -> RunStatus {
        if status == RunStatus::Starting {
            return status;
        }
        let was_booting = |errand: &Errand| matches!(errand.stage, Stage::Booting | Stage::Booted(_));
        if self.containers.errands.get(run).is_some_and(was_booting) {
            self.containers.errands.remove(run);
            self.look_afresh(id);
        }
        if status != RunStatus::Absent {
            self.watch_container(run);
        }
        let RunStatus::Ended(finish) = status else { return status };
        match (self.containers.errands.get(run).map(|errand| &errand.stage), self.phase_of(id, task, run)) {
            (Some(Stage::Concluded(finish)), _) => RunStatus::Ended(finish.clone()),
            (_, None) => RunStatus::Ended(finish),
            (Some(_), _) => RunStatus::Emptying(finish),
            (None, Some(_)) => {
                let is_wanted = self.alloc(id).is_some_and(|alloc| !alloc.is_stopping());
                let (host, name, known) = (Arc::clone(&self.host), run.clone(), finish.clone());
                let boots = if self.containers.unread.contains(run) { Boots::Any } else { Boots::This };
                self.begin_errand(run, Stage::Concluding, is_wanted, |wanted| async move {
                    let finish = docker::conclude(&host, &name, boots, known, wanted).await;
                    Done::Concluded(name, finish)
                });
                RunStatus::Emptying(finish)
            }
        }
    }

    pub(super) fn on_concluded(&mut self, run: &RunId, finish: Finish) {
        if let (Some(errand), Some((id, task))) =
            (self.containers.errands.get_mut(run), naming::parse_task(&run.task))
        {
            errand.stage = Stage::Concluded(finish.clone());
            self.step(id, Input::Run(task, run.number, RunStatus::Ended(finish)));
        }
    }

    /// An allocation that is being stopped waits less long for an exit that only the Engine knows.
    pub(super) fn hurry_containers(&self, id: AllocId) {
        let tasks = self
            .alloc(id)
            .filter(|alloc| alloc.is_stopping())
            .into_iter()
            .flat_map(|alloc| &alloc.state.tasks);
        for (name, task) in tasks.filter(|(_, task)| matches!(task.phase, Phase::Ending(_))) {
            self.containers.unwant(&naming::run(id, name, task.run));
        }
    }

    /// Adds to the supervisor's runs those that it has lost, and whose end the Engine may still know.
    pub(super) fn add_unconcluded_containers(
        &mut self,
        id: AllocId,
        runs: &mut Vec<(TaskName, u32, RunStatus)>,
    ) {
        for (task, number) in self.open_containers(id) {
            let is_lost = runs.iter().all(|(name, run, _)| (name, *run) != (&task, number));
            if let Some(finish) = self.unconcluded(id, &task).filter(|_| is_lost) {
                let run = naming::run(id, &task, number);
                self.containers.unread.insert(run.clone());
                let status = self.review_container(id, &task, &run, RunStatus::Ended(finish));
                runs.push((task, number, status));
            }
        }
    }

    /// Nothing carries the output of the run's container.
    pub(super) fn reattach(&mut self, run: &RunId, detachment: Detachment) {
        let Some((id, task)) = naming::parse_task(&run.task) else { return };
        let spec = self.alloc(id).and_then(|alloc| alloc.task(&task));
        let Some(logs) = spec.and_then(|spec| docker::log_spec(&self.host, id, spec)) else { return };
        let is_news = docker::reattach(&self.host, &self.handle, run, logs, detachment);
        if is_news && detachment == Detachment::Cut {
            let text = "The connection to the container's output broke. What the Docker Engine has logged since is \
                        added, but some output may be missing";
            self.step(id, Input::LogGap(task, text.into()));
        }
        if !self.launched.contains(run) && detachment != Detachment::Reboot {
            docker::release(&self.host, run);
        }
    }

    fn watch_container(&self, run: &RunId) {
        docker::watch(&self.host, &self.handle, run);
    }

    pub(super) fn release_container(&mut self, run: &RunId) {
        self.containers.errands.remove(run);
        docker::release(&self.host, run);
        if let Some((id, _)) = naming::parse_task(&run.task).filter(|_| self.containers.unread.remove(run)) {
            self.step(id, Input::Tick);
        }
    }

    /// Whether an earlier boot's container of this run still has something to tell.
    pub fn is_unread(&self, run: &RunId) -> bool {
        self.containers.unread.contains(run) || docker::is_reattaching(&self.host, run)
    }

    /// Whether a container of this run is of no use to anyone. One whose run is over is given to its keeper.
    pub fn is_stray(&mut self, run: &RunId) -> bool {
        if self.supervisor.is_none() || self.launched.contains(run) {
            return false;
        }
        let known =
            naming::parse_task(&run.task).and_then(|(id, task)| self.alloc(id)?.state.tasks.get(&task));
        let Some(task) = known.filter(|task| task.run >= run.number) else { return true };
        if task.run > run.number || !task.has_open_run() {
            self.watch_container(run);
            self.release_container(run);
        }
        false
    }

    /// An Engine that starts a container late makes its cgroups anew.
    pub fn release_again(&mut self, group: Name) {
        if let Some(id) = group.as_str().parse().ok().filter(|&id| self.has_ended(id)) {
            self.store.defer(id, Effect::Release, false);
        }
    }
}
