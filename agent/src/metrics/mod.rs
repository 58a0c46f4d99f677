//! What `/metrics` shows. Counters count since the agent started; gauges are set at each scrape.

use std::sync::LazyLock;

use prometheus::core::Collector;
use prometheus::{GaugeVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};
use taskward_model::lifecycle::{EventKind, Exit, Witness};

pub static METRICS: LazyLock<Metrics> =
    LazyLock::new(|| Metrics::new().expect("the names are valid and distinct"));

pub struct Metrics {
    registry: Registry,
    pub allocations: IntGaugeVec,
    pub oldest_wait: GaugeVec,
    pub bpf_active: IntGauge,
    pub docker_healthy: IntGauge,
    pub servers_connected: IntGauge,
    pub port_leases: IntGauge,
    pub collections_stuck: IntGauge,
    exits: IntCounterVec,
    restarts: IntCounter,
    collisions: IntCounterVec,
    pub binds_dropped: IntCounter,
    pub port_scans: IntCounter,
    pub log_bytes_dropped: IntCounter,
    pub supervisor_starts: IntCounter,
    pub store_failures: IntCounter,
    pub own_lines_dropped: IntCounter,
}

fn add<T: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<T>,
) -> prometheus::Result<T> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

impl Metrics {
    fn new() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("taskward".into()), None)?;
        let counter = |name, help| add(&registry, IntCounter::new(name, help));
        let counters = |name, help, labels| add(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let gauge = |name, help| add(&registry, IntGauge::new(name, help));
        let allocations = Opts::new("allocations", "Allocations, by client status.");
        let oldest_wait = Opts::new("oldest_wait_seconds", "Age of the oldest wait, by what it is for.");
        Ok(Self {
            allocations: add(&registry, IntGaugeVec::new(allocations, &["status"]))?,
            oldest_wait: add(&registry, GaugeVec::new(oldest_wait, &["reason"]))?,
            bpf_active: gauge("bpf_active", "1 if BPF programs record exits and guard ports.")?,
            docker_healthy: gauge(
                "docker_healthy",
                "1 if the Docker Engine answered when it was last asked.",
            )?,
            servers_connected: gauge(
                "servers_connected",
                "1 if a cluster's server is taking our heartbeats.",
            )?,
            port_leases: gauge("port_leases", "Port numbers that are leased.")?,
            collections_stuck: gauge(
                "collections_stuck",
                "Ended allocations whose directory could not be removed.",
            )?,
            exits: counters(
                "task_exits_total",
                "Exits, by cause and by how we learned of them.",
                &["cause", "witness"],
            )?,
            restarts: counter("task_restarts_total", "Restarts of tasks.")?,
            collisions: counters("port_collisions_total", "Port Collision events, by kind.", &["kind"])?,
            binds_dropped: counter(
                "bind_events_dropped_total",
                "Binds that the kernel had no room to report.",
            )?,
            port_scans: counter("port_scans_total", "Scans of the open sockets.")?,
            log_bytes_dropped: counter(
                "log_dropped_bytes_total",
                "Output of tasks that could not be written.",
            )?,
            supervisor_starts: counter(
                "supervisor_starts_total",
                "Supervisors that this agent has started.",
            )?,
            store_failures: counter("store_failures_total", "Writes to the store that failed.")?,
            own_lines_dropped: counter(
                "agent_log_dropped_lines_total",
                "Lines of our own log that nobody read in time.",
            )?,
            registry,
        })
    }

    pub fn count(&self, event: &EventKind) {
        match event {
            EventKind::Terminated { exit, oom_killed, .. } => {
                let (cause, witness) = match exit {
                    Exit::Code(1.., witness) | Exit::Signal(_, witness) if *oom_killed => {
                        ("oom", Some(witness))
                    }
                    Exit::Code(_, witness) => ("code", Some(witness)),
                    Exit::Signal(_, witness) => ("signal", Some(witness)),
                    Exit::OutOfMemory(witness) => ("oom", Some(witness)),
                    Exit::Unknown(_) => ("unknown", None),
                };
                let witness = witness.map_or("none", |witness| match witness {
                    Witness::Wait => "wait",
                    Witness::Slot => "slot",
                    Witness::Pidfd => "pidfd",
                    Witness::Zombie => "zombie",
                    Witness::Engine => "engine",
                });
                self.exits.with_label_values(&[cause, witness]).inc();
            }
            EventKind::Restarting { .. } => self.restarts.inc(),
            EventKind::PortCollision(collision) => {
                self.collisions.with_label_values(&[collision.kind.as_str()]).inc()
            }
            _ => {}
        }
    }

    pub fn render(&self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}
