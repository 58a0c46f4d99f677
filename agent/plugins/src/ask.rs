//! Makes the call that starts a task, from a process of its own.
//!
//! A plugin gives a task's handle only in its answer to that call, and may take minutes to pull an image first. So the
//! answer goes to a file, whatever becomes of the agent meanwhile. The file is locked for as long as the process lives.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use prost::Message;
use taskward_grpc::Client;
use taskward_grpc::driver::{self as wire, Start, Started};
use taskward_runtime::blocking::{block_on, memory_file};
use taskward_sys::cgroup::Cgroup;

use crate::plugin::CALL_TIMEOUT;
use crate::process;

pub const TIMEOUT: Duration = Duration::from_mins(30);
/// The first byte of the file, which is written just before the call.
const ASKED: u8 = b'>';

pub enum Answer {
    /// The plugin has certainly not heard of the task.
    NeverAsked,
    /// The plugin may have started the task.
    Lost,
    Given(Started),
}

/// This blocks.
pub fn begin(file: &Path, socket: &Path, cgroup: &Cgroup, request: &Start) -> Result<()> {
    let answer = File::options().write(true).create_new(true).mode(0o600).open(file)?;
    answer.lock()?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("taskward").arg("ask-plugin").arg(socket).env_clear();
    command.stdin(memory_file(&request.encode_to_vec())?).stdout(answer).stderr(Stdio::null());
    process::spawn_in(cgroup, &mut command).map(drop)
}

/// The process's own side.
pub fn ask_to_start(socket: PathBuf) -> Result<()> {
    let mut request = Vec::new();
    std::io::stdin().read_to_end(&mut request)?;
    let write = |bytes: &[u8]| std::io::stdout().write_all(bytes).and_then(|()| std::io::stdout().flush());
    block_on(async {
        let (client, request) = (Client::new(socket), Start::decode(&*request)?);
        client.call(wire::PING, wire::Ping { service: "plugin".into() }, CALL_TIMEOUT).await?;
        write(&[ASKED])?;
        let started = match client.call(wire::START, request, TIMEOUT).await {
            Ok(started) => started,
            Err(error) if error.is_transient() => return Err(error.into()),
            // A plugin gives this code to a failure that it thinks is temporary.
            Err(error) => Started {
                result: if error.code == taskward_grpc::Code::FailedPrecondition {
                    Started::RETRY
                } else {
                    Started::FATAL
                },
                error: error.message,
                ..Started::default()
            },
        };
        Ok(write(&started.encode_length_delimited_to_vec())?)
    })
}

/// Waits until the process has ended. The file is in memory, so nothing here blocks.
pub async fn wait(file: &Path) -> Answer {
    let mut pause = Duration::from_millis(2);
    loop {
        match File::open(file).map(|file| file.try_lock_shared()) {
            Ok(Ok(())) if let Ok(bytes) = fs::read(file) => return decode(&bytes),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Answer::NeverAsked,
            _ => tokio::time::sleep(pause).await,
        }
        pause = (pause * 3 / 2).min(Duration::from_millis(100));
    }
}

pub fn decode(file: &[u8]) -> Answer {
    match file {
        [] => Answer::NeverAsked,
        [_, answer @ ..] => Started::decode_length_delimited(answer).map_or(Answer::Lost, Answer::Given),
    }
}
