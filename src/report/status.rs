//! The tables of `fleetrun status` and `fleetrun rollout`, which the ledger's branch also shows as its README.

use itertools::Itertools;

use super::{
    CommitId,
    document::{Block, Line, words},
};
use crate::{
    model::{key::KeyPath, text::count, value::Value},
    repo::config::Config,
    rollout::{
        changes::ChangeProgress, cluster_values::ClusterRow, overview::WaveRow, status::Row,
    },
};

/// The JSON has every name.
const MAX_NAMES: usize = 12;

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

/// A line for each change, with a column for each wave that any of them reaches.
pub fn changes(config: &Config, changes: &[ChangeProgress]) -> Block {
    let is_reached = |name: &&String| {
        changes
            .iter()
            .flat_map(|change| &change.waves)
            .any(|wave| wave.name == **name)
    };
    let names = config
        .waves
        .iter()
        .map(|wave| &wave.name)
        .filter(is_reached)
        .collect_vec();
    let cell = |change: &ChangeProgress, name: &String| {
        let Some(wave) = change.waves.iter().find(|wave| wave.name == *name) else {
            return words("-");
        };
        let done = format!("{} of {}", wave.done(), wave.units);
        words(match wave.expected {
            _ if change.is_aborted => format!("{done}, aborted"),
            _ if wave.lacking.is_empty() => done,
            Some(expected) => format!("{done}, by {expected}"),
            None => format!("{done}, no date"),
        })
    };
    let row = |change: &ChangeProgress| {
        let start = [
            change.name.argument().unwrap_or("-".into()),
            change.name.title.clone(),
        ]
        .map(|text| Line::default().code(text));
        start
            .into_iter()
            .chain(names.iter().map(|name| cell(change, name)))
            .collect()
    };
    let head = ["change", "title"]
        .map(words)
        .into_iter()
        .chain(names.iter().map(|name| Line::default().code(name)));
    Block::Table(
        [head.collect()]
            .into_iter()
            .chain(changes.iter().map(row))
            .collect(),
    )
}

/// A line for each value, with the clusters that run it.
pub fn values(path: &KeyPath, groups: &[(&Value, Vec<&str>)]) -> Block {
    let row = |(value, clusters): &(&Value, Vec<&str>)| {
        vec![
            Line::default().code(value),
            words(clusters.len().to_string()),
            Line::default().codes(clusters, MAX_NAMES),
        ]
    };
    let head = vec![
        Line::default().code(path),
        words("clusters"),
        words("which"),
    ];
    Block::Table([head].into_iter().chain(groups.iter().map(row)).collect())
}

/// A line for each cluster, with the values that it runs. Those that need a look come first.
pub fn clusters(rows: &[ClusterRow], columns: &[KeyPath], most: usize) -> Vec<Block> {
    if rows.is_empty() {
        return Vec::new();
    }
    let cells = |row: &ClusterRow| {
        let values = row.values.iter().map(|value| {
            value
                .as_ref()
                .map_or_else(|| words("-"), |value| Line::default().code(value))
        });
        [Line::default().code(&row.id), words(row.state.name())]
            .into_iter()
            .chain(values)
            .collect()
    };
    let head = ["cluster", "status"]
        .map(words)
        .into_iter()
        .chain(columns.iter().map(|path| Line::default().code(path)));
    let body = rows
        .iter()
        .sorted_by_key(|row| row.state)
        .take(most)
        .map(cells);
    let mut blocks = vec![Block::Table(
        [head.collect()].into_iter().chain(body).collect(),
    )];
    if rows.len() > most {
        blocks.push(Block::Paragraph(words(format!(
            "… and {} more.",
            rows.len() - most
        ))));
    }
    blocks
}
