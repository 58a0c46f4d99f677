//! Turns what the kernel said of a dead process into an [`End`], inventing nothing.

use std::io;

use taskward_ebpf::RecordedExit;
use taskward_sys::clock;

use crate::protocol::{End, Exit, Outcome, Witness};

/// `seen` is the status from `wait` or the pidfd. The slot alone has the time of death.
pub fn end(seen: Option<(i32, Witness)>, slot: Option<RecordedExit>) -> End {
    let unix_nanos = slot.map_or_else(clock::unix_nanos, |slot| clock::boot_to_unix_nanos(slot.time));
    End { outcome: outcome(seen, slot), unix_nanos, pipes_unheld: false }
}

/// An end that is known without an exit status.
pub fn now(outcome: Outcome) -> End {
    End { outcome, unix_nanos: clock::unix_nanos(), pipes_unheld: false }
}

pub fn start_failure(cause: String, errno: u8) -> Outcome {
    match errno.into() {
        libc::EAGAIN | libc::EIO | libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ETXTBSY => {
            Outcome::Hindered(cause)
        }
        _ => Outcome::Failed(cause),
    }
}

fn outcome(seen: Option<(i32, Witness)>, slot: Option<RecordedExit>) -> Outcome {
    let Some((status, witness)) = seen.or(slot.map(|slot| (slot.status, Witness::Slot))) else {
        return Outcome::Unknown(
            "the supervisor that started it had died, and no BPF program recorded the exit".into(),
        );
    };
    let before_exec = slot.is_some_and(|slot| slot.before_exec);
    let oom_victim = slot.is_some_and(|slot| slot.oom_victim);
    let (signal, code) = ((status & 0x7f) as u8, (status >> 8) as u8);
    match signal {
        // The codes of the launcher in `spawn`.
        0 if before_exec && code == 0 => Outcome::NeverRan,
        0 if before_exec => {
            start_failure(format!("start the program: {}", io::Error::from_raw_os_error(code.into())), code)
        }
        0 => Outcome::Exited(Exit::Code(code), witness),
        9 if oom_victim => Outcome::Exited(Exit::OutOfMemory, witness),
        _ => Outcome::Exited(Exit::Signal(signal), witness),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slot(status: i32, before_exec: bool, oom_victim: bool) -> Option<RecordedExit> {
        Some(RecordedExit { status, time: Default::default(), before_exec, oom_victim })
    }

    #[test]
    fn each_kind_of_status_has_its_outcome() {
        let from_slot = |exit| Outcome::Exited(exit, Witness::Slot);
        assert_eq!(outcome(None, slot(42 << 8, false, false)), from_slot(Exit::Code(42)));
        assert_eq!(outcome(None, slot(0x80 | 11, false, false)), from_slot(Exit::Signal(11)));
        assert_eq!(outcome(None, slot(9, false, false)), from_slot(Exit::Signal(9)));
        assert_eq!(outcome(None, slot(9, false, true)), from_slot(Exit::OutOfMemory));
        assert_eq!(outcome(None, slot(0, false, true)), from_slot(Exit::Code(0)));
        assert_eq!(
            outcome(Some((7 << 8, Witness::Wait)), None),
            Outcome::Exited(Exit::Code(7), Witness::Wait)
        );
        assert!(matches!(outcome(None, None), Outcome::Unknown(_)));
    }

    #[test]
    fn the_launchers_exit_is_never_taken_for_the_tasks() {
        assert_eq!(outcome(None, slot(0, true, false)), Outcome::NeverRan);
        let denied = "start the program: Permission denied (os error 13)";
        assert_eq!(outcome(None, slot(13 << 8, true, false)), Outcome::Failed(denied.into()));
    }
}
