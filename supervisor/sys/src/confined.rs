//! File access in directories where tasks write.
//!
//! We are root, and a task may put anything at any name at any moment. So paths are resolved
//! beneath a handle with no link followed and no mount crossed, nothing is opened before its type
//! is known, and no open waits.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Instant;

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, RenameFlags, ResolveFlags, Uid, XattrFlags, openat2};
use rustix::io::Errno;

use crate::{Error, On, Result};

const NO_LINKS: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS);
const NO_LINKS_OR_MOUNTS: ResolveFlags = NO_LINKS.union(ResolveFlags::NO_XDEV);

/// A listing stops here, so that a task cannot keep us reading.
const MAX_ENTRIES: usize = 100_000;
/// The most levels that a removal descends in one pass, so that a task cannot use up our stack or descriptors.
const MAX_DEPTH: u32 = 32;

pub struct Dir {
    fd: OwnedFd,
    /// For messages only.
    path: PathBuf,
}

impl Dir {
    /// Opens a directory whose own path no task can change.
    pub fn trusted(path: &Path) -> Result<Self> {
        let fd =
            rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).on("open", path)?;
        Ok(Self { fd, path: path.to_owned() })
    }

    pub fn dir(&self, relative: impl AsRef<Path>) -> Result<Self> {
        self.open_dir(relative.as_ref(), NO_LINKS_OR_MOUNTS)
    }

    /// Like [`Dir::dir`], for a name at which we mount something ourselves.
    pub fn dir_or_mount(&self, name: &str) -> Result<Self> {
        self.open_dir(name.as_ref(), NO_LINKS)
    }

    fn open_dir(&self, relative: &Path, resolve: ResolveFlags) -> Result<Self> {
        let path = self.path.join(relative);
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self { fd: openat2(&self.fd, relative, flags, Mode::empty(), resolve).on("open", &path)?, path })
    }

    /// Makes a directory if there is none, and gives it the mode and owner.
    pub fn ensure_dir(&self, name: &str, mode: u32, (uid, gid): (u32, u32)) -> Result<Self> {
        match rustix::fs::mkdirat(&self.fd, name, Mode::from_raw_mode(0o700)) {
            Err(Errno::EXIST) => {}
            other => other.on("create", self.path.join(name))?,
        }
        let dir = self.dir_or_mount(name)?;
        let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
        rustix::fs::fchown(&dir.fd, Some(uid), Some(gid)).on("set the owner of", &dir.path)?;
        rustix::fs::fchmod(&dir.fd, Mode::from_raw_mode(mode)).on("set the mode of", &dir.path)?;
        Ok(dir)
    }

    /// Opens the directory at a path without following symlinks. If `owner` is given, missing directories are created.
    pub fn descend(&self, relative: &Path, owner: Option<(u32, u32)>) -> Result<Self> {
        relative.iter().map(OsStr::to_string_lossy).try_fold(self.dir(".")?, |parent, name| {
            match (parent.dir_or_mount(&name), owner) {
                (Err(error), Some(owner)) if error.is(Errno::NOENT) => parent.ensure_dir(&name, 0o755, owner),
                (found, _) => found,
            }
        })
    }

    /// Puts a whole new file in place of whatever has the name, which is not followed.
    pub fn replace_file(
        &self,
        name: &str,
        mut contents: impl io::Read,
        mode: u32,
        (uid, gid): (u32, u32),
    ) -> Result<()> {
        let partial = format!(".{}.new", name.chars().take(60).collect::<String>());
        let _ = self.remove_file(&partial);
        let mut file = self.create_file(&partial, 0o600)?;
        let replaced = io::copy(&mut contents, &mut file)
            .and_then(|_| std::os::unix::fs::fchown(&file, Some(uid), Some(gid)))
            .and_then(|()| Ok(rustix::fs::fchmod(&file, Mode::from_raw_mode(mode))?))
            .and_then(|()| Ok(rustix::fs::renameat(&self.fd, &partial, &self.fd, name)?));
        replaced.inspect_err(|_| _ = self.remove_file(&partial)).on("write", self.path.join(name))
    }

    /// Puts a copy of a link in place of whatever has the name.
    pub fn copy_link(&self, name: &str, to: &Self) -> Result<()> {
        let _ = to.remove_file(name);
        rustix::fs::readlinkat(&self.fd, name, Vec::new())
            .and_then(|target| rustix::fs::symlinkat(target, &to.fd, name))
            .on("link", to.path.join(name))
    }

    /// Returns an `O_PATH` handle on whatever is at the path. Symlinks are followed only within this directory.
    pub fn locate(&self, relative: &Path) -> Result<OwnedFd> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        openat2(
            &self.fd,
            Path::new(".").join(relative),
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            resolve,
        )
        .map_err(|errno| match errno {
            Errno::XDEV => Error::new(
                "find",
                self.path.join(relative),
                io::Error::other("a link leads out of the allocation"),
            ),
            errno => Error::new("find", self.path.join(relative), errno),
        })
    }

    /// Makes the directories of a path that are missing, open to all.
    pub fn create_all(&self, relative: &Path) -> Result<()> {
        let (Some(parent), Some(name)) = (relative.parent(), relative.file_name()) else { return Ok(()) };
        if self.locate(relative).is_err_and(|error| error.is(Errno::NOENT)) {
            self.create_all(parent)?;
            let parent = Self { fd: self.locate(parent)?, path: self.path.join(parent) };
            parent.ensure_dir(&name.to_string_lossy(), 0o777, (0, 0))?;
        }
        Ok(())
    }

    /// Lets these users and groups pass through the directory, and nobody else but its owner.
    pub fn admit(&self, users: &BTreeSet<u32>, groups: &BTreeSet<u32>) -> Result<()> {
        // The layout and the tags of `linux/posix_acl_xattr.h`. The kernel wants the entries in this order.
        const VERSION: u32 = 2;
        const NO_ID: u32 = u32::MAX;
        let (owner, user, owning_group, group, mask, others) = (0x01_u16, 0x02, 0x04, 0x08, 0x10, 0x20);
        let (all, search, nothing) = (7_u16, 1, 0);
        let entries = [(owner, all, NO_ID)]
            .into_iter()
            .chain(users.iter().map(|&id| (user, search, id)))
            .chain([(owning_group, nothing, NO_ID)])
            .chain(groups.iter().map(|&id| (group, search, id)))
            .chain([(mask, search, NO_ID), (others, nothing, NO_ID)]);
        let mut acl = VERSION.to_le_bytes().to_vec();
        for (tag, rights, id) in entries {
            acl.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
        }
        rustix::fs::fsetxattr(&self.fd, "system.posix_acl_access", &acl, XattrFlags::empty())
            .on("set a POSIX ACL on", &self.path)
    }

    /// A path to this very directory, for calls that take no handle.
    pub fn handle_path(&self) -> PathBuf {
        handle_path(self.fd.as_fd())
    }

    /// Creates a new file, and fails if anything has the name.
    pub fn create_file(&self, name: &str, mode: u32) -> Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let fd = openat2(&self.fd, name, flags, Mode::from_raw_mode(mode), NO_LINKS_OR_MOUNTS);
        Ok(fd.on("create", self.path.join(name))?.into())
    }

    pub fn read_file(&self, name: &str) -> Result<File> {
        self.open_file(name, OFlags::RDONLY)
    }

    pub fn write_file(&self, name: &str) -> Result<File> {
        self.open_file(name, OFlags::WRONLY)
    }

    fn open_file(&self, name: &str, access: OFlags) -> Result<File> {
        let path = self.path.join(name);
        // `O_PATH` does not really open the file, so it has no side effects on a device or a FIFO.
        let handle =
            openat2(&self.fd, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), NO_LINKS_OR_MOUNTS);
        let handle = handle.on("open", &path)?;
        let status = rustix::fs::fstat(&handle).on("inspect", &path)?;
        // A file with a second hard link may be one from outside the directory.
        if FileType::from_raw_mode(status.st_mode) != FileType::RegularFile || status.st_nlink > 1 {
            return Err(Error::new("open", path, io::Error::other("it is not a regular file with one name")));
        }
        // Without `O_NONBLOCK`, a lease on the file would hold the open up.
        let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(rustix::fs::open(handle_path(handle.as_fd()), flags, Mode::empty()).on("open", &path)?.into())
    }

    /// The status of the entry itself, even if it is a symlink.
    pub fn status(&self, name: &str) -> Result<rustix::fs::Stat> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        openat2(&self.fd, name, flags, Mode::empty(), NO_LINKS)
            .and_then(rustix::fs::fstat)
            .on("inspect", self.path.join(name))
    }

    /// An `O_PATH` handle on the entry itself, even if it is a symlink.
    pub fn entry(&self, name: &Path) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        openat2(&self.fd, name, flags, Mode::empty(), NO_LINKS_OR_MOUNTS).on("inspect", self.path.join(name))
    }

    /// Listens on a socket that every user may connect to, in place of whatever has the name.
    pub fn listen(&self, name: &str) -> Result<UnixListener> {
        let _ = self.remove_file(name);
        let listener =
            UnixListener::bind(self.handle_path().join(name)).on("listen on", self.path.join(name))?;
        // The name may be something else's by now, so the mode is set through a handle whose type is known.
        let entry = self.entry(name.as_ref())?;
        if rustix::fs::fstat(&entry).is_ok_and(|status| FileType::from_raw_mode(status.st_mode).is_socket()) {
            rustix::fs::chmod(handle_path(entry.as_fd()), Mode::from_raw_mode(0o666))
                .on("open up", self.path.join(name))?;
        }
        Ok(listener)
    }

    pub fn remove_file(&self, name: &str) -> Result<()> {
        rustix::fs::unlinkat(&self.fd, name, AtFlags::empty()).on("remove", self.path.join(name))
    }

    /// Moves an entry, and fails if anything has the new name.
    pub fn move_to(&self, name: impl AsRef<Path>, to: &Self, new_name: impl AsRef<Path>) -> Result<()> {
        let name = name.as_ref();
        rustix::fs::renameat_with(&self.fd, name, &to.fd, new_name.as_ref(), RenameFlags::NOREPLACE)
            .on("move", self.path.join(name))
    }

    /// Removes a directory and all in it. It follows no link, and fails at a mount.
    pub fn remove_tree(&self, name: &Path) -> Result<()> {
        let top = match self.dir(name) {
            Err(error) if error.is(Errno::NOENT) => return Ok(()),
            other => other?,
        };
        // Each pass empties all but what lay too deep, which it moves up for the next.
        let mut moved = 0;
        loop {
            let before = moved;
            top.empty(&top, 0, &mut moved)?;
            if moved == before {
                return rustix::fs::unlinkat(&self.fd, name, AtFlags::REMOVEDIR).on("remove", &top.path);
            }
        }
    }

    fn empty(&self, top: &Self, depth: u32, moved: &mut u64) -> Result<()> {
        for entry in rustix::fs::Dir::read_from(&self.fd).on("list", &self.path)? {
            let entry = entry.on("list", &self.path)?;
            let name = Path::new(OsStr::from_bytes(entry.file_name().to_bytes()));
            if matches!(entry.file_name().to_bytes(), b"." | b"..") {
                continue;
            }
            match rustix::fs::unlinkat(&self.fd, name, AtFlags::empty()) {
                Err(Errno::ISDIR) if depth == MAX_DEPTH => {
                    *moved += 1;
                    self.move_to(name, top, format!(".deep-{}-{moved}", entry.ino()))?;
                }
                Err(Errno::ISDIR) => {
                    let inner = self.dir(name).map_err(|error| match error.is(Errno::XDEV) {
                        true => Error::new(
                            "remove",
                            self.path.join(name),
                            io::Error::other("something is mounted there"),
                        ),
                        false => error,
                    })?;
                    inner.empty(top, depth + 1, moved)?;
                    rustix::fs::unlinkat(&self.fd, name, AtFlags::REMOVEDIR).on("remove", &inner.path)?;
                }
                Err(Errno::NOENT) => {}
                other => other.on("remove", self.path.join(name))?,
            }
        }
        Ok(())
    }

    /// The bytes and the files beneath it, as far as they can be counted before the deadline. Mounts are left out.
    pub fn size(&self, deadline: Instant) -> (u64, u64) {
        self.size_within(MAX_DEPTH, deadline)
    }

    fn size_within(&self, depth: u32, deadline: Instant) -> (u64, u64) {
        let entries =
            rustix::fs::Dir::read_from(&self.fd).into_iter().flatten().map_while(std::result::Result::ok);
        let entries = entries.filter(|entry| !matches!(entry.file_name().to_bytes(), b"." | b".."));
        let (mut bytes, mut files) = (0, 0);
        for entry in entries.take_while(|_| Instant::now() < deadline) {
            let name = Path::new(OsStr::from_bytes(entry.file_name().to_bytes()));
            // A mount is not even asked for its status, since it may never answer.
            let handle = openat2(
                &self.fd,
                name,
                OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
                NO_LINKS_OR_MOUNTS,
            );
            let Ok(status) = handle.and_then(rustix::fs::fstat) else { continue };
            let is_directory = FileType::from_raw_mode(status.st_mode).is_dir();
            let inner = (is_directory && depth > 0).then(|| self.dir(name).ok()).flatten();
            let (inner_bytes, inner_files) =
                inner.map_or((0, 0), |inner| inner.size_within(depth - 1, deadline));
            bytes += status.st_blocks as u64 * 512 + inner_bytes;
            files += 1 + inner_files;
        }
        (bytes, files)
    }

    /// The names that are UTF-8, in no order.
    pub fn names(&self) -> Result<impl Iterator<Item = String>> {
        let entries = rustix::fs::Dir::read_from(&self.fd).on("list", &self.path)?;
        let entries = entries.take(MAX_ENTRIES).map_while(std::result::Result::ok);
        let names = entries.filter_map(|entry| Some(entry.file_name().to_str().ok()?.to_owned()));
        Ok(names.filter(|name| name != "." && name != ".."))
    }
}

/// A path that opens what the descriptor stands for.
pub fn handle_path(fd: BorrowedFd<'_>) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removes_a_tree_of_any_depth_and_nothing_that_it_links_to() {
        let temp = tempfile::tempdir().unwrap();
        let deep = temp.path().join("doomed").join(["d"; 200].join("/"));
        std::fs::create_dir_all(&deep).unwrap();
        std::fs::create_dir_all(temp.path().join("kept/file")).unwrap();
        std::os::unix::fs::symlink(temp.path().join("kept"), deep.join("link")).unwrap();

        Dir::trusted(temp.path()).unwrap().remove_tree("doomed".as_ref()).unwrap();
        assert!(!temp.path().join("doomed").exists() && temp.path().join("kept/file").exists());
    }

    #[test]
    fn opens_only_a_regular_file_with_one_name() {
        let temp = tempfile::tempdir().unwrap();
        let at = |name| temp.path().join(name);
        std::fs::create_dir(at("inside")).unwrap();
        for name in ["outside", "inside/plain"] {
            std::fs::write(at(name), "").unwrap();
        }
        std::os::unix::fs::symlink(at("outside"), at("inside/symbolic")).unwrap();
        std::os::unix::fs::symlink(".", at("inside/here")).unwrap();
        std::fs::hard_link(at("outside"), at("inside/hard")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, at("inside/pipe"), Mode::RWXU).unwrap();

        let dir = Dir::trusted(&at("inside")).unwrap();
        assert!(dir.read_file("plain").is_ok() && dir.write_file("plain").is_ok());
        for name in ["symbolic", "hard", "pipe", "../outside", "here/plain", "."] {
            assert!(dir.read_file(name).is_err(), "read {name}");
            assert!(dir.write_file(name).is_err(), "wrote {name}");
            assert!(dir.create_file(name, 0o600).is_err(), "created {name}");
        }
        assert!(dir.dir("here").is_err() && dir.ensure_dir("here", 0o777, (0, 0)).is_err());
    }
}
