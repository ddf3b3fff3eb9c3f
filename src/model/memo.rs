//! A thread-safe cache for the results of pure functions.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Mutex, MutexGuard, PoisonError},
};

pub struct Memo<K, V>(Mutex<HashMap<K, V>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    /// The lock is not held while computing, so two threads may both compute; the first result is kept.
    pub fn get(&self, key: K, compute: impl FnOnce() -> V) -> V {
        if let Some(known) = lock(&self.0).get(&key) {
            return known.clone();
        }
        let value = compute();
        lock(&self.0).entry(key).or_insert(value).clone()
    }

    pub fn retain(&self, is_kept: impl Fn(&V) -> bool) {
        lock(&self.0).retain(|_, value| is_kept(value));
    }
}

/// No lock here guards an invariant that a panic could break, so poisoning is ignored.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
