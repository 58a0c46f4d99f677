//! What tasks and the host use. It is read on demand, so a rate is that of a short moment.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use procfs::{CpuTime, Current, CurrentSI, KernelStats, Meminfo, Uptime};
use taskward_model::ids::TaskName;
use taskward_model::lifecycle::Alloc;
use taskward_nomad::messages::calls::{
    AllocUsage, CpuUsage, HostCpu, HostDisk, HostMemory, HostStats, MemoryUsage, TaskUsage, Usage,
};
use taskward_sys::On;
use taskward_sys::cgroup::Cgroup;

use super::{Result, blocking};
use crate::daemon::Host;
use crate::{allocdir, clock};

const MOMENT: Duration = Duration::from_millis(200);

/// A percentage is of one core.
fn ticks(host: &Host, percent: f64) -> f64 {
    percent / 100.0 * host.total.cpu_mhz as f64 / host.total.cores.max(1) as f64
}

pub async fn alloc(host: &Host, alloc: &Alloc, only: Option<TaskName>) -> Result<AllocUsage> {
    let tasks = alloc
        .state
        .tasks
        .iter()
        .filter(|(name, task)| task.is_running() && only.as_ref().is_none_or(|only| only == *name));
    let (names, cgroups): (Vec<_>, Vec<_>) =
        tasks.map(|(name, task)| (name.0.clone(), host.cgroup(alloc.state.id, name, task.run))).unzip();
    let measured: Vec<(u64, f64)> = blocking(move || {
        let (before, began): (Vec<_>, _) = (cgroups.iter().map(cpu_time).collect(), Instant::now());
        std::thread::sleep(MOMENT);
        let percent = |cgroup, before| {
            100.0 * cpu_time(cgroup).saturating_sub(before).div_duration_f64(began.elapsed())
        };
        Ok(cgroups
            .iter()
            .zip(before)
            .map(|(cgroup, before)| (resident(cgroup), percent(cgroup, before)))
            .collect())
    })
    .await?;

    let usage = |(rss, percent)| Usage {
        memory_stats: MemoryUsage { rss, measured: &["RSS"] },
        cpu_stats: CpuUsage { percent, total_ticks: ticks(host, percent), measured: &["Percent"] },
    };
    let timestamp = clock::now().wall;
    let tasks = measured.iter().map(|&task| TaskUsage { resource_usage: usage(task), timestamp });
    Ok(AllocUsage {
        resource_usage: usage(measured.iter().fold((0, 0.0), |sum, task| (sum.0 + task.0, sum.1 + task.1))),
        tasks: names.into_iter().zip(tasks).collect(),
        timestamp,
    })
}

/// Zero for a run that has just ended.
fn cpu_time(cgroup: &Cgroup) -> Duration {
    let text = std::fs::read_to_string(cgroup.path().join("cpu.stat")).unwrap_or_default();
    Duration::from_micros(
        text.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok()).unwrap_or(0),
    )
}

/// Summed over its processes, since the memory controller may not be on.
fn resident(cgroup: &Cgroup) -> u64 {
    let pages =
        |pid: u32| Some(procfs::process::Process::new(pid.cast_signed()).ok()?.statm().ok()?.resident);
    cgroup.members().unwrap_or_default().into_iter().filter_map(pages).sum::<u64>() * procfs::page_size()
}

pub async fn host(host: &Arc<Host>) -> Result<HostStats> {
    let host = Arc::clone(host);
    blocking(move || {
        let times =
            || KernelStats::current().map(|stats| stats.cpu_time).context("read the processors' times");
        let before = times()?;
        std::thread::sleep(MOMENT);
        let cpus: Vec<HostCpu> =
            before.iter().zip(&times()?).enumerate().map(|(index, (a, b))| cpu(index, a, b)).collect();

        let memory = Meminfo::current().context("read the memory's use")?;
        let available = memory.mem_available.unwrap_or(memory.mem_free);
        // Only block devices, since a network's filesystem may never answer.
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
