//! Finds what is wrong before anything is planned, with no credentials and no tool.

mod backends;
mod freezes;
mod graph;
mod immutable;
mod moved;
mod protect;
mod publish;
mod rollout;
mod rules;
mod schema;
mod stages;
#[cfg(test)]
mod tests;
mod typos;
mod variables;

use rayon::prelude::*;

use super::{config::template::TemplateEnv, fleet::Fleet};
use crate::model::problem::{Problem, Severity, fold};

pub use self::{immutable::expand, variables::unfed};

/// Every problem at once. With a `base`, changes to `immutable` paths are checked too.
pub fn all(fleet: &Fleet, base: Option<&Fleet>, template_env: &TemplateEnv) -> Vec<Problem> {
    fold(
        code(fleet)
            .into_iter()
            .chain(config(fleet, base, template_env)),
    )
}

/// The checks before a run. Unparsable code is only a warning: the tool will fail just the units that use it.
pub fn before_running(
    fleet: &Fleet,
    base: Option<&Fleet>,
    template_env: &TemplateEnv,
) -> Vec<Problem> {
    fold(as_warnings(code(fleet)).chain(config(fleet, base, template_env)))
}

/// Only the problems that were found while loading the fleet, for commands that select units and run none.
pub fn before_selecting(fleet: &Fleet) -> Vec<Problem> {
    fold(as_warnings(code(fleet)).chain(fleet.problems.iter().cloned()))
}

fn as_warnings(problems: Vec<Problem>) -> impl Iterator<Item = Problem> {
    problems.into_iter().map(|problem| Problem {
        severity: Severity::Warning,
        ..problem
    })
}

fn code(fleet: &Fleet) -> Vec<Problem> {
    fold(
        fleet
            .units
            .values()
            .flat_map(|unit| unit.code.problems.iter().cloned()),
    )
}

fn config(fleet: &Fleet, base: Option<&Fleet>, template_env: &TemplateEnv) -> Vec<Problem> {
    let mut problems = fleet.problems.clone();
    for (position, text) in fleet.config.to_confirm.iter().enumerate() {
        let place = fleet.config.at.child("to_confirm").child(position).place();
        problems.push(place.warning(text, "settle it, and remove this entry"));
    }
    problems.extend(rules::broken(fleet));
    if let Some(base) = base {
        problems.extend(immutable::changes(base, fleet));
    }
    problems.extend(graph::problems(fleet, template_env));
    problems.par_extend(
        fleet
            .units
            .par_iter()
            .flat_map_iter(|(_, unit)| variables::problems(fleet, unit, template_env)),
    );
    problems.extend(backends::problems(fleet));
    problems.extend(publish::problems(fleet));
    problems.extend(stages::problems(fleet));
    problems.extend(rollout::problems(&fleet.config));
    problems.extend(protect::problems(fleet));
    problems.extend(immutable::without_a_match(fleet));
    problems.extend(moved::problems(fleet, base));
    problems.extend(schema::problems(fleet));
    let doc_reads = typos::DocReads::of(fleet);
    problems.extend(typos::problems(fleet, &doc_reads));
    problems.extend(freezes::problems(fleet, |path| doc_reads.names(path)));
    problems
}
