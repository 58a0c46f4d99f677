//! Takes over the runs that the cgroup tree holds.

use std::time::Duration;

use taskward_sys::process::{self, Pidfd};
use taskward_sys::{Result, clock};

use crate::exit;
use crate::protocol::{Outcome, RunId};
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

    let now = clock::monotonic();
    let mut run = Run { id, cgroup, cgroup_id: Some(cgroup_id), record, phase: Phase::Ended };
    run.phase = match (read, run.record.end.clone(), run.record.main) {
        (Some(None), ..) => run.finish(exit::now(Outcome::NeverRan), now, context),
        (_, Some(_), _) if run.record.settled => Phase::Ended,
        (_, Some(end), _) => finish_unheld(&mut run, end, now, context),
        (_, None, Some(main)) if main.pid_namespace == context.pid_namespace => {
            // The slot is read second, so that a death in between is not missed.
            match (find(main)?, run.slot(context)) {
                (Some(main), None) => Phase::Running { main },
                (_, slot) => finish_unheld(&mut run, exit::end(None, slot), now, context),
            }
        }
        // An unreadable record, or pids that mean nothing here. Whatever lives in it is left alone.
        _ => Phase::Opaque { events: run.cgroup.events()? },
    };
    Ok(run)
}

fn finish_unheld(
    run: &mut Run,
    mut end: crate::protocol::End,
    now: Duration,
    context: &mut Context,
) -> Phase {
    end.pipes_unheld = run.record.logs.is_some();
    run.finish(end, now, context)
}

/// The run's main process, if it is alive and the pid has not passed to a stranger.
/// Its cgroup is no test of that, since a root task can move itself out.
fn find(main: Main) -> Result<Option<Pidfd>> {
    let pid = main.started.pid;
    let Some(pidfd) = Pidfd::open(pid)? else { return Ok(None) };
    let old_enough = process::start_time(pid).is_some_and(|started| started <= main.forked_by);
    // Last, so that what was read above was read of the process that the pidfd names.
    let alive = !pidfd.wait_for_exit(Duration::ZERO);
    Ok((old_enough && alive).then_some(pidfd))
}
