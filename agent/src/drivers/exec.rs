//! The `exec` driver: a command in a sandbox whose root is the task's directory.
//!
//! It blocks, on the user database and on the filesystems that it binds.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use taskward_model::job::{Capabilities, CapabilityChange, Command, DriverName, Propagation};
use taskward_supervisor::protocol::{Bind, Launch, Sandbox};

use super::{Error, Result, Site, account, clean, process, staging};
use crate::allocdir;
use crate::host::Host;

/// The default capabilities can read any file, whatever its mode.
const SECRETS: [&str; 7] = [
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/ssl/private",
    "/etc/nomad.d",
    "/etc/docker",
];

pub fn capabilities(host: &Host, change: CapabilityChange) -> Result<Capabilities> {
    change
        .apply(Capabilities::DEFAULT, host.config.exec.allow_caps)
        .map_err(|denied| Error::capabilities(DriverName::Exec, denied))
}

pub fn launch(
    site: &Site,
    config: &Command,
    change: CapabilityChange,
    address: Option<IpAddr>,
) -> Result<Launch> {
    let (host, node) = (&site.host, site.host.node());
    let (user, account) = account::resolve(host, &site.task, &host.config.exec.accounts)?;
    let base =
        node.inherited.clone().into_iter().chain(account).chain([("TMPDIR".into(), "/tmp".into())]).collect();
    let environment = site.inner_environment(&node, base, address);

    let shared = host.layout.allocs().join(allocdir::shared(site.alloc.state.id));
    let mut binds =
        vec![bind(shared.clone(), "/alloc", false), bind(shared.join("logs"), "/alloc/logs", true)];
    for (mount, source, read_only) in site.volumes()? {
        let target = clean(Path::new("/"), &environment.expand_config(&mount.destination)?);
        binds.push(Bind {
            source,
            target,
            read_only,
            follows_host: mount.propagation == Propagation::HostToTask,
        });
    }
    // Outer ones first, so that none covers another.
    binds.sort_by_key(|bind| bind.target.components().count());
    let system = system(host);
    let sandbox = Sandbox {
        root: site.task_dir(),
        hidden: hidden(host, &system),
        system,
        binds,
        capabilities: capabilities(host, change)?.0,
    };

    let mut launch = process::launch(site, config, environment, user, "/".into(), &[])?;
    // As in Nomad, the task's own directories come before the path.
    let on_path =
        process::path(&launch).filter(|dir| dir.is_absolute() && !launch.arguments[0].contains('/'));
    launch.search = ["/local".into(), "/".into()].into_iter().chain(on_path).collect();
    Ok(Launch { sandbox: Some(sandbox), ..launch })
}

/// Writes the task's `hosts` and `resolv.conf`, where it has its own.
pub fn name_files(site: &Site, address: Option<IpAddr>) -> Result<Vec<Bind>> {
    let mut names = staging::Names::of_group(site, address);
    // It shares the host's name, and many programs look their own name up.
    if let Some(hosts) = &mut names.hosts {
        let own = address.map_or("127.0.0.1".into(), |address| address.to_string());
        hosts.push((own, rustix::system::uname().nodename().to_string_lossy().into_owned()));
    }
    let files = staging::name_files(site, &names)?;
    Ok(files.into_iter().map(|(source, target)| bind(source, target, true)).collect())
}

fn bind(source: PathBuf, target: impl Into<PathBuf>, read_only: bool) -> Bind {
    Bind { source, target: target.into(), read_only, follows_host: false }
}

/// What the host lacks is left out, as in Nomad.
fn system(host: &Host) -> Vec<Bind> {
    let present = host
        .config
        .client
        .chroot_env
        .iter()
        .filter_map(|(source, target)| Some(bind(source.canonicalize().ok()?, target, true)));
    let mut binds: Vec<Bind> = present.collect();
    binds.sort_by_key(|bind| bind.target.components().count());
    binds
}

/// Our own files and the host's secrets, where the binds would show them.
fn hidden(host: &Host, system: &[Bind]) -> Vec<PathBuf> {
    let keys = std::fs::read_dir("/etc/ssh").into_iter().flatten().flatten().map(|entry| entry.path());
    let keys = keys.filter(|path| path.to_string_lossy().ends_with("_key"));
    let paths = SECRETS.into_iter().map(PathBuf::from).chain(keys).chain(host.private_paths.iter().cloned());
    // A bind that lies within one is the operator's own wish.
    let is_shown = |path: &PathBuf| {
        system.iter().any(|bind| path.starts_with(&bind.source))
            && !system.iter().any(|bind| bind.source.starts_with(path))
    };
    paths.filter_map(|path| path.canonicalize().ok()).filter(is_shown).collect()
}
