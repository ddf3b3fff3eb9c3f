//! Checks each stage's `publish`, which copies outputs to GitHub variables.

use itertools::Itertools;

use crate::{
    model::{problem::Problem, text::suggest},
    repo::{
        config::Sensitive,
        fleet::{
            Fleet,
            unit::{Published, Unit},
        },
    },
};

pub fn problems(fleet: &Fleet) -> Vec<Problem> {
    let publishers = fleet
        .units
        .values()
        .filter(|unit| !unit.publishes.is_empty())
        .collect_vec();
    let mut problems = publishers
        .iter()
        .flat_map(|unit| unpublishable_outputs(unit))
        .collect_vec();
    let named = publishers.iter().flat_map(|unit| {
        unit.publishes
            .iter()
            .map(move |published| (&published.variable, unit))
    });
    for (variable, units) in named
        .into_group_map()
        .into_iter()
        .filter(|(_, units)| units.len() > 1)
    {
        let problem = units[0].config.at.child("publish").error(
            format!("two or more units publish {variable}"),
            "narrow `when` to one cluster, or make `name` a template that differs for each",
        );
        problems.push(
            units
                .iter()
                .fold(problem, |problem, unit| problem.about(&unit.id)),
        );
    }
    problems.extend(too_many(&publishers));
    if fleet.config.github.app.is_none()
        && let Some(unit) = publishers.first()
    {
        let place = unit.config.at.child("publish").place();
        problems.push(place.warning(
            "nothing is published without a GitHub App",
            "set `github.app`",
        ));
    }
    problems
}

/// A variable that GitHub refuses would stop every later wave.
fn too_many(publishers: &[&Unit]) -> Vec<Problem> {
    let places = publishers.iter().flat_map(|unit| {
        unit.publishes
            .iter()
            .map(move |published| (&published.variable.environment, *unit))
    });
    let mut problems = Vec::new();
    for (environment, units) in places
        .into_group_map()
        .into_iter()
        .sorted_by_key(|(environment, _)| *environment)
    {
        let (holder, most) = match environment {
            Some(name) => (format!("the environment `{name}`"), 100),
            None => ("a repository".to_owned(), 500),
        };
        if units.len() > most {
            problems.push(units[0].config.at.child("publish").error(
                format!(
                    "this publishes {} variables, and {holder} holds {most}",
                    units.len()
                ),
                "narrow `when`, or hand the outputs on with `needs`",
            ));
        }
    }
    problems
}

fn unpublishable_outputs(unit: &Unit) -> Vec<Problem> {
    if unit.has_unseen_code() {
        return Vec::new();
    }
    let Some(module) = &unit.code.module else {
        return Vec::new();
    };
    let at = unit.config.at.child("publish");
    let mut problems = Vec::new();
    for Published {
        output: name,
        sensitive,
        ..
    } in &unit.publishes
    {
        let Some(block) = module
            .blocks_of("output")
            .find(|block| block.label() == name)
        else {
            problems.push(at.error(
                format!("{} has no output `{name}`", unit.root),
                suggest(name, module.outputs()),
            ));
            continue;
        };
        if block.body.is_true("sensitive") && *sensitive == Sensitive::Refuse {
            problems.push(at.error(
                format!("`{name}` is sensitive, and GitHub variables are not secret"),
                "hand it on with `needs`; or if it is public, add `sensitive: allow`",
            ));
        }
    }
    problems
}
