//! Scenarios that drive the real binary on a real kernel. They need root.

mod commands;
mod dev;
mod environment;
mod jobs;
mod kernel;
mod leases;
mod load;
mod logs;
mod port_collision;
mod restarts;
mod stopping;
