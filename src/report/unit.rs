//! What `why`, `log` and `init` print about units.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    document::{Block, Line, words},
    words::counts,
};
use crate::{
    model::{id::UnitId, outcome::Status, output::OutputNames, text::some_of},
    repo::fleet::{
        Fleet,
        backend::{self, StatePlace},
        unit::Unit,
    },
    rollout::{
        history::HistoryEvent,
        why::{LinkedUnit, Why},
    },
};

/// The JSON has them all.
const MAX_LISTED: usize = 40;

pub fn why(why: &Why) -> Vec<Block> {
    let Why { row, due, waits, reads, needs, needed_by } = why;
    let mut title = Line::default().code(&row.id).words(format!(" is {}", row.state.name()));
    title = row.wave.iter().fold(title, |line, wave| line.words(", in wave ").code(wave));
    title = row.commit.iter().fold(title, |line, commit| line.words(", last applied at ").code(commit.short()));
    let code = |text: &dyn ToString| Line::default().code(text.to_string());
    let dependency = |LinkedUnit { unit, state, outputs }: &LinkedUnit| {
        let line = code(unit).words(format!(" ({})", state.name()));
        match outputs {
            OutputNames::All => line.words(": every output"),
            _ if outputs.is_nothing() => line.words(": only for the order"),
            _ => line.words(": ").code(some_of(outputs.names(), 8)),
        }
    };
    let next = (!due.is_empty() && waits.is_none()).then(|| words("nothing: the next apply takes it"));
    let sections = [
        ("Due because", due.iter().map(|reason| code(reason)).collect_vec()),
        ("Waiting for", waits.iter().map(|wait| code(wait)).chain(next).collect()),
        ("Needs", needs.iter().map(dependency).collect()),
        ("Needed by", needed_by.iter().map(dependency).collect()),
        ("Reads", reads.iter().map(|file| code(file)).collect()),
    ];
    let section = |(heading, mut lines): (&str, Vec<Line>)| {
        let rest = lines.split_off(lines.len().min(MAX_LISTED)).len();
        lines.extend((rest > 0).then(|| words(format!("… and {rest} more"))));
        [Block::Heading(words(heading)), Block::List(lines)]
    };
    let sections = sections.into_iter().filter(|(_, lines)| !lines.is_empty()).flat_map(section);
    [Block::Title(title)].into_iter().chain(sections).collect()
}

/// A line for each event. A column that none of them fills is left out.
pub fn log(events: &[HistoryEvent]) -> Block {
    if events.is_empty() {
        return Block::Paragraph(words("Nothing has been recorded yet."));
    }
    let cells = |event: &HistoryEvent| {
        let (actor, is_done) = (&event.actor, matches!(event.result, Some(Status::Applied | Status::Destroyed)));
        let waves = || event.wave.as_ref().map_or("every wave".into(), |wave| format!("wave {wave}"));
        let approver = actor.approver.iter().map(|approver| format!("approved by {approver}"));
        [
            event.at.to_string(),
            event.unit.as_ref().map_or_else(waves, ToString::to_string),
            event.kind.name().to_owned(),
            event.result.iter().join(""),
            event.counts.iter().map(|own| counts(own, is_done)).join(""),
            event.commit.iter().map(|commit| commit.short()).join(""),
            actor.pulls.iter().map(|number| format!("#{number}")).join(" "),
            actor.name.iter().cloned().chain(approver).join(", "),
            event.detail.iter().chain(&actor.reason).join("; "),
            actor.run.iter().join(""),
        ]
    };
    let head = ["time", "unit", "kind", "result", "changes", "commit", "pull request", "actor", "note", "run"];
    let rows = events.iter().map(cells).collect_vec();
    let filled = (0..head.len()).filter(|column| rows.iter().any(|row| !row[*column].is_empty())).collect_vec();
    let cell = |text: &String| if text.is_empty() { words("-") } else { Line::default().code(text) };
    let body = rows.iter().map(|row| filled.iter().map(|column| cell(&row[*column])).collect());
    Block::Table([filled.iter().map(|column| words(head[*column])).collect()].into_iter().chain(body).collect())
}

/// The units that `init` has found, each with its state and why it is taken to be one.
pub fn found(fleet: &Fleet, evidence: &BTreeMap<UnitId, String>) -> Block {
    let row = |unit: &Unit| {
        let state = match StatePlace::of(unit) {
            _ if !backend::missing(unit).is_empty() => "not known".into(),
            Some(place) => place.to_string(),
            None => "known only at run time".into(),
        };
        let why = evidence.get(&unit.id).map_or("", String::as_str);
        [unit.id.as_str(), fleet.wave_name(unit).unwrap_or("-"), &state, why]
            .map(|cell| Line::default().code(cell))
            .into()
    };
    let head = ["unit", "wave", "state", "evidence"].map(words).into();
    Block::Table([head].into_iter().chain(fleet.units.values().map(row)).collect())
}
