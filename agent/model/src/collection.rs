//! When ended allocations' directories are collected.

/// The node's limits, as in Nomad's client.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_allocs: u32,
    pub disk_percent: f64,
    pub inode_percent: f64,
}

/// How full the filesystem of the allocations is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub disk_percent: f64,
    pub inode_percent: f64,
}

impl Limits {
    /// Why the oldest ended allocation should be collected, if it should. `directories` counts only ended ones.
    pub fn pressure(&self, directories: usize, usage: Usage) -> Option<String> {
        let over = |what, used: f64, setting, limit: f64| {
            (used > limit)
                .then(|| format!("{used:.0}% of the {what} in use, which is above {setting} ({limit})"))
        };
        let crowded = || {
            (directories > self.max_allocs as usize).then(|| {
                format!(
                    "the node had {directories} ended allocations, which is above gc_max_allocs ({})",
                    self.max_allocs
                )
            })
        };
        over("disk was", usage.disk_percent, "gc_disk_usage_threshold", self.disk_percent)
            .or_else(|| {
                over("inodes were", usage.inode_percent, "gc_inode_usage_threshold", self.inode_percent)
            })
            .or_else(crowded)
    }
}
