//! Follows what the servers want of this node.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use taskward_model::ids::AllocId;
use taskward_nomad::messages::Blocking;
use taskward_nomad::messages::allocs::{Allocation, Fetch, List, Listed};
use taskward_reconciler::ServerCommand;
use taskward_runtime::blocking::aside;
use tokio::time::{sleep, timeout};

use crate::session::{Session, TIMEOUT};
use crate::{report, translate};

const LONG_POLL: Duration = Duration::from_secs(240);
/// How long a follower server may take to catch up with the index that we ask for.
const LAG: Duration = Duration::from_secs(2);
/// The batch is small because each allocation comes with its whole job.
const FETCHED_AT_ONCE: usize = 16;

/// The pause before asking again for a list that was out of date.
const PAUSE: Duration = Duration::from_millis(20);
/// After a poll has waited this long, we check for deletions that it cannot show.
const QUIET: Duration = Duration::from_secs(1);

/// The state of following the servers. It outlives sessions, so that a new session fetches only what has changed.
#[derive(Default)]
pub struct Follower {
    /// The index of each allocation as the reconciler has it.
    seen: HashMap<AllocId, u64>,
    index: u64,
}

pub fn blocking(min_query_index: u64, wait: Duration) -> Blocking {
    Blocking { min_query_index, max_query_time: wait.as_nanos() as u64, allow_stale: true }
}

pub async fn list(session: &Session, blocking: Blocking) -> Result<Listed> {
    let identity = &session.member.identity;
    // Servers add jitter of up to a sixteenth of the wait.
    let time_limit = Duration::from_nanos(blocking.max_query_time).mul_f64(1.1) + TIMEOUT;
    session
        .rpc
        .call(&List { node_id: &identity.node_id, secret_id: &identity.secret, blocking }, time_limit)
        .await
}

impl Follower {
    /// Servers that were restored from a snapshot have lower indexes than those that we knew.
    pub fn forget_index(&mut self) {
        self.index = 0;
    }

    /// Returns once the reconciler has all that the leader has.
    pub async fn catch_up(&mut self, session: &Session) -> Result<()> {
        while !self.apply(session, list(session, Blocking::default()).await?).await? {}
        Ok(())
    }

    pub async fn follow(&mut self, session: &Session) -> Result<Infallible> {
        loop {
            let mut poll = std::pin::pin!(list(session, blocking(self.index, LONG_POLL)));
            let listed = match timeout(QUIET, &mut poll).await {
                Ok(listed) => listed?,
                // A purge raises the index only of a poll that is already waiting.
                Err(_) => match list(session, blocking(0, LAG)).await? {
                    listed if self.misses_any(&listed) => listed,
                    _ => poll.await?,
                },
            };
            if listed.index > self.index {
                self.apply(session, listed).await?;
            } else if self.misses_any(&listed) {
                // A follower that lags would make live allocations look deleted, so the leader decides.
                self.catch_up(session).await?;
            }
        }
    }

    fn misses_any(&self, listed: &Listed) -> bool {
        self.seen.keys().any(|id| !listed.allocs.contains_key(&id.to_string()))
    }

    /// Returns `false` if the list was out of date.
    async fn apply(&mut self, session: &Session, listed: Listed) -> Result<bool> {
        session.member.migrate_tokens.send_replace(listed.migrate_tokens);
        let wanted: HashMap<AllocId, u64> =
            listed.allocs.iter().filter_map(|(id, &index)| Some((id.parse().ok()?, index))).collect();
        let mut changed: Vec<(AllocId, u64)> = wanted.iter().map(|(&id, &index)| (id, index)).collect();
        changed.retain(|(id, index)| self.seen.get(id).is_none_or(|seen| seen < index));

        // Most wake-ups are only the echo of our own reports.
        if !changed.is_empty() || self.seen.len() != wanted.len() || wanted.is_empty() {
            self.seen.retain(|id, _| wanted.contains_key(id));
            session.member.tell(ServerCommand::KeepOnly(wanted.into_keys().collect())).await;
            // Stops come before starts, which may need their ports.
            let reconciler = session.member.reconciler();
            changed.sort_by_key(|&(id, index)| (reconciler.alloc(id).is_none(), index));
        }
        for chunk in changed.chunks(FETCHED_AT_ONCE) {
            if !self.fetch_readable(session, chunk).await? {
                sleep(PAUSE).await;
                return Ok(false);
            }
        }
        // Never lower the index: a purge can lower the list's, and a lagging follower's list must still be recognised.
        self.index = self.index.max(listed.index);
        session.member.followed.send_replace(self.seen.clone());
        Ok(true)
    }

    /// Gives up on an unreadable allocation individually, so that it cannot block the node's other allocations.
    async fn fetch_readable(&mut self, session: &Session, wanted: &[(AllocId, u64)]) -> Result<bool> {
        let is_unreadable =
            |error: &anyhow::Error| error.downcast_ref().is_some_and(taskward_nomad::Error::is_unreadable);
        match self.fetch(session, wanted).await {
            Err(error) if is_unreadable(&error) => {}
            other => return other,
        }
        for &(id, index) in wanted {
            match self.fetch(session, &[(id, index)]).await {
                Err(error) if is_unreadable(&error) => {
                    report::give_up(session, id, format!("its job cannot be read: {error:#}")).await?;
                    self.seen.insert(id, index);
                }
                Ok(true) => {}
                other => return other,
            }
        }
        Ok(true)
    }

    async fn fetch(&mut self, session: &Session, wanted: &[(AllocId, u64)]) -> Result<bool> {
        let ids: Vec<String> = wanted.iter().map(|(id, _)| id.to_string()).collect();
        let newest = wanted.iter().map(|&(_, index)| index).max().unwrap_or_default();
        let request = Fetch {
            ids: ids.iter().map(String::as_str).collect(),
            blocking: blocking(newest.saturating_sub(1), LAG),
        };
        let allocs = session.rpc.call(&request, LAG + 3 * TIMEOUT).await?.allocs;

        // A large job takes long enough to read that it would delay others.
        let read = move || {
            let read = |mut alloc: Allocation| {
                let identities = std::mem::take(&mut alloc.signed_identities);
                Some((alloc.alloc_modify_index, identities, translate::assigned(alloc)?))
            };
            allocs.into_iter().filter_map(read).collect()
        };
        let mut read: Vec<_> = aside(read).await?;
        read.retain(|(index, _, assigned)| {
            wanted.iter().any(|(id, listed)| *id == assigned.id && listed <= index)
        });

        let (member, hooks) = (&session.member, &session.member.operations.hooks);
        let indexes: Vec<_> = read.iter().map(|(index, _, assigned)| (assigned.id, *index)).collect();
        let (identities, assigned): (Vec<_>, Vec<_>) =
            read.into_iter().map(|(_, identities, assigned)| ((assigned.id, identities), assigned)).unzip();
        identities.into_iter().for_each(|(id, identities)| hooks.add_identities(id, identities));
        member.tell(ServerCommand::Assign(assigned)).await;
        for &(id, _) in &indexes {
            if member.reconciler().alloc(id).is_none_or(|alloc| alloc.has_ended()) {
                hooks.forget_identities(id);
            }
        }
        let is_whole = indexes.len() == wanted.len();
        self.seen.extend(indexes);
        Ok(is_whole)
    }
}
