//! One change's before and after as a list of edits, with nothing sensitive left in.

use std::collections::BTreeSet;

use itertools::{EitherOrBoth, Itertools};
use serde_json::Value as Json;
use similar::DiffTag;

use super::{any_true, schema};
use crate::model::{
    difference::hunks,
    plan::{Delta, Edit, Hiding, Shown},
    secret::Scrubber,
};

/// Longer sequences are compared position by position, as aligning them takes quadratic time.
const MAX_ALIGNED: usize = 3000;
const MAX_INLINE_ITEMS: usize = 6;
pub const MAX_DEPTH: usize = 100;
/// The step of a path that leads into a text.
const JSON_TEXT: &str = "(json)";
/// Plans from before Terraform 0.15 mark nothing as sensitive, so names are all there is to go by.
const SECRET_WORDS: [&str; 6] = ["password", "secret", "token", "private_key", "kube_config", "connection_string"];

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
    edits: Vec<Edit>,
}

const ABSENT: Side<'static> = Side { value: &Json::Null, sensitive: &Json::Null, unknown: &Json::Null };

impl Differ<'_> {
    pub fn edits(&self, kind: &str, output: Option<&str>, change: &schema::JsonChange) -> Vec<Edit> {
        let mut walk = DiffWalk {
            differ: self,
            kind,
            path: output.map(str::to_owned).into_iter().collect(),
            skipped: output.iter().count(),
            forcing: change.replace_paths.iter().flatten().map(|path| steps(path)).collect(),
            is_new: change.before.is_null() && output.is_none(),
            is_unmarked: change.before_sensitive.is_null() && change.after_sensitive.is_null(),
            edits: Vec::new(),
        };
        let before = Side { value: &change.before, sensitive: &change.before_sensitive, unknown: &Json::Null };
        walk.compare(
            before,
            Side { value: &change.after, sensitive: &change.after_sensitive, unknown: &change.after_unknown },
        );
        walk.edits
    }
}

impl<'a> Side<'a> {
    pub fn at(self, key: impl serde_json::value::Index + Copy) -> Self {
        Side { value: &self.value[key], sensitive: &self.sensitive[key], unknown: &self.unknown[key] }
    }

    pub fn plain(value: &'a Json) -> Self {
        Side { value, ..ABSENT }
    }

    pub fn keys(self) -> impl Iterator<Item = &'a String> {
        [self.value, self.unknown].into_iter().filter_map(Json::as_object).flat_map(|entries| entries.keys())
    }

    pub fn len(self) -> usize {
        [self.value, self.unknown].into_iter().filter_map(Json::as_array).map(Vec::len).max().unwrap_or(0)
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
        let looks_secret = || self.path.last().is_some_and(|name| SECRET_WORDS.iter().any(|word| name.contains(word)));
        if before.is_sensitive() || after.is_sensitive() || self.is_unmarked && looks_secret() {
            return self.masked(before, after, Shown::Sensitive);
        }
        if self.differ.hiding.names(self.kind, &self.path) || self.path.len() > MAX_DEPTH {
            return self.masked(before, after, Shown::Hidden);
        }
        let known = self.edits.len();
        match (before.value, after.value) {
            (Json::Object(_) | Json::Null, Json::Object(_) | Json::Null)
                if before.keys().chain(after.keys()).next().is_some() =>
            {
                for key in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
                    self.inside(key.clone(), before.at(key.as_str()), after.at(key.as_str()));
                    self.null_in_text(key, [before.value, after.value]);
                }
            }
            (Json::Array(_) | Json::Null, Json::Array(_) | Json::Null) if before.len() + after.len() > 0 => {
                self.lists(before, after)
            }
            (old, new)
                if [old, new].iter().any(|value| value.is_object() || value.is_array())
                    && !old.is_null()
                    && !new.is_null() =>
            {
                self.compare(before, ABSENT);
                self.compare(ABSENT, after);
            }
            (_, Json::String(text)) if self.is_new && text.is_empty() => {}
            _ if self.differ.hiding.all => self.masked(before, after, Shown::Hidden),
            (Json::String(_) | Json::Null, Json::String(_) | Json::Null) => self.texts(before.value, after.value),
            (_, Json::Array(_) | Json::Object(_)) if self.is_new => {}
            (old, new) => self.push(Delta::Value(self.show(old), self.show(new))),
        }
        // What differs is only that a key is null on one side and absent on the other.
        if self.edits.len() == known
            && !self.is_new
            && self.path.len() > self.skipped
            && before.value.is_null() != after.value.is_null()
        {
            self.masked(before, after, Shown::Literal("{}".into()));
        }
    }

    /// To the tool a null attribute is an absent one. Whoever reads a JSON text, such as Helm, may tell them apart.
    fn null_in_text(&mut self, key: &str, maps: [&Json; 2]) {
        let null = || Shown::Literal("null".into());
        let delta = match maps.map(|map| map.get(key)) {
            _ if !self.path.iter().any(|step| step == JSON_TEXT) => return,
            [Some(Json::Null), None] => Delta::Value(null(), Shown::Absent),
            [None, Some(Json::Null)] => Delta::Value(Shown::Absent, null()),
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
        let [before, after] =
            [before, after].map(|side| if side.value.is_null() { Shown::Absent } else { mask.clone() });
        self.push(Delta::Value(before, after));
    }

    fn lists(&mut self, before: Side<'_>, after: Side<'_>) {
        let is_flat = |side: Side<'_>| {
            let is_short = |item: &Json| {
                !item.is_object()
                    && !item.is_array()
                    && item.as_str().is_none_or(|text| text.len() < 60 && !text.contains('\n'))
            };
            side.len() <= MAX_INLINE_ITEMS
                && !any_true(side.sensitive)
                && !any_true(side.unknown)
                && side.value.as_array().is_none_or(|items| items.iter().all(is_short))
        };
        if is_flat(before) && is_flat(after) && !self.differ.hiding.all {
            return self.push(Delta::Value(self.show(before.value), self.show(after.value)));
        }
        let spelled = |side: Side<'_>| {
            (0..side.len())
                .map(|at| side.at(at))
                .map(|item| (item.value.to_string(), any_true(item.unknown), any_true(item.sensitive)))
                .collect_vec()
        };
        for (old, new) in changed_runs(&spelled(before), &spelled(after)) {
            for pair in old.zip_longest(new) {
                match pair {
                    EitherOrBoth::Both(old, new) => self.inside(new.to_string(), before.at(old), after.at(new)),
                    EitherOrBoth::Left(old) => self.inside(old.to_string(), before.at(old), ABSENT),
                    EitherOrBoth::Right(new) => self.inside(new.to_string(), ABSENT, after.at(new)),
                }
            }
        }
    }

    fn texts(&mut self, before: &Json, after: &Json) {
        // Mask secrets first: once the text is split into lines or JSON values, they could no longer be recognised.
        let [old, new] = [before, after]
            .map(|side| side.as_str().map(|text| self.differ.scrubber.scrub(text).unwrap_or_else(|| text.to_owned())));
        // If the new text holds a secret, the old one probably holds its previous value, which is no longer marked.
        let holds_secret = |raw: &Json, clean: &Option<String>| raw.as_str() != clean.as_deref();
        if holds_secret(after, &new) && !holds_secret(before, &old) && old.is_some() {
            return self.push(Delta::Value(Shown::Sensitive, new.map_or(Shown::Absent, Shown::Text)));
        }
        let parse = |text: &Option<String>| {
            text.as_ref()
                .filter(|text| text.trim_start().starts_with(['{', '[']))
                .and_then(|text| serde_json::from_str::<Json>(text).ok())
        };
        let known = self.edits.len();
        if let Some((old, new)) = parse(&old).zip(parse(&new)) {
            self.inside(JSON_TEXT.into(), Side::plain(&old), Side::plain(&new));
        }
        if self.edits.len() > known {
            return;
        }
        let is_multiline = [&old, &new].into_iter().flatten().any(|text| text.trim_end().contains('\n'));
        let lines =
            is_multiline.then(|| changed_lines(old.as_deref().unwrap_or_default(), new.as_deref().unwrap_or_default()));
        let [old, new] = [old, new].map(|text| text.map_or(Shown::Absent, Shown::Text));
        self.push(lines.filter(|lines| !lines.is_empty()).map_or(Delta::Value(old, new), Delta::Lines));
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
        let forces_replacement = self.forcing.iter().any(|forcing| forcing.iter().zip(&self.path).all(|(a, b)| a == b));
        self.edits.push(Edit { path: spell(&self.path[self.skipped..]), delta, forces_replacement });
    }
}

/// The stretches in which two sequences differ.
fn changed_runs<T: Ord + std::hash::Hash>(
    old: &[T],
    new: &[T],
) -> Vec<(std::ops::Range<usize>, std::ops::Range<usize>)> {
    let start = old.iter().zip(new).take_while(|(a, b)| a == b).count();
    let end = old[start..].iter().rev().zip(new[start..].iter().rev()).take_while(|(a, b)| a == b).count();
    let (old, new) = (&old[start..old.len() - end], &new[start..new.len() - end]);
    let shift = |range: std::ops::Range<usize>| range.start + start..range.end + start;
    if old.len().max(new.len()) > MAX_ALIGNED {
        return vec![(shift(0..old.len()), shift(0..new.len()))];
    }
    let operations = hunks(old, new).into_iter().map(|operation| operation.as_tag_tuple());
    operations.filter(|(tag, ..)| *tag != DiffTag::Equal).map(|(_, old, new)| (shift(old), shift(new))).collect()
}

/// The only context is the line that each change is indented under. Neighbouring lines often hold
/// a cluster's own values, and would keep equal changes from being grouped.
fn changed_lines(old: &str, new: &str) -> Vec<(char, String)> {
    let (old, new) = (old.lines().collect_vec(), new.lines().collect_vec());
    let indent = |line: &str| line.len() - line.trim_start().len();
    let mut lines = Vec::new();
    let mut shown = 0;
    for (removed, added) in changed_runs(&old, &new) {
        let depth = old[removed.clone()].iter().chain(&new[added.clone()]).map(|line| indent(line)).min().unwrap_or(0);
        let heading = old[shown..removed.start].iter().rfind(|line| !line.trim().is_empty() && indent(line) < depth);
        lines.extend(heading.map(|line| (' ', (*line).to_owned())));
        shown = removed.end;
        lines.extend(old[removed].iter().map(|line| ('-', (*line).to_owned())));
        lines.extend(new[added].iter().map(|line| ('+', (*line).to_owned())));
    }
    lines
}

pub fn steps(path: &[Json]) -> Vec<String> {
    path.iter().map(|step| step.as_str().map_or_else(|| step.to_string(), str::to_owned)).collect()
}

pub fn spell(path: &[String]) -> String {
    let mut spelled = String::new();
    for key in path {
        let is_word =
            key.starts_with(char::is_alphabetic) && key.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        match key.as_str() {
            JSON_TEXT => spelled.push_str(key),
            _ if key.parse::<usize>().is_ok() => spelled.push_str(&format!("[{key}]")),
            _ if is_word => spelled.extend([if spelled.is_empty() { "" } else { "." }, key]),
            _ => spelled.push_str(&format!("[\"{key}\"]")),
        }
    }
    spelled
}
