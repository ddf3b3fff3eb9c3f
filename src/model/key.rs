//! Paths to values inside a document.

use std::{fmt, ops::Deref};

/// Map keys and list positions from a document's top down to one value.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyPath(Vec<String>);

impl KeyPath {
    pub fn dotted(text: &str) -> Self {
        text.split('.').filter(|part| !part.is_empty()).collect()
    }

    pub fn child(&self, key: impl ToString) -> Self {
        self.iter().cloned().chain([key.to_string()]).collect()
    }

    pub fn join(&self, rest: &[String]) -> Self {
        self.iter().chain(rest).collect()
    }

    /// Whether one path is a prefix of the other.
    pub fn overlaps(&self, other: &[String]) -> bool {
        self.iter().zip(other).all(|(a, b)| a == b)
    }

    pub fn starts(&self, name: &str) -> bool {
        self.first().is_some_and(|first| first == name)
    }
}

impl Deref for KeyPath {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0
    }
}

impl<T: Into<String>> FromIterator<T> for KeyPath {
    fn from_iter<I: IntoIterator<Item = T>>(keys: I) -> Self {
        Self(keys.into_iter().map(Into::into).collect())
    }
}

impl fmt::Display for KeyPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, key) in self.iter().enumerate() {
            if position == 0 {
                f.write_str(key)?;
            } else if key.parse::<usize>().is_ok() {
                write!(f, "[{key}]")?;
            } else {
                write!(f, ".{key}")?;
            }
        }
        Ok(())
    }
}
