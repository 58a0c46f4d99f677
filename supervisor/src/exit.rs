//! Turns what the kernel reported about a dead process into an [`End`], without guessing.

use std::io;

use taskward_causes::Causes;
use taskward_ebpf::RecordedExit;
use taskward_sys::clock;
use taskward_sys::process::Zombie;

use crate::protocol::{End, Exit, Outcome, Witness};

/// All that is known of a death.
#[derive(Clone, Default)]
pub struct Evidence {
    /// The status from `wait` or the pidfd.
    pub seen: Option<(i32, Witness)>,
    /// The BPF exit slot, which is the only source of the time of death.
    pub slot: Option<RecordedExit>,
    pub zombie: Option<Zombie>,
    /// Whether the OOM killer ended any process of the run.
    pub oom_killed: bool,
    /// The cgroup's count of OOM kills has only just risen.
    pub is_oom_kill_recent: bool,
    pub causes: Causes,
}

pub fn now(outcome: Outcome) -> End {
    End {
        outcome,
        unix_nanos: clock::unix_nanos(),
        pipes_unheld: false,
        oom_killed: false,
        causes: Box::default(),
    }
}

pub fn start_failure(cause: String, errno: u8) -> Outcome {
    match errno.into() {
        libc::EAGAIN | libc::EIO | libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ETXTBSY => {
            Outcome::Hindered(cause)
        }
        _ => Outcome::Failed(cause),
    }
}

impl Evidence {
    pub fn status(&self) -> Option<(i32, Witness)> {
        let slot = self.slot.map(|slot| (slot.status, Witness::Slot));
        self.seen.or(slot).or(self.zombie.map(|zombie| (zombie.status, Witness::Zombie)))
    }

    pub fn end(&self) -> End {
        let unix_nanos =
            self.slot.map_or_else(clock::unix_nanos, |slot| clock::boot_to_unix_nanos(slot.time));
        let time = self.slot.map_or_else(clock::since_boot, |slot| slot.time);
        let causes = Box::new(Causes { time, ..self.causes.clone() });
        End { outcome: self.outcome(), unix_nanos, pipes_unheld: false, oom_killed: self.oom_killed, causes }
    }

    fn outcome(&self) -> Outcome {
        let Some((status, witness)) = self.status() else {
            return Outcome::Unknown(
                "no supervisor was its parent, and no BPF program recorded the exit".into(),
            );
        };
        let before_exec = self.slot.is_some_and(|slot| slot.before_exec)
            || self.zombie.is_some_and(|zombie| zombie.before_exec);
        let (signal, code) = ((status & 0x7f) as u8, (status >> 8) as u8);
        match signal {
            // Before the exec, the exit code comes from the launcher in `spawn`.
            0 if before_exec && code == 0 => Outcome::NeverRan,
            0 if before_exec => start_failure(
                format!("start the program: {}", io::Error::from_raw_os_error(code.into())),
                code,
            ),
            0 => Outcome::Exited(Exit::Code(code), witness),
            // Without a slot, only the cgroup's OOM kill count shows that this was the OOM killer.
            9 if self.slot.map_or(self.is_oom_kill_recent, |slot| slot.oom_victim) => {
                Outcome::Exited(Exit::OutOfMemory, witness)
            }
            _ => Outcome::Exited(Exit::Signal(signal), witness),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slot(status: i32, before_exec: bool, oom_victim: bool) -> Evidence {
        let slot = Some(RecordedExit { status, time: Default::default(), before_exec, oom_victim });
        Evidence { slot, ..Evidence::default() }
    }

    #[test]
    fn each_kind_of_status_has_its_outcome() {
        let from_slot = |exit| Outcome::Exited(exit, Witness::Slot);
        assert_eq!(slot(42 << 8, false, false).outcome(), from_slot(Exit::Code(42)));
        assert_eq!(slot(0x80 | 11, false, false).outcome(), from_slot(Exit::Signal(11)));
        assert_eq!(slot(9, false, false).outcome(), from_slot(Exit::Signal(9)));
        assert_eq!(slot(9, false, true).outcome(), from_slot(Exit::OutOfMemory));
        assert_eq!(slot(0, false, true).outcome(), from_slot(Exit::Code(0)));
        assert_eq!(
            Evidence { oom_killed: true, ..slot(9, false, false) }.outcome(),
            from_slot(Exit::Signal(9))
        );
        let killed = Evidence { seen: Some((9, Witness::Wait)), oom_killed: true, ..Evidence::default() };
        assert_eq!(killed.outcome(), Outcome::Exited(Exit::Signal(9), Witness::Wait));
        let just_now = Evidence { is_oom_kill_recent: true, ..killed };
        assert_eq!(just_now.outcome(), Outcome::Exited(Exit::OutOfMemory, Witness::Wait));
        let waited = Evidence { seen: Some((7 << 8, Witness::Wait)), ..Evidence::default() };
        assert_eq!(waited.outcome(), Outcome::Exited(Exit::Code(7), Witness::Wait));
        assert!(matches!(Evidence::default().outcome(), Outcome::Unknown(_)));
    }

    #[test]
    fn the_launchers_exit_is_never_taken_for_the_tasks() {
        assert_eq!(slot(0, true, false).outcome(), Outcome::NeverRan);
        let zombie = Some(Zombie { status: 0, before_exec: true });
        assert_eq!(Evidence { zombie, ..Evidence::default() }.outcome(), Outcome::NeverRan);
        let denied = "start the program: Permission denied (os error 13)";
        assert_eq!(slot(13 << 8, true, false).outcome(), Outcome::Failed(denied.into()));
    }
}
