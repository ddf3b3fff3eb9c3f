//! The report's sections from top to bottom, the most dangerous first.

mod diffs;
mod notes;

use std::collections::BTreeMap;

use indexmap::IndexMap;
use itertools::Itertools;

use super::{
    Report, changes,
    detail::Detail,
    document::{Block, Line, Span, words as say},
    groups::{Analysis, GroupSubject},
    names::UnitNames,
    problems, title,
};
use crate::{
    model::{
        outcome::{Outcome, RemarkKind, Status},
        reason::Reason,
        text::{count, shorten},
    },
    repo::config::Deferred,
};

/// A list of names longer than this is folded away.
const NAMES_IN_PLACE: usize = 4;

struct Page<'a> {
    report: &'a Report,
    analysis: &'a Analysis,
    detail: &'a Detail,
    blocks: Vec<Block>,
    /// The bytes left. `None` once the page is too large, so that the long sections can stop early.
    room: Option<usize>,
    /// By id, the units whose hooks wrote something that is not on the page yet.
    noted: BTreeMap<&'a str, &'a Outcome>,
}

pub fn lay_out(
    report: &Report,
    analysis: &Analysis,
    detail: &Detail,
    most_bytes: usize,
) -> Vec<Block> {
    let noted = report
        .outcomes
        .iter()
        .filter(|outcome| outcome.remarks(RemarkKind::Note).next().is_some());
    let noted = noted
        .map(|outcome| (outcome.id.as_str(), outcome))
        .collect();
    let mut page = Page {
        report,
        analysis,
        detail,
        blocks: Vec::new(),
        room: Some(most_bytes),
        noted,
    };
    page.add(title::title(report, !analysis.dangers.is_empty()));
    for block in &report.preface {
        page.add(block.clone());
    }
    page.failures();
    page.remarks();
    page.dangers();
    page.checks();
    page.outliers();
    page.groups();
    page.waves();
    page.waiting();
    page.other_notes();
    page.drift();
    page.selection_reasons();
    page.footer();
    page.blocks
}

/// `3 clusters`, or where not all are clusters, `3 units`.
fn counted(subjects: &[GroupSubject]) -> String {
    count(
        subjects.len(),
        if subjects.iter().all(|subject| subject.is_cluster) {
            "cluster"
        } else {
            "unit"
        },
    )
}

fn labels(subjects: &[GroupSubject]) -> impl Iterator<Item = &String> {
    subjects.iter().map(|subject| &subject.label)
}

fn ids<'a>(outcomes: &[&'a Outcome]) -> impl Iterator<Item = &'a str> {
    outcomes.iter().map(|outcome| outcome.id.as_str())
}

/// Groups outcomes whose texts are equal once each unit's names are replaced by placeholders, the largest group first.
/// A group whose texts are identical anyway shows no placeholders.
fn group_by_text<'a>(
    items: impl Iterator<Item = (&'a Outcome, String)>,
) -> Vec<(String, Vec<&'a Outcome>)> {
    let mut groups: IndexMap<String, (Vec<String>, Vec<&Outcome>)> = IndexMap::new();
    for (outcome, text) in items {
        let mut general = text.clone();
        UnitNames::new(outcome.names.clone()).factor_out(&mut general);
        let (spellings, outcomes) = groups.entry(general).or_default();
        spellings.push(text);
        outcomes.push(outcome);
    }
    let spelled = groups.into_iter().map(|(general, (spellings, outcomes))| {
        (
            spellings.into_iter().all_equal_value().unwrap_or(general),
            outcomes,
        )
    });
    spelled
        .sorted_by_key(|(_, outcomes)| std::cmp::Reverse(outcomes.len()))
        .collect()
}

impl<'a> Page<'a> {
    fn add(&mut self, block: Block) {
        self.room = self.room.and_then(|room| room.checked_sub(block.bytes()));
        self.blocks.push(block);
    }

    fn with(&self, status: Status) -> Vec<&'a Outcome> {
        self.report
            .outcomes
            .iter()
            .filter(|outcome| outcome.status == status)
            .collect()
    }

    fn more(&mut self, total: usize, shown: usize, noun: &str) {
        if total > shown {
            self.add(Block::Paragraph(say(format!(
                "… and {} more {noun}.",
                total - shown
            ))));
        }
    }

    fn quote(&mut self, text: &str) {
        let most_chars = 2 * self.detail.value_chars.max(200);
        let mut lines = text
            .lines()
            .take(self.detail.error_lines)
            .map(|line| shorten(line, most_chars))
            .collect_vec();
        let rest = text.lines().count().saturating_sub(self.detail.error_lines);
        if rest > 0 {
            lines.push(format!("… and {}", count(rest, "more line")));
        }
        self.add(Block::Quote(lines.join("\n")));
    }

    fn failures(&mut self) {
        if let Some(failure) = &self.report.failure {
            self.quote(failure);
        }
        let problems = &self.report.problems;
        if !problems.is_empty() {
            let is_refused = problems.iter().any(|problem| problem.is_error());
            self.add(Block::Heading(say(if is_refused {
                "Config problems"
            } else {
                "Warnings"
            })));
            self.add(problems::list(
                &problems[..problems.len().min(self.detail.errors)],
            ));
            self.more(problems.len(), self.detail.errors, "problems");
        }
        self.errors("Failed", self.with(Status::Failed));
        let unplanned = self
            .with(Status::Skipped)
            .into_iter()
            .filter(|outcome| outcome.cause == Some(Reason::Removed));
        let unplanned = unplanned
            .filter(|outcome| !outcome.errors.is_empty())
            .collect();
        self.errors(
            "Removed, and the destruction could not be planned, so it will be held",
            unplanned,
        );
        let mut failing = self.with(Status::Deferred);
        failing.retain(|outcome| !outcome.errors.is_empty());
        self.errors("Cannot be planned yet. If this error remains once what it needs is applied, the apply fails", failing);
    }

    fn errors(&mut self, heading: &str, outcomes: Vec<&'a Outcome>) {
        let failures = group_by_text(
            outcomes
                .into_iter()
                .map(|outcome| (outcome, outcome.errors.iter().join("\n\n"))),
        );
        if !failures.is_empty() {
            self.add(Block::Heading(say(heading)));
        }
        for (error, outcomes) in failures.iter().take(self.detail.errors) {
            self.add(Block::Paragraph(
                Line::default()
                    .codes(ids(outcomes), self.detail.names.min(10))
                    .words(":"),
            ));
            self.quote(error);
        }
        self.more(failures.len(), self.detail.errors, "errors");
    }

    fn remarked(&self, kind: RemarkKind) -> Vec<(String, Vec<&'a Outcome>)> {
        let outcomes = self.report.outcomes.iter();
        group_by_text(outcomes.flat_map(|outcome| {
            outcome
                .remarks(kind)
                .map(move |text| (outcome, text.to_owned()))
        }))
    }

    fn remarks(&mut self) {
        let kinds = [
            (RemarkKind::Denial, "Denied by policy"),
            (RemarkKind::Unreviewed, "Beyond what was reviewed"),
            (RemarkKind::Warning, "Policy warnings"),
        ];
        for (kind, heading) in kinds {
            let remarks = self.remarked(kind);
            if !remarks.is_empty() {
                self.add(Block::Heading(say(heading)));
                self.list(
                    &remarks,
                    self.detail.errors.min(self.detail.changes),
                    "of these",
                );
            }
        }
    }

    fn checks(&mut self) {
        let plans = || {
            self.report
                .outcomes
                .iter()
                .filter_map(|outcome| Some((outcome, outcome.plan.as_ref()?)))
        };
        let failed = plans().flat_map(|(outcome, plan)| {
            plan.failed_checks
                .iter()
                .map(move |check| (outcome, format!("{}: {}", check.address, check.message)))
        });
        let partial = plans()
            .filter(|(_, plan)| plan.incomplete)
            .map(|(outcome, _)| {
                (
                    outcome,
                    "the tool put some changes off to a later plan".to_owned(),
                )
            });
        let checks = group_by_text(failed.chain(partial));
        if !checks.is_empty() {
            self.add(Block::Heading(say("Failed checks")));
            self.list(&checks, self.detail.errors, "checks");
        }
        let warnings = self.remarked(RemarkKind::ToolWarning);
        if !warnings.is_empty() {
            self.add(Block::Heading(say("Warnings from the tool")));
            self.list(&warnings, self.detail.minor_details, "warnings");
        }
    }

    /// Adds a list of texts, each with the units that it applies to.
    fn list(&mut self, items: &[(String, Vec<&Outcome>)], most: usize, noun: &str) {
        self.add(self.entries(items, most));
        self.more(items.len(), most, noun);
    }

    fn entries(&self, items: &[(String, Vec<&Outcome>)], most: usize) -> Block {
        let names = if self.detail.names == usize::MAX {
            usize::MAX
        } else {
            self.detail.names.min(NAMES_IN_PLACE)
        };
        let line = |(text, outcomes): &(String, Vec<&Outcome>)| {
            Line::default()
                .code(text)
                .words(" — ")
                .codes(ids(outcomes), names)
        };
        Block::List(items.iter().take(most).map(line).collect())
    }

    fn waves(&mut self) {
        let is_one_ungated_wave = matches!(self.report.waves.as_slice(), [(_, None)])
            && self
                .report
                .routes
                .values()
                .all(|route| route.canary.is_none());
        if self.report.applied || self.report.is_drift || is_one_ungated_wave {
            return;
        }
        let pending = [self.with(Status::Changes), self.with(Status::Deferred)].concat();
        let mut waves = Vec::new();
        for (name, gate) in &self.report.waves {
            let units = pending
                .iter()
                .filter(|outcome| outcome.wave.as_ref() == Some(name))
                .count();
            if units > 0 {
                waves.push((name, gate, units));
            }
        }
        if waves.is_empty() {
            return;
        }
        let most = self.detail.names.max(3);
        let mut line = Line::default().strong("Rollout:");
        for (position, (name, gate, units)) in waves.iter().enumerate().take(most) {
            let separator = if position == 0 { " " } else { " → " };
            line = line
                .words(separator)
                .code(name)
                .words(format!(" ({}", count(*units, "unit")));
            if let Some(gate) = gate {
                line = line.words(", approval in ").code(gate);
            }
            if let Some(route) = self.report.routes.get(*name) {
                line = route.add_to(line);
            }
            line = line.words(")");
        }
        if waves.len() > most {
            line = line.words(" → …");
        }
        if let Some((name, ..)) = waves.last()
            && let Some(route) = self.report.routes.get(*name)
        {
            line = route.add_arrival_to(line, name);
        }
        self.add(Block::Paragraph(line));
    }

    fn waiting(&mut self) {
        let is_blocked = |outcome: &&Outcome| {
            outcome.status == Status::Skipped && outcome.cause != Some(Reason::InputsUnchanged)
        };
        self.causes("Held", self.with(Status::Held));
        self.causes(
            "Deferred until what they need is applied",
            self.with(Status::Deferred),
        );
        self.what_merging_allows();
        let has_more_to_get = |outcome: &&Outcome| {
            matches!(outcome.status, Status::Applied | Status::NoChanges)
                && outcome.cause.as_ref().is_some_and(Reason::is_a_wait)
        };
        self.causes(
            "Applied from an earlier commit",
            self.report
                .outcomes
                .iter()
                .filter(has_more_to_get)
                .collect(),
        );
        let is_targeted = |outcome: &&Outcome| outcome.cause == Some(Reason::Targeted);
        self.causes(
            "Applied in part",
            self.report.outcomes.iter().filter(is_targeted).collect(),
        );
        let mut moved = Vec::new();
        let mut removed = Vec::new();
        let mut blocked = Vec::new();
        for outcome in self.report.outcomes.iter().filter(is_blocked) {
            if outcome.is_a_move() {
                moved.push(outcome);
            } else if outcome.plan.is_some() && outcome.cause == Some(Reason::Removed) {
                removed.push(outcome);
            } else {
                blocked.push(outcome);
            }
        }
        self.causes("Moved", moved);
        self.causes("Removed", removed);
        self.causes("Not run", blocked);
    }

    fn causes(&mut self, heading: &str, outcomes: Vec<&'a Outcome>) {
        if outcomes.is_empty() {
            return;
        }
        self.add(Block::Heading(say(format!(
            "{heading}: {}",
            count(outcomes.len(), "unit")
        ))));
        let causes = outcomes
            .into_iter()
            .filter_map(|outcome| Some((outcome, outcome.cause.as_ref()?.to_string())));
        self.list(
            &group_by_text(causes),
            self.detail.minor_details.max(1),
            "causes",
        );
    }

    /// A reviewer approves the deferred units without having seen their plans.
    fn what_merging_allows(&mut self) {
        let waves = self
            .with(Status::Deferred)
            .into_iter()
            .filter_map(|outcome| outcome.wave.as_ref())
            .unique();
        let rules = waves
            .filter_map(|wave| Some((wave, *self.report.deferred.get(wave)?)))
            .collect_vec();
        if rules.is_empty() || !self.detail.is_for_reviewers {
            return;
        }
        let holding = rules
            .iter()
            .filter(|(_, rule)| *rule == Deferred::Hold)
            .map(|(wave, _)| *wave)
            .collect_vec();
        let allows = Line::default().strong(
            "In a deferred unit, merging allows any create, and the updates that follow from what it waits for",
        );
        let line = if holding.is_empty() {
            allows.words(".")
        } else if holding.len() == rules.len() {
            say("After the merge, their plans are held until someone accepts them.")
        } else {
            allows
                .words(", except in ")
                .codes(holding, NAMES_IN_PLACE)
                .words(", where its plan is held.")
        };
        self.add(Block::Paragraph(line));
    }

    fn drift(&mut self) {
        let most = self.detail.minor_details;
        let drift = &self.analysis.drift;
        if drift.is_empty() {
            return;
        }
        let mut blocks = Vec::new();
        for group in drift.iter().take(most) {
            blocks.push(Block::Paragraph(
                Line::default().codes(labels(&group.subjects), NAMES_IN_PLACE),
            ));
            let mut lines = changes::lines(&group.changes, self.detail);
            lines.extend(changes::variants(&group.variants, self.detail));
            blocks.push(Block::Diff(lines));
        }
        if drift.len() > most {
            blocks.push(Block::Paragraph(say(format!(
                "… and {} more.",
                drift.len() - most
            ))));
        }
        let subjects = drift
            .iter()
            .flat_map(|group| group.subjects.clone())
            .collect_vec();
        self.add(Block::Folded(
            format!("Changed outside Terraform: {}", counted(&subjects)),
            blocks,
        ));
    }

    fn selection_reasons(&mut self) {
        let most = self.detail.minor_details;
        let ran = self
            .report
            .outcomes
            .iter()
            .filter(|outcome| outcome.cause != Some(Reason::InputsUnchanged));
        let reasons = group_by_text(ran.flat_map(|outcome| {
            outcome
                .reasons
                .iter()
                .map(move |reason| (outcome, reason.clone()))
        }));
        if most == 0 || reasons.is_empty() {
            return;
        }
        let mut blocks = vec![self.entries(&reasons, most)];
        if reasons.len() > most {
            blocks.push(Block::Paragraph(say(format!(
                "… and {} more.",
                reasons.len() - most
            ))));
        }
        self.add(Block::Folded(
            "Why these units were selected".into(),
            blocks,
        ));
    }

    fn footer(&mut self) {
        let report = self.report;
        let unchanged = self.with(Status::NoChanges).len();
        let unaffected = report
            .outcomes
            .iter()
            .filter(|outcome| outcome.cause == Some(Reason::InputsUnchanged))
            .count();
        let mut line = Line::default();
        if unchanged > 0 {
            line = line.words(format!("{} without changes. ", count(unchanged, "unit")));
        }
        if unaffected > 0 {
            line = line.words(format!(
                "{} skipped, with inputs unchanged. ",
                count(unaffected, "dependent unit")
            ));
        }
        if !self.detail.shed.is_empty() {
            line = line.strong("Shortened to fit:").words(format!(
                " {} are left out. The totals are complete. ",
                self.detail.shed
            ));
        }
        for (label, address) in &report.links {
            line = line.and(Span::Link(label, address.clone())).words(". ");
        }
        if let Some(command) = &report.command {
            line = line.words("Run it locally: ").code(command);
        }
        if !line.0.is_empty() {
            self.add(Block::Paragraph(line));
        }
    }
}
