//! Moves an ephemeral disk between nodes, either of which may run Nomad's client.
//!
//! The new allocation's node asks the old one's HTTP port for a tar archive of `alloc/data` and of each task's `local`.

mod receive;
mod send;

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use taskward_config::Endpoint;
use taskward_model::ids::AllocId;
use taskward_model::lifecycle::Alloc;
use taskward_nomad::messages::allocs::Allocation;
use taskward_nomad::messages::node::Read;
use taskward_runtime::blocking::BUILDING;
use taskward_runtime::budget::Budget;
use taskward_runtime::{allocdir, helper};
use taskward_sys::confined::Dir;
use tokio::time::{Instant, sleep};

pub use self::receive::serve;
use self::receive::{Failure, Order};
pub(crate) use self::send::{Departures, snapshot};
use crate::Member;
use crate::session::TIMEOUT;

/// How long the other node may be out of reach, as during a restart of its agent, before the disk is given up.
const PATIENCE: Duration = Duration::from_mins(5);
const RETRY: Duration = Duration::from_secs(2);
/// A transfer that stalls ends much sooner.
const LONGEST_TRANSFER: Duration = Duration::from_hours(24);
const ARRIVING: &str = "%arriving";

/// A directory that is migrated: its parent's name in the archive and on our disk, and its own name.
type Part = (String, String, String);

fn parts(alloc: &Alloc) -> Vec<Part> {
    let on_disk = |task| {
        allocdir::task(alloc.state.id, task).file_name().unwrap_or_default().to_string_lossy().into_owned()
    };
    let tasks = alloc.state.tasks.keys().map(|task| (task.0.clone(), on_disk(task), "local".into()));
    [("alloc".into(), "alloc".into(), "data".into())].into_iter().chain(tasks).collect()
}

/// The entry by which a sender says that the archive is incomplete.
fn error_entry(alloc: &str) -> String {
    format!("NOMAD-{alloc}-ERROR.txt")
}

/// Puts the predecessor's data where the allocation's directory is built from.
pub(crate) async fn fetch(member: &Member, alloc: &Alloc, earlier: &Allocation) -> Result<()> {
    let (id, allocs) = (alloc.state.id, member.host.layout.allocs());
    let arrived = allocs.join(allocdir::migrated(id));
    if BUILDING.run(move || arrived.exists()).await? {
        return Ok(());
    }
    if earlier.node_id == member.identity.node_id {
        let (earlier, parts) = (earlier.id.parse().ok().context("its predecessor has no id")?, parts(alloc));
        return BUILDING.run(move || take_from_nomad(&allocs, id, earlier, &parts)).await?;
    }
    ensure!(alloc.may_migrate(), "its predecessor ran on another node, and `migrate` is not set");
    let mut first_failure = None;
    loop {
        let Failure { cause, is_final } = match attempt(member, alloc, earlier).await? {
            Ok(()) => return Ok(()),
            Err(failure) => failure,
        };
        ensure!(!is_final && first_failure.get_or_insert_with(Instant::now).elapsed() < PATIENCE, cause);
        tracing::warn!(alloc = id.short(), "trying the migration again, since {cause}");
        sleep(RETRY).await;
    }
}

async fn attempt(member: &Member, alloc: &Alloc, earlier: &Allocation) -> Result<Result<(), Failure>> {
    static TRANSFERS: LazyLock<Budget> = LazyLock::new(|| Budget::new(8));
    let _turn = TRANSFERS.take(&alloc.family()).await;
    let node = match member.joined().await.rpc.call(&Read { node_id: &earlier.node_id }, TIMEOUT).await {
        Ok(found) => found.node,
        Err(error) => {
            return Ok(Err(Failure {
                cause: format!("its predecessor's node is unknown: {error:#}"),
                is_final: false,
            }));
        }
    };
    ensure!(!node.name.is_empty(), "the servers no longer have its predecessor's node");
    ensure!(
        !node.http_address.is_empty(),
        "the node {:?} serves HTTP only on loopback; set `bind_addr` there",
        node.name
    );
    let (id, config) = (alloc.state.id, &member.host.config);
    let mut endpoint = Endpoint { url: format!("http://{}", node.http_address), ..Endpoint::default() };
    endpoint.token = member.migrate_tokens.borrow().get(&id.to_string()).cloned();
    if node.tls_enabled {
        let reloaded = member
            .tls
            .borrow()
            .as_ref()
            .map(|tls| tls.files.clone())
            .map(|it| (it.authority, it.certificate, it.key));
        let configured = config.tls.clone().map(|it| (it.ca_file, it.cert_file, it.key_file));
        let Some((authority, certificate, key)) = reloaded.or(configured) else {
            bail!("the node {:?} uses TLS, and this one has no `tls` block", node.name)
        };
        endpoint = Endpoint {
            url: format!("https://{}", node.http_address),
            ca_file: Some(authority),
            identity: Some((certificate, key)),
            server_name: Some(format!("client.{}.nomad", config.region)),
            ..endpoint
        };
    }
    let order = Order {
        endpoint,
        allocs: member.host.layout.allocs(),
        alloc: id,
        earlier: earlier.id.clone(),
        parts: parts(alloc),
    };
    let outcome: Result<(), Failure> = helper::call("receive", &order, LONGEST_TRANSFER)
        .await
        .unwrap_or_else(|error| Err(Failure { cause: format!("{error:#}"), is_final: false }));
    Ok(outcome.map_err(|failure| Failure {
        cause: format!("it could not be fetched from the node {:?}: {}", node.name, failure.cause),
        is_final: failure.is_final || node.status != "ready",
    }))
}

/// The allocation's directory, and one in it for the data, which only root can enter.
fn prepare(allocs: &Path, id: AllocId, is_resumed: bool) -> Result<(Dir, Dir)> {
    let own = Dir::trusted(allocs)?.ensure_dir(&id.to_string(), 0o711, (0, 0))?;
    if !is_resumed {
        own.remove_tree(ARRIVING.as_ref())?;
    }
    let arriving = own.ensure_dir(ARRIVING, 0o700, (0, 0))?;
    Ok((own, arriving))
}

fn publish(own: &Dir, id: AllocId) -> Result<()> {
    Ok(own.move_to(ARRIVING, own, allocdir::migrated(id).file_name().unwrap_or_default())?)
}

/// The predecessor ran on this node under Nomad's client, whose directories have the same layout. What an interrupted
/// attempt has moved already is the only copy, so it stays.
fn take_from_nomad(allocs: &Path, id: AllocId, earlier: AllocId, parts: &[Part]) -> Result<()> {
    let source = Dir::trusted(allocs)?.dir(earlier.to_string()).ok();
    let source =
        source.with_context(|| format!("the directory of allocation {} is gone", earlier.short()))?;
    let (own, arriving) = prepare(allocs, id, true)?;
    for (written, on_disk, name) in parts {
        if let Some(parent) = source.dir(written).ok().filter(|parent| parent.dir(name).is_ok()) {
            parent.move_to(name, &arriving.ensure_dir(on_disk, 0o700, (0, 0))?, name)?;
        }
    }
    publish(&own, id)
}
