//! The benchmark's task. It reports its start, and then waits for signals.
//!
//! | Signal | It |
//! |---|---|
//! | SIGUSR1 | reports |
//! | SIGUSR2 | reports, floods its output, and reports again |
//! | SIGHUP | floods its output for ever |
//!
//! With the argument `overhead` it instead prints what some system calls cost, in nanoseconds.

mod wire;

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{ForkResult, Pid, fork};
use socket2::{Domain, Socket, Type};

fn main() {
    let started = wire::now();
    if std::env::args().nth(1).as_deref() == Some("overhead") {
        return overhead();
    }
    let signals = SigSet::from(Signal::SIGUSR1) | Signal::SIGUSR2 | Signal::SIGHUP;
    signals.thread_block().expect("block signals");
    if std::env::var_os(wire::NOTIFY).is_some() {
        // SAFETY: it only writes one byte of a constant.
        unsafe { libc::write(3, c"\n".as_ptr().cast(), 1) };
    }
    let variable = |name| std::env::var(name).expect("a variable of the benchmark's");
    let reports = File::options().write(true).open(variable(wire::REPORTS)).expect("open the pipe");
    let report =
        |time: Duration| (&reports).write_all(&(time.as_nanos() as u64).to_ne_bytes()).expect("report");
    report(started);

    let mut written = 0..;
    let mut flood = |blocks| {
        // Not through `Stdout`, which looks for line breaks.
        let mut output =
            File::from(std::io::stdout().as_fd().try_clone_to_owned().expect("copy a descriptor"));
        let mut block = wire::Block::default();
        written
            .by_ref()
            .take(blocks)
            .for_each(|number| output.write_all(block.numbered(number)).expect("write"));
    };
    loop {
        match signals.wait().expect("wait for a signal") {
            Signal::SIGUSR1 => report(wire::now()),
            Signal::SIGUSR2 => {
                report(wire::now());
                flood(variable(wire::BLOCKS).parse().expect("a number"));
                report(wire::now());
            }
            _ => flood(usize::MAX),
        }
    }
}

fn overhead() {
    // On one processor, so that no wake-up crosses to another.
    let mut one = rustix::thread::CpuSet::new();
    one.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &one).expect("stay on a processor");

    let fork_and_exit = typical(500, 1, || {
        // SAFETY: this process has one thread, and the child only exits.
        match unsafe { fork() }.expect("fork") {
            // SAFETY: it takes a number.
            ForkResult::Child => unsafe { libc::_exit(0) },
            ForkResult::Parent { child } => _ = nix::sys::wait::waitpid(child, None),
        }
    });
    // The second has a leased number, on an address that the lease leaves free.
    let [bind, leased] = [9999, 8001].map(|port| {
        let address = std::net::SocketAddr::from(([127, 0, 0, 2], port)).into();
        typical(200, 20, || {
            Socket::new(Domain::IPV4, Type::STREAM, None)
                .and_then(|socket| socket.bind(&address))
                .expect("bind");
        })
    });
    let other = typical(200, 500, || _ = std::hint::black_box(rustix::process::getppid()));
    let [taken, ignored] = signals();
    println!("{fork_and_exit} {bind} {leased} {taken} {ignored} {other}");
}

/// The cost of a signal that wakes another process, and of one that the kernel discards.
fn signals() -> [f64; 2] {
    let (parent, set) = (Pid::this(), SigSet::from(Signal::SIGUSR1));
    set.thread_block().expect("block a signal");
    // SAFETY: this process has one thread.
    let ForkResult::Parent { child } = unsafe { fork() }.expect("fork") else {
        loop {
            set.wait().and_then(|signal| kill(parent, signal)).expect("return the signal");
        }
    };
    let there_and_back = typical(300, 100, || _ = kill(child, Signal::SIGUSR1).and_then(|()| set.wait()));
    let ignored = typical(300, 200, || _ = kill(child, Signal::SIGWINCH));
    kill(child, Signal::SIGKILL).and_then(|()| nix::sys::wait::waitpid(child, None)).expect("end the child");
    [there_and_back / 2.0, ignored]
}

/// The median of so many batches, for each call.
fn typical(batches: usize, size: usize, mut call: impl FnMut()) -> f64 {
    let batch = |_| {
        let began = wire::now();
        (0..size).for_each(|_| call());
        wire::now() - began
    };
    let mut times: Vec<_> = (0..batches).map(batch).collect();
    times.sort();
    times[batches / 2].as_nanos() as f64 / size as f64
}
