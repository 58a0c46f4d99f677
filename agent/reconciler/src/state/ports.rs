//! Leases ports, and decides when to look at who holds them.
//!
//! A lease is written to the kernel first and the sockets are scanned afterwards, so another process on the port is
//! seen by one or the other. One scan is in flight at a time, and answers every request made before it began.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use taskward_model::ids::AllocId;
use taskward_model::lifecycle::{Alloc, Answers, Bound, Input, Obstacle, Phase};
use taskward_model::ports::judge::{Observation, Verdict};
use taskward_model::ports::{
    Bind, BindOutcome, Collision, CollisionKind, Endpoint, LeaseError, Leases, Party, Port, PortKind,
    Protocol, Socket, SocketState, judge,
};
use taskward_model::time::Instant;
use taskward_runtime::metrics::METRICS;
use taskward_runtime::naming;
use taskward_supervisor::protocol::RunId;

use super::Reconciler;
use crate::action::Action;
use crate::ports::Scope;

/// Binds are collected for this long, which bounds what a flood can cost us.
const GATHER: Duration = Duration::from_millis(50);
/// Periodic scans find what BPF cannot see: implicit binds, and processes outside the observed cgroup.
const SWEEP_WITH_BPF: Duration = Duration::from_secs(10);
const SWEEP_WITHOUT_BPF: Duration = Duration::from_secs(1);

pub struct PortManager {
    pub leases: Leases,
    has_guard: bool,
    /// When each leased port's holders last changed, on the clock that binds are stamped with.
    changed: BTreeMap<u16, Duration>,
    /// Leases on which a driver listens for its task.
    published: BTreeSet<SocketAddr>,
    scan: Scan,
    waiting: Questions,
    drain_at: Option<Instant>,
    sweep_at: Option<Instant>,
    scans_fail: bool,
}

/// What the next scan must answer.
#[derive(Default)]
struct Questions {
    /// Allocations whose ports must be checked, each with whether its dynamic ports may be chosen again.
    claims: BTreeMap<AllocId, bool>,
    inspections: BTreeSet<AllocId>,
    /// Binds that were seen on leased ports.
    binds: Vec<(Duration, Bind)>,
    /// Whether to scan every leased port.
    sweep: bool,
    /// Whether to forget cached owners, since an unknown cgroup may now belong to a task.
    afresh: bool,
}

enum Scan {
    Idle,
    /// The kernel's binds are read first, since they widen the scan.
    ReadingBinds,
    Running {
        started: Duration,
        questions: Questions,
    },
}

impl PortManager {
    pub fn new(has_guard: bool) -> Self {
        Self {
            leases: Leases::default(),
            has_guard,
            changed: BTreeMap::new(),
            published: BTreeSet::new(),
            scan: Scan::Idle,
            waiting: Questions { sweep: true, ..Questions::default() },
            drain_at: None,
            sweep_at: None,
            scans_fail: false,
        }
    }

    /// There is no deadline during a scan, since its completion wakes the reconciler.
    pub fn deadline(&self) -> Option<Instant> {
        [self.drain_at, self.sweep_at].into_iter().flatten().min().filter(|_| matches!(self.scan, Scan::Idle))
    }

    /// Whether the reconciler needs to be sent [`Message::BindsWaiting`](crate::message::Message::BindsWaiting).
    pub fn awaits_binds(&self) -> bool {
        self.drain_at.is_none()
    }

    pub fn read_binds_soon(&mut self, now: Instant) {
        self.drain_at.get_or_insert(now + GATHER);
    }

    fn guard(&self, number: u16) -> Option<Action> {
        // A driver's daemon is a host process, so a port that it publishes must be left open to the host.
        let owner = |&(ip, alloc)| {
            (ip, Some(alloc).filter(|_| !self.published.contains(&SocketAddr::new(ip, number))))
        };
        self.has_guard.then(|| Action::GuardPort(number, self.leases.on(number).iter().map(owner).collect()))
    }

    /// A scan scope for these ports, with the allocations that lease each.
    pub fn scope(&self, numbers: impl Iterator<Item = u16>) -> Scope {
        let lessees = |number| self.leases.on(number).iter().map(|&(_, alloc)| alloc).collect();
        Scope { ports: numbers.map(|number| (number, lessees(number))).collect(), ..Scope::default() }
    }

    fn leased(&self, alloc: AllocId) -> impl Iterator<Item = &Port> {
        self.leases.of(alloc).iter().filter(|port| port.is_leased())
    }

    fn scope_of(&self, questions: &Questions) -> Scope {
        let numbers = |alloc: &AllocId| self.leased(*alloc).map(|port| port.address.port());
        let binds = || questions.binds.iter().map(|(_, bind)| bind);
        let asked = questions.claims.keys().chain(&questions.inspections).flat_map(numbers);
        let mut scope = match questions.sweep {
            true => self.scope(self.leases.numbers()),
            false => self.scope(asked.chain(binds().map(|bind| bind.endpoint.port()))),
        };

        let is_foreign = |bind: &&Bind| {
            !self.leases.on(bind.endpoint.port()).iter().all(|&(_, alloc)| Some(alloc) == bind.by.alloc)
        };
        scope.afresh = questions.afresh;
        scope.contested = binds().filter(is_foreign).map(|bind| bind.endpoint.port()).collect();
        let succeeded: BTreeSet<_> = binds()
            .filter(|bind| bind.outcome == BindOutcome::Succeeded)
            .map(|bind| (bind.endpoint.port(), bind.by.pid))
            .collect();
        let failed = binds().filter(|bind| !succeeded.contains(&(bind.endpoint.port(), bind.by.pid)));
        scope.suspect =
            failed.map(|bind| bind.endpoint.port()).chain(scope.contested.iter().copied()).collect();
        for (alloc, &movable) in &questions.claims {
            match movable {
                true => scope.trials.extend(self.leased(*alloc).map(|port| port.address)),
                false => scope.suspect.extend(numbers(alloc)),
            }
        }
        scope
    }
}

fn published(alloc: &Alloc) -> impl Iterator<Item = SocketAddr> {
    alloc.state.ports.iter().map(|port| port.address).filter(|&address| alloc.publisher(address).is_some())
}

impl Reconciler {
    pub(super) fn restore_leases(&mut self) {
        for entry in self.allocs.values().filter(|entry| !entry.alloc.has_ended()) {
            self.ports.leases.set(entry.alloc.state.id, entry.alloc.state.ports.clone());
            self.ports.published.extend(published(&entry.alloc));
        }
        let numbers: BTreeSet<u16> = self.ports.leases.numbers().collect();
        self.actions.extend(numbers.iter().filter_map(|&number| self.ports.guard(number)));
        self.actions.extend(self.ports.has_guard.then_some(Action::GuardOnly(numbers)));
    }

    pub(super) fn lease(&mut self, id: AllocId, ports: Vec<Port>) {
        let manager = &mut self.ports;
        let before: BTreeSet<u16> = manager.leased(id).map(|port| port.address.port()).collect();
        manager.leases.of(id).iter().for_each(|port| _ = manager.published.remove(&port.address));
        manager.published.extend(
            self.allocs
                .get(&id)
                .filter(|_| !ports.is_empty())
                .into_iter()
                .flat_map(|entry| published(&entry.alloc)),
        );
        manager.leases.set(id, ports);
        let after: BTreeSet<u16> = manager.leased(id).map(|port| port.address.port()).collect();
        for &number in before.symmetric_difference(&after) {
            match manager.leases.on(number) {
                [] => manager.changed.remove(&number),
                _ => manager.changed.insert(number, self.clock.since_boot()),
            };
            self.actions.extend(manager.guard(number));
        }
    }

    pub(super) fn claim_ports(&mut self, id: AllocId, movable: bool) {
        self.choose_ports(id, movable, &BTreeSet::new());
    }

    fn choose_ports(&mut self, id: AllocId, movable: bool, busy: &BTreeSet<u16>) {
        let mut random = self.random.fork();
        let Some(alloc) = self.alloc(id).filter(|alloc| !alloc.has_ended()) else { return };
        let (leases, requests) = (&self.ports.leases, alloc.group().map_or(&[][..], |group| &group.ports));
        let chosen = match &alloc.state.assignment {
            Some(assignment) => leases.confirm(id, &assignment.ports),
            None => leases.choose(id, requests, &self.settings.resources.pool, busy, &mut random),
        };
        match chosen {
            Ok(ports) => {
                if ports != self.ports.leases.of(id) {
                    self.step(id, Input::Leased(ports.clone()));
                    self.lease(id, ports);
                    self.allocs.entry(id).and_modify(|entry| entry.ports_batch = self.store.next_batch());
                }
                self.ports.waiting.claims.insert(id, movable);
            }
            Err(refusal) => self.step(id, Input::PortsChecked(Some(self.obstacle(refusal)))),
        }
    }

    fn obstacle(&self, refusal: LeaseError) -> Obstacle {
        match refusal {
            LeaseError::Leased { address, holder }
                if self.alloc(holder).is_none_or(|alloc| alloc.is_stopping() || alloc.has_ended()) =>
            {
                Obstacle::Stopping { port: address.port(), holder }
            }
            LeaseError::Leased { address, holder } => {
                let holder = self.name_process(Party { alloc: Some(holder), ..Party::default() });
                Obstacle::Taken(Collision {
                    kind: CollisionKind::Leased,
                    protocol: Protocol::Tcp,
                    address,
                    holder,
                    contender: None,
                })
            }
            other => Obstacle::Unavailable(other.to_string()),
        }
    }

    /// If an allocation leases a port but has no socket on it, names it by one of its tasks' main processes.
    fn name_process(&self, party: Party) -> Party {
        let tasks =
            party.alloc.and_then(|id| self.alloc(id)).into_iter().flat_map(|alloc| &alloc.state.tasks);
        let main = tasks
            .filter(|(_, task)| task.is_running())
            .find_map(|(_, task)| task.process)
            .and_then(|process| process.pid);
        match (party.pid, main) {
            (None, Some(pid)) => {
                Party { pid: Some(pid), command: (self.settings.process_name)(pid), ..party }
            }
            _ => party,
        }
    }

    /// An external process binds before it is known to belong to a task, so discard what was seen and scan again.
    pub(super) fn rescan_ports(&mut self, id: AllocId) {
        let manager = &mut self.ports;
        let numbers: Vec<u16> = manager.leased(id).map(|port| port.address.port()).collect();
        manager.waiting.afresh = true;
        manager.waiting.sweep |= !numbers.is_empty();
        manager.changed.extend(numbers.into_iter().map(|number| (number, self.clock.since_boot())));
    }

    fn claim_proxy(&self, endpoint: Endpoint, state: SocketState, party: &mut Party) {
        let lessees = self.ports.leases.on(endpoint.port()).iter().filter_map(|&(_, id)| self.alloc(id));
        lessees.for_each(|alloc| alloc.claim_proxy(endpoint.address, state, party));
    }

    pub(super) fn inspect(&mut self, id: AllocId) {
        self.ports.waiting.inspections.insert(id);
    }

    pub(super) fn on_investigated(&mut self, run: &RunId, answers: Answers, holder: Option<Socket>) {
        let Some((id, task)) = naming::parse_task(&run.task) else { return };
        // A collision on a leased port is found by the inspection that follows.
        if let Some(socket) = holder.filter(|socket| self.ports.leases.on(socket.endpoint.port()).is_empty())
        {
            self.step(id, Input::Collision(Some(task.clone()), judge::held(CollisionKind::Held, &socket)));
        }
        self.step(id, Input::Investigated(task, run.number, answers));
    }

    pub(super) fn has_uninspected_exits(&self) -> bool {
        let mut tasks = self.allocs.values().flat_map(|entry| entry.alloc.state.tasks.values());
        tasks.any(|task| matches!(&task.phase, Phase::Ending(ending) if ending.emptied))
    }

    /// Drains the kernel's binds and starts a scan, if either is due.
    pub(super) fn update_ports(&mut self) {
        let (now, manager) = (self.clock.now().instant, &mut self.ports);
        let interval = if manager.has_guard { SWEEP_WITH_BPF } else { SWEEP_WITHOUT_BPF };
        manager.sweep_at = (!manager.leases.is_empty()).then(|| manager.sweep_at.unwrap_or(now + interval));
        if manager.sweep_at.is_some_and(|at| at <= now) {
            (manager.waiting.sweep, manager.sweep_at) = (true, Some(now + interval));
        }
        let asked = manager.waiting.sweep
            || !manager.waiting.claims.is_empty()
            || !manager.waiting.inspections.is_empty();
        if !matches!(manager.scan, Scan::Idle) || !(asked || manager.drain_at.is_some_and(|at| at <= now)) {
            return;
        }
        if manager.has_guard {
            manager.scan = Scan::ReadingBinds;
            self.actions.push(Action::ReadBinds);
        } else {
            self.start_scan();
        }
    }

    fn start_scan(&mut self) {
        let questions = std::mem::take(&mut self.ports.waiting);
        let scope = self.ports.scope_of(&questions);
        self.ports.scan = Scan::Running { started: self.clock.since_boot(), questions };
        if scope.ports.is_empty() {
            return self.on_scanned(Ok(Vec::new()));
        }
        METRICS.port_scans.inc();
        self.actions.push(Action::Scan(scope));
    }

    /// During a scan the binds stay in the kernel, where their number is bounded.
    pub(super) fn read_binds_if_idle(&mut self) {
        if self.ports.has_guard
            && matches!(self.ports.scan, Scan::Idle)
            && self.ports.waiting.binds.is_empty()
        {
            self.actions.push(Action::ReadBinds);
        }
    }

    pub(super) fn on_binds(&mut self, binds: Vec<taskward_ebpf::Bind>, has_overflowed: bool) {
        self.ports.drain_at = None;
        self.ports.waiting.sweep |= has_overflowed;
        // Read again, since the kernel wakes us only for an event in a ring buffer that we had emptied.
        if !binds.is_empty() {
            self.ports.read_binds_soon(self.clock.now().instant);
        }
        for raw in binds {
            let alloc = raw.run.map(naming::tagged_alloc);
            let task = raw.run.and_then(|tag| naming::tagged_task(self.alloc(alloc?)?, tag));
            let bind = Bind {
                protocol: if raw.protocol == taskward_ebpf::Protocol::Udp {
                    Protocol::Udp
                } else {
                    Protocol::Tcp
                },
                endpoint: Endpoint { address: raw.address, dual_stack: raw.dual_stack },
                outcome: match raw.outcome {
                    taskward_ebpf::BindOutcome::Attempted => BindOutcome::Attempted,
                    taskward_ebpf::BindOutcome::Succeeded => BindOutcome::Succeeded,
                    taskward_ebpf::BindOutcome::Refused => BindOutcome::Refused,
                },
                by: Party { pid: raw.pid, command: Some(raw.command), alloc, task: task.clone() },
            };
            if let (BindOutcome::Succeeded, Some(id), Some(task)) = (bind.outcome, alloc, task) {
                self.step(
                    id,
                    Input::Bound(
                        task,
                        Bound { protocol: bind.protocol, endpoint: bind.endpoint, pid: raw.pid },
                    ),
                );
            }
            if !self.ports.leases.on(bind.endpoint.port()).is_empty() {
                self.ports.waiting.binds.push((raw.time, bind));
            }
        }
        if let Scan::ReadingBinds = self.ports.scan {
            self.start_scan();
        }
    }

    pub(super) fn on_scanned(&mut self, sockets: Result<Vec<Socket>, String>) {
        let manager = &mut self.ports;
        let Scan::Running { started, questions } = std::mem::replace(&mut manager.scan, Scan::Idle) else {
            return;
        };
        // A failure to watch the ports keeps no task from starting.
        if let (false, Err(error)) = (std::mem::replace(&mut manager.scans_fail, sockets.is_err()), &sockets)
        {
            tracing::error!("ports are not being checked: {error}");
        }
        // What was seen before a lease began says nothing about that lease.
        let current =
            |number: u16, seen: Duration| manager.changed.get(&number).is_none_or(|&changed| changed <= seen);
        let mut sockets = sockets.unwrap_or_default();
        sockets.retain(|socket| current(socket.endpoint.port(), started));
        let binds = questions.binds.into_iter().filter(|(time, bind)| current(bind.endpoint.port(), *time));
        let mut binds: Vec<Bind> = binds.map(|(_, bind)| bind).collect();
        let is_answered =
            |(id, _): &(AllocId, bool)| manager.leased(*id).all(|port| current(port.address.port(), started));
        let (answered, outdated): (Vec<_>, Vec<_>) = questions.claims.into_iter().partition(is_answered);
        manager.waiting.claims.extend(outdated);

        sockets
            .iter_mut()
            .for_each(|socket| self.claim_proxy(socket.endpoint, socket.state, &mut socket.holder));
        binds.iter_mut().for_each(|bind| self.claim_proxy(bind.endpoint, SocketState::Bound, &mut bind.by));
        let observation = Observation::new(sockets, binds);
        for verdict in observation.verdicts(&self.ports.leases) {
            self.deliver(verdict);
        }
        for (id, movable) in answered {
            self.answer_claim(id, movable, &observation);
        }
        for id in questions.inspections {
            self.step(id, Input::Inspected);
        }
    }

    fn deliver(&mut self, Verdict { alloc: id, task, mut collision }: Verdict) {
        // A dynamic port that no task has been given yet is just chosen again.
        let is_unused = self.alloc(id).is_some_and(|alloc| {
            let is_dynamic = |port: &Port| {
                port.kind == PortKind::Dynamic && port.address.port() == collision.address.port()
            };
            alloc.state.tasks.values().all(|task| !task.has_run()) && alloc.state.ports.iter().any(is_dynamic)
        });
        let may_be_its_own = collision.holder.alloc.is_none() && self.external.is_starting(id);
        if !is_unused && !may_be_its_own {
            collision.holder = self.name_process(collision.holder);
            self.step(id, Input::Collision(task, collision));
        }
    }

    fn answer_claim(&mut self, id: AllocId, movable: bool, observation: &Observation) {
        let (ports, busy) = (self.ports.leases.of(id), observation.busy(id));
        let is_taken = |port: &Port| port.kind == PortKind::Dynamic && busy.contains(&port.address.port());
        if movable
            && ports.iter().any(is_taken)
            && self
                .alloc(id)
                .is_some_and(|alloc| alloc.ports_are_movable() && alloc.state.assignment.is_none())
        {
            return self.choose_ports(id, movable, &busy);
        }
        let tasks = self.alloc(id).into_iter().flat_map(|alloc| alloc.state.tasks.values());
        let causes: Vec<_> = tasks.filter_map(|task| task.last_cause()).collect();
        self.step(id, Input::PortsChecked(observation.obstacle(id, ports, &causes).map(Obstacle::Taken)));
    }
}
