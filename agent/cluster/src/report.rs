//! Reports the state of allocations to the servers.
//!
//! One report is in flight at a time, and has each allocation whole and as it is now. So a slow
//! server makes reports fewer but no queue longer, and only one that an earlier session left
//! unanswered can overtake another.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use taskward_model::environment::BRIDGE_INTERFACE;
use taskward_model::ids::AllocId;
use taskward_model::lifecycle::{self, Alloc};
use taskward_nomad::Time;
use taskward_nomad::messages::allocs::{Health, NetworkStatus, Report, TaskState, Update};
use taskward_operations::types::word;
use taskward_operations::views;
use taskward_reconciler::ServerCommand;
use taskward_runtime::{clock, netns};
use taskward_supervisor::layout::Layout;

use crate::Member;
use crate::session::{Session, TIMEOUT};

/// Each report is a write to the whole cluster, so changes that come together share one.
const GATHER: Duration = Duration::from_millis(5);
const UNMOUNT_POLL: Duration = Duration::from_millis(100);
const MAX_ALLOCS: usize = 128;
/// The number of task events that Nomad's client keeps.
const MAX_EVENTS: usize = 10;

pub async fn run(session: &Session) -> Result<Infallible> {
    let mut changes = session.member.operations.reconciler.index.clone();
    loop {
        changes.mark_unchanged();
        let time_limit = if flush(session).await? { Duration::MAX } else { UNMOUNT_POLL };
        tokio::time::timeout(time_limit, changes.changed()).await.unwrap_or(Ok(()))?;
        tokio::time::sleep(GATHER).await;
    }
}

/// An unanswered report may still be applied after a later one, so its allocations are reported again.
pub async fn repeat_unanswered(session: &Session) -> Result<Infallible> {
    for (pause, is_last_time) in
        [(Duration::from_secs(10), false), (Duration::from_mins(1), false), (Duration::from_mins(10), true)]
    {
        tokio::time::sleep(pause).await;
        session.member.tell(ServerCommand::RepeatUnanswered { is_last_time }).await;
    }
    std::future::pending().await
}

/// Stops the allocation if we have it, and otherwise reports it as failed.
pub async fn give_up(session: &Session, id: AllocId, reason: String) -> Result<()> {
    tracing::error!(alloc = id.short(), "{reason}");
    let member = &session.member;
    if member.reconciler().alloc(id).is_some() {
        member.tell(ServerCommand::Stop(id, reason)).await;
    } else {
        let update = Update {
            id: id.to_string(),
            node_id: member.identity.node_id.clone(),
            client_status: lifecycle::ClientStatus::Failed.as_str(),
            client_description: reason,
            task_states: Default::default(),
            network_status: None,
            deployment_status: Some(Health { healthy: false, timestamp: Time(clock::now().wall) }),
        };
        session.rpc.call(&Report { updates: vec![update] }, TIMEOUT).await?;
    }
    Ok(())
}

/// Returns whether everything has been reported.
///
/// The end of an allocation is held back while its CSI volumes are mounted. Servers that know of it ask us to unmount
/// them, but if that fails once they detach the volumes all the same.
pub async fn flush(session: &Session) -> Result<bool> {
    let (member, mut held_back) = (&session.member, Vec::new());
    let csi = &member.operations.hooks.csi;
    loop {
        member.tell(ServerCommand::BeginReport(MAX_ALLOCS)).await;
        let (count, updates, ended): (_, Vec<_>, Vec<_>) = {
            let reconciler = member.reconciler();
            let is_over = |alloc: &Alloc| alloc.state.tasks.values().all(lifecycle::TaskState::is_dead);
            let (early, due): (Vec<_>, Vec<_>) = reconciler
                .in_report()
                .partition(|alloc| is_over(alloc) && !csi.is_detachable(alloc.state.id));
            held_back.extend(early.iter().map(|alloc| alloc.state.id));
            let ended = due.iter().filter(|alloc| alloc.has_ended()).map(|alloc| alloc.state.id);
            (
                early.len() + due.len(),
                due.iter().map(|alloc| update(alloc, member)).collect(),
                ended.collect(),
            )
        };
        if !updates.is_empty() {
            session.rpc.call(&Report { updates }, 2 * TIMEOUT).await?;
        }
        if count > 0 {
            member.tell(ServerCommand::ReportAccepted(ended)).await;
        }
        if count < MAX_ALLOCS {
            break;
        }
    }
    let is_all = held_back.is_empty();
    if !is_all {
        member.tell(ServerCommand::HeldBack(held_back)).await;
    }
    Ok(is_all)
}

fn update(alloc: &Alloc, member: &Member) -> Update {
    let healthy = alloc.state.health.is_healthy();
    Update {
        id: alloc.state.id.to_string(),
        node_id: member.identity.node_id.clone(),
        network_status: network_status(alloc, &member.host.layout),
        client_status: alloc.client_status().as_str(),
        client_description: views::client_description(alloc),
        task_states: alloc
            .state
            .tasks
            .iter()
            .map(|(name, task)| (name.0.clone(), task_state(task)))
            .collect(),
        deployment_status: healthy.map(|healthy| Health { healthy, timestamp: Time(clock::now().wall) }),
    }
}

/// The record is in memory, so reading it does not block.
fn network_status(alloc: &Alloc, layout: &Layout) -> Option<NetworkStatus> {
    let id = alloc.group().filter(|group| group.network.mode.forwards_ports()).map(|_| alloc.state.id)?;
    let address_ipv6 = netns::ipv6_address(layout, id).map(|ip| ip.to_string()).unwrap_or_default();
    Some(NetworkStatus {
        interface_name: BRIDGE_INTERFACE,
        address: netns::address(layout, id)?.to_string(),
        address_ipv6,
    })
}

fn task_state(task: &lifecycle::TaskState) -> TaskState {
    let latest = task.events.iter().skip(task.events.len().saturating_sub(MAX_EVENTS));
    TaskState {
        state: word(views::state(task)),
        failed: task.has_failed(),
        restarts: task.restarts,
        started_at: task.process.map(|process| Time(process.started)),
        finished_at: task.finished.map(Time),
        last_restart: task.last_restart.map(Time),
        events: latest.map(views::event).collect(),
    }
}
