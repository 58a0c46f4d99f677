//! Starts the container of a reserved run, or finds the one that an earlier agent started.
//!
//! Every step first checks what exists, so the whole sequence can be repeated after a failure at any point.

use std::time::Duration;

use bollard::models::{ContainerInspectResponse, ContainerStateStatusEnum};
use bollard::query_parameters::RenameContainerOptions;
use taskward_model::job::Signal;
use taskward_runtime::netns::{self, TASK_ADDRESS};
use taskward_supervisor::protocol::{ExternalProcess, Started};
use taskward_sys::{cgroup, clock};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use crate::engine::{Container, Engine, absent_is_none, started_at};
use crate::{DockerTask, Error, anchor, attach, body, engine, entrypoint, monitor, settings};

/// How long the Engine may take to notice that a container which we cannot find has ended.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a start waits for the last run's container to be removed, before it renames that instead.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(5);

/// The container's name, in Nomad's format, since jobs and scripts refer to it.
fn name(context: &DockerTask) -> String {
    let task = context.name.0.replace(|c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c), "_");
    // Replacing characters must not give two tasks of a group the same name.
    let tag = if task == context.name.0 {
        String::new()
    } else {
        format!("-{}", taskward_runtime::naming::tag(&context.alloc, &context.name).member)
    };
    let lead = if task.starts_with(|c: char| c.is_ascii_alphanumeric()) { "" } else { "task" };
    format!("{lead}{task}{tag}-{}", context.alloc.state.id)
}

/// While `wanted` is false, no container is started.
pub async fn start_or_find(
    context: &DockerTask,
    wanted: watch::Receiver<bool>,
) -> taskward_runtime::error::Result<Option<ExternalProcess>> {
    let (engine, name) = (&context.docker.engine, name(context));
    // Wait for the previous container's output, so that it comes first and that container is not removed unread.
    monitor::await_reattached(&context.docker, &context.id().task).await;
    let wait_until = Instant::now() + REMOVAL_TIMEOUT;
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
            container.ok_or_else(|| Error::Fatal(format!("a container that is not ours is named {name}")))?;
        match (started_at(&found), state.error.filter(|error| !error.is_empty())) {
            _ if container.run != context.id() || !container.is_of_this_boot => {
                displace(engine, &container, &found, &name, Instant::now() < wait_until).await?
            }
            (Some(unix_nanos), _) => return Ok(Some(describe(context, container, found, unix_nanos).await?)),
            (None, Some(error)) => {
                return Err(Error::Retryable(format!("start the container: {error}")).into());
            }
            (None, None) if !*wanted.borrow() => return Ok(None),
            (None, None) => {
                let has_terminal = found.config.and_then(|config| config.tty) == Some(true);
                if attach::before_start(context, &container.id, has_terminal).await? {
                    engine.start(&container.id).await.transpose()?;
                }
            }
        }
    }
}

async fn create(context: &DockerTask, name: &str) -> taskward_runtime::error::Result<()> {
    let config = crate::config(&context.task)?;
    let engine = &context.docker.engine;
    let nests = engine.uses_cgroupfs().await? && context.host.controllers.has_one_path(&context.host.tree);
    let (own_context, config) = (context.clone(), config.clone());
    let make = move || -> taskward_runtime::error::Result<_> {
        let address = netns::address(&own_context.host.layout, own_context.alloc.state.id);
        let (settings, variables) = settings(&own_context, &config, address)?;
        Ok((body::make(&own_context, &settings, address, nests)?, settings, variables))
    };
    let (mut body, settings, variables) = spawn_blocking(make).await??;
    entrypoint::set_command(context, &settings, variables, &mut body.json).await?;
    if let Some(hostname) = &body.anchor {
        body.json["HostConfig"]["NetworkMode"] =
            format!("container:{}", anchor::start(context, hostname).await?).into();
    }
    while engine.inspect(name).await?.is_none() {
        match engine.create(name, &body.json).await {
            // The name belongs to a container that is still being created or removed, and cannot be inspected.
            Some(Err(error)) if error.is(409) => sleep(Duration::from_millis(50)).await,
            Some(created) => return Ok(created.map(drop)?),
            None => {}
        }
    }
    Ok(())
}

/// Frees the name that an earlier run's container holds, and makes sure that container is stopped.
async fn displace(
    engine: &Engine,
    earlier: &Container,
    found: &ContainerInspectResponse,
    name: &str,
    may_wait: bool,
) -> Result<(), Error> {
    let id = &earlier.id;
    let lock = engine.container_lock(id).try_lock_owned().ok();
    // An earlier agent's request may be removing it.
    let is_going = lock.is_none()
        || found.state.as_ref().is_some_and(|state| state.status == Some(ContainerStateStatusEnum::REMOVING));
    if is_going && may_wait {
        sleep(Duration::from_millis(20)).await;
        return Ok(());
    }
    let displaced = if started_at(found).is_none() || !earlier.is_of_this_boot {
        // A request to start it may still be on its way.
        drop(lock);
        engine.remove(id).await
    } else if earlier.is_running {
        engine.kill(id).await;
        engine.await_stop(id).await.map(drop)
    } else {
        // Rename it instead of removing it, since its exit may not be stored yet.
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
    // The caller retries. If the old container never goes away, the start times out.
    if let Err(error) = displaced {
        tracing::debug!("{error}");
        sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

async fn describe(
    context: &DockerTask,
    container: Container,
    found: ContainerInspectResponse,
    started: i64,
) -> Result<ExternalProcess, Error> {
    let networks = found.network_settings.and_then(|settings| settings.networks).into_iter().flatten();
    let address =
        networks.filter_map(|(_, network)| network.ip_address?.parse::<std::net::IpAddr>().ok()).min();
    if context.alloc.group().is_some_and(|group| !group.services.is_empty()) {
        // If this fails, a service that needs the address reports that it is missing.
        let _ = context.hook_state().put(TASK_ADDRESS, &address);
    }
    let pid = found.state.and_then(|state| engine::pid(state.pid));
    let is_in_sight = pid.and_then(cgroup::of_process).is_some_and(|path| path.contains(&container.id));
    if container.is_running
        && !is_in_sight
        && timeout(NOTICE_TIMEOUT, context.docker.engine.await_stop(&container.id)).await.is_err()
    {
        // An Engine that has frozen does not answer this either.
        if context.docker.engine.inspect(&container.id).await?.and_then(|found| found.state?.running)
            == Some(true)
        {
            return Err(Error::Fatal("the container cannot be watched: the Engine must share this pid namespace, and give each container a v2 cgroup, as runc does from 1.1".into()));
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
        proof: Some(container.id),
        stop_signal: of_image.and_then(signal),
    })
}

/// Parses a real-time signal such as `SIGRTMIN+3`, which is used to stop systemd.
fn real_time(name: &str) -> Option<i32> {
    const SIGRTMIN: i32 = 34;
    Some(SIGRTMIN + i32::from(name.trim_start_matches("SIG").strip_prefix("RTMIN+")?.parse::<u8>().ok()?))
}
