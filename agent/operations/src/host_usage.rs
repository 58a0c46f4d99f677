//! The host's resource usage. It is read on demand, so rates cover only a short interval.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use procfs::process::Process;
use procfs::{CpuTime, Current, CurrentSI, KernelStats, Meminfo, Uptime};
use taskward_nomad::messages::calls::{HostCpu, HostDisk, HostMemory, HostStats};
use taskward_runtime::host::Host;
use taskward_runtime::{allocdir, clock};
use taskward_sys::On;

use crate::usage::ticks;
use crate::{Result, read_disk};

pub async fn measure(host: &Arc<Host>, window: Duration) -> Result<HostStats> {
    let host = Arc::clone(host);
    read_disk(move || {
        let times =
            || KernelStats::current().map(|stats| stats.cpu_time).context("read the processors' times");
        let before = times()?;
        std::thread::sleep(window);
        let cpus: Vec<HostCpu> =
            before.iter().zip(&times()?).enumerate().map(|(index, (a, b))| cpu(&host, index, a, b)).collect();

        let memory = Meminfo::current().context("read the memory's use")?;
        let available = memory.mem_available.unwrap_or(memory.mem_free);
        Ok(HostStats {
            memory: HostMemory {
                total: memory.mem_total,
                available,
                used: memory.mem_total.saturating_sub(available),
                free: memory.mem_free,
            },
            cpu_ticks_consumed: ticks(&host, cpus.iter().map(|cpu| cpu.total_percent).sum()),
            cpus,
            disk_stats: real_disks()
                .filter_map(|(device, mountpoint)| disk(device, mountpoint).ok())
                .collect(),
            alloc_dir_stats: disk(String::new(), host.layout.allocs().to_string_lossy().into())?,
            uptime: Uptime::current().context("read the uptime")?.uptime as u64,
            timestamp: clock::now().wall,
        })
    })
    .await
}

/// Each local filesystem once, at the first place where it was mounted. The others are bind mounts, such as ours. A
/// network filesystem is left out, since it may never answer.
fn real_disks() -> impl Iterator<Item = (String, String)> {
    let mut disks = BTreeMap::new();
    for mount in Process::myself().and_then(|own| own.mountinfo()).into_iter().flatten() {
        let is_local = |source: &String| {
            (source.starts_with("/dev/") && mount.fs_type != "squashfs") || mount.fs_type == "zfs"
        };
        if let Some(source) = mount.mount_source.clone().filter(is_local) {
            disks.entry(source).or_insert(mount.mount_point.to_string_lossy().into_owned());
        }
    }
    disks.into_iter()
}

fn cpu(host: &Host, index: usize, before: &CpuTime, after: &CpuTime) -> HostCpu {
    let parts = |time: &CpuTime| {
        let interrupts = time.irq.unwrap_or(0) + time.softirq.unwrap_or(0) + time.steal.unwrap_or(0);
        [time.user + time.nice, time.system + interrupts, time.idle + time.iowait.unwrap_or(0)]
    };
    let spent: [u64; 3] = std::array::from_fn(|part| parts(after)[part].saturating_sub(parts(before)[part]));
    let [user, system, idle] =
        spent.map(|part| 100.0 * part as f64 / spent.iter().sum::<u64>().max(1) as f64);
    let (total_percent, busy) = (user + system, parts(after)[0] + parts(after)[1]);
    HostCpu {
        name: format!("cpu{index}"),
        user,
        system,
        idle,
        total_percent,
        total_ticks: ticks(host, total_percent),
        busy_seconds: busy as f64 / procfs::ticks_per_second() as f64,
    }
}

fn disk(device: String, mountpoint: String) -> Result<HostDisk> {
    let status = rustix::fs::statvfs(&*mountpoint).on("measure", &mountpoint)?;
    let [size, free, available] = [status.f_blocks, status.f_bfree, status.f_bavail]
        .map(|blocks| blocks.saturating_mul(status.f_frsize));
    let usage = allocdir::usage_of(&status);
    Ok(HostDisk {
        device,
        mountpoint,
        size,
        used: size.saturating_sub(free),
        available,
        used_percent: usage.disk_percent,
        inodes_used_percent: usage.inode_percent,
    })
}
