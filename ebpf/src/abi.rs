//! The layout of everything that crosses between the programs and user space.
//!
//! This file is compiled into both sides. The map types are a stored format: pinned maps outlive
//! the binary that made them, so a change to one needs a new [`FORMAT`] and a migration. A map can be
//! added without one, if an absent entry in it means that nothing is known.
//! No type here has padding or an invalid bit pattern.

/// Version of the pinned maps.
pub const FORMAT: u32 = 1;

pub const MAX_RUNS: u32 = 16_384;
pub const MAX_LEASED_PORTS: u32 = 32_768;
/// How many addresses can hold a lease on one port number.
pub const LEASES_PER_PORT: usize = 8;
pub const RING_BYTES: u32 = 512 * 1024;
pub const WAKE_RING_BYTES: u32 = 64 * 1024;

/// `SO_MARK` of the agent's own trial binds, which the host hooks pass over. Setting a mark takes
/// a capability, so an ordinary process cannot hide behind it.
pub const PROBE_MARK: u32 = 0x7477_7072;

/// Whoever holds leases. Opaque to the kernel, which only compares. Zero is the host's processes.
pub type Owner = [u64; 2];

/// An IPv6 address in network order. IPv4 is mapped, as `::ffff:a.b.c.d`.
pub type Address = [u32; 4];

/// One run, keyed by the id of its cgroup. Reserved before the spawn, so an exit always has room.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Slot {
    pub owner: Owner,
    /// Tells the owner's runs apart in bind events.
    pub member: u32,
    /// Inode of the pid namespace in which `pid` is the main process.
    pub pid_namespace: u32,
    /// Zero until armed.
    pub pid: u32,
    /// As `wait` would give it.
    pub status: u32,
    /// `CLOCK_BOOTTIME` of the exit.
    pub time: u64,
    /// `EXIT_*` bits, written last. Zero while the process lives.
    pub flags: u32,
    /// Non-zero once the OOM killer has ended any process of the run. Not among the flags, since
    /// another processor may be writing those.
    pub oom_killed: u16,
    /// Non-zero if the cgroup lies outside the runs' tree, where only the host's hooks see its binds.
    pub outside: u16,
}

pub const EXIT_RECORDED: u32 = 1;
/// The process never reached its program, so `status` is the launcher's and not the task's.
pub const EXIT_BEFORE_EXEC: u32 = 2;
pub const EXIT_OOM_VICTIM: u32 = 4;

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PortKey {
    /// The namespace's cookie, which unlike its inode is never reused.
    pub netns: u64,
    pub port: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Lease {
    pub address: Address,
    pub owner: Owner,
}

/// Every lease on one port number, together, because a wildcard bind meets them all.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct PortLeases {
    pub count: u64,
    pub leases: [Lease; LEASES_PER_PORT],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct BindEvent {
    /// `CLOCK_BOOTTIME`.
    pub time: u64,
    pub netns: u64,
    /// Set with [`FROM_RUN`], like `member`.
    pub owner: Owner,
    pub address: Address,
    pub command: [u8; 16],
    pub member: u32,
    /// In the loader's pid namespace, or zero for a process outside it.
    pub pid: u32,
    pub port: u16,
    pub protocol: u16,
    /// A `BIND_*` value.
    pub outcome: u16,
    pub flags: u16,
}

/// About to bind a leased port. The kernel has no hook for a failure, so none is reported.
pub const BIND_ATTEMPTED: u16 = 1;
pub const BIND_SUCCEEDED: u16 = 2;
pub const BIND_REFUSED: u16 = 3;

pub const FROM_RUN: u16 = 1;
/// An IPv6 socket that takes IPv4 too.
pub const DUAL_STACK: u16 = 2;

pub const TCP: u16 = 6;
pub const UDP: u16 = 17;

/// What may explain a run's end, keyed like its [`Slot`] and reserved with it.
///
/// Each kind of signal has a place of its own, so no number of others can push out the one that matters.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CauseRecord {
    /// By `SIGNAL_*` kind.
    pub signals: [SignalRecord; SIGNAL_KINDS],
    /// The latest bind, until it succeeds.
    pub attempt: BindRecord,
    /// The latest bind that had not succeeded when the next began.
    pub failed: BindRecord,
    /// Kill number `n`, from 0, is at `n % OOM_KILLS_KEPT`.
    pub oom_kills: [OomRecord; OOM_KILLS_KEPT],
    pub oom_count: u64,
    /// How often the memory cgroup had run out at the last kill.
    pub limit_hits: u64,
    /// The mask of signals that the main process had not taken when it exited.
    pub pending_at_exit: u64,
    /// How often the main process's last thread had slept when it exited.
    pub sleeps_at_exit: u64,
    /// The name of a process that was killed because its pid namespace ended.
    pub left_behind: [u8; 16],
}

/// The kinds are described with the fields of `taskward_causes::Causes` that have the same names.
pub const SIGNAL_FATAL: usize = 0;
pub const SIGNAL_STOP_REQUEST: usize = 1;
pub const SIGNAL_HANDLED: usize = 2;
pub const SIGNAL_CRASH: usize = 3;
pub const SIGNAL_TO_CHILD: usize = 4;
/// SIGSTOP and its like, to any process of the run.
pub const SIGNAL_PAUSE: usize = 5;
/// A write to `cgroup.freeze`, of which only the time and the sender are recorded.
pub const SIGNAL_FREEZE: usize = 6;
pub const SIGNAL_KINDS: usize = 7;

/// How many counters there are in the map `filter`.
pub const FILTER_SIZE: u32 = 16_384;

pub const OOM_KILLS_KEPT: usize = 4;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct SignalRecord {
    /// `CLOCK_BOOTTIME`, or zero if there has been no such signal.
    pub time: u64,
    /// A fault's address, or a refused system call's number.
    pub detail: u64,
    /// How often the target thread had slept.
    pub sleeps: u64,
    pub code: i32,
    pub signal: u16,
    /// An `ORIGIN_*` value.
    pub origin: u8,
    /// Non-zero if the kernel had begun to end the process with this signal, which no later one can change.
    pub is_final: u8,
    pub target: ProcessRecord,
    /// Valid with [`ORIGIN_PROCESS`].
    pub sender: SenderRecord,
}

pub const ORIGIN_KERNEL: u8 = 0;
pub const ORIGIN_PROCESS: u8 = 1;
pub const ORIGIN_FAULT: u8 = 2;
pub const ORIGIN_INIT_ENDED: u8 = 3;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ProcessRecord {
    /// In the loader's pid namespace, or zero for a process outside it.
    pub pid: u64,
    pub command: [u8; 16],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct SenderRecord {
    pub process: ProcessRecord,
    pub parent_command: [u8; 16],
    /// Valid with [`RELATION_OTHER_RUN`].
    pub owner: Owner,
    pub uid: u32,
    /// A `RELATION_*` value.
    pub relation: u8,
    /// Non-zero if `cgroup` reaches the root.
    pub is_whole: u8,
    pub cgroup_bytes: u16,
    /// The names of its cgroup and of those above it, innermost first, each ending in a null.
    pub cgroup: [u8; CGROUP_PATH_BYTES + CGROUP_NAME_BYTES],
}

/// No name is added to a path that has reached this length.
pub const CGROUP_PATH_BYTES: usize = 256;
pub const CGROUP_NAME_BYTES: usize = 128;

pub const RELATION_OUTSIDER: u8 = 0;
pub const RELATION_SAME_PROCESS: u8 = 1;
pub const RELATION_SAME_RUN: u8 = 2;
pub const RELATION_OTHER_RUN: u8 = 3;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct BindRecord {
    /// `CLOCK_BOOTTIME`, or zero if there is none.
    pub time: u64,
    pub netns: u64,
    pub address: Address,
    pub port: u16,
    pub protocol: u16,
    /// [`DUAL_STACK`], [`LACKS_PRIVILEGE`] and [`BOUND_ANOTHER`].
    pub flags: u32,
}

pub const LACKS_PRIVILEGE: u32 = 4;
pub const BOUND_ANOTHER: u32 = 8;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct OomRecord {
    pub time: u64,
    pub victim: ProcessRecord,
    /// Zero if there is no limit.
    pub limit_pages: u64,
    pub peak_pages: u64,
    pub is_at_limit: u64,
}

/// Byte offsets of kernel fields, read from BTF at load, since Rust emits no CO-RE relocations.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Offsets {
    pub task_signal: u32,
    pub task_leader: u32,
    pub task_flags: u32,
    pub task_exit_code: u32,
    pub task_comm: u32,
    pub task_css_set: u32,
    pub signal_live: u32,
    pub signal_flags: u32,
    pub signal_exit_code: u32,
    pub signal_pids: u32,
    pub signal_oom_mm: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub upid_size: u32,
    pub upid_nr: u32,
    pub upid_namespace: u32,
    pub pid_namespace_inode: u32,
    pub css_set_cgroup: u32,
    pub cgroup_parent_css: u32,
    pub css_cgroup: u32,
    pub cgroup_node: u32,
    pub node_id: u32,
    pub sock_protocol: u32,
    pub sock_mark: u32,
    pub sock_port: u32,
    pub sock_address4: u32,
    pub sock_address6: u32,
    /// In bits: it is a bitfield.
    pub sock_v6only_bit: u32,
    pub sock_net: u32,
    pub net_first_open_port: u32,
    pub task_cred: u32,
    pub cred_capabilities: u32,
    pub task_pid: u32,
    pub task_parent: u32,
    pub task_sleeps: u32,
    pub task_blocked: u32,
    pub task_real_blocked: u32,
    pub task_pending: u32,
    pub task_sighand: u32,
    pub signal_pending: u32,
    pub sighand_actions: u32,
    pub action_size: u32,
    pub action_handler: u32,
    pub node_name: u32,
    pub css_set_memory: u32,
    pub css_parent: u32,
    pub memcg_usage: u32,
    pub memcg_limit: u32,
    pub memcg_peak: u32,
    pub memcg_limit_hits: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Settings {
    pub offsets: Offsets,
    /// Inode of the pid namespace in which events give pids.
    pub pid_namespace: u32,
    /// Non-zero to refuse leased ports to host processes too.
    pub enforce_host: u32,
}
