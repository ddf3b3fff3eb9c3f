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
        plan::{Action, Hiding},
        value::Value,
    },
    plan::review::{PlannedChange, PlannedChanges, PlannedValue, creates},
    repo::hcl::flow::Flow,
};

pub fn of(raw: &schema::JsonPlan, hiding: &Hiding, awaited: &Flow) -> PlannedChanges {
    let resource = |entry: &schema::JsonResource| {
        let action = action(&entry.change.actions)?;
        let moved_from = entry.previous_address.clone().filter(|previous| *previous != entry.address).map(Json::from);
        let imported = Some(entry.change.importing.clone()).filter(|importing| !importing.is_null());
        let origins =
            [("(moved from)", moved_from), ("(imported)", imported)].into_iter().filter_map(|(name, value)| {
                Some((name.to_owned(), PlannedValue::Known { value: value?, is_secret: hiding.all }))
            });
        let replaced = matches!(action, Action::Replace | Action::CreateThenDelete).then(|| {
            let mut walk =
                ValueWalk { kind: &entry.kind, hiding, skipped: 0, path: Vec::new(), values: BTreeMap::new() };
            walk.compare(
                &Json::Null,
                Side { sensitive: &entry.change.before_sensitive, ..Side::plain(&entry.change.before) },
            );
            walk.values
        });
        let values: BTreeMap<_, _> =
            values(&entry.change, &action, &entry.kind, None, hiding).into_iter().chain(origins).collect();
        (action != Action::Keep || !values.is_empty()).then(|| PlannedChange {
            address: entry.address.clone(),
            action,
            is_output: false,
            deposed: entry.deposed.is_some(),
            reason: entry.action_reason.clone(),
            values,
            replaced,
            before: Value::from(&entry.change.before).digest(),
            awaited: traced::places(entry, awaited),
        })
    };
    let output = |(name, change): (&String, &schema::JsonChange)| {
        let action = action(&change.actions).filter(|action| *action != Action::Keep)?;
        let values = values(change, &action, "output", Some(name), hiding);
        Some(PlannedChange {
            address: format!("output.{name}"),
            action,
            is_output: true,
            deposed: false,
            reason: None,
            values,
            replaced: None,
            before: Value::from(&change.before).digest(),
            awaited: Vec::new(),
        })
    };
    let resources = raw.resource_changes.iter().flatten().filter_map(resource);
    PlannedChanges(resources.chain(raw.output_changes.iter().flatten().filter_map(output)).collect())
}

fn values(
    change: &schema::JsonChange,
    action: &Action,
    kind: &str,
    output: Option<&String>,
    hiding: &Hiding,
) -> BTreeMap<String, PlannedValue> {
    let path: Vec<String> = output.cloned().into_iter().collect();
    let mut walk = ValueWalk { kind, hiding, skipped: path.len(), path, values: BTreeMap::new() };
    let after = Side { value: &change.after, sensitive: &change.after_sensitive, unknown: &change.after_unknown };
    match action {
        Action::Keep | Action::Delete | Action::Forget => {}
        _ => walk.compare(if creates(action) { &Json::Null } else { &change.before }, after),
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
        let is_opaque = after.is_sensitive() || self.hiding.names(self.kind, &self.path) || self.path.len() > MAX_DEPTH;
        let planned = match after.value {
            _ if *after.unknown == Json::Bool(true) || is_opaque && has_unknown => PlannedValue::Unknown,
            Json::Null if is_opaque => PlannedValue::Null,
            value if is_opaque => PlannedValue::Known { value: canonical(value), is_secret: true },
            Json::Null if !has_unknown && !before.is_object() && !before.is_array() => PlannedValue::Null,
            // An empty list or map counts as null, since providers turn one into the other.
            Json::Null | Json::Object(_) | Json::Array(_) => return self.descend(before, after),
            value => PlannedValue::Known { value: canonical(value), is_secret: self.hiding.all },
        };
        self.values.insert(spell(&self.path[self.skipped..]), planned);
    }

    fn descend(&mut self, before: &Json, after: Side<'_>) {
        if !before.is_null() && !before.is_object() && !before.is_array() && after.keys().count() + after.len() == 0 {
            self.values.insert(spell(&self.path[self.skipped..]), PlannedValue::Null);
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
        Json::Number(number) if number.as_str().contains('.') && !number.as_str().contains(['e', 'E']) => {
            number.as_str().trim_end_matches('0').trim_end_matches('.').parse().unwrap_or_else(|_| value.clone())
        }
        Json::String(text) if text.trim_start().starts_with(['{', '[']) => {
            serde_json::from_str(text).unwrap_or_else(|_| value.clone())
        }
        other => other.clone(),
    }
}
