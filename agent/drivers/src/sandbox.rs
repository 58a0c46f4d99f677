//! The sandbox of `exec`, `java` and `qemu` tasks, whose root is the task's directory.
//!
//! Its functions block, on the user database and on the filesystems that it binds.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use taskward_config::{Config, Exec as Rules};
use taskward_model::job::{Capabilities, CapabilityChange, Command, DriverName, Propagation};
use taskward_runtime::capabilities::{DriverCapabilities, Isolation};
use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::Prepared;
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::paths::clean;
use taskward_runtime::resources::check_pids;
use taskward_runtime::task_path::TaskPath;
use taskward_runtime::{account, allocdir, staging};
use taskward_supervisor::protocol::{Bind, Launch, Sandbox};

use crate::{host_names, overlay, process};

pub const CAPABILITIES: DriverCapabilities =
    DriverCapabilities { isolation: Isolation::Chroot, default_user: Some("nobody"), is_external: false };

pub fn admit(
    node: &Config,
    driver: DriverName,
    rules: &Rules,
    (command, change): (&Command, CapabilityChange),
) -> Result<()> {
    process::check_enabled(node, driver)?;
    capabilities(driver.as_str(), rules, change, false)?;
    check_pids(node, driver.as_str(), command.pids_limit)
}

pub async fn prepare(
    context: &TaskContext,
    launch: fn(&TaskContext) -> Result<Launch>,
    mounts: Vec<Bind>,
) -> Result<Prepared> {
    let prepare = move |context: &TaskContext| {
        launch(context).inspect(|it| process::make_executable(context, &it.arguments[0]))
    };
    let mut launch = process::blocking(context, prepare).await?;
    launch.sandbox = launch.sandbox.map(|sandbox| Sandbox { binds: mounts, ..sandbox });
    Ok(Prepared::Launch(Box::new(launch)))
}

/// Nomad's default capabilities would make any user as powerful as root, so only root gets them.
fn capabilities(
    driver: &str,
    rules: &Rules,
    change: CapabilityChange,
    is_root: bool,
) -> Result<Capabilities> {
    let defaults = if is_root { Capabilities::DEFAULT } else { Capabilities::NET_BIND_SERVICE };
    change.apply(defaults, rules.allow_caps).map_err(|denied| StartError::capabilities(driver, denied))
}

/// The returned sandbox has no mounts yet. A new run gets them from [`mounts`], and a command in a running task shares
/// the run's.
pub fn launch(
    context: &TaskContext,
    rules: &Rules,
    (config, change): (&Command, CapabilityChange),
) -> Result<Launch> {
    let (host, node) = (&context.host, context.host.node());
    let (user, account) = account::resolve(host, &context.task, context.driver, &rules.accounts)?;
    let base = context
        .inherited(&node)
        .into_iter()
        .chain(account)
        .chain([("TMPDIR".into(), "/tmp".into())])
        .collect();
    let environment = context.inner_environment(&node, base, context.address());
    let capabilities = capabilities(
        context.task.driver.name(),
        rules,
        change,
        user.as_ref().is_none_or(|user| user.uid == 0),
    )?
    .0;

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
    let sandbox = Sandbox {
        root: context.task_dir(),
        binds: Vec::new(),
        capabilities,
        host_has_program,
        has_kvm: false,
    };
    Ok(Launch { sandbox: Some(sandbox), ..launch })
}

/// Prepares everything that is mounted in the task's root, and lists it in mount order. `own` is the driver's.
pub fn mounts(context: &TaskContext, own: Option<Bind>) -> Result<Vec<Bind>> {
    let (node, address) = (context.host.node(), context.address());
    let environment = context.environment(&node);
    let shared = context.host.layout.allocs().join(allocdir::shared(context.alloc.state.id));
    let mut binds =
        vec![bind(shared.clone(), "/alloc", false), bind(shared.join("logs"), "/alloc/logs", true)];
    binds.extend(own);
    for (mount, source, read_only) in context.volumes()? {
        let target = clean(Path::new("/"), &environment.expand_config(&mount.destination)?);
        if target == Path::new("/") {
            return Err(StartError::Faulty(format!(
                "the volume {:?} cannot take the place of the task's root",
                mount.volume
            )));
        }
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

pub fn bind(source: PathBuf, target: impl Into<PathBuf>, read_only: bool) -> Bind {
    Bind { source, target: target.into(), read_only, follows_host: false }
}
