//! An allocation's directory, laid out as Nomad lays it out. All of it blocks on the disk.
//!
//! ```text
//! alloc/<id>/alloc/{data,logs,tmp}               shared by the tasks
//! alloc/<id>/<task>/{local,private,secrets,tmp}  the task's working directory
//! ```

use std::path::{Path, PathBuf};

use taskward_model::ids::{AllocId, TaskName};
use taskward_supervisor::protocol::Name;
use taskward_sys::confined::Dir;
use taskward_sys::{Result, mount};

const NOBODY: (u32, u32) = (65534, 65534);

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

/// Makes what is missing. `tasks` gives each task's room for secrets in MiB.
pub fn build(allocs: &Path, alloc: AllocId, tasks: &[(TaskName, u32)]) -> Result<()> {
    let root = Dir::trusted(allocs)?.ensure_dir(&alloc.to_string(), 0o755, None)?;
    // Open to all, because the tasks of a group may run as different users.
    let open = |parent: &Dir, name: &str| parent.ensure_dir(name, 0o777, Some(NOBODY));
    let shared = open(&root, "alloc")?;
    for name in ["data", "logs", "tmp"] {
        open(&shared, name)?;
    }
    for (name, secrets_mb) in tasks {
        let task = open(&root, Name::escape(&name.0).as_str())?;
        for name in ["local", "private"] {
            open(&task, name)?;
        }
        task.ensure_dir("tmp", 0o1777, Some(NOBODY))?;
        let options = format!("size={secrets_mb}m,mode=777,uid={},gid={}", NOBODY.0, NOBODY.1);
        mount::ensure("tmpfs", &open(&task, "secrets")?.handle_path(), &options)?;
    }
    Ok(())
}

/// Unmounts the tasks' secrets, which ends them.
pub fn drop_secrets(allocs: &Path, alloc: AllocId, tasks: &[TaskName]) -> Result<()> {
    let allocs = Dir::trusted(allocs)?;
    // An allocation that was stopped early has no directory.
    for task in tasks.iter().filter_map(|name| allocs.dir(task(alloc, name)).ok()) {
        if task
            .dir_or_mount("secrets")
            .is_ok_and(|secrets| mount::is_mount_point(&secrets.handle_path()).unwrap_or(false))
        {
            mount::detach(&task.handle_path().join("secrets"))?;
        }
    }
    Ok(())
}
