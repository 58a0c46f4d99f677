//! What a cgroup has used.

use std::time::Duration;

use super::{Controller, Controllers, Version};
use crate::cgroup::Cgroup;

/// Totals since the cgroup was made. What no controller measures is `None`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub user: Duration,
    pub system: Duration,
    pub throttled_periods: u64,
    pub throttled: Duration,
    pub memory: Option<Memory>,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    pub total: u64,
    pub anonymous: u64,
    pub cache: u64,
    pub swap: u64,
}

impl Controllers {
    /// Whether the OOM killer has ended any process of the cgroup. The count rises before the signal is sent.
    pub fn oom_killed(&self, cgroup: &Cgroup) -> bool {
        let text = match self.locate(Controller::Memory, cgroup) {
            (twin, Version::V1) => twin.read("memory.oom_control"),
            (_, Version::V2) => cgroup.read("memory.events"),
        };
        field(&text, "oom_kill") > 0
    }

    pub fn usage(&self, cgroup: &Cgroup) -> Usage {
        let times = cgroup.read("cpu.stat");
        let micros = |name| Duration::from_micros(field(&times, name));
        let (cpu, version) = self.locate(Controller::Cpu, cgroup);
        let throttling = cpu.read("cpu.stat");
        Usage {
            user: micros("user_usec"),
            system: micros("system_usec"),
            throttled_periods: field(&throttling, "nr_throttled"),
            throttled: match version {
                Version::V1 => Duration::from_nanos(field(&throttling, "throttled_time")),
                Version::V2 => micros("throttled_usec"),
            },
            memory: self.memory(cgroup),
        }
    }

    fn memory(&self, cgroup: &Cgroup) -> Option<Memory> {
        let (cgroup, version) = self.locate(Controller::Memory, cgroup);
        let (stat, number) =
            (cgroup.read("memory.stat"), |file| cgroup.read(file).trim().parse::<u64>().ok());
        let (total, [anonymous, cache], swap) = match version {
            Version::V1 => {
                ("memory.usage_in_bytes", ["total_rss", "total_cache"], field(&stat, "total_swap"))
            }
            Version::V2 => ("memory.current", ["anon", "file"], number("memory.swap.current").unwrap_or(0)),
        };
        Some(Memory {
            total: number(total)?,
            anonymous: field(&stat, anonymous),
            cache: field(&stat, cache),
            swap,
        })
    }
}

/// Reads a field from lines of a name and a number. Returns zero if it is absent.
fn field(text: &str, name: &str) -> u64 {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
}
