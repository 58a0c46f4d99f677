//! Records what is observed of a task's ports, memory, checks and logs. None of it changes the task's phase.

use std::time::Duration;

use taskward_causes::OomKill;

use super::task::Stepper;
use super::{Bound, EventKind, Finish, Phase};
use crate::ports::{Collision, CollisionKind};
use crate::time::Wall;

/// The most collisions reported in any `RECENT` period, so that they cannot push every other event out.
const MAX_COLLISIONS: usize = 16;
const MAX_BINDS: usize = 128;
/// A collision that is over by the exit is its likely cause only if it was this recent.
const RECENT: Duration = Duration::from_secs(30);

impl Stepper<'_> {
    pub fn recent_collision(&self) -> Option<Collision> {
        let recent =
            self.state.collisions.iter().filter(|(at, _)| self.world.now.instant.since(*at) < RECENT);
        recent.map(|(_, collision)| collision).rfind(|collision| collision.is_harmful()).cloned()
    }

    pub fn collided(&mut self, collision: &Collision) {
        // A refused bind is reported even for a dead task, since nothing else would ever show it.
        if self.state.is_dead() && collision.kind != CollisionKind::Refused {
            return;
        }
        if let Phase::Ending(ending) = &mut self.state.phase
            && collision.is_harmful()
        {
            ending.likely_cause = Some(collision.clone());
            self.save();
        }
        // Harmless attempts get only half the room, so that they cannot hide one that matters.
        let room = if collision.is_harmful() { MAX_COLLISIONS } else { MAX_COLLISIONS / 2 };
        let (now, known) = (self.world.now.instant, &mut self.state.collisions);
        if known.iter().any(|(_, known)| known.repeats(collision)) {
            return;
        }
        if known.iter().filter(|(at, _)| now.since(*at) < RECENT).count() < room {
            if known.len() >= MAX_COLLISIONS {
                known.remove(0);
            }
            known.push((now, collision.clone()));
            self.record(EventKind::PortCollision(Box::new(collision.clone())));
        }
    }

    /// Called when the ports were found free, since earlier collisions then explain no later exit.
    pub fn forget_collisions(&mut self) {
        self.state.collisions.clear();
    }

    pub fn bound(&mut self, bound: Bound, leased: bool) {
        let binds = &mut self.state.binds;
        let room = if leased { 2 * MAX_BINDS } else { MAX_BINDS };
        if binds.len() < room
            && !binds.iter().any(|known| (known.protocol, known.endpoint) == (bound.protocol, bound.endpoint))
        {
            binds.push(bound);
            self.save();
        }
    }

    /// Reports the kills that are new.
    pub fn oom_kills(&mut self, kills: &[(Wall, OomKill)]) {
        for (time, kill) in kills {
            if kill.number > self.state.oom_kills {
                self.state.oom_kills = kill.number;
                self.record_at(*time, EventKind::OutOfMemory(Box::new(self.against_own_limit(kill))));
            }
        }
    }

    /// Reports the kills that were not heard of while the run went on.
    pub fn last_oom_kills(&mut self, finish: &Finish) {
        let age = |kill: &OomKill| {
            kill.time.map_or(0, |time| finish.causes.time.saturating_sub(time).as_nanos() as Wall)
        };
        let mut kills: Vec<_> =
            finish.causes.oom_kills.iter().map(|kill| (finish.time - age(kill), kill.clone())).collect();
        if kills.is_empty() && finish.oom_killed {
            let (limit_bytes, _) = self.spec.resources.memory();
            kills.push((
                finish.time,
                OomKill {
                    number: 1,
                    time: None,
                    victim: None,
                    is_at_limit: None,
                    limit_bytes,
                    peak_bytes: None,
                },
            ));
        }
        self.oom_kills(&kills);
    }

    /// For a task that has no limit, the kernel has found that of a cgroup above it.
    pub fn against_own_limit(&self, kill: &OomKill) -> OomKill {
        match self.spec.resources.memory() {
            (Some(_), _) => kill.clone(),
            (None, _) => OomKill { is_at_limit: Some(false), limit_bytes: None, ..kill.clone() },
        }
    }

    /// Records an event, unless the current run already has one like it.
    pub fn record_once(&mut self, kind: EventKind) {
        if !self.state.latest_events().any(|event| event.kind == kind) {
            self.record(kind);
        }
    }
}
