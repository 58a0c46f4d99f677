//! Reads Nomad's JSON into a [`Job`], applying Nomad's defaults and validation rules.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::cursor::Cursor;
use super::support::{check_consul, check_rest, refuse};
use super::{
    Constraint, CsiPlugin, DriverConfig, Finding, Group, Hook, Job, Kind, Logs, Meta, Resources, RestartMode,
    RestartPolicy, Severity, Share, Signal, Task, Volume, artifact, hooks, limits, network, policy, service,
    volume,
};
use crate::ids::{GroupName, JobId, JobKey, Namespace, TaskName};
use crate::time::Span;

/// A task's name must still fit in a file name after it is escaped and given a suffix.
const MAX_TASK_NAME: usize = 200;
const MIN_MEMORY_MB: u32 = 10;

const DEFAULT_DISK_MB: u32 = 300;

/// `check_sizes` is called only for a job that is within the limits on counts.
pub fn new_job(json: &serde_json::Value, check_sizes: fn(&Job, &Cursor<'_>)) -> (Job, Vec<Finding>) {
    let findings = RefCell::default();
    let root = Cursor::root(json, &findings);
    limits::check_counts(&root);
    if findings.borrow().iter().any(|finding| finding.severity == Severity::Unsupported) {
        return (stored_job(&limits::outline(json)), findings.take());
    }
    let job = job(&root);
    check_sizes(&job, &root);
    (job, findings.take())
}

pub fn stored_job(json: &serde_json::Value) -> Job {
    job(&Cursor::root(json, &RefCell::default()))
}

/// What a job's groups share.
struct Shared {
    kind: Kind,
    name: String,
    meta: Meta,
    constraints: Vec<Arc<Constraint>>,
}

fn job(job: &Cursor<'_>) -> Job {
    #[rustfmt::skip]
    check_rest(job, &[
        "ID", "Name", "Namespace", "Type", "Region", "Datacenters", "NodePool", "Meta", "TaskGroups",
        "Constraints", "Update", "Reschedule", "Periodic", "ParameterizedJob",
    ]);

    let id =
        job.at("ID").text().or_else(|| job.at("Name").text()).or_else(|| job.invalid("the job has no ID"));
    let id = id.unwrap_or_default();
    if id.contains(' ') {
        job.at("ID").invalid::<()>("a job's ID cannot contain a space");
    }
    let kind = match job.at("Type").text().as_deref() {
        None | Some("service") => Kind::Service,
        Some("batch") => Kind::Batch,
        Some("system") => Kind::System,
        Some("sysbatch") => Kind::Sysbatch,
        Some(other) => {
            let help = Some("use \"service\", \"batch\", \"system\" or \"sysbatch\"");
            job.at("Type").report(Severity::Invalid, format!("{other:?} is not a type of job"), help);
            Kind::Service
        }
    };

    let shared = Shared {
        kind,
        name: job.at("Name").text().unwrap_or_else(|| id.clone()),
        meta: Meta::default().with(job.at("Meta").text_map()),
        constraints: policy::constraints(job, true),
    };
    let groups = named(job, "TaskGroups", "group", |name, cursor| group(name, cursor, job, &shared));
    Job {
        name: shared.name,
        key: JobKey { namespace: Namespace(text_or(&job.at("Namespace"), "default")), id: JobId(id) },
        kind,
        region: text_or(&job.at("Region"), "global"),
        datacenters: Some(job.at("Datacenters").texts())
            .filter(|list| !list.is_empty())
            .unwrap_or(vec!["*".into()]),
        node_pool: text_or(&job.at("NodePool"), "default"),
        periodic: policy::periodic(&job.at("Periodic"), kind),
        parameters: policy::parameters(&job.at("ParameterizedJob"), kind),
        groups,
    }
}

fn text_or(field: &Cursor<'_>, default: &str) -> String {
    field.text().unwrap_or_else(|| default.to_owned())
}

/// Reads a list that must have at least one member, each with a name of its own.
fn named<T>(parent: &Cursor<'_>, key: &str, what: &str, read: impl Fn(String, &Cursor<'_>) -> T) -> Vec<T> {
    let items = parent.at(key).items();
    if items.is_empty() {
        parent.report(
            Severity::Invalid,
            format!("this has no {what}"),
            Some(&format!("add a `{what}` block")),
        );
    }
    let mut names = BTreeSet::new();
    let read_one = |item: &Cursor<'_>| {
        let name = item.at("Name").text().or_else(|| item.invalid(format!("this {what} has no name")));
        let name = name.unwrap_or_default();
        if !names.insert(name.clone()) {
            item.invalid::<()>(format!("there is already a {what} named {name:?}"));
        }
        read(name, item)
    };
    items.iter().map(read_one).collect()
}

fn group(name: String, group: &Cursor<'_>, job: &Cursor<'_>, shared: &Shared) -> Group {
    let kind = shared.kind;
    #[rustfmt::skip]
    check_rest(group, &[
        "Name", "Count", "Meta", "Networks", "RestartPolicy", "Tasks", "Constraints", "Update",
        "ReschedulePolicy", "ShutdownDelay", "EphemeralDisk", "Volumes", "Services", "Consul", "MaxRunDuration",
    ]);
    check_consul(group);
    let most = if matches!(kind, Kind::System | Kind::Sysbatch) { 1 } else { u32::MAX };
    let count = group.at("Count").number(&format!("the count of a {} job's group", kind.as_str()), 0..=most);

    let (attempts, minutes) = if kind.runs_to_completion() { (3, 24 * 60) } else { (2, 30) };
    let (interval, delay) = (Duration::from_mins(minutes), Duration::from_secs(15));
    let default =
        RestartPolicy { attempts, interval, delay, mode: RestartMode::Fail, renders_templates: false };
    let restart = restart_policy(&group.at("RestartPolicy"), default);
    check_restart_policy(&group.at("RestartPolicy"), restart);

    let meta = shared.meta.with(group.at("Meta").text_map());
    let volumes = volume::volumes(&group.at("Volumes"));
    let (network, ports) = network::read(group);
    let tasks = named(group, "Tasks", "task", |name, cursor| {
        (task_name(name, cursor), Arc::new(task(cursor, restart, &meta, &volumes)))
    });
    for (cursor, (name, task)) in group.at("Tasks").items().iter().zip(&tasks) {
        match &task.driver {
            DriverConfig::Docker(docker) => {
                docker.settings.check_ports(&cursor.at("Config"), name, network.mode, &ports)
            }
            DriverConfig::Qemu(qemu) => qemu.check(cursor, task.resources.memory_mb, &ports),
            _ => {}
        }
    }
    if tasks.iter().filter(|(_, task)| task.leader).count() > 1 {
        group.invalid::<()>("only one task of a group can be its leader");
    }
    let disk = group.at("EphemeralDisk");
    check_rest(&disk, &["Sticky", "Migrate", "SizeMB"]);
    let disk_mb =
        disk.at("SizeMB").number("the size of `ephemeral_disk`", 0..=u32::MAX).filter(|&size| size > 0);
    let own = [group.clone()]
        .into_iter()
        .chain(group.at("Tasks").items())
        .flat_map(|owner| policy::constraints(&owner, false));
    Group {
        name: GroupName(name),
        count: count.unwrap_or(1),
        constraints: shared.constraints.iter().cloned().chain(own).collect(),
        update: policy::update([job.at("Update"), group.at("Update")], kind),
        reschedule: policy::reschedule([job.at("Reschedule"), group.at("ReschedulePolicy")], kind),
        shutdown_delay: group.at("ShutdownDelay").duration("shutdown_delay").unwrap_or_default(),
        sticky: disk.at("Sticky").is_set() || disk.at("Migrate").is_set(),
        migrates: disk.at("Migrate").is_set(),
        disk_mb: disk_mb.unwrap_or(DEFAULT_DISK_MB),
        max_run_duration: max_run_duration(&group.at("MaxRunDuration"), kind),
        meta,
        is_stand_in: false,
        services: service::read(group, &shared.name, &ports),
        network,
        ports,
        volumes,
        tasks: tasks.into_iter().collect(),
    }
}

fn restart_policy(block: &Cursor<'_>, outer: RestartPolicy) -> RestartPolicy {
    if !block.is_set() {
        return outer;
    }
    check_rest(block, &["Attempts", "Interval", "Delay", "Mode", "RenderTemplates"]);
    let mode = block.at("Mode").text().and_then(|mode| match &*mode {
        "fail" => Some(RestartMode::Fail),
        "delay" => Some(RestartMode::Delay),
        _ => {
            block.at("Mode").invalid(format!("the restart mode must be \"fail\" or \"delay\", not {mode:?}"))
        }
    });
    RestartPolicy {
        attempts: block.at("Attempts").number("attempts", 0..=u32::MAX).unwrap_or(outer.attempts),
        interval: block.at("Interval").duration("interval").unwrap_or(outer.interval),
        delay: block.at("Delay").duration("delay").unwrap_or(outer.delay),
        mode: mode.unwrap_or(outer.mode),
        renders_templates: block.at("RenderTemplates").value.as_bool().unwrap_or(outer.renders_templates),
    }
}

/// As in Nomad, only a group's policy has to meet these rules.
fn check_restart_policy(
    block: &Cursor<'_>,
    RestartPolicy { attempts, interval, delay, mode, .. }: RestartPolicy,
) {
    let invalid = |message: String, help| block.report(Severity::Invalid, message, Some(help));
    if attempts == 0 && mode == RestartMode::Delay {
        invalid(
            "no attempts with mode \"delay\" is ambiguous".into(),
            "use mode \"fail\", or allow an attempt",
        );
    } else if interval < Duration::from_secs(5) {
        invalid(format!("a restart interval of {} is too short", Span(interval)), "use 5s or more");
    } else if delay.saturating_mul(attempts) > interval {
        let message = format!("{attempts} restarts {} apart do not fit in {}", Span(delay), Span(interval));
        invalid(message, "raise `interval`, or lower `attempts` or `delay`");
    }
}

fn max_run_duration(field: &Cursor<'_>, kind: Kind) -> Option<Duration> {
    match field.duration("max_run_duration")? {
        Duration::ZERO => field.invalid("`max_run_duration` must be above zero"),
        _ if !kind.runs_to_completion() => {
            field.invalid("only a batch or sysbatch job can have `max_run_duration`")
        }
        limit => Some(limit),
    }
}

fn action(block: &Cursor<'_>) -> Option<(String, Vec<String>)> {
    check_rest(block, &["Name", "Command", "Args"]);
    let command = block.at("Command").text().or_else(|| block.invalid("an action needs a `command`"))?;
    Some((block.at("Name").text()?, [command].into_iter().chain(block.at("Args").texts()).collect()))
}

fn kill_timeout(field: &Cursor<'_>) -> Duration {
    let timeout = field.duration("kill_timeout").unwrap_or(Duration::from_secs(5));
    if (Duration::from_nanos(1)..Duration::from_millis(1)).contains(&timeout) {
        let nanos = timeout.as_nanos();
        let message =
            format!("a `kill_timeout` of {nanos} is {nanos} nanoseconds, so the task is killed at once");
        field.report(Severity::Warning, message, Some(&format!("for seconds, write \"{nanos}s\"")));
    }
    timeout
}

fn task_name(name: String, task: &Cursor<'_>) -> TaskName {
    let escaped_length: usize =
        name.bytes().map(|byte| if byte == b'%' || byte.is_ascii_control() { 3 } else { 1 }).sum();
    if name.contains(['/', '\\']) {
        task.invalid::<()>("a task's name cannot contain a slash");
    } else if name == "alloc" {
        task.invalid::<()>("a task cannot be named \"alloc\", which is the shared directory's name");
    } else if escaped_length > MAX_TASK_NAME {
        refuse(task, &format!("a task name of more than {MAX_TASK_NAME} bytes"));
    }
    TaskName(name)
}

fn task(task: &Cursor<'_>, restart: RestartPolicy, meta: &Meta, volumes: &BTreeMap<String, Volume>) -> Task {
    #[rustfmt::skip]
    check_rest(task, &[
        "Name", "Driver", "Config", "User", "Env", "Meta", "Resources", "RestartPolicy", "KillSignal",
        "KillTimeout", "LogConfig", "Identity", "Constraints", "Lifecycle", "Leader", "ShutdownDelay",
        "DispatchPayload", "VolumeMounts", "Artifacts", "Templates", "Vault", "Identities", "Services", "Consul",
        "Secrets", "Actions",
        "CSIPluginConfig",
    ]);
    check_consul(task);

    let driver = DriverConfig::read(task);
    let kill_signal = task.at("KillSignal").text().and_then(|name| {
        Signal::named(&name)
            .or_else(|| task.at("KillSignal").invalid(format!("{name:?} is not a signal like \"SIGTERM\"")))
    });
    let env = task.at("Env").text_map();
    for name in env.keys().filter(|name| name.is_empty() || name.contains(['=', '\0'])) {
        task.at("Env")
            .at(name)
            .invalid::<()>(format!("{name:?} cannot be the name of an environment variable"));
    }

    let (hook, sidecar) = lifecycle(&task.at("Lifecycle"));
    let file = task.at("DispatchPayload").at("File");
    if file.text().is_some_and(|file| file.split('/').any(|part| matches!(part, "" | ".."))) {
        file.invalid::<()>("the payload's file must lie beneath the task's `local` directory");
    }

    let default_signal = match driver {
        DriverConfig::Docker(_) | DriverConfig::Other { .. } => Signal::TERM,
        _ => Signal::INT,
    };
    Task {
        mounts: volume::mounts(&task.at("VolumeMounts"), &driver, volumes),
        csi_plugin: CsiPlugin::read(&task.at("CSIPluginConfig"), &driver).map(Box::new),
        artifacts: task.at("Artifacts").items().iter().map(artifact::read).collect(),
        templates: hooks::templates(&task.at("Templates")),
        secrets: hooks::secrets(task),
        actions: task.at("Actions").items().iter().filter_map(action).collect(),
        vault: hooks::vault(&task.at("Vault")),
        identities: hooks::identities(task),
        has_consul_identity: hooks::has_consul_identity(task),
        driver,
        hook,
        sidecar,
        leader: task.at("Leader").is_set(),
        shutdown_delay: task.at("ShutdownDelay").duration("shutdown_delay").unwrap_or_default(),
        payload_file: file.text(),
        user: task.at("User").text(),
        env,
        meta: meta.with(task.at("Meta").text_map()),
        resources: resources(&task.at("Resources")),
        restart: restart_policy(&task.at("RestartPolicy"), restart),
        kill_signal: kill_signal.unwrap_or(default_signal),
        names_kill_signal: kill_signal.is_some(),
        kill_timeout: kill_timeout(&task.at("KillTimeout")),
        logs: logs(&task.at("LogConfig")),
    }
}

fn lifecycle(block: &Cursor<'_>) -> (Hook, bool) {
    let sidecar = block.at("Sidecar").is_set();
    match block.at("Hook").text().as_deref() {
        _ if !block.is_set() => (Hook::Main, false),
        Some("prestart") => (Hook::Prestart, sidecar),
        Some("poststart") => (Hook::Poststart, sidecar),
        // A poststop task cannot be a sidecar, since no task is left for it to run beside.
        Some("poststop") => (Hook::Poststop, false),
        _ => block
            .invalid("`hook` must be \"prestart\", \"poststart\" or \"poststop\"")
            .unwrap_or((Hook::Main, false)),
    }
}

fn resources(block: &Cursor<'_>) -> Resources {
    check_rest(block, &["CPU", "Cores", "MemoryMB", "MemoryMaxMB", "SecretsMB", "Networks"]);
    if block.at("CPU").is_set() && block.at("Cores").is_set() {
        block.invalid::<()>("a task asks for `cpu` or for `cores`, not both");
    }
    let positive = |key, name| block.at(key).number(name, 0..=u32::MAX).filter(|&amount| amount > 0);
    let resources = Resources {
        cores: block.at("Cores").number("cores", 0..=u16::MAX).unwrap_or(0),
        cpu_mhz: positive("CPU", "cpu").unwrap_or(100),
        memory_mb: positive("MemoryMB", "memory").unwrap_or(300),
        memory_max_mb: block
            .at("MemoryMaxMB")
            .number("memory_max", -1..=i64::from(u32::MAX))
            .filter(|&mb| mb != 0),
        secrets_mb: positive("SecretsMB", "secrets").unwrap_or(1),
        declared: Share {
            cpu_mhz: positive("CPU", "cpu").map_or(0, u64::from),
            memory_mb: positive("MemoryMB", "memory").map_or(0, u64::from),
            cores: block.at("Cores").number("cores", 0..=u16::MAX).map_or(0, u64::from),
        },
    };
    if resources.memory_mb < MIN_MEMORY_MB {
        block.at("MemoryMB").invalid::<()>(format!("`memory` must be at least {MIN_MEMORY_MB}"));
    } else if resources.memory_max_mb.is_some_and(|most| (0..resources.memory_mb.into()).contains(&most)) {
        block.at("MemoryMaxMB").invalid::<()>("`memory_max` cannot be below `memory`");
    }
    resources
}

fn logs(block: &Cursor<'_>) -> Option<Logs> {
    check_rest(block, &["MaxFiles", "MaxFileSizeMB", "Enabled", "Disabled"]);
    let logs = Logs {
        max_files: block.at("MaxFiles").number("max_files", 1..=u32::MAX).unwrap_or(10),
        max_file_mb: block.at("MaxFileSizeMB").number("max_file_size", 1..=u32::MAX).unwrap_or(10),
    };
    // Nomad stopped reading `enabled`, and its exports may give `false` for logs that are on.
    (!block.at("Disabled").is_set()).then_some(logs)
}
