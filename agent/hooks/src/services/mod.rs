//! Services: what should be registered now, and keeping the providers in sync with that.
//!
//! The [`Catalog`] follows from the allocations. For each provider, a task compares the
//! whole of it with what the provider has, so a restart of either side heals by itself.

pub mod checks;
pub mod consul;
pub mod due;
pub mod failing;
pub mod node;
pub mod nomad;
mod probe;

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::json;
use taskward_model::environment::Environment;
use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_model::job::NetworkMode;
use taskward_model::job::service::{AddressMode, Check, Probe, Provider, Service};
use taskward_model::lifecycle::{Alloc, Phase, Stage};
use taskward_runtime::context::TaskContext;
use taskward_runtime::digest::digest;
use taskward_runtime::host::Host;
use taskward_runtime::netns::{self, TASK_ADDRESS};
use tokio::sync::watch;

use crate::clients::Clients;

pub struct Services {
    pub(crate) host: Arc<Host>,
    clients: Arc<Clients>,
    /// Only [`Services::set`] writes it.
    pub catalog: watch::Sender<Catalog>,
    /// For each name that a template watches, so that a change wakes only the watches of that service.
    watched: Mutex<HashMap<String, watch::Sender<()>>>,
    consul_outcomes: watch::Sender<consul::CheckOutcomes>,
    consul_trouble: watch::Sender<Option<consul::Trouble>>,
}

impl Services {
    pub fn new(host: Arc<Host>, clients: Arc<Clients>) -> Self {
        Self {
            host,
            clients,
            catalog: Default::default(),
            watched: Default::default(),
            consul_outcomes: Default::default(),
            consul_trouble: Default::default(),
        }
    }

    /// Replaces the allocation's services in the catalog.
    pub(crate) fn set(&self, alloc: AllocId, registrations: &[Arc<Registration>]) {
        self.catalog.send_if_modified(|catalog| {
            let before = match registrations {
                [] => catalog.remove(&alloc),
                _ => catalog.insert(alloc, registrations.to_vec()),
            };
            let (before, watched) = (before.unwrap_or_default(), self.watched());
            let is_changed = before != registrations;
            for registration in before.iter().chain(registrations).filter(|_| is_changed) {
                watched.get(&registration.service.name).inspect(|watch| watch.send_replace(()));
            }
            is_changed
        });
    }

    /// Changes whenever an instance of the service does.
    pub(crate) fn watch(&self, name: &str) -> watch::Receiver<()> {
        let mut watched = self.watched();
        if !watched.contains_key(name) {
            watched.retain(|_, watch| !watch.is_closed());
        }
        watched.entry(name.to_owned()).or_default().subscribe()
    }

    fn watched(&self) -> MutexGuard<'_, HashMap<String, watch::Sender<()>>> {
        self.watched.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What keeps one of the allocation's services out of Consul.
    pub fn consul_trouble(&self, alloc: AllocId) -> Option<consul::Trouble> {
        let trouble = self.consul_trouble.borrow().clone()?;
        let is_affected = |it: &Arc<Registration>| {
            it.service.provider == Provider::Consul
                && trouble.service_id.as_ref().is_none_or(|id| *id == it.id)
        };
        self.catalog.borrow().get(&alloc)?.iter().any(is_affected).then_some(trouble)
    }
}

/// What should be registered for each allocation.
pub type Catalog = BTreeMap<AllocId, Vec<Arc<Registration>>>;

#[derive(Clone, PartialEq)]
pub struct Registration {
    pub id: String,
    pub job: JobKey,
    /// The service after interpolation, with the canary tags and meta if this is a canary.
    pub service: Service,
    pub address: String,
    pub port: u16,
    pub checks: Vec<Target>,
}

#[derive(Clone, PartialEq)]
pub struct Target {
    pub id: String,
    pub name: String,
    /// A host and a port.
    pub address: String,
    pub check: Check,
}

/// Whether the service should be registered now. It is removed before its task's or group's `shutdown_delay` begins.
pub fn is_due(alloc: &Alloc, service: &Service) -> bool {
    let is_up =
        |task: &TaskName| alloc.state.tasks.get(task).is_some_and(|task| task.phase == Phase::Running);
    match &service.owner {
        Some(task) => is_up(task),
        None => {
            alloc.state.stage == Stage::Active
                && !alloc.is_stopping()
                && alloc.state.tasks.values().any(|task| task.process.is_some() || task.restarts > 0)
        }
    }
}

/// `context` is that of the service's task or, for a group service, of any task in the group.
fn register(
    context: &TaskContext,
    environment: &Environment<'_>,
    written: &Service,
) -> Result<Registration, String> {
    let alloc = &context.alloc;
    let expand = |text: &String| environment.expand(text);
    let pairs = |pairs: &BTreeMap<String, String>| {
        pairs.iter().map(|(key, value)| (expand(key), expand(value))).collect()
    };
    let is_canary = alloc.is_canary();
    let tags =
        if is_canary && !written.canary_tags.is_empty() { &written.canary_tags } else { &written.tags };
    let meta =
        if is_canary && !written.canary_meta.is_empty() { &written.canary_meta } else { &written.meta };
    let service = Service {
        name: expand(&written.name),
        port: written.port.as_ref().map(expand),
        tags: tags.iter().map(expand).collect(),
        meta: pairs(meta),
        tagged_addresses: pairs(&written.tagged_addresses),
        ..written.clone()
    };
    let locate = |mode, label: Option<String>| {
        let (ip, port) = locate(context, mode, label.as_deref())
            .map_err(|problem| format!("the service {:?} {problem}", service.name))?;
        Ok::<_, String>((ip, port))
    };
    let (ip, port) = locate(service.address_mode, service.port.clone())?;
    let named = written.address.as_ref().map(expand);

    // The id has Nomad's format, which scripts and dashboards match on.
    let owner =
        service.owner.as_ref().map_or_else(|| format!("group-{}", alloc.state.group), TaskName::to_string);
    let id = format!(
        "_nomad-task-{}-{owner}-{}-{}",
        alloc.state.id,
        service.name,
        service.port.as_deref().unwrap_or_default()
    );
    let target = |written: &Check| {
        let mut check = written.clone();
        let options = [&mut check.for_consul.status, &mut check.for_consul.notes];
        options.into_iter().flatten().for_each(|text| *text = expand(text));
        match &mut check.probe {
            Probe::Http { protocol, method, path, headers, .. } => {
                [protocol, method, path].into_iter().for_each(|text| *text = expand(text));
                *headers = headers
                    .iter()
                    .map(|(name, values)| (expand(name), values.iter().map(expand).collect()))
                    .collect();
            }
            Probe::Grpc { service, .. } => *service = expand(service),
            Probe::Tcp | Probe::Script(_) => {}
        }
        let (ip, port) = locate(check.address_mode, check.port.as_ref().map(expand))?;
        let address = match named.as_ref().map(|host| (host, host.parse())) {
            Some((host, Err(_))) => format!("{host}:{port}"),
            Some((_, Ok(ip))) => SocketAddr::new(ip, port).to_string(),
            None => SocketAddr::new(ip.unwrap_or([127, 0, 0, 1].into()), port).to_string(),
        };
        let name = check.name.as_ref().map_or_else(|| format!("service: {:?} check", service.name), expand);
        // An edited check gets a new id, so that it cannot inherit the result of the one before.
        let Check { probe, interval, timeout, skips_tls_check, for_consul, .. } = &check;
        let definition = json!([id, name, address, probe, interval, timeout, skips_tls_check, for_consul]);
        Ok(Target { id: check_id(&[&definition.to_string()]), name, address, check })
    };
    let checks = written.checks.iter().map(target).collect::<Result<_, String>>()?;
    environment.check_expansion().map_err(|error| error.to_string())?;
    let address =
        named.or(ip.or_else(|| node_address(context, &service)).map(|ip| ip.to_string())).unwrap_or_default();
    Ok(Registration { id, job: alloc.state.job.clone(), service, address, port, checks })
}

/// The address of a service that has no port. Where Nomad gives Consul none, Consul fills in its own.
fn node_address(context: &TaskContext, service: &Service) -> Option<IpAddr> {
    let has_network = context.alloc.ports().any(|(request, _)| request.task == service.owner)
        || (service.owner.is_none() && context.network_mode() != NetworkMode::Host);
    let is_needed = service.provider == Provider::Nomad || (service.port.is_none() && has_network);
    context.host.resources.pool.networks.get("default")?.address.filter(|_| is_needed)
}

fn check_id(parts: &[&str]) -> String {
    format!("_nomad-check-{:016x}", digest(parts))
}

fn locate(
    context: &TaskContext,
    mode: AddressMode,
    label: Option<&str>,
) -> Result<(Option<IpAddr>, u16), String> {
    let found = context.alloc.ports().find(|(request, port)| {
        Some(&*port.label) == label && request.task.as_ref().is_none_or(|task| *task == context.name)
    });
    let number = match (found, label) {
        (None, Some(label)) => {
            label.parse().map_err(|_| format!("names the port {label:?}, which the group lacks"))?
        }
        _ => 0,
    };
    if mode == AddressMode::Host {
        return Ok(found.map_or((None, number), |(_, port)| (Some(port.address.ip()), port.address.port())));
    }
    let (layout, id) = (&context.host.layout, context.alloc.state.id);
    let inside = match mode {
        AddressMode::InsideIpv6 => {
            Some(netns::ipv6_address(layout, id).ok_or("wants an IPv6 address, which its group lacks")?)
        }
        _ => netns::address(layout, id).or_else(|| context.hook_state().get(TASK_ADDRESS)),
    };
    let inside = inside
        .ok_or("has an `address_mode` that needs a bridge, or a container with a network of its own")?;
    Ok((
        Some(inside),
        found.map_or(number, |(request, port)| {
            context.task.driver.mapped_port(&port.label).or(request.to).unwrap_or(port.address.port())
        }),
    ))
}
