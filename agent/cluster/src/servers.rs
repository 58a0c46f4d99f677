//! Which server to dial next, and when.

use std::collections::VecDeque;
use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// This is below the servers' default heartbeat grace period.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// A session that lasted this long does not count as a failure to connect.
const STEADY: Duration = Duration::from_secs(15);
const MAX_LEARNED: usize = 64;

pub struct Servers {
    /// The configured servers. They are never dropped, since their names outlive the addresses that we learn.
    configured: Vec<String>,
    /// The servers, in the order in which they will be tried.
    queue: VecDeque<String>,
    failures: u32,
    /// How many attempts are left before servers are looked up again.
    until_discovery: usize,
}

impl Servers {
    pub fn new(configured: &[String]) -> Self {
        let mut servers =
            Self { configured: configured.into(), queue: VecDeque::new(), failures: 0, until_discovery: 0 };
        servers.learn(Vec::new());
        servers
    }

    /// Takes the cluster's own list. New servers come first, at random, so that nodes spread out.
    pub fn learn(&mut self, mut addresses: Vec<String>) {
        addresses.truncate(MAX_LEARNED);
        addresses.extend_from_slice(&self.configured);
        fastrand::shuffle(&mut addresses);
        self.queue.retain(|known| addresses.contains(known));
        for address in addresses {
            if !self.queue.contains(&address) {
                self.queue.push_front(address);
            }
        }
    }

    /// Whether each known server has been tried since the last lookup.
    pub fn wants_discovery(&self) -> bool {
        self.until_discovery == 0
    }

    /// A lookup may fail or be partial, so the servers that the cluster has listed stay.
    pub fn add_discovered(&mut self, mut addresses: Vec<String>) {
        addresses.extend(self.queue.iter().cloned());
        self.learn(addresses);
        self.until_discovery = self.queue.len();
    }

    pub fn next(&mut self) -> Option<String> {
        let address = self.queue.pop_front()?;
        self.until_discovery = self.until_discovery.saturating_sub(1);
        self.queue.push_back(address.clone());
        Some(address)
    }

    /// The pause before the next attempt. It doubles each time every server has failed, and is randomly cut by up to
    /// half.
    pub fn pause_after(&mut self, session: Duration) -> Duration {
        self.failures = if session >= STEADY { 0 } else { self.failures.saturating_add(1) };
        let rounds = self.failures / self.queue.len().max(1) as u32;
        (FIRST_PAUSE * (1 << rounds.min(10))).min(LONGEST_PAUSE).mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_server_is_tried_before_any_again_and_configured_ones_stay() {
        let mut servers = Servers::new(&["a".into()]);
        servers.learn(vec!["b".into(), "gone".into()]);
        let first = servers.next().unwrap();
        servers.learn(vec!["b".into(), "c".into()]);
        let mut round = [(); 3].map(|()| servers.next().unwrap());
        assert!(first == "gone" || round[2] == first, "{first} came again too soon: {round:?}");
        round.sort();
        assert_eq!(round, ["a", "b", "c"]);
    }

    #[test]
    fn pauses_grow_to_a_ceiling_and_shrink_after_a_steady_session() {
        let mut servers = Servers::new(&["a".into()]);
        let pauses: Vec<Duration> = (0..40).map(|_| servers.pause_after(Duration::ZERO)).collect();
        assert!(pauses[0] <= FIRST_PAUSE * 2 && pauses[38] != pauses[39]);
        assert!((LONGEST_PAUSE / 2..=LONGEST_PAUSE).contains(&pauses[39]));
        assert!(servers.pause_after(STEADY) <= FIRST_PAUSE);
    }
}
