//! GitHub's `${{ }}`, as far as the generated workflows use it. Jinja's operators behave alike, so they do the work.

use std::sync::LazyLock;

use minijinja::{Environment, Value};
use regex::{Captures, Regex};
use serde_json::{Value as Json, json};

static TOKEN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"'[^']*'|(\w+)\(|([a-z][\w.-]*)|!=|!|&&|\|\|").unwrap());
static EMBEDDED: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\$\{\{(.*?)\}\}").unwrap());

/// `contexts` has `github`, `needs` and the like, and `cancelled`.
fn evaluate(source: &str, contexts: &Json) -> Json {
    if source.trim() == "toJSON(vars)" {
        return json!(format!("{:#}", contexts["vars"]));
    }
    let translated = TOKEN.replace_all(source, |found: &Captures<'_>| {
        match (&found[0], found.get(2)) {
            (path, Some(_)) => {
                assert!(
                    contexts.get(path.split('.').next().unwrap()).is_some(),
                    "no context for {path}"
                );
                let value = path.split('.').fold(contexts, |holder, key| &holder[key]);
                json!(value.as_str().unwrap_or_default()).to_string()
            }
            ("!", _) => "not ".into(),
            ("&&", _) => "and".into(),
            ("||", _) => "or".into(),
            (other, _) => other.into(),
        }
    });
    let mut jinja = Environment::new();
    let is_cancelled = contexts["cancelled"] == true;
    jinja.add_function("always", || true);
    jinja.add_function("cancelled", move || is_cancelled);
    jinja.add_function("toJSON", |text: &str| json!(text).to_string());
    jinja.add_function("fromJSON", |text: &str| text.to_owned());
    let value = jinja
        .compile_expression(&translated)
        .unwrap()
        .eval(Value::UNDEFINED)
        .unwrap();
    match value.as_str() {
        Some(text) if source.trim().starts_with("fromJSON") => super::matrix_entries(text).into(),
        Some(text) => json!(text),
        None => json!(value.is_true()),
    }
}

/// A text that is one expression keeps its type.
pub fn fill(value: &Json, contexts: &Json) -> Json {
    let Some(text) = value.as_str() else {
        return value.clone();
    };
    match EMBEDDED.captures(text) {
        Some(found) if found[0].len() == text.len() => evaluate(&found[1], contexts),
        _ => json!(
            EMBEDDED.replace_all(text, |found: &Captures<'_>| as_text(&evaluate(
                &found[1], contexts
            )))
        ),
    }
}

pub fn as_text(value: &Json) -> String {
    value.as_str().map_or_else(
        || {
            if value.is_null() {
                String::new()
            } else {
                value.to_string()
            }
        },
        Into::into,
    )
}
