//! Limits what one client can use: a connection slot, a bounded body, and a bounded time to send and to read.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::HttpBody;
use axum::http::{Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use taskward_operations::{HangUp, Peer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::{sleep, timeout};

use crate::error::{Error, Result};

/// The time that a client gets to send a request's headers, and again its body.
pub const TO_SEND: Duration = Duration::from_secs(5);
/// The time that a client gets to read a response that is not a stream. It is longer than `TO_SEND`, so an idle
/// connection has closed by then.
const TO_READ: Duration = Duration::from_secs(10);

const SMALL_BODY_BYTES: u64 = 128 << 10;

#[derive(Clone, Copy)]
pub struct Bounds {
    pub body_bytes: usize,
    /// Bodies are read whole, so only a few large ones are taken at a time.
    pub large_bodies: &'static Semaphore,
    /// Nomad's API has errors in plain text, and ours in JSON.
    pub has_json_errors: bool,
}

/// Takes a permit for a stream or a blocking query. There are fewer permits than connections, so that long-lived
/// requests cannot lock out a `stop`.
pub fn take_stream_permit() -> Result<SemaphorePermit<'static>> {
    static STREAMS: Semaphore = Semaphore::const_new(160);
    let message = "too many streams and blocking queries are open; close some";
    STREAMS.try_acquire().map_err(|_| Error::new(StatusCode::SERVICE_UNAVAILABLE, message))
}

/// Serves at most this many clients at once. Others wait in the listen queue, so that they cannot use up our
/// descriptors. `accept` gives the work of serving one.
pub async fn accept_all<F, C>(clients: usize, accept: impl Fn() -> F)
where
    F: Future<Output = std::io::Result<C>>,
    C: Future<Output = ()> + Send + 'static,
{
    let permits = Arc::new(Semaphore::new(clients));
    while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
        let Ok(work) = accept().await else {
            // Out of descriptors, most likely, and the client is still in the queue.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        tokio::spawn(async move {
            work.await;
            drop(permit);
        });
    }
}

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

pub async fn serve(stream: Box<dyn Socket>, peer: Peer, router: Router, bounds: Bounds) {
    let (unread, mut changes) = watch::channel(false);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer);
        let (router, unread) = (router.clone(), unread.clone());
        async move {
            unread.send_replace(false);
            let response = answer(router, request, bounds).await.into_response();
            unread.send_replace(response.body().size_hint().exact().is_some());
            if response.extensions().get::<HangUp>().is_some() {
                Err("the request is refused")
            } else {
                Ok(response)
            }
        }
    });
    let too_slow = async {
        loop {
            let time_limit = if *changes.borrow_and_update() { TO_READ } else { Duration::MAX };
            if !matches!(timeout(time_limit, changes.changed()).await, Ok(Ok(()))) {
                return;
            }
        }
    };
    let mut http = hyper::server::conn::http1::Builder::new();
    let http = http.timer(TokioTimer::new()).header_read_timeout(TO_SEND);
    // Errors from a client that disconnects are ignored.
    tokio::select! {
        _ = http.serve_connection(TokioIo::new(stream), service).with_upgrades() => {}
        () = too_slow => {}
    }
}

async fn answer(router: Router, request: Request<Incoming>, bounds: Bounds) -> Result<Response> {
    let (head, body) = request.into_parts();
    let size = body.size_hint().upper().unwrap_or(u64::MAX).min(bounds.body_bytes as u64);
    let _turn = if size > SMALL_BODY_BYTES { bounds.large_bodies.acquire().await.ok() } else { None };
    let body = timeout(TO_SEND, Limited::new(body, bounds.body_bytes).collect()).await.map_err(|_| {
        Error::new(StatusCode::REQUEST_TIMEOUT, format!("the body did not come within {TO_SEND:?}"))
    })?;
    let body = body.map_err(|error| match error.is::<LengthLimitError>() {
        true => {
            let message = format!("the body is larger than the limit of {} bytes", bounds.body_bytes);
            Error::new(StatusCode::PAYLOAD_TOO_LARGE, message)
        }
        false => Error::invalid(format!("read the body: {error}")),
    })?;
    let Ok(response) =
        TowerToHyperService::new(router).call(Request::from_parts(head, Full::new(body.to_bytes()))).await;
    let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    if !response.status().is_client_error() || is_json || !bounds.has_json_errors {
        return Ok(response);
    }
    // The router's own errors are plain text or empty, so convert them to JSON.
    let status = response.status();
    let text = response.into_body().collect().await.map_err(Error::internal)?.to_bytes();
    let text = if text.is_empty() { status.to_string() } else { String::from_utf8_lossy(&text).into() };
    Err(Error::new(status, text))
}
