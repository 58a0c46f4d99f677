//! Small wrappers over the Linux interfaces that the agent and the supervisor share.

pub mod cgroup;
pub mod children;
pub mod clock;
pub mod confined;
pub mod controllers;
pub mod empty_namespace;
mod error;
pub mod limits;
pub mod lock;
pub mod memory;
pub mod mount;
pub mod notify;
pub mod process;

pub use error::{Error, On, Result};
