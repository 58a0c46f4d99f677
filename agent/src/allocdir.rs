//! An allocation's directory, laid out as Nomad lays it out. All of it blocks on the disk.
//!
//! ```text
//! alloc/<id>/alloc/{data,logs,tmp}               shared by the tasks
//! alloc/<id>/<task>/{local,private,secrets,tmp}  the task's own, and its working directory
//! ```

use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use taskward_model::collection::Usage;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::{DriverName, Task};
use taskward_model::lifecycle::Alloc;
use taskward_supervisor::protocol::Name;
use taskward_sys::confined::Dir;
use taskward_sys::{On, Result, mount};

use crate::drivers::account;

type Owner = (u32, u32);

const ROOT: Owner = (0, 0);

/// Relative to the directory of allocations, like the other paths here.
pub fn shared(alloc: AllocId) -> PathBuf {
    Path::new(&alloc.to_string()).join("alloc")
}

pub fn logs(alloc: AllocId) -> PathBuf {
    shared(alloc).join("logs")
}

pub fn task(alloc: AllocId, task: &TaskName) -> PathBuf {
    Path::new(&alloc.to_string()).join(Name::escape(&task.0).as_str())
}

/// Makes what is missing, taking the data of the first `sticky` allocation that has it. Those must have ended.
///
/// Nomad opens all of these to everyone. Here a task's directories are its user's alone to write,
/// since its command is looked for in them, and the shared ones are open only as far as its
/// group's users need.
pub fn build(allocs: &Path, alloc: &Alloc, sticky: &[AllocId]) -> Result<()> {
    let (allocs, id) = (Dir::trusted(allocs)?, alloc.state.id);
    // An unknown user fails the task's start, which says so.
    let owner = |task: &Task| account::owner(task).unwrap_or(ROOT);
    // A container's user is its image's affair, and may be any.
    let is_container = |task: &Task| task.driver.name() == DriverName::Docker;
    let tasks: Vec<_> = alloc
        .group()
        .into_iter()
        .flat_map(|group| &group.tasks)
        .map(|(name, task)| (name, task, owner(task)))
        .collect();
    let mut users = tasks.iter().map(|&(.., owner)| owner).filter(|&owner| owner != ROOT);
    let shared_owner = users.next().unwrap_or(ROOT);
    let has_one_user =
        users.all(|other| other == shared_owner) && !tasks.iter().any(|(_, task, _)| is_container(task));
    let shared_mode = if has_one_user { 0o755 } else { 0o777 };
    let inherit = |place: &dyn Fn(AllocId) -> PathBuf, name: &str, to: &Dir| {
        let mut sources = sticky.iter().filter_map(|&source| allocs.dir(place(source)).ok());
        match sources.find(|from| from.dir(name).is_ok()).map(|from| from.move_to(name, to, name)) {
            Some(Err(error)) if !error.is(Errno::EXIST) => Err(error),
            _ => Ok(()),
        }
    };

    // Only a task without a root of its own has to walk here from the host's.
    let is_walked = tasks.iter().any(|(_, task, _)| task.driver.name() == DriverName::RawExec);
    let root = allocs.ensure_dir(&id.to_string(), if is_walked { 0o755 } else { 0o700 }, ROOT)?;
    let shared_dir = root.ensure_dir("alloc", shared_mode, shared_owner)?;
    inherit(&shared, "data", &shared_dir)?;
    for name in ["data", "logs", "tmp"] {
        shared_dir.ensure_dir(name, shared_mode, shared_owner)?;
    }
    for (name, spec, owner) in tasks {
        // A container's directories are open within, and closed to the host's users from above.
        let (task_mode, local_mode, secrets_mode) =
            if is_container(spec) { (0o700, 0o777, 0o777) } else { (0o755, 0o755, 0o700) };
        let task_dir = root.ensure_dir(Name::escape(&name.0).as_str(), task_mode, owner)?;
        inherit(&|source| task(source, name), "local", &task_dir)?;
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
        if let Some(file) = spec.payload_file.as_ref().filter(|_| !alloc.job.payload.is_empty()) {
            write_payload(local, file, &alloc.job.payload, owner)?;
        }
    }
    Ok(())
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

/// Unmounts the tasks' secrets, which ends them.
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

/// Fails at a mount that is not ours, and leaves it as it is.
pub fn remove(allocs: &Path, alloc: AllocId, tasks: &[TaskName]) -> Result<()> {
    drop_secrets(allocs, alloc, tasks)?;
    Dir::trusted(allocs)?.remove_tree(alloc.to_string().as_ref())
}

/// A filesystem that cannot say is not full.
pub fn usage(allocs: &Path) -> Usage {
    rustix::fs::statvfs(allocs).map_or(Usage::default(), |fs| usage_of(&fs))
}

/// As `df` counts it.
pub fn usage_of(fs: &rustix::fs::StatVfs) -> Usage {
    let percent =
        |used: u64, left: u64| if used == 0 { 0.0 } else { 100.0 * used as f64 / (used + left) as f64 };
    Usage {
        disk_percent: percent(fs.f_blocks.saturating_sub(fs.f_bfree), fs.f_bavail),
        inode_percent: percent(fs.f_files.saturating_sub(fs.f_ffree), fs.f_ffree),
    }
}
