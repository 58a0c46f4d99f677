//! The page's markup. `html!` escapes all that is spliced into it.

use std::net::SocketAddr;
use std::time::Duration;

use maud::{DOCTYPE, Markup, html};
use taskward_model::lifecycle::{Alloc, EventKind, Explanation, TaskState};
use taskward_model::time::{Span, Wall};
use taskward_operations::types::{Holder, LeaseState, Ports, Why, word};
use taskward_operations::views;
use taskward_runtime::clock;
use taskward_runtime::host::{Bpf, Host};

use super::Overview;
use super::timeline::{self, Run};

const SHORTEST_WINDOW: Duration = Duration::from_secs(10);
const LONGEST_WINDOW: Duration = Duration::from_hours(1);

/// The time that every timeline covers.
#[derive(Clone, Copy)]
struct Axis {
    now: Wall,
    window: Duration,
}

impl Axis {
    fn age(self, time: Wall) -> Duration {
        Duration::from_nanos((self.now - time).max(0).cast_unsigned())
    }

    fn ago(self, time: Wall) -> Span {
        Span(Duration::from_secs(self.age(time).as_secs()))
    }

    /// The position of a time on the axis, in percent from the left.
    fn place(self, time: Wall) -> f64 {
        100.0 * (1.0 - self.age(time).div_duration_f64(self.window)).max(0.0)
    }
}

pub fn page(host: &Host, overview: &Overview) -> Markup {
    let name = host.node().fact("node.unique.name");
    let mut axis = Axis { now: clock::now().wall, window: LONGEST_WINDOW };
    let oldest = overview.allocs.iter().map(|(alloc, _)| axis.ago(alloc.state.created).0).max();
    let fitting =
        (oldest.unwrap_or_default() + Duration::from_secs(1)).clamp(SHORTEST_WINDOW, LONGEST_WINDOW);
    axis.window = overview.window.unwrap_or(fitting);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content="10";
                title { (name) " · Taskward" }
                link rel="stylesheet" href="style.css";
            }
            body {
                header {
                    h1 { (name) }
                    p.faint {
                        "Taskward " (env!("CARGO_PKG_VERSION"))
                        @if host.config.cluster().is_some() { " · in a cluster" } @else { " · standalone" }
                        @match host.bpf {
                            Bpf::Active => " · BPF active",
                            Bpf::Partial(_) => { " · " span.failed { "BPF partly off" } },
                            Bpf::Off(_) => { " · " span.failed { "BPF off" } },
                        }
                    }
                    ul.counts {
                        @for (status, count) in overview.counts {
                            li { b { (count) } " " span class=(status.as_str()) { (status.as_str()) } }
                        }
                    }
                }
                @if let Some(problem) = overview.problem { p.problem role="alert" { "Unhealthy: " (problem) "." } }
                @if !overview.troubled.is_empty() {
                    h2 { "Needs attention" }
                    (problems(overview, axis))
                }
                h2 { "Allocations" }
                (allocations(overview, axis))
                h2 { "Ports" }
                @match &overview.ports {
                    Some(report) => (ports(report)),
                    None => p.failed { "The sockets could not be scanned. " code { "taskward ports" } " says why." },
                }
            }
        }
    }
}

fn problems(overview: &Overview, axis: Axis) -> Markup {
    html! {
        table #problems {
            thead { tr { th { "Allocation" } th { "Task" } th { "Since" } th.text { "Problem" } } }
            tbody {
                @for why in &overview.troubled {
                    @for (since, text) in troubles(overview, why) {
                        tr {
                            td.name { code.faint { (why.alloc_id.short()) } " " (why.alloc_name) }
                            td.name { (why.task) }
                            td.faint { @if let Some(since) = since { (axis.ago(since)) " ago" } }
                            td.text { (text) }
                        }
                    }
                }
            }
        }
    }
}

/// What a task waits for, how it last failed, and what is wrong with it now.
fn troubles(overview: &Overview, why: &Why) -> Vec<(Option<Wall>, String)> {
    let alloc = overview.allocs.iter().map(|(alloc, _)| alloc).find(|alloc| alloc.state.id == why.alloc_id);
    let latest = alloc
        .and_then(|alloc| alloc.state.tasks.get(&why.task))
        .into_iter()
        .flat_map(TaskState::latest_events);
    let mut harms =
        latest.filter(|event| matches!(event.kind, EventKind::OutOfMemory(_) | EventKind::PortCollision(_)));
    let failure = alloc.and_then(|alloc| alloc.last_failure(&why.task));
    let harm = harms.next().filter(|harm| failure.is_none_or(|failure| failure.time < harm.time));
    let events = failure.into_iter().chain(harm).map(|event| {
        let is_start = matches!(event.kind, EventKind::DriverFailure(_) | EventKind::SetupFailure(_));
        (
            Some(event.time),
            if is_start {
                "It did not start".into()
            } else {
                capitalised(&timeline::public_text(&event.kind))
            },
        )
    });
    let wait = why
        .waiting_for
        .iter()
        .map(|reason| (Some(why.since), format!("Waiting: {}", reason.replace('_', " "))));
    let problems = why.problems.iter().map(|problem| (problem.since, capitalised(&problem.text)));
    events.chain(problems).chain(wait).collect()
}

fn capitalised(text: &str) -> String {
    let mut characters = text.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).collect()
}

fn allocations(overview: &Overview, axis: Axis) -> Markup {
    let hidden = overview.counts.iter().map(|(_, count)| count).sum::<usize>() - overview.allocs.len();
    html! {
        @if overview.allocs.is_empty() {
            p.faint { "There are none." }
        } @else {
            table #allocations {
                thead { tr {
                    th { "Allocation" } th { "Status" } th { "Task" } th { "State" } th.number { "Restarts" }
                    th { "Last exit" }
                    th.axis { div {
                        span { "Runs in the last " (Span(axis.window)) }
                        nav { a href="?minutes=5" { "5m" } a href="?minutes=60" { "1h" } a href="?minutes=1440" { "24h" } }
                    } }
                } }
                @for (alloc, explanations) in &overview.allocs {
                    tbody {
                        @for (row, ((name, why), task)) in explanations.iter().zip(alloc.state.tasks.values()).enumerate() {
                            tr {
                                @if row == 0 { (allocation(alloc)) }
                                td.name { (name) }
                                (task_cells(task, why, axis))
                            }
                        }
                    }
                }
            }
        }
        @if hidden > 0 { p.faint { (hidden) " more are not shown. " code { "taskward status" } " has them all." } }
    }
}

fn allocation(alloc: &Alloc) -> Markup {
    let (rows, status) = (alloc.state.tasks.len(), alloc.client_status().as_str());
    html! {
        td.name rowspan=(rows) { code.faint { (alloc.state.id.short()) } " " (alloc.name()) }
        td rowspan=(rows) { span class=(status) { (status) } }
    }
}

fn task_cells(task: &TaskState, why: &Explanation, axis: Axis) -> Markup {
    let runs = timeline::runs(task);
    html! {
        td {
            @match why.wait {
                Some(reason) => span.pending { "waiting: " (reason.as_str().replace('_', " ")) },
                None => (word(views::state(task))),
            }
            " " span.faint { (axis.ago(why.since.wall)) }
        }
        td.number { (task.restarts) }
        td {
            @if let Some(end) = runs.iter().rev().find_map(|run| run.end.as_ref()) {
                span.failed[end.is_failure] { (end.text) }
            }
        }
        td.axis { svg role="img" aria-label={ (runs.len()) " runs" } { @for run in &runs { (bar(run, axis)) } } }
    }
}

fn bar(run: &Run, axis: Axis) -> Markup {
    let until = run.end.as_ref().map_or(axis.now, |end| end.time);
    let (left, right) = (axis.place(run.started.unwrap_or(until)), axis.place(until));
    let percent = |number: f64| format!("{:.2}%", number.max(0.0));
    html! {
        @if axis.age(until) < axis.window {
            g {
                @match &run.end {
                    Some(end) => title { (end.text) ", " (axis.ago(end.time)) " ago" },
                    None => title { "running" },
                }
                rect.live[run.end.is_none()] x=(percent(left)) width=(percent(right - left)) y="4" height="10" {}
                @if let Some(end) = &run.end {
                    line.failure[end.is_failure] x1=(percent(right)) x2=(percent(right)) y1="0" y2="18" {}
                }
            }
        }
    }
}

fn ports(report: &Ports) -> Markup {
    let unleased = || report.binds.iter().filter(|bind| bind.open && !bind.leased);
    html! {
        @if report.leases.is_empty() && unleased().next().is_none() {
            p.faint { "None is leased or bound." }
        } @else {
            table #ports {
                thead { tr {
                    th { "Address" } th { "Label" } th { "Allocation" } th { "State" } th { "Held by" } th { "In conflict with" }
                } }
                tbody {
                    @for lease in &report.leases {
                        tr.conflict[lease.state == LeaseState::Conflict] {
                            td { code { (SocketAddr::new(lease.address, lease.port)) } }
                            td.name { (lease.label) }
                            td.name { code.faint { (lease.alloc_id.short()) } " " (lease.alloc_name) }
                            @let is_bad = matches!(lease.state, LeaseState::Conflict | LeaseState::Unserved);
                            td { span.failed[is_bad] { (word(lease.state)) } }
                            td.name { (holders(&lease.holders)) }
                            td.name { (holders(&lease.conflicts)) }
                        }
                    }
                    @for bind in unleased() {
                        tr {
                            td { code { (SocketAddr::new(bind.address, bind.port)) } }
                            td {}
                            td.name { code.faint { (bind.alloc_id.short()) } " " (bind.alloc_name) }
                            td { "bound, not leased" }
                            td.name { (bind.task) " " span.faint { (bind.protocol) } }
                            td {}
                        }
                    }
                }
            }
        }
    }
}

fn holders(holders: &[Holder]) -> Markup {
    html! {
        @for holder in holders {
            div {
                (holder.command.as_deref().unwrap_or("an unseen process")) " "
                span.faint { (holder.protocol) @if let Some(pid) = holder.pid { ", pid " (pid) } }
            }
        }
    }
}
