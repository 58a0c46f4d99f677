//! A driver whose daemon starts processes, and remembers how they ended until it is told to forget.

use std::collections::BTreeMap;

use taskward_model::lifecycle::{self, Finish, Outcome, Witness};
use taskward_model::time::Wall;
use taskward_runtime::driver::Boots;
use taskward_runtime::error::StartError;
use taskward_runtime::report::{Report, RunUse};
use taskward_supervisor::protocol::{Exit, ExternalProcess, Started};
use tokio::sync::oneshot;

use super::agent::Work;
use super::machine::RunKey;
use super::sim::{Event, Sim};
use crate::action::ExternalAction;
use crate::message::{Done, Message};

pub const NAME: &str = "external";

/// By boot and run.
#[derive(Default)]
pub struct Driver(pub BTreeMap<(u32, RunKey), Record>);

pub struct Record {
    started: Started,
    pub end: Option<(Exit, Wall)>,
}

impl Driver {
    /// Returns whether the process was one of ours.
    pub fn note_exit(&mut self, boot: u32, run: &RunKey, exit: Exit, time: Wall) -> bool {
        self.0.get_mut(&(boot, run.clone())).map(|record| record.end = Some((exit, time))).is_some()
    }
}

impl Sim {
    pub fn ask_driver(&mut self, run: RunKey, action: ExternalAction) {
        match action {
            ExternalAction::Start { is_wanted } if !self.hangs(run.alloc) => {
                self.work(90, Work::DriverStart { ports: self.ports_of(run.alloc), run, is_wanted });
            }
            ExternalAction::Conclude { finish, boots, .. } => self.work(60, Work::DriverConclude(run, finish, boots)),
            ExternalAction::Hurry => {
                for event in self.queue.values_mut() {
                    if let Event::Work(Work::DriverStart { run: other, is_wanted, .. }) = event {
                        *is_wanted &= *other != run;
                    }
                }
            }
            ExternalAction::Cancel => self.queue.retain(|_, event| {
                !matches!(event, Event::Work(Work::DriverStart { run: other, .. } | Work::DriverConclude(other, ..)) if *other == run)
            }),
            ExternalAction::Release => self.remove_record(self.machine.boot, run),
            ExternalAction::Start { .. } | ExternalAction::Track | ExternalAction::Recover(_) => {}
        }
    }

    /// The agent hears of it a moment later, and may die in between.
    pub fn start_or_find(&mut self, run: RunKey, ports: Vec<u16>, is_wanted: bool) {
        let key = (self.machine.boot, run.clone());
        let mut failure = None;
        if is_wanted && !self.driver.0.contains_key(&key) {
            if self.unlucky() && self.one_in(3) {
                failure = Some(StartError::Driver {
                    message: "it refuses".into(),
                    is_retryable: self.random.bool(),
                });
            } else {
                self.fork(&run, ports);
                self.driver
                    .0
                    .insert(key.clone(), Record { started: self.machine.processes[&run].started, end: None });
                self.exec(&run);
            }
        }
        let process = |record: &Record| ExternalProcess {
            started: record.started,
            proof: Some(String::new()),
            stop_signal: None,
        };
        let result = failure.map_or(Ok(self.driver.0.get(&key).map(process)), Err);
        self.work(20, Work::Done(Done::ExternalStarted(run.id(), result)));
    }

    pub fn conclude(&mut self, run: RunKey, mut finish: Finish, boots: Boots) {
        // It was started after the supervisor had given up on it.
        if finish.process.is_none() {
            self.kill(&run);
        }
        let boot = self.machine.boot;
        let is_meant = |(own, other): &(u32, RunKey)| *other == run && (boots == Boots::Any || *own == boot);
        let record = self.driver.0.iter().rfind(|(key, _)| is_meant(key)).map(|(_, record)| record.end);
        if let Outcome::Exited(lifecycle::Exit::Unknown(_)) = finish.outcome {
            match record {
                None if boots == Boots::This => finish.outcome = Outcome::NeverRan,
                None | Some(None) => {}
                Some(Some((exit, time))) => {
                    finish.time = time;
                    finish.outcome = Outcome::Exited(match exit {
                        Exit::Code(code) => lifecycle::Exit::Code(code, Witness::Driver),
                        Exit::Signal(signal) => lifecycle::Exit::Signal(signal, Witness::Driver),
                        Exit::OutOfMemory => lifecycle::Exit::OutOfMemory(Witness::Driver),
                    });
                }
            }
        }
        self.deliver(Message::Done(Done::ExternalConcluded(run.id(), finish)));
    }

    /// Asks of each record whether it is still needed.
    pub fn sweep_records(&mut self) {
        for (boot, run) in self.driver.0.keys().cloned().collect::<Vec<_>>() {
            let (answer, mut answered) = oneshot::channel();
            let is_of_this_boot = boot == self.machine.boot;
            self.deliver(Message::Report(Report::Found { run: run.id(), is_of_this_boot, answer }));
            if answered.try_recv() == Ok(RunUse::Over) {
                self.remove_record(boot, run);
            }
        }
    }

    fn remove_record(&mut self, boot: u32, run: RunKey) {
        if self.driver.0.remove(&(boot, run.clone())).is_some() && boot == self.machine.boot {
            self.judge_forgetting(&run);
        }
    }
}
