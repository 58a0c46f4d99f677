//! `taskward shutdown`: an agent that stops every task, stores how it ended, and exits.
//!
//! It is a process of its own, and not a duty of the running agent, so that it also works when that
//! agent has been stopped or is failing.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use taskward_operations::Operations;
use taskward_reconciler::{Executor, Reconciler};
use taskward_runtime::host::Starter;
use taskward_runtime::records::{read_record, write_record};
use taskward_supervisor::layout::Layout;
use taskward_sys::notify::Notifier;
use tokio::time::timeout;

/// The timeout for each step before and after stopping the tasks.
const STEP_TIMEOUT: Duration = Duration::from_secs(10);

/// How the latest agent of this boot was started.
#[derive(Serialize, Deserialize)]
pub struct Invocation {
    pub paths: Vec<PathBuf>,
    pub starter: Starter,
}

impl Invocation {
    pub fn read(layout: &Layout) -> Result<Option<Self>> {
        read_record(&layout.config_record())
    }

    pub(super) fn write(layout: &Layout, paths: &[PathBuf], starter: Starter) -> Result<()> {
        let paths = paths.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
        Ok(write_record(&layout.config_record(), &serde_json::to_string(&Self { paths, starter })?)?)
    }
}

pub(super) async fn run(mut executor: Executor, operations: Operations) -> Result<()> {
    let time_to_stop = operations.reconciler.read().time_to_stop();
    Notifier::from_environment().inspect(|notifier| notifier.extend_timeout(time_to_stop + 3 * STEP_TIMEOUT));

    timeout(STEP_TIMEOUT, executor.run_until(Reconciler::has_caught_up))
        .await
        .context("there is no supervisor to stop the tasks")??;
    tokio::spawn(async move { operations.hooks.run().await });
    let stopped = timeout(time_to_stop, executor.run_until(|reconciler| !reconciler.has_open_runs())).await;
    let stored = timeout(STEP_TIMEOUT, executor.sync_store()).await;
    stopped.context("some tasks outlive SIGKILL")??;
    stored.context("the store cannot be written, so the supervisor's journal keeps the exits")??;
    tracing::info!("every task has stopped");
    Ok(())
}
