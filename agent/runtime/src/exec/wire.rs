//! What `taskward exec` and the agent say to each other.
//!
//! A [`Request`] is the JSON body of an HTTP upgrade to [`PROTOCOL`]. Frames follow in both
//! directions: a byte for the kind, four for the payload's length, and the payload. Numbers are
//! big-endian.
//!
//! | Kind | From | Frame | Payload |
//! |---|---|---|---|
//! | 0 | client | `Stdin` | Bytes, or none for the end of input |
//! | 1, 2 | agent | `Stdout`, `Stderr` | Bytes |
//! | 3 | client | `Resize` | Rows and columns, two bytes each |
//! | 4 | agent | `Taken` | None |
//! | 5 | agent | `Exit` | One byte: the code, or 128 plus the signal |
//! | 6 | agent | `Failed` | Text |
//!
//! After a `Stdin` the client waits for `Taken` before it sends another. So the agent can always
//! read, and sees a resize or a hang-up even while the command ignores its input.

use serde::{Deserialize, Serialize};
pub use taskward_supervisor::exec::Size;

pub const PROTOCOL: &str = "taskward-exec.v1";
pub const MAX_PAYLOAD: usize = 64 * 1024;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "PascalCase")]
pub struct Request {
    pub task: String,
    /// The command line, starting with `argv[0]`.
    pub command: Vec<String>,
    /// The name of one of the task's actions, whose command is run in place of that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
    pub terminal: Option<Terminal>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "PascalCase")]
pub struct Terminal {
    /// The value for `TERM`.
    pub name: Option<String>,
    pub size: Size,
}

#[derive(Debug, PartialEq)]
pub enum Frame {
    Stdin(Vec<u8>),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    Resize(Size),
    Taken,
    Exit(u8),
    Failed(String),
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("a frame of kind {kind} and {length} bytes is not part of {PROTOCOL}")]
pub struct BadFrame {
    kind: u8,
    length: usize,
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let frame =
            |kind, payload: &[u8]| [&[kind][..], &(payload.len() as u32).to_be_bytes(), payload].concat();
        match self {
            Self::Stdin(bytes) => frame(0, bytes),
            Self::Stdout(bytes) => frame(1, bytes),
            Self::Stderr(bytes) => frame(2, bytes),
            Self::Resize(size) => frame(3, [size.rows, size.columns].map(u16::to_be_bytes).as_flattened()),
            Self::Taken => frame(4, &[]),
            Self::Exit(code) => frame(5, &[*code]),
            Self::Failed(text) => frame(6, text.as_bytes()),
        }
    }

    /// Removes the first frame from the buffer, if all of it is there.
    pub fn take(buffer: &mut Vec<u8>) -> Result<Option<Self>, BadFrame> {
        let Some((&[kind, length @ ..], rest)) = buffer.split_first_chunk::<5>() else { return Ok(None) };
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_PAYLOAD {
            return Err(BadFrame { kind, length });
        }
        let Some(payload) = rest.get(..length) else { return Ok(None) };
        let frame = match (kind, payload) {
            (0, bytes) => Self::Stdin(bytes.into()),
            (1, bytes) => Self::Stdout(bytes.into()),
            (2, bytes) => Self::Stderr(bytes.into()),
            (3, &[a, b, c, d]) => {
                Self::Resize(Size { rows: u16::from_be_bytes([a, b]), columns: u16::from_be_bytes([c, d]) })
            }
            (4, []) => Self::Taken,
            (5, &[code]) => Self::Exit(code),
            (6, text) => Self::Failed(String::from_utf8_lossy(text).into_owned()),
            _ => return Err(BadFrame { kind, length }),
        };
        buffer.drain(..5 + length);
        Ok(Some(frame))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_arriving_a_byte_at_a_time() {
        let frames = [
            Frame::Stdin(Vec::new()),
            Frame::Stderr(vec![0, 255]),
            Frame::Resize(Size { rows: 300, columns: 2 }),
            Frame::Exit(137),
        ];
        let (mut buffer, mut taken) = (Vec::new(), Vec::new());
        for byte in frames.iter().flat_map(Frame::encode) {
            buffer.push(byte);
            taken.extend(Frame::take(&mut buffer).unwrap());
        }
        assert_eq!(taken, frames);
    }

    #[test]
    fn unknown_malformed_and_oversized_frames_are_refused() {
        for mut bytes in [vec![9, 0, 0, 0, 0], vec![3, 0, 0, 0, 1, 0], vec![0, 0, 1, 0, 1]] {
            assert!(Frame::take(&mut bytes).is_err());
        }
    }
}
