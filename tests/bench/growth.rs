//! Whether one more start or restart costs the same on a full node as on a nearly empty one.

use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use taskward_tests::{Driver, Process, Signal, Task};

use crate::agents::{Agent, Kind, OPEN_FILES, World, json, service};
use crate::contender::{Contender, await_long, settle};
use crate::processes::{cpu_time, descriptors};
use crate::report::{Table, millis};
use crate::{Effort, probes};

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

    /// Returns when their tasks are running.
    fn start(&self, numbers: Range<usize>) {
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
        });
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
        self.cost(|| self.start(numbers));
        settle();
    }

    fn task(&self, number: usize) -> Process {
        let is_its = |task: &Process| probes::variable(task, "NOMAD_JOB_ID") == format!("job-{number}");
        self.agent.tasks().into_iter().find(is_its).expect("the job's task")
    }
}

/// A node of each size, whose turns are to alternate.
fn nodes(sizes: [usize; 2], shape: impl Fn(Task) -> Task) -> [(usize, Jobs); 2] {
    sizes.map(|size| {
        let jobs = Jobs::new(Driver::RawExec, &shape);
        jobs.fill(0..size);
        (size, jobs)
    })
}

pub fn jobs(effort: &Effort) {
    let mut table = Table::new("The agent's CPU to start one more job, ms");
    let nodes = nodes([50 * effort.tasks, 5 * effort.tasks], |task| task);
    for added in 0..effort.rounds * 5 {
        for (size, jobs) in &nodes {
            let cost = jobs.cost(|| jobs.start(size + added..size + added + 1));
            table.add(format!("among {size} jobs"), [cost]);
        }
    }
    table.print();
    let jobs = &nodes[0].1;
    let node = jobs.agent.node();
    let [agent, supervisor, holder] =
        [node.agent(), node.supervisor(), node.holder()].map(|it| descriptors(&[it.pid]));
    println!(
        "  {} tasks run under a limit of {OPEN_FILES} descriptors. The agent has {agent}, the supervisor {supervisor} and the holder {holder}",
        jobs.agent.tasks().len()
    );
}

/// Each job has a service of its own. It watches that of the job before it, and that of the first job.
pub fn watchers(effort: &Effort) {
    const TEMPLATE: &str = r#"{{ range nomadService "job-earlier" }}{{ .Address }}{{ end }}
{{ range nomadService "job-0" }}{{ .Address }}{{ end }}"#;
    let nodes = nodes([4 * effort.tasks, effort.tasks], |task| {
        let task = task.with("service {\nname = \"job-number\"\nprovider = \"nomad\"\n}");
        task.template("local/peers", TEMPLATE, "change_mode = \"noop\"")
    });
    for (watchers, number) in [("one job", 1), ("every job", 0)] {
        let mut table = Table::new(format!("The agent's CPU for a restart that {watchers} watches, ms"));
        for (size, jobs) in (0..effort.rounds * 2).flat_map(|_| &nodes) {
            let task = jobs.task(number);
            let cost = jobs.cost(|| _ = jobs.agent.reports().time(1, || task.signal(Signal::SIGKILL)));
            table.add(format!("among {size} watchers"), [cost]);
        }
        table.print();
    }
}

/// One node grows, since two would each pay for the other's mounts.
pub fn sandboxes(effort: &Effort) {
    let (jobs, few, many) = (Jobs::new(Driver::Exec, |task| task), 5 * effort.tasks / 2, 15 * effort.tasks);
    let [among_few, among_many] = [0..few, few..many].map(|numbers| {
        jobs.fill(numbers);
        jobs.agent.reports().time_restarts(&jobs.agent.tasks()[..effort.tasks])
    });
    let mut table = Table::new("SIGKILL to a new sandbox running, ms");
    table.add(format!("among {many} sandboxes"), among_many);
    table.add(format!("among {few} sandboxes"), among_few);
    table.print();
}
