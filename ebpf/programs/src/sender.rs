//! Records who the current process is. That must be done now, since it may be gone when anyone asks.

use aya_ebpf::helpers::bpf_get_current_uid_gid;
use aya_ebpf::helpers::generated::bpf_probe_read_kernel_str;

use crate::abi::{
    CGROUP_NAME_BYTES, CGROUP_PATH_BYTES, RELATION_OTHER_RUN, RELATION_OUTSIDER, RELATION_SAME_PROCESS,
    RELATION_SAME_RUN, SenderRecord,
};
use crate::kernel::{MAX_CGROUP_DEPTH, Run, Task, field, read};

#[inline(always)]
pub fn record(sender: &mut SenderRecord, target: Run, is_own_target: bool) {
    let task = Task::current();
    task.describe(&mut sender.process);
    sender.uid = bpf_get_current_uid_gid() as u32;
    sender.parent_command =
        field!(task.0, task_parent).and_then(|parent| Task(parent).command()).unwrap_or_default();
    record_cgroup(sender, task);
    sender.relation = match task.run() {
        _ if is_own_target => RELATION_SAME_PROCESS,
        Some(run) if run.cgroup == target.cgroup => RELATION_SAME_RUN,
        Some(run) => {
            sender.owner = run.slot().owner;
            RELATION_OTHER_RUN
        }
        None => RELATION_OUTSIDER,
    };
}

#[inline(always)]
fn record_cgroup(sender: &mut SenderRecord, task: Task) -> Option<()> {
    (sender.is_whole, sender.cgroup_bytes) = (0, 0);
    let mut cgroup = task.cgroup(read)?;
    for _ in 0..MAX_CGROUP_DEPTH {
        let parent: u64 = field!(cgroup, cgroup_parent_css)?;
        if parent == 0 {
            sender.is_whole = 1;
            break;
        }
        let node: u64 = field!(cgroup, cgroup_node)?;
        let name: u64 = field!(node, node_name)?;
        // SAFETY: the reference is valid. Reading the length anew spares the verifier from following its every value.
        let used = usize::from(unsafe { (&raw const sender.cgroup_bytes).read_volatile() });
        if used >= CGROUP_PATH_BYTES {
            break;
        }
        // SAFETY: there is room for a name after any length that passed the check, and the helper checks the source.
        let added = unsafe {
            let end = sender.cgroup.as_mut_ptr().add(used);
            bpf_probe_read_kernel_str(end.cast(), CGROUP_NAME_BYTES as u32, name as *const _)
        };
        if added <= 0 {
            break;
        }
        sender.cgroup_bytes = (used + added as usize) as u16;
        cgroup = field!(parent, css_cgroup)?;
    }
    Some(())
}
