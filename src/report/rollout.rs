//! A rollout in words: how far it is, and what approving its next wave allows.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::document::{Block, Line, words};
use crate::{
    model::{
        id::{PullNumber, UnitId},
        outcome::Status,
        reason::Reason,
        text::count,
    },
    plan::review::ReviewedChanges,
    repo::{
        affected::SelectedAs,
        config::{Config, Unreviewed, Wave},
    },
    rollout::{
        ledger::Ledger,
        wave::{RunState, WaveJob},
    },
};

const MAX_WAVES: usize = 40;
const MAX_LINES: usize = 300;
const MAX_NAMES: usize = 5;
pub const ACCEPT: &str = "/fleetrun accept ";

/// `remaining` has the number of units that may yet run in each wave, by the wave's name.
pub fn progress(
    config: &Config,
    ledger: &Ledger,
    run_state: &RunState,
    remaining: &BTreeMap<&str, usize>,
    is_over: bool,
) -> Vec<Block> {
    let mut blocks = Vec::new();
    if let Some(id) = &run_state.held_id {
        let mut line =
            words("To apply exactly the held plans below, run the apply workflow by hand with ")
                .code(format!("accept: {id}"));
        if config.github.commands {
            line = line.words(", or comment ").code(format!("{ACCEPT}{id}"));
        }
        blocks.push(Block::Paragraph(line.words(".")));
    }
    let mut lines = Vec::new();
    for wave in config.waves.iter().take(MAX_WAVES) {
        lines.push(wave_line(
            wave,
            ledger,
            run_state,
            remaining.get(wave.name.as_str()).copied(),
            is_over,
        ));
    }
    blocks.push(Block::List(lines));
    blocks
}

fn wave_line(
    wave: &Wave,
    ledger: &Ledger,
    run_state: &RunState,
    remaining: Option<usize>,
    is_over: bool,
) -> Line {
    let line = Line::default().code(&wave.name).words(": ");
    if let Some(job) = &run_state.next_job
        && job.wave == wave.name
        && job.reservation.is_some()
    {
        let units = count(job.units.len(), "unit");
        return match ledger
            .reservations
            .get(&wave.name)
            .and_then(|reservation| reservation.awaits.as_ref())
        {
            Some(gate) => line
                .strong("waiting for approval")
                .words(" in ")
                .code(gate)
                .words(format!(", {units}")),
            None => line.strong("applying").words(format!(" {units}")),
        };
    }
    let done = status_counts(wave, run_state);
    if !done.is_empty() {
        return line.words(done);
    }
    match remaining {
        Some(units) if is_over => {
            line.words(format!("not started, {} pending", count(units, "unit")))
        }
        Some(units) => line.words(format!("up to {} to come", count(units, "unit"))),
        None => line.words("nothing to do"),
    }
}

/// How the wave's units have ended so far, such as `3 applied, 1 unchanged`.
fn status_counts(wave: &Wave, run_state: &RunState) -> String {
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    for outcome in &run_state.outcomes {
        if outcome.wave.as_ref() != Some(&wave.name)
            || outcome.cause == Some(Reason::InputsUnchanged)
        {
            continue;
        }
        let status = if outcome.cause == Some(Reason::Superseded) {
            "superseded".to_owned()
        } else if outcome.status == Status::NoChanges {
            "unchanged".to_owned()
        } else {
            outcome.status.to_string()
        };
        *counts.entry(status).or_default() += 1;
    }
    counts
        .iter()
        .map(|(status, units)| format!("{units} {status}"))
        .join(", ")
}

/// What a reviewer allows by approving `job`.
pub fn what_approval_allows(config: &Config, run_state: &RunState, job: &WaveJob) -> Vec<Block> {
    let none = ReviewedChanges::default();
    // The units by rank, text and address. The lowest rank is listed first.
    let mut entries: BTreeMap<(u8, String, Option<&str>), BTreeSet<&UnitId>> = BTreeMap::new();
    let mut pulls: BTreeSet<PullNumber> = BTreeSet::new();
    for (id, selected) in &job.units {
        let reviews = run_state.reviewed.get(id).unwrap_or(&none);
        pulls.extend(&reviews.pulls);
        let mut add = |rank, text: &str, address| {
            entries
                .entry((rank, text.to_owned(), address))
                .or_default()
                .insert(id);
        };
        if selected.change == SelectedAs::Removed {
            add(0, "destroy the unit, as reviewed,", None);
        }
        if !reviews.has_unreviewed_commits {
            for address in &run_state.request.resources.replacements {
                add(1, "replace, as this run asks,", Some(address.as_str()));
            }
        }
        for change in &reviews.changes {
            add(
                if change.action.destroys() { 1 } else { 3 },
                change.action.verb(),
                Some(change.address.as_str()),
            );
        }
        if reviews.was_deferred {
            add(
                2,
                "create anything and update what its inputs change, as it was deferred at review,",
                None,
            );
        } else if reviews.changes.is_empty() && selected.change != SelectedAs::Removed {
            add(4, "change nothing, as no review shows a change,", None);
        }
    }
    let mut lines = Vec::new();
    for ((_, text, address), ids) in entries.iter().take(MAX_LINES) {
        let mut line = Line::default().strong(text);
        if let Some(address) = address {
            line = line.words(" ").code(address);
        }
        lines.push(line.words(" in ").codes(ids, MAX_NAMES));
    }
    let sources = if pulls.is_empty() {
        "No pull request's review is at hand.".to_owned()
    } else {
        format!(
            "The values are those reviewed in {}.",
            pulls.iter().map(|number| format!("#{number}")).join(", ")
        )
    };
    let rest = match config.unreviewed {
        Unreviewed::Hold => "A plan that does anything else is held.",
        Unreviewed::Warn => "A plan that does more is applied too, with a warning.",
    };
    let has_a_gate = config
        .waves
        .iter()
        .any(|wave| wave.name == job.wave && wave.gate.is_some());
    let later = if has_a_gate {
        " An approval at the gate also stands for the later batches of these commits."
    } else {
        ""
    };
    let more = if entries.len() > MAX_LINES {
        format!("… and {} more. ", entries.len() - MAX_LINES)
    } else {
        String::new()
    };
    vec![
        Block::Heading(
            words("Approving ")
                .code(&job.wave)
                .words(" allows its job to"),
        ),
        Block::List(lines),
        Block::Paragraph(words(format!("{more}{sources} {rest}{later}"))),
    ]
}
