//! A short digest of a list of strings.

use sha2::{Digest, Sha256};

pub fn digest(parts: &[&str]) -> u64 {
    digest_bytes(&parts.iter().map(|part| part.as_bytes()).collect::<Vec<_>>())
}

/// Digests are stored, so this function must never change.
pub fn digest_bytes(parts: &[&[u8]]) -> u64 {
    let digest =
        parts.iter().fold(Sha256::new(), |hash, part| hash.chain_update(part).chain_update([0])).finalize();
    digest.iter().take(8).fold(0, |number, &byte| number << 8 | u64::from(byte))
}
