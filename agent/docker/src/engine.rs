//! Calls to the Engine, and its health.
//!
//! No call has a deadline of its own, and one that cannot reach the Engine is repeated. A call that
//! was given up on might still take effect, so only whoever waits may decide to give up.

use std::collections::HashMap;
use std::error::Error as _;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use bollard::BollardRequest;
use bollard::errors::Error as CallError;
use bollard::models::{
    ContainerInspectResponse, ContainerState, ContainerStateStatusEnum, ContainerSummary,
    ContainerSummaryStateEnum, SystemInfoCgroupDriverEnum,
};
use bollard::query_parameters::{CreateContainerOptions, ListContainersOptions, RemoveContainerOptions};
use futures_util::StreamExt;
use serde_json::Value;
use taskward_model::job::docker::Pairs;
use taskward_model::time::Span;
use taskward_runtime::driver::Boots;
use taskward_supervisor::protocol::{RunId, TaskId};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::Error;

const RETRY: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// How often the Engine is probed while something depends on it. The next constant applies at other times.
const BUSY_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_INTERVAL: Duration = Duration::from_mins(1);

/// The labels that identify our containers. They persist in the Engine, so they must not change.
const INSTANCE: &str = "taskward.v1.instance";
const BOOT: &str = "taskward.v1.boot";
const ALLOC: &str = "taskward.v1.alloc";
const TASK: &str = "taskward.v1.task";
const RUN: &str = "taskward.v1.run";
const ANCHOR: &str = "taskward.v1.anchor";

#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Unknown,
    /// Holds the Engine's version.
    Up(String),
    Down(String),
}

pub struct Engine {
    pub socket: PathBuf,
    instance: String,
    boot_id: String,
    health: watch::Sender<Health>,
    /// The version of the API that we and the Engine have agreed on, once it has answered.
    api_version: Mutex<Option<ApiVersion>>,
    /// Each clone of this is held by something that currently depends on the Engine.
    interested: Arc<()>,
    interest_began: Notify,
    locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// The last answer of [`Engine::uses_cgroupfs`], and when it was asked for.
    cgroupfs: tokio::sync::Mutex<Option<(Instant, bool)>>,
}

/// A container that this Taskward instance created.
#[derive(Clone, Debug)]
pub struct Container {
    pub id: String,
    pub run: RunId,
    pub is_anchor: bool,
    pub is_running: bool,
    /// Needed because run numbers may be reused after a power cut.
    pub is_of_this_boot: bool,
}

type ApiVersion = (usize, usize);

/// The version of the API that is nearest to ours among those that the Engine speaks.
fn negotiate(oldest: Option<&str>, newest: Option<&str>) -> Option<ApiVersion> {
    let read = |text: &str| {
        text.split_once('.').and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()))
    };
    let ours = (bollard::API_DEFAULT_VERSION.major_version, bollard::API_DEFAULT_VERSION.minor_version);
    Some(ours.max(oldest.and_then(read).unwrap_or(ours)).min(read(newest?)?))
}

pub fn socket(config: &taskward_config::Docker) -> PathBuf {
    let from_environment = || Some(std::env::var("DOCKER_HOST").ok()?.strip_prefix("unix://")?.into());
    config.socket.clone().or_else(from_environment).unwrap_or_else(|| "/var/run/docker.sock".into())
}

/// The innermost cause, which is the only informative one.
pub fn cause(error: &CallError) -> String {
    std::iter::successors(error.source(), |&cause| cause.source())
        .last()
        .map_or_else(|| error.to_string(), ToString::to_string)
}

/// Converts an error that the Engine answered with. Returns `None` if the Engine did not answer.
pub fn refusal(operation: impl ToString, error: CallError) -> Option<Error> {
    let (status, message) = match error {
        CallError::DockerResponseServerError { status_code, message } => (status_code, message),
        CallError::DockerStreamError { error } => (500, error),
        CallError::JsonDataError { .. } | CallError::JsonSerdeError { .. } => {
            (500, format!("its answer cannot be read: {error}"))
        }
        _ => return None,
    };
    Some(Error::Refused { operation: operation.to_string(), status, message: message.trim().into() })
}

impl Engine {
    pub fn new(socket: PathBuf, instance: String, boot_id: String) -> Self {
        Self {
            socket,
            instance,
            boot_id,
            health: watch::Sender::new(Health::Unknown),
            api_version: Mutex::default(),
            interested: Arc::default(),
            interest_began: Notify::new(),
            locks: Mutex::default(),
            cgroupfs: Default::default(),
        }
    }

    pub fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    pub fn changes(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// While the returned value is held, the Engine's health is probed frequently.
    pub fn interest(&self) -> Arc<()> {
        if Arc::strong_count(&self.interested) == 1 {
            self.interest_began.notify_one();
        }
        Arc::clone(&self.interested)
    }

    fn unversioned_client(&self) -> Result<bollard::Docker, CallError> {
        const A_YEAR: u64 = 365 * 86_400;
        bollard::Docker::connect_with_unix(
            &self.socket.to_string_lossy(),
            A_YEAR,
            bollard::API_DEFAULT_VERSION,
        )
    }

    pub fn client(&self) -> Result<bollard::Docker, CallError> {
        Ok(self.amending(self.unversioned_client()?, |request| request))
    }

    /// Makes the client change each request. It also names the API's version, which the library leaves out, so that a
    /// newer Engine keeps the meanings that we know.
    pub fn amending(
        &self,
        client: bollard::Docker,
        amend: impl Fn(BollardRequest) -> BollardRequest + Send + Sync + 'static,
    ) -> bollard::Docker {
        let version = *self.api_version.lock().unwrap_or_else(PoisonError::into_inner);
        client.with_request_modifier(move |mut request| {
            let mut parts = request.uri().clone().into_parts();
            if let Some(((major, minor), path)) = version.zip(parts.path_and_query.as_ref()) {
                parts.path_and_query = format!("/v{major}.{minor}{path}").parse().ok();
                parts.try_into().into_iter().for_each(|uri| *request.uri_mut() = uri);
            }
            amend(request)
        })
    }

    pub async fn probe(&self) -> Health {
        let at = self.socket.display();
        match timeout(PROBE_TIMEOUT, async { self.unversioned_client()?.version().await }).await {
            Ok(Ok(found)) => {
                let agreed = negotiate(found.min_api_version.as_deref(), found.api_version.as_deref());
                *self.api_version.lock().unwrap_or_else(PoisonError::into_inner) = agreed;
                Health::Up(found.version.unwrap_or_default())
            }
            Ok(Err(CallError::SocketNotFoundError(_))) => Health::Down(format!("there is no socket at {at}")),
            Ok(Err(error)) => Health::Down(format!("{at} cannot be used: {}", cause(&error))),
            Err(_) => Health::Down(format!("{at} does not answer within {}", Span(PROBE_TIMEOUT))),
        }
    }

    pub async fn monitor(&self) -> ! {
        loop {
            let health = self.probe().await;
            self.health.send_if_modified(|known| std::mem::replace(known, health.clone()) != health);
            let interval =
                if Arc::strong_count(&self.interested) > 1 { BUSY_INTERVAL } else { IDLE_INTERVAL };
            let _ = timeout(interval, self.interest_began.notified()).await;
        }
    }

    /// Repeats the call until the Engine answers, so it must be one that may be repeated.
    pub async fn call<T, F>(&self, operation: &str, call: impl Fn(bollard::Docker) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, CallError>>,
    {
        loop {
            if let Some(answer) = self.try_once(operation, &call).await {
                return answer;
            }
        }
    }

    /// Returns `None`, after a pause, if the Engine did not answer. The call may still have taken effect.
    pub async fn try_once<T, F>(
        &self,
        operation: &str,
        call: impl FnOnce(bollard::Docker) -> F,
    ) -> Option<Result<T, Error>>
    where
        F: Future<Output = Result<T, CallError>>,
    {
        let answer = match async { call(self.client()?).await }.await {
            Ok(value) => Some(Ok(value)),
            Err(error) => refusal(operation, error).map(Err),
        };
        if answer.is_none() {
            sleep(RETRY).await;
        }
        answer
    }

    /// Whether the Engine makes cgroups itself, and not through systemd. It runs several programs to answer, so
    /// containers that start together share the answer.
    pub async fn uses_cgroupfs(&self) -> Result<bool, Error> {
        /// An Engine cannot be restarted with other settings as quickly as this.
        const FRESH: Duration = Duration::from_millis(250);
        let (wanted, mut known) = (Instant::now(), self.cgroupfs.lock().await);
        if let Some((_, answer)) = known.filter(|(asked, _)| *asked + FRESH >= wanted) {
            return Ok(answer);
        }
        let asked = Instant::now();
        let info = self.call("ask for the Engine's settings", async |docker| docker.info().await).await?;
        Ok(known.insert((asked, info.cgroup_driver == Some(SystemInfoCgroupDriverEnum::CGROUPFS))).1)
    }

    pub fn labels(&self, run: &RunId, is_anchor: bool) -> Pairs {
        let labels = [
            (INSTANCE, self.instance.clone()),
            (BOOT, self.boot_id.clone()),
            (ALLOC, run.task.group.to_string()),
            (TASK, run.task.name.to_string()),
            (RUN, run.number.to_string()),
            (ANCHOR, is_anchor.to_string()),
        ];
        labels.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    /// `None` if these are not the labels of a container of ours.
    pub fn recognise(
        &self,
        id: Option<String>,
        labels: Option<&HashMap<String, String>>,
        is_running: bool,
    ) -> Option<Container> {
        let label = |name| labels?.get(name).cloned();
        let task = TaskId { group: label(ALLOC)?.try_into().ok()?, name: label(TASK)?.try_into().ok()? };
        let container = Container {
            // The id is validated because it becomes part of a request.
            id: id.filter(|id| id.chars().all(|digit| digit.is_ascii_hexdigit()))?,
            run: RunId { task, number: label(RUN)?.parse().ok()? },
            is_anchor: label(ANCHOR)? == "true",
            is_running,
            is_of_this_boot: label(BOOT)? == self.boot_id,
        };
        (label(INSTANCE)? == self.instance).then_some(container)
    }

    /// Lists the containers of one task or of all tasks, in the order of their runs.
    pub async fn containers(&self, task: Option<&TaskId>) -> Result<Vec<Container>, Error> {
        let of_task = task
            .into_iter()
            .flat_map(|task| [format!("{ALLOC}={}", task.group), format!("{TASK}={}", task.name)]);
        let labels = of_task.chain([format!("{INSTANCE}={}", self.instance)]).collect();
        let options = &ListContainersOptions {
            all: true,
            filters: Some([("label".into(), labels)].into()),
            ..Default::default()
        };
        let listed = self
            .call("list the containers", async |docker| docker.list_containers(Some(options.clone())).await)
            .await?;
        let ours = |summary: ContainerSummary| {
            let is_running = matches!(
                summary.state,
                Some(ContainerSummaryStateEnum::RUNNING | ContainerSummaryStateEnum::PAUSED)
            );
            self.recognise(summary.id, summary.labels.as_ref(), is_running)
        };
        let mut containers: Vec<Container> = listed.into_iter().filter_map(ours).collect();
        containers.sort_by_key(|container| container.run.number);
        Ok(containers)
    }

    /// The container of a run, if it has one.
    pub async fn container_of(&self, run: &RunId, boots: Boots) -> Result<Option<Container>, Error> {
        let mut containers = self.containers(Some(&run.task)).await?;
        containers
            .retain(|it| it.run == *run && !it.is_anchor && (it.is_of_this_boot || boots == Boots::Any));
        Ok(containers.into_iter().max_by_key(|container| container.is_of_this_boot))
    }

    /// Inspects a container by name or id. Returns `None` if there is none.
    pub async fn inspect(&self, container: &str) -> Result<Option<ContainerInspectResponse>, Error> {
        absent_is_none(
            self.call("inspect the container", async |docker| {
                docker.inspect_container(container, None).await
            })
            .await,
        )
    }

    /// Waits until the container is not running. Returns `None` if it is gone.
    pub async fn await_stop(&self, id: &str) -> Result<Option<ContainerState>, Error> {
        loop {
            match self.inspect(id).await?.and_then(|container| container.state) {
                Some(state) if state.running == Some(true) => {}
                other => return Ok(other),
            }
            // The client reports any nonzero exit code as an error. Ignore that, since the next inspection has the
            // details.
            let wait = async |docker: bollard::Docker| match docker.wait_container(id, None).next().await {
                Some(Err(CallError::DockerContainerWaitError { .. })) | None => Ok(()),
                Some(answer) => answer.map(drop),
            };
            self.try_once("wait for the container", wait).await.map(absent_is_none).transpose()?;
        }
    }

    /// The body is sent as it is, because the typed one lacks fields that older Engines need.
    pub async fn create(&self, name: &str, body: &Value) -> Option<Result<String, Error>> {
        let bytes = axum::body::Bytes::from(body.to_string());
        let create = async |docker: bollard::Docker| {
            let docker =
                self.amending(docker, move |request| request.map(|_| bollard::body_full(bytes.clone())));
            let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
            Ok(docker.create_container(Some(options), Default::default()).await?.id)
        };
        self.try_once("create the container", create).await
    }

    /// A lock to hold while removing or renaming a container. If the two overlap, Engine 20.10 fails the removal, or
    /// lists a nameless container that cannot be removed until it restarts.
    pub fn container_lock(&self, id: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.locks.lock().unwrap_or_else(PoisonError::into_inner);
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(id.to_owned(), Arc::downgrade(&lock));
        lock
    }

    /// Removes the container and its anonymous volumes, even if it is running.
    pub async fn remove(&self, id: &str) -> Result<(), Error> {
        let _lock = self.container_lock(id).lock_owned().await;
        let options = &RemoveContainerOptions { force: true, v: true, link: false };
        absent_is_none(
            self.call("remove the container", async |docker| {
                docker.remove_container(id, Some(options.clone())).await
            })
            .await,
        )
        .map(drop)
    }

    /// Returns whether the container is gone. A failure is logged, and left to a later sweep.
    pub async fn try_remove(&self, container: &Container) -> bool {
        match self.remove(&container.id).await {
            Ok(()) => return true,
            // Another removal is under way, which may yet fail.
            Err(error) if error.is(409) => {}
            Err(error) => tracing::warn!(run = container.run.cgroup(), "{error}; it will be tried again"),
        }
        false
    }

    /// `None` if the Engine did not answer.
    pub async fn start(&self, id: &str) -> Option<Result<(), Error>> {
        self.try_once("start the container", async |docker| docker.start_container(id, None).await).await
    }

    /// Kills a container. It is not an error if it has already stopped.
    pub async fn kill(&self, id: &str) {
        let _ = self.call("kill the container", async |docker| docker.kill_container(id, None).await).await;
    }
}

pub fn absent_is_none<T>(answer: Result<T, Error>) -> Result<Option<T>, Error> {
    match answer {
        Err(error) if error.is(404) => Ok(None),
        other => other.map(Some),
    }
}

/// When the container started, or `None` if it never ran.
pub fn started_at(container: &ContainerInspectResponse) -> Option<i64> {
    let state =
        container.state.as_ref().filter(|state| state.status != Some(ContainerStateStatusEnum::CREATED))?;
    unix_nanos(state.started_at.as_deref())
}

/// The Engine gives the year 1 for what has not happened.
pub fn unix_nanos(time: Option<&str>) -> Option<i64> {
    time?.parse::<jiff::Timestamp>().ok()?.as_nanosecond().try_into().ok()
}

/// The Engine gives 0 for a process that is not running.
pub fn pid(given: Option<i64>) -> Option<u32> {
    given?.try_into().ok().filter(|&pid| pid > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_is_ours_unless_the_engine_is_too_old_or_too_new_for_it() {
        let ours = bollard::API_DEFAULT_VERSION;
        assert_eq!(negotiate(Some("1.12"), Some("1.41")), Some((1, 41)));
        assert_eq!(negotiate(Some("1.24"), Some("1.100")), Some((ours.major_version, ours.minor_version)));
        assert_eq!(negotiate(Some("1.99"), Some("1.100")), Some((1, 99)));
    }
}
