//! `frozen`, on a cluster, a stack or a wave: pull requests still plan it, and nothing applies it.

use jiff::civil::Time;

use crate::model::{
    time::{Moment, parse_moment},
    value::Value,
};

pub const UNTIL_FIX: &str =
    "write a date such as 2027-01-04, or a time such as 2027-01-04T08:00:00+01:00";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Freeze {
    /// `None` lasts until the key is removed.
    pub until: Option<Moment>,
    pub reason: Option<String>,
}

impl Freeze {
    /// A freeze whose `until` cannot be read never ends. `check` warns of such an `until`.
    pub fn of_doc(doc: &Value) -> Option<Self> {
        let frozen = doc
            .get("frozen")
            .filter(|frozen| frozen.is_true() || matches!(frozen, Value::Map(_)))?;
        Some(Self {
            until: frozen
                .get("until")
                .and_then(Value::as_str)
                .and_then(parse_until),
            reason: frozen.get("reason").map(Value::to_name),
        })
    }

    pub fn end(&self) -> Moment {
        self.until.unwrap_or(Moment(u64::MAX))
    }

    pub fn holds_at(&self, now: Moment) -> bool {
        self.until.is_none_or(|until| now < until)
    }
}

pub fn longest(freezes: impl IntoIterator<Item = Freeze>) -> Option<Freeze> {
    freezes.into_iter().max_by_key(Freeze::end)
}

/// A date stands for the start of that day in UTC.
pub fn parse_until(text: &str) -> Option<Moment> {
    parse_moment(text, Time::MIN).ok()
}
