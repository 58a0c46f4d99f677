//! A mount namespace with only an empty root.
//!
//! Copying or listing the host's namespace takes time for every mount there, and each task has some. So work on a few
//! of the host's trees is done in a copy of this one.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags, UnmountFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::{On, Result, mount};

/// A directory that nobody may read or write.
pub const CLOSED: &CStr = c"/closed";

pub fn get() -> Result<BorrowedFd<'static>> {
    static NAMESPACE: OnceLock<OwnedFd> = OnceLock::new();
    if let Some(namespace) = NAMESPACE.get() {
        return Ok(namespace.as_fd());
    }
    let made = std::thread::Builder::new()
        .spawn(make)
        .and_then(|thread| Ok(thread.join().map_err(|_| io::Error::other("a thread has failed"))??));
    let made = made.on("create", "a mount namespace for sandboxes")?;
    Ok(NAMESPACE.get_or_init(|| made).as_fd())
}

/// Moves the calling thread, which must not share its root with another, into a copy of the empty namespace. It does
/// not allocate.
pub fn enter_copy(empty: BorrowedFd<'_>) -> rustix::io::Result<()> {
    rustix::thread::move_into_link_name_space(empty, Some(LinkNameSpaceType::Mount))?;
    // SAFETY: only this thread's mounts change, and it shares its descriptors as before.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }
}

/// The host's mount points beneath these directories, whose paths must be canonical.
pub fn mounts_beneath(directories: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    let (empty, (sender, answer)) = (get()?, std::sync::mpsc::sync_channel(1));
    // The thread is not joined, since its end waits for the kernel to take its namespace apart.
    let work = move || _ = sender.send(list_in_copy(empty, &directories));
    let answer =
        std::thread::Builder::new().spawn(work).and_then(|_| answer.recv().map_err(io::Error::other)?);
    answer.on("list the mounts beneath", "the host's directories")
}

fn list_in_copy(empty: BorrowedFd<'_>, directories: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    let open = |path: &Path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let copy = |path: &PathBuf| {
        mount::copy_tree(open(path)?, MountAttrFlags::empty(), MountPropagationFlags::PRIVATE)
    };
    let trees = directories.iter().map(copy).collect::<rustix::io::Result<Vec<_>>>()?;
    let thread = open("/proc/thread-self".as_ref())?;
    // SAFETY: only this thread's root is separated, and it shares its descriptors as before.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
    enter_copy(empty)?;

    // Each tree gets the path that it has on the host, beneath a new root.
    rustix::mount::mount(c"taskward", CLOSED, c"tmpfs", MountFlags::empty(), None)?;
    rustix::process::chroot(CLOSED)?;
    for (directory, tree) in directories.iter().zip(&trees) {
        std::fs::create_dir_all(directory)?;
        rustix::mount::move_mount(tree, c"", CWD, directory, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    }
    let (table, mut text) =
        (rustix::fs::openat(thread, c"mounts", OFlags::CLOEXEC, Mode::empty())?, Vec::new());
    File::from(table).read_to_end(&mut text)?;
    let points = mount::parse(&text).into_iter().map(|mount| mount.point);
    Ok(points.filter(|point| point.parent().is_some() && !directories.contains(point)).collect())
}

/// This moves the calling thread into the namespace.
fn make() -> rustix::io::Result<OwnedFd> {
    // SAFETY: only this thread's root and mounts change, and it shares its descriptors as before.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?;
    let namespace =
        rustix::fs::open(c"/proc/thread-self/ns/mnt", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::mount::mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;

    // The new root must be attached somewhere, and this directory is certain to exist.
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    rustix::mount::mount(c"taskward", c"/proc", c"tmpfs", inert, c"mode=755")?;
    rustix::process::chdir(c"/proc")?;
    // Stacking the old root on the new one and unmounting it needs no directory for it.
    rustix::process::pivot_root(c".", c".")?;
    rustix::mount::unmount(c".", UnmountFlags::DETACH)?;
    for path in [c"/dev", c"/sys", c"/proc", CLOSED] {
        rustix::fs::mkdir(path, Mode::empty())?;
    }
    rustix::mount::mount_remount(c"/", MountFlags::RDONLY | inert, c"")?;
    Ok(namespace)
}
