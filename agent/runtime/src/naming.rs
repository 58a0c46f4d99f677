//! Converts between the model's names and the supervisor's, which are also those of cgroups and directories.

use taskward_ebpf::Tag;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::Alloc;
use taskward_supervisor::protocol::{self, Name, RunId, TaskId};

pub fn group(alloc: AllocId) -> Name {
    Name::escape(&alloc.to_string())
}

pub fn task(alloc: AllocId, task: &TaskName) -> TaskId {
    TaskId { group: group(alloc), name: Name::escape(&task.0) }
}

pub fn run(alloc: AllocId, name: &TaskName, number: u32) -> RunId {
    RunId { task: task(alloc, name), number }
}

pub fn parse_task(id: &TaskId) -> Option<(AllocId, TaskName)> {
    let name = percent_encoding::percent_decode_str(id.name.as_str()).decode_utf8().ok()?;
    Some((id.group.as_str().parse().ok()?, TaskName(name.into_owned())))
}

/// An allocation's tasks never change, so a task's position among them identifies it.
pub fn tag(alloc: &Alloc, task: &TaskName) -> protocol::Tag {
    let member =
        alloc.group().and_then(|group| group.tasks.keys().position(|name| name == task)).unwrap_or_default();
    protocol::Tag { owner: alloc.state.id.0.as_u128(), member: member as u32 }
}

pub fn tagged_alloc(tag: Tag) -> AllocId {
    AllocId(uuid::Uuid::from_u128(tag.owner))
}

pub fn tagged_task(alloc: &Alloc, tag: Tag) -> Option<TaskName> {
    alloc.state.tasks.keys().nth(tag.member as usize).cloned()
}
