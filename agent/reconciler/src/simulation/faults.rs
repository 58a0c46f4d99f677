//! What users do, and what goes wrong.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::Signal;
use taskward_model::lifecycle::{Bound, Input};
use taskward_model::ports::{Collision, CollisionKind, Endpoint, Party, Protocol};
use taskward_runtime::report::Report;
use taskward_supervisor::protocol::Exit;

use super::agent::ADDRESS;
use super::jobs::{self, STATIC_PORT};
use super::machine::RunKey;
use super::sim::{Event, Sim};
use crate::message::{Change, Command, Message};
use crate::store::Origin;

const JOBS: usize = 3;

impl Sim {
    pub fn inject_fault(&mut self) {
        if !self.has_faults() {
            return;
        }
        match self.random.u8(..100) {
            0..12 => self.kill_task(),
            // A fuse reaches the moments between one action and the next.
            12..24 => self.agent.iter_mut().for_each(|agent| agent.fuse = Some(self.random.u32(..60))),
            24..28 if self.agent.is_some() => self.crash_agent(),
            28..35 => {
                self.trace(format_args!("the supervisor is lost"));
                self.lose_supervisor();
            }
            35..39 => self.reboot(),
            39..42 => self.disk.full_until = self.clock + self.up_to(90),
            42..45 => self.wall_skew += self.random.i64(-86_400..86_400) * 1_000_000_000,
            45..48 => self.any_run().iter().for_each(|run| self.report(run)),
            48..51 if self.servers.is_some() => self.cut_network(),
            48..74 => self.change_job(),
            74..84 => self.restart(),
            _ => self.report_from_hooks(),
        }
        // Often in bursts, so that one fault lands in the wake of another.
        let pause = self.up_to(15) / [1, 1, 30, 300][self.random.usize(..4)];
        self.after(pause, Event::Fault);
    }

    fn any_run(&mut self) -> Option<RunKey> {
        self.random.choice(self.supervisor.runs.keys()).cloned()
    }

    fn any_task(&mut self) -> Option<(AllocId, TaskName)> {
        let live = self.serving()?.allocs().filter(|alloc| !alloc.has_ended());
        let tasks =
            live.flat_map(|alloc| alloc.state.tasks.keys().map(|task| (alloc.state.id, task.clone())));
        let tasks: Vec<_> = tasks.collect();
        self.random.choice(tasks)
    }

    fn kill_task(&mut self) {
        let Some(run) = self.any_run().filter(|run| self.machine.is_running(run)) else { return };
        let exit = [Exit::Code(0), Exit::Signal(11), Exit::OutOfMemory][self.random.usize(..3)];
        self.trace(format_args!("{run:?} dies with {exit:?}"));
        self.exit(&run, exit, true);
    }

    fn reboot(&mut self) {
        self.trace(format_args!("the power is cut"));
        self.queue.clear();
        self.disk.cut_power(&mut self.random);
        self.supervisor.reboot(&mut self.random);
        self.note_reboot();
        let machine = &mut self.machine;
        machine.processes.clear();
        machine.guarded.clear();
        (machine.boot, machine.booted) = (machine.boot + 1, self.clock);
        self.after(Duration::ZERO, Event::StartSupervisor);
        self.crash_agent();
    }

    fn change_job(&mut self) {
        let number = self.random.usize(..JOBS);
        let generated = jobs::generate(number, &mut self.random);
        let key = jobs::read(&generated).key;
        let known = self.serving().and_then(|reconciler| reconciler.job_state(&key).ok());
        let source = match (known.map(|job| Arc::clone(&job.entry.record.source)), self.random.u8(..4)) {
            (Some(_), 0) => None,
            (Some(source), 1) => Some(jobs::rescaled(&source, &mut self.random)),
            _ => Some(generated),
        };
        self.trace(format_args!("job{number} is {}", if source.is_some() { "submitted" } else { "stopped" }));
        if self.servers.is_some() {
            self.change_on_servers(number, source);
        } else if self.serving().is_some() {
            let (name, is_stop) = (key.id.0.clone(), source.is_none());
            let submit =
                |source| Change::Submit(Box::new(jobs::read(&source)), Arc::new(source), Origin::Submitted);
            let answer = self.command(Command::ChangeJob(source.map_or(Change::Stop(key), submit)));
            if let Some(agent) = &mut self.agent {
                agent.unanswered.push((name, is_stop, answer));
            }
        }
    }

    fn restart(&mut self) {
        let Some((id, task)) = self.any_task() else { return };
        let task = self.random.bool().then_some(task);
        self.note_restart(id, task.as_ref());
        self.command(Command::Restart(id, task));
    }

    fn report_from_hooks(&mut self) {
        let Some((id, task)) = self.any_task() else { return };
        let (address, protocol) = (SocketAddr::new(ADDRESS, STATIC_PORT), Protocol::Tcp);
        let held = Collision {
            kind: CollisionKind::Held,
            protocol,
            address,
            holder: Party::default(),
            contender: None,
        };
        let input = match self.random.u8(..4) {
            0 => Input::LogTrouble(task, "the disk is full".into()),
            1 => Input::Collision(Some(task), held),
            2 => Input::Bound(
                task,
                Bound { protocol, endpoint: Endpoint { address, dual_stack: false }, pid: None },
            ),
            _ => Input::Signal(Some(task), Signal(1)),
        };
        // Whatever is due goes first, so that it is not blamed on the report.
        self.deliver(Message::Report(Report::Input(id, Input::Tick)));
        self.deliver(Message::Report(Report::Input(id, input)));
    }
}
