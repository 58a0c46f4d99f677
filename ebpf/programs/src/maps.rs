//! The maps. The loader pins each under its name here.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, RingBuf};

use crate::abi::{MAX_LEASED_PORTS, MAX_RUNS, PortKey, PortLeases, RING_BYTES, Slot};

#[map(name = "slots")]
pub static SLOTS: HashMap<u64, Slot> = HashMap::pinned(MAX_RUNS, BPF_F_NO_PREALLOC);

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
