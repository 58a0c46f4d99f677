//! What an agent that runs only for the machine's shutdown waits for. The lifecycle does the stopping.

use std::time::Duration;

use anyhow::Result;

use super::Reconciler;

impl Reconciler {
    /// The longest that any allocation may need.
    pub fn time_to_stop(&self) -> Duration {
        let most = self.host.config.client.max_kill_timeout;
        let each = self.allocs.values().map(|entry| entry.alloc.as_predecessor(most).time_limit);
        each.max().unwrap_or_default()
    }

    pub async fn await_no_runs(&mut self) -> Result<()> {
        while self
            .allocs
            .values()
            .flat_map(|entry| entry.alloc.state.tasks.values())
            .any(|task| task.has_open_run())
        {
            self.turn().await?;
        }
        Ok(())
    }

    /// Returns once a power cut would undo nothing.
    pub async fn store_durably(&mut self) -> Result<()> {
        let batch = self.store.sync_next_batch();
        self.settle();
        while !self.store.has(batch) {
            self.turn().await?;
        }
        Ok(())
    }
}
