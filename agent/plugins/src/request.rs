//! What a plugin is told of a task.

use serde_json::Value;
use taskward_grpc::driver::{self as wire, Capabilities, Network};
use taskward_model::environment::{self, Environment};
use taskward_model::job::{DriverConfig, NetworkMode, Propagation, Task};
use taskward_runtime::context::TaskContext;
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::staging::Names;
use taskward_runtime::{account, netns};
use taskward_supervisor::logs::pipe_paths;

use crate::plugin::Plugin;
use crate::{find, refusal, schema};

/// Fails if the task asks for something that the plugin has said it lacks.
pub fn admit(plugin: &Plugin, task: &Task) -> Result<()> {
    let (name, capabilities) = (plugin.name(), plugin.capabilities());
    decode(plugin, written(task))?;
    if let Some(user) = &task.user {
        account::check_name(&plugin.host.config, name, user, |_| false)?;
    }
    let lacking = if capabilities.mounts == Capabilities::NO_MOUNTS && !task.mounts.is_empty() {
        "cannot mount volumes"
    } else if capabilities.has_dynamic_users && task.user.is_none() {
        "needs a `user` for the task, since Taskward does not support dynamic users"
    } else {
        return Ok(());
    };
    Err(refusal(format!("the {name} driver {lacking}")))
}

pub fn check_network(plugin: &Plugin, context: &TaskContext) -> Result<()> {
    let (name, capabilities) = (plugin.name(), plugin.capabilities());
    match context.network_mode() {
        NetworkMode::Host => Ok(()),
        _ if !capabilities.network_modes.contains(&Network::GROUP) => {
            Err(refusal(format!("the {name} driver cannot join a group's network")))
        }
        _ if capabilities.must_create_network => Err(refusal(format!(
            "the {name} driver makes a group's network itself, which Taskward does not support"
        ))),
        _ => Ok(()),
    }
}

fn written(task: &Task) -> &Value {
    match &task.driver {
        DriverConfig::Other { config, .. } => config,
        _ => &Value::Null,
    }
}

fn decode(plugin: &Plugin, config: &Value) -> Result<Value> {
    let name = plugin.name();
    let unknown = || StartError::Driver {
        message: format!("the {name} driver cannot be used, {}", plugin.trouble()),
        is_retryable: true,
    };
    let description = plugin.description().ok_or_else(unknown)?;
    schema::decode(&description.task_schema, config)
        .map_err(|fault| refusal(format!("for the {name} driver, {fault}")))
}

/// Fills in the references in every name and value.
fn expand(value: &Value, environment: &Environment<'_>) -> Result<Value, environment::Error> {
    match value {
        Value::String(text) => environment.expand_config(text).map(Value::String),
        Value::Array(items) => items.iter().map(|item| expand(item, environment)).collect(),
        Value::Object(members) => members
            .iter()
            .map(|(name, it)| Ok((environment.expand_config(name)?, expand(it, environment)?)))
            .collect(),
        other => Ok(other.clone()),
    }
}

/// This blocks, on the paths of the task's volumes.
pub fn make(plugin: &Plugin, context: &TaskContext, id: &str, token: &str) -> Result<wire::Task> {
    let (host, node, state) = (&context.host, context.host.node(), &context.alloc.state);
    let environment = context.environment(&node);
    let config = decode(plugin, &expand(written(&context.task), &environment)?)?;
    let mut mounts = Vec::new();
    for (mount, source, read_only) in context.volumes()? {
        let propagation = match mount.propagation {
            Propagation::Private => "private",
            Propagation::HostToTask => "host-to-task",
            Propagation::Bidirectional => "bidirectional",
        };
        mounts.push(wire::Mount {
            task_path: environment.expand_config(&mount.destination)?,
            host_path: source.to_string_lossy().into(),
            read_only,
            propagation: propagation.into(),
            selinux_label: mount.selinux_label.unwrap_or_default(),
        });
    }
    environment.check()?;
    let mut env = environment.variables;
    env.insert(find::VARIABLE.into(), token.into());

    let [stdout_path, stderr_path] =
        pipe_paths(&host.layout.pipes(), &context.id().task).map(|pipe| match context.task.logs {
            Some(_) => pipe.to_string_lossy().into_owned(),
            None => "/dev/null".into(),
        });
    let names = Names::of_group(context, context.address());
    let network = (context.network_mode() != NetworkMode::Host).then(|| Network {
        mode: Network::GROUP,
        path: netns::namespace(&host.layout, state.id).to_string_lossy().into(),
        hosts: context
            .address()
            .map(|address| wire::Hosts { hostname: names.hostname, address: address.to_string() }),
    });
    Ok(wire::Task {
        id: id.into(),
        name: context.id().task.name.to_string(),
        msgpack_config: rmp_serde::to_vec(&config).map_err(|error| refusal(error.to_string()))?,
        env,
        resources: Some(resources(context)),
        mounts,
        user: context.task.user.clone().unwrap_or_default(),
        alloc_dir: host.layout.allocs().join(state.id.to_string()).to_string_lossy().into(),
        stdout_path,
        stderr_path,
        group_name: state.group.to_string(),
        job_name: context.alloc.job.job.name.clone(),
        alloc_id: state.id.to_string(),
        network,
        dns: names.dns.map(|dns| wire::Dns {
            servers: dns.servers,
            searches: dns.searches,
            options: dns.options,
        }),
        job_id: state.job.id.to_string(),
        namespace: state.job.namespace.to_string(),
        node_name: node.fact("node.unique.name"),
        node_id: node.fact("node.unique.id"),
        parent_job_id: context.alloc.job.parent.as_ref().map(ToString::to_string).unwrap_or_default(),
    })
}

fn resources(context: &TaskContext) -> wire::Resources {
    let (asked, limits) = (&context.task.resources, context.limits(None));
    let (mut ports, mut own_network) = (Vec::new(), None);
    for (request, port) in context.alloc.ports() {
        let (label, value, ip) =
            (request.label.clone(), port.address.port().into(), port.address.ip().to_string());
        match &request.task {
            None => ports.push(wire::PortMapping {
                label,
                value,
                to: request.to.map_or(0, i32::from),
                host_ip: ip,
            }),
            Some(task) if *task == context.name => {
                let network =
                    own_network.get_or_insert_with(|| wire::TaskNetwork { ip, ..Default::default() });
                if request.number.is_some() {
                    &mut network.reserved_ports
                } else {
                    &mut network.dynamic_ports
                }
                .push(wire::Port { label, value });
            }
            Some(_) => {}
        }
    }
    let (mhz, megabytes) = (limits.cpu_shares.cast_signed(), asked.memory_mb.into());
    let memory = wire::Memory { megabytes, max_megabytes: asked.memory_max_mb.unwrap_or(0) };
    let linux = wire::Linux {
        cpu_shares: mhz,
        memory_bytes: limits.memory_max.map_or(megabytes << 20, u64::cast_signed),
        cpus: limits.cpus.unwrap_or_default(),
        share_of_node: mhz as f64 / context.host.resources.total.cpu_mhz.max(1) as f64,
        cgroup: context
            .host
            .cgroup(context.alloc.state.id, &context.name, context.run)
            .path()
            .to_string_lossy()
            .into(),
    };
    let allocated = wire::Allocated {
        cpu: Some(wire::Cpu { mhz }),
        memory: Some(memory),
        networks: own_network.into_iter().collect(),
    };
    wire::Resources { allocated: Some(allocated), linux: Some(linux), ports }
}
