//! Keeps the answers to templates' queries current.
//!
//! There is one watch for each query and asker, however many tasks want it. It ends when the last
//! of them lets go.

mod consul;
mod nomad;
mod secret;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde_json::Value;
use taskward_model::ids::Namespace;
use taskward_template::Query;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::host::Host;
use crate::supplies::HookState;
use crate::supplies::vault::VaultToken;
use crate::web::Backoff;

/// How long a server may hold a blocking query.
const HOLD: Duration = Duration::from_secs(60);
/// A query that keeps changing is asked no more often than this.
const SHORTEST_ROUND: Duration = Duration::from_millis(100);

/// On whose authority a query is made.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Asker {
    /// With this token, or as an anonymous caller.
    Consul(Option<String>),
    /// In a cluster, with a task's identity.
    Workload(Namespace, Option<String>),
    /// A lease is its task's alone.
    Holder(VaultToken, HookState),
}

#[derive(Clone, Default, PartialEq)]
pub struct Answer {
    /// The last that was had, which outlasts any trouble.
    pub value: Option<Arc<Value>>,
    pub trouble: Option<String>,
}

#[derive(Default)]
pub struct Watches(Mutex<HashMap<(Query, Asker), watch::Sender<Answer>>>);

pub fn watch(host: &Arc<Host>, query: Query, asker: Asker) -> watch::Receiver<Answer> {
    let mut watches = host.watches.0.lock().unwrap_or_else(PoisonError::into_inner);
    let start = |key: &(Query, Asker)| {
        let answers = watch::Sender::default();
        tokio::spawn(keep(Arc::clone(host), key.clone(), answers.clone()));
        answers
    };
    watches.entry((query, asker)).or_insert_with_key(start).subscribe()
}

async fn keep(host: Arc<Host>, key: (Query, Asker), answers: watch::Sender<Answer>) {
    // On the runtime's one thread, nobody can subscribe between the last receiver's going and the removal.
    tokio::select! {
        biased;
        () = answers.closed() => {}
        () = follow(&host, &key.0, &key.1, &answers) => {}
    }
    host.watches.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&key);
}

async fn follow(host: &Host, query: &Query, asker: &Asker, answers: &watch::Sender<Answer>) {
    let (mut index, mut backoff) = (0, Backoff::default());
    let publish =
        |answer: Answer| answers.send_if_modified(|known| std::mem::replace(known, answer.clone()) != answer);
    loop {
        let earliest = Instant::now() + SHORTEST_ROUND;
        // Each answers at once for index 0, and otherwise when there may be news.
        let fetched = match asker {
            Asker::Consul(token) => consul::fetch(host, query, token.clone(), index).await,
            Asker::Workload(namespace, token) => {
                nomad::fetch(host, query, namespace, token.as_deref(), index).await
            }
            Asker::Holder(vault_token, hook_state) => {
                secret::fetch(host, query, vault_token, hook_state, index).await
            }
        };
        match fetched {
            Ok((value, next)) => {
                publish(Answer { value: Some(Arc::new(value)), trouble: None });
                // An index that has gone back is a new server's, and says nothing of what we have.
                (index, backoff) = (if next < index { 0 } else { next.max(1) }, Backoff::default());
                sleep_until(earliest).await;
            }
            Err(error) => {
                let value = answers.borrow().value.clone();
                if publish(Answer { value, trouble: Some(format!("{error:#}")) }) {
                    tracing::warn!("look up {query}: {error:#}");
                }
                index = 0;
                backoff.pause().await;
            }
        }
    }
}
