//! The agent's handle on the kernel's port guard. Nothing here blocks.

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use taskward_ebpf::{Bind, Binds, Leases};
use taskward_model::ids::AllocId;
use taskward_runtime::metrics::METRICS;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::holders;

pub struct Guard {
    netns: u64,
    leases: Leases,
    binds: AsyncFd<Binds>,
    /// The kernel's count of dropped bind events, as last read.
    dropped: u64,
}

impl Guard {
    pub fn open(bpffs: &Path) -> Result<Self> {
        let binds = Binds::open(bpffs)?;
        // SAFETY: `Binds` owns its descriptor and never changes it, and we never replace it.
        let binds = unsafe { AsyncFd::register_with_interest(binds, Interest::READABLE) }
            .map_err(std::io::Error::from)?;
        Ok(Self { netns: holders::own_netns()?, leases: Leases::open(bpffs)?, binds, dropped: 0 })
    }

    /// Sets who may bind a port. An address with no allocation is refused to tasks, but not to other processes.
    pub fn set(
        &mut self,
        port: u16,
        holders: &[(IpAddr, Option<AllocId>)],
    ) -> Result<(), taskward_ebpf::Error> {
        let holders: Vec<_> = holders
            .iter()
            .map(|(address, alloc)| (*address, alloc.map_or(0, |alloc| alloc.0.as_u128())))
            .collect();
        self.leases.set(self.netns, port, &holders)
    }

    /// Removes leases that an earlier agent left, on ports for which `keep` is false.
    pub fn sweep(&mut self, keep: impl Fn(u16) -> bool) -> Result<(), taskward_ebpf::Error> {
        let stale =
            self.leases.ports()?.into_iter().filter(|&(netns, port)| netns != self.netns || !keep(port));
        stale.into_iter().try_for_each(|(netns, port)| self.leases.set(netns, port, &[]))
    }

    /// Returns once there are binds to drain. Cancel-safe.
    pub async fn ready(&self) {
        match self.binds.readable().await {
            Ok(mut ready) => ready.clear_ready(),
            Err(_) => std::future::pending().await,
        }
    }

    /// Returns the binds in our network namespace, and whether the kernel dropped any events.
    pub fn drain(&mut self) -> (Vec<Bind>, bool) {
        let mut binds = self.binds.get_mut().drain();
        binds.retain(|bind| bind.netns == self.netns);
        let dropped = self.binds.get_ref().dropped().unwrap_or(self.dropped);
        let new = dropped.saturating_sub(std::mem::replace(&mut self.dropped, dropped));
        METRICS.binds_dropped.inc_by(new);
        (binds, new > 0)
    }
}
