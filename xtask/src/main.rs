//! The project's chores: `cargo xtask <chore>`.

mod bench;
mod chaos;
mod compare;
mod conda;
mod demo;
mod docker;
mod ebpf;
mod executables;
mod host;
mod nomad;
mod package;
mod test;
mod upgrade;
mod vm;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Measure Taskward beside Nomad, runit, s6 and supervisord
    Bench(bench::Args),
    /// Build the BPF object that the binary embeds
    BuildEbpf(ebpf::Args),
    /// Kill the agent and the supervisor at random, and judge what the tasks say happened
    Chaos(chaos::Args),
    /// Compare `taskward validate --json` with `nomad job run -output` for every job in a folder
    Compare(compare::Args),
    /// Take a narrated tour
    Demo(demo::Args),
    /// Build a .deb and a tarball
    Package(package::Args),
    /// Install, upgrade and remove the packages under real systemd, on Debian in QEMU
    Systemd,
    /// Run every test, installing what it needs
    Test,
    /// Run tasks of every driver under the latest release, and move them to this checkout
    Upgrade,
    /// Run the kernel-facing and whole-machine scenarios on Debian's kernels in QEMU
    Vm(vm::Args),
}

fn main() -> ExitCode {
    let result = match Chore::parse() {
        Chore::Bench(args) => bench::run(&args),
        Chore::BuildEbpf(args) => ebpf::run(&args),
        Chore::Chaos(args) => chaos::run(&args),
        Chore::Compare(args) => compare::run(&args),
        Chore::Demo(args) => demo::run(&args),
        Chore::Package(args) => package::run(&args),
        Chore::Systemd => vm::systemd::run(),
        Chore::Test => test::run(),
        Chore::Upgrade => upgrade::run(),
        Chore::Vm(args) => vm::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
