//! The chaos scenarios, at length.

use anyhow::Result;

use crate::{host, test};

#[derive(clap::Args)]
pub struct Args {
    /// How often to SIGKILL the agent or the supervisor. The scenarios with plugins, which are slower, get a tenth
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
    kills: u64,
    /// Repeat the choices of an earlier run [default: random]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut scenarios = test::chaos()?;
    scenarios.env("TASKWARD_CHAOS_KILLS", args.kills.to_string());
    host::run(scenarios.envs(args.seed.map(|seed| ("TASKWARD_CHAOS_SEED", seed.to_string()))))
}
