//! Real faults: system calls that never return, frozen processes, full disks and foreign mounts.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{Missing, Node, Process, wait_until};

/// Blocks whoever opens one file or directory, by never answering the kernel's request for permission.
///
/// Dropping it lets them go on. The test itself must not open the path meanwhile.
pub struct Blocker(Fanotify);

impl Blocker {
    pub fn on_open(path: &Path) -> Result<Self, Missing> {
        Self::mark(path, MaskFlags::FAN_OPEN_PERM | MaskFlags::FAN_ONDIR)
    }

    pub fn on_exec(path: &Path) -> Result<Self, Missing> {
        Self::mark(path, MaskFlags::FAN_OPEN_EXEC_PERM)
    }

    fn mark(path: &Path, mask: MaskFlags) -> Result<Self, Missing> {
        assert!(path.exists(), "{path:?} does not exist");
        let missing = |_| Missing("fanotify with permission events");
        let flags = InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_CLOEXEC;
        let group = Fanotify::init(flags, EventFFlags::O_RDONLY).map_err(missing)?;
        group.mark(MarkFlags::FAN_MARK_ADD, mask, nix::fcntl::AT_FDCWD, Some(path)).map_err(missing)?;
        Ok(Self(group))
    }

    /// Whether someone is blocked now. The request is never read, and goes if its caller is killed.
    pub fn has_caught(&self) -> bool {
        let mut fds = [PollFd::new(&self.0, PollFlags::IN)];
        rustix::event::poll(&mut fds, Some(&Timespec::default())).expect("poll a fanotify group") > 0
    }

    #[track_caller]
    pub fn await_catch(&self) {
        wait_until("a system call to block", || self.has_caught());
    }
}

impl Node {
    /// Puts the data directory on 16 MiB and 2,000 inodes of its own. The mount goes with the node.
    pub fn use_small_disk(&self) -> Result<(), Missing> {
        mount_small_disk(&self.data_dir())
    }

    /// Freezes the cgroup of the run that this process belongs to.
    #[track_caller]
    pub fn freeze_task(&self, task: &Process) {
        self.tasks_cgroup().holding(task.pid).expect("a task of this node").freeze();
    }

    /// Moves a task's process out of its cgroup, as `systemd-run --scope` would.
    pub fn move_out(&self, task: &Process) {
        self.cgroup.child("unwatched").take(task.pid);
    }

    /// Freezes the supervisor in a cgroup of its own, so that the agent and any successor run.
    #[track_caller]
    pub fn freeze_supervisor(&self) {
        let freezer = self.cgroup.child("host/taskward/frozen");
        freezer.create();
        freezer.take(self.supervisor().pid);
        freezer.freeze();
    }
}

/// The directory must be the node's, so that the mount goes with it.
pub fn mount_small_disk(directory: &Path) -> Result<(), Missing> {
    mount(Some("tmpfs"), directory, Some("tmpfs"), MsFlags::empty(), Some("size=16m,nr_inodes=2000,mode=755"))
        .map_err(|_| Missing("the right to mount a tmpfs"))
}

/// Writes a file that takes all the room left on a small disk.
#[track_caller]
pub fn fill(path: &Path) {
    let mut file = File::create(path).expect("create a file");
    // Bounded, so that a mistaken path spares the machine's disk.
    let error = io::copy(&mut io::repeat(1).take(32 << 20), &mut file).expect_err("a small disk");
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);
}

/// Both paths must be in the node's directory, so that the mount goes with it.
pub fn bind_mount(source: &Path, target: &Path) -> Result<(), Missing> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .map_err(|_| Missing("the right to make a bind mount"))
}

#[track_caller]
pub fn unmount(target: &Path) {
    umount2(target, MntFlags::MNT_DETACH).expect("unmount");
}

/// Fills a new directory with empty files until a small disk has no inode left.
#[track_caller]
pub fn fill_inodes(directory: &Path) {
    let created = (0..5000).map(|index| File::create(directory.join(index.to_string())).map(drop));
    let error = std::fs::create_dir(directory)
        .and_then(|()| created.collect::<io::Result<()>>())
        .expect_err("a small disk");
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);
}
