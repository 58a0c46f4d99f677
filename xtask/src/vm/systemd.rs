//! Tries the packages as an operator would, on a Debian of their own with systemd as its init.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::kernel::{self, Series};
use super::qemu::{Guest, Qemu};
use super::{PACKAGES, image};
use crate::host;
use crate::package::{self, VERSION};

const UNIT: &str = "[Service]\nExecStart=/bin/bash /root/systemd.sh\nEnvironment=HOME=/root\n";

pub fn run() -> Result<()> {
    host::require_root("debootstrap makes device files")?;
    host::apt_install(&[PACKAGES, &["debootstrap"]].concat())?;
    let (kernel, scratch) = (kernel::fetch(Series::V6_1)?, tempfile::tempdir()?);
    let (root, disk) = (scratch.path().join("root"), scratch.path().join("disk"));
    host::run(Command::new("cp").arg("--archive").arg(debian()?).arg(&root))?;

    // From the last commit, and with the dependencies that are built already. The packages hold it too.
    // Cargo takes what it built from any earlier commit of a repository for current, so our own crates are removed.
    host::run(host::cargo().args(["clean", "--release", "--workspace"]))?;
    let mut install = host::cargo();
    install.args([
        "install",
        "--locked",
        "taskward",
        "--git",
        &format!("file://{}", host::workspace().display()),
    ]);
    install.arg("--target-dir").arg(host::workspace().join("target"));
    host::run(install.arg("--root").arg(root.join("root/cargo")).current_dir(&scratch))?;
    let binary = root.join("root/cargo/bin/taskward");
    package::build(&binary, VERSION, &root.join("root/old"))?;
    package::build(&binary, &format!("{VERSION}+1"), &root.join("root/new"))?;

    image::add_modules(&root, &kernel)?;
    image::write(&root.join("root/systemd.sh"), include_str!("systemd.sh"), 0o644)?;
    image::write(&root.join("etc/hostname"), "guest\n", 0o644)?;
    image::write(&root.join("etc/systemd/system/trial.service"), UNIT, 0o644)?;
    image::link("../trial.service", &root.join("etc/systemd/system/multi-user.target.wants/trial.service"))?;
    // With no udev it would wait for its device, and hold up the boot.
    image::link("/dev/null", &root.join("etc/systemd/system/serial-getty@ttyS0.service"))?;
    host::output(
        Command::new(image::MKE2FS).args(["-q", "-t", "ext4", "-d"]).args([&root, &disk]).arg("2G"),
    )?;

    let guest = Guest {
        kernel: &kernel,
        label: "systemd",
        initramfs: None,
        disk: Some(&disk),
        timeout: Duration::from_mins(20),
    };
    // It asks for a reboot, on which QEMU exits, and goes on where it was.
    for last_words in ["guest: rebooting", "guest: verdict: exit status 0"] {
        let transcript = Qemu::new().run(&guest)?;
        ensure!(
            transcript.output.contains(last_words),
            "it failed. Its console ends with:\n{}",
            transcript.console_tail()
        );
    }
    Ok(())
}

/// A minimal system of this machine's release, from this machine's mirror.
fn debian() -> Result<PathBuf> {
    let directory = host::cache()?.join("debootstrap");
    if !directory.is_dir() {
        host::apt_update()?;
        let mut sources = Command::new("apt-get");
        sources.args([
            "indextargets",
            "--format",
            "$(CODENAME) $(REPO_URI)",
            "Label: Debian",
            "Component: main",
        ]);
        let sources = host::output(&mut sources)?;
        let mut sources = sources.lines().filter_map(|line| line.split_once(' '));
        let (suite, mirror) =
            sources.find(|(suite, _)| !suite.contains('-')).context("apt knows no Debian mirror")?;
        eprintln!("Bootstrapping Debian {suite}");
        let partial = tempfile::tempdir_in(host::cache()?)?;
        let root: &Path = &partial.path().join("root");
        // In a mount namespace of its own, so that nothing it mounts can stay behind.
        let mut bootstrap = Command::new("unshare");
        bootstrap.args([
            "--mount",
            "debootstrap",
            "--variant=minbase",
            "--include=systemd-sysv,dbus,kmod,curl,jq",
        ]);
        host::output(bootstrap.arg(suite).arg(root).arg(mirror))?;
        std::fs::rename(root, &directory)?;
    }
    Ok(directory)
}
