//! Nomad's HTTP API on a node of a cluster.
//!
//! Each route becomes a call of the protocol. One about this node is served by `calls`, as if a server had passed it
//! on, and any other goes to the servers. Either way the user's token goes with it, and is checked there.
//!
//! | Module | Concern |
//! |---|---|
//! | `routes` | the table |
//! | `access` | who may ask at all |
//! | `request`, `job`, `variables` | from a request to a call's arguments |
//! | `answer`, `streams`, `exec` | from the call's answer to a response |

mod access;
mod answer;
mod exec;
mod job;
mod request;
mod routes;
mod streams;
mod variables;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use taskward_model::ids::AllocId;
use taskward_nomad::Outgoing;
use taskward_operations::{HangUp, Peer};
use tokio::time::timeout;

use self::request::Asked;
use self::routes::{Place, Route, Shape};
use crate::session::{Session, TIMEOUT};
use crate::{Member, calls};

/// A status, and the plain text that Nomad's clients expect with it.
struct Error(u16, String);

type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn invalid(cause: impl ToString) -> Self {
        Self(400, cause.to_string())
    }

    fn internal(cause: impl ToString) -> Self {
        Self(500, cause.to_string())
    }
}

impl From<taskward_nomad::Error> for Error {
    fn from(error: taskward_nomad::Error) -> Self {
        let (status, text) = error.as_http();
        Self(status, text)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0).ok().filter(|status| status.as_u16() >= 400);
        (status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), self.1).into_response()
    }
}

/// Adds Nomad's API behind the routes of `own`.
pub fn extend(member: &Arc<Member>, own: Router) -> Router {
    let router = own.fallback_service(axum::routing::any(handle).with_state(Arc::clone(member)));
    router.layer(from_fn_with_state(Arc::clone(member), access::guard_task_socket))
}

async fn handle(State(member): State<Arc<Member>>, request: Request) -> Result<Response> {
    let asked = Asked::read(request).await?;
    let (route, subject) = routes::find(&asked)?;
    let turn = match access::admit(&member, &asked, route).await {
        Ok(turn) => turn,
        // Nomad's CLI asks a node for its logs and files first, and asks the servers only if the connection fails.
        Err(Error(403, _)) if asked.is_from_go() && asked.path.starts_with("/v1/client/fs/") => {
            return Ok(axum::Extension(HangUp).into_response());
        }
        Err(error) => return Err(error),
    };
    let is_shared = route.is_shared_with_browsers();
    let mut response = match asked.head.method {
        Method::OPTIONS => StatusCode::OK.into_response(),
        _ => Box::pin(serve(Call { member, asked, route, subject, _turn: turn })).await.into_response(),
    };
    // Nomad's UI comes from a server, and asks a node directly.
    if is_shared {
        let headers = [
            (header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"),
            (header::ACCESS_CONTROL_ALLOW_METHODS, "GET"),
            (header::ACCESS_CONTROL_ALLOW_HEADERS, "X-Nomad-Token, Authorization, Content-Type"),
        ];
        response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    }
    Ok(response)
}

/// A request that has been admitted.
struct Call {
    member: Arc<Member>,
    asked: Asked,
    route: &'static Route,
    /// What stands for the placeholder in the route's path.
    subject: String,
    _turn: access::Turn,
}

async fn serve(call: Call) -> Result<Response> {
    let arguments = call.arguments()?;
    match call.route.shape {
        Shape::Snapshot => streams::snapshot(&call),
        Shape::Stream | Shape::Events => streams::relay(call, arguments).await,
        Shape::Exec => exec::upgrade(call, arguments).await,
        Shape::Variable => variables::apply(&call, arguments).await,
        Shape::Registration => answer::respond(&call, job::add(&call, arguments).await?).await,
        _ => answer::respond(&call, arguments).await,
    }
}

impl Call {
    /// Returns a stream to whoever serves the call, and the method's name there.
    async fn open(&self) -> Result<(Outgoing, &'static str)> {
        let (member, query) = (&self.member, |name| self.asked.parameter(name).filter(|it| !it.is_empty()));
        let local = match self.route.place {
            Place::Servers => None,
            Place::Here => Some(self.route.method),
            Place::Node(method) => (query("server_id").is_none()
                && query("node_id").is_none_or(|id| id == member.identity.node_id))
            .then_some(method),
            Place::Alloc(method) => {
                let id: Option<AllocId> = query("allocID").unwrap_or(&self.subject).parse().ok();
                id.is_some_and(|id| member.reconciler().alloc(id).is_some()).then_some(method)
            }
        };
        let Some(method) = local else {
            return Ok((session(member).await?.rpc.connection.stream().await?, self.route.method));
        };
        let is_checked = member.host.config.has_acls() && !matches!(self.asked.peer, Peer::Operator);
        let acls = if is_checked { Some(session(member).await?.rpc) } else { None };
        let (outgoing, opened) = Outgoing::local();
        tokio::spawn(calls::serve(Arc::clone(member), acls, opened));
        Ok((outgoing, method))
    }
}

/// Waits out a change of server.
async fn session(member: &Member) -> Result<Session> {
    timeout(TIMEOUT, member.joined()).await.map_err(|_| Error(503, "the servers are out of reach".into()))
}
