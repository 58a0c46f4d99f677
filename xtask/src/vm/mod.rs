//! Runs the kernel-facing scenarios on Debian's kernels in QEMU.

mod image;
mod kernel;
mod payload;
mod qemu;
mod verdict;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::host;
use kernel::Series;

const PACKAGES: &[&str] = &["binutils", "busybox-static", "cpio", "qemu-system-x86", "xz-utils"];
const DEFAULT_TIMEOUT_SECONDS: u32 = 1800;

#[derive(clap::Args, Default)]
pub struct Args {
    /// Boot only this kernel series [default: each in turn]
    #[arg(long, value_name = "SERIES")]
    kernel: Option<Series>,
    /// Fail a guest whose tests run for longer than this [default: 1800]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,
    /// Arguments for the test executable, in place of the filter `kernel::`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    test_args: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the guests run this machine's executables, so it must be x86-64");
    host::apt_install(PACKAGES)?;
    let series = args.kernel.as_ref().map_or(Series::ALL, std::slice::from_ref);
    let kernels = series.iter().map(|&series| kernel::fetch(series)).collect::<Result<Vec<_>>>()?;
    let payload = payload::build()?;
    let timeout = Duration::from_secs(args.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into());

    let mut qemu = qemu::Qemu::new();
    let mut failures = Vec::new();
    for kernel in &kernels {
        let release = &kernel.release;
        let scratch = tempfile::tempdir().context("create a directory for the guest's image")?;
        let initramfs = image::build(scratch.path(), kernel, &payload, &test_args(&args.test_args))?;
        let started = Instant::now();
        let transcript = qemu.run(kernel, &initramfs, timeout)?;
        match verdict::judge(&transcript) {
            Ok(passed) => eprintln!("Linux {release}: {passed} passed in {:.0?}", started.elapsed()),
            Err(failure) => {
                eprintln!("\nThe kernel's console ends with:\n{}", transcript.console_tail());
                failures.push(format!("Linux {release}: {failure}"));
            }
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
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
