//! The `meta` that a task sees.

use std::collections::BTreeMap;
use std::sync::Arc;

/// The `meta` blocks of the job, the group and the task. The outer ones are shared, since a copy for each task would
/// let a small job take much memory.
#[derive(Clone, Debug, Default)]
pub struct Meta(Vec<Arc<BTreeMap<String, String>>>);

impl Meta {
    pub(super) fn with(&self, inner: BTreeMap<String, String>) -> Self {
        Self(self.0.iter().cloned().chain((!inner.is_empty()).then(|| inner.into())).collect())
    }

    /// An inner block overrides the outer ones.
    pub fn merged(&self) -> BTreeMap<&String, &String> {
        self.0.iter().flat_map(|block| block.iter()).collect()
    }
}

impl PartialEq for Meta {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 || self.merged() == other.merged()
    }
}
