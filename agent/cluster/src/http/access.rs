//! Who may use the API. With ACLs, the token decides the rest.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header;
use axum::middleware::Next;
use axum::response::Response;
use taskward_nomad::messages::acl::Identify;
use taskward_operations::{Peer, token};
use taskward_runtime::blocking::INVESTIGATING;
use taskward_runtime::host::Host;
use taskward_runtime::socket_diag;
use taskward_supervisor::main_cgroup;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::request::Asked;
use super::routes::Route;
use super::{Error, Result, session};
use crate::Member;
use crate::acl::DENIED;
use crate::session::TIMEOUT;

/// A share of the port's connections. Some are never given out, so that long requests cannot keep a scrape out.
pub type Turn = Option<SemaphorePermit<'static>>;

pub async fn admit(member: &Member, asked: &Asked, route: &Route) -> Result<Turn> {
    static ANYONE: Semaphore = Semaphore::const_new(128);
    static KNOWN: Semaphore = Semaphore::const_new(256);
    let (config, Peer::Network { from, to }) = (&member.host.config, asked.peer) else { return Ok(None) };
    let is_trusted = config.http.is_open || config.https().is_some_and(|tls| tls.verify_https_client);
    let is_known = match () {
        () if is_trusted => true,
        () if config.has_acls() => !asked.token.is_empty(),
        () if route.is_public => false,
        () => {
            // A browser may run as root, and any page can make it send a request.
            let is_browser = [header::ORIGIN.as_str(), "sec-fetch-site"]
                .iter()
                .any(|name| asked.head.headers.contains_key(*name));
            let host = Arc::clone(&member.host);
            if is_browser
                || !INVESTIGATING.run(move || is_root(&host, from, to)).await.map_err(Error::internal)?
            {
                let advice = "with neither ACLs nor client certificates, this route is for root on the node itself; ask a server, or set `taskward.open_api`";
                return Err(Error(403, format!("{DENIED}: {advice}")));
            }
            true
        }
    };
    let turn = if is_known { &KNOWN } else { &ANYONE }.try_acquire();
    turn.map(Some).map_err(|_| Error(429, "too many requests are under way".into()))
}

/// Whether the connection's other end belongs to root on this machine. A task is not that, whichever user it runs as.
fn is_root(host: &Host, from: SocketAddr, to: SocketAddr) -> bool {
    let socket = socket_diag::connecting(from, to).ok().flatten().filter(|socket| socket.uid == 0);
    let (Some(cgroup), Ok(runs)) = (socket.and_then(|socket| socket.cgroup), host.tree.descendants()) else {
        return false;
    };
    let containers = runs.iter().filter_map(|(run, _)| main_cgroup(run));
    let mut inner = containers.flat_map(|main| {
        main.descendants().into_iter().flatten().map(|(_, id)| id).chain(main.id()).collect::<Vec<_>>()
    });
    !runs.iter().any(|&(_, id)| id == cgroup) && !inner.any(|id| id == cgroup)
}

/// On a task's socket every request needs a token that the servers know, even without ACLs.
pub async fn guard_task_socket(
    State(member): State<Arc<Member>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    if let Some(Peer::Task) = request.extensions().get() {
        let token = Some(token(request.headers()))
            .filter(|token| !token.is_empty())
            .ok_or(Error(401, "Unauthorized".into()))?;
        let identity = match session(&member).await?.rpc.call_as(&token, &Identify {}, TIMEOUT).await {
            Ok(answer) => answer.identity,
            Err(error) if error.downcast_ref().is_some_and(taskward_nomad::Error::is_denial) => {
                Default::default()
            }
            Err(error) => return Err(Error::internal(format!("check the token: {error:#}"))),
        };
        // Without ACLs, servers take any text for a token.
        let is_user = identity.token.is_some_and(|token| token.accessor != "anonymous")
            && member.host.config.has_acls();
        if identity.claims.is_none() && !is_user {
            return Err(Error(403, "Forbidden".into()));
        }
    }
    Ok(next.run(request).await)
}
