//! Streams a task's output, as it is or in Nomad's frames.

use axum::body::Body;
use axum::extract::{Path, State};
use futures_util::TryStreamExt;
use futures_util::stream::try_unfold;
use serde::Deserialize;
use taskward_model::ids::AllocId;
use taskward_operations::Operations;
use taskward_operations::tail::{Options, Tail};
use tokio::sync::SemaphorePermit;

use crate::connection::take_stream_permit;
use crate::error::Result;
use crate::query::Query;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameters {
    task: String,
    #[serde(rename = "type")]
    stream: String,
    #[serde(default)]
    follow: bool,
    #[serde(default)]
    plain: bool,
    #[serde(default)]
    origin: String,
    #[serde(default)]
    offset: u64,
    /// Our own parameter: start this many lines before the end.
    lines: Option<u64>,
}

pub async fn stream(
    State(api): State<Operations>,
    Path(id): Path<AllocId>,
    Query(parameters): Query<Parameters>,
) -> Result<Body> {
    let Parameters { task, stream, follow, plain, origin, offset, lines } = parameters;
    let permit = take_stream_permit()?;
    let tail = api.tail_log(id, &task, &stream, Options { origin: &origin, offset, follow, plain }).await?;
    Ok(body(tail.last_lines(lines).await?, permit))
}

pub fn body(tail: Tail, permit: SemaphorePermit<'static>) -> Body {
    let pieces = try_unfold(tail, Tail::next).try_filter(move |bytes| {
        let _held = &permit;
        std::future::ready(!bytes.is_empty())
    });
    Body::from_stream(pieces)
}
