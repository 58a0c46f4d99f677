//! The kernel's record of exits, their causes, and binds.
//!
//! [`install`] loads the programs and pins them, so they go on working when every process that
//! used them is dead. The handles reopen the pinned maps: [`Slots`] for exits, [`CauseRecords`] for
//! what led to them, [`Leases`] for the port guard and [`Binds`] for what it saw.

#[expect(dead_code, reason = "shared with the programs, which use the rest")]
mod abi;
mod btf;
mod causes;
mod error;
mod feature;
mod install;
mod offsets;
mod pins;
mod ports;
mod slots;

pub use abi::{LEASES_PER_PORT, MAX_RUNS, PROBE_MARK};
pub use causes::{CauseRecords, OomWakeups, Pauses};
pub use error::Error;
pub use feature::Feature;
pub use install::{Attachment, Refusals, install, is_installed, uninstall};
pub use ports::{Bind, BindOutcome, Binds, Leases, Protocol};
pub use slots::{CgroupLocation, RecordedExit, Slots, Tag};

macro_rules! plain_data {
    ($($type:ty),*) => {$(
        // SAFETY: `repr(C)` integers with no padding, as `abi` promises and `layout` tests.
        unsafe impl aya::Pod for $type {}
    )*};
}

plain_data!(abi::Slot, abi::CauseRecord, abi::PortKey, abi::PortLeases, abi::BindEvent, abi::Settings);

/// Decodes a name that ends in a null. A process chooses its own name, which must not reach a terminal as it is.
fn name(bytes: &[u8]) -> String {
    let bytes = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(bytes).replace(char::is_control, "\u{fffd}")
}

fn owner_words(owner: u128) -> abi::Owner {
    [(owner >> 64) as u64, owner as u64]
}

#[cfg(test)]
mod layout {
    use super::abi::*;

    /// Pinned maps outlive the binary. If this fails, raise `FORMAT` and write a migration.
    #[test]
    fn the_pinned_format_is_unchanged_and_has_no_padding() {
        assert_eq!(FORMAT, 1);
        assert_eq!(size_of::<Slot>(), 16 + 4 * 4 + 8 + 4 + 2 * 2);
        assert_eq!(size_of::<PortKey>(), 8 + 8);
        assert_eq!(size_of::<SenderRecord>(), 24 + 16 + 16 + 8 + 384);
        assert_eq!(size_of::<SignalRecord>(), 3 * 8 + 8 + 24 + 448);
        assert_eq!(size_of::<CauseRecord>(), 7 * 504 + 2 * (16 + 16 + 8) + 4 * (4 * 8 + 24) + 4 * 8 + 16);
        assert_eq!(size_of::<PortLeases>(), 8 + 8 * (16 + 16));
        assert_eq!(size_of::<BindEvent>(), 8 + 8 + 3 * 16 + 2 * 4 + 4 * 2);
    }
}
