//! Time, chance, and the queue of all that is under way.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use taskward_model::time::{Instant, Moment};
use taskward_supervisor::protocol::Request;

use super::agent::{Agent, Work};
use super::disk::Disk;
use super::driver::Driver;
use super::ledger::Ledger;
use super::machine::{Fate, Machine};
use super::servers::{Call, Servers};
use super::supervisor::Supervisor;
use crate::message::{Message, SupervisorEvent};
use crate::settings::Clock;

/// Faults happen for this long.
const FAULTY: Duration = Duration::from_mins(6);
/// All is at rest once nothing has changed for this long, which is longer than any deadline.
const QUIET: Duration = Duration::from_mins(6);
/// How soon after the last fault all must be at rest.
const RECOVERY: Duration = Duration::from_mins(30);
/// Far more than a seed needs, so that a loop in which no time passes fails too.
const MAX_TURNS: u32 = 200_000;

#[derive(Debug)]
pub enum Event {
    Fault,
    StartAgent,
    StartSupervisor,
    /// By the process's pid.
    Process(u32, Fate),
    KillDeadline,
    Connect,
    Request(Request),
    Supervisor(SupervisorEvent),
    Work(Work),
    Servers(Call),
}

pub struct Sim {
    pub random: fastrand::Rng,
    /// Since the simulation began, across reboots.
    pub clock: Duration,
    pub wall_skew: i64,
    pub queue: BTreeMap<(Duration, u64), Event>,
    pub machine: Machine,
    pub supervisor: Supervisor,
    pub driver: Driver,
    pub disk: Disk,
    /// `None` for a standalone node.
    pub servers: Option<Servers>,
    pub agent: Option<Agent>,
    pub ledger: Ledger,
    /// When an allocation or a job last changed.
    pub changed: Duration,
    /// One operation in so many goes wrong.
    luck: u32,
    queued: u64,
    verbose: bool,
}

/// The reconciler's clock, which is set before each message.
pub struct SimClock(pub Mutex<Moment>);

impl Clock for SimClock {
    fn now(&self) -> Moment {
        *self.0.lock().unwrap()
    }

    fn since_boot(&self) -> Duration {
        self.now().instant.since(Instant::default())
    }
}

impl Sim {
    pub fn new(seed: u64, verbose: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            luck: [8, 25, 200][random.usize(..3)],
            machine: Machine::new(random.bool()),
            servers: (random.u8(..3) == 0).then(Servers::default),
            random,
            clock: Duration::ZERO,
            wall_skew: 0,
            queue: BTreeMap::new(),
            supervisor: Supervisor::default(),
            driver: Driver::default(),
            disk: Disk::default(),
            agent: None,
            ledger: Ledger::default(),
            changed: Duration::ZERO,
            queued: 0,
            verbose,
        }
    }

    /// Until all is at rest, or a rule is broken.
    pub fn run(mut self) -> Self {
        self.after(Duration::ZERO, Event::StartSupervisor);
        self.after(Duration::ZERO, Event::StartAgent);
        self.after(Duration::from_secs(1), Event::Fault);
        for _ in 0..MAX_TURNS {
            let queued = self.queue.first_key_value().map(|((at, _), _)| *at);
            let alarm = self.alarm().map(|at| self.machine.booted + at.since(Instant::default()));
            let next = queued.into_iter().chain(alarm).min().unwrap_or(Duration::MAX);
            if next > self.changed.max(FAULTY) + QUIET {
                self.judge_rest();
                return self;
            } else if self.changed > FAULTY + RECOVERY {
                break;
            }
            self.clock = self.clock.max(next);
            match queued.filter(|at| *at == next).and_then(|_| self.queue.pop_first()) {
                Some((_, event)) => self.happen(event),
                None => self.deliver(Message::Timer),
            }
            if self.ledger.breach.is_some() {
                return self;
            }
        }
        self.breach("once faults cease, all comes to rest in bounded time", self.describe_live());
        self
    }

    fn happen(&mut self, event: Event) {
        if !matches!(event, Event::Fault) {
            self.trace(format_args!("{event:?}"));
        }
        match event {
            Event::Fault => self.inject_fault(),
            Event::StartAgent => self.start_agent(),
            Event::StartSupervisor => self.start_supervisor(),
            Event::Process(pid, fate) => self.on_fate(pid, fate),
            Event::KillDeadline => self.enforce_deadlines(),
            Event::Connect => self.connect(),
            Event::Request(request) => self.serve(request),
            Event::Supervisor(event) => self.deliver(Message::Supervisor(event)),
            Event::Work(work) => self.finish_work(work),
            Event::Servers(call) => self.on_call(call),
        }
    }

    pub fn now(&self) -> Moment {
        let wall = self.clock.as_nanos() as i64 + self.wall_skew;
        Moment { instant: Instant::default() + (self.clock - self.machine.booted), wall }
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        self.queued += 1;
        self.queue.insert((self.clock + delay, self.queued), event);
    }

    /// A socket delays, but never reorders.
    pub fn in_order(&mut self, event: Event) {
        let same_way = |other: &Event| std::mem::discriminant(other) == std::mem::discriminant(&event);
        let last = self.queue.iter().rfind(|(_, other)| same_way(other)).map(|((at, _), _)| *at - self.clock);
        let delay = self.latency(2);
        self.after(delay.max(last.unwrap_or_default()), event);
    }

    pub fn has_faults(&self) -> bool {
        self.clock < FAULTY
    }

    pub fn unlucky(&mut self) -> bool {
        self.has_faults() && self.one_in(self.luck)
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    pub fn up_to(&mut self, seconds: u64) -> Duration {
        Duration::from_millis(self.random.u64(1..=seconds * 1000))
    }

    /// Milliseconds as a rule, and with bad luck up to `worst` seconds.
    pub fn latency(&mut self, worst: u64) -> Duration {
        let delay = match self.unlucky() {
            true if self.random.bool() => self.up_to(worst),
            true => self.up_to(worst.min(5)),
            false => Duration::from_millis(self.random.u64(1..20)),
        };
        self.note_delay(delay);
        delay
    }

    pub fn trace(&self, text: fmt::Arguments<'_>) {
        if self.verbose {
            println!("{:9.3} {text}", self.clock.as_secs_f64());
        }
    }
}
