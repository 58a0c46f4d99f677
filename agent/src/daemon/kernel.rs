//! Sets up what outlives the agent in the kernel: its cgroups and its BPF programs.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use taskward_config::{BpfMode, Taskward};
use taskward_ebpf::{Attachment, Feature};
use taskward_runtime::host::Bpf;
use taskward_runtime::records::write_record;
use taskward_supervisor::layout::Layout;
use taskward_sys::cgroup::{self, Cgroup};
use taskward_sys::controllers::{Controller, Controllers};
use taskward_sys::{lock, mount, process};

/// Marks the ancestors of our tree that we made, and that `teardown` may therefore remove.
const CREATED_MARK: &str = "user.taskward.created";

pub fn prepare_cgroups(layout: &Layout, settings: &Taskward) -> Result<Cgroup> {
    let root = cgroup::root().context("Taskward needs cgroup v2; see `taskward doctor`")?;
    let wanted = settings.cgroup_parent.trim_matches('/');
    match (layout.cgroup_parent()?, layout.cgroup_tree()?) {
        (Some(recorded), _) if recorded == wanted => {}
        (Some(recorded), Some(tree)) if !tree.children()?.is_empty() => {
            tracing::warn!(
                "keeping the cgroup parent {recorded:?}, which has runs; {wanted:?} applies at a start with none"
            );
        }
        (_, earlier) => {
            // A supervisor learns the tree only when it starts.
            lock::kill_holder(&layout.supervisor_lock(), Duration::from_secs(10))?;
            earlier.as_ref().map_or(Ok(()), remove_tree)?;
            // Record the path first, so that `teardown` can find everything that is created.
            write_record(&layout.cgroup_parent_record(), &format!("{wanted}\n"))?;
        }
    }

    let tree = layout.cgroup_tree()?.context("the record of the cgroup parent has vanished")?;
    create_marked(&root, &tree).context("see `taskward doctor`")?;
    ensure!(
        tree.path().join("cgroup.kill").exists(),
        "this kernel lacks cgroup.kill; Taskward needs Linux 6.1 or later"
    );
    Ok(tree)
}

/// Makes a cgroup, and those above it that are missing.
fn create_marked(root: &Cgroup, cgroup: &Cgroup) -> taskward_sys::Result<()> {
    // Another instance's teardown may remove a shared parent while it is still empty.
    while !cgroup.exists() {
        let missing =
            cgroup.path().ancestors().map(Cgroup::at).take_while(|above| above != root && !above.exists());
        let Some(topmost) = missing.last() else { break };
        match topmost.create_new().and_then(|()| topmost.set_note(CREATED_MARK, b"1")) {
            Err(error) if error.is(Errno::NOENT) || (error.is(Errno::EXIST) && topmost.exists()) => {}
            other => other?,
        }
    }
    Ok(())
}

/// If a controller is unavailable, only its limits are lost.
pub fn prepare_controllers(tree: &Cgroup) -> Result<Controllers> {
    let mut controllers = Controllers::of(tree)?;
    // Create the tree in every v1 hierarchy, or a container runtime would create it there without our mark.
    for (root, twin) in controllers.twins(tree) {
        create_marked(root, &twin).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    for controller in Controller::ALL {
        if let Err(error) = controllers.enable(controller, tree) {
            tracing::warn!("the limits of the {controller} controller are not enforced: {error}");
        }
    }
    Ok(controllers)
}

pub fn prepare_bpf(layout: &Layout, tree: &Cgroup, settings: &Taskward) -> Result<Bpf> {
    let pins = layout.pins();
    let reason = if settings.bpf == BpfMode::Off {
        "the configuration turns it off".to_owned()
    } else {
        let host = cgroup::root()?.child(&settings.host_cgroup);
        ensure!(host.exists(), "taskward.host_cgroup names {}, which does not exist", host.path().display());
        // Doing without one of these would drop a protection that was asked for, or lose exits that BPF has recorded.
        let is_required = |feature: &Feature| match feature {
            Feature::Exits => {
                settings.bpf == BpfMode::Required
                    || (has_records(&pins) && taskward_ebpf::is_installed(&pins, Feature::Exits))
            }
            Feature::Ports => settings.bpf == BpfMode::Required || settings.enforce_host_ports,
            _ => false,
        };
        let required: Vec<_> = Feature::ALL.into_iter().filter(is_required).collect();
        match install_bpf(&pins, tree, &host, settings.enforce_host_ports, &required) {
            Ok(bpf) => {
                match bpf.shortfall() {
                    None => tracing::info!("BPF is active"),
                    Some(shortfall) => tracing::warn!("{shortfall}"),
                }
                return Ok(bpf);
            }
            Err(error) if matches!(error.downcast_ref(), Some(taskward_ebpf::Error::NewerFormat(_))) => {
                return Err(error);
            }
            Err(error) if !required.is_empty() => {
                bail!(
                    "cannot load the BPF programs: {error:#}; to run without them, set taskward.bpf = \"off\""
                )
            }
            Err(error) => format!("{error:#}"),
        }
    };

    // Programs left from before would guard leases that nobody updates.
    if mount::is_mount_point(&pins)? {
        taskward_ebpf::uninstall(&pins)?;
    }
    tracing::warn!(
        "BPF is off: {reason}. Running on pidfds and socket diagnostics: ports are not guarded, \
         and an exit while no supervisor is alive is unknown"
    );
    Ok(Bpf::Off(reason))
}

fn has_records(pins: &Path) -> bool {
    taskward_ebpf::Slots::open(pins).and_then(|slots| slots.cgroups()).is_ok_and(|runs| !runs.is_empty())
}

pub fn install_bpf(
    pins: &Path,
    runs: &Cgroup,
    host: &Cgroup,
    enforce_host: bool,
    required: &[Feature],
) -> Result<Bpf> {
    mount::ensure("bpf", pins, "mode=700")?;
    let (runs, host) = (runs.open()?, host.open()?);
    let pid_namespace = process::pid_namespace()?;
    let installed = taskward_ebpf::install(
        pins,
        &Attachment { runs: runs.as_fd(), host: host.as_fd(), enforce_host, pid_namespace, required },
    );
    // Parsing BTF leaves tens of MiB of freed memory in the allocator.
    taskward_sys::memory::return_unused();
    Ok(Bpf::new(installed?))
}

/// Runs this program again from a read-only mount, unless it is on one.
///
/// Every sandbox begins as a fork of it, and through `/proc/self/exe` could otherwise change its file.
pub fn shield_program() -> Result<()> {
    use std::os::fd::AsRawFd;
    use std::os::unix::process::CommandExt;

    use rustix::mount::{MountAttrFlags, MountPropagationFlags};
    let program = std::fs::File::open("/proc/self/exe")?;
    if rustix::fs::fstatvfs(&program)?.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY) {
        // After the re-exec the process may be named after a descriptor number.
        return Ok(rustix::thread::set_name(c"taskward")?);
    }
    let shielded = taskward_sys::mount::copy_tree(
        program,
        MountAttrFlags::MOUNT_ATTR_RDONLY,
        MountPropagationFlags::PRIVATE,
    )?;
    let (mut again, mut arguments) =
        (std::process::Command::new(format!("/proc/self/fd/{}", shielded.as_raw_fd())), std::env::args_os());
    Err(again.arg0(arguments.next().unwrap_or_default()).args(arguments).exec().into())
}

/// Removes an empty tree, and those of its ancestors that an agent made and no other uses.
pub fn remove_tree(tree: &Cgroup) -> taskward_sys::Result<()> {
    let controllers = Controllers::of(tree)?;
    controllers.remove(tree)?;
    for removed in controllers.twins(tree).map(|(_, twin)| twin).chain([tree.clone()]) {
        for ancestor in removed.path().ancestors().skip(1).map(Cgroup::at).filter(Cgroup::exists) {
            if !ancestor.note(CREATED_MARK).is_ok_and(|mark| mark.is_some()) || ancestor.remove().is_err() {
                break;
            }
        }
    }
    Ok(())
}
