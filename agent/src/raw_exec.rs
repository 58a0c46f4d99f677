//! The `raw_exec` driver: turns a task into what the supervisor executes.
//!
//! It blocks, on the user database and on whatever filesystems the path names.

use std::ffi::CString;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::unistd::{Uid, getgrouplist};
use taskward_model::environment::{self, Directories, Environment, Variables};
use taskward_model::ids::TaskName;
use taskward_model::job::Task;
use taskward_model::lifecycle::Alloc;
use taskward_supervisor::protocol::{Launch, LogSpec, User};

use crate::daemon::Host;
use crate::{allocdir, naming};

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What Linux takes by default.
const MAX_BYTES: usize = 2 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("raw_exec is turned off in this node's configuration")]
    Disabled,
    #[error("unknown user {0:?}: this machine has no such account")]
    UnknownUser(String),
    #[error("look up the user {0:?}: {1}")]
    UserLookup(String, nix::Error),
    #[error("this node's configuration does not let raw_exec tasks run as {0}")]
    Denied(String),
    #[error("command {0:?} not found: no such file in the task's directories or on its PATH")]
    NotFound(String),
    #[error("`work_dir` must be an absolute path, not {0:?}")]
    RelativeWorkDir(PathBuf),
    #[error(transparent)]
    Expand(#[from] environment::Error),
    #[error("the arguments and environment come to more than {MAX_BYTES} bytes")]
    TooLarge,
    #[error("the job's record was lost; submit the job again")]
    NoCommand,
}

pub fn launch(host: &Host, alloc: &Alloc, name: &TaskName, task: &Task) -> Result<Launch, Error> {
    if !host.config.raw_exec.enabled {
        return Err(Error::Disabled);
    } else if task.config.command.is_empty() {
        return Err(Error::NoCommand);
    }
    let (user, account) = task.user.as_deref().map(look_up).transpose()?.unzip();
    check_allowed(host, task.user.as_deref().unwrap_or("root"), user.as_ref())?;

    let (id, allocs) = (alloc.state.id, host.layout.allocs());
    let task_dir = allocs.join(allocdir::task(id, name));
    let text = |path: PathBuf| path.to_string_lossy().into_owned();
    let directories = Directories {
        shared: text(allocs.join(allocdir::shared(id))),
        local: text(task_dir.join("local")),
        secrets: text(task_dir.join("secrets")),
    };
    let node = host.node();
    let mut environment =
        Environment::new(alloc, name, task, &node, directories, account.unwrap_or_default());

    let config = &task.config;
    let command = environment.expand_config(&config.command)?;
    let program =
        find(&command, &task_dir, environment.variables.get("PATH").map_or(DEFAULT_PATH, String::as_str))?;
    let mut arguments = vec![text(program.clone())];
    let mut bytes: usize = environment.variables.iter().map(|(name, value)| name.len() + value.len()).sum();
    for argument in &config.args {
        let argument = environment.expand_config(argument)?;
        bytes += argument.len() + 1;
        if bytes > MAX_BYTES {
            return Err(Error::TooLarge);
        }
        arguments.push(argument);
    }
    if bytes > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    let directory = match &config.work_dir {
        Some(path) => PathBuf::from(environment.expand_config(path)?),
        None => task_dir,
    };
    if directory.is_relative() {
        return Err(Error::RelativeWorkDir(directory));
    }
    environment.deny(&config.denied_envvars);
    environment.deny(&host.config.raw_exec.denied_envvars);

    Ok(Launch {
        program,
        arguments,
        environment: environment.variables.into_iter().collect(),
        directory,
        user,
        oom_score_adj: config.oom_score_adj,
        logs: task.logs.map(|logs| LogSpec {
            directory: allocdir::logs(id),
            max_files: logs.max_files,
            max_file_bytes: u64::from(logs.max_file_mb) << 20,
        }),
        tag: naming::tag(alloc, name),
    })
}

/// A user's uid and primary gid.
pub fn ids_of(name: &str) -> Option<(u32, u32)> {
    look_up(name).ok().map(|(user, _)| (user.uid, user.gid))
}

fn look_up(name: &str) -> Result<(User, Variables), Error> {
    let failed = |error| Error::UserLookup(name.to_owned(), error);
    let found = match (nix::unistd::User::from_name(name).map_err(failed)?, name.parse()) {
        (None, Ok(uid)) => nix::unistd::User::from_uid(Uid::from_raw(uid)).map_err(failed)?,
        (found, _) => found,
    };
    let account = found.ok_or_else(|| Error::UnknownUser(name.to_owned()))?;
    let c_name = CString::new(account.name.as_str()).map_err(|_| Error::UnknownUser(name.to_owned()))?;
    let groups = getgrouplist(&c_name, account.gid).map_err(failed)?.iter().map(|gid| gid.as_raw()).collect();
    let home = account.dir.to_string_lossy().into_owned();
    let variables = [("USER", account.name.clone()), ("LOGNAME", account.name), ("HOME", home)];
    let user = User { uid: account.uid.as_raw(), gid: account.gid.as_raw(), groups };
    Ok((user, variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()))
}

fn check_allowed(host: &Host, name: &str, user: Option<&User>) -> Result<(), Error> {
    let (client, raw_exec) = (&host.config.client, &host.config.raw_exec);
    let (uid, groups) = user.map_or((0, &[0][..]), |user| (user.uid, &user.groups));
    let is_denied =
        |denied: &String| denied == name || look_up(denied).is_ok_and(|(denied, _)| denied.uid == uid);
    if client.user_checked_drivers.iter().any(|driver| driver == "raw_exec")
        && client.user_denylist.iter().any(is_denied)
    {
        return Err(Error::Denied(format!("the user {name:?}")));
    }
    if raw_exec.denied_host_uids.contains(uid) {
        return Err(Error::Denied(format!("uid {uid}")));
    }
    let denied = groups.iter().find(|&&gid| raw_exec.denied_host_gids.contains(gid));
    denied.map_or(Ok(()), |gid| Err(Error::Denied(format!("a member of gid {gid}"))))
}

/// As in Nomad, the task's own directories come before the path.
fn find(command: &str, task_dir: &Path, path: &str) -> Result<PathBuf, Error> {
    let mut own = [task_dir.join("local").join(command), task_dir.join(command)].into_iter();
    let is_executable = |file: &PathBuf| {
        file.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
    };
    let on_path = || {
        let directories =
            std::env::split_paths(path).filter(|dir| dir.is_absolute() && !command.contains('/'));
        directories.map(|dir| dir.join(command)).find(is_executable)
    };
    own.find(|file| file.is_file()).or_else(on_path).ok_or_else(|| Error::NotFound(command.to_owned()))
}
