//! Asks the Engine how a container ended.

use std::time::Duration;

use taskward_model::lifecycle::{Exit, Finish, Outcome, Witness};
use taskward_runtime::driver::Boots;
use taskward_supervisor::protocol::RunId;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::engine::{Engine, unix_nanos};
use crate::{Docker, Error, monitor, program};

/// How long a known exit waits for the Engine's report of it, and for the last output.
const TIMEOUT: Duration = Duration::from_millis(1500);
/// A container whose exec has failed has ended within this time.
const BRIEF: Duration = Duration::from_secs(1);
/// The timeout for an exit status that only the Engine knows, unless the task is being stopped.
const UNKNOWN_TIMEOUT: Duration = Duration::from_secs(60);
/// The timeout during a stop: nearly all of the 5 s by which a stop may outlast its `kill_timeout`.
const STOP_TIMEOUT: Duration = Duration::from_secs(4);

/// Adds the Engine's report of an exit to what the kernel saw, if the report comes in time.
pub async fn conclude(
    docker: &Docker,
    run: &RunId,
    boots: Boots,
    mut finish: Finish,
    mut wanted: watch::Receiver<bool>,
) -> Finish {
    let is_unknown = matches!(finish.outcome, Outcome::Exited(Exit::Unknown(_)));
    let is_stopped = !*wanted.borrow();
    let engine = &docker.engine;
    let ask = async {
        // The Engine may have started the container after the supervisor gave up on it. `amend` waits for its end.
        if is_unknown
            && finish.process.is_none()
            && let Some(id) = still_running(engine, run).await
        {
            engine.kill(&id).await;
        }
        if let Err(error) = amend(docker, run, boots, &mut finish, is_stopped).await {
            tracing::warn!(run = run.cgroup(), "{error}");
        }
        let _ = timeout(TIMEOUT, monitor::await_reattached(docker, &run.task)).await;
    };
    tokio::select! {
        () = ask => {}
        () = time_limit(is_unknown, &mut wanted) => {}
    }
    finish
}

async fn time_limit(is_unknown: bool, wanted: &mut watch::Receiver<bool>) {
    if !is_unknown {
        sleep(TIMEOUT).await;
    } else if timeout(UNKNOWN_TIMEOUT, wanted.wait_for(|wanted| !wanted)).await.is_ok() {
        sleep(STOP_TIMEOUT).await;
    }
}

/// Unlike a listing, an inspection waits for a start that is under way.
async fn still_running(engine: &Engine, run: &RunId) -> Option<String> {
    let id = engine.container_of(run, Boots::This).await.ok()??.id;
    engine.inspect(&id).await.ok()??.state?.running?.then_some(id)
}

async fn amend(
    docker: &Docker,
    run: &RunId,
    boots: Boots,
    finish: &mut Finish,
    is_stopped: bool,
) -> Result<(), Error> {
    let engine = &docker.engine;
    let Some(container) =
        engine.container_of(run, boots).await?.filter(|_| matches!(finish.outcome, Outcome::Exited(_)))
    else {
        // The run was stopped before its container was created.
        if is_stopped
            && finish.process.is_none()
            && matches!(finish.outcome, Outcome::Exited(Exit::Unknown(_)))
        {
            finish.outcome = Outcome::NeverRan;
        }
        return Ok(());
    };
    // Once the container has stopped, the Engine has also released its ports.
    let Some(state) = engine.await_stop(&container.id).await? else { return Ok(()) };
    finish.oom_killed |= state.oom_killed == Some(true);
    let code = state.exit_code.and_then(|code| u8::try_from(code).ok());
    let [started, finished] = [&state.started_at, &state.finished_at].map(|time| unix_nanos(time.as_deref()));
    let is_brief =
        started.zip(finished).is_some_and(|(started, finished)| finished - started < BRIEF.as_nanos() as i64);
    // These are the codes with which runtimes and `env` report a failed exec.
    if is_brief && matches!(code, Some(1 | 126 | 127 | 255)) {
        finish.causes.bad_program = timeout(BRIEF, program::flaw(engine, &container.id)).await.ok().flatten();
    }
    let exit = match (&finish.outcome, unix_nanos(state.finished_at.as_deref()).zip(code)) {
        (Outcome::Exited(Exit::Unknown(_)), _) if unix_nanos(state.started_at.as_deref()).is_none() => {
            finish.outcome = Outcome::NeverRan;
            return Ok(());
        }
        // The Engine reports 255 for a container that it lost track of.
        (Outcome::Exited(Exit::Unknown(_)), Some((time, code)))
            if code != 255 || finish.process.is_some_and(|process| process.pid.is_none()) =>
        {
            let noticed_after = Duration::from_nanos((finish.time - time).max(0).cast_unsigned());
            (finish.time, finish.causes.time) = (time, finish.causes.time.saturating_sub(noticed_after));
            if code == 137 && finish.oom_killed {
                Exit::OutOfMemory(Witness::Driver)
            } else {
                Exit::Code(code, Witness::Driver)
            }
        }
        _ => return Ok(()),
    };
    finish.outcome = Outcome::Exited(exit);
    Ok(())
}
