//! What `fleetrun affected` prints.

use indexmap::IndexMap;
use itertools::Itertools;

use super::document::{Block, Line, words};
use crate::{
    model::text::count,
    repo::affected::{SelectedAs, Selection},
};

fn name(change: SelectedAs) -> &'static str {
    match change {
        SelectedAs::Added => "added",
        SelectedAs::Changed => "changed",
        SelectedAs::Removed => "removed",
        SelectedAs::Downstream => "downstream",
    }
}

/// Units with the same reasons are listed together.
pub fn list(selection: &Selection) -> Vec<Block> {
    let kinds = [
        SelectedAs::Added,
        SelectedAs::Changed,
        SelectedAs::Removed,
        SelectedAs::Downstream,
    ];
    let with = |change: SelectedAs| {
        selection
            .iter()
            .filter(move |(_, selected)| selected.change == change)
    };
    let totals = kinds
        .iter()
        .map(|change| (with(*change).count(), name(*change)))
        .filter(|(number, _)| *number > 0);
    let totals = totals
        .map(|(number, name)| format!("{number} {name}"))
        .join(", ");
    let title = if totals.is_empty() {
        "No unit is affected".to_owned()
    } else {
        format!("{} affected: {totals}", count(selection.len(), "unit"))
    };
    let mut blocks = vec![Block::Title(words(title))];
    for change in kinds {
        let mut by_reasons: IndexMap<_, Vec<_>> = IndexMap::new();
        for (id, selected) in with(change) {
            by_reasons.entry(&selected.reasons).or_default().push(id);
        }
        if change == SelectedAs::Downstream && !by_reasons.is_empty() {
            let lines = with(change).map(|(id, selected)| {
                Line::default()
                    .code(id)
                    .words(" ")
                    .codes(&selected.reasons, usize::MAX)
            });
            blocks.push(Block::Heading(words(
                "Downstream: run only if an output that they consume changes",
            )));
            blocks.push(Block::List(lines.collect()));
            continue;
        }
        for (reasons, ids) in by_reasons {
            for (position, reason) in reasons.iter().enumerate() {
                let line = Line::default().code(reason);
                blocks.push(if position == 0 {
                    Block::Heading(line)
                } else {
                    Block::Paragraph(line)
                });
            }
            blocks.push(Block::List(
                ids.iter()
                    .map(|id| words(format!("{} ", name(change))).code(id))
                    .collect(),
            ));
        }
    }
    blocks
}
