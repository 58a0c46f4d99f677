//! The cgroups that a test makes.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use crate::wait::{DEADLINE, poll};
use crate::{Missing, names, read, write};

#[derive(Clone, Debug)]
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub(crate) fn root() -> Result<Self, Missing> {
        mount_points("cgroup2").into_iter().next().map(Self).ok_or(Missing("a writable cgroup v2 mount"))
    }

    pub fn path(&self) -> &std::path::Path {
        &self.0
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    pub fn create(&self) {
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
    pub fn adopt(&self, command: &mut Command) {
        let procs = File::options().write(true).open(self.0.join("cgroup.procs")).expect("open cgroup.procs");
        // SAFETY: between fork and exec this makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(move || (&procs).write_all(b"0")) };
    }

    /// Kills all here and beneath, and removes it. Returns whether that worked.
    pub(crate) fn destroy(&self) -> bool {
        poll(DEADLINE, || {
            // Each time round, since a fork can race past one kill.
            let _ = fs::write(self.0.join("cgroup.kill"), "1");
            let all = [self.twins(), vec![self.clone()]].concat();
            all.iter().for_each(Self::remove);
            all.iter().all(|cgroup| !cgroup.0.exists()).then_some(())
        })
        .is_some()
    }

    /// Those that exist at the same path in the v1 hierarchies.
    pub fn twins(&self) -> Vec<Self> {
        let root = Self::root().expect("cgroup v2").0;
        let path = self.0.strip_prefix(root).expect("a v2 cgroup");
        mount_points("cgroup")
            .into_iter()
            .map(|root| Self(root.join(path.to_string_lossy().replace("/tasks/", "/_tasks/"))))
            .filter(|twin| twin.0.exists())
            .collect()
    }

    /// The cgroups of allocations beneath this parent of trees, in every hierarchy.
    pub fn groups(&self) -> Vec<Self> {
        let trees = self.twins().into_iter().chain([self.clone()]).flat_map(|parent| parent.children());
        trees.flat_map(|tree| tree.children()).filter(|group| !group.0.ends_with("common")).collect()
    }

    /// A controller's file, from whichever hierarchy has it. `None` if none does.
    pub fn setting(&self, file: &str) -> Option<String> {
        let mut all = self.twins().into_iter().chain([self.clone()]);
        all.find_map(|cgroup| Some(fs::read_to_string(cgroup.0.join(file)).ok()?.trim().to_owned()))
    }

    /// What the supervisor has recorded on a run's cgroup. Null if nothing.
    pub fn record(&self) -> serde_json::Value {
        let mut bytes = vec![0; 1 << 16];
        let length = rustix::fs::getxattr(&self.0, "user.taskward.run.v1", &mut bytes[..]).unwrap_or(0);
        serde_json::from_slice(&bytes[..length]).unwrap_or_default()
    }

    pub fn parent(&self) -> Self {
        Self(self.0.parent().expect("not the root").into())
    }

    /// The one that a process is directly in.
    pub fn of(pid: u32) -> Self {
        let lines = read(format!("/proc/{pid}/cgroup"));
        Self::root()
            .expect("cgroup v2")
            .child(lines.lines().find_map(|line| line.strip_prefix("0::/")).expect("a live process"))
    }

    fn remove(&self) {
        self.children().iter().for_each(Self::remove);
        let _ = fs::remove_dir(&self.0);
    }
}

/// The writable ones.
fn mount_points(kind: &str) -> Vec<PathBuf> {
    let point = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, path, found, options, ..]
            if found == kind && options.starts_with("rw") && path.starts_with("/sys") =>
        {
            Some(path.into())
        }
        _ => None,
    };
    read("/proc/self/mounts").lines().filter_map(point).collect()
}
