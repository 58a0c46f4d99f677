//! What is made for a task's root outside its allocation, where no task can change it. It blocks.
//!
//! ```text
//! run/staging/<alloc>/<task>/{hosts,resolv.conf}
//! run/staging/<alloc>/<task>/<n>                   a mount of something in the allocation
//! run/staging/<alloc>/<task>/entrypoint            what starts a container that has secrets
//! run/staging/<alloc>/<task>/{merged,layers}<path> an overlay for `exec`, and its layers
//! ```

use std::fmt::Write;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, MountPropagationFlags, MoveMountFlags};
use taskward_model::ids::AllocId;
use taskward_model::job::{Dns, NetworkMode};
use taskward_supervisor::layout::Layout;
use taskward_supervisor::protocol::Name;
use taskward_sys::confined::Dir;
use taskward_sys::{On, Result, mount};

use crate::context::TaskContext;
use crate::netns;

const RESOLVERS: &str = "/etc/resolv.conf";
/// The upstream servers of systemd-resolved, for hosts whose own `resolv.conf` names only its local stub.
const UPSTREAM_RESOLVERS: &str = "/run/systemd/resolve/resolv.conf";

/// How a task finds hosts by name.
pub struct Names {
    /// Entries for `/etc/hosts`, as (address, name) pairs. With `None` the task keeps the file that it would have had.
    pub hosts: Option<Vec<(String, String)>>,
    pub dns: Option<Dns>,
    /// The task cannot reach the host's loopback addresses.
    pub is_isolated: bool,
    pub hostname: String,
}

impl Names {
    pub fn of_group(context: &TaskContext, address: Option<IpAddr>) -> Self {
        let network = context.alloc.group().map(|group| group.network.clone()).unwrap_or_default();
        let node = context.host.node();
        let environment = context.inner_environment(&node, Default::default(), address);
        let expand = |text: &String| environment.expand_config(text).unwrap_or_else(|_| text.clone());
        let each = |texts: &[String]| texts.iter().map(expand).collect();
        let hostname = network.hostname.as_ref().map_or_else(|| context.alloc.state.id.short(), expand);
        let is_isolated = network.mode != NetworkMode::Host;
        let own = address.map_or("127.0.0.1".into(), |address| address.to_string());
        Self {
            hosts: is_isolated.then(|| vec![(own, hostname.clone())]),
            dns: network.dns.or_else(|| netns::dns(&context.host.layout, context.alloc.state.id)).map(
                |dns| Dns {
                    servers: each(&dns.servers),
                    searches: each(&dns.searches),
                    options: each(&dns.options),
                },
            ),
            is_isolated,
            hostname,
        }
    }
}

pub fn path(context: &TaskContext) -> PathBuf {
    let task = context.id().task;
    context.host.layout.staging().join(task.group.as_str()).join(task.name.as_str())
}

/// The overlay through which a path in the task's root must be written, and the rest of the path.
pub fn overlay_containing(context: &TaskContext, path: &Path) -> Option<(PathBuf, PathBuf)> {
    path.ancestors().find_map(|target| {
        let merged = overlay_part(context, "merged", target);
        mount::is_mount_point(&merged).ok()?.then_some((merged, path.strip_prefix(target).ok()?.to_owned()))
    })
}

/// Where one part of the overlay for a directory of the task's root is.
pub fn overlay_part(context: &TaskContext, kind: &str, target: &Path) -> PathBuf {
    path(context).join(format!("{kind}{}", Name::escape(&target.to_string_lossy())))
}

fn directory(context: &TaskContext) -> Result<PathBuf> {
    let path = path(context);
    std::fs::create_dir_all(&path).on("create", &path)?;
    Ok(path)
}

/// Writes the `hosts` and `resolv.conf` files that the task needs. Returns each with its path in the task's root.
pub fn name_files(context: &TaskContext, names: &Names) -> Result<Vec<(PathBuf, &'static str)>> {
    let hosts = names.hosts.as_ref().map(|hosts| {
        let own: String = hosts.iter().map(|(address, name)| format!("{address} {name}\n")).collect();
        format!("127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n{own}")
    });
    let resolvers = (names.dns.is_some() || names.is_isolated).then(|| {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        resolv_conf(
            &names.dns.clone().unwrap_or_default(),
            names.is_isolated,
            [read(RESOLVERS), read(UPSTREAM_RESOLVERS)],
        )
    });
    let mut files = Vec::new();
    for (name, target, text) in [("hosts", "/etc/hosts", hosts), ("resolv.conf", RESOLVERS, resolvers)] {
        let Some(text) = text else { continue };
        let path = directory(context)?.join(name);
        std::fs::write(&path, text)
            .and_then(|()| std::fs::set_permissions(&path, PermissionsExt::from_mode(0o644)))
            .on("write", &path)?;
        files.push((path, target));
    }
    Ok(files)
}

/// Settings that the job omits come from the first of the host's files that names a reachable server.
fn resolv_conf(wanted: &Dns, is_isolated: bool, files: [String; 2]) -> String {
    let parse = |text: &String| {
        let values = |keyword| {
            let lines = text.lines().map(str::split_whitespace);
            lines
                .filter_map(|mut words| (words.next()? == keyword).then_some(words))
                .flatten()
                .map(str::to_owned)
                .collect::<Vec<_>>()
        };
        let mut servers = values("nameserver");
        servers.retain(|server| {
            !is_isolated || !server.parse().is_ok_and(|address: IpAddr| address.is_loopback())
        });
        Dns { servers, searches: values("search"), options: values("options") }
    };
    let host = files.iter().map(parse).find(|dns| !dns.servers.is_empty()).unwrap_or_default();
    let or_hosts = |own: &[String], hosts: Vec<String>| if own.is_empty() { hosts } else { own.to_vec() };
    let mut text: String = or_hosts(&wanted.servers, host.servers)
        .iter()
        .map(|server| format!("nameserver {server}\n"))
        .collect();
    for (keyword, values) in [
        ("search", or_hosts(&wanted.searches, host.searches)),
        ("options", or_hosts(&wanted.options, host.options)),
    ] {
        if !values.is_empty() {
            let _ = writeln!(text, "{keyword} {}", values.join(" "));
        }
    }
    text
}

/// Mounts paths of an allocation where no task can swap them for links before Docker has used them.
pub struct Pins {
    alloc: Dir,
    directory: PathBuf,
    count: usize,
}

impl Pins {
    /// Removes the mounts of the task's previous run.
    pub fn new(context: &TaskContext) -> Result<Self> {
        empty(&directory(context)?)?;
        let alloc = Dir::trusted(&context.host.layout.allocs())?.dir(context.alloc.state.id.to_string())?;
        Ok(Self { alloc, directory: directory(context)?, count: 0 })
    }

    /// A missing source is created as a directory, as Docker would do.
    pub fn pin(&mut self, relative: &Path) -> Result<PathBuf> {
        self.alloc.create_all(relative)?;
        self.mount(
            self.alloc.locate(relative)?,
            relative,
            MountAttrFlags::empty(),
            MountPropagationFlags::PRIVATE,
        )
    }

    /// Mounts a host path read-only. Docker before version 25 leaves the mounts beneath a read-only bind writable.
    pub fn pin_read_only(&mut self, path: &Path, propagation: MountPropagationFlags) -> Result<PathBuf> {
        let source =
            rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).on("open", path)?;
        self.mount(source, path, MountAttrFlags::MOUNT_ATTR_RDONLY, propagation)
    }

    fn mount(
        &mut self,
        source: OwnedFd,
        name: &Path,
        flags: MountAttrFlags,
        propagation: MountPropagationFlags,
    ) -> Result<PathBuf> {
        self.count += 1;
        let target = self.directory.join(self.count.to_string());
        match FileType::from_raw_mode(rustix::fs::fstat(&source).on("inspect", name)?.st_mode) {
            FileType::Directory => std::fs::create_dir(&target),
            _ => std::fs::write(&target, ""),
        }
        .on("create", &target)?;
        mount::copy_tree(source, flags, propagation)
            .and_then(|tree| {
                rustix::mount::move_mount(tree, c"", CWD, &target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            })
            .on("mount", name)?;
        Ok(target)
    }
}

/// Unmounts a file or directory and removes it. No mount is crossed, since a task's files lie beneath those.
pub fn remove(path: &Path) -> Result<()> {
    match mount::detach(path) {
        Err(error) if error.is(Errno::NOENT) => return Ok(()),
        Err(error) if error.is(Errno::INVAL) => {}
        other => other?,
    }
    match path.parent().zip(path.file_name()) {
        Some((parent, name)) if path.is_dir() => Dir::trusted(parent)?.remove_tree(name.as_ref()),
        _ => std::fs::remove_file(path).on("remove", path),
    }
}

fn empty(directory: &Path) -> Result<()> {
    std::fs::read_dir(directory).on("list", directory)?.flatten().try_for_each(|entry| remove(&entry.path()))
}

pub fn clear(layout: &Layout, alloc: AllocId) -> Result<()> {
    let directory = layout.staging().join(alloc.to_string());
    let Ok(tasks) = std::fs::read_dir(&directory) else { return Ok(()) };
    tasks.flatten().try_for_each(|task| empty(&task.path()))?;
    remove(&directory)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolvers_are_the_jobs_or_those_of_the_hosts_that_are_within_reach() {
        let files = || {
            ["nameserver 127.0.0.53\noptions edns0\n", "# a comment\nnameserver 10.0.0.2\nsearch a b\n"]
                .map(String::from)
        };
        assert_eq!(resolv_conf(&Dns::default(), true, files()), "nameserver 10.0.0.2\nsearch a b\n");
        let wanted = Dns { searches: vec!["c".into()], ..Dns::default() };
        assert_eq!(resolv_conf(&wanted, false, files()), "nameserver 127.0.0.53\nsearch c\noptions edns0\n");
    }
}
