//! What the agent and the supervisor say to each other: one JSON value a line, on a Unix socket.
//!
//! The supervisor opens with [`Notice::Hello`], a [`Notice::Run`] for each run that it has, and
//! [`Notice::Synced`]. After that it sends a run's state whenever it changes. States are levels
//! and every request may be repeated, so a lost connection costs only time.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use taskward_causes::{Causes, OomKill};
pub use taskward_sys::controllers::Limits;

/// Raised for any change that an older peer would misread.
pub const VERSION: u32 = 3;

/// The longest line. The kernel takes much less than this as arguments and environment.
pub const MAX_LINE: usize = 16 << 20;

/// One component of a path, in the cgroup tree and on disk.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a path component")]
pub struct BadName(String);

impl Name {
    /// Percent-encodes what a path component cannot hold. Different texts give different names.
    pub fn escape(text: &str) -> Self {
        if text.is_empty() {
            return Self("%".into());
        }
        let only_dots = text == "." || text == "..";
        let mut name = String::new();
        for character in text.chars() {
            if only_dots || matches!(character, '/' | '%') || character.is_ascii_control() {
                name.push_str(&format!("%{:02X}", character as u32));
            } else {
                name.push(character);
            }
        }
        Self(name)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = BadName;

    fn try_from(text: String) -> Result<Self, BadName> {
        let bad = matches!(&*text, "" | "." | "..") || text.contains(['/', '\0', '\n']);
        if bad { Err(BadName(text)) } else { Ok(Self(text)) }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Something that is run again and again. Its runs share log pipes, which keeps their output in order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskId {
    pub group: Name,
    pub name: Name,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId {
    pub task: TaskId,
    pub number: u32,
}

impl RunId {
    /// The run's cgroup, relative to the tree.
    pub fn cgroup(&self) -> String {
        format!("{}/{}.{}", self.task.group, self.task.name, self.number)
    }

    pub fn from_cgroup(group: &str, leaf: &str) -> Option<Self> {
        let (name, number) = leaf.rsplit_once('.')?;
        let task =
            TaskId { group: group.to_owned().try_into().ok()?, name: name.to_owned().try_into().ok()? };
        Some(Self { task, number: number.parse().ok()? })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Starts a run. If the run already exists, its state is only reported.
    Start(RunId, Box<Launch>),
    /// Makes a run whose process someone else will start. `Attach` or `Abandon` follows. With logs, the task
    /// also gets pipes for that process to write to.
    Reserve(RunId, Tag, Limits, Option<LogSpec>),
    Attach(RunId, ExternalProcess),
    /// Ends a reserved run that has no process.
    Abandon(RunId, Outcome),
    /// Signals the main process, once, and kills the cgroup after the timeout. The signal is 0 if the agent asks the
    /// task to stop in another way.
    Stop {
        run: RunId,
        signal: i32,
        timeout: Duration,
    },
    /// The run's end is stored: remove its cgroup and free its slot.
    Acknowledge(RunId),
    /// The group will have no more runs: remove its cgroup and pipes.
    Release(Name),
    Ping,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub program: PathBuf,
    /// The command line, starting with `argv[0]`.
    pub arguments: Vec<String>,
    pub environment: Vec<(String, String)>,
    pub directory: PathBuf,
    /// With `None` the process runs as root.
    pub user: Option<User>,
    pub oom_score_adj: Option<i16>,
    /// `None` discards the output.
    pub logs: Option<LogSpec>,
    pub tag: Tag,
    pub limits: Limits,
    /// Where the network namespace to enter is mounted.
    pub network: Option<PathBuf>,
    /// If there is a sandbox, `program` and `directory` are paths within it.
    pub sandbox: Option<Sandbox>,
    /// If this is not empty, the program is searched for by name in these directories.
    pub search: Vec<PathBuf>,
}

impl Launch {
    /// The size of a request to start this, with room for the run's id.
    pub fn request_bytes(&self) -> usize {
        serde_json::to_vec(self).map_or(usize::MAX, |line| line.len() + 4096)
    }
}

/// New mount, pid and IPC namespaces for the run. No host path here may pass through a symlink.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    /// The directory that becomes its root.
    pub root: PathBuf,
    /// Mounted in this order.
    pub binds: Vec<Bind>,
    /// A bit mask of capabilities.
    pub capabilities: u64,
    /// The host has a file at the program's path. This only helps to explain why the sandbox has none.
    pub host_has_program: bool,
    /// The task gets `/dev/kvm`.
    pub has_kvm: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
    /// What the host later mounts beneath the source appears too.
    pub follows_host: bool,
}

/// A main process that someone else has started, and which may have ended by now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExternalProcess {
    pub started: Started,
    /// Part of the name of the process's cgroup. It proves that the pid has not been reused, and that the cgroup holds
    /// nothing else. Without it the process cannot be watched, and the run lasts until it is abandoned.
    pub proof: Option<String>,
    /// If set, this overrides the signal in a stop request.
    pub stop_signal: Option<i32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogSpec {
    /// Relative to the directory of allocations.
    pub directory: PathBuf,
    pub max_files: u32,
    pub max_file_bytes: u64,
}

/// Marks the run's binds for the port guard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tag {
    pub owner: u128,
    pub member: u32,
}

impl From<Tag> for taskward_ebpf::Tag {
    fn from(Tag { owner, member }: Tag) -> Self {
        Self { owner, member }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// This shape is the same in every version.
    Hello {
        version: u32,
    },
    Run(RunId, RunState),
    /// Every run has been reported. The groups are those not yet released.
    Synced {
        groups: Vec<Name>,
    },
    LogTrouble {
        task: TaskId,
        dropped_bytes: u64,
        cause: String,
    },
    /// Nothing is relaying the output of this run's container. This is repeated on every connection while it holds.
    Detached {
        run: RunId,
        /// Whether the output was being relayed earlier.
        was_attached: bool,
    },
    /// The latest OOM kills of a run that goes on. This is repeated on every connection.
    OomKills(RunId, Vec<OomKill>),
    Warning(String),
    Pong,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RunState {
    /// The answer to a request about a run that does not exist.
    Absent,
    /// Waiting to be told of the process that a driver starts.
    Reserved,
    /// The process has been forked, but has not executed its program yet.
    Starting,
    Running(Started),
    /// The main process is gone and others remain, which are being killed.
    Emptying(Option<Started>, End),
    /// The cgroup is empty. Repeated on every connection until acknowledged.
    Ended(Option<Started>, End),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Started {
    /// `None` for an external process that had ended before its driver could report its pid.
    #[serde(with = "pid_or_zero")]
    pub pid: Option<u32>,
    pub unix_nanos: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub outcome: Outcome,
    pub unix_nanos: i64,
    /// Neither a supervisor nor the holder had the pipes when the run ended, so output may be lost.
    pub pipes_unheld: bool,
    /// The OOM killer ended some process of the run, which need not be the main one.
    #[serde(default)]
    pub oom_killed: bool,
    #[serde(default)]
    pub causes: Box<Causes>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Exited(Exit, Witness),
    /// The process ended, and its exit status is unknown.
    Unknown(String),
    /// The program could not be started.
    Failed(String),
    /// The program could not be started, for a reason that may be temporary.
    Hindered(String),
    /// A supervisor died while spawning it, and the program certainly did not run.
    NeverRan,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
    OutOfMemory,
}

/// How we learned of an exit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Witness {
    /// From `wait`, as the process's parent.
    Wait,
    /// From the run's BPF exit slot.
    Slot,
    /// From the pidfd of a process that was not our child.
    Pidfd,
    /// From what `/proc` shows of a process that its parent has not reaped.
    Zombie,
}

/// Stores an optional pid as a number, with 0 for unknown.
mod pid_or_zero {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(pid: &Option<u32>, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u32(pid.unwrap_or_default())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
        Ok(Some(u32::deserialize(deserializer)?).filter(|&pid| pid != 0))
    }
}

/// Appends one message to a buffer.
pub fn encode(message: &impl Serialize, buffer: &mut Vec<u8>) -> serde_json::Result<()> {
    let start = buffer.len();
    serde_json::to_writer(&mut *buffer, message).inspect_err(|_| buffer.truncate(start))?;
    buffer.push(b'\n');
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_escaped_name_is_one_component_and_survives_the_cgroup_path() {
        let cases =
            [("web", "web"), ("a b.1", "a b.1"), ("../x", "..%2Fx"), ("..", "%2E%2E"), ("5%\n", "5%25%0A")];
        for (text, escaped) in cases {
            let name = Name::escape(text);
            assert_eq!(name, Name::try_from(escaped.to_owned()).unwrap());
            let run = RunId { task: TaskId { group: Name::escape("g"), name }, number: 7 };
            let path = run.cgroup();
            let (group, leaf) = path.split_once('/').unwrap();
            assert_eq!(RunId::from_cgroup(group, leaf), Some(run));
        }
        assert!(serde_json::from_str::<Request>(r#"{"Release":"../x"}"#).is_err());
    }

    #[test]
    fn the_first_line_of_any_version_decodes() {
        assert_eq!(
            serde_json::from_str::<Notice>(r#"{"Hello":{"version":7}}"#).unwrap(),
            Notice::Hello { version: 7 }
        );
    }
}
