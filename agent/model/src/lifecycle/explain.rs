//! Why a task is as it is, since when, and what to do about it.

use std::fmt;

use super::{
    Alloc, Awaited, Cause, Collection, Event, EventKind, Finding, Obstacle, Phase, Stage, TaskState, World,
};
use crate::ids::TaskName;
use crate::job::Hook;
use crate::time::{Moment, Span};

#[derive(Clone, Debug, PartialEq)]
pub struct Explanation {
    /// What the task is waiting for. `None` if it is running or has ended.
    pub wait: Option<Reason>,
    pub since: Moment,
    pub text: String,
    pub advice: Option<String>,
}

macro_rules! reasons {
    ($($name:ident = $label:literal,)*) => {
        /// What a task can wait for.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Reason {$($name,)*}

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn as_str(self) -> &'static str {
                match self {$(Self::$name => $label,)*}
            }
        }
    };
}

reasons! {
    Servers = "servers",
    Predecessor = "predecessor",
    Setup = "setup",
    Sibling = "sibling",
    Port = "port",
    Network = "network",
    Volume = "volume",
    Shortage = "shortage",
    Artifact = "artifact",
    Hook = "supply",
    Driver = "engine",
    Image = "image",
    Start = "start",
    ShutdownDelay = "shutdown_delay",
    Stop = "stop",
    Poststop = "poststop",
    Cleanup = "cleanup",
    RestartDelay = "restart_delay",
    Collection = "collection",
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Taken(collision) => collision.fmt(f),
            Self::Stopping { port, holder } => {
                write!(f, "port {port} is leased to allocation {}, which is still stopping", holder.short())
            }
            Self::Unavailable(reason) => f.write_str(reason),
        }
    }
}

impl Alloc {
    /// The latest event in which the task failed, unless it has had another kind of end since.
    pub fn last_failure(&self, name: &TaskName) -> Option<&Event> {
        let end = self.state.tasks.get(name)?.events.iter().rfind(|event| is_end(&event.kind))?;
        self.failure(name, &end.kind).map(|_| end)
    }

    /// The cause, if the event is a failure of the task. A start that fails has the cause `start`.
    pub fn failure(&self, name: &TaskName, event: &EventKind) -> Option<&'static str> {
        let EventKind::Terminated { exit, findings, .. } = event else {
            return is_end(event).then_some("start");
        };
        let is_done = exit.is_success() && self.task(name)?.runs_to_completion(self.job.job.kind);
        Some(Cause::of(exit, findings))
            .filter(|&cause| cause != Cause::Stopped && !is_done)
            .map(Cause::as_str)
    }

    pub fn explain(&self, name: &TaskName, task: &TaskState, world: &World) -> Explanation {
        let left =
            task.deadline(world).map(|deadline| Span(whole_seconds(deadline.since(world.now.instant))));
        let left = left.map(|left| left.to_string()).unwrap_or_default();
        let last_remedy = || task.latest_events().find_map(|event| remedy(&event.kind));

        let daemon_check = self.task(name).and_then(|task| task.driver.daemon_check());
        let (wait, text, advice) = match (&task.phase, self.state.stage, world.predecessor) {
            (Phase::Queued | Phase::AwaitingPorts, ..) if world.unconfirmed => (
                Some(Reason::Servers),
                "waiting for the servers to say that it is still wanted".into(),
                Some(
                    "The agent's log says why they are out of reach. \
                     `taskward.offline_start` starts it without them."
                        .into(),
                ),
            ),
            (Phase::Queued, Stage::AwaitingPredecessor, Some(earlier)) if earlier.time_limit.is_none() => (
                Some(Reason::Predecessor),
                format!(
                    "waiting for allocation {} to end, and for its disk to be migrated",
                    earlier.id.short()
                ),
                Some(format!("It starts by itself. See `nomad alloc status {}`.", earlier.id.short())),
            ),
            (Phase::Queued, Stage::AwaitingPredecessor, Some(earlier)) => (
                Some(Reason::Predecessor),
                format!(
                    "waiting for allocation {}, which it replaces and which has not ended",
                    earlier.id.short()
                ),
                Some(format!("It starts by itself. See `taskward why {}`.", earlier.id.short())),
            ),
            (Phase::Queued, Stage::Active, _) => {
                let hook_of = |name| self.task(name).map(|task| task.hook);
                let hook = hook_of(name);
                let mut earlier = self.state.tasks.iter().filter(|(other, state)| {
                    let is_sidecar = self.task(other).is_some_and(|task| task.sidecar);
                    hook_of(other) == Some(Hook::Prestart)
                        && !state.is_dead()
                        && !(is_sidecar && state.process.is_some())
                });
                let text = match (hook, earlier.next()) {
                    (Some(Hook::Poststop), _) => {
                        "waiting for every other task to end, since it is a poststop task".into()
                    }
                    (_, Some((prestart, _))) => format!("waiting for the prestart task {:?}", prestart.0),
                    (_, None) => "waiting for the main tasks to start".into(),
                };
                // Waiting is normal for a poststop task, so it gets no wait reason.
                ((hook != Some(Hook::Poststop)).then_some(Reason::Sibling), text, None)
            }
            (Phase::Delaying { .. }, ..) => (
                Some(Reason::ShutdownDelay),
                format!("being stopped; its shutdown_delay has {left} to go"),
                None,
            ),
            (Phase::Queued, ..) => (
                Some(Reason::Setup),
                "waiting for the allocation to be stored and its directory made".into(),
                Some("If this lasts, check the data directory's disk.".into()),
            ),
            (Phase::AwaitingPorts, ..) => match &self.state.obstacle {
                None => (Some(Reason::Port), "checking that its ports are free".into(), None),
                Some(obstacle) => {
                    let remedy = match obstacle {
                        Obstacle::Taken(_) => "Stop the holder, or give the job another port",
                        Obstacle::Stopping { .. } => "Wait",
                        Obstacle::Unavailable(_) => "Change the job's ports or the node's configuration",
                    };
                    let advice =
                        format!("{remedy}. It starts as soon as it can, and fails in {left} if it cannot.");
                    (Some(Reason::Port), format!("waiting, because {obstacle}"), Some(advice))
                }
            },
            (Phase::Starting, ..) if let Some(wait) = &task.wait => {
                let daemon_advice = daemon_check.map(|check| format!("If this lasts, {check}"));
                let (label, remedy) = match wait.subject {
                    Awaited::Network => {
                        (Reason::Network, "If this lasts, look for a CNI plugin or `iptables` that hangs")
                    }
                    Awaited::Volume => {
                        (Reason::Volume, "See `nomad volume status`, and the logs of the volume's plugin")
                    }
                    Awaited::Shortage => (Reason::Shortage, "It starts by itself as soon as it can"),
                    Awaited::Artifact => (Reason::Artifact, "If this is slow, check its server"),
                    Awaited::Hook => {
                        (Reason::Hook, "Create what it waits for, or check the service that has it")
                    }
                    Awaited::Driver => {
                        (Reason::Driver, &*daemon_advice.unwrap_or("Check the task's driver".into()))
                    }
                    Awaited::Image => {
                        (Reason::Image, "If this is slow, check the registry, or raise `image_pull_timeout`")
                    }
                };
                let limit = if left.is_empty() { left } else { format!(" The start fails in {left}.") };
                (Some(label), lower_first(wait.text.clone()), Some(format!("{remedy}.{limit}")))
            }
            (Phase::Starting, ..) => (
                Some(Reason::Start),
                "starting its program".into(),
                Some(format!(
                    "If this lasts, the store or the program's filesystem is stalled. It fails in {left}."
                )),
            ),
            (Phase::Running, ..) if self.task(name).is_some_and(|task| task.hook == Hook::Poststop) => (
                Some(Reason::Poststop),
                format!(
                    "running{}, and the allocation ends when this poststop task does",
                    describe_run(task)
                ),
                Some(format!(
                    "To end it now: `taskward signal -s SIGKILL {} {name}`.",
                    self.state.id.short()
                )),
            ),
            (Phase::Running, ..) => {
                let failure =
                    self.last_failure(name).map(|event| format!(". Its last failure: {}", event.kind));
                let text = format!("running{}{}", describe_run(task), failure.unwrap_or_default());
                (None, text, last_remedy())
            }
            (Phase::Stopping { .. }, ..) => (
                Some(Reason::Stop),
                last(task, |kind| matches!(kind, EventKind::Killing { .. }))
                    .map_or("stopping".into(), lower_first),
                None,
            ),
            (Phase::Ending(_), ..) if let Some(check) = daemon_check => (
                Some(Reason::Cleanup),
                "it has ended, and its driver is being asked for its last output and its record".into(),
                Some(format!("If this lasts, {check}.")),
            ),
            (Phase::Ending(_), ..) => (
                Some(Reason::Cleanup),
                "its main process has ended, and the rest of its cgroup is being killed".into(),
                Some("If this lasts, a process is stuck in the kernel: look for state D in `ps`.".into()),
            ),
            (Phase::Backoff { .. }, ..) => (
                Some(Reason::RestartDelay),
                format!("restarting in {left}, after: {}", last_exit(task)),
                last_remedy(),
            ),
            (Phase::Dead { failed: true }, ..) => {
                let verdict = last(task, |kind| matches!(kind, EventKind::NotRestarting(_)));
                let text = format!(
                    "failed: {}{}",
                    last_exit(task),
                    verdict.map(|text| format!(". {text}")).unwrap_or_default()
                );

                (None, text, last_remedy())
            }
            (Phase::Dead { failed: false }, ..) => {
                let mut last_run = task.latest_events();
                let text = last_run.find_map(|event| match &event.kind {
                    EventKind::Killing { reason, timeout: Some(_) } if task.process.is_some() => {
                        Some(format!("stopped, because {reason}: {}", last_exit(task)))
                    }
                    EventKind::Killing { reason, .. } => Some(format!("stopped, because {reason}")),
                    _ => None,
                });
                (None, text.unwrap_or_else(|| format!("finished: {}", last_exit(task))), last_remedy())
            }
        };
        let (wait, text) = match &self.state.collection {
            None => (wait, text),
            Some(Collection::Done(reason)) => {
                (wait, format!("{text}. Its directory and logs were collected, because {reason}"))
            }
            Some(Collection::Stuck(cause)) => (
                Some(Reason::Collection),
                format!("{text}. Collecting its directory is stuck, and will be tried again: {cause}"),
            ),
        };
        let wall = task.finished.unwrap_or(task.since.wall);
        Explanation { wait, since: Moment { wall, ..task.since }, text, advice }
    }
}

fn whole_seconds(duration: std::time::Duration) -> std::time::Duration {
    std::time::Duration::from_secs(duration.as_secs_f64().ceil() as u64)
}

fn last(task: &TaskState, wanted: impl Fn(&EventKind) -> bool) -> Option<String> {
    task.events.iter().rev().find(|event| wanted(&event.kind)).map(|event| event.kind.to_string())
}

fn is_end(kind: &EventKind) -> bool {
    matches!(kind, EventKind::Terminated { .. } | EventKind::DriverFailure(_) | EventKind::SetupFailure(_))
}

fn last_exit(task: &TaskState) -> String {
    let end = task.events.iter().rfind(|event| is_end(&event.kind)).map(|event| &event.kind);
    let has_kill = match end {
        Some(EventKind::Terminated { exit, findings, oom_killed, .. }) => {
            *oom_killed && Cause::of(exit, findings) != Cause::Oom
        }
        _ => false,
    };
    let kill = last(task, |kind| has_kill && matches!(kind, EventKind::OutOfMemory(_)))
        .map(|kill| format!(": {}", lower_first(kill)));
    end.map(ToString::to_string).unwrap_or_default() + &kill.unwrap_or_default()
}

/// What to do about an event, where that is something other than to read the task's output.
fn remedy(event: &EventKind) -> Option<String> {
    let finding = match event {
        EventKind::Terminated { findings, .. } => findings.first()?,
        EventKind::OutOfMemory(kill) => &Finding::OutOfMemory((**kill).clone()),
        _ => return None,
    };
    let text = match finding {
        Finding::OutOfMemory(kill) if kill.is_at_limit == Some(false) => {
            "Free some of the host's memory. A higher limit would not help."
        }
        Finding::OutOfMemory(_) => "Raise the task's `memory`, or make it use less.",
        Finding::Daemonised(_) => "If so, give the program its option for staying in the foreground.",
        _ => return None,
    };
    Some(text.into())
}

fn describe_run(task: &TaskState) -> String {
    let pid =
        task.process.and_then(|process| process.pid).map(|pid| format!(" as pid {pid}")).unwrap_or_default();
    let this_run = task.latest_events();
    let mut troubles = this_run.filter(|event| match &event.kind {
        EventKind::PortCollision(collision) => collision.is_harmful(),
        kind => matches!(kind, EventKind::LogGap(_) | EventKind::OutOfMemory(_) | EventKind::DiskExceeded(_)),
    });
    troubles.next().map_or(pid.clone(), |event| format!("{pid}. Its last trouble: {}", event.kind))
}

fn lower_first(mut text: String) -> String {
    if let Some(first) = text.get_mut(..1) {
        first.make_ascii_lowercase();
    }
    text
}
