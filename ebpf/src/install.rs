//! Loads, attaches and pins the programs, replacing an earlier generation without a gap.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::path::Path;

use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, Program, ProgramError};
use aya::{Btf, Ebpf, EbpfLoader, Endianness, VerifierLogLevel};
use sha2::{Digest, Sha256};

use crate::abi::{FORMAT, Settings};
use crate::error::During;
use crate::pins::{self, LINKS_PREFIX, MAPS_PREFIX};
use crate::{Error, Feature, offsets};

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
    /// If one of these is refused, the install fails, and the earlier programs stay.
    pub required: &'a [Feature],
}

/// The features that the kernel has refused, each with the reason.
pub type Refusals = BTreeMap<Feature, String>;

/// Makes the embedded programs the ones pinned in `bpffs`. The maps and their contents are kept. It fails if the
/// kernel refuses every feature.
pub fn install(bpffs: &Path, attachment: &Attachment<'_>) -> Result<Refusals, Error> {
    for (dir, format) in pins::list(bpffs, MAPS_PREFIX)? {
        if format.parse::<u32>().is_ok_and(|format| format > FORMAT) {
            return Err(Error::NewerFormat(dir));
        }
    }

    let current = bpffs.join(format!("{LINKS_PREFIX}{}", generation(attachment)?));
    let mut refusals = Refusals::new();
    if !Feature::ALL.iter().all(|feature| current.join(feature.name()).exists()) {
        refusals = attach_missing(bpffs, &current, attachment)?;
    }
    let is_hopeless = refusals.len() == Feature::ALL.len();
    if let Some((_, reason)) =
        refusals.iter().find(|(feature, _)| is_hopeless || attachment.required.contains(feature))
    {
        return Err(Error::Refused(reason.clone()));
    }
    // Until here both generations ran, which repeats bind events but cannot miss one.
    for (dir, _) in pins::list(bpffs, LINKS_PREFIX)?.iter().filter(|(dir, _)| *dir != current) {
        pins::remove(dir)?;
    }
    Ok(refusals)
}

/// Whether the feature's programs are pinned.
pub fn is_installed(bpffs: &Path, feature: Feature) -> bool {
    // Links that lie directly in a generation's directory have been stored by a release that had no features.
    let names = [feature.name(), feature.programs()[0].0];
    let has = |dir: &Path| names.iter().any(|name| dir.join(name).exists());
    pins::list(bpffs, LINKS_PREFIX).is_ok_and(|all| all.iter().any(|(dir, _)| has(dir)))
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

fn attach_missing(bpffs: &Path, generation: &Path, attachment: &Attachment<'_>) -> Result<Refusals, Error> {
    let maps = pins::maps_dir(bpffs);
    for dir in [&maps, generation] {
        std::fs::create_dir_all(dir).during(|| format!("create {}", dir.display()))?;
    }
    let kernel_btf = std::fs::read(offsets::KERNEL_BTF).during(|| format!("read {}", offsets::KERNEL_BTF))?;
    let (offsets, mut refusals) = offsets::find(&kernel_btf)?;
    let settings = Settings {
        offsets,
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

    for feature in Feature::ALL {
        let links = generation.join(feature.name());
        if feature == Feature::OomKills && refusals.contains_key(&Feature::Signals) {
            refusals.insert(feature, "it needs the program that records signals".into());
        }
        if links.exists() || refusals.contains_key(&feature) {
            continue;
        }
        // Use a new name, since an interrupted install may have left links that are still attached.
        let partial =
            (0..).map(|n| bpffs.join(format!("{LINKS_PREFIX}partial{n}"))).find(|dir| !dir.exists());
        let partial = partial.unwrap_or_default();
        std::fs::create_dir(&partial).during(|| format!("create {}", partial.display()))?;
        match attach_feature(&mut object, feature, &partial, attachment, &kernel_btf) {
            Ok(()) => std::fs::rename(&partial, &links).during(|| format!("rename {}", partial.display()))?,
            Err(error) => {
                refusals.insert(feature, error.to_string());
                pins::remove(&partial)?;
            }
        }
    }
    Ok(refusals)
}

fn attach_feature(
    object: &mut Ebpf,
    feature: Feature,
    links: &Path,
    attachment: &Attachment<'_>,
    kernel_btf: &[u8],
) -> Result<(), Error> {
    for &(name, tracepoint) in feature.programs() {
        let cgroup = if name.starts_with("host_") { attachment.host } else { attachment.runs };
        let program = object.program_mut(name).ok_or(ProgramError::NotLoaded);
        let link = program.and_then(|program| attach(program, tracepoint, cgroup, kernel_btf));
        let link = link.during(|| format!("attach the BPF program {name}"))?;
        link.pin(links.join(name)).during(|| format!("pin the BPF program {name}"))?;
    }
    Ok(())
}

fn attach(
    program: &mut Program,
    tracepoint: &str,
    cgroup: BorrowedFd<'_>,
    kernel_btf: &[u8],
) -> Result<FdLink, ProgramError> {
    // Links always share a hook with other programs, and the kernel wants no flag that says so.
    let mode = CgroupAttachMode::Single;
    let link = match program {
        Program::RawTracePoint(program) => {
            program.load()?;
            let id = program.attach(tracepoint)?;
            Ok(program.take_link(id)?.into())
        }
        Program::BtfTracePoint(program) => {
            program.load(tracepoint, &Btf::parse(kernel_btf, Endianness::default())?)?;
            let id = program.attach()?;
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
