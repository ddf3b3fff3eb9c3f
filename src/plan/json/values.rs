//! A plan's changes with every value that they set, for comparison with a review.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;

use super::{
    action, any_true,
    diff::{MAX_DEPTH, Side, spell},
    schema, traced,
};
use crate::{
    model::{
        digest::Digest,
        plan::{ChangeAction, Hiding},
        value::Value,
    },
    plan::{
        pieces::Pieces,
        review::{PlannedChange, PlannedChanges, PlannedValue, creates},
    },
    repo::hcl::flow::Flow,
};

pub fn of(raw: &schema::JsonPlan, hiding: &Hiding, awaited: &Flow) -> PlannedChanges {
    let resources = raw
        .resource_changes
        .iter()
        .flatten()
        .filter_map(|entry| resource_change(entry, hiding, awaited));
    let outputs = raw
        .output_changes
        .iter()
        .flatten()
        .filter_map(|(name, change)| output_change(name, change, hiding));
    PlannedChanges(resources.chain(outputs).collect())
}

/// `None` if the plan leaves the resource as it is.
fn resource_change(
    entry: &schema::JsonResource,
    hiding: &Hiding,
    awaited: &Flow,
) -> Option<PlannedChange> {
    let action = action(&entry.change.actions)?;
    let mut values = values(&entry.change, &action, &entry.kind, None, hiding);
    let known = |value: Json| PlannedValue::Known {
        value,
        is_secret: hiding.all,
    };
    if let Some(previous) = &entry.previous_address
        && *previous != entry.address
    {
        values.insert("(moved from)".to_owned(), known(previous.as_str().into()));
    }
    if !entry.change.importing.is_null() {
        values.insert(
            "(imported)".to_owned(),
            known(entry.change.importing.clone()),
        );
    }
    if action == ChangeAction::Keep && values.is_empty() {
        return None;
    }
    let is_replaced = matches!(
        action,
        ChangeAction::Replace | ChangeAction::CreateThenDelete
    );
    Some(PlannedChange {
        address: entry.address.clone(),
        action,
        is_output: false,
        deposed: entry.deposed.is_some(),
        reason: entry.action_reason.clone(),
        values,
        pieces: attribute_pieces(entry),
        replaced: is_replaced.then(|| old_values(entry, hiding)),
        before: Value::from(&entry.change.before).digest(),
        awaited: traced::places(entry, awaited),
    })
}

/// `None` if the plan leaves the output as it is.
fn output_change(
    name: &String,
    change: &schema::JsonChange,
    hiding: &Hiding,
) -> Option<PlannedChange> {
    let action = action(&change.actions).filter(|action| *action != ChangeAction::Keep)?;
    let values = values(change, &action, "output", Some(name), hiding);
    Some(PlannedChange {
        address: format!("output.{name}"),
        action,
        is_output: true,
        deposed: false,
        reason: None,
        values,
        pieces: pieces(name, &change.before, &change.after, &change.after_unknown)
            .map(|pieces| (String::new(), pieces))
            .into_iter()
            .collect(),
        replaced: None,
        before: Value::from(&change.before).digest(),
        awaited: Vec::new(),
    })
}

fn attribute_pieces(entry: &schema::JsonResource) -> BTreeMap<String, Pieces> {
    let schema::JsonChange {
        before,
        after,
        after_unknown,
        ..
    } = &entry.change;
    let mut all = BTreeMap::new();
    if before.is_null() {
        return all;
    }
    for (name, new) in after.as_object().into_iter().flatten() {
        let place = format!("{} {name}", entry.address);
        if let Some(pieces) = pieces(&place, &before[name], new, &after_unknown[name]) {
            all.insert(spell(std::slice::from_ref(name)), pieces);
        }
    }
    all
}

/// `None` for a value that stays, or that changes in one piece.
fn pieces(place: &str, before: &Json, after: &Json, unknown: &Json) -> Option<Pieces> {
    if before == after && !any_true(unknown) {
        return None;
    }
    let mut after = after.clone();
    spell_unknowns(&mut after, unknown);
    match Pieces::between(Digest::of(place), before, &after) {
        Pieces::One(_) => None,
        several => Some(several),
    }
}

/// A plan has null or nothing where a value is unknown.
fn spell_unknowns(value: &mut Json, unknown: &Json) {
    match (value, unknown) {
        (value, Json::Bool(true)) => *value = "(known after apply)".into(),
        (Json::Array(items), Json::Array(marks)) => {
            for (item, mark) in items.iter_mut().zip(marks) {
                spell_unknowns(item, mark);
            }
        }
        (Json::Object(entries), Json::Object(marks)) => {
            for (key, mark) in marks.iter().filter(|(_, mark)| any_true(mark)) {
                spell_unknowns(entries.entry(key).or_insert(Json::Null), mark);
            }
        }
        _ => {}
    }
}

/// Every value that the resource has before the change, by path.
fn old_values(entry: &schema::JsonResource, hiding: &Hiding) -> BTreeMap<String, PlannedValue> {
    let mut walk = ValueWalk {
        kind: &entry.kind,
        hiding,
        skipped: 0,
        path: Vec::new(),
        values: BTreeMap::new(),
    };
    let before = Side {
        sensitive: &entry.change.before_sensitive,
        ..Side::plain(&entry.change.before)
    };
    walk.compare(&Json::Null, before);
    walk.values
}

fn values(
    change: &schema::JsonChange,
    action: &ChangeAction,
    kind: &str,
    output: Option<&String>,
    hiding: &Hiding,
) -> BTreeMap<String, PlannedValue> {
    let path: Vec<String> = output.cloned().into_iter().collect();
    let mut walk = ValueWalk {
        kind,
        hiding,
        skipped: path.len(),
        path,
        values: BTreeMap::new(),
    };
    let after = Side {
        value: &change.after,
        sensitive: &change.after_sensitive,
        unknown: &change.after_unknown,
    };
    if !matches!(
        action,
        ChangeAction::Keep | ChangeAction::Delete | ChangeAction::Forget
    ) {
        let before = if creates(action) {
            &Json::Null
        } else {
            &change.before
        };
        walk.compare(before, after);
    }
    walk.values
}

struct ValueWalk<'a> {
    kind: &'a str,
    hiding: &'a Hiding,
    path: Vec<String>,
    /// How many leading keys of `path` are not recorded: 1 for an output's name, else 0.
    skipped: usize,
    values: BTreeMap<String, PlannedValue>,
}

impl ValueWalk<'_> {
    fn compare(&mut self, before: &Json, after: Side<'_>) {
        let has_unknown = any_true(after.unknown);
        if before == after.value && !has_unknown {
            return;
        }
        // Even the keys of a secret map are secret.
        let is_opaque = after.is_sensitive()
            || self.hiding.names(self.kind, &self.path)
            || self.path.len() > MAX_DEPTH;
        let planned = match after.value {
            _ if *after.unknown == Json::Bool(true) || is_opaque && has_unknown => {
                PlannedValue::Unknown
            }
            Json::Null if is_opaque => PlannedValue::Null,
            value if is_opaque => PlannedValue::Known {
                value: canonical(value),
                is_secret: true,
            },
            Json::Null if !has_unknown && !before.is_object() && !before.is_array() => {
                PlannedValue::Null
            }
            // An empty list or map counts as null, since providers turn one into the other.
            Json::Null | Json::Object(_) | Json::Array(_) => return self.descend(before, after),
            value => PlannedValue::Known {
                value: canonical(value),
                is_secret: self.hiding.all,
            },
        };
        self.values
            .insert(spell(&self.path[self.skipped..]), planned);
    }

    fn descend(&mut self, before: &Json, after: Side<'_>) {
        if !before.is_null()
            && !before.is_object()
            && !before.is_array()
            && after.keys().count() + after.len() == 0
        {
            self.values
                .insert(spell(&self.path[self.skipped..]), PlannedValue::Null);
        }
        let old = Side::plain(before);
        for key in old.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
            self.inside(key.clone(), &before[key], after.at(key.as_str()));
        }
        for position in 0..old.len().max(after.len()) {
            self.inside(position.to_string(), &before[position], after.at(position));
        }
    }

    fn inside(&mut self, key: String, before: &Json, after: Side<'_>) {
        self.path.push(key);
        self.compare(before, after);
        self.path.pop();
    }
}

/// Normalises a value, so that `1.0` equals `1` and the formatting of JSON in a string does not matter.
fn canonical(value: &Json) -> Json {
    match value {
        Json::Number(number)
            if number.as_str().contains('.') && !number.as_str().contains(['e', 'E']) =>
        {
            number
                .as_str()
                .trim_end_matches('0')
                .trim_end_matches('.')
                .parse()
                .unwrap_or_else(|_| value.clone())
        }
        Json::String(text) if text.trim_start().starts_with(['{', '[']) => {
            serde_json::from_str(text).unwrap_or_else(|_| value.clone())
        }
        other => other.clone(),
    }
}
