//! A connection to one server, and the calls that we make on it.

use std::net::SocketAddr;
use std::task::{Context, Poll, ready};

use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};

use crate::messages::Request;
use crate::stream::{Opened, Outgoing, Socket};
use crate::{Error, Tls};

const TLS: u8 = 0x04;
const MULTIPLEX: u8 = 0x06;

/// Exceeding this limit ends the connection. Calls for tasks have budgets that keep them well below it.
const MAX_STREAMS: usize = 8192;

/// Makes calls for as long as its [`Driver`] is being awaited. Nothing here has a deadline.
#[derive(Clone)]
pub struct Connection {
    opens: mpsc::Sender<oneshot::Sender<yamux::Stream>>,
}

/// Moves the bytes of every stream. Dropping it ends them all.
pub struct Driver {
    streams: yamux::Connection<Compat<Box<dyn Socket>>>,
    opens: mpsc::Receiver<oneshot::Sender<yamux::Stream>>,
    opening: Option<oneshot::Sender<yamux::Stream>>,
}

/// What every call says of its caller.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Caller<'a> {
    pub region: &'a str,
    pub auth_token: &'a str,
}

impl Connection {
    pub async fn open(addresses: &[SocketAddr], tls: Option<&Tls>) -> Result<(Self, Driver), Error> {
        let mut tcp = TcpStream::connect(addresses).await?;
        tcp.set_nodelay(true)?;
        // Discard unsent data on close, so that it cannot arrive after data on the next connection.
        tcp.set_zero_linger()?;
        let mut socket: Box<dyn Socket> = match tls {
            None => Box::new(tcp),
            Some(tls) => {
                tcp.write_u8(TLS).await?;
                Box::new(tls.handshake(tcp).await?)
            }
        };
        socket.write_u8(MULTIPLEX).await?;

        // Keep windows from growing, or a server would send frames larger than the library accepts.
        let mut config = yamux::Config::default();

        config.set_max_connection_receive_window(Some(MAX_STREAMS * yamux::DEFAULT_CREDIT as usize));
        config.set_max_num_streams(MAX_STREAMS);
        let streams = yamux::Connection::new(socket.compat(), config, yamux::Mode::Client);
        let (sender, opens) = mpsc::channel(1);
        Ok((Self { opens: sender }, Driver { streams, opens, opening: None }))
    }

    /// Each call has a stream of its own, since a server answers those of one stream in turn.
    pub async fn call<R: Request>(&self, caller: Caller<'_>, request: &R) -> Result<R::Reply, Error> {
        #[derive(Serialize)]
        struct Body<'a, R> {
            #[serde(flatten)]
            caller: Caller<'a>,
            #[serde(flatten)]
            request: &'a R,
        }
        self.stream().await?.call(R::METHOD, &Body { caller, request }).await?.decode()
    }

    pub async fn stream(&self) -> Result<Outgoing, Error> {
        let (sender, opened) = oneshot::channel();
        self.opens.send(sender).await.map_err(|_| Error::Closed)?;
        Ok(Outgoing(Box::new(opened.await.map_err(|_| Error::Closed)?.compat())))
    }
}

impl Driver {
    /// The next stream that the server opens. Cancel-safe.
    pub async fn next(&mut self) -> Result<Opened, Error> {
        std::future::poll_fn(|context| {
            if let Poll::Ready(Err(error)) = self.poll_opens(context) {
                return Poll::Ready(Err(error));
            }
            let stream = ready!(self.streams.poll_next_inbound(context)).ok_or(Error::Closed)??;
            Poll::Ready(Ok(Opened(Box::new(stream.compat()))))
        })
        .await
    }

    fn poll_opens(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        loop {
            if self.opening.is_none() {
                self.opening = Some(ready!(self.opens.poll_recv(context)).ok_or(Error::Closed)?);
            }
            let stream = ready!(self.streams.poll_new_outbound(context))?;
            let _ = self.opening.take().map(|caller| caller.send(stream));
        }
    }
}
