//! Starts the container of a reserved run, or finds that an earlier agent has.
//!
//! Every step first looks at what there is, so the whole may be repeated after a failure anywhere.

use std::time::Duration;

use bollard::models::{ContainerInspectResponse, ContainerStateStatusEnum, SystemInfoCgroupDriverEnum};
use bollard::query_parameters::RenameContainerOptions;
use taskward_model::job::{Driver, Signal};
use taskward_supervisor::protocol::{ExternalProcess, Outcome, Request, Started};
use taskward_sys::{cgroup, clock};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::engine::{Container, Engine, absent_is_none};
use super::{Error, anchor, attach, body, entrypoint, keeper, noting, settings};
use crate::drivers::{self, TaskContext};
use crate::supplies::HookState;
use crate::{network, services};

/// How long the Engine may take to notice that a container which we cannot find has ended.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a start waits for the last run's container to be removed, before it renames that instead.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns what to tell the supervisor. While `wanted` is false, no container is started.
pub async fn boot(context: &TaskContext, wanted: watch::Receiver<bool>) -> Request {
    let _interest = context.host.docker.engine.interest();
    match noting(context, "start the container", start_or_find(context, wanted)).await {
        Ok(Some(process)) => Request::Attach(context.id(), process),
        Ok(None) => Request::Abandon(context.id(), Outcome::NeverRan),
        Err(error) if error.is_retryable() => {
            Request::Abandon(context.id(), Outcome::Hindered(error.to_string()))
        }
        Err(error) => Request::Abandon(context.id(), Outcome::Failed(error.to_string())),
    }
}

/// Nomad's, by which jobs and scripts refer to it.
fn name(context: &TaskContext) -> String {
    let task = context.name.0.replace(|c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c), "_");
    // Two tasks of a group must not come to the same.
    let tag = if task == context.name.0 {
        String::new()
    } else {
        format!("-{}", crate::naming::tag(&context.alloc, &context.name).member)
    };
    let lead = if task.starts_with(|c: char| c.is_ascii_alphanumeric()) { "" } else { "task" };
    format!("{lead}{task}{tag}-{}", context.alloc.state.id)
}

async fn start_or_find(
    context: &TaskContext,
    wanted: watch::Receiver<bool>,
) -> drivers::Result<Option<ExternalProcess>> {
    let (engine, name) = (&context.host.docker.engine, name(context));
    // So the output of the last container comes first, and that container is not removed unread.
    keeper::await_reattached(&context.host, &context.id().task).await;
    let patient_until = Instant::now() + REMOVAL_TIMEOUT;
    loop {
        let Some(found) = engine.inspect(&name).await? else {
            if !*wanted.borrow() {
                return Ok(None);
            }
            create(context, &name).await?;
            continue;
        };
        let state = found.state.clone().unwrap_or_default();
        let labels = found.config.as_ref().and_then(|config| config.labels.as_ref());
        let container = engine.recognise(found.id.clone(), labels, state.running == Some(true));
        let container =
            container.ok_or_else(|| Error::Unfit(format!("a container that is not ours is named {name}")))?;
        match (started_at(&found), state.error.filter(|error| !error.is_empty())) {
            _ if container.run != context.id() || !container.is_of_this_boot => {
                displace(engine, &container, &found, &name, Instant::now() < patient_until).await?
            }
            (Some(unix_nanos), _) => return Ok(Some(describe(context, container, found, unix_nanos).await?)),
            (None, Some(error)) => return Err(Error::Passing(format!("start the container: {error}")).into()),
            (None, None) if !*wanted.borrow() => return Ok(None),
            (None, None) => {
                let has_terminal = found.config.and_then(|config| config.tty) == Some(true);
                if attach::before_start(context, &container.id, has_terminal).await? {
                    start(engine, &container.id).await.transpose()?;
                }
            }
        }
    }
}

/// `None` if it never ran.
pub fn started_at(container: &ContainerInspectResponse) -> Option<i64> {
    let state =
        container.state.as_ref().filter(|state| state.status != Some(ContainerStateStatusEnum::CREATED))?;
    unix_nanos(state.started_at.as_deref())
}

/// The Engine gives the year 1 for what has not happened.
pub fn unix_nanos(time: Option<&str>) -> Option<i64> {
    time?.parse::<jiff::Timestamp>().ok()?.as_nanosecond().try_into().ok()
}

pub async fn start(engine: &Engine, id: &str) -> Option<Result<(), Error>> {
    engine.try_once("start the container", async |docker| docker.start_container(id, None).await).await
}

async fn create(context: &TaskContext, name: &str) -> drivers::Result<()> {
    let Driver::Docker(config) = &context.task.driver else { return Err(drivers::Error::NoCommand) };
    let engine = &context.host.docker.engine;
    let info = engine.call("ask for the Engine's settings", async |docker| docker.info().await).await?;
    let nests = info.cgroup_driver == Some(SystemInfoCgroupDriverEnum::CGROUPFS)
        && context.host.controllers.has_one_path(&context.host.tree);
    let (own_context, config) = (context.clone(), config.clone());
    let make = move || -> drivers::Result<_> {
        let address = network::address(&own_context.host.layout, own_context.alloc.state.id);
        let (settings, variables) = settings(&own_context, &config, address)?;
        Ok((body::make(&own_context, &settings, address, nests)?, settings, variables))
    };
    let (mut body, settings, variables) = spawn_blocking(make).await??;
    entrypoint::set_command(context, &settings, variables, &mut body.json).await?;
    if let Some(hostname) = &body.anchor {
        body.json["HostConfig"]["NetworkMode"] =
            format!("container:{}", anchor::drop_in(context, hostname).await?).into();
    }
    while engine.inspect(name).await?.is_none() {
        match engine.create(name, &body.json).await {
            // The name is taken by one that is still being made or removed, and cannot be seen.
            Some(Err(error)) if error.is(409) => sleep(Duration::from_millis(50)).await,
            Some(created) => return Ok(created.map(drop)?),
            None => {}
        }
    }
    Ok(())
}

/// Takes the name from an earlier run's container, and makes sure that it runs no more.
async fn displace(
    engine: &Engine,
    earlier: &Container,
    found: &ContainerInspectResponse,
    name: &str,
    is_patient: bool,
) -> Result<(), Error> {
    let id = &earlier.id;
    let turn = engine.turn(id).try_lock_owned().ok();
    // An earlier agent's request may be removing it.
    let is_going = turn.is_none()
        || found.state.as_ref().is_some_and(|state| state.status == Some(ContainerStateStatusEnum::REMOVING));
    if is_going && is_patient {
        sleep(Duration::from_millis(20)).await;
        return Ok(());
    }
    let displaced = if started_at(found).is_none() || !earlier.is_of_this_boot {
        // A request to start it may still be on its way.
        drop(turn);
        engine.remove(id).await
    } else if earlier.is_running {
        engine.kill(id).await;
        engine.await_stop(id).await.map(drop)
    } else {
        // Its end may not be stored yet.
        let options = &RenameContainerOptions { name: format!("{name}-{}", earlier.run.number) };
        absent_is_none(
            engine
                .call("rename the last container", async |docker| {
                    docker.rename_container(id, options.clone()).await
                })
                .await,
        )
        .map(drop)
    };
    // If it does stay, the start runs out of time.
    if let Err(error) = displaced {
        tracing::debug!("{error}");
        sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

async fn describe(
    context: &TaskContext,
    container: Container,
    found: ContainerInspectResponse,
    started: i64,
) -> Result<ExternalProcess, Error> {
    let networks = found.network_settings.and_then(|settings| settings.networks).into_iter().flatten();
    let address =
        networks.filter_map(|(_, network)| network.ip_address?.parse::<std::net::IpAddr>().ok()).min();
    if context.alloc.group().is_some_and(|group| !group.services.is_empty()) {
        // Without it, a service that needs it says so.
        let _ = HookState::of(context).put(services::CONTAINER_ADDRESS, &address);
    }
    let pid = found.state.and_then(|state| state.pid?.try_into().ok()).unwrap_or(0);
    let is_in_sight = cgroup::of_process(pid).is_some_and(|path| path.contains(&container.id));
    if container.is_running
        && !is_in_sight
        && timeout(NOTICE_TIMEOUT, context.host.docker.engine.await_stop(&container.id)).await.is_err()
    {
        // An Engine that has frozen does not answer this either.
        if context.host.docker.engine.inspect(&container.id).await?.and_then(|found| found.state?.running)
            == Some(true)
        {
            return Err(Error::Unfit("the container cannot be watched: the Engine must share this pid namespace, and give each container a v2 cgroup, as runc does from 1.1".into()));
        }
    }
    let of_image =
        found.config.and_then(|config| config.stop_signal).filter(|_| !context.task.names_kill_signal);
    let signal = |name: String| {
        name.parse()
            .ok()
            .or_else(|| Some(Signal::named(&name).or(Signal::named(&format!("SIG{name}")))?.0.into()))
            .or_else(|| real_time(&name))
    };
    Ok(ExternalProcess {
        started: Started { pid, unix_nanos: started.min(clock::unix_nanos()) },
        proof: container.id,
        stop_signal: of_image.and_then(signal),
    })
}

/// Such as `SIGRTMIN+3`, with which systemd is stopped.
fn real_time(name: &str) -> Option<i32> {
    const SIGRTMIN: i32 = 34;
    Some(SIGRTMIN + i32::from(name.trim_start_matches("SIG").strip_prefix("RTMIN+")?.parse::<u8>().ok()?))
}
