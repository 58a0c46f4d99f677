//! Jobs, allocations and ports as pure data and decisions.
//!
//! Nothing here reads a clock, and the only files read are those of time zones. A decision takes
//! state, an input and the time, and returns effects for the agent to carry out.
//!
//! The serialised form of [`lifecycle::AllocState`] and all that it contains is the store's format.

pub mod collection;
pub mod cores;
pub mod disk;
pub mod duration;
pub mod environment;
pub mod ids;
pub mod job;
pub mod lifecycle;
pub mod planner;
pub mod ports;
pub mod serving;
mod size;
pub mod time;
