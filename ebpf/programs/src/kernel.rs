//! Reads kernel structures at the offsets that the loader found.

use aya_ebpf::Global;
use aya_ebpf::helpers::{bpf_get_current_task, bpf_probe_read_kernel};

use crate::abi::{Settings, Slot};
use crate::maps::SLOTS;

#[unsafe(no_mangle)]
// SAFETY: all zeroes is a valid `Settings`. The loader overwrites them.
pub static SETTINGS: Global<Settings> = Global::new(unsafe { core::mem::zeroed() });

/// Reads one setting. Volatile, or the compiler would fold in the zeroes above.
macro_rules! setting {
    ($($field:ident).+) => {{
        let settings = (&raw const $crate::kernel::SETTINGS).cast::<$crate::abi::Settings>();
        // SAFETY: `Global` is a transparent wrapper, and nothing writes it after the load.
        unsafe { (&raw const (*settings).$($field).+).read_volatile() }
    }};
}

/// Reads the field of the structure at `$base` that the named offset locates.
macro_rules! field {
    ($base:expr, $offset:ident) => {
        $crate::kernel::read($base + u64::from($crate::kernel::setting!(offsets.$offset)))
    };
}

pub(crate) use {field, setting};

/// How far below its run's cgroup a process is still recognised.
const MAX_CGROUP_DEPTH: u32 = 16;
/// `MAX_PID_NS_LEVEL` in `linux/pid_namespace.h`.
const MAX_PID_LEVEL: u32 = 32;
/// `PIDTYPE_TGID` in `linux/pid_types.h`.
const THREAD_GROUP: u64 = 1;

/// `T` must be plain integers.
#[inline(always)]
pub fn read<T>(address: u64) -> Option<T> {
    // SAFETY: the helper checks the address, and fails instead of faulting.
    unsafe { bpf_probe_read_kernel(address as *const T).ok() }
}

/// A pointer that the verifier tracks, as a plain number. It allows no arithmetic on such a
/// pointer, but does not follow one through a helper's copy.
#[inline(always)]
pub fn address_of<T>(pointer: *const T) -> Option<u64> {
    read(&raw const pointer as u64)
}

/// The current thread's `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(u64);

/// The run that a process belongs to.
#[derive(Clone, Copy)]
pub struct Run {
    pub cgroup: u64,
    pub slot: *mut Slot,
}

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper takes no arguments and cannot fail.
        Self(unsafe { bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn signal(self) -> Option<u64> {
        field!(self.0, task_signal)
    }

    #[inline(always)]
    pub fn leader(self) -> Option<u64> {
        field!(self.0, task_leader)
    }

    /// The nearest cgroup, going up, that has a slot: a task may make cgroups beneath its own.
    #[inline(always)]
    pub fn run(self) -> Option<Run> {
        let css_set: u64 = field!(self.0, task_css_set)?;
        let mut cgroup: u64 = field!(css_set, css_set_cgroup)?;
        for _ in 0..MAX_CGROUP_DEPTH {
            let parent: u64 = field!(cgroup, cgroup_parent_css)?;
            if parent == 0 {
                break;
            }
            let node: u64 = field!(cgroup, cgroup_node)?;
            let id: u64 = field!(node, node_id)?;
            if let Some(slot) = SLOTS.get_ptr_mut(id) {
                return Some(Run { cgroup: id, slot });
            }
            cgroup = field!(parent, css_cgroup)?;
        }
        None
    }

    /// The process's id as the given pid namespace sees it. The helper for this fails when the
    /// process is in a namespace beneath that one.
    #[inline(always)]
    pub fn pid_in(self, namespace: u32) -> Option<u32> {
        let pid: u64 = field!(self.signal()? + THREAD_GROUP * 8, signal_pids)?;
        let deepest: u32 = field!(pid, pid_level)?;
        let mut upid = pid + u64::from(setting!(offsets.pid_numbers));
        for level in 0..=MAX_PID_LEVEL {
            if level > deepest {
                break;
            }
            let candidate: u64 = field!(upid, upid_namespace)?;
            if field!(candidate, pid_namespace_inode) == Some(namespace) {
                return field!(upid, upid_nr);
            }
            upid += u64::from(setting!(offsets.upid_size));
        }
        None
    }
}
