//! A lock that admits one process and can name it.
//!
//! It is a POSIX record lock: children do not inherit it, and it goes with the process. Closing any
//! descriptor of the file releases it, so its holder must never call [`holder`] on it.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{FlockType, Signal, fcntl_getlk};

use crate::process::Pidfd;
use crate::{Error, On, Result};

pub struct Lock {
    _file: File,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Nobody,
    Process(u32),
    /// A process outside our pid namespace.
    Unseen,
}

/// `None` if another process holds it.
pub fn acquire(path: &Path) -> Result<Option<Lock>> {
    let file =
        File::options().write(true).create(true).truncate(false).mode(0o600).open(path).on("open", path)?;
    match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
        other => other.map(|()| Some(Lock { _file: file })).on("lock", path),
    }
}

pub fn holder(path: &Path) -> Result<Holder> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Holder::Nobody),
        other => other.on("open", path)?,
    };
    Ok(match fcntl_getlk(&file, &FlockType::WriteLock.into()).on("test the lock", path)? {
        None => Holder::Nobody,
        Some(lock) => {
            lock.pid.map_or(Holder::Unseen, |pid| Holder::Process(pid.as_raw_pid().cast_unsigned()))
        }
    })
}

/// Kills the lock's holder, if it has one, and waits for the lock to be released.
pub fn kill_holder(path: &Path, time_limit: Duration) -> Result<()> {
    let fail = |cause: &str| Err(Error::new("end the holder of", path, io::Error::other(cause)));
    let pid = match holder(path)? {
        Holder::Nobody => return Ok(()),
        Holder::Unseen => return fail("it runs in another pid namespace"),
        Holder::Process(pid) => pid,
    };
    // Checking again proves that the pidfd refers to the holder, and not to a process that reused its pid.
    if let Some(process) = Pidfd::open(pid)?
        && holder(path)? == Holder::Process(pid)
    {
        process.signal(Signal::KILL.as_raw())?;
        if !process.wait_for_exit(time_limit) && holder(path)? == Holder::Process(pid) {
            return fail("it outlives SIGKILL");
        }
    }
    Ok(())
}
