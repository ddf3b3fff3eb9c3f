use itertools::Itertools;

use super::*;
use crate::{model::key::KeyPath, repo::hcl::syntax::parse};

/// The parts of `address` that `var.key`, `var.doc.token` and the remote output `password` reach.
fn reached(code: &[(&str, &str)], address: &str, purpose: Purpose) -> String {
    let modules = code
        .iter()
        .map(|(key, text)| ((*key).to_owned(), parse("main.tf", text).unwrap().blocks))
        .collect();
    let sources = Sources {
        data_sources: false,
        variables: ["key", "doc.token"]
            .map(KeyPath::dotted)
            .into_iter()
            .collect(),
        remote_outputs: OutputNames::These(Arc::new(["password".to_owned()].into())),
    };
    let flow = Flow::trace(&modules, &sources, purpose);
    flow.parts_of(address)
        .into_iter()
        .flat_map(Parts::paths)
        .map(|path| path.iter().join("."))
        .join(" ")
}

#[test]
fn an_expression_passes_on_exactly_the_parts_that_it_takes() {
    let around = r#"
data "terraform_remote_state" "db" {}
data "terraform_remote_state" "many" { for_each = var.names }
locals {
  doc = local.later
  later = merge(var.doc, { size = 1 })
  db = data.terraform_remote_state.db.outputs
}
resource "a" "other" {
  secret = var.key
  plain = 1
}"#;
    for (expression, expected) in [
        ("var.size", ""),
        ("var.doc.size", ""),
        ("upper(var.key)", "x"),
        ("\"${var.size}-${var.doc.token}\"", "x"),
        ("{ a = var.key, b = var.size }", "x.a"),
        ("[var.size, { a = var.key }]", "x.*.a"),
        ("var.doc", "x.token"),
        ("jsonencode(var.doc)", "x"),
        ("local.doc.token", "x"),
        ("try(local.doc.size, null)", ""),
        ("lookup(local.db, \"host\", null)", ""),
        ("lookup(local.db, \"password\", null)", "x"),
        ("local.db[var.name]", "x"),
        ("jsondecode(local.db.password).user", "x"),
        ("data.terraform_remote_state.many[\"a\"].outputs.host", ""),
        (
            "[for state in data.terraform_remote_state.many : state.outputs.host]",
            "",
        ),
        (
            "{ for name, state in data.terraform_remote_state.many : name => state.outputs.password }",
            "x.*",
        ),
        (
            "values(data.terraform_remote_state.many)[*].outputs.host",
            "",
        ),
        ("var.key == \"\" ? 1 : 2", "x"),
        ("local.db != null ? local.db.host : \"\"", ""),
        ("contains(keys(local.db), \"host\")", ""),
        ("length(local.db.password)", "x"),
        ("nonsensitive(sha1(var.key))", ""),
        ("a.other.secret", "x"),
        ("a.other.plain", ""),
    ] {
        let code = format!("{around}\nresource \"a\" \"b\" {{ x = {expression} }}");
        assert_eq!(
            reached(&[("", &code)], "a.b", Purpose::Secrets),
            expected,
            "{expression}"
        );
    }
}

#[test]
fn a_value_is_followed_into_modules_and_out_again() {
    let root = r#"
module "m" {
  for_each = { first = { token = var.key, size = 1 } }
  token = each.value.token
  size = each.value.size
}
output "both" { value = { size = module.m["first"].size, token = module.m["first"].token } }"#;
    let module = r#"
resource "a" "b" {
  size = var.size
  dynamic "login" {
    for_each = [{ token = var.token, user = "u" }]
    content {
      token = login.value.token
      user = login.value.user
    }
  }
}
output "token" { value = var.token }
output "size" { value = var.size }"#;
    let code = [("", root), ("m", module)];
    assert_eq!(
        reached(&code, r#"module.m["fi.r\"]st"].a.b"#, Purpose::Secrets),
        "login.*.token login.token"
    );
    assert_eq!(reached(&code, "output.both", Purpose::Secrets), "token");
}

#[test]
fn what_a_data_source_finds_is_an_effect_and_no_secret() {
    let code = [(
        "",
        "data \"a\" \"d\" { name = var.key }\nresource \"a\" \"b\" { x = data.a.d.id }",
    )];
    assert_eq!(reached(&code, "a.b", Purpose::Effects), "x");
    assert_eq!(reached(&code, "a.b", Purpose::Secrets), "");
}
