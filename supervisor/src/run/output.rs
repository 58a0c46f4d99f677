//! Whether an external process's output is being relayed, and whether all of it was.

use std::time::Duration;

use super::{Context, Phase, Run};
use crate::logs::Relay;
use crate::protocol::Notice;
use crate::record::RelayState;

impl Run {
    pub fn set_relay(&mut self, state: RelayState, context: &mut Context) {
        if std::mem::replace(&mut self.record.relay, state) != state && self.cgroup_id.is_some() {
            self.save(context);
        }
    }

    /// The Engine normally hangs up after a container's exit, so a relay that ends earlier is incomplete.
    pub fn relay_ended(&mut self, relay: &Relay, context: &mut Context) {
        let is_alive = matches!(&self.phase, Phase::Running { main } if !main.wait_for_exit(Duration::ZERO));
        if !relay.is_cut && !is_alive && !context.logs.has_relay(&self.id) {
            self.set_relay(RelayState::Complete, context);
        }
    }

    /// The notice for the agent, if the run has an external process whose output is not being relayed.
    pub fn detachment(&self, context: &Context) -> Option<Notice> {
        // A run that was reserved with logs writes to the pipes itself.
        let is_due = self.record.reserved
            && self.record.logs.is_none()
            && self.record.main.is_some()
            && self.record.relay != RelayState::Complete;
        (is_due && context.logs.held.is_synced() && !context.logs.has_relay(&self.id)).then(|| {
            Notice::Detached { run: self.id.clone(), was_attached: self.record.relay == RelayState::Begun }
        })
    }
}
