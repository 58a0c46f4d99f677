//! What a task has been given, where the next agent finds it and no task can.
//!
//! It is in memory, so it never blocks, secrets in it never reach a disk, and a reboot clears it.

use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use taskward_model::environment::Variables;
use taskward_model::ids::AllocId;
use taskward_model::job::HookId;
use taskward_supervisor::layout::Layout;
use taskward_supervisor::protocol::TaskId;

use crate::drivers::TaskContext;
use crate::records::{read_record, write_record};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct HookState(PathBuf);

impl HookState {
    pub fn new(layout: &Layout, task: &TaskId) -> Self {
        Self(layout.hook_state().join(task.group.as_str()).join(task.name.as_str()))
    }

    pub(super) fn at(directory: PathBuf) -> Self {
        Self(directory)
    }

    pub fn of(context: &TaskContext) -> Self {
        Self::new(&context.host.layout, &context.id().task)
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn get<T: DeserializeOwned + Default>(&self, name: &str) -> T {
        read_record(&self.0.join(name)).unwrap_or_default()
    }

    pub fn put(&self, name: &str, value: &impl Serialize) -> Result<()> {
        std::fs::create_dir_all(&self.0)?;
        Ok(write_record(&self.0.join(name), &serde_json::to_string(value)?)?)
    }

    pub(super) fn export(&self, hook_id: HookId, variables: &Variables) -> Result<()> {
        self.put(&exports(hook_id), variables)
    }

    /// What these add to the environment. The later win.
    pub fn variables(&self, hooks: impl Iterator<Item = HookId>) -> Variables {
        hooks.flat_map(|hook_id| self.get::<Variables>(&exports(hook_id))).collect()
    }

    pub fn clear(layout: &Layout, alloc: AllocId) {
        let directory = layout.hook_state().join(alloc.to_string());
        for task in std::fs::read_dir(&directory).into_iter().flatten().flatten() {
            super::revocation::queue(layout, &Self(task.path()));
        }
        let _ = std::fs::remove_dir_all(directory);
    }
}

fn exports(hook_id: HookId) -> String {
    match hook_id {
        HookId::Identity(index) => format!("env-identity-{index}"),
        HookId::VaultToken => "env-vault".into(),
        HookId::ConsulToken => "env-consul".into(),
        HookId::Template(index) => format!("env-template-{index}"),
    }
}
