//! What has happened to a task, with Nomad's names for it.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use taskward_causes::OomKill;

use super::diagnosis::{Cause, Finding};
use super::wording::OutOfMemory;
use crate::ids::TaskName;
use crate::job::Signal;
use crate::ports::Collision;
use crate::time::{Span, Wall};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8, Witness),
    Signal(u8, Witness),
    OutOfMemory(Witness),
    Unknown(String),
}

/// How we learned of an exit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Witness {
    Wait,
    Slot,
    Pidfd,
    Zombie,
    /// The driver that started the process. It may give a signal as a code.
    #[serde(rename = "Engine")]
    Driver,
}

impl Witness {
    pub const ALL: [Self; 5] = [Self::Wait, Self::Slot, Self::Pidfd, Self::Zombie, Self::Driver];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Wait => "wait",
            Self::Slot => "slot",
            Self::Pidfd => "pidfd",
            Self::Zombie => "zombie",
            Self::Driver => "engine",
        }
    }
}

impl Exit {
    pub fn is_success(&self) -> bool {
        matches!(self, Self::Code(0, _))
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code, _) => write!(f, "Exit Code: {code}"),
            Self::Signal(signal, _) => {
                write!(f, "Exit Code: {}, Signal: {signal} ({})", 128 + u32::from(*signal), Signal(*signal))
            }
            Self::OutOfMemory(_) => f.write_str("Exit Code: 137, Signal: 9, OOM Killed"),
            Self::Unknown(reason) => write!(f, "Exit unknown: {reason}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub time: Wall,
    pub kind: EventKind,
    /// The event's position among all of the node's events. It is 0 until [`super::Alloc::number_events`] sets it.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub index: u64,
}

pub(super) fn is_zero(index: &u64) -> bool {
    *index == 0
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum EventKind {
    Received,
    Setup(String),
    SetupFailure(String),
    Driver(String),
    DriverFailure(String),
    Started {
        #[serde(with = "crate::ids::pid_or_zero")]
        pid: Option<u32>,
    },
    Terminated {
        exit: Exit,
        likely_cause: Option<Box<Collision>>,
        /// The OOM killer ended some process of the run, which need not be the main one.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        oom_killed: bool,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        findings: Vec<Finding>,
    },
    Restarting {
        reason: String,
        delay: Duration,
    },
    NotRestarting(String),
    /// The timeout is `None` if there was no process to signal.
    Killing {
        reason: String,
        timeout: Option<Duration>,
    },
    Killed,
    SiblingFailed(TaskName),
    LeaderDead,
    MainTasksDead,
    ShutdownDelay(Duration),
    RestartSignaled,
    Signaling(u8),
    Collected(String),
    CollectionStuck(String),
    PortCollision(Box<Collision>),
    LogGap(String),
    OutOfMemory(Box<OomKill>),
    CheckFailing(String),
    DiskExceeded(String),
    Unhealthy,
    Rejoined,
    Notice(String),
}

impl EventKind {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Received => "Received",
            Self::Setup(_) => "Task Setup",
            Self::SetupFailure(_) => "Setup Failure",
            Self::Driver(_) => "Driver",
            Self::DriverFailure(_) => "Driver Failure",
            Self::Started { .. } => "Started",
            Self::Terminated { .. } => "Terminated",
            Self::Restarting { .. } => "Restarting",
            Self::NotRestarting(_) => "Not Restarting",
            Self::Killing { .. } => "Killing",
            Self::Killed => "Killed",
            Self::SiblingFailed(_) => "Sibling Task Failed",
            Self::LeaderDead => "Leader Task Dead",
            Self::MainTasksDead => "Main Tasks Dead",
            Self::ShutdownDelay(_) => "Waiting for shutdown delay",
            Self::RestartSignaled => "Restart Signaled",
            Self::Signaling(_) => "Signaling",
            Self::Collected(_) => "Collected",
            Self::CollectionStuck(_) => "Collection Stuck",
            Self::PortCollision(_) => "Port Collision",
            Self::LogGap(_) => "Log Gap",
            Self::OutOfMemory(_) => "Out of Memory",
            Self::CheckFailing(_) => "Check Failing",
            Self::DiskExceeded(_) => "Disk Resources Exceeded",
            Self::Unhealthy => "Alloc Unhealthy",
            Self::Rejoined => "Reconnected",
            Self::Notice(_) => "Task hook message",
        }
    }

    pub fn fails_task(&self) -> bool {
        matches!(self, Self::SetupFailure(_) | Self::NotRestarting(_))
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Received => f.write_str("Task received"),
            Self::Setup(text)
            | Self::SetupFailure(text)
            | Self::Driver(text)
            | Self::DriverFailure(text)
            | Self::NotRestarting(text)
            | Self::Notice(text)
            | Self::CheckFailing(text)
            | Self::DiskExceeded(text)
            | Self::LogGap(text) => f.write_str(text),
            Self::OutOfMemory(kill) => OutOfMemory(kill).fmt(f),
            Self::Started { pid: None } => f.write_str("Task started"),
            Self::Started { pid: Some(pid) } => write!(f, "Task started as pid {pid}"),
            Self::Terminated { exit, likely_cause, oom_killed, findings } => {
                exit.fmt(f)?;
                likely_cause.iter().try_for_each(|collision| write!(f, "; likely cause: {collision}"))?;
                findings.iter().try_for_each(|finding| write!(f, ". {finding}"))?;
                match *oom_killed && Cause::of(exit, findings) != Cause::Oom {
                    true => f.write_str(". Earlier, a process of the task was OOM Killed"),
                    false => Ok(()),
                }
            }
            Self::Restarting { reason, delay } => write!(f, "Restarting in {}: {reason}", Span(*delay)),
            Self::Killing { reason, timeout: None } => write!(f, "Stopping, because {reason}"),
            Self::Killing { reason, timeout: Some(timeout) } => {
                write!(f, "Stopping, because {reason}; it has {} before it is killed", Span(*timeout))
            }
            Self::Killed => f.write_str("Task stopped"),
            Self::Unhealthy => f.write_str(
                "A task failed, or they did not all stay up and pass their checks \
                 before the healthy_deadline",
            ),
            Self::Rejoined => f.write_str("The node is in touch with the servers again"),
            Self::LeaderDead => f.write_str("The group's leader has ended"),
            Self::MainTasksDead => f.write_str("The group's main tasks have ended"),
            Self::ShutdownDelay(delay) => {
                write!(f, "Waiting {} before it is signalled to stop", Span(*delay))
            }
            Self::RestartSignaled => f.write_str("A restart was asked for"),
            Self::Signaling(signal) => write!(f, "Sending {}", Signal(*signal)),
            Self::Collected(reason) => write!(f, "Its directory was collected, because {reason}"),
            Self::CollectionStuck(cause) => {
                write!(f, "Its directory could not be collected, and will be tried again: {cause}")
            }
            Self::SiblingFailed(sibling) => write!(f, "Task {:?} of the same group failed", sibling.0),
            Self::PortCollision(collision) => collision.fmt(f),
        }
    }
}
