//! HCL's JSON syntax, in which only a key's name tells a block from an attribute.

use serde_json::Value as Json;

use super::{Attribute, Body, Expr, HclBlock};
use crate::{
    model::problem::{Place, Problem},
    repo::hcl::syntax,
};

pub fn parse(file: &str, text: &str) -> Result<Body, Problem> {
    let content: Json = serde_json::from_str(text).map_err(|error| {
        Place::line(file, error.line())
            .error(format!("not valid JSON: {error}"), "mend the syntax there")
    })?;
    Ok(body(
        &content,
        if file.ends_with(".tfvars.json") {
            "tfvars"
        } else {
            ""
        },
    ))
}

/// How many labels a block of this kind has inside a `holder`.
fn labels(holder: &str, kind: &str) -> Option<usize> {
    match (holder, kind) {
        ("", "resource" | "data" | "ephemeral") => Some(2),
        ("", "variable" | "output" | "module" | "provider" | "check" | "dependency")
        | ("terraform", "backend") => Some(1),
        ("", "locals" | "terraform" | "include" | "dependencies" | "remote_state")
        | ("terraform", "cloud") => Some(0),
        _ => None,
    }
}

fn body(content: &Json, holder: &str) -> Body {
    let mut body = Body::default();
    for (name, value) in content
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| *name != "//")
    {
        if let Some(label_count) = labels(holder, name) {
            let is_labelled_include = name == "include" && value.get("path").is_none();
            blocks(
                name,
                Vec::new(),
                label_count + usize::from(is_labelled_include),
                value,
                &mut body.blocks,
            );
            continue;
        }
        let value = match (holder, name.as_str()) {
            ("variable", "type") => value
                .as_str()
                .and_then(syntax::parse_expression)
                .unwrap_or(Expr::Null),
            ("variable", "default") | ("tfvars", _) => {
                expression(value, |text| Expr::Text(text.into()))
            }
            _ => expression(value, |text| {
                syntax::parse_template(text).unwrap_or_else(|| Expr::Text(text.into()))
            }),
        };
        body.attributes.push(Attribute {
            name: name.clone(),
            value,
            line: 1,
        });
    }
    body
}

fn blocks(kind: &str, labels: Vec<String>, wanted: usize, value: &Json, into: &mut Vec<HclBlock>) {
    match value {
        Json::Array(items) => {
            for item in items {
                blocks(kind, labels.clone(), wanted, item, into);
            }
        }
        Json::Object(entries) if labels.len() < wanted => {
            for (label, inner) in entries.iter().filter(|(label, _)| *label != "//") {
                blocks(
                    kind,
                    [labels.as_slice(), std::slice::from_ref(label)].concat(),
                    wanted,
                    inner,
                    into,
                );
            }
        }
        _ => into.push(HclBlock {
            kind: kind.into(),
            labels,
            body: body(value, kind),
            line: 1,
        }),
    }
}

fn expression(value: &Json, text: fn(&str) -> Expr) -> Expr {
    match value {
        Json::Null => Expr::Null,
        Json::Bool(truth) => Expr::Bool(*truth),
        Json::Number(number) => Expr::Number(number.as_f64().unwrap_or_default()),
        Json::String(source) => text(source),
        Json::Array(items) => Expr::List(items.iter().map(|item| expression(item, text)).collect()),
        Json::Object(entries) => Expr::Object(
            entries
                .iter()
                .map(|(key, item)| (text(key), expression(item, text)))
                .collect(),
        ),
    }
}
