//! Asks a plugin what it is and whether it is healthy, for as long as its task runs.

use std::time::Duration;

use taskward_grpc::csi as wire;
use taskward_model::lifecycle::{Input, StopCause};
use taskward_model::time::Span;
use taskward_nomad::messages::csi as nomad;
use taskward_runtime::context::TaskContext;
use tokio::time::{Instant, sleep};

use super::plugins::{Plugin, Plugins};

const TIMEOUT: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(30);
/// While a plugin is not healthy, the pause between probes doubles from the first of these to the second.
const RETRIES: [Duration; 2] = [Duration::from_millis(25), Duration::from_secs(2)];
/// The name, in the task's hook state, of the last run that has been healthy.
const HEALTHY_RUN: &str = "csi-healthy";

/// The servers' names for a controller's capabilities, in the order of their numbers, which begin at 1.
const CONTROLLER: [&str; 12] = [
    "SupportsCreateDelete",
    "SupportsAttachDetach",
    "SupportsListVolumes",
    "SupportsGetCapacity",
    "SupportsCreateDeleteSnapshot",
    "SupportsListSnapshots",
    "SupportsClone",
    "SupportsReadOnlyAttach",
    "SupportsExpand",
    "SupportsListVolumesAttachedNodes",
    "SupportsCondition",
    "SupportsGet",
];

pub async fn run(plugins: &Plugins, plugin: &Plugin, context: &TaskContext) {
    let (began, state, spec) = (Instant::now(), context.hook_state(), &plugin.spec);
    let (mut pause, mut was_healthy) = (RETRIES[0], state.get::<u32>(HEALTHY_RUN) == context.run);
    loop {
        let result = examine(plugin, context).await.map_err(|error| error.to_string());
        let trouble = match &result {
            Ok(report) => (!report.healthy).then(|| report.health_description.clone()),
            Err(cause) => Some(cause.clone()),
        };
        plugins.probed(context, result);
        pause = if trouble.is_none() { INTERVAL } else { RETRIES[1].min(2 * pause) };
        match trouble {
            None if !std::mem::replace(&mut was_healthy, true) => {
                let _ = state.put(HEALTHY_RUN, &context.run);
                context
                    .tell(Input::Notice(
                        context.name.clone(),
                        format!("The CSI plugin {:?} is healthy", spec.id),
                    ))
                    .await;
            }
            // One that has been healthy is left running, since its mounts may depend on its process.
            Some(cause) if !was_healthy && began.elapsed() > spec.health_timeout => {
                let reason =
                    format!("its CSI plugin was not healthy within {}: {cause}", Span(spec.health_timeout));
                context
                    .tell(Input::StopRun(context.name.clone(), context.run, StopCause::FailingCheck, reason))
                    .await;
            }
            _ => {}
        }
        sleep(pause).await;
    }
}

async fn examine(
    Plugin { client, spec, .. }: &Plugin,
    context: &TaskContext,
) -> Result<nomad::Plugin, taskward_grpc::Error> {
    let healthy = client.call(wire::PROBE, (), TIMEOUT).await?.is_ready.is_none_or(|flag| flag.value);
    let info = client.call(wire::PLUGIN_INFO, (), TIMEOUT).await?;
    let services = client.call(wire::PLUGIN_CAPABILITIES, (), TIMEOUT).await?;
    let [requires_controller_plugin, requires_topologies] = [1, 2].map(|number| services.has(number));
    let mut report = nomad::Plugin {
        id: spec.id.clone(),
        alloc: context.alloc.state.id.to_string(),
        healthy,
        health_description: if healthy { "healthy" } else { "it says that it is not ready" }.into(),
        provider: info.name,
        provider_version: info.version,
        requires_controller_plugin,
        requires_topologies,
        ..Default::default()
    };
    if spec.serves_controller {
        let offered = client.call(wire::CONTROLLER_CAPABILITIES, (), TIMEOUT).await?;
        report.controller_info =
            Some(CONTROLLER.into_iter().zip(1..).map(|(name, number)| (name, offered.has(number))).collect());
    }
    if spec.serves_node {
        let (node, offered) = (
            client.call(wire::NODE_INFO, (), TIMEOUT).await?,
            client.call(wire::NODE_CAPABILITIES, (), TIMEOUT).await?,
        );
        let [requires_node_stage_volume, supports_stats, supports_expand, supports_condition] =
            [1, 2, 3, 4].map(|number| offered.has(number));
        report.node_info = Some(nomad::NodeInfo {
            id: node.id,
            max_volumes: if node.max_volumes > 0 { node.max_volumes } else { i64::MAX },
            accessible_topology: node
                .topology
                .map(|topology| nomad::Topology { segments: topology.segments }),
            requires_node_stage_volume,
            supports_stats,
            supports_expand,
            supports_condition,
        });
    }
    Ok(report)
}
