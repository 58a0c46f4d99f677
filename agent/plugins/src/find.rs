//! Finds the process of a task that a plugin has started, since the protocol does not name it. All of it blocks.

use std::fs;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use taskward_sys::cgroup::{self, Cgroup};
use taskward_sys::process::{self, Pidfd};

use crate::process::cgroup as plugins_cgroup;

/// The variable that marks a run's processes.
pub const VARIABLE: &str = "TASKWARD_RUN_TOKEN";
/// The kernel rounds a process's start time down, to a tick.
const TICK: Duration = Duration::from_millis(10);

/// What tells a run's processes from all others.
#[derive(Clone, Serialize, Deserialize)]
pub struct Marks {
    /// When the plugin was asked, on `CLOCK_BOOTTIME`.
    pub since: Duration,
    /// The value of [`VARIABLE`], which no other task can guess.
    pub token: String,
    /// The device of the task's `secrets`, as `major:minor`. It marks a container even if that overwrites its
    /// environment, as nginx and postgres do.
    pub secrets: Option<String>,
}

impl Marks {
    fn recent(&self) -> impl Iterator<Item = u32> {
        let pids = fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter(|&pid| process::start_time(pid).is_some_and(|started| started + TICK >= self.since))
    }

    fn has_token(&self, pid: u32) -> bool {
        let (environment, own) = (
            fs::read(format!("/proc/{pid}/environ")).unwrap_or_default(),
            format!("{VARIABLE}={}", self.token),
        );
        environment.split(|&byte| byte == 0).any(|variable| variable == own.as_bytes())
    }

    fn has_secrets(&self, pid: u32) -> bool {
        self.secrets.as_ref().is_some_and(|device| {
            let mounts = fs::read(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
            String::from_utf8_lossy(&mounts).contains(&format!(" {device} / /secrets "))
        })
    }

    /// The run's main process and its cgroup, if that holds nothing else, so that it may be killed whole.
    ///
    /// Processes that the plugin has forked, and left in its own cgroup, are first moved to the run's.
    pub fn main_process(&self, tree: &Cgroup, run: &Cgroup) -> Option<(u32, String)> {
        let marked: Vec<u32> =
            self.recent().filter(|&pid| self.has_token(pid) || self.has_secrets(pid)).collect();
        let parent = |pid: u32| {
            Some(procfs::process::Process::new(pid.cast_signed()).ok()?.stat().ok()?.ppid.cast_unsigned())
        };
        let roots =
            marked.iter().copied().filter(|&pid| parent(pid).is_some_and(|parent| !marked.contains(&parent)));
        let main =
            roots.filter(|&pid| may_be_main(pid)).min_by_key(|&pid| (process::start_time(pid), pid))?;

        let root = cgroup::root().ok()?;
        let is_in_plugins = |pid: &u32| {
            cgroup::of_process(*pid).is_some_and(|path| root.child(&path) == plugins_cgroup(tree))
        };
        for pid in marked.iter().filter(|pid| is_in_plugins(pid)) {
            let _ = run.add(*pid);
        }
        let path = cgroup::of_process(main).filter(|path| path != "/")?;
        let is_own = |pid: u32| {
            let mut ancestors =
                std::iter::successors(Some(pid), |&pid| parent(pid).filter(|&it| it > 1)).take(64);
            // One that has ended since it was listed is nobody's.
            ancestors.any(|it| marked.contains(&it))
                || self.has_token(pid)
                || self.has_secrets(pid)
                || process::start_time(pid).is_none()
        };
        let own = root.child(&path);
        (own == *run || own.members().ok()?.into_iter().all(is_own)).then_some((main, path))
    }

    /// Kills every process that has the token. The number of the device may be another task's by now.
    pub fn kill_all(&self) {
        for pid in self.recent() {
            // Open the pidfd before checking, so that a reused pid cannot get another process killed.
            if let Ok(Some(process)) = Pidfd::open(pid)
                && self.has_token(pid)
            {
                let _ = process.signal(rustix::process::Signal::KILL.as_raw());
            }
        }
    }
}

/// In a pid namespace of its own only the first process is the main one. The others may be dying with it.
fn may_be_main(pid: u32) -> bool {
    let status = procfs::process::Process::new(pid.cast_signed()).and_then(|process| process.status());
    status.is_ok_and(|status| status.nspid.is_none_or(|pids| pids.len() == 1 || pids.last() == Some(&1)))
}
