//! Keeps the answers to templates' queries current.
//!
//! There is one watch for each query and set of credentials, however many tasks want it. It ends when the last of them
//! drops it.
//!
//! A blocking query holds a connection or a stream, and servers allow only so many. So those have a budget, and a watch
//! that gets no permit polls instead.

mod consul;
pub mod file;
mod nomad;
mod secret;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use taskward_model::ids::{JobKey, Namespace};
use taskward_runtime::backoff::Backoff;
use taskward_runtime::budget::{Budget, Permit};
use taskward_runtime::hook_state::HookState;
use taskward_runtime::host::Host;
use taskward_template::Query;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::clients::Clients;
use crate::services::Services;
use crate::variables::Variables;
use crate::vault::VaultToken;

/// A query that keeps changing is asked no more often than this.
const SHORTEST_ROUND: Duration = Duration::from_millis(100);
/// How long a watch waits for a permit before it polls.
const POLL: Duration = Duration::from_secs(2);
/// The least time between the polls of any two watches.
const POLL_SPACING: Duration = Duration::from_millis(5);
const MAX_CONSUL_QUERIES: usize = 96;
const MAX_SERVER_QUERIES: usize = 4096;
/// The limits on what the templates of one job look up on this node: in all, and counting each query once.
const MAX_LOOKUPS: usize = 200_000;
const MAX_WATCHES: usize = 20_000;

/// The credentials with which a query is made.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Credentials {
    /// A Consul token, or `None` for an anonymous query.
    Consul(Option<String>),
    /// The namespace and, in a cluster, the task's identity.
    Workload(Namespace, Option<String>),
    /// A lease belongs to a single task, which the hook state stands for. With `render_templates` it belongs to a
    /// single run too, and otherwise that number is 0.
    Vault(VaultToken, HookState, u32),
    /// A task may read only within its own directories.
    File(file::File),
}

#[derive(Clone, Default, PartialEq)]
pub struct Answer {
    /// The last value fetched, which is kept when later fetches fail.
    pub value: Option<Arc<Value>>,
    pub trouble: Option<String>,
}

/// What the last fetch found. The next one returns when the answer may differ from that.
#[derive(Clone, Copy, PartialEq)]
enum Seen {
    Nothing,
    /// The index for a blocking query to Consul or Nomad's servers.
    Index(u64),
    /// The digest of an answer that a standalone node gave itself.
    Digest(u64),
    /// An answer that has to be asked for again, since nothing tells of a change.
    Polled,
    NoSecret,
}

impl Seen {
    /// A server answers at once when it is given no index.
    fn index(self) -> Option<u64> {
        if let Self::Index(index) = self { Some(index) } else { None }
    }

    /// An index that has gone backwards comes from a new server, so the next query starts without one.
    fn advance(self, index: u64) -> Self {
        if self.index().is_some_and(|earlier| index < earlier) {
            Self::Nothing
        } else {
            Self::Index(index.max(1))
        }
    }
}

/// A job's lookups and watches each hold a clone of one of these, so the number of clones is their count.
#[derive(Default)]
struct Counts {
    lookups: Arc<()>,
    watches: Arc<()>,
}

/// One template's use of a watch.
pub struct Lookup {
    pub credentials: Credentials,
    pub answers: watch::Receiver<Answer>,
    _count: Arc<()>,
}

pub struct Lookups {
    host: Arc<Host>,
    clients: Arc<Clients>,
    services: Arc<Services>,
    /// The variables of a standalone node.
    variables: Arc<Variables>,
    watches: Mutex<HashMap<(Query, Credentials), watch::Sender<Answer>>>,
    counts: Mutex<HashMap<JobKey, Counts>>,
    consul_queries: Budget,
    server_queries: Budget,
    polls: tokio::sync::Mutex<()>,
}

impl Lookups {
    pub fn new(
        host: Arc<Host>,
        clients: Arc<Clients>,
        services: Arc<Services>,
        variables: Arc<Variables>,
    ) -> Self {
        Self {
            host,
            clients,
            services,
            variables,
            watches: Mutex::default(),
            counts: Mutex::default(),
            consul_queries: Budget::of_descriptors(1, MAX_CONSUL_QUERIES),
            server_queries: Budget::new(MAX_SERVER_QUERIES),
            polls: Default::default(),
        }
    }

    /// Returns a permit for a blocking query, or `None` when it is time to poll without one.
    async fn permit_or_poll(&self, job: &JobKey, credentials: &Credentials) -> Option<Permit> {
        let budget = if let Credentials::Consul(_) = credentials {
            &self.consul_queries
        } else {
            &self.server_queries
        };
        let poll = async {
            sleep(POLL).await;
            let _turn = self.polls.lock().await;
            sleep(POLL_SPACING).await;
        };
        tokio::select! {
        biased;
        permit = budget.take(job) => Some(permit),
        () = poll => None,
        }
    }
}

/// A shared watch is charged to the `job` that first asked for it.
pub fn watch(lookups: &Arc<Lookups>, job: JobKey, query: Query, credentials: Credentials) -> Result<Lookup> {
    let mut watches = lookups.watches.lock().unwrap_or_else(PoisonError::into_inner);
    let mut counts = lookups.counts.lock().unwrap_or_else(PoisonError::into_inner);
    if !counts.contains_key(&job) {
        counts
            .retain(|_, counts| Arc::strong_count(&counts.lookups) + Arc::strong_count(&counts.watches) > 2);
    }
    let counts = counts.entry(job.clone()).or_default();
    let count = |counter: &Arc<()>, most: usize, what: &str| {
        ensure!(
            Arc::strong_count(counter) <= most,
            "the job's templates make more than the limit of {most} {what} on this node"
        );
        Ok(Arc::clone(counter))
    };
    let _count = count(&counts.lookups, MAX_LOOKUPS, "lookups")?;
    let answers = match watches.entry((query, credentials.clone())) {
        Entry::Occupied(known) => known.get().subscribe(),
        Entry::Vacant(new) => {
            let (held, (sender, answers)) = (
                count(&counts.watches, MAX_WATCHES, "different lookups")?,
                watch::channel(Answer::default()),
            );
            tokio::spawn(keep(Arc::clone(lookups), (job, held), new.key().clone(), sender.clone()));
            new.insert(sender);
            answers
        }
    };
    Ok(Lookup { credentials, answers, _count })
}

async fn keep(
    lookups: Arc<Lookups>,
    (job, _count): (JobKey, Arc<()>),
    key: (Query, Credentials),
    answers: watch::Sender<Answer>,
) {
    // The runtime has one thread, so nobody can subscribe between the last receiver's drop and the removal.
    tokio::select! {
        biased;
        () = answers.closed() => {}
        () = follow(&lookups, &job, &key.0, &key.1, &answers) => {}
    }
    lookups.watches.lock().unwrap_or_else(PoisonError::into_inner).remove(&key);
}

async fn follow(
    lookups: &Lookups,
    job: &JobKey,
    query: &Query,
    credentials: &Credentials,
    answers: &watch::Sender<Answer>,
) {
    let (mut seen, mut backoff) = (Seen::Nothing, Backoff::default());
    let publish =
        |answer: Answer| answers.send_if_modified(|known| std::mem::replace(known, answer.clone()) != answer);
    loop {
        let mut permit = None;
        if seen.index().is_some() {
            permit = lookups.permit_or_poll(job, credentials).await;
            seen = if permit.is_some() { seen } else { Seen::Nothing };
        }
        let earliest = Instant::now() + SHORTEST_ROUND;
        // Each is boxed, so that a watch that waits for a permit holds little memory.
        let fetched = match credentials {
            Credentials::Consul(token) => {
                Box::pin(consul::fetch(lookups, job, query, token.clone(), seen)).await
            }
            Credentials::Workload(namespace, token) => {
                Box::pin(nomad::fetch(lookups, job, query, namespace, token.as_deref(), seen)).await
            }
            Credentials::File(file) => Box::pin(file::fetch(file, seen)).await,
            Credentials::Vault(vault_token, hook_state, run) => {
                Box::pin(secret::fetch(lookups, job, query, vault_token, (hook_state, *run), seen)).await
            }
        };
        drop(permit);
        match fetched {
            Ok((value, next)) => {
                publish(Answer { value: Some(Arc::new(value)), trouble: None });
                (seen, backoff) = (next, Backoff::default());
                sleep_until(earliest).await;
            }
            Err(error) => {
                let value = answers.borrow().value.clone();
                if publish(Answer { value, trouble: Some(format!("{error:#}")) }) {
                    tracing::warn!("look up {query}: {error:#}");
                }
                seen = Seen::Nothing;
                backoff.pause().await;
            }
        }
    }
}
