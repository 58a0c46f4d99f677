//! The node's metadata that `nomad node meta apply` sets over the configuration's.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use taskward_nomad::messages::calls::NodeMeta;
use taskward_runtime::host::Host;
use taskward_runtime::records::{read_record, write_record};
use taskward_supervisor::layout::Layout;

const MAX_BYTES: usize = 1 << 20;

/// A value of `None` hides a key that the configuration sets.
type Changes = BTreeMap<String, Option<String>>;

/// The dynamic metadata and its file. Every method may block on the disk.
pub struct Meta {
    path: PathBuf,
    dynamic: Mutex<Changes>,
}

impl Meta {
    pub fn load(layout: &Layout) -> Result<Self> {
        let path = layout.records().join("meta.v1.json");
        let dynamic = read_record(&path)
            .with_context(|| format!("read {}; remove it to drop the dynamic metadata", path.display()))?;
        Ok(Self { path, dynamic: Mutex::new(dynamic) })
    }

    pub fn apply(&self, host: &Host, changes: Changes) -> Result<NodeMeta> {
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_alphabetic() || c == '_')
                && part.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
        };
        for (key, value) in &changes {
            ensure!(
                key.split('.').all(is_name),
                "{key:?} is not a metadata key, which is names joined by dots"
            );
            ensure!(
                !value.iter().any(|value| value.contains('\0')),
                "the value of {key:?} holds a NUL character"
            );
        }
        let mut dynamic = self.dynamic();
        let mut next = dynamic.clone();
        next.extend(changes);
        next.retain(|key, value| value.is_some() || host.reloadable.borrow().meta.contains_key(key));
        let text = serde_json::to_string(&next)?;
        ensure!(text.len() <= MAX_BYTES, "the node's metadata would be over {MAX_BYTES} bytes");
        write_record(&self.path, &text)?;
        *dynamic = next;
        drop(dynamic);
        Ok(self.publish(host))
    }

    /// Takes what an operator had set on Nomad's client in place of ours.
    pub fn replace(&self, changes: Changes) -> Result<()> {
        write_record(&self.path, &serde_json::to_string(&changes)?)?;
        *self.dynamic() = changes;
        Ok(())
    }

    pub fn read(&self, host: &Host) -> NodeMeta {
        merge(host, &self.dynamic())
    }

    /// Updates the node's facts with the merged metadata, and returns that metadata.
    pub fn publish(&self, host: &Host) -> NodeMeta {
        // The lock is held to the end, so that the later of two changes is also published later.
        let dynamic = self.dynamic();
        let merged = merge(host, &dynamic);
        host.publish_meta(&merged.meta);
        merged
    }

    fn dynamic(&self) -> MutexGuard<'_, Changes> {
        self.dynamic.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn merge(host: &Host, dynamic: &Changes) -> NodeMeta {
    let configured = host.reloadable.borrow().meta.clone();
    let mut meta = configured.clone();
    for (key, value) in dynamic {
        match value {
            Some(value) => meta.insert(key.clone(), value.clone()),
            None => meta.remove(key),
        };
    }
    NodeMeta { meta, dynamic: dynamic.clone(), r#static: configured }
}
