//! What the probe and the benchmark agree on.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Names the pipe into which a probe writes its clock's readings, eight bytes each.
pub const REPORTS: &str = "PROBE_REPORTS";
/// How many blocks a flood has.
pub const BLOCKS: &str = "PROBE_BLOCKS";
/// Set if descriptor 3 awaits a line that says it is ready.
pub const NOTIFY: &str = "PROBE_NOTIFY";

pub const BLOCK_BYTES: usize = 64 * 1024;
const LINE_BYTES: usize = 128;

pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().expect("a time after the boot")
}

/// One write of a flood: numbered lines, of which the first has the block's number too.
pub struct Block(Vec<u8>);

impl Default for Block {
    fn default() -> Self {
        let line = |number| format!("{number:.>width$}\n", width = LINE_BYTES - 1).into_bytes();
        Self((0..BLOCK_BYTES / LINE_BYTES).flat_map(line).collect())
    }
}

impl Block {
    pub fn numbered(&mut self, number: usize) -> &[u8] {
        self.0[..16].copy_from_slice(format!("{number:016}").as_bytes());
        &self.0
    }
}
