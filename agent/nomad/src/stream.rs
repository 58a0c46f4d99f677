//! One stream of a connection, and the calls that servers make on theirs.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt};

use crate::codec::{self, Decoder};
use crate::messages::Empty;
use crate::messages::calls::Arguments;
use crate::{Bytes, Error};

pub(crate) const CALL: u8 = 0x01;
const STREAMING_CALL: u8 = 0x05;

/// Comes before each request and each reply.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Header {
    pub service_method: String,
    pub seq: u64,
    pub error: String,
}

pub struct Receiver {
    half: ReadHalf<Compat<yamux::Stream>>,
    decoder: Decoder,
}

pub struct Sender(WriteHalf<Compat<yamux::Stream>>);

pub(crate) fn split(stream: yamux::Stream) -> (Receiver, Sender) {
    let (half, writer) = tokio::io::split(stream.compat());
    (Receiver { half, decoder: Decoder::default() }, Sender(writer))
}

impl Receiver {
    /// Cancel-safe.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        loop {
            if let Some(message) = self.decoder.take()? {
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
    pub(crate) async fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        Ok(self.0.write_all(bytes).await?)
    }

    async fn send(&mut self, message: &impl Serialize) -> Result<(), Error> {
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
pub struct Opened(pub(crate) yamux::Stream);

pub enum Incoming {
    Call { method: String, arguments: Arguments, reply: Reply },
    Stream { method: String, arguments: Arguments, input: Receiver, output: Sender },
}

pub struct Reply {
    header: Header,
    output: Sender,
}

impl Opened {
    /// Reads as far as the call's arguments.
    pub async fn accept(self) -> Result<Incoming, Error> {
        #[derive(Deserialize)]
        struct Opening {
            #[serde(rename = "Method")]
            method: String,
        }
        let (mut input, mut output) = split(self.0);
        match input.half.read_u8().await? {
            CALL => {
                let header: Header = input.receive().await?;
                let (method, arguments) = (header.service_method.clone(), input.receive().await?);
                Ok(Incoming::Call { method, arguments, reply: Reply { header, output } })
            }
            STREAMING_CALL => {
                let Opening { method } = input.receive().await?;
                output.send(&serde_json::json!({"Error": ""})).await?;
                Ok(Incoming::Stream { method, arguments: input.receive().await?, input, output })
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
