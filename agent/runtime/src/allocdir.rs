//! An allocation's directory, laid out as Nomad lays it out. All of it blocks on the disk.
//!
//! ```text
//! alloc/<id>/alloc/{data,logs,tmp}               shared by the tasks
//! alloc/<id>/<task>/{local,private,secrets,tmp}  the task's own, and its working directory
//! ```

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use taskward_model::collection::Usage;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::{Capabilities, CapabilityChange, DriverConfig, Task};
use taskward_model::lifecycle::Alloc;
use taskward_supervisor::layout::Layout;
use taskward_supervisor::protocol::Name;
use taskward_sys::confined::Dir;
use taskward_sys::{On, Result, mount};

use crate::account;
use crate::capabilities::{DriverCapabilities, Isolation};

type Owner = (u32, u32);

const ROOT: Owner = (0, 0);

/// The `alloc` directory. Like the other paths here, it is relative to the directory of allocations.
pub fn shared(alloc: AllocId) -> PathBuf {
    Path::new(&alloc.to_string()).join("alloc")
}

pub fn logs(alloc: AllocId) -> PathBuf {
    shared(alloc).join("logs")
}

pub fn task(alloc: AllocId, task: &TaskName) -> PathBuf {
    Path::new(&alloc.to_string()).join(Name::escape(&task.0).as_str())
}

/// Holds a disk that has come from another node, laid out as an allocation is. No task's name escapes to this one.
pub fn migrated(alloc: AllocId) -> PathBuf {
    Path::new(&alloc.to_string()).join("%migrated")
}

/// Creates any missing directories, taking the data that has been migrated, or else that of the first `sticky`
/// allocation that has it. Those allocations must have ended.
///
/// Nomad opens all of these to everyone. Here only a task's user can write to its directories, since its command is
/// looked up in them. The shared directories are only as open as the group's users need.
pub fn build(
    allocs: &Path,
    alloc: &Alloc,
    sticky: &[AllocId],
    driver_of: impl Fn(&Task) -> DriverCapabilities,
) -> Result<()> {
    let (allocs, id) = (Dir::trusted(allocs)?, alloc.state.id);
    // An unknown user is reported later, when the task fails to start.
    let owner = |task: &Task| account::owner(task, driver_of(task)).unwrap_or(ROOT);
    // A container's image chooses its user, which may be anyone.
    let is_container = |task: &Task| driver_of(task).isolation == Isolation::Image;
    let is_unisolated = |task: &Task| driver_of(task).isolation == Isolation::None;
    let tasks: Vec<_> = alloc
        .group()
        .into_iter()
        .flat_map(|group| &group.tasks)
        .map(|(name, task)| (name, &**task, owner(task)))
        .collect();
    let mut users = tasks.iter().map(|&(.., owner)| owner).filter(|&owner| owner != ROOT);
    let shared_owner = users.next().unwrap_or(ROOT);
    let has_one_user =
        users.all(|other| other == shared_owner) && !tasks.iter().any(|(_, task, _)| is_container(task));
    let shared_mode = if has_one_user { 0o755 } else { 0o777 };
    // A predecessor that never ran may have been left with a disk that it had fetched.
    let earlier = sticky.iter().flat_map(|&source| [source.to_string().into(), migrated(source)]);
    let roots: Vec<PathBuf> = [migrated(id)].into_iter().chain(earlier).collect();
    let inherit = |parent: &str, name: &str, to: &Dir| {
        let mut sources = roots.iter().filter_map(|root| allocs.dir(root.join(parent)).ok());
        match sources.find(|from| from.dir(name).is_ok()).map(|from| from.move_to(name, to, name)) {
            Some(Err(error)) if !error.is(Errno::EXIST) => Err(error),
            _ => Ok(()),
        }
    };

    let root = close_to_other_users(&allocs, id, tasks.iter().filter(|(_, task, _)| is_unisolated(task)))?;
    let shared_dir = root.ensure_dir("alloc", shared_mode, shared_owner)?;
    inherit("alloc", "data", &shared_dir)?;
    for name in ["data", "logs", "tmp"] {
        shared_dir.ensure_dir(name, shared_mode, shared_owner)?;
    }
    let has_unisolated_user = tasks.iter().any(|&(_, task, owner)| is_unisolated(task) && owner != ROOT);
    for (name, spec, owner) in tasks {
        // A task that changes its user must still reach its secrets, but no other task's user may.
        let opens_secrets = can_change_user(spec, owner) && !has_unisolated_user;
        // A container's directories are open to any user inside it. Their parent keeps the host's users out.
        let (task_mode, local_mode, secrets_mode) = match is_container(spec) {
            true => (0o700, 0o777, 0o777),
            false => (0o755, 0o755, if opens_secrets { 0o755 } else { 0o700 }),
        };
        let task_dir = root.ensure_dir(Name::escape(&name.0).as_str(), task_mode, owner)?;
        inherit(Name::escape(&name.0).as_str(), "local", &task_dir)?;
        let local = task_dir.ensure_dir("local", local_mode, owner)?;
        task_dir.ensure_dir("private", 0o700, owner)?;
        task_dir.ensure_dir("tmp", 0o1777, owner)?;
        let options = format!(
            "size={}m,mode={secrets_mode:o},uid={},gid={}",
            spec.resources.secrets_mb, owner.0, owner.1
        );
        mount::ensure(
            "tmpfs",
            &task_dir.ensure_dir("secrets", secrets_mode, owner)?.handle_path(),
            &options,
        )?;
        let (users, groups) = named_in_templates(spec, owner);
        if secrets_mode == 0o700 && !(users.is_empty() && groups.is_empty()) {
            task_dir.dir_or_mount("secrets")?.admit(&users, &groups)?;
        }
        if let Some(file) = spec.payload_file.as_ref().filter(|_| !alloc.job.payload.is_empty()) {
            write_payload(local, file, &alloc.job.payload, owner)?;
        }
    }
    Ok(())
}

/// Makes the allocation's directory, which keeps the host's users from all that is in it.
///
/// Only a `raw_exec` task has to pass through it. The kernel cannot tell such a task from another process
/// of the same user, so it opens to just those users and groups that the job names.
fn close_to_other_users<'a>(
    allocs: &Dir,
    id: AllocId,
    unisolated: impl Iterator<Item = &'a (&'a TaskName, &'a Task, Owner)>,
) -> Result<Dir> {
    let (mut users, mut groups) = (BTreeSet::new(), BTreeSet::new());
    for &(_, task, owner) in unisolated {
        let named = named_in_templates(task, owner);
        users.extend(named.0.into_iter().chain([owner.0]));
        groups.extend(named.1);
    }
    users.remove(&ROOT.0);
    groups.remove(&ROOT.1);
    // One user needs no ACL, which some filesystems lack.
    let root = allocs.ensure_dir(&id.to_string(), 0o700, (users.pop_first().unwrap_or(ROOT.0), ROOT.1))?;
    if !users.is_empty() || !groups.is_empty() {
        root.admit(&users, &groups)?;
    }
    Ok(root)
}

/// The users and groups that a task's templates are for, if the task can become them.
fn named_in_templates(task: &Task, owner: Owner) -> (BTreeSet<u32>, BTreeSet<u32>) {
    let templates = || task.templates.iter().filter(|_| can_change_user(task, owner));
    (templates().filter_map(|it| it.uid).collect(), templates().filter_map(|it| it.gid).collect())
}

/// Whether the task can switch user. If it does, the modes of its files decide what it can still read.
fn can_change_user(task: &Task, owner: Owner) -> bool {
    let has_setuid = |change: &CapabilityChange| change.add.without(Capabilities::SETUID) != change.add;
    owner.0 == ROOT.0
        || matches!(&task.driver, DriverConfig::Exec(_, change) | DriverConfig::Java(_, change) if has_setuid(change))
}

fn write_payload(local: Dir, path: &str, payload: &[u8], owner: Owner) -> Result<()> {
    let (parents, name) = path.rsplit_once('/').unwrap_or((".", path));
    let parent = parents.split('/').try_fold(local, |parent, name| parent.ensure_dir(name, 0o755, owner))?;
    // An interrupted attempt may have left part of it.
    let _ = parent.remove_file(name);
    let mut file = parent.create_file(name, 0o644)?;
    file.write_all(payload)
        .and_then(|()| std::os::unix::fs::fchown(&file, Some(owner.0), Some(owner.1)))
        .on("write the payload", path)
}

/// Unmounts each task's `secrets` tmpfs, which destroys its contents.
pub fn drop_secrets(allocs: &Path, alloc: AllocId, tasks: &[TaskName]) -> Result<()> {
    let allocs = Dir::trusted(allocs)?;
    // An allocation that was stopped early has no directory.
    for task in tasks.iter().filter_map(|name| allocs.dir(task(alloc, name)).ok()) {
        match mount::detach(&task.handle_path().join("secrets")) {
            // It is not mounted, or not there.
            Err(error) if error.is(Errno::INVAL) || error.is(Errno::NOENT) => {}
            other => other?,
        }
    }
    Ok(())
}

/// Removes the allocation's directory. Fails at a mount that is not ours, and leaves that mount as it is.
pub fn remove(allocs: &Path, alloc: AllocId, tasks: &[TaskName]) -> Result<()> {
    drop_secrets(allocs, alloc, tasks)?;
    Dir::trusted(allocs)?.remove_tree(alloc.to_string().as_ref())
}

/// A filesystem whose usage cannot be read counts as empty.
pub fn usage(allocs: &Path) -> Usage {
    rustix::fs::statvfs(allocs).map_or(Usage::default(), |fs| usage_of(&fs))
}

/// Computes the percentages as `df` does.
pub fn usage_of(fs: &rustix::fs::StatVfs) -> Usage {
    let percent =
        |used: u64, left: u64| if used == 0 { 0.0 } else { 100.0 * used as f64 / (used + left) as f64 };
    Usage {
        disk_percent: percent(fs.f_blocks.saturating_sub(fs.f_bfree), fs.f_bavail),
        inode_percent: percent(fs.f_files.saturating_sub(fs.f_ffree), fs.f_ffree),
    }
}

/// Holds the end of a collected allocation's output, in files that are named as a task's first log files are.
pub fn kept_output(layout: &Layout, alloc: AllocId) -> PathBuf {
    layout.kept_output().join(alloc.to_string())
}
