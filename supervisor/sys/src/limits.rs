//! The limit on open files, which we raise for ourselves and not for our children.

use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The limit that this process was given. Programs that use `select` break under a higher one.
pub fn inherited_open_files() -> Rlimit {
    static INHERITED: OnceLock<Rlimit> = OnceLock::new();
    *INHERITED.get_or_init(|| getrlimit(Resource::Nofile))
}

/// What the supervisor holds for a task: two pipes and a pidfd.
pub const FOR_EACH_TASK: u64 = 3;

/// How many log files the supervisor may keep open. It opens any other for each write.
pub fn room_for_log_files() -> u64 {
    inherited_open_files().maximum.map_or(u64::MAX, |limit| limit / 16)
}

/// How many descriptors the hard limit leaves for tasks. `None` if there is no limit.
pub fn room_for_tasks() -> Option<u64> {
    let limit = inherited_open_files().maximum?;
    // Descriptors set aside for starts, stops and rotations that are in progress.
    let reserve = (limit / 16).max(128);
    Some(limit.saturating_sub(reserve + room_for_log_files()))
}

pub fn raise_open_files() {
    let maximum = inherited_open_files().maximum;
    // Raising the soft limit to the hard one cannot be refused.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
