//! Time, chance, and the queue of all that is under way.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use taskward_model::time::{Instant, Moment};

use crate::agent::{Agent, Done, Notice};
use crate::machine::{Fate, Machine, Request};
use crate::rules::Ledger;
use crate::store::Disk;

const STORM: Duration = Duration::from_mins(6);
/// How soon after the last fault all must be at rest.
const RECOVERY: Duration = Duration::from_mins(30);
/// Far more than a seed needs, so that a loop in which no time passes fails too.
const MAX_TURNS: u32 = 200_000;

#[derive(Debug)]
pub enum Event {
    Fault,
    StartAgent,
    StartSupervisor,
    /// By the run's pid.
    Run(u32, Fate),
    Request(Request),
    Notice(Notice),
    Done(Done),
}

pub struct Sim {
    pub random: fastrand::Rng,
    /// Since the simulation began, across reboots.
    pub clock: Duration,
    pub wall_skew: i64,
    pub queue: BTreeMap<(Duration, u64), Event>,
    pub machine: Machine,
    pub disk: Disk,
    pub agent: Agent,
    pub ledger: Ledger,
    /// One operation in so many goes wrong.
    luck: u32,
    queued: u64,
    verbose: bool,
}

impl Sim {
    pub fn new(seed: u64, verbose: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            luck: [8, 25, 200][random.usize(..3)],
            machine: Machine::new(random.bool()),
            random,
            clock: Duration::ZERO,
            wall_skew: 0,
            queue: BTreeMap::new(),
            disk: Disk::default(),
            agent: Agent::default(),
            ledger: Ledger::default(),
            queued: 0,
            verbose,
        }
    }

    /// Until all is at rest, or a rule is broken.
    pub fn run(mut self) -> Self {
        self.after(Duration::ZERO, Event::StartAgent);
        self.after(Duration::from_secs(1), Event::Fault);
        for _ in 0..MAX_TURNS {
            let queued = self.queue.first_key_value().map(|((at, _), _)| *at);
            let alarm = self.alarm().map(|at| self.machine.booted + at.since(Instant::default()));
            let Some(next) = queued.into_iter().chain(alarm).min() else {
                self.judge_rest();
                return self;
            };
            if next > STORM + RECOVERY {
                break;
            }
            self.clock = self.clock.max(next);
            match queued.filter(|at| *at == next).and_then(|_| self.queue.pop_first()) {
                Some((_, event)) => self.happen(event),
                None => self.finish_turn(),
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
            Event::Fault => self.strike(),
            Event::StartAgent => self.start_agent(),
            Event::StartSupervisor => self.start_supervisor(),
            Event::Run(pid, fate) => self.befall(pid, fate),
            Event::Request(request) => self.serve(request),
            Event::Notice(notice) => self.on_notice(notice),
            Event::Done(done) => self.on_done(done),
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

    pub fn is_stormy(&self) -> bool {
        self.clock < STORM
    }

    pub fn unlucky(&mut self) -> bool {
        self.is_stormy() && self.one_in(self.luck)
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    pub fn up_to(&mut self, seconds: u64) -> Duration {
        Duration::from_millis(self.random.u64(1..=seconds * 1000))
    }

    /// Milliseconds as a rule, and with bad luck up to `worst` seconds.
    pub fn latency(&mut self, worst: u64) -> Duration {
        match self.unlucky() {
            true if self.random.bool() => self.up_to(worst),
            true => self.up_to(worst.min(5)),
            false => Duration::from_millis(self.random.u64(1..20)),
        }
    }

    pub fn trace(&self, text: fmt::Arguments<'_>) {
        if self.verbose {
            println!("{:9.3} {text}", self.clock.as_secs_f64());
        }
    }
}
