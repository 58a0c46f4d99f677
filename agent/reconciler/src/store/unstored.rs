//! Changes that took effect while the store was failing or stalled, kept in memory for the next agent.
//!
//! The file has every record that changed since the store's last write, so the two together are one
//! consistent state. It is out of date once the store's index has passed its own.

use std::collections::BTreeSet;

use anyhow::Result;
use taskward_runtime::records::{read_record, write_record};
use taskward_supervisor::layout::Layout;

use super::{Contents, RecordId};

pub fn write(layout: &Layout, changes: &Contents) -> Result<()> {
    Ok(write_record(&layout.unstored(), &serde_json::to_string(changes)?)?)
}

/// Applies the saved changes to `contents`. Returns the records that were replaced or added, which the store lacks.
pub fn merge(layout: &Layout, contents: &mut Contents) -> BTreeSet<RecordId> {
    let found = read_record::<Contents>(&layout.unstored()).inspect_err(|error| tracing::warn!("{error:#}"));
    found.map(|changes| apply(changes, contents)).unwrap_or_default()
}

pub(crate) fn apply(changes: Contents, contents: &mut Contents) -> BTreeSet<RecordId> {
    if changes.index <= contents.index {
        return BTreeSet::new();
    }
    let allocs = changes.allocs.iter().map(|alloc| RecordId::Alloc(alloc.id));
    let ids: BTreeSet<RecordId> = changes.jobs.iter().map(|job| job.id()).chain(allocs).collect();
    contents.jobs.retain(|job| !ids.contains(&job.id()));
    contents.jobs.extend(changes.jobs);
    contents.jobs.sort_by_key(|job| job.version);
    contents.allocs.retain(|alloc| !ids.contains(&RecordId::Alloc(alloc.id)));
    contents.allocs.extend(changes.allocs);
    (contents.boot_id, contents.index) = (changes.boot_id, changes.index);
    ids
}
