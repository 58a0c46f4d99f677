//! An allocation's files, as `nomad alloc fs` sees them. No mount is entered, and a link is followed only within the
//! allocation.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Stat};
use rustix::io::Errno;
use taskward_model::ids::AllocId;
use taskward_nomad::Time;
use taskward_nomad::messages::calls::FileInfo;
use taskward_sys::confined::Dir;

use crate::{Error, Operations, Result, read_disk};

/// Linux's own limit.
const MAX_LINKS: usize = 40;
const SNIFFED_BYTES: u64 = 512;

/// A path in an allocation, as a user wrote it. Its methods block.
pub(crate) struct AllocPath {
    allocs: PathBuf,
    alloc: String,
    written: String,
}

impl Operations {
    pub async fn stat(&self, alloc: AllocId, path: &str) -> Result<FileInfo> {
        let path = self.alloc_path(alloc, path);
        read_disk(move || path.stat()).await
    }

    pub async fn list(&self, alloc: AllocId, path: &str) -> Result<Vec<FileInfo>> {
        let path = self.alloc_path(alloc, path);
        read_disk(move || path.list()).await
    }

    pub(crate) fn alloc_path(&self, alloc: AllocId, path: &str) -> AllocPath {
        AllocPath { allocs: self.host.layout.allocs(), alloc: alloc.to_string(), written: path.into() }
    }
}

impl AllocPath {
    /// The names that the path comes to, beneath the allocation's directory. We follow links ourselves, so that what is
    /// checked here is then opened with none followed, whatever a task changes meanwhile.
    fn resolve(&self, root: &Dir) -> Result<Vec<String>> {
        let (path, own) = (&self.written, self.allocs.join(&self.alloc));
        let leaves = || Error::Invalid(format!("{path:?} leaves the allocation's directory"));
        let reversed = |path: &str| {
            path.rsplit('/').filter(|name| !matches!(*name, "" | ".")).map(str::to_owned).collect::<Vec<_>>()
        };
        let (mut names, mut left, mut links) = (Vec::new(), reversed(path), 0);
        while let Some(name) = left.pop() {
            if name == ".." {
                names.pop().ok_or_else(leaves)?;
                continue;
            }
            names.push(name);
            if matches!(&names[..], [task, name] if task != "alloc" && (name == "secrets" || name == "private"))
            {
                return Err(Error::Invalid(format!("reading {path:?} is prohibited: it is a task's secret")));
            }
            let entry = root.entry(names.join("/").as_ref()).map_err(explain)?;
            let Ok(target) = rustix::fs::readlinkat(&entry, "", Vec::new()) else { continue };
            links += 1;
            if links > MAX_LINKS {
                return Err(Error::Invalid(format!("{path:?} has too many links in it")));
            }
            let target = target.to_string_lossy();
            if target.starts_with('/') {
                left.extend(reversed(
                    &Path::new(&*target).strip_prefix(&own).map_err(|_| leaves())?.to_string_lossy(),
                ));
                names.clear();
            } else {
                left.extend(reversed(&target));
                names.pop();
            }
        }
        Ok(names)
    }

    fn parent(&self) -> Result<(Dir, String)> {
        let allocs = Dir::trusted(&self.allocs)?;
        let root = allocs.dir(&self.alloc)?;
        let mut names = self.resolve(&root)?;
        let Some(name) = names.pop() else { return Ok((allocs, self.alloc.clone())) };
        Ok((root.dir(format!("./{}", names.join("/"))).map_err(explain)?, name))
    }

    fn stat(&self) -> Result<FileInfo> {
        let (parent, name) = self.parent()?;
        let mut start = Vec::new();
        let _ = parent.read_file(&name).map(|file| file.take(SNIFFED_BYTES).read_to_end(&mut start));
        let shown =
            Path::new(&self.written).file_name().map_or(name.clone(), |name| name.to_string_lossy().into());
        Ok(FileInfo { content_type: content_type(&shown, &start), ..describe(shown, &parent.status(&name)?) })
    }

    fn list(&self) -> Result<Vec<FileInfo>> {
        let (parent, name) = self.parent()?;
        let directory = parent.dir(name).map_err(explain)?;
        let names = directory.names()?;
        let mut files: Vec<_> = names
            .filter_map(|name| directory.status(&name).ok().map(|status| describe(name, &status)))
            .collect();
        files.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(files)
    }

    pub fn open(&self) -> Result<File> {
        let (parent, name) = self.parent()?;
        parent.read_file(&name).map_err(explain)
    }
}

/// Nomad's UI shows a file by this: as text, as JSON, as an image, or not at all.
fn content_type(name: &str, start: &[u8]) -> &'static str {
    let is_binary = |byte: &u8| matches!(byte, 0..=8 | 0x0b | 0x0e..=0x1a | 0x1c..=0x1f);
    match infer::get(start).filter(|kind| kind.matcher_type() != infer::MatcherType::Text) {
        _ if name.ends_with(".json") => "application/json",
        _ if !start.is_empty() && !start.iter().any(is_binary) => "text/plain; charset=utf-8",
        kind => kind.map_or("application/octet-stream", |kind| kind.mime_type()),
    }
}

fn explain(error: taskward_sys::Error) -> Error {
    match error.is(Errno::LOOP) || error.is(Errno::XDEV) {
        true => Error::Invalid("the path leads into a mount, or has changed meanwhile".into()),
        false => error.into(),
    }
}

fn describe(name: String, status: &Stat) -> FileInfo {
    let kind = FileType::from_raw_mode(status.st_mode);
    // These are Go's file type letters, which Nomad's CLI prints.
    let letter = match kind {
        FileType::RegularFile => '-',
        FileType::Directory => 'd',
        FileType::Symlink => 'L',
        FileType::Fifo => 'p',
        FileType::Socket => 'S',
        _ => 'D',
    };
    let permissions = "rwxrwxrwx"
        .chars()
        .zip((0..9).rev())
        .map(|(flag, bit)| if status.st_mode >> bit & 1 == 1 { flag } else { '-' });
    FileInfo {
        name,
        content_type: "",
        is_dir: kind == FileType::Directory,
        size: status.st_size.max(0).cast_unsigned(),
        file_mode: [letter].into_iter().chain(permissions).collect(),
        mod_time: Time(status.st_mtime.saturating_mul(1_000_000_000)),
    }
}
