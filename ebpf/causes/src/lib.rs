//! What the kernel has recorded about why a run ended, as plain data.
//!
//! The BPF loader reads these values from the maps, the supervisor keeps them with an exit, and the model decides
//! which of them explain it. They are part of the stored formats. Every time is on `CLOCK_BOOTTIME`.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// All that may explain the end of a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Causes {
    /// When the main process ended or, if that was not recorded, when its end was noticed.
    pub time: Duration,
    /// How far the supervisor had come in stopping the run.
    pub stop: Option<Stop>,
    /// The latest signal whose default action was to end the main process.
    pub fatal: Option<SentSignal>,
    /// The latest SIGTERM, SIGINT or SIGQUIT that the main process took from another process.
    pub stop_request: Option<SentSignal>,
    /// The latest of the other signals that it took from another process or from the kernel, or its own SIGABRT if
    /// that was ignored.
    pub handled: Option<SentSignal>,
    /// The main process did not wait for anything between taking `handled` and its exit.
    pub exited_at_once: bool,
    /// The latest fault that it handled.
    pub crash: Option<SentSignal>,
    /// The latest signal that ended another process of the run, or asked it to stop.
    pub to_child: Option<SentSignal>,
    pub failed_bind: Option<FailedBind>,
    /// The name of a process that was still running when the main one ended.
    pub left_behind: Option<String>,
    /// What is wrong with the program's file, though its exec did not fail.
    pub bad_program: Option<String>,
    /// The latest few, oldest first.
    pub oom_kills: Vec<OomKill>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stop {
    /// It has sent this signal.
    Asked(u8),
    /// The timeout ran out, and it has sent SIGKILL.
    Forced,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SentSignal {
    pub signal: u8,
    pub time: Duration,
    pub origin: Origin,
    pub target: Process,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    Process(Box<Sender>),
    /// The processor refused an instruction. `code` is the `si_code` of sigaction(2).
    Fault {
        code: i32,
        address: Option<u64>,
    },
    /// A seccomp filter refused the system call that has this number.
    Seccomp(u32),
    /// The kernel ended a pid namespace, because its first process had ended.
    InitEnded,
    Kernel,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// `None` for a process outside our pid namespace.
    pub pid: Option<u32>,
    /// The process's name, never its arguments.
    pub command: String,
}

/// A process as it was when it sent a signal or froze a cgroup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sender {
    pub process: Process,
    /// The real user id.
    pub uid: u32,
    pub parent_command: String,
    /// Its v2 cgroup. A path that was too long to record starts with `...`.
    pub cgroup: String,
    pub relation: Relation,
}

/// What a sender is to its target.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Relation {
    SameProcess,
    SameRun,
    /// Holds the high and the low half of the owner in that run's tag.
    OtherRun(u64, u64),
    Outsider,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OomKill {
    /// Its position among the run's kills, from 1.
    pub number: u64,
    /// This and the next two fields are `None` if the kill is known only from the cgroup's count.
    pub time: Option<Duration>,
    pub victim: Option<Process>,
    /// Whether the memory ran out at `limit_bytes`, and not further up.
    pub is_at_limit: Option<bool>,
    /// The limit of the victim's cgroup, or of the nearest one above it that has a limit.
    pub limit_bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
}

/// A bind that no success followed. The kernel has no hook that would give its error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailedBind {
    pub time: Duration,
    /// The cookie of the socket's network namespace.
    pub netns: u64,
    pub is_udp: bool,
    pub address: SocketAddr,
    pub dual_stack: bool,
    /// The port is a privileged one, and the process lacked `CAP_NET_BIND_SERVICE`.
    pub lacks_privilege: bool,
    /// The run has bound some other port since, which may have been its second choice.
    pub has_bound_another: bool,
}
