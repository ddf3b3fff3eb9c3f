//! The names of a root's workspaces, where its code has a map that it looks them up in.

use itertools::Itertools;

use crate::repo::hcl::{
    module::Module,
    syntax::{Accessor, Body, Expr},
};

/// The keys that the maps have which are indexed by `terraform.workspace`.
pub fn in_lookups(module: &Module) -> Vec<String> {
    let mut maps = Vec::new();
    module.blocks.iter().for_each(|block| in_body(module, &block.body, &mut maps));
    maps.iter().flat_map(|map| keys(module, map)).unique().collect()
}

fn in_body(module: &Module, body: &Body, maps: &mut Vec<Expr>) {
    body.attributes.iter().for_each(|attribute| in_expression(module, &attribute.value, maps));
    body.blocks.iter().for_each(|block| in_body(module, &block.body, maps));
}

fn in_expression(module: &Module, expression: &Expr, maps: &mut Vec<Expr>) {
    match expression {
        Expr::Call(name, arguments)
            if name == "lookup" && arguments.get(1).is_some_and(|key| is_workspace(module, key)) =>
        {
            maps.extend(arguments.first().cloned());
        }
        Expr::Get(base, steps) => {
            let position =
                steps.iter().position(|step| matches!(step, Accessor::Index(key) if is_workspace(module, key)));
            maps.extend(
                position.map(
                    |end| if end == 0 { (**base).clone() } else { Expr::Get(base.clone(), steps[..end].to_vec()) },
                ),
            );
        }
        _ => {}
    }
    expression.parts().into_iter().for_each(|part| in_expression(module, part, maps));
}

/// As `("local", "size")` for `local.size`.
fn reference(expression: &Expr) -> Option<(&str, &str)> {
    match expression {
        Expr::Get(base, steps) if let (Expr::Name(first), [Accessor::Key(second)]) = (&**base, &steps[..]) => {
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
        Some(("var", name)) => {
            module.blocks_of("variable").find(|own| own.label() == name).and_then(|own| own.body.get("default"))
        }
        _ => Some(map),
    };
    let entries = if let Some(Expr::Object(entries)) = written { entries.as_slice() } else { &[] };
    entries.iter().filter_map(|(key, _)| if let Expr::Text(key) = key { Some(key.clone()) } else { None }).collect()
}
