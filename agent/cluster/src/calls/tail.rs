//! Sends a log or a file to a server.

use std::time::Duration;

use taskward_nomad::Sender;
use taskward_operations::tail::{Options, Tail};
use tokio::time::Instant;

use super::{Call, Result};

pub(super) const KEEP_ALIVE: Duration = Duration::from_secs(1);

impl Call {
    pub(super) fn tail_options(&self) -> Options<'_> {
        let it = &self.arguments;
        Options {
            origin: &it.origin,
            offset: it.offset.max(0).cast_unsigned(),
            follow: it.follow,
            plain: it.plain_text,
        }
    }

    pub(super) async fn send_tail(&self, mut tail: Tail, output: &mut Sender) -> Result<()> {
        let mut last_sent = Instant::now();
        while let Some((mut bytes, rest)) = tail.next().await? {
            tail = rest;
            if bytes.is_empty() && !self.arguments.plain_text && last_sent.elapsed() >= KEEP_ALIVE {
                bytes = b"{}".into();
            }
            if !bytes.is_empty() {
                output.payload(bytes).await?;
                last_sent = Instant::now();
            }
        }
        Ok(())
    }
}
