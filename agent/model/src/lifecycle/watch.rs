//! Records what is observed of a task's ports and logs. None of it changes the task's phase.

use std::time::Duration;

use super::task::Stepper;
use super::{Bound, EventKind, Phase};
use crate::ports::{Collision, CollisionKind};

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

    /// Reports lost output, once for each cause in a run.
    pub fn lost_output(&mut self, cause: &str) {
        let kind = EventKind::LogGap(format!("Output is incomplete: {cause}"));
        if !self.state.latest_events().any(|event| event.kind == kind) {
            self.record(kind);
        }
    }
}
