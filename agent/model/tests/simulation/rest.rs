//! What must hold once nothing more will happen by itself.

use taskward_model::job::{Hook, Kind};
use taskward_model::lifecycle::{Alloc, ClientStatus, Phase, RunStatus};
use taskward_model::planner::{Deployment, Hold};

use crate::jobs;
use crate::machine::RunId;
use crate::sim::Sim;

impl Sim {
    pub fn judge_rest(&mut self) {
        let allocs = || self.agent.allocs.values().map(|entry| &entry.alloc);
        let jobs = || self.agent.jobs.keys().copied();
        let is_stored = |alloc: &Alloc| {
            self.disk.contents().allocs.get(&alloc.state.id).is_some_and(|stored| **stored == alloc.state)
        };
        let rules = [
            ("at rest, tasks are running exactly where the kernel says so", self.agrees_with_kernel()),
            ("at rest, only the outside world is waited for", allocs().all(|alloc| self.is_settled(alloc))),
            (
                "at rest, the planner has nothing to do",
                jobs().all(|job| self.ask_planner(job).actions.is_empty()),
            ),
            ("at rest, every job is as desired or says why not", jobs().all(|job| self.is_as_desired(job))),
            (
                "at rest, ended allocations hold no port",
                self.agent.ports.leases.allocs().all(|id| !self.alloc(id).has_ended()),
            ),
            ("at rest, everything is stored", allocs().all(is_stored)),
        ];
        if let Some((rule, _)) = rules.into_iter().find(|(_, holds)| !holds) {
            self.breach(rule, self.describe_live());
        }
    }

    /// So no run is left unacknowledged either.
    fn agrees_with_kernel(&self) -> bool {
        let believed = self.agent.allocs.iter().flat_map(|(&alloc, entry)| {
            let running = entry.alloc.state.tasks.iter().filter(|(_, task)| task.phase == Phase::Running);
            running.map(move |(name, task)| {
                (RunId { alloc, task: name.clone(), number: task.run }, task.process.map(RunStatus::Running))
            })
        });
        believed.eq(self.machine.runs.iter().map(|(id, run)| (id.clone(), Some(run.status.clone()))))
    }

    fn is_settled(&self, alloc: &Alloc) -> bool {
        if alloc.has_ended() {
            return alloc.state.tasks.values().all(|task| task.is_dead());
        }
        let (world, specs) = (self.world(alloc.state.id), &jobs::group(&alloc.job.job).tasks);
        let tasks = || alloc.state.tasks.iter().map(|(name, task)| (name, task, &specs[name]));
        let is_held = tasks().any(|(_, task, spec)| jobs::is_endless(spec) && task.phase == Phase::Running);
        let has_work = tasks().any(|(_, task, spec)| task.phase == Phase::Running && !spec.sidecar);
        let is_at_rest = tasks().all(|(name, task, spec)| match task.phase {
            Phase::Running => true,
            Phase::Dead { failed } => !failed && !spec.leader && spec.runs_to_completion(alloc.job.job.kind),
            Phase::Queued if spec.hook == Hook::Poststop => true,
            Phase::Queued => {
                is_held
                    && alloc.explain(name, task, &world).wait
                        == Some(taskward_model::lifecycle::Reason::Sibling)
            }
            _ => false,
        });
        alloc.state.stop.is_none() && has_work && is_at_rest && alloc.client_status() == ClientStatus::Running
    }

    fn is_as_desired(&self, job: usize) -> bool {
        let (record, allocs, plan) = (&self.agent.jobs[&job], self.allocs_of(job), self.ask_planner(job));
        let current = record.current();
        let count = if record.stopped { 0 } else { jobs::group(&current.job).count };
        let has_failed = matches!(record.deployment, Some(Deployment::Failed { .. }));
        let is_undecided = matches!(record.deployment, Some(Deployment::Running { .. }));
        let says_why = plan.holds.keys().any(|(_, hold)| matches!(hold, Hold::NotRescheduled(_)));
        let is_filled = |index| {
            allocs.iter().rfind(|alloc| alloc.state.index == index).is_some_and(|alloc| {
                let is_right = match alloc.client_status() {
                    ClientStatus::Failed => says_why,
                    ClientStatus::Complete => current.job.kind == Kind::Batch && alloc.state.stop.is_none(),
                    ClientStatus::Pending | ClientStatus::Running => true,
                };
                is_right && (alloc.state.version == current.version || has_failed)
            })
        };
        (0..count).all(is_filled)
            && allocs.iter().all(|alloc| alloc.has_ended() || alloc.state.index < count)
            && (record.stopped || !is_undecided)
    }

    pub fn describe_live(&self) -> String {
        let mut lines = vec![format!("runs {:?}", self.machine.runs.keys())];
        for (&job, record) in &self.agent.jobs {
            let (version, plan) = (record.current().version, self.ask_planner(job));
            lines.push(format!(
                "job{job} v{version}, stopped: {}, {:?}, {:?}",
                record.stopped, record.deployment, plan.holds
            ));
            for alloc in self.allocs_of(job).into_iter().filter(|alloc| !alloc.has_ended()) {
                let state = &alloc.state;
                let phases: Vec<_> = state.tasks.iter().map(|(name, task)| (&name.0, &task.phase)).collect();
                lines.push(format!(
                    "  {} v{} {:?} {:?} {phases:?}",
                    state.id.short(),
                    state.version,
                    state.stage,
                    state.health
                ));
            }
        }
        lines.join("\n    ")
    }
}
