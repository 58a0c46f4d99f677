//! The host's resource usage. It is read on demand, so rates cover only a short interval.

use std::sync::Arc;

use anyhow::Context;
use procfs::{CpuTime, Current, CurrentSI, KernelStats, Meminfo, Uptime};
use taskward_nomad::messages::calls::{HostCpu, HostDisk, HostMemory, HostStats};
use taskward_operations::usage::{MOMENT, ticks};
use taskward_operations::{Result, read_disk};
use taskward_runtime::host::Host;
use taskward_runtime::{allocdir, clock};
use taskward_sys::On;

pub async fn host(host: &Arc<Host>) -> Result<HostStats> {
    let host = Arc::clone(host);
    read_disk(move || {
        let times =
            || KernelStats::current().map(|stats| stats.cpu_time).context("read the processors' times");
        let before = times()?;
        std::thread::sleep(MOMENT);
        let cpus: Vec<HostCpu> =
            before.iter().zip(&times()?).enumerate().map(|(index, (a, b))| cpu(index, a, b)).collect();

        let memory = Meminfo::current().context("read the memory's use")?;
        let available = memory.mem_available.unwrap_or(memory.mem_free);
        // List only block devices, since a network filesystem may never answer.
        let mounts = procfs::mounts()
            .unwrap_or_default()
            .into_iter()
            .filter(|mount| mount.fs_spec.starts_with("/dev/"));
        Ok(HostStats {
            memory: HostMemory {
                total: memory.mem_total,
                available,
                used: memory.mem_total.saturating_sub(available),
                free: memory.mem_free,
            },
            cpu_ticks_consumed: ticks(&host, cpus.iter().map(|cpu| cpu.total_percent).sum()),
            cpus,
            disk_stats: mounts.filter_map(|mount| disk(mount.fs_spec, mount.fs_file).ok()).collect(),
            alloc_dir_stats: disk(String::new(), host.layout.allocs().to_string_lossy().into())?,
            uptime: Uptime::current().context("read the uptime")?.uptime as u64,
            timestamp: clock::now().wall,
        })
    })
    .await
}

fn cpu(index: usize, before: &CpuTime, after: &CpuTime) -> HostCpu {
    let parts = |time: &CpuTime| {
        let interrupts = time.irq.unwrap_or(0) + time.softirq.unwrap_or(0) + time.steal.unwrap_or(0);
        [time.user + time.nice, time.system + interrupts, time.idle + time.iowait.unwrap_or(0)]
    };
    let spent: [u64; 3] = std::array::from_fn(|part| parts(after)[part].saturating_sub(parts(before)[part]));
    let [user, system, idle] =
        spent.map(|part| 100.0 * part as f64 / spent.iter().sum::<u64>().max(1) as f64);
    HostCpu { name: format!("cpu{index}"), user, system, idle, total_percent: user + system }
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
