//! Where each wave stands, for `fleetrun rollout`.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{
    ledger::{Ledger, Record, WaveAssignment, due},
    reconcile::{self, Decisions, Wait},
};
use crate::{
    model::{
        id::{CommitId, CommitNumber, HeldId, UnitId},
        secret::{Scrub, Scrubber},
        time::Moment,
    },
    repo::{
        affected::{SelectedAs, Selection},
        config::Wave,
        fleet::Fleet,
    },
};

/// Where more than one is true of a wave, the first is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaveState {
    Paused,
    Failed,
    Held,
    Running,
    Due,
    Soaking,
    Waiting,
    Baking,
    Current,
}

pub struct WaveRow {
    pub name: String,
    pub state: WaveState,
    /// The commit that the state is about.
    pub commit: Option<CommitId>,
    pub until: Option<Moment>,
    pub reason: Option<String>,
    /// The units that already have a change which others have yet to get.
    pub done: usize,
    pub due: usize,
    pub remedies: Vec<Remedy>,
}

/// What a person can do about a wave.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remedy {
    /// With the name under which it was paused.
    Resume(String),
    Approve {
        environment: String,
        run: Option<u64>,
    },
    /// Without an id, it needs consent or a mended state.
    Accept(Option<HeldId>),
    FixAndRetry,
    Retry,
    Promote,
}

/// One thing that is true of a wave.
struct Finding {
    state: WaveState,
    sequence: CommitNumber,
    until: Option<Moment>,
    reason: Option<String>,
    remedy: Option<Remedy>,
}

impl WaveState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Paused => "paused",
            Self::Failed => "failed",
            Self::Held => "held",
            Self::Running => "running",
            Self::Due => "due",
            Self::Soaking => "soaking",
            Self::Waiting => "waiting",
            Self::Baking => "baking",
            Self::Current => "current",
        }
    }
}

impl Scrub for WaveRow {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.reason.iter_mut().for_each(|reason| reason.scrub(scrubber));
    }
}

impl Finding {
    fn new(state: WaveState, sequence: CommitNumber, reason: Option<String>) -> Self {
        Self { state, sequence, until: None, reason, remedy: None }
    }

    fn with(self, remedy: Remedy) -> Self {
        Self { remedy: Some(remedy), ..self }
    }

    fn of_wait(state: WaveState, sequence: CommitNumber, wait: &Wait) -> Self {
        let remedy = match wait {
            Wait::Paused { wave, .. } => Some(Remedy::Resume(wave.clone())),
            Wait::Declined(_) | Wait::JobsLost(_) => Some(Remedy::Retry),
            Wait::Unhealthy(_) => Some(Remedy::FixAndRetry),
            Wait::Baking { .. } | Wait::Soaking { .. } | Wait::Window { .. } if state != WaveState::Baking => {
                Some(Remedy::Promote)
            }
            _ => None,
        };
        Self { until: wait.until(), remedy, ..Self::new(state, sequence, Some(wait.to_string())) }
    }
}

pub fn rows(head: &Fleet, ledger: &Ledger, decisions: &Decisions) -> Vec<WaveRow> {
    rows_about(head, ledger, decisions, None)
}

/// With `commits`, only the units that those change count.
pub fn rows_about(
    head: &Fleet,
    ledger: &Ledger,
    decisions: &Decisions,
    commits: Option<&BTreeSet<CommitNumber>>,
) -> Vec<WaveRow> {
    let is_asked_about = |sequence: &CommitNumber| commits.is_none_or(|commits| commits.contains(sequence));
    let is_concerned = |id: &UnitId| {
        commits.is_none()
            || ledger.get(id).into_iter().flat_map(Record::pending).any(|own| is_asked_about(&own.sequence))
    };
    let mut due = due::units(head, ledger, |_| true);
    due.retain(|id, selected| selected.change != SelectedAs::Downstream && is_concerned(id));
    let wave_of = |id: &UnitId| due::wave_of(head, head.units.get(id), ledger.get(id));
    let by_wave = due.keys().into_group_map_by(|id| wave_of(id));
    let pending = due.keys().filter_map(|id| ledger.get(id)).flat_map(Record::pending);
    let under_way: BTreeSet<CommitNumber> = pending.map(|change| change.sequence).filter(is_asked_about).collect();
    let is_done = |(id, record): &(&UnitId, &Record)| {
        let mut own = record.changes.iter().filter(|own| under_way.contains(&own.sequence));
        !due.contains_key(id) && own.any(|own| own.done.is_some_and(|done| own.is_direct || done.had_changes))
    };
    let done = ledger.units.iter().filter(is_done).counts_by(|(id, _)| wave_of(id));
    let row = |(position, wave): (usize, &Wave)| {
        let own = by_wave.get(&position).map_or(&[][..], Vec::as_slice);
        let offers = decisions.offers.iter().chain(&decisions.removals);
        let offers = offers.filter(|offer| offer.wave == position && offer.units.keys().any(is_concerned));
        let pause = reconcile::pause(&head.config, ledger, wave).filter(|_| commits.is_none() || !own.is_empty());
        let assignment = ledger.assignments.get(&wave.name);
        let findings = (pause.map(|wait| Finding::of_wait(WaveState::Paused, CommitNumber::NONE, &wait)))
            .into_iter()
            .chain(own.iter().filter_map(|id| of_unit(id, ledger.get(id)?, decisions.waits.get(id), assignment)))
            .chain(offers.map(|offer| Finding::new(WaveState::Due, offer.sequence, None)))
            .chain(as_later_waves_see_it(wave, ledger, decisions, &due))
            .collect_vec();
        let remedies = findings.iter().filter_map(|finding| finding.remedy.clone()).sorted().dedup().collect();
        // A wait that a person can end says most, and then one that ends by itself.
        let rank = |own: &Finding| {
            (own.state, own.remedy.as_ref().is_none_or(|own| *own == Remedy::Promote), own.until.is_none(), own.until)
        };
        let Finding { state, sequence, until, reason, .. } = findings
            .into_iter()
            .min_by_key(rank)
            .unwrap_or(Finding::new(WaveState::Current, ledger.head_sequence(), None));
        let commit = ledger.known_as(sequence).and_then(|seen| seen.commit.clone());
        let (done, due) = (done.get(&position).copied().unwrap_or(0), own.len());
        WaveRow { name: wave.name.clone(), state, commit, until, reason, done, due, remedies }
    };
    head.config.waves.iter().enumerate().map(row).collect()
}

fn oldest_pending(record: &Record) -> CommitNumber {
    let direct = record.pending().find(|change| change.is_direct);
    direct.or(record.pending().next()).map_or(CommitNumber::NONE, |change| change.sequence)
}

fn of_unit(id: &UnitId, record: &Record, wait: Option<&Wait>, assignment: Option<&WaveAssignment>) -> Option<Finding> {
    let (oldest, tried) =
        (oldest_pending(record), record.last_end.map_or(CommitNumber::NONE, |end| end.attempt.sequence));
    Some(match (wait?, &record.failure) {
        // Only a `gate` tells the ledger when it has been passed, so the reason must be true both before and after.
        (Wait::Assigned, _) => match assignment.and_then(|own| Some((own.awaits.clone()?, own.run))) {
            Some((environment, run)) => {
                let reason = format!("a run applies it once that is approved in {environment}");
                Finding::new(WaveState::Waiting, record.begun_at().max(oldest), Some(reason))
                    .with(Remedy::Approve { environment, run })
            }
            None => {
                let laptop = assignment.and_then(|own| own.laptop.as_ref());
                let reason = laptop.map(|laptop| format!("{} applies it with `apply --remote`", laptop.by));
                Finding::new(WaveState::Running, record.begun_at().max(oldest), reason)
            }
        },
        (_, Some(failure)) if failure.is_held => Finding::new(WaveState::Held, tried, Some(format!("{id} is held")))
            .with(Remedy::Accept(record.held_plan().map(|held| held.id.clone()))),
        (_, Some(_)) => Finding::new(WaveState::Failed, tried, Some(format!("{id} failed"))).with(Remedy::FixAndRetry),
        (wait @ Wait::Unhealthy(_), _) => {
            Finding { remedy: None, ..Finding::of_wait(WaveState::Waiting, oldest, wait) }
        }
        (Wait::HealthCheck(..), _) => Finding::of_wait(WaveState::Due, oldest, wait?),
        (wait @ Wait::Soaking { .. }, _) => Finding::of_wait(WaveState::Soaking, oldest, wait),
        (Wait::Excluded, _) => return None,
        (wait @ (Wait::Frozen(..) | Wait::Manual | Wait::Ended(_)), _) => {
            Finding { reason: Some(format!("{id}: {wait}")), ..Finding::of_wait(WaveState::Waiting, oldest, wait) }
        }
        (wait, _) => Finding::of_wait(WaveState::Waiting, oldest, wait),
    })
}

/// A wave bakes, or is unhealthy, only for the sake of units that wait for it.
fn as_later_waves_see_it<'a>(
    wave: &'a Wave,
    ledger: &'a Ledger,
    decisions: &'a Decisions,
    due: &'a Selection,
) -> impl Iterator<Item = Finding> {
    decisions.waits.iter().filter(|(id, _)| due.contains_key(id)).filter_map(move |(id, wait)| {
        let state = match wait {
            Wait::Baking { wave: name, .. } if *name == wave.name => WaveState::Baking,
            Wait::Unhealthy(name) if *name == wave.name => WaveState::Failed,
            _ => return None,
        };
        Some(Finding::of_wait(state, oldest_pending(ledger.get(id)?), wait))
    })
}
