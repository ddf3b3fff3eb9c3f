//! Of what has changed outside Terraform, the tools print only what a planned change depends on. The rest may be a secret
//! that nothing marks, such as what someone has typed into an empty Kubernetes Secret.

use serde_json::{Map, Value as Json};

use super::{diff::steps, schema};
use crate::model::plan::{Change, ChangeAction, Delta, Shown};

/// Drops the drifted objects that no change depends on. In the other objects, takes back the differences that no
/// change depends on.
pub fn keep_relevant(raw: &mut schema::JsonPlan) {
    let relevant = raw.relevant_attributes.take().unwrap_or_default();
    raw.resource_drift
        .get_or_insert_default()
        .retain_mut(|drift| {
            let attributes = relevant
                .iter()
                .filter(|entry| entry.resource == drift.address);
            let paths: Vec<Vec<String>> = attributes
                .map(|entry| steps(entry.attribute.as_deref().unwrap_or_default()))
                .collect();
            let paths: Vec<&[String]> = paths.iter().map(Vec::as_slice).collect();
            let schema::JsonChange {
                before,
                after,
                before_sensitive,
                after_sensitive,
                ..
            } = &mut drift.change;
            if !after.is_null() {
                *after = only_at(&paths, before, after);
                // A mark that moved with a value which is not shown is no change either.
                *after_sensitive = only_at(&paths, before_sensitive, after_sensitive);
            }
            !paths.is_empty() && before != after
        });
}

/// Providers read an absent value back as an empty one. `None` if that is all that has changed.
pub fn without_empty_edits(mut change: Change) -> Option<Change> {
    let is_empty = |shown: &Shown| match shown {
        Shown::Absent => true,
        Shown::Text(text) => text.is_empty(),
        Shown::Literal(text) => text == "{}" || text == "[]",
        Shown::List(items) => items.is_empty(),
        Shown::Sensitive | Shown::Hidden => false,
    };
    change.edits.retain(
        |edit| !matches!(&edit.delta, Delta::Value(old, new) if is_empty(old) && is_empty(new)),
    );
    (change.action != ChangeAction::Update || !change.edits.is_empty()).then_some(change)
}

/// `before`, with what `after` has at `paths`.
fn only_at(paths: &[&[String]], before: &Json, after: &Json) -> Json {
    if paths.is_empty() {
        return before.clone();
    }
    if paths.iter().any(|path| path.is_empty()) {
        return after.clone();
    }
    let below = |key: &str| -> Vec<&[String]> {
        paths
            .iter()
            .filter(|path| path[0] == key)
            .map(|path| &path[1..])
            .collect()
    };
    match after {
        Json::Object(entries) => {
            let mut kept = Map::new();
            for (key, _) in before.as_object().into_iter().flatten().chain(entries) {
                let value = only_at(&below(key), &before[key], &after[key]);
                if !value.is_null() || before.get(key).is_some() {
                    kept.insert(key.clone(), value);
                }
            }
            if kept.is_empty() {
                before.clone()
            } else {
                kept.into()
            }
        }
        Json::Array(items) => {
            let old_length = before.as_array().map_or(0, Vec::len);
            let mut kept = Vec::new();
            for position in 0..old_length.max(items.len()) {
                let value = only_at(
                    &below(&position.to_string()),
                    &before[position],
                    &after[position],
                );
                if !value.is_null() || position < old_length {
                    kept.push(value);
                }
            }
            if kept.is_empty() {
                before.clone()
            } else {
                kept.into()
            }
        }
        _ => after.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{model::secret::Scrubber, plan};

    fn shown(relevant: Json) -> String {
        let before = json!({"data": null, "metadata": [{"name": "a", "version": "1"}]});
        let after = json!({"data": {"key": "typed"}, "metadata": [{"name": "b", "version": "2"}]});
        let change = json!({"actions": ["update"], "before": before, "after": after, "before_sensitive": {}, "after_sensitive": {}});
        let text = json!({"resource_drift": [{"address": "a.b", "change": change}], "relevant_attributes": relevant});
        let (plan, _) = plan::json::read(
            &text.to_string(),
            &Default::default(),
            &[],
            &mut Scrubber::default(),
        )
        .unwrap();
        itertools::join(
            plan.drift
                .iter()
                .flat_map(|change| &change.edits)
                .map(|edit| &edit.path),
            " ",
        )
    }

    #[test]
    fn only_drift_that_a_change_depends_on_is_shown() {
        let at = |resource: &str, path: Json| json!([{"resource": resource, "attribute": path}]);
        assert_eq!(shown(Json::Null), "");
        assert_eq!(shown(at("a.c", json!(["data"]))), "");
        assert_eq!(shown(at("a.b", json!(["id"]))), "");
        assert_eq!(shown(at("a.b", json!(["data", "other"]))), "");
        assert_eq!(
            shown(at("a.b", json!(["metadata", 0, "name"]))),
            "metadata[0].name"
        );
        assert_eq!(
            shown(at("a.b", json!([]))),
            "data.key metadata[0].name metadata[0].version"
        );
    }
}
