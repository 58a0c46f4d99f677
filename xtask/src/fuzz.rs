//! Fuzzes the parsers with libFuzzer, guided by coverage.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::host;

/// Stable Rust has the instrumentation that libFuzzer needs, though not the sanitizers.
const FLAGS: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

#[derive(clap::Args)]
pub struct Args {
    /// The parsers to fuzz, one after another [default: all]
    targets: Vec<Target>,
    /// How long to fuzz each
    #[arg(long, default_value_t = 600)]
    seconds: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Target {
    Hcl,
    Config,
    Interpolation,
    Wire,
}

pub fn run(args: &Args) -> Result<()> {
    if host::which("c++").is_none() {
        host::apt_install(&["g++"])?;
    }
    let (fuzzer, mut failed) = (build()?, Vec::new());
    for target in if args.targets.is_empty() { Target::value_variants() } else { &args.targets } {
        let name = target.to_possible_value().context("a target has no name")?.get_name().to_owned();
        // The corpus is kept, so each run continues from the last.
        let directory = host::workspace().join("target/fuzzing").join(&name);
        std::fs::create_dir_all(directory.join("corpus"))?;
        let mut command = Command::new(&fuzzer);
        command.env("FUZZ_TARGET", &name).current_dir(&directory);
        command.arg(format!("-max_total_time={}", args.seconds));
        command.args([
            "-timeout=20",
            "-rss_limit_mb=1024",
            "-max_len=8192",
            "-print_final_stats=1",
            "corpus",
        ]);
        let jobs = matches!(target, Target::Hcl).then(|| "agent/jobspec/tests/jobs".to_owned());
        command.args(
            jobs.into_iter().chain([format!("fuzz/seeds/{name}")]).map(|seeds| host::workspace().join(seeds)),
        );
        failed.extend(host::run(&mut command).is_err().then_some(directory));
    }
    ensure!(failed.is_empty(), "the fuzzer has found faults; their inputs are in {failed:?}");
    Ok(())
}

fn build() -> Result<PathBuf> {
    // With a target named, the flags are not applied to build scripts, which lack libFuzzer.
    let platform = host::output(Command::new("rustc").args(["--print", "host-tuple"]))?.trim().to_owned();
    let directory = host::workspace().join("target/fuzzing/build");
    let mut cargo = host::cargo();
    cargo.args(["build", "--locked", "--package=taskward-fuzz", "--features=libfuzzer", "--profile=fuzz"]);
    host::run(cargo.args(["--target", &platform, "--target-dir"]).arg(&directory).env("RUSTFLAGS", FLAGS))?;
    Ok(directory.join(platform).join("fuzz/fuzz"))
}
