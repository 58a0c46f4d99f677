//! Whether one more start or restart costs the same on a full node as on a nearly empty one.

use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use taskward_tests::{Driver, Process, Signal, Task};

use crate::Effort;
use crate::agents::{Agent, Kind, OPEN_FILES, World, json, service};
use crate::contender::{Contender, await_long, settle};
use crate::probes;
use crate::processes::{cpu_time, descriptors};
use crate::report::{Table, millis};

/// Longer than the agent gathers any of the work that follows a start.
const QUIET: Duration = Duration::from_millis(200);

/// A standalone agent, whose jobs are numbered copies of one.
struct Jobs {
    agent: Agent,
    json: String,
}

impl Jobs {
    fn new(driver: Driver, shape: impl Fn(Task) -> Task) -> Self {
        let kind = Kind::Standalone(driver);
        let agent = Agent::start(&World::new(kind), kind, 0);
        let json = json(agent.node(), service("job-number", shape(agent.task(driver)), 1));
        Self { agent, json }
    }

    /// Returns when their tasks are running, with the time that this took.
    fn start(&self, numbers: Range<usize>) -> f64 {
        const CLIENTS: usize = 8;
        let (api, json) = (&self.agent.api, &self.json);
        let submit = |number: usize| {
            let earlier = number.saturating_sub(1);
            let job = json.replace("job-number", &format!("job-{number}"));
            let job = job.replace("job-earlier", &format!("job-{earlier}"));
            api.try_call("POST", "/v1/jobs", &job).expect("submit a job");
        };
        self.agent.reports().time(numbers.len(), || {
            std::thread::scope(|scope| {
                for first in numbers.clone().take(CLIENTS) {
                    scope.spawn(move || (first..numbers.end).step_by(CLIENTS).for_each(submit));
                }
            });
        })
    }

    /// The agent's CPU time for an act and for all that follows from it, in milliseconds.
    fn cost(&self, act: impl FnOnce()) -> f64 {
        let agent = [self.agent.node().agent().pid];
        let before = cpu_time(&agent);
        act();
        await_long("the agent to rest", || {
            let earlier = cpu_time(&agent);
            sleep(QUIET);
            cpu_time(&agent) - earlier < QUIET / 20
        });
        millis(cpu_time(&agent) - before)
    }

    /// Adds jobs, and waits until that work is over.
    fn fill(&self, numbers: Range<usize>) {
        self.cost(|| _ = self.start(numbers));
        settle();
    }

    fn task(&self, number: usize) -> Process {
        let is_its = |task: &Process| probes::variable(task, "NOMAD_JOB_ID") == format!("job-{number}");
        self.agent.tasks().into_iter().find(is_its).expect("the job's task")
    }
}

/// Measures at each size on one node, and prints the larger first.
fn compare(title: &str, unit: &str, jobs: &Jobs, sizes: [usize; 2], mut measure: impl FnMut(usize) -> (usize, Vec<f64>)) {
    let (mut count, mut rows) = (0, Vec::new());
    for size in sizes {
        jobs.fill(count..size);
        let (added, samples) = measure(size);
        count = size + added;
        rows.push((format!("among {size} {unit}"), samples));
    }
    let mut table = Table::new(title);
    rows.into_iter().rev().for_each(|(name, samples)| table.add(name, samples));
    table.print();
}

pub fn jobs(effort: &Effort) {
    let (jobs, samples) = (Jobs::new(Driver::RawExec, |task| task), effort.rounds * 5);
    let sizes = [5, 50].map(|factor| factor * effort.tasks);
    compare("The agent's CPU to start one more job, ms", "jobs", &jobs, sizes, |size| {
        let start = |number| jobs.cost(|| _ = jobs.start(number..number + 1));
        (samples, (size..size + samples).map(start).collect())
    });
    let node = jobs.agent.node();
    let [agent, supervisor, holder] = [node.agent(), node.supervisor(), node.holder()].map(|it| descriptors(&[it.pid]));
    println!(
        "  {} tasks run under a limit of {OPEN_FILES} descriptors. The agent has {agent}, the supervisor {supervisor} and the holder {holder}",
        jobs.agent.tasks().len()
    );
}

/// Each job has a service of its own. It watches that of the job before it, and that of the first job.
pub fn watchers(effort: &Effort) {
    const TEMPLATE: &str = r#"{{ range nomadService "job-earlier" }}{{ .Address }}{{ end }}
{{ range nomadService "job-0" }}{{ .Address }}{{ end }}"#;
    let jobs = Jobs::new(Driver::RawExec, |task| {
        let task = task.with("service {\nname = \"job-number\"\nprovider = \"nomad\"\n}");
        task.template("local/peers", TEMPLATE, "change_mode = \"noop\"")
    });
    let restart = |number| {
        let task = jobs.task(number);
        jobs.cost(|| _ = jobs.agent.reports().time(1, || task.signal(Signal::SIGKILL)))
    };
    let mut shared = Vec::new();
    let sizes = [effort.tasks, 4 * effort.tasks];
    compare("The agent's CPU for a restart that one job watches, ms", "watchers", &jobs, sizes, |size| {
        shared.push((size, (0..effort.rounds).map(|_| restart(0)).collect::<Vec<_>>()));
        (0, (0..effort.rounds * 2).map(|_| restart(1)).collect())
    });
    let mut table = Table::new("The agent's CPU for a restart that every job watches, ms");
    shared.into_iter().rev().for_each(|(size, samples)| table.add(format!("among {size} watchers"), samples));
    table.print();
}

pub fn sandboxes(effort: &Effort) {
    let jobs = Jobs::new(Driver::Exec, |task| task);
    let sizes = [5 * effort.tasks / 2, 15 * effort.tasks];
    compare("SIGKILL to a new sandbox running, ms", "sandboxes", &jobs, sizes, |_| {
        (0, jobs.agent.reports().time_restarts(&jobs.agent.tasks()[..effort.tasks]))
    });
}
