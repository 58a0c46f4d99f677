//! What depends on the kernel. These also run in emulated machines, where starting an agent is
//! slow, so a test takes several cases through one agent.

mod adoption;
mod collisions;
pub mod deaths;
mod exits;
pub mod failed_binds;
mod false_alarms;
mod flood;
mod guard;
mod holders;
pub mod limits;
pub mod oom_kills;
mod pid_namespace;
mod refused_programs;
mod sandbox;
mod stalls;
mod system_files;
mod teardown;
mod upgrade;
mod without_bpf;
