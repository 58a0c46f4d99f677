//! The reconciler: its loop, its effects, and its death and restoration.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{
    Alloc, AllocState, Effect, Finish, Input, Outcome, Phase, RunStatus, Stage, World,
};
use taskward_model::planner::Deployment;
use taskward_model::time::Instant;

use crate::jobs;
use crate::machine::{Request, RunId};
use crate::ports::{PortDesk, Questions};
use crate::sim::{Event, Sim};
use crate::store::{JobRecord, Persistence};

pub const MAX_KILL_TIMEOUT: Duration = Duration::from_secs(10);
const STOP_TIMEOUT: Duration = Duration::from_millis(500);
const PORT_WAIT: Duration = Duration::from_secs(8);

#[derive(Debug)]
pub enum Notice {
    Connected(Vec<(RunId, RunStatus)>),
    Run(RunId, RunStatus),
    Disconnected,
}

/// Work on the agent's other threads, which returns in any order and dies with the agent.
#[derive(Debug)]
pub enum Done {
    Prepared(AllocId, Result<(), String>),
    Resolved(RunId, Result<(), String>),
    Scanned(Questions),
    Kill(RunId),
    Commit,
    Written(bool),
}

pub struct Entry {
    pub job: usize,
    pub alloc: Alloc,
    /// No task starts before this batch is stored.
    pub ports_batch: u64,
    deadline: Option<Instant>,
}

impl Entry {
    pub fn new(job: usize, alloc: Alloc) -> Self {
        Self { job, alloc, ports_batch: 0, deadline: None }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Life {
    #[default]
    Dead,
    AwaitingSupervisor,
    CatchingUp,
    Serving,
}

#[derive(Default)]
pub struct Agent {
    pub jobs: BTreeMap<usize, JobRecord>,
    pub allocs: BTreeMap<AllocId, Entry>,
    pub plans: BTreeMap<usize, Instant>,
    pub sequence: u64,
    pub store: Persistence,
    pub ports: PortDesk,
    pub connected: bool,
    /// When it last connected, or the store last mended.
    pub recovered: Instant,
    /// It dies after so many more effects or turns.
    pub fuse: Option<u32>,
    life: Life,
    /// The runs that this supervisor has, or has been asked to start.
    launched: BTreeSet<RunId>,
    pub agenda: VecDeque<(AllocId, Effect)>,
    rebooted: bool,
}

impl Agent {
    pub fn exists(&self) -> bool {
        self.life != Life::Dead
    }

    pub fn is_serving(&self) -> bool {
        self.life == Life::Serving
    }
}

impl Sim {
    pub fn alloc(&self, id: AllocId) -> &Alloc {
        &self.agent.allocs[&id].alloc
    }

    pub fn entry(&mut self, id: AllocId) -> &mut Entry {
        self.agent.allocs.get_mut(&id).expect("no allocation is forgotten")
    }

    pub fn start_agent(&mut self) {
        let (contents, now) = (self.disk.contents(), self.now().instant);
        let rebooted = contents.boot != self.machine.boot;
        let (jobs, sequence) = (contents.jobs.clone(), contents.sequence);
        let mut agent =
            Agent { jobs, sequence, rebooted, life: Life::AwaitingSupervisor, ..Agent::default() };
        for (job, record) in &mut agent.jobs {
            if let (true, Some(Deployment::Running { since })) = (rebooted, &mut record.deployment) {
                *since = now;
                agent.store.pending.jobs.insert(*job);
            }
        }
        for stored in contents.allocs.values() {
            let text = serde_json::to_string(stored).expect("a state can be written");
            let state: AllocState = serde_json::from_str(&text).expect("a state can be read back");
            let (&job, record) = agent
                .jobs
                .iter()
                .find(|(_, record)| record.current().job.key == state.job)
                .expect("its job is stored");
            let alloc = Alloc::restore(Arc::clone(&record.versions[state.version as usize]), state);
            if !alloc.has_ended() {
                agent.ports.leases.set(alloc.state.id, alloc.state.ports.clone());
            }
            agent.allocs.insert(alloc.state.id, Entry::new(job, alloc));
        }
        self.agent = agent;
        self.in_order(Event::Request(Request::Connect));
    }

    pub fn crash_agent(&mut self) {
        self.trace(format_args!("the agent dies"));
        (self.agent, self.machine.connected) = (Agent::default(), false);
        // What it had written to the socket is still served.
        let mut written = self.random.usize(..4);
        self.queue.retain(|_, event| match event {
            Event::Notice(_) | Event::Done(_) | Event::StartAgent | Event::Request(Request::Connect) => false,
            Event::Request(_) => written.checked_sub(1).inspect(|left| written = *left).is_some(),
            _ => true,
        });
        let delay = if self.one_in(6) { self.up_to(150) } else { self.up_to(2) };
        self.after(delay, Event::StartAgent);
    }

    pub fn on_notice(&mut self, notice: Notice) {
        let is_first = self.agent.life == Life::AwaitingSupervisor;
        let present = match &notice {
            Notice::Connected(runs) => Some(runs.iter().map(|(run, _)| run.clone()).collect()),
            _ => None,
        };
        match notice {
            Notice::Connected(runs) if is_first => {
                self.agent.life = Life::CatchingUp;
                let ids: Vec<_> = self.agent.allocs.keys().copied().collect();
                if self.agent.rebooted {
                    ids.iter().for_each(|&id| self.step(id, Input::Rebooted(Vec::new())));
                }
                self.resynchronise(runs);
                ids.iter().for_each(|&id| self.step(id, Input::Tick));
            }
            Notice::Connected(runs) => self.resynchronise(runs),
            Notice::Run(run, status) => self.on_run(run, status),
            Notice::Disconnected => self.agent.connected = false,
        }
        present.iter().for_each(|present| self.judge_resumption(present, is_first));
        self.finish_turn();
    }

    fn resynchronise(&mut self, runs: Vec<(RunId, RunStatus)>) {
        (self.agent.connected, self.agent.recovered) = (true, self.now().instant);
        self.agent.launched = runs.iter().map(|(run, _)| run.clone()).collect();
        let is_live = |id: &AllocId| self.agent.allocs.get(id).is_some_and(|entry| !entry.alloc.has_ended());
        let live: Vec<_> = self.agent.allocs.keys().copied().filter(is_live).collect();
        let (expected, others): (Vec<_>, Vec<_>) = runs.into_iter().partition(|(run, _)| is_live(&run.alloc));
        for id in live {
            let own = expected.iter().filter(|(run, _)| run.alloc == id);
            self.step(
                id,
                Input::Reconnected(
                    own.map(|(run, status)| (run.task.clone(), run.number, status.clone())).collect(),
                ),
            );
        }
        others.into_iter().for_each(|(run, status)| self.on_run(run, status));
    }

    fn on_run(&mut self, run: RunId, status: RunStatus) {
        if !self.agent.allocs.contains_key(&run.alloc) {
            return self.breach("an allocation is stored before it runs", format!("{run:?}"));
        }
        self.step(run.alloc, Input::Run(run.task, run.number, status));
    }

    pub fn on_done(&mut self, done: Done) {
        match done {
            Done::Prepared(id, result) => self.step(id, Input::Prepared(result)),
            Done::Resolved(run, result) => self.start(run, result),
            Done::Scanned(questions) => self.on_scanned(questions),
            Done::Kill(run) => self.kill(&run),
            Done::Commit => self.commit(),
            Done::Written(succeeded) => self.on_written(succeeded),
        }
        self.finish_turn();
    }

    /// When the agent wakes if nothing happens.
    pub fn alarm(&self) -> Option<Instant> {
        let allocs = self.agent.allocs.values().filter_map(|entry| entry.deadline);
        allocs.chain(self.agent.plans.values().copied()).chain(self.agent.store.deadline()).min()
    }

    pub fn finish_turn(&mut self) {
        let now = self.now().instant;
        let due = self.agent.allocs.iter().filter(|(_, entry)| entry.deadline.is_some_and(|at| at <= now));
        due.map(|(id, _)| *id).collect::<Vec<_>>().into_iter().for_each(|id| self.step(id, Input::Tick));
        let due = self.agent.plans.iter().filter(|(_, at)| **at <= now);
        due.map(|(job, _)| *job).collect::<Vec<_>>().into_iter().for_each(|job| self.plan(job));
        self.settle();

        let mut tasks = self.agent.allocs.values().flat_map(|entry| entry.alloc.state.tasks.values());
        if self.agent.life == Life::CatchingUp
            && !tasks.any(|task| matches!(&task.phase, Phase::Ending(ending) if ending.emptied))
        {
            self.agent.life = Life::Serving;
            self.agent.jobs.keys().copied().collect::<Vec<_>>().into_iter().for_each(|job| self.plan(job));
            self.settle();
        }
    }

    fn settle(&mut self) {
        while self.survives() {
            if let Some((id, effect)) = self.agent.agenda.pop_front() {
                self.carry_out(id, effect);
                continue;
            }
            let now = self.now().instant;
            for (id, stop) in self.agent.store.take_overdue_stops(now) {
                self.carry_out_stored(id, stop);
            }
            self.tend_ports();
            self.flush();
            if self.agent.agenda.is_empty() {
                return;
            }
        }
    }

    fn survives(&mut self) -> bool {
        match self.agent.fuse.filter(|_| self.is_stormy()) {
            Some(0) => self.crash_agent(),
            fuse => self.agent.fuse = fuse.map(|left| left - 1),
        }
        self.agent.exists()
    }

    pub fn step(&mut self, id: AllocId, input: Input) {
        let (world, before) = (self.world(id), self.alloc(id).state.clone());
        let entry = self.entry(id);
        let mut effects = entry.alloc.step(input.clone(), &world);
        entry.deadline = entry.alloc.deadline(&world);
        let (job, judged) = (entry.job, entry.alloc.state.health != before.health);
        self.judge_step(&before, &input, &effects, &world);

        if effects.extract_if(.., |effect| *effect == Effect::Save).count() > 0 {
            self.agent.store.pending.allocs.insert(id);
        }
        if input != Input::Tick || !effects.is_empty() {
            self.trace(format_args!("  {} {input:?} -> {effects:?}", id.short()));
        }
        self.agent.agenda.extend(effects.into_iter().map(|effect| (id, effect)));
        if judged {
            self.plan_soon(job);
        }
    }

    pub fn world(&self, id: AllocId) -> World {
        let alloc = self.alloc(id);
        let ancestors = std::iter::successors(Some(alloc), |alloc| Some(self.alloc(alloc.state.previous?)));
        let predecessor = ancestors
            .skip(1)
            .take_while(|_| alloc.state.stage == Stage::AwaitingPredecessor)
            .find(|earlier| !earlier.has_ended() || earlier.has_run())
            .filter(|earlier| !earlier.has_ended());
        let hindered = self.agent.store.retry_at.is_some() || !self.agent.connected;
        World {
            shutting_down: false,
            now: self.now(),
            predecessor: predecessor.map(|earlier| earlier.as_predecessor(MAX_KILL_TIMEOUT)),
            able_since: if hindered { self.now().instant } else { self.agent.recovered },
            unconfirmed: false,
            hindered,
            port_wait: PORT_WAIT,
            max_kill_timeout: MAX_KILL_TIMEOUT,
        }
    }

    fn carry_out(&mut self, alloc: AllocId, effect: Effect) {
        let ports_are_stored = self.agent.allocs[&alloc].ports_batch <= self.agent.store.last_written;
        match effect {
            Effect::Announce(..) | Effect::Save | Effect::Signal { .. } | Effect::Script { .. } => {}
            Effect::ClaimPorts { movable } => self.choose_ports(alloc, movable, &BTreeSet::new()),
            Effect::Inspect => _ = self.agent.ports.waiting.inspections.insert(alloc),
            Effect::Stop { .. } => {
                let due = self.now().instant + STOP_TIMEOUT;
                self.agent.store.defer_stop(alloc, effect, due);
            }
            Effect::Kill { task, run } => self.work(2, Done::Kill(RunId { alloc, task, number: run })),
            Effect::Start { durable: false, .. } if ports_are_stored => self.carry_out_stored(alloc, effect),
            Effect::Start { durable, .. } | Effect::Acknowledge { durable, .. } => {
                self.agent.store.defer(alloc, effect, durable);
            }
            Effect::Prepare => self.agent.store.defer(alloc, effect, false),
            // Successors are not woken, since each must look for itself.
            Effect::Release => {
                self.agent.ports.leases.set(alloc, Vec::new());
                self.plan_soon(self.agent.allocs[&alloc].job);
            }
        }
    }

    pub fn carry_out_stored(&mut self, alloc: AllocId, effect: Effect) {
        match effect {
            Effect::Prepare if !self.alloc(alloc).has_ended() => {
                let result = self.disk_result();
                self.work(150, Done::Prepared(alloc, result));
            }
            Effect::Start { task, run, .. } if self.is_starting(alloc, &task, run) => {
                let result = self.disk_result();
                self.work(90, Done::Resolved(RunId { alloc, task, number: run }, result));
            }
            Effect::Stop { task, run, timeout, .. } => {
                self.send(Request::Stop(RunId { alloc, task, number: run }, timeout))
            }
            Effect::Acknowledge { task, run, .. } => {
                self.send(Request::Acknowledge(RunId { alloc, task, number: run }))
            }
            _ => {}
        }
    }

    fn disk_result(&mut self) -> Result<(), String> {
        if self.unlucky() && self.one_in(4) { Err("the disk failed".into()) } else { Ok(()) }
    }

    /// It takes up to `worst` seconds, or never returns.
    fn work(&mut self, worst: u64, done: Done) {
        if !(self.unlucky() && self.one_in(4)) {
            let delay = self.latency(worst);
            self.after(delay, Event::Done(done));
        }
    }

    fn is_starting(&self, alloc: AllocId, task: &TaskName, run: u32) -> bool {
        let task = &self.alloc(alloc).state.tasks[task];
        task.phase == Phase::Starting && task.run == run
    }

    fn start(&mut self, run: RunId, resolved: Result<(), String>) {
        if !self.is_starting(run.alloc, &run.task, run.number)
            || !self.agent.connected
            || self.agent.launched.contains(&run)
        {
            return;
        }
        if let Err(cause) = resolved {
            let finish = Finish {
                oom_killed: false,
                process: None,
                time: self.now().wall,
                outcome: Outcome::Failed(cause),
                log_gap: false,
            };
            return self.on_run(run, RunStatus::Ended(finish));
        }
        let alloc = self.alloc(run.alloc);
        let spec = &jobs::group(&alloc.job.job).tasks[&run.task];
        let finite = spec.runs_to_completion(alloc.job.job.kind) && !jobs::is_endless(spec);
        let ports = alloc.state.ports.iter().map(|port| port.address.port()).collect();
        self.agent.launched.insert(run.clone());
        self.send(Request::Start { run, finite, ports });
    }

    /// With no supervisor the request is dropped.
    fn send(&mut self, request: Request) {
        if self.agent.connected && self.machine.connected {
            self.in_order(Event::Request(request));
        }
    }
}
