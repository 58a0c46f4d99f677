//! As much of a reboot as can be had on a running machine. The guests of `cargo xtask vm` have real ones.

use std::os::unix::process::CommandExt;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use crate::{Node, bind_mount, mounts_under, unmount, write};

const NONE: Option<&str> = None;

impl Node {
    /// Ends all that the agent left running, and removes its cgroups and mounts. The agent must have ended.
    #[track_caller]
    pub fn lose_power(&self) {
        for name in ["host/taskward", "runs"] {
            assert!(self.cgroup.child(name).destroy(), "{name} remains");
            self.cgroup.child(name).create();
        }
        mounts_under(&self.data_dir()).iter().rev().for_each(|point| unmount(point));
    }

    /// Lets mounts in the data directory pass between mount namespaces, as systemd does for the whole machine.
    #[track_caller]
    pub fn share_data_dir(&self) {
        bind_mount(&self.data_dir(), &self.data_dir()).expect("mount the data directory");
        mount(NONE, &self.data_dir(), NONE, MsFlags::MS_SHARED, NONE).expect("share the data directory");
    }

    /// Starts an agent that reads another boot id.
    #[track_caller]
    pub fn boot(&self) {
        let boot_id = self.fresh_path("id");
        write(&boot_id, &format!("{:032x}\n", fastrand::u128(..)));
        // The agent gets a mount namespace of its own, and the Engine must see what it mounts.
        self.share_data_dir();
        let replace_boot_id = move || {
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(NONE, "/proc", NONE, MsFlags::MS_PRIVATE | MsFlags::MS_REC, NONE)?;
            Ok(mount(Some(&boot_id), "/proc/sys/kernel/random/boot_id", NONE, MsFlags::MS_BIND, NONE)?)
        };
        let mut command = self.command(&["agent"]);
        // SAFETY: it only makes system calls, and nix keeps paths this short on the stack.
        unsafe { command.pre_exec(replace_boot_id) };
        self.spawn_agent(&mut command);
        self.await_agent();
    }
}
