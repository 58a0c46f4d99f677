//! The `exec` driver: a command in a sandbox whose root is the task's directory.
//!
//! Its functions block, on the user database and on the filesystems that it binds.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use taskward_config::Config;
use taskward_model::job::{
    Capabilities, CapabilityChange, Command, DriverConfig, DriverName, Propagation, Task,
};
use taskward_runtime::capabilities::{DriverCapabilities, Isolation};
use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::{Driver, Fingerprint, Prepared};
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::exec::wire::Request;
use taskward_runtime::exec::{self, Slot};
use taskward_runtime::host::Host;
use taskward_runtime::paths::clean;
use taskward_runtime::resources::check_pids;
use taskward_runtime::task_path::TaskPath;
use taskward_runtime::{account, allocdir, staging};
use taskward_supervisor::exec::Ends;
use taskward_supervisor::protocol::{Bind, Launch, Sandbox};

use crate::{command, host_names, overlay, process};

pub struct Exec(pub Arc<Host>);

#[async_trait]
impl Driver for Exec {
    fn name(&self) -> &str {
        DriverName::Exec.as_str()
    }

    fn capabilities(&self) -> DriverCapabilities {
        DriverCapabilities { isolation: Isolation::Chroot, default_user: Some("nobody"), is_external: false }
    }

    fn fingerprint(&self) -> Fingerprint {
        process::fingerprint(&self.0, DriverName::Exec)
    }

    async fn monitor(&self) {
        host_names::follow(&self.0).await;
    }

    fn admit(&self, task: &Task) -> Result<()> {
        admit(&self.0.config, task)
    }

    async fn mount(&self, context: &TaskContext) -> Result<Vec<Bind>> {
        process::blocking(context, |context| mounts(context, context.address())).await
    }

    async fn prepare(&self, context: &TaskContext, mounts: Vec<Bind>) -> Result<Prepared> {
        let prepare = |context: &TaskContext| {
            launch(context).inspect(|it| process::make_executable(context, &it.arguments[0]))
        };
        let mut launch = process::blocking(context, prepare).await?;
        launch.sandbox = launch.sandbox.map(|sandbox| Sandbox { binds: mounts, ..sandbox });
        Ok(Prepared::Launch(Box::new(launch)))
    }

    async fn exec(
        &self,
        context: TaskContext,
        request: Request,
        slot: Slot,
    ) -> Result<(exec::Command, Ends), exec::Error> {
        command::start(context, launch, request, slot).await
    }
}

pub fn admit(node: &Config, task: &Task) -> Result<()> {
    process::check_enabled(node, DriverName::Exec)?;
    let (command, change) = config(task)?;
    capabilities(node, change, false)?;
    check_pids(node, DriverName::Exec.as_str(), command.pids_limit)
}

fn config(task: &Task) -> Result<(&Command, CapabilityChange)> {
    match &task.driver {
        DriverConfig::Exec(command, change) => Ok((command, *change)),
        other => Err(StartError::UnknownDriver(other.name().into())),
    }
}

/// Nomad's default capabilities would make any user as powerful as root, so only root gets them.
fn capabilities(node: &Config, change: CapabilityChange, is_root: bool) -> Result<Capabilities> {
    let defaults = if is_root { Capabilities::DEFAULT } else { Capabilities::NET_BIND_SERVICE };
    change
        .apply(defaults, node.exec.allow_caps)
        .map_err(|denied| StartError::capabilities(DriverName::Exec, denied))
}

/// The returned sandbox has no mounts yet. A new run gets them from [`mounts`], and a command in a running task shares
/// the run's.
fn launch(context: &TaskContext) -> Result<Launch> {
    let ((config, change), address) = (config(&context.task)?, context.address());
    let (host, node) = (&context.host, context.host.node());
    let (user, account) = account::resolve(host, &context.task, context.driver, &host.config.exec.accounts)?;
    let base = context
        .inherited(&node)
        .into_iter()
        .chain(account)
        .chain([("TMPDIR".into(), "/tmp".into())])
        .collect();
    let environment = context.inner_environment(&node, base, address);
    let capabilities = capabilities(&host.config, change, user.as_ref().is_none_or(|user| user.uid == 0))?.0;

    let mut launch = process::launch(context, config, environment, user, "/".into(), &[])?;
    // As in Nomad, the task's own directories are searched before `PATH`.
    let on_path =
        process::path(&launch).filter(|dir| dir.is_absolute() && !launch.arguments[0].contains('/'));
    let mut is_seen = std::collections::HashSet::new();
    launch.search = ["/local".into(), "/".into()]
        .into_iter()
        .chain(on_path)
        .filter(|it: &PathBuf| is_seen.insert(it.clone()))
        .collect();
    let host_has_program = launch.program.is_absolute() && launch.program.is_file();
    let sandbox = Sandbox { root: context.task_dir(), binds: Vec::new(), capabilities, host_has_program };
    Ok(Launch { sandbox: Some(sandbox), ..launch })
}

/// Prepares everything that is mounted in the task's root, and lists it in mount order.
fn mounts(context: &TaskContext, address: Option<IpAddr>) -> Result<Vec<Bind>> {
    let node = context.host.node();
    let environment = context.environment(&node);
    let shared = context.host.layout.allocs().join(allocdir::shared(context.alloc.state.id));
    let mut binds =
        vec![bind(shared.clone(), "/alloc", false), bind(shared.join("logs"), "/alloc/logs", true)];
    for (mount, source, read_only) in context.volumes()? {
        let target = clean(Path::new("/"), &environment.expand_config(&mount.destination)?);
        let follows_host = mount.propagation == Propagation::HostToTask;
        binds.push(Bind { source, target, read_only, follows_host });
    }
    // Mount outer paths first, so that no mount covers another.
    binds.sort_by_key(|bind| bind.target.components().count());

    let templates = context.task.templates.iter().map(|template| &template.destination);
    let tokens = context.task.identities.iter().filter_map(|identity| identity.file.as_ref());
    // A path that is refused here fails the start when it is written, with a better message.
    let written: Vec<_> =
        templates.chain(tokens).filter_map(|path| TaskPath::new(context, path).ok()?.in_root()).collect();
    binds.extend(name_files(context, address)?.into_iter().filter(|file| !written.contains(&file.target)));
    for (copy, target) in host_names::copies(&context.host)? {
        let is_own = written.contains(&target)
            || binds.iter().any(|bind| target.starts_with(&bind.target))
            || context
                .task_dir()
                .join(target.strip_prefix("/").unwrap_or(&target))
                .symlink_metadata()
                .is_ok();
        binds.extend((!is_own).then(|| bind(copy, target, true)));
    }
    Ok([overlay::system(context, &binds, &written)?, binds].concat())
}

/// Writes the task's `hosts` and `resolv.conf`, if it needs its own.
fn name_files(context: &TaskContext, address: Option<IpAddr>) -> Result<Vec<Bind>> {
    let mut names = staging::Names::of_group(context, address);
    // The task shares the host's hostname, and many programs resolve their own hostname.
    if let Some(hosts) = &mut names.hosts {
        let own = address.map_or("127.0.0.1".into(), |address| address.to_string());
        hosts.push((own, rustix::system::uname().nodename().to_string_lossy().into_owned()));
    }
    let files = staging::name_files(context, &names)?;
    Ok(files.into_iter().map(|(source, target)| bind(source, target, true)).collect())
}

fn bind(source: PathBuf, target: impl Into<PathBuf>, read_only: bool) -> Bind {
    Bind { source, target: target.into(), read_only, follows_host: false }
}
