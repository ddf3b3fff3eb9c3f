//! What the ledger keeps about each wave as a whole.

use std::collections::{BTreeMap, BTreeSet};

use super::{Attempt, Event, LedgerContents, UnitEvent};
use crate::model::{
    id::{CommitNumber, ReservationId, UnitId},
    time::Moment,
};

/// An open reservation is the wave's lock. It does not say that any unit has started.
#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    pub id: ReservationId,
    /// Each with the newest commit that it may be given. Empty once the reservation is over.
    pub units: BTreeMap<UnitId, CommitNumber>,
    pub holder: Holder,
    /// The environment whose reviewers its jobs wait for, or have waited for.
    pub awaits: Option<String>,
    pub is_cancelled: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Holder {
    /// The process that holds the checkout's store.
    Process,
    /// Who applies on the branch from their own machine. Nobody can ask whether that apply is still running, so this
    /// also has the time by which it will have been interrupted.
    Laptop(String, Moment),
    /// Jobs in Actions, with their run if it sees to all else that is due. They report only when they are done.
    Jobs(Option<u64>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct HealthCheck {
    pub result: CheckResult,
    /// The end of what a check that failed has printed.
    pub output: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CheckResult {
    /// Checks are numbered along with reservations, which tells which applies came before one.
    pub number: ReservationId,
    /// When the check began.
    pub at: Moment,
    pub has_passed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GateApproval {
    /// The commits that the approval covers. `CommitNumber::NONE` stands for work that no commit brought.
    pub commits: BTreeSet<CommitNumber>,
    pub by: Option<String>,
    /// If the approval was for named units or for consent, the first number of that request, which is all that it covers.
    pub only_for: Option<ReservationId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobsEnd {
    Reported,
    /// A person rejected or cancelled the jobs.
    Declined,
    /// A job began, and left no result.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    Declined,
    /// This alone stops nothing.
    LostOnce,
    LostTwice,
}

impl Reservation {
    pub fn is_open(&self) -> bool {
        !self.units.is_empty()
    }

    pub fn run(&self) -> Option<u64> {
        if let Holder::Jobs(run) = self.holder {
            run
        } else {
            None
        }
    }
}

impl LedgerContents {
    /// Each with its wave's name.
    pub fn open_reservations(&self) -> impl Iterator<Item = (&str, &Reservation)> {
        let open = self
            .reservations
            .iter()
            .filter(|(_, reservation)| reservation.is_open());
        open.map(|(wave, reservation)| (wave.as_str(), reservation))
    }

    pub fn reservation_of(&self, id: &UnitId) -> Option<&Reservation> {
        self.reservations
            .values()
            .find(|reservation| reservation.units.contains_key(id))
    }

    /// Ends a reservation whose holder will not report. Jobs may have begun any of their units.
    pub fn abandoning(&self, reservation: &Reservation) -> Vec<Event> {
        let mut events = Vec::new();
        if matches!(reservation.holder, Holder::Jobs(_)) {
            events.extend(
                reservation
                    .units
                    .keys()
                    .map(|id| self.may_have_started(reservation, id)),
            );
        }
        events.push(Event::Released(reservation.id));
        events
    }

    /// For a unit of a job that has left no result.
    pub fn may_have_started(&self, reservation: &Reservation, id: &UnitId) -> Event {
        let commit = reservation.units.get(id).copied().unwrap_or_default();
        let is_removed = self.get(id).is_some_and(|record| record.wanted().is_none());
        let config = if is_removed {
            None
        } else {
            self.commit_id(commit)
        };
        Event::Unit(
            id.clone(),
            UnitEvent::Started(config),
            Attempt {
                reservation: reservation.id,
                commit,
            },
        )
    }

    pub(super) fn change_reservation(
        &mut self,
        id: ReservationId,
        change: impl FnOnce(&mut Reservation),
    ) {
        if let Some(reservation) = self
            .reservations
            .values_mut()
            .find(|reservation| reservation.id == id)
        {
            change(reservation);
        }
    }

    pub(super) fn note_jobs_end(&mut self, wave: &str, how: JobsEnd) {
        let stop = match (how, self.stops.remove(wave)) {
            // A run for named units passes a stop, and does not lift it for the others.
            (JobsEnd::Reported, before) => before.filter(|before| *before != StopReason::LostOnce),
            (JobsEnd::Declined, _) => Some(StopReason::Declined),
            (JobsEnd::Lost, None) => Some(StopReason::LostOnce),
            (JobsEnd::Lost, Some(_)) => Some(StopReason::LostTwice),
        };
        if let Some(stop) = stop {
            self.stops.insert(wave.to_owned(), stop);
        }
    }
}
