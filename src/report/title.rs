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
    let mut text = format!(
        "{} fleetrun: {}",
        sign(report, has_dangers),
        summary(report)
    );
    let totals = totals(report);
    if !totals.is_empty() {
        text.push_str(&format!(" ({totals})"));
    }
    let mut line = say(text);
    if let Some(commit) = &report.commit {
        line = line
            .words(if report.has_edits {
                ", with edits on top of "
            } else {
                " at "
            })
            .code(commit.short());
    }
    Block::Title(line)
}

/// The emoji for the worst thing that the report holds.
fn sign(report: &Report, has_dangers: bool) -> &'static str {
    let has_failed = report.failure.is_some()
        || config_errors(report) > 0
        || report
            .outcomes
            .iter()
            .any(|outcome| outcome.fails_the_run(report.applied));
    let is_doubtful = |outcome: &Outcome| {
        outcome
            .remarks
            .iter()
            .any(|remark| !matches!(remark.kind, RemarkKind::Note | RemarkKind::ToolWarning))
            || report.is_drift && outcome.status == Status::Changes
            || outcome.cause == Some(Reason::Removed)
    };
    if has_failed {
        "❌"
    } else if report.next_wave.is_some() || units_with_cause(report, Reason::is_a_wait) > 0 {
        "⏳"
    } else if has_dangers || report.outcomes.iter().any(is_doubtful) {
        "⚠️"
    } else {
        "✅"
    }
}

/// Such as `1 unit failed, 3 units applied`.
fn summary(report: &Report) -> String {
    let with_status = |status| {
        report
            .outcomes
            .iter()
            .filter(|outcome| outcome.status == status)
            .count()
    };
    let because = |reason: Reason| units_with_cause(report, |cause| *cause == reason);
    let frozen = units_with_cause(report, |cause| matches!(cause, Reason::Frozen { .. }));
    let unhealthy = units_with_cause(report, |cause| matches!(cause, Reason::Unhealthy(_)));
    let moved = units_with_cause(report, |cause| {
        matches!(cause, Reason::Moved(_) | Reason::StateTakenOver(_))
    });
    let errors = config_errors(report);
    let changing = if report.is_drift {
        "drifted"
    } else if with_status(Status::Changes) == 1 {
        "changes"
    } else {
        "change"
    };
    // A part is shown if its number is not zero.
    let units = |number: usize, verb: &str| (number, format!("{} {verb}", count(number, "unit")));
    let parts = [
        (because(Reason::Interrupted), "interrupted".to_owned()),
        (because(Reason::Superseded), "superseded".to_owned()),
        (
            usize::from(report.failure.is_some()),
            "the run failed".to_owned(),
        ),
        (
            errors,
            format!("{}, so nothing was planned", count(errors, "config error")),
        ),
        (unhealthy, "a health check failed".to_owned()),
        units(with_status(Status::Failed), "failed"),
        units(with_status(Status::Held), "held"),
        units(with_status(Status::Applied), "applied"),
        units(with_status(Status::Destroyed), "destroyed"),
        units(with_status(Status::Changes), changing),
        units(with_status(Status::Deferred), "deferred"),
        units(because(Reason::Removed), "removed from the config"),
        units(moved, "moved"),
        units(frozen, "frozen"),
        units(because(Reason::Manual), "left for a manual apply"),
        units(units_with_cause(report, Reason::is_a_wait), "waiting"),
        (
            usize::from(report.next_wave.is_some()),
            "rolling out".to_owned(),
        ),
    ];
    let summary = parts
        .into_iter()
        .filter(|(number, _)| *number > 0)
        .map(|(_, text)| text)
        .join(", ");
    if !summary.is_empty() {
        summary
    } else if report.is_drift {
        "no drift".to_owned()
    } else if report.outcomes.is_empty() {
        "no unit is affected".to_owned()
    } else {
        "no changes".to_owned()
    }
}

/// Such as `2 to update, 1 to delete`. After an apply, only the changes that were made count.
fn totals(report: &Report) -> String {
    let is_counted = |outcome: &&Outcome| {
        !report.applied || matches!(outcome.status, Status::Applied | Status::Destroyed)
    };
    let changes = report
        .outcomes
        .iter()
        .filter(is_counted)
        .flat_map(Outcome::changes);
    words::counts(&Counts::of(changes), report.applied)
}

fn config_errors(report: &Report) -> usize {
    report
        .problems
        .iter()
        .filter(|problem| problem.is_error())
        .count()
}

fn units_with_cause(report: &Report, matches: impl Fn(&Reason) -> bool) -> usize {
    report
        .outcomes
        .iter()
        .filter(|outcome| outcome.cause.as_ref().is_some_and(&matches))
        .count()
}
