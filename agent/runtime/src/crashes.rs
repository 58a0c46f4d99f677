//! Finds out which job the agent was working on when it crashed or hung, for the next agent.
//!
//! Work on a job runs under [`attribute`]. A panic, an abort or a hang during such work leaves a note that names the
//! job. A kill leaves none, unless the work had been going on for a second, as it has when it runs out of memory.

use std::cell::Cell;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::Thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};
use serde::{Deserialize, Serialize};
use taskward_model::ids::JobKey;
use taskward_model::lifecycle::Alloc;
use taskward_model::time::Wall;
use taskward_supervisor::layout::Layout;
use taskward_sys::On;

use crate::records::{read_record, write_record};

/// Time is counted in ticks of the watchdog's thread, so it does not pass while the whole process is frozen.
const TICK: Duration = Duration::from_millis(250);
const SLOW_TICKS: u32 = 4;
/// This is 20 s, which is less than systemd's watchdog allows.
const HUNG_TICKS: u32 = 80;

/// Stands for one version of a job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subject(u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Crash {
    pub subject: Subject,
    /// When the next agent found the note.
    pub time: Wall,
    pub cause: String,
}

thread_local! {
    /// This thread's subject, or 0.
    static CURRENT: Cell<u64> = const { Cell::new(0) };
    static IS_MAIN: Cell<bool> = const { Cell::new(false) };
}
/// The main thread's subject, and how many it has had.
static MAIN: AtomicU64 = AtomicU64::new(0);
static TURNS: AtomicU64 = AtomicU64::new(0);
static IS_PARKED: AtomicBool = AtomicBool::new(false);
static WATCHDOG: OnceLock<Thread> = OnceLock::new();
static NOTE: OnceLock<File> = OnceLock::new();

impl Subject {
    pub fn new(job: &JobKey, version: u64) -> Self {
        let mut hasher = DefaultHasher::new();
        (job, version).hash(&mut hasher);
        Self(hasher.finish().max(1))
    }

    pub fn of(alloc: &Alloc) -> Self {
        Self::new(&alloc.state.job, alloc.state.version)
    }
}

/// Ends the attribution when it is dropped.
#[must_use]
pub struct Attribution {
    outer: u64,
}

/// Attributes what this thread does from now on to the subject. The result must not be held across an `await`.
pub fn attribute(subject: Subject) -> Attribution {
    let outer = switch_to(subject.0);
    if IS_MAIN.get() && outer == 0 {
        TURNS.fetch_add(1, SeqCst);
        if IS_PARKED.swap(false, SeqCst) {
            WATCHDOG.get().into_iter().for_each(Thread::unpark);
        }
    }
    Attribution { outer }
}

impl Drop for Attribution {
    fn drop(&mut self) {
        switch_to(self.outer);
    }
}

fn switch_to(subject: u64) -> u64 {
    if IS_MAIN.get() {
        MAIN.store(subject, SeqCst);
    }
    CURRENT.replace(subject)
}

/// Attributes each poll of the work to the subject.
pub async fn on_behalf_of<T>(subject: Subject, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    std::future::poll_fn(|context| {
        let _attribution = attribute(subject);
        work.as_mut().poll(context)
    })
    .await
}

/// Starts watching the calling thread, and returns the crashes of this boot's earlier agents.
pub fn watch(layout: &Layout) -> Result<Vec<Crash>> {
    let mut crashes: Vec<Crash> = read_record(&layout.crashes()).unwrap_or_default();
    let note = std::fs::read(layout.crash_note()).unwrap_or_default();
    if let Some((subject, cause)) = note.split_first_chunk() {
        let cause = String::from_utf8_lossy(cause.split(|&byte| byte == 0).next().unwrap_or_default()).into();
        crashes.push(Crash {
            subject: Subject(u64::from_ne_bytes(*subject)),
            time: crate::clock::now().wall,
            cause,
        });
        write_record(&layout.crashes(), &serde_json::to_string(&crashes)?)
            .unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    let _ = NOTE.set(File::create(layout.crash_note()).on("create", layout.crash_note())?);
    IS_MAIN.set(true);

    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        // The message is left out, since it may quote a secret and the cause becomes an event.
        write_note(CURRENT.replace(0), &format!("it panicked at {place}"));
        print(panic);
        std::process::abort();
    }));
    let action = SigAction::new(SigHandler::Handler(on_abort), SaFlags::SA_RESETHAND, SigSet::empty());
    // SAFETY: the handler neither allocates nor locks. It reads plain values and makes system calls.
    unsafe { sigaction(Signal::SIGABRT, &action) }?;
    let thread = std::thread::Builder::new().name("watchdog".into()).spawn(watchdog);
    let _ = WATCHDOG.set(thread.context("start the watchdog's thread")?.thread().clone());
    Ok(crashes)
}

extern "C" fn on_abort(_: libc::c_int) {
    write_note(CURRENT.get(), "it ran out of memory or of stack");
    let _ = raise(Signal::SIGABRT);
}

/// A failure is ignored, since the process is about to end.
fn write_note(subject: u64, cause: &str) {
    if let Some(note) = NOTE.get().filter(|_| subject != 0) {
        let mut offset = 0;
        for part in [&subject.to_ne_bytes()[..], cause.as_bytes(), &[0]] {
            let _ = note.write_all_at(part, offset);
            offset += part.len() as u64;
        }
    }
}

fn watchdog() {
    let mut ticks = 0;
    loop {
        let turns = TURNS.load(SeqCst);
        std::thread::sleep(TICK);
        let subject = MAIN.load(SeqCst);
        if subject != 0 && TURNS.load(SeqCst) == turns {
            ticks += 1;
            if ticks == SLOW_TICKS {
                write_note(subject, "it was killed while it was held up, perhaps for lack of memory");
            } else if ticks == HUNG_TICKS {
                write_note(subject, &format!("it hung for {:?}", TICK * HUNG_TICKS));
                std::process::abort();
            }
            continue;
        }
        if std::mem::take(&mut ticks) >= SLOW_TICKS {
            NOTE.get().into_iter().for_each(|note| _ = note.set_len(0));
        }
        // An idle agent does not wake.
        IS_PARKED.store(true, SeqCst);
        if TURNS.load(SeqCst) == turns {
            std::thread::park();
        }
        IS_PARKED.store(false, SeqCst);
    }
}
