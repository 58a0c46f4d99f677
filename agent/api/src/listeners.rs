//! Where HTTP is served: on `api.sock`, on the TCP port's addresses, and on each task's socket.

use std::collections::HashMap;
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::sync::Arc;
use std::task::Poll;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::HeaderMap;
use axum::middleware::map_response;
use axum::response::Response;
use taskward_nomad::Acceptor;
use taskward_operations::{Operations, Peer};
use taskward_runtime::host::Host;
use taskward_supervisor::layout::with_socket_path;
use taskward_sys::On;
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use crate::connection::{Bounds, Socket, TO_SEND, accept_all, serve};
use crate::{error, routes, task_api};

static OF_OPERATOR: Semaphore = Semaphore::const_new(8);
static OF_TASKS: Semaphore = Semaphore::const_new(2);
static OF_NETWORK: Semaphore = Semaphore::const_new(2);

const OPERATOR: Bounds =
    Bounds { body_bytes: taskward_jobspec::MAX_BYTES, large_bodies: &OF_OPERATOR, has_json_errors: true };
/// A standalone node only answers questions there.
const READ_ONLY: Bounds = Bounds { body_bytes: 1024, large_bodies: &OF_NETWORK, has_json_errors: true };
const NETWORK: Bounds = Bounds { body_bytes: 4 << 20, large_bodies: &OF_NETWORK, has_json_errors: false };
const TASK: Bounds = Bounds { large_bodies: &OF_TASKS, ..NETWORK };

pub struct Listeners {
    api: UnixListener,
    ports: Vec<TcpListener>,
}

impl Listeners {
    pub async fn bind(host: &Arc<Host>) -> Result<Self> {
        let mut ports = Vec::new();
        for &address in &host.config.http.addresses {
            match TcpListener::bind(address).await {
                Err(error) if !host.config.http.is_configured => {
                    tracing::warn!(
                        "metrics are served on api.sock only: listen on {address}: {error}; set ports.http"
                    )
                }
                other => ports.push(other.with_context(|| format!("listen on {address}"))?),
            }
        }
        let host = Arc::clone(host);
        let api = tokio::task::spawn_blocking(move || bind_api(&host)).await??;
        Ok(Self { api: UnixListener::from_std(api)?, ports })
    }

    /// In a cluster, `cluster` adds Nomad's API behind the routes that it is given.
    pub fn serve(
        self,
        state: &Operations,
        tls: watch::Receiver<Option<Acceptor>>,
        cluster: Option<&dyn Fn(Router) -> Router>,
    ) {
        let headers = HeaderMap::try_from(
            &state.host.config.http.headers.clone().into_iter().collect::<HashMap<_, _>>(),
        )
        .unwrap_or_default();
        let add_headers =
            map_response(move |response: Response| std::future::ready((headers.clone(), response)));
        let extended = |own: Router| {
            match cluster {
                Some(extend) => extend(own),
                None => own.fallback(error::lacking),
            }
            .layer(add_headers.clone())
        };
        let (bounds, clients) = if cluster.is_some() { (NETWORK, 512) } else { (READ_ONLY, 128) };
        let local = extended(routes::public(state.clone()));
        let remote = if state.host.config.has_acls() {
            extended(routes::without_page(state.clone()))
        } else {
            local.clone()
        };
        let (ports, routers) = (Arc::new(self.ports), Arc::new([local, remote]));
        tokio::spawn(accept_all(clients, move || {
            let (ports, routers, tls) = (Arc::clone(&ports), Arc::clone(&routers), tls.clone());
            async move {
                let (stream, from) = std::future::poll_fn(|context| {
                    ports
                        .iter()
                        .map(|port| port.poll_accept(context))
                        .find(Poll::is_ready)
                        .unwrap_or(Poll::Pending)
                })
                .await?;
                let (peer, tls) = (Peer::Network { from, to: stream.local_addr()? }, tls.borrow().clone());
                let router = routers[usize::from(!from.ip().to_canonical().is_loopback())].clone();
                Ok(async move {
                    if let Some(stream) = secure(stream, tls).await {
                        serve(stream, peer, router, bounds).await;
                    }
                })
            }
        }));

        let (listener, router) = (Arc::new(self.api), extended(routes::full(state.clone())));
        tokio::spawn(accept_all(256, move || {
            let (listener, router) = (Arc::clone(&listener), router.clone());
            async move { Ok(serve(Box::new(listener.accept().await?.0), Peer::Operator, router, OPERATOR)) }
        }));

        let (router, bounds) = match cluster {
            Some(extend) => (extend(routes::monitoring().with_state(state.clone())), TASK),
            None => (task_api::routes(state.clone()), READ_ONLY),
        };
        let hooks = Arc::clone(&state.hooks);
        tokio::spawn(async move {
            while let Some((stream, permit)) = hooks.api_sockets.accept().await {
                let work = serve(Box::new(stream), Peer::Task, router.clone(), bounds);
                tokio::spawn(async move {
                    work.await;
                    drop(permit);
                });
            }
        });
    }
}

/// Returns `None` if the handshake fails.
async fn secure(stream: TcpStream, tls: Option<Acceptor>) -> Option<Box<dyn Socket>> {
    stream.set_nodelay(true).ok()?;
    Some(match tls {
        Some(tls) => Box::new(timeout(TO_SEND, Box::pin(tls.accept(stream))).await.ok()?.ok()?),
        None => Box::new(stream),
    })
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
