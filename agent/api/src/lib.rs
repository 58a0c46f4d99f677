//! HTTP: the whole API on `api.sock`, and only metrics, health and the status page on the TCP port.
//!
//! `routes` has the table. Handlers hold no state of their own: they call an operation, or read the reconciler.

mod admission;
mod allocations;
mod answers;
mod connection;
mod control;
mod error;
mod events;
mod exec;
mod job_metrics;
mod job_report;
mod job_views;
mod jobs;
mod logs;
mod metrics;
mod node;
mod page;
mod port_views;
mod query;
mod rollouts;
mod routes;
mod variables;
mod why;

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::sync::Arc;

use anyhow::{Context, Result};
use taskward_operations::Operations;
use taskward_runtime::host::Host;
use taskward_supervisor::layout::with_socket_path;
use taskward_sys::On;
use tokio::net::{TcpListener, UnixListener};

use self::connection::{Bounds, serve};

const API: Bounds = Bounds { clients: 256, body_bytes: taskward_jobspec::MAX_BYTES };
const PUBLIC: Bounds = Bounds { clients: 128, body_bytes: 1024 };

pub struct Listeners {
    api: UnixListener,
    public: Option<TcpListener>,
}

impl Listeners {
    pub async fn bind(host: &Arc<Host>) -> Result<Self> {
        let public = match host.config.http {
            None => None,
            Some(address) => match TcpListener::bind(address).await {
                Err(error) if !host.config.http_configured => {
                    tracing::warn!(
                        "metrics are served on api.sock only: listen on {address}: {error}; set ports.http"
                    );
                    None
                }
                other => Some(other.with_context(|| format!("listen on {address}"))?),
            },
        };
        let host = Arc::clone(host);
        let api = tokio::task::spawn_blocking(move || bind_api(&host)).await??;
        Ok(Self { api: UnixListener::from_std(api)?, public })
    }

    pub fn serve(self, state: Operations) {
        if let Some(listener) = self.public.map(Arc::new) {
            let has_acls = state.host.config.cluster().is_some_and(|cluster| cluster.acl);
            let routers = (routes::public(state.clone()), routes::without_page(state.clone()));
            let accept = move || {
                let (listener, (public, without_page)) = (Arc::clone(&listener), routers.clone());
                async move {
                    let (stream, peer) = listener.accept().await?;
                    let is_local = peer.ip().to_canonical().is_loopback();
                    Ok((stream, if is_local || !has_acls { public } else { without_page }))
                }
            };
            tokio::spawn(serve(accept, PUBLIC));
        }
        let (listener, router) = (Arc::new(self.api), routes::full(state));
        let accept = move || {
            let (listener, router) = (Arc::clone(&listener), router.clone());
            async move { Ok((listener.accept().await?.0, router)) }
        };
        tokio::spawn(serve(accept, API));
    }
}

/// The socket is created where only root can reach it, and moved into place once its mode is set. It is in memory, and
/// `api.sock` is a lasting link to it, so this needs no free inode of the disk.
fn bind_api(host: &Host) -> Result<std::os::unix::net::UnixListener> {
    let group = host.config.taskward.api_group.as_deref().map(|name| {
        let group = nix::unistd::Group::from_name(name)?;
        anyhow::Ok(
            group
                .with_context(|| format!("taskward.api_group names {name:?}, which is no group"))?
                .gid
                .as_raw(),
        )
    });
    let group = group.transpose()?;

    let (sockets, link) = (host.layout.sockets(), host.layout.api_socket());
    let (private, socket) = (sockets.join("private"), sockets.join("api.sock"));
    let hidden = private.join("api.sock");
    DirBuilder::new().recursive(true).mode(0o700).create(&private).on("create", &private)?;
    let _ = std::fs::remove_file(&hidden);
    let listener =
        with_socket_path("listen on", &hidden, |path| std::os::unix::net::UnixListener::bind(path))?;
    listener.set_nonblocking(true)?;
    let mode = std::fs::Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 });
    std::os::unix::fs::chown(&hidden, None, group)
        .and_then(|()| std::fs::set_permissions(&hidden, mode))
        .and_then(|()| std::fs::rename(&hidden, &socket))
        .on("create", &socket)?;
    let target = socket.strip_prefix(host.layout.root())?;
    if !std::fs::read_link(&link).is_ok_and(|found| found == target) {
        let _ = std::fs::remove_file(&link);
        std::os::unix::fs::symlink(target, &link).on("create", &link)?;
    }
    Ok(listener)
}
