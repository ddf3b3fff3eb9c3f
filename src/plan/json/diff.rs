//! One change's before and after as a list of edits, with nothing sensitive left in.

use std::collections::BTreeSet;

use itertools::{EitherOrBoth, Itertools};
use serde_json::Value as Json;
use similar::DiffTag;

use super::{any_true, schema};
use crate::model::{
    difference::hunks,
    plan::{AttributeEdit, Delta, Hiding, Shown},
    secret::Scrubber,
};

/// Longer sequences are compared position by position, as aligning them takes quadratic time.
const MAX_ALIGNED: usize = 3000;
const MAX_INLINE_ITEMS: usize = 6;
pub const MAX_DEPTH: usize = 100;
/// The step of a path that leads into a text.
const JSON_TEXT: &str = "(json)";
/// Plans from before Terraform 0.15 mark nothing as sensitive, so names are all there is to go by.
const SECRET_WORDS: [&str; 6] = [
    "password",
    "secret",
    "token",
    "private_key",
    "kube_config",
    "connection_string",
];

pub struct Differ<'a> {
    pub hiding: &'a Hiding,
    pub scrubber: &'a Scrubber,
}

/// A value with the plan's `*_sensitive` and `after_unknown` trees, which mirror its structure.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub value: &'a Json,
    pub sensitive: &'a Json,
    pub unknown: &'a Json,
}

struct DiffWalk<'a> {
    differ: &'a Differ<'a>,
    kind: &'a str,
    path: Vec<String>,
    /// How many leading keys of `path` are not shown: 1 for an output's name, else 0.
    skipped: usize,
    forcing: Vec<Vec<String>>,
    is_new: bool,
    is_unmarked: bool,
    edits: Vec<AttributeEdit>,
}

const ABSENT: Side<'static> = Side {
    value: &Json::Null,
    sensitive: &Json::Null,
    unknown: &Json::Null,
};

impl Differ<'_> {
    pub fn edits(
        &self,
        kind: &str,
        output: Option<&str>,
        change: &schema::JsonChange,
    ) -> Vec<AttributeEdit> {
        let mut walk = DiffWalk {
            differ: self,
            kind,
            path: output.map(str::to_owned).into_iter().collect(),
            skipped: output.iter().count(),
            forcing: change
                .replace_paths
                .iter()
                .flatten()
                .map(|path| steps(path))
                .collect(),
            is_new: change.before.is_null() && output.is_none(),
            is_unmarked: change.before_sensitive.is_null() && change.after_sensitive.is_null(),
            edits: Vec::new(),
        };
        let before = Side {
            value: &change.before,
            sensitive: &change.before_sensitive,
            unknown: &Json::Null,
        };
        let after = Side {
            value: &change.after,
            sensitive: &change.after_sensitive,
            unknown: &change.after_unknown,
        };
        walk.compare(before, after);
        walk.edits
    }
}

impl<'a> Side<'a> {
    pub fn at(self, key: impl serde_json::value::Index + Copy) -> Self {
        Side {
            value: &self.value[key],
            sensitive: &self.sensitive[key],
            unknown: &self.unknown[key],
        }
    }

    pub fn plain(value: &'a Json) -> Self {
        Side { value, ..ABSENT }
    }

    pub fn keys(self) -> impl Iterator<Item = &'a String> {
        [self.value, self.unknown]
            .into_iter()
            .filter_map(Json::as_object)
            .flat_map(|entries| entries.keys())
    }

    pub fn len(self) -> usize {
        [self.value, self.unknown]
            .into_iter()
            .filter_map(Json::as_array)
            .map(Vec::len)
            .max()
            .unwrap_or(0)
    }

    pub fn is_sensitive(self) -> bool {
        *self.sensitive == Json::Bool(true)
    }
}

impl DiffWalk<'_> {
    fn compare(&mut self, before: Side<'_>, after: Side<'_>) {
        if *after.unknown == Json::Bool(true) {
            return self.push(Delta::Unknown);
        }
        if before.value == after.value
            && !any_true(after.unknown)
            && (before.value.is_null() || any_true(before.sensitive) == any_true(after.sensitive))
        {
            return;
        }
        let looks_secret = || {
            self.path
                .last()
                .is_some_and(|name| SECRET_WORDS.iter().any(|word| name.contains(word)))
        };
        if before.is_sensitive() || after.is_sensitive() || self.is_unmarked && looks_secret() {
            return self.masked(before, after, Shown::Sensitive);
        }
        if self.differ.hiding.names(self.kind, &self.path) || self.path.len() > MAX_DEPTH {
            return self.masked(before, after, Shown::Hidden);
        }
        let earlier_edits = self.edits.len();
        match (before.value, after.value) {
            (Json::Object(_) | Json::Null, Json::Object(_) | Json::Null)
                if before.keys().chain(after.keys()).next().is_some() =>
            {
                for key in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
                    self.inside(key.clone(), before.at(key.as_str()), after.at(key.as_str()));
                    self.null_in_text(key, before.value, after.value);
                }
            }
            (Json::Array(_) | Json::Null, Json::Array(_) | Json::Null)
                if before.len() + after.len() > 0 =>
            {
                self.lists(before, after)
            }
            (old, new)
                if [old, new]
                    .iter()
                    .any(|value| value.is_object() || value.is_array())
                    && !old.is_null()
                    && !new.is_null() =>
            {
                self.compare(before, ABSENT);
                self.compare(ABSENT, after);
            }
            (_, Json::String(text)) if self.is_new && text.is_empty() => {}
            _ if self.differ.hiding.all => self.masked(before, after, Shown::Hidden),
            (Json::String(_) | Json::Null, Json::String(_) | Json::Null) => {
                self.texts(before.value, after.value)
            }
            (_, Json::Array(_) | Json::Object(_)) if self.is_new => {}
            (old, new) => self.push(Delta::Value(self.show(old), self.show(new))),
        }
        // What differs is only that a key is null on one side and absent on the other.
        if self.edits.len() == earlier_edits
            && !self.is_new
            && self.path.len() > self.skipped
            && before.value.is_null() != after.value.is_null()
        {
            self.masked(before, after, Shown::Literal("{}".into()));
        }
    }

    /// To the tool a null attribute is an absent one. Whoever reads a JSON text, such as Helm, may tell the two apart.
    fn null_in_text(&mut self, key: &str, before: &Json, after: &Json) {
        if !self.path.iter().any(|step| step == JSON_TEXT) {
            return;
        }
        let null = || Shown::Literal("null".into());
        let delta = match (before.get(key), after.get(key)) {
            (Some(Json::Null), None) => Delta::Value(null(), Shown::Absent),
            (None, Some(Json::Null)) => Delta::Value(Shown::Absent, null()),
            _ => return,
        };
        self.path.push(key.to_owned());
        self.push(delta);
        self.path.pop();
    }

    fn inside(&mut self, key: String, before: Side<'_>, after: Side<'_>) {
        self.path.push(key);
        self.compare(before, after);
        self.path.pop();
    }

    fn masked(&mut self, before: Side<'_>, after: Side<'_>, mask: Shown) {
        let shown = |side: Side<'_>| {
            if side.value.is_null() {
                Shown::Absent
            } else {
                mask.clone()
            }
        };
        self.push(Delta::Value(shown(before), shown(after)));
    }

    fn lists(&mut self, before: Side<'_>, after: Side<'_>) {
        if fits_one_line(before) && fits_one_line(after) && !self.differ.hiding.all {
            return self.push(Delta::Value(
                self.show(before.value),
                self.show(after.value),
            ));
        }
        let spelled = |side: Side<'_>| {
            (0..side.len())
                .map(|at| side.at(at))
                .map(|item| {
                    (
                        item.value.to_string(),
                        any_true(item.unknown),
                        any_true(item.sensitive),
                    )
                })
                .collect_vec()
        };
        for (old, new) in changed_runs(&spelled(before), &spelled(after)) {
            for pair in old.zip_longest(new) {
                match pair {
                    EitherOrBoth::Both(old, new) => {
                        self.inside(new.to_string(), before.at(old), after.at(new))
                    }
                    EitherOrBoth::Left(old) => self.inside(old.to_string(), before.at(old), ABSENT),
                    EitherOrBoth::Right(new) => self.inside(new.to_string(), ABSENT, after.at(new)),
                }
            }
        }
    }

    fn texts(&mut self, before: &Json, after: &Json) {
        // Mask secrets first: once the text is split into lines or JSON values, they could no longer be recognised.
        let scrubbed = |text: &str| {
            self.differ
                .scrubber
                .scrub(text)
                .unwrap_or_else(|| text.to_owned())
        };
        let old = before.as_str().map(scrubbed);
        let new = after.as_str().map(scrubbed);
        let shown = |text: Option<String>| text.map_or(Shown::Absent, Shown::Text);

        // If the new text holds a secret, the old text probably holds the secret's previous value, which is no longer
        // marked.
        let old_holds_secret = before.as_str() != old.as_deref();
        let new_holds_secret = after.as_str() != new.as_deref();
        if new_holds_secret && !old_holds_secret && old.is_some() {
            return self.push(Delta::Value(Shown::Sensitive, shown(new)));
        }

        if let Some(old_json) = old.as_deref().and_then(parse_json_text)
            && let Some(new_json) = new.as_deref().and_then(parse_json_text)
        {
            let earlier_edits = self.edits.len();
            self.inside(
                JSON_TEXT.into(),
                Side::plain(&old_json),
                Side::plain(&new_json),
            );
            if self.edits.len() > earlier_edits {
                return;
            }
        }

        let is_multiline = [&old, &new]
            .into_iter()
            .flatten()
            .any(|text| text.trim_end().contains('\n'));
        if is_multiline {
            let lines = changed_lines(
                old.as_deref().unwrap_or_default(),
                new.as_deref().unwrap_or_default(),
            );
            if !lines.is_empty() {
                return self.push(Delta::Lines(lines));
            }
        }
        self.push(Delta::Value(shown(old), shown(new)));
    }

    fn show(&self, value: &Json) -> Shown {
        match value {
            Json::Null => Shown::Absent,
            Json::String(text) => Shown::Text(text.clone()),
            Json::Array(items) => Shown::List(items.iter().map(|item| self.show(item)).collect()),
            other => Shown::Literal(other.to_string()),
        }
    }

    fn push(&mut self, delta: Delta) {
        let forces_replacement = self
            .forcing
            .iter()
            .any(|forcing| forcing.iter().zip(&self.path).all(|(a, b)| a == b));
        self.edits.push(AttributeEdit {
            path: spell(&self.path[self.skipped..]),
            delta,
            forces_replacement,
        });
    }
}

/// Whether a list has only a few short items, all known and none sensitive.
fn fits_one_line(list: Side<'_>) -> bool {
    let is_short = |item: &Json| {
        !item.is_object()
            && !item.is_array()
            && item
                .as_str()
                .is_none_or(|text| text.len() < 60 && !text.contains('\n'))
    };
    list.len() <= MAX_INLINE_ITEMS
        && !any_true(list.sensitive)
        && !any_true(list.unknown)
        && list
            .value
            .as_array()
            .is_none_or(|items| items.iter().all(is_short))
}

/// `None` unless the text is a JSON object or array.
fn parse_json_text(text: &str) -> Option<Json> {
    if !text.trim_start().starts_with(['{', '[']) {
        return None;
    }
    serde_json::from_str(text).ok()
}

/// The stretches in which two sequences differ.
fn changed_runs<T: Ord + std::hash::Hash>(
    old: &[T],
    new: &[T],
) -> Vec<(std::ops::Range<usize>, std::ops::Range<usize>)> {
    let start = old.iter().zip(new).take_while(|(a, b)| a == b).count();
    let end = old[start..]
        .iter()
        .rev()
        .zip(new[start..].iter().rev())
        .take_while(|(a, b)| a == b)
        .count();
    let old = &old[start..old.len() - end];
    let new = &new[start..new.len() - end];
    let shift = |range: std::ops::Range<usize>| range.start + start..range.end + start;
    if old.len().max(new.len()) > MAX_ALIGNED {
        return vec![(shift(0..old.len()), shift(0..new.len()))];
    }
    let operations = hunks(old, new)
        .into_iter()
        .map(|operation| operation.as_tag_tuple());
    operations
        .filter(|(tag, ..)| *tag != DiffTag::Equal)
        .map(|(_, old, new)| (shift(old), shift(new)))
        .collect()
}

/// The only context is the line that each change is indented under. Neighbouring lines often hold
/// a cluster's own values, and would keep equal changes from being grouped.
fn changed_lines(old: &str, new: &str) -> Vec<(char, String)> {
    let old = old.lines().collect_vec();
    let new = new.lines().collect_vec();
    let indent = |line: &str| line.len() - line.trim_start().len();
    let mut lines = Vec::new();
    let mut shown = 0;
    for (removed, added) in changed_runs(&old, &new) {
        let depth = old[removed.clone()]
            .iter()
            .chain(&new[added.clone()])
            .map(|line| indent(line))
            .min()
            .unwrap_or(0);
        let heading = old[shown..removed.start]
            .iter()
            .rfind(|line| !line.trim().is_empty() && indent(line) < depth);
        if let Some(heading) = heading {
            lines.push((' ', (*heading).to_owned()));
        }
        shown = removed.end;
        lines.extend(old[removed].iter().map(|line| ('-', (*line).to_owned())));
        lines.extend(new[added].iter().map(|line| ('+', (*line).to_owned())));
    }
    lines
}

pub fn steps(path: &[Json]) -> Vec<String> {
    path.iter()
        .map(|step| {
            step.as_str()
                .map_or_else(|| step.to_string(), str::to_owned)
        })
        .collect()
}

pub fn spell(path: &[String]) -> String {
    let mut spelled = String::new();
    for key in path {
        let is_word = key.starts_with(char::is_alphabetic)
            && key.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        if key == JSON_TEXT {
            spelled.push_str(key);
        } else if key.parse::<usize>().is_ok() {
            spelled.push_str(&format!("[{key}]"));
        } else if is_word {
            if !spelled.is_empty() {
                spelled.push('.');
            }
            spelled.push_str(key);
        } else {
            spelled.push_str(&format!("[\"{key}\"]"));
        }
    }
    spelled
}
