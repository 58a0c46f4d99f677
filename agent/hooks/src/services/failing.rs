//! Says what is known of a check that does not pass.

use std::net::SocketAddr;
use std::time::Duration;

use taskward_model::ids::TaskName;
use taskward_model::job::service::{Probe, Provider};
use taskward_model::lifecycle::{Alloc, Input};
use taskward_model::serving::{self, Listener};
use taskward_model::time::Wall;
use taskward_runtime::blocking::INVESTIGATING;
use taskward_runtime::hook_state::HookState;
use taskward_runtime::listeners::Listeners;
use taskward_runtime::report::Report;
use taskward_runtime::{clock, naming};

use super::Services;
use super::checks::{CheckContext, CheckOutcome, CheckSpec};

/// Most checks fail while their task starts, which is not worth an event.
const EVENT_DELAY: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct FailingCheck {
    pub name: String,
    /// The task whose check it is or, for one of the group's, a task that is running.
    pub task: Option<TaskName>,
    pub since: Wall,
    pub result: String,
    /// The result may hold what the task has printed or answered.
    pub is_private: bool,
    pub asked: Option<SocketAddr>,
}

impl FailingCheck {
    pub(crate) fn new(spec: &CheckSpec, outcome: &CheckOutcome) -> Option<Self> {
        let is_script = matches!(spec.target.check.probe, Probe::Script(_));
        let output = outcome.output.split_whitespace().collect::<Vec<_>>().join(" ");
        Some(Self {
            name: spec.target.name.clone(),
            task: spec.run.as_ref().map(|(task, _)| task.clone()),
            since: outcome.failing_since?,
            result: if output.is_empty() { outcome.word().into() } else { output },
            is_private: is_script || spec.provider == Provider::Consul,
            asked: spec.target.address.parse().ok().filter(|_| !is_script),
        })
    }

    /// `listeners` is `None` if they are not known.
    pub fn describe(&self, alloc: &Alloc, listeners: Option<&[Listener]>, is_public: bool) -> String {
        let result = if self.is_private && is_public { String::new() } else { format!(": {}", self.result) };
        let missed = self
            .asked
            .zip(listeners)
            .and_then(|(asked, listeners)| serving::missed_check(alloc, asked, listeners));
        let missed = missed.map(|missed| format!("; {missed}")).unwrap_or_default();
        format!("check {:?} is failing{result}{missed}", self.name)
    }
}

/// Follows how long one check has been failing. The time is kept in the hook state, for the next agent.
pub(super) struct Streak {
    state: Option<HookState>,
    since: Option<Wall>,
    has_reported: bool,
}

type Stored = Option<((TaskName, u32), Wall)>;

impl Streak {
    pub fn resume(registry: &Services, context: &CheckContext, spec: &CheckSpec) -> Self {
        let alloc = context.alloc.state.id;
        let state = spec
            .run
            .as_ref()
            .filter(|_| context.is_recorded)
            .map(|(task, _)| HookState::new(&registry.host.layout, &naming::task(alloc, task)));
        let stored = state.as_ref().and_then(|state| state.get::<Stored>(&spec.target.id));
        Self {
            state,
            since: stored.filter(|(run, _)| Some(run) == spec.run.as_ref()).map(|(_, since)| since),
            has_reported: false,
        }
    }

    /// Returns since when the check has been failing.
    pub fn note(&mut self, spec: &CheckSpec, is_failing: bool) -> Option<Wall> {
        if is_failing != self.since.is_some() {
            (self.since, self.has_reported) = (is_failing.then(|| clock::now().wall), false);
            let stored: Stored = spec.run.clone().zip(self.since);
            // If this fails, the next agent merely counts from its own start.
            self.state.iter().for_each(|state| _ = state.put(&spec.target.id, &stored));
        }
        self.since
    }

    /// Gives the task an event once the check has failed for a while.
    pub async fn report(&mut self, registry: &Services, context: &CheckContext, check: FailingCheck) {
        let is_due = clock::now().wall - check.since >= EVENT_DELAY.as_nanos() as Wall;
        let Some(task) = check.task.clone().filter(|_| is_due && context.is_recorded && !self.has_reported)
        else {
            return;
        };
        self.has_reported = true;
        let (host, id) = (registry.host.clone(), context.alloc.state.id);
        let listeners = INVESTIGATING.run(move || Listeners::new(&host).of(id)).await.ok().flatten();
        let text = format!("The {}", check.describe(&context.alloc, listeners.as_deref(), true));
        context.reporter.send(Report::Input(id, Input::CheckFailing(task, text))).await;
    }
}
