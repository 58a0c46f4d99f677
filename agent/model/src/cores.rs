//! Which processors tasks have to themselves, and which the rest share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::ids::TaskName;
use crate::job::{Group, Hook, Task};

pub type Cores = BTreeMap<TaskName, Vec<u16>>;

/// Chooses cores for a group's tasks. `taken` holds the cores of live allocations, each with whether it is stopping.
/// The planner has ensured that enough are free or about to be. Tasks that never run together may share cores.
pub fn choose<'a>(group: &Group, all: &[u16], taken: impl Iterator<Item = (&'a Cores, bool)>) -> Cores {
    let mut cost: BTreeMap<u16, u8> = all.iter().map(|&core| (core, 0)).collect();
    for (cores, is_stopping) in taken {
        for &core in cores.values().flatten() {
            cost.entry(core).and_modify(|cost| *cost = (*cost).max(if is_stopping { 1 } else { 2 }));
        }
    }
    let mut best = all.to_vec();
    best.sort_by_key(|core| cost.get(core));
    best.truncate(group.share().cores as usize);

    let tasks = group.tasks.iter().filter(|(_, task)| task.resources.cores > 0 && !best.is_empty());
    let mut tasks: Vec<_> = tasks.collect();
    // Sidecars take cores from the end of the list, so they never overlap the short-lived tasks that run beside them.
    tasks.sort_by_key(|(_, task)| task.hook != Hook::Prestart);
    let mut sidecars = best.iter().rev().copied();
    let mut phases = [best.iter().copied(), best.iter().copied(), best.iter().copied()];
    let pick = |(name, task): (&TaskName, &Arc<Task>)| {
        let from: &mut dyn Iterator<Item = u16> = match task.hook {
            _ if task.sidecar => &mut sidecars,
            Hook::Prestart => &mut phases[0],
            Hook::Main | Hook::Poststart => &mut phases[1],
            Hook::Poststop => &mut phases[2],
        };
        (name.clone(), from.take(task.resources.cores.into()).collect())
    };
    tasks.into_iter().map(pick).collect()
}

/// The CPUs left for tasks without reserved cores. If none is left they get all CPUs, since they must run somewhere.
pub fn shared<'a>(all: &[u16], taken: impl Iterator<Item = &'a Cores>) -> Vec<u16> {
    let taken: BTreeSet<&u16> = taken.flat_map(|cores| cores.values().flatten()).collect();
    let left: Vec<u16> = all.iter().filter(|core| !taken.contains(core)).copied().collect();
    if left.is_empty() { all.to_vec() } else { left }
}

/// Formats cores as a list for `cpuset.cpus`.
pub fn list(cores: &[u16]) -> String {
    cores.iter().map(u16::to_string).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::job::Job;

    #[test]
    fn tasks_that_run_together_get_different_cores_and_free_ones_first() {
        let task = |name, hook: Option<(&str, bool)>| {
            let lifecycle = hook.map(|(hook, sidecar)| json!({"Hook": hook, "Sidecar": sidecar}));
            json!({"Name": name, "Resources": {"Cores": 1}, "Lifecycle": lifecycle})
        };
        let tasks = [
            task("main", None),
            task("before", Some(("prestart", false))),
            task("beside", Some(("prestart", true))),
        ];
        let job = Job::read(&json!({"TaskGroups": [{"Name": "g", "Tasks": tasks}]})).0;
        let has = |cores: &[u16]| Cores::from([(TaskName("t".into()), cores.to_vec())]);
        let (running, stopping) = (has(&[0, 1]), has(&[2]));

        let chosen =
            choose(&job.groups[0], &[0, 1, 2, 3], [(&running, false), (&stopping, true)].into_iter());
        assert_eq!(chosen.values().collect::<Vec<_>>(), [&[3], &[2], &[3]], "before, beside and main");
        assert_eq!(shared(&[0, 1, 2], [&running].into_iter()), [2]);
        assert_eq!(shared(&[0, 1], [&running].into_iter()), [0, 1]);
    }

    #[test]
    fn a_prestart_sidecar_shares_no_core_with_a_prestart_task() {
        let tasks = [("a", 1, "poststart", true), ("init", 2, "prestart", false), ("z", 1, "prestart", true)].map(
            |(name, cores, hook, sidecar)| {
                json!({"Name": name, "Resources": {"Cores": cores}, "Lifecycle": {"Hook": hook, "Sidecar": sidecar}})
            },
        );
        let job = Job::read(&json!({"TaskGroups": [{"Name": "g", "Tasks": tasks}]})).0;
        let chosen = choose(&job.groups[0], &[0, 1, 2], std::iter::empty());
        assert_eq!(chosen.into_values().collect::<Vec<_>>(), [vec![1], vec![0, 1], vec![2]]);
    }
}
