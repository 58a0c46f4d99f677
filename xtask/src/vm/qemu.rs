//! Boots a guest and records what it says.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::kernel::Kernel;
use super::verdict::{self, Transcript};

/// An oops becomes a panic, and a panic a reboot, on which QEMU exits. With random addresses the emulator
/// would translate a program anew at each start. The Engine would want AppArmor's tools, which the guest lacks.
/// The last word lets the whole-machine scenarios run.
const KERNEL_ARGS: &str = "console=ttyS0 loglevel=5 oops=panic panic=-1 mitigations=off no_timer_check \
    norandmaps apparmor=0 taskward.disposable_guest";

#[derive(Clone, Copy, PartialEq)]
enum Accelerator {
    Kvm,
    Tcg,
}

impl Accelerator {
    fn args(self) -> [&'static str; 4] {
        match self {
            Self::Kvm => ["-accel", "kvm", "-cpu", "host"],
            // With a thread for each CPU, QEMU 7.2 hangs or oopses a kernel that patches its own code,
            // as attaching a tracepoint does. Without RDRAND the first getrandom() waits for entropy.
            Self::Tcg => ["-accel", "tcg,thread=single", "-cpu", "qemu64,+rdrand"],
        }
    }

    fn boot_timeout(self) -> Duration {
        Duration::from_secs(match self {
            Self::Kvm => 8,
            Self::Tcg => 300,
        })
    }
}

pub struct Guest<'a> {
    pub kernel: &'a Kernel,
    /// Starts each line of its output.
    pub label: &'a str,
    /// Without one, the disk is the root.
    pub initramfs: Option<&'a Path>,
    pub disk: Option<&'a Path>,
    /// Counted from when it has booted.
    pub timeout: Duration,
}

/// Shared by the guests, so that one failure of KVM spares the later ones the wait.
pub struct Qemu {
    kvm: AtomicBool,
}

impl Qemu {
    pub fn new() -> Self {
        Self { kvm: File::options().read(true).write(true).open("/dev/kvm").is_ok().into() }
    }

    /// Streams the guest's test output to ours.
    pub fn run(&self, guest: &Guest) -> Result<Transcript> {
        if self.kvm.load(Ordering::Relaxed) {
            let transcript = boot(Accelerator::Kvm, guest)?;
            if verdict::booted(&transcript.output) {
                return Ok(transcript);
            }
            // Inside another VM, /dev/kvm may open and yet be unable to run a guest.
            eprintln!("The guest did not boot with KVM, so it will be emulated");
            self.kvm.store(false, Ordering::Relaxed);
        }
        boot(Accelerator::Tcg, guest)
    }
}

/// Ends QEMU on every way out.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        // Either can fail only if it is gone already.
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn boot(accelerator: Accelerator, guest: &Guest) -> Result<Transcript> {
    eprintln!("Booting Linux {} ({})", guest.kernel.release, accelerator.args()[1]);
    let console = tempfile::NamedTempFile::new().context("create a file for the guest's console")?;
    // A KVM that cannot run the guest makes QEMU dump every register, so keep that for a failure.
    let errors = tempfile::NamedTempFile::new().context("create a file for QEMU's errors")?;
    let stderr = errors.reopen().context("open the file for QEMU's errors")?;
    let mut qemu = start(accelerator, guest, console.path(), stderr)?;
    let lines = read_in_background(qemu.0.stdout.take().context("take QEMU's output")?);

    let mut output = String::new();
    let mut booted = false;
    let (mut since, mut limit) = (Instant::now(), accelerator.boot_timeout());
    let timed_out = loop {
        // Checked here too, or a guest that never stops printing would never time out.
        let Some(left) = limit.checked_sub(since.elapsed()) else { break Some(limit) };
        let line = match lines.recv_timeout(left) {
            Ok(line) => line,
            Err(RecvTimeoutError::Timeout) => break Some(limit),
            Err(RecvTimeoutError::Disconnected) => break None,
        };
        writeln!(io::stdout(), "[{}] {line}", guest.label).context("print the guest's output")?;
        if !booted && verdict::booted(&line) {
            (booted, since, limit) = (true, Instant::now(), guest.timeout);
        }
        output.extend([&line, "\n"]);
    };
    drop(qemu);

    let mut console = fs::read(&console).context("read the guest's console")?;
    console.extend(fs::read(&errors).context("read QEMU's errors")?);
    Ok(Transcript { output, console: String::from_utf8_lossy(&console).into_owned(), timed_out })
}

fn start(accelerator: Accelerator, guest: &Guest, console: &Path, stderr: File) -> Result<Running> {
    let mut kernel_args = KERNEL_ARGS.to_owned();
    let mut command = Command::new("qemu-system-x86_64");
    if let Some(disk) = guest.disk {
        // NVMe, whose driver these kernels have built in, as they have ext4.
        command.args(["-drive", &format!("file={},format=raw,if=none,id=disk", disk.display())]);
        command.args(["-device", "nvme,drive=disk,serial=disk"]);
        kernel_args.push_str(if guest.initramfs.is_some() {
            " taskward.disk"
        } else {
            " root=/dev/nvme0n1 rootwait rw"
        });
    }
    command
        .args(accelerator.args())
        .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"])
        .args(["-smp", "2", "-m", "3072", "-append", &kernel_args])
        .args(["-serial", &format!("file:{}", console.display()), "-serial", "stdio"])
        .arg("-kernel")
        .arg(guest.kernel.image()?)
        .args(guest.initramfs.into_iter().flat_map(|path| ["-initrd".as_ref(), path.as_os_str()]))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(stderr);
    // SAFETY: the closure makes one system call, and neither allocates nor locks. Only the child can
    // ask to die with us, which covers our being killed before `Running` is dropped.
    unsafe {
        command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?));
    }
    command.spawn().map(Running).context("start qemu-system-x86_64")
}

/// A pipe has no read timeout, and a channel has. The channel closes when QEMU exits.
fn read_in_background(pipe: ChildStdout) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut lines = BufReader::new(pipe).split(b'\n').map_while(Result::ok);
        lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
    });
    receiver
}
