//! The hidden first line by which fleetrun finds its own comments and issues again.

use crate::model::id::{ProjectKey, RunId};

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
