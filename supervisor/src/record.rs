//! What a successor needs to know of a run, kept as an extended attribute of the run's cgroup.
//!
//! There it is replaced whole, needs no disk, and cannot outlive the boot whose pids it names. It is
//! first written before the child may exec, so a cgroup without one has never run its program.
//! Anyone can read it, so it holds no argument and no environment.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use taskward_causes::Stop;
use taskward_sys::cgroup::Cgroup;
use taskward_sys::process::{self, Pidfd};
use taskward_sys::{On, Result};

use crate::protocol::{End, LogSpec, Started, Tag};

/// The name carries the format's version.
const ATTRIBUTE: &str = "user.taskward.run.v1";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub main: Option<Main>,
    pub tag: Tag,
    pub logs: Option<LogSpec>,
    /// When to kill the cgroup, on the monotonic clock. Set once the stop signal has been sent.
    pub kill_at: Option<Duration>,
    pub end: Option<End>,
    /// The cgroup was seen empty, and its output has been moved.
    pub settled: bool,
    /// A driver starts the run's process.
    #[serde(default)]
    pub reserved: bool,
    /// The signal of a stop that was requested before the external process was attached.
    #[serde(default)]
    pub owed_signal: Option<i32>,
    #[serde(rename = "lodging", default)]
    pub external_cgroup: Option<ExternalCgroup>,
    #[serde(default)]
    pub relay: RelayState,
    #[serde(default)]
    pub stop: Option<Stop>,
    /// What is wrong with the program's file. Such a program ends at once, so this is kept only with its end.
    #[serde(skip)]
    pub bad_program: Option<String>,
    /// Where BPF does not record OOM kills: the cgroup's count, and when it was seen to rise, on `CLOCK_BOOTTIME`.
    #[serde(default)]
    pub counted_oom_kills: (u64, Duration),
}

/// How far the relaying of an external process's output has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum RelayState {
    #[default]
    NotBegun,
    Begun,
    /// The output was read to its end.
    Complete,
}

/// The cgroup that an external process was started in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExternalCgroup {
    pub path: PathBuf,
    pub id: u64,
    pub stop_signal: Option<i32>,
}

impl ExternalCgroup {
    /// `None` once the cgroup is gone, even if a new one has the same name.
    pub fn cgroup(&self) -> Option<Cgroup> {
        Some(Cgroup::at(&self.path)).filter(|cgroup| cgroup.id().is_ok_and(|id| id == self.id))
    }
}

/// The cgroup that a run's main process was started in: the run's own, or that of its external process, which may lie
/// outside the run's. `None` while there is no such process.
pub fn main_cgroup(run: &Cgroup) -> Option<Cgroup> {
    let record = Record::read(run).ok()??;
    if record.reserved { record.external_cgroup?.cgroup() } else { Some(run.clone()) }
}

/// Signals a run's main process, with no help from a supervisor. A run that has ended is no error.
pub fn signal_main(run: &Cgroup, signal: i32) -> Result<()> {
    let record = match Record::read(run) {
        Err(_) if !run.exists() => None,
        other => other?,
    };
    let Some(main) = record.filter(|record| record.end.is_none()).and_then(|record| record.main) else {
        return Ok(());
    };
    if main.pid_namespace != process::pid_namespace()? {
        return Err(std::io::Error::other("it is in another pid namespace"))
            .on("signal the task in", run.path());
    }
    main.find()?.map_or(Ok(()), |process| process.signal(signal))
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Main {
    pub started: Started,
    pub pid_namespace: u32,
    /// The latest time at which the process was forked, on `CLOCK_BOOTTIME`. One that started later has reused the pid.
    pub forked_by: Duration,
}

impl Main {
    /// Opens the process, alive or a zombie, unless its pid has been reused. Its cgroup cannot be used to check that,
    /// since a root task can move itself out.
    pub fn find(&self) -> Result<Option<Pidfd>> {
        let Some(pid) = self.started.pid else { return Ok(None) };
        // Open the pidfd first, so that it cannot refer to a newer process than the one whose start time we check.
        let pidfd = Pidfd::open(pid)?;
        Ok(pidfd.filter(|_| process::start_time(pid).is_some_and(|started| started <= self.forked_by)))
    }
}

impl Record {
    pub fn write(&self, cgroup: &Cgroup) -> Result<()> {
        cgroup.set_note(ATTRIBUTE, &serde_json::to_vec(self).on("encode the record of", cgroup.path())?)
    }

    pub fn read(cgroup: &Cgroup) -> Result<Option<Self>> {
        let bytes = cgroup.note(ATTRIBUTE)?;
        bytes
            .map(|bytes| serde_json::from_slice(&bytes))
            .transpose()
            .on("decode the record of", cgroup.path())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Exit, Outcome, Witness};

    #[test]
    fn a_version_1_record_still_decodes() {
        let text = r#"{"main":{"started":{"pid":9,"unix_nanos":1},"pid_namespace":4,"forked_by":{"secs":3,"nanos":0}},
            "tag":{"owner":340282366920938463463374607431768211455,"member":1},
            "logs":{"directory":"a/alloc/logs","max_files":2,"max_file_bytes":10},
            "kill_at":{"secs":8,"nanos":0},"settled":false,
            "end":{"outcome":{"Exited":[{"Code":42},"Slot"]},"unix_nanos":5,"pipes_unheld":true}}"#;
        let record: Record = serde_json::from_str(text).unwrap();
        assert_eq!(record.main.unwrap().started.pid, Some(9));
        assert_eq!(record.tag, Tag { owner: u128::MAX, member: 1 });
        assert_eq!(record.kill_at, Some(Duration::from_secs(8)));
        assert_eq!(record.end.unwrap().outcome, Outcome::Exited(Exit::Code(42), Witness::Slot));
        assert_eq!(record.logs.unwrap().max_files, 2);
    }
}
