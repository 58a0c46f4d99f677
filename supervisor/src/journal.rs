//! Keeps on disk the exits that the agent has not stored, so that a reboot does not lose them.
//!
//! A thread of its own does the writing. A healthy agent acknowledges an exit within milliseconds, and such an exit is
//! never written here.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::fs::{CWD, RenameFlags};
use serde::{Deserialize, Serialize};
use taskward_sys::{On, Result};

use crate::protocol::{End, RunId, Started};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Room for some 250 exits. Overwriting that much needs no free block on most filesystems.
const RESERVED_BYTES: usize = 64 * 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    pub run: RunId,
    pub started: Option<Started>,
    pub end: End,
}

#[derive(Default)]
struct State {
    /// The exits, each with the time at which it is due to be written.
    exits: BTreeMap<RunId, (Instant, Exit)>,
    written: Vec<Exit>,
}

#[derive(Clone)]
pub struct Journal(Arc<(Mutex<State>, Condvar)>);

impl Journal {
    /// Also returns the exits that earlier supervisors left. They stay in the journal until they are forgotten.
    pub fn open(path: PathBuf) -> Result<(Self, Vec<Exit>)> {
        let found = read(&path).unwrap_or_else(|error| {
            eprintln!("{error}");
            Vec::new()
        });
        let exits = found.iter().map(|exit| (exit.run.clone(), (Instant::now(), exit.clone()))).collect();
        let journal = Self(Arc::new((Mutex::new(State { exits, written: found.clone() }), Condvar::new())));
        let writer = journal.clone();
        let thread = std::thread::Builder::new().name("journal".into());
        thread.spawn(move || writer.keep_written(&path)).on("start", "the journal's thread")?;
        Ok((journal, found))
    }

    /// Writes the exit after a delay, unless it is forgotten by then.
    pub fn note(&self, exit: Exit, delay: Duration) {
        if let Entry::Vacant(new) = self.state().exits.entry(exit.run.clone()) {
            new.insert((Instant::now() + delay, exit));
            self.0.1.notify_one();
        }
    }

    pub fn forget(&self, run: &RunId) {
        if self.state().exits.remove(run).is_some_and(|(due, _)| due <= Instant::now()) {
            self.0.1.notify_one();
        }
    }

    /// Whether every exit is on the disk.
    pub fn is_written(&self) -> bool {
        let state = self.state();
        state.exits.values().map(|(_, exit)| exit).eq(&state.written)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep_written(&self, path: &Path) -> ! {
        taskward_sys::process::stay_in_background();
        // If space cannot be reserved, writes are simply retried until there is some.
        let _ = reserve(path);
        let mut state = self.state();
        loop {
            let now = Instant::now();
            let exits: Vec<Exit> =
                state.exits.values().filter(|(due, _)| *due <= now).map(|(_, exit)| exit.clone()).collect();
            if exits == state.written {
                let next = state.exits.values().map(|(due, _)| *due).filter(|due| *due > now).min();
                let pause = next.map_or(Duration::MAX, |next| next - now);
                state = self.0.1.wait_timeout(state, pause).unwrap_or_else(PoisonError::into_inner).0;
                continue;
            }
            drop(state);
            match write(path, &exits) {
                Ok(()) => self.state().written = exits,
                Err(_) => std::thread::sleep(RETRY_INTERVAL),
            }
            state = self.state();
        }
    }
}

fn read(path: &Path) -> Result<Vec<Exit>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        other => serde_json::from_slice(&other.on("read", path)?).on("decode", path),
    }
}

/// Makes the file and its spare.
fn reserve(path: &Path) -> io::Result<()> {
    if !path.exists() {
        write(path, &[])?;
        write_spare(path, &[])?;
    }
    Ok(())
}

/// Writes the spare file and swaps it with the journal, so that both keep their blocks.
fn write(path: &Path, exits: &[Exit]) -> io::Result<()> {
    let spare = write_spare(path, exits)?;
    rustix::fs::renameat_with(CWD, &spare, CWD, path, RenameFlags::EXCHANGE)
        .or_else(|_| std::fs::rename(&spare, path))?;
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

fn write_spare(path: &Path, exits: &[Exit]) -> io::Result<PathBuf> {
    let spare = path.with_extension("spare");
    let mut bytes = serde_json::to_vec(exits)?;
    bytes.resize(bytes.len().max(RESERVED_BYTES), b' ');
    let mut file = File::options().write(true).create(true).truncate(false).mode(0o600).open(&spare)?;
    file.write_all(&bytes)?;
    file.set_len(bytes.len() as u64)?;
    file.sync_all().map(|()| spare)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_of_version_1_is_read_and_a_shorter_one_replaces_it_whole() {
        let text = r#"[{"run":{"task":{"group":"g","name":"t"},"number":2},"started":{"pid":9,"unix_nanos":1},
            "end":{"outcome":{"Exited":[{"Code":0},"Wait"]},"unix_nanos":5,"pipes_unheld":false,"oom_killed":false}}]"#;
        let temp = tempfile::tempdir().unwrap();
        let path = temp.path().join("exits.v1.json");
        std::fs::write(&path, text).unwrap();
        let one = read(&path).unwrap();
        assert_eq!((one[0].run.cgroup().as_str(), one[0].end.unix_nanos), ("g/t.2", 5));

        for count in [1000, 1000, 1, 0, 1] {
            let exits = vec![one[0].clone(); count];
            write(&path, &exits).unwrap();
            assert_eq!(read(&path).unwrap(), exits);
        }
    }
}
