//! The calls that servers pass on for a user. Each starts by checking that user's rights.

mod exec;
mod files;
mod stats;
mod tail;

use std::sync::Arc;

use anyhow::Context;
use taskward_config::acl::Access;
use taskward_config::acl::Capability::{self, *};
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::DriverName;
use taskward_model::job::{Hook, Signal};
use taskward_model::lifecycle::Alloc;
use taskward_nomad::messages::calls::{Answer, Arguments};
use taskward_nomad::{Incoming, Opened, Receiver, Sender};
use tokio::time::timeout;

use super::Member;
use super::acl::{DENIED, Rights};
use super::session::{Session, TIMEOUT};
use crate::blocking::READING;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{DENIED}")]
    Denied,
    /// Servers know it by its first two words.
    #[error("Unknown allocation {0:?}")]
    UnknownAlloc(String),
    #[error("the allocation has no task {0:?}")]
    UnknownTask(String),
    #[error("Taskward does not support {0}")]
    Unsupported(String),
    #[error("{0}")]
    Invalid(String),
    #[error("the node's disk has not answered within {TIMEOUT:?}")]
    Stalled,
    #[error("the collection of allocation {0} is stuck: {1}")]
    Stuck(AllocId, String),
    #[error(transparent)]
    Refused(#[from] crate::reconciler::CommandError),
    #[error(transparent)]
    Exec(#[from] crate::exec::Error),
    #[error(transparent)]
    System(#[from] taskward_sys::Error),
    #[error(transparent)]
    Wire(#[from] taskward_nomad::Error),
    #[error("{0:#}")]
    Other(#[from] anyhow::Error),
}

type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn http_status(&self) -> u16 {
        match self {
            Self::Denied => 403,
            Self::UnknownAlloc(_) => 404,
            Self::System(error) if error.is(rustix::io::Errno::NOENT) => 404,
            Self::UnknownTask(_) | Self::Unsupported(_) | Self::Invalid(_) | Self::Refused(_) => 400,
            Self::Stalled
            | Self::Stuck(..)
            | Self::Exec(_)
            | Self::System(_)
            | Self::Wire(_)
            | Self::Other(_) => 500,
        }
    }
}

struct Call {
    member: Arc<Member>,
    rights: Rights,
    arguments: Arguments,
}

/// A stream that breaks ends only itself.
pub async fn serve(session: Session, opened: Opened) {
    match timeout(TIMEOUT, opened.accept()).await {
        Ok(Ok(Incoming::Call { method, arguments, reply })) => {
            let answer = async { Call::new(&session, arguments).await?.answer(&method).await };
            let _ = reply.send(answer.await.map_err(|error| error.to_string())).await;
        }
        Ok(Ok(Incoming::Stream { method, arguments, mut input, mut output })) => {
            let streamed = async {
                Call::new(&session, arguments).await?.stream(&method, &mut input, &mut output).await
            };
            if let Err(error) = streamed.await {
                let _ = output.fail(error.http_status(), &error.to_string()).await;
            }
            output.close().await;
        }
        // Servers open streams ahead of need, and close them unused.
        Ok(Err(taskward_nomad::Error::Closed | taskward_nomad::Error::Io(_))) | Err(_) => {}
        Ok(Err(error)) => tracing::warn!("dropping a server's call: {error}"),
    }
}

impl Call {
    async fn new(session: &Session, arguments: Arguments) -> Result<Self> {
        let rights = Rights::of(session, &arguments.auth_token).await?;
        Ok(Self { member: Arc::clone(&session.member), rights, arguments })
    }

    async fn answer(self, method: &str) -> Result<Answer> {
        let (member, path) = (Arc::clone(&self.member), self.arguments.path.clone());
        match method {
            "Allocations.Restart" => self.restart(self.alloc(&[AllocLifecycle]).await?).await?,
            "Allocations.Signal" => self.signal(self.alloc(&[AllocLifecycle]).await?).await?,
            "Allocations.Stats" => {
                let alloc = self.alloc(&[ReadJob]).await?;
                return Ok(Answer::Stats(crate::usage::of(&member.host, &alloc, self.task(&alloc)?).await?));
            }
            "Allocations.Checks" => {
                let id = self.alloc(&[ReadJob]).await?.state.id;
                return Ok(Answer::Results(member.ask(move |reconciler| reconciler.check_results(id)).await));
            }
            "Allocations.GarbageCollect" => {
                let id = self.alloc(&[SubmitJob, CollectAlloc]).await?.state.id;
                if self.collect(move |other| other == id).await? == 0 {
                    return Err(Error::Invalid(
                        "the allocation is live, needed by its successor, or already collected".into(),
                    ));
                }
            }
            "Allocations.GarbageCollectAll" => {
                self.node(Access::Write)?;
                self.collect(|_| true).await?;
            }
            "ClientStats.Stats" => {
                self.node(Access::Read)?;
                return stats::host(&member.host).await.map(Answer::HostStats);
            }
            "FileSystem.Stat" => {
                let place = self.place(self.alloc(&[ReadFs]).await?.state.id, &path)?;
                return blocking(move || place.stat()).await.map(Answer::Info);
            }
            "FileSystem.List" => {
                let place = self.place(self.alloc(&[ReadFs]).await?.state.id, &path)?;
                return blocking(move || place.list()).await.map(Answer::Files);
            }
            "NodeMeta.Read" => {
                self.node(Access::Read)?;
                return blocking(move || Ok(member.meta.read(&member.host))).await.map(Answer::Meta);
            }
            "NodeMeta.Apply" => {
                self.node(Access::Write)?;
                return blocking(move || Ok(member.meta.apply(&member.host, self.arguments.meta)?))
                    .await
                    .map(Answer::Meta);
            }
            _ => return Err(Error::Unsupported(format!("the call {method}"))),
        }
        Ok(Answer::Nothing {})
    }

    async fn stream(self, method: &str, input: &mut Receiver, output: &mut Sender) -> Result<()> {
        let source = match method {
            "FileSystem.Logs" => self.log(&self.alloc(&[ReadLogs, ReadFs]).await?)?,
            "FileSystem.Stream" => self.file(self.alloc(&[ReadFs]).await?.state.id).await?,
            "Allocations.Exec" => {
                let alloc = self.alloc(&[AllocExec]).await?;
                // A raw_exec task has no isolation, so a command beside it is a command on the node.
                if alloc
                    .task(&self.one_task(&alloc)?)
                    .is_none_or(|task| task.driver.name() == DriverName::RawExec)
                {
                    self.alloc(&[AllocNodeExec]).await?;
                }
                return self.exec(&alloc, input, output).await;
            }
            _ => return Err(Error::Unsupported(format!("the call {method}"))),
        };
        tokio::select! {
            result = self.tail(source, output) => result,
            () = input.closed() => Ok(()),
        }
    }

    fn node(&self, access: Access) -> Result<()> {
        self.rights.allow_node(access).then_some(()).ok_or(Error::Denied)
    }

    /// The only way to the allocation. The namespace is its own, whatever the caller says.
    async fn alloc(&self, any_of: &[Capability]) -> Result<Alloc> {
        let unknown = || Error::UnknownAlloc(self.arguments.alloc_id.clone());
        let id: AllocId = self.arguments.alloc_id.parse().map_err(|_| unknown())?;
        let alloc =
            self.member.ask(move |reconciler| reconciler.alloc(id).cloned()).await.ok_or_else(unknown)?;
        let is_allowed =
            any_of.iter().any(|&capability| self.rights.allow(&alloc.state.job.namespace, capability));
        is_allowed.then_some(alloc).ok_or(Error::Denied)
    }

    /// `None` is every task.
    fn task(&self, alloc: &Alloc) -> Result<Option<TaskName>> {
        match TaskName(self.arguments.task.clone()) {
            name if name.0.is_empty() => Ok(None),
            name if alloc.state.tasks.contains_key(&name) => Ok(Some(name)),
            name => Err(Error::UnknownTask(name.0)),
        }
    }

    fn one_task(&self, alloc: &Alloc) -> Result<TaskName> {
        self.task(alloc)?.ok_or_else(|| Error::Invalid("no task is named".into()))
    }

    /// Returns how many there were.
    async fn collect(&self, wanted: impl Fn(AllocId) -> bool + Send + 'static) -> Result<usize> {
        let mut report = self.member.reconciler.collect(wanted).await.context("the agent is ending")?;
        match report.stuck.pop_first() {
            Some((id, cause)) => Err(Error::Stuck(id, cause)),
            None => Ok(report.collected.len()),
        }
    }

    async fn restart(&self, alloc: Alloc) -> Result<()> {
        let is_finished = |(name, task): (_, &taskward_model::lifecycle::TaskState)| {
            task.is_dead() && alloc.task(name).is_some_and(|task| task.hook != Hook::Poststop)
        };
        if self.arguments.all_tasks && alloc.state.tasks.iter().any(is_finished) {
            return Err(Error::Unsupported(
                "running finished tasks again with -all-tasks; use `nomad alloc stop`".into(),
            ));
        }
        let task = self.task(&alloc)?;
        self.member.ask(move |reconciler| reconciler.restart(alloc.state.id, task)).await?.await;
        Ok(())
    }

    async fn signal(&self, alloc: Alloc) -> Result<()> {
        let signal = match &*self.arguments.signal {
            "" => Signal::KILL,
            name => Signal::named(name)
                .ok_or_else(|| Error::Invalid(format!("{name:?} is not a signal like \"SIGHUP\"")))?,
        };
        let task = self.task(&alloc)?;
        Ok(self.member.ask(move |reconciler| reconciler.signal(alloc.state.id, task, signal)).await?)
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    timeout(TIMEOUT, READING.run(work)).await.ok().and_then(|done| done.ok()).ok_or(Error::Stalled)?
}
