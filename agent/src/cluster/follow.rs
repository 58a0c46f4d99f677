//! Follows what the servers want of this node.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use taskward_model::ids::AllocId;
use taskward_nomad::messages::Blocking;
use taskward_nomad::messages::allocs::{Fetch, List, Listed, Watch};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::session::{PATIENCE, Session};
use super::translate;
use crate::reconciler::Belief;

const LONG_POLL: Duration = Duration::from_secs(240);
/// How long a follower gets to catch up with the index that we ask for.
const LAG: Duration = Duration::from_secs(2);
/// Each comes with its whole job.
const FETCHED_AT_ONCE: usize = 16;
const MAX_WATCHES: usize = 128;
const WATCH: Duration = Duration::from_secs(10);
/// Many changes cause one look for allocations that wait.
const GATHER: Duration = Duration::from_millis(20);

/// It outlives sessions, so that a new one fetches only what has changed.
#[derive(Default)]
pub struct Follower {
    /// The index of each allocation as the reconciler has it.
    seen: HashMap<AllocId, u64>,
    index: u64,
}

fn blocking(min_query_index: u64, wait: Duration) -> Blocking {
    Blocking { min_query_index, max_query_time: wait.as_nanos() as u64, allow_stale: true }
}

pub async fn list(session: &Session, blocking: Blocking) -> Result<Listed> {
    let identity = &session.member.identity;
    // Servers add up to a sixteenth.
    let patience = Duration::from_nanos(blocking.max_query_time).mul_f64(1.1) + PATIENCE;
    session.call(&List { node_id: &identity.node_id, secret_id: &identity.secret, blocking }, patience).await
}

impl Follower {
    /// Returns once the reconciler has all that the leader has.
    pub async fn catch_up(&mut self, session: &Session) -> Result<()> {
        while !self.apply(session, list(session, Blocking::default()).await?).await? {}
        Ok(())
    }

    pub async fn follow(&mut self, session: &Session) -> Result<Infallible> {
        loop {
            let listed = list(session, blocking(self.index, LONG_POLL)).await?;
            // A follower that lags would make live allocations look deleted.
            if listed.index > self.index {
                self.apply(session, listed).await?;
            }
        }
    }

    /// Returns `false` if the list was out of date.
    async fn apply(&mut self, session: &Session, listed: Listed) -> Result<bool> {
        let wanted: HashMap<AllocId, u64> =
            listed.allocs.iter().filter_map(|(id, &index)| Some((id.parse().ok()?, index))).collect();
        let mut changed: Vec<(AllocId, u64)> = wanted.iter().map(|(&id, &index)| (id, index)).collect();
        changed.retain(|(id, index)| self.seen.get(id).is_none_or(|seen| seen < index));

        // Most wake-ups are only the echo of our own reports.
        if !changed.is_empty() || self.seen.len() != wanted.len() || wanted.is_empty() {
            self.seen.retain(|id, _| wanted.contains_key(id));
            let known = session
                .member
                .ask(move |reconciler| reconciler.keep_only(|id| wanted.contains_key(&id)))
                .await;
            // Stops come before starts, which may need their ports.
            changed.sort_by_key(|(id, index)| (!known.contains(id), *index));
        }
        for chunk in changed.chunks(FETCHED_AT_ONCE) {
            if !self.fetch(session, chunk).await? {
                sleep(GATHER).await;
                return Ok(false);
            }
        }
        self.index = listed.index;
        session.member.followed.send_replace(listed.index);
        Ok(true)
    }

    async fn fetch(&mut self, session: &Session, wanted: &[(AllocId, u64)]) -> Result<bool> {
        let ids: Vec<String> = wanted.iter().map(|(id, _)| id.to_string()).collect();
        let newest = wanted.iter().map(|&(_, index)| index).max().unwrap_or_default();
        let request = Fetch {
            ids: ids.iter().map(String::as_str).collect(),
            blocking: blocking(newest.saturating_sub(1), LAG),
        };
        let allocs = session.call(&request, LAG + 3 * PATIENCE).await?.allocs;

        // A large job takes long enough to read that it would delay others.
        let read = move || {
            allocs.into_iter().map(|alloc| (alloc.alloc_modify_index, translate::assigned(alloc))).collect()
        };
        let read: Vec<_> = spawn_blocking(read).await?;
        let fresh = read.into_iter().filter_map(|(index, assigned)| {
            let assigned = assigned?;
            wanted
                .iter()
                .any(|&(id, listed)| id == assigned.id && listed <= index)
                .then_some(((assigned.id, index), assigned))
        });
        let (indexes, assigned): (Vec<_>, Vec<_>) = fresh.unzip();
        session
            .member
            .ask(|reconciler| assigned.into_iter().for_each(|assigned| reconciler.assign(assigned)))
            .await;
        let is_whole = indexes.len() == wanted.len();
        self.seen.extend(indexes);
        Ok(is_whole)
    }
}

/// Tells the reconciler when a predecessor on another node has ended. The wait has its own deadline.
pub async fn watch_other_nodes(session: &Session) -> Result<Infallible> {
    let (member, mut watches, mut watched) = (&session.member, FuturesUnordered::new(), HashSet::new());
    let mut followed = member.followed.subscribe();
    loop {
        for (id, predecessor) in member.ask(|reconciler| reconciler.waiting_for_other_nodes()).await {
            if watched.len() < MAX_WATCHES && watched.insert(id) {
                watches.push(async move { (id, has_ended(session, predecessor).await) });
            }
        }
        // Both are cancel-safe.
        tokio::select! {
            _ = followed.changed() => {}
            Some((id, has_ended)) = watches.next() => {
                watched.remove(&id);
                if has_ended {
                    member.ask(move |reconciler| reconciler.predecessor_has_ended(id)).await;
                }
            }
        }
    }
}

/// Returns `false` after a while, or at the allocation's next change.
async fn has_ended(session: &Session, id: AllocId) -> bool {
    let (id, mut index) = (id.to_string(), 0);
    for _ in 0..2 {
        match session.call(&Watch { id: &id, blocking: blocking(index, WATCH) }, WATCH + PATIENCE).await {
            // One whose node is out of touch may never say, and the servers have chosen to replace it.
            Ok(found)
                if found.alloc.as_ref().is_none_or(|alloc| translate::belief(alloc) != Belief::Live) =>
            {
                return true;
            }
            Ok(found) => index = found.index,
            Err(error) => {
                tracing::warn!("look for the end of allocation {id}: {error:#}");
                sleep(LAG).await;
            }
        }
    }
    false
}
