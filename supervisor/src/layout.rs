//! Where everything of one data directory lives, on disk and in the cgroup tree.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use taskward_sys::cgroup::{self, Cgroup};
use taskward_sys::confined::Dir;
use taskward_sys::{On, Result};

#[derive(Clone, Debug)]
pub struct Layout {
    root: PathBuf,
    allocs: PathBuf,
}

macro_rules! paths {
    ($($(#[$doc:meta])* $name:ident = $path:literal;)*) => {
        impl Layout {$(
            $(#[$doc])*
            pub fn $name(&self) -> PathBuf {
                self.root.join($path)
            }
        )*}
    };
}

paths! {
    /// A link to the socket in `sockets`.
    api_socket = "api.sock";
    /// A tmpfs, so that a new agent needs no free inode of the disk to listen.
    sockets = "sockets";
    agent_pid = "agent.pid";
    supervisor_pid = "supervisor.pid";
    store = "state.db";
    /// The directory of allocations or, with `client.alloc_dir`, a link to it.
    allocs_link = "alloc";
    /// A BPF filesystem.
    pins = "bpf";
    /// For root only, and on disk.
    records = "records";
    agent_lock = "records/agent.lock";
    supervisor_lock = "records/supervisor.lock";
    cgroup_parent_record = "records/cgroup_parent";
    /// For root only, and a tmpfs, so that using it never waits on a disk.
    runtime = "run";
    supervisor_socket = "run/supervisor.sock";
    supervisor_errors = "run/supervisor.err";
    holder_lock = "run/holder.lock";
    holder_errors = "run/holder.err";
    holder_socket = "run/holder-v1.sock";
    pipes = "run/pipes";
    /// The exits that the agent has not stored.
    exit_journal = "records/exits.v1.json";
    /// Changes that the store could not take, for the next agent of this boot.
    unstored = "run/unstored-v1.json";
    /// The job that the agent was working on when it crashed, and all such crashes of this boot.
    crash_note = "run/crash-v1";
    crashes = "run/crashes-v1.json";
    /// Where the latest agent read its configuration.
    config_record = "run/config-paths-v1.json";
    /// The end of each collected allocation's output.
    kept_output = "records/output-v1";
    /// A directory for each allocation that has a network namespace.
    networks = "run/networks-v1";
    /// Where the CNI plugins note the addresses in use.
    addresses = "run/addresses";
    /// Files and mounts made for allocations, beyond their tasks' reach.
    staging = "run/staging";
    /// Names the Engine that has, or had, containers of ours.
    engine_record = "records/docker_socket";
    pulled_images = "records/images.v1.json";
    /// Hook state: what hooks have provided to tasks, tokens included, for as long as their allocations live.
    hook_state = "run/supplies-v1";
    /// The tokens of tasks that have ended, until their issuers have revoked them.
    revocations = "run/revocations-v1";
    /// A directory for each live allocation whose templates have a `source`.
    template_sources = "records/template-sources-v1";
    variables = "records/variables.v1.json";
    /// The key with which a standalone node signs its tasks' identities.
    identity_key = "run/identity-key-v1";
    dynamic_volumes = "records/volumes.v1.json";
    /// Names the Consul that has, or had, services of ours.
    consul_record = "records/consul_address";
    /// The services that we may have registered with the servers.
    nomad_services = "records/services.v1.json";
    /// Downloads, each named by a digest of the request for it.
    artifact_cache = "records/artifacts";
    /// Where artifacts are unpacked, by a user that is not root.
    fetches = "fetch";
    /// A directory for each driver plugin: how to reach its process, and the runs that it has.
    plugins = "run/plugins-v1";
    /// What each driver plugin last said of itself.
    plugin_descriptions = "records/plugins-v1";
    /// The output of `java -version` and its like.
    program_versions = "records/versions-v1";
    /// The sockets of CSI plugins, and the places where they mount volumes.
    csi = "csi";
    /// A file for each CSI volume that an allocation may have claimed.
    csi_claims = "records/csi-claims-v1";
}

impl Layout {
    /// The directory must exist, since its canonical path is its identity.
    pub fn open(data_dir: &Path) -> Result<Self> {
        let root = data_dir.canonicalize().on("find the data directory", data_dir)?;
        let allocs = root.join("alloc");
        Ok(Self { allocs: allocs.canonicalize().unwrap_or(allocs), root })
    }

    /// Tasks write beneath this directory, so nothing in it can be trusted.
    pub fn allocs(&self) -> PathBuf {
        self.allocs.clone()
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The recorded parent of our cgroups, relative to the v2 root.
    pub fn cgroup_parent(&self) -> Result<Option<String>> {
        let path = self.cgroup_parent_record();
        match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => Ok(Some(other.on("read", path)?.trim_end().to_owned())),
        }
    }

    /// The cgroup that holds every run, if an agent has ever chosen one.
    pub fn cgroup_tree(&self) -> Result<Option<Cgroup>> {
        let Some(parent) = self.cgroup_parent()? else { return Ok(None) };
        Ok(Some(cgroup::root()?.child(&parent).child(&self.instance())))
    }

    /// An id that distinguishes this data directory's cgroups, containers and services from another's.
    pub fn instance(&self) -> String {
        let digest = Sha256::digest(self.root.as_os_str().as_bytes());
        hex::encode(&digest[..8])
    }
}

/// A path to a socket that fits in a socket address, however long the real one is.
pub struct SocketPath {
    path: PathBuf,
    /// A long path is replaced by one that leads through this descriptor.
    _parent: Option<Dir>,
}

impl SocketPath {
    pub fn new(socket: &Path) -> Result<Self> {
        const SUN_PATH: usize = 108;
        Ok(match (socket.parent(), socket.file_name()) {
            (Some(parent), Some(name)) if socket.as_os_str().len() >= SUN_PATH => {
                let parent = Dir::trusted(parent)?;
                Self { path: parent.handle_path().join(name), _parent: Some(parent) }
            }
            _ => Self { path: socket.into(), _parent: None },
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Binds or connects through a [`SocketPath`].
pub fn with_socket_path<T>(
    operation: &'static str,
    socket: &Path,
    use_path: impl FnOnce(&Path) -> io::Result<T>,
) -> Result<T> {
    use_path(SocketPath::new(socket)?.path()).on(operation, socket)
}
