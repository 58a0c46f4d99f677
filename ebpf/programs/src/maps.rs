//! The maps. The loader pins each under its name here.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, PerCpuArray, RingBuf};

use crate::abi::{
    CauseRecord, FILTER_SIZE, MAX_LEASED_PORTS, MAX_RUNS, PortKey, PortLeases, RING_BYTES, Slot,
    WAKE_RING_BYTES,
};

#[map(name = "slots")]
pub static SLOTS: HashMap<u64, Slot> = HashMap::pinned(MAX_RUNS, BPF_F_NO_PREALLOC);

#[map(name = "causes")]
pub static CAUSES: HashMap<u64, CauseRecord> = HashMap::pinned(MAX_RUNS, BPF_F_NO_PREALLOC);

/// How many keys of `causes` have each remainder by its size. A zero here saves a search, which costs far more.
#[map(name = "filter")]
pub static FILTER: Array<u32> = Array::pinned(FILTER_SIZE, 0);

/// The cgroup id of a run that has had an OOM kill. It only wakes the reader, who finds the kill in `causes`.
#[map(name = "oom_wakeups")]
pub static OOM_WAKEUPS: RingBuf = RingBuf::pinned(WAKE_RING_BYTES, 0);

/// The thread of a run to which the kernel itself has last sent SIGKILL from this processor, and when.
#[map(name = "last_killed")]
pub static LAST_KILLED: PerCpuArray<[u64; 2]> = PerCpuArray::pinned(1, 0);

#[map(name = "leases")]
pub static LEASES: HashMap<PortKey, PortLeases> = HashMap::pinned(MAX_LEASED_PORTS, BPF_F_NO_PREALLOC);

#[map(name = "binds")]
pub static BINDS: RingBuf = RingBuf::pinned(RING_BYTES, 0);

/// Events sent by each source since the reader last emptied this map. It has room for a source for
/// every event that the ring can hold.
#[map(name = "spent")]
pub static SPENT: HashMap<u64, u64> = HashMap::pinned(8192, BPF_F_NO_PREALLOC);

/// One counter: bind events not sent.
#[map(name = "dropped")]
pub static DROPPED: Array<u64> = Array::pinned(1, 0);
