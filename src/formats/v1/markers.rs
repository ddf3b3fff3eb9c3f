//! The hidden first line by which fleetrun finds its own comments and issues again.

use std::collections::HashSet;

use itertools::Itertools;

use crate::model::{
    digest::Digest,
    id::{ProjectKey, RunId, UnitId},
};

/// A pull request has a comment for each.
#[derive(Clone, Copy)]
pub enum Topic {
    Plan,
    Rollout,
    /// A plan that someone asked for by hand.
    Asked,
}

fn comment_start(project: &ProjectKey, topic: Topic) -> String {
    let topic = match topic {
        Topic::Plan => "",
        Topic::Rollout => "-rollout",
        Topic::Asked => "-asked",
    };
    format!("<!-- fleetrun v1 project={project}{topic} run=")
}

pub fn comment(project: &ProjectKey, topic: Topic, run: RunId) -> String {
    format!(
        "{}{}.{} -->",
        comment_start(project, topic),
        run.run,
        run.attempt
    )
}

/// The run that wrote the comment. `None` if it lacks the marker.
pub fn run_of_comment(body: &str, project: &ProjectKey, topic: Topic) -> Option<RunId> {
    let (run, attempt) = body
        .strip_prefix(&comment_start(project, topic))?
        .split_once(' ')?
        .0
        .split_once('.')?;
    Some(RunId {
        run: run.parse().ok()?,
        attempt: attempt.parse().ok()?,
    })
}

/// In a rollout's comment, this line parts the waves from the report of the last run that did anything.
pub const LAST_RUN: &str = "\n<!-- fleetrun last run -->\n";

pub fn drift_issue(project: &ProjectKey) -> String {
    format!("<!-- fleetrun v1 drift project={project} -->")
}

const UNITS_START: &str = "<!-- fleetrun v1 units=";
/// A comment has room for this many, and names none if there are more.
const MAX_UNITS: usize = 500;
const MANY_UNITS: &str = "many";

fn short_hash(id: &UnitId) -> String {
    Digest::of(id.as_str()).short()[..8].to_owned()
}

/// A hidden line in a plan's comment, by which other pull requests learn which units this one changes.
pub fn units(ids: &[&UnitId]) -> String {
    let list = if ids.len() > MAX_UNITS {
        MANY_UNITS.to_owned()
    } else {
        ids.iter().map(|id| short_hash(id)).join(",")
    };
    format!("{UNITS_START}{list} -->\n")
}

/// Whether the plan's comment may be about any of `ids`.
pub fn has_any_unit(body: &str, ids: &[&UnitId]) -> bool {
    // The hidden lines come first, before any text of the plans.
    let mut hidden = body
        .lines()
        .take_while(|line| line.starts_with("<!-- fleetrun "));
    let Some(list) = hidden.find_map(|line| line.strip_prefix(UNITS_START)?.strip_suffix(" -->"))
    else {
        return false;
    };
    let listed: HashSet<&str> = list.split(',').collect();
    list == MANY_UNITS
        || ids
            .iter()
            .any(|id| listed.contains(short_hash(id).as_str()))
}
