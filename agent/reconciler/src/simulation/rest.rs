//! What must hold once nothing more will happen by itself.

use taskward_model::job::{Hook, Kind, Share};
use taskward_model::lifecycle::{Alloc, ClientStatus, Phase, Reason};
use taskward_model::planner::{self, Deployment, Hold, Plan, Situation};
use taskward_model::time::Instant;
use taskward_runtime::naming;

use super::disk::stored_alloc;
use super::jobs;
use super::machine::RunKey;
use super::sim::Sim;
use crate::state::{JobState, Reconciler};

impl Sim {
    pub fn judge_rest(&mut self) {
        let Some(reconciler) = self.serving() else {
            return self.breach("at rest, the agent is serving", String::new());
        };
        let planned = || reconciler.job_states().filter(|_| self.servers.is_none());
        let live = || reconciler.allocs().filter(|alloc| !alloc.has_ended());
        let is_stored =
            |alloc: &Alloc| stored_alloc(self.disk.contents(), alloc.state.id) == Some(&alloc.state);
        let is_needed =
            |number| live().any(|alloc| alloc.state.ports.iter().any(|port| port.address.port() == number));
        let guarded =
            self.machine.guarded.iter().filter(|(_, holders)| !holders.is_empty()).map(|(number, _)| *number);
        let rules = [
            (
                "at rest, tasks are running exactly where the kernel says so",
                self.agrees_with_kernel(reconciler),
            ),
            (
                "at rest, only the outside world is waited for",
                reconciler.allocs().all(|alloc| is_settled(reconciler, alloc)),
            ),
            (
                "at rest, the planner has nothing to do",
                planned().all(|job| self.ask_planner(&job).actions.is_empty()),
            ),
            (
                "at rest, every job is as desired or says why not",
                planned().all(|job| self.is_as_desired(&job)),
            ),
            ("at rest, the node and the servers agree", self.agrees_with_servers(reconciler)),
            (
                "at rest, ended allocations hold no port",
                reconciler.leased_ports().chain(guarded).all(is_needed),
            ),
            (
                "at rest, ended allocations have no cgroup",
                self.supervisor
                    .groups
                    .iter()
                    .all(|group| live().any(|alloc| naming::group(alloc.state.id) == *group)),
            ),
            (
                "at rest, a driver keeps nothing of an ended run",
                self.driver.0.keys().all(|(_, run)| self.machine.is_running(run)),
            ),
            ("at rest, everything is stored", reconciler.allocs().all(is_stored)),
        ];
        if let Some((rule, _)) = rules.into_iter().find(|(_, holds)| !holds) {
            self.breach(rule, self.describe_live());
        }
    }

    /// So no run is left unacknowledged either.
    fn agrees_with_kernel(&self, reconciler: &Reconciler) -> bool {
        let believed = reconciler.allocs().flat_map(|Alloc { state, .. }| {
            let running = state.tasks.iter().filter(|(_, task)| task.phase == Phase::Running);
            running.map(|(name, task)| {
                (
                    RunKey { alloc: state.id, task: name.clone(), number: task.run },
                    task.process.and_then(|it| it.pid),
                )
            })
        });
        believed.eq(self.machine.processes.iter().map(|(run, process)| (run.clone(), Some(process.pid))))
            && self.supervisor.runs.keys().eq(self.machine.processes.keys())
    }

    /// One that was lost before the node heard of it stays lost, and one that has ended may be forgotten.
    fn agrees_with_servers(&self, reconciler: &Reconciler) -> bool {
        self.servers.iter().flat_map(|servers| &servers.allocs).all(|(&id, placed)| {
            let is_over =
                placed.is_lost || matches!(placed.reported, ClientStatus::Complete | ClientStatus::Failed);
            match reconciler.alloc(id).filter(|alloc| !alloc.has_ended()) {
                Some(alloc) => {
                    placed.stopped.is_none() && !is_over && placed.reported == alloc.client_status()
                }
                None => is_over,
            }
        })
    }

    fn ask_planner(&self, job: &JobState<'_>) -> Plan {
        planner::plan(&Situation {
            job: &job.entry.current,
            stopped: job.entry.record.stopped,
            deployment: job.entry.record.deployment.as_ref(),
            promoted: &job.entry.record.promoted,
            allocs: job.allocs.clone(),
            facts: &Default::default(),
            free: Share { cpu_mhz: 1 << 20, memory_mb: 1 << 20, cores: 1 },
            now: self.now().instant,
            able_since: Instant::default(),
        })
    }

    fn is_as_desired(&self, job: &JobState<'_>) -> bool {
        let (record, current, allocs) = (&job.entry.record, &job.entry.current, &job.allocs);
        let count = if record.stopped { 0 } else { jobs::group(&current.job).count };
        let has_failed = matches!(record.deployment, Some(Deployment::Failed { .. }));
        let is_undecided = matches!(record.deployment, Some(Deployment::Running { .. }));
        let says_why = job.entry.holds.keys().any(|(_, hold)| matches!(hold, Hold::NotRescheduled(_)));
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
        let mut lines =
            vec![format!("runs {:?}, the driver's {:?}", self.supervisor.runs.keys(), self.driver.0.keys())];
        for job in self.agent.iter().flat_map(|agent| agent.reconciler.job_states()) {
            let record = &job.entry.record;
            lines.push(format!(
                "{} v{}, stopped: {}, {:?}, {:?}",
                record.key.id, record.version, record.stopped, record.deployment, job.entry.holds
            ));
            for alloc in job.allocs.iter().filter(|alloc| !alloc.has_ended()) {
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

fn is_settled(reconciler: &Reconciler, alloc: &Alloc) -> bool {
    if alloc.has_ended() {
        return alloc.state.tasks.values().all(|task| task.is_dead());
    }
    let (world, specs) = (reconciler.world(alloc), &jobs::group(&alloc.job.job).tasks);
    let tasks = || alloc.state.tasks.iter().map(|(name, task)| (name, task, &specs[name]));
    let is_held = tasks().any(|(_, task, spec)| jobs::is_endless(spec) && task.phase == Phase::Running);
    let has_work = tasks().any(|(_, task, spec)| task.phase == Phase::Running && !spec.sidecar);
    let is_at_rest = tasks().all(|(name, task, spec)| match task.phase {
        Phase::Running => true,
        Phase::Dead { failed } => !failed && !spec.leader && spec.runs_to_completion(alloc.job.job.kind),
        Phase::Queued if spec.hook == Hook::Poststop => true,
        Phase::Queued => is_held && alloc.explain(name, task, &world).wait == Some(Reason::Sibling),
        _ => false,
    });
    alloc.state.stop.is_none() && has_work && is_at_rest && alloc.client_status() == ClientStatus::Running
}
