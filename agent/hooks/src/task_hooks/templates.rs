//! Renders one template whenever what it uses has changed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures_util::future::select_all;
use serde_json::Value;
use taskward_model::environment::MAX_TOTAL;
use taskward_model::job::{HookId, Source, Template};
use taskward_model::lifecycle::Input;
use taskward_runtime::budget::Budget;
use taskward_runtime::context::TaskContext;
use taskward_runtime::helper;
use taskward_runtime::hook_state::NoRoom;
use taskward_runtime::task_path::TaskPath;
use taskward_template::{Outcome, Query, Rendering, Request, read_env};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{HookContext, Runs, State, consul, identity, source};
use crate::lookups::file::File;
use crate::lookups::{self, Credentials, Lookup};
use crate::vault::VaultToken;

const TIMEOUT: Duration = Duration::from_secs(10);
const MEMORY_BYTES: u64 = 256 << 20;
/// A rendering that takes longer is moved to a separate queue, so that it cannot delay the others.
const QUICKLY: Duration = Duration::from_secs(1);
static QUICK: LazyLock<Budget> = LazyLock::new(|| Budget::new(6));
static SLOW: LazyLock<Budget> = LazyLock::new(|| Budget::new(3));
/// A short delay, so that answers that arrive together cause one rendering.
const GATHER: Duration = Duration::from_millis(10);
/// Failed renderings are retried on a timer, since nothing signals that a full disk has space again.
const RETRY: Duration = Duration::from_secs(30);
const RECHECK_ROOM: Duration = Duration::from_secs(10);

type Watches = BTreeMap<Query, Lookup>;

/// The template itself is at fault, and not the node.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Fault(String);

pub(super) async fn run(hook: &HookContext, index: usize) {
    let (mut contexts, mut vault_tokens, mut watches) =
        (hook.context.clone(), hook.vault_token.subscribe(), Watches::new());
    let first = hook.context();
    let Some(template) = first.task.templates.get(index) else { return };
    let (hook_state, mark) = (first.hook_state(), format!("rendered-{index}"));
    let mut has_rendered: bool = hook_state.get(&mark);
    if template.once && has_rendered {
        return hook.set(State::Ready(Runs::All));
    }
    let _ = contexts.changed().await;
    hook.await_earlier(HookId::Template(0)).await;
    loop {
        let context = contexts.borrow_and_update().clone();
        vault_tokens.mark_unchanged();
        let mut retry = None;
        match round(hook, &context, (index, template), &mut watches).await {
            Ok(None) => {
                has_rendered = true;
                // A failure is harmless: without the marker, the next agent just renders the template again before a
                // start.
                let _ = hook_state.put(&mark, &true);
                if template.once {
                    return hook.set(State::Ready(Runs::All));
                }
            }
            // It is better to restart the task with the last rendering than not to restart it, unless the job says no.
            Ok(Some(_)) if has_rendered && !context.task.restart.renders_templates => {
                hook.set(State::Ready(Runs::UpTo(context.run)))
            }
            Ok(Some(lack)) => hook
                .set(State::Waiting(format!("{lack}, which the template {:?} uses", template.destination))),
            Err(error) if error.is::<NoRoom>() && !has_rendered => {
                retry = Some(RECHECK_ROOM);
                hook.set(State::Short(format!("room for the template {:?}: {error}", template.destination)));
            }
            Err(error) => {
                let cause = format!("render the template {:?}: {error:#}", template.destination);
                retry = Some(RETRY);
                hook.set(match has_rendered {
                    true => State::Ready(Runs::UpTo(context.run)),
                    false if error.is::<Fault>() => State::Faulty(cause.clone()),
                    false => State::Failed(cause.clone()),
                });
                if has_rendered {
                    context
                        .tell(Input::Notice(
                            context.name.clone(),
                            format!("It keeps what it had, since we could not {cause}"),
                        ))
                        .await;
                }
            }
        }
        let wait = if has_rendered {
            context.host.config.templates.wait_for(template.wait)
        } else {
            Default::default()
        };
        tokio::select! {
            () = settled_change(&mut watches, wait) => {}
            Ok(()) = contexts.changed() => {}
            Ok(()) = vault_tokens.changed() => {}
            () = sleep(retry.unwrap_or_default()), if retry.is_some() => {}
        }
    }
}

async fn change(watches: &mut Watches) {
    if watches.is_empty() {
        return std::future::pending().await;
    }
    let _ = select_all(watches.values_mut().map(|lookup| Box::pin(lookup.answers.changed()))).await;
}

async fn settled_change(watches: &mut Watches, (quiet, most): (Duration, Duration)) {
    change(watches).await;
    let settle = async { while timeout(quiet.max(GATHER), change(watches)).await.is_ok() {} };
    let _ = timeout_at(Instant::now() + most.max(GATHER), settle).await;
}

/// Renders with the answers available, and watches the queries that were used. Returns what is still missing.
async fn round(
    hook: &HookContext,
    context: &TaskContext,
    (index, template): (usize, &Template),
    watches: &mut Watches,
) -> Result<Option<String>> {
    let text = match &template.source {
        Source::Text(text) => Cow::from(text),
        Source::File(path) => source::read(context, index, path).await?.into(),
    };
    let destination = TaskPath::new(context, &template.destination)?;
    // A new Vault token needs new leases, and with `render_templates` so does a new run.
    let vault_token = hook.vault_token.borrow().clone();
    let current = vault_token.as_ref().map(|token| for_vault(context, token));
    watches.retain(|_, it| {
        !matches!(it.credentials, Credentials::Vault(..)) || Some(&it.credentials) == current.as_ref()
    });
    // The task uses these secrets until its file is replaced, so their leases are renewed whatever this rendering does.
    let (hook_state, in_file) = (context.hook_state(), format!("secrets-{index}"));
    let held: Vec<Query> = hook_state.get(&in_file);
    let mut is_our_failure = false;
    let (outcome, used) = loop {
        let known = |(query, Lookup { answers, .. }): (&Query, &mut Lookup)| {
            Some((query.clone(), answers.borrow_and_update().value.clone()?))
        };
        let answers: Vec<_> = watches.iter_mut().filter_map(known).collect();
        let Rendering { outcome, used } = match render(context, template, &text, &answers).await {
            Ok(rendering) => rendering,
            Err(error) => {
                is_our_failure = true;
                Rendering {
                    outcome: Outcome::Failed(format!("{error:#}")),
                    used: watches.keys().cloned().collect(),
                }
            }
        };
        // An incomplete rendering may still need queries that it has not reached yet, so keep every watch until then.
        if !matches!(outcome, Outcome::Unanswered(_)) {
            watches.retain(|query, _| used.contains(query) || held.contains(query));
        }
        let mut has_news = false;
        for query in used.iter().chain(&held) {
            if watches.contains_key(query) {
                continue;
            }
            let credentials = credentials(hook, context, query, vault_token.as_ref()).await?;
            let lookup =
                lookups::watch(&hook.sources.lookups, context.alloc.family(), query.clone(), credentials)?;
            // The watch may already have an answer, if another task uses the same query.
            has_news |= lookup.answers.borrow().value.is_some();
            watches.insert(query.clone(), lookup);
        }
        if !has_news {
            break (outcome, used);
        }
    };
    match outcome {
        Outcome::Failed(cause) if is_our_failure => bail!(cause),
        Outcome::Failed(cause) => bail!(Fault(cause)),
        Outcome::Absent(query) => Ok(Some(format!("{query} to exist"))),
        Outcome::Unanswered(query) => {
            let trouble = watches.get(&query).and_then(|lookup| lookup.answers.borrow().trouble.clone());
            Ok(Some(trouble.map_or(query.to_string(), |trouble| format!("{query} ({trouble})"))))
        }
        Outcome::Rendered(text) => {
            ensure!(
                !template.is_env || text.len() <= MAX_TOTAL,
                "its variables come to more than {MAX_TOTAL} bytes, which is more than Linux takes"
            );
            let variables = template
                .is_env
                .then(|| read_env(&String::from_utf8_lossy(&text)))
                .transpose()
                .map_err(Fault)?;
            destination.write(text.clone(), template.mode, (template.uid, template.gid)).await?;
            variables.map_or(Ok(()), |variables| hook_state.export(hook.hook_id, &variables))?;
            watches.retain(|query, _| used.contains(query));
            let secrets: Vec<_> =
                used.into_iter().filter(|query| matches!(query, Query::Secret { .. })).collect();
            if secrets != held {
                hook_state.put(&in_file, &secrets)?;
            }
            hook.deliver(&text, Runs::UpTo(context.run)).await;
            Ok(None)
        }
    }
}

fn for_vault(context: &TaskContext, token: &VaultToken) -> Credentials {
    let run = if context.task.restart.renders_templates { context.run } else { 0 };
    Credentials::Vault(token.clone(), context.hook_state(), run)
}

/// Chooses the credentials with which a query is made.
pub(super) async fn credentials(
    hook: &HookContext,
    context: &TaskContext,
    query: &Query,
    vault_token: Option<&VaultToken>,
) -> Result<Credentials> {
    Ok(match query {
        Query::Key { .. }
        | Query::Tree { .. }
        | Query::Service { .. }
        | Query::Services { .. }
        | Query::Node { .. }
        | Query::Nodes { .. }
        | Query::Consul { .. }
        | Query::Datacenters { .. } => Credentials::Consul(consul::token(context)),
        Query::File { path }
            if File::is_outside(context, path) && !context.host.config.templates.reads_host =>
        {
            bail!(Fault(format!("{path:?} is outside the task's directories; see `disable_file_sandbox`")))
        }
        Query::File { path } => Credentials::File(File::new(context, path)?),
        Query::Secret { .. } | Query::Secrets { .. } => {
            for_vault(context, vault_token.ok_or(Fault("`secret` needs a `vault` block in the task".into()))?)
        }
        Query::NomadService { .. }
        | Query::NomadServices { .. }
        | Query::Variable { .. }
        | Query::Variables { .. } => Credentials::Workload(
            context.alloc.state.job.namespace.clone(),
            identity::default(hook, context).await,
        ),
    })
}

async fn render(
    context: &TaskContext,
    template: &Template,
    text: &str,
    answers: &[(Query, Arc<Value>)],
) -> Result<Rendering> {
    // The request is built only once it has a permit, so that waiting templates hold no copies.
    let call = async || {
        let request = Request {
            text: text.to_owned(),
            delimiters: template.delimiters.clone(),
            error_on_missing_key: template.error_on_missing_key,
            environment: context.template_variables(),
            denied: context.host.config.templates.denied_functions.clone(),
            answers: answers.iter().map(|(query, value)| (query.clone(), Value::clone(value))).collect(),
        };
        helper::call("render", &request, TIMEOUT).await
    };
    let job = context.alloc.family();
    let quick = QUICK.take(&job).await;
    if let Ok(rendering) = timeout(QUICKLY, call()).await {
        return rendering;
    }
    drop(quick);
    let _slow = SLOW.take(&job).await;
    call().await
}

/// The entry point of the helper process that renders a template.
pub fn serve() -> Result<()> {
    helper::serve(|request| helper::confine(MEMORY_BYTES).map(|()| taskward_template::render(request)))
}
