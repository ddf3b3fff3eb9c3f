//! The names of a root's workspaces, where the root's code looks the workspace up in a map.

use itertools::Itertools;

use crate::repo::hcl::{
    module::Module,
    syntax::{Accessor, Body, Expr},
};

/// The keys of the maps that are indexed by `terraform.workspace`.
pub fn in_lookups(module: &Module) -> Vec<String> {
    let mut maps = Vec::new();
    for block in &module.blocks {
        in_body(module, &block.body, &mut maps);
    }
    maps.iter()
        .flat_map(|map| keys(module, map))
        .unique()
        .collect()
}

fn in_body(module: &Module, body: &Body, maps: &mut Vec<Expr>) {
    for attribute in &body.attributes {
        in_expression(module, &attribute.value, maps);
    }
    for block in &body.blocks {
        in_body(module, &block.body, maps);
    }
}

fn in_expression(module: &Module, expression: &Expr, maps: &mut Vec<Expr>) {
    match expression {
        Expr::Call(name, arguments)
            if name == "lookup"
                && arguments
                    .get(1)
                    .is_some_and(|key| is_workspace(module, key)) =>
        {
            maps.push(arguments[0].clone());
        }
        Expr::Get(base, steps) => {
            let position = steps
                .iter()
                .position(|step| matches!(step, Accessor::Index(key) if is_workspace(module, key)));
            match position {
                Some(0) => maps.push((**base).clone()),
                Some(end) => maps.push(Expr::Get(base.clone(), steps[..end].to_vec())),
                None => {}
            }
        }
        _ => {}
    }
    for part in expression.parts() {
        in_expression(module, part, maps);
    }
}

/// The two names of a reference: `("local", "size")` for `local.size`.
fn reference(expression: &Expr) -> Option<(&str, &str)> {
    match expression {
        Expr::Get(base, steps)
            if let (Expr::Name(first), [Accessor::Key(second)]) = (&**base, &steps[..]) =>
        {
            Some((first, second))
        }
        _ => None,
    }
}

fn is_workspace(module: &Module, expression: &Expr) -> bool {
    let named = match reference(expression) {
        Some(("local", name)) => module.locals.get(name).and_then(reference),
        other => other,
    };
    named == Some(("terraform", "workspace"))
}

fn keys(module: &Module, map: &Expr) -> Vec<String> {
    let written = match reference(map) {
        Some(("local", name)) => module.locals.get(name),
        Some(("var", name)) => module
            .blocks_of("variable")
            .find(|block| block.label() == name)
            .and_then(|block| block.body.get("default")),
        _ => Some(map),
    };
    let Some(Expr::Object(entries)) = written else {
        return Vec::new();
    };
    entries
        .iter()
        .filter_map(|(key, _)| {
            if let Expr::Text(key) = key {
                Some(key.clone())
            } else {
                None
            }
        })
        .collect()
}
