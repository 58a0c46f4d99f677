//! Reads tasks' resource usage from their cgroups. It is read on demand, so rates cover only a short interval.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use taskward_model::ids::TaskName;
use taskward_model::lifecycle::Alloc;
use taskward_nomad::messages::calls::{AllocUsage, CpuUsage, MemoryUsage, TaskUsage, Usage};
use taskward_runtime::blocking::aside;
use taskward_runtime::driver::{self, Drivers};
use taskward_runtime::host::Host;
use taskward_runtime::{clock, naming};
use taskward_supervisor::main_cgroup;
use taskward_sys::cgroup::Cgroup;
use taskward_sys::controllers::{self, Memory, Pressure};

pub const MOMENT: Duration = Duration::from_millis(200);

/// Converts a percentage of one core to MHz.
pub fn ticks(host: &Host, percent: f64) -> f64 {
    percent / 100.0 * host.resources.total.cpu_mhz as f64 / host.resources.total.cores.max(1) as f64
}

struct Reading {
    user_percent: f64,
    system_percent: f64,
    totals: controllers::Usage,
    memory: Memory,
}

/// The usage of the allocation's running tasks, or of only one.
pub(crate) async fn of(
    host: &Arc<Host>,
    drivers: &Drivers,
    alloc: &Alloc,
    only: Option<TaskName>,
) -> anyhow::Result<AllocUsage> {
    let tasks = alloc
        .state
        .tasks
        .iter()
        .filter(|(name, task)| task.is_running() && only.as_ref().is_none_or(|only| only == *name));
    let (names, runs): (Vec<_>, Vec<_>) = tasks
        .clone()
        .map(|(name, task)| (name.0.clone(), host.cgroup(alloc.state.id, name, task.run)))
        .unzip();
    let reader = Arc::clone(host);
    let mut readings = aside(move || measure(&reader, runs, MOMENT)).await?;
    for ((name, task), reading) in tasks.zip(&mut readings) {
        // A run without a process that we watch has nothing in its cgroup.
        if task.process.is_some_and(|process| process.pid.is_none())
            && let Some(Ok(driver)) = alloc.task(name).map(|task| drivers.of(task))
            && let Some(driver::Usage { user_percent, system_percent, memory }) =
                driver.usage(&naming::run(alloc.state.id, name, task.run)).await
        {
            (reading.user_percent, reading.system_percent, reading.memory) =
                (user_percent, system_percent, memory);
        }
    }

    let timestamp = clock::now().wall;
    let tasks = readings.chunks(1).map(|task| TaskUsage {
        resource_usage: sum(host, task),
        timestamp,
        pressure: pressure(&task[0]),
    });
    Ok(AllocUsage {
        resource_usage: sum(host, &readings),
        tasks: names.into_iter().zip(tasks).collect(),
        timestamp,
    })
}

/// The usage of each run, with all the CPU time that it has had. This blocks for the window.
pub fn of_runs(host: &Host, runs: Vec<Cgroup>, window: Duration) -> Vec<(Usage, Duration)> {
    let readings = measure(host, runs, window);
    readings.chunks(1).map(|one| (sum(host, one), one[0].totals.user + one[0].totals.system)).collect()
}

/// A run that has just ended reads as zero.
fn measure(host: &Host, runs: Vec<Cgroup>, window: Duration) -> Vec<Reading> {
    let cgroups: Vec<Cgroup> = runs.into_iter().map(|run| main_cgroup(&run).unwrap_or(run)).collect();
    let (before, began): (Vec<_>, _) =
        (cgroups.iter().map(|cgroup| host.controllers.usage(cgroup)).collect(), Instant::now());
    std::thread::sleep(window);
    let read = |(cgroup, before): (&Cgroup, controllers::Usage)| {
        let totals = host.controllers.usage(cgroup);
        let percent =
            |now: Duration, before| 100.0 * now.saturating_sub(before).div_duration_f64(began.elapsed());
        let memory = totals.memory.unwrap_or_else(|| resident(cgroup));
        Reading {
            user_percent: percent(totals.user, before.user),
            system_percent: percent(totals.system, before.system),
            totals,
            memory,
        }
    };
    cgroups.iter().zip(before).map(read).collect()
}

/// The resident memory of the cgroup's processes, for hosts without a memory controller.
pub fn resident(cgroup: &Cgroup) -> Memory {
    let pages =
        |pid: u32| Some(procfs::process::Process::new(pid.cast_signed()).ok()?.statm().ok()?.resident);
    let bytes =
        cgroup.members().unwrap_or_default().into_iter().filter_map(pages).sum::<u64>() * procfs::page_size();
    Memory { total: bytes, anonymous: bytes, ..Memory::default() }
}

fn pressure(reading: &Reading) -> BTreeMap<&'static str, f64> {
    let both = Pressure::RESOURCES.into_iter().zip(reading.totals.pressure);
    both.filter_map(|(resource, pressure)| Some((resource, pressure?.percent))).collect()
}

fn sum(host: &Host, readings: &[Reading]) -> Usage {
    let count = |part: fn(&Reading) -> u64| readings.iter().map(part).sum();
    let user_mode: f64 = readings.iter().map(|reading| reading.user_percent).sum();
    let system_mode: f64 = readings.iter().map(|reading| reading.system_percent).sum();
    Usage {
        memory_stats: MemoryUsage {
            rss: count(|reading| reading.memory.anonymous),
            cache: count(|reading| reading.memory.cache),
            swap: count(|reading| reading.memory.swap),
            usage: count(|reading| reading.memory.total),
            measured: &["RSS", "Cache", "Swap", "Usage"],
        },
        cpu_stats: CpuUsage {
            percent: user_mode + system_mode,
            user_mode,
            system_mode,
            total_ticks: ticks(host, user_mode + system_mode),
            throttled_periods: count(|reading| reading.totals.throttled_periods),
            throttled_time: count(|reading| reading.totals.throttled.as_nanos() as u64),
            measured: &["System Mode", "User Mode", "Throttled Periods", "Throttled Time", "Percent"],
        },
    }
}
