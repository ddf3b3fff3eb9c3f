//! Spares `show` for a plan that is known to be empty. `show` loads every provider's schema, and so takes as long as the
//! plan itself.

use std::{fs::File, path::Path};

use serde_json::{Map, Value as Json, json};

use super::messages;

/// The messages that say nothing of a change, of drift, or of a check.
const UNEVENTFUL: [&str; 10] = [
    "version",
    "refresh_start",
    "refresh_complete",
    "apply_start",
    "apply_progress",
    "apply_complete",
    "ephemeral_op_start",
    "ephemeral_op_complete",
    "ephemeral_action_started",
    "ephemeral_action_complete",
];

/// The part of `show -json` that a report needs: the outputs, and the values to keep secret. `stdout` is the plan's
/// stream. `None` unless the whole stream is understood and the `plan` file can be read. An encrypted plan cannot.
pub fn as_json(stdout: &str, plan: &Path) -> Option<String> {
    let outputs = unchanged_outputs(stdout)?;
    let mut archive = zip::ZipArchive::new(File::open(plan).ok()?).ok()?;
    let state: Json =
        serde_json::from_reader(std::io::BufReader::new(archive.by_name("tfstate").ok()?)).ok()?;
    from_state(state, &outputs).map(|plan| plan.to_string())
}

fn unchanged_outputs(stdout: &str) -> Option<Map<String, Json>> {
    let mut outputs = Map::new();
    let mut has_ended = false;
    for message in messages::documents(stdout).map(serde_json::from_str::<Json>) {
        let message = message.ok()?;
        match message["type"].as_str()? {
            "change_summary" => {
                has_ended = message["changes"]
                    .as_object()?
                    .values()
                    .all(|value| *value == 0 || value == "plan")
            }
            "outputs" => outputs = message["outputs"].as_object()?.clone(),
            other if UNEVENTFUL.contains(&other) => {}
            _ => return None,
        }
    }
    (has_ended && outputs.values().all(|output| output["action"] == "noop")).then_some(outputs)
}

fn from_state(mut state: Json, declared: &Map<String, Json>) -> Option<Json> {
    if state["version"] != 4 {
        return None;
    }
    let mut outputs = Map::new();
    let mut types = Map::new();
    for name in state["outputs"].as_object()?.keys().chain(declared.keys()) {
        let stored = &state["outputs"][name];
        let is_sensitive = stored["sensitive"] == true
            || declared
                .get(name)
                .is_some_and(|output| output["sensitive"] == true);
        let change = json!({
            "actions": ["no-op"],
            "before": stored["value"],
            "after": stored["value"],
            "before_sensitive": is_sensitive,
            "after_sensitive": is_sensitive,
        });
        outputs.insert(name.clone(), change);
        types.insert(name.clone(), json!({"type": stored["type"]}));
    }
    let mut objects = Vec::new();
    for resource in state["resources"].as_array_mut()? {
        for instance in resource
            .get_mut("instances")
            .and_then(Json::as_array_mut)
            .into_iter()
            .flatten()
        {
            let mut unmarked = instance
                .get_mut("attributes")
                .map(Json::take)
                .unwrap_or_default();
            let mut marked = Vec::new();
            for path in instance["sensitive_attributes"]
                .as_array()
                .into_iter()
                .flatten()
            {
                marked.push(value_at(&mut unmarked, path.as_array()?)?.take());
            }
            objects.push(json!({"values": [unmarked, marked], "sensitive_values": [false, !marked.is_empty()]}));
        }
    }
    Some(json!({
        "output_changes": outputs,
        "planned_values": {"outputs": types},
        "prior_state": {"values": {"root_module": {"resources": objects}}},
    }))
}

/// The part of `value` that a path of `sensitive_attributes` leads to.
fn value_at<'a>(value: &'a mut Json, path: &[Json]) -> Option<&'a mut Json> {
    // A state keeps a value whose type is not fixed as `{value, type}`.
    let is_typed = value.as_object().is_some_and(|fields| {
        fields.len() == 2 && fields.contains_key("type") && fields.contains_key("value")
    });
    let value = if is_typed { &mut value["value"] } else { value };
    if value.is_null() {
        return Some(value);
    }
    let Some((step, rest)) = path.split_first() else {
        return Some(value);
    };
    let key = step["value"].get("value").unwrap_or(&step["value"]);
    let inner = match key.as_str() {
        Some(name) => value.get_mut(name)?,
        None => value.get_mut(usize::try_from(key.as_u64()?).ok()?)?,
    };
    value_at(inner, rest)
}
