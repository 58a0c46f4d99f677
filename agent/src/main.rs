//! The `taskward` binary: the agent, the supervisor that it starts, and the command line.

mod allocdir;
mod api;
mod cli;
mod clock;
mod daemon;
mod link;
mod log_queue;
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
