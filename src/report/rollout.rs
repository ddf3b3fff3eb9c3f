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

/// `remaining` has the number of units that may yet run in each wave, by its name.
pub fn progress(
    config: &Config,
    ledger: &Ledger,
    progress: &RunState,
    remaining: &BTreeMap<&str, usize>,
    is_over: bool,
) -> Vec<Block> {
    let line = |wave: &Wave| {
        let own = progress.outcomes.iter().filter(|outcome| outcome.wave.as_ref() == Some(&wave.name));
        let said =
            own.filter(|outcome| outcome.cause != Some(Reason::InputsUnchanged)).map(|outcome| match outcome.status {
                _ if outcome.cause == Some(Reason::Superseded) => "superseded".to_owned(),
                Status::NoChanges => "unchanged".to_owned(),
                status => status.to_string(),
            });
        let done = said.counts().into_iter().sorted().map(|(status, units)| format!("{units} {status}")).join(", ");
        let job = progress.next_job.as_ref().filter(|job| job.wave == wave.name && job.reservation.is_some());
        let line = Line::default().code(&wave.name).words(": ");
        let awaited = ledger.reservations.get(&wave.name).and_then(|reservation| reservation.awaits.as_ref());
        match (job, awaited, remaining.get(wave.name.as_str())) {
            (Some(job), Some(gate), _) => line
                .strong("waiting for approval")
                .words(" in ")
                .code(gate)
                .words(format!(", {}", count(job.units.len(), "unit"))),
            (Some(job), None, _) => line.strong("applying").words(format!(" {}", count(job.units.len(), "unit"))),
            _ if !done.is_empty() => line.words(done),
            (.., Some(units)) if is_over => line.words(format!("not started, {} pending", count(*units, "unit"))),
            (.., Some(units)) => line.words(format!("up to {} to come", count(*units, "unit"))),
            (.., None) => line.words("nothing to do"),
        }
    };
    let accept = progress.held_id.iter().map(|id| {
        let line = words("To apply exactly the held plans below, run the apply workflow by hand with ")
            .code(format!("accept: {id}"));
        Block::Paragraph(
            if config.github.commands { line.words(", or comment ").code(format!("{ACCEPT}{id}")) } else { line }
                .words("."),
        )
    });
    accept.chain([Block::List(config.waves.iter().take(MAX_WAVES).map(line).collect())]).collect()
}

/// What a reviewer allows by approving `job`.
pub fn what_approval_allows(config: &Config, progress: &RunState, job: &WaveJob) -> Vec<Block> {
    let none = ReviewedChanges::default();
    let mut entries: BTreeMap<(u8, String, Option<&str>), BTreeSet<&UnitId>> = BTreeMap::new();
    for (id, selected) in &job.units {
        let reviews = progress.reviewed.get(id).unwrap_or(&none);
        let mut add =
            |rank, text: &str, address| entries.entry((rank, text.to_owned(), address)).or_default().extend([id]);
        if selected.change == SelectedAs::Removed {
            add(0, "destroy the unit, as reviewed,", None);
        }
        for address in progress.request.resources.replacements.iter().filter(|_| !reviews.has_unreviewed_commits) {
            add(1, "replace, as this run asks,", Some(address.as_str()));
        }
        for change in &reviews.changes {
            add(if change.action.destroys() { 1 } else { 3 }, change.action.verb(), Some(change.address.as_str()));
        }
        if reviews.was_deferred {
            add(2, "create anything and update what its inputs change, as it was deferred at review,", None);
        } else if reviews.changes.is_empty() && selected.change != SelectedAs::Removed {
            add(4, "change nothing, as no review shows a change,", None);
        }
    }
    let line = |((_, text, address), ids): (&(u8, String, Option<&str>), &BTreeSet<&UnitId>)| {
        let line = address.iter().fold(Line::default().strong(text), |line, address| line.words(" ").code(address));
        line.words(" in ").codes(ids, MAX_NAMES)
    };
    let pulls: BTreeSet<PullNumber> =
        job.units.keys().filter_map(|id| progress.reviewed.get(id)).flat_map(|reviews| reviews.pulls.clone()).collect();
    let sources = match pulls.is_empty() {
        true => "No pull request's review is at hand.".to_owned(),
        false => {
            format!("The values are those reviewed in {}.", pulls.iter().map(|number| format!("#{number}")).join(", "))
        }
    };
    let rest = match config.unreviewed {
        Unreviewed::Hold => "A plan that does anything else is held.",
        Unreviewed::Warn => "A plan that does more is applied too, with a warning.",
    };
    let has_a_gate = config.waves.iter().any(|wave| wave.name == job.wave && wave.gate.is_some());
    let later =
        if has_a_gate { " An approval at the gate also stands for the later batches of these commits." } else { "" };
    let more =
        if entries.len() > MAX_LINES { format!("… and {} more. ", entries.len() - MAX_LINES) } else { String::new() };
    vec![
        Block::Heading(words("Approving ").code(&job.wave).words(" allows its job to")),
        Block::List(entries.iter().take(MAX_LINES).map(line).collect()),
        Block::Paragraph(words(format!("{more}{sources} {rest}{later}"))),
    ]
}
