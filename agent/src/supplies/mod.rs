//! Keeps a task supplied with its identities, its tokens and its templates.
//!
//! One [`HookRunner`] does so from the task's first start until it is dead, across its restarts. It
//! only writes, and tells the lifecycle what it wrote; what follows from a change is decided there.

mod consul;
mod files;
mod hook_state;
mod identity;
pub mod revocation;
mod source;
pub mod templates;
pub mod vault;

use std::collections::BTreeMap;
use std::time::Duration;

pub use files::TaskPath;
use futures_util::future::join_all;
pub use hook_state::HookState;
use sha2::{Digest, Sha256};
pub use source::forget_sources;
use taskward_model::job::HookId;
use taskward_model::lifecycle::{Awaited, Input, Wait};
use tokio::sync::watch;

use crate::blocking::AbortOnDrop;
use crate::drivers::{self, TaskContext};

/// After this a start counts as failed, and the restart policy decides.
const TIMEOUT: Duration = Duration::from_hours(1);
/// A wait that is over sooner is not worth an event.
const BRIEF: Duration = Duration::from_millis(500);

#[derive(Clone, PartialEq)]
pub enum State {
    Waiting(String),
    Failed(String),
    /// For this run and those before. A later one may have other ports.
    Ready(u32),
}

pub type States = BTreeMap<HookId, State>;

/// Dropping it ends all its work.
pub struct HookRunner {
    context: watch::Sender<TaskContext>,
    states: watch::Receiver<States>,
    _task: AbortOnDrop,
}

/// What the work on one supply has of its keeper.
struct HookContext {
    hook_id: HookId,
    context: watch::Receiver<TaskContext>,
    states: watch::Sender<States>,
    vault_token: watch::Sender<Option<vault::VaultToken>>,
}

impl HookRunner {
    pub fn start(context: TaskContext) -> Self {
        let hooks: Vec<_> = context.task.hooks().collect();
        let first = hooks.iter().map(|&hook_id| (hook_id, State::Waiting(context.task.describe(hook_id))));
        let (states, vault_token) = (watch::Sender::new(first.collect()), watch::Sender::new(None));
        let context = watch::Sender::new(context);
        let hook = |hook_id| HookContext {
            hook_id,
            context: context.subscribe(),
            states: states.clone(),
            vault_token: vault_token.clone(),
        };
        let work = join_all(hooks.into_iter().map(hook).map(HookContext::keep));
        Self { context, states: states.subscribe(), _task: AbortOnDrop::spawn(async { _ = work.await }) }
    }

    /// For a run that is about to start.
    pub fn serve(&self, context: TaskContext) -> watch::Receiver<States> {
        self.context.send_replace(context);
        self.states.clone()
    }
}

impl HookContext {
    async fn keep(self) {
        match self.hook_id {
            HookId::Identity(index) => identity::keep(&self, index).await,
            HookId::VaultToken => vault::keep(&self).await,
            HookId::ConsulToken => consul::keep(&self).await,
            HookId::Template(index) => templates::keep(&self, index).await,
        }
    }

    fn context(&self) -> TaskContext {
        self.context.borrow().clone()
    }

    fn set(&self, state: State) {
        self.states.send_modify(|states| _ = states.insert(self.hook_id, state));
    }

    /// What has been had once stays good for later runs.
    fn wait(&self, text: String) {
        if !matches!(self.states.borrow().get(&self.hook_id), Some(State::Ready(_))) {
            self.set(State::Waiting(text));
        }
    }

    /// The contents are in place, for runs up to `run`.
    async fn deliver(&self, contents: &str, run: u32) {
        let context = self.context();
        // Salted, since it is stored and the contents may be secret.
        let digest = digest(&[&context.alloc.state.id.to_string(), contents]);
        context.tell(Input::Supplied(context.name.clone(), self.hook_id, digest)).await;
        self.set(State::Ready(run));
    }
}

/// Returns once the run has all its supplies.
pub async fn ready(context: &TaskContext) -> drivers::Result<()> {
    if context.task.hooks().next().is_none() {
        return Ok(());
    }
    let own = context.clone();
    let Some(mut states) = context.reconciler.call(move |reconciler| reconciler.hook_id(own)).await.flatten()
    else {
        return std::future::pending().await;
    };
    let is_ready = |state: &State| matches!(state, State::Ready(run) if *run >= context.run);
    let _ = tokio::time::timeout(BRIEF, states.wait_for(|states| states.values().all(is_ready))).await;
    loop {
        let hindrance = states.borrow_and_update().values().find(|state| !is_ready(state)).cloned();
        match hindrance {
            None => break,
            Some(State::Failed(cause)) => return Err(drivers::Error::Hook(cause)),
            Some(State::Waiting(text)) => {
                context
                    .report(Some(Wait {
                        subject: Awaited::Hook,
                        text: format!("Waiting for {text}"),
                        time_limit: TIMEOUT,
                    }))
                    .await
            }
            Some(State::Ready(_)) => {}
        }
        if states.changed().await.is_err() {
            return Err(drivers::Error::Hook("the task has ended".into()));
        }
    }
    context.report(None).await;
    context.tell(Input::UpToDate(context.name.clone(), context.run)).await;
    Ok(())
}

/// It is stored, so it must never change.
pub fn digest(parts: &[&str]) -> u64 {
    let digest =
        parts.iter().fold(Sha256::new(), |hash, part| hash.chain_update(part).chain_update([0])).finalize();
    digest.iter().take(8).fold(0, |number, &byte| number << 8 | u64::from(byte))
}
