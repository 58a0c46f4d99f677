//! Whether this particular node can run a valid job.

use serde_json::Value;
use taskward_model::ids::TaskName;
use taskward_model::job::{Finding, Job, Severity, matches_pattern};
use taskward_operations::Operations;
use taskward_runtime::driver::Fingerprint;
use taskward_runtime::error::StartError;
use taskward_runtime::resources::host_volume;
use taskward_sys::controllers::Controller;

pub fn check(node: &Operations, job: &Job, source: &Value) -> Vec<Finding> {
    let host = &node.host;
    let (config, mut findings, mut warnings) = (&host.config, Vec::new(), Vec::new());
    let mut refuse = |pointer: String, message: String, help: &str| {
        findings.push(Finding {
            severity: Severity::Unsupported,
            pointer,
            message,
            help: Some(help.to_owned()),
        });
    };

    if matches!(&*job.key.id.0, "." | "..") {
        let message =
            format!("a job cannot be named {:?}, because HTTP clients drop that from a path", job.key.id.0);
        refuse("/ID".into(), message, "give the job another id");
    }
    if !job.datacenters.iter().any(|pattern| matches_pattern(pattern, &config.datacenter)) {
        let message =
            format!("this node is in the datacenter {:?}, which the job does not list", config.datacenter);
        refuse(
            "/Datacenters".into(),
            message,
            "remove `datacenters`, or set `datacenter` in the agent's configuration",
        );
    }
    if job.region != "global" && job.region != config.region {
        let message = format!("this node is in the region {:?}, not {:?}", config.region, job.region);
        refuse("/Region".into(), message, "remove `region`, or set it in the agent's configuration");
    }
    if job.node_pool != "all" && job.node_pool != config.client.node_pool {
        let message =
            format!("this node is in the pool {:?}, not {:?}", config.client.node_pool, job.node_pool);
        refuse("/NodePool".into(), message, "change `node_pool` in the job or in the agent's `client` block");
    }
    for (index, group) in job.groups.iter().enumerate() {
        let place = format!("/TaskGroups/{index}");
        for (number, written) in source
            .pointer(&format!("{place}/Tasks"))
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
            .enumerate()
        {
            let Some(task) = group.tasks.get(&TaskName(written["Name"].as_str().unwrap_or_default().into()))
            else {
                continue;
            };
            let place = format!("{place}/Tasks/{number}");
            match node.drivers.of(task).and_then(|driver| driver.admit(task)) {
                // A task with no driver was refused when the job was read.
                Ok(()) | Err(StartError::LostJob) => {}
                Err(error @ StartError::UnknownDriver(_)) => {
                    let present = node
                        .drivers
                        .all()
                        .iter()
                        .filter(|driver| !matches!(driver.fingerprint(), Fingerprint::Undetected(_)));
                    let names: Vec<&str> = present.map(|driver| driver.name()).collect();
                    let help = format!(
                        "it has {}; a plugin needs its file in `plugin_dir`, and a `plugin` block",
                        names.join(", ")
                    );
                    refuse(format!("{place}/Driver"), error.to_string(), &help)
                }
                Err(error @ StartError::Disabled(_)) => refuse(
                    format!("{place}/Driver"),
                    error.to_string(),
                    "see the agent's `plugin` blocks, `driver.allowlist` and `driver.denylist`",
                ),
                Err(error) => refuse(
                    format!("{place}/Config"),
                    error.to_string(),
                    "change the task, or the agent's configuration",
                ),
            }
            if task.vault.is_some()
                && config.vault.as_ref().is_none_or(|vault| vault.endpoint.token.is_none())
            {
                refuse(
                    format!("{place}/Vault"),
                    "this node has no Vault token to make the task's from".into(),
                    "set `enabled`, `address` and `token` in the agent's `vault` block",
                );
            }
            if task.identities.iter().any(|identity| identity.name.is_some()) || task.has_consul_identity {
                refuse(
                    place.clone(),
                    "only Nomad's servers can sign an `identity` with a name".into(),
                    "remove the block, or its name",
                );
            }
            if task.csi_plugin.is_some() {
                refuse(
                    format!("{place}/CSIPluginConfig"),
                    "a CSI plugin needs Nomad's servers".into(),
                    "run it in a cluster",
                );
            }
            warnings.extend(task.warn_of_kill_timeout(config.client.max_kill_timeout, &place));
            let asked = task.resources.declared;
            let needs = [
                (Controller::Memory, asked.memory_mb),
                (Controller::Cpu, asked.cpu_mhz),
                (Controller::Cpuset, asked.cores),
            ];
            for (controller, _) in needs
                .into_iter()
                .filter(|&(controller, amount)| amount > 0 && !host.controllers.has(controller))
            {
                let message =
                    format!("this node lacks the {controller} controller, so that limit is not enforced");
                warnings.push(Finding {
                    severity: Severity::Warning,
                    pointer: format!("{place}/Resources"),
                    message,
                    help: Some("see `taskward doctor`".into()),
                });
            }
        }
        for (name, volume) in &group.volumes {
            let mut indexes = 0..if volume.per_alloc { group.count } else { 1 };
            if volume.csi.is_some() {
                refuse(
                    format!("{place}/Volumes/{name}"),
                    "a CSI volume needs Nomad's servers".into(),
                    "use a host volume",
                );
            } else if let Some(error) =
                indexes.find_map(|index| host_volume(host, Some(group), index, name).err())
            {
                refuse(
                    format!("{place}/Volumes/{name}"),
                    error.to_string(),
                    "see the `host_volume` blocks of the agent's `client` block",
                );
            }
        }
        if group.update.is_some_and(|update| update.canary > 0) {
            let clash = match group.ports.iter().find(|port| port.number.is_some() && !port.shared) {
                Some(port) => Some(format!("could not have its static port {:?}", port.label)),
                None if group.sticky => Some("would take its place with an empty `ephemeral_disk`".into()),
                None => group
                    .volumes
                    .values()
                    .any(|volume| volume.per_alloc)
                    .then(|| "would share its `per_alloc` volume".into()),
            };
            let message = clash
                .map(|clash| format!("a canary runs beside the allocation that it replaces, and {clash}"));
            message.into_iter().for_each(|message| {
                refuse(format!("{place}/Update/Canary"), message, "remove `canary` from this group")
            });
        }
        if let Err(missing) = node.hooks.networks.admit(&group.network) {
            refuse(
                format!("{place}/Networks/0/Mode"),
                missing,
                "install the CNI plugins and iptables, or set `cni_path` and `cni_config_dir`; then restart the agent",
            );
        }
        for refusal in group.ports.iter().filter_map(|request| host.resources.pool.admit(request).err()) {
            refuse(
                format!("{place}/Networks/0"),
                refusal.to_string(),
                "change the port, or the agent's `client` block",
            );
        }
    }
    findings.extend(warnings);
    findings
}
