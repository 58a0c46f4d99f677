//! The commands that only read: `status` and `ports`.

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;

use anyhow::Result;
use taskward_model::ids::AllocId;
use taskward_operations::types::{
    Allocation, Attention, GroupSummary, Holder, JobStub, Launch, LeaseState, Note, Ports, Problem, Why, word,
};

use super::client::Client;
use super::format::{self, clock_time, date, moment, printable, state, table};
use super::target::{self, Target, current};

/// With more allocations than this, `status` leaves their events to `events`.
const MAX_WITH_EVENTS: usize = 5;

pub async fn status(client: &Client, target: Option<&str>, json: bool) -> Result<()> {
    let Some(name) = target else {
        if json {
            return format::json(&client.get::<Vec<Allocation>>("/v1/allocations?namespace=*").await?);
        }
        let jobs: Vec<JobStub> = client.get("/v1/jobs?namespace=*").await?;
        show_jobs(&jobs);
        show_schedules(client, &jobs).await?;
        return show_problems(client, |_| true).await;
    };
    let allocs = match target::find(client, name).await? {
        Target::Alloc(alloc) => vec![*alloc],
        Target::Job(job) => {
            let report = client.report(&job, 0).await?;
            if !json {
                say!("Job {:?} is at version {}", job.id.0, report.version);
                show_notes(&report.notes);
                say!();
                if !report.launches.is_empty() {
                    table(
                        "LAUNCH|ENDED|STATUS",
                        report
                            .launches
                            .iter()
                            .map(|it| vec![it.job_id.0.clone(), moment(it.ended), outcome(it).into()]),
                    );
                    say!();
                }
            }
            report.allocations
        }
    };
    if json {
        return format::json(&allocs);
    }
    let ids: HashSet<AllocId> = allocs.iter().map(|alloc| alloc.id).collect();
    show_allocations(allocs);
    show_problems(client, |alloc| ids.contains(&alloc)).await
}

/// Shows what is wrong with tasks whose status is simply `running`.
async fn show_problems(client: &Client, is_wanted: impl Fn(AllocId) -> bool) -> Result<()> {
    let Attention { tasks, .. } = client.get("/v1/taskward/why").await?;
    let problems = tasks
        .iter()
        .filter(|why| is_wanted(why.alloc_id))
        .flat_map(|why| why.problems.iter().map(move |it| (why, it)));
    let row = |(why, problem): (&Why, &Problem)| {
        let since = problem.since.map_or_else(|| "-".into(), moment);
        vec![why.alloc_id.short(), why.alloc_name.clone(), why.task.0.clone(), since, problem.text.clone()]
    };
    let rows: Vec<_> = problems.map(row).collect();
    if !rows.is_empty() {
        say!();
        table("ALLOC|NAME|TASK|SINCE|PROBLEM", rows);
    }
    Ok(())
}

fn outcome(launch: &Launch) -> &'static str {
    if launch.failed { "failed" } else { "complete" }
}

async fn show_schedules(client: &Client, jobs: &[JobStub]) -> Result<()> {
    let mut rows = Vec::new();
    for job in jobs.iter().filter(|job| job.periodic && !job.stop) {
        let report = client.report(&target::key(job), 0).await?;
        let (last, failed) = (report.launches.last(), report.launches.iter().filter(|it| it.failed).count());
        let columns = [
            report.next_launch.map(date),
            last.map(|it| moment(it.ended)),
            last.map(|it| outcome(it).into()),
            last.map(|_| format!("{failed} of the last {}", report.launches.len())),
        ];
        rows.push([job.id.0.clone()].into_iter().chain(columns.map(|it| it.unwrap_or("-".into()))).collect());
    }
    if !rows.is_empty() {
        say!();
        table("PERIODIC JOB|NEXT LAUNCH|LAST ENDED|STATUS|FAILED", rows);
    }
    Ok(())
}

/// A job's row counts the allocations of its launches, which have no rows of their own.
fn show_jobs(jobs: &[JobStub]) {
    if jobs.is_empty() {
        return say!("There are no jobs. Submit one with `taskward run FILE`.");
    }
    let mut families = BTreeMap::<_, Vec<&JobStub>>::new();
    let ids: HashSet<_> = jobs.iter().map(|job| (&job.namespace, &job.id.0)).collect();
    for job in jobs {
        let parent = Some(&job.parent_id).filter(|parent| ids.contains(&(&job.namespace, parent)));
        families.entry((&job.namespace, parent.unwrap_or(&job.id.0))).or_default().push(job);
    }
    let row = |family: &Vec<&JobStub>| {
        // A parent's id is the start of its children's, so it comes first.
        let (job, groups) = (family[0], || family.iter().flat_map(|job| job.job_summary.summary.values()));
        let counts: [fn(&GroupSummary) -> u32; 4] =
            [|it| it.starting, |it| it.running, |it| it.complete, |it| it.failed];
        let counts = counts.map(|count| groups().map(count).sum::<u32>().to_string());
        let status = word(job.status) + if job.stop { " (stopped)" } else { "" };
        [job.id.0.clone(), job.namespace.0.clone(), job.kind.clone(), status, job.version.to_string()]
            .into_iter()
            .chain(counts)
            .collect()
    };
    table("JOB|NAMESPACE|TYPE|STATUS|VERSION|PENDING|RUNNING|COMPLETE|FAILED", families.values().map(row));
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
            format!(
                "{}{}",
                alloc.job_version,
                if alloc.deployment_status.as_ref().is_some_and(|it| it.canary) { " (canary)" } else { "" }
            ),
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
            say!("\nTask {:?} of {} is {}", name.0, alloc.id.short(), state(&word(task.state)));
            let events = task
                .events
                .iter()
                .map(|event| vec![clock_time(event.time), event.kind.clone(), event.display_message.clone()]);
            table("TIME|EVENT|DESCRIPTION", events);
        }
    }
}

pub fn show_notes(notes: &[Note]) {
    for note in notes {
        say!("  {}", printable(&note.text));
        note.advice.iter().for_each(|advice| say!("    {advice}"));
    }
}

pub async fn ports(client: &Client, json: bool) -> Result<()> {
    let report: Ports = client.get("/v1/taskward/ports").await?;
    if json {
        return format::json(&report);
    }
    let describe = |holders: &[Holder], with_address: bool| {
        let one = |holder: &Holder| {
            let pid = holder.pid.map_or_else(|| "an unseen process".to_owned(), |pid| format!("pid {pid}"));
            let alloc = holder.alloc_id.map_or_else(|| "host".to_owned(), |id| id.short());
            let address = if with_address {
                format!(" on {}", SocketAddr::new(holder.address, holder.port))
            } else {
                String::new()
            };
            format!(
                "{} {} ({pid}, {alloc}){address}",
                holder.protocol,
                holder.command.as_deref().unwrap_or("?")
            )
        };
        if holders.is_empty() {
            "-".to_owned()
        } else {
            holders.iter().map(one).collect::<Vec<_>>().join(", ")
        }
    };
    let leases = report.leases.iter().map(|lease| {
        let address = SocketAddr::new(lease.address, lease.port).to_string();
        let (holders, conflicts) = (
            describe(&lease.holders, lease.state == LeaseState::Unserved),
            describe(&lease.conflicts, false),
        );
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
