//! Config data. Containers are shared and remember their hash, so ten thousand docs that embed one
//! large file hold, hash and compare it once.

use std::{
    fmt,
    ops::Deref,
    sync::{Arc, OnceLock},
};

use serde::{Serialize, Serializer};
use serde_json::Value as Json;

use super::{
    digest::{Digest, Hasher},
    text::shorten,
};

type ValueEntries = super::entries::Entries<Value>;

#[derive(Clone, Debug, Default)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Number(serde_json::Number),
    Text(Arc<str>),
    List(Arc<Shared<Vec<Value>>>),
    Map(Arc<Shared<ValueEntries>>),
    /// A value that is known only when a unit runs. The digest covers everything in the repository that affects it.
    Pending(Digest),
}

#[derive(Clone, Debug, Default)]
pub struct Shared<T> {
    items: T,
    digest: OnceLock<Digest>,
    size: OnceLock<Size>,
}

/// A value's approximate size once it is serialised.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub bytes: usize,
    pub depth: usize,
}

impl<T> Shared<T> {
    fn new(items: T) -> Arc<Self> {
        Arc::new(Self {
            items,
            digest: OnceLock::new(),
            size: OnceLock::new(),
        })
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.items
    }
}

impl Value {
    pub fn text(text: impl Into<Arc<str>>) -> Self {
        Self::Text(text.into())
    }

    pub fn list(items: impl IntoIterator<Item = Value>) -> Self {
        Self::List(Shared::new(items.into_iter().collect()))
    }

    pub fn map<K: Into<Arc<str>>>(entries: impl IntoIterator<Item = (K, Value)>) -> Self {
        Self::Map(Shared::new(
            entries
                .into_iter()
                .map(|(key, value)| (key.into(), value))
                .collect(),
        ))
    }

    pub fn empty_map() -> Self {
        Self::Map(Arc::default())
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// For a name or an id, which YAML may have read as a number.
    pub fn to_name(&self) -> String {
        self.as_str()
            .map_or_else(|| self.to_string(), str::to_owned)
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub fn has_pending(&self) -> bool {
        match self {
            Self::Pending(_) => true,
            Self::List(items) => items.iter().any(Self::has_pending),
            other => other.entries().any(|(_, item)| item.has_pending()),
        }
    }

    /// Whether Jinja would treat the value as true.
    pub fn is_true(&self) -> bool {
        match self {
            Self::Null | Self::Pending(_) => false,
            Self::Bool(truth) => *truth,
            Self::Number(number) => number.as_f64() != Some(0.0),
            Self::Text(text) => !text.is_empty(),
            Self::List(items) => !items.is_empty(),
            Self::Map(entries) => !entries.is_empty(),
        }
    }

    /// A map's entries; none for any other value.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &Value)> {
        let entries = if let Self::Map(entries) = self {
            Some(entries.iter())
        } else {
            None
        };
        entries
            .into_iter()
            .flatten()
            .map(|(key, value)| (&**key, value))
    }

    /// A map of what `change` makes of each entry. If no entry changes, the result shares this map and its hash.
    pub fn filter_map(&self, change: &dyn Fn(&str, &Value) -> Option<Value>) -> Self {
        let Self::Map(old) = self else {
            return Self::empty_map();
        };
        let new: Vec<_> = old
            .iter()
            .filter_map(|(key, item)| Some((key.clone(), change(key, item)?)))
            .collect();
        let is_unchanged = old.len() == new.len()
            && old
                .iter()
                .zip(&new)
                .all(|((_, old), (_, new))| old.is_identical_to(new));
        if is_unchanged {
            self.clone()
        } else {
            Self::map(new)
        }
    }

    /// Like `==`, but compares lists and maps by address, so that nothing is hashed.
    fn is_identical_to(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::List(a), Self::List(b)) => Arc::ptr_eq(a, b),
            (Self::Map(a), Self::Map(b)) => Arc::ptr_eq(a, b),
            _ => self == other,
        }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        match self {
            Self::Map(entries) => entries.value(key),
            Self::List(items) => items.get(key.parse::<usize>().ok()?),
            _ => None,
        }
    }

    pub fn at(&self, path: &[String]) -> Option<&Value> {
        path.iter().try_fold(self, |value, key| value.get(key))
    }

    /// Puts `new` at `path`. Any value along the path that is not a map is replaced by a map.
    pub fn set(&mut self, path: &[String], new: Value) {
        match path.split_first() {
            None => *self = new,
            Some((key, rest)) => self.edit(|entries| entries.slot(key.as_str()).set(rest, new)),
        }
    }

    /// Lays `upper` over this value: maps merge deeply, anything else replaces.
    pub fn merge(&mut self, upper: &Value) {
        match (&*self, upper) {
            (Self::Map(_), Self::Map(over)) if over.is_empty() => {}
            (Self::Map(_), Self::Map(over)) => self.edit(|entries| {
                for (key, value) in over.iter() {
                    entries.slot(key.clone()).merge(value);
                }
            }),
            _ => *self = upper.clone(),
        }
    }

    fn edit(&mut self, change: impl FnOnce(&mut ValueEntries)) {
        let mut shared = match std::mem::take(self) {
            Self::Map(shared) => shared,
            _ => Arc::default(),
        };
        let unshared = Arc::make_mut(&mut shared);
        unshared.digest.take();
        unshared.size.take();
        change(&mut unshared.items);
        *self = Self::Map(shared);
    }

    pub fn digest(&self) -> Digest {
        match self {
            Self::List(list) => *list.digest.get_or_init(|| {
                let mut hasher = Hasher::default();
                for item in list.iter() {
                    item.feed(&mut hasher);
                }
                hasher.finish()
            }),
            Self::Map(map) => *map.digest.get_or_init(|| {
                let mut hasher = Hasher::default();
                for (key, item) in map.iter() {
                    hasher.add(&**key);
                    item.feed(&mut hasher);
                }
                hasher.finish()
            }),
            scalar => {
                let mut hasher = Hasher::default();
                scalar.feed(&mut hasher);
                hasher.finish()
            }
        }
    }

    /// Adds this value, with its type, to a hash.
    pub fn feed(&self, hasher: &mut Hasher) {
        match self {
            Self::Null => hasher.add("0"),
            Self::Bool(truth) => hasher.add(if *truth { "t" } else { "f" }),
            Self::Number(number) => hasher.add("n").add(number.as_str()),
            Self::Text(text) => hasher.add("s").add(&**text),
            Self::List(_) => hasher.add("l").add(self.digest()),
            Self::Map(_) => hasher.add("m").add(self.digest()),
            Self::Pending(digest) => hasher.add("p").add(digest),
        };
    }

    pub fn size(&self) -> Size {
        fn total<'a>(items: impl Iterator<Item = (usize, &'a Value)>) -> Size {
            let mut sum = Size { bytes: 2, depth: 1 };
            for (key_bytes, item) in items {
                let size = item.size();
                sum.bytes = sum
                    .bytes
                    .saturating_add(size.bytes)
                    .saturating_add(key_bytes);
                sum.depth = sum.depth.max(size.depth + 1);
            }
            sum
        }
        match self {
            Self::List(list) => *list
                .size
                .get_or_init(|| total(list.iter().map(|item| (1, item)))),
            Self::Map(map) => *map
                .size
                .get_or_init(|| total(map.iter().map(|(key, item)| (key.len(), item)))),
            Self::Text(text) => Size {
                bytes: text.len() + 2,
                depth: 0,
            },
            _ => Size { bytes: 4, depth: 0 },
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a bool",
            Self::Number(_) => "a number",
            Self::Text(_) => "a string",
            Self::List(_) => "a list",
            Self::Map(_) => "a map",
            Self::Pending(_) => "a value known at run time",
        }
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Null, Self::Null) => true,
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Number(a), Self::Number(b)) => a == b,
            (Self::Text(a), Self::Text(b)) => a == b,
            (Self::Pending(a), Self::Pending(b)) => a == b,
            (Self::List(_), Self::List(_)) | (Self::Map(_), Self::Map(_)) => {
                self.digest() == other.digest()
            }
            _ => false,
        }
    }
}

impl From<&Json> for Value {
    fn from(json: &Json) -> Self {
        match json {
            Json::Null => Self::Null,
            Json::Bool(truth) => Self::Bool(*truth),
            Json::Number(number) => Self::Number(number.clone()),
            Json::String(text) => Self::text(text.as_str()),
            Json::Array(items) => Self::list(items.iter().map(Self::from)),
            Json::Object(entries) => Self::map(
                entries
                    .iter()
                    .map(|(key, value)| (key.as_str(), value.into())),
            ),
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => to.serialize_unit(),
            Self::Bool(truth) => truth.serialize(to),
            Self::Number(number) => number.serialize(to),
            Self::Text(text) => text.serialize(to),
            Self::List(list) => list.items.serialize(to),
            Self::Map(_) => to.collect_map(self.entries()),
            Self::Pending(_) => "(set at run time)".serialize(to),
        }
    }
}

/// A short form for messages.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) if !text.is_empty() && !text.contains(char::is_whitespace) => {
                f.write_str(&shorten(text, 80))
            }
            Self::List(_) | Self::Map(_) if self.size().bytes > 4096 => f.write_str(self.kind()),
            _ => f.write_str(&shorten(
                &serde_json::to_string(self).map_err(|_| fmt::Error)?,
                80,
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::{difference::differences, key::KeyPath};

    fn random(rng: &mut fastrand::Rng, depth: usize) -> Json {
        match rng.usize(..if depth == 0 { 3 } else { 6 }) {
            0 => Json::Null,
            1 => json!(rng.u8(..2)),
            2 => json!(rng.u8(..2).to_string()),
            3 => (0..rng.usize(..3))
                .map(|_| random(rng, depth - 1))
                .collect(),
            _ => (0..rng.usize(..3))
                .map(|_| (rng.char('a'..='c').to_string(), random(rng, depth - 1)))
                .collect(),
        }
    }

    #[test]
    fn maps_merge_and_everything_else_replaces() {
        let mut value = Value::from(&json!({"a": {"b": 1, "c": [1, 2]}, "d": {"e": 1}}));
        value.merge(&(&json!({"a": {"c": [3]}, "d": null})).into());
        assert_eq!(json!(value), json!({"a": {"b": 1, "c": [3]}, "d": null}));
    }

    #[test]
    fn remembered_hashes_agree_with_the_content_after_any_merge() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let lower = Value::from(&random(&mut rng, 3));
            let upper = Value::from(&random(&mut rng, 3));
            let untouched = json!(lower);
            lower.digest();
            let mut merged = lower.clone();
            merged.merge(&upper);
            assert_eq!(json!(lower), untouched);
            let same = json!(merged) == untouched;
            assert_eq!(merged == lower, same);
            assert_eq!(
                differences(&KeyPath::default(), Some(&lower), Some(&merged)).is_empty(),
                same
            );
        }
    }
}
