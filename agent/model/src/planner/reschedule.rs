//! When a failed allocation is replaced.

use std::time::Duration;

use crate::job::{Growth, Reschedule};
use crate::time::{Instant, Span};

/// With no limit on attempts, enough history for any delay to have reached its ceiling.
const HISTORY: usize = 64;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// Reschedule at this instant. The list holds the failures that the replacement inherits.
    At(Instant, Vec<Instant>),
    Never(String),
}

/// `earlier` are the failures that led to the allocation which has now `failed`.
pub fn decide(policy: Option<&Reschedule>, earlier: &[Instant], failed: Instant) -> Verdict {
    let Some(policy) = policy else { return Verdict::Never("its policy allows no rescheduling".into()) };
    let mut failures = earlier.to_vec();
    match policy.limit {
        Some((attempts, interval)) => {
            failures.retain(|&at| failed.since(at) < interval);
            if failures.len() >= attempts as usize {
                return Verdict::Never(format!(
                    "the {attempts} attempts allowed in {} are spent",
                    Span(interval)
                ));
            }
        }
        None => {
            // After an allocation has run for longer than the maximum delay, the delays start again from the first.
            if failures.last().is_some_and(|&last| {
                failed.since(last) > delay(policy, failures.len() - 1) + policy.max_delay
            }) {
                failures.clear();
            }
            failures.drain(..failures.len().saturating_sub(HISTORY));
        }
    }
    let due = failed + delay(policy, failures.len());
    failures.push(failed);
    Verdict::At(due, failures)
}

fn delay(policy: &Reschedule, earlier_failures: usize) -> Duration {
    let grow = |(before, last): (Duration, Duration), _| match policy.growth {
        Growth::Constant => (last, last),
        Growth::Exponential => (last, last.saturating_mul(2).min(policy.max_delay)),
        Growth::Fibonacci => (last, last.saturating_add(before).min(policy.max_delay)),
    };
    (0..earlier_failures).fold((Duration::ZERO, policy.delay), grow).1
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The delays, in seconds, for allocations that each run for the given time and then fail.
    fn delays(growth: Growth, limit: Option<(u32, Duration)>, lifetimes: &[u64]) -> Vec<u64> {
        let policy =
            Reschedule { limit, delay: Duration::from_secs(5), growth, max_delay: Duration::from_secs(30) };
        let (mut now, mut failures) = (Instant::default(), Vec::new());
        let next = |&lifetime| {
            let failed = now + Duration::from_secs(lifetime);
            let Verdict::At(due, carried) = decide(Some(&policy), &failures, failed) else { return None };
            (now, failures) = (due, carried);
            Some(due.since(failed).as_secs())
        };
        lifetimes.iter().map_while(next).collect()
    }

    #[test]
    fn delays_grow_to_their_ceiling_and_start_again_after_a_long_run() {
        assert_eq!(delays(Growth::Constant, None, &[1, 1, 1]), [5, 5, 5]);
        assert_eq!(delays(Growth::Exponential, None, &[1, 1, 1, 1, 1, 31, 1]), [5, 10, 20, 30, 30, 5, 10]);
        assert_eq!(delays(Growth::Fibonacci, None, &[1; 6]), [5, 5, 10, 15, 25, 30]);
    }

    #[test]
    fn attempts_are_counted_within_the_interval() {
        let limit = Some((2, Duration::from_secs(60)));
        assert_eq!(delays(Growth::Constant, limit, &[1, 1, 1, 1]), [5, 5]);
        assert_eq!(delays(Growth::Constant, limit, &[1, 1, 50, 1]), [5, 5, 5, 5]);
    }
}
