//! Takes over the runs that the cgroup tree holds.

use std::time::Duration;

use taskward_sys::Result;
use taskward_sys::process::{self, Pidfd};

use crate::exit::{self, Evidence};
use crate::protocol::{End, Outcome, RunId};
use crate::record::{Main, Record};
use crate::run::{Context, Phase, Run};

pub fn all(context: &mut Context) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for (group, _) in context.tree.children()? {
        for (leaf, cgroup_id) in context.tree.child(&group).children()? {
            if let Some(id) = RunId::from_cgroup(&group, &leaf) {
                runs.push(one(id, cgroup_id, context)?);
            }
        }
    }
    Ok(runs)
}

fn one(id: RunId, cgroup_id: u64, context: &mut Context) -> Result<Run> {
    let cgroup = context.tree.child(&id.cgroup());
    let read = context.tolerate(Record::read(&cgroup));
    let record = read.clone().flatten().unwrap_or_default();
    // Before looking at the process: if it is alive after this, none of its output can be lost.
    if let Some(spec) = &record.logs {
        let opened = context.logs.open(&id.task, spec, None);
        context.tolerate(opened);
    }

    let mut run = Run { id, cgroup, cgroup_id: Some(cgroup_id), record, phase: Phase::Ended, init: None };
    run.phase = match (read, run.record.end.clone(), run.record.main) {
        (Some(None), ..) => run.finish(exit::now(Outcome::NeverRan), context),
        (_, Some(_), _) if run.record.settled => Phase::Ended,
        (_, Some(end), _) => finish_unheld(&mut run, end, context),
        (_, None, None) if run.record.reserved => Phase::Reserved,
        (_, None, Some(main)) if main.pid_namespace == context.pid_namespace => {
            let found = find(main)?;
            let is_dead = found.as_ref().is_none_or(|main| main.wait_for_exit(Duration::ZERO));
            // The slot is read second, so that a death in between is not missed.
            match (run.evidence(found.as_ref().filter(|_| is_dead), context), found) {
                (Evidence { slot: None, .. }, Some(main)) if !is_dead => Phase::Running { main },
                (evidence, _) => finish_unheld(&mut run, evidence.end(), context),
            }
        }
        // An unreadable record, or pids that mean nothing here. Whatever lives in it is left alone.
        _ => Phase::Opaque { events: run.processes().events()? },
    };
    Ok(run)
}

fn finish_unheld(run: &mut Run, end: End, context: &mut Context) -> Phase {
    run.finish(End { pipes_unheld: run.record.logs.is_some(), ..end }, context)
}

/// The run's main process, alive or not yet reaped, unless the pid has passed to a stranger.
/// Its cgroup is no test of that, since a root task can move itself out.
pub fn find(main: Main) -> Result<Option<Pidfd>> {
    let pid = main.started.pid;
    // Opened first: the process that it names is no younger than the one that is looked at.
    let pidfd = Pidfd::open(pid)?;
    Ok(pidfd.filter(|_| process::start_time(pid).is_some_and(|started| started <= main.forked_by)))
}
