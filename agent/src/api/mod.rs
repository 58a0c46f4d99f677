//! HTTP: the whole API on `api.sock`, and only metrics and health on the TCP port.

mod admission;
mod control;
mod exec;
pub mod job_report;
mod logs;
mod routes;
pub mod types;
mod variables;
pub mod views;

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use taskward_supervisor::layout::with_socket_path;
use taskward_sys::On;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::Semaphore;

use crate::daemon::Host;
use crate::reconciler::Handle;

/// Clients beyond these wait in the listen queue, so that they cannot use up our descriptors.
const MAX_API_CLIENTS: usize = 256;
const MAX_PUBLIC_CLIENTS: usize = 128;
const IDLE_CLIENT: Duration = Duration::from_secs(5);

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

    pub fn serve(self, host: &Arc<Host>, reconciler: Handle) {
        let state = routes::Api { host: Arc::clone(host), reconciler };
        if let Some(listener) = self.public.map(Arc::new) {
            let accept = move || {
                let listener = Arc::clone(&listener);
                async move { Ok(listener.accept().await?.0) }
            };
            tokio::spawn(serve(accept, routes::public(state.clone()), MAX_PUBLIC_CLIENTS));
        }
        let listener = Arc::new(self.api);
        let accept = move || {
            let listener = Arc::clone(&listener);
            async move { Ok(listener.accept().await?.0) }
        };
        tokio::spawn(serve(accept, routes::full(state), MAX_API_CLIENTS));
    }
}

/// Made where only root can reach it, and moved into place once its mode is set.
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

    let hidden = host.layout.records().join("api.sock");
    let _ = std::fs::remove_file(&hidden);
    let listener =
        with_socket_path("listen on", &hidden, |path| std::os::unix::net::UnixListener::bind(path))?;
    listener.set_nonblocking(true)?;
    let mode = std::fs::Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 });
    std::os::unix::fs::chown(&hidden, None, group)
        .and_then(|()| std::fs::set_permissions(&hidden, mode))
        .and_then(|()| std::fs::rename(&hidden, host.layout.api_socket()))
        .on("create", host.layout.api_socket())?;
    Ok(listener)
}

async fn serve<S, F>(accept: impl Fn() -> F, router: Router, limit: usize)
where
    F: Future<Output = std::io::Result<S>>,
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let places = Arc::new(Semaphore::new(limit));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let Ok(stream) = accept().await else {
            // Out of descriptors, most likely, and the client is still in the queue.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let service = TowerToHyperService::new(router.clone());
        tokio::spawn(async move {
            let mut http = hyper::server::conn::http1::Builder::new();
            let connection = http.timer(TokioTimer::new()).header_read_timeout(IDLE_CLIENT);
            // A client that goes away is its own concern.
            let _ = connection.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
            drop(place);
        });
    }
}
