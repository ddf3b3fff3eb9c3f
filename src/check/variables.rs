//! A root's `variable` blocks against what it will be fed.

use std::collections::BTreeSet;

use crate::{
    config::{
        setting::Setting,
        template::{Surroundings, doc_path},
    },
    fleet::{
        Fleet,
        unit::{Link, Unit},
    },
    hcl::{
        module::{Module, Variable},
        partial::HOLE,
        types::Misfit,
    },
    model::{
        key::KeyPath,
        problem::{Place, Problem, Severity},
        text::{nearest, suggest},
        value::Value,
    },
};

pub fn problems(fleet: &Fleet, unit: &Unit, surroundings: &Surroundings) -> Vec<Problem> {
    let Some(module) = unit.code.module.as_deref().filter(|_| !unit.broken) else { return Vec::new() };
    let mut problems = unfed(fleet, unit, module, surroundings);
    problems.extend(undeclared(unit, module));
    problems.extend(misfits(unit, module));
    problems.extend(unknown_outputs(fleet, unit));
    problems.extend(unmarked(fleet, unit, module));
    let subject = unit.cluster.as_ref().map_or(unit.id.to_string(), |cluster| cluster.id.to_string());
    problems.into_iter().map(|problem| problem.about(&subject)).collect()
}

fn unfed(fleet: &Fleet, unit: &Unit, module: &Module, surroundings: &Surroundings) -> Vec<Problem> {
    let terragrunt = unit.code.terragrunt.as_ref();
    // A hosted workspace keeps variables of its own.
    if module.is_hosted()
        || terragrunt
            .is_some_and(|settings| settings.has_other_inputs || settings.inputs.keys().any(|name| name.contains(HOLE)))
    {
        return Vec::new();
    }
    let handed: BTreeSet<&str> = unit.handed().collect();
    let is_fed = |name: &str| {
        handed.contains(name)
            || unit.fed.get(name).is_some()
            || unit.assigned.contains_key(name)
            || unit.code.auto_variables.contains_key(name)
            || terragrunt.is_some_and(|settings| settings.inputs.contains_key(name))
            || unit.recipe.lists_as_external(name)
            || surroundings.env(&format!("TF_VAR_{name}")).is_some()
    };
    // A wrapper, a generated file or a var file that is encrypted here may set variables out of our sight.
    let may_arrive = !fleet.config.wrapper.is_empty()
        || unit.code.problems.iter().any(|problem| problem.place.file.contains(".tfvars"))
        || terragrunt.is_some_and(|settings| settings.generates_variables);
    let missing = module.variables.iter().filter(|(name, variable)| variable.default.is_none() && !is_fed(name));
    let problem = |(name, variable): (&String, &Variable)| {
        let fix = format!(
            "set it in `{}.vars`{}, give it a default, or list it in `external_vars` if it arrives as TF_VAR_{name}",
            unit.recipe.at.key,
            if unit.stage.is_none() { " or through `var_files`" } else { "" }
        );
        let problem = variable.place.clone().error(format!("nothing feeds the required variable `{name}`"), fix);
        Problem { severity: if may_arrive { Severity::Warning } else { Severity::Error }, ..problem }
    };
    missing.map(problem).collect()
}

fn undeclared(unit: &Unit, module: &Module) -> Vec<Problem> {
    let strays =
        unit.fed.entries().filter(|(name, _)| !unit.has_unseen_code() && !module.variables.contains_key(*name));
    let problem = |(name, _): (&str, _)| {
        let place = unit.recipe.at.child("vars").child(name).place();
        let message = format!("{} declares no variable `{name}`", unit.root);
        match nearest(
            name,
            module.variables.keys().map(String::as_str).filter(|declared| unit.fed.get(declared).is_none()),
        ) {
            Some(meant) => place.error(message, format!("did you mean `{meant}`?")),
            None => place.warning(message, "remove it, or declare the variable"),
        }
    };
    strays.map(problem).collect()
}

fn misfits(unit: &Unit, module: &Module) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (name, variable) in &module.variables {
        let written = unit.assigned.get(name).or(unit.code.auto_variables.get(name));
        let from_file = || written.map(|(value, place)| (value.to_value(32), Some(place)));
        let Some((value, file)) = unit.fed.get(name).map(|value| (value.clone(), None)).or_else(from_file) else {
            continue;
        };
        let mut found = Vec::new();
        variable.kind.misfits(&value, &KeyPath::default(), &mut found);
        if value == Value::Null && !variable.nullable && variable.default.is_none() {
            found.push(Misfit {
                path: KeyPath::default(),
                message: "is null, and the variable is not nullable".into(),
                fix: "give it a value".into(),
            });
        }
        problems.extend(found.into_iter().map(|misfit| {
            let place = file.cloned().unwrap_or_else(|| source(unit, name, &misfit.path));
            let message = format!(
                "{} {} ({})",
                KeyPath::from_iter(["var", name]).join(&misfit.path),
                misfit.message,
                variable.place
            );
            place.error(message, misfit.fix)
        }));
    }
    problems
}

/// The file that gave this part of a variable: a cluster's, where the template only passes it on.
fn source(unit: &Unit, name: &str, inner: &KeyPath) -> Place {
    let path = KeyPath::from_iter([name]).join(inner);
    let in_doc = match unit.recipe.vars.descend(&path) {
        (Some(Setting::Template(written)), rest) => {
            written.template.path().and_then(doc_path).map(|start| start.join(rest))
        }
        _ => None,
    };
    match (&unit.cluster, in_doc) {
        (Some(cluster), Some(path)) => cluster.place(&path),
        _ => unit.recipe.at.source.place(&unit.recipe.at.key.child("vars").join(&path)),
    }
}

/// Terraform cannot be told that a value is secret, and only its own marks survive functions.
fn unmarked(fleet: &Fleet, unit: &Unit, module: &Module) -> Vec<Problem> {
    let mut problems = Vec::new();
    for need in &unit.needs {
        let Link::Handed { variables, .. } = &need.link else { continue };
        let upstream = fleet.units.get(&need.unit).and_then(|upstream| upstream.code.module.as_ref());
        let secret = upstream
            .into_iter()
            .flat_map(|upstream| upstream.blocks_of("output"))
            .filter(|output| output.body.is_true("sensitive"));
        for (name, variable) in
            secret.filter_map(|output| module.variables.get_key_value(variables.get(output.label())?))
        {
            let message = format!("a sensitive output feeds `{name}`, so values computed from it may show in reports");
            problems.extend(
                (!variable.sensitive && !variable.ephemeral)
                    .then(|| variable.place.clone().warning(message, "add `sensitive = true`")),
            );
        }
    }
    problems
}

/// A template's `needs.x.name` where that root has no such output.
fn unknown_outputs(fleet: &Fleet, unit: &Unit) -> Vec<Problem> {
    let mut problems = Vec::new();
    for need in &unit.needs {
        let Link::Handed { alias, entry: None, .. } = &need.link else { continue };
        let Some(upstream) = fleet.units.get(&need.unit).filter(|upstream| !upstream.has_unseen_code()) else {
            continue;
        };
        let outputs = || upstream.code.module.iter().flat_map(|module| module.outputs());
        for written in unit.recipe.vars.templates() {
            let reads = written.template.reads.iter().filter(|read| {
                !read.optional && read.path.starts("needs") && read.path.get(1).is_some_and(|own| **own == **alias)
            });
            for name in reads.filter_map(|read| read.path.get(2)).filter(|name| outputs().all(|output| output != *name))
            {
                problems.push(
                    written.at.error(format!("{} has no output `{name}`", upstream.root), suggest(name, outputs())),
                );
            }
        }
    }
    problems
}
