//! Loads, attaches and pins the programs, replacing an earlier generation without a gap.

use std::os::fd::BorrowedFd;
use std::path::Path;

use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, Program, ProgramError};
use aya::{EbpfLoader, VerifierLogLevel};
use sha2::{Digest, Sha256};

use crate::abi::{FORMAT, Settings};
use crate::error::During;
use crate::pins::{self, LINKS_PREFIX, MAPS_PREFIX};
use crate::{Error, offsets};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/taskward.bpf.o"));

/// Where the programs watch.
pub struct Attachment<'a> {
    /// The cgroup that holds every run. Binds of others' leased ports are refused here.
    pub runs: BorrowedFd<'a>,
    /// The cgroup whose processes are observed.
    pub host: BorrowedFd<'a>,
    /// Refuse leased ports under `host` too.
    pub enforce_host: bool,
    /// Inode of the pid namespace in which bind events give pids.
    pub pid_namespace: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Installed {
    /// The same programs were already there.
    Unchanged,
    Fresh,
    /// Other programs were there. They stayed attached until these were.
    Replaced,
}

/// Makes the embedded programs the ones pinned in `bpffs`. The maps and their contents are kept.
pub fn install(bpffs: &Path, attachment: &Attachment<'_>) -> Result<Installed, Error> {
    for (dir, format) in pins::list(bpffs, MAPS_PREFIX)? {
        if format.parse::<u32>().is_ok_and(|format| format > FORMAT) {
            return Err(Error::NewerFormat(dir));
        }
    }

    let current = bpffs.join(format!("{LINKS_PREFIX}{}", generation(attachment)?));
    let earlier = pins::list(bpffs, LINKS_PREFIX)?;
    let installed = if current.exists() {
        Installed::Unchanged
    } else {
        // Use a new name, since an interrupted install may have left links that are still attached.
        let partial =
            (0..).map(|n| bpffs.join(format!("{LINKS_PREFIX}partial{n}"))).find(|dir| !dir.exists());
        let partial = partial.unwrap_or_default();
        if let Err(error) = attach_all(bpffs, &partial, attachment) {
            let _ = pins::remove(&partial);
            return Err(error);
        }
        std::fs::rename(&partial, &current).during(|| format!("rename {}", partial.display()))?;
        if earlier.is_empty() { Installed::Fresh } else { Installed::Replaced }
    };

    // Until here both generations ran, which repeats bind events but cannot miss one.
    for (dir, _) in earlier.iter().filter(|(dir, _)| *dir != current) {
        pins::remove(dir)?;
    }
    Ok(installed)
}

/// Unpins everything, which detaches the programs.
pub fn uninstall(bpffs: &Path) -> Result<(), Error> {
    for prefix in [LINKS_PREFIX, MAPS_PREFIX] {
        pins::list(bpffs, prefix)?.iter().try_for_each(|(dir, _)| pins::remove(dir))?;
    }
    Ok(())
}

/// A digest of all that goes into the attached programs, so that a restart need not load them.
fn generation(attachment: &Attachment<'_>) -> Result<String, Error> {
    let mut digest = Sha256::new_with_prefix(OBJECT);
    for cgroup in [attachment.runs, attachment.host] {
        digest.update(rustix::fs::fstat(cgroup).during(|| "identify a cgroup".into())?.st_ino.to_le_bytes());
    }
    digest.update(attachment.pid_namespace.to_le_bytes());
    digest.update([u8::from(attachment.enforce_host)]);
    Ok(hex::encode(&digest.finalize()[..8]))
}

fn attach_all(bpffs: &Path, links: &Path, attachment: &Attachment<'_>) -> Result<(), Error> {
    let maps = pins::maps_dir(bpffs);
    for dir in [&maps, links] {
        std::fs::create_dir_all(dir).during(|| format!("create {}", dir.display()))?;
    }
    let settings = Settings {
        offsets: offsets::of_running_kernel()?,
        pid_namespace: attachment.pid_namespace,
        enforce_host: attachment.enforce_host.into(),
    };
    let mut object = EbpfLoader::new()
        .btf(None)
        .verifier_log_level(VerifierLogLevel::DEBUG)
        .default_map_pin_directory(&maps)
        .override_global("SETTINGS", &settings, true)
        .load(OBJECT)
        .during(|| "create the BPF maps".into())?;

    for (name, program) in object.programs_mut() {
        let cgroup = if name.starts_with("host_") { attachment.host } else { attachment.runs };
        let link = attach(program, cgroup).during(|| format!("attach the BPF program {name}"))?;
        link.pin(links.join(name)).during(|| format!("pin the BPF program {name}"))?;
    }
    Ok(())
}

fn attach(program: &mut Program, cgroup: BorrowedFd<'_>) -> Result<FdLink, ProgramError> {
    // Links always share a hook with other programs, and the kernel wants no flag that says so.
    let mode = CgroupAttachMode::Single;
    let link = match program {
        Program::RawTracePoint(program) => {
            program.load()?;
            let id = program.attach("sched_process_exit")?;
            Ok(program.take_link(id)?.into())
        }
        Program::CgroupSockAddr(program) => {
            program.load()?;
            let id = program.attach(cgroup, mode)?;
            program.take_link(id)?.try_into()
        }
        Program::CgroupSock(program) => {
            program.load()?;
            let id = program.attach(cgroup, mode)?;
            program.take_link(id)?.try_into()
        }
        _ => return Err(ProgramError::UnexpectedProgramType),
    };
    link.map_err(|error| std::io::Error::other(error).into())
}
