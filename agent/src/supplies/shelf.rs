//! What a task has been given, where the next agent finds it and no task can.
//!
//! It is in memory, so it never blocks, secrets in it never reach a disk, and a reboot clears it.

use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use taskward_model::environment::Variables;
use taskward_model::ids::AllocId;
use taskward_model::job::Supply;
use taskward_supervisor::layout::Layout;
use taskward_supervisor::protocol::TaskId;

use crate::drivers::Site;
use crate::records::{read_record, write_record};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shelf(PathBuf);

impl Shelf {
    pub fn new(layout: &Layout, task: &TaskId) -> Self {
        Self(layout.supplies().join(task.group.as_str()).join(task.name.as_str()))
    }

    pub(super) fn at(directory: PathBuf) -> Self {
        Self(directory)
    }

    pub fn of(site: &Site) -> Self {
        Self::new(&site.host.layout, &site.id().task)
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

    pub(super) fn export(&self, supply: Supply, variables: &Variables) -> Result<()> {
        self.put(&exports(supply), variables)
    }

    /// What these add to the environment. The later win.
    pub fn variables(&self, supplies: impl Iterator<Item = Supply>) -> Variables {
        supplies.flat_map(|supply| self.get::<Variables>(&exports(supply))).collect()
    }

    pub fn clear(layout: &Layout, alloc: AllocId) {
        let directory = layout.supplies().join(alloc.to_string());
        for task in std::fs::read_dir(&directory).into_iter().flatten().flatten() {
            super::revocation::queue(layout, &Self(task.path()));
        }
        let _ = std::fs::remove_dir_all(directory);
    }
}

fn exports(supply: Supply) -> String {
    match supply {
        Supply::Identity(index) => format!("env-identity-{index}"),
        Supply::VaultToken => "env-vault".into(),
        Supply::ConsulToken => "env-consul".into(),
        Supply::Template(index) => format!("env-template-{index}"),
    }
}
