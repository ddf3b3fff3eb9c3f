//! Holds the fake to GitHub's OpenAPI description, so that it cannot merely agree with our mistakes.
//! Neither side may use a field that the description lacks. A reply may leave out what fleetrun does not read.

use std::sync::LazyLock;

use serde_json::{Value as Json, json};

use super::Request;

static DESCRIPTION: LazyLock<Json> = LazyLock::new(|| {
    serde_json::from_slice(&std::fs::read(crate::support::tool("github-openapi")).unwrap()).unwrap()
});

fn resolved(node: &Json) -> &Json {
    node["$ref"].as_str().map_or(node, |pointer| {
        resolved(DESCRIPTION.pointer(&pointer[1..]).unwrap())
    })
}

/// OpenAPI 3.0's dialect as JSON Schema, as far down as `value` goes.
fn schema(node: &Json, value: &Json, is_reply: bool) -> Json {
    let node = resolved(node);
    if value.is_null() && node["nullable"] == true {
        return json!(true);
    }
    let kept = ["type", "enum", "required"]
        .into_iter()
        .filter(|key| !(node[key].is_null() || is_reply && *key == "required"));
    let mut converted = Json::Object(
        kept.map(|key| (key.to_owned(), node[key].clone()))
            .collect(),
    );
    if let Some((known, fields)) = node["properties"].as_object().zip(value.as_object()) {
        let each = |(name, field): (&String, &Json)| {
            (
                name.clone(),
                known
                    .get(name)
                    .map_or(json!(false), |inner| schema(inner, field, is_reply)),
            )
        };
        converted["properties"] = Json::Object(fields.iter().map(each).collect());
    }
    if let Some(items) = value.as_array().filter(|items| !items.is_empty()) {
        converted["prefixItems"] = items
            .iter()
            .map(|item| schema(&node["items"], item, is_reply))
            .collect();
    }
    // With `required` gone, more than one choice may fit.
    if let Some(choices) = ["anyOf", "oneOf", "allOf"]
        .iter()
        .find_map(|key| node[key].as_array())
    {
        converted["anyOf"] = choices
            .iter()
            .map(|choice| schema(choice, value, is_reply))
            .collect();
    }
    converted
}

fn misfit(node: &Json, value: &Json, is_reply: bool) -> Option<String> {
    let node = &resolved(node)["content"]["application/json"]["schema"];
    if node.is_null() || value.is_null() {
        return (node.is_null() != value.is_null())
            .then(|| "a body is missing, or out of place".into());
    }
    let mut schemas = boon::Schemas::new();
    let mut compiler = boon::Compiler::new();
    compiler
        .add_resource("urn:body", schema(node, value, is_reply))
        .unwrap();
    let compiled = compiler.compile("urn:body", &mut schemas).unwrap();
    schemas
        .validate(value, compiled)
        .err()
        .map(|error| format!("{error:#}"))
}

pub fn breaches(parts: &[&str], request: &Request, status: u16, body: &Json) -> Vec<String> {
    let method = request.method.as_str().to_lowercase();
    // A file's path is one parameter, whatever its slashes.
    let parts = match parts {
        ["repos", _, _, "contents", _, ..] => &parts[..5],
        _ => parts,
    };
    let fits = |(template, item): &(&String, &Json)| {
        let segments: Vec<&str> = template.split('/').skip(1).collect();
        !item[&method].is_null()
            && segments.len() == parts.len()
            && segments
                .iter()
                .zip(parts)
                .all(|(segment, part)| segment == part || segment.starts_with('{'))
    };
    let paths = DESCRIPTION["paths"]
        .as_object()
        .unwrap()
        .iter()
        .filter(fits);
    let Some((template, item)) = paths.min_by_key(|(template, _)| template.matches('{').count())
    else {
        return vec![format!("there is no {method} {}", request.path)];
    };
    let operation = &item[&method];
    let is_declared = |name: &&String| {
        operation["parameters"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|parameter| resolved(parameter)["name"] == **name)
    };
    let mut breaches: Vec<String> = request
        .query
        .keys()
        .filter(|name| !is_declared(name))
        .map(|name| format!("no parameter {name}"))
        .collect();
    breaches.extend(misfit(&operation["requestBody"], &request.json, false));
    match operation["responses"].get(status.to_string()) {
        Some(response) => breaches.extend(misfit(response, body, true)),
        None => breaches.push(format!("no status {status}")),
    }
    breaches
        .into_iter()
        .map(|breach| format!("{method} {template}: {breach}"))
        .collect()
}

#[test]
fn an_invented_field_type_or_status_is_a_breach() {
    let request = Request {
        method: axum::http::Method::GET,
        path: String::new(),
        query: Default::default(),
        bearer: Default::default(),
        headers: Default::default(),
        body: Default::default(),
        json: Json::Null,
    };
    let count = |status, body| {
        breaches(
            &["repos", "a", "b", "actions", "artifacts"],
            &request,
            status,
            &body,
        )
        .len()
    };
    assert_eq!(count(200, json!({"artifacts": [{"expired": false}]})), 0);
    assert_eq!(count(200, json!({"artifacts": [{"is_expired": false}]})), 1);
    assert_eq!(count(200, json!({"artifacts": [{"expired": "no"}]})), 1);
    assert_eq!(count(201, json!({})), 1);
}
