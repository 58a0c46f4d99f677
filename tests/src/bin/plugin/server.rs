//! Just enough of a gRPC server: each call has one request and one answer.

use std::convert::Infallible;
use std::fmt::Debug;
use std::path::Path;

use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use taskward_grpc::{Code, Method};

use crate::{DIRECTORY, append, wait_until};

pub type Outcome<T> = Result<T, (Code, String)>;

/// After their one message, these streams stay open.
const STREAMS: [&str; 3] = ["Fingerprint", "TaskEvents", "TaskStats"];

pub struct Call {
    path: String,
    request: Bytes,
    answer: Option<Outcome<Vec<u8>>>,
}

impl Call {
    /// Answers the call, if it is of this method.
    pub fn on<Q: Message + Default + Debug, R: Message>(
        &mut self,
        method: Method<Q, R>,
        answer: impl FnOnce(Q) -> Outcome<R>,
    ) {
        if self.path != method.path {
            return;
        }
        let request = Q::decode(self.request.slice(5..)).expect("a request");
        if !self.request[5..].is_empty() && method.name != "Check" || method.name.starts_with("List") {
            append("calls", &format!("{} {request:?}", method.name));
        }
        let [hang, fail] = ["hang", "fail"].map(|fault| DIRECTORY.join(format!("{fault}-{}", method.name)));
        wait_until(|| !hang.exists());
        self.answer = Some(match std::fs::read_to_string(fail) {
            Ok(code) => Err((
                Code::from_i32(code.parse().unwrap_or(Code::Unavailable.into())),
                "the test says so".into(),
            )),
            Err(_) => answer(request).map(|response| response.encode_to_vec()),
        });
    }
}

pub fn serve(socket: &Path, answer: fn(&mut Call), on_ready: impl FnOnce()) {
    tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime").block_on(async {
        let _ = std::fs::remove_file(socket);
        let listener = tokio::net::UnixListener::bind(socket).expect("listen");
        on_ready();
        while let Ok((stream, _)) = listener.accept().await {
            let service = hyper::service::service_fn(move |request| respond(request, answer));
            tokio::spawn(
                hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(stream), service),
            );
        }
    });
}

async fn respond(
    request: Request<Incoming>,
    answer: fn(&mut Call),
) -> hyper::Result<Response<impl Body<Data = Bytes, Error = Infallible>>> {
    let path = request.uri().path().to_owned();
    let is_stream = STREAMS.iter().any(|name| path.ends_with(name));
    let mut call = Call { path, request: request.into_body().collect().await?.to_bytes(), answer: None };
    // As in a real plugin, the work goes on if the caller leaves.
    let outcome =
        tokio::task::spawn_blocking(move || (answer(&mut call), call.answer).1).await.expect("an answer");

    let (message, (code, text)) = match outcome.unwrap_or(Err((Code::Unimplemented, String::new()))) {
        Ok(bytes) => (
            Some([&[0], &(bytes.len() as u32).to_be_bytes()[..], &bytes].concat()),
            (Code::Ok, String::new()),
        ),
        Err(failure) => (None, failure),
    };
    let trailers = async move {
        if is_stream && code == Code::Ok {
            std::future::pending::<()>().await;
        }
        let fields = [("grpc-status", i32::from(code).to_string()), ("grpc-message", text)];
        Frame::trailers(HeaderMap::from_iter(
            fields.map(|(name, value)| (name.parse().expect("a name"), value.parse().expect("a value"))),
        ))
    };
    let frames = stream::iter(message.map(|bytes| Frame::data(bytes.into()))).chain(stream::once(trailers));
    Ok(Response::builder()
        .header("content-type", "application/grpc")
        .body(StreamBody::new(frames.map(Ok)))
        .expect("a response"))
}
