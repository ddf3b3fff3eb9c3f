//! What a backend needs that the config or a run may not give it.

use crate::{
    model::problem::Problem,
    repo::fleet::{Fleet, backend, unit::Unit},
};

pub fn problems(fleet: &Fleet) -> Vec<Problem> {
    let of_kinds = fleet.units.values().filter_map(limit_of_kind);
    let incomplete = fleet
        .units
        .values()
        .flat_map(|unit| incomplete(fleet, unit));
    of_kinds.chain(incomplete).collect()
}

/// Warns of what the unit's kind of backend cannot do.
fn limit_of_kind(unit: &Unit) -> Option<Problem> {
    let message =
        "the `remote` backend cannot save a plan, unless the workspace's execution mode is local";
    (backend::kind(unit)? == "remote")
        .then(|| warning(unit, message, "use a `cloud` block, or set that mode"))
}

/// Only warnings, since a wrapper may add what is missing.
fn incomplete(fleet: &Fleet, unit: &Unit) -> Vec<Problem> {
    if unit.stage.is_some() || unit.broken || !fleet.wrapper(unit).is_empty() {
        return Vec::new();
    }
    let mut problems = Vec::new();
    let missing = backend::missing(unit);
    if !missing.is_empty() {
        let message = format!("nothing gives this backend its `{}`", missing.join("`, `"));
        problems.push(warning(
            unit,
            &message,
            "set that in `backend` or `backend_files`",
        ));
    }
    let is_hosted = unit
        .code
        .module
        .as_ref()
        .is_some_and(|module| module.is_hosted());
    if unit.code.reads_workspace && unit.workspace.is_none() && !is_hosted {
        let message = "this code reads `terraform.workspace`, and the config does not say which workspaces there are";
        let fix = "list them in `workspace`; if there is only the default one, write `workspace: default`";
        problems.push(warning(unit, message, fix));
    }
    problems
}

fn warning(unit: &Unit, message: &str, fix: &str) -> Problem {
    unit.config.at.place().warning(message, fix).about(&unit.id)
}
