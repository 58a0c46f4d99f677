//! The harness of the scenarios, which drive the real binary on a real kernel.
//!
//! A [`Node`] is one test's world: a data directory, cgroups and a network namespace, all removed when
//! it is dropped. Tasks and strangers run the `workload` program, usually as a [`Puppet`] that does
//! one step at a time, so a test reads as the order in which things happen.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `TASKWARD_BIN`, `TASKWARD_WORKLOAD` | The executables, if not those that Cargo built |
//! | `TASKWARD_NOMAD`, `TASKWARD_NOMAD_OLD` | The two releases of Nomad that a [`Cluster`] runs |
//! | `TASKWARD_CONSUL`, `_VAULT`, `_NGINX`, `_TRAEFIK`, `_PROMETHEUS`, `_PROMTOOL`, `_SSHD` | Those programs |
//! | `TASKWARD_PODMAN_DRIVER` | `nomad-driver-podman` |
//! | `TASKWARD_REGISTRY` | `docker-registry`, if not on the path |
//! | `TASKWARD_TEST_PATIENCE` | Multiplies every deadline |
//! | `CI` | A test that cannot run here fails |

mod browser;
mod bystander;
mod cgroup;
mod cluster;
pub mod edges;
mod engine;
mod faults;
mod http;
mod job;
mod namespace;
mod node;
mod plugins;
mod podman;
mod process;
mod proxy;
mod puppet;
mod queries;
mod reboot;
mod registry;
mod reports;
mod seat;
mod servers;
mod traffic;
mod wait;

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

pub use browser::Browser;
pub use bystander::Bystander;
pub use cgroup::Cgroup;
pub use cluster::{Cluster, Release};
pub use engine::{Engine, IMAGE};
pub use faults::{Blocker, bind_mount, fill, fill_inodes, mount_small_disk, unmount};
pub use http::Endpoint;
pub use job::{Driver, Job, Task};
pub use namespace::{add_address, ipv6, set_ephemeral_ports};
pub use nix::sys::signal::Signal;
pub use node::{Node, limited, mounts_under};
pub use plugins::TestPlugin;
pub use podman::Podman;
pub use process::{Outcome, Process, Running};
pub use proxy::Proxy;
pub use puppet::Puppet;
pub use queries::{request, request_with};
pub use registry::Registry;
pub use reports::{Alloc, Bind, Event, Holder, Lease, Ports, TaskState};
pub use seat::Seat;
pub use servers::{Consul, Vault, installed};
pub use traffic::{await_answer, await_datagram, call};
pub use wait::{now, scaled_timeout, wait_for, wait_for_within, wait_until};

/// What this machine lacks for a test.
#[derive(Debug)]
pub struct Missing(pub &'static str);

impl Missing {
    pub fn report(&self) {
        let thread = std::thread::current();
        let message = format!("{} needs {}", thread.name().unwrap_or("this test"), self.0);
        assert!(std::env::var_os("CI").is_none(), "{message}");
        // Not `eprintln!`, which libtest hides when a test passes.
        let _ = writeln!(std::io::stderr(), "skipped: {message}");
    }
}

/// Unwraps a `Result<_, Missing>`, or ends the test saying what is missing.
#[macro_export]
macro_rules! need {
    ($result:expr) => {
        match $result {
            Ok(value) => value,
            Err(missing) => return $crate::Missing::report(&missing),
        }
    };
}

/// Asserts that a text holds every one of the parts.
#[macro_export]
macro_rules! assert_mentions {
    ($text:expr, $($part:expr),+ $(,)?) => {{
        let text: &str = &$text.to_string();
        for part in [$($part.to_string()),+] {
            assert!(text.contains(&part), "{part:?} is not in:\n{text}");
        }
    }};
}

pub fn workload() -> PathBuf {
    executable("TASKWARD_WORKLOAD", "workload")
}

pub fn taskward() -> PathBuf {
    executable("TASKWARD_BIN", "taskward")
}

fn executable(variable: &str, name: &str) -> PathBuf {
    let path = std::env::var_os(variable).map(PathBuf::from).unwrap_or_else(|| {
        let workload = std::env::var_os("CARGO_BIN_EXE_workload").map(PathBuf::from);
        // Run by hand, a test is still in `deps`, beside the executables.
        let deps = || Some(std::env::current_exe().ok()?.parent()?.to_owned());
        workload.or_else(deps).expect("the test's own path").with_file_name(name)
    });
    path.canonicalize()
        .unwrap_or_else(|error| panic!("{}: {error}; build the workspace or set {variable}", path.display()))
}

/// A program of the machine's.
pub fn program(name: &'static str) -> Result<PathBuf, Missing> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain([
        "/usr/sbin".into(),
        "/usr/lib/cni".into(),
        "/opt/cni/bin".into(),
    ]);
    directories.map(|directory| directory.join(name)).find(|file| file.is_file()).ok_or(Missing(name))
}

/// A file's text, which is empty if the file does not exist.
pub fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// The sorted names in a directory, which are none if it does not exist.
pub fn names(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

#[track_caller]
pub fn write(path: impl AsRef<Path>, text: &str) {
    let path = path.as_ref();
    if let Err(error) = std::fs::write(path, text) {
        panic!("write {text:?} to {}: {error}", path.display());
    }
}

#[track_caller]
pub fn write_executable(path: impl AsRef<Path>, text: &str) {
    write(&path, text);
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).expect("make it executable");
}

/// Whether this runs in a guest of `cargo xtask vm`.
pub fn is_guest() -> bool {
    std::env::var_os("TASKWARD_GUEST").is_some()
}

/// A chaos scenario's number of kills, and its seed. A long run gives it one in `share` of its kills.
pub fn chaos_settings(share: u64, usual_kills: u64) -> (u64, u64) {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let kills = setting("TASKWARD_CHAOS_KILLS").unwrap_or(usual_kills * share);
    let seed = setting("TASKWARD_CHAOS_SEED").unwrap_or_else(|| fastrand::u32(..).into());
    eprintln!("chaos: seed {seed}; `cargo xtask chaos --kills {kills} --seed {seed}` repeats it");
    (kills.div_ceil(share), seed)
}

/// The shell commands of one of the manual's guides, in order.
pub fn guide_commands(name: &str) -> String {
    let page = read(format!("{}/../docs/guides/{name}.md", env!("CARGO_MANIFEST_DIR")));
    page.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next()).collect()
}
