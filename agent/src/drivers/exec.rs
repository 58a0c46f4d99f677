//! The `exec` driver: a command in a sandbox whose root is the task's directory.
//!
//! It blocks, on the user database and on the filesystems that it binds.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use taskward_model::environment::{Node, Variables};
use taskward_model::job::{
    Capabilities, CapabilityChange, Command, DriverName, Propagation, matches_pattern,
};
use taskward_supervisor::protocol::{Bind, Launch, Sandbox};

use super::{Error, Result, TaskContext, account, clean, overlay, process, staging};
use crate::allocdir;
use crate::host::Host;
use crate::supplies::TaskPath;

/// All that a task gets of the agent's environment. No list of denied names could know every secret.
const INHERITED: [&str; 5] = ["PATH", "LANG", "LANGUAGE", "LC_*", "TZ"];

pub fn inherited(node: &Node) -> Variables {
    let mut variables = node.inherited.clone();
    variables.retain(|name, _| INHERITED.iter().any(|pattern| matches_pattern(pattern, name)));
    variables
}

/// Nomad's defaults would make any user as good as root, so only root gets them.
pub fn capabilities(host: &Host, change: CapabilityChange, is_root: bool) -> Result<Capabilities> {
    let defaults = if is_root { Capabilities::DEFAULT } else { Capabilities::NET_BIND_SERVICE };
    change
        .apply(defaults, host.config.exec.allow_caps)
        .map_err(|denied| Error::capabilities(DriverName::Exec, denied))
}

/// Its sandbox has no mounts yet. A new run gets them from [`mounts`], and a command beside a run shares the run's.
pub fn launch(
    context: &TaskContext,
    config: &Command,
    change: CapabilityChange,
    address: Option<IpAddr>,
) -> Result<Launch> {
    let (host, node) = (&context.host, context.host.node());
    let (user, account) = account::resolve(host, &context.task, &host.config.exec.accounts)?;
    let base =
        inherited(&node).into_iter().chain(account).chain([("TMPDIR".into(), "/tmp".into())]).collect();
    let environment = context.inner_environment(&node, base, address);
    let capabilities = capabilities(host, change, user.as_ref().is_none_or(|user| user.uid == 0))?.0;
    let sandbox = Sandbox { root: context.task_dir(), binds: Vec::new(), capabilities };

    let mut launch = process::launch(context, config, environment, user, "/".into(), &[])?;
    // As in Nomad, the task's own directories come before the path.
    let on_path =
        process::path(&launch).filter(|dir| dir.is_absolute() && !launch.arguments[0].contains('/'));
    launch.search = ["/local".into(), "/".into()].into_iter().chain(on_path).collect();
    Ok(Launch { sandbox: Some(sandbox), ..launch })
}

/// Makes ready all that is mounted in the task's root, and lists it in the order in which to mount it.
pub fn mounts(context: &TaskContext, address: Option<IpAddr>) -> Result<Vec<Bind>> {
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
    // Outer ones first, so that none covers another.
    binds.sort_by_key(|bind| bind.target.components().count());

    let templates = context.task.templates.iter().map(|template| &template.destination);
    let tokens = context.task.identities.iter().filter_map(|identity| identity.file.as_ref());
    // A path that is refused here fails the start when it is written, with a better message.
    let written: Vec<_> =
        templates.chain(tokens).filter_map(|path| TaskPath::new(context, path).ok()?.in_root()).collect();
    binds.extend(name_files(context, address)?.into_iter().filter(|file| !written.contains(&file.target)));
    Ok([overlay::system(context, &binds, &written)?, binds].concat())
}

/// Writes the task's `hosts` and `resolv.conf`, where it has its own.
fn name_files(context: &TaskContext, address: Option<IpAddr>) -> Result<Vec<Bind>> {
    let mut names = staging::Names::of_group(context, address);
    // It shares the host's name, and many programs look their own name up.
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
