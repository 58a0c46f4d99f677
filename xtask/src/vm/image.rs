//! Builds the initramfs: `/init`, and under `/guest` the tree that becomes the guest's root.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::kernel::Kernel;
use crate::executables::Executables;
use crate::host;

/// Socket diagnostics, in the order of loading.
const MODULES: &[&str] = &["inet_diag", "tcp_diag", "udp_diag", "overlay"];

/// Where the package busybox-static puts it. `PATH` may lead to another build.
const BUSYBOX: &str = "/bin/busybox";

/// Not on the `PATH` of users other than root.
pub const MKE2FS: &str = "/sbin/mke2fs";

const SYSTEMD: &str = "/lib/systemd/systemd";

const FILES: &[(&str, &str)] = &[
    ("etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"),
    ("etc/group", "root:x:0:\nnogroup:x:65534:\nnobody:x:65534:\n"),
    ("etc/hosts", "127.0.0.1 localhost\n::1 localhost\n"),
    ("etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n"),
];

pub fn build(
    scratch: &Path,
    kernel: &Kernel,
    executables: &Executables,
    command: &[String],
    has_engine: bool,
) -> Result<PathBuf> {
    let stage = scratch.join("stage");
    let root = stage.join("guest");
    write(&stage.join("init"), include_str!("switch-root.sh"), 0o755)?;
    write(&root.join("init"), include_str!("init.sh"), 0o755)?;
    write(&root.join("etc/setup"), include_str!("setup.sh"), 0o644)?;
    write(&root.join("etc/command"), set_arguments(command), 0o644)?;
    for (path, text) in FILES {
        write(&root.join(path), text, 0o644)?;
    }
    add_busybox(&root)?;
    add_modules(&root, kernel)?;
    for (name, path) in executables.by_name() {
        let copy = root.join("usr/local/bin").join(name);
        host::made_room(&copy)?;
        host::run(Command::new("strip").arg("--strip-debug").arg("-o").arg(copy).arg(path))?;
        add_libraries(&root, path)?;
    }
    if has_engine {
        add_engine(&root)?;
    }
    // Whatever our umask, tasks that run as nobody must reach everything.
    host::run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&stage))?;

    let list = scratch.join("list");
    write(&list, host::output(Command::new("find").args([".", "-print0"]).current_dir(&stage))?, 0o644)?;
    let initramfs = scratch.join("initramfs");
    host::run(
        Command::new("cpio")
            .args(["--create", "--null", "--quiet", "--format=newc", "--owner=0:0"])
            .current_dir(&stage)
            .stdin(File::open(&list).with_context(|| format!("open {}", list.display()))?)
            .stdout(create(&initramfs)?),
    )?;
    Ok(initramfs)
}

/// An empty ext4 filesystem, in a sparse file.
pub fn disk(scratch: &Path) -> Result<PathBuf> {
    let disk = scratch.join("disk");
    create(&disk)?.set_len(256 << 20).context("size the guest's disk")?;
    host::run(Command::new(MKE2FS).args(["-q", "-t", "ext4"]).arg(&disk))?;
    Ok(disk)
}

fn add_busybox(root: &Path) -> Result<()> {
    copy(Path::new(BUSYBOX), &root.join("bin/busybox"))?;
    for applet in host::output(Command::new(BUSYBOX).arg("--list"))?.lines().filter(|&name| name != "busybox")
    {
        link("busybox", &root.join("bin").join(applet))?;
    }
    link("../bin", &root.join("usr/bin"))
}

/// Docker, and systemd as the init, which runs nothing but the tests.
fn add_engine(root: &Path) -> Result<()> {
    const UNIT: &str = "[Unit]\nDefaultDependencies=no\n[Service]\nExecStart=/init\nTasksMax=infinity\n";
    let find = |name| host::which(name).with_context(|| format!("{name} is not installed"));
    for name in ["dockerd", "docker", "docker-proxy", "containerd", "containerd-shim-runc-v2", "runc"] {
        copy(&find(name)?, &root.join("usr/local/bin").join(name))?;
        // One that is linked statically has none.
        let _ = add_libraries(root, &find(name)?);
    }
    copy(Path::new(SYSTEMD), &root.join("lib/systemd/systemd"))?;
    add_libraries(root, Path::new(SYSTEMD))?;
    write(&root.join("etc/os-release"), "ID=guest\n", 0o644)?;
    write(&root.join("etc/systemd/system/tests.service"), UNIT, 0o644)
}

pub fn add_modules(root: &Path, kernel: &Kernel) -> Result<()> {
    for (index, name) in MODULES.iter().enumerate() {
        let Some(file) = kernel.module(name)? else { continue };
        let target = root.join(format!("lib/modules/{index:02}-{name}.ko"));
        // With `--force`, a file that is not compressed is copied as it is.
        host::run(
            Command::new("xz")
                .args(["--decompress", "--stdout", "--force"])
                .arg(file)
                .stdout(create(&target)?),
        )?;
    }
    Ok(())
}

fn add_libraries(root: &Path, executable: &Path) -> Result<()> {
    for line in host::output(Command::new("ldd").arg(executable))?.lines() {
        let line = line.trim();
        let line = line.rsplit_once(" (0x").map_or(line, |(line, _address)| line);
        match line.split_once(" => ") {
            Some((name, "not found")) => bail!("{} needs {name}, which is missing", executable.display()),
            // The guest has no ld.so.cache, but the loader always searches /lib.
            Some((name, path)) if !name.starts_with('/') => {
                copy(Path::new(path), &root.join("lib").join(name))?
            }
            // The loader itself must be at the path that the executable names.
            pair => {
                let (name, path) = pair.unwrap_or((line, line));
                if let Some(relative) = name.strip_prefix('/') {
                    copy(Path::new(path), &root.join(relative))?;
                }
            }
        }
    }
    Ok(())
}

/// A line of shell that makes these the positional parameters.
fn set_arguments(args: &[String]) -> String {
    let quoted: Vec<String> = args.iter().map(|arg| format!("'{}'", arg.replace('\'', r"'\''"))).collect();
    format!("set -- {}\n", quoted.join(" "))
}

fn create(path: &Path) -> Result<File> {
    host::made_room(path)?;
    File::create(path).with_context(|| format!("create {}", path.display()))
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    host::made_room(path)?;
    fs::write(path, contents)
        .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(mode)))
        .with_context(|| format!("write {}", path.display()))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    write(to, fs::read(from).with_context(|| format!("read {}", from.display()))?, 0o755)
}

pub fn link(target: &str, path: &Path) -> Result<()> {
    host::made_room(path)?;
    symlink(target, path).with_context(|| format!("link {} to {target}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_reach_the_shell_unchanged() {
        let args = ["a b", "it's", "$HOME *", ""].map(String::from);
        let script = format!("{}printf '<%s>' \"$@\"", set_arguments(&args));
        assert_eq!(host::output(Command::new("sh").args(["-c", &script])).unwrap(), "<a b><it's><$HOME *><>");
    }
}
