//! The results of a task's hooks, kept where the next agent can find them and no task can.
//!
//! The files are in memory, so access never blocks, secrets never reach a disk, and a reboot clears them.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use taskward_model::environment::Variables;
use taskward_model::ids::AllocId;
use taskward_model::job::HookId;
use taskward_supervisor::layout::Layout;
use taskward_supervisor::protocol::TaskId;

use crate::records::{read_record, write_record};

const MAX_BYTES: u64 = 8 << 20;
/// Few tasks keep more than this.
const USUAL_BYTES: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
#[error("the memory in which this node keeps its tasks' variables and secrets is used up")]
pub struct NoRoom;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct HookState(PathBuf);

impl HookState {
    pub fn new(layout: &Layout, task: &TaskId) -> Self {
        Self(layout.hook_state().join(task.group.as_str()).join(task.name.as_str()))
    }

    /// The hook state of each of the allocation's tasks that has any.
    pub fn all_of(layout: &Layout, alloc: AllocId) -> Vec<Self> {
        let tasks =
            std::fs::read_dir(layout.hook_state().join(alloc.to_string())).into_iter().flatten().flatten();
        tasks.map(|task| Self(task.path())).collect()
    }

    pub fn remove_all(layout: &Layout, alloc: AllocId) {
        let _ = std::fs::remove_dir_all(layout.hook_state().join(alloc.to_string()));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn get<T: DeserializeOwned + Default>(&self, name: &str) -> T {
        read_record(&self.0.join(name)).unwrap_or_default()
    }

    pub fn put(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(value)?;
        std::fs::create_dir_all(&self.0)?;
        self.check_room(name, text.len() as u64)?;
        Ok(write_record(&self.0.join(name), &text)?)
    }

    /// All tasks and the supervisor share the tmpfs. So tasks that keep much may use only half of it, and the last
    /// eighth is the supervisor's.
    fn check_room(&self, name: &str, bytes: u64) -> Result<()> {
        let tmpfs = rustix::fs::statvfs(&self.0)?;
        let size =
            |path: PathBuf| path.metadata().map_or(0, |file| file.len().next_multiple_of(tmpfs.f_frsize));
        let growth = bytes.next_multiple_of(tmpfs.f_frsize).saturating_sub(size(self.path(name)));
        if growth == 0 {
            return Ok(());
        }
        let total = growth + std::fs::read_dir(&self.0)?.flatten().map(|file| size(file.path())).sum::<u64>();
        ensure!(
            total <= MAX_BYTES,
            "the task's variables and secrets come to more than the limit of {} MiB",
            MAX_BYTES >> 20
        );
        let reserved = tmpfs.f_blocks / if total > USUAL_BYTES { 2 } else { 8 };
        ensure!(tmpfs.f_bfree >= reserved + growth / tmpfs.f_frsize, NoRoom);
        Ok(())
    }

    pub fn export(&self, hook_id: HookId, variables: &Variables) -> Result<()> {
        self.put(&exports(hook_id), variables)
    }

    pub fn has_exported(&self, hook_id: HookId) -> bool {
        self.path(&exports(hook_id)).exists()
    }

    /// The variables that these hooks add to the environment. Later hooks override earlier ones.
    pub fn variables(&self, hooks: impl Iterator<Item = HookId>) -> Variables {
        hooks.flat_map(|hook_id| self.get::<Variables>(&exports(hook_id))).collect()
    }
}

fn exports(hook_id: HookId) -> String {
    match hook_id {
        HookId::Identity(index) => format!("env-identity-{index}"),
        HookId::VaultToken => "env-vault".into(),
        HookId::ConsulToken => "env-consul".into(),
        HookId::Secret(index) => format!("secret-{index}"),
        HookId::Template(index) => format!("env-template-{index}"),
    }
}
