//! The agent's log file, and Nomad's metrics.

use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogFile {
    pub path: PathBuf,
    pub rotate_after: Duration,
    pub rotate_bytes: Option<u32>,
    /// How many rotated files are kept, if not all.
    pub kept_files: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Telemetry {
    pub prometheus: bool,
    pub node_metrics: bool,
    pub allocation_metrics: bool,
    /// Each series has the label `host`.
    pub names_host: bool,
    /// That label is the node's name, and not the machine's.
    pub uses_node_name: bool,
    pub interval: Duration,
    /// The keys of a task's `meta` that become labels. An empty list stands for all.
    pub meta_labels: Option<Vec<String>>,
    /// Prefixes of dotted names, each with whether it is published.
    pub filters: Vec<(String, bool)>,
    pub publishes_by_default: bool,
}

impl Telemetry {
    /// The longest prefix decides.
    pub fn publishes(&self, name: &str) -> bool {
        let matching = self.filters.iter().filter(|(prefix, _)| name.starts_with(prefix));
        matching.max_by_key(|(prefix, _)| prefix.len()).map_or(self.publishes_by_default, |&(_, is_on)| is_on)
    }
}

/// Nomad's defaults.
impl Default for Telemetry {
    fn default() -> Self {
        Self {
            prometheus: false,
            node_metrics: false,
            allocation_metrics: false,
            names_host: true,
            uses_node_name: false,
            interval: Duration::from_secs(1),
            meta_labels: None,
            filters: Vec::new(),
            publishes_by_default: true,
        }
    }
}
