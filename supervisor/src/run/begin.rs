//! How a run gets its main process: as our child, as the child of a sandbox's init, or from a driver.

use std::path::{Path, PathBuf};
use std::time::Duration;

use taskward_sys::process::Pidfd;
use taskward_sys::{cgroup, clock};

use super::{Context, Phase, Run};
use crate::exit;
use crate::protocol::{End, ExternalProcess, Launch, Limits, LogSpec, Outcome, RunId, Started, Tag};
use crate::record::{ExternalCgroup, Main, Record, RelayState};
use crate::spawn::{self, Destination, Gate, Progress, Streams};

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    System(#[from] taskward_sys::Error),
    #[error(transparent)]
    Slot(#[from] taskward_ebpf::Error),
}

type Result<T> = std::result::Result<T, Error>;

impl Run {
    /// Starts a run. If that fails, the result is a run that has already ended.
    pub fn start(id: RunId, launch: &Launch, context: &mut Context) -> Self {
        let record = Record { tag: launch.tag, logs: launch.logs.clone(), ..Record::default() };
        Self::begin(id, record, context, |run, context| run.launch(launch, context))
    }

    pub fn reserve(
        id: RunId,
        tag: Tag,
        limits: &Limits,
        logs: Option<LogSpec>,
        context: &mut Context,
    ) -> Self {
        Self::begin(id, Record { tag, logs, reserved: true, ..Record::default() }, context, |run, context| {
            run.make_room(limits, context)?;
            if let Some(spec) = &run.record.logs {
                context.logs.open(&run.id.task, spec, None)?;
            }
            run.record.write(&run.cgroup)?;
            Ok(Phase::Reserved)
        })
    }

    fn begin(
        id: RunId,
        record: Record,
        context: &mut Context,
        open: impl FnOnce(&mut Self, &mut Context) -> Result<Phase>,
    ) -> Self {
        let cgroup = context.tree.child(&id.cgroup());
        let mut run = Self { id, cgroup, cgroup_id: None, record, phase: Phase::Ended, init: None };
        match open(&mut run, context) {
            Ok(phase) => run.phase = phase,
            // Up to here only the machine's own limits can be at fault.
            Err(error) => run.record.end = Some(exit::now(Outcome::Hindered(error.to_string()))),
        }
        run
    }

    /// Returns the files through which a process joins the v1 cgroups.
    fn make_room(&mut self, limits: &Limits, context: &mut Context) -> Result<Vec<PathBuf>> {
        let group = context.tree.child(self.id.task.group.as_str());
        group.ensure()?;
        self.cgroup.create_new()?;
        let cgroup_id = *self.cgroup_id.insert(self.cgroup.id()?);
        if let Some(slots) = &mut context.slots {
            slots.reserve(cgroup_id, self.record.tag.into())?;
        }
        self.reserve_causes(context);
        Ok(context.controllers.limit(&group, &self.cgroup, limits)?)
    }

    fn launch(&mut self, launch: &Launch, context: &mut Context) -> Result<Phase> {
        let twins = self.make_room(&launch.limits, context)?;
        let pipes = match &launch.logs {
            Some(spec) => context.logs.open(
                &self.id.task,
                spec,
                Some(launch.user.as_ref().map_or(0, |user| user.uid)),
            )?,
            None => [Path::new("/dev/null").into(), Path::new("/dev/null").into()],
        };

        let place = Destination { cgroup: &self.cgroup, twins: &twins, beside: None };
        let child = spawn::fork(launch, Streams::Outputs([&pipes[0], &pipes[1]]), place)?;
        if launch.sandbox.is_none() {
            return Ok(self.admit(child.pid, child.pidfd, child.gate, context));
        }
        self.init = Some(child.pid);
        Ok(Phase::Forking { init: child.pidfd, gate: child.gate })
    }

    pub(super) fn await_fork(&mut self, init: Pidfd, gate: Gate, context: &mut Context) -> Phase {
        let outcome = match gate.progress() {
            Progress::Pending => return Phase::Forking { init, gate },
            // The init never reaps the task, so the pid cannot be reused while the init lives.
            Progress::Forked(pid) => match Pidfd::open(pid) {
                Ok(Some(main)) if !init.wait_for_exit(Duration::ZERO) => {
                    return self.admit(pid, main, gate, context);
                }
                Err(error) => Outcome::Hindered(error.to_string()),
                Ok(_) => Outcome::Hindered("its init was killed".into()),
            },
            Progress::Passed => Outcome::Hindered("its init was killed".into()),
            Progress::Failed(cause, errno) => exit::start_failure(cause, errno),
        };
        self.finish(exit::now(outcome), context)
    }

    /// Opens the gate, once the exit of the process behind it cannot be lost.
    fn admit(&mut self, pid: u32, main: Pidfd, gate: Gate, context: &mut Context) -> Phase {
        self.name_main(Started { pid: Some(pid), unix_nanos: clock::unix_nanos() }, context);
        let armed = self.arm(context).map_err(Error::from);
        if let Err(error) = armed.and_then(|()| Ok(self.record.write(&self.cgroup)?)) {
            // Closing the gate makes the child exit.
            return Phase::Failing { main, outcome: Outcome::Hindered(error.to_string()) };
        }
        gate.open();
        Phase::Launching { main, gate }
    }

    fn name_main(&mut self, started: Started, context: &Context) {
        self.record.main =
            Some(Main { started, pid_namespace: context.pid_namespace, forked_by: clock::since_boot() });
    }

    /// Attaches an external process. If it is already gone its exit is unknown, and only its driver can tell it.
    pub fn attach(&mut self, process: &ExternalProcess, context: &mut Context) {
        let Phase::Reserved = self.phase else { return };
        let Some(proof) = &process.proof else {
            self.name_main(process.started, context);
            return self.save(context);
        };
        // Open the pidfd first: if the pid is in the right cgroup afterwards, the pidfd refers to the right process.
        let main = process.started.pid.and_then(|pid| context.tolerate(Pidfd::open(pid))?);
        let external_cgroup = process.started.pid.and_then(cgroup::of_process).and_then(|path| {
            let end = path.find(proof)? + proof.len();
            let end = path[end..].find('/').map_or(path.len(), |rest| end + rest);
            let cgroup = context.controllers.root().child(&path[..end]);
            Some(ExternalCgroup {
                id: cgroup.id().ok()?,
                path: cgroup.path().into(),
                stop_signal: process.stop_signal,
            })
        });
        self.name_main(process.started, context);
        let Some((main, external_cgroup)) = main.zip(external_cgroup) else {
            let outcome = Outcome::Unknown("it ended before it could be watched".into());
            return self.phase = self.finish(End { outcome, ..self.evidence(None, context).end() }, context);
        };
        (self.phase, self.record.external_cgroup) = (Phase::Running { main }, Some(external_cgroup));
        if self.record.relay == RelayState::Complete {
            // The Engine hung up on a container that is still running.
            self.record.relay = RelayState::Begun;
        }
        let armed = self.arm(context);
        context.tolerate(armed);
        if let Some(signal) = self.record.owed_signal.take() {
            self.ask_to_stop(signal, context);
        }
        self.save(context);
    }

    pub fn abandon(&mut self, outcome: Outcome, context: &mut Context) {
        if let Phase::Reserved = self.phase {
            self.phase = self.finish(exit::now(outcome), context);
        }
    }
}
