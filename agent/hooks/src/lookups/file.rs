//! The files that templates read.

use std::hash::{Hash, Hasher};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use taskward_runtime::blocking::READING;
use taskward_runtime::context::TaskContext;
use taskward_runtime::task_path::TaskPath;
use taskward_sys::On;
use taskward_template::MAX_OUTPUT;

use super::Seen;

const POLL: Duration = Duration::from_secs(2);

/// It is told from another by its path alone. A task's is relative, and the host's absolute.
#[derive(Clone)]
pub enum File {
    OfTask(Box<TaskPath>),
    OfHost(PathBuf),
}

impl File {
    /// Whether the path is the host's, and neither in the allocation nor what a task calls its own directories.
    pub fn is_outside(context: &TaskContext, path: &str) -> bool {
        let own = context.host.layout.allocs().join(context.alloc.state.id.to_string());
        let mut roots = ["/alloc", "/local", "/secrets"].map(PathBuf::from).into_iter().chain([own]);
        path.starts_with('/') && !roots.any(|root| Path::new(path).starts_with(root))
    }

    pub fn new(context: &TaskContext, path: &str) -> Result<Self> {
        match context.host.config.templates.reads_host && Self::is_outside(context, path) {
            true => Ok(Self::OfHost(path.into())),
            false => Ok(Self::OfTask(TaskPath::new(context, path)?.into())),
        }
    }

    fn path(&self) -> &Path {
        match self {
            Self::OfTask(place) => place.path(),
            Self::OfHost(path) => path,
        }
    }

    /// This blocks.
    pub fn contents(&self) -> Result<Vec<u8>> {
        let path = match self {
            Self::OfTask(place) => return place.contents(),
            Self::OfHost(path) => path,
        };
        // Opening a FIFO would block for ever.
        ensure!(path.metadata().on("inspect", path)?.is_file(), "{} is not a regular file", path.display());
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_OUTPUT as u64 + 1).read_to_end(&mut bytes))
            .on("read", path)?;
        ensure!(bytes.len() <= MAX_OUTPUT, "{} is larger than {} MiB", path.display(), MAX_OUTPUT >> 20);
        Ok(bytes)
    }
}

impl PartialEq for File {
    fn eq(&self, other: &Self) -> bool {
        self.path() == other.path()
    }
}

impl Eq for File {}

impl Hash for File {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.path().hash(state);
    }
}

pub(super) async fn fetch(file: &File, seen: Seen) -> Result<(Value, Seen)> {
    if seen == Seen::Polled {
        tokio::time::sleep(POLL).await;
    }
    let file = file.clone();
    Ok((BASE64_STANDARD.encode(READING.run(move || file.contents()).await??).into(), Seen::Polled))
}
