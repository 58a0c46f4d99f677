//! Runs cases on Nomad's client and on Taskward, and compares the two.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::{host, test};

#[derive(clap::Args)]
pub struct Args {
    /// A folder of *.nomad.hcl and *.cases files, if not the project's own
    dir: Option<PathBuf>,
    /// Run only the cases whose names contain this, and print their events
    #[arg(long, value_name = "PART")]
    only: Option<String>,
    /// Save Nomad's answers beside the cases
    #[arg(long)]
    record: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let dir = args
        .dir
        .as_ref()
        .map(|dir| dir.canonicalize().with_context(|| format!("find {}", dir.display())))
        .transpose()?;
    let mut tests = test::differential()?;
    tests.envs(dir.map(|dir| ("TASKWARD_CASES", dir)));
    tests.envs(args.only.iter().map(|part| ("TASKWARD_ONLY", part)));
    host::run(tests.env("TASKWARD_NOMADS_ANSWERS", if args.record { "record" } else { "run" }))
}
