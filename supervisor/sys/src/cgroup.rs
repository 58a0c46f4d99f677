//! Version 2 cgroups. Nothing here waits on a disk.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, XattrFlags};
use rustix::io::Errno;

use crate::{Error, On, Result, mount};

/// A fork can race past `cgroup.kill` on kernels before 6.14, so the kill is repeated this often.
pub const KILL_INTERVAL: Duration = Duration::from_millis(250);

/// Where the v2 hierarchy is mounted, on a unified or a hybrid host.
pub fn root() -> Result<Cgroup> {
    let mounts = mount::table()?.into_iter().filter(|mount| mount.filesystem == "cgroup2");
    let path =
        mounts.map(|mount| mount.point).min_by_key(|point| (!point.starts_with("/sys"), point.clone()));
    path.map(Cgroup).ok_or_else(|| Error::new("find", "cgroup v2", io::Error::other("it is not mounted")))
}

/// The v2 cgroup of a process, from the root. `None` if it is gone.
pub fn of_process(pid: u32) -> Option<String> {
    let lines = fs::read(format!("/proc/{pid}/cgroup")).ok()?;
    String::from_utf8_lossy(&lines).lines().find_map(|line| Some(line.strip_prefix("0::")?.to_owned()))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// A descendant cgroup. A leading slash is ignored, so the name is always relative to this cgroup.
    pub fn child(&self, name: &str) -> Self {
        match name.trim_matches('/') {
            "" => self.clone(),
            name => Self(self.0.join(name)),
        }
    }

    pub fn exists(&self) -> bool {
        self.0.is_dir()
    }

    /// Creates the cgroup, and fails if it exists.
    pub fn create_new(&self) -> Result<()> {
        fs::create_dir(&self.0).on("create the cgroup", &self.0)
    }

    pub fn ensure(&self) -> Result<()> {
        fs::create_dir_all(&self.0).on("create the cgroup", &self.0)
    }

    pub fn open(&self) -> Result<OwnedFd> {
        rustix::fs::open(&self.0, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
            .on("open the cgroup", &self.0)
    }

    /// The id by which BPF programs and socket diagnostics name it. Never reused within a boot.
    pub fn id(&self) -> Result<u64> {
        Ok(fs::metadata(&self.0).on("identify the cgroup", &self.0)?.ino())
    }

    /// The names and ids of its children. A cgroup that is gone has none.
    pub fn children(&self) -> Result<Vec<(String, u64)>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            other => other.on("list the cgroup", &self.0)?,
        };
        let directories = entries.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        Ok(directories
            .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.ino())))
            .collect())
    }

    /// Every cgroup beneath this one with its id, parents first.
    pub fn descendants(&self) -> Result<Vec<(Self, u64)>> {
        let below = |parent: &Self| -> Result<Vec<_>> {
            Ok(parent.children()?.into_iter().map(|(name, id)| (parent.child(&name), id)).collect())
        };
        let mut found = below(self)?;
        let mut next = 0;
        while let Some((parent, _)) = found.get(next) {
            found.extend(below(parent)?);
            next += 1;
        }
        Ok(found)
    }

    /// The processes in it and beneath it. A cgroup that is gone has none.
    pub fn members(&self) -> Result<Vec<u32>> {
        let below = self.descendants()?;
        let cgroups = below.iter().map(|(cgroup, _)| cgroup).chain([self]);
        // A threaded cgroup refuses the read, and its processes are listed in an ancestor.
        let lists: String =
            cgroups.flat_map(|cgroup| fs::read_to_string(cgroup.0.join("cgroup.procs"))).collect();
        Ok(lists.lines().flat_map(str::parse).collect())
    }

    pub fn add(&self, pid: u32) -> Result<()> {
        self.write("cgroup.procs", &pid.to_string())
    }

    /// Sends SIGKILL to everything in it and beneath it. On some kernels nothing can be started in
    /// it afterwards.
    pub fn kill(&self) -> Result<()> {
        match self.write("cgroup.kill", "1") {
            Err(_) if !self.exists() => Ok(()),
            other => other,
        }
    }

    pub fn events(&self) -> Result<Events> {
        let path = self.0.join("cgroup.events");
        Ok(Events { file: File::open(&path).on("open", &path)?, path })
    }

    /// Kills everything in it, and blocks until it is empty.
    pub fn kill_and_wait(&self, time_limit: Duration) -> Result<()> {
        if !self.exists() {
            return Ok(());
        }
        let (events, start) = (self.events()?, Instant::now());
        while events.populated()? {
            if start.elapsed() > time_limit {
                let cause =
                    io::Error::other("a process in it outlives SIGKILL; it may be waiting on a device");
                return Err(Error::new("empty the cgroup", &self.0, cause));
            }
            self.kill()?;
            let timeout = Timespec::try_from(KILL_INTERVAL).ok();
            // An interrupted wait only makes the next check come early.
            let _ = poll(&mut [PollFd::new(&events, PollFlags::PRI)], timeout.as_ref());
        }
        Ok(())
    }

    /// Removes the cgroup and everything beneath it, all of which must be empty.
    pub fn remove_tree(&self) -> Result<()> {
        if self.remove().is_ok() {
            return Ok(());
        }
        self.descendants()?.iter().rev().try_for_each(|(cgroup, _)| cgroup.remove())?;
        self.remove()
    }

    /// Removes the cgroup. This fails while it has a process or a child.
    pub fn remove(&self) -> Result<()> {
        match fs::remove_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other.on("remove the cgroup", &self.0),
        }
    }

    /// Sets an extended attribute, which lives in memory for exactly as long as the cgroup.
    pub fn set_note(&self, name: &str, value: &[u8]) -> Result<()> {
        rustix::fs::setxattr(&self.0, name, value, XattrFlags::empty()).on("write the record on", &self.0)
    }

    pub fn note(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let mut value = vec![0; 64 * 1024];
        match rustix::fs::getxattr(&self.0, name, &mut value[..]) {
            Err(Errno::NODATA) => Ok(None),
            other => {
                value.truncate(other.on("read the record on", &self.0)?);
                Ok(Some(value))
            }
        }
    }

    /// Reads one of the cgroup's files. Returns an empty string if that fails.
    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.join(file)).unwrap_or_default()
    }

    pub fn write(&self, file: &str, value: &str) -> Result<()> {
        let path = self.0.join(file);
        let written =
            File::options().write(true).open(&path).and_then(|mut file| file.write_all(value.as_bytes()));
        written.on("write", format!("{value:?} to {}", path.display()))
    }
}

/// `cgroup.events`. It polls as `POLLPRI` when it has changed since the last read.
pub struct Events {
    file: File,
    path: PathBuf,
}

impl Events {
    pub fn populated(&self) -> Result<bool> {
        let mut text = [0; 128];
        match self.file.read_at(&mut text, 0) {
            // The cgroup was removed, which is possible only when it is empty.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(false),
            other => Ok(text[..other.on("read", &self.path)?].starts_with(b"populated 1")),
        }
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
