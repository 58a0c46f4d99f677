//! Forks a child into its cgroup and holds it at a gate until its exit can be recorded.
//!
//! The parent waits for nothing that the child does, because mounts, `chdir` and `exec` wait on disks.
//!
//! | Module | Side |
//! |---|---|
//! | `clone`, `spawner` | the fork, and the threads that make it |
//! | `gate` | what the two say to each other |
//! | `plan` | the child, from the fork to its program |
//! | `sandbox` | the child's own root |
//! | `privileges` | the child's user and capabilities |
//! | `filter` | the child's system calls |

mod clone;
mod filter;
mod gate;
mod plan;
mod privileges;
mod sandbox;
mod spawner;

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use taskward_sys::cgroup::Cgroup;
use taskward_sys::process::Pidfd;
use taskward_sys::{On, Result, empty_namespace};

pub use self::gate::{Gate, Progress};
use self::plan::{Inherited, Plan};
use crate::protocol::Launch;

/// What the child gets as its standard input, output and error.
#[derive(Clone, Copy)]
pub enum Streams<'a> {
    /// No input, and the paths that the child opens for stdout and stderr.
    Outputs([&'a Path; 2]),
    Pipes([BorrowedFd<'a>; 3]),
    /// A terminal for all three streams, which also becomes the controlling terminal.
    Terminal(BorrowedFd<'a>),
}

/// Where the child goes.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub cgroup: &'a Cgroup,
    /// The files through which the child joins the matching v1 cgroups.
    pub twins: &'a [PathBuf],
    /// A process whose sandbox the child shares. Without one, a launch with a sandbox gets a new sandbox.
    pub beside: Option<&'a Pidfd>,
}

/// In a new sandbox this is the init, and the task announces itself at the gate.
pub struct Child {
    pub pid: u32,
    pub pidfd: Pidfd,
    pub gate: Gate,
}

pub fn fork(launch: &Launch, streams: Streams<'_>, place: Destination<'_>) -> Result<Child> {
    let cgroup = place.cgroup;
    let (gate, childs_end) = Gate::new(launch).on("create the gate for", cgroup.path())?;
    let is_new_sandbox = launch.sandbox.is_some() && place.beside.is_none();
    let empty_namespace = is_new_sandbox.then(empty_namespace::get).transpose()?;
    let make_plan = || Plan::new(launch, streams, place).on("start", &launch.program);
    let (pid, pidfd) =
        clone::fork(make_plan, Inherited { gate: childs_end.as_fd(), empty_namespace }, cgroup)?;
    Ok(Child { pid, pidfd, gate })
}

fn c_string(bytes: &[u8]) -> io::Result<CString> {
    CString::new(bytes).map_err(|_| io::Error::other("an argument, path or variable holds a NUL byte"))
}

fn c_path(path: &Path) -> io::Result<CString> {
    c_string(path.as_os_str().as_bytes())
}
