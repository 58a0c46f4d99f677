//! Reads kernel structures at the offsets that the loader found.

use aya_ebpf::Global;
use aya_ebpf::helpers::generated::bpf_get_current_ancestor_cgroup_id;
use aya_ebpf::helpers::{bpf_get_current_task, bpf_ktime_get_boot_ns, bpf_probe_read_kernel};

use crate::abi::{CauseRecord, FILTER_SIZE, ProcessRecord, Settings, Slot};
use crate::maps::{CAUSES, FILTER, SLOTS};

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

pub(crate) use field;
pub(crate) use setting;

/// From `linux/sched/signal.h`.
pub const SIGNAL_GROUP_EXIT: u32 = 0x4;
/// How far below its run's cgroup a process is still recognised.
pub const MAX_CGROUP_DEPTH: u32 = 16;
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

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments and cannot fail.
    unsafe { bpf_ktime_get_boot_ns() }
}

#[inline(always)]
pub fn may_have_causes(cgroup: u64) -> bool {
    FILTER.get(cgroup as u32 % FILTER_SIZE).is_some_and(|&count| count != 0)
}

/// Rules out, far more cheaply than [`Task::run`] does, that the current process has a record of causes.
#[inline(always)]
pub fn current_may_have_causes() -> bool {
    // SAFETY: the helper takes a plain number, and returns zero for a level below the process's cgroup.
    let ids = (1..=MAX_CGROUP_DEPTH as i32).map(|level| unsafe { bpf_get_current_ancestor_cgroup_id(level) });
    ids.take_while(|&id| id != 0).any(may_have_causes)
}

/// A thread's `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

/// The run that a process belongs to.
#[derive(Clone, Copy)]
pub struct Run {
    pub cgroup: u64,
    pub slot: *mut Slot,
}

impl Run {
    /// The nearest cgroup, going up, that has a slot: a task may make cgroups beneath its own. `load` reads a
    /// word of the kernel's, and only the ids that pass `is_candidate` are looked up.
    #[inline(always)]
    pub fn of_cgroup(
        mut cgroup: u64,
        load: impl Fn(u64) -> Option<u64>,
        is_candidate: impl Fn(u64) -> bool,
    ) -> Option<Self> {
        let at = |base: u64, offset: u32| load(base + u64::from(offset));
        for _ in 0..MAX_CGROUP_DEPTH {
            let parent = at(cgroup, setting!(offsets.cgroup_parent_css))?;
            if parent == 0 {
                break;
            }
            let id = at(at(cgroup, setting!(offsets.cgroup_node))?, setting!(offsets.node_id))?;
            if is_candidate(id)
                && let Some(slot) = SLOTS.get_ptr_mut(id)
            {
                return Some(Self { cgroup: id, slot });
            }
            cgroup = at(parent, setting!(offsets.css_cgroup))?;
        }
        None
    }

    #[inline(always)]
    pub fn causes(self) -> Option<&'static mut CauseRecord> {
        // SAFETY: a map value stays valid while the program runs. Another processor may write it too, which can
        // mix two records but cannot make an invalid one.
        CAUSES.get_ptr_mut(self.cgroup).map(|causes| unsafe { &mut *causes })
    }

    #[inline(always)]
    pub fn slot(self) -> Slot {
        // SAFETY: a map value stays valid while the program runs.
        unsafe { self.slot.read_volatile() }
    }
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

    #[inline(always)]
    pub fn cgroup(self, load: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let css_set = load(self.0 + u64::from(setting!(offsets.task_css_set)))?;
        load(css_set + u64::from(setting!(offsets.css_set_cgroup)))
    }

    #[inline(always)]
    pub fn run(self) -> Option<Run> {
        Run::of_cgroup(self.cgroup(read)?, read, |_| true)
    }

    #[inline(always)]
    pub fn command(self) -> Option<[u8; 16]> {
        field!(self.leader()?, task_comm)
    }

    #[inline(always)]
    pub fn describe(self, process: &mut ProcessRecord) {
        process.pid = self.pid_in(setting!(pid_namespace)).unwrap_or(0).into();
        process.command = self.command().unwrap_or_default();
    }

    /// Whether the process is the first of its pid namespace.
    #[inline(always)]
    pub fn is_init(self) -> Option<bool> {
        let pid: u64 = field!(self.signal()? + THREAD_GROUP * 8, signal_pids)?;
        let level: u32 = field!(pid, pid_level)?;
        let upid = pid + u64::from(setting!(offsets.pid_numbers) + level * setting!(offsets.upid_size));
        field!(upid, upid_nr).map(|number: u32| number == 1)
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
