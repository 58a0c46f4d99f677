//! What depends on the kernel. These also run in emulated machines, where starting an agent is
//! slow, so a test takes several cases through one agent.

mod adoption;
mod collisions;
mod exits;
mod false_alarms;
mod flood;
mod guard;
mod holders;
pub mod limits;
mod pid_namespace;
mod sandbox;
mod system_files;
mod teardown;
mod upgrade;
mod without_bpf;
