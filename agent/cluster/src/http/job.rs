//! Completes a job for the servers.
//!
//! In Nomad it is the agent with the HTTP port that fills in a job's defaults, and servers take a missing value for
//! zero. A test compares the result with that of submitting the same job to a server.

use serde_json::{Map, Value, json};
use taskward_runtime::blocking::PARSING;

use super::{Call, Error, Result};

const SECOND: i64 = 1_000_000_000;
const MINUTE: i64 = 60 * SECOND;
const HOUR: i64 = 60 * MINUTE;

/// Adds the body's job to the arguments.
pub async fn add(call: &Call, mut arguments: Value) -> Result<Value> {
    let body = call.asked.body.clone();
    let read = move || {
        let mut job = taskward_jobspec::parse_json(&body).map_err(Error::invalid)?;
        complete(&mut job).map(|()| job)
    };
    let mut job = PARSING.run(read).await.map_err(Error::internal)??;
    if !call.subject.is_empty() && job["ID"] != call.subject {
        return Err(Error::invalid("the path and the body name different jobs"));
    }
    // The request's namespace and region prevail, where it names them.
    if arguments["Namespace"].is_null() {
        arguments["Namespace"] = job["Namespace"].clone();
    }
    if call.asked.parameter("region").is_none_or(str::is_empty) && job["Region"] != "global" {
        arguments["Region"] = job["Region"].clone();
    }
    (job["Namespace"], job["Region"]) = (arguments["Namespace"].clone(), arguments["Region"].clone());
    arguments["Job"] = job;
    Ok(arguments)
}

/// Sets each field of a block that is unset. A block that is absent stays so.
fn fill(block: &mut Value, defaults: &Value) {
    if let (Some(block), Some(defaults)) = (block.as_object_mut(), defaults.as_object()) {
        for (name, default) in defaults {
            let value = block.entry(name).or_insert(Value::Null);
            if value.is_null() {
                *value = default.clone();
            }
        }
    }
}

/// Like `fill`, for fields in which the empty text means unset.
fn fill_text(block: &mut Value, defaults: &Value) {
    if let Some(fields) = block.as_object_mut() {
        fields.retain(|name, value| *value != "" || defaults.get(name).is_none());
    }
    fill(block, defaults);
}

/// The first layer that sets a field decides. The result is null if every layer is.
fn merged(layers: &[&Value]) -> Value {
    let mut block =
        if layers.iter().any(|layer| layer.is_object()) { Map::new().into() } else { Value::Null };
    layers.iter().for_each(|layer| fill(&mut block, layer));
    block
}

fn each<'a>(parent: &'a mut Value, name: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    parent.get_mut(name).and_then(Value::as_array_mut).into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn lacking(what: &str) -> Error {
    Error::invalid(format!("Taskward does not pass on a job with {what}; submit it to one of the servers"))
}

fn complete(job: &mut Value) -> Result<()> {
    if text(&job["ID"]).is_empty() {
        return Err(Error::invalid("the job has no ID"));
    }
    if !job["Multiregion"].is_null() {
        return Err(lacking("`multiregion`"));
    }
    fill(job, &json!({"Name": job["ID"], "Type": "service", "Priority": 50}));
    fill_text(job, &json!({"Namespace": "default", "Region": "global"}));
    fill(&mut job["Periodic"], &json!({"Enabled": true, "SpecType": "cron"}));
    fill_text(&mut job["Periodic"], &json!({"TimeZone": "UTC"}));
    if matches!(text(&job["Type"]), "service" | "system") || job["Update"].is_object() {
        job["Update"] = merged(&[&job["Update"], &update()]);
    }
    weigh(job);
    let mut groups = job["TaskGroups"].take();
    groups.as_array_mut().into_iter().flatten().try_for_each(|group| complete_group(group, job))?;
    job["TaskGroups"] = groups;
    // Only the pace of a rollout stays with the job. The rest is now in each group.
    let pace = json!({"Stagger": job["Update"]["Stagger"], "MaxParallel": job["Update"]["MaxParallel"]});
    job["Update"] = if pace["MaxParallel"].as_i64() > Some(0) { pace } else { Value::Null };
    Ok(())
}

fn health() -> Value {
    json!({"MaxParallel": 1, "HealthCheck": "checks", "MinHealthyTime": 10 * SECOND, "HealthyDeadline": 5 * MINUTE})
}

fn update() -> Value {
    merged(&[&health(), &json!({"Stagger": 30 * SECOND, "ProgressDeadline": 10 * MINUTE})])
}

fn weigh(block: &mut Value) {
    for name in ["Affinities", "Spreads"] {
        each(block, name).for_each(|preference| fill(preference, &json!({"Weight": 50})));
    }
}

fn complete_group(group: &mut Value, job: &Value) -> Result<()> {
    let kind = text(&job["Type"]);
    fill(group, &json!({"Count": group["Scaling"]["Min"].as_i64().unwrap_or(1)}));
    if group["Scaling"].is_object() {
        let defaults = json!({"Enabled": true, "Min": group["Count"], "Max": -1});
        fill(&mut group["Scaling"], &defaults);
        fill_text(&mut group["Scaling"], &json!({"Type": "horizontal"}));
        group["Scaling"]["Target"] =
            json!({"Namespace": job["Namespace"], "Job": job["ID"], "Group": group["Name"]});
    }
    group["EphemeralDisk"] = merged(&[&group["EphemeralDisk"], &json!({"SizeMB": 300})]);
    group["Update"] = merged(&[&group["Update"], &job["Update"]]);
    fill(&mut group["Update"], &update());
    let reschedule = match kind {
        "service" => {
            json!({"Delay": 30 * SECOND, "DelayFunction": "exponential", "MaxDelay": HOUR, "Unlimited": true})
        }
        "batch" => {
            json!({"Attempts": 1, "Interval": 24 * HOUR, "Delay": 5 * SECOND, "DelayFunction": "constant"})
        }
        _ => Value::Null,
    };
    group["ReschedulePolicy"] = merged(&[&group["ReschedulePolicy"], &job["Reschedule"], &reschedule]);
    group["Migrate"] = merged(&[
        &group["Migrate"],
        &job["Migrate"],
        &if kind == "service" { health() } else { Value::Null },
    ]);
    fill(&mut group["Migrate"], &health());
    let (attempts, interval) =
        if matches!(kind, "service" | "system") { (2, 30 * MINUTE) } else { (3, 24 * HOUR) };
    let restart = json!({"Attempts": attempts, "Interval": interval, "Delay": 15 * SECOND, "Mode": "fail"});
    group["RestartPolicy"] = merged(&[&group["RestartPolicy"], &restart]);
    fill(&mut group["Disconnect"], &json!({"Replace": true, "Reconcile": "best_score"}));
    fill_text(&mut group["Consul"], &json!({"Cluster": "default", "Namespace": job["ConsulNamespace"]}));
    weigh(group);
    let (prefix, restart) =
        (format!("{}-{}", text(&job["Name"]), text(&group["Name"])), group["RestartPolicy"].clone());
    each(group, "Services").try_for_each(|service| complete_service(service, &prefix))?;
    each(group, "Tasks").try_for_each(|task| complete_task(task, job, &prefix, &restart))
}

fn complete_task(task: &mut Value, job: &Value, prefix: &str, restart: &Value) -> Result<()> {
    if each(task, "ScalingPolicies").next().is_some() {
        return Err(lacking("a task's `scaling`"));
    }
    fill(task, &json!({"KillTimeout": 5 * SECOND}));
    // To the servers an empty list differs from none.
    if each(task, "Identities").next().is_none() {
        task["Identities"] = Value::Null;
    }

    let cpu = if task["Resources"]["Cores"].is_null() { 100 } else { 0 };
    task["Resources"] = merged(&[&task["Resources"], &json!({"CPU": cpu, "MemoryMB": 300})]);
    for device in each(&mut task["Resources"], "Devices") {
        fill(device, &json!({"Count": 1}));
        weigh(device);
    }
    fill_text(&mut task["Resources"]["NUMA"], &json!({"Affinity": "none"}));
    task["LogConfig"] = merged(&[&task["LogConfig"], &json!({"MaxFiles": 10, "MaxFileSizeMB": 10})]);
    task["RestartPolicy"] = merged(&[&task["RestartPolicy"], restart]);
    if text(&task["Lifecycle"]["Hook"]).is_empty() {
        task["Lifecycle"] = Value::Null;
    }
    fill(&mut task["Vault"], &json!({"Env": true, "ChangeMode": "restart", "ChangeSignal": "SIGHUP"}));
    fill_text(&mut task["Vault"], &json!({"Cluster": "default", "Namespace": job["VaultNamespace"]}));
    fill_text(&mut task["Consul"], &json!({"Cluster": "default"}));
    if let Some(plugin) = task.get_mut("CSIPluginConfig").filter(|plugin| plugin.is_object()) {
        fill_text(plugin, &json!({"MountDir": "/csi", "StagePublishBaseDir": "/local/csi"}));
        if plugin["HealthTimeout"].as_i64().unwrap_or(0) == 0 {
            plugin["HealthTimeout"] = (30 * SECOND).into();
        }
    }
    each(task, "VolumeMounts").for_each(|mount| fill(mount, &json!({"PropagationMode": "private"})));
    for artifact in each(task, "Artifacts") {
        let name = text(&artifact["GetterSource"])
            .trim_end_matches('/')
            .rsplit('/')
            .next()
            .filter(|_| artifact["GetterMode"] == "file");
        let defaults =
            json!({"GetterMode": "any", "RelativeDest": format!("local/{}", name.unwrap_or_default())});
        fill(artifact, &defaults);
    }
    for template in each(task, "Templates") {
        let usual = if template["ChangeMode"] == "signal" { "SIGHUP" } else { "" };
        template["ChangeSignal"] = template["ChangeSignal"].as_str().unwrap_or(usual).to_uppercase().into();
        fill(
            template,
            &json!({"ChangeMode": "restart", "Splay": 5 * SECOND, "Perms": "0644", "LeftDelim": "{{", "RightDelim": "}}"}),
        );
        fill(&mut template["ChangeScript"], &json!({"Timeout": 5 * SECOND, "Args": []}));
    }
    weigh(task);
    let name = format!("{prefix}-{}", text(&task["Name"]));
    each(task, "Services").try_for_each(|service| complete_service(service, &name))
}

fn complete_service(service: &mut Value, name: &str) -> Result<()> {
    if !service["Connect"].is_null() {
        return Err(lacking("`connect`"));
    }
    fill_text(
        service,
        &json!({"Name": name, "AddressMode": "auto", "OnUpdate": "require_healthy", "Provider": "consul", "Cluster": "default"}),
    );
    for weight in service["Weights"].as_object_mut().into_iter().flat_map(Map::values_mut) {
        *weight = weight.as_i64().unwrap_or(0).max(1).into();
    }
    let (restart, on_update) = (service["CheckRestart"].take(), json!({"OnUpdate": service["OnUpdate"]}));
    for check in each(service, "Checks") {
        // These fields cannot be unset, so zero and false stand for that.
        if let Some(own) = check["CheckRestart"].as_object_mut() {
            own.retain(|name, value| name == "Grace" || (*value != 0 && *value != false));
        }
        check["CheckRestart"] = merged(&[&check["CheckRestart"], &restart]);
        fill(&mut check["CheckRestart"], &json!({"Grace": SECOND}));
        fill_text(check, &on_update);
    }
    Ok(())
}
