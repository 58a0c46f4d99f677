//! The `taskward` binary: the agent, the supervisor that it starts, and the command line.

mod allocdir;
mod api;
mod cli;
mod clock;
mod cluster;
mod daemon;
mod exec;
mod link;
mod log_queue;
mod log_reader;
mod metrics;
mod naming;
mod ports;
mod raw_exec;
mod reconciler;
mod store;
mod teardown;

fn main() -> std::process::ExitCode {
    cli::main()
}
