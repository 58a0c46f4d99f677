//! Calls to a plugin's Unix socket.

use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::Stream;
use hyper_util::rt::TokioIo;
use prost::Message;
use rustix::fs::{Mode, OFlags};
use tokio::net::UnixStream;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::Method;

const MAX_MESSAGE_BYTES: usize = 1000;

/// Connects at the first call, and again whenever the connection has broken.
#[derive(Clone)]
pub struct Client(Channel);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{method} failed with {code:?}: {message}")]
pub struct Error {
    pub method: &'static str,
    pub code: Code,
    pub message: String,
}

/// What a streaming method sends.
pub struct Responses<R>(&'static str, Streaming<R>);

impl Error {
    fn new(method: &'static str, status: &Status) -> Self {
        // Only a status that the plugin did not send has a source.
        let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
        let (code, mut message) = match causes.last() {
            Some(cause) => (Code::Unavailable, cause.to_string()),
            None => (status.code(), status.message().to_owned()),
        };
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { method, code, message }
    }

    /// Whether the plugin was busy or out of reach, so that the call may yet take effect, or work later.
    pub fn is_transient(&self) -> bool {
        use Code::*;
        matches!(self.code, Unavailable | DeadlineExceeded | Aborted | Cancelled | ResourceExhausted)
    }
}

impl Client {
    /// This needs an async runtime.
    pub fn new(socket: PathBuf) -> Self {
        let connector = tower::service_fn(move |_| connect(socket.clone()));
        Self(Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector))
    }

    pub async fn call<Q, R>(&self, method: Method<Q, R>, request: Q, time_limit: Duration) -> Result<R, Error>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let name = method.name;
        let failure = |code, message| Error { method: name, code, message };
        let answer = async {
            let response = self.watch(method, request).await?.last().await?;
            response.ok_or_else(|| failure(Code::Internal, "the answer is empty".into()))
        };
        let late = |_| failure(Code::DeadlineExceeded, format!("there was no answer within {time_limit:?}"));
        tokio::time::timeout(time_limit, answer).await.map_err(late)?
    }

    /// Calls a method that answers with a stream. Most plugins let this return only with their first message.
    pub async fn watch<Q, R>(&self, method: Method<Q, R>, request: Q) -> Result<Responses<R>, Error>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        self.stream(method, futures_util::stream::iter([request])).await
    }

    /// Calls a method that also takes a stream.
    pub async fn stream<Q, R>(
        &self,
        method: Method<Q, R>,
        requests: impl Stream<Item = Q> + Send + 'static,
    ) -> Result<Responses<R>, Error>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let mut grpc = Grpc::new(self.0.clone());
        let failure = |status| Error::new(method.name, &status);
        grpc.ready().await.map_err(|error| failure(Status::from_error(error.into())))?;
        let path = tonic::codegen::http::uri::PathAndQuery::from_static(method.path);
        let response = grpc.streaming(Request::new(requests), path, ProstCodec::default()).await;
        Ok(Responses(method.name, response.map_err(failure)?.into_inner()))
    }
}

impl<R> Responses<R> {
    pub async fn next(&mut self) -> Result<Option<R>, Error> {
        self.1.message().await.map_err(|status| Error::new(self.0, &status))
    }

    /// Reads to the end, which is where the status comes.
    async fn last(mut self) -> Result<Option<R>, Error> {
        let mut last = None;
        while let Some(response) = self.next().await? {
            last = Some(response);
        }
        Ok(last)
    }
}

/// Goes through a descriptor, so that the path may have any length, and a link in the socket's place leads nowhere.
async fn connect(socket: PathBuf) -> io::Result<TokioIo<UnixStream>> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let handle =
        tokio::task::spawn_blocking(move || rustix::fs::open(socket, flags, Mode::empty())).await??;
    UnixStream::connect(format!("/proc/self/fd/{}", handle.as_raw_fd())).await.map(TokioIo::new)
}
