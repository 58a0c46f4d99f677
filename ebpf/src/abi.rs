//! The layout of everything that crosses between the programs and user space.
//!
//! This file is compiled into both sides. The map types are a stored format: pinned maps outlive
//! the binary that made them, so a change to one needs a new [`FORMAT`] and a migration.
//! No type here has padding or an invalid bit pattern.

/// Version of the pinned maps.
pub const FORMAT: u32 = 1;

pub const MAX_RUNS: u32 = 16_384;
pub const MAX_LEASED_PORTS: u32 = 32_768;
/// How many addresses can hold a lease on one port number.
pub const LEASES_PER_PORT: usize = 8;
pub const RING_BYTES: u32 = 512 * 1024;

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
