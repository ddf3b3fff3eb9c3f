//! The notes that hooks wrote. A note stands below its unit's changes, if the changes are shown.

use itertools::Itertools;

use super::{NAMES_IN_PLACE, Page, group_by_text, ids};
use crate::{
    model::outcome::{Outcome, RemarkKind},
    report::{
        document::{Block, words as say},
        groups::GroupSubject,
    },
};

impl<'a> Page<'a> {
    pub(super) fn notes_of(&mut self, subjects: &[GroupSubject]) {
        let noted = subjects
            .iter()
            .filter_map(|subject| self.noted.remove(subject.label.as_str()))
            .collect_vec();
        let notes = notes(noted.into_iter());
        for (text, outcomes) in notes.iter().take(self.detail.minor_details) {
            if outcomes.len() < subjects.len() {
                self.add(Block::Paragraph(
                    say("For ").codes(ids(outcomes), NAMES_IN_PLACE).words(":"),
                ));
            }
            self.add(Block::Note(text.clone()));
        }
        self.more(notes.len(), self.detail.minor_details, "notes from hooks");
    }

    pub(super) fn other_notes(&mut self) {
        let notes = notes(self.noted.values().copied());
        for (text, outcomes) in notes.iter().take(self.detail.minor_details) {
            self.add(Block::Heading(
                say("From a hook of ").codes(ids(outcomes), NAMES_IN_PLACE),
            ));
            self.add(Block::Note(text.clone()));
        }
        self.more(notes.len(), self.detail.minor_details, "notes from hooks");
    }
}

fn notes<'a>(outcomes: impl Iterator<Item = &'a Outcome>) -> Vec<(String, Vec<&'a Outcome>)> {
    group_by_text(outcomes.flat_map(|outcome| {
        outcome
            .remarks(RemarkKind::Note)
            .map(move |text| (outcome, text.to_owned()))
    }))
}
