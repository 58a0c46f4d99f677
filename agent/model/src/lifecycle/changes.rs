//! What a running task does when a template, token or identity changes, or when its checks fail.
//!
//! Digests of what the hooks last provided are stored with the task. So each change is acted on once, whichever agent
//! sees it, and unchanged contents cause no action.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::task::Stepper;
use super::{Effect, EventKind, Phase};
use crate::job::{HookId, OnChange};
use crate::time::Instant;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HookOutputs {
    digests: Vec<(HookId, u64)>,
    /// When to act, and the hooks whose output has changed during the current run.
    pub(super) changed: Option<(Instant, BTreeSet<HookId>)>,
    pub has_artifacts: bool,
}

/// Why we are stopping a run that would have gone on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum StopCause {
    /// A check failed. This uses up a restart attempt.
    FailingCheck,
    /// A change script failed. This fails the task.
    FailedScript,
    /// The group is over its size, and the disk is about to be full. This fails the task.
    FullDisk,
    /// The machine is going down. That is no fault of a service, so it costs a service no attempt.
    Shutdown,
}

impl HookOutputs {
    pub fn has(&self, hook_id: HookId) -> bool {
        self.digests.iter().any(|(known, _)| *known == hook_id)
    }

    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Stepper<'_> {
    pub fn on_hook_output(&mut self, hook_id: HookId, digest: u64) {
        let digests = &mut self.state.hook_outputs.digests;
        let before = digests.iter().position(|(known, _)| *known == hook_id).map(|at| digests.remove(at).1);
        digests.push((hook_id, digest));
        digests.sort();
        if before == Some(digest) {
            return;
        }
        self.save();
        // A run that has not begun needs no action, since it will start with the latest contents.
        let is_under_run = before.is_some() && matches!(self.state.phase, Phase::Starting | Phase::Running);
        if let Some((_, splay)) =
            self.spec.on_change(hook_id).filter(|(mode, _)| is_under_run && **mode != OnChange::Nothing)
        {
            let due =
                self.world.now.instant + splay.mul_f64(fastrand::Rng::with_seed(self.seed ^ digest).f64());
            self.state.hook_outputs.changed.get_or_insert((due, BTreeSet::new())).1.insert(hook_id);
        }
    }

    /// Forgets pending changes, since the run has not been launched and will see the hooks' latest output.
    pub fn up_to_date(&mut self, run: u32) {
        if (self.state.run, &self.state.phase) == (run, &Phase::Starting)
            && self.state.hook_outputs.changed.take().is_some()
        {
            self.save();
        }
    }

    /// A restart makes all other actions unnecessary. Otherwise each signal is sent once.
    pub fn act_on_changes(&mut self) {
        let Some((_, changed)) = self.state.hook_outputs.changed.take() else { return };
        let (spec, mut signals) = (self.spec, Vec::new());
        let modes = || changed.iter().filter_map(|&hook_id| Some((hook_id, spec.on_change(hook_id)?.0)));
        if let Some((hook_id, _)) = modes().find(|(_, mode)| **mode == OnChange::Restart) {
            self.state.restart_requested = true;
            self.record(EventKind::RestartSignaled);
            return self.begin_stop(format!("{} has changed", spec.describe(hook_id)));
        }
        for (hook_id, mode) in modes() {
            self.record(EventKind::Notice(format!("There is a change in {}", spec.describe(hook_id))));
            match mode {
                OnChange::Signal(signal) if !signals.contains(signal) => {
                    signals.push(*signal);
                    self.signal(*signal);
                }
                OnChange::Script(script) => {
                    self.effects.push(Effect::Script { task: self.name.clone(), script: script.clone() })
                }
                _ => {}
            }
        }
    }

    /// Runs the change scripts with `run_on_first_render`, if this is the task's first start.
    pub fn run_first_scripts(&mut self) {
        for template in &self.spec.templates {
            if let OnChange::Script(script) = &template.on_change
                && script.runs_at_first_start
                && self.state.restarts == 0
            {
                self.effects.push(Effect::Script { task: self.name.clone(), script: script.clone() });
            }
        }
    }

    pub fn stop_run(&mut self, run: u32, stop_cause: StopCause, reason: &str) {
        if (self.state.run, &self.state.phase) == (run, &Phase::Running) {
            self.state.stop_cause = Some(stop_cause);
            self.begin_stop(reason.to_owned());
        }
    }

    /// Records a notice, unless it repeats the last event, since repeats would only push other events out.
    pub fn notice(&mut self, text: &str) {
        let event = EventKind::Notice(text.to_owned());
        if !self.state.is_dead() && self.state.events.back().is_none_or(|last| last.kind != event) {
            self.record(event);
        }
    }
}
