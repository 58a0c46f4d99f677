//! The limit on open files, which we raise for ourselves and not for our children.

use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The limit that this process was given. Programs that use `select` break under a higher one.
pub fn inherited_open_files() -> Rlimit {
    static INHERITED: OnceLock<Rlimit> = OnceLock::new();
    *INHERITED.get_or_init(|| getrlimit(Resource::Nofile))
}

/// How many tasks the hard limit has room for. `None` if there is no limit.
pub fn room_for_tasks() -> Option<u64> {
    // The supervisor needs two pipes, two log files, the task's pidfd, and its init's pidfd or container's socket.
    const FOR_EACH_TASK: u64 = 6;
    // Descriptors set aside for starts, stops and rotations that are in progress.
    const RESERVE: u64 = 128;
    Some(inherited_open_files().maximum?.saturating_sub(RESERVE) / FOR_EACH_TASK)
}

pub fn raise_open_files() {
    let maximum = inherited_open_files().maximum;
    // Raising the soft limit to the hard one cannot be refused.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
