//! The child jobs that a periodic or parameterized job launches.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Parameters;
use crate::ids::JobId;
use crate::time::Wall;

/// Nomad's limit.
pub const MAX_PAYLOAD: usize = 16 * 1024;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DispatchError {
    #[error("the job needs a payload")]
    PayloadRequired,
    #[error("the job takes no payload")]
    PayloadForbidden,
    #[error("the payload is larger than {MAX_PAYLOAD} bytes")]
    PayloadTooLarge,
    #[error("the job needs the meta key {0:?}")]
    MetaMissing(String),
    #[error("the job does not take the meta key {0:?}")]
    MetaUnknown(String),
}

/// The id depends only on the time of the launch, so a launch cannot happen twice.
pub fn periodic_id(parent: &JobId, launch: Wall) -> JobId {
    JobId(format!("{parent}/periodic-{}", launch / 1_000_000_000))
}

pub fn periodic(parent: &JobId, source: &Value, launch: Wall) -> Value {
    renamed(source, periodic_id(parent, launch).0, "Periodic")
}

impl Parameters {
    /// `unique` is the suffix of the child's id.
    pub fn dispatch(
        &self,
        parent: &JobId,
        source: &Value,
        meta: BTreeMap<String, String>,
        payload: &[u8],
        unique: &str,
    ) -> Result<Value, DispatchError> {
        match (self.payload_required, payload.len()) {
            (Some(true), 0) => return Err(DispatchError::PayloadRequired),
            (Some(false), 1..) => return Err(DispatchError::PayloadForbidden),
            (_, length) if length > MAX_PAYLOAD => return Err(DispatchError::PayloadTooLarge),
            _ => {}
        }
        if let Some(key) =
            meta.keys().find(|key| !self.meta_required.contains(key) && !self.meta_optional.contains(key))
        {
            return Err(DispatchError::MetaUnknown(key.clone()));
        }
        if let Some(key) = self.meta_required.iter().find(|key| !meta.contains_key(*key)) {
            return Err(DispatchError::MetaMissing(key.clone()));
        }

        let mut child = renamed(source, format!("{parent}/dispatch-{unique}"), "ParameterizedJob");
        // An optional key is defined even when nobody gives it, so the job can refer to it.
        let mut merged: serde_json::Map<_, _> =
            self.meta_optional.iter().map(|key| (key.clone(), "".into())).collect();
        merged.extend(source["Meta"].as_object().cloned().unwrap_or_default());
        merged.extend(meta.into_iter().map(|(key, value)| (key, value.into())));
        if let Some(child) = child.as_object_mut() {
            child.insert("Meta".into(), merged.into());
        }
        Ok(child)
    }
}

fn renamed(source: &Value, id: String, without: &str) -> Value {
    let mut child = source.as_object().cloned().unwrap_or_default();
    child.remove(without);
    child.extend(["ID", "Name"].map(|key| (key.to_owned(), id.clone().into())));
    child.into()
}
