//! All that can happen to the ledger. An event is plain data, and holds no rule about what may happen.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    ApplyResult, Attempt, Command, EditRef, Ending, GateApproval, HealthCheck, JobsEnd, Ledger,
    LedgerContents, NewChanges, PastApply, Reservation, SeenCommit, UnitRequest, Verdict,
};
use crate::{
    model::{
        digest::Digest,
        id::{CommitId, CommitNumber, HeldId, PullNumber, ReservationId, UnitId},
        outcome::Status,
        secret::{Scrub, Scrubber},
        state::StateRecord,
        time::Moment,
    },
    plan::review::ReviewedChange,
    repo::{config::freeze::Freeze, fleet::wave_places::WavePlace},
    rollout::{
        applied::Applied,
        ledger::{Notice, Situation},
        result::{HeldPlan, UnitResult},
        reviews::Merge,
    },
};

#[derive(Clone)]
#[expect(
    clippy::large_enum_variant,
    reason = "the large variant, `Unit`, is the most common one"
)]
pub enum Event {
    /// The commit becomes the head. `follows_head` says whether the old head is among its first parents.
    CommitSeen {
        seen: Box<SeenCommit>,
        follows_head: bool,
    },
    /// The digest of the head's fleetrun.yaml.
    ConfigSeen(Digest),
    /// What a commit does to these units, in place of all that the ledger had of that commit for them.
    UnitsChanged(CommitNumber, Vec<NewChanges>),
    /// The second unit goes on with what the first has run and has yet to get.
    Renamed(UnitId, UnitId),
    /// What the head no longer says of a unit that it has removed.
    Removed {
        unit: UnitId,
        wave: String,
        stood_on: BTreeSet<UnitId>,
    },
    /// The freeze that was deleted along with a removed unit.
    FreezeDeleted(UnitId, Freeze),
    /// An edit of `waves` has moved the unit from this place, past a bake, an approval or a freeze.
    LeftPlace(UnitId, WavePlace),
    GuardsRestored(UnitId),
    /// What the pull request behind a commit showed.
    Reviewed(CommitId, Arc<Merge>),
    Unreviewed(CommitId, Option<PullNumber>),
    /// The commit's title, and the pull request that is said to be behind it.
    Titled(CommitId, String, Option<PullNumber>),
    /// The commit was pushed by this login.
    Pushed(CommitId, String),

    /// This input from outside git differs from the one that the unit was applied with.
    InputChanged(UnitId, String),
    /// A person has asked for these units to be applied, although no commit has changed them.
    Requested(Vec<UnitId>),
    /// The person no longer asks for these units to be applied.
    Withdrawn(Vec<UnitId>),
    /// A person has accepted the held plans with this id.
    Accepted(HeldId),
    /// These units are to lose this commit, and to keep their later ones.
    TakenOff(CommitNumber, Vec<UnitId>),
    /// These units are due for a cause that no commit brought, such as an apply that did not finish.
    BecameDue(Vec<UnitId>),
    /// These units need no apply for the commits that they have yet to get.
    Settled(Vec<UnitId>),
    /// What a wave has shown of an edit.
    Judged(EditRef, String, Verdict),
    Pruned(Pruning),
    /// The unit is taken to have been applied so, from another checkout.
    PresumedApplied(UnitId, Box<Applied>),
    Forgotten(Vec<UnitId>),
    /// A GitHub variable was given the value with this digest.
    Published(UnitId, String, Digest),

    /// The reservation takes the place of the wave's last reservation.
    Reserved(String, Reservation),
    Approved(String, GateApproval),
    /// No job of the reservation may start from now on. It stays open until it is known whether one has.
    Cancelled(ReservationId),
    /// The reservation is over, and all that it did is recorded.
    Released(ReservationId),
    JobsEnded(String, JobsEnd),
    /// A person has started a run, so the waves that were stopped may be tried again.
    Retried,
    Unit(UnitId, UnitEvent, Attempt),
    /// The ledger gives the check its number.
    HealthChecked(String, HealthCheck),
    /// With the units that it promotes.
    Command(Command, Vec<UnitId>),
    /// How things stand now, and the notices that are due for that.
    Noticed(BTreeSet<Situation>, Vec<Notice>),
    Delivered(Vec<Notice>),
    /// The copy that was written while origin was out of reach takes the ledger's place.
    CopyAdopted(Box<Ledger>),
}

/// What a worker reports about one unit.
#[derive(Clone)]
pub enum UnitEvent {
    /// The unit's state may change from now on. This has the commit whose config is applied, if there is one.
    Started(Option<CommitId>),
    /// The same for a command of `exec`.
    ExecStarted(Option<CommitId>),
    /// The apply that has started has changes to make.
    ChangesBegun,
    /// The start that was recorded turned out to change nothing.
    NotStarted,
    /// `exec` has changed the state, or may have.
    ChangedByExec,
    StateSeen(StateRecord),
    /// The unit's last apply, with the outputs that its state has now.
    OutputsRead(Applied),
    Ended(UnitEnd),
}

/// As much of a unit's result as the ledger needs.
#[derive(Clone)]
pub struct UnitEnd {
    pub ending: Ending,
    /// Whether a plan with changes was applied.
    pub has_changed: bool,
    pub has_failed_verify: bool,
    pub applied: Option<Applied>,
    pub held_plan: Option<HeldPlan>,
    /// Set if an apply under review began: what taking it back may do.
    pub undo: Option<Vec<ReviewedChange>>,
}

/// What no decision will ask about again.
#[derive(Clone, Default)]
pub struct Pruning {
    pub changes: Vec<(UnitId, Vec<CommitNumber>)>,
    pub requests: Vec<UnitId>,
    pub commits: BTreeSet<CommitNumber>,
    /// The commits that stay, and whose reviews and approvals no unit needs any more.
    pub reviews: BTreeSet<CommitNumber>,
}

impl UnitEnd {
    /// `None` for a unit whose turn did not come.
    pub fn of(result: &UnitResult) -> Option<Self> {
        Some(Self {
            ending: Ending::of(result)?,
            has_changed: matches!(result.outcome.status, Status::Applied | Status::Destroyed),
            has_failed_verify: result.has_failed_verify,
            applied: result.applied.clone(),
            held_plan: None,
            undo: result.undo.clone(),
        })
    }
}

impl UnitEvent {
    fn applied(&mut self) -> Option<&mut Applied> {
        match self {
            Self::OutputsRead(applied) => Some(applied),
            Self::Ended(end) => end.applied.as_mut(),
            _ => None,
        }
    }

    /// For the branch, which anyone who can read the repository can read.
    pub fn drop_consumed_values(&mut self) {
        if let Some(applied) = self.applied() {
            applied.consumed_values.clear();
        }
    }
}

impl Scrub for UnitEvent {
    fn scrub(&mut self, scrubber: &Scrubber) {
        if let Some(applied) = self.applied() {
            applied.scrub(scrubber);
        }
    }
}

impl LedgerContents {
    pub(super) fn record(&mut self, event: &Event, now: Moment) {
        match event {
            Event::CommitSeen { seen, follows_head } => self.push_commit(seen, *follows_head),
            Event::ConfigSeen(digest) => {
                if let Some(head) = self.commits.last_mut() {
                    head.config = Some(*digest);
                }
            }
            Event::UnitsChanged(number, changes) => self.note_changes(*number, changes),
            Event::Renamed(old, new) => {
                let head = self.head_number();
                let mut old_record = self.units.remove(old).unwrap_or_default();
                self.units
                    .entry(new.clone())
                    .or_default()
                    .take_history_from(&mut old_record, head);
                self.units.insert(old.clone(), old_record);
            }
            Event::Removed {
                unit,
                wave,
                stood_on,
            } => self.change(unit, |record| {
                record.last_wave = Some(wave.clone());
                record.stood_on.clone_from(stood_on);
            }),
            Event::FreezeDeleted(id, freeze) => {
                self.change(id, |record| record.last_freeze = Some(freeze.clone()))
            }
            Event::LeftPlace(id, place) => self.change(id, |record| {
                record.left_place.get_or_insert_with(|| place.clone());
            }),
            Event::GuardsRestored(id) => self.change(id, |record| record.left_place = None),
            Event::Reviewed(commit, merge) => {
                self.unreviewed.remove(commit);
                self.merges.insert(commit.clone(), merge.clone());
            }
            Event::Unreviewed(commit, pull) => {
                self.unreviewed.insert(commit.clone(), *pull);
            }
            Event::Titled(commit, title, pull) => {
                for seen in self
                    .commits
                    .iter_mut()
                    .filter(|seen| seen.commit.as_ref() == Some(commit))
                {
                    seen.title.clone_from(title);
                    seen.named_pull = *pull;
                }
            }
            Event::Pushed(commit, login) => {
                for seen in self
                    .commits
                    .iter_mut()
                    .filter(|seen| seen.commit.as_ref() == Some(commit))
                {
                    seen.pushed_by = Some(login.clone());
                }
            }

            Event::InputChanged(id, name) => {
                self.change(id, |record| record.changed_input = Some(name.clone()))
            }
            Event::Requested(units) => {
                self.last_number = self.next_number();
                self.request(units, true);
            }
            Event::Withdrawn(units) => {
                for id in units {
                    self.change(id, |record| {
                        if !record.has_the_request_of_a_pick() {
                            record.request.take_if(|request| !request.is_done());
                        }
                    });
                }
            }
            Event::Accepted(id) => self.accept(id),
            Event::TakenOff(commit, units) => {
                self.last_number = self.next_number();
                let number = self.last_number;
                for id in units {
                    self.change(id, |record| record.take_off(*commit, number));
                }
            }
            Event::BecameDue(units) => self.request(units, false),
            Event::Settled(units) => {
                for id in units {
                    self.settle(id);
                }
            }
            Event::Judged(edit, wave, verdict) => self.note_verdict(*edit, wave, verdict),
            Event::Pruned(pruning) => self.prune(pruning),
            Event::PresumedApplied(id, applied) => {
                self.units.entry(id.clone()).or_default().applied = Some(Applied::clone(applied));
            }
            Event::Forgotten(units) => {
                for id in units {
                    self.units.remove(id);
                }
            }
            Event::Published(id, name, digest) => self.change(id, |record| {
                record.published.insert(name.clone(), *digest);
            }),

            Event::Reserved(wave, reservation) => {
                self.last_number = self.last_number.max(reservation.id);
                self.reservations.insert(wave.clone(), reservation.clone());
            }
            Event::Approved(wave, approval) => {
                if let Some(reservation) = self.reservations.get_mut(wave) {
                    reservation.awaits = None;
                }
                self.approvals.insert(wave.clone(), approval.clone());
            }
            Event::Cancelled(id) => {
                self.change_reservation(*id, |reservation| reservation.is_cancelled = true)
            }
            Event::Released(id) => {
                self.change_reservation(*id, |reservation| reservation.units.clear())
            }
            Event::JobsEnded(wave, how) => self.note_jobs_end(wave, *how),
            Event::Retried => self.stops.clear(),
            Event::Unit(id, event, attempt) => self.note_unit(id, event, *attempt, now),
            Event::HealthChecked(wave, check) => {
                self.last_number = self.next_number();
                let mut check = check.clone();
                check.result.number = self.last_number;
                self.health.insert(wave.clone(), check);
            }
            Event::Command(command, units) => self.note_command(command, units),
            Event::Noticed(situations, notices) => self.note_situations(situations, notices),
            Event::Delivered(notices) => self.outbox.retain(|notice| !notices.contains(notice)),
            Event::CopyAdopted(copy) => self.clone_from(copy),
        }
    }

    fn change(&mut self, id: &UnitId, change: impl FnOnce(&mut super::Record)) {
        if let Some(record) = self.units.get_mut(id) {
            change(record);
        }
    }

    fn request(&mut self, units: &[UnitId], is_by_hand: bool) {
        for id in units {
            let request = UnitRequest {
                number: self.last_number,
                is_by_hand,
                is_promoted: false,
                last_apply: None,
            };
            self.units.entry(id.clone()).or_default().request = Some(request);
        }
    }

    /// What is accepted for one unit of a request by hand is accepted for the others, with their own values. An
    /// approval that was given before that has not seen it.
    fn accept(&mut self, id: &HeldId) {
        for record in self.units.values() {
            if let Some(held) = record.held_plan().filter(|held| held.id == *id)
                && let Some(number) = record.request_by_hand()
                && record.fingerprint() == Some(held.fingerprint)
            {
                let accepted = self.accepted.entry(number).or_default();
                for change in held
                    .changes
                    .iter()
                    .filter_map(ReviewedChange::with_any_values)
                {
                    if !accepted.contains(&change) {
                        accepted.push(change);
                    }
                }
                self.approvals
                    .retain(|_, approval| approval.only_for != Some(number));
            }
        }
    }

    fn note_unit(&mut self, id: &UnitId, event: &UnitEvent, attempt: Attempt, now: Moment) {
        self.last_number = self.last_number.max(attempt.reservation);
        let wave = self
            .reservations
            .iter()
            .find(|(_, reservation)| reservation.id == attempt.reservation);
        let last_check = wave
            .and_then(|(wave, _)| self.health.get(wave))
            .map(|check| check.result);
        let apply = PastApply {
            attempt,
            began_at: now,
            ended_at: now,
            result: ApplyResult::Begun,
            has_new_inputs: false,
            // A job's events may be recorded after a check that came later.
            check_before: last_check.filter(|check| check.number < attempt.reservation),
        };
        let mut record = self.units.remove(id).unwrap_or_default();
        if matches!(event, UnitEvent::Ended(end) if end.ending == Ending::Done) {
            let was_sick = apply.check_before.is_some_and(|check| !check.has_passed);
            record.note_previous_values(self, attempt.commit, was_sick);
        }
        record.note(event, apply);
        if !record.is_unused() {
            self.units.insert(id.clone(), record);
        }
    }

    fn settle(&mut self, id: &UnitId) {
        let Some(mut record) = self.units.remove(id) else {
            return;
        };
        record.note_previous_values(self, self.head_number(), false);
        record.settle();
        if !record.is_unused() {
            self.units.insert(id.clone(), record);
        }
    }

    fn prune(&mut self, pruning: &Pruning) {
        for (id, commits) in &pruning.changes {
            self.change(id, |record| record.drop_changes(commits));
        }
        for id in &pruning.requests {
            self.change(id, |record| record.request = None);
        }
        self.units.retain(|_, record| !record.is_unused());
        self.accepted.retain(|number, _| {
            self.units
                .values()
                .any(|record| record.request_by_hand() == Some(*number))
        });
        self.commits
            .retain(|seen| !pruning.commits.contains(&seen.number));
        let mut reviewed = BTreeSet::new();
        for seen in &mut self.commits {
            if pruning.reviews.contains(&seen.number) {
                seen.skipped.clear();
            } else {
                reviewed.extend(seen.ids().cloned());
            }
        }
        self.merges.retain(|commit, _| reviewed.contains(commit));
        self.unreviewed
            .retain(|commit, _| reviewed.contains(commit));
        self.approvals.retain(|_, approval| {
            approval.commits.retain(|number| {
                !pruning.commits.contains(number) && !pruning.reviews.contains(number)
            });
            !approval.commits.is_empty()
        });
    }
}
