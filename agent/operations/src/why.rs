//! Joins the lifecycle's account of a task with what its checks, its sockets, its processes and its output show now.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use taskward_hooks::services::failing::FailingCheck;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{Alloc, EventKind, Explanation, Phase, Reason, TaskState};
use taskward_model::serving;
use taskward_model::time::{Moment, Wall};
use taskward_reconciler::{Command, CommandError, Reconciler};
use taskward_runtime::blocking::aside;
use taskward_runtime::clock;
use taskward_runtime::driver::Fingerprint;
use taskward_runtime::full_disk::FullDisk;
use taskward_runtime::host::Host;
use taskward_runtime::listeners::Listeners;
use taskward_runtime::log_reader::Reader;
use taskward_supervisor::logs::Stream;
use taskward_sys::cgroup::Cgroup;

use crate::types::{Problem, ProblemKind, Why};
use crate::{DISK_TIMEOUT, Error, Operations, Result, read_disk, stalls};

/// A wait that is normal for every start needs attention only after this long.
const LONG_WAIT: Duration = Duration::from_secs(10);
/// A task that runs again needs attention for this long after a failure.
const RECENT: Duration = Duration::from_mins(10);
const MAX_LINES: usize = 10;
const MAX_LINE_CHARACTERS: usize = 300;
const MAX_OUTPUT_BYTES: usize = 4096;

/// Who will read the texts of problems.
#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    Operator,
    /// Someone without credentials, who must see no output, answer or error text.
    Anyone,
}

/// An allocation that is being examined.
struct Subject {
    alloc: Alloc,
    tasks: Vec<Why>,
    /// The runs that may have processes, each with the position of its task.
    runs: Vec<(usize, Cgroup)>,
    checks: Vec<FailingCheck>,
}

impl Operations {
    /// Explains every task of one allocation, or of all.
    pub async fn why(&self, only: Option<AllocId>, audience: Audience) -> Result<Vec<Why>> {
        self.reconciler.send(Command::CheckSupervisor).await?;
        let mut subjects: Vec<Subject> = {
            let reconciler = self.reconciler.read();
            let allocs: Vec<&Alloc> = match only {
                Some(id) => vec![reconciler.alloc(id).ok_or(CommandError::NoSuchAlloc(id))?],
                None => reconciler.stored_allocs(None)?.iter().map(|stored| stored.alloc).collect(),
            };
            let history = if only.is_none() { history(&reconciler) } else { BTreeSet::new() };
            let subject =
                |alloc: &Alloc| self.subject(&reconciler, alloc, history.contains(&alloc.state.id), audience);
            allocs.into_iter().map(subject).collect()
        };
        let host = Arc::clone(&self.host);
        let examine = aside(move || {
            examine(&host, &mut subjects, audience);
            // What is still going wrong comes before what has ended.
            subjects.sort_by_key(|subject| {
                (subject.tasks.iter().all(|why| why.problems.is_empty()), subject.alloc.has_ended())
            });
            subjects.into_iter().flat_map(|subject| subject.tasks).collect()
        });
        Ok(tokio::time::timeout(DISK_TIMEOUT, examine).await.map_err(|_| Error::Stalled)??)
    }

    /// Adds the last lines of the tasks that need attention. If the disk does not answer, they go without.
    pub async fn add_last_output(&self, tasks: &mut [Why]) {
        for why in tasks.iter_mut().filter(|why| why.needs_attention) {
            let (host, alloc, task) = (Arc::clone(&self.host), why.alloc_id, why.task.clone());
            let Ok(output) = read_disk(move || Ok(last_output(&host, alloc, &task))).await else { return };
            why.last_output = output;
        }
    }

    /// What is wrong with the node itself.
    pub async fn node_problems(&self) -> Result<Vec<Problem>> {
        let problem = |kind, text: String, advice: &str| Problem {
            kind,
            since: None,
            text,
            advice: Some(advice.into()),
        };
        let allocs = self.host.layout.allocs();
        let disk = match read_disk(move || Ok(FullDisk::find(&allocs))).await {
            Ok(disk) => disk.map(|disk| {
                let text = disk.describe(|id| self.reconciler.read().alloc(id).map(Alloc::name));
                problem(ProblemKind::Disk, text, disk.advice())
            }),
            Err(error) => {
                Some(problem(ProblemKind::Disk, error.to_string(), "Check the data directory's disk."))
            }
        };
        let agent = self
            .problem()
            .await?
            .map(|text| problem(ProblemKind::Agent, text.into(), "The agent's log has the cause."));
        let drivers = self.drivers.all().iter().filter_map(|driver| {
            let Fingerprint::Unhealthy(cause) = driver.fingerprint() else { return None };
            let text = format!("the {} driver is unhealthy: {cause}", driver.name());
            Some(problem(ProblemKind::Driver, text, "Its running tasks go on, and new ones wait."))
        });
        let bpf =
            self.host.bpf.shortfall().map(|text| problem(ProblemKind::Bpf, text, "See `taskward doctor`."));
        let volumes = self.hooks.csi.slow_releases().into_iter().filter(|(id, ..)| self.alloc(*id).is_err());
        let volumes = volumes.map(|(id, since, text)| {
            unreleased_volume(since, format!("of allocation {}, {text}", id.short()))
        });
        Ok(agent.into_iter().chain(disk).chain(drivers).chain(volumes).chain(bpf).collect())
    }

    fn subject(
        &self,
        reconciler: &Reconciler,
        alloc: &Alloc,
        is_history: bool,
        audience: Audience,
    ) -> Subject {
        let (id, now) = (alloc.state.id, clock::now());
        let why = |((name, explanation), task): ((&TaskName, Explanation), &TaskState)| Why {
            alloc_id: id,
            alloc_name: alloc.name(),
            job_id: alloc.state.job.id.clone(),
            namespace: alloc.state.job.namespace.clone(),
            client_status: alloc.client_status(),
            task: name.clone(),
            needs_attention: is_in_trouble(alloc, name, task, &explanation, now)
                && (!is_history || explanation.wait.is_some()),
            waiting_for: explanation.wait.map(|reason| reason.as_str().into()),
            since: explanation.since.wall,
            text: explanation.text,
            advice: explanation.advice,
            problems: Vec::new(),
            last_output: BTreeMap::new(),
        };
        let tasks = reconciler.explain(alloc).zip(alloc.state.tasks.values()).map(why).collect();
        let open = alloc.state.tasks.iter().enumerate().filter(|(_, (_, task))| task.has_open_run());
        let runs = open.map(|(index, (name, task))| (index, self.host.cgroup(id, name, task.run))).collect();
        let mut subject =
            Subject { alloc: alloc.without_tasks(), tasks, runs, checks: self.hooks.failing_checks(id) };
        if let Some(trouble) = self.hooks.consul_trouble(id) {
            let cause =
                if audience == Audience::Operator { format!(". {}", trouble.text) } else { String::new() };
            let text = format!("its services wait for Consul, and their checks have no result{cause}");
            let advice = "Start or mend the Consul agent, or give the services `provider = \"nomad\"`.";
            subject.add(
                None,
                Problem {
                    kind: ProblemKind::Consul,
                    since: Some(trouble.since),
                    text,
                    advice: Some(advice.into()),
                },
            );
        }
        for (_, since, text) in self.hooks.csi.slow_releases().into_iter().filter(|(owner, ..)| *owner == id)
        {
            let text =
                if audience == Audience::Operator { text } else { "a CSI volume is not released yet".into() };
            subject.add(None, unreleased_volume(since, text));
        }
        subject
    }
}

impl Subject {
    /// A problem of the whole group goes to a task that is running.
    fn add(&mut self, task: Option<&TaskName>, problem: Problem) {
        let named = self.tasks.iter().position(|why| Some(&why.task) == task);
        if let Some(why) =
            self.tasks.get_mut(named.or(self.runs.first().map(|(index, _)| *index)).unwrap_or(0))
        {
            why.needs_attention = true;
            why.problems.push(problem);
        }
    }

    fn examine_ports(&mut self, sockets: &mut Listeners<'_>, audience: Audience) {
        let has_ports = !self.checks.is_empty() || !self.alloc.state.ports.is_empty();
        let listeners =
            (has_ports && !self.runs.is_empty()).then(|| sockets.of(self.alloc.state.id)).flatten();
        // A task that cannot run fails its checks for that reason, and other advice would mislead.
        let is_stalled =
            self.tasks.iter().any(|why| why.problems.iter().any(|it| it.kind != ProblemKind::Consul));
        let mut found = Vec::new();
        for unserved in serving::unserved(&self.alloc, listeners.as_deref().unwrap_or_default()) {
            let advice = Some("Make it listen on 0.0.0.0.".into());
            let problem =
                Problem { kind: ProblemKind::Port, since: None, text: unserved.to_string(), advice };
            found.push((unserved.listeners.first().map(|listener| listener.task.clone()), problem));
        }
        let has_cause = is_stalled || !found.is_empty();
        for check in &self.checks {
            let text = format!(
                "its {}",
                check.describe(&self.alloc, listeners.as_deref(), audience == Audience::Anyone)
            );
            let is_missed =
                |(asked, listeners)| serving::missed_check(&self.alloc, asked, listeners).is_some();
            let is_elsewhere =
                check.asked.zip(listeners.as_deref().filter(|all| !all.is_empty())).is_some_and(is_missed);
            let advice = (is_elsewhere && !has_cause).then(|| {
                "Make it listen for TCP on 0.0.0.0 and the port that the check asks, \
                 or give the check another port."
                    .into()
            });
            found.push((
                check.task.clone(),
                Problem { kind: ProblemKind::Check, since: Some(check.since), text, advice },
            ));
        }
        found.into_iter().for_each(|(task, problem)| self.add(task.as_ref(), problem));
    }
}

fn unreleased_volume(since: Wall, text: String) -> Problem {
    let advice = "It is tried again by itself. See the logs of the volume's plugin, and make sure that its job runs on this node.";
    Problem { kind: ProblemKind::Volume, since: Some(since), text, advice: Some(advice.into()) }
}

fn examine(host: &Host, subjects: &mut [Subject], audience: Audience) {
    let runs: Vec<Cgroup> =
        subjects.iter().flat_map(|subject| &subject.runs).map(|(_, run)| run.clone()).collect();
    let (mut stalls, mut sockets) = (stalls::of(host, &runs).into_iter(), Listeners::new(host));
    for subject in subjects {
        for ((index, _), stall) in subject.runs.iter().zip(&mut stalls) {
            subject.tasks[*index].needs_attention |= stall.is_some();
            subject.tasks[*index].problems.extend(stall);
        }
        subject.examine_ports(&mut sockets, audience);
    }
}

/// The ended allocations whose failure is no longer news: they are unwanted or replaced, or a later launch of the
/// same parent has ended.
fn history(reconciler: &Reconciler) -> BTreeSet<AllocId> {
    let ended = || reconciler.allocs().filter(|alloc| alloc.has_ended());
    let parent = |alloc: &Alloc| Some((alloc.state.job.namespace.clone(), alloc.job.parent.clone()?));
    let mut launches: Vec<_> = ended().filter_map(|alloc| Some((parent(alloc)?, alloc))).collect();
    launches.sort_by_key(|(_, alloc)| alloc.state.sequence);
    let latest: BTreeMap<_, _> =
        launches.into_iter().map(|(parent, alloc)| (parent, &alloc.state.job)).collect();
    let is_over = |alloc: &&Alloc| {
        let job = reconciler.job_state(&alloc.state.job);
        let is_outdated =
            job.is_ok_and(|job| job.entry.record.stopped || job.entry.record.version != alloc.state.version);
        let is_overtaken = parent(alloc).is_some_and(|parent| latest.get(&parent) != Some(&&alloc.state.job));
        alloc.state.stop.is_some() || is_outdated || is_overtaken
    };
    let replaced = reconciler.allocs().filter_map(|alloc| alloc.state.previous);
    ended().filter(is_over).map(|alloc| alloc.state.id).chain(replaced).collect()
}

fn is_in_trouble(alloc: &Alloc, name: &TaskName, task: &TaskState, why: &Explanation, now: Moment) -> bool {
    let is_recent = |time: Wall| now.wall - time < RECENT.as_nanos() as Wall;
    let is_harm = |kind: &EventKind| match kind {
        EventKind::PortCollision(collision) => collision.is_harmful(),
        kind => matches!(kind, EventKind::OutOfMemory(_)),
    };
    match why.wait {
        Some(
            Reason::Hook
            | Reason::Volume
            | Reason::Driver
            | Reason::RestartDelay
            | Reason::Collection
            | Reason::Servers,
        ) => true,
        Some(Reason::Port) if alloc.state.obstacle.is_some() => true,
        Some(Reason::ShutdownDelay) => false,
        Some(_) => now.instant.since(why.since.instant) >= LONG_WAIT,
        None if task.phase == Phase::Running => {
            let harm = task.latest_events().find(|event| is_harm(&event.kind));
            harm.or(alloc.last_failure(name)).is_some_and(|event| is_recent(event.time))
        }
        None => {
            task.has_failed()
                || task
                    .latest_events()
                    .any(|event| matches!(event.kind, EventKind::OutOfMemory(_)) && is_recent(event.time))
        }
    }
}

fn last_output(host: &Host, alloc: AllocId, task: &TaskName) -> BTreeMap<String, Vec<String>> {
    let lines = |stream: Stream| {
        let end = Reader::new(host.layout.clone(), alloc, task, stream).read_end(MAX_OUTPUT_BYTES).ok()?;
        let text = String::from_utf8_lossy(&end);
        let mut lines: Vec<String> = text.lines().rev().take(MAX_LINES).map(shortened).collect();
        lines.reverse();
        (!lines.is_empty()).then(|| (stream.to_string(), lines))
    };
    Stream::BOTH.into_iter().filter_map(lines).collect()
}

fn shortened(line: &str) -> String {
    line.char_indices()
        .nth(MAX_LINE_CHARACTERS)
        .map_or_else(|| line.into(), |(end, _)| format!("{}...", &line[..end]))
}
