//! Which parts of one value come from a source.

use std::collections::BTreeSet;

use crate::model::key::KeyPath;

/// In a path, any key of a map and any position of a list.
pub const ANY: &str = "*";
/// Past these limits more of a value counts, never less.
const MAX_DEPTH: usize = 12;
const MAX_PATHS: usize = 256;

/// The empty path stands for the whole value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Parts(BTreeSet<KeyPath>);

impl Parts {
    pub fn whole() -> Self {
        Self::from_iter([KeyPath::default()])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_whole(&self) -> bool {
        self.0.contains(&KeyPath::default())
    }

    pub fn paths(&self) -> impl Iterator<Item = &KeyPath> {
        self.0.iter()
    }

    /// Returns whether any path was new.
    pub fn add(&mut self, more: Self) -> bool {
        let before = self.0.len();
        self.0.extend(more.0);
        self.0.len() > before
    }

    /// The parts of the inner value at `key`, which may be `ANY`.
    pub fn at(&self, key: &str) -> Self {
        let inner = |path: &KeyPath| match path.split_first() {
            None => Some(KeyPath::default()),
            Some((first, rest)) => {
                (first == key || first == ANY || key == ANY).then(|| rest.iter().collect())
            }
        };
        self.paths().filter_map(inner).collect()
    }

    /// The parts of an outer value that holds this value at `key`.
    pub fn under(&self, key: &str) -> Self {
        let outer = |path: &KeyPath| {
            [key]
                .into_iter()
                .chain(path.iter().map(String::as_str))
                .take(MAX_DEPTH)
                .collect::<KeyPath>()
        };
        if self.0.len() > MAX_PATHS {
            Self::whole().under(key)
        } else {
            self.paths().map(outer).collect()
        }
    }

    /// The parts of a value that is computed from this value in some way that is not followed.
    pub fn blurred(&self) -> Self {
        if self.is_empty() {
            Self::default()
        } else {
            Self::whole()
        }
    }
}

impl FromIterator<KeyPath> for Parts {
    fn from_iter<I: IntoIterator<Item = KeyPath>>(paths: I) -> Self {
        Self(paths.into_iter().collect())
    }
}

impl FromIterator<Parts> for Parts {
    fn from_iter<I: IntoIterator<Item = Parts>>(all: I) -> Self {
        Self(all.into_iter().flat_map(|parts| parts.0).collect())
    }
}
