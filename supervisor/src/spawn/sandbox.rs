//! Builds a task's root, in a mount namespace of its own. Only [`Root::new`] allocates.
//!
//! The root is the task's directory, which cannot be trusted. So every tree is made ready among the host's paths,
//! detached, and attached only once the root has changed and no link can lead outside it.

use std::cell::Cell;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, makedev};
use rustix::io::{Errno, Result};
use rustix::mount::{
    MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags, mount, mount_bind, mount_remount,
};
use rustix::thread::UnshareFlags;
use taskward_sys::empty_namespace::{CLOSED, enter_copy};
use taskward_sys::mount::copy_tree;

use super::c_path;
use super::gate::{During, Failure, Step};
use crate::protocol::{Bind, Sandbox};

/// With these flags, a task that has `mknod` cannot reach a disk through a device node that it creates.
const HARMLESS: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

const DEVICES: [(&CStr, u32, u32); 6] = [
    (c"/dev/null", 1, 3),
    (c"/dev/zero", 1, 5),
    (c"/dev/full", 1, 7),
    (c"/dev/random", 1, 8),
    (c"/dev/urandom", 1, 9),
    (c"/dev/tty", 5, 0),
];
const KVM: (&CStr, u32, u32) = (c"/dev/kvm", 10, 232);
const LINKS: [(&CStr, &CStr); 5] = [
    (c"/dev/fd", c"/proc/self/fd"),
    (c"/dev/stdin", c"/proc/self/fd/0"),
    (c"/dev/stdout", c"/proc/self/fd/1"),
    (c"/dev/stderr", c"/proc/self/fd/2"),
    (c"/dev/ptmx", c"pts/ptmx"),
];
/// The kernel guards these by user id alone, and a task may be root.
const READ_ONLY: [&CStr; 5] = [c"/proc/sys", c"/proc/sysrq-trigger", c"/proc/irq", c"/proc/bus", c"/proc/fs"];
const HIDDEN: [&CStr; 8] = [
    c"/proc/acpi",
    c"/proc/asound",
    c"/proc/kcore",
    c"/proc/keys",
    c"/proc/scsi",
    c"/proc/timer_list",
    c"/sys/firmware",
    c"/sys/devices/virtual/powercap",
];

pub struct Root {
    directory: CString,
    binds: Vec<Graft>,
    has_kvm: bool,
}

struct Graft {
    source: CString,
    target: CString,
    /// The directories above the target, from the top.
    parents: Vec<CString>,
    attributes: MountAttrFlags,
    propagation: MountPropagationFlags,
    tree: Cell<Option<OwnedFd>>,
}

impl Root {
    pub fn new(sandbox: &Sandbox) -> io::Result<Self> {
        Ok(Self {
            directory: c_path(&sandbox.root)?,
            has_kvm: sandbox.has_kvm,
            binds: sandbox.binds.iter().map(Graft::new).collect::<io::Result<_>>()?,
        })
    }

    /// Leaves the host's mount namespace for a copy of the empty one, and enters the new root there.
    pub fn enter(&self, empty_namespace: BorrowedFd<'_>) -> std::result::Result<(), Failure> {
        let each = |act: fn(&Graft) -> Result<()>| {
            let mut binds = self.binds.iter().enumerate();
            binds.try_for_each(|(index, bind)| act(bind).map_err(|errno| Failure::of_mount(index, errno)))
        };
        let root = take(&self.directory, HARMLESS, MountPropagationFlags::PRIVATE).during(Step::Root)?;
        each(Graft::take)?;
        enter_copy(empty_namespace).during(Step::Namespaces)?;
        // SAFETY: this process has one thread, so no other loses anything.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWIPC) }.during(Step::Namespaces)?;
        let kernels = kernel_filesystems(self.has_kvm).during(Step::Root)?;
        change_root(&root).during(Step::Root)?;
        kernels.iter().try_for_each(|(target, tree)| attach(tree, target)).during(Step::Root)?;
        each(Graft::attach)
    }
}

impl Graft {
    fn new(bind: &Bind) -> io::Result<Self> {
        let mut parents = bind.target.ancestors().skip(1).map(c_path).collect::<io::Result<Vec<_>>>()?;
        parents.reverse();
        Ok(Self {
            source: c_path(&bind.source)?,
            target: c_path(&bind.target)?,
            parents,
            attributes: if bind.read_only { HARMLESS | MountAttrFlags::MOUNT_ATTR_RDONLY } else { HARMLESS },
            propagation: if bind.follows_host {
                MountPropagationFlags::DOWNSTREAM
            } else {
                MountPropagationFlags::PRIVATE
            },
            tree: Cell::new(None),
        })
    }

    fn take(&self) -> Result<()> {
        take(&self.source, self.attributes, self.propagation).map(|tree| self.tree.set(Some(tree)))
    }

    fn attach(&self) -> Result<()> {
        self.parents
            .iter()
            .try_for_each(|parent| or_existing(rustix::fs::mkdir(&**parent, Mode::from_raw_mode(0o755))))?;
        attach(&self.tree.take().ok_or(Errno::BADF)?, &self.target)
    }
}

fn or_existing(made: Result<()>) -> Result<()> {
    if made == Err(Errno::EXIST) { Ok(()) } else { made }
}

fn take(source: &CStr, attributes: MountAttrFlags, propagation: MountPropagationFlags) -> Result<OwnedFd> {
    let source = rustix::fs::openat2(
        CWD,
        source,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?;
    copy_tree(source, attributes, propagation)
}

/// A file is mounted over a symlink itself, since `/etc/resolv.conf` is often a link that dangles in the sandbox.
fn attach(tree: &OwnedFd, target: &CStr) -> Result<()> {
    let mut flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
    if FileType::from_raw_mode(rustix::fs::fstat(tree)?.st_mode).is_dir() {
        or_existing(rustix::fs::mkdir(target, Mode::from_raw_mode(0o755)))?;
        flags |= MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    } else {
        or_existing(rustix::fs::mknodat(CWD, target, FileType::RegularFile, Mode::from_raw_mode(0o644), 0))?;
    }
    rustix::mount::move_mount(tree, c"", CWD, target, flags)
}

/// Mounts the new root over the namespace's own, so that `..` leads nowhere, as after `pivot_root`. That call would
/// take time for every process on the machine.
fn change_root(root: &OwnedFd) -> Result<()> {
    attach(root, c"/")?;
    rustix::process::fchdir(root)?;
    rustix::process::chroot(c".")
}

fn hide(path: &CStr) -> Result<()> {
    match mount_bind(CLOSED, path) {
        Err(Errno::NOTDIR) => mount_bind(c"/dev/null", path),
        Err(Errno::NOENT) => Ok(()),
        other => other,
    }
}

/// Mounts a new `/dev`, `/sys` and `/proc`, and returns handles by which they can be moved.
fn kernel_filesystems(has_kvm: bool) -> Result<[(&'static CStr, OwnedFd); 3]> {
    mount(c"tmpfs", c"/dev", c"tmpfs", MountFlags::NOSUID | MountFlags::NOEXEC, c"mode=755,size=64k")?;
    for (path, major, minor) in DEVICES.into_iter().chain(has_kvm.then_some(KVM)) {
        rustix::fs::mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))?;
        rustix::fs::chmod(path, Mode::from_raw_mode(0o666))?;
    }
    LINKS.into_iter().try_for_each(|(link, target)| rustix::fs::symlink(target, link))?;
    [c"/dev/pts", c"/dev/shm"].into_iter().try_for_each(|path| rustix::fs::mkdir(path, Mode::RWXU))?;
    mount(
        c"devpts",
        c"/dev/pts",
        c"devpts",
        MountFlags::NOSUID | MountFlags::NOEXEC,
        c"newinstance,ptmxmode=0666",
    )?;
    mount(c"shm", c"/dev/shm", c"tmpfs", INERT, c"mode=1777,size=64m")?;
    mount_remount(
        c"/dev",
        MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NOEXEC,
        c"",
    )?;

    mount(c"sysfs", c"/sys", c"sysfs", INERT | MountFlags::RDONLY, None)?;
    mount(c"proc", c"/proc", c"proc", INERT, None)?;
    for path in READ_ONLY {
        match mount_bind(path, path) {
            Err(Errno::NOENT) => {}
            other => other
                .and_then(|()| mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | INERT, c""))?,
        }
    }
    HIDDEN.into_iter().try_for_each(hide)?;
    let open =
        |path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map(|tree| (path, tree));
    Ok([open(c"/dev")?, open(c"/sys")?, open(c"/proc")?])
}
