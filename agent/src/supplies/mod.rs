//! Keeps a task supplied with its identities, its tokens and its templates.
//!
//! One [`Keeper`] does so from the task's first start until it is dead, across its restarts. It
//! only writes, and tells the lifecycle what it wrote; what follows from a change is decided there.

mod consul;
mod files;
mod identity;
pub mod revocation;
mod shelf;
mod source;
pub mod templates;
pub mod vault;

use std::collections::BTreeMap;
use std::time::Duration;

pub use files::Place;
use futures_util::future::join_all;
use sha2::{Digest, Sha256};
pub use shelf::Shelf;
pub use source::forget_sources;
use taskward_model::job::Supply;
use taskward_model::lifecycle::{Awaited, Input, Wait};
use tokio::sync::watch;

use crate::blocking::Errand;
use crate::drivers::{self, Site};

/// After this a start counts as failed, and the restart policy decides.
const PATIENCE: Duration = Duration::from_hours(1);
/// A wait that is over sooner is not worth an event.
const BRIEF: Duration = Duration::from_millis(500);

#[derive(Clone, PartialEq)]
pub enum State {
    Waiting(String),
    Failed(String),
    /// For this run and those before. A later one may have other ports.
    Ready(u32),
}

pub type States = BTreeMap<Supply, State>;

/// Dropping it ends all its work.
pub struct Keeper {
    site: watch::Sender<Site>,
    states: watch::Receiver<States>,
    _errand: Errand,
}

/// What the work on one supply has of its keeper.
struct Desk {
    supply: Supply,
    site: watch::Receiver<Site>,
    states: watch::Sender<States>,
    pass: watch::Sender<Option<vault::Pass>>,
}

impl Keeper {
    pub fn start(site: Site) -> Self {
        let supplies: Vec<_> = site.task.supplies().collect();
        let first = supplies.iter().map(|&supply| (supply, State::Waiting(site.task.describe(supply))));
        let (states, pass) = (watch::Sender::new(first.collect()), watch::Sender::new(None));
        let site = watch::Sender::new(site);
        let desk =
            |supply| Desk { supply, site: site.subscribe(), states: states.clone(), pass: pass.clone() };
        let work = join_all(supplies.into_iter().map(desk).map(Desk::keep));
        Self { site, states: states.subscribe(), _errand: Errand::spawn(async { _ = work.await }) }
    }

    /// For a run that is about to start.
    pub fn serve(&self, site: Site) -> watch::Receiver<States> {
        self.site.send_replace(site);
        self.states.clone()
    }
}

impl Desk {
    async fn keep(self) {
        match self.supply {
            Supply::Identity(index) => identity::keep(&self, index).await,
            Supply::VaultToken => vault::keep(&self).await,
            Supply::ConsulToken => consul::keep(&self).await,
            Supply::Template(index) => templates::keep(&self, index).await,
        }
    }

    fn site(&self) -> Site {
        self.site.borrow().clone()
    }

    fn set(&self, state: State) {
        self.states.send_modify(|states| _ = states.insert(self.supply, state));
    }

    /// What has been had once stays good for later runs.
    fn wait(&self, text: String) {
        if !matches!(self.states.borrow().get(&self.supply), Some(State::Ready(_))) {
            self.set(State::Waiting(text));
        }
    }

    /// The contents are in place, for runs up to `run`.
    async fn deliver(&self, contents: &str, run: u32) {
        let site = self.site();
        // Salted, since it is stored and the contents may be secret.
        let digest = digest(&[&site.alloc.state.id.to_string(), contents]);
        site.tell(Input::Supplied(site.name.clone(), self.supply, digest)).await;
        self.set(State::Ready(run));
    }
}

/// Returns once the run has all its supplies.
pub async fn ready(site: &Site) -> drivers::Result<()> {
    if site.task.supplies().next().is_none() {
        return Ok(());
    }
    let own = site.clone();
    let Some(mut states) = site.reconciler.call(move |reconciler| reconciler.supply(own)).await.flatten()
    else {
        return std::future::pending().await;
    };
    let is_ready = |state: &State| matches!(state, State::Ready(run) if *run >= site.run);
    let _ = tokio::time::timeout(BRIEF, states.wait_for(|states| states.values().all(is_ready))).await;
    loop {
        let hindrance = states.borrow_and_update().values().find(|state| !is_ready(state)).cloned();
        match hindrance {
            None => break,
            Some(State::Failed(cause)) => return Err(drivers::Error::Supply(cause)),
            Some(State::Waiting(text)) => {
                site.report(Some(Wait {
                    subject: Awaited::Supply,
                    text: format!("Waiting for {text}"),
                    patience: PATIENCE,
                }))
                .await
            }
            Some(State::Ready(_)) => {}
        }
        if states.changed().await.is_err() {
            return Err(drivers::Error::Supply("the task has ended".into()));
        }
    }
    site.report(None).await;
    site.tell(Input::UpToDate(site.name.clone(), site.run)).await;
    Ok(())
}

/// It is stored, so it must never change.
pub fn digest(parts: &[&str]) -> u64 {
    let digest =
        parts.iter().fold(Sha256::new(), |hash, part| hash.chain_update(part).chain_update([0])).finalize();
    digest.iter().take(8).fold(0, |number, &byte| number << 8 | u64::from(byte))
}
