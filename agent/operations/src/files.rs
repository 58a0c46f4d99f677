//! An allocation's files, as `nomad alloc fs` sees them. No link is followed and no mount entered.

use std::fs::File;
use std::path::PathBuf;

use rustix::fs::{FileType, Stat};
use rustix::io::Errno;
use taskward_model::ids::AllocId;
use taskward_nomad::Time;
use taskward_nomad::messages::calls::FileInfo;
use taskward_sys::confined::Dir;

use crate::{Error, Operations, Result, read_disk};

/// A path that lies in the allocation, and outside its tasks' secrets. Its methods block.
pub(crate) struct AllocPath {
    allocs: PathBuf,
    /// The path's components, starting with the allocation's own directory.
    names: Vec<String>,
}

impl Operations {
    pub async fn stat(&self, alloc: AllocId, path: &str) -> Result<FileInfo> {
        let path = self.alloc_path(alloc, path)?;
        read_disk(move || path.stat()).await
    }

    pub async fn list(&self, alloc: AllocId, path: &str) -> Result<Vec<FileInfo>> {
        let path = self.alloc_path(alloc, path)?;
        read_disk(move || path.list()).await
    }

    pub(crate) fn alloc_path(&self, alloc: AllocId, path: &str) -> Result<AllocPath> {
        let mut names = Vec::new();
        for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
            match name {
                ".." => {
                    _ = names.pop().ok_or_else(|| {
                        Error::Invalid(format!("{path:?} leaves the allocation's directory"))
                    })?
                }
                _ => names.push(name),
            }
        }
        if matches!(names[..], [task, "secrets" | "private", ..] if task != "alloc") {
            return Err(Error::Invalid(format!("reading {path:?} is prohibited: it is a task's secret")));
        }
        let names = [alloc.to_string()].into_iter().chain(names.into_iter().map(str::to_owned)).collect();
        Ok(AllocPath { allocs: self.host.layout.allocs(), names })
    }
}

impl AllocPath {
    fn parent(&self) -> Result<(Dir, &str)> {
        let (name, parents) =
            self.names.split_last().map_or(("", &[][..]), |(name, parents)| (name, parents));
        Ok((Dir::trusted(&self.allocs)?.dir(format!("./{}", parents.join("/"))).map_err(explain)?, name))
    }

    fn stat(&self) -> Result<FileInfo> {
        let (parent, name) = self.parent()?;
        Ok(describe(name.into(), &parent.status(name)?))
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
        parent.read_file(name).map_err(explain)
    }
}

fn explain(error: taskward_sys::Error) -> Error {
    match error.is(Errno::LOOP) || error.is(Errno::XDEV) {
        true => Error::Invalid("the path has a link or a mount in it, and those are not followed".into()),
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
        is_dir: kind == FileType::Directory,
        size: status.st_size.max(0).cast_unsigned(),
        file_mode: [letter].into_iter().chain(permissions).collect(),
        mod_time: Time(status.st_mtime.saturating_mul(1_000_000_000)),
    }
}
