//! Where each environment has its own copy of a file, one commit gives the copies the same value by writing the same
//! argument in each.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::Value as Json;

use super::{ChangedFile, MAX_LIST_ITEMS};
use crate::{
    model::{
        digest::Digest,
        edit::{EditValue, ShortHash, Subject, ValueChange},
        path::RepoPath,
    },
    repo::{
        config::yaml,
        hcl::syntax::{self, Body, Expr, HclBlock},
    },
};

/// Every edit is compared in each decision, and a few are enough to link the copies.
const MAX_PER_FILE: usize = 50;
const HCL: [&str; 4] = [".tf", ".tofu", ".tfvars", ".hcl"];
const DATA: [&str; 3] = [".yaml", ".yml", ".json"];

/// By name, such as `module.eks.version`.
type Arguments = BTreeMap<String, EditValue>;

pub fn has_arguments(path: &RepoPath) -> bool {
    HCL.iter()
        .chain(&DATA)
        .any(|suffix| path.name().ends_with(suffix))
}

pub fn edits(file: &ChangedFile<'_>) -> Vec<ValueChange> {
    let before = read(file.path, &file.before);
    let after = read(file.path, &file.after);
    let value =
        |side: &Arguments, name: &str| side.get(name).cloned().unwrap_or(ShortHash::ABSENT.into());
    let changed = before
        .keys()
        .merge(after.keys())
        .dedup()
        .filter(|name| before.get(*name) != after.get(*name));
    let edit = |name: &String| ValueChange {
        subject: Subject::Argument(name.clone()),
        before: value(&before, name),
        after: value(&after, name),
    };
    changed.take(MAX_PER_FILE).map(edit).collect()
}

/// A file that cannot be parsed has no arguments.
fn read(path: &RepoPath, text: &str) -> Arguments {
    let mut arguments = Arguments::new();
    if HCL.iter().any(|suffix| path.name().ends_with(suffix)) {
        add_body(
            &syntax::parse(path.as_str(), text).unwrap_or_default(),
            &[],
            &mut arguments,
        );
    } else if let Ok(Json::Object(entries)) = yaml::parse(path.as_str(), text) {
        for (key, value) in &entries {
            add_data(value, key.clone(), &mut arguments);
        }
    }
    arguments
}

fn add_body(body: &Body, above: &[&str], arguments: &mut Arguments) {
    for attribute in &body.attributes {
        add_expression(
            &attribute.value,
            [above, &[&attribute.name]].concat().join("."),
            arguments,
        );
    }
    for block in &body.blocks {
        let labels = block.labels.iter().map(String::as_str);
        let path = above
            .iter()
            .copied()
            .chain([block.kind.as_str()])
            .chain(labels)
            .collect_vec();
        add_body(&block.body, &path, arguments);
        // Each wave may have a name of its own for its call of one module.
        if let Some(module) = called_module(block).filter(|module| path.last() != Some(module)) {
            add_body(&block.body, &["module", module], arguments);
        }
    }
}

/// The last part of a module call's `source`, without its version.
fn called_module(block: &HclBlock) -> Option<&str> {
    match block.body.get("source") {
        Some(Expr::Text(source)) if block.kind == "module" => source
            .split('?')
            .next()?
            .split('/')
            .rfind(|part| !part.is_empty()),
        _ => None,
    }
}

fn add_expression(expression: &Expr, name: String, arguments: &mut Arguments) {
    match expression {
        Expr::Object(entries) if entries.iter().all(|(key, _)| matches!(key, Expr::Text(_))) => {
            for (key, value) in entries {
                if let Expr::Text(key) = key {
                    add_expression(value, format!("{name}.{key}"), arguments);
                }
            }
        }
        Expr::List(items) if (1..=MAX_LIST_ITEMS).contains(&items.len()) => {
            for (position, item) in items.iter().enumerate() {
                add_expression(item, format!("{name}.{position}"), arguments);
            }
        }
        // As in `merge(local.common, { version = 2 })`.
        Expr::Call(function, operands)
            if operands
                .iter()
                .any(|operand| matches!(operand, Expr::Object(_) | Expr::List(_))) =>
        {
            add(name.clone(), function, arguments);
            for operand in operands {
                add_expression(operand, name.clone(), arguments);
            }
        }
        Expr::Text(text) => add(name, &Json::from(text.as_str()).to_string(), arguments),
        _ => add(name, &format!("{expression:?}"), arguments),
    }
}

fn add_data(value: &Json, name: String, arguments: &mut Arguments) {
    match value {
        Json::Object(entries) => {
            for (key, inner) in entries {
                add_data(inner, format!("{name}.{key}"), arguments);
            }
        }
        Json::Array(items) if (1..=MAX_LIST_ITEMS).contains(&items.len()) => {
            for (position, item) in items.iter().enumerate() {
                add_data(item, format!("{name}.{position}"), arguments);
            }
        }
        _ => add(name, &value.to_string(), arguments),
    }
}

/// Blocks of one kind repeat their arguments' names. A text is given in quotes.
fn add(name: String, value: &str, arguments: &mut Arguments) {
    let earlier = arguments.get(&name).map(|earlier| earlier.hash);
    let hash = ShortHash::of(Digest::of(format!("{earlier:?} {value}")));
    let text = value.trim_matches('"');
    let shown = (earlier.is_none() && is_a_version(&name, text)).then(|| text.to_owned());
    arguments.insert(name, EditValue { hash, shown });
}

/// No other value is shown, since nothing here says which are secret.
fn is_a_version(name: &str, text: &str) -> bool {
    let mut numbers = text.trim_start_matches('v').split('.');
    name.to_lowercase().ends_with("version")
        && numbers.clone().count() <= 3
        && numbers.all(|number| number.parse::<u8>().is_ok())
}
