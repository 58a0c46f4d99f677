//! What the witness prints, which the judge works out again to check every byte.

use std::hash::{DefaultHasher, Hash, Hasher};

/// One write of a run, to its standard output if the number is even. It is short enough to be atomic,
/// and its bytes are any at all.
pub fn chunk(who: &str, number: u64) -> Vec<u8> {
    let mut seed = DefaultHasher::new();
    (who, number).hash(&mut seed);
    let mut random = fastrand::Rng::with_seed(seed.finish());
    let mut bytes = vec![0; random.usize(8..600)];
    random.fill(&mut bytes);
    bytes
}
