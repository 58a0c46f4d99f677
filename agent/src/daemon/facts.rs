//! What this machine is, as jobs see it. Drivers, Consul and Vault add their own attributes later.

use std::fs::read_to_string;

use taskward_config::Config;
use taskward_hooks::network::Plugins;
use taskward_model::environment::{Node, is_private};
use taskward_model::job::{Signal, matches_pattern};
use taskward_runtime::host::NodeResources;
use taskward_supervisor::layout::Layout;

use super::node;

type Attributes = Vec<(String, Option<String>)>;

fn named<const N: usize>(attributes: [(&str, Option<String>); N]) -> Attributes {
    attributes.map(|(name, value)| (name.to_owned(), value)).into()
}

fn some(value: impl ToString) -> Option<String> {
    Some(value.to_string())
}

fn line_of(path: &str) -> Option<String> {
    some(read_to_string(path).ok()?.trim())
}

pub fn describe(
    id: String,
    config: &Config,
    layout: &Layout,
    resources: &NodeResources,
    plugins: Option<&Plugins>,
) -> Node {
    let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let own = [
        ("unique.id", id),
        ("unique.name", config.name.clone().unwrap_or(hostname)),
        ("datacenter", config.datacenter.clone()),
        ("region", config.region.clone()),
        ("class", config.client.node_class.clone()),
        ("pool", config.client.node_pool.clone()),
    ];
    let own = own.into_iter().map(|(name, value)| (format!("node.{name}"), value));
    let attributes =
        [system(), hardware(resources), storage(layout), agent(config, resources, plugins)].concat();
    let attributes =
        attributes.into_iter().filter_map(|(name, value)| Some((format!("attr.{name}"), value?)));
    let meta = config.client.meta.iter().map(|(key, value)| (format!("meta.{key}"), value.clone()));

    let is_denied = |name: &str| {
        is_private(name) || config.client.env_denylist.iter().any(|denied| matches_pattern(denied, name))
    };
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    Node {
        facts: own.chain(attributes).chain(meta).collect(),
        inherited: variables.filter(|(name, _)| !is_denied(name)).collect(),
    }
}

fn system() -> Attributes {
    let (uname, release) = (rustix::system::uname(), read_to_string("/etc/os-release").unwrap_or_default());
    let os = |key: &str| release.lines().find_map(|line| Some(line.strip_prefix(key)?.trim_matches('"')));
    // Nomad has names of its own for some distributions, and gives Debian's point release.
    let (name, version) = match os("ID=") {
        Some("debian" | "raspbian") => (os("ID="), line_of("/etc/debian_version")),
        Some("rhel") => (Some("redhat"), None),
        Some("amzn") => (Some("amazon"), None),
        Some("ol") => (Some("oracle"), None),
        other => (other, None),
    };
    let is_unified = std::path::Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    let signals = Signal::all().map(|signal| signal.to_string()).chain(["SIGIOT".into()]);
    named([
        ("unique.hostname", some(uname.nodename().to_string_lossy())),
        ("kernel.name", some("linux")),
        ("kernel.version", some(uname.release().to_string_lossy())),
        ("kernel.arch", some(uname.machine().to_string_lossy())),
        ("kernel.landlock", landlock_version().map(|version| format!("v{version}"))),
        ("os.name", name.map(str::to_owned)),
        ("os.version", version.or(os("VERSION_ID=").map(str::to_owned))),
        ("os.cgroups.version", some(if is_unified { 2 } else { 1 })),
        ("os.signals", some(signals.collect::<Vec<_>>().join(","))),
    ])
}

fn landlock_version() -> Option<libc::c_long> {
    const ASK_FOR_VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no memory and creates nothing.
    let version = unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0_usize, ASK_FOR_VERSION)
    };
    (version > 0).then_some(version)
}

fn hardware(NodeResources { total, capacity, .. }: &NodeResources) -> Attributes {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let info = read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model =
        info.lines().find_map(|line| some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
    let numa: Attributes = (0..)
        .map_while(|node| {
            Some((
                format!("numa.node{node}.cores"),
                Some(line_of(&format!("/sys/devices/system/node/node{node}/cpulist"))?),
            ))
        })
        .collect();
    let own = named([
        ("cpu.arch", some(architecture)),
        ("cpu.modelname", model),
        ("cpu.frequency", some(node::mhz_a_core())),
        ("cpu.numcores", some(total.cores)),
        ("cpu.reservablecores", some(capacity.cores)),
        ("cpu.totalcompute", some(total.cpu_mhz)),
        ("cpu.usablecompute", some(capacity.cpu_mhz)),
        ("memory.totalbytes", some(total.memory_mb << 20)),
        ("numa.node.count", some(numa.len().max(1))),
    ]);
    [own, numa].concat()
}

fn storage(layout: &Layout) -> Attributes {
    let (path, mounts) = (layout.allocs(), procfs::mounts().unwrap_or_default());
    let volume = mounts
        .iter()
        .filter(|mount| path.starts_with(&mount.fs_file))
        .max_by_key(|mount| mount.fs_file.len());
    let disk = rustix::fs::statvfs(&path).ok();
    named([
        ("unique.storage.volume", volume.map(|mount| mount.fs_spec.clone())),
        (
            "unique.storage.bytestotal",
            disk.and_then(|disk| some(disk.f_blocks.saturating_mul(disk.f_frsize))),
        ),
    ])
}

fn agent(config: &Config, resources: &NodeResources, plugins: Option<&Plugins>) -> Attributes {
    let address = resources.pool.networks.get("default").and_then(|network| network.address);
    // Only the servers' scheduler needs the plugins' versions, and finding them runs five programs.
    let versions = plugins.filter(|_| config.cluster().is_some()).into_iter().flat_map(Plugins::versions);
    let mut attributes = named([
        ("unique.network.ip-address", address.and_then(some)),
        ("taskward.version", some(env!("CARGO_PKG_VERSION"))),
        ("nomad.version", some(taskward_cluster::NOMAD_VERSION)),
        ("nomad.service_discovery", some(config.client.has_nomad_services)),
        ("unique.advertise.address", config.cluster().and(config.http.reachable_at(address))),
        ("nomad.bridge.hairpin_mode", plugins.and(some(config.client.bridge.hairpin))),
        ("driver.raw_exec", some(1).filter(|_| config.raw_exec.enabled)),
        ("driver.exec", some(1).filter(|_| config.exec.enabled)),
        ("plugins.secrets.nomad.version", some("1.0.0")),
        ("plugins.secrets.vault.version", some("1.0.0")),
    ]);
    attributes.extend(versions.map(|(name, version)| (format!("plugins.cni.version.{name}"), Some(version))));
    attributes
}
