//! Builds the request that creates a task's container. This blocks on the allocation's directory.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde_json::{Value, json};
use taskward_model::job::docker::{Pairs, Settings};
use taskward_model::job::{Capabilities, Dns, matches_pattern};
use taskward_runtime::error::Result;
use taskward_runtime::staging::Names;
use taskward_sys::On;

use crate::{DockerTask, Error, mounts, policy};

pub struct Body {
    pub json: Value,
    /// If the container must join an anchor's network, the hostname to give that anchor.
    pub anchor: Option<String>,
}

/// If `nests` is set, the container's cgroup goes beneath the run's. An Engine that leaves cgroups to systemd allows
/// only a slice as the parent, and chooses its own.
pub fn make(context: &DockerTask, settings: &Settings, address: Option<IpAddr>, nests: bool) -> Result<Body> {
    let (host, joins) = (&context.host, settings.joins(context.network_mode()));
    let names = names(context, settings, address);
    let mounts = mounts::make(context, settings, &names)?;
    let capabilities = policy::capabilities(&host.config, settings)?;
    let listed = |set: Capabilities| set.names().collect::<Vec<_>>();
    let devices = settings.devices.iter().map(|it| json!({"PathOnHost": it.host_path, "PathInContainer": it.container_path, "CgroupPermissions": it.permissions}));
    let mode = |kind| settings.namespaces.get(kind);
    let cgroup = host.controllers.path_of(&host.cgroup(context.alloc.state.id, &context.name, context.run));

    let mut json = json!({
        "Image": settings.image.to_string(),
        "User": context.task.user,
        "WorkingDir": settings.work_dir,
        "Tty": settings.tty,
        "OpenStdin": settings.interactive,
        "Labels": labels(context, settings),
        "Healthcheck": settings.disables_healthchecks.then(|| json!({"Test": ["NONE"]})),
        "HostConfig": {
            "CgroupParent": nests.then_some(cgroup),
            "Binds": mounts.binds,
            "Mounts": mounts.mounts,
            "VolumeDriver": settings.volume_driver,
            "Devices": devices.collect::<Vec<_>>(),
            "ReadonlyRootfs": settings.readonly_rootfs,
            "StorageOpt": settings.storage_opt,
            "LogConfig": log_config(context, settings),
            "Init": settings.init.then_some(true),
            "Runtime": settings.runtime,
            "Privileged": settings.privileged,
            "CapAdd": listed(capabilities.without(Capabilities::DOCKER)),
            "CapDrop": listed(Capabilities::DOCKER.without(capabilities)),
            "GroupAdd": settings.group_add,
            "SecurityOpt": settings.security_opt.iter().map(|option| security_option(option)).collect::<Result<Vec<_>>>()?,
            "Sysctls": settings.sysctl,
            "PidMode": mode("pid"),
            "IpcMode": mode("ipc"),
            "UTSMode": mode("uts"),
            "UsernsMode": mode("userns"),
            "CgroupnsMode": settings.cgroupns,
        },
    });
    merge(&mut json["HostConfig"], resources(context, settings)?);
    if !joins {
        network(context, settings, &names, &mut json);
    }
    Ok(Body { json, anchor: joins.then_some(names.hostname) })
}

fn merge(into: &mut Value, from: Value) {
    if let (Value::Object(into), Value::Object(from)) = (into, from) {
        into.extend(from);
    }
}

/// The task's hosts and DNS settings. The Engine writes those files only for a container with its own network.
fn names(context: &DockerTask, settings: &Settings, address: Option<IpAddr>) -> Names {
    let mut names = Names::of_group(context, address);
    if !settings.joins(context.network_mode()) {
        return Names {
            hosts: None,
            is_isolated: names.dns.is_some() && settings.network_mode.as_deref() != Some("host"),
            ..names
        };
    }
    names.dns = names.dns.or(Some(settings.dns.clone()).filter(|dns| *dns != Dns::default()));
    let extra = settings.extra_hosts.iter().filter_map(|entry| entry.split_once(':'));
    let own = address.zip(settings.hostname.clone()).map(|(address, name)| (address.to_string(), name));
    names
        .hosts
        .get_or_insert_default()
        .extend(extra.map(|(name, address)| (address.into(), name.into())).chain(own));
    Names { hostname: settings.hostname.clone().unwrap_or(names.hostname), ..names }
}

fn network(context: &DockerTask, settings: &Settings, names: &Names, json: &mut Value) {
    let mut published: BTreeMap<String, Vec<Value>> = BTreeMap::new();
    for (request, port) in context
        .alloc
        .ports()
        .filter(|(request, _)| settings.publishes(context.network_mode(), request, &context.name))
    {
        let mapped = request.task.as_ref().and_then(|_| settings.port_map.get(&request.label).copied());
        let to = mapped.or(request.to).unwrap_or(port.address.port());
        for protocol in ["tcp", "udp"] {
            let binding = json!({"HostIp": port.address.ip(), "HostPort": port.address.port().to_string()});
            published.entry(format!("{to}/{protocol}")).or_default().push(binding);
        }
    }
    let mode = settings.network_mode.as_deref().unwrap_or("default");
    let is_addressed = settings.ipv4_address.is_some() || settings.ipv6_address.is_some();
    let endpoint = json!({
        "Aliases": settings.network_aliases,
        "MacAddress": settings.mac_address,
        "IPAMConfig": is_addressed.then(|| json!({"IPv4Address": settings.ipv4_address, "IPv6Address": settings.ipv6_address})),
    });
    let has_endpoint = is_addressed || settings.mac_address.is_some() || !settings.network_aliases.is_empty();
    merge(
        json,
        json!({
            "Hostname": settings.hostname,
            "ExposedPorts": published.keys().map(|port| (port, json!({}))).collect::<BTreeMap<_, _>>(),
            // Engines before 25 read it only here, and those from 29 only in the endpoint.
            "MacAddress": settings.mac_address,
            "NetworkingConfig": has_endpoint.then(|| json!({"EndpointsConfig": {mode: endpoint}})),
        }),
    );
    // The group's `dns` takes precedence, as in Nomad.
    let dns = if names.dns.is_some() { &Dns::default() } else { &settings.dns };
    merge(
        &mut json["HostConfig"],
        json!({
            "NetworkMode": mode, "PortBindings": published, "ExtraHosts": settings.extra_hosts,
            "Dns": dns.servers, "DnsSearch": dns.searches, "DnsOptions": dns.options,
        }),
    );
}

fn resources(context: &DockerTask, settings: &Settings) -> Result<Value> {
    let (limits, asked) =
        (context.limits(settings.pids_limit), u64::from(context.task.resources.memory_mb) << 20);
    let (memory, reserved) =
        match (limits.memory_max, settings.memory_hard_limit_mb.map(|mb| u64::from(mb) << 20)) {
            (Some(most), Some(hard)) if hard < asked && most == asked => {
                return Err(Error::Fatal("`memory_hard_limit` is below the task's `memory`".into()).into());
            }
            (Some(most), Some(hard)) => (Some(most.max(hard)), Some(asked)),
            (None, Some(hard)) => (Some(hard.max(asked)), Some(asked)),
            (most, None) => (most, limits.memory_reserved),
        };
    // The kernel's minimum CPU quota is one millisecond.
    let quota = |period: u32| {
        (limits.cpu_shares * u64::from(period) / context.host.node().mhz_a_core().max(1)).max(1000)
    };
    let ulimits =
        settings.ulimits.iter().map(|(name, (soft, hard))| json!({"Name": name, "Soft": soft, "Hard": hard}));
    Ok(json!({
        "Memory": memory, "MemorySwap": memory, "MemoryReservation": reserved,
        "CpuShares": limits.cpu_shares.clamp(2, 262_144), "CpusetCpus": limits.cpus.as_ref().or(settings.cpuset_cpus.as_ref()),
        "CpuPeriod": settings.cpu_period, "CpuQuota": settings.cpu_period.map(quota),
        "PidsLimit": limits.pids, "ShmSize": settings.shm_size, "Ulimits": ulimits.collect::<Vec<_>>(),
        "OomScoreAdj": settings.oom_score_adj.map(i64::from).or(context.host.config.docker.oom_score_adj.map(i64::from)),
    }))
}

/// Our labels are added last, so that a job cannot override them to pose as another job.
fn labels(context: &DockerTask, settings: &Settings) -> Pairs {
    let (state, job, node) = (&context.alloc.state, &context.alloc.job, context.host.node());
    let extra = [
        ("job_name", Some(job.job.name.clone())),
        ("job_id", Some(state.job.id.to_string())),
        ("parent_job_id", job.parent.as_ref().map(ToString::to_string)),
        ("task_group_name", Some(state.group.to_string())),
        ("task_name", Some(context.name.to_string())),
        ("namespace", Some(state.job.namespace.to_string())),
        ("node_name", Some(node.fact("node.unique.name"))),
        ("node_id", Some(node.fact("node.unique.id"))),
    ];
    let is_wanted =
        |name| context.host.config.docker.extra_labels.iter().any(|pattern| matches_pattern(pattern, name));
    let nomads = extra
        .into_iter()
        .filter(|(name, _)| is_wanted(name))
        .chain([("alloc_id", Some(state.id.to_string()))]);
    let nomads = nomads.filter_map(|(name, value)| Some((format!("com.hashicorp.nomad.{name}"), value?)));
    settings
        .labels
        .clone()
        .into_iter()
        .chain(nomads)
        .chain(context.docker.engine.labels(&context.id(), false))
        .collect()
}

/// The default is Nomad's. Our own files do not depend on the Engine's log.
fn log_config(context: &DockerTask, settings: &Settings) -> Value {
    match settings.logging.as_ref().or(context.host.config.docker.logging.as_ref()) {
        Some(logging) => json!({"Type": logging.driver, "Config": logging.options}),
        None => json!({"Type": "json-file", "Config": {"max-file": "2", "max-size": "2m"}}),
    }
}

/// The Engine takes a seccomp profile's contents, and a job names its file.
fn security_option(option: &str) -> Result<String> {
    match option.split_once(['=', ':']) {
        Some(("seccomp", path)) if path != "unconfined" => {
            let profile = regular_file(path).and_then(|file| {
                serde_json::from_reader::<_, Value>(std::io::Read::take(file, 1 << 20))
                    .map_err(|_| std::io::Error::other("it is not JSON"))
            });
            Ok(format!("seccomp={}", profile.on("read the seccomp profile", path)?))
        }
        _ => Ok(option.into()),
    }
}

/// Opens only a regular file: opening a FIFO would block for ever, and opening a device may have side effects.
fn regular_file(path: &str) -> std::io::Result<std::fs::File> {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::OpenOptionsExt;
    let open = |path: &str, flags| std::fs::File::options().read(true).custom_flags(flags).open(path);
    let handle = open(path, libc::O_PATH)?;
    if !handle.metadata()?.is_file() {
        return Err(std::io::Error::other("it is not a regular file"));
    }
    open(&format!("/proc/self/fd/{}", handle.as_raw_fd()), libc::O_NONBLOCK)
}
