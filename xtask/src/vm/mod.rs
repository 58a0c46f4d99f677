//! Runs scenarios on Debian's kernels in QEMU.

mod image;
mod kernel;
mod qemu;
pub mod systemd;
mod verdict;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kernel::{Kernel, Series};
use qemu::{Guest, Qemu};

use crate::executables::Executables;
use crate::{docker, host};

const PACKAGES: &[&str] = &["binutils", "busybox-static", "cpio", "e2fsprogs", "qemu-system-x86", "xz-utils"];
const DEFAULT_TIMEOUT_SECONDS: u32 = 1800;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Suite {
    /// The scenarios under `kernel::`
    Kernel,
    /// Clock jumps and a power cut, on 6.1 unless `--kernel` is given
    Machine,
    /// Docker under systemd, on 6.1 unless `--kernel` is given. It takes minutes, so it is not run unasked
    Docker,
}

#[derive(clap::Args, Default)]
pub struct Args {
    /// Boot only this kernel series [default: both, at the same time]
    #[arg(long, value_name = "SERIES")]
    kernel: Option<Series>,
    /// Run only these scenarios [default: kernel and machine]
    #[arg(long, value_name = "SUITE", conflicts_with = "test_args")]
    only: Option<Suite>,
    /// Fail a guest whose tests run for longer than this [default: 1800]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,
    /// Run just the test executable, with these arguments in place of the filter `kernel::`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    test_args: Vec<String>,
}

/// Gets all that a run with no arguments needs.
pub fn install() -> Result<()> {
    install_for(Series::ALL).map(drop)
}

fn install_for(series: &[Series]) -> Result<Vec<Kernel>> {
    host::apt_install(PACKAGES)?;
    series.iter().map(|&series| kernel::fetch(series)).collect()
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the guests run this machine's executables, so it must be x86-64");
    let mut series = args.kernel.as_ref().map_or(Series::ALL, std::slice::from_ref);
    if matches!(args.only, Some(Suite::Machine | Suite::Docker)) {
        series = &series[..1];
    }
    let kernels = install_for(series)?;
    let lab = Lab {
        qemu: Qemu::new(),
        executables: Executables::build()?,
        timeout: Duration::from_secs(args.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into()),
    };

    let scenarios = |arguments: &[String]| [vec!["scenarios".to_owned()], test_args(arguments)].concat();
    if args.only == Some(Suite::Docker) {
        docker::ensure_engine()?;
        host::apt_install(&["systemd"])?;
        return lab.boot(&kernels[0], &scenarios(&["--ignored".into(), "docker::".into()]), None, true);
    }
    let (lab, command) = (&lab, &scenarios(&args.test_args));
    let wants_machine = args.only.map_or(args.test_args.is_empty(), |only| only == Suite::Machine);
    // An emulated guest uses one core, so each kernel's guests follow one another.
    let results: Vec<_> = std::thread::scope(|scope| {
        let start = |(index, kernel)| {
            scope.spawn(move || {
                let scenarios =
                    (args.only != Some(Suite::Machine)).then(|| lab.boot(kernel, command, None, false));
                [scenarios, (wants_machine && index == 0).then(|| lab.whole_machine(kernel))]
            })
        };
        let lines: Vec<_> = kernels.iter().enumerate().map(start).collect();
        lines.into_iter().map(|line| line.join().ok().context("a thread panicked")).collect::<Result<_>>()
    })?;
    let failures: Vec<_> = results
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(Result::err)
        .map(|error| format!("{error:#}"))
        .collect();
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

struct Lab {
    qemu: Qemu,
    executables: Executables,
    timeout: Duration,
}

impl Lab {
    fn whole_machine(&self, kernel: &Kernel) -> Result<()> {
        let scratch = tempfile::tempdir().context("create a directory for the guest's disk")?;
        let disk = image::disk(scratch.path())?;
        ["first-boot", "second-boot"].into_iter().try_for_each(|boot| {
            self.boot(kernel, &["machine", boot].map(String::from), Some(&disk), false).context(boot)
        })
    }

    fn boot(&self, kernel: &Kernel, command: &[String], disk: Option<&Path>, has_engine: bool) -> Result<()> {
        let release = &kernel.release;
        let scratch = tempfile::tempdir().context("create a directory for the guest's image")?;
        let initramfs = &image::build(scratch.path(), kernel, &self.executables, command, has_engine)?;
        let label = release.split(['-', '+']).next().unwrap_or(release);
        let started = Instant::now();
        let transcript = self.qemu.run(&Guest {
            kernel,
            label,
            initramfs: Some(initramfs),
            disk,
            timeout: self.timeout,
        })?;
        let passed = verdict::judge(&transcript)
            .inspect_err(|_| {
                eprintln!("\nThe console of {release} ends with:\n{}", transcript.console_tail())
            })
            .with_context(|| format!("Linux {release}"))?;
        eprintln!("Linux {release}: {passed} passed in {:.0?}", started.elapsed());
        Ok(())
    }
}

fn test_args(given: &[String]) -> Vec<String> {
    let mut args = if given.is_empty() { vec!["kernel::".to_owned()] } else { given.to_vec() };
    // libtest rejects an option that is given twice.
    if !args.iter().any(|arg| arg.starts_with("--test-threads")) {
        args.insert(0, "--test-threads=2".to_owned());
    }
    args
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn given_arguments_replace_the_filter_and_may_set_the_threads() {
        assert_eq!(test_args(&[]), ["--test-threads=2", "kernel::"]);
        assert_eq!(test_args(&["ports::".into()]), ["--test-threads=2", "ports::"]);
        assert_eq!(test_args(&["--test-threads=1".into()]), ["--test-threads=1"]);
    }
}
