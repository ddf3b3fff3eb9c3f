//! A report's first line.

use itertools::Itertools;

use super::{
    Report,
    document::{Block, words as say},
    words,
};
use crate::model::{
    outcome::{Outcome, RemarkKind, Status},
    plan::Counts,
    reason::Reason,
    text::count,
};

pub fn title(report: &Report, has_dangers: bool) -> Block {
    let outcomes = || report.outcomes.iter();
    let number = |status| outcomes().filter(|outcome| outcome.status == status).count();
    let because = |cause| outcomes().filter(|outcome| outcome.cause.as_ref() == Some(&cause)).count();
    let causes = || outcomes().filter_map(|outcome| outcome.cause.as_ref());
    let frozen = causes().filter(|cause| matches!(cause, Reason::Freeze(_))).count();
    let waiting = causes().filter(|cause| matches!(cause, Reason::Waiting(_) | Reason::BatchStopped(_))).count();
    let unhealthy = causes().filter(|cause| matches!(cause, Reason::Unhealthy(_))).count();
    let moved = causes().filter(|cause| matches!(cause, Reason::Moved(_) | Reason::StateTakenOver(_))).count();
    let units = |status, verb: &str| (number(status), format!("{} {verb}", count(number(status), "unit")));
    let errors = report.problems.iter().filter(|problem| problem.is_error()).count();
    let changing = match number(Status::Changes) {
        _ if report.is_drift => "drifted",
        1 => "changes",
        _ => "change",
    };
    let parts = [
        (because(Reason::Interrupted), "interrupted".to_owned()),
        (because(Reason::Superseded), "superseded".to_owned()),
        (usize::from(report.failure.is_some()), "the run failed".to_owned()),
        (errors, format!("{}, so nothing was planned", count(errors, "config error"))),
        (unhealthy, "a health check failed".to_owned()),
        units(Status::Failed, "failed"),
        units(Status::Held, "held"),
        units(Status::Applied, "applied"),
        units(Status::Destroyed, "destroyed"),
        units(Status::Changes, changing),
        units(Status::Deferred, "deferred"),
        (because(Reason::Removed), format!("{} removed from the config", count(because(Reason::Removed), "unit"))),
        (moved, format!("{} moved", count(moved, "unit"))),
        (frozen, format!("{} frozen", count(frozen, "unit"))),
        (because(Reason::Manual), format!("{} left for a manual apply", count(because(Reason::Manual), "unit"))),
        (waiting, format!("{} waiting", count(waiting, "unit"))),
        (report.next_wave.iter().count(), "rolling out".to_owned()),
    ];
    let said = match parts.into_iter().filter(|(number, _)| *number > 0).map(|(_, text)| text).join(", ") {
        said if !said.is_empty() => said,
        _ if report.is_drift => "no drift".to_owned(),
        _ if report.outcomes.is_empty() => "no unit is affected".to_owned(),
        _ => "no changes".to_owned(),
    };
    let is_doubtful = |outcome: &Outcome| {
        outcome.remarks.iter().any(|remark| !matches!(remark.kind, RemarkKind::Note | RemarkKind::ToolWarning))
            || report.is_drift && outcome.status == Status::Changes
    };
    let sign =
        if report.failure.is_some() || errors > 0 || outcomes().any(|outcome| outcome.fails_the_run(report.applied)) {
            "❌"
        } else if report.next_wave.is_some() || waiting > 0 {
            "⏳"
        } else if has_dangers || because(Reason::Removed) > 0 || outcomes().any(is_doubtful) {
            "⚠️"
        } else {
            "✅"
        };
    let counted =
        outcomes().filter(|outcome| !report.applied || matches!(outcome.status, Status::Applied | Status::Destroyed));
    let totals = words::counts(&Counts::of(counted.flat_map(Outcome::changes)), report.applied);
    let title =
        say(format!("{sign} fleetrun: {said}{}", if totals.is_empty() { totals } else { format!(" ({totals})") }));
    Block::Title(report.commit.iter().fold(title, |title, commit| {
        title.words(if report.has_edits { ", with edits on top of " } else { " at " }).code(commit.short())
    }))
}
