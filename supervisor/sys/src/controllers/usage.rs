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
    /// In the order of [`Pressure::RESOURCES`].
    pub pressure: [Option<Pressure>; 3],
}

/// The most memory that a cgroup has used, beside its limit.
pub struct Peak {
    pub bytes: Option<u64>,
    pub limit: Option<u64>,
    /// Whether its own limit has ever called the OOM killer. Version 1 does not say.
    pub has_run_out: Option<bool>,
}

/// How long some process of a cgroup has waited for a resource.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pressure {
    /// Of the last 10 seconds.
    pub percent: f64,
    pub total: Duration,
}

impl Pressure {
    pub const RESOURCES: [&str; 3] = ["cpu", "memory", "io"];

    /// `None` if the kernel does not measure pressure.
    fn read(cgroup: &Cgroup, resource: &str) -> Option<Self> {
        let text = cgroup.read(&format!("{resource}.pressure"));
        let some = text.lines().find(|line| line.starts_with("some "))?;
        let value = |name| some.split(' ').find_map(|pair| pair.strip_prefix(name));
        Some(Self {
            percent: value("avg10=")?.parse().ok()?,
            total: Duration::from_micros(value("total=")?.parse().ok()?),
        })
    }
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
    /// How many processes of the cgroup the OOM killer has ended. The count rises before the signal is sent.
    pub fn oom_kills(&self, cgroup: &Cgroup) -> u64 {
        let text = match self.locate(Controller::Memory, cgroup) {
            (twin, Version::V1) => twin.read("memory.oom_control"),
            (_, Version::V2) => cgroup.read("memory.events"),
        };
        field(&text, "oom_kill")
    }

    pub fn memory_peak(&self, cgroup: &Cgroup) -> Peak {
        /// Version 1 shows the absence of a limit as a number above this.
        const UNLIMITED: u64 = 1 << 60;
        let (cgroup, version) = self.locate(Controller::Memory, cgroup);
        let number = |file| cgroup.read(file).trim().parse::<u64>().ok();
        match version {
            Version::V1 => Peak {
                bytes: number("memory.max_usage_in_bytes"),
                limit: number("memory.limit_in_bytes").filter(|&limit| limit < UNLIMITED),
                has_run_out: None,
            },
            Version::V2 => Peak {
                bytes: number("memory.peak"),
                limit: number("memory.max"),
                has_run_out: Some(field(&cgroup.read("memory.events"), "oom") > 0),
            },
        }
    }

    /// Lets a SIGKILL take effect. The freezer of version 1, which `docker pause` uses on a hybrid host, holds it back.
    pub fn thaw(&self, cgroup: &Cgroup) -> crate::Result<()> {
        let twins =
            self.twins(cgroup).map(|(_, twin)| twin).filter(|twin| !twin.read("freezer.state").is_empty());
        for twin in twins {
            let all = twin.descendants()?.into_iter().map(|(inner, _)| inner).chain([twin]);
            all.filter(|it| it.read("freezer.self_freezing").trim() == "1")
                .try_for_each(|it| it.write("freezer.state", "THAWED"))?;
        }
        Ok(())
    }

    /// Whether the freezer of either hierarchy holds the cgroup, or is about to.
    pub fn is_frozen(&self, cgroup: &Cgroup) -> bool {
        let is_frozen_in_v1 =
            |(_, twin): (_, Cgroup)| matches!(twin.read("freezer.state").trim(), "FROZEN" | "FREEZING");
        cgroup.read("cgroup.events").contains("frozen 1") || self.twins(cgroup).any(is_frozen_in_v1)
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
            pressure: Pressure::RESOURCES.map(|resource| Pressure::read(cgroup, resource)),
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
