//! The operator's settings for templates.

use std::time::Duration;

#[derive(Clone, Debug, PartialEq)]
pub struct Templates {
    pub denied_functions: Vec<String>,
    /// `source` and `file` may read the host's files.
    pub reads_host: bool,
    /// The minimum and maximum for a template that has no `wait`.
    pub wait: (Duration, Duration),
    /// The limits on a template's own `wait`.
    pub wait_bounds: (Duration, Duration),
    /// How far behind its leader a Consul server may be and still answer.
    pub max_stale: Duration,
    /// How long a server may hold a blocking query.
    pub hold: Duration,
    /// A task that has no Consul token uses the agent's.
    pub shares_consul_token: bool,
}

/// Nomad's defaults, but for a shorter hold, after which a cancelled query frees its connection.
impl Default for Templates {
    fn default() -> Self {
        Self {
            denied_functions: Vec::new(),
            reads_host: false,
            wait: (Duration::from_secs(5), Duration::from_mins(4)),
            wait_bounds: (Duration::ZERO, Duration::MAX),
            max_stale: Duration::from_hours(87_600),
            hold: Duration::from_mins(1),
            shares_consul_token: false,
        }
    }
}

impl Templates {
    /// The minimum and maximum wait of a template that asks for these.
    pub fn wait_for(&self, (min, max): (Option<Duration>, Option<Duration>)) -> (Duration, Duration) {
        let bounded = |wait: Duration| wait.max(self.wait_bounds.0).min(self.wait_bounds.1);
        let min = min.map_or(self.wait.0, bounded);
        (min, max.map_or(self.wait.1, bounded).max(min))
    }
}
