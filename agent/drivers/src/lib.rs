//! The drivers whose tasks the supervisor forks itself: `raw_exec`, and `exec`, `java` and `qemu` in a sandbox.

mod command;
mod exec;
mod host_names;
mod installed;
mod java;
mod overlay;
mod process;
mod qemu;
mod raw_exec;
mod sandbox;

pub use self::exec::{Exec, admit as admit_exec};
pub use self::java::{Java, admit as admit_java};
pub use self::qemu::{Qemu, admit as admit_qemu};
pub use self::raw_exec::{RawExec, admit as admit_raw_exec};
