//! Writes parsed code as text that parses to the same again.

use itertools::Itertools;

use super::{Accessor, Body, Expr, For};

/// Gives the text to print in place of an expression, or `None` to print the expression as it is.
type Replace<'a> = &'a dyn Fn(&Expr) -> Option<String>;

pub fn body(content: &Body, replace: Replace<'_>) -> String {
    let mut text = String::new();
    for attribute in &content.attributes {
        text += &format!(
            "{} = {}\n",
            attribute.name,
            expression(&attribute.value, replace)
        );
    }
    for block in &content.blocks {
        let labels = block.labels.iter().map(|label| quoted(label)).join(" ");
        text += &format!(
            "{} {labels} {{\n{}}}\n",
            block.kind,
            body(&block.body, replace)
        );
    }
    text
}

pub fn quoted(text: &str) -> String {
    serde_json::json!(text)
        .to_string()
        .replace("${", "$${")
        .replace("%{", "%%{")
}

fn expression(value: &Expr, replace: Replace<'_>) -> String {
    if let Some(text) = replace(value) {
        return text;
    }
    let print = |inner: &Expr| expression(inner, replace);
    match value {
        Expr::Null => "null".into(),
        Expr::Bool(truth) => truth.to_string(),
        Expr::Number(number) => number.to_string(),
        Expr::Text(text) => quoted(text),
        Expr::Name(name) => name.clone(),
        Expr::Template(parts) => format!(
            "\"{}\"",
            parts
                .iter()
                .map(|part| format!("${{{}}}", print(part)))
                .join("")
        ),
        Expr::List(items) => format!("[{}]", items.iter().map(print).join(", ")),
        Expr::Object(entries) => {
            format!(
                "{{{}}}",
                entries
                    .iter()
                    .map(|(key, item)| format!("({}) = {}", print(key), print(item)))
                    .join(", ")
            )
        }
        Expr::Get(base, steps) => {
            let step = |step: &Accessor| match step {
                Accessor::Key(key) => format!("[{}]", quoted(key)),
                Accessor::Index(index) => format!("[{}]", print(index)),
                Accessor::Splat => "[*]".into(),
            };
            format!("({}){}", print(base), steps.iter().map(step).join(""))
        }
        Expr::If(parts) => format!(
            "({} ? {} : {})",
            print(&parts[0]),
            print(&parts[1]),
            print(&parts[2])
        ),
        Expr::For(each) => for_expression(each, replace),
        Expr::Call(name, arguments) => match (name.as_str(), arguments.as_slice()) {
            ("...", [list]) => format!("{}...", print(list)),
            ("!", [operand]) => format!("(!{})", print(operand)),
            ("negate", [operand]) => format!("(-{})", print(operand)),
            (operator, [left, right]) if !operator.starts_with(char::is_alphabetic) => {
                format!("({} {operator} {})", print(left), print(right))
            }
            _ => format!("{name}({})", arguments.iter().map(print).join(", ")),
        },
    }
}

fn for_expression(each: &For, replace: Replace<'_>) -> String {
    let print = |inner: &Expr| expression(inner, replace);
    let names = each.key_name.iter().chain([&each.value_name]).join(", ");
    let start = format!("for {names} in {} :", print(&each.over));
    let condition = each
        .condition
        .as_ref()
        .map(|condition| format!(" if {}", print(condition)))
        .unwrap_or_default();
    let value = print(&each.value) + if each.grouped { "..." } else { "" };
    match &each.key {
        Some(key) => format!("{{{start} {} => {value}{condition}}}", print(key)),
        None => format!("[{start} {value}{condition}]"),
    }
}

#[cfg(test)]
mod tests {
    use super::{super::parse, *};

    #[test]
    fn printed_code_parses_to_the_same() {
        let code = r#"
a = { b = [1, true, null], "c d" = "${x.y[0]}-$${z}", (k) = f(l...) }
e = !p && -q < 2.5 ? r[*].s : t[u]
g = { for k, v in m : k => v... if v != "" }
block "label" {
  h = [for v in m : v]
}"#;
        let once = body(&parse("a.hcl", code).unwrap(), &|_| None);
        assert_eq!(body(&parse("a.hcl", &once).unwrap(), &|_| None), once);
        assert!(
            once.contains(r#"(x)["y"]["0"]"#) && once.contains("$${z}") && once.contains("v... if"),
            "{once}"
        );
    }
}
