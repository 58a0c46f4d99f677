//! `/v1/metrics`: the families of Nomad's client, with its names, labels and units.
//!
//! Nomad samples all the time. Here a scrape takes the sample, so a node that nobody scrapes does no work.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use taskward_model::ids::TaskName;
use taskward_model::job::Task;
use taskward_model::lifecycle::{Alloc, ClientStatus, EventKind, Stage, TaskState};
use taskward_nomad::messages::calls::{HostStats, Usage};
use taskward_operations::{Operations, host_usage, usage};
use taskward_runtime::blocking::aside;
use taskward_runtime::clock;
use taskward_runtime::host::Host;
use taskward_runtime::metrics::METRICS;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::error::{Error, Result};
use crate::metrics::escape;
use crate::query::Query;

/// Rates are measured over this long, unless `collection_interval` is shorter.
const WINDOW: Duration = Duration::from_secs(1);
/// How long an ended allocation's counters stay, so that a scrape sees how it ended.
const AFTERMATH: Duration = Duration::from_mins(2);
/// The counters among the families.
const COUNTERS: [&str; 7] = [
    "allocs.complete",
    "allocs.failed",
    "allocs.oom_killed",
    "allocs.restart",
    "allocs.running",
    "allocs.cpu.total_ticks_count",
    "host.cpu.total_ticks_count",
];

type Labels = Arc<BTreeMap<String, String>>;

/// Each family's series, by its name beneath `nomad.client`.
#[derive(Default)]
struct Families(BTreeMap<&'static str, Vec<(Labels, f64)>>);

#[derive(Deserialize)]
pub struct Parameters {
    #[serde(default)]
    format: String,
}

pub async fn serve(
    State(api): State<Operations>,
    Query(Parameters { format }): Query<Parameters>,
) -> Result<Response> {
    /// Anyone may ask, so all who do within an interval share one sample.
    static LATEST: Mutex<Option<(Instant, Arc<Families>)>> = Mutex::const_new(None);
    let telemetry = &api.host.config.telemetry;
    if format == "prometheus" && !telemetry.prometheus {
        return Err(Error::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "`telemetry.prometheus_metrics` is not set; Taskward's own are at /metrics",
        ));
    }
    let mut latest = LATEST.lock().await;
    let families = match latest.as_ref().filter(|(taken, _)| taken.elapsed() < telemetry.interval) {
        Some((_, families)) => Arc::clone(families),
        None => {
            let families = Arc::new(sample(&api).await?);
            Arc::clone(&latest.insert((Instant::now(), families)).1)
        }
    };
    let render = move || match &*format {
        "prometheus" => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], families.text()).into_response(),
        _ => Json(families.json()).into_response(),
    };
    aside(render).await.map_err(Error::internal)
}

async fn sample(api: &Operations) -> Result<Families> {
    let (host, mut families) = (&api.host, Families::default());
    let (telemetry, window) = (&host.config.telemetry, host.config.telemetry.interval.min(WINDOW));
    let (node, now) = (node_labels(api), clock::now().instant);
    let mut allocs: Vec<Alloc> =
        api.reconciler.read().allocs().filter(|alloc| alloc.state.collection.is_none()).cloned().collect();
    families.add_totals(host, &allocs, &node);
    allocs.retain(|alloc| !alloc.has_ended() || now.since(alloc.state.since.instant) < AFTERMATH);
    let mut running = Vec::new();
    for (alloc, (name, state)) in
        allocs.iter().flat_map(|alloc| alloc.state.tasks.iter().map(move |task| (alloc, task)))
    {
        let Some(task) = alloc.task(name) else { continue };
        let labels = task_labels(host, alloc, name, task);
        families.add_counters(state, &labels);
        running.extend(
            (telemetry.allocation_metrics && state.is_running())
                .then(|| (task, labels, host.cgroup(alloc.state.id, name, state.run))),
        );
    }
    let (reader, cgroups) =
        (Arc::clone(host), running.iter().map(|(.., cgroup)| cgroup.clone()).collect::<Vec<_>>());
    let of_tasks = async {
        if cgroups.is_empty() {
            Ok(Vec::new())
        } else {
            aside(move || usage::of_runs(&reader, cgroups, window)).await
        }
    };
    let of_host = async {
        if telemetry.node_metrics { host_usage::measure(host, window).await.map(Some) } else { Ok(None) }
    };
    let (of_tasks, of_host) = tokio::join!(of_tasks, of_host);
    for ((task, labels, _), (usage, busy)) in running.iter().zip(of_tasks.map_err(Error::internal)?) {
        families.add_usage(host, task, &usage, busy, labels);
    }
    of_host?.iter().for_each(|stats| families.add_host(host, stats, &node));
    families.0.retain(|name, _| telemetry.publishes(&format!("nomad.client.{name}")));
    Ok(families)
}

fn labels<'a>(host: &Host, own: impl IntoIterator<Item = (&'a str, String)>) -> Labels {
    let telemetry = &host.config.telemetry;
    let name =
        host.node().fact(if telemetry.uses_node_name { "node.unique.name" } else { "attr.unique.hostname" });
    let all =
        own.into_iter().chain((telemetry.names_host || telemetry.uses_node_name).then_some(("host", name)));
    let clean = |key: &str| {
        key.chars()
            .enumerate()
            .map(|(at, c)| if c.is_ascii_alphabetic() || (at > 0 && c.is_ascii_digit()) { c } else { '_' })
            .collect()
    };
    Arc::new(all.map(|(key, value)| (clean(key), value)).collect())
}

fn with(labels: &Labels, key: &str, value: &str) -> Labels {
    let mut labels = Arc::clone(labels);
    Arc::make_mut(&mut labels).insert(key.into(), value.into());
    labels
}

fn node_labels(api: &Operations) -> Labels {
    let (host, client) = (&api.host, &api.host.config.client);
    let is_cut_off = host.config.cluster().is_some() && METRICS.servers_connected.get() == 0;
    labels(
        host,
        [
            ("node_id", host.node().fact("node.unique.id")),
            ("datacenter", host.config.datacenter.clone()),
            (
                "node_class",
                if client.node_class.is_empty() { "none".into() } else { client.node_class.clone() },
            ),
            ("node_pool", client.node_pool.clone()),
            ("node_status", if is_cut_off { "initializing" } else { "ready" }.into()),
            (
                "node_scheduling_eligibility",
                if METRICS.node_eligible.get() == 1 { "eligible" } else { "ineligible" }.into(),
            ),
        ],
    )
}

fn task_labels(host: &Host, alloc: &Alloc, name: &TaskName, task: &Task) -> Labels {
    let (state, job) = (&alloc.state, &alloc.job.job);
    let own = [
        ("job", job.name.clone()),
        ("task_group", state.group.0.clone()),
        ("alloc_id", state.id.to_string()),
        ("task", name.0.clone()),
        ("namespace", state.job.namespace.0.clone()),
    ];
    let child = alloc.job.parent.iter().flat_map(|parent| {
        let launch = [("dispatch_id", "/dispatch-"), ("periodic_id", "/periodic-")].into_iter();
        launch
            .filter_map(|(key, mark)| Some((key, job.name.split_once(mark)?.1.to_owned())))
            .chain([("parent_id", parent.0.clone())])
    });
    let is_wanted = |key: &String| {
        host.config.telemetry.meta_labels.as_ref().is_some_and(|keys| keys.is_empty() || keys.contains(key))
    };
    let meta = task.meta.merged().into_iter();
    // A job's `meta` comes first, so that it cannot replace one of the other labels.
    labels(
        host,
        meta.filter(|(key, _)| is_wanted(key) && !key.is_empty())
            .map(|(key, value)| (&**key, value.clone()))
            .chain(own)
            .chain(child),
    )
}

/// Nomad adds the rate in MHz to such a counter once in each interval.
fn ticks_count(host: &Host, busy_seconds: f64) -> f64 {
    usage::ticks(host, 100.0 * busy_seconds) / host.config.telemetry.interval.as_secs_f64()
}

impl Families {
    fn add<const N: usize>(&mut self, labels: &Labels, values: [(&'static str, f64); N]) {
        values
            .into_iter()
            .for_each(|(name, value)| self.0.entry(name).or_default().push((Arc::clone(labels), value)));
    }

    fn add_totals(&mut self, host: &Host, allocs: &[Alloc], node: &Labels) {
        let is_blocked = |alloc: &Alloc| alloc.state.stage == Stage::AwaitingPredecessor;
        let count = |is_counted: &dyn Fn(&Alloc) -> bool| {
            allocs.iter().filter(|alloc| is_counted(alloc)).count() as f64
        };
        let tasks = |is_counted: fn(&TaskState) -> bool| {
            allocs.iter().flat_map(|alloc| alloc.state.tasks.values()).filter(|task| is_counted(task)).count()
                as f64
        };
        self.add(
            node,
            [
                ("allocations.migrating", count(&|alloc| is_blocked(alloc) && alloc.may_migrate())),
                ("allocations.blocked", count(&|alloc| is_blocked(alloc) && !alloc.may_migrate())),
                (
                    "allocations.pending",
                    count(&|alloc| !is_blocked(alloc) && alloc.client_status() == ClientStatus::Pending),
                ),
                ("allocations.running", count(&|alloc| alloc.client_status() == ClientStatus::Running)),
                (
                    "allocations.terminal",
                    count(&|alloc| {
                        matches!(alloc.client_status(), ClientStatus::Complete | ClientStatus::Failed)
                    }),
                ),
                ("tasks.pending", tasks(|task| !task.is_running() && !task.is_dead())),
                ("tasks.running", tasks(TaskState::is_running)),
                ("tasks.dead", tasks(TaskState::is_dead)),
            ],
        );
        if !host.config.telemetry.node_metrics {
            return;
        }
        let groups = || allocs.iter().filter(|alloc| !alloc.has_ended()).filter_map(Alloc::group);
        let sum = |amount: &dyn Fn(&Task) -> u64| {
            groups()
                .flat_map(|group| group.tasks.values())
                .map(|task| amount(task) as f64)
                .fold(0.0, |sum, it| sum + it)
        };
        let (mhz, resources) = (host.node().mhz_a_core(), &host.resources);
        let (cpu, memory) =
            (sum(&|task| task.resources.compute_mhz(mhz)), sum(&|task| task.resources.memory_mb.into()));
        let disk = groups().map(|group| u64::from(group.disk_mb)).sum::<u64>() as f64;
        self.add(
            node,
            [
                ("allocated.cpu", cpu),
                ("allocated.memory", memory),
                ("allocated.disk", disk),
                (
                    "allocated.max_memory",
                    sum(&|task| most_memory_mb(task).unwrap_or(task.resources.memory_mb.into())),
                ),
                ("unallocated.cpu", resources.capacity.cpu_mhz as f64 - cpu),
                ("unallocated.memory", resources.capacity.memory_mb as f64 - memory),
                (
                    "unallocated.disk",
                    resources.disk_mb as f64 - f64::from(host.config.client.reserved_disk_mb) - disk,
                ),
            ],
        );
    }

    /// As in Nomad, a counter has no series until it has counted something.
    fn add_counters(&mut self, task: &TaskState, labels: &Labels) {
        let oom_kills =
            task.events.iter().filter(|event| matches!(event.kind, EventKind::OutOfMemory(_))).count() as u32;
        let counts = [
            ("allocs.running", if task.has_run() { task.restarts + 1 } else { 0 }),
            ("allocs.restart", task.restarts),
            ("allocs.oom_killed", oom_kills),
            ("allocs.failed", task.has_failed().into()),
            ("allocs.complete", (task.is_dead() && !task.has_failed()).into()),
        ];
        counts
            .into_iter()
            .filter(|&(_, count)| count > 0)
            .for_each(|(name, count)| self.add(labels, [(name, count.into())]));
    }

    fn add_usage(
        &mut self,
        host: &Host,
        task: &Task,
        Usage { memory_stats: memory, cpu_stats: cpu }: &Usage,
        busy: Duration,
        labels: &Labels,
    ) {
        const MIB: f64 = (1 << 20) as f64;
        self.add(
            labels,
            [
                ("allocs.memory.rss", memory.rss as f64),
                ("allocs.memory.cache", memory.cache as f64),
                ("allocs.memory.swap", memory.swap as f64),
                ("allocs.memory.usage", memory.usage as f64),
                ("allocs.memory.allocated", f64::from(task.resources.memory_mb) * MIB),
                ("allocs.cpu.allocated", task.resources.compute_mhz(host.node().mhz_a_core()) as f64),
                ("allocs.cpu.total_percent", cpu.percent),
                ("allocs.cpu.user", cpu.user_mode),
                ("allocs.cpu.system", cpu.system_mode),
                ("allocs.cpu.throttled_time", cpu.throttled_time as f64),
                ("allocs.cpu.throttled_periods", cpu.throttled_periods as f64),
                ("allocs.cpu.total_ticks", cpu.total_ticks),
                ("allocs.cpu.total_ticks_count", ticks_count(host, busy.as_secs_f64())),
            ],
        );
        most_memory_mb(task)
            .into_iter()
            .for_each(|most| self.add(labels, [("allocs.memory.max_allocated", most as f64 * MIB)]));
    }

    fn add_host(&mut self, host: &Host, stats: &HostStats, node: &Labels) {
        let memory = &stats.memory;
        self.add(
            node,
            [
                ("uptime", stats.uptime as f64),
                ("host.memory.total", memory.total as f64),
                ("host.memory.available", memory.available as f64),
                ("host.memory.used", memory.used as f64),
                ("host.memory.free", memory.free as f64),
            ],
        );
        for cpu in &stats.cpus {
            self.add(
                &with(node, "cpu", &cpu.name),
                [
                    ("host.cpu.total", cpu.total_percent),
                    ("host.cpu.total_percent", cpu.total_percent),
                    ("host.cpu.user", cpu.user),
                    ("host.cpu.system", cpu.system),
                    ("host.cpu.idle", cpu.idle),
                    ("host.cpu.total_ticks", cpu.total_ticks),
                    ("host.cpu.total_ticks_count", ticks_count(host, cpu.busy_seconds)),
                ],
            );
        }
        for disk in &stats.disk_stats {
            self.add(
                &with(node, "disk", &disk.device),
                [
                    ("host.disk.size", disk.size as f64),
                    ("host.disk.used", disk.used as f64),
                    ("host.disk.available", disk.available as f64),
                    ("host.disk.used_percent", disk.used_percent),
                    ("host.disk.inodes_percent", disk.inodes_used_percent),
                ],
            );
        }
    }

    fn text(&self) -> String {
        let mut text = String::new();
        for (dotted, series) in &self.0 {
            let (name, kind) = (
                format!("nomad_client_{}", dotted.replace('.', "_")),
                if COUNTERS.contains(dotted) { "counter" } else { "gauge" },
            );
            let _ = writeln!(text, "# HELP {name} {name}\n# TYPE {name} {kind}");
            for (labels, value) in series {
                let labels: Vec<_> =
                    labels.iter().map(|(key, value)| format!("{key}=\"{}\"", escape(value))).collect();
                let _ = writeln!(text, "{name}{{{}}} {value}", labels.join(","));
            }
        }
        text
    }

    /// In this form Nomad's counters hold only the last interval, which a sample on demand cannot know.
    fn json(&self) -> Value {
        let gauges = self.0.iter().filter(|(name, _)| !COUNTERS.contains(name));
        let gauges = gauges.flat_map(|(name, series)| series.iter().map(move |(labels, value)| json!({"Name": format!("nomad.client.{name}"), "Value": value, "Labels": labels})));
        let time = jiff::Timestamp::now().strftime("%F %T +0000 UTC").to_string();
        json!({"Timestamp": time, "Gauges": gauges.collect::<Value>(), "Counters": [], "Samples": [], "Points": []})
    }
}

fn most_memory_mb(task: &Task) -> Option<u64> {
    task.resources.memory_max_mb.filter(|&most| most > 0).map(|most| most as u64)
}
