//! What `/metrics` shows. Counters count since the agent started; gauges are set at each scrape.

use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Instant;

use prometheus::core::Collector;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    TextEncoder,
};
use taskward_model::lifecycle::{Event, EventKind, Exit, Witness};
use taskward_model::ports::CollisionKind;

/// Bucket bounds in seconds, ranging from an immediate restart to an image pull.
const BUCKETS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 300.0];

pub static METRICS: LazyLock<Metrics> =
    LazyLock::new(|| Metrics::new().expect("the names are valid and distinct"));

pub struct Metrics {
    registry: Registry,
    pub allocations: IntGaugeVec,
    pub oldest_wait: GaugeVec,
    pub bpf_active: IntGauge,
    pub bpf_features: IntGaugeVec,
    pub docker_healthy: IntGauge,
    pub servers_connected: IntGauge,
    pub node_eligible: IntGauge,
    pub supervisor_connected: IntGauge,
    /// A vector with no labels, so that a standalone node has no such series.
    heartbeat_age: GaugeVec,
    /// When the last answered heartbeat was sent or, before the first, when the agent started.
    last_heartbeat: Mutex<Instant>,
    pub port_leases: IntGauge,
    pub collections_stuck: IntGauge,
    exits: IntCounterVec,
    restarts: IntCounter,
    collisions: IntCounterVec,
    pub binds_dropped: IntCounter,
    pub port_scans: IntCounter,
    pub log_bytes_dropped: IntCounter,
    log_gaps: IntCounter,
    pub supervisor_starts: IntCounter,
    pub store_failures: IntCounter,
    pub own_lines_dropped: IntCounter,
    pub task_start: Histogram,
    exit_notice: Histogram,
    pub store_write: Histogram,
    pub api_request: Histogram,
    heartbeat: Histogram,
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
        let bpf_features =
            Opts::new("bpf_feature_active", "1 if the kernel has accepted the feature's programs.");
        let heartbeat_age = Opts::new("heartbeat_age_seconds", "Time since a server last took a heartbeat.");
        let latency = |name, help| {
            add(&registry, Histogram::with_opts(HistogramOpts::new(name, help).buckets(BUCKETS.into())))
        };
        let build = Opts::new("build_info", "Always 1.").const_label("version", env!("CARGO_PKG_VERSION"));
        add(&registry, IntGauge::with_opts(build))?.set(1);
        let metrics = Self {
            heartbeat_age: add(&registry, GaugeVec::new(heartbeat_age, &[]))?,
            last_heartbeat: Mutex::new(Instant::now()),
            supervisor_connected: gauge("supervisor_connected", "1 if a supervisor answers the agent.")?,
            task_start: latency("task_start_seconds", "From the decision to start a run until it runs.")?,
            exit_notice: latency("exit_notice_seconds", "From a task's death until its status shows it.")?,
            store_write: latency("store_write_seconds", "Writing one batch to the store.")?,
            api_request: latency("api_request_seconds", "Answering on api.sock, less any wait asked for.")?,
            heartbeat: latency("heartbeat_seconds", "From sending a heartbeat until its answer.")?,
            allocations: add(&registry, IntGaugeVec::new(allocations, &["status"]))?,
            oldest_wait: add(&registry, GaugeVec::new(oldest_wait, &["reason"]))?,
            bpf_active: gauge("bpf_active", "1 if the kernel has accepted every BPF program.")?,
            bpf_features: add(&registry, IntGaugeVec::new(bpf_features, &["feature"]))?,
            docker_healthy: gauge(
                "docker_healthy",
                "1 if the Docker Engine answered when it was last asked.",
            )?,
            servers_connected: gauge(
                "servers_connected",
                "1 if a cluster's server is taking our heartbeats.",
            )?,
            node_eligible: gauge(
                "node_eligible",
                "0 if a cluster's servers place no new work on this node.",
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
            log_gaps: counter("log_gaps_total", "Times that output of a task was or may have been lost.")?,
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
        };
        metrics.node_eligible.set(1);
        // Create each series now, since Prometheus's `increase` misses the first rise of a new series.
        CollisionKind::ALL.iter().for_each(|kind| _ = metrics.collisions.with_label_values(&[kind.as_str()]));
        metrics.exits.with_label_values(&["unknown", "none"]);
        for cause in ["code", "signal", "oom"] {
            Witness::ALL
                .iter()
                .for_each(|witness| _ = metrics.exits.with_label_values(&[cause, witness.as_str()]));
        }
        Ok(metrics)
    }

    /// A server has answered the heartbeat that was sent at this instant.
    pub fn note_heartbeat(&self, sent: Instant) {
        self.heartbeat.observe(sent.elapsed().as_secs_f64());
        *self.last_heartbeat.lock().unwrap_or_else(PoisonError::into_inner) = sent;
    }

    pub fn count(&self, event: &Event) {
        match &event.kind {
            EventKind::Terminated { exit, oom_killed, .. } => {
                self.exit_notice.observe((crate::clock::now().wall - event.time).max(0) as f64 / 1e9);
                let (cause, witness) = match exit {
                    Exit::Code(1.., witness) | Exit::Signal(_, witness) if *oom_killed => {
                        ("oom", Some(witness))
                    }
                    Exit::Code(_, witness) => ("code", Some(witness)),
                    Exit::Signal(_, witness) => ("signal", Some(witness)),
                    Exit::OutOfMemory(witness) => ("oom", Some(witness)),
                    Exit::Unknown(_) => ("unknown", None),
                };
                let witness = witness.map_or("none", |witness| witness.as_str());
                self.exits.with_label_values(&[cause, witness]).inc();
            }
            EventKind::LogGap(_) => self.log_gaps.inc(),
            EventKind::Restarting { .. } => self.restarts.inc(),
            EventKind::PortCollision(collision) => {
                self.collisions.with_label_values(&[collision.kind.as_str()]).inc()
            }
            _ => {}
        }
    }

    pub fn render(&self, is_in_cluster: bool) -> prometheus::Result<String> {
        if is_in_cluster {
            let age = self.last_heartbeat.lock().unwrap_or_else(PoisonError::into_inner).elapsed();
            self.heartbeat_age.with_label_values::<&str>(&[]).set(age.as_secs_f64());
        }
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}
