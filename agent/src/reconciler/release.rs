//! What is held for an allocation until its end: its secrets, and what its drivers made.

use std::sync::Arc;

use taskward_model::ids::AllocId;
use taskward_model::job::NetworkMode;
use taskward_sys::mount;

use super::{Done, Reconciler};
use crate::blocking::CLEANING;
use crate::{allocdir, drivers, naming};

pub(super) async fn cleaned(work: impl Future<Output = anyhow::Result<taskward_sys::Result<()>>>) -> Done {
    Done::Cleaned(async { Ok(work.await??) }.await)
}

impl Reconciler {
    /// Forwarded ports stay leased until their rules are gone, or those would catch the next holder's traffic.
    pub(super) fn release_drivers(&mut self, id: AllocId) {
        let Some(entry) = self.allocs.get_mut(&id) else { return };
        entry.starts.clear();
        self.host.identities.send_modify(|all| all.retain(|(alloc, _), _| *alloc != id));
        self.cpusets.note(&entry.alloc);
        let group = entry.alloc.group();
        let forwards =
            group.is_none_or(|group| group.is_stand_in || group.network.mode == NetworkMode::Bridge);
        if forwards || group.is_some_and(drivers::leaves_traces) {
            self.spawn_release(id);
        }
        if !forwards {
            self.lease(id, Vec::new());
        }
    }

    fn spawn_release(&mut self, id: AllocId) {
        let host = Arc::clone(&self.host);
        self.work.spawn(async move {
            drivers::release(host, id).await;
            Done::Released(id)
        });
    }

    /// An earlier agent may have died between an allocation's end and its release.
    pub(super) fn release_leftovers(&mut self) {
        for id in drivers::traces(&self.host) {
            let has_runs = self.launched.iter().any(|run| run.task.group == naming::group(id));
            match self.alloc(id) {
                Some(alloc) if !alloc.has_ended() => continue,
                Some(alloc)
                    if alloc.group().is_some_and(|group| group.network.mode == NetworkMode::Bridge) =>
                {
                    self.lease(id, alloc.state.ports.clone())
                }
                // What the store has lost is left alone while it runs.
                None if has_runs => continue,
                _ => {}
            }
            self.spawn_release(id);
        }
    }

    pub(super) fn drop_secrets(&mut self, id: AllocId) {
        let (allocs, tasks) = (self.host.layout.allocs(), self.task_names(id));
        self.work.spawn(cleaned(CLEANING.run(move || allocdir::drop_secrets(&allocs, id, &tasks))));
    }

    /// An earlier agent may have died between an allocation's end and its unmount.
    pub(super) fn drop_leftover_secrets(&mut self) {
        let allocs = self.host.layout.allocs();
        for mount in mount::table().unwrap_or_default() {
            let id = mount
                .point
                .strip_prefix(&allocs)
                .ok()
                .and_then(|path| path.iter().next()?.to_str()?.parse().ok());
            if let Some(id) = id.filter(|&id| self.has_ended(id)) {
                self.drop_secrets(id);
            }
        }
    }
}
