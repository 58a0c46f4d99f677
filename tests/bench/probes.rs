//! The benchmark's side of its tasks.

use std::fs::{File, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use taskward_tests::{Node, Process, Signal};

use crate::report::millis;
use crate::wire;

/// runit and s6 hold back the restart of a task that has run for less than a second.
pub const MATURE: Duration = Duration::from_millis(1200);

pub fn program() -> PathBuf {
    std::env::current_exe().expect("our own path").with_file_name("probe")
}

pub fn is_probe(pid: u32) -> bool {
    std::fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|path| path.ends_with("probe"))
}

#[track_caller]
pub fn variable(task: &Process, name: &str) -> String {
    let variables = taskward_tests::read(format!("/proc/{}/environ", task.pid));
    variables
        .split('\0')
        .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
        .expect("a variable")
        .into()
}

/// The pipe into which they write.
pub struct Reports {
    pipe: File,
    pub variables: [(&'static str, String); 2],
}

impl Reports {
    pub fn new(node: &Node, flood_mib: usize) -> Self {
        let path = node.path("shared/reports");
        rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::empty()).expect("make a pipe");
        std::fs::set_permissions(&path, Permissions::from_mode(0o666)).expect("set a mode");
        let blocks = (flood_mib << 20) / wire::BLOCK_BYTES;
        Self {
            pipe: File::options().read(true).write(true).open(&path).expect("open the pipe"),
            variables: [(wire::REPORTS, path.display().to_string()), (wire::BLOCKS, blocks.to_string())],
        }
    }

    pub fn next(&self) -> Duration {
        let time_limit = Timespec { tv_sec: 60, tv_nsec: 0 };
        assert_eq!(
            poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], Some(&time_limit)),
            Ok(1),
            "no task reports"
        );
        let mut bytes = [0; 8];
        (&self.pipe).read_exact(&mut bytes).expect("read a report");
        Duration::from_nanos(u64::from_ne_bytes(bytes))
    }

    /// In milliseconds, from the act until the last of so many reports.
    pub fn time(&self, count: usize, act: impl FnOnce()) -> f64 {
        let began = wire::now();
        act();
        let last = (0..count).map(|_| self.next()).max().expect("a report");
        millis(last.checked_sub(began).expect("a report after the act"))
    }

    /// Kills each in turn, and times its replacement.
    pub fn time_restarts(&self, victims: &[Process]) -> Vec<f64> {
        let restart = |victim: &Process| {
            // Each is to find the supervisor at rest.
            std::thread::sleep(Duration::from_millis(30));
            self.time(1, || victim.signal(Signal::SIGKILL))
        };
        victims.iter().map(restart).collect()
    }
}
