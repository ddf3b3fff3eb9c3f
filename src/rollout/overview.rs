//! Where each wave stands, for `fleetrun rollout`.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{
    ledger::{Holder, Ledger, Record, Reservation, due},
    reconcile::{self, Decisions},
};
use crate::{
    model::{
        id::{CommitId, CommitNumber, HeldId, UnitId},
        reason::Reason,
        secret::{Scrub, Scrubber},
        time::Moment,
    },
    repo::{
        affected::{SelectedAs, Selection},
        config::Wave,
        fleet::Fleet,
    },
    rollout::changes,
};

/// Where more than one is true of a wave, the first is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum WaveState {
    Paused,
    Failed,
    Held,
    Running,
    Due,
    Aborted,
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
    pub reason: Option<WaveReason>,
    /// The units that already have a change which others have yet to get.
    pub done: usize,
    pub due: usize,
    pub remedies: Vec<Remedy>,
}

pub struct WaveReason {
    pub reason: Reason,
    /// Set if the reason is about this one unit.
    pub unit: Option<UnitId>,
    /// What a health check that failed has printed.
    pub output: Option<String>,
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
    /// Without an id, the held unit needs consent or a mended state.
    Accept(Option<HeldId>),
    FixAndRetry,
    Retry,
    Promote,
    /// With what to type for the aborted change.
    EndAbort(String),
}

/// One thing that is true of a wave.
struct Finding {
    state: WaveState,
    commit: CommitNumber,
    reason: Option<WaveReason>,
    remedy: Option<Remedy>,
}

impl WaveState {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl WaveRow {
    pub fn until(&self) -> Option<Moment> {
        self.reason.as_ref()?.reason.until()
    }
}

impl Scrub for WaveRow {
    fn scrub(&mut self, scrubber: &Scrubber) {
        if let Some(WaveReason { reason, output, .. }) = &mut self.reason {
            reason.scrub(scrubber);
            if let Some(output) = output {
                output.scrub(scrubber);
            }
        }
    }
}

impl Finding {
    fn plain(state: WaveState, commit: CommitNumber) -> Self {
        Self {
            state,
            commit,
            reason: None,
            remedy: None,
        }
    }

    fn new(state: WaveState, commit: CommitNumber, reason: Reason) -> Self {
        let remedy = match &reason {
            Reason::Paused { wave, .. } => Some(Remedy::Resume(wave.clone())),
            Reason::Aborted { change, .. } => change.argument().map(Remedy::EndAbort),
            Reason::Declined(_) | Reason::JobsLost(_) => Some(Remedy::Retry),
            Reason::Unhealthy(_) | Reason::LastAttemptFailed if state == WaveState::Failed => {
                Some(Remedy::FixAndRetry)
            }
            Reason::Baking(..)
            | Reason::Soaking(..)
            | Reason::KeepsValue(..)
            | Reason::WindowClosed { .. }
                if state != WaveState::Baking =>
            {
                Some(Remedy::Promote)
            }
            _ => None,
        };
        Self {
            state,
            commit,
            reason: Some(WaveReason {
                reason,
                unit: None,
                output: None,
            }),
            remedy,
        }
    }

    fn about(mut self, id: &UnitId) -> Self {
        if let Some(reason) = &mut self.reason {
            reason.unit = Some(id.clone());
        }
        self
    }

    fn with(self, remedy: Remedy) -> Self {
        Self {
            remedy: Some(remedy),
            ..self
        }
    }

    /// A wait that a person can end says most, and then one that ends by itself.
    fn rank(&self) -> impl Ord + use<> {
        let until = self
            .reason
            .as_ref()
            .and_then(|reason| reason.reason.until());
        (
            self.state,
            self.remedy
                .as_ref()
                .is_none_or(|remedy| *remedy == Remedy::Promote),
            until.is_none(),
            until,
        )
    }
}

pub fn rows(head: &Fleet, ledger: &Ledger, decisions: &Decisions) -> Vec<WaveRow> {
    rows_about(head, ledger, decisions, None)
}

/// With `commits`, only the units that those commits change count.
pub fn rows_about(
    head: &Fleet,
    ledger: &Ledger,
    decisions: &Decisions,
    commits: Option<&BTreeSet<CommitNumber>>,
) -> Vec<WaveRow> {
    let is_asked_about =
        |commit: &CommitNumber| commits.is_none_or(|commits| commits.contains(commit));
    let pending_of = |id: &UnitId| ledger.get(id).map_or(&[][..], Record::pending);
    let is_concerned = |id: &UnitId| {
        commits.is_none()
            || pending_of(id)
                .iter()
                .any(|change| is_asked_about(&change.commit) && !change.is_had_alone())
    };
    let mut due = due::units(head, ledger, |_| true);
    due.retain(|id, selected| selected.change != SelectedAs::Downstream && is_concerned(id));
    let wave_of = |id: &UnitId| due::wave_of(head, head.units.get(id), ledger.get(id));
    let due_by_wave = due.keys().into_group_map_by(|id| wave_of(id));
    let under_way: BTreeSet<CommitNumber> = due
        .keys()
        .flat_map(pending_of)
        .map(|change| change.commit)
        .filter(is_asked_about)
        .collect();
    let done = ledger
        .units
        .iter()
        .filter(|(id, record)| !due.contains_key(id) && has_got_any(record, &under_way));
    let done_by_wave = done.counts_by(|(id, _)| wave_of(id));

    let mut rows = Vec::new();
    for (position, wave) in head.config.waves.iter().enumerate() {
        let units = due_by_wave.get(&position).map_or(&[][..], Vec::as_slice);
        let mut findings = Vec::new();
        if let Some(pause) = reconcile::pause(&head.config, ledger, wave)
            && (commits.is_none() || !units.is_empty())
        {
            findings.push(Finding::new(WaveState::Paused, CommitNumber::NONE, pause));
        }
        let has_it = |(id, record): (&UnitId, &Record)| {
            wave_of(id) == position
                && record
                    .changes
                    .iter()
                    .any(|change| is_asked_about(&change.commit))
        };
        if commits.is_none() || ledger.units.iter().any(has_it) {
            findings.extend(of_health(wave, ledger));
        }
        let reservation = ledger.reservations.get(&wave.name);
        for id in units {
            if let Some(record) = ledger.get(id)
                && let Some(reason) = decisions.waits.get(id)
            {
                findings.extend(of_unit(id, record, reason, reservation));
            }
        }
        for ready in decisions.all_ready() {
            if ready.wave == position && ready.units.keys().any(is_concerned) {
                findings.push(Finding::plain(WaveState::Due, ready.commit));
            }
        }
        if commits.is_none() || done_by_wave.contains_key(&position) {
            findings.extend(of_bake(wave, ledger, decisions, &due));
        }
        let remedies = findings
            .iter()
            .filter_map(|finding| finding.remedy.clone())
            .sorted()
            .dedup()
            .collect();
        let shown = findings.into_iter().min_by_key(Finding::rank);
        let Finding {
            state,
            commit,
            reason,
            ..
        } = shown.unwrap_or(Finding::plain(WaveState::Current, ledger.head_number()));
        rows.push(WaveRow {
            name: wave.name.clone(),
            state,
            commit: ledger.known_as(commit).and_then(|seen| seen.commit.clone()),
            reason,
            done: done_by_wave.get(&position).copied().unwrap_or(0),
            due: units.len(),
            remedies,
        });
    }
    rows
}

/// A commit that could reach the unit only through outputs counts if the outputs have changed.
fn has_got_any(record: &Record, commits: &BTreeSet<CommitNumber>) -> bool {
    let mut got = record
        .changes
        .iter()
        .filter(|change| !changes::is_lacked(record, change) && commits.contains(&change.commit));
    got.any(|change| {
        let apply = record
            .applies
            .iter()
            .find(|apply| change.commit <= apply.attempt.commit && apply.result.is_success());
        change.is_direct || apply.is_some_and(|apply| apply.has_new_inputs)
    })
}

fn oldest_pending(record: &Record) -> CommitNumber {
    let pending = record.pending();
    pending
        .iter()
        .find(|change| change.is_direct)
        .or(pending.first())
        .map_or(CommitNumber::NONE, |change| change.commit)
}

fn of_health(wave: &Wave, ledger: &Ledger) -> Option<Finding> {
    let check = ledger.health.get(&wave.name)?;
    if wave.health.is_none() || check.result.has_passed {
        return None;
    }
    let mut finding = Finding::new(
        WaveState::Failed,
        ledger.head_number(),
        Reason::Unhealthy(wave.name.clone()),
    );
    finding.reason.as_mut()?.output.clone_from(&check.output);
    Some(finding)
}

fn of_unit(
    id: &UnitId,
    record: &Record,
    reason: &Reason,
    reservation: Option<&Reservation>,
) -> Option<Finding> {
    let oldest = oldest_pending(record);
    let tried = record
        .last_end
        .map_or(CommitNumber::NONE, |end| end.attempt.commit);
    let finding = |state| Finding::new(state, oldest, reason.clone());
    Some(match (reason, &record.failure) {
        (Reason::Reserved, _) => of_reservation(id, reservation?),
        (_, Some(failure)) if failure.is_held => {
            let remedy = Remedy::Accept(record.held_plan().map(|held| held.id.clone()));
            Finding::new(WaveState::Held, tried, Reason::LastPlanHeld)
                .about(id)
                .with(remedy)
        }
        (_, Some(_)) => Finding::new(WaveState::Failed, tried, Reason::LastAttemptFailed).about(id),
        (Reason::AwaitsHealth(_), _) => finding(WaveState::Due),
        (Reason::Soaking(..), _) => finding(WaveState::Soaking),
        (Reason::Aborted { .. }, _) => finding(WaveState::Aborted),
        (Reason::Excluded, _) => return None,
        (
            Reason::Frozen { .. } | Reason::Manual | Reason::HasBlanks | Reason::LastPlanDeferred,
            _,
        ) => finding(WaveState::Waiting).about(id),
        _ => finding(WaveState::Waiting),
    })
}

fn of_reservation(id: &UnitId, reservation: &Reservation) -> Finding {
    let commit = reservation.units.get(id).copied().unwrap_or_default();
    match (&reservation.awaits, &reservation.holder) {
        // Only a `gate` tells the ledger when it has been passed, so the reason must be true both before and after.
        (Some(environment), _) => {
            let remedy = Remedy::Approve {
                environment: environment.clone(),
                run: reservation.run(),
            };
            Finding::new(
                WaveState::Waiting,
                commit,
                Reason::AwaitsApproval(environment.clone()),
            )
            .with(remedy)
        }
        (None, Holder::Laptop(by, _)) => {
            Finding::new(WaveState::Running, commit, Reason::ReservedBy(by.clone()))
        }
        (None, _) => Finding::plain(WaveState::Running, commit),
    }
}

/// A wave bakes only for the sake of units that wait for it.
fn of_bake(
    wave: &Wave,
    ledger: &Ledger,
    decisions: &Decisions,
    due: &Selection,
) -> Option<Finding> {
    let bakes = |(id, reason): &(&UnitId, &Reason)| {
        matches!(reason, Reason::Baking(evidence, _) if evidence.wave == wave.name)
            && due.contains_key(id)
    };
    let (id, reason) = decisions
        .waits
        .iter()
        .filter(bakes)
        .min_by_key(|(_, reason)| reason.until())?;
    Some(Finding::new(
        WaveState::Baking,
        oldest_pending(ledger.get(id)?),
        reason.clone(),
    ))
}
