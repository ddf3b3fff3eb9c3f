//! The variables that a unit runs with, once its upstreams' outputs are known.

use std::collections::BTreeMap;

use serde_json::json;

use crate::{
    model::{
        id::UnitId,
        outcome::{Diagnostic, Stop},
        reason::Reason,
        secret::Scrubber,
        value::Value,
    },
    repo::{
        config::{setting::Setting, template::TemplateEnv},
        fleet::{
            Fleet,
            unit::{Link, Need, Unit},
        },
    },
    rollout::upstream::{OutputSource, UpstreamOutputs},
};

/// A map of the variables that the root declares.
pub fn of(
    fleet: &Fleet,
    unit: &Unit,
    given: &BTreeMap<UnitId, UpstreamOutputs>,
    template_env: &TemplateEnv,
) -> Result<Value, Stop> {
    let mut by_name: BTreeMap<&str, (&UnitId, Value)> = BTreeMap::new();
    // A need that picks no cluster is null.
    let declared_needs = unit.stage.iter().flat_map(|stage| &stage.needs);
    let mut needs = Value::map(declared_needs.map(|need| {
        (
            need.alias.as_str(),
            if need.of.is_some() {
                Value::Null
            } else {
                Value::empty_map()
            },
        )
    }));
    for need in &unit.needs {
        let Link::Passed {
            alias,
            entry,
            variables,
        } = &need.link
        else {
            continue;
        };
        let outputs = consumed(fleet, need, given.get(&need.unit))?;
        for name in variables.iter() {
            let Some(value) = outputs.get(name) else {
                continue;
            };
            let earlier = by_name.insert(name, (&need.unit, value.clone()));
            if let Some((other, other_value)) = earlier
                && other_value != *value
            {
                let summary = format!(
                    "{other} and {} give different values for the variable `{name}`",
                    need.unit
                );
                return Err(Stop::from(Diagnostic::new(
                    summary,
                    format!("fix: choose one in `{}.vars`", unit.config.at.key),
                )));
            }
        }
        // Jinja takes an empty map for false, and `if needs.x` asks only whether there is such a unit.
        let outputs = if outputs.is_true() {
            outputs
        } else {
            Value::map([("", Value::Null)])
        };
        let mut path = vec![alias.to_string()];
        if let Some(entry) = entry {
            path.push(entry.to_string());
        }
        needs.set(&path, outputs);
    }
    let rendered = unit.render(
        &unit.config.vars,
        &unit.scope.clone().within(template_env).with("needs", needs),
    )?;
    let all = by_name
        .into_iter()
        .map(|(name, (_, value))| (name, value))
        .chain(
            rendered
                .entries()
                .map(|(name, value)| (name, value.clone())),
        );
    Ok(Value::map(all.filter(|(name, _)| unit.may_take(name))))
}

/// Those of a unit's `vars` that take no output, and can be worked out here.
pub fn without_upstreams(unit: &Unit, template_env: &TemplateEnv) -> Value {
    let scope = unit.scope.clone().within(template_env);
    let reads_needs = |setting: &Setting| {
        setting
            .templates()
            .iter()
            .any(|written| written.template.reads_name("needs"))
    };
    let settings = unit
        .config
        .vars
        .entries()
        .filter(|(name, setting)| !reads_needs(setting) && unit.may_take(name));
    Value::map(settings.filter_map(|(name, setting)| Some((name, setting.render(&scope).ok()??))))
}

/// The outputs that `need` uses, as a map.
fn consumed(fleet: &Fleet, need: &Need, given: Option<&UpstreamOutputs>) -> Result<Value, Stop> {
    let Some(given) = given else {
        return Ok(Value::empty_map());
    };
    let module = fleet
        .units
        .get(&need.unit)
        .and_then(|upstream| upstream.code.module.as_ref());
    let declared = module.into_iter().flat_map(|module| module.outputs());
    let mut values = BTreeMap::new();
    for name in declared
        .chain(given.values.keys().map(String::as_str))
        .filter(|name| need.used.has(name))
    {
        let is_null = match given.source {
            OutputSource::Planned | OutputSource::Current => true,
            OutputSource::Presumed => module.is_some_and(|module| module.output_may_be_null(name)),
            OutputSource::Unknown => false,
        };
        let value = match given.values.get(name) {
            Some(output) => output.value.as_ref().map(Value::from),
            None if is_null => Some(Value::Null),
            None => None,
        };
        values.insert(name, value);
    }
    let lacking: Vec<String> = values
        .iter()
        .filter(|(_, value)| value.is_none())
        .map(|(name, _)| (*name).to_owned())
        .collect();
    if !lacking.is_empty()
        || module.is_none() && given.values.is_empty() && !given.source.is_up_to_date()
    {
        return Err(Stop::Deferred(Reason::WaitsFor(need.unit.clone(), lacking)));
    }
    Ok(Value::map(
        values
            .into_iter()
            .map(|(name, value)| (name, value.unwrap_or_default())),
    ))
}

/// The secrets among a unit's inputs, some of which exist only now that its upstreams have run.
pub fn add_secrets(
    unit: &Unit,
    variables: &Value,
    given: &BTreeMap<UnitId, UpstreamOutputs>,
    scrubber: &mut Scrubber,
) {
    for upstream in given.values() {
        scrubber.add_outputs(&upstream.values);
    }
    for (name, _) in unit.secret_variables() {
        if let Some(value) = variables.get(name) {
            scrubber.add_json(&json!(value));
        }
    }
    let outputs = given.values().flat_map(|given| given.values.iter());
    let sensitive: Vec<&String> = outputs
        .filter(|(_, output)| output.sensitive)
        .map(|(name, _)| name)
        .collect();
    add_computed_from(&sensitive, &unit.config.vars, variables, scrubber);
}

/// What a template makes of a sensitive output, as with `fromjson`, is as secret as the output.
fn add_computed_from(
    outputs: &[&String],
    setting: &Setting,
    value: &Value,
    scrubber: &mut Scrubber,
) {
    for (name, inner) in setting.entries() {
        if let Some(value) = value.get(name) {
            add_computed_from(outputs, inner, value, scrubber);
        }
    }
    let reads = setting
        .templates()
        .into_iter()
        .flat_map(|written| &written.template.reads);
    let mut paths = reads
        .map(|read| &read.path)
        .filter(|path| path.starts("needs"));
    if setting.entries().next().is_none()
        && paths.any(|path| path.iter().skip(2).any(|name| outputs.contains(&name)))
    {
        scrubber.add_json(&json!(value));
    }
}
