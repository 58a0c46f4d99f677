//! The task of the chaos scenario. It writes its own start and end in a ledger, a line for each:
//! `ALLOC WHO start JOB VERSION`, `ALLOC WHO printed CHUNKS`, `ALLOC WHO heard`, `ALLOC WHO end CODE SIGNAL` or
//! `ALLOC WHO problem TEXT`. `WHO` is its
//! pid as it sees it, and the tick at which it started.
//!
//! Its arguments are the ledger's directory, the job's version, its lifetime in milliseconds, and any of
//! `stubborn` (it ignores SIGTERM) and `daemon` (it leaves a child behind). SIGINT ends it early.

mod output;

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::process::{self, Command};
use std::sync::Mutex;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, raise};
use nix::unistd::Pid;

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [directory, version, lifetime, habits @ ..] = &args[..] else {
        // With no arguments it is the child that is left behind.
        loop {
            std::thread::park();
        }
    };
    let has = |habit| habits.iter().any(|one| one == habit);
    let signals = SigSet::from(Signal::SIGTERM) | Signal::SIGUSR1 | Signal::SIGINT;
    signals.thread_block().expect("block signals");

    let directory = Path::new(directory);
    let variable = |name| std::env::var(name).expect("a variable of Nomad's");
    let (alloc, job) = (variable("NOMAD_ALLOC_ID"), variable("NOMAD_JOB_ID"));
    let ledger = File::options().append(true).open(directory.join("lines")).expect("open the ledger");
    let stat = std::fs::read_to_string("/proc/self/stat").expect("read its own status");
    let who = format!("{}@{}", process::id(), stat.split(' ').nth(21).expect("a start time"));
    // One write, so that the lines of several tasks never mix.
    let note = |text: &str| {
        (&ledger).write_all(format!("{alloc} {who} {text}\n").as_bytes()).expect("write a line");
    };
    note(&format!("start {job} {version}"));

    // The kernel holds this for just as long as any process of the run lives.
    let seat = File::create(directory.join(format!("{job}.{}", variable("NOMAD_ALLOC_INDEX"))));
    let seat = seat.expect("create a lock file");
    if let Err(error) = seat.try_lock() {
        note(&format!("problem another copy is alive: {error}"));
    }
    let mut listeners = Vec::new();
    for (_, address) in std::env::vars().filter(|(name, _)| name.starts_with("NOMAD_ADDR_")) {
        match TcpListener::bind(&address) {
            Ok(listener) => listeners.push(listener),
            Err(error) => note(&format!("problem its port {address} is not its own: {error}")),
        }
    }
    if has("daemon") {
        let mut daemon = Command::new(std::env::current_exe().expect("its own path"));
        #[expect(clippy::zombie_processes, reason = "the child is there to be left behind")]
        daemon.stdin(seat.try_clone().expect("share the lock")).spawn().expect("start a child");
    }

    let printed = Mutex::new(0);
    let print = || {
        let mut count = printed.lock().expect("the count");
        let chunk = output::chunk(&format!("{alloc} {who}"), *count);
        let written = match *count % 2 {
            0 => rustix::io::write(std::io::stdout(), &chunk),
            _ => rustix::io::write(std::io::stderr(), &chunk),
        };
        assert_eq!(written, Ok(chunk.len()));
        *count += 1;
        note(&format!("printed {count}"));
        count
    };
    let lifetime = Duration::from_millis(lifetime.parse().expect("a lifetime"));
    std::thread::spawn(move || {
        std::thread::sleep(lifetime);
        nix::sys::signal::kill(Pid::this(), Signal::SIGUSR1).expect("signal itself");
    });
    std::thread::scope(|threads| {
        threads.spawn(|| {
            loop {
                drop(print());
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        let is_heeded = |signal: &Signal| *signal != Signal::SIGTERM || !has("stubborn");
        if std::iter::repeat_with(|| signals.wait().expect("wait for a signal")).find(is_heeded)
            == Some(Signal::SIGINT)
        {
            note("heard");
        }
        // The lock keeps these its last words.
        let _count = print();
        end(note)
    })
}

fn end(note: impl Fn(&str)) -> ! {
    // Mostly distinct, so that one run's exit cannot pass for another's.
    let code = match fastrand::u8(..8) {
        // A namespace's first process cannot signal itself to death.
        0 if process::id() != 1 => {
            note(&format!("end {} {}", 128 + libc::SIGUSR2, libc::SIGUSR2));
            raise(Signal::SIGUSR2).expect("signal itself");
            unreachable!("SIGUSR2 is fatal")
        }
        1 | 2 => 0,
        _ => fastrand::i32(1..128),
    };
    note(&format!("end {code} 0"));
    process::exit(code)
}
