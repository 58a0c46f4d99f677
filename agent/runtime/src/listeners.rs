//! Finds where an allocation's tasks listen, in whichever network namespace each is. All of it blocks.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;

use taskward_model::ids::AllocId;
use taskward_model::serving::Listener;
use taskward_supervisor::main_cgroup;
use taskward_supervisor::protocol::RunId;
use taskward_sys::cgroup::Cgroup;

use crate::host::Host;
use crate::socket_diag::{self, Listed};
use crate::{naming, netns};

/// It lists the host's sockets once, however many allocations it is asked about.
pub struct Listeners<'a> {
    host: &'a Host,
    on_host: Option<Vec<Listed>>,
}

impl<'a> Listeners<'a> {
    pub fn new(host: &'a Host) -> Self {
        Self { host, on_host: None }
    }

    /// `None` if the sockets cannot be listed.
    pub fn of(&mut self, alloc: AllocId) -> Option<Vec<Listener>> {
        let (name, mut listeners) = (naming::group(alloc), Vec::new());
        let group = self.host.tree.child(name.as_str());
        for (leaf, _) in group.children().ok()? {
            let task = RunId::from_cgroup(name.as_str(), &leaf).and_then(|run| naming::parse_task(&run.task));
            let Some(((_, task), cgroup)) = task.zip(main_cgroup(&group.child(&leaf))) else { continue };
            let (sockets, is_isolated) = self.sockets(&cgroup)?;
            let listener = |it: Listed| Listener {
                task: task.clone(),
                protocol: it.protocol,
                endpoint: it.endpoint,
                is_isolated,
            };
            listeners.extend(sockets.into_iter().map(listener));
        }
        Some(listeners)
    }

    /// Also returns whether they are outside the host's network namespace.
    fn sockets(&mut self, cgroup: &Cgroup) -> Option<(Vec<Listed>, bool)> {
        let ids: HashSet<u64> =
            cgroup.descendants().ok()?.into_iter().map(|(_, id)| id).chain(cgroup.id()).collect();
        let own = |sockets: &[Listed]| {
            sockets
                .iter()
                .filter(|socket| socket.cgroup.is_some_and(|id| ids.contains(&id)))
                .cloned()
                .collect()
        };
        let namespace = cgroup
            .members()
            .ok()?
            .iter()
            .find_map(|pid| std::fs::File::open(format!("/proc/{pid}/ns/net")).ok());
        let Some(namespace) = namespace else { return Some((Vec::new(), false)) };
        if namespace.metadata().ok()?.ino() != std::fs::metadata("/proc/thread-self/ns/net").ok()?.ino() {
            return Some((own(&netns::enter(&namespace, socket_diag::listeners)?.ok()?), true));
        }
        if self.on_host.is_none() {
            self.on_host = socket_diag::listeners().ok();
        }
        Some((own(self.on_host.as_ref()?), false))
    }
}
