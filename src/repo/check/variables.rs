//! Checks a root's `variable` blocks against the values that it will be given.

use std::collections::BTreeSet;

use crate::{
    model::{
        key::KeyPath,
        problem::{Place, Problem, Severity},
        text::{nearest, suggest},
        value::Value,
    },
    repo::{
        config::{
            setting::Setting,
            template::{TemplateEnv, doc_path},
        },
        fleet::{
            Fleet,
            unit::{Link, Unit},
        },
        hcl::{
            module::{Module, Variable},
            partial::HOLE,
            types::TypeError,
        },
    },
};

pub fn problems(fleet: &Fleet, unit: &Unit, template_env: &TemplateEnv) -> Vec<Problem> {
    if unit.broken {
        return Vec::new();
    }
    let Some(module) = unit.code.module.as_deref() else {
        return Vec::new();
    };
    let mut problems = unset_variables(fleet, unit, template_env);
    problems.extend(undeclared(unit, module));
    problems.extend(type_errors(unit, module));
    problems.extend(unknown_outputs(fleet, unit));
    let subject = unit
        .cluster
        .as_ref()
        .map_or(unit.id.to_string(), |cluster| cluster.id.to_string());
    problems
        .into_iter()
        .map(|problem| problem.about(&subject))
        .collect()
}

/// The required variables that nothing feeds, as far as that can be told.
pub fn unfed<'a>(
    fleet: &Fleet,
    unit: &'a Unit,
    template_env: &TemplateEnv,
) -> Vec<(&'a String, &'a Variable)> {
    let Some(module) = unit.code.module.as_deref() else {
        return Vec::new();
    };
    let terragrunt = unit.code.terragrunt.as_ref();
    // A `cloud` or `remote` workspace can set variables on the server, and Terragrunt's inputs may not all be known.
    if module.is_hosted()
        || terragrunt.is_some_and(|settings| {
            settings.has_other_inputs || settings.inputs.keys().any(|name| name.contains(HOLE))
        })
    {
        return Vec::new();
    }
    let handed: BTreeSet<&str> = unit.passed_variables().collect();
    let is_fed = |name: &str| {
        handed.contains(name)
            || unit.variables.get(name).is_some()
            || unit.assigned.contains_key(name)
            || unit.code.auto_variables.contains_key(name)
            || terragrunt.is_some_and(|settings| settings.inputs.contains_key(name))
            || unit.config.lists_as_external(name)
            || fleet
                .config
                .wave(unit.wave)
                .is_some_and(|wave| wave.tf_vars().any(|variable| variable == name))
            || template_env.env(&format!("TF_VAR_{name}")).is_some()
    };
    module
        .variables
        .iter()
        .filter(|(name, variable)| variable.default.is_none() && !is_fed(name))
        .collect()
}

fn unset_variables(fleet: &Fleet, unit: &Unit, template_env: &TemplateEnv) -> Vec<Problem> {
    let terragrunt = unit.code.terragrunt.as_ref();
    // A wrapper, a generated file or an encrypted var file may set variables that fleetrun cannot see.
    let may_arrive = !fleet.wrapper(unit).is_empty()
        || unit.has_unread_var_file
        || unit
            .code
            .problems
            .iter()
            .any(|problem| problem.place.file.contains(".tfvars"))
        || terragrunt.is_some_and(|settings| settings.generates_variables);
    let problem = |(name, variable): (&String, &Variable)| {
        let fix = format!(
            "set it in `{}.vars`{}, give it a default, or list it in `external_vars` if it arrives as TF_VAR_{name}",
            unit.config.at.key,
            if unit.stage.is_none() {
                " or through `var_files`"
            } else {
                ""
            }
        );
        let problem = variable
            .place
            .clone()
            .error(format!("nothing feeds the required variable `{name}`"), fix);
        Problem {
            severity: if may_arrive {
                Severity::Warning
            } else {
                Severity::Error
            },
            ..problem
        }
    };
    unfed(fleet, unit, template_env)
        .into_iter()
        .map(problem)
        .collect()
}

fn undeclared(unit: &Unit, module: &Module) -> Vec<Problem> {
    if unit.has_unseen_code() {
        return Vec::new();
    }
    let mut problems = Vec::new();
    for (name, _) in unit.variables.entries() {
        if module.variables.contains_key(name) {
            continue;
        }
        let place = unit.config.at.child("vars").child(name).place();
        let message = format!("{} declares no variable `{name}`", unit.root);
        let unset = module
            .variables
            .keys()
            .map(String::as_str)
            .filter(|declared| unit.variables.get(declared).is_none());
        problems.push(match nearest(name, unset) {
            Some(meant) => place.error(message, format!("did you mean `{meant}`?")),
            None => place.warning(message, "remove it, or declare the variable"),
        });
    }
    problems
}

fn type_errors(unit: &Unit, module: &Module) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (name, variable) in &module.variables {
        let Some((value, place_in_file)) = given_value(unit, name) else {
            continue;
        };
        let mut found = Vec::new();
        variable
            .kind
            .type_errors(&value, &KeyPath::default(), &mut found);
        if value == Value::Null && !variable.nullable && variable.default.is_none() {
            found.push(TypeError {
                path: KeyPath::default(),
                message: "is null, and the variable is not nullable".into(),
                fix: "give it a value".into(),
            });
        }
        for type_error in found {
            let place = place_in_file
                .cloned()
                .unwrap_or_else(|| source(unit, name, &type_error.path));
            let path = KeyPath::from_iter(["var", name]).join(&type_error.path);
            let message = format!("{path} {} ({})", type_error.message, variable.place);
            problems.push(place.error(message, type_error.fix));
        }
    }
    problems
}

/// The value that a variable gets, with its place if a var file sets it. `vars` wins over var files.
fn given_value<'a>(unit: &'a Unit, name: &str) -> Option<(Value, Option<&'a Place>)> {
    if let Some(value) = unit.variables.get(name) {
        return Some((value.clone(), None));
    }
    let (value, place) = unit
        .assigned
        .get(name)
        .or(unit.code.auto_variables.get(name))?;
    Some((value.to_value(32), Some(place)))
}

/// Where this part of a variable is set: in the cluster's files if its template is a plain path, else in `vars`.
fn source(unit: &Unit, name: &str, inner: &KeyPath) -> Place {
    let path = KeyPath::from_iter([name]).join(inner);
    let in_doc = match unit.config.vars.descend(&path) {
        (Some(Setting::Template(written)), rest) => written
            .template
            .path()
            .and_then(doc_path)
            .map(|start| start.join(rest)),
        _ => None,
    };
    match (&unit.cluster, in_doc) {
        (Some(cluster), Some(path)) => cluster.place(&path),
        (None, Some(path))
            if path.starts("each")
                && let Some(layer) = unit.each.as_ref().and_then(|file| file.layer.as_ref()) =>
        {
            layer.source.place(&path.iter().skip(2).collect())
        }
        _ => unit
            .config
            .at
            .source
            .place(&unit.config.at.key.child("vars").join(&path)),
    }
}

/// Finds templates that read `needs.x.name` where the root of `x` has no output `name`.
fn unknown_outputs(fleet: &Fleet, unit: &Unit) -> Vec<Problem> {
    let mut problems = Vec::new();
    for need in &unit.needs {
        let Link::Passed {
            alias, entry: None, ..
        } = &need.link
        else {
            continue;
        };
        let Some(upstream) = fleet
            .units
            .get(&need.unit)
            .filter(|upstream| !upstream.has_unseen_code())
        else {
            continue;
        };
        let outputs = || {
            upstream
                .code
                .module
                .iter()
                .flat_map(|module| module.outputs())
        };
        for written in unit.config.vars.templates() {
            for read in &written.template.reads {
                if !read.optional
                    && read.path.starts("needs")
                    && read
                        .path
                        .get(1)
                        .is_some_and(|read_alias| **read_alias == **alias)
                    && let Some(name) = read.path.get(2)
                    && outputs().all(|output| output != name)
                {
                    let message = format!("{} has no output `{name}`", upstream.root);
                    problems.push(written.at.error(message, suggest(name, outputs())));
                }
            }
        }
    }
    problems
}
