//! The `taskward` binary: the agent, the supervisor that it starts, and the command line.

mod allocdir;
mod api;
mod artifacts;
mod blocking;
mod cli;
mod clock;
mod cluster;
mod daemon;
mod drivers;
mod exec;
mod helper;
mod holder;
mod host;
mod kept_output;
mod link;
mod log_queue;
mod log_reader;
mod lookups;
mod metrics;
mod naming;
mod network;
mod ports;
mod reconciler;
mod records;
mod services;
mod store;
mod supplies;
mod teardown;
mod usage;
mod variables;
mod web;

fn main() -> std::process::ExitCode {
    // Whatever started us may have left signals blocked, and threads inherit that. The call cannot fail.
    let _ = nix::sys::signal::SigSet::empty().thread_set_mask();
    cli::main()
}
