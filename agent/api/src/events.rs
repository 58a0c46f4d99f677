//! The stream of task events, one JSON object a line.
//!
//! It has no queue. Each reader holds an index, and is given what the allocations have above it, so
//! a slow one costs nothing and any can resume, with this agent or the next.

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use serde::Deserialize;
use taskward_model::ids::{AllocId, JobId};
use taskward_model::lifecycle::{self, Alloc, EventKind};
use taskward_operations::types::{Event, NodeEvent};
use taskward_operations::{Operations, views};
use taskward_reconciler::Reconciler;
use tokio::sync::SemaphorePermit;

use crate::connection::take_stream_permit;
use crate::error::{Error, Result};
use crate::query::Query;

const PAGE: usize = 512;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameters {
    /// Only events after this one.
    #[serde(default)]
    index: u64,
    #[serde(default)]
    follow: bool,
    namespace: Option<String>,
    /// Only events of this job and its children.
    job: Option<JobId>,
    alloc: Option<AllocId>,
}

pub async fn stream(
    State(api): State<Operations>,
    Query(wanted): Query<Parameters>,
) -> Result<impl IntoResponse> {
    let latest = *api.reconciler.index.borrow();
    if wanted.index > latest {
        return Err(Error::invalid(format!(
            "the index {} is beyond this node's, {latest}; was its data directory replaced? Start again from 0",
            wanted.index
        )));
    }
    let reader = Reader { api, wanted, _permit: take_stream_permit()? };
    let lines = Body::from_stream(futures_util::stream::try_unfold(reader, Reader::next));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], lines))
}

struct Reader {
    api: Operations,
    wanted: Parameters,
    _permit: SemaphorePermit<'static>,
}

impl Reader {
    async fn next(mut self) -> anyhow::Result<Option<(Vec<u8>, Self)>> {
        loop {
            let mut changes = self.api.reconciler.index.clone();
            let looked_at = *changes.borrow_and_update();
            let events = self.wanted.page(&self.api.reconciler.read());
            if let Some(last) = events.last() {
                self.wanted.index = last.index;
                let mut lines = Vec::new();
                events
                    .iter()
                    .try_for_each(|event| taskward_supervisor::protocol::encode(event, &mut lines))?;
                return Ok(Some((lines, self)));
            }
            self.wanted.index = self.wanted.index.max(looked_at);
            if !self.wanted.follow || changes.changed().await.is_err() {
                return Ok(None);
            }
        }
    }
}

impl Parameters {
    fn covers(&self, alloc: &Alloc) -> bool {
        let state = &alloc.state;
        self.alloc.is_none_or(|id| id == state.id)
            && self
                .job
                .as_ref()
                .is_none_or(|job| *job == state.job.id || Some(job) == alloc.job.parent.as_ref())
            && self.namespace.as_ref().is_none_or(|name| name == "*" || *name == state.job.namespace.0)
    }

    fn page(&self, reconciler: &Reconciler) -> Vec<NodeEvent> {
        let mut found = Vec::new();
        for alloc in reconciler.changed_since(self.index).filter(|alloc| self.covers(alloc)) {
            for (name, task) in &alloc.state.tasks {
                let kept = task.events.iter().map(|event| (event.index, Some(event)));
                let new = kept.chain([(task.dropped_event, None)]).filter(|(index, _)| *index > self.index);
                found.extend(new.map(|(index, event)| (index, alloc, name, task, event)));
            }
        }
        found.sort_unstable_by_key(|(index, ..)| *index);
        let page = found.into_iter().take(PAGE).map(|(index, alloc, name, task, event)| NodeEvent {
            index,
            namespace: alloc.state.job.namespace.clone(),
            job_id: alloc.state.job.id.clone(),
            alloc_id: alloc.state.id,
            alloc_name: alloc.name(),
            task: name.clone(),
            event: event.map_or_else(|| gap(task), views::event),
        });
        page.collect()
    }
}

/// An event that tells the reader that it has missed some events.
fn gap(task: &lifecycle::TaskState) -> Event {
    let kind = EventKind::Notice("Earlier events of this task are no longer kept".into());
    let time = task.events.front().map_or(0, |oldest| oldest.time);
    Event { kind: "Events Dropped".into(), ..views::event(&lifecycle::Event { time, kind, index: 0 }) }
}
