//! One stream of a connection, and the call that it carries.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};

use crate::codec::{self, Decoder, Raw};
use crate::messages::Empty;
use crate::{Bytes, Error};

const CALL: u8 = 0x01;
const STREAMING_CALL: u8 = 0x05;

/// Comes before each request and each reply.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Header {
    service_method: String,
    seq: u64,
    error: String,
}

/// Comes first on the stream of a streaming call.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Opening {
    method: String,
}

pub(crate) trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

pub struct Receiver {
    half: ReadHalf<Box<dyn Socket>>,
    decoder: Decoder,
}

pub struct Sender(WriteHalf<Box<dyn Socket>>);

fn split(stream: Box<dyn Socket>) -> (Receiver, Sender) {
    let (half, writer) = tokio::io::split(stream);
    (Receiver { half, decoder: Decoder::default() }, Sender(writer))
}

impl Receiver {
    /// Cancel-safe.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        self.receive_raw().await?.decode()
    }

    async fn receive_raw(&mut self) -> Result<Raw, Error> {
        loop {
            if let Some(message) = self.decoder.take_raw()? {
                return Ok(message);
            }
            self.decoder.buffer.reserve(4096);
            if self.half.read_buf(&mut self.decoder.buffer).await? == 0 {
                return Err(Error::Closed);
            }
        }
    }

    /// Returns when the caller of a streaming call has left.
    pub async fn closed(&mut self) {
        while self.receive::<Empty>().await.is_ok() {}
    }
}

impl Sender {
    async fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        Ok(self.0.write_all(bytes).await?)
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), Error> {
        let mut bytes = Vec::new();
        codec::encode(message, &mut bytes)?;
        self.write(&bytes).await
    }

    /// Sends a piece of a streaming call's output.
    pub async fn payload(&mut self, bytes: Vec<u8>) -> Result<(), Error> {
        self.send(&std::collections::BTreeMap::from([("Payload", Bytes(bytes))])).await
    }

    /// Sends an error. The code is an HTTP status.
    pub async fn fail(&mut self, code: u16, message: &str) -> Result<(), Error> {
        self.send(&serde_json::json!({"Error": {"Message": message, "Code": code}})).await
    }

    /// Closes the stream cleanly. Just dropping it would reset it, and lose what the server has not read.
    pub async fn close(mut self) {
        let _ = self.0.shutdown().await;
    }
}

/// A stream that a server has opened, and on which nothing has been read.
pub struct Opened(pub(crate) Box<dyn Socket>);

/// A stream for one call of ours.
pub struct Outgoing(pub(crate) Box<dyn Socket>);

impl Outgoing {
    /// A stream to this same process, so that a call is served by the same code wherever it comes from.
    pub fn local() -> (Self, Opened) {
        let (ours, theirs) = tokio::io::duplex(64 << 10);
        (Self(Box::new(ours)), Opened(Box::new(theirs)))
    }

    pub(crate) async fn call(self, method: &str, arguments: &impl Serialize) -> Result<Raw, Error> {
        // The mode goes with the first frame: a server accepts no other stream until it has it.
        let mut bytes = vec![CALL];
        codec::encode(&Header { service_method: method.into(), ..Header::default() }, &mut bytes)?;
        codec::encode(arguments, &mut bytes)?;
        let (mut input, mut output) = split(self.0);
        output.write(&bytes).await?;
        let (Header { error, .. }, answer) = (input.receive().await?, input.receive_raw().await);
        output.close().await;
        answer.and_then(|answer| if error.is_empty() { Ok(answer) } else { Err(Error::Refused(error)) })
    }

    /// Makes a call whose arguments are the JSON of Nomad's API.
    pub async fn forward(self, method: &str, arguments: &serde_json::Value) -> Result<Raw, Error> {
        self.call(method, &crate::json::to_wire(arguments)).await
    }

    /// Like `forward`, for a streaming call. Its output comes as [`Piece`](crate::messages::calls::Piece)s.
    pub async fn stream(
        self,
        method: &str,
        arguments: &serde_json::Value,
    ) -> Result<(Receiver, Sender), Error> {
        let mut bytes = vec![STREAMING_CALL];
        codec::encode(&Opening { method: method.into() }, &mut bytes)?;
        let (mut input, mut output) = split(self.0);
        output.write(&bytes).await?;
        let Header { error, .. } = input.receive().await?;
        if !error.is_empty() {
            return Err(Error::Refused(error));
        }
        output.send(&crate::json::to_wire(arguments)).await?;
        Ok((input, output))
    }
}

pub enum Incoming {
    Call { method: String, arguments: Raw, reply: Reply },
    Stream { method: String, arguments: Raw, input: Receiver, output: Sender },
}

pub struct Reply {
    header: Header,
    output: Sender,
}

impl Opened {
    /// Reads as far as the call's arguments.
    pub async fn accept(self) -> Result<Incoming, Error> {
        let (mut input, mut output) = split(self.0);
        match input.half.read_u8().await? {
            CALL => {
                let header: Header = input.receive().await?;
                let (method, arguments) = (header.service_method.clone(), input.receive_raw().await?);
                Ok(Incoming::Call { method, arguments, reply: Reply { header, output } })
            }
            STREAMING_CALL => {
                let Opening { method } = input.receive().await?;
                output.send(&serde_json::json!({"Error": ""})).await?;
                Ok(Incoming::Stream { method, arguments: input.receive_raw().await?, input, output })
            }
            other => Err(Error::Malformed(format!("a stream has the mode {other}"))),
        }
    }
}

impl Reply {
    pub async fn send(mut self, result: Result<impl Serialize, String>) -> Result<(), Error> {
        self.header.error = result.as_ref().err().cloned().unwrap_or_default();
        self.output.send(&self.header).await?;
        match result {
            Ok(answer) => self.output.send(&answer).await?,
            Err(_) => self.output.send(&Empty {}).await?,
        }
        self.output.close().await;
        Ok(())
    }
}
