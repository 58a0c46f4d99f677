//! The commands that only read: `status`, `logs`, `why` and `ports`.

use std::io::Write;
use std::net::SocketAddr;

use anyhow::Result;
use taskward_model::lifecycle::ClientStatus;
use taskward_supervisor::logs::Stream;

use super::client::Client;
use super::format::{clock_time, moment, printable, table};
use super::target::{self, current, resolve};
use crate::api::types::{Allocation, Holder, JobReport, JobStub, Ports, Why, word};

/// With more allocations than this, `status` leaves their events to `--json`.
const MAX_WITH_EVENTS: usize = 5;

pub async fn status(client: &Client, job: Option<&str>, json: bool) -> Result<()> {
    let report = match job {
        Some(name) => Some(client.report(&client.job(name).await?, 0).await?),
        None => None,
    };
    match report {
        Some(report) if json => say!("{}", serde_json::to_string_pretty(&report.allocations)?),
        Some(report) => {
            say!("Job {:?} is at version {}", job.unwrap_or_default(), report.version);
            show_notes(&report);
            say!();
            show_allocations(report.allocations);
        }
        None => {
            let allocs: Vec<Allocation> = client.get("/v1/allocations").await?;
            if json {
                say!("{}", serde_json::to_string_pretty(&allocs)?);
            } else {
                show_jobs(&client.get::<Vec<_>>("/v1/jobs").await?, &allocs);
            }
        }
    }
    Ok(())
}

fn show_jobs(jobs: &[JobStub], allocs: &[Allocation]) {
    if jobs.is_empty() {
        return say!("There are no jobs. Submit one with `taskward run FILE`.");
    }
    let row = |job: &JobStub| {
        let own =
            || allocs.iter().filter(|alloc| (&alloc.namespace, &alloc.job_id) == (&job.namespace, &job.id));
        let counts = ClientStatus::ALL
            .map(|status| own().filter(|alloc| alloc.client_status == status).count().to_string());
        let status = word(job.status) + if job.stop { " (stopped)" } else { "" };
        [job.id.0.clone(), job.namespace.0.clone(), job.kind.clone(), status, job.version.to_string()]
            .into_iter()
            .chain(counts)
            .collect()
    };
    table("JOB|NAMESPACE|TYPE|STATUS|VERSION|PENDING|RUNNING|COMPLETE|FAILED", jobs.iter().map(row));
}

fn show_allocations(allocs: Vec<Allocation>) {
    let row = |alloc: &Allocation| {
        let ports = alloc
            .allocated_resources
            .shared
            .ports
            .iter()
            .map(|port| format!("{}={}", port.label, port.value));
        vec![
            alloc.id.short(),
            alloc.name.clone(),
            alloc.job_version.to_string(),
            word(alloc.desired_status),
            word(alloc.client_status),
            alloc.task_states.values().map(|task| task.restarts).sum::<u32>().to_string(),
            moment(alloc.modify_time),
            ports.collect::<Vec<_>>().join(" "),
        ]
    };
    table("ALLOC|NAME|VERSION|DESIRED|STATUS|RESTARTS|CHANGED|PORTS", allocs.iter().map(row));

    let current = current(allocs);
    for alloc in current.iter().filter(|_| current.len() <= MAX_WITH_EVENTS) {
        for (name, task) in &alloc.task_states {
            say!("\nTask {:?} of {} is {}", name.0, alloc.id.short(), word(task.state));
            let events = task
                .events
                .iter()
                .map(|event| vec![clock_time(event.time), event.kind.clone(), event.display_message.clone()]);
            table("TIME|EVENT|DESCRIPTION", events);
        }
    }
}

pub async fn logs(
    client: &Client,
    target: &str,
    task: Option<String>,
    follow: bool,
    stderr: bool,
) -> Result<()> {
    let (alloc, task) = target::task(client, target, task).await?;
    let mut out = std::io::stdout();
    let stream = if stderr { Stream::Stderr } else { Stream::Stdout };
    client
        .logs(alloc, &task, stream, follow, |bytes| out.write_all(bytes).and_then(|()| out.flush()).is_ok())
        .await
}

pub async fn why(client: &Client, target: &str) -> Result<()> {
    let allocs = resolve(client, target).await?;
    if let Some(job) = client.find_job(target).await? {
        let report = client.report(&job, 0).await?;
        say!("Job {:?} is at version {}, submitted {}", job.id.0, report.version, moment(report.submit_time));
        show_notes(&report);
        if allocs.is_empty() && report.notes.is_empty() {
            say!("  it has no allocations, because each group's count is 0");
        }
    }
    for alloc in allocs {
        say!("{} {} is {}", alloc.id.short(), printable(&alloc.name), word(alloc.client_status));
        for why in client.get::<Vec<Why>>(&format!("/v1/taskward/why/{}", alloc.id)).await? {
            say!("  task {:?}: {}", why.task.0, printable(&why.text));
            say!("    since {}", moment(why.since));
            why.advice.iter().for_each(|advice| say!("    {}", printable(advice)));
        }
    }
    Ok(())
}

pub fn show_notes(report: &JobReport) {
    for note in &report.notes {
        say!("  {}", printable(&note.text));
        note.advice.iter().for_each(|advice| say!("    {advice}"));
    }
}

pub async fn ports(client: &Client, json: bool) -> Result<()> {
    let report: Ports = client.get("/v1/taskward/ports").await?;
    if json {
        say!("{}", serde_json::to_string_pretty(&report)?);
        return Ok(());
    }
    let describe = |holders: &[Holder]| {
        let one = |holder: &Holder| {
            let pid = holder.pid.map_or_else(|| "an unseen process".to_owned(), |pid| format!("pid {pid}"));
            let alloc = holder.alloc_id.map_or_else(|| "host".to_owned(), |id| id.short());
            format!("{} {} ({pid}, {alloc})", holder.protocol, holder.command.as_deref().unwrap_or("?"))
        };
        if holders.is_empty() {
            "-".to_owned()
        } else {
            holders.iter().map(one).collect::<Vec<_>>().join(", ")
        }
    };
    let leases = report.leases.iter().map(|lease| {
        let address = SocketAddr::new(lease.address, lease.port).to_string();
        let (holders, conflicts) = (describe(&lease.holders), describe(&lease.conflicts));
        vec![
            address,
            lease.label.clone(),
            lease.alloc_id.short(),
            lease.alloc_name.clone(),
            word(lease.state),
            holders,
            conflicts,
        ]
    });
    table("LEASE|LABEL|ALLOC|NAME|STATE|HOLDERS|CONFLICTS", leases);
    if !report.binds.is_empty() {
        let yes_no = |flag| if flag { "yes" } else { "no" }.to_owned();
        let binds = report.binds.iter().map(|bind| {
            let address = format!("{}/{}", SocketAddr::new(bind.address, bind.port), bind.protocol);
            let pid = bind.pid.map_or_else(|| "-".to_owned(), |pid| pid.to_string());
            vec![
                address,
                bind.alloc_id.short(),
                bind.task.0.clone(),
                pid,
                yes_no(bind.leased),
                yes_no(bind.open),
            ]
        });
        say!();
        table("BOUND|ALLOC|TASK|PID|LEASED|OPEN", binds);
    }
    Ok(())
}
