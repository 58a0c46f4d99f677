//! Converts an allocation as the servers send it to one that the reconciler runs.
//!
//! The job is cut down to the allocation's group, less what the servers have already acted on. The rest is read as any
//! job is, so unsupported features are refused by name here too.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use taskward_model::cores::Cores;
use taskward_model::ids::{DeploymentId, GroupName, JobId, TaskName};
use taskward_model::job::{Job, Kind, Severity, limits};
use taskward_model::lifecycle::{Assignment, HealthRule};
use taskward_model::ports::{Port, PortKind};
use taskward_nomad::messages::allocs::Allocation;
use taskward_reconciler::store::Origin;
use taskward_reconciler::{Assigned, ServerStatus};

/// Fields that are for the scheduler, or that we read from the original job.
#[rustfmt::skip]
const NOT_FOR_THE_TASKS: &[&str] = &[
    "Affinities", "Constraints", "Count", "Disconnect", "MaxClientDisconnect", "Migrate",
    "PreventRescheduleOnLost", "ReschedulePolicy", "Scaling", "ScalingPolicies", "Spreads",
    "StopAfterClientDisconnect", "Update",
];

/// Nomad's defaults for a group with no `migrate` block.
const DEFAULT_HEALTH: HealthRule = HealthRule {
    min_healthy_time: Duration::from_secs(10),
    healthy_deadline: Duration::from_mins(5),
    ignores_checks: false,
};

pub fn server_status(alloc: &Allocation) -> ServerStatus {
    match &*alloc.client_status {
        "complete" => ServerStatus::Complete,
        "failed" => ServerStatus::Failed,
        "lost" => ServerStatus::Lost,
        "unknown" => ServerStatus::Unknown,
        _ => ServerStatus::Live,
    }
}

/// Returns `None` if the allocation's id is not a UUID.
pub fn assigned(mut alloc: Allocation) -> Option<Assigned> {
    if let Some(Value::Array(groups)) = alloc.job.json.get_mut("TaskGroups") {
        groups.retain(|group| group["Name"] == alloc.task_group);
    }
    let unknown_fields = taskward_jobspec::take_unknown_fields(&mut alloc.job.json);
    let original = &alloc.job.json;
    let mut groups = original["TaskGroups"].as_array().into_iter().flatten();
    let group = groups.find(|group| group["Name"] == alloc.task_group).unwrap_or(&Value::Null);
    let source = source(&alloc, original, group);
    let (job, findings) = Job::read(&source);
    let (payload, ports) = (alloc.job.payload(), ports(&alloc, &job));

    let findings = findings.into_iter().filter(|finding| finding.severity != Severity::Warning);
    let mut refusals: Vec<String> = findings.map(|finding| finding.message).take(10).collect();
    refusals.extend(payload.as_ref().err().map(|error| format!("read the payload: {error}")));
    refusals.extend(ports.as_ref().err().cloned());
    refusals.dedup();
    // Every later agent reads what is stored, so a job that is refused, perhaps for its size, is stored only in outline.
    let source = if refusals.is_empty() { source } else { limits::outline(&source) };
    let job = if refusals.is_empty() { job } else { Job::read_stored(&source) };

    let server_status = server_status(&alloc);
    let stop = match (&*alloc.desired_status, &*alloc.desired_description) {
        ("run", _) if matches!(server_status, ServerStatus::Live | ServerStatus::Unknown) => None,
        ("run", _) => Some(format!("the servers have it as {}", alloc.client_status)),
        (_, "") => Some("the servers stopped it".into()),
        (_, description) => Some(format!("the servers stopped it: {description}")),
    };
    let deployment = Some(DeploymentId(alloc.deployment_id.clone())).filter(|id| !id.0.is_empty());
    Some(Assigned {
        id: alloc.id.parse().ok()?,
        assignment: Assignment {
            health: health(job.kind, group, deployment.is_some()),
            deployment,
            ports: ports.unwrap_or_default(),
            preempted: alloc.preempted_allocations.iter().flat_map(|id| id.parse()).collect(),
            is_canary: alloc.deployment_status.canary,
            no_shutdown_delay: alloc.desired_transition.no_shutdown_delay,
            stop_after_disconnect: duration(&group["Disconnect"]["StopOnClientAfter"])
                .or(duration(&group["StopAfterClientDisconnect"]))
                .filter(|limit| !limit.is_zero()),
            unknown_fields,
            refusal: (!refusals.is_empty()).then(|| refusals.join("; ")),
        },
        origin: Origin::Servers {
            version: original["Version"].as_u64().unwrap_or_default(),
            parent: original["ParentID"].as_str().filter(|id| !id.is_empty()).map(|id| JobId(id.into())),
            payload: payload.unwrap_or_default(),
        },
        index: alloc
            .name
            .rsplit_once('[')
            .and_then(|(_, rest)| rest.strip_suffix(']')?.parse().ok())
            .unwrap_or_default(),
        cores: cores(&alloc),

        previous: alloc.previous_allocation.parse().ok(),
        group: GroupName(alloc.task_group.clone()),
        source: Arc::new(source),
        job,
        stop,
        server_status,
    })
}

/// One of a job's groups as a job of its own, with only what the node acts on.
pub fn of_group(job: &Value, group: &Value) -> Value {
    let alloc = Allocation {
        job_id: text(&job["ID"]),
        namespace: text(&job["Namespace"]),
        task_group: text(&group["Name"]),
        ..Allocation::default()
    };
    source(&alloc, job, group)
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn source(alloc: &Allocation, job: &Value, group: &Value) -> Value {
    let trimmed = |value: &Value| {
        let mut fields = value.as_object().cloned().unwrap_or_default();
        fields.retain(|key, _| !NOT_FOR_THE_TASKS.contains(&key.as_str()));
        fields
    };
    let task = |task: &Value| {
        let granted = task["Name"].as_str().and_then(|name| alloc.allocated_resources.tasks.get(name));
        let mut task = trimmed(task);
        if let (Some(granted), Some(Value::Object(resources))) = (granted, task.get_mut("Resources")) {
            let memory = &granted.memory;
            let amounts = [
                ("CPU", if granted.cpu.reserved_cores.is_empty() { granted.cpu.cpu_shares } else { 0 }),
                ("MemoryMB", memory.megabytes),
                ("MemoryMaxMB", memory.max_megabytes),
            ];
            resources.extend(amounts.map(|(key, amount)| (key.to_owned(), amount.into())));
        }
        Value::Object(task)
    };
    let tasks: Value = group["Tasks"].as_array().into_iter().flatten().map(task).collect();
    let mut group = trimmed(group);
    group.extend([("Name".into(), alloc.task_group.clone().into()), ("Tasks".into(), tasks)]);
    // The scheduler keeps an allocation with its volume, and a volume to one writer.
    let volumes =
        group.get_mut("Volumes").and_then(Value::as_object_mut).into_iter().flat_map(|all| all.values_mut());
    for volume in volumes.filter_map(Value::as_object_mut) {
        volume.retain(|key, value| key != "Sticky" && *value != "single-node-single-writer");
    }

    // An optional key of a dispatched job is defined even when nobody has given it.
    let optional =
        job["ParameterizedJob"]["MetaOptional"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let given = job["Meta"].as_object().cloned().unwrap_or_default();
    let meta: serde_json::Map<_, _> = optional.map(|key| (key.to_owned(), "".into())).chain(given).collect();
    json!({
        "ID": alloc.job_id, "Namespace": alloc.namespace, "Name": job["Name"], "Type": job["Type"],
        "Meta": (!meta.is_empty()).then_some(meta), "TaskGroups": [group],
    })
}

fn cores(alloc: &Allocation) -> Cores {
    let tasks =
        alloc.allocated_resources.tasks.iter().filter(|(_, task)| !task.cpu.reserved_cores.is_empty());
    tasks.map(|(name, task)| (TaskName(name.clone()), task.cpu.reserved_cores.clone())).collect()
}

fn ports(alloc: &Allocation, job: &Job) -> Result<Vec<Port>, String> {
    let granted = &alloc.allocated_resources;
    let requests = job.groups.iter().flat_map(|group| &group.ports);
    requests
        .map(|request| {
            let port = match &request.task {
                None => granted
                    .shared
                    .ports
                    .iter()
                    .map(|port| (&port.host_ip, port))
                    .find(|(_, port)| port.label == request.label),
                Some(task) => (granted.tasks.get(&task.0).into_iter().flat_map(|task| &task.networks))
                    .flat_map(|network| {
                        network
                            .reserved_ports
                            .iter()
                            .chain(&network.dynamic_ports)
                            .map(|port| (&network.ip, port))
                    })
                    .find(|(_, port)| port.label == request.label),
            };
            let address = port
                .and_then(|(ip, port)| Some(SocketAddr::new(ip.parse().ok()?, port.value.try_into().ok()?)));
            let kind = match request.number {
                Some(_) if request.shared => PortKind::Shared,
                Some(_) => PortKind::Static,
                None => PortKind::Dynamic,
            };
            let address = address
                .ok_or_else(|| format!("the servers gave no address for the port {:?}", request.label))?;
            Ok(Port { label: request.label.clone(), address, kind })
        })
        .collect()
}

/// Outside a deployment the `migrate` block applies, since only a drain waits for health then.
fn health(kind: Kind, group: &Value, is_deployed: bool) -> Option<HealthRule> {
    let block = &group[if is_deployed { "Update" } else { "Migrate" }];
    let is_off =
        is_deployed && (block["MaxParallel"].as_u64().unwrap_or(0) == 0 || block["HealthCheck"] == "manual");
    (!kind.runs_to_completion() && !is_off).then(|| HealthRule {
        ignores_checks: block["HealthCheck"] == "task_states",
        min_healthy_time: duration(&block["MinHealthyTime"]).unwrap_or(DEFAULT_HEALTH.min_healthy_time),
        healthy_deadline: duration(&block["HealthyDeadline"]).unwrap_or(DEFAULT_HEALTH.healthy_deadline),
    })
}

fn duration(nanos: &Value) -> Option<Duration> {
    nanos.as_u64().map(Duration::from_nanos)
}
