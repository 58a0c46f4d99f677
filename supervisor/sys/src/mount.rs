//! The mount table, and the few filesystems that we mount.

use std::ffi::{CString, OsString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, MountFlags, MountPropagationFlags, OpenTreeFlags, UnmountFlags};

use crate::{On, Result};

pub struct Mount {
    pub point: PathBuf,
    pub filesystem: String,
    /// Separated by commas.
    pub options: String,
}

/// Read as bytes, because a task can mount at a path that is not UTF-8.
pub fn table() -> Result<Vec<Mount>> {
    const PATH: &str = "/proc/self/mounts";
    let text = std::fs::read(PATH).on("read", PATH)?;
    Ok(parse(&text))
}

pub(crate) fn parse(table: &[u8]) -> Vec<Mount> {
    table.split(|&byte| byte == b'\n').filter_map(parse_line).collect()
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|&byte| byte == b' ').skip(1);
    let mut rest = fields.next()?;
    let mut point = Vec::new();
    loop {
        rest = match rest {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                point.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                point.push(*byte);
                rest
            }
            [] => break,
        };
    }
    let mut text = || Some(String::from_utf8_lossy(fields.next()?).into_owned());
    Some(Mount { point: OsString::from_vec(point).into(), filesystem: text()?, options: text()? })
}

pub fn is_mount_point(path: &Path) -> Result<bool> {
    let status = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty()).on("inspect", path)?;
    Ok(status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Mounts a filesystem that needs no device, unless something is mounted there already.
pub fn ensure(filesystem: &str, at: &Path, options: &str) -> Result<()> {
    if is_mount_point(at)? {
        return Ok(());
    }
    let what = || format!("{filesystem} at {}", at.display());
    let options = CString::new(options).on("mount", what())?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    rustix::mount::mount("taskward", at, filesystem, flags, options.as_c_str()).on("mount", what())
}

/// Makes sure that what a container mounts beneath the directory can reach the host.
pub fn ensure_shared(directory: &Path) -> Result<()> {
    const PATH: &str = "/proc/self/mountinfo";
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let id = rustix::fs::statx(CWD, directory, AtFlags::empty(), StatxFlags::MNT_ID)
        .on("inspect", directory)?
        .stx_mnt_id;
    let mounts = std::fs::read(PATH).on("read", PATH)?;
    let is_shared = |line: &str| line.starts_with(&format!("{id} ")) && line.contains(" shared:");
    if String::from_utf8_lossy(&mounts).lines().any(is_shared) {
        return Ok(());
    }
    if !is_mount_point(directory)? {
        rustix::mount::mount_bind_recursive(directory, directory).on("mount", directory)?;
    }
    rustix::mount::mount_change(directory, MountPropagationFlags::SHARED).on("share", directory)
}

/// A copy of the mounts at and beneath an open file, attached nowhere yet. It does not allocate.
pub fn copy_tree(
    source: impl AsFd,
    add: MountAttrFlags,
    propagation: MountPropagationFlags,
) -> rustix::io::Result<OwnedFd> {
    let whole = OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE;
    let flags = whole | OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree = rustix::mount::open_tree(source, c"", flags)?;
    // `struct mount_attr`: what to set, what to clear, the propagation, and a user namespace.
    let change: [u64; 4] = [add.bits().into(), 0, propagation.bits().into(), 0];
    // SAFETY: the kernel reads an empty string and that many bytes. No crate of ours wraps the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            whole.bits(),
            change.as_ptr(),
            size_of_val(&change),
        )
    };
    if result == 0 {
        Ok(tree)
    } else {
        Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
    }
}

/// Detaches the mount at once, even while it is in use.
pub fn detach(path: &Path) -> Result<()> {
    rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).on("unmount", path)
}

/// Detaches every mount beneath a directory, but not one on the directory itself.
pub fn detach_beneath(dir: &Path) -> Result<()> {
    let beneath = || -> Result<Vec<PathBuf>> {
        let points = table()?.into_iter().map(|mount| mount.point);
        Ok(points.filter(|point| point.starts_with(dir) && point != dir).collect())
    };
    // Unmounting part of a task's bind of a shared tree would otherwise unmount the original too.
    for point in beneath()? {
        let _ =
            rustix::mount::mount_change(point, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC);
    }
    // A mount that is hidden by, or went with, another fails here. The second pass reports the rest.
    for point in beneath()?.iter().rev() {
        let _ = detach(point);
    }
    beneath()?.iter().rev().try_for_each(|point| detach(point))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unescapes_a_mount_point() {
        let mount = parse_line(b"none /a\\040b\\134c/\xff tmpfs rw 0 0").unwrap();
        assert_eq!(mount.point.into_os_string().into_vec(), b"/a b\\c/\xff");
        assert_eq!(mount.filesystem, "tmpfs");
    }
}
