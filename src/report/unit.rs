//! What `why`, `log` and `init` print about units.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    document::{Block, Line, words},
    words::counts,
};
use crate::{
    model::{id::UnitId, outcome::Status, output::OutputNames, text::some_of},
    repo::{
        config::BLANK,
        fleet::{
            Fleet,
            backend::{self, StatePlace},
            unit::Unit,
        },
    },
    rollout::{
        history::HistoryEvent,
        why::{LinkedUnit, Why},
    },
};

/// The most lines in one section of `why`. The JSON has every line.
const MAX_LISTED: usize = 40;

pub fn why(why: &Why) -> Vec<Block> {
    let Why {
        row,
        due,
        waits,
        reads,
        needs,
        needed_by,
    } = why;
    let mut title = Line::default()
        .code(&row.id)
        .words(format!(" is {}", row.state.name()));
    if let Some(wave) = &row.wave {
        title = title.words(", in wave ").code(wave);
    }
    if let Some(commit) = &row.commit {
        title = title.words(", last applied at ").code(commit.short());
    }
    let code = |text: &dyn ToString| Line::default().code(text.to_string());
    let dependency = |linked: &LinkedUnit| {
        let LinkedUnit {
            unit,
            state,
            outputs,
        } = linked;
        let line = code(unit).words(format!(" ({})", state.name()));
        match outputs {
            OutputNames::All => line.words(": every output"),
            _ if outputs.is_nothing() => line.words(": only for the order"),
            _ => line.words(": ").code(some_of(outputs.names(), 8)),
        }
    };
    let mut waiting_for = Vec::new();
    if let Some(wait) = waits {
        waiting_for.push(code(wait));
    } else if !due.is_empty() {
        waiting_for.push(words("nothing: the next apply takes it"));
    }
    let sections = [
        (
            "Due because",
            due.iter().map(|reason| code(reason)).collect_vec(),
        ),
        ("Waiting for", waiting_for),
        ("Needs", needs.iter().map(dependency).collect()),
        ("Needed by", needed_by.iter().map(dependency).collect()),
        ("Reads", reads.iter().map(|file| code(file)).collect()),
    ];
    let mut blocks = vec![Block::Title(title)];
    for (heading, mut lines) in sections {
        if lines.is_empty() {
            continue;
        }
        if lines.len() > MAX_LISTED {
            let left_out = lines.len() - MAX_LISTED;
            lines.truncate(MAX_LISTED);
            lines.push(words(format!("… and {left_out} more")));
        }
        blocks.push(Block::Heading(words(heading)));
        blocks.push(Block::List(lines));
    }
    blocks
}

/// A line for each event. A column that no event fills is left out.
pub fn log(events: &[HistoryEvent]) -> Block {
    if events.is_empty() {
        return Block::Paragraph(words("Nothing has been recorded yet."));
    }
    let cells = |event: &HistoryEvent| {
        let actor = &event.actor;
        let is_done = matches!(event.result, Some(Status::Applied | Status::Destroyed));
        let waves = || {
            event
                .wave
                .as_ref()
                .map_or("every wave".into(), |wave| format!("wave {wave}"))
        };
        let approver = actor
            .approver
            .iter()
            .map(|approver| format!("approved by {approver}"));
        [
            event.at.to_string(),
            event.unit.as_ref().map_or_else(waves, ToString::to_string),
            event.kind.name().to_owned(),
            event.result.iter().join(""),
            event
                .counts
                .iter()
                .map(|changes| counts(changes, is_done))
                .join(""),
            event.commit.iter().map(|commit| commit.short()).join(""),
            actor
                .pulls
                .iter()
                .map(|number| format!("#{number}"))
                .join(" "),
            actor.name.iter().cloned().chain(approver).join(", "),
            event.detail.iter().chain(&actor.reason).join("; "),
            actor.run.iter().join(""),
        ]
    };
    let head = [
        "time",
        "unit",
        "kind",
        "result",
        "changes",
        "commit",
        "pull request",
        "actor",
        "note",
        "run",
    ];
    let rows = events.iter().map(cells).collect_vec();
    let filled = (0..head.len())
        .filter(|column| rows.iter().any(|row| !row[*column].is_empty()))
        .collect_vec();
    let cell = |text: &String| {
        if text.is_empty() {
            words("-")
        } else {
            Line::default().code(text)
        }
    };
    let body = rows
        .iter()
        .map(|row| filled.iter().map(|column| cell(&row[*column])).collect());
    Block::Table(
        [filled.iter().map(|column| words(head[*column])).collect()]
            .into_iter()
            .chain(body)
            .collect(),
    )
}

/// The units that `init` has found, each with its state and why it is taken to be a unit.
pub fn found(fleet: &Fleet, evidence: &BTreeMap<UnitId, String>) -> Block {
    let row = |unit: &Unit| {
        let state = match StatePlace::of(unit) {
            _ if !unit.config.blanks.is_empty() => BLANK.into(),
            None if unit.broken => "not read, because of an error".into(),
            _ if !backend::missing(unit).is_empty() => "not known".into(),
            Some(place)
                if backend::address_hash(unit, &fleet.config, &Default::default()).is_none() =>
            {
                format!("{place}, and more at run time")
            }
            Some(place) => place.to_string(),
            None => "known only at run time".into(),
        };
        let why = evidence.get(&unit.id).map_or("", String::as_str);
        [
            unit.id.as_str(),
            fleet.wave_name(unit).unwrap_or("-"),
            &state,
            why,
        ]
        .map(|cell| Line::default().code(cell))
        .into()
    };
    let head = ["unit", "wave", "state", "evidence"].map(words).into();
    Block::Table(
        [head]
            .into_iter()
            .chain(fleet.units.values().map(row))
            .collect(),
    )
}
