//! The calls that servers or our own HTTP port pass on for a user. Each starts by checking that user's rights.

mod agent;
mod exec;

mod tail;

use std::sync::Arc;

use taskward_config::acl::Access;
use taskward_config::acl::Capability::{self, *};
use taskward_hooks::clients::ServerRpc;
use taskward_model::ids::AllocId;
use taskward_model::job::service::Provider;
use taskward_model::lifecycle::Alloc;
use taskward_nomad::codec::Raw;
use taskward_nomad::messages::calls::{Answer, Arguments};
use taskward_nomad::{Incoming, Opened, Receiver, Sender};
use taskward_operations::usage::MOMENT;
use taskward_operations::{Error as OperationError, host_usage, one_task, read_disk};
use taskward_runtime::capabilities::Isolation;
use tokio::time::timeout;

use crate::Member;
use crate::acl::{DENIED, Rights};
use crate::session::TIMEOUT;

/// Servers pass the error on as the reason for closing a WebSocket, and lose one that is longer.
const MAX_EXEC_ERROR_BYTES: usize = 123;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{DENIED}")]
    Denied,
    /// Servers recognise this error by the first two words of its message.
    #[error("Unknown allocation {0:?}")]
    UnknownAlloc(String),
    #[error("the collection of allocation {0} is stuck: {1}")]
    Stuck(AllocId, String),
    #[error(transparent)]
    Operation(#[from] OperationError),
    #[error(transparent)]
    Wire(#[from] taskward_nomad::Error),
    #[error("{0:#}")]
    Other(#[from] anyhow::Error),
}

type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn unsupported(what: impl ToString) -> Self {
        OperationError::Unsupported(what.to_string()).into()
    }

    fn http_status(&self) -> u16 {
        match self {
            Self::Denied => 403,
            Self::Other(error) if error.downcast_ref().is_some_and(taskward_nomad::Error::is_denial) => 403,
            Self::UnknownAlloc(_) => 404,
            Self::Operation(error) => error.http_status(),
            Self::Stuck(..) | Self::Wire(_) | Self::Other(_) => 500,
        }
    }
}

struct Call {
    member: Arc<Member>,
    rights: Rights,
    arguments: Arguments,
}

/// Serves one stream. An error ends only that stream, not the session. `acls` is where the user's token is checked, if
/// it has to be.
pub async fn serve(member: Arc<Member>, acls: Option<ServerRpc>, opened: Opened) {
    match timeout(TIMEOUT, opened.accept()).await {
        Ok(Ok(Incoming::Call { method, arguments, reply })) => {
            let answer = async {
                match method.split_once('.') {
                    // These two come from the servers themselves, which have checked the user's rights and pass on no token.
                    Some(("HostVolume", verb)) => Ok(Answer::Volume(
                        member.volumes.serve(&member.host, verb, arguments.decode()?).await?,
                    )),
                    Some(("CSI", verb)) => {
                        Ok(Answer::Other(member.operations.hooks.csi.serve(verb, arguments.decode()?).await?))
                    }
                    _ => Call::new(member, acls, &arguments).await?.answer(&method).await,
                }
            };
            let _ = reply.send(answer.await.map_err(|error| error.to_string())).await;
        }
        Ok(Ok(Incoming::Stream { method, arguments, mut input, mut output })) => {
            let streamed = async {
                Call::new(member, acls, &arguments).await?.stream(&method, &mut input, &mut output).await
            };
            if let Err(error) = streamed.await {
                let text = error.to_string();
                let limit = if method == "Allocations.Exec" { MAX_EXEC_ERROR_BYTES } else { text.len() };
                let _ = output.fail(error.http_status(), &text[..text.floor_char_boundary(limit)]).await;
            }
            output.close().await;
        }
        // Servers open streams ahead of need, and close them unused.
        Ok(Err(taskward_nomad::Error::Closed | taskward_nomad::Error::Io(_))) | Err(_) => {}
        Ok(Err(error)) => tracing::warn!("dropping a server's call: {error}"),
    }
}

impl Call {
    async fn new(member: Arc<Member>, acls: Option<ServerRpc>, arguments: &Raw) -> Result<Self> {
        let arguments: Arguments = arguments.decode()?;
        let rights = match acls {
            Some(rpc) => Rights::of(&rpc, &arguments.auth_token).await?,
            None => Rights::All,
        };
        Ok(Self { member, rights, arguments })
    }

    async fn answer(self, method: &str) -> Result<Answer> {
        let (member, it) = (Arc::clone(&self.member), &self.arguments);
        let operations = &self.member.operations;
        match method {
            "Allocations.Restart" => {
                operations.restart(self.id(&[AllocLifecycle])?, &it.task, it.all_tasks).await?
            }
            "Allocations.Signal" => {
                operations.signal(self.id(&[AllocLifecycle])?, &it.task, &it.signal).await?
            }
            "Allocations.Stats" => {
                return Ok(Answer::Stats(operations.usage(self.id(&[ReadJob])?, &it.task).await?));
            }
            "Allocations.Checks" => {
                return Ok(Answer::Results(operations.checks(self.id(&[ReadJob])?, Some(Provider::Nomad))?));
            }
            "Allocations.GarbageCollect" => self.collect(Some(self.id(&[SubmitJob, CollectAlloc])?)).await?,
            "Allocations.GarbageCollectAll" => {
                self.node(Access::Write)?;
                self.collect(None).await?;
            }
            "ClientStats.Stats" => {
                self.node(Access::Read)?;
                return Ok(Answer::HostStats(host_usage::measure(&member.host, MOMENT).await?));
            }
            "FileSystem.Stat" => {
                return Ok(Answer::Info(operations.stat(self.id(&[ReadFs])?, &it.path).await?));
            }
            "FileSystem.List" => {
                return Ok(Answer::Files(operations.list(self.id(&[ReadFs])?, &it.path).await?));
            }
            "Agent.Self" => return Ok(Answer::Other(self.describe_agent()?)),
            "Agent.Servers" => return Ok(Answer::Other(self.known_servers()?)),
            "Agent.Host" => return Ok(Answer::Other(self.describe_host().await?)),
            "Agent.Profile" => return Err(Error::unsupported("Go's profiles")),
            "NodeMeta.Read" => {
                self.node(Access::Read)?;
                return Ok(Answer::Meta(read_disk(move || Ok(member.meta.read(&member.host))).await?));
            }
            "NodeMeta.Apply" => {
                self.node(Access::Write)?;
                let apply = move || Ok(member.meta.apply(&member.host, self.arguments.meta)?);
                return Ok(Answer::Meta(read_disk(apply).await?));
            }
            _ => return Err(Error::unsupported(format!("the call {method}"))),
        }
        Ok(Answer::Nothing {})
    }

    async fn stream(self, method: &str, input: &mut Receiver, output: &mut Sender) -> Result<()> {
        let (operations, it, options) = (&self.member.operations, &self.arguments, self.tail_options());
        let tail = match method {
            "FileSystem.Logs" => {
                operations.tail_log(self.id(&[ReadLogs, ReadFs])?, &it.task, &it.log_type, options).await?
            }
            "FileSystem.Stream" => {
                let limit = u64::try_from(it.limit).ok().filter(|&limit| limit > 0);
                operations.tail_file(self.id(&[ReadFs])?, &it.path, limit, options).await?
            }
            "Agent.Monitor" => return self.monitor(input, output).await,
            "Allocations.Exec" => {
                let alloc = self.alloc(&[AllocExec])?;
                let name = one_task(&alloc, &it.task)?;
                if !it.job_id.is_empty() && it.job_id != alloc.state.job.id.0 {
                    return Err(OperationError::Invalid(format!(
                        "the allocation is not one of the job {:?}",
                        it.job_id
                    ))
                    .into());
                }
                // A command in a task without isolation runs on the node itself, so it needs `alloc-node-exec`.
                if alloc
                    .task(&name)
                    .is_none_or(|task| operations.drivers.capabilities(task).isolation == Isolation::None)
                {
                    self.alloc(&[AllocNodeExec])?;
                }
                return self.exec(alloc.state.id, name, input, output).await;
            }
            _ => return Err(Error::unsupported(format!("the call {method}"))),
        };
        tokio::select! {
            result = self.send_tail(tail, output) => result,
            () = input.closed() => Ok(()),
        }
    }

    fn node(&self, access: Access) -> Result<()> {
        self.rights.allow_node(access).then_some(()).ok_or(Error::Denied)
    }

    /// Every call gets its allocation here. Rights are checked in the allocation's namespace, whatever the caller
    /// claims.
    fn alloc(&self, any_of: &[Capability]) -> Result<Alloc> {
        let unknown = || Error::UnknownAlloc(self.arguments.alloc_id.clone());
        let id: AllocId = self.arguments.alloc_id.parse().map_err(|_| unknown())?;
        let alloc = self.member.operations.alloc(id).map_err(|_| unknown())?;
        let is_allowed =
            any_of.iter().any(|&capability| self.rights.allow(&alloc.state.job.namespace, capability));
        is_allowed.then_some(alloc).ok_or(Error::Denied)
    }

    fn id(&self, any_of: &[Capability]) -> Result<AllocId> {
        Ok(self.alloc(any_of)?.state.id)
    }

    async fn collect(&self, only: Option<AllocId>) -> Result<()> {
        const NOT_COLLECTED: &str = "the allocation is live, needed by its successor, or already collected";
        let mut report = self.member.operations.collect(only).await?;
        match report.stuck.pop_first() {
            Some((id, cause)) => Err(Error::Stuck(id, cause)),
            None if only.is_some() && report.collected.is_empty() => {
                Err(OperationError::Invalid(NOT_COLLECTED.into()).into())
            }
            None => Ok(()),
        }
    }
}
