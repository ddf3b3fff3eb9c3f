//! The sections that show what changes: deletes first, then the units that differ, then the groups.

use itertools::Itertools;

use super::{NAMES_IN_PLACE, Page, counted, labels};
use crate::{
    model::{
        outcome::{Outcome, Status},
        plan::Counts,
        text::shorten,
    },
    report::{
        RepairBy, changes,
        document::{Block, Line, words as say},
        groups::{Danger, Group, GroupSubject, Outlier},
        words,
    },
};

/// A diff longer than this is folded away, unless it is the first.
const LINES_IN_PLACE: usize = 30;
/// How many units one command that repairs drift names.
const MAX_REPAIRED: usize = 200;

impl Page<'_> {
    pub(super) fn dangers(&mut self) {
        let dangers = &self.analysis.dangers;
        if dangers.is_empty() {
            return;
        }
        self.add(Block::Heading(say("Deletes and replacements")));
        let lines = dangers
            .iter()
            .take(self.detail.dangers)
            .map(|danger| self.danger_line(danger))
            .collect();
        self.add(Block::List(lines));
        let left_out = dangers
            .iter()
            .skip(self.detail.dangers)
            .map(|danger| danger.subjects.len())
            .sum();
        self.more(left_out, 0, "deletes and replacements");
    }

    fn danger_line(&self, danger: &Danger) -> Line {
        let Danger {
            change,
            subjects,
            is_protected,
        } = danger;
        let note = if *is_protected {
            " (protected)"
        } else if change.deposed {
            " (deposed)"
        } else {
            ""
        };
        let mut line = Line::default()
            .strong(words::verb(change))
            .words(" ")
            .code(&change.address)
            .words(note);
        if !change.forced_by.is_empty() {
            line = line
                .words(", forced by ")
                .codes(&change.forced_by, self.detail.names.min(3))
                .words(",");
        } else if self.detail.groups > 0
            && let Some(reason) = words::reason(change)
        {
            line = line.words(format!(" ({reason})"));
        }
        line = line.words(" in ");
        if subjects.len() > 1 {
            line = line.strong(counted(subjects)).words(": ");
        }
        line.codes(labels(subjects), self.detail.names.min(NAMES_IN_PLACE - 1))
    }

    pub(super) fn outliers(&mut self) {
        let outliers = &self.analysis.outliers;
        let subjects = outliers
            .iter()
            .flat_map(|outlier| outlier.group.subjects.clone())
            .collect_vec();
        if !subjects.is_empty() {
            let verb = if subjects.len() == 1 {
                "differs"
            } else {
                "differ"
            };
            self.add(Block::Heading(say(format!(
                "{} {verb} from the rest",
                counted(&subjects)
            ))));
        }
        for outlier in outliers.iter().take(self.detail.outliers) {
            if self.room.is_none() {
                return;
            }
            self.outlier(outlier);
        }
        let left_out = outliers
            .iter()
            .skip(self.detail.outliers)
            .map(|outlier| outlier.group.subjects.len())
            .sum();
        self.more(left_out, 0, "that differ");
    }

    fn outlier(&mut self, outlier: &Outlier) {
        let Outlier {
            group,
            nearest,
            differing,
            lacks,
        } = outlier;
        let reference = &self.analysis.groups[*nearest];
        let names = Line::default().codes(labels(&group.subjects), self.detail.names.min(10));
        let which = if self.analysis.groups.len() > 1 {
            format!(" of change {}", nearest + 1)
        } else {
            String::new()
        };
        let comparison = format!(
            ": same as the {}{which} below, except:",
            counted(&reference.subjects)
        );
        self.add(Block::Paragraph(names.words(comparison)));

        let mut lines = changes::lines(differing, self.detail);
        for (change, attribute) in lacks.iter().take(self.detail.changes) {
            let line = match attribute {
                Some(path) => format!("# does not change {path} of {}", change.address),
                None => format!("# does not {} {}", words::verb(change), change.address),
            };
            lines.push(shorten(&line, 400));
        }
        if lacks.len() > self.detail.changes {
            lines.push(format!(
                "# … and lacks {} more",
                lacks.len() - self.detail.changes
            ));
        }
        self.add(Block::Diff(lines));
        self.repair(&group.subjects);
        self.notes_of(&group.subjects);
    }

    pub(super) fn groups(&mut self) {
        let groups = &self.analysis.groups;
        let is_done = |outcome: &Outcome| {
            outcome.changes().is_empty()
                || matches!(outcome.status, Status::Applied | Status::Destroyed)
        };
        let is_past = self.report.applied && self.report.outcomes.iter().all(is_done);
        let verb = if self.report.is_drift {
            "need"
        } else if is_past {
            "have"
        } else {
            "get"
        };
        for (position, group) in groups.iter().enumerate().take(self.detail.groups) {
            if self.room.is_none() {
                return;
            }
            let is_referred_to = groups.len() > 1
                && self
                    .analysis
                    .outliers
                    .iter()
                    .any(|outlier| outlier.nearest == position);
            let number = if is_referred_to {
                format!("Change {}: ", position + 1)
            } else {
                String::new()
            };
            let heading = match group.subjects.as_slice() {
                [only] => say(number).code(&only.label),
                subjects if !group.variants.is_empty() => say(format!(
                    "{} {verb} this change, each with its own values",
                    counted(subjects)
                )),
                subjects => say(format!("{number}{} {verb} this change", counted(subjects))),
            };
            self.add(Block::Heading(heading));
            for block in self.group(group, position == 0) {
                self.add(block);
            }
            self.repair(&group.subjects);
            self.notes_of(&group.subjects);
        }
        if groups.len() > self.detail.groups {
            let rest = &groups[self.detail.groups..];
            let subjects = rest
                .iter()
                .flat_map(|group| group.subjects.clone())
                .collect_vec();
            let line = say(format!(
                "… and {} with changes that are not shown: ",
                counted(&subjects)
            ));
            self.add(Block::Paragraph(
                line.codes(labels(&subjects), self.detail.names).words("."),
            ));
        }
    }

    fn repair(&mut self, subjects: &[GroupSubject]) {
        let Some(repair) = &self.report.repair else {
            return;
        };
        let named = &subjects[..subjects
            .len()
            .min(self.detail.names.clamp(NAMES_IN_PLACE, MAX_REPAIRED))];
        let quoted = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
        let mut ids = labels(named).map(|id| globset::escape(id));
        let command = match repair {
            RepairBy::Terminal => format!(
                "fleetrun apply {}",
                ids.map(|id| format!("--only {}", quoted(&id))).join(" ")
            ),
            RepairBy::Workflow(name) => format!(
                "gh workflow run {name}.yml -f apply=true -f units={}",
                quoted(&ids.join(" "))
            ),
        };
        self.add(Block::Paragraph(say(if named.len() < subjects.len() {
            format!(
                "To put the first {} back as their config has it:",
                named.len()
            )
        } else {
            "To put that back as the config has it:".to_owned()
        })));
        self.add(Block::Quote(command));
    }

    fn group(&self, group: &Group, is_first: bool) -> Vec<Block> {
        let lines = changes::lines(&group.changes, self.detail);
        let most_in_place = if is_first {
            2 * LINES_IN_PLACE
        } else {
            LINES_IN_PLACE
        };
        let diff = if lines.len() > most_in_place {
            let counts = Counts::of(group.changes.iter().map(|change| &**change));
            Block::Folded(words::counts(&counts, false), vec![Block::Diff(lines)])
        } else {
            Block::Diff(lines)
        };
        let names =
            Block::Paragraph(Line::default().codes(labels(&group.subjects), self.detail.names));
        let variants = changes::variants(&group.variants, self.detail);
        if variants.len() > LINES_IN_PLACE {
            vec![
                diff,
                Block::Folded("The values of each".into(), vec![Block::Diff(variants)]),
            ]
        } else if !variants.is_empty() {
            vec![diff, Block::Diff(variants)]
        } else if group.subjects.len() == 1 {
            vec![diff]
        } else if group.subjects.len() <= NAMES_IN_PLACE {
            vec![names, diff]
        } else {
            vec![
                diff,
                Block::Folded(format!("The {}", counted(&group.subjects)), vec![names]),
            ]
        }
    }
}
