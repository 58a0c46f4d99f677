//! Releases what an ended allocation held: its secrets, and what its hooks and drivers made.

use taskward_model::ids::AllocId;
use taskward_model::job::{DriverName, NetworkMode};
use taskward_model::lifecycle::Alloc;
use taskward_runtime::naming;

use super::Reconciler;
use crate::action::Action;
use crate::settings::Leftovers;

/// A job whose record was lost may have had any network.
fn may_forward_ports(alloc: &Alloc) -> bool {
    alloc.group().is_none_or(|group| group.is_stand_in || group.network.mode.forwards_ports())
}

/// Plain `raw_exec` tasks leave nothing, which saves work when thousands end together.
fn leaves_nothing(alloc: &Alloc) -> bool {
    alloc.group().is_some_and(|group| {
        group.network.mode == NetworkMode::Host
            && group.services.is_empty()
            && group.volumes.is_empty()
            && group.tasks.values().all(|task| {
                task.driver.is(DriverName::RawExec)
                    && task.hooks().next().is_none()
                    && task.csi_plugin.is_none()
            })
    })
}

impl Reconciler {
    /// Forwarded ports stay leased until their rules are gone, or those would catch the next holder's traffic.
    pub(super) fn release(&mut self, id: AllocId) {
        let Some(entry) = self.allocs.get_mut(&id) else { return };
        let starts = std::mem::take(&mut entry.starts).into_iter();
        self.actions.extend(starts.map(|(task, run)| Action::CancelPreparation(naming::run(id, &task, run))));
        self.actions.extend([Action::ForgetIdentities(id), Action::DropSecrets(id)]);
        self.actions.extend((!leaves_nothing(&entry.alloc)).then_some(Action::Release(id)));
        self.cpusets.note(&entry.alloc);
        if !may_forward_ports(&entry.alloc) {
            self.lease(id, Vec::new());
        }
        self.pass_on_descriptors(id);
    }

    /// An earlier agent may have died between an allocation's end and its release.
    pub(super) fn release_leftovers(&mut self, Leftovers { unreleased, secrets, kept_output }: Leftovers) {
        let ended = secrets.into_iter().filter(|&id| self.has_ended(id)).map(Action::DropSecrets);
        let forgotten = kept_output.into_iter().filter(|id| !self.allocs.contains_key(id));
        let actions: Vec<Action> = ended.chain(forgotten.map(Action::RemoveKeptOutput)).collect();
        self.actions.extend(actions);
        for id in unreleased {
            let has_runs = || self.supervisor.runs.iter().any(|run| run.task.group == naming::group(id));
            match self.alloc(id) {
                Some(alloc) if !alloc.has_ended() => continue,
                Some(alloc) if may_forward_ports(alloc) => self.lease(id, alloc.state.ports.clone()),
                // An allocation that the store has lost is left alone while it has runs.
                None if has_runs() => continue,
                _ => {}
            }
            self.actions.push(Action::Release(id));
        }
    }
}
