//! `taskward shutdown`: an agent that stops every task, stores how it ended, and exits.
//!
//! It is a process of its own, and not a duty of the running agent, so that it also works when that
//! agent has been stopped or is failing.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use taskward_supervisor::layout::Layout;
use taskward_sys::notify::Notifier;
use tokio::time::timeout;

use crate::host::Host;
use crate::link::{self, Starter};
use crate::reconciler::Reconciler;
use crate::records::{read_record, write_record};
use crate::services;
use crate::store::{Contents, Store};

/// For each of the steps before and after the tasks' own stops.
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

pub(super) async fn run(host: Arc<Host>, store: Store, contents: Contents) -> Result<()> {
    let (mut reconciler, _handle) =
        Reconciler::restore(Arc::clone(&host), store, contents, link::start(Arc::clone(&host)))?;
    let time_to_stop = reconciler.time_to_stop();
    Notifier::from_environment().inspect(|notifier| notifier.extend_timeout(time_to_stop + 3 * STEP_TIMEOUT));

    timeout(STEP_TIMEOUT, reconciler.catch_up())
        .await
        .context("there is no supervisor to stop the tasks")??;
    tokio::spawn(services::consul::tend(Arc::clone(&host)));
    let stopped = timeout(time_to_stop, reconciler.await_no_runs()).await;
    let stored = timeout(STEP_TIMEOUT, reconciler.store_durably()).await;
    stopped.context("some tasks outlive SIGKILL")??;
    stored.context("the store cannot be written, so the supervisor's journal keeps the exits")??;
    tracing::info!("every task has stopped");
    Ok(())
}
