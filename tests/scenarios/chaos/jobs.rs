//! The jobs that the test asks for, and what each may be by now.

use std::path::Path;

use fastrand::Rng;
use taskward_tests::{Driver, Node, Running, Task, workload};

const SERVICES: usize = 5;
const FOREVER_MS: u64 = 86_400_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Absent,
    Version(u32),
    Stopped,
}

#[derive(Debug)]
pub struct Job {
    pub name: String,
    pub batch: bool,
    pub driver: Driver,
    bridged: bool,
    pub count: usize,
    pub attempts: usize,
    /// It ignores its stop signal.
    pub stubborn: bool,
    daemon: bool,
    ports: usize,
    lifetime_ms: u64,
    version: u32,
    /// One state, and one more for each later call whose agent was killed under it.
    pub possible: Vec<State>,
    /// The submissions that may have placed allocations.
    pub placements: usize,
    /// The highest version that a stop or a change may have ended.
    pub ended_up_to: u32,
}

impl Job {
    fn new(name: String, batch: bool, drivers: &[Driver], rng: &mut Rng) -> Self {
        Self {
            driver: drivers[rng.usize(..drivers.len())],
            bridged: rng.u8(..5) == 0,
            name,
            batch,
            count: rng.usize(1..=2),
            attempts: if batch { [0, 0, 2][rng.usize(..3)] } else { 100 },
            stubborn: rng.u8(..4) == 0,
            daemon: rng.u8(..4) == 0,
            ports: rng.usize(..3),
            lifetime_ms: if batch {
                [0, rng.u64(..100), rng.u64(..1000)][rng.usize(..3)]
            } else {
                FOREVER_MS
            },
            version: 1,
            possible: vec![State::Absent],
            placements: 0,
            ended_up_to: 0,
        }
    }

    fn hcl(&self, node: &Node, ledger: &Path) -> String {
        let mut args =
            vec![ledger.display().to_string(), self.version.to_string(), self.lifetime_ms.to_string()];
        args.extend(self.stubborn.then(|| "stubborn".into()));
        args.extend(self.daemon.then(|| "daemon".into()));
        let args: Vec<&str> = args.iter().map(String::as_str).collect();
        // A task that heeds its signal is given so long that a SIGKILL can only be a fault.
        let timeout = match self.driver {
            _ if self.stubborn => "200ms",
            Driver::Docker => "10s",
            _ => "30s",
        };
        let task = Task::command(&workload().with_file_name("witness").to_string_lossy(), &args)
            .on(self.driver, node)
            .with(&format!("kill_signal = \"SIGTERM\"\nkill_timeout = {timeout:?}"))
            .with("resources {\ncpu = 1\nmemory = 32\n}");
        taskward_tests::Job::new(if self.batch { "batch" } else { "service" }, &self.name, task)
            .with(format!("count = {}", self.count))
            .restart(self.attempts as u32, "20ms", "1h", "fail")
            .dynamic_ports(self.ports)
            .network(if self.bridged { "mode = \"bridge\"" } else { "" })
            .to_string()
    }
}

/// A command in flight.
pub struct Call {
    job: usize,
    wanted: State,
    running: Running,
}

pub struct Jobs {
    round: u32,
    drivers: &'static [Driver],
    /// The services, and then the batch jobs.
    pub all: Vec<Job>,
}

impl Jobs {
    pub fn new(round: u32, drivers: &'static [Driver], rng: &mut Rng) -> Self {
        let services =
            (0..SERVICES).map(|index| Job::new(format!("service-{round}-{index}"), false, drivers, rng));
        Self { round, drivers, all: services.collect() }
    }

    /// Starts a random command, unless its job has one in flight: their order would be unknown.
    pub fn call(&mut self, node: &Node, ledger: &Path, mut rng: Rng, busy: &[Call]) -> Option<Call> {
        let index = match rng.u8(..10) {
            0..3 => return Some(self.submit_batch(node, ledger, &mut rng)),
            3 => self.all.len() - 1,
            _ => rng.usize(..SERVICES),
        };
        if busy.iter().any(|call| call.job == index) {
            return None;
        }
        let job = &mut self.all[index];
        if rng.u8(..3) == 0 && !job.possible.contains(&State::Absent) {
            return Some(self.stop(node, index));
        }
        if job.batch && job.ended_up_to > 0 {
            // After a stop it would rightly run again.
            return None;
        }
        if !job.batch && rng.u8(..4) > 0 {
            job.ended_up_to = job.version;
            job.version += 1;
        }
        Some(self.submit(node, ledger, index))
    }

    pub fn submit_batch(&mut self, node: &Node, ledger: &Path, rng: &mut Rng) -> Call {
        self.all.push(Job::new(format!("batch-{}-{}", self.round, self.all.len()), true, self.drivers, rng));
        self.submit(node, ledger, self.all.len() - 1)
    }

    fn submit(&mut self, node: &Node, ledger: &Path, index: usize) -> Call {
        let job = &mut self.all[index];
        let wanted = State::Version(job.version);
        job.placements += usize::from(job.possible != [wanted]);
        let file = node.job_file(job.hcl(node, ledger));
        Call { job: index, wanted, running: node.spawn(&mut node.command(&["run", "--detach", &file])) }
    }

    pub fn stop(&mut self, node: &Node, index: usize) -> Call {
        let job = &mut self.all[index];
        job.ended_up_to = job.version;
        let running = node.spawn(&mut node.command(&["stop", "--detach", &job.name]));
        Call { job: index, wanted: State::Stopped, running }
    }

    /// Waits for a command, which may fail only if its agent was killed. Returns whether it was answered.
    pub fn finish(&mut self, call: Call, agent_killed: bool) -> bool {
        let outcome = call.running.finish();
        let answered = outcome.status.success() || !agent_killed;
        let possible = &mut self.all[call.job].possible;
        if answered {
            outcome.success();
            possible.clear();
        } else {
            outcome.failure();
        }
        if !possible.contains(&call.wanted) {
            possible.push(call.wanted);
        }
        answered
    }
}
