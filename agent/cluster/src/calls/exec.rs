//! `nomad alloc exec`, as a server passes it on.

use futures_util::{sink, stream};
use taskward_model::ids::{AllocId, TaskName};
use taskward_nomad::{Receiver, Sender};
use taskward_operations::exec_frames::terminal;
use taskward_runtime::exec::wire::Request;

use super::{Call, Error, Result};

impl Call {
    pub(super) async fn exec(
        &self,
        id: AllocId,
        TaskName(task): TaskName,
        input: &mut Receiver,
        output: &mut Sender,
    ) -> Result<()> {
        let (member, it) = (&self.member, &self.arguments);
        if member.host.config.cluster().is_some_and(|cluster| cluster.disable_remote_exec) {
            return Err(Error::Denied);
        }
        let action = Some(it.action.clone()).filter(|name| !name.is_empty());
        tracing::info!(
            alloc = id.short(),
            task,
            command = it.cmd.first(),
            action,
            "a user of the cluster runs a command"
        );

        let request = Request { task, command: it.cmd.clone(), action, terminal: terminal(it.tty) };
        let inputs = stream::unfold(input, |input| async move { Some((input.receive().await.ok()?, input)) });
        let output = sink::unfold(output, |output, frame: String| async move {
            output.payload(frame.into()).await?;
            Ok(output)
        });
        Ok(member.operations.exec_in_frames(id, request, inputs, output).await?)
    }
}
