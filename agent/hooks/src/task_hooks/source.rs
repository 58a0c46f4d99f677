//! The text of a template that has a `source`.
//!
//! The file lies where the task can write, and a template can read, through the agent, things that the task cannot. So
//! the file is read once, before the task first runs, and a copy is kept out of the task's reach.

use std::path::PathBuf;

use anyhow::{Context, Result};
use taskward_model::ids::AllocId;
use taskward_runtime::blocking::aside;
use taskward_runtime::context::TaskContext;
use taskward_runtime::records::{read_record, write_record};
use taskward_supervisor::layout::Layout;

use crate::lookups::file::File;

pub(super) async fn read(context: &TaskContext, index: usize, path: &str) -> Result<String> {
    let (place, task) = (File::new(context, path)?, context.id().task);
    // The copy must last as long as the task's version of the file could, and a secret must stay off the disk.
    let copy = match matches!(&place, File::OfTask(place) if place.is_secret()) {
        true => context.hook_state().path(&format!("source-{index}")),
        false => directory(&context.host.layout, context.alloc.state.id)
            .join(format!("{}.{index}.json", task.name)),
    };
    let read_once = move || {
        if let Some(text) = read_record(&copy)? {
            return Ok(text);
        }
        let text = String::from_utf8(place.contents()?).ok().context("its `source` is not UTF-8")?;
        copy.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        write_record(&copy, &serde_json::to_string(&text)?)?;
        Ok(text)
    };
    aside(read_once).await?
}

/// Removes the copies of an allocation that has ended. This blocks.
pub fn forget_sources(layout: &Layout, alloc: AllocId) {
    let _ = std::fs::remove_dir_all(directory(layout, alloc));
}

fn directory(layout: &Layout, alloc: AllocId) -> PathBuf {
    layout.template_sources().join(alloc.to_string())
}
