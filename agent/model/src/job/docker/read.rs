//! Reads a `docker` task's `config` into its [`Settings`].

use std::fmt::Display;
use std::ops::RangeInclusive;

use super::{Auth, Bind, Device, Image, Logging, Mount, MountKind, Pairs, Settings};
use crate::duration;
use crate::job::cursor::Cursor;
use crate::job::support::refuse;
use crate::job::{CapabilityChange, Dns, Severity};

#[rustfmt::skip]
const KEYS: &[&str] = &[
    "image", "auth", "auth_soft_fail", "force_pull", "image_pull_timeout", "entrypoint", "command", "args",
    "work_dir", "init", "tty", "interactive", "labels", "logging", "healthchecks", "network_mode", "ports",
    "port_map", "hostname", "dns_servers", "dns_search_domains", "dns_options", "extra_hosts", "network_aliases",
    "mac_address", "ipv4_address", "ipv6_address", "volumes", "volume_driver", "mount", "mounts", "devices",
    "readonly_rootfs", "storage_opt", "privileged", "cap_add", "cap_drop", "group_add", "security_opt", "runtime",
    "pid_mode", "ipc_mode", "uts_mode", "userns_mode", "cgroupns", "sysctl", "cpu_hard_limit", "cpu_cfs_period",
    "memory_hard_limit", "pids_limit", "oom_score_adj", "shm_size", "ulimit", "load", "cpuset_cpus",
];
const REFUSED: [&str; 2] = ["isolation", "advertise_ipv6_address"];
/// This option is ignored: a start never collides with an earlier container, so there is nothing to retry.
const NEEDLESS: &str = "container_exists_attempts";

#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    /// A value that holds a reference is not validated yet.
    AsWritten,
    Expanded,
}

impl Pass {
    fn parse<T>(self, field: &Cursor<'_>, form: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let text = field.text()?;
        let is_judged = self == Self::Expanded || !field.is_deferred();
        parse(&text).or_else(|| is_judged.then(|| field.invalid(format!("{text:?} is not {form}")))?)
    }

    /// Reads a number. Zero counts as unset.
    fn number<T: TryFrom<i64> + PartialOrd + Display>(
        self,
        field: &Cursor<'_>,
        range: RangeInclusive<T>,
    ) -> Option<T> {
        let is_judged = field.is_set() && (self == Self::Expanded || !field.is_deferred());
        is_judged.then(|| field.number("this", range))?
    }
}

pub fn settings(config: &Cursor<'_>, pass: Pass) -> Settings {
    config.check_keys("docker", &[KEYS, &REFUSED, &[NEEDLESS]].concat());
    for key in REFUSED.into_iter().filter(|key| config.at(key).is_set()) {
        refuse(&config.at(key), &format!("docker's `{key}`"));
    }
    if config.at(NEEDLESS).is_set() {
        config.at(NEEDLESS).report(Severity::Warning, format!("`{NEEDLESS}` has no effect"), None);
    }
    if !config.at("image").is_set() {
        config.invalid::<()>("docker needs an `image`");
    }
    let (text, flag) = (|key: &str| config.at(key).text(), |key: &str| config.at(key).flag());
    let list =
        |key: &str| config.at(key).texts().into_iter().filter(|item| !item.is_empty()).collect::<Vec<_>>();
    if text("command").is_some_and(|command| command.trim() != command) {
        config.at("command").invalid::<()>("`command` must not start or end with a space");
    }
    if text("volume_driver").is_none() {
        items(&config.at("volumes")).iter().for_each(warn_of_named_volume);
    }
    let ulimit = |(name, value): (String, Cursor<'_>)| {
        Some((name, pass.parse(&value, "a limit such as \"1024\" or \"1024:4096\"", ulimit)?))
    };
    let mounts = [config.at("mount").blocks(), config.at("mounts").blocks()].concat();
    let namespace = |kind| Some((kind, text(&format!("{kind}_mode"))?));

    Settings {
        image: pass.parse(&config.at("image"), "the name of an image", Image::parse).unwrap_or_default(),
        auth: block(config, "auth", &["username", "password", "email", "server_address"])
            .and_then(|block| auth(&block)),
        auth_soft_fail: flag("auth_soft_fail"),
        force_pull: flag("force_pull"),
        image_pull_timeout: pass
            .parse(&config.at("image_pull_timeout"), "a duration such as \"10m\"", duration::parse)
            .filter(|timeout| !timeout.is_zero()),

        load: text("load"),
        entrypoint: Some(config.at("entrypoint")).filter(|it| !it.value.is_null()).map(|it| it.texts()),
        command: text("command").into_iter().chain(config.at("args").texts()).collect(),
        work_dir: text("work_dir"),
        init: flag("init"),
        tty: flag("tty"),
        interactive: flag("interactive"),
        labels: pairs(&config.at("labels")),
        logging: block(config, "logging", &["type", "driver", "config"])
            .map(|block| Logging {
                driver: block.at("type").text().or(block.at("driver").text()),
                options: pairs(&block.at("config")),
            })
            .filter(|logging| *logging != Logging::default()),
        disables_healthchecks: block(config, "healthchecks", &["disable"])
            .is_some_and(|block| block.at("disable").flag()),

        network_mode: text("network_mode"),
        ports: list("ports"),
        port_map: config
            .at("port_map")
            .entries()
            .into_iter()
            .filter_map(|(label, to)| Some((label, pass.number(&to, 1..=u16::MAX)?)))
            .collect(),
        hostname: text("hostname"),
        dns: Dns {
            servers: list("dns_servers"),
            searches: list("dns_search_domains"),
            options: list("dns_options"),
        },
        extra_hosts: list("extra_hosts"),
        network_aliases: list("network_aliases"),
        mac_address: text("mac_address"),
        ipv4_address: text("ipv4_address"),
        ipv6_address: text("ipv6_address"),

        volumes: items(&config.at("volumes"))
            .iter()
            .filter_map(|item| pass.parse(item, "of the form \"source:/target[:options]\"", bind))
            .collect(),
        volume_driver: text("volume_driver"),
        mounts: mounts.iter().filter_map(|block| mount(block, pass)).collect(),
        devices: config.at("devices").blocks().iter().filter_map(device).collect(),
        readonly_rootfs: flag("readonly_rootfs"),
        storage_opt: pairs(&config.at("storage_opt")),

        privileged: flag("privileged"),
        capabilities: CapabilityChange::read(config),
        group_add: list("group_add"),
        security_opt: list("security_opt"),
        runtime: text("runtime"),
        namespaces: ["pid", "ipc", "uts", "userns"].into_iter().filter_map(namespace).collect(),
        cgroupns: pass.parse(&config.at("cgroupns"), "\"private\" or \"host\"", |mode| {
            matches!(mode, "private" | "host").then(|| mode.to_owned())
        }),
        sysctl: pairs(&config.at("sysctl")),

        cpu_period: flag("cpu_hard_limit")
            .then(|| pass.number(&config.at("cpu_cfs_period"), 1000..=1_000_000).unwrap_or(100_000)),
        cpuset_cpus: pass.parse(&config.at("cpuset_cpus"), "a list of CPUs such as \"0,2-3\"", |list| {
            list.split([',', '-']).all(|cpu| cpu.parse::<u16>().is_ok()).then(|| list.to_owned())
        }),
        memory_hard_limit_mb: pass.number(&config.at("memory_hard_limit"), 1..=u32::MAX),
        pids_limit: pass.number(&config.at("pids_limit"), 1..=1 << 22),
        oom_score_adj: pass.number(&config.at("oom_score_adj"), 0..=1000),
        shm_size: pass.number(&config.at("shm_size"), 1..=i64::MAX),
        ulimits: config.at("ulimit").entries().into_iter().filter_map(ulimit).collect(),
    }
}

/// A cursor for each string in a list.
fn items<'a>(list: &Cursor<'a>) -> Vec<Cursor<'a>> {
    if list.texts().is_empty() { Vec::new() } else { list.items() }
}

/// Reads a block that may appear at most once.
fn block<'a>(parent: &Cursor<'a>, key: &str, known: &[&str]) -> Option<Cursor<'a>> {
    let mut blocks = parent.at(key).blocks().into_iter();
    let first = blocks.next().inspect(|block| block.check_keys(&format!("`{key}`"), known));
    blocks.next().inspect(|second| _ = second.invalid::<()>(format!("there can be only one `{key}` block")));
    first
}

fn pairs(field: &Cursor<'_>) -> Pairs {
    field.entries().into_iter().map(|(key, value)| (key, value.scalar().unwrap_or_default())).collect()
}

fn auth(block: &Cursor<'_>) -> Option<Auth> {
    let [username, password, server_address] =
        ["username", "password", "server_address"].map(|key| block.at(key).text());
    (username.is_some() || password.is_some()).then_some(Auth { username, password, server_address })
}

fn ulimit(text: &str) -> Option<(i64, i64)> {
    let (soft, hard) = text.split_once(':').unwrap_or((text, text));
    Some((soft.parse().ok()?, hard.parse().ok()?))
}

fn bind(text: &str) -> Option<Bind> {
    let (source, target, options) = match text.split(':').collect::<Vec<_>>()[..] {
        [source, target] => (source, target, ""),
        [source, target, options] => (source, target, options),
        _ => return None,
    };
    let options = options.split(',').filter(|option| !option.is_empty()).map(str::to_owned).collect();
    (!source.is_empty() && !target.is_empty()).then(|| Bind {
        source: source.into(),
        target: target.into(),
        options,
    })
}

/// To Docker a bare name is a volume that lasts. To Nomad it is a folder that goes with the allocation.
fn warn_of_named_volume(item: &Cursor<'_>) {
    let is_name = |source: &str| {
        !source.contains(['/', '$', '.']) && !["alloc", "local", "secrets", "tmp"].contains(&source)
    };
    if let Some(Bind { source, target, .. }) =
        item.text().as_deref().and_then(bind).filter(|it| is_name(&it.source))
    {
        item.report(
            Severity::Warning,
            format!("{source:?} is a folder of the allocation and not a Docker volume, so an update empties it"),
            Some(&format!("for a volume that lasts, write `mount {{ type = \"volume\", source = {source:?}, target = {target:?} }}` with a line for each setting")),
        );
    }
}

fn mount(mount: &Cursor<'_>, pass: Pass) -> Option<Mount> {
    mount.check_keys(
        "a mount",
        &["type", "target", "source", "readonly", "bind_options", "tmpfs_options", "volume_options"],
    );
    let source = mount.at("source").text();
    let kind = match mount.at("type").text().as_deref() {
        Some("bind") => MountKind::Bind {
            source: source.or_else(|| mount.invalid("this mount has no `source`"))?,
            propagation: block(mount, "bind_options", &["propagation"])
                .and_then(|options| options.at("propagation").text()),
        },
        Some("tmpfs") => {
            let options = block(mount, "tmpfs_options", &["size", "mode"]);
            let number = |key| pass.number(&options.as_ref()?.at(key), 1..=i64::MAX);
            MountKind::Tmpfs { bytes: number("size"), mode: number("mode") }
        }
        None | Some("volume") => {
            let options = block(mount, "volume_options", &["no_copy", "labels", "driver_config"]);
            let driver =
                options.as_ref().and_then(|options| block(options, "driver_config", &["name", "options"]));
            MountKind::Volume {
                name: source,
                no_copy: options.as_ref().is_some_and(|options| options.at("no_copy").flag()),
                labels: options.map(|options| pairs(&options.at("labels"))).unwrap_or_default(),
                driver: driver.as_ref().and_then(|driver| driver.at("name").text()),
                options: driver.map(|driver| pairs(&driver.at("options"))).unwrap_or_default(),
            }
        }
        Some(_) => return pass.parse(&mount.at("type"), "\"bind\", \"volume\" or \"tmpfs\"", |_| None),
    };
    let target = mount.at("target").text().or_else(|| mount.invalid("this mount has no `target`"))?;
    Some(Mount { target, read_only: mount.at("readonly").flag(), kind })
}

fn device(device: &Cursor<'_>) -> Option<Device> {
    device.check_keys("a device", &["host_path", "container_path", "cgroup_permissions"]);
    let host_path =
        device.at("host_path").text().or_else(|| device.invalid("this device has no `host_path`"))?;
    let permissions = device.at("cgroup_permissions").text().unwrap_or_else(|| "rwm".into());
    if !permissions.chars().all(|letter| "rwm".contains(letter)) {
        device.at("cgroup_permissions").invalid::<()>("`cgroup_permissions` takes the letters r, w and m");
    }
    Some(Device {
        container_path: device.at("container_path").text().unwrap_or_else(|| host_path.clone()),
        host_path,
        permissions,
    })
}
