//! Random work and random faults, judged against a ledger that the tasks write themselves.
//!
//! `TASKWARD_CHAOS_KILLS` and `TASKWARD_CHAOS_SEED` set its length and its choices. A seed repeats the
//! plan, and not the machine's timing.

mod faults;
mod full_disk;
mod jobs;
mod judge;
mod ledger;
mod output;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use faults::{Fault, Target, await_instant, drift};
use jobs::Jobs;
use ledger::Ledger;
use nix::sys::signal::{SigHandler, signal};
use taskward_tests::{Alloc, Driver, Engine, Node, Signal, edges, need, program};

/// Faults cease after so many kills, and the judge looks. The data directory stays.
const KILLS_A_ROUND: u64 = 100;

/// The judge needs every allocation, so none may be collected.
const CONFIG: &str =
    "client {\ngc_max_allocs = 1000000\ngc_disk_usage_threshold = 100\ngc_inode_usage_threshold = 100\n}";

#[test]
fn no_run_is_doubled_lost_stuck_or_leaked_whatever_is_killed() {
    chaos(&[Driver::RawExec, Driver::Exec]);
}

#[test]
fn no_container_is_doubled_lost_stuck_or_leaked_whatever_is_killed() {
    chaos(&[Driver::Docker]);
}

fn chaos(drivers: &'static [Driver]) {
    let (kills, seed) = taskward_tests::chaos_settings(1, 25);
    // Only the chore sets this, and then the process has only these tests.
    if std::env::var_os("TASKWARD_CHAOS_KILLS").is_some() {
        catch_interrupt();
    }

    let node = need!(Node::start_with_bpf(CONFIG));
    need!(program("portmap").and(program("iptables")));
    let engine = need!(drivers.contains(&Driver::Docker).then(|| Engine::start(&node)).transpose());
    let idle = judge::descriptors(&node);
    let (mut rng, mut counts, started) = (Rng::with_seed(seed), Counts::default(), Instant::now());
    for number in 0..kills.div_ceil(KILLS_A_ROUND) as u32 {
        let mut round = Round {
            node: &node,
            jobs: Jobs::new(number, drivers, &mut rng),
            ledger: Ledger::create(node.path(&format!("shared/ledger-{number}"))),
            rng: rng.fork(),
            counts: &mut counts,
        };
        while round.counts.kills() < kills.min(u64::from(number + 1) * KILLS_A_ROUND) {
            assert!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
            round.strike();
        }
        // Once a round, since the agent takes seconds to give up on it.
        round.abandon_frozen_supervisor();
        round.judge(&format!("seed {seed}, round {number}"), engine.as_ref(), &idle);
        eprintln!("chaos of {drivers:?}: {} kills in {:.0?}: {counts:?}", counts.kills(), started.elapsed());
    }
    assert!(counts.runs > 0, "no task ran");
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Makes Ctrl-C fail the test, whose clean-up ends the tasks. They would otherwise outlive it.
fn catch_interrupt() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic.
    unsafe { signal(Signal::SIGINT, SigHandler::Handler(note)) }.expect("catch SIGINT");
}

#[derive(Debug, Default)]
struct Counts {
    agent_kills: u64,
    supervisor_kills: u64,
    freezes: u64,
    /// Faults just as a run's cgroup came or went.
    aimed: u64,
    task_deaths: u64,
    /// Ends that name the stranger who caused them.
    named_senders: usize,
    calls: u64,
    unanswered: u64,
    edge_jobs: u64,
    allocations: usize,
    runs: usize,
}

impl Counts {
    fn kills(&self) -> u64 {
        self.agent_kills + self.supervisor_kills
    }
}

struct Round<'a> {
    node: &'a Node,
    jobs: Jobs,
    ledger: Ledger,
    /// Choices that depend on timing use forks of it, so that they do not shift the rest.
    rng: Rng,
    counts: &'a mut Counts,
}

impl Round<'_> {
    /// Starts some work, and lets one fault fall on it. The agent answers before and after.
    fn strike(&mut self) {
        let node = self.node;
        let targets = [node.agent(), node.supervisor()].map(|process| Target::open(node, process.pid));
        let mut calls = Vec::new();
        for _ in 0..self.rng.u8(1..=2) {
            calls.extend(self.jobs.call(node, &self.ledger.directory, self.rng.fork(), &calls));
        }
        self.maybe_submit_an_edge_job();
        self.maybe_end_a_task();
        self.counts.aimed += u64::from(await_instant(node, self.rng.fork()));

        let faults = Fault::pair(&mut self.rng);
        for phase in 0..2 {
            for who in if self.rng.bool() { [0, 1] } else { [1, 0] } {
                let (Some(target), Some(signal)) = (&targets[who], faults[who].signals()[phase]) else {
                    continue;
                };
                let sent = u64::from(target.send(signal));
                match signal {
                    Signal::SIGKILL if who == 0 => self.counts.agent_kills += sent,
                    Signal::SIGKILL => self.counts.supervisor_kills += sent,
                    Signal::SIGSTOP => self.counts.freezes += sent,
                    _ => {}
                }
            }
            if phase == 0 {
                self.maybe_end_a_task();
                drift(&mut self.rng, Duration::from_millis(100));
            }
        }

        let [agent_killed, supervisor_killed] = faults.map(Fault::is_fatal);
        if let (Some(supervisor), true) = (&targets[1], supervisor_killed) {
            supervisor.await_death();
        }
        for call in calls {
            self.counts.calls += 1;
            self.counts.unanswered += u64::from(!self.jobs.finish(call, agent_killed));
        }
        if agent_killed {
            self.replace_agent();
        }
    }

    fn replace_agent(&mut self) {
        loop {
            let outcome = self.node.end_agent(Signal::SIGKILL);
            assert_eq!(outcome.status.code(), None, "the agent ended by itself:\n{}", outcome.text());
            self.node.spawn_agent(&mut self.node.command(&["agent"]));
            if self.rng.u8(..5) > 0 {
                return self.node.await_agent();
            }
            // This one dies while it recovers.
            drift(&mut self.rng, Duration::from_millis(200));
            self.counts.agent_kills += 1;
        }
    }

    /// None of its tasks runs, but every later agent has to restore it.
    fn maybe_submit_an_edge_job(&mut self) {
        if self.rng.u8(..10) == 0 {
            let (job, past) = edges::random("edge", &mut self.rng.fork());
            let outcome =
                self.node.cli(&["run", "--detach", &self.node.job_file(serde_json::json!({"Job": job}))]);
            assert_eq!(outcome.status.success(), past.is_empty(), "past {past:?}: {}", outcome.text());
            self.counts.edge_jobs += 1;
        }
    }

    fn maybe_end_a_task(&mut self) {
        if self.rng.bool() {
            self.counts.task_deaths += u64::from(self.ledger.end_a_task(self.node, self.rng.fork()));
        }
    }

    /// Nobody thaws it, so the agent must replace it to start the job.
    fn abandon_frozen_supervisor(&mut self) {
        let supervisor = self.node.supervisor();
        supervisor.signal(Signal::SIGSTOP);
        self.counts.freezes += 1;
        self.maybe_end_a_task();
        let call = self.jobs.submit_batch(self.node, &self.ledger.directory, &mut self.rng);
        self.jobs.finish(call, false);
        supervisor.await_death();
    }

    fn judge(mut self, name: &str, engine: Option<&Engine<'_>>, idle: &[Vec<String>; 3]) {
        let node = self.node;
        judge::await_none(&format!("{name}, once faults had ceased"), || {
            judge::complaints(node, &self.jobs, &mut self.ledger)
        });

        let allocs = node.all_allocs();
        for index in 0..self.jobs.all.len() {
            let job = &self.jobs.all[index];
            if allocs.iter().any(|alloc| alloc.job_id == job.name && !alloc.has_ended()) {
                let call = self.jobs.stop(node, index);
                self.jobs.finish(call, false);
            }
        }
        judge::await_none(&format!("{name}, once every job was stopped"), || {
            judge::complaints(node, &self.jobs, &mut self.ledger)
        });
        judge::await_none(&format!("{name}, leaked"), || judge::leaks(node, engine, idle));

        let is_of_round = |alloc: &Alloc| self.ledger.runs.contains_key(&alloc.id);
        let named = |alloc: Alloc| {
            alloc.events("Terminated").iter().filter(|end| end.detail("sender_command") == "stranger").count()
        };
        self.counts.named_senders +=
            node.all_allocs().into_iter().filter(is_of_round).map(named).sum::<usize>();
        self.counts.allocations += self.ledger.runs.len();
        self.counts.runs += self.ledger.runs.values().map(Vec::len).sum::<usize>();
    }
}
