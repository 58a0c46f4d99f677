//! Takes over the runs that the cgroup tree holds, and those that are only in the journal.

use std::time::Duration;

use taskward_sys::Result;

use crate::exit::{self, Evidence};
use crate::journal::Exit;
use crate::protocol::{End, Outcome, RunId};
use crate::record::{Main, Record, RelayState};
use crate::run::{Context, Phase, Run};

pub fn all(mut journaled: Vec<Exit>, context: &mut Context) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for (group, _) in context.tree.children()? {
        for (leaf, cgroup_id) in context.tree.child(&group).children()? {
            if let Some(id) = RunId::from_cgroup(&group, &leaf) {
                runs.push(one(id, cgroup_id, context)?);
            }
        }
    }
    journaled.retain(|exit| runs.iter().all(|run| run.id != exit.run));
    runs.extend(journaled.into_iter().map(|exit| without_cgroup(exit, context)));
    Ok(runs)
}

/// Restores a run of an earlier boot, which has no cgroup.
fn without_cgroup(Exit { run: id, started, end }: Exit, context: &Context) -> Run {
    let main = started.map(|started| Main { started, pid_namespace: 0, forked_by: Duration::ZERO });
    let record = Record { main, end: Some(end), settled: true, ..Record::default() };
    Run {
        cgroup: context.tree.child(&id.cgroup()),
        id,
        cgroup_id: None,
        record,
        phase: Phase::Ended,
        init: None,
    }
}

fn one(id: RunId, cgroup_id: u64, context: &mut Context) -> Result<Run> {
    let cgroup = context.tree.child(&id.cgroup());
    let read = context.tolerate(Record::read(&cgroup));
    let record = read.clone().flatten().unwrap_or_default();
    // Open the logs before checking the process: if it is still alive afterwards, none of its output can be lost.
    if let Some(spec) = &record.logs {
        let opened = context.logs.open(&id.task, spec, None);
        context.tolerate(opened);
    }

    let mut run = Run { id, cgroup, cgroup_id: Some(cgroup_id), record, phase: Phase::Ended, init: None };
    if context.logs.has_relay(&run.id) {
        run.set_relay(RelayState::Begun, context);
    }
    run.phase = match (read, run.record.end.clone(), run.record.main) {
        (Some(None), ..) => run.finish(exit::now(Outcome::NeverRan), context),
        (_, Some(_), _) if run.record.settled => Phase::Ended,
        (_, Some(end), _) => finish_unheld(&mut run, end, context),
        (_, None, _) if run.record.reserved && run.record.external_cgroup.is_none() => Phase::Reserved,
        (_, None, Some(main)) if main.pid_namespace == context.pid_namespace => {
            let found = main.find()?;
            let is_dead = found.as_ref().is_none_or(|main| main.wait_for_exit(Duration::ZERO));
            // The slot is read second, so that a death in between is not missed.
            match (run.evidence(found.as_ref().filter(|_| is_dead), context), found) {
                (Evidence { slot: None, .. }, Some(main)) if !is_dead => Phase::Running { main },
                (evidence, _) => finish_unheld(&mut run, evidence.end(), context),
            }
        }
        // The record is unreadable, or its pids are from another namespace. The cgroup's processes are left alone.
        _ => Phase::Opaque { events: run.processes().events()? },
    };
    Ok(run)
}

fn finish_unheld(run: &mut Run, end: End, context: &mut Context) -> Phase {
    let pipes_unheld = run.record.logs.is_some() && !context.logs.was_held(&run.id.task);
    run.finish(End { pipes_unheld, ..end }, context)
}
