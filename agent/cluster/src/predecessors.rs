//! Tells the reconciler when a predecessor that we did not run has ended, and brings its disk here.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use taskward_model::ids::AllocId;
use taskward_nomad::messages::allocs::{Allocation, Watch};
use taskward_reconciler::{ServerCommand, ServerStatus};
use taskward_runtime::blocking::AbortOnDrop;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::follow::blocking;
use crate::session::TIMEOUT;
use crate::{Member, migration, translate};

const WATCH: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

/// It outlasts sessions, so that a change of server does not start a large transfer again.
pub async fn watch(member: &Arc<Member>) {
    let (mut watches, mut followed) = (HashMap::<AllocId, AbortOnDrop>::new(), member.followed.subscribe());
    loop {
        let waiting: HashMap<AllocId, AllocId> =
            member.reconciler().waiting_for_other_nodes().into_iter().collect();
        watches.retain(|id, _| waiting.contains_key(id));
        for (id, earlier) in waiting {
            watches
                .entry(id)
                .or_insert_with(|| AbortOnDrop::spawn(await_one(Arc::clone(member), id, earlier)));
        }
        // An allocation may also stop waiting by itself, which the servers do not tell us.
        let _ =
            tokio::time::timeout(if watches.is_empty() { Duration::MAX } else { RETRY }, followed.changed())
                .await;
    }
}

async fn await_one(member: Arc<Member>, id: AllocId, earlier: AllocId) {
    let ended = end_of(&member, earlier).await;
    let alloc = member.reconciler().alloc(id).cloned();
    let disk = match alloc.filter(|alloc| alloc.group().is_some_and(|group| group.sticky)) {
        Some(alloc) => {
            let fetch = async {
                migration::fetch(
                    &member,
                    &alloc,
                    &ended.context("the servers no longer have its predecessor")?,
                )
                .await
            };
            Some(fetch.await.map_err(|error| format!("{error:#}")))
        }
        None => None,
    };
    member.tell(ServerCommand::PredecessorEnded(id, disk)).await;
}

/// Returns `None` if the servers have forgotten the allocation.
async fn end_of(member: &Member, id: AllocId) -> Option<Allocation> {
    let (id, mut index) = (id.to_string(), 0);
    loop {
        match look(member, &id, index).await {
            Ok((Some(alloc), newer)) if translate::server_status(&alloc) == ServerStatus::Live => {
                index = newer
            }
            // An allocation on a disconnected node may never report its end, and the servers have chosen to replace it.
            Ok((found, _)) => return found,
            Err(error) => {
                tracing::warn!("look for the end of allocation {id}: {error:#}");
                sleep(RETRY).await;
            }
        }
    }
}

async fn look(member: &Member, id: &str, index: u64) -> Result<(Option<Allocation>, u64)> {
    static WATCHES: Semaphore = Semaphore::const_new(128);
    let (_turn, session) = (WATCHES.acquire().await?, member.joined().await);
    let found = session.rpc.call(&Watch { id, blocking: blocking(index, WATCH) }, WATCH + TIMEOUT).await?;
    Ok((found.alloc, found.index))
}
