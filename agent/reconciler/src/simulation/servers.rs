//! A cluster's servers, and our client of them: it follows what they want, and reports one batch at a time.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use taskward_model::ids::AllocId;
use taskward_model::lifecycle::{Assignment, ClientStatus};
use taskward_model::ports::{Port, PortKind};

use super::agent::ADDRESS;
use super::jobs::{self, STATIC_PORT};
use super::sim::{Event, Sim};
use crate::message::{Assigned, Command, ServerCommand, ServerStatus};
use crate::store::Origin;

/// How long the servers wait for a node that is out of touch.
const HEARTBEAT_GRACE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub enum Call {
    /// The client takes in what has changed.
    Follow,
    Report(Vec<(AllocId, ClientStatus, bool)>),
}

pub struct Placed {
    job: usize,
    source: Arc<Value>,
    version: u64,
    index: u32,
    previous: Option<AllocId>,
    ports: Vec<Port>,
    /// Since when it has not been wanted.
    pub stopped: Option<Duration>,
    pub is_lost: bool,
    pub reported: ClientStatus,
    /// The client has it as it is now.
    is_seen: bool,
}

#[derive(Default)]
pub struct Servers {
    pub allocs: BTreeMap<AllocId, Placed>,
    /// The latest allocation for each job and index.
    latest: BTreeMap<(usize, u32), AllocId>,
    version: u64,
    has_session: bool,
    unreachable_until: Duration,
    last_contact: Duration,
    /// The node's index when a report was last begun.
    reported_index: u64,
}

impl Servers {
    fn stop(&mut self, now: Duration, is_meant: impl Fn(&Placed) -> bool) {
        for placed in self.allocs.values_mut().filter(|placed| placed.stopped.is_none() && is_meant(placed)) {
            (placed.stopped, placed.is_seen) = (Some(now), false);
        }
    }

    /// A port is free as soon as its holder is to stop. `None` if there is no room.
    fn choose_ports(&self, source: &Value) -> Option<Vec<Port>> {
        let live = || {
            self.allocs.values().filter(|placed| placed.stopped.is_none()).flat_map(|placed| &placed.ports)
        };
        let (kind, mut numbers) = match &source["TaskGroups"][0]["Networks"][0] {
            Value::Null => return Some(Vec::new()),
            network if network["ReservedPorts"].is_array() => (PortKind::Static, STATIC_PORT..=STATIC_PORT),
            _ => (PortKind::Dynamic, 20_000..=20_004),
        };
        let number = numbers.find(|&number| live().all(|port| port.address.port() != number))?;
        Some(vec![Port { label: "web".into(), address: SocketAddr::new(ADDRESS, number), kind }])
    }
}

impl Placed {
    fn assigned(&self, id: AllocId) -> Assigned {
        let job = jobs::read(&self.source);
        let server_status = match self.reported {
            _ if self.is_lost => ServerStatus::Lost,
            ClientStatus::Pending | ClientStatus::Running => ServerStatus::Live,
            ClientStatus::Complete => ServerStatus::Complete,
            ClientStatus::Failed => ServerStatus::Failed,
        };
        Assigned {
            id,
            group: jobs::group(&job).name.clone(),
            job,
            source: Arc::clone(&self.source),
            origin: Origin::Servers { version: self.version, parent: None, payload: Vec::new() },
            index: self.index,
            previous: self.previous,
            assignment: Assignment { ports: self.ports.clone(), ..Assignment::default() },
            cores: Default::default(),
            stop: (self.stopped.is_some() || server_status != ServerStatus::Live)
                .then(|| "the servers say so".into()),
            server_status,
        }
    }
}

impl Sim {
    /// Stops the job's allocations, and replaces them if there is a new version.
    pub fn change_on_servers(&mut self, job: usize, source: Option<Value>) {
        let Some(servers) = &mut self.servers else { return };
        servers.stop(self.clock, |placed| placed.job == job);
        servers.version += 1;
        if let Some(source) = source.map(Arc::new) {
            for index in 0..jobs::group(&jobs::read(&source)).count {
                let Some(ports) = servers.choose_ports(&source) else { continue };
                let id = AllocId(uuid::Uuid::from_u128(self.random.u128(..)));
                let (source, version) = (Arc::clone(&source), servers.version);
                let (previous, reported) = (servers.latest.insert((job, index), id), ClientStatus::Pending);
                let placed = Placed {
                    job,
                    source,
                    version,
                    index,
                    previous,
                    ports,
                    stopped: None,
                    is_lost: false,
                    reported,
                    is_seen: false,
                };
                servers.allocs.insert(id, placed);
            }
        }
        self.wake_client();
    }

    pub fn cut_network(&mut self) {
        let until = self.clock + self.up_to(60);
        self.end_session();
        self.servers.iter_mut().for_each(|servers| servers.unreachable_until = until);
        self.wake_client();
    }

    pub fn end_session(&mut self) {
        self.queue.retain(|_, event| !matches!(event, Event::Servers(_)));
        if let Some(servers) = self.servers.as_mut().filter(|servers| servers.has_session) {
            (servers.has_session, servers.last_contact) = (false, self.clock);
        }
    }

    /// Begins the client's next call, if it has one to make and none under way.
    pub fn wake_client(&mut self) {
        let (Some(servers), Some(reconciler)) = (&self.servers, self.serving()) else { return };
        if self.queue.values().any(|event| matches!(event, Event::Servers(_))) {
            return;
        }
        let has_news = !servers.has_session || servers.allocs.values().any(|placed| !placed.is_seen);
        if has_news || servers.reported_index != reconciler.index() {
            let delay = servers.unreachable_until.saturating_sub(self.clock) + self.latency(5);
            self.after(delay, Event::Servers(Call::Follow));
        }
    }

    pub fn on_call(&mut self, call: Call) {
        // Keeps `wake_client` from beginning another call meanwhile.
        let busy = (Duration::MAX, 0);
        self.queue.insert(busy, Event::Servers(Call::Follow));
        match call {
            Call::Follow => self.follow(),
            Call::Report(updates) => self.accept_report(updates),
        }
        self.queue.remove(&busy);
        self.wake_client();
    }

    fn follow(&mut self) {
        let Some(servers) = &mut self.servers else { return };
        let is_new = !std::mem::replace(&mut servers.has_session, true);
        let given_up = servers.last_contact + HEARTBEAT_GRACE;
        if is_new && given_up < self.clock {
            for placed in servers.allocs.values_mut() {
                if matches!(placed.reported, ClientStatus::Pending | ClientStatus::Running) {
                    (placed.is_lost, placed.stopped) = (true, placed.stopped.or(Some(self.clock)));
                }
            }
        }
        let listed = servers.allocs.keys().copied().collect();
        let mut changed: Vec<_> =
            servers.allocs.iter_mut().filter(|(_, placed)| is_new || !placed.is_seen).collect();
        changed.sort_by_key(|(_, placed)| placed.version);
        changed.iter_mut().for_each(|(_, placed)| placed.is_seen = true);
        let assigned = changed.iter().map(|(id, placed)| placed.assigned(**id)).collect();
        self.tell(ServerCommand::KeepOnly(listed));
        self.tell(ServerCommand::Assign(assigned));
        if is_new {
            self.tell(ServerCommand::ConfirmAll);
        }
        self.begin_report();
    }

    fn begin_report(&mut self) {
        let Some(index) = self.serving().map(|reconciler| reconciler.index()) else { return };
        self.servers.iter_mut().for_each(|servers| servers.reported_index = index);
        self.tell(ServerCommand::BeginReport(usize::MAX));
        let Some(reconciler) = self.serving() else { return };
        let updates =
            reconciler.in_report().map(|alloc| (alloc.state.id, alloc.client_status(), alloc.has_ended()));
        let (updates, delay) = (updates.collect(), self.latency(10));
        self.after(delay, Event::Servers(Call::Report(updates)));
    }

    fn accept_report(&mut self, updates: Vec<(AllocId, ClientStatus, bool)>) {
        for &(id, status, has_ended) in &updates {
            let placed = self.servers.as_mut().and_then(|servers| servers.allocs.get_mut(&id)).unwrap();
            let revives = placed.is_lost && !has_ended;
            (placed.reported, placed.is_lost) = (status, false);
            self.require(
                &id.short(),
                [("an allocation that the servers gave up on is not reported as live", !revives)],
            );
        }
        let ended = updates.iter().filter(|(.., has_ended)| *has_ended).map(|(id, ..)| *id).collect();
        self.tell(ServerCommand::ReportAccepted(ended));
    }

    fn tell(&mut self, command: ServerCommand) {
        self.command(Command::Servers(command));
    }
}
