//! The host's system directories, as an `exec` task sees them. All of it blocks.
//!
//! A directory that the task may see unchanged, such as `/usr`, is just bind-mounted. One that needs changes, such as
//! `/etc`, is an overlay of these layers, from the top:
//!
//! | Layer | Holds |
//! |---|---|
//! | The same path in the task's directory | Its templates and artifacts. It is left out if there are none. |
//! | `points` | An empty file or directory for each of its mounts |
//! | `whiteouts` | A whiteout for each name that it must not see |
//! | The host's directory | |
//!
//! A whiteout hides a name and not a file, and a mount rests on the overlay and not on the host's file.
//! So neither goes away when the host renames a new file into place.
//!
//! The agent mounts the overlay, in the task's staging directory, because a template that changes must be
//! written through it. The kernel would not notice a change made beneath it.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use taskward_runtime::context::TaskContext;
use taskward_runtime::host::Host;
use taskward_runtime::{allocdir, staging};
use taskward_supervisor::protocol::{Bind, Name};
use taskward_sys::confined::Dir;
use taskward_sys::empty_namespace::mounts_beneath;
use taskward_sys::{On, Result, mount};

/// Host secrets to hide. Their file modes would not stop a task that is root or has `dac_override`.
const SECRETS: [&str; 7] = [
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/ssl/private",
    "/etc/nomad.d",
    "/etc/docker",
];

/// How one directory differs from the host's. The paths are relative to it.
#[derive(Default)]
struct Changes {
    hidden: BTreeSet<PathBuf>,
    /// The mount points to create, each with whether it is a directory.
    points: Vec<(PathBuf, bool)>,
    has_templates: bool,
}

/// The binds of the system directories, outer ones first. `mounts` will be made on top of them, and
/// `written` are the paths in the task's root that the agent keeps up to date.
pub fn system(context: &TaskContext, mounts: &[Bind], written: &[PathBuf]) -> Result<Vec<Bind>> {
    let hidden = hidden(&context.host);
    let task_dir = Dir::trusted(&context.host.layout.allocs())?
        .dir(allocdir::task(context.alloc.state.id, &context.name))?;
    let mut binds = host_binds(&context.host, &hidden)?;
    // The task's own file replaces a file that would be bind-mounted individually.
    binds.retain(|bind| bind.source.is_dir() || !written.contains(&bind.target));

    let mut changes: Vec<Changes> = binds.iter().map(|_| Changes::default()).collect();
    let innermost = |path: &Path, count: usize| {
        let within = |(index, bind): (usize, &Bind)| Some((index, beneath(path, &bind.target)?));
        binds[..count].iter().enumerate().rev().find_map(within)
    };
    for (count, mount) in binds.iter().enumerate().chain(mounts.iter().map(|mount| (binds.len(), mount))) {
        if let Some((index, path)) = innermost(&mount.target, count) {
            changes[index].points.push((path, mount.source.is_dir()));
        }
    }
    for path in written {
        let (Some((index, _)), Some(parent)) = (innermost(path, binds.len()), path.parent()) else {
            continue;
        };
        task_dir.descend(relative(parent), Some((0, 0)))?;
        changes[index].has_templates = true;
    }
    for (bind, changes) in binds.iter_mut().zip(changes) {
        let hidden = hidden.iter().filter_map(|path| beneath(path, &bind.source)).collect();
        if let Some(merged) = merge(context, &task_dir, bind, Changes { hidden, ..changes })? {
            bind.source = merged;
        }
    }
    Ok(binds)
}

fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

fn beneath(path: &Path, directory: &Path) -> Option<PathBuf> {
    path.strip_prefix(directory).ok().filter(|rest| !rest.as_os_str().is_empty()).map(Path::to_owned)
}

/// The paths to hide: our own files and the host's secrets, including those that do not exist yet.
fn hidden(host: &Host) -> Vec<PathBuf> {
    let keys = fs::read_dir("/etc/ssh").into_iter().flatten().flatten().map(|entry| entry.path());
    let keys = keys.filter(|path| path.to_string_lossy().ends_with("_key"));
    let paths = SECRETS.into_iter().map(PathBuf::from).chain(keys).chain(host.private_paths.iter().cloned());
    let resolve = |path: PathBuf| {
        path.canonicalize().ok().or_else(|| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?)))
    };
    paths.filter_map(resolve).collect()
}

/// The binds for `chroot_env`. Paths that the host lacks are skipped, as in Nomad.
fn host_binds(host: &Host, hidden: &[PathBuf]) -> Result<Vec<Bind>> {
    let paths = host.config.client.chroot_env.iter();
    let paths: Vec<_> =
        paths.filter_map(|(source, target)| Some((source.canonicalize().ok()?, target))).collect();
    let sources: BTreeSet<&PathBuf> =
        paths.iter().map(|(source, _)| source).filter(|source| source.is_dir()).collect();
    let outermost =
        sources.iter().filter(|source| sources.iter().all(|other| beneath(source, other).is_none()));
    let (points, mut binds) =
        (mounts_beneath(outermost.map(|&source| source.clone()).collect())?, Vec::new());
    let bind = |source, target| Bind { source, target, read_only: true, follows_host: false };
    for (source, target) in paths {
        let is_hidden = |point: &Path| {
            hidden.iter().any(|path| point.starts_with(path) && beneath(path, &source).is_some())
        };
        // An overlay shows nothing that is mounted beneath its layers, so those mounts get binds of their own.
        for point in points.iter().filter(|point| !is_hidden(point)) {
            binds.extend(beneath(point, &source).map(|rest| bind(point.clone(), target.join(rest))));
        }
        binds.push(bind(source, target.clone()));
    }
    binds.retain(|bind| bind.source.exists());
    binds.sort_by(|a, b| a.target.cmp(&b.target));
    binds.dedup();
    Ok(binds)
}

/// Returns where the overlay is mounted, or `None` if the host's directory will do.
fn merge(
    context: &TaskContext,
    task_dir: &Dir,
    bind: &Bind,
    mut changes: Changes,
) -> Result<Option<PathBuf>> {
    let (merged, layers) = (
        staging::overlay_part(context, "merged", &bind.target),
        staging::overlay_part(context, "layers", &bind.target),
    );
    let is_used =
        |own: &Dir| changes.has_templates || own.names().is_ok_and(|mut names| names.next().is_some());
    let own = task_dir.descend(relative(&bind.target), None).ok().filter(is_used);
    if !bind.source.is_dir() || (own.is_none() && changes.hidden.is_empty() && changes.points.is_empty()) {
        return Ok(None);
    }
    // Keep an overlay with templates, which may be written at any moment. Others are remounted to show the current
    // host.
    if changes.has_templates && mount::is_mount_point(&merged).is_ok_and(|is_mounted| is_mounted) {
        return Ok(Some(merged));
    }
    staging::remove(&merged)?;
    staging::remove(&layers)?;
    let (points, whiteouts) = (layers.join("points"), layers.join("whiteouts"));
    for directory in [&merged, &points, &whiteouts] {
        fs::create_dir_all(directory).on("create", directory)?;
    }

    for (path, is_directory) in &changes.points {
        let is_hidden = changes.hidden.iter().any(|hidden| path.starts_with(hidden));
        // No mount point is made for a directory that the host has, perhaps through a symlink, unless it is hidden.
        if is_hidden || !*is_directory || !bind.source.join(path).is_dir() {
            make_point(&points.join(path), *is_directory)?;
        }
    }
    for layer in own.iter().chain([&Dir::trusted(&points)?]) {
        find_replaced(layer, &bind.source, Path::new(""), &mut changes.hidden)?;
    }
    make_whiteouts(&whiteouts, &bind.source, &changes.hidden)?;
    copy_access(&bind.source, &points)?;

    let lower = [Dir::trusted(&points)?, Dir::trusted(&whiteouts)?, Dir::trusted(&bind.source)?];
    let upper = own.map(|own| work_directory(context, &bind.target).map(|work| (own, work))).transpose()?;
    mount_overlay(&merged, &lower, upper.as_ref()).on("mount an overlay for", &bind.target)?;
    Ok(Some(merged))
}

fn make_point(path: &Path, is_directory: bool) -> Result<()> {
    let directory = if is_directory { path } else { path.parent().unwrap_or(path) };
    fs::create_dir_all(directory).on("create", directory)?;
    if is_directory { Ok(()) } else { fs::write(path, "").on("create", path) }
}

/// Finds the task's directories that must replace the host's instead of merging with them. A merged directory has the
/// mode of its top layer, so it would expose a directory that the host keeps closed or creates later.
fn find_replaced(layer: &Dir, host: &Path, within: &Path, replaced: &mut BTreeSet<PathBuf>) -> Result<()> {
    for name in layer.names()? {
        let (Ok(inner), path) = (layer.dir(&name), within.join(&name)) else { continue };
        match host.join(&path).symlink_metadata() {
            Ok(found) if found.is_dir() && found.mode() & 0o005 == 0o005 => {
                find_replaced(&inner, host, &path, replaced)?
            }
            _ => _ = replaced.insert(path),
        }
    }
    Ok(())
}

fn make_whiteouts(layer: &Path, host: &Path, hidden: &BTreeSet<PathBuf>) -> Result<()> {
    for path in hidden.iter().filter(|path| !path.ancestors().skip(1).any(|parent| hidden.contains(parent))) {
        let parents: Vec<_> = path.ancestors().skip(1).collect();
        for parent in parents.into_iter().rev() {
            fs::create_dir_all(layer.join(parent)).on("create", layer.join(parent))?;
            copy_access(&host.join(parent), &layer.join(parent))?;
        }
        // To overlayfs, a character device with the number 0 is a whiteout.
        rustix::fs::mknodat(CWD, layer.join(path), FileType::CharacterDevice, Mode::empty(), 0)
            .on("hide", host.join(path))?;
    }
    Ok(())
}

fn copy_access(from: &Path, to: &Path) -> Result<()> {
    let found = from.metadata().on("inspect", from)?;
    chown(to, Some(found.uid()), Some(found.gid()))
        .and_then(|()| fs::set_permissions(to, found.permissions()))
        .on("set the owner and mode of", to)
}

/// The empty directory that overlayfs needs on the filesystem of its top layer. No task's name escapes to `%overlay`.
fn work_directory(context: &TaskContext, target: &Path) -> Result<Dir> {
    let alloc = Dir::trusted(&context.host.layout.allocs())?.dir(context.alloc.state.id.to_string())?;
    let all = alloc.ensure_dir("%overlay", 0o700, (0, 0))?;
    let name = Name::escape(&format!("{}{}", context.name, target.display()));
    all.remove_tree(name.as_str().as_ref())?;
    all.ensure_dir(name.as_str(), 0o700, (0, 0))
}

fn mount_overlay(at: &Path, lower: &[Dir], upper: Option<&(Dir, Dir)>) -> std::io::Result<()> {
    // Use descriptor paths: they cannot be swapped for a symlink, and hold no comma or colon that needs escaping.
    let path = |directory: &Dir| directory.handle_path().display().to_string();
    let mut options = format!("lowerdir={}", lower.iter().map(path).collect::<Vec<_>>().join(":"));
    if let Some((own, work)) = upper {
        // Without `volatile`, each unmount would wait until the whole disk is synced.
        options += &format!(",upperdir={},workdir={},volatile,index=off", path(own), path(work));
    }
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    rustix::mount::mount("taskward", at, "overlay", flags, CString::new(options)?.as_c_str()).map_err(
        |errno| match errno {
            Errno::NODEV => std::io::Error::other("this kernel has no overlayfs"),
            Errno::LOOP => std::io::Error::other(
                "the data directory lies within it, so the task can have no files of its own there",
            ),
            errno => errno.into(),
        },
    )
}
