//! Lists the sockets on a set of ports, and finds the owner of each. A scan blocks.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::ports::{Party, Protocol, Socket, SocketState};
use taskward_runtime::naming;
use taskward_runtime::socket_diag::{self as diag, Listed};
use taskward_supervisor::main_cgroup;
use taskward_supervisor::protocol::RunId;
use taskward_sys::cgroup::{self, Cgroup};
use taskward_sys::{Result, process};

use super::holders::{self, SocketFd};

type Owner = Option<(AllocId, TaskName)>;

#[derive(Debug, Default)]
pub struct Scope {
    /// The port numbers to look at, each with the allocations that lease it.
    pub ports: BTreeMap<u16, Vec<AllocId>>,
    /// Also list our tasks' listeners on other ports, and find the process of every socket.
    pub everything: bool,
    /// Ports on which to find the process even of the lease holder's own sockets.
    pub contested: BTreeSet<u16>,
    /// Ports on which to look for sockets that old kernels do not list.
    pub suspect: BTreeSet<u16>,
    /// Addresses to test by binding them, which become suspect if that fails. No task may be about to bind them.
    pub trials: Vec<SocketAddr>,
    /// Forget which cgroups were found not to belong to a task.
    pub afresh: bool,
}

/// Remembers what the last scan found, so that watching a port is cheap.
pub struct Scanner {
    tree: Cgroup,
    lists_bound_sockets: Option<bool>,
    /// Owners by cgroup id. The kernel never reuses an id.
    owners: HashMap<u64, Owner>,
    handles: HashMap<u32, SocketFd>,
}

impl Scanner {
    pub fn new(tree: Cgroup) -> Self {
        Self { tree, lists_bound_sockets: None, owners: HashMap::new(), handles: HashMap::new() }
    }

    pub fn scan(&mut self, scope: &Scope) -> Result<Vec<Socket>> {
        let range = match (scope.ports.first_key_value(), scope.ports.last_key_value()) {
            _ if scope.everything => 1..=u16::MAX,
            (Some((&first, _)), Some((&last, _))) => first..=last,
            _ => return Ok(Vec::new()),
        };
        let is_leased = |socket: &Listed| scope.ports.contains_key(&socket.endpoint.port());
        let mut listed = diag::list(&range)?;
        listed.retain(|socket| {
            is_leased(socket) || (scope.everything && socket.state != SocketState::Connected)
        });
        self.learn_owners(&listed, scope)?;
        listed.retain(|socket| is_leased(socket) || self.owner(socket).is_some());

        let is_rightful = |socket: &Listed| {
            let lessees = scope.ports.get(&socket.endpoint.port());
            self.owner(socket).zip(lessees).is_some_and(|((alloc, _), lessees)| lessees[..] == [alloc])
        };
        let mut contested = scope.contested.clone();
        contested
            .extend(listed.iter().filter(|socket| !is_rightful(socket)).map(|socket| socket.endpoint.port()));
        let wanted = |socket: &&Listed| scope.everything || contested.contains(&socket.endpoint.port());
        let wanted: HashSet<u32> = listed.iter().filter(wanted).map(|socket| socket.inode).collect();
        self.handles.retain(|inode, handle| wanted.contains(inode) && handle.socket_inode() == Some(*inode));
        self.handles.extend(holders::find(
            wanted.iter().copied().filter(|inode| !self.handles.contains_key(inode)).collect(),
        ));

        // A socket with no process has either closed since, or belongs to a process that we cannot see.
        if wanted.len() > self.handles.len() {
            let open: HashSet<u32> = diag::list(&range)?.iter().map(|socket| socket.inode).collect();
            listed.retain(|socket| self.handles.contains_key(&socket.inode) || open.contains(&socket.inode));
        }

        let mut sockets: Vec<Socket> = listed
            .iter()
            .map(|socket| {
                let holder =
                    party(self.handles.get(&socket.inode).map(|handle| handle.pid), self.owner(socket));
                Socket { protocol: socket.protocol, endpoint: socket.endpoint, state: socket.state, holder }
            })
            .collect();
        if !*self.lists_bound_sockets.get_or_insert_with(lists_bound_sockets) {
            sockets.extend(self.unlisted(scope, &listed)?);
        }
        Ok(sockets)
    }

    fn owner(&self, socket: &Listed) -> Owner {
        self.owners.get(&socket.cgroup?)?.clone()
    }

    fn learn_owners(&mut self, listed: &[Listed], scope: &Scope) -> Result<()> {
        self.owners.retain(|_, owner| owner.is_some() || !scope.afresh);
        let present: HashSet<u64> = listed.iter().filter_map(|socket| socket.cgroup).collect();
        let unknown = |owners: &HashMap<u64, Owner>| -> Vec<&Listed> {
            listed.iter().filter(|socket| socket.cgroup.is_some_and(|id| !owners.contains_key(&id))).collect()
        };
        // A socket nearly always belongs to the lease holder, so the whole tree is walked only when it does not.
        let lessees =
            unknown(&self.owners).into_iter().filter_map(|socket| scope.ports.get(&socket.endpoint.port()));
        for alloc in lessees.flatten().collect::<BTreeSet<_>>() {
            self.walk(&self.tree.child(naming::group(*alloc).as_str()))?;
        }
        if !unknown(&self.owners).is_empty() {
            self.walk(&self.tree.clone())?;
        }
        self.owners = present.into_iter().map(|id| (id, self.owners.remove(&id).flatten())).collect();
        Ok(())
    }

    fn walk(&mut self, from: &Cgroup) -> Result<()> {
        for (cgroup, id) in from.descendants()? {
            let owner = self.owner_of_path(&cgroup.path().to_string_lossy());
            // Docker may have put a container outside our tree.
            if let Some(external) =
                main_cgroup(&cgroup).filter(|external| !external.path().starts_with(cgroup.path()))
            {
                let ids = external.descendants()?.into_iter().map(|(_, id)| id).chain(external.id());
                self.owners.extend(ids.map(|id| (id, owner.clone())));
            }
            self.owners.insert(id, owner);
        }
        Ok(())
    }

    fn owner_of_path(&self, path: &str) -> Owner {
        let tree = self.tree.path().file_name()?.to_str()?;
        let mut below = path.split('/').skip_while(|name| *name != tree).skip(1);
        naming::parse_task(&RunId::from_cgroup(below.next()?, below.next()?)?.task)
    }

    fn unlisted(&self, scope: &Scope, listed: &[Listed]) -> Result<Vec<Socket>> {
        let is_unexplained = |address: &&SocketAddr| {
            let endpoint = taskward_model::ports::Endpoint { address: **address, dual_stack: false };
            !listed.iter().any(|socket| socket.endpoint.overlaps(&endpoint))
                && holders::trial_bind(**address)
                    .is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse)
        };
        let mut suspect = scope.suspect.clone();
        suspect.extend(scope.trials.iter().filter(is_unexplained).map(SocketAddr::port));
        if suspect.is_empty() && !scope.everything {
            return Ok(Vec::new());
        }

        let known = diag::list(&(0..=u16::MAX))?.iter().map(|socket| socket.inode).collect();
        let found = holders::unlisted(known)?.into_iter();
        let found = found.filter(|(endpoint, pid)| {
            *pid != std::process::id() && (scope.everything || suspect.contains(&endpoint.port()))
        });
        let describe = |(endpoint, pid)| {
            // Skip a process that has exited since: its owner cannot be found, and it holds no port now.
            let owner = self.owner_of_path(&cgroup::of_process(pid)?);
            Some(Socket {
                protocol: Protocol::Tcp,
                endpoint,
                state: SocketState::Bound,
                holder: party(Some(pid), owner),
            })
        };
        Ok(found.filter_map(describe).collect())
    }
}

fn party(pid: Option<u32>, owner: Owner) -> Party {
    let (alloc, task) = owner.unzip();
    Party { pid, command: pid.and_then(process::command), alloc, task }
}

fn lists_bound_sockets() -> bool {
    let probe = || {
        let socket = holders::trial_bind((Ipv4Addr::UNSPECIFIED, 0).into()).ok()?;
        let port = SocketAddr::try_from(rustix::net::getsockname(&socket).ok()?).ok()?.port();
        let inode = rustix::fs::fstat(&socket).ok()?.st_ino;
        Some(diag::list(&(port..=port)).ok()?.iter().any(|socket| u64::from(socket.inode) == inode))
    };
    probe().unwrap_or(false)
}
