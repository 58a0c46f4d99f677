//! Puts findings into words.

use std::fmt;
use std::time::Duration;

use taskward_causes::{FailedBind, OomKill, Origin, Process, Relation, Sender, SentSignal};

use super::diagnosis::{BindFailure, Finding, Impact};
use crate::ids::AllocId;
use crate::job::Signal;
use crate::time::Span;

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stopped => f.write_str("Stopped by Taskward"),
            Self::TimedOut(timeout) => {
                write!(f, "Killed by Taskward, because its kill_timeout of {} ran out", Span(*timeout))
            }
            Self::Signalled { sent, impact, user } => {
                let (child, signal) = (Named(&sent.target), Sent(sent, user.as_deref()));
                match impact {
                    Impact::Fatal => write!(f, "Killed by {signal}"),
                    Impact::Handled(delay) if delay.as_secs() == 0 => write!(f, "It ended after {signal}"),
                    Impact::Handled(delay) => {
                        write!(f, "It ended {} after {signal}", Span(Duration::from_secs(delay.as_secs())))
                    }
                    Impact::Ignored => {
                        f.write_str("It aborted itself, which ends a container's first process with a fault")
                    }
                    Impact::OnChild => write!(f, "Its process {child} was ended by {signal}"),
                }
            }
            Self::OutOfMemory(kill) => OutOfMemory(kill).fmt(f),
            Self::HandledFault(fault) => write!(f, "Just before, it had handled {}", Sent(fault, None)),
            Self::FailedBind(bind, failure) => describe_bind(f, bind, failure),
            Self::Daemonised(command) => {
                write!(
                    f,
                    "It left {command:?} running, so it has probably daemonised. A task must stay in the foreground"
                )
            }
            Self::BadProgram(flaw) => write!(f, "Its command cannot run: {flaw}"),
        }
    }
}

/// A signal and where it came from, with the name of the sender's user if that is known.
pub struct Sent<'a>(pub &'a SentSignal, pub Option<&'a str>);

impl fmt::Display for Sent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (signal, user) = (Signal(self.0.signal), self.1);
        match &self.0.origin {
            Origin::Process(sender)
                if (sender.relation, sender.uid, &*sender.process.command)
                    == (Relation::Outsider, 0, "taskward") =>
            {
                write!(f, "{signal} from Taskward, as `taskward signal` or a `change_mode` asked")
            }
            Origin::Process(sender) if sender.relation != Relation::SameProcess => {
                write!(f, "{signal} from {}", Who(sender, user))
            }
            Origin::Process(_) if signal == Signal::ABRT => {
                write!(f, "{signal}: it aborted itself")
            }
            Origin::Process(_) => write!(f, "{signal}, which it sent to itself"),
            Origin::Fault { code, address } => {
                write!(f, "{signal}: {}", fault(signal, *code))?;
                address.iter().try_for_each(|address| write!(f, ", at {address:#x}"))
            }
            Origin::Seccomp(call) => {
                write!(f, "{signal} from the kernel: a seccomp filter forbids the system call {call}")
            }
            Origin::InitEnded => {
                write!(f, "{signal} from the kernel: the first process of its pid namespace had ended")
            }
            Origin::Kernel => {
                write!(f, "{signal} from the kernel")?;
                kernels_reason(signal).iter().try_for_each(|reason| write!(f, ": {reason}"))
            }
        }
    }
}

/// A sender, with the name of its user if that is known.
pub struct Who<'a>(pub &'a Sender, pub Option<&'a str>);

impl fmt::Display for Who<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Sender { process, uid, parent_command, .. } = self.0;
        let pid = process.pid.map(|pid| format!("pid {pid}, ")).unwrap_or_default();
        let user = self.1.map_or_else(|| format!("uid {uid}"), |name| format!("user {name}"));
        write!(f, "{} ({pid}{user}, {}), a child of {parent_command}", process.command, place(self.0))?;
        if matches!(&*process.command, "runc" | "crun") || process.command.starts_with("containerd-shim") {
            f.write_str(". That is the container runtime, which acts for commands such as `docker kill`")?;
        }
        Ok(())
    }
}

/// The allocation, container or systemd unit that a sender was in, or else its cgroup.
pub fn place(sender: &Sender) -> String {
    let names = || sender.cgroup.rsplit('/');
    let is_id = |word: &&str| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    let container = || names().flat_map(|name| name.split(['-', '.'])).find(is_id);
    let unit = || names().find(|name| name.ends_with(".service") || name.ends_with(".scope"));
    match sender.relation {
        Relation::SameProcess | Relation::SameRun => "the same task".into(),
        Relation::OtherRun(high, low) => {
            format!("allocation {}", AllocId(uuid::Uuid::from_u64_pair(high, low)).short())
        }
        Relation::Outsider => (container().map(|id| format!("container {}", &id[..12])))
            .or_else(|| unit().map(str::to_owned))
            .unwrap_or_else(|| format!("cgroup {}", sender.cgroup)),
    }
}

struct Named<'a>(&'a Process);

impl fmt::Display for Named<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.command)?;
        self.0.pid.iter().try_for_each(|pid| write!(f, " (pid {pid})"))
    }
}

/// The codes are those of sigaction(2).
fn fault(signal: Signal, code: i32) -> &'static str {
    match (signal.0, code) {
        (11, 1) => "a segmentation fault on memory that is not mapped",
        (11, 2) => "a segmentation fault on memory that does not allow the access",
        (11, 0x80) => "a general protection fault, as from a wild pointer or a privileged instruction",
        (11, _) => "a segmentation fault",
        (7, 1) => "a bus error on a misaligned address",
        (7, 2) => "a bus error on a mapped file that has shrunk or cannot be read or written",
        (7, 4 | 5) => "a bus error on faulty hardware memory",
        (7, _) => "a bus error",
        (8, 1) => "an integer division by zero, or one that overflows",
        (8, _) => "an arithmetic fault",
        (4, _) => "an illegal instruction, as in a program that was built for a newer processor",
        _ => "a breakpoint or trap instruction",
    }
}

fn kernels_reason(signal: Signal) -> Option<&'static str> {
    Some(match signal.0 {
        1 => "its terminal has hung up",
        13 => "it wrote to a pipe or a socket whose reader had gone",
        14 | 26 | 27 => "a timer that it had set has expired",
        21 | 22 => "it used its terminal from the background",
        24 => "it has used up its limit of CPU time (RLIMIT_CPU)",
        25 => "it wrote past its limit on the size of a file (RLIMIT_FSIZE)",
        9 => "a hard limit on CPU time (RLIMIT_CPU) is one reason for that",
        _ => return None,
    })
}

pub(super) struct OutOfMemory<'a>(pub &'a OomKill);

impl fmt::Display for OutOfMemory<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let OomKill { number, victim, is_at_limit, limit_bytes, peak_bytes, .. } = self.0;
        match victim {
            Some(victim) => write!(f, "The kernel killed {}", Named(victim))?,
            None => f.write_str("The kernel killed one of its processes")?,
        }
        f.write_str(match is_at_limit {
            Some(true) => ", because the task had reached its memory limit",
            Some(false) => ", because the host, or a cgroup above the task, had run out of memory",
            None => " for lack of memory",
        })?;
        let size = |name, bytes: &Option<u64>| bytes.map(|bytes| format!("{name} {}", Size(bytes)));
        let count = (*number > 1).then(|| format!("kill {number} of this run"));
        let figures: Vec<String> =
            [size("limit", limit_bytes), size("peak", peak_bytes), count].into_iter().flatten().collect();
        if figures.is_empty() { Ok(()) } else { write!(f, " ({})", figures.join(", ")) }
    }
}

/// Shows a number of bytes, such as `32 MiB`.
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = [(30, "GiB"), (20, "MiB")]
            .into_iter()
            .find(|(shift, _)| self.0 >> shift > 0)
            .unwrap_or((10, "KiB"));
        write!(f, "{} {unit}", (self.0 as f64 / f64::from(1 << shift) * 10.0).round() / 10.0)
    }
}

fn describe_bind(f: &mut fmt::Formatter<'_>, bind: &FailedBind, failure: &BindFailure) -> fmt::Result {
    let (port, ip) = (bind.address.port(), bind.address.ip());
    write!(f, "It had failed to bind port {port}/{} on {ip}", if bind.is_udp { "udp" } else { "tcp" })?;
    match failure {
        BindFailure::NoSuchAddress => f.write_str(", because its network has no such address"),
        BindFailure::InOwnNetwork => f.write_str(
            ", in a network of its own, which has no address but the container's and loopback. \
             Bind 0.0.0.0 there",
        ),
        BindFailure::NoPrivilege => f.write_str(
            ", because so low a port needs a privilege that it lacks: root, or CAP_NET_BIND_SERVICE",
        ),
        BindFailure::Held(holder) => write!(f, ", which is held by {holder}"),
        BindFailure::Released => f.write_str(
            ", which no process holds now. It may have held the port itself, \
             or needs SO_REUSEADDR to bind beside connections in TIME_WAIT",
        ),
        BindFailure::Unknown => Ok(()),
    }
}
