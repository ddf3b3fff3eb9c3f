//! A var file cannot hold a set, and `for_each` refuses the list that stands for one. So a variable without a type is
//! given the type of the output that it takes.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::Value as Json;

use crate::{
    model::id::UnitId,
    repo::{
        config::setting::Setting,
        fleet::unit::{Link, Unit},
        hcl::{partial::Partial, types::Type},
    },
    rollout::upstream::UpstreamOutputs,
};

/// By variable, the type that it needs, as code.
pub fn types(unit: &Unit, given: &BTreeMap<UnitId, UpstreamOutputs>) -> BTreeMap<String, String> {
    let mut types = BTreeMap::new();
    for need in &unit.needs {
        let (
            Link::Passed {
                alias,
                entry,
                variables,
            },
            Some(given),
        ) = (&need.link, given.get(&need.unit))
        else {
            continue;
        };
        for (name, output) in given.values.iter() {
            let Some(kind) = output.kind.as_ref().filter(|kind| has_a_set(kind)) else {
                continue;
            };
            let path = ["needs", alias]
                .into_iter()
                .chain(entry.as_deref())
                .chain([name.as_str()])
                .collect_vec();
            let is_handed_on = |setting: &Setting| match setting {
                Setting::Template(written) => written
                    .template
                    .path()
                    .is_some_and(|read| read.iter().eq(&path)),
                _ => false,
            };
            let mut takers = unit
                .config
                .vars
                .entries()
                .filter(|(_, setting)| is_handed_on(setting))
                .map(|(variable, _)| variable)
                .collect_vec();
            if variables.contains(name) && unit.config.vars.get(name).is_none() {
                takers.push(name);
            }
            for variable in takers
                .into_iter()
                .filter(|variable| takes_any_type(unit, variable))
            {
                types.insert(variable.to_owned(), as_code(kind));
            }
        }
    }
    types
}

/// A default must fit the type too.
fn takes_any_type(unit: &Unit, name: &str) -> bool {
    unit.variable(name).is_some_and(|variable| {
        let fits = match &variable.default {
            None | Some(Partial::Null) => true,
            Some(Partial::List(items)) => items.is_empty(),
            Some(_) => false,
        };
        matches!(variable.kind, Type::Any) && fits
    })
}

fn has_a_set(kind: &Json) -> bool {
    match kind {
        Json::Array(parts) => parts.iter().any(|part| part == "set" || has_a_set(part)),
        Json::Object(fields) => fields.values().any(has_a_set),
        _ => false,
    }
}

fn as_code(kind: &Json) -> String {
    // A type cannot name an attribute that would need quotes.
    let is_a_name = |name: &String| {
        name.starts_with(char::is_alphabetic)
            && name
                .chars()
                .all(|sign| sign.is_alphanumeric() || "_-".contains(sign))
    };
    match (kind.as_str().or(kind[0].as_str()), &kind[1]) {
        (Some(name @ ("string" | "number" | "bool")), _) => name.to_owned(),
        (Some(name @ ("list" | "set" | "map")), item) => format!("{name}({})", as_code(item)),
        (Some("tuple"), Json::Array(items)) => {
            format!("tuple([{}])", items.iter().map(as_code).join(", "))
        }
        (Some("object"), Json::Object(fields)) if fields.keys().all(is_a_name) => {
            let mut fields = fields
                .iter()
                .map(|(name, field)| format!("{name} = {}", as_code(field)));
            format!("object({{{}}})", fields.join(", "))
        }
        (Some("object"), Json::Object(fields))
            if let Ok(item) = fields.values().all_equal_value() =>
        {
            format!("map({})", as_code(item))
        }
        _ => "any".to_owned(),
    }
}
