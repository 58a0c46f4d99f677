//! The `taskward` binary: the agent, the supervisor that it starts, and the command line.

mod allocdir;
mod api;
mod blocking;
mod cli;
mod clock;
mod cluster;
mod daemon;
mod drivers;
mod exec;
mod link;
mod log_queue;
mod log_reader;
mod metrics;
mod naming;
mod network;
mod ports;
mod reconciler;
mod store;
mod teardown;
mod usage;

fn main() -> std::process::ExitCode {
    cli::main()
}
