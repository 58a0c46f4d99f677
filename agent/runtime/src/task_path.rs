//! Paths that a job names within a task's directories. Symlinks are never followed when resolving them.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use taskward_sys::confined::Dir;
use taskward_template::MAX_OUTPUT;

use crate::blocking::aside;
use crate::capabilities::Isolation;
use crate::context::TaskContext;
use crate::paths::clean;
use crate::{account, allocdir, staging};

#[derive(Clone)]
pub struct TaskPath {
    context: TaskContext,
    /// Relative to the directory of allocations.
    path: PathBuf,
}

impl TaskPath {
    /// As in Nomad, a path that is not already within the allocation starts from the task's directory.
    pub fn new(context: &TaskContext, written: &str) -> Result<Self> {
        let (allocs, id) = (context.host.layout.allocs(), context.alloc.state.id);
        let (own, shared) =
            (allocs.join(allocdir::task(id, &context.name)), allocs.join(allocdir::shared(id)));
        // Building the environment takes as long as it is large, and most paths have no reference.
        let mut expanded = written.to_owned();
        if written.contains("${") {
            let node = context.host.node();
            let environment = context.outer_environment(&node, Default::default());
            expanded = environment.expand(written);
            environment.check_expansion()?;
        }
        let is_whole = Path::new(&expanded).starts_with(allocs.join(id.to_string()));
        let mut path = clean(&own, if is_whole { &expanded } else { expanded.trim_start_matches('/') });
        if let (Isolation::Chroot, Ok(rest)) =
            (context.driver.isolation, path.strip_prefix(own.join("alloc")))
        {
            path = shared.join(rest);
        }
        ensure!(
            path.starts_with(&own) || path.starts_with(&shared),
            "{written:?} is outside the task's directories"
        );
        Ok(Self { context: context.clone(), path: path.strip_prefix(allocs)?.into() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_secret(&self) -> bool {
        self.path.starts_with(allocdir::task(self.context.alloc.state.id, &self.context.name).join("secrets"))
    }

    /// The path as seen with the task's directory as root. `None` if it is in the group's shared directory.
    pub fn in_root(&self) -> Option<PathBuf> {
        let own = allocdir::task(self.context.alloc.state.id, &self.context.name);
        Some(Path::new("/").join(self.path.strip_prefix(own).ok()?))
    }

    /// The uid and gid of the task's user. This blocks on the user database.
    pub fn owner(&self) -> (u32, u32) {
        account::owner(&self.context.task, self.context.driver).unwrap_or_default()
    }

    pub fn directory(&self) -> Result<Dir> {
        self.descend(&self.path, Some(self.owner()))
    }

    /// Opens the parent directory, and returns it with the file's name. If `owner` is given, missing parents are
    /// created.
    pub fn parent(&self, owner: Option<(u32, u32)>) -> Result<(Dir, &str)> {
        let name =
            self.path.file_name().and_then(|name| name.to_str()).filter(|_| self.path.iter().count() > 2);
        let (parent, name) = self.path.parent().zip(name).context("the path names no file")?;
        Ok((self.descend(parent, owner)?, name))
    }

    fn descend(&self, path: &Path, owner: Option<(u32, u32)>) -> Result<Dir> {
        // The allocation's directory is never made here, or one that was collected could come back.
        let mut steps = path.iter();
        let alloc =
            Dir::trusted(&self.context.host.layout.allocs())?.dir(steps.next().unwrap_or_default())?;
        let found = alloc.descend(steps.as_path(), owner)?;
        // If `secrets` has been unmounted, a write there would reach the disk.
        let is_in_memory =
            || rustix::fs::statfs(found.handle_path()).is_ok_and(|fs| fs.f_type == libc::TMPFS_MAGIC);
        ensure!(!self.is_secret() || is_in_memory(), "`secrets` is not mounted");
        Ok(found)
    }

    /// Opens the file. This blocks.
    pub fn open(&self) -> Result<std::fs::File> {
        let (parent, name) = self.parent(None)?;
        Ok(parent.read_file(name)?)
    }

    /// Reads the file. This blocks.
    pub fn contents(&self) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        self.open()?.take(MAX_OUTPUT as u64 + 1).read_to_end(&mut text)?;
        ensure!(text.len() <= MAX_OUTPUT, "the file is larger than {} MiB", MAX_OUTPUT >> 20);
        Ok(text)
    }

    /// Writes the file, unless it already has these contents, since programs watch their files for changes.
    pub async fn write(
        self,
        text: impl Into<Vec<u8>>,
        mode: u32,
        (uid, gid): (Option<u32>, Option<u32>),
    ) -> Result<()> {
        let text = text.into();
        let write = move || {
            if self.contents().is_ok_and(|found| found == text) {
                return Ok(());
            }
            let owner = self.owner();
            let (mut parent, name) = self.parent(Some(owner))?;
            // Only writes go through an overlay, since a read there could return a file of the host's.
            if let Some((merged, rest)) =
                self.in_root().and_then(|path| staging::overlay_containing(&self.context, path.parent()?))
            {
                parent = Dir::trusted(&merged)?.descend(&rest, Some(owner))?;
            }
            Ok(parent.replace_file(
                name,
                &text[..],
                mode,
                (uid.unwrap_or(owner.0), gid.unwrap_or(owner.1)),
            )?)
        };
        aside(write).await?
    }
}
