//! Gets a task's artifacts.
//!
//! A [`child`] without privileges downloads and unpacks each into a directory of its own. Only when it has ended do we
//! copy what is there into the task's directory, following no link on either side.

mod checksum;
pub mod child;
mod git;
mod s3;
pub(crate) mod source;
mod unpack;

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, bail};
use rustix::fs::FileType;
use serde_json::json;
use sha2::{Digest, Sha256};
use taskward_model::job::Artifact;
use taskward_model::lifecycle::{Awaited, Input, Wait};
use taskward_runtime::blocking::aside;
use taskward_runtime::budget::Budget;
use taskward_runtime::context::TaskContext;
use taskward_runtime::error::StartError;
use taskward_runtime::helper;
use taskward_runtime::task_path::TaskPath;
use taskward_supervisor::layout::Layout;
use taskward_sys::confined::Dir;
use taskward_sys::mount;

use self::child::FetchRequest;
use self::source::{Protocol, Source};

const CACHE_BYTES: u64 = 2 << 30;
/// Extra time for the copy, added to the child's timeout.
const SLACK: Duration = Duration::from_mins(10);
const MAX_DEPTH: u32 = 64;
/// Each download is a process, for which the agent holds a few descriptors.
static DOWNLOADS: LazyLock<Budget> = LazyLock::new(|| Budget::of_descriptors(8, 64));

pub fn are_due(context: &TaskContext) -> bool {
    !context.has_artifacts && !context.task.artifacts.is_empty()
}

/// Does nothing if the task already has its artifacts. Dropping the future cancels the download.
pub async fn fetch(context: &TaskContext) -> taskward_runtime::error::Result<()> {
    if !are_due(context) {
        return Ok(());
    }
    let node = context.host.node();
    let environment = context.environment(&node);
    for written in &context.task.artifacts {
        let mut artifact = written.clone();
        let texts =
            artifact.options.values_mut().chain(artifact.headers.values_mut()).chain([&mut artifact.source]);
        texts.for_each(|text| *text = environment.expand(text));
        environment.check_expansion()?;
        let source = Source::read(&artifact).map_err(|error| StartError::Faulty(error.to_string()))?;
        let place = TaskPath::new(context, &artifact.destination)
            .map_err(|error| StartError::Faulty(error.to_string()))?;
        let name = source.to_string();
        one(context, artifact, source, place)
            .await
            .map_err(|error| StartError::Hook(format!("fetch {name}: {error:#}")))?;
    }
    context.tell(Input::Fetched(context.name.clone())).await;
    context.report_wait(None).await;
    Ok(())
}

/// A download's directory, which is removed on a separate thread when this is dropped.
struct Workspace(PathBuf);

impl Drop for Workspace {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        let _ = std::thread::Builder::new().spawn(move || remove(&path));
    }
}

fn remove(path: &Path) -> Option<()> {
    // The workspace of a download into `secrets` is a tmpfs.
    let _ = mount::detach(path);
    Dir::trusted(path.parent()?).ok()?.remove_tree(path.file_name()?.as_ref()).ok()
}

async fn one(context: &TaskContext, artifact: Artifact, source: Source, place: TaskPath) -> Result<()> {
    let (layout, limits) = (context.host.layout.clone(), context.host.config.artifacts);
    let time_limit =
        if let Protocol::Git { .. } = source.protocol { limits.git_timeout } else { limits.http_timeout };
    let crowded =
        Wait::for_shortage("Waiting for a turn to download, since many downloads are under way".into());
    let _permit = DOWNLOADS.take_or_report(&context.alloc.family(), context.report_wait(Some(crowded))).await;
    // End the previous wait, since each artifact has its own timeout.
    context.report_wait(None).await;
    context
        .report_wait(Some(Wait {
            subject: Awaited::Artifact,
            text: format!("Downloading {source}"),
            time_limit: time_limit.saturating_add(SLACK),
        }))
        .await;

    let workspace = Arc::new(Workspace(layout.fetches().join(uuid::Uuid::new_v4().to_string())));
    let is_secret = place.is_secret();
    let cached =
        cache_key(&artifact, &source).filter(|_| !is_secret).map(|key| layout.artifact_cache().join(key));
    // There is room for the download and for what it unpacks to, which must then fit in `secrets`.
    let in_memory = format!("size={}m,mode=711", u64::from(context.task.resources.secrets_mb) * 2 + 1);
    let own = Arc::clone(&workspace);
    aside(move || {
        fs::DirBuilder::new().recursive(true).mode(0o711).create(&own.0)?;
        if is_secret {
            mount::ensure("tmpfs", &own.0, &in_memory)?;
        }
        Ok::<_, anyhow::Error>(
            Dir::trusted(&own.0)?.ensure_dir(child::OUTPUT, 0o700, (helper::USER, helper::USER)).map(drop)?,
        )
    })
    .await??;
    let (is_file, home) =
        (artifact.is_file, context.host.node().inherited.get("HOME").map_or("/root", String::as_str).into());
    let order =
        FetchRequest { artifact, limits, workspace: workspace.0.clone(), cached: cached.clone(), home };
    let wanted_path = helper::call::<Result<PathBuf, String>>("fetch", &order, time_limit)
        .await?
        .map_err(|cause| anyhow!(cause))?;

    let waiting = Arc::new(());
    let wanted = Arc::downgrade(&waiting);
    let install = move || {
        let (output, copier) =
            (Dir::trusted(&workspace.0)?.dir(child::OUTPUT)?, Copier { owner: place.owner(), wanted });
        match wanted_path.parent().zip(wanted_path.file_name()).filter(|_| is_file) {
            Some((directory, file)) => {
                let (parent, name) = place.parent(Some(copier.owner))?;
                copier.file(&output.descend(directory, None)?, &file.to_string_lossy(), &parent, name)?;
            }
            None => copier.tree(&output.descend(&wanted_path, None)?, &place.directory()?, 0)?,
        }
        if let Some(Err(error)) =
            cached.map(|cached| keep(&layout, &workspace.0.join(child::DOWNLOAD), &cached))
        {
            tracing::warn!("keep an artifact in the cache: {error:#}");
        }
        Ok(())
    };
    aside(install).await?
}

/// The key covers the whole request, with its credentials, since knowing a checksum must not give access to another job's file.
fn cache_key(artifact: &Artifact, source: &Source) -> Option<String> {
    let request = match source.protocol {
        Protocol::S3(_) => json!([source.known_checksum()?.to_string(), artifact.source, artifact.options]),
        _ => json!([source.known_checksum()?.to_string(), source.url.as_str(), artifact.headers]),
    };
    Some(hex::encode(Sha256::digest(request.to_string())))
}

struct Copier {
    owner: (u32, u32),
    /// Becomes invalid when nobody is waiting for the copy any more, which stops the copy.
    wanted: Weak<()>,
}

impl Copier {
    fn check(&self) -> io::Result<()> {
        self.wanted.upgrade().map(drop).ok_or_else(|| io::Error::other("the task was stopped"))
    }

    fn tree(&self, from: &Dir, to: &Dir, depth: u32) -> Result<()> {
        for name in from.names()?.collect::<Vec<_>>() {
            self.check()?;
            match FileType::from_raw_mode(from.status(&name)?.st_mode) {
                FileType::Directory if depth == MAX_DEPTH => {
                    bail!("it is more than {MAX_DEPTH} directories deep")
                }
                FileType::Directory => {
                    self.tree(&from.dir(&name)?, &to.descend(name.as_ref(), Some(self.owner))?, depth + 1)?
                }
                FileType::Symlink => from.copy_link(&name, to)?,
                _ => self.file(from, &name, to, &name)?,
            }
        }
        Ok(())
    }

    fn file(&self, from: &Dir, name: &str, to: &Dir, new_name: &str) -> Result<()> {
        let file = from.read_file(name)?;
        let mode = file.metadata()?.permissions().mode() & 0o777;
        Ok(to.replace_file(new_name, WhileWanted(self, file), mode, self.owner)?)
    }
}

struct WhileWanted<'a>(&'a Copier, fs::File);

impl Read for WhileWanted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.check().and_then(|()| self.1.read(buffer))
    }
}

/// Adds a new download to the cache, and evicts the least recently used files beyond the cache's size.
fn keep(layout: &Layout, download: &Path, cached: &Path) -> Result<()> {
    fs::create_dir_all(layout.artifact_cache())?;
    if download.exists() {
        fs::rename(download, cached)?;
    }
    fs::File::open(cached)?.set_modified(SystemTime::now())?;
    let entries = fs::read_dir(layout.artifact_cache())?.flatten();
    let mut files: Vec<_> =
        entries.filter_map(|entry| Some((entry.metadata().ok()?, entry.path()))).collect();
    files.sort_by_key(|(meta, _)| std::cmp::Reverse(meta.modified().ok()));
    let mut total = 0;
    for (meta, path) in files {
        total += meta.len();
        if total > CACHE_BYTES {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// Removes the downloads that an earlier agent left unfinished. This blocks.
pub fn clear(layout: &Layout) {
    for workspace in fs::read_dir(layout.fetches()).into_iter().flatten().flatten() {
        remove(&workspace.path());
    }
}
