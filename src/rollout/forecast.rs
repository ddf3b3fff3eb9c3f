//! When each wave will have each change, if all goes well and approvals are prompt. This runs `run::next` forwards on a
//! copy of the ledger, so it has no rule of its own.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    model::{
        digest::Digest,
        id::{ReservationId, UnitId},
        time::Moment,
    },
    repo::{affected::SelectedAs, fleet::Fleet},
    rollout::{
        applied::Applied,
        changes::{self, Cause, ChangeProgress},
        ledger::{Attempt, CheckResult, Ending, Event, HealthCheck, Ledger, UnitEnd, UnitEvent},
        reconcile::ReadyUnits,
        run::{self, Action, Applier, Run},
    },
};

/// Each step costs a decision on the whole fleet. What takes more steps gets no date.
const MAX_STEPS: usize = 600;

pub struct Forecast<'a> {
    head: &'a Fleet,
    ledger: Ledger,
    now: Moment,
    /// When each unit gets what it lacks now.
    arrivals: BTreeMap<Cause, BTreeMap<UnitId, Moment>>,
}

impl<'a> Forecast<'a> {
    /// What has failed or is held stays so, and so does a pause.
    pub fn of(head: &'a Fleet, ledger: &Ledger, now: Moment) -> Self {
        let mut forecast = Self {
            head,
            ledger: ledger.clone(),
            now,
            arrivals: BTreeMap::new(),
        };
        for (_, reservation) in ledger.open_reservations() {
            forecast.record(&[Event::Released(reservation.id)]);
        }
        let mut applier = Applier::for_a_forecast(&forecast.ledger);
        for _ in 0..MAX_STEPS {
            match run::next(head, &forecast.ledger, Run::Applier(&applier), forecast.now) {
                Action::Record(_, events) => forecast.record(&events),
                Action::Reserve(_, events, reserved) => {
                    forecast.record(&events);
                    applier.note_reserved(reserved);
                }
                Action::Apply(attempt, ready) => {
                    forecast.apply(attempt, &ready);
                    applier.note_applied(attempt, ready);
                }
                Action::CheckHealth(wave) => forecast.check_health(wave),
                Action::Finish(finish) => {
                    let ends = finish
                        .decisions
                        .waits
                        .values()
                        .filter_map(|reason| reason.until());
                    let Some(until) = ends.filter(|until| *until >= forecast.now).min() else {
                        break;
                    };
                    forecast.now = Moment(until.0.saturating_add(1));
                    applier = Applier::for_a_forecast(&forecast.ledger);
                }
                _ => break,
            }
        }
        forecast
    }

    /// Fills in when each wave is expected to have the change.
    pub fn date(&self, change: &mut ChangeProgress) {
        for wave in &mut change.waves {
            if !wave.lacking.is_empty() && !change.is_aborted {
                let arrival = |id| {
                    change
                        .causes
                        .iter()
                        .filter_map(|cause| self.arrivals.get(cause)?.get(id).copied())
                        .max()
                };
                let all: Option<Vec<Moment>> = wave.lacking.iter().map(arrival).collect();
                wave.expected = all.and_then(|all| all.into_iter().max());
            }
        }
    }

    /// The unit of `units` that gets `cause` first.
    pub fn first_to_get<'u>(
        &self,
        cause: Cause,
        units: impl Iterator<Item = &'u UnitId>,
    ) -> Option<&'u UnitId> {
        let arrivals = self.arrivals.get(&cause)?;
        let (_, first) = units.filter_map(|id| Some((arrivals.get(id)?, id))).min()?;
        Some(first)
    }

    /// A unit may also come to have a change without an apply, as when main goes back to what it runs.
    fn record(&mut self, events: &[Event]) {
        for event in events {
            let ids = match event {
                Event::Settled(ids) => ids.as_slice(),
                Event::Unit(id, ..) => std::slice::from_ref(id),
                _ => &[],
            };
            let lacked_before: Vec<_> = ids.iter().map(|id| self.lacked_by(id)).collect();
            self.ledger.record(event, self.now);
            for (id, before) in ids.iter().zip(lacked_before) {
                let after = self.lacked_by(id);
                for cause in before
                    .into_iter()
                    .filter(|cause| after.binary_search(cause).is_err())
                {
                    self.arrivals
                        .entry(cause)
                        .or_default()
                        .insert(id.clone(), self.now);
                }
            }
        }
    }

    /// In order.
    fn lacked_by(&self, id: &UnitId) -> Vec<Cause> {
        let Some(record) = self.ledger.get(id) else {
            return Vec::new();
        };
        let changes = record
            .pending()
            .iter()
            .filter(|change| changes::is_lacked(record, change));
        changes
            .map(|change| Cause::Commit(change.commit))
            .chain(record.request_by_hand().map(Cause::Request))
            .collect()
    }

    /// A batch takes as long as its slowest unit took last time.
    fn apply(&mut self, attempt: Attempt, ready: &ReadyUnits) {
        let last_applies = ready.units.keys().filter_map(|id| self.ledger.applied(id));
        let seconds = last_applies
            .map(|applied| applied.seconds)
            .max()
            .unwrap_or_default();
        self.now = self.now.plus(Duration::from_secs(seconds.max(1)));
        for (id, selected) in &ready.units {
            let ending = if ready.limits.only_if_empty.contains(id) {
                Ending::HasChanges
            } else if selected.change == SelectedAs::Downstream {
                Ending::Skipped
            } else {
                Ending::Done
            };
            let end = UnitEnd {
                ending,
                has_changed: true,
                has_failed_verify: false,
                applied: self.applied(id, ready),
                held_plan: None,
                undo: None,
            };
            self.record(&[Event::Unit(id.clone(), UnitEvent::Ended(end), attempt)]);
        }
    }

    /// No output changes. `None` for a unit that is destroyed.
    fn applied(&self, id: &UnitId, ready: &ReadyUnits) -> Option<Applied> {
        let at_head = self.head.units.get(id)?.fingerprint;
        let record = self.ledger.get(id)?;
        let brought = record
            .pending()
            .iter()
            .rfind(|change| change.commit <= ready.commit);
        let fingerprint = if !ready.picks.is_empty() || !record.rollback_of.is_empty() {
            Digest::of("no commit of main")
        } else if ready.commit == self.ledger.head_number() {
            at_head
        } else {
            brought
                .and_then(|change| change.fingerprint)
                .or(record.fingerprint())
                .unwrap_or_default()
        };
        let last = record.applied.clone().unwrap_or_default();
        Some(Applied {
            fingerprint,
            at: self.now,
            seconds: last.seconds,
            output_hashes: last.output_hashes,
            ..Applied::default()
        })
    }

    /// A wave that is sick stays so.
    fn check_health(&mut self, position: usize) {
        let wave = &self.head.config.waves[position].name;
        let has_passed = self
            .ledger
            .health
            .get(wave)
            .is_none_or(|last| last.result.has_passed);
        let result = CheckResult {
            number: ReservationId::default(),
            at: self.now,
            has_passed,
        };
        self.record(&[Event::HealthChecked(
            wave.clone(),
            HealthCheck {
                result,
                output: None,
            },
        )]);
    }
}
