//! The drivers whose tasks the supervisor forks itself: `raw_exec` and `exec`.

mod command;
mod exec;
mod host_names;
mod overlay;
mod process;
mod raw_exec;

pub use self::exec::{Exec, admit as admit_exec};
pub use self::raw_exec::{RawExec, admit as admit_raw_exec};
