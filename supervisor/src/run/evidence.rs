//! Gathers what the kernel knows of a run's end, and of its OOM kills.

use std::time::Duration;

use taskward_causes::{Causes, OomKill};
use taskward_ebpf::Slots;
use taskward_sys::cgroup::Cgroup;
use taskward_sys::process::Pidfd;
use taskward_sys::{clock, process};

use super::{Context, Run};
use crate::exit::Evidence;
use crate::protocol::Witness;

/// How long after the cgroup has counted an OOM kill its victim may still be dying.
const DYING_TIME: Duration = Duration::from_secs(2);

impl Run {
    /// A run that has no room for its causes still has its exit recorded.
    pub fn reserve_causes(&self, context: &mut Context) {
        let reserved =
            context.causes.as_mut().map(|causes| self.slots().try_for_each(|cgroup| causes.reserve(cgroup)));
        context.tolerate(reserved.transpose());
    }

    /// Gathers what is known of the exit. `dead` is the main process, which is reaped if it is our child.
    pub fn evidence(&self, dead: Option<&Pidfd>, context: &mut Context) -> Evidence {
        let slot = context.slots.as_ref().zip(self.slots().last()).map(|(slots, cgroup)| slots.exit(cgroup));
        let slot = slot.and_then(|exit| context.tolerate(exit)?);
        let seen = dead.and_then(Pidfd::reap).map(|status| (status, Witness::Wait));
        let unseen = dead.zip(self.record.main).filter(|_| seen.is_none() && slot.is_none());
        let zombie = unseen.and_then(|(dead, main)| dead.zombie(main.started.pid?));

        let mut causes = Causes {
            stop: self.record.stop,
            bad_program: self.record.bad_program.clone(),
            ..self.recorded_causes(context)
        };
        let (count, (counted, counted_at)) = (self.count_oom_kills(context), self.record.counted_oom_kills);
        if causes.oom_kills.is_empty() {
            causes.oom_kills.extend(self.counted_kill(count.max(counted), context));
        }
        // Check the slots too: an external cgroup may be removed before its OOM count is read, or have no controller.
        let marked = |slots: &Slots| self.slots().any(|cgroup| slots.oom_killed(cgroup).unwrap_or(false));
        let oom_killed = !causes.oom_kills.is_empty() || context.slots.as_ref().is_some_and(marked);
        let is_oom_kill_recent =
            count > counted || (counted > 0 && clock::since_boot() < counted_at + DYING_TIME);

        let mut evidence = Evidence { seen, slot, zombie, oom_killed, is_oom_kill_recent, causes };
        if evidence.status().is_some_and(|(status, _)| status == 0) {
            // A container's processes end with its first one, so only the kernel has seen them.
            let recorded = evidence.causes.left_behind.take().filter(|_| self.record.reserved);
            evidence.causes.left_behind = recorded.or_else(|| self.remaining_process());
        }
        evidence
    }

    /// The latest OOM kills of a run that goes on.
    pub fn oom_kills(&self, context: &Context) -> Vec<OomKill> {
        match context.bpf_records_oom_kills {
            true => self.recorded_causes(context).oom_kills,
            false => self.counted_kill(self.record.counted_oom_kills.0, context).into_iter().collect(),
        }
    }

    /// Returns whether the cgroup's count of OOM kills has risen.
    pub fn poll_oom_kills(&mut self, context: &mut Context) -> bool {
        let count = self.count_oom_kills(context);
        let has_risen = count > self.record.counted_oom_kills.0;
        if has_risen {
            self.record.counted_oom_kills = (count, clock::since_boot());
            self.save(context);
        }
        has_risen
    }

    fn recorded_causes(&self, context: &Context) -> Causes {
        context.causes.as_ref().map(|causes| causes.read(self.slots())).unwrap_or_default()
    }

    /// The cgroup that has the run's memory limit.
    fn limited(&self) -> Cgroup {
        self.record
            .external_cgroup
            .as_ref()
            .and_then(|external| external.cgroup())
            .unwrap_or_else(|| self.cgroup.clone())
    }

    fn count_oom_kills(&self, context: &Context) -> u64 {
        context.controllers.oom_kills(&self.limited())
    }

    /// What the cgroup's files say of the last of so many kills.
    fn counted_kill(&self, number: u64, context: &Context) -> Option<OomKill> {
        let peak = (number > 0).then(|| context.controllers.memory_peak(&self.limited()))?;
        let (limit_bytes, peak_bytes, is_at_limit) = (peak.limit, peak.bytes, peak.has_run_out);
        Some(OomKill { number, time: None, victim: None, is_at_limit, limit_bytes, peak_bytes })
    }

    fn remaining_process(&self) -> Option<String> {
        let members = self.processes().members().ok()?.into_iter();
        let others = members.filter(|&pid| self.record.main.is_none_or(|main| main.started.pid != Some(pid)));
        others.filter_map(process::command).find(|command| command != "taskward-init")
    }
}
