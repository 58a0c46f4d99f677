//! Which allocation gives way when the disk is about to be full.
//!
//! Nomad does not enforce the size of `ephemeral_disk`, and many jobs exceed their default. So being over the size is
//! never reason enough to stop a group.

/// The disk is about to be full when less than a twentieth of it is free, or less than these on a large one.
const RESERVED_BYTES: u64 = 1 << 30;
const RESERVED_INODES: u64 = 20_000;
/// When inodes are short, a file counts as this many bytes.
const FILE_BYTES: u64 = 4096;

/// What an allocation's directory holds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Held {
    pub bytes: u64,
    pub files: u64,
}

/// A filesystem's space or its inodes.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub total: u64,
    pub free: u64,
}

/// How much must be freed for the disk to be out of danger.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shortage {
    Bytes(u64),
    Inodes(u64),
}

impl Shortage {
    pub fn of(bytes: Room, inodes: Room) -> Option<Self> {
        let lacking = |room: Room, reserve: u64| {
            reserve.min(room.total / 20).checked_sub(room.free).filter(|&it| it > 0)
        };
        lacking(bytes, RESERVED_BYTES).map(Self::Bytes).or(lacking(inodes, RESERVED_INODES).map(Self::Inodes))
    }

    /// By how many bytes an allocation exceeds its size. `None` if it does not, or if it holds too little to end the
    /// shortage, as when something else has filled the disk.
    pub fn excess(self, held: Held, size: u64) -> Option<u64> {
        let (weight, would_help) = match self {
            Self::Bytes(lacking) => (held.bytes, held.bytes >= lacking),
            Self::Inodes(lacking) => (held.files.saturating_mul(FILE_BYTES), held.files >= lacking),
        };
        weight.checked_sub(size).filter(|&excess| excess > 0 && would_help)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_large_disk_is_about_to_be_full_only_in_its_last_gibibyte() {
        let no_inodes = Room { total: 0, free: 0 };
        let shortage = |total, free| Shortage::of(Room { total: total * MIB, free: free * MIB }, no_inodes);
        assert_eq!([shortage(100, 5), shortage(1_000_000, 1024)], [None, None]);
        assert_eq!(shortage(100, 4), Some(Shortage::Bytes(MIB)));
        assert_eq!(shortage(1_000_000, 24), Some(Shortage::Bytes(1000 * MIB)));
    }

    #[test]
    fn only_a_group_that_is_over_its_size_and_holds_enough_gives_way() {
        let held = |megabytes, files| Held { bytes: megabytes * MIB, files };
        let shortage = Shortage::Bytes(500 * MIB);
        assert_eq!(shortage.excess(held(900, 1), 300 * MIB), Some(600 * MIB));
        assert_eq!(shortage.excess(held(900, 1), 900 * MIB), None);
        assert_eq!(shortage.excess(held(400, 1), 300 * MIB), None);
        assert_eq!(Shortage::Inodes(100).excess(held(0, 512), MIB), Some(MIB));
        assert_eq!(Shortage::Inodes(100).excess(held(900, 99), MIB), None);
    }
}
