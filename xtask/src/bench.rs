//! Runs the benchmark in `tests/bench`, with the peers that it measures.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::{host, nomad};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// See `cargo xtask bench --help`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    pub arguments: Vec<String>,
}

/// Gets the peers other than Nomad, and returns where supervisord's modules are.
pub fn install() -> Result<PathBuf> {
    // None of these starts a service.
    host::apt_install(&["execline", "python3", "python3-pkg-resources", "runit", "s6"])?;
    crate::docker::ensure_engine()?;
    Ok(host::unpacked("supervisor")?.join("usr/lib/python3/dist-packages"))
}

pub fn run(args: &Args) -> Result<()> {
    let (taskward, harness) = build(args.arguments.iter().any(|argument| argument == "--quick"))?;
    host::run(command(&taskward, &harness)?.args(&args.arguments))
}

/// Returns the binary to measure, and the directory of the benchmark's own programs.
pub fn build(is_quick: bool) -> Result<(PathBuf, PathBuf)> {
    host::require_root("the benchmark makes cgroups, mounts and network namespaces")?;
    let (taskward, profile) = if is_quick {
        (crate::executables::build_taskward()?, "debug")
    } else {
        host::run(host::cargo().args([
            "build",
            "--profile=harness",
            "--locked",
            "--package=taskward-tests",
        ]))?;
        (host::build_release()?, "harness")
    };
    let harness = taskward.with_file_name("..").join(profile);
    Ok((taskward, harness))
}

pub fn command(taskward: &Path, harness: &Path) -> Result<Command> {
    let mut bench = Command::new(harness.join("bench"));
    bench.env("TASKWARD_BIN", taskward).env("TASKWARD_WORKLOAD", harness.join("workload"));
    bench.env("TASKWARD_SUPERVISORD", install()?).env("TASKWARD_NOMAD", nomad::ensure(nomad::VERSION)?);
    Ok(bench)
}
