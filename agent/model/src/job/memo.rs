//! Remembers the last result of a computation that a job can make slow.

use std::sync::{Arc, Mutex, PoisonError};

/// A memo is no part of its owner's value, so all memos are equal.
#[derive(Clone, Debug, Default)]
pub struct Memo<K, V>(Arc<Mutex<Option<(K, V)>>>);

impl<K, V: Copy> Memo<K, V> {
    /// Returns the remembered result if it still `holds`, and otherwise computes a new one.
    pub fn get(&self, holds: impl FnOnce(&K, V) -> bool, compute: impl FnOnce() -> (K, V)) -> V {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|(key, value)| !holds(key, *value));
        last.get_or_insert_with(compute).1
    }
}

impl<K, V> PartialEq for Memo<K, V> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
