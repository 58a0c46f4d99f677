//! `drain_on_shutdown`: has the servers move our work, and stays until they know how it ended.

use std::time::Duration;

use anyhow::{Context, Result};
use taskward_config::Drain;
use taskward_model::job::Kind;
use taskward_model::lifecycle::Alloc;
use taskward_model::time::Span;
use taskward_nomad::messages::Blocking;
use taskward_nomad::messages::node::{self, DrainStrategy, Read};
use tokio::time::{sleep, timeout};

use crate::session::{Session, TIMEOUT};
use crate::{Member, follow};

const POLL: Duration = Duration::from_millis(250);
/// Extra time after the drain's deadline, at which the servers only begin to stop the remaining allocations.
const AFTERMATH: Duration = Duration::from_secs(30);

impl Member {
    pub async fn drain(&self, drain: &Drain) -> Result<()> {
        tracing::info!("draining the node before ending; a second signal ends the agent at once");
        let attempts = async {
            let mut is_requested = false;
            loop {
                let session = self.session.borrow().clone();
                match session {
                    Some(session) => match advance(&session, drain, &mut is_requested).await {
                        Ok(true) => return,
                        Ok(false) => {}
                        Err(error) => tracing::warn!("drain the node: {error:#}"),
                    },
                    None => _ = self.session.subscribe().wait_for(Option::is_some).await,
                }
                sleep(POLL).await;
            }
        };
        let aftermath = self.host.config.client.max_kill_timeout + AFTERMATH;
        let time_limit = match drain.deadline {
            _ if drain.force => aftermath,
            Duration::ZERO => Duration::MAX,
            deadline => deadline + aftermath,
        };
        let late = || format!("the drain was not over within {}; tasks go on running", Span(time_limit));
        timeout(time_limit, attempts).await.ok().with_context(late)?;
        self.departures.finish(self).await;
        tracing::info!("ending; the node is drained");
        Ok(())
    }
}

/// Returns whether the drain is complete.
async fn advance(session: &Session, drain: &Drain, is_requested: &mut bool) -> Result<bool> {
    let (member, ignore_system_jobs) = (&session.member, drain.ignore_system_jobs);
    let node_id = &member.identity.node_id;
    if !*is_requested {
        let deadline = if drain.force { -1 } else { drain.deadline.as_nanos() as i64 };
        let drain_strategy = DrainStrategy { deadline, ignore_system_jobs };
        let meta = [("message", "shutting down")].into();
        session.rpc.call(&node::Drain { node_id, drain_strategy, meta }, TIMEOUT).await?;
        *is_requested = true;
    }
    if session.rpc.call(&Read { node_id }, TIMEOUT).await?.node.drain_strategy.is_some() {
        return Ok(false);
    }
    // An allocation that we have not seen yet would stay pending for ever.
    let listed = follow::list(session, Blocking::default()).await?;
    // The list's own index will not do, since from Nomad 2.0.5 it is that of the whole cluster's allocations.
    let is_followed = |(id, index): (&String, &u64)| {
        id.parse().map_or(true, |id| member.followed.borrow().get(&id).is_some_and(|seen| seen >= index))
    };
    let is_current = listed.allocs.iter().all(is_followed);
    let may_stay =
        |alloc: &Alloc| ignore_system_jobs && alloc.job.job.kind == Kind::System && !alloc.is_stopping();
    Ok(is_current && member.reconciler().unsettled().all(may_stay))
}
