//! Limits and usage, through whichever hierarchy has each controller.
//!
//! A cgroup is always named by its path in v2. On a hybrid host it has a "twin": a cgroup at the same path in each v1
//! hierarchy that limits it. The v2 one is made first and removed last, so it is the index of the rest.

mod usage;

use std::path::PathBuf;
use std::{fmt, io};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub use self::usage::{Memory, Peak, Pressure, Usage};
use crate::cgroup::{self, Cgroup};
use crate::{Error, Result, mount};

/// The v1 cgroup for runs that have no cores or pid limit of their own. A twin for each would slow every start, since
/// creating a cpuset takes time for each of its siblings.
const COMMON: &str = "common";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    Memory,
    Cpu,
    Cpuset,
    Pids,
}

impl Controller {
    pub const ALL: [Self; 4] = [Self::Memory, Self::Cpu, Self::Cpuset, Self::Pids];

    fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Cpu => "cpu",
            Self::Cpuset => "cpuset",
            Self::Pids => "pids",
        }
    }
}

impl fmt::Display for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// In bytes. There is no swap beyond it.
    pub memory_max: Option<u64>,
    /// The memory, in bytes, that the run keeps longest when the machine runs short.
    pub memory_reserved: Option<u64>,
    /// The run's CPU shares, relative to the other runs of its group.
    pub cpu_shares: u64,
    /// The group's CPU shares, relative to the other groups.
    pub group_cpu_shares: u64,
    /// A list such as `0,2`.
    pub cpus: Option<String>,
    pub pids: Option<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Version {
    V1,
    V2,
}

#[derive(Clone)]
pub struct Controllers {
    root: Cgroup,
    common: Cgroup,
    /// Each v1 hierarchy's root, with the mount options that name its controllers.
    legacy: Vec<(Cgroup, String)>,
    /// The controllers that work beneath the tree.
    usable: Vec<Controller>,
}

impl Controllers {
    /// Finds the controllers for this tree of runs, which need not exist yet.
    pub fn of(tree: &Cgroup) -> Result<Self> {
        let legacy = mount::table()?.into_iter().filter(|mount| mount.filesystem == "cgroup");
        let legacy = legacy.map(|mount| (Cgroup::at(mount.point), mount.options)).collect();
        let mut this = Self { root: cgroup::root()?, common: tree.child(COMMON), legacy, usable: Vec::new() };
        let is_usable = |&controller: &Controller| match this.locate(controller, tree) {
            (twin, Version::V1) => twin.exists(),
            (_, Version::V2) => lists(&tree.read("cgroup.subtree_control"), controller),
        };
        this.usable = Controller::ALL.into_iter().filter(is_usable).collect();
        Ok(this)
    }

    pub fn root(&self) -> &Cgroup {
        &self.root
    }

    pub fn has(&self, controller: Controller) -> bool {
        self.usable.contains(&controller)
    }

    /// Whether the host has the controller at all, for a tree that is yet to be made.
    pub fn is_offered(&self, controller: Controller) -> bool {
        self.locate(controller, &self.root).1 == Version::V1
            || lists(&self.root.read("cgroup.controllers"), controller)
    }

    /// The cgroup's path from the root, with a leading slash.
    pub fn path_of(&self, cgroup: &Cgroup) -> String {
        format!("/{}", cgroup.path().strip_prefix(self.root.path()).unwrap_or(cgroup.path()).display())
    }

    /// Like `path_of`, but escapes names that would clash with v1's own files.
    fn twin_path(&self, cgroup: &Cgroup) -> String {
        let mut escaped = String::new();
        for name in self.path_of(cgroup).split('/').skip(1) {
            escaped +=
                if matches!(name, "tasks" | "notify_on_release" | "release_agent") { "/_" } else { "/" };
            escaped += name;
        }
        escaped
    }

    /// Whether the cgroup has the same path in every hierarchy, as the parent of a container must.
    pub fn has_one_path(&self, cgroup: &Cgroup) -> bool {
        self.legacy.is_empty() || self.twin_path(cgroup) == self.path_of(cgroup)
    }

    /// The root of each v1 hierarchy, and the cgroup's twin there.
    pub fn twins(&self, cgroup: &Cgroup) -> impl Iterator<Item = (&Cgroup, Cgroup)> {
        let path = self.twin_path(cgroup);
        self.legacy.iter().map(move |(root, _)| (root, root.child(&path)))
    }

    fn locate(&self, controller: Controller, cgroup: &Cgroup) -> (Cgroup, Version) {
        match self.legacy.iter().find(|(_, options)| lists(options, controller)) {
            Some((root, _)) => (root.child(&self.twin_path(cgroup)), Version::V1),
            None => (cgroup.clone(), Version::V2),
        }
    }

    fn usable(&self, controller: Controller, cgroup: &Cgroup) -> Option<(Cgroup, Version)> {
        self.has(controller).then(|| self.locate(controller, cgroup))
    }

    /// Enables a controller beneath a tree. The tree and its twins must exist.
    pub fn enable(&mut self, controller: Controller, tree: &Cgroup) -> Result<()> {
        if !self.is_offered(controller) {
            return Err(Error::new(
                "find the controller",
                controller.name(),
                io::Error::other("no hierarchy has it"),
            ));
        }
        let (root, version) = self.locate(controller, &self.root);
        let (tree, _) = self.locate(controller, tree);
        let ancestors = tree.path().ancestors().take_while(|path| path.starts_with(root.path()));
        let line: Vec<Cgroup> = ancestors.map(Cgroup::at).collect();
        match (version, controller) {
            (Version::V2, _) => line
                .iter()
                .rev()
                .filter(|cgroup| !lists(&cgroup.read("cgroup.subtree_control"), controller))
                .try_for_each(|cgroup| cgroup.write("cgroup.subtree_control", &format!("+{controller}")))?,
            // A new cpuset has no processor and no memory node, and admits no process until it has.
            (Version::V1, Controller::Cpuset) => {
                for (pair, file) in
                    line.windows(2).rev().flat_map(|pair| [(pair, "cpuset.cpus"), (pair, "cpuset.mems")])
                {
                    if pair[0].read(file).trim().is_empty() {
                        pair[0].write(file, &pair[1].read(file))?;
                    }
                }
                tree.write("cgroup.clone_children", "1")?;
                tree.child(COMMON).ensure()?;
            }
            (Version::V1, _) => drop(tree.open()?),
        }
        self.usable.retain(|&other| other != controller);
        self.usable.push(controller);
        Ok(())
    }

    /// Sets up a new run within its group, and returns its [`Self::v1_task_files`].
    pub fn limit(&self, group: &Cgroup, run: &Cgroup, limits: &Limits) -> Result<Vec<PathBuf>> {
        let (mut unified, mut task_files) = (Vec::new(), Vec::new());
        for &controller in &self.usable {
            let is_own = match controller {
                Controller::Memory | Controller::Cpu => true,
                Controller::Cpuset => limits.cpus.is_some(),
                Controller::Pids => limits.pids.is_some(),
            };
            match self.locate(controller, if is_own { run } else { &self.common }) {
                (twin, Version::V1) => task_files.push(twin.ensure().map(|()| twin.path().join("tasks"))?),
                (_, Version::V2) => unified.push(format!("+{controller}")),
            }
        }
        if !unified.is_empty() {
            group.write("cgroup.subtree_control", &unified.join(" "))?;
        }
        self.limit_memory(run, limits)?;
        self.weigh(group, limits.group_cpu_shares)?;
        self.weigh(run, limits.cpu_shares)?;
        limits.cpus.as_ref().map_or(Ok(()), |cpus| self.confine(run, cpus))?;
        if let (Some((cgroup, _)), Some(pids)) = (self.usable(Controller::Pids, run), limits.pids) {
            cgroup.write("pids.max", &pids.to_string())?;
        }
        Ok(task_files)
    }

    /// The v1 files to which a new process of a run must write `0`. Moving only the calling thread
    /// spares the kernel a lock that stalls every fork.
    pub fn v1_task_files(&self, run: &Cgroup) -> Vec<PathBuf> {
        let entrance = |controller| {
            let twins = [run, &self.common].map(|cgroup| self.locate(controller, cgroup));
            let (twin, _) = twins.iter().find(|(twin, version)| *version == Version::V1 && twin.exists())?;
            Some(twin.path().join("tasks"))
        };
        self.usable.iter().copied().filter_map(entrance).collect()
    }

    fn limit_memory(&self, run: &Cgroup, limits: &Limits) -> Result<()> {
        let Some((cgroup, version)) = self.usable(Controller::Memory, run) else { return Ok(()) };
        let (max, reserved, no_swap) =
            (limits.memory_max, limits.memory_reserved, limits.memory_max.map(|_| 0));
        let (limit, optional) = match version {
            Version::V1 => (
                "memory.limit_in_bytes",
                &[
                    ("memory.memsw.limit_in_bytes", max),
                    ("memory.swappiness", no_swap),
                    ("memory.soft_limit_in_bytes", reserved),
                ][..],
            ),
            Version::V2 => ("memory.max", &[("memory.swap.max", no_swap), ("memory.low", reserved)][..]),
        };
        max.map_or(Ok(()), |max| cgroup.write(limit, &max.to_string()))?;
        for (file, value) in optional {
            match value.map(|value| cgroup.write(file, &value.to_string())) {
                // A kernel may be built without swap, or without soft limits.
                Some(Err(error)) if !error.is(Errno::NOENT) && !error.is(Errno::OPNOTSUPP) => {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn weigh(&self, cgroup: &Cgroup, shares: u64) -> Result<()> {
        match self.usable(Controller::Cpu, cgroup) {
            Some((twin, Version::V1)) => twin.write("cpu.shares", &shares.clamp(2, 262_144).to_string()),
            // Only ratios matter. Dividing by 10 preserves them for shares from 10 MHz to 100 GHz.
            Some((_, Version::V2)) => cgroup.write("cpu.weight", &(shares / 10).clamp(1, 10_000).to_string()),
            None => Ok(()),
        }
    }

    /// Confines a cgroup to these CPUs. Does nothing if it is gone, or if its processes are in the common cpuset.
    pub fn confine(&self, cgroup: &Cgroup, cpus: &str) -> Result<()> {
        let Some((cgroup, _)) = self.usable(Controller::Cpuset, cgroup) else { return Ok(()) };
        cgroup.write("cpuset.cpus", cpus).or_else(|error| if cgroup.exists() { Err(error) } else { Ok(()) })
    }

    pub fn confine_common(&self, cpus: &str) -> Result<()> {
        self.confine(&self.common, cpus)
    }

    /// The processors that may be used beneath the tree. Empty without the controller.
    pub fn cpus(&self, tree: &Cgroup) -> Vec<u16> {
        let list = match self.usable(Controller::Cpuset, tree) {
            Some((twin, Version::V1)) => twin.read("cpuset.effective_cpus"),
            Some((_, Version::V2)) => tree.read("cpuset.cpus.effective"),
            None => String::new(),
        };
        let range = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        list.trim().split(',').filter_map(range).flatten().collect()
    }

    /// Removes an empty cgroup with its twins and all beneath them. A twin that still has a process is an error, but
    /// the others are still removed.
    pub fn remove(&self, cgroup: &Cgroup) -> Result<()> {
        let twins: Vec<Result<()>> = self.twins(cgroup).map(|(_, twin)| twin.remove_tree()).collect();
        cgroup.remove_tree().and(twins.into_iter().collect())
    }
}

fn lists(list: &str, controller: Controller) -> bool {
    list.split([',', ' ', '\n']).any(|name| name == controller.name())
}
