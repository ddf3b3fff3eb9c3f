//! Finds in a plan's values the places that the code says come from another unit.

use serde_json::Value as Json;

use super::{diff::spell, schema};
use crate::{
    model::key::KeyPath,
    repo::hcl::flow::{ANY, Flow, Parts},
};

/// Marks the places in `flow` as the tool would have, had the tool known that their values are secret.
pub fn mark_sensitive(raw: &mut schema::JsonPlan, flow: &Flow) {
    for entry in raw
        .resource_changes
        .iter_mut()
        .chain(&mut raw.resource_drift)
        .flatten()
    {
        let change = &mut entry.change;
        for path in flow
            .parts_of(&entry.address)
            .into_iter()
            .flat_map(Parts::paths)
        {
            mark(&change.before, path, &mut change.before_sensitive);
            mark(&change.after, path, &mut change.after_sensitive);
        }
    }
    for (name, change) in raw.output_changes.iter_mut().flatten() {
        if flow
            .parts_of(&format!("output.{name}"))
            .is_some_and(|parts| !parts.is_empty())
        {
            change.before_sensitive = true.into();
            change.after_sensitive = true.into();
        }
    }
}

/// Marks only the old values, by where an earlier apply's code had put secrets.
pub fn mark_old_values(raw: &mut schema::JsonPlan, flow: &Flow) {
    for entry in raw
        .resource_changes
        .iter_mut()
        .chain(&mut raw.resource_drift)
        .flatten()
    {
        let address = entry.previous_address.as_ref().unwrap_or(&entry.address);
        for path in flow.parts_of(address).into_iter().flat_map(Parts::paths) {
            mark(
                &entry.change.before,
                path,
                &mut entry.change.before_sensitive,
            );
        }
    }
    for (name, change) in raw.output_changes.iter_mut().flatten() {
        if flow.parts_of(&format!("output.{name}")).is_some() {
            change.before_sensitive = true.into();
        }
    }
}

fn mark(value: &Json, path: &[String], marks: &mut Json) {
    if *marks == true || value.is_null() {
        return;
    }
    let Some((step, rest)) = path.split_first() else {
        *marks = true.into();
        return;
    };
    match value {
        Json::Object(entries) => {
            if !marks.is_object() {
                *marks = Json::Object(Default::default());
            }
            for (key, inner) in entries
                .iter()
                .filter(|(key, _)| *key == step || step == ANY)
            {
                mark(inner, rest, &mut marks[key]);
            }
        }
        Json::Array(items) if step == ANY => {
            let mut item_marks = marks.as_array().cloned().unwrap_or_default();
            item_marks.resize(items.len(), false.into());
            for (inner, inner_marks) in items.iter().zip(&mut item_marks) {
                mark(inner, rest, inner_marks);
            }
            *marks = item_marks.into();
        }
        _ => {}
    }
}

/// The places of one change, spelled as the paths of its values are.
pub fn places(entry: &schema::JsonResource, flow: &Flow) -> Vec<String> {
    let mut found = Vec::new();
    for path in flow
        .parts_of(&entry.address)
        .into_iter()
        .flat_map(Parts::paths)
    {
        for value in [&entry.change.before, &entry.change.after] {
            expand(value, path, KeyPath::default(), &mut found);
        }
    }
    found
}

fn expand(value: &Json, path: &[String], place: KeyPath, found: &mut Vec<String>) {
    let Some((step, rest)) = path.split_first() else {
        found.push(spell(&place));
        return;
    };
    match value {
        Json::Object(entries) => {
            for (key, inner) in entries
                .iter()
                .filter(|(key, _)| *key == step || step == ANY)
            {
                expand(inner, rest, place.child(key), found);
            }
        }
        Json::Array(items) if step == ANY => {
            for (position, inner) in items.iter().enumerate() {
                expand(inner, rest, place.child(position), found);
            }
        }
        _ => {}
    }
}
