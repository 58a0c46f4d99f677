//! The kernel's record of exits and binds.
//!
//! [`install`] loads the programs and pins them, so they go on working when every process that
//! used them is dead. The handles reopen the pinned maps: [`Slots`] for exits, [`Leases`] for the
//! port guard and [`Binds`] for what it saw.

#[expect(dead_code, reason = "shared with the programs, which use the rest")]
mod abi;
mod btf;
mod error;
mod install;
mod offsets;
mod pins;
mod ports;
mod slots;

pub use abi::{LEASES_PER_PORT, PROBE_MARK};
pub use error::Error;
pub use install::{Attachment, Installed, install, uninstall};
pub use ports::{Bind, BindOutcome, Binds, Leases, Protocol};
pub use slots::{CgroupLocation, RecordedExit, Slots, Tag};

macro_rules! plain_data {
    ($($type:ty),*) => {$(
        // SAFETY: `repr(C)` integers with no padding, as `abi` promises and `layout` tests.
        unsafe impl aya::Pod for $type {}
    )*};
}

plain_data!(abi::Slot, abi::PortKey, abi::PortLeases, abi::BindEvent, abi::Settings);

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
        assert_eq!(size_of::<PortLeases>(), 8 + 8 * (16 + 16));
        assert_eq!(size_of::<BindEvent>(), 8 + 8 + 3 * 16 + 2 * 4 + 4 * 2);
    }
}
