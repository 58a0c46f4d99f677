//! Metrics by job. A child job counts for its parent, and a job's series go when the node forgets the job.

use std::collections::BTreeMap;
use std::fmt::Write;

use taskward_model::ids::JobKey;
use taskward_model::lifecycle::Cause;
use taskward_model::time::Wall;
use taskward_operations::Operations;
use taskward_reconciler::{JobCounters, Launches};

use crate::metrics::{escape, heading};

struct Job {
    labels: String,
    counters: JobCounters,
    launches: Option<Launches>,
    failing_checks: usize,
}

pub fn render(api: &Operations) -> String {
    let (jobs, mut text) = (jobs(api), String::new());
    heading(
        &mut text,
        "job_failures_total",
        "counter",
        "Runs that ended when they should not have, or did not start.",
    );
    // Every series is there from the start, since Prometheus's `increase` misses the first rise of a new one.
    let causes = || {
        Cause::ALL.into_iter().filter(|&cause| cause != Cause::Stopped).map(Cause::as_str).chain(["start"])
    };
    for (job, cause) in jobs.iter().flat_map(|job| causes().map(move |cause| (job, cause))) {
        let count = job.counters.failures.get(cause).unwrap_or(&0);
        let _ = writeln!(text, "taskward_job_failures_total{{cause=\"{cause}\",{}}} {count}", job.labels);
    }

    let mut family = |name, kind, help, value: fn(&Job) -> Option<u64>| {
        heading(&mut text, name, kind, help);
        for (job, value) in jobs.iter().filter_map(|job| Some((job, value(job)?))) {
            let _ = writeln!(text, "taskward_{name}{{{}}} {value}", job.labels);
        }
    };
    family("job_restarts_total", "counter", "Restarts of its tasks.", |job| Some(job.counters.restarts));
    family("job_oom_kills_total", "counter", "Out of Memory events of its tasks.", |job| {
        Some(job.counters.oom_kills)
    });
    family("job_failing_checks", "gauge", "Checks that do not pass now.", |job| {
        Some(job.failing_checks as u64)
    });
    family("job_last_success_timestamp_seconds", "gauge", "When a launch last succeeded, or 0.", |job| {
        Some(seconds(job.launches?.last_success))
    });
    family("job_last_failure_timestamp_seconds", "gauge", "When a launch last failed, or 0.", |job| {
        Some(seconds(job.launches?.last_failure))
    });
    text
}

fn jobs(api: &Operations) -> Vec<Job> {
    let (reconciler, mut failing) = (api.reconciler.read(), BTreeMap::<JobKey, usize>::new());
    for job in reconciler.job_states() {
        let checks = job.allocs.iter().map(|alloc| api.hooks.failing_checks(alloc.state.id).len());
        *failing.entry(job.entry.family()).or_default() += checks.sum::<usize>();
    }
    let job = |(key, (counters, launches)): (JobKey, _)| Job {
        labels: format!("job_id=\"{}\",namespace=\"{}\"", escape(&key.id.0), escape(&key.namespace.0)),
        failing_checks: failing.get(&key).copied().unwrap_or(0),
        counters,
        launches,
    };
    reconciler.job_metrics().into_iter().map(job).collect()
}

fn seconds(time: Option<Wall>) -> u64 {
    (time.unwrap_or(0) / 1_000_000_000).max(0).cast_unsigned()
}
