//! How the control thread handles messages from the log thread and the holder.

use taskward_sys::Result;

use super::Control;
use crate::logs::Trouble;
use crate::protocol::{Notice, RunId};
use crate::record::RelayState;
use crate::run::Run;

const OVERFLOWED: &str = "the container exited while the Docker Engine's buffer was full, and the Engine may have \
                          discarded its last output";

impl Control {
    pub(super) fn hear_holder(&mut self) -> Result<()> {
        let was_synced = self.context.logs.held.is_synced();
        for id in self.context.logs.hear_holder() {
            match self.tokens.get(&id) {
                Some(&token) => {
                    self.update(token, |run, context| run.set_relay(RelayState::Begun, context))?
                }
                None => self.context.logs.abandon_relay(&id),
            }
        }
        if !was_synced {
            self.report_all_detached();
        }
        Ok(())
    }

    pub(super) fn collect_log_news(&mut self) -> Result<()> {
        let (ended, flushed) = self.context.logs.take_news();
        for relay in ended {
            let id = &relay.attachment.run;
            // A run that has been acknowledged ended some time ago.
            let exit = self.find(id).map_or(Some(0), |run| run.record.end.as_ref().map(|end| end.unix_nanos));
            if exit.is_some_and(|time| relay.may_have_overflowed(time)) {
                self.context.logs.report_trouble(&id.task, OVERFLOWED.into());
            }
            match self.tokens.get(id) {
                Some(&token) => self.update(token, |run, context| run.relay_ended(&relay, context))?,
                None if relay.is_cut => self.send(&Notice::Detached { run: id.clone(), was_attached: true }),
                None => {}
            }
            self.report_detached(id);
        }
        for run in flushed {
            if let Some(&token) = self.tokens.get(&run) {
                self.update(token, Run::flushed)?;
            }
        }
        if self.agent.is_some() {
            for (task, Trouble { dropped_bytes, cause }) in self.context.logs.take_trouble() {
                self.send(&Notice::LogTrouble { task, dropped_bytes, cause });
            }
        }
        Ok(())
    }

    pub(super) fn report_detached(&mut self, id: &RunId) {
        if let Some(notice) = self.find(id).and_then(|run| run.detachment(&self.context)) {
            self.send(&notice);
        }
    }

    pub(super) fn report_all_detached(&mut self) {
        let notices: Vec<_> = self.runs.values().filter_map(|run| run.detachment(&self.context)).collect();
        notices.iter().for_each(|notice| self.send(notice));
    }
}
