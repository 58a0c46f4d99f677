//! What the scenarios' tasks and strangers run.
//!
//! Each argument is a step: a verb and its words. A step answers `ok`, a value, or an error's name
//! such as `EADDRINUSE`. On the command line an error ends the program with status 1. After
//! `obey PATH` the steps come from a Unix socket instead, one a connection, and the answer goes back.

mod signals;
mod sockets;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::net::UnixListener;
use std::process::{self, Command};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigSet, Signal, raise};
use sockets::Sockets;

fn main() {
    Workload::default().run(std::env::args().skip(1).collect::<Vec<_>>().into_iter());
}

#[derive(Default)]
struct Workload {
    sockets: Sockets,
    background: Option<(Arc<AtomicBool>, JoinHandle<u64>)>,
}

impl Workload {
    fn run(mut self, mut steps: std::vec::IntoIter<String>) -> ! {
        while let Some(step) = steps.next() {
            // The main thread exits with this code, and another carries on.
            if let Some(code) = step.strip_prefix("leader-leaves ") {
                thread::spawn(move || self.run(steps));
                exit_thread(parse(code));
            }
            if let Err(error) = self.step(&step) {
                eprintln!("{step}: {}", name(&error));
                process::exit(1);
            }
        }
        process::exit(0)
    }

    fn step(&mut self, step: &str) -> io::Result<String> {
        let (verb, rest) = split(step);
        match verb {
            "obey" => self.obey(rest)?,
            "hold" => hold(),
            "exit" => process::exit(parse::<i32>(rest) % 256),
            "exit-thread" => exit_thread(parse(rest)),
            "raise" => raise(parse::<Signal>(rest))?,
            "block" => SigSet::from(parse::<Signal>(rest)).thread_block()?,
            "await-signal" => _ = SigSet::from(parse::<Signal>(rest)).wait()?,
            // Passes once the test unlocks the file, so a thousand waiters cost nothing and go at once.
            "gate" => File::open(rest)?.lock_shared()?,
            "threads" => (0..parse(rest)).for_each(|_: u32| _ = thread::spawn(|| hold())),
            "spin" => {
                _ = thread::spawn(|| {
                    loop {
                        std::hint::spin_loop()
                    }
                })
            }
            // Keeps that many MiB.
            "occupy" => std::mem::forget(std::hint::black_box(vec![1_u8; parse::<usize>(rest) << 20])),
            "devour" => devour()?,
            // The usual way out of a `chroot`: enter a deeper one, and go up from outside it.
            "climb" => {
                std::os::unix::fs::chroot("/tmp")?;
                std::env::set_current_dir("../".repeat(64))?;
                std::os::unix::fs::chroot(".")?;
            }
            "unshare-net" => unshare(CloneFlags::CLONE_NEWNET)?,

            "child" => return Ok(child(rest)?.spawn()?.id().to_string()),
            "await-child" => return Ok(child(rest)?.status()?.code().unwrap_or(-1).to_string()),
            "sh" => {
                if !Command::new("/bin/sh").args(["-c", rest]).status()?.success() {
                    return Err(io::Error::other("failed"));
                }
            }

            "env" => return Ok(std::env::var(rest).unwrap_or_else(|_| "unset".into())),
            "say" => println!("{rest}"),
            "complain" => eprintln!("{rest}"),
            "append" => {
                let (path, text) = split(rest);
                // One write, so that the lines of several processes never mix.
                let mut file = File::options().create(true).append(true).open(path)?;
                file.write_all(format!("{text}\n").as_bytes())?;
            }
            // Like `append`, with this process's pid at the end of the line.
            "sign" => return self.step(&format!("append {rest} {}", process::id())),
            // That many numbered lines of 100 bytes.
            "lines" => {
                let mut out = BufWriter::new(io::stdout().lock());
                (0..parse(rest)).try_for_each(|number: u64| writeln!(out, "{number:099}"))?;
                out.flush()?;
            }

            // These repeat in the background. `finish` ends them, and answers how many succeeded.
            "count" => {
                let mut numbers = 0_u64..;
                self.repeat(Duration::from_millis(2), move || {
                    numbers.next().is_some_and(|number| writeln!(io::stdout(), "{number}").is_ok())
                });
            }
            "hammer" => {
                let request = rest.to_owned();
                self.repeat(Duration::from_micros(200), move || sockets::bind(&request).is_ok());
            }
            "grab" => self.repeat(Duration::from_millis(5), sockets::grabber(rest)),
            "finish" => {
                let (stop, thread) = self.background.take().expect("something runs in the background");
                stop.store(true, Ordering::Relaxed);
                return Ok(thread.join().expect("the background thread ends well").to_string());
            }

            _ => signals::step(verb, rest).unwrap_or_else(|| self.sockets.step(verb, rest))?,
        }
        Ok("ok".into())
    }

    fn obey(&mut self, path: &str) -> io::Result<()> {
        // An earlier run of the task leaves its socket behind.
        let _ = fs::remove_file(path);
        for stream in UnixListener::bind(path)?.incoming() {
            let mut stream = stream?;
            let mut step = String::new();
            if BufReader::new(&stream).read_line(&mut step)? > 0 {
                let answer = self.step(step.trim_end()).unwrap_or_else(|error| name(&error));
                stream.write_all(answer.as_bytes())?;
            }
        }
        Ok(())
    }

    fn repeat(&mut self, pause: Duration, mut action: impl FnMut() -> bool + Send + 'static) {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let thread = thread::spawn(move || {
            let mut successes = 0;
            while !stopped.load(Ordering::Relaxed) {
                successes += u64::from(action());
                thread::sleep(pause);
            }
            successes
        });
        self.background = Some((stop, thread));
    }
}

/// Another workload, whose steps are separated by semicolons.
fn child(steps: &str) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(steps.split(';').map(str::trim));
    Ok(command)
}

fn hold() -> ! {
    loop {
        thread::park();
    }
}

fn exit_thread(code: i32) -> ! {
    // SAFETY: only the raw call ends one thread with a code. No other thread borrows this stack.
    unsafe { libc::syscall(libc::SYS_exit, code) };
    unreachable!("exit returned")
}

/// Stops at 256 MiB, so that a missing limit fails the test and spares the machine.
fn devour() -> io::Result<()> {
    fs::write("/proc/self/oom_score_adj", "1000")?;
    std::hint::black_box((0..256).map(|_| vec![1_u8; 1 << 20]).collect::<Vec<_>>());
    Ok(())
}

fn name(error: &io::Error) -> String {
    error.raw_os_error().map_or_else(|| error.to_string(), |code| format!("{:?}", Errno::from_raw(code)))
}

fn split(text: &str) -> (&str, &str) {
    text.split_once(' ').unwrap_or((text, ""))
}

fn parse<T: FromStr>(word: &str) -> T {
    word.parse().unwrap_or_else(|_| panic!("{word:?} is not a {}", std::any::type_name::<T>()))
}
