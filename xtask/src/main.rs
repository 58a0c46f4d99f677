//! The project's development tasks: `cargo xtask <task>`.

mod bench;
mod chaos;
mod compare;
mod conda;
mod demo;
mod differential;
mod docker;
mod ebpf;
mod executables;
#[cfg(target_arch = "x86_64")]
mod function_order;
mod fuzz;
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
enum Task {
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
    /// Run jobs on Nomad's client and on Taskward, and compare what they do
    Differential(differential::Args),
    /// Write the list of functions that the linker puts together in a release build
    #[cfg(target_arch = "x86_64")]
    FunctionOrder,
    /// Fuzz the parsers of job files, the configuration, interpolation and the wire
    Fuzz(fuzz::Args),
    /// Build a .deb and a tarball
    Package(package::Args),
    /// Install, upgrade and remove the packages under real systemd, on Debian in QEMU
    Systemd,
    /// Run every test or one suite, installing what it needs
    Test(test::Args),
    /// Run tasks of every driver under the latest release, and move them to this checkout
    Upgrade,
    /// Run the kernel-facing and whole-machine scenarios on Debian's kernels in QEMU
    Vm(vm::Args),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Bench(args) => bench::run(&args),
        Task::BuildEbpf(args) => ebpf::run(&args),
        Task::Chaos(args) => chaos::run(&args),
        Task::Compare(args) => compare::run(&args),
        Task::Demo(args) => demo::run(&args),
        Task::Differential(args) => differential::run(&args),
        #[cfg(target_arch = "x86_64")]
        Task::FunctionOrder => function_order::run(),
        Task::Fuzz(args) => fuzz::run(&args),
        Task::Package(args) => package::run(&args),
        Task::Systemd => vm::systemd::run(),
        Task::Test(args) => test::run(&args),
        Task::Upgrade => upgrade::run(),
        Task::Vm(args) => vm::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
