//! What `raw_exec` and `exec` have in common: a command, run by the supervisor itself.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use taskward_config::Config;
use taskward_model::environment::{self, Environment, MAX_TOTAL};
use taskward_model::job::{Command, DriverName, NetworkMode};
use taskward_runtime::budget::Budget;
use taskward_runtime::context::TaskContext;
use taskward_runtime::crashes::{Subject, attribute};
use taskward_runtime::driver::Fingerprint;
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::host::Host;
use taskward_runtime::paths::DEFAULT_PATH;
use taskward_runtime::resources::log_spec;
use taskward_runtime::task_path::TaskPath;
use taskward_runtime::{naming, netns};
use taskward_supervisor::protocol::{Launch, User};

pub fn fingerprint(host: &Host, driver: DriverName) -> Fingerprint {
    if host.config.is_enabled(driver) {
        Fingerprint::Healthy
    } else {
        Fingerprint::Undetected("disabled".into())
    }
}

pub fn check_enabled(config: &Config, driver: DriverName) -> Result<()> {
    if config.is_enabled(driver) { Ok(()) } else { Err(StartError::Disabled(driver.to_string())) }
}

/// `home` is the working directory unless the task names another. `denied` are patterns of variables.
pub fn launch(
    context: &TaskContext,
    config: &Command,
    mut environment: Environment<'_>,
    user: Option<User>,
    home: PathBuf,
    denied: &[String],
) -> Result<Launch> {
    let mut arguments = Vec::new();
    for argument in [&config.command].into_iter().chain(&config.args) {
        arguments.push(environment.expand_config(argument)?);
    }
    let directory = match &config.work_dir {
        Some(path) => PathBuf::from(environment.expand_config(path)?),
        None => home,
    };
    if directory.is_relative() {
        return Err(StartError::RelativeWorkDir(directory));
    }
    environment.deny(&config.denied_envvars);
    environment.deny(denied);
    if environment.check()? + arguments.iter().map(|argument| argument.len() + 1).sum::<usize>() > MAX_TOTAL {
        return Err(environment::Error::TooLarge.into());
    }

    let id = context.alloc.state.id;
    Ok(Launch {
        program: arguments[0].clone().into(),
        arguments,
        environment: environment.variables.into_iter().collect(),
        directory,
        user,
        oom_score_adj: config.oom_score_adj,
        logs: log_spec(id, &context.task),
        tag: naming::tag(&context.alloc, &context.name),
        limits: context.limits(config.pids_limit),
        network: (context.network_mode() != NetworkMode::Host)
            .then(|| netns::namespace(&context.host.layout, id)),
        sandbox: None,
        search: Vec::new(),
    })
}

/// Runs work that may block on the filesystems that a task names. One job cannot take all of the runtime's threads.
pub async fn blocking<T: Send + 'static>(
    context: &TaskContext,
    work: impl FnOnce(&TaskContext) -> Result<T> + Send + 'static,
) -> Result<T> {
    static THREADS: LazyLock<Budget> = LazyLock::new(|| Budget::new(16));
    let (permit, context) = (THREADS.take(&context.alloc.family()).await, context.clone());
    let work = move || {
        let _held = (permit, attribute(Subject::of(&context.alloc)));
        work(&context)
    };
    tokio::task::spawn_blocking(work).await?
}

/// As in Nomad, a command among the task's own files is made executable. A file of the host's is never changed.
pub fn make_executable(context: &TaskContext, command: &str) {
    let open = |path: String| TaskPath::new(context, &path).ok()?.open().ok();
    let may_be_own = !context.task.templates.is_empty()
        || !context.task.artifacts.is_empty()
        || command.contains("alloc/")
        || context.task.payload_file.is_some();
    if let Some(file) = may_be_own.then(|| open(format!("local/{command}")).or_else(|| open(command.into()))).flatten()
        && let Ok(found) = file.metadata()
        // A file with another name may be a hard link to one of the host's.
        && found.nlink() == 1
        && found.mode() & 0o555 != 0o555
    {
        // If this fails, the start says that the program cannot be executed.
        let _ = file.set_permissions(PermissionsExt::from_mode(found.mode() & 0o777 | 0o555));
    }
}

/// The directories in the task's `PATH`, and then the usual ones, which Nomad searches whatever the task's `PATH` is.
pub fn path(launch: &Launch) -> impl Iterator<Item = PathBuf> {
    let path = launch.environment.iter().find(|(name, _)| name == "PATH");
    path.map(|(_, path)| &**path).into_iter().chain([DEFAULT_PATH]).flat_map(std::env::split_paths)
}

pub fn is_executable(file: &Path) -> bool {
    file.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
}
