//! The chaos scenario, at length.

use std::process::Command;

use anyhow::Result;

use crate::executables::Executables;
use crate::{docker, host};

#[derive(clap::Args)]
pub struct Args {
    /// How often to SIGKILL the agent or the supervisor
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
    kills: u64,
    /// Repeat the choices of an earlier run [default: random]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

pub fn run(args: &Args) -> Result<()> {
    host::require_root("the scenario makes cgroups and loads BPF programs")?;
    docker::ensure_engine()?;
    let executables = Executables::build()?;
    let mut scenarios = Command::new(&executables.scenarios);
    scenarios.args(["chaos::", "--nocapture"]).env("TASKWARD_CHAOS_KILLS", args.kills.to_string());
    scenarios.env("TASKWARD_BIN", &executables.taskward).env("TASKWARD_WORKLOAD", &executables.workload);
    if let Some(seed) = args.seed {
        scenarios.env("TASKWARD_CHAOS_SEED", seed.to_string());
    }
    // With `CI` set, a test that cannot run fails instead of being skipped.
    host::run(scenarios.env("CI", "true"))
}
