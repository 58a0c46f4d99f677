//! What the tasks say happened, and the deaths that the test deals them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use fastrand::Rng;
use taskward_tests::{Node, Signal, read};

use super::faults::Target;

/// A task keeps only its last 32 events, and the judge needs every exit.
const MOST_RUNS: usize = 5;

/// An exit code and a signal, as events give them.
pub type Exit = (i32, i32);

#[derive(Debug)]
pub struct Run {
    pub who: String,
    pub job: String,
    pub version: u32,
    /// How many chunks it is known to have printed. A kill may have come just after one more.
    pub printed: u64,
    /// How it was about to end, by its own account.
    pub end: Option<Exit>,
    /// What the test sent it.
    pub sent: Option<Signal>,
    /// The pid of the process that was to send that, by its own account.
    pub sender: Option<u32>,
    /// It has taken a SIGINT.
    pub has_heard: bool,
}

/// The processes of the node's tasks, by how each would sign a line.
pub struct Live(BTreeMap<String, u32>);

impl Live {
    pub fn now(node: &Node) -> Self {
        let signed = |pid| {
            let [stat, status, cgroups] =
                ["stat", "status", "cgroup"].map(|file| read(format!("/proc/{pid}/{file}")));
            let inner = status.lines().find(|line| line.starts_with("NSpid"))?.rsplit('\t').next()?;
            let alloc = cgroups.lines().find_map(|line| line.strip_prefix("0::"))?.split('/').nth(4)?;
            Some((format!("{alloc} {inner}@{}", stat.split(' ').nth(21)?), pid))
        };
        Self(node.tasks_cgroup().pids().into_iter().filter_map(signed).collect())
    }

    pub fn pid_of(&self, run: &Run) -> Option<u32> {
        self.0.get(&run.who).copied()
    }
}

pub struct Ledger {
    pub directory: PathBuf,
    reader: BufReader<File>,
    line: String,
    /// By allocation, oldest first.
    pub runs: BTreeMap<String, Vec<Run>>,
    pub problems: Vec<String>,
}

impl Ledger {
    pub fn create(directory: PathBuf) -> Self {
        fs::create_dir(&directory).expect("create a directory");
        File::create(directory.join("lines")).expect("create the ledger");
        // The tasks of `exec` run as nobody.
        for (path, mode) in [(directory.clone(), 0o777), (directory.join("lines"), 0o666)] {
            fs::set_permissions(path, PermissionsExt::from_mode(mode)).expect("set a mode");
        }
        let reader = BufReader::new(File::open(directory.join("lines")).expect("open the ledger"));
        Self { directory, reader, line: String::new(), runs: BTreeMap::new(), problems: Vec::new() }
    }

    pub fn catch_up(&mut self) {
        while self.reader.read_line(&mut self.line).expect("read the ledger") > 0 && self.line.ends_with('\n')
        {
            let line = std::mem::take(&mut self.line);
            let words: Vec<&str> = line.split_whitespace().collect();
            let (runs, who) =
                (self.runs.entry(words[0].into()).or_default(), format!("{} {}", words[0], words[1]));
            match words[2..] {
                ["start", job, version] => {
                    let version = version.parse().expect("a version");
                    runs.push(Run {
                        who,
                        job: job.into(),
                        version,
                        printed: 0,
                        end: None,
                        sent: None,
                        sender: None,
                        has_heard: false,
                    });
                }
                ["printed", count] => {
                    let run = runs.iter_mut().rfind(|run| run.who == who).expect("a start before output");
                    run.printed = count.parse().expect("a count");
                }
                ["end", code, signal] => {
                    let run = runs.iter_mut().rfind(|run| run.who == who).expect("a start before an end");
                    run.end = Some((code.parse().expect("a code"), signal.parse().expect("a signal")));
                }
                ["heard"] => {
                    runs.iter_mut().rfind(|run| run.who == who).expect("a start before a signal").has_heard =
                        true
                }
                ["sender", pid] => {
                    runs.iter_mut().rfind(|run| run.who == who).expect("a start before a signal").sender =
                        pid.parse().ok()
                }
                _ => self.problems.push(line.trim_end().into()),
            }
        }
    }

    /// Ends some live task, by SIGKILL or by asking it to. Returns whether there was one.
    pub fn end_a_task(&mut self, node: &Node, mut rng: Rng) -> bool {
        self.catch_up();
        let live = Live::now(node);
        let last_runs =
            self.runs.values_mut().filter(|runs| runs.len() < MOST_RUNS).flat_map(|runs| runs.last_mut());
        let candidates: Vec<_> = last_runs
            .filter(|run| run.end.is_none() && run.sent.is_none() && live.pid_of(run).is_some())
            .collect();
        let Some(run) = rng.choice(candidates) else { return false };
        let Some(target) = live.pid_of(run).and_then(|pid| Target::open(node, pid)) else { return false };
        let signal = if rng.bool() { Signal::SIGKILL } else { Signal::SIGINT };
        run.sent = Some(signal);
        let sign = format!("sign {} {} sender", self.directory.join("lines").display(), run.who);
        let sent = target.send_from_stranger(node, signal, &sign);
        // So that the death falls at this point among the faults.
        target.await_death();
        sent
    }
}
