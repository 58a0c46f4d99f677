//! Carries out each kind of action.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::OptionFuture;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{Answers, Questions};
use taskward_runtime::blocking::{BUILDING, CLEANING, INVESTIGATING, NAMING, aside};
use taskward_runtime::context::TaskContext;
use taskward_runtime::crashes::{Subject, attribute, on_behalf_of};
use taskward_runtime::report::Report;
use taskward_runtime::{account, allocdir, kept_output, naming};
use taskward_supervisor::main_cgroup;
use taskward_supervisor::protocol::{Request, RunId};
use taskward_sys::cgroup::Cgroup;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use super::{Executor, Finished};
use crate::action::{Action, ExternalAction};
use crate::message::{Done, Message};
use crate::ports::{Scope, explain_bind};
use crate::store::unstored;

impl Executor {
    /// Results that are known immediately are added to `answers`.
    pub(super) fn perform(&mut self, action: Action, answers: &mut VecDeque<Message>) {
        match action {
            Action::Supervisor(mut request) => {
                if let Request::Stop { run, signal, timeout } = &mut request
                    && self.stop_indirectly(run, *signal, *timeout)
                {
                    *signal = 0;
                }
                // A supervisor that is this far behind is disconnected, and the next one gets the whole state.
                self.supervisor.take_if(|queue| queue.try_send(request).is_err());
            }
            // The channel has room, as no batch is in flight. If the store's thread has ended, its reply channel shows
            // it.
            Action::Store(batch) => _ = self.batches.try_send(batch),
            Action::NoteUnstored(changes) => unstored::write(&self.host.layout, &changes)
                .unwrap_or_else(|error| tracing::warn!("{error:#}")),

            Action::BuildDirectory(id, sticky) => self.build_directory(id, sticky),
            Action::PrepareRun(run) => self.prepare_run(run),
            Action::CancelPreparation(run) => _ = self.preparations.remove(&run),
            Action::Signal(run, signal) => self.signal(&run, signal),
            Action::Kill(run) => {
                let cgroup = self.cgroup(&run);
                self.spawn_unawaited(aside(move || {
                    main_cgroup(&cgroup).iter().chain([&cgroup]).try_for_each(Cgroup::kill)
                }));
            }
            Action::External(run, action) => self.ask_driver(run, action),

            Action::UpdateHooks(id) => {
                let inputs = self
                    .state
                    .borrow()
                    .alloc(id)
                    .map(|alloc| {
                        let _attribution = attribute(Subject::of(alloc));
                        self.hooks.update(alloc)
                    })
                    .unwrap_or_default();
                answers.extend(inputs.into_iter().map(|input| Message::Report(Report::Input(id, input))));
            }
            Action::RunScript(id, task, script) => self
                .state
                .borrow()
                .alloc(id)
                .map(|alloc| self.hooks.run_script(alloc, &task, script))
                .unwrap_or_default(),
            Action::ForgetIdentities(id) => self.hooks.forget_identities(id),
            Action::Release(id) => {
                let hooks = Arc::clone(&self.hooks);
                self.spawn(async move {
                    hooks.release(id).await;
                    Done::Released(id)
                });
            }
            Action::DropSecrets(id) => {
                let (allocs, tasks) = (self.host.layout.allocs(), self.task_names(id));
                self.spawn_unawaited(CLEANING.run(move || allocdir::drop_secrets(&allocs, id, &tasks)));
            }

            Action::GuardPort(number, holders) => {
                if let Some(Err(error)) = self.guard.as_mut().map(|guard| guard.set(number, &holders)) {
                    tracing::error!("port {number} is not guarded: {error}");
                }
            }
            Action::GuardOnly(numbers) => {
                if let Some(Err(error)) =
                    self.guard.as_mut().map(|guard| guard.sweep(|number| numbers.contains(&number)))
                {
                    tracing::error!("{error}");
                }
            }
            Action::ReadBinds => {
                let (binds, has_overflowed) =
                    self.guard.as_mut().map(|guard| guard.drain()).unwrap_or_default();
                answers.push_back(Message::Done(Done::BindsRead { binds, has_overflowed }));
            }
            Action::Scan(scope) => self.scan(scope),
            Action::Investigate(run, questions) => self.investigate(run, questions),
            Action::ConfineCpus(runs, shared) => self.confine_cpus(&runs, shared),

            Action::MeasureDisk => {
                let allocs = self.host.layout.allocs();
                self.work
                    .spawn_blocking(move || Finished::Done(Done::DiskMeasured(allocdir::usage(&allocs))));
            }
            Action::MeasureAfter(growth) => self.disk.headroom.store(growth, Ordering::Relaxed),
            Action::ReadChild { parent, source, launch } => {
                let node = self.host.node();
                self.work.spawn_blocking(move || {
                    let done = Done::child_read(parent, &source, launch);
                    if let Done::ChildRead(_, child, _) = &done {
                        child.precompute(&node.facts, launch);
                    }
                    Finished::Done(done)
                });
            }
            Action::Collect(id) => self.collect(id),
            Action::RemoveKeptOutput(id) => {
                let layout = self.host.layout.clone();
                self.spawn_unawaited(CLEANING.run(move || kept_output::remove(&layout, id)));
            }
        }
    }

    fn spawn(&mut self, work: impl Future<Output = Done> + Send + 'static) {
        self.work.spawn(async { Finished::Done(work.await) });
    }

    /// Dropping the sender cancels the work.
    fn spawn_cancellable(
        &mut self,
        work: impl Future<Output = Done> + Send + 'static,
    ) -> oneshot::Sender<()> {
        let (cancel, cancelled) = oneshot::channel();
        self.work.spawn(async {
            tokio::select! {
                biased;
                _ = cancelled => Finished::Nothing,
                done = work => Finished::Done(done),
            }
        });
        cancel
    }

    /// Spawns work that nothing waits for. A failure is only logged.
    pub(super) fn spawn_unawaited(
        &mut self,
        work: impl Future<Output = anyhow::Result<taskward_sys::Result<()>>> + Send + 'static,
    ) {
        self.work.spawn(async {
            if let Err(error) = work.await.and_then(|done| Ok(done?)) {
                tracing::warn!("{error}");
            }
            Finished::Nothing
        });
    }

    pub(super) fn cgroup(&self, run: &RunId) -> Cgroup {
        self.host.tree.child(&run.cgroup())
    }

    pub(super) fn context(&self, run: &RunId) -> Option<TaskContext> {
        let (id, task) = naming::parse_task(&run.task)?;
        self.drivers.context(self.state.borrow().alloc(id)?, &task, run.number)
    }

    fn task_names(&self, id: AllocId) -> Vec<TaskName> {
        self.state
            .borrow()
            .alloc(id)
            .into_iter()
            .flat_map(|alloc| alloc.state.tasks.keys().cloned())
            .collect()
    }

    fn build_directory(&mut self, id: AllocId, sticky: Vec<AllocId>) {
        let Some(alloc) = self.state.borrow().alloc(id).cloned() else { return };
        let (allocs, drivers) = (self.host.layout.allocs(), self.drivers.clone());
        let size = alloc.group().map_or(u64::MAX, |group| u64::from(group.disk_mb) << 20);
        // What a sticky disk brings along is no growth, so it has to be measured.
        self.disk.headroom.fetch_min(if sticky.is_empty() { size } else { 0 }, Ordering::Relaxed);
        let build = move || {
            let _attribution = attribute(Subject::of(&alloc));
            Ok(allocdir::build(&allocs, &alloc, &sticky, |task| drivers.capabilities(task))?)
        };
        self.spawn(async move {
            Done::DirectoryBuilt(id, BUILDING.run(build).await.flatten().map_err(|error| error.to_string()))
        });
    }

    fn prepare_run(&mut self, run: RunId) {
        let (Some(context), hooks) = (self.context(&run), Arc::clone(&self.hooks)) else { return };
        let subject = Subject::of(&context.alloc);
        let prepare = async move { Done::RunPrepared(context.id(), hooks.prepare(&context).await) };
        let cancel = self.spawn_cancellable(on_behalf_of(subject, prepare));
        self.preparations.insert(run, cancel);
    }

    fn ask_driver(&mut self, run: RunId, action: ExternalAction) {
        let Some(context) = self.context(&run) else { return };
        let driver = match (self.drivers.of(&context.task), &action) {
            (Ok(driver), _) => Arc::clone(driver),
            // The driver's plugin has been taken out of the configuration.
            (Err(error), ExternalAction::Start { .. }) => {
                return self.spawn(async { Done::ExternalStarted(run, Err(error)) });
            }
            (Err(_), ExternalAction::Conclude { finish, .. }) => {
                return self.spawn(std::future::ready(Done::ExternalConcluded(run, finish.clone())));
            }
            (Err(_), _) => return,
        };
        let subject = Subject::of(&context.alloc);
        let _attribution = attribute(subject);
        match action {
            ExternalAction::Start { is_wanted } => {
                let (wanted, wishes) = watch::channel(is_wanted);
                let start =
                    async move { Done::ExternalStarted(context.id(), driver.start(&context, wishes).await) };
                let cancel = self.spawn_cancellable(on_behalf_of(subject, start));
                self.external.insert(run, (cancel, wanted));
            }
            ExternalAction::Conclude { finish, boots, is_wanted } => {
                let ((wanted, wishes), own) = (watch::channel(is_wanted), run.clone());
                let cancel = self.spawn_cancellable(on_behalf_of(subject, async move {
                    let finish = driver.conclude(&own, finish, boots, wishes).await;
                    Done::ExternalConcluded(own, finish)
                }));
                self.external.insert(run, (cancel, wanted));
            }
            ExternalAction::Hurry => {
                _ = self.external.get(&run).map(|(_, wanted)| wanted.send_replace(false))
            }
            ExternalAction::Cancel => _ = self.external.remove(&run),
            ExternalAction::Track => driver.track(&run),
            ExternalAction::Recover(detachment) => driver.recover(&context, detachment),
            ExternalAction::Release => driver.release_run(&run),
        }
    }

    fn scan(&mut self, scope: Scope) {
        let Some(mut scanner) = self.scanner.take() else { return };
        self.work.spawn_blocking(move || {
            let sockets = scanner.scan(&scope).map_err(|error| error.to_string());
            Finished::Scan(Box::new(scanner), Done::Scanned(sockets))
        });
    }

    fn investigate(&mut self, run: RunId, Questions { uid, bind }: Questions) {
        /// The user database may be on the network, and a restart waits for this.
        const NAME_TIMEOUT: Duration = Duration::from_millis(250);
        let Some(context) = self.context(&run) else { return };
        let user = OptionFuture::from(
            uid.map(|uid| timeout(NAME_TIMEOUT, NAMING.run(move || account::user_name(uid)))),
        );
        let bind =
            OptionFuture::from(bind.map(|bind| INVESTIGATING.run(move || explain_bind(&context, &bind))));
        self.spawn(async move {
            let (user, bind) = tokio::join!(user, bind);
            let (user, (bind, holder)) =
                (user.and_then(|name| name.ok()?.ok()?), bind.and_then(Result::ok).unwrap_or_default());
            Done::Investigated(run, Answers { user, bind }, holder)
        });
    }

    fn confine_cpus(&mut self, runs: &[RunId], shared: String) {
        let (host, cgroups): (_, Vec<Cgroup>) =
            (Arc::clone(&self.host), runs.iter().map(|run| self.cgroup(run)).collect());
        self.work.spawn_blocking(move || {
            // A run that has no process yet is confined again when it starts.
            let own =
                cgroups.iter().filter_map(main_cgroup).map(|run| host.controllers.confine(&run, &shared));
            for error in own.chain([host.controllers.confine_common(&shared)]).filter_map(Result::err) {
                tracing::warn!("a task may run on another's cores: {error}");
            }
            Finished::Done(Done::CpusConfined)
        });
    }

    /// Each collection has its own thread, so that one that hangs blocks nothing else.
    fn collect(&mut self, id: AllocId) {
        let (layout, tasks) = (self.host.layout.clone(), self.task_names(id));
        let collect = move || {
            let remove = || allocdir::remove(&layout.allocs(), id, &tasks);
            Ok(kept_output::keep_across(&layout, id, &tasks, remove)?)
        };
        self.spawn(async move {
            Done::Collected(id, aside(collect).await.flatten().map_err(|error| error.to_string()))
        });
    }
}
