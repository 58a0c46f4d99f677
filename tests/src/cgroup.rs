//! The cgroups that a test makes.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::wait::{DEADLINE, poll};
use crate::{Missing, Node, names, read, write};

#[derive(Clone, Debug)]
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub(crate) fn root() -> Result<Self, Missing> {
        mount_point("cgroup2", "rw").map(Self).ok_or(Missing("a writable cgroup v2 mount"))
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    pub(crate) fn create(&self) {
        fs::create_dir_all(&self.0).unwrap_or_else(|error| panic!("create {self:?}: {error}"));
    }

    pub fn children(&self) -> Vec<Self> {
        names(&self.0).iter().map(|name| self.child(name)).filter(|child| child.0.is_dir()).collect()
    }

    /// The processes here and beneath.
    pub fn pids(&self) -> Vec<u32> {
        let own = read(self.0.join("cgroup.procs"));
        let own = own.lines().filter_map(|line| line.parse().ok());
        own.chain(self.children().iter().flat_map(Self::pids)).collect()
    }

    /// The cgroup, here or beneath, that the process is directly in.
    pub(crate) fn holding(&self, pid: u32) -> Option<Self> {
        let beneath = self.children().iter().find_map(|child| child.holding(pid));
        beneath.or_else(|| self.pids().contains(&pid).then(|| self.clone()))
    }

    pub(crate) fn take(&self, pid: u32) {
        write(self.0.join("cgroup.procs"), &pid.to_string());
    }

    #[track_caller]
    pub(crate) fn freeze(&self) {
        write(self.0.join("cgroup.freeze"), "1");
        crate::wait_until("a cgroup to freeze", || read(self.0.join("cgroup.events")).contains("frozen 1"));
    }

    /// Makes the command start in this cgroup.
    pub(crate) fn adopt(&self, command: &mut Command) {
        let procs = File::options().write(true).open(self.0.join("cgroup.procs")).expect("open cgroup.procs");
        // SAFETY: between fork and exec this makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(move || (&procs).write_all(b"0")) };
    }

    /// Kills all here and beneath, and removes it. Returns whether that worked.
    pub(crate) fn destroy(&self) -> bool {
        poll(DEADLINE, || {
            // Each time round, since a fork can race past one kill.
            let _ = fs::write(self.0.join("cgroup.kill"), "1");
            self.remove();
            (!self.0.exists()).then_some(())
        })
        .is_some()
    }

    fn remove(&self) {
        self.children().iter().for_each(Self::remove);
        let _ = fs::remove_dir(&self.0);
    }
}

fn mount_point(kind: &str, option: &str) -> Option<PathBuf> {
    read("/proc/self/mounts").lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, path, found, options, ..] if found == kind && options.split(',').any(|one| one == option) => {
            Some(path.into())
        }
        _ => None,
    })
}

/// A limit of 48 MiB without swap, in a memory cgroup of the test's own.
pub struct MemoryLimit {
    /// Under v2 the limit is on the tasks' parent, which goes with the node.
    v1: Option<PathBuf>,
}

impl MemoryLimit {
    pub fn on(node: &Node, pid: u32) -> Result<Self, Missing> {
        const LIMIT: &str = "48M";
        let own = &node.cgroup.0;
        if read(own.join("cgroup.controllers")).contains("memory") {
            write(own.join("cgroup.subtree_control"), "+memory");
            let tasks = node.tasks_cgroup().0;
            write(tasks.join("memory.max"), LIMIT);
            // The file exists only where swap is accounted.
            let _ = fs::write(tasks.join("memory.swap.max"), "0");
            return Ok(Self { v1: None });
        }

        let mount = mount_point("cgroup", "memory")
            .ok_or(Missing("the memory controller, in v1 or in the v2 root's cgroup.subtree_control"))?;
        // Beneath our own, so that whatever limits the tests still limits the task.
        let membership = read("/proc/self/cgroup");
        let ours = membership.lines().find_map(|line| line.split_once(":memory:/")).map_or("", |it| it.1);
        let path = mount.join(ours).join(own.file_name().map(Path::new).expect("a named cgroup"));
        fs::create_dir(&path).map_err(|_| Missing("a writable v1 memory cgroup"))?;
        let limit = Self { v1: Some(path.clone()) };
        write(path.join("memory.limit_in_bytes"), LIMIT);
        write(path.join("memory.swappiness"), "0");
        write(path.join("cgroup.procs"), &pid.to_string());
        Ok(limit)
    }
}

impl Drop for MemoryLimit {
    fn drop(&mut self) {
        let Some(path) = &self.v1 else { return };
        poll(DEADLINE, || {
            // v1 has no `cgroup.kill`. A survivor goes back up, and ends with the node.
            for pid in read(path.join("cgroup.procs")).lines() {
                let _ = fs::write(path.with_file_name("cgroup.procs"), pid);
            }
            fs::remove_dir(path).ok()
        });
    }
}
