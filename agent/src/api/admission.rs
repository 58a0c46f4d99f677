//! Whether this particular node can run a valid job.

use taskward_model::job::{Finding, Job, Severity, matches_pattern};

use crate::daemon::Host;

pub fn check(host: &Host, job: &Job) -> Vec<Finding> {
    let (config, mut findings) = (&host.config, Vec::new());
    let mut refuse = |pointer: String, message: String, help: &str| {
        findings.push(Finding {
            severity: Severity::Unsupported,
            pointer,
            message,
            help: Some(help.to_owned()),
        });
    };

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
    if !config.raw_exec.enabled {
        let help = "set `enabled = true` in the agent's `plugin \"raw_exec\"` configuration";
        refuse("/TaskGroups/0/Tasks/0/Driver".into(), "raw_exec is turned off on this node".into(), help);
    }
    for (index, group) in job.groups.iter().enumerate() {
        for refusal in group.ports.iter().filter_map(|request| host.pool.admit(request).err()) {
            refuse(
                format!("/TaskGroups/{index}/Networks/0"),
                refusal.to_string(),
                "change the port, or the agent's `client` block",
            );
        }
    }
    findings
}
