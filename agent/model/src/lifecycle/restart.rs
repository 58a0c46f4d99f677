//! Nomad's restart policy: so many attempts in each interval.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::job::{RestartMode, RestartPolicy};
use crate::time::{Instant, Span};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempts {
    interval_start: Instant,
    used: u32,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Restart { delay: Duration, reason: String },
    GiveUp(String),
}

impl Attempts {
    pub fn new(now: Instant) -> Self {
        Self { interval_start: now, used: 0 }
    }

    /// `jitter`, from 0 to 1, adds up to a quarter to the delay.
    pub fn after_failure(&mut self, policy: &RestartPolicy, now: Instant, jitter: f64) -> Decision {
        let RestartPolicy { attempts, interval, delay, mode, .. } = *policy;
        if attempts == 0 {
            return Decision::GiveUp("The restart policy allows no restarts".into());
        }
        if now >= self.interval_start + interval {
            *self = Self::new(now);
        }
        self.used = self.used.saturating_add(1);
        if self.used <= attempts {
            let reason = format!("attempt {} of {attempts}", self.used);
            return Decision::Restart { delay: delay + delay.mul_f64(jitter / 4.0), reason };
        }
        let spent = format!("{attempts} attempts allowed in {} are spent", Span(interval));
        match mode {
            RestartMode::Fail => Decision::GiveUp(format!("The {spent}, and the mode is \"fail\"")),
            RestartMode::Delay => Decision::Restart {
                delay: (self.interval_start + interval).since(now),
                reason: format!("the {spent}"),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delays(mode: RestartMode, failures: &[u64]) -> Vec<Option<u64>> {
        let policy = RestartPolicy {
            renders_templates: false,
            attempts: 2,
            interval: Duration::from_secs(60),
            delay: Duration::from_secs(8),
            mode,
        };
        let mut attempts = Attempts::new(Instant::default());
        let decide =
            |&at| match attempts.after_failure(&policy, Instant::default() + Duration::from_secs(at), 1.0) {
                Decision::Restart { delay, .. } => Some(delay.as_secs()),
                Decision::GiveUp(_) => None,
            };
        failures.iter().map(decide).collect()
    }

    #[test]
    fn attempts_are_counted_in_each_interval() {
        assert_eq!(delays(RestartMode::Fail, &[1, 20, 40]), [Some(10), Some(10), None]);
        assert_eq!(
            delays(RestartMode::Fail, &[1, 20, 61, 80, 100]),
            [Some(10), Some(10), Some(10), Some(10), None]
        );
        assert_eq!(delays(RestartMode::Delay, &[1, 20, 45, 60]), [Some(10), Some(10), Some(15), Some(10)]);
    }
}
