//! The drivers whose tasks the supervisor forks itself: `raw_exec` and `exec`.

mod command;
mod exec;
mod host_names;
mod overlay;
mod process;
mod raw_exec;

pub use self::exec::Exec;
pub use self::raw_exec::RawExec;
