//! The store's disk, which can fill, stall, and lose what was not synced.

use std::time::Duration;

use taskward_model::ids::AllocId;
use taskward_model::lifecycle::AllocState;

use crate::store::{Batch, Contents, RecordId, Written};

#[derive(Default)]
pub struct Disk {
    /// What survives a power cut.
    pub synced: Contents,
    unsynced: Vec<Batch>,
    latest: Contents,
    /// What the store could not take. It is kept in memory, for the next agent.
    pub unstored: Contents,
    pub full_until: Duration,
}

pub fn stored_alloc(contents: &Contents, id: AllocId) -> Option<&AllocState> {
    contents.allocs.iter().find(|alloc| alloc.id == id)
}

fn apply(Batch { changes, removed, .. }: &Batch, contents: &mut Contents) {
    let allocs = changes.allocs.iter().map(|alloc| RecordId::Alloc(alloc.id));
    let gone: Vec<RecordId> =
        changes.jobs.iter().map(|job| job.id()).chain(allocs).chain(removed.clone()).collect();
    contents.jobs.retain(|job| !gone.contains(&job.id()));
    contents.allocs.retain(|alloc| !gone.contains(&RecordId::Alloc(alloc.id)));
    for job in &changes.jobs {
        contents.jobs.retain(|other| other.id() != job.id());
        contents.jobs.push(job.clone());
    }
    contents.jobs.sort_by_key(|job| job.version);
    contents.allocs.extend_from_slice(&changes.allocs);
    (contents.boot_id, contents.index) = (changes.boot_id.clone(), changes.index);
}

impl Disk {
    pub fn contents(&self) -> &Contents {
        &self.latest
    }

    pub fn write(&mut self, batch: Batch, now: Duration) -> Result<Written, String> {
        if now < self.full_until {
            return Err("the disk is full".into());
        }
        apply(&batch, &mut self.latest);
        let is_durable = batch.durable;
        self.unsynced.push(batch);
        if is_durable {
            self.sync();
        }
        Ok(Written::Whole)
    }

    /// A write-ahead log loses a tail, never a middle.
    pub fn cut_power(&mut self, random: &mut fastrand::Rng) {
        self.unsynced.truncate(if random.bool() { 0 } else { random.usize(..=self.unsynced.len()) });
        self.sync();
        (self.latest, self.unstored) = (self.synced.clone(), Contents::default());
    }

    fn sync(&mut self) {
        self.unsynced.drain(..).for_each(|batch| apply(&batch, &mut self.synced));
    }
}
