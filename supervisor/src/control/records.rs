//! Keeps the BPF records in step with the runs, and tells the agent of OOM kills as they happen.

use std::collections::HashSet;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use taskward_ebpf::{CauseRecords, Feature, OomWakeups, Slots};
use taskward_sys::{Result, clock};

use super::{Control, OOM_KILLS};
use crate::protocol::Notice;
use crate::run::Run;

const OOM_POLL_INTERVAL: Duration = Duration::from_secs(1);

impl Control {
    /// Reopens the maps, since a new agent may have turned BPF on or off or added a map, and makes them match our runs.
    pub(super) fn reopen_records(&mut self) -> Result<()> {
        let (pins, context) = (self.layout.pins(), &mut self.context);
        (context.slots, context.causes) = (Slots::open(&pins).ok(), CauseRecords::open(&pins).ok());
        let ours: HashSet<u64> = self.runs.values().flat_map(Run::slots).collect();
        if let Some((Ok(existing), causes)) = context.causes.as_mut().map(|causes| (causes.cgroups(), causes))
        {
            let existing = HashSet::from_iter(existing);
            let freed = existing.difference(&ours).try_for_each(|&cgroup| causes.free(cgroup));
            let reserved = ours.difference(&existing).try_for_each(|&cgroup| causes.reserve(cgroup));
            context.tolerate(freed.and(reserved));
        }
        if let Some((Ok(existing), slots)) = context.slots.as_mut().map(|slots| (slots.cgroups(), slots)) {
            let existing = HashSet::from_iter(existing);
            let freed = existing.difference(&ours).try_for_each(|&cgroup| slots.free(cgroup));
            context.tolerate(freed);
            for run in
                self.runs.values().filter(|run| run.slots().last().is_some_and(|id| !existing.contains(&id)))
            {
                let armed = run.arm(context);
                context.tolerate(armed);
            }
        }

        context.bpf_records_oom_kills = taskward_ebpf::is_installed(&pins, Feature::OomKills);
        self.oom_poll_at = (!context.bpf_records_oom_kills).then(clock::monotonic);
        self.oom_wakeups.take().into_iter().for_each(|earlier| self.unwatch(earlier));
        self.oom_wakeups = OomWakeups::open(&pins).ok();
        self.oom_wakeups.iter().try_for_each(|wakeups| self.watch(wakeups, OOM_KILLS, EventFlags::IN))
    }

    pub(super) fn on_oom_wakeups(&mut self) {
        let cgroups: HashSet<u64> = self.oom_wakeups.iter_mut().flat_map(OomWakeups::drain).collect();
        self.report_oom_kills(|run| run.slots().any(|cgroup| cgroups.contains(&cgroup)));
    }

    pub(super) fn poll_oom_kills(&mut self) {
        let now = clock::monotonic();
        if self.oom_poll_at.take_if(|at| *at <= now).is_some() {
            self.oom_poll_at = Some(now + OOM_POLL_INTERVAL);
            let live = self.runs.values_mut().filter(|run| run.record.end.is_none());
            let risen: Vec<_> = live
                .filter_map(|run| run.poll_oom_kills(&mut self.context).then(|| run.id.clone()))
                .collect();
            self.report_oom_kills(|run| risen.contains(&run.id));
        }
    }

    /// The kills of a run that has ended are reported with its end.
    pub(super) fn report_oom_kills(&mut self, is_wanted: impl Fn(&Run) -> bool) {
        let runs = self.runs.values().filter(|run| run.record.end.is_none() && is_wanted(run));
        let kills = runs
            .map(|run| (run.id.clone(), run.oom_kills(&self.context)))
            .filter(|(_, kills)| !kills.is_empty());
        for (run, kills) in kills.collect::<Vec<_>>() {
            self.send(&Notice::OomKills(run, kills));
        }
    }
}
