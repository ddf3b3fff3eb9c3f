//! Values that are known in part.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;

use crate::model::{digest::Digest, path::RepoPath, value::Value};

/// A placeholder for unknown characters, in a text or a map's key.
pub const HOLE: char = '\u{f8f0}';
/// A placeholder, in a text, for the absolute path of the repository.
pub const TOP: char = '\u{f8f1}';

const MAX_CHOICES: usize = 20_000;
const MAX_COMBINATIONS: usize = 1024;
const MAX_TEXT_BYTES: usize = 64 << 10;

pub type Fields = BTreeMap<Arc<str>, Partial>;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Partial {
    #[default]
    Unknown,
    /// Evaluation fails here, so `try` moves on to its next argument.
    Failed,
    Null,
    Bool(bool),
    Number(f64),
    Text(Arc<str>),
    List(Arc<Vec<Partial>>),
    Set(Arc<Vec<Partial>>),
    Map(Arc<Fields>),
    /// One of two or more choices, none of which is a `OneOf` itself.
    OneOf(Arc<Vec<Partial>>),
}

impl Partial {
    /// A text over `MAX_TEXT_BYTES` cannot be a path, so only its start is kept, followed by a `HOLE`.
    pub fn text(text: impl AsRef<str>) -> Self {
        let text = text.as_ref();
        if text.len() <= MAX_TEXT_BYTES {
            Self::Text(text.into())
        } else {
            Self::Text(
                text.chars()
                    .take(1024)
                    .chain([HOLE])
                    .collect::<String>()
                    .into(),
            )
        }
    }

    pub fn absolute(path: &RepoPath) -> Self {
        Self::text(if path.is_top() {
            TOP.to_string()
        } else {
            format!("{TOP}/{path}")
        })
    }

    pub fn list(items: impl IntoIterator<Item = Partial>) -> Self {
        Self::List(Arc::new(items.into_iter().collect()))
    }

    pub fn map<K: Into<Arc<str>>>(entries: impl IntoIterator<Item = (K, Partial)>) -> Self {
        Self::Map(Arc::new(
            entries
                .into_iter()
                .map(|(key, value)| (key.into(), value))
                .collect(),
        ))
    }

    pub fn one_of(choices: impl IntoIterator<Item = Partial>) -> Self {
        let mut seen = std::collections::HashSet::new();
        let mut kept = Vec::new();
        for choice in choices {
            for single in choice.choices() {
                if seen.insert(single.identity()) {
                    kept.push(single.clone());
                }
            }
            if kept.len() > MAX_CHOICES {
                kept = vec![widen(&kept)];
                seen.clear();
            }
        }
        if kept.len() > 1 {
            Self::OneOf(Arc::new(kept))
        } else {
            kept.pop().unwrap_or(Self::Failed)
        }
    }

    /// A key for removing duplicates. Containers are compared by address, as they may be shared and huge.
    fn identity(&self) -> (std::mem::Discriminant<Self>, u64, Option<Arc<str>>) {
        let (number, text) = match self {
            Self::Unknown | Self::Failed | Self::Null => (0, None),
            Self::Bool(truth) => (u64::from(*truth), None),
            Self::Number(number) => (number.to_bits(), None),
            Self::Text(text) => (0, Some(text.clone())),
            Self::List(items) | Self::Set(items) | Self::OneOf(items) if items.is_empty() => {
                (0, None)
            }
            Self::List(items) | Self::Set(items) | Self::OneOf(items) => {
                (Arc::as_ptr(items) as u64, None)
            }
            Self::Map(fields) => (
                if fields.is_empty() {
                    0
                } else {
                    Arc::as_ptr(fields) as u64
                },
                None,
            ),
        };
        (std::mem::discriminant(self), number, text)
    }

    pub fn choices(&self) -> &[Partial] {
        match self {
            Self::OneOf(choices) => choices,
            single => std::slice::from_ref(single),
        }
    }

    pub fn each(&self, apply: impl FnMut(&Partial) -> Partial) -> Partial {
        Self::one_of(self.choices().iter().map(apply))
    }

    /// Applies a function to every combination of its arguments' choices.
    pub fn combine(arguments: &[Partial], mut apply: impl FnMut(&[Partial]) -> Partial) -> Partial {
        let choice_counts = arguments
            .iter()
            .map(|argument| argument.choices().len())
            .filter(|count| *count > 1);
        let uncertain_arguments = choice_counts.clone().count();
        let mut attempt = |chosen: &[Partial]| {
            if chosen.contains(&Self::Failed) {
                Self::Failed
            } else {
                apply(chosen)
            }
        };
        if uncertain_arguments == 0 {
            return attempt(arguments);
        }
        if uncertain_arguments > 1
            && choice_counts.fold(1usize, usize::saturating_mul) > MAX_COMBINATIONS
        {
            return attempt(
                &arguments
                    .iter()
                    .map(|argument| widen(argument.choices()))
                    .collect_vec(),
            );
        }
        let combinations = arguments
            .iter()
            .map(|argument| argument.choices().iter().cloned())
            .multi_cartesian_product();
        Self::one_of(combinations.map(|chosen| attempt(&chosen)))
    }

    /// The text that interpolating one choice gives.
    pub fn spelled(&self) -> Arc<str> {
        match self {
            Self::Text(text) => text.clone(),
            Self::Bool(truth) => truth.to_string().into(),
            Self::Number(number) => number.to_string().into(),
            _ => HOLE.to_string().into(),
        }
    }

    /// The text, if all of it is known.
    pub fn exact(&self) -> Option<&str> {
        match self {
            Self::Text(text) if !text.contains(HOLE) => Some(text),
            _ => None,
        }
    }

    pub fn truth(&self) -> Option<bool> {
        let truths = self
            .choices()
            .iter()
            .filter(|choice| **choice != Self::Failed)
            .map(|choice| match choice {
                Self::Bool(truth) => Some(*truth),
                other => other.exact()?.parse().ok(),
            });
        truths.dedup().exactly_one().ok()?
    }

    pub fn items(&self) -> Option<&[Partial]> {
        match self {
            Self::List(items) | Self::Set(items) => Some(items),
            _ => None,
        }
    }

    pub fn get(&self, key: &str) -> Partial {
        self.each(|holder| match holder {
            Self::Map(fields) if key.contains(HOLE) => {
                Self::one_of(fields.values().cloned().chain([Self::Failed]))
            }
            Self::Map(fields) => fields.get(key).cloned().unwrap_or_else(|| {
                let unnamed = fields
                    .iter()
                    .filter(|(name, _)| name.contains(HOLE))
                    .map(|(_, value)| value.clone());
                Self::one_of(unnamed.chain([Self::Failed]))
            }),
            Self::List(items) | Self::Set(items) => match key.parse::<usize>() {
                Ok(position) => items.get(position).cloned().unwrap_or(Self::Failed),
                Err(_) => Self::one_of(items.iter().cloned().chain([Self::Failed])),
            },
            Self::Unknown => Self::Unknown,
            _ => Self::Failed,
        })
    }

    /// The keys and values that iterating one choice gives. `None` when their number is unknown.
    pub fn pairs(&self) -> Option<Vec<(Partial, Partial)>> {
        match self {
            Self::List(items) => Some(
                (0..)
                    .map(|position| Self::Number(position.into()))
                    .zip(items.iter().cloned())
                    .collect(),
            ),
            Self::Set(items) => Some(
                items
                    .iter()
                    .map(|item| (item.clone(), item.clone()))
                    .collect(),
            ),
            Self::Map(fields) => {
                let name = |key: &Arc<str>| {
                    if key.contains(HOLE) {
                        Self::Unknown
                    } else {
                        Self::Text(key.clone())
                    }
                };
                Some(
                    fields
                        .iter()
                        .map(|(key, value)| (name(key), value.clone()))
                        .collect(),
                )
            }
            _ => None,
        }
    }

    /// Parts that are not fully known, or are deeper than `depth`, become `Value::Pending`.
    pub fn to_value(&self, depth: usize) -> Value {
        let pending = Value::Pending(Digest::default());
        match self {
            Self::Null => Value::Null,
            Self::Bool(truth) => Value::Bool(*truth),
            Self::Number(number) => number.to_string().parse().map_or(pending, Value::Number),
            Self::Text(text) if !text.contains(HOLE) => Value::Text(text.clone()),
            Self::List(items) | Self::Set(items) if depth > 0 => {
                Value::list(items.iter().map(|item| item.to_value(depth - 1)))
            }
            Self::Map(fields) if depth > 0 && !fields.keys().any(|key| key.contains(HOLE)) => {
                Value::map(
                    fields
                        .iter()
                        .map(|(key, item)| (key.clone(), item.to_value(depth - 1))),
                )
            }
            _ => pending,
        }
    }
}

/// One value that covers all the choices. For texts, it is their common prefix and suffix with a `HOLE` between.
fn widen(choices: &[Partial]) -> Partial {
    if let [only] = choices {
        return only.clone();
    }
    let possible = choices.iter().filter(|choice| **choice != Partial::Failed);
    let texts: Vec<Vec<char>> = possible
        .map(|choice| choice.spelled().chars().collect())
        .collect();
    let Some(first) = texts.first() else {
        return Partial::Unknown;
    };
    if !choices
        .iter()
        .any(|choice| matches!(choice, Partial::Text(_)))
    {
        return Partial::Unknown;
    }
    let shared_length = |character_at: &dyn Fn(&[char], usize) -> Option<char>| {
        let is_shared = |at: &usize| {
            texts
                .iter()
                .all(|text| character_at(text, *at) == character_at(first, *at))
        };
        (0..first.len()).take_while(is_shared).count()
    };
    let prefix_length = shared_length(&|text, at| text.get(at).copied());
    let suffix_length =
        shared_length(&|text, at| text.get(prefix_length..)?.iter().rev().nth(at).copied())
            .min(first.len() - prefix_length);
    let prefix = &first[..prefix_length];
    let suffix = &first[first.len() - suffix_length..];
    Partial::text(
        prefix
            .iter()
            .chain(&[HOLE])
            .chain(suffix)
            .collect::<String>(),
    )
}

impl From<&Value> for Partial {
    fn from(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(truth) => Self::Bool(*truth),
            Value::Number(number) => number.as_f64().map_or(Self::Unknown, Self::Number),
            // Terraform's YAML reader takes these words for bools, and ours does not.
            Value::Text(text)
                if ["y", "n", "yes", "no", "on", "off"]
                    .iter()
                    .any(|word| text.eq_ignore_ascii_case(word)) =>
            {
                Self::one_of([
                    Self::Text(text.clone()),
                    Self::Bool(text.starts_with(['y', 'Y']) || text.eq_ignore_ascii_case("on")),
                ])
            }
            Value::Text(text) => Self::Text(text.clone()),
            Value::List(items) => Self::list(items.iter().map(Self::from)),
            Value::Map(entries) => {
                Self::map(entries.iter().map(|(key, item)| (key.clone(), item.into())))
            }
            Value::Pending(_) => Self::Unknown,
        }
    }
}
