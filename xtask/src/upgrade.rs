//! The move from the latest release to this checkout, with tasks running.

use std::process::Command;

use anyhow::Result;

use crate::executables::build_taskward;
use crate::{docker, host};

/// The latest release.
const RELEASE: &str = "6d1822c";

pub fn run() -> Result<()> {
    host::require_root("the scenario makes cgroups and loads BPF programs")?;
    docker::ensure_engine()?;
    let current = build_taskward()?;

    // Outside this workspace, or Cargo would take the release's crates for members of it.
    let source = host::cache()?.join(format!("release-{RELEASE}"));
    if !source.exists() {
        host::run(
            Command::new("git")
                .args(["clone", "--quiet", "--no-checkout"])
                .arg(host::workspace())
                .arg(&source),
        )?;
    }
    host::run(Command::new("git").args(["checkout", "--quiet", RELEASE]).current_dir(&source))?;
    let mut build = host::cargo();
    build.args(["build", "--locked", "--bin=taskward", "--target-dir=target"]);
    host::run(build.current_dir(&source))?;

    let mut scenario = Command::new(current.with_file_name("upgrade"));
    scenario.arg(source.join("target/debug/taskward")).arg(&current);
    scenario.env("TASKWARD_BIN", source.join("target/installed"));
    host::run(scenario.env("TASKWARD_WORKLOAD", current.with_file_name("workload")))
}
