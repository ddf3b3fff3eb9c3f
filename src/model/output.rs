//! Terraform outputs on their way from one unit to the next.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use serde_json::Value as Json;

pub type Outputs = BTreeMap<String, Output>;

#[derive(Clone, PartialEq)]
pub struct Output {
    /// `None` when any part of the value is known only after apply.
    pub value: Option<Json>,
    pub sensitive: bool,
    /// Whether this run changes the value.
    pub changed: bool,
    /// The value in the state before this run.
    pub before: Json,
    /// Its type as the tools write it, such as `["set", "string"]`. `None` where that is not known.
    pub kind: Option<Json>,
}

/// Some of a unit's outputs, such as those that another unit consumes.
#[derive(Clone, Debug, PartialEq)]
pub enum OutputNames {
    All,
    These(Arc<BTreeSet<String>>),
}

impl Output {
    /// An output that is neither sensitive nor changing.
    pub fn unchanged(value: Json) -> Self {
        Self {
            before: value.clone(),
            value: Some(value),
            sensitive: false,
            changed: false,
            kind: None,
        }
    }
}

impl Default for OutputNames {
    fn default() -> Self {
        Self::nothing()
    }
}

impl OutputNames {
    pub fn nothing() -> Self {
        Self::These(Arc::default())
    }

    pub fn is_nothing(&self) -> bool {
        matches!(self, Self::These(names) if names.is_empty())
    }

    pub fn has(&self, name: &str) -> bool {
        match self {
            Self::All => true,
            Self::These(names) => names.contains(name),
        }
    }

    /// The listed names. Empty for `All`.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let names = if let Self::These(names) = self {
            Some(names.iter())
        } else {
            None
        };
        names.into_iter().flatten().map(String::as_str)
    }

    pub fn and(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::These(names), Self::These(more)) => {
                Self::These(Arc::new(names.union(more).cloned().collect()))
            }
            _ => Self::All,
        }
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.sensitive {
            f.write_str("(sensitive)")
        } else {
            self.value.fmt(f)
        }
    }
}
