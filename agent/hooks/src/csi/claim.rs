//! What is recorded of one allocation's use of one volume. No secret is: the servers give those with each claim.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use taskward_model::ids::AllocId;
use taskward_model::time::Wall;
use taskward_runtime::blocking::aside;
use taskward_runtime::clock;
use taskward_runtime::records::{read_record, write_record};
use taskward_supervisor::layout::Layout;
use taskward_supervisor::protocol::Name;
use tokio::sync::{OwnedMutexGuard, watch};

use super::SLOW;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub namespace: String,
    pub volume: String,
    pub alloc: AllocId,
    pub read_only: bool,
    pub attachment_mode: String,
    pub access_mode: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// The servers may have the claim, and nothing is mounted.
    Claimed,
    /// The plugin may have staged and published the volume.
    Mounting(Source),
    Mounted(Source),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub plugin: String,
    /// The plugin's id for the volume.
    pub external_id: String,
}

pub struct Claim {
    pub key: Key,
    file: PathBuf,
    /// `None` until the first step is recorded.
    step: watch::Sender<Option<Step>>,
    /// CSI allows one call at a time for a volume, so all claims of one share this.
    turns: Arc<tokio::sync::Mutex<()>>,
    /// What it is doing or waiting for, and since when.
    activity: Mutex<Option<(Wall, String)>>,
    is_released: AtomicBool,
    /// Its allocation is being stopped, so the servers no longer count it as a user of the volume.
    pub is_leaving: AtomicBool,
}

pub struct Claims {
    directory: PathBuf,
    all: Mutex<BTreeMap<Key, Arc<Claim>>>,
}

impl Key {
    pub fn is_same_volume(&self, other: &Self) -> bool {
        (&self.namespace, &self.volume) == (&other.namespace, &other.volume)
    }

    /// Where the volume is staged, within its plugin's directory. The two paths are Nomad's.
    pub fn staging(&self) -> PathBuf {
        self.path("staging", &self.namespace)
    }

    /// Where it is published.
    pub fn target(&self) -> PathBuf {
        self.path("per-alloc", &self.alloc.to_string())
    }

    fn path(&self, kind: &str, owner: &str) -> PathBuf {
        let usage = format!(
            "{}-{}-{}",
            if self.read_only { "ro" } else { "rw" },
            self.attachment_mode,
            self.access_mode
        );
        [kind, owner, &self.volume, &usage].into_iter().map(|part| Name::escape(part).to_string()).collect()
    }

    /// The servers' number for a claim to read or to write.
    pub fn mode(&self) -> u8 {
        (!self.read_only).into()
    }
}

impl Claims {
    pub fn load(layout: &Layout) -> Self {
        let claims = Self { directory: layout.csi_claims(), all: Mutex::default() };
        let files =
            std::fs::read_dir(&claims.directory).into_iter().flatten().flatten().map(|entry| entry.path());
        for file in files.filter(|file| file.extension().is_none()) {
            match read_record::<Option<(Key, Step)>>(&file) {
                Ok(record) => record
                    .into_iter()
                    .for_each(|(key, step)| _ = claims.insert(key, file.clone(), Some(step))),
                Err(error) => tracing::error!("a CSI volume may stay claimed and mounted: {error:#}"),
            }
        }
        claims
    }

    pub fn get_or_add(&self, key: Key) -> Arc<Claim> {
        self.insert(key, self.directory.join(uuid::Uuid::new_v4().to_string()), None)
    }

    fn insert(&self, key: Key, file: PathBuf, step: Option<Step>) -> Arc<Claim> {
        let mut all = self.all();
        let turns = all
            .values()
            .find(|other| other.key.is_same_volume(&key))
            .map(|other| Arc::clone(&other.turns))
            .unwrap_or_default();
        let new = || Claim {
            key: key.clone(),
            file,
            step: watch::Sender::new(step),
            turns,
            activity: Mutex::default(),
            is_released: false.into(),
            is_leaving: false.into(),
        };
        Arc::clone(all.entry(key.clone()).or_insert_with(|| Arc::new(new())))
    }

    pub fn matching(&self, is_wanted: impl Fn(&Claim) -> bool) -> Vec<Arc<Claim>> {
        self.all().values().filter(|claim| is_wanted(claim)).cloned().collect()
    }

    /// The other claims that may have staged the volume where this one does.
    pub fn sharing_stage(&self, claim: &Claim) -> Vec<Arc<Claim>> {
        let staging = claim.key.staging();
        self.matching(|other| {
            other.key != claim.key
                && other.key.is_same_volume(&claim.key)
                && other.key.staging() == staging
                && other.source().is_some()
        })
    }

    /// Waits until it is safe for the servers to have the volume detached from the node, which they do when the claim
    /// is released, unless an allocation that is to go on running has one too.
    pub async fn await_detachable(&self, claim: &Claim) {
        claim.unmounted().await;
        while let Some(other) = self.in_the_way(claim) {
            claim
                .during(
                    format!(
                        "allocation {}, which is ending too, still has it mounted",
                        other.key.alloc.short()
                    ),
                    other.unmounted(),
                )
                .await;
        }
    }

    pub fn is_detachable(&self, claim: &Claim) -> bool {
        claim.source().is_none() && self.in_the_way(claim).is_none()
    }

    fn in_the_way(&self, claim: &Claim) -> Option<Arc<Claim>> {
        let is_ending = |other: &Claim| other.is_released() || other.is_leaving.load(Ordering::Relaxed);
        self.matching(|other| {
            other.key.is_same_volume(&claim.key) && other.source().is_some() && is_ending(other)
        })
        .pop()
    }

    /// Waits for the right to make calls about the claim's volume.
    pub async fn turn(&self, claim: &Claim) -> OwnedMutexGuard<()> {
        let mut next = std::pin::pin!(Arc::clone(&claim.turns).lock_owned());
        loop {
            if let Ok(turn) = tokio::time::timeout(SLOW, &mut next).await {
                return turn;
            }
            let others =
                self.matching(|other| other.key != claim.key && other.key.is_same_volume(&claim.key));
            let mut slow = others.iter().filter_map(|other| Some((other.key.alloc, other.slow_step()?.1)));
            if let Some((alloc, text)) = slow.find(|(_, text)| !text.starts_with(BEHIND)) {
                claim.note(format!("{BEHIND} {}, for which {text}", alloc.short()));
            }
        }
    }

    pub async fn remove(&self, claim: &Claim) {
        let file = claim.file.clone();
        // If the file stays, the next agent only releases the claim again.
        let _ = aside(move || std::fs::remove_file(file)).await;
        self.all().remove(&claim.key);
    }

    fn all(&self) -> MutexGuard<'_, BTreeMap<Key, Arc<Claim>>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

const BEHIND: &str = "its turn comes after allocation";

impl Claim {
    pub fn step(&self) -> Option<Step> {
        self.step.borrow().clone()
    }

    /// `None` if nothing can be mounted.
    pub fn source(&self) -> Option<Source> {
        match self.step()? {
            Step::Claimed => None,
            Step::Mounting(source) | Step::Mounted(source) => Some(source),
        }
    }

    /// The step counts at once, and this returns when it is on the disk. The caller has the volume's turn.
    pub async fn record(&self, step: Step) -> anyhow::Result<()> {
        let (file, text) = (self.file.clone(), serde_json::to_string(&(&self.key, &step))?);
        let before = self.step.send_replace(Some(step));
        if before == self.step() {
            return Ok(());
        }
        let write = move || {
            std::fs::create_dir_all(file.with_file_name(""))?;
            anyhow::Ok(write_record(&file, &text)?)
        };
        aside(write).await.flatten().inspect_err(|_| _ = self.step.send_replace(before))
    }

    /// Like `record`, for a step that is safe to forget. A full disk must not keep a volume claimed.
    pub async fn record_if_possible(&self, step: Step) {
        if let Err(error) = self.record(step.clone()).await {
            tracing::warn!("{error:#}");
            self.step.send_replace(Some(step));
        }
    }

    /// Returns whether this is the first call.
    pub fn begin_release(&self) -> bool {
        !self.is_released.swap(true, Ordering::Relaxed)
    }

    pub fn is_released(&self) -> bool {
        self.is_released.load(Ordering::Relaxed)
    }

    pub async fn unmounted(&self) {
        let _ = self.step.subscribe().wait_for(|step| matches!(step, None | Some(Step::Claimed))).await;
    }

    /// Notes what the claim waits for, as a clause.
    pub fn note(&self, text: String) {
        let mut activity = self.activity.lock().unwrap_or_else(PoisonError::into_inner);
        if activity.as_ref().is_none_or(|(_, before)| *before != text) {
            *activity = Some((clock::now().wall, text));
        }
    }

    /// Does the work, and notes that it waits for that if it is slow. So a quick retry does not hide the last failure.
    pub async fn during<T>(&self, text: String, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        if let Ok(done) = tokio::time::timeout(SLOW, &mut work).await {
            return done;
        }
        self.note(text);
        work.await
    }

    pub fn settle(&self) {
        self.activity.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    /// What it has been waiting for, and since when.
    pub fn slow_step(&self) -> Option<(Wall, String)> {
        self.activity.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
