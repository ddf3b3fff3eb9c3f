//! A map's entries, sorted by key. A fleet has a million maps of a few entries, which a B-tree would
//! make several times as large.

use std::sync::Arc;

const SMALL: usize = 32;

#[derive(Clone, Debug)]
pub struct Entries<V>(Vec<(Arc<str>, V)>);

impl<V> Default for Entries<V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<V> std::ops::Deref for Entries<V> {
    type Target = [(Arc<str>, V)];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<V: Default> Entries<V> {
    fn position(&self, key: &str) -> Result<usize, usize> {
        self.0
            .binary_search_by(|(entry_key, _)| entry_key.bytes().cmp(key.bytes()))
    }

    pub fn value(&self, key: &str) -> Option<&V> {
        // A scan is quick, since most keys differ in length, and comparing lengths reads none of their bytes.
        if self.0.len() <= SMALL {
            return self
                .0
                .iter()
                .find(|(entry_key, _)| **entry_key == *key)
                .map(|(_, value)| value);
        }
        self.position(key).ok().map(|position| &self.0[position].1)
    }

    /// The value of `key`, which is added if it is absent.
    pub fn slot(&mut self, key: impl AsRef<str> + Into<Arc<str>>) -> &mut V {
        let position = match self.position(key.as_ref()) {
            Ok(position) => position,
            Err(position) => {
                self.0.insert(position, (key.into(), V::default()));
                position
            }
        };
        &mut self.0[position].1
    }
}

/// If a key is repeated, its last entry wins.
impl<V> FromIterator<(Arc<str>, V)> for Entries<V> {
    fn from_iter<I: IntoIterator<Item = (Arc<str>, V)>>(entries: I) -> Self {
        let mut entries = Vec::from_iter(entries);
        sort(&mut entries);
        Self(entries)
    }
}

/// Separate from `from_iter`, so that the sort is compiled once and not for each kind of iterator.
fn sort<V>(entries: &mut Vec<(Arc<str>, V)>) {
    if !entries.is_sorted_by(|a, b| a.0 < b.0) {
        entries.reverse();
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        entries.dedup_by(|a, b| a.0 == b.0);
    }
    entries.shrink_to_fit();
}
