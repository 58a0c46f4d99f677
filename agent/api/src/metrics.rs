//! Metrics derived from the allocations. A task's series are rebuilt at each scrape, so they vanish with the task.

use std::collections::BTreeMap;
use std::fmt::Write;

use taskward_ebpf::Feature;
use taskward_model::lifecycle::{Alloc, ClientStatus, Collection, Reason};
use taskward_model::time::Wall;
use taskward_reconciler::Reconciler;
use taskward_runtime::clock;
use taskward_runtime::host::{Bpf, Host};
use taskward_runtime::metrics::METRICS;
use taskward_supervisor::main_cgroup;
use taskward_sys::cgroup::Cgroup;
use taskward_sys::controllers::{Pressure, Usage};

/// A task of a live allocation that has had a run.
pub struct MeteredTask {
    labels: String,
    cgroup: Cgroup,
    /// When the task started. `None` unless its status is `running`.
    started: Option<Wall>,
    memory_limit: Option<u64>,
}

struct Reading<'a> {
    subject: &'a MeteredTask,
    usage: Usage,
    memory: u64,
}

impl MeteredTask {
    fn all<'a>(host: &'a Host, alloc: &'a Alloc) -> impl Iterator<Item = Self> + 'a {
        let state = &alloc.state;
        state.tasks.iter().filter(|(_, task)| task.has_run()).map(move |(name, task)| Self {
            // Prometheus keeps the label `job` for itself.
            labels: format!(
                "alloc_id=\"{}\",group=\"{}\",job_id=\"{}\",namespace=\"{}\",task=\"{}\"",
                state.id,
                escape(&state.group.0),
                escape(&state.job.id.0),
                escape(&state.job.namespace.0),
                escape(&name.0)
            ),
            cgroup: host.cgroup(state.id, name, task.run),
            started: task.process.filter(|_| task.is_running()).map(|process| process.started),
            memory_limit: alloc.task(name).and_then(|task| task.resources.memory().0),
        })
    }

    fn processes(&self) -> Cgroup {
        main_cgroup(&self.cgroup).unwrap_or_else(|| self.cgroup.clone())
    }

    fn read(&self, host: &Host) -> Reading<'_> {
        let cgroup = self.processes();
        let usage = host.controllers.usage(&cgroup);
        let memory = usage.memory.unwrap_or_else(|| taskward_operations::usage::resident(&cgroup)).total;
        Reading { subject: self, usage, memory }
    }

    fn has_processes(&self) -> bool {
        self.processes().events().and_then(|events| events.populated()).unwrap_or(false)
    }
}

/// Returns the tasks whose cgroups are to be read.
pub fn set_gauges(host: &Host, reconciler: &Reconciler) -> Vec<MeteredTask> {
    let allocs = || reconciler.allocs();
    for status in ClientStatus::ALL {
        let count = allocs().filter(|alloc| alloc.client_status() == status).count();
        METRICS.allocations.with_label_values(&[status.as_str()]).set(count as i64);
    }
    let is_stuck = |alloc: &Alloc| matches!(alloc.state.collection, Some(Collection::Stuck(_)));
    METRICS.collections_stuck.set(allocs().filter(|alloc| is_stuck(alloc)).count() as i64);
    METRICS.bpf_active.set((host.bpf == Bpf::Active).into());
    for feature in Feature::ALL {
        METRICS.bpf_features.with_label_values(&[feature.name()]).set(host.bpf.has(feature).into());
    }
    METRICS.port_leases.set(reconciler.leased_ports().count() as i64);
    METRICS.supervisor_connected.set(reconciler.has_supervisor().into());

    let now = clock::now().instant;
    let mut oldest: BTreeMap<Reason, f64> = Reason::ALL.iter().map(|&reason| (reason, 0.0)).collect();
    let unfinished = allocs().filter(|alloc| !alloc.has_ended() || is_stuck(alloc));
    for (_, explanation) in unfinished.flat_map(|alloc| reconciler.explain(alloc)) {
        if let Some(age) = explanation.wait.and_then(|reason| oldest.get_mut(&reason)) {
            *age = age.max(now.since(explanation.since.instant).as_secs_f64());
        }
    }
    for (reason, age) in oldest {
        METRICS.oldest_wait.with_label_values(&[reason.as_str()]).set(age);
    }
    allocs().filter(|alloc| !alloc.has_ended()).flat_map(|alloc| MeteredTask::all(host, alloc)).collect()
}

/// This blocks while reading the tasks' cgroups.
pub fn render(host: &Host, tasks: &[MeteredTask]) -> prometheus::Result<String> {
    let mut text = METRICS.render(host.config.cluster().is_some())?;
    render_tasks(host, tasks, &mut text);
    Ok(text)
}

pub fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

pub fn heading(text: &mut String, name: &str, kind: &str, help: &str) {
    let _ = writeln!(text, "# HELP taskward_{name} {help}\n# TYPE taskward_{name} {kind}");
}

/// Written as text, since a registry would hold several copies of each label of thousands of tasks.
fn render_tasks(host: &Host, tasks: &[MeteredTask], text: &mut String) {
    let (running, others): (Vec<_>, Vec<_>) = tasks.iter().partition(|task| task.started.is_some());
    heading(text, "tasks_unreported", "gauge", "Tasks that have a process, and whose status is not running.");
    let unreported = others.iter().filter(|task| task.has_processes()).count();
    let _ = writeln!(text, "taskward_tasks_unreported {unreported}");

    let readings: Vec<_> = running.iter().map(|task| task.read(host)).collect();
    let mut family = |name, kind, help, value: fn(&Reading<'_>) -> Option<f64>| {
        heading(text, name, kind, help);
        for (reading, value) in readings.iter().filter_map(|reading| Some((reading, value(reading)?))) {
            let _ = writeln!(text, "taskward_{name}{{{}}} {value}", reading.subject.labels);
        }
    };
    family("task_cpu_seconds_total", "counter", "CPU time of the current run.", |it| {
        Some((it.usage.user + it.usage.system).as_secs_f64())
    });
    family(
        "task_cpu_throttled_seconds_total",
        "counter",
        "How long a CPU limit has held the current run back.",
        |it| Some(it.usage.throttled.as_secs_f64()),
    );
    family("task_memory_bytes", "gauge", "Memory in use, with the page cache.", |it| Some(it.memory as f64));
    family("task_memory_limit_bytes", "gauge", "The most memory that it may use.", |it| {
        Some(it.subject.memory_limit? as f64)
    });
    family("task_start_time_seconds", "gauge", "When the current run started, as Unix time.", |it| {
        Some((it.subject.started? / 1_000_000) as f64 / 1e3)
    });

    heading(
        text,
        "task_pressure_seconds_total",
        "counter",
        "How long a process of the current run has waited for a resource.",
    );
    for Reading { subject, usage, .. } in &readings {
        for (resource, pressure) in Pressure::RESOURCES.into_iter().zip(usage.pressure) {
            let Some(seconds) = pressure.map(|pressure| pressure.total.as_secs_f64()) else { continue };
            let _ = writeln!(
                text,
                "taskward_task_pressure_seconds_total{{{},resource=\"{resource}\"}} {seconds}",
                subject.labels
            );
        }
    }
}
