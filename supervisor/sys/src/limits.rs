//! The limit on open files, which we raise for ourselves and not for our children.

use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The limit that this process was given. Programs that use `select` break under a higher one.
pub fn inherited_open_files() -> Rlimit {
    static INHERITED: OnceLock<Rlimit> = OnceLock::new();
    *INHERITED.get_or_init(|| getrlimit(Resource::Nofile))
}

pub fn raise_open_files() {
    let maximum = inherited_open_files().maximum;
    // Raising the soft limit to the hard one cannot be refused.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
