//! The hooks that give a task its identities, its tokens, its secrets and its templates.
//!
//! One [`HookRunner`] runs them from the task's first start until it is dead, across its restarts. A hook
//! only writes, and tells the lifecycle what it wrote. What follows from a change is decided there.

mod consul;
mod identity;
mod secret;
mod source;
pub mod templates;
mod vault;

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
pub use source::forget_sources;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::HookId;
use taskward_model::lifecycle::{Awaited, Input, Wait};
use taskward_runtime::blocking::AbortOnDrop;
use taskward_runtime::context::TaskContext;
use taskward_runtime::crashes::{Subject, on_behalf_of};
use taskward_runtime::digest::digest_bytes;
use taskward_runtime::error::StartError;
use tokio::sync::watch;

use crate::clients::Clients;
use crate::lookups::Lookups;

/// How long a start waits for its hooks. After that it counts as failed, and the restart policy applies.
const TIMEOUT: Duration = Duration::from_hours(1);
/// Shorter waits are not reported as task events.
const BRIEF: Duration = Duration::from_millis(500);

#[derive(Clone, PartialEq)]
pub enum State {
    Waiting(String),
    /// It waits for something that the node is short of.
    Short(String),
    Failed(String),
    /// It has failed, and starting again would not help.
    Faulty(String),
    Ready(Runs),
}

impl State {
    fn has_failed(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Faulty(_))
    }
}

/// The runs for which a hook's output is valid.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Runs {
    /// Valid up to this run, since a later run may have other ports.
    UpTo(u32),
    All,
}

/// Where hooks get what they write.
pub struct Sources {
    pub clients: Arc<Clients>,
    pub lookups: Arc<Lookups>,
    /// Each task's default identity. They come with their allocations, so a new agent gets them again.
    pub identities: watch::Sender<BTreeMap<(AllocId, TaskName), String>>,
}

pub type States = BTreeMap<HookId, State>;

/// Runs one task's hooks. Dropping it stops them all.
pub struct HookRunner {
    context: watch::Sender<TaskContext>,
    states: watch::Receiver<States>,
    _task: AbortOnDrop,
}

/// The parts of the runner that one hook uses.
struct HookContext {
    sources: Arc<Sources>,
    hook_id: HookId,
    context: watch::Receiver<TaskContext>,
    states: watch::Sender<States>,
    vault_token: watch::Sender<Option<crate::vault::VaultToken>>,
}

impl HookRunner {
    pub fn start(sources: &Arc<Sources>, context: TaskContext) -> Self {
        let hooks: Vec<_> = context.task.hooks().collect();
        let first = hooks.iter().map(|&hook_id| (hook_id, State::Waiting(context.task.describe(hook_id))));
        let (states, vault_token) = (watch::Sender::new(first.collect()), watch::Sender::new(None));
        let (subject, context) = (Subject::of(&context.alloc), watch::Sender::new(context));
        let hook = |hook_id| HookContext {
            sources: Arc::clone(sources),
            hook_id,
            context: context.subscribe(),
            states: states.clone(),
            vault_token: vault_token.clone(),
        };
        let work = join_all(hooks.into_iter().map(hook).map(HookContext::run));
        Self {
            context,
            states: states.subscribe(),
            _task: AbortOnDrop::spawn(async move { _ = on_behalf_of(subject, work).await }),
        }
    }

    pub fn states(&self) -> watch::Receiver<States> {
        self.states.clone()
    }

    /// Gives the hooks the context of a run whose files are in place. Templates wait for the first such call.
    pub fn serve(&self, context: TaskContext) -> watch::Receiver<States> {
        self.context.send_replace(context);
        self.states.clone()
    }
}

impl HookContext {
    async fn run(self) {
        match self.hook_id {
            HookId::Identity(index) => identity::run(&self, index).await,
            HookId::VaultToken => vault::run(&self).await,
            HookId::ConsulToken => consul::run(&self).await,
            HookId::Secret(index) => secret::run(&self, index).await,
            HookId::Template(index) => templates::run(&self, index).await,
        }
    }

    fn context(&self) -> TaskContext {
        self.context.borrow().clone()
    }

    fn set(&self, state: State) {
        self.states.send_modify(|states| _ = states.insert(self.hook_id, state));
    }

    /// Waits for the hooks before `first`, whose tokens this one may use.
    async fn await_earlier(&self, first: HookId) {
        let are_ready =
            |states: &States| states.range(..first).all(|(_, state)| matches!(state, State::Ready(_)));
        let _ = self.states.subscribe().wait_for(are_ready).await;
    }

    /// Marks the hook as waiting, unless it has already delivered: its output stays valid for later runs.
    fn wait(&self, text: String) {
        if !matches!(self.states.borrow().get(&self.hook_id), Some(State::Ready(_))) {
            self.set(State::Waiting(text));
        }
    }

    /// Reports that the hook has written these contents, which are valid for `runs`.
    async fn deliver(&self, contents: &(impl AsRef<[u8]> + Sync), runs: Runs) {
        let context = self.context();
        // The digest is salted, since it is stored and the contents may be secret.
        let digest = digest_bytes(&[context.alloc.state.id.to_string().as_bytes(), contents.as_ref()]);
        context.tell(Input::HookOutput(context.name.clone(), self.hook_id, digest)).await;
        self.set(State::Ready(runs));
    }
}

/// Returns once these hooks have done their work for the run.
pub async fn ready(
    context: &TaskContext,
    mut states: watch::Receiver<States>,
    hooks: impl RangeBounds<HookId> + Copy,
) -> taskward_runtime::error::Result<()> {
    let is_ready = |state: &State| matches!(state, State::Ready(runs) if *runs >= Runs::UpTo(context.run));
    let are_all_ready = |states: &States| states.range(hooks).all(|(_, state)| is_ready(state));
    loop {
        // This also keeps a wait that changes quickly from flooding the events.
        let _ = tokio::time::timeout(BRIEF, states.wait_for(are_all_ready)).await;
        let blocker = states
            .borrow_and_update()
            .range(hooks)
            .map(|(_, state)| state)
            .filter(|state| !is_ready(state))
            .min_by_key(|state| !state.has_failed())
            .cloned();
        match blocker {
            None => break,
            Some(State::Failed(cause)) => return Err(StartError::Hook(cause)),
            Some(State::Faulty(cause)) => return Err(StartError::Faulty(cause)),
            Some(State::Waiting(text)) => {
                context
                    .report_wait(Some(Wait {
                        subject: Awaited::Hook,
                        text: format!("Waiting for {text}"),
                        time_limit: TIMEOUT,
                    }))
                    .await
            }
            Some(State::Short(text)) => {
                context.report_wait(Some(Wait::for_shortage(format!("Waiting for {text}")))).await
            }
            Some(State::Ready(_)) => {}
        }
        if states.changed().await.is_err() {
            return Err(StartError::Hook("the task has ended".into()));
        }
    }
    context.report_wait(None).await;

    Ok(())
}
