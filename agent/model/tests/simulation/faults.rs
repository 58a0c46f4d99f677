//! What users do, and what goes wrong, until the storm is over.

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::Signal;
use taskward_model::lifecycle::{Bound, Collection, Exit, Input, Witness};
use taskward_model::ports::{CollisionKind, Endpoint, Protocol};

use crate::jobs::{self, STATIC_PORT};
use crate::machine::RunId;
use crate::ports::collision;
use crate::sim::{Event, Sim};

const JOBS: usize = 3;

impl Sim {
    pub fn strike(&mut self) {
        if !self.is_stormy() {
            return;
        }
        match self.random.u8(..100) {
            0..12 => self.kill_task(),
            // A fuse reaches the moments between one effect and the next.
            12..24 => self.agent.fuse = Some(self.random.u32(..40)),
            24..28 if self.agent.exists() => self.crash_agent(),
            28..35 => {
                self.trace(format_args!("the supervisor is lost"));
                self.lose_supervisor();
            }
            35..39 => self.reboot(),
            39..42 => self.disk.full_until = self.clock + self.up_to(90),
            42..45 => self.wall_skew += self.random.i64(-86_400..86_400) * 1_000_000_000,
            45..48 => self.any_run().iter().for_each(|run| self.report(run)),
            roll if self.agent.is_serving() => {
                match roll {
                    ..74 => self.change_job(),
                    74..84 => self.restart(),
                    _ => self.side_work(),
                }
                self.finish_turn();
            }
            _ => {}
        }
        // Often in bursts, so that one fault lands in the wake of another.
        let pause = self.up_to(15) / [1, 1, 30, 300][self.random.usize(..4)];
        self.after(pause, Event::Fault);
    }

    fn any_run(&mut self) -> Option<RunId> {
        self.random.choice(self.machine.runs.keys()).cloned()
    }

    fn any_task(&mut self) -> Option<(AllocId, TaskName)> {
        let live = self.agent.allocs.values().map(|entry| &entry.alloc).filter(|alloc| !alloc.has_ended());
        let tasks =
            live.flat_map(|alloc| alloc.state.tasks.keys().map(|task| (alloc.state.id, task.clone())));
        self.random.choice(tasks.collect::<Vec<_>>())
    }

    fn kill_task(&mut self) {
        let Some(run) = self.any_run().filter(|run| self.machine.runs[run].is_alive()) else { return };
        let exits = [
            Exit::Code(0, Witness::Slot),
            Exit::Signal(11, Witness::Pidfd),
            Exit::OutOfMemory(Witness::Slot),
        ];
        let exit = exits[self.random.usize(..3)].clone();
        self.trace(format_args!("{run:?} dies with {exit:?}"));
        self.exit(&run, exit, true);
    }

    fn reboot(&mut self) {
        self.trace(format_args!("the power is cut"));
        self.note_reboot();
        self.queue.clear();
        self.disk.cut_power(&mut self.random);
        let machine = &mut self.machine;
        machine.runs.clear();
        (machine.boot, machine.booted, machine.supervised) = (machine.boot + 1, self.clock, true);
        self.crash_agent();
    }

    fn change_job(&mut self) {
        let number = self.random.usize(..JOBS);
        let change = match (self.agent.jobs.get(&number), self.random.u8(..4)) {
            (Some(_), 0) => None,
            (Some(record), 1) => Some(jobs::rescaled(&record.current().job, &mut self.random)),
            _ => Some(jobs::generate(number, &mut self.random)),
        };
        self.trace(format_args!("job{number} is {}", if change.is_some() { "submitted" } else { "stopped" }));
        self.agent.store.changes.push((number, change));
    }

    fn restart(&mut self) {
        let Some((id, task)) = self.any_task() else { return };
        let task = self.random.bool().then_some(task);
        self.note_restart(id, task.as_ref());
        self.step(id, Input::Restart(task));
    }

    fn side_work(&mut self) {
        let Some((id, task)) = self.any_task() else { return };
        let held = collision(CollisionKind::Held, STATIC_PORT);
        let endpoint = Endpoint { address: held.address, dual_stack: false };
        let input = match self.random.u8(..5) {
            0 => Input::LogTrouble(task, "the disk is full".into()),
            1 => Input::Collision(Some(task), held),
            2 => Input::Bound(task, Bound { protocol: Protocol::Tcp, endpoint, pid: None }),
            3 => Input::Signal(Some(task), Signal(1)),
            _ => Input::Collected(Collection::Stuck("the disk hangs".into())),
        };
        // Whatever is due goes first, so that it is not blamed on the side work.
        self.step(id, Input::Tick);
        self.step(id, input);
    }
}
