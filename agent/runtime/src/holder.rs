//! Keeps a holder running, and gives it the sockets that carry containers' output.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use taskward_supervisor::holder::{Connection, Key, Message};
use taskward_supervisor::logs::{Attachment, Label};
use taskward_sys::lock::{self, Holder};
use taskward_sys::process::Pidfd;
use tokio::io::Interest;
use tokio::time::{sleep, timeout};

use crate::blocking::{aside, register};
use crate::host::{Host, Starter, own_command};

/// How long a holder may take to start or to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const ATTEMPTS: usize = 3;

/// Returns once a holder is running or has failed to start. From then on, a holder that dies is replaced.
pub async fn start(host: &Arc<Host>) {
    let (mut connection, host) = (connect(host).await, Arc::clone(host));
    tokio::spawn(async move {
        let mut has_warned = false;
        loop {
            match connection {
                // The holder sends us nothing, so this waits until it dies.
                Ok(connection) => (_, has_warned) = (receive(&connection).await, false),
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::error!("{error:#}");
                    }
                    sleep(Duration::from_secs(1)).await;
                }
            }
            connection = connect(&host).await;
        }
    });
}

/// Gives the sockets to the holder, so that they outlive the agent. The holder passes them on to the supervisor.
pub async fn keep(host: &Host, attachment: Attachment, sockets: &[OwnedFd]) -> Result<()> {
    let key = Key { name: format!("sockets/{}", attachment.run.cgroup()), serial: fastrand::u64(..) };
    let message = Message::Keep { key, label: serde_json::to_string(&Label::Sockets(attachment))? };
    for _ in 0..ATTEMPTS {
        let ask = async {
            let connection = connect(host).await?;
            connection.send(&message, sockets)?;
            receive(&connection).await
        };
        match timeout(ANSWER_TIMEOUT, ask).await {
            Ok(Ok(Message::Kept)) => return Ok(()),
            Ok(_) => {}
            // Kill an unresponsive holder. The supervisor gives the next one all the descriptors again.
            Err(_) => {
                let path = host.layout.holder_lock();
                aside(move || lock::kill_holder(&path, ANSWER_TIMEOUT)).await??;
            }
        }
    }
    bail!("the holder does not answer; {}", remedy(host))
}

async fn connect(host: &Host) -> Result<Connection> {
    let reach = async {
        let mut child: Option<Pidfd> = None;
        loop {
            if let Ok(connection) = Connection::open(&host.layout.holder_socket()) {
                return Ok(connection);
            }
            if host.starter == Starter::Agent && lock::holder(&host.layout.holder_lock())? == Holder::Nobody {
                match &child {
                    Some(child) => ensure!(!child.wait_for_exit(Duration::ZERO), "it exited"),
                    None => {
                        let mut command = own_command(&host.layout, "holder", &host.layout.holder_errors())?;
                        child = Some(
                            Pidfd::open(aside(move || command.spawn()).await??.id())?.context("it exited")?,
                        );
                    }
                }
            }
            sleep(Duration::from_millis(if host.starter == Starter::Agent { 2 } else { 25 })).await;
        }
    };
    let reached = timeout(ANSWER_TIMEOUT, reach).await.context("it does not listen").flatten();
    reached.with_context(|| format!("there is no holder to keep the output of tasks ({})", remedy(host)))
}

async fn receive(connection: &Connection) -> Result<Message> {
    let readiness = register(connection.as_fd().try_clone_to_owned()?, Interest::READABLE)?;
    Ok(readiness.async_io(Interest::READABLE, |_| connection.receive()).await?.0)
}

fn remedy(host: &Host) -> String {
    match host.starter {
        Starter::Agent => format!("see {}", host.layout.holder_errors().display()),
        Starter::Systemd => "see `systemctl status taskward-holder`".into(),
    }
}
