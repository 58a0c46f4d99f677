//! What really happened, which the reconciler cannot see and the rules are judged against.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_model::job::{Hook, Task};
use taskward_model::lifecycle::{JobVersion, Phase};
use taskward_model::time::Wall;
use taskward_supervisor::protocol::Exit;

use super::machine::RunKey;
use super::sim::Sim;
use super::{driver, jobs};

pub type TaskKey = (AllocId, TaskName);

pub struct Breach {
    pub rule: &'static str,
    pub detail: String,
}

pub struct Placement {
    /// The job, and the allocation's index in it.
    pub slot: (JobKey, u32),
    pub version: Arc<JobVersion>,
    pub at: Duration,
    /// Its turn among all placements.
    pub order: usize,
}

#[derive(Default)]
pub struct Ledger {
    /// The first, since later ones may only follow from it.
    pub breach: Option<Breach>,
    /// The names of the events that were announced.
    pub seen: BTreeSet<&'static str>,
    pub placements: BTreeMap<AllocId, Placement>,
    /// Every exit that something witnessed, by its time.
    pub exits: BTreeMap<(TaskKey, Wall), Vec<Exit>>,
    /// The exits that have had their event.
    pub announced: BTreeSet<(TaskKey, Wall)>,
    /// Tasks that have had an exit that nothing witnessed.
    pub unwitnessed: BTreeSet<TaskKey>,
    /// Tasks that did their work, each with the run that did it and whether the kernel has forgotten that run.
    pub finished: BTreeMap<TaskKey, (RunKey, bool)>,
    /// The latest run that a user's restart was aimed at.
    restarted: BTreeMap<TaskKey, u32>,
    /// Allocations for which some work never returned.
    pub hung: BTreeSet<AllocId>,
    /// When the last slow piece of work ends.
    pub slow_until: Duration,
    /// Jobs whose stop has taken effect, with when they were submitted. A power cut may undo that, if the store was failing.
    pub stopped: BTreeSet<(String, Wall)>,
    pub this_boot: Boot,
}

#[derive(Default)]
pub struct Boot {
    pub spawned: BTreeSet<RunKey>,
    /// The runs that reached their program, each with the time of its exit.
    pub executed: BTreeMap<RunKey, Option<Wall>>,
    pub started: BTreeSet<TaskKey>,
    pub succeeded: BTreeSet<TaskKey>,
}

pub fn task_of(run: &RunKey) -> TaskKey {
    (run.alloc, run.task.clone())
}

impl Ledger {
    /// As placed. An update in place may change policies, but no task's hook.
    pub fn tasks(&self, alloc: AllocId) -> &BTreeMap<TaskName, Arc<Task>> {
        &jobs::group(&self.placements[&alloc].version.job).tasks
    }

    pub fn is_finite(&self, (alloc, task): &TaskKey) -> bool {
        self.tasks(*alloc)[task].runs_to_completion(self.placements[alloc].version.job.kind)
    }

    pub fn ends_by_itself(&self, run: &RunKey) -> bool {
        self.is_finite(&task_of(run)) && !jobs::is_endless(&self.tasks(run.alloc)[&run.task])
    }

    pub fn is_external(&self, run: &RunKey) -> bool {
        self.tasks(run.alloc)[&run.task].driver.name() == driver::NAME
    }

    pub fn was_restarted(&self, run: &RunKey) -> bool {
        self.restarted.get(&task_of(run)) == Some(&run.number)
    }
}

impl Sim {
    pub fn breach(&mut self, rule: &'static str, detail: String) {
        self.trace(format_args!("BROKEN: {rule}: {detail}"));
        self.ledger.breach.get_or_insert(Breach { rule, detail });
    }

    /// Takes each rule with whether it holds.
    pub fn require<const N: usize>(
        &mut self,
        subject: &dyn std::fmt::Debug,
        rules: [(&'static str, bool); N],
    ) {
        if let Some((rule, _)) = rules.into_iter().find(|(_, holds)| !holds) {
            self.breach(rule, format!("{subject:?} at {:.3}s", self.clock.as_secs_f64()));
        }
    }

    pub fn note_delay(&mut self, delay: Duration) {
        if delay > Duration::from_secs(5) {
            self.ledger.slow_until = self.ledger.slow_until.max(self.clock + delay);
        }
    }

    pub fn note_exec(&mut self, run: &RunKey) {
        self.ledger.this_boot.executed.insert(run.clone(), None);
        self.ledger.this_boot.started.insert(task_of(run));
    }

    /// `exit` is `None` if nothing witnessed it.
    pub fn note_exit(&mut self, run: &RunKey, exit: Option<Exit>, unprompted: bool) {
        let (task, time) = (task_of(run), self.now().wall);
        let ledger = &mut self.ledger;
        ledger.exits.entry((task.clone(), time)).or_default().extend(exit);
        ledger.unwitnessed.extend(exit.is_none().then(|| task.clone()));
        ledger.this_boot.executed.entry(run.clone()).and_modify(|exited| *exited = Some(time));
        // Even one that is killed before its exec is reported as having started.
        ledger.this_boot.started.insert(task.clone());
        if exit == Some(Exit::Code(0)) && ledger.is_finite(&task) {
            ledger.this_boot.succeeded.insert(task.clone());
            if unprompted && !ledger.was_restarted(run) {
                ledger.finished.insert(task, (run.clone(), false));
            }
        }
    }

    pub fn note_restart(&mut self, id: AllocId, only: Option<&TaskName>) {
        let Some(alloc) = self.agent.as_ref().and_then(|agent| agent.reconciler.alloc(id)) else { return };
        for (name, task) in &alloc.state.tasks {
            if task.phase == Phase::Running && only.is_none_or(|only| only == name) {
                self.ledger.restarted.insert((id, name.clone()), task.run);
                self.ledger.finished.remove(&(id, name.clone()));
            }
        }
    }

    /// An exit that only the kernel knew is gone, and what prepares for main tasks runs again.
    pub fn note_reboot(&mut self) {
        let is_on_record = |run: &RunKey| {
            self.supervisor.runs.contains_key(run) || self.driver.0.keys().any(|(_, other)| other == run)
        };
        let mut finished = std::mem::take(&mut self.ledger.finished);
        finished.retain(|(alloc, task), (run, is_forgotten)| {
            (*is_forgotten || is_on_record(run))
                && matches!(self.ledger.tasks(*alloc)[task].hook, Hook::Main | Hook::Poststop)
        });
        for alloc in &self.disk.contents().allocs {
            let open = alloc.tasks.iter().filter(|(_, task)| task.has_open_run());
            self.ledger.unwitnessed.extend(open.map(|(name, _)| (alloc.id, name.clone())));
        }
        self.ledger.stopped.clear();
        (self.ledger.finished, self.ledger.this_boot) = (finished, Boot::default());
    }
}
