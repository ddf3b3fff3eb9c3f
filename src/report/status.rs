//! The tables of `fleetrun status` and `fleetrun rollout`, which the ledger's branch also shows as its README.

use itertools::Itertools;

use super::{
    CommitId,
    document::{Block, Line, words},
};
use crate::{
    model::{key::KeyPath, text::count},
    rollout::{overview::WaveRow, status::Row},
};

/// The units that need a look come first.
pub fn table(rows: &[Row], columns: &[KeyPath], most: usize) -> Vec<Block> {
    let totals = rows
        .iter()
        .map(|row| row.state)
        .sorted()
        .dedup_with_count()
        .map(|(units, state)| format!("{units} {}", state.name()));
    let title = [count(rows.len(), "unit")]
        .into_iter()
        .chain(totals)
        .join(", ");
    let code =
        |text: Option<String>| text.map_or_else(|| words("-"), |text| Line::default().code(text));
    let head = ["unit", "status", "since", "applied at"]
        .map(words)
        .into_iter();
    let head = head
        .chain(columns.iter().map(|path| Line::default().code(path)))
        .chain([words("why")])
        .collect();
    let cells = |row: &Row| {
        let since = words(row.since.map_or("-".into(), |since| since.to_string()));
        let start = [
            code(Some(row.id.to_string())),
            words(row.state.name()),
            since,
            code(row.commit.as_ref().map(|commit| commit.short().into())),
        ];
        let values = row
            .columns
            .iter()
            .map(|value| code(value.as_ref().map(ToString::to_string)));
        start
            .into_iter()
            .chain(values)
            .chain([code(row.reason.as_ref().map(ToString::to_string))])
            .collect()
    };
    let body = rows
        .iter()
        .sorted_by_key(|row| row.state)
        .take(most)
        .map(cells);
    let mut blocks = vec![
        Block::Title(words(title)),
        Block::Table([head].into_iter().chain(body).collect()),
    ];
    if rows.len() > most {
        blocks.push(Block::Paragraph(words(format!(
            "… and {} more.",
            rows.len() - most
        ))));
    }
    blocks
}

/// A line for each wave.
pub fn waves(rows: &[WaveRow]) -> Block {
    let code =
        |text: Option<&str>| text.map_or_else(|| words("-"), |text| Line::default().code(text));
    let cells = |row: &WaveRow| {
        vec![
            code(Some(&row.name)),
            words(row.state.name()),
            code(row.commit.as_ref().map(CommitId::short)),
            words(row.done.to_string()),
            words(row.due.to_string()),
            code(row.reason.as_ref().map(ToString::to_string).as_deref()),
        ]
    };
    let head = ["wave", "state", "commit", "done", "due", "why"]
        .map(words)
        .into();
    Block::Table([head].into_iter().chain(rows.iter().map(cells)).collect())
}
