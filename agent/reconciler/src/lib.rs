//! The one owner of every job, allocation and lease.
//!
//! ```text
//! commands, reports, the supervisor, ─► Message ─► Reconciler ─► Action ─► Executor ─► the supervisor, the store,
//! the store, finished work, the timer                                                  drivers, hooks, the kernel
//! ```
//!
//! The [`Reconciler`] decides and does no I/O. The [`Executor`] feeds it and carries out what it asks for.
//! The simulation takes the executor's place, so it tests the same reconciler.
//!
//! | Module | Concern |
//! |---|---|
//! | `message`, `action` | all that goes in, and all that comes out |
//! | `state` | the reconciler |
//! | `executor`, `handle` | its task, and how front ends reach it |
//! | `settings` | what is fixed while the agent runs |
//! | `store`, `link`, `ports` | the store, the connection to the supervisor, and sockets |
//! | `simulation` | tests that run the reconciler against a simulated machine |

mod action;
mod executor;
mod handle;
pub mod link;
mod message;
pub mod ports;
mod settings;
#[cfg(test)]
mod simulation;
mod state;
pub mod store;

pub use self::executor::Executor;
pub use self::handle::Handle;
pub use self::message::{Assigned, Change, Command, CommandError, ServerCommand, ServerStatus};
pub use self::state::{
    Collected, JobCounters, JobEntry, JobState, JobStatus, Launches, Reconciler, StoredAlloc,
};
