//! Boots a guest and records what it says.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::kernel::Kernel;
use super::verdict::{self, Transcript};

/// An oops becomes a panic, and a panic a reboot, on which QEMU exits.
const KERNEL_ARGS: &str = "console=ttyS0 loglevel=5 oops=panic panic=-1 mitigations=off no_timer_check";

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

pub struct Qemu {
    accelerator: Accelerator,
}

impl Qemu {
    pub fn new() -> Self {
        let kvm = File::options().read(true).write(true).open("/dev/kvm").is_ok();
        Self { accelerator: if kvm { Accelerator::Kvm } else { Accelerator::Tcg } }
    }

    /// Streams the guest's test output to ours. The timeout starts once the guest has booted.
    pub fn run(&mut self, kernel: &Kernel, initramfs: &Path, timeout: Duration) -> Result<Transcript> {
        let transcript = boot(self.accelerator, kernel, initramfs, timeout)?;
        // Inside another VM, /dev/kvm may open and yet be unable to run a guest.
        if self.accelerator == Accelerator::Kvm && !verdict::booted(&transcript.output) {
            eprintln!("The guest did not boot with KVM, so it will be emulated");
            self.accelerator = Accelerator::Tcg;
            return boot(self.accelerator, kernel, initramfs, timeout);
        }
        Ok(transcript)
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

fn boot(
    accelerator: Accelerator,
    kernel: &Kernel,
    initramfs: &Path,
    timeout: Duration,
) -> Result<Transcript> {
    eprintln!("Booting Linux {} ({})", kernel.release, accelerator.args()[1]);
    let console = tempfile::NamedTempFile::new().context("create a file for the guest's console")?;
    // A KVM that cannot run the guest makes QEMU dump every register, so keep that for a failure.
    let errors = tempfile::NamedTempFile::new().context("create a file for QEMU's errors")?;
    let stderr = errors.reopen().context("open the file for QEMU's errors")?;
    let mut qemu = start(accelerator, kernel.image()?, initramfs, console.path(), stderr)?;
    let chunks = read_in_background(qemu.0.stdout.take().context("take QEMU's output")?);

    let mut output = Vec::new();
    let mut booted = false;
    let (mut since, mut limit) = (Instant::now(), accelerator.boot_timeout());
    let timed_out = loop {
        // Checked here too, or a guest that never stops printing would never time out.
        let Some(left) = limit.checked_sub(since.elapsed()) else { break Some(limit) };
        let chunk = match chunks.recv_timeout(left) {
            Ok(chunk) => chunk,
            Err(RecvTimeoutError::Timeout) => break Some(limit),
            Err(RecvTimeoutError::Disconnected) => break None,
        };
        io::stdout()
            .write_all(&chunk)
            .and_then(|()| io::stdout().flush())
            .context("print the guest's output")?;
        output.extend(chunk);
        if !booted && verdict::booted(&String::from_utf8_lossy(&output)) {
            (booted, since, limit) = (true, Instant::now(), timeout);
        }
    };
    drop(qemu);

    let mut console = fs::read(&console).context("read the guest's console")?;
    console.extend(fs::read(&errors).context("read QEMU's errors")?);
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ok(Transcript { output: text(&output), console: text(&console), timed_out })
}

fn start(
    accelerator: Accelerator,
    image: &Path,
    initramfs: &Path,
    console: &Path,
    stderr: File,
) -> Result<Running> {
    let mut command = Command::new("qemu-system-x86_64");
    command
        .args(accelerator.args())
        .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"])
        .args(["-smp", "2", "-m", "3072", "-append", KERNEL_ARGS])
        .args(["-serial", &format!("file:{}", console.display()), "-serial", "stdio"])
        .arg("-kernel")
        .arg(image)
        .arg("-initrd")
        .arg(initramfs)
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
fn read_in_background(mut pipe: ChildStdout) -> Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = pipe.read(&mut buffer) {
            if sender.send(buffer[..count].to_vec()).is_err() {
                break;
            }
        }
    });
    receiver
}
