//! Finds the functions that the agent, the supervisor and the holder run, so that `agent/build.rs` can put them together.
//!
//! A copy of the release binary gets a breakpoint at the start of every function, and parts of the benchmark run under
//! `ptrace`. Each breakpoint is noted and removed when it is hit.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use crate::{bench, host};

/// The x86 instruction `int3`.
const BREAKPOINT: u8 = 0xcc;
/// The commonest use comes first, so that it needs none of the pages of the others. Templates and bridges are left out,
/// since under `ptrace` the agent may look for a child's exit before the tracer has passed it on.
const TRAINING: [&str; 5] = [
    "--rounds=1 --only=supervision --contenders=taskward",
    "--rounds=1 --only=supervision --contenders=taskward-client",
    "--quick --only=supervision --contenders=taskward-ports,taskward-exec",
    "--quick --only=logs --contenders=taskward",
    "--quick --only=containers --contenders=taskward",
];

struct Program {
    entry: u64,
    /// The name and the first byte of each function, by its address.
    functions: HashMap<u64, (String, u8)>,
}

pub fn run() -> Result<()> {
    let (taskward, harness) = bench::build(false)?;
    let mut bytes = fs::read(&taskward)?;
    let program = set_breakpoints(&mut bytes)?;
    let copy = tempfile::tempdir_in(&harness)?;
    let path = copy.path().join("taskward");
    fs::write(&path, bytes)?;
    fs::set_permissions(&path, PermissionsExt::from_mode(0o755))?;

    let mut names = Vec::new();
    for arguments in TRAINING {
        let mut bench = bench::command(&path, &harness)?;
        trace(bench.args(arguments.split(' ')), &program, &mut names)?;
    }
    let mut seen = HashSet::new();
    names.retain(|&name| seen.insert(name));
    eprintln!("{} of {} functions ran", names.len(), program.functions.len());
    Ok(fs::write(host::workspace().join("agent/function-order.txt"), names.join("\n") + "\n")?)
}

fn set_breakpoints(bytes: &mut [u8]) -> Result<Program> {
    let original = bytes.to_vec();
    let (file, mut functions) = (object::File::parse(&*original)?, HashMap::new());
    for symbol in file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 0) {
        let section =
            file.section_by_index(symbol.section_index().context("a function is in no section")?)?;
        let (start, _) = section.file_range().context("a function is not in the file")?;
        let at = usize::try_from(start + symbol.address() - section.address())?;
        // The compiler numbers the copies of a function, and those numbers change with any edit.
        let name = symbol.name()?.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix('.');
        functions
            .entry(symbol.address())
            .or_insert((name.unwrap_or(symbol.name()?).to_owned(), original[at]));
        bytes[at] = BREAKPOINT;
    }
    Ok(Program { entry: file.entry(), functions })
}

fn trace<'a>(command: &mut Command, program: &'a Program, names: &mut Vec<&'a str>) -> Result<()> {
    // The benchmark takes much longer than this to reach the first breakpoint.
    let first = Pid::from_raw(command.spawn()?.id().cast_signed());
    ptrace::seize(
        first,
        Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK | Options::PTRACE_O_TRACECLONE,
    )?;
    loop {
        let (thread, signal) = match waitpid(None, Some(WaitPidFlag::__WALL))? {
            WaitStatus::Stopped(thread, Signal::SIGTRAP) => {
                // A thread may be killed while it is stopped.
                names.extend(pass_breakpoint(thread, program).ok().filter(|_| is_long_lived(thread)));
                (thread, None)
            }
            WaitStatus::Stopped(thread, signal) => (thread, Some(signal)),
            WaitStatus::PtraceEvent(thread, ..) => (thread, None),
            ended if ended.pid() == Some(first) => {
                ensure!(ended == WaitStatus::Exited(first, 0), "the benchmark has failed");
                return Ok(());
            }
            _ => continue,
        };
        let _ = ptrace::cont(thread, signal);
    }
}

/// Puts the function's first byte back, has the thread begin it again, and returns its name.
fn pass_breakpoint(thread: Pid, program: &Program) -> Result<&str> {
    let values = procfs::process::Process::new(thread.as_raw())?.auxv()?;
    let base = values.get(&nix::libc::AT_ENTRY).context("it has no entry point")? - program.entry;
    let mut registers = ptrace::getregs(thread)?;
    registers.rip -= 1;
    let (name, byte) =
        program.functions.get(&(registers.rip - base)).context("that is not our breakpoint")?;
    let address = registers.rip as ptrace::AddressType;
    ptrace::write(thread, address, ptrace::read(thread, address)? & !0xff | i64::from(*byte))?;
    ptrace::setregs(thread, registers)?;
    Ok(name)
}

fn is_long_lived(thread: Pid) -> bool {
    let words = procfs::process::Process::new(thread.as_raw()).and_then(|process| process.cmdline());
    words.is_ok_and(|words| {
        words.get(1).is_some_and(|word| ["agent", "supervisor", "holder"].contains(&&**word))
    })
}
