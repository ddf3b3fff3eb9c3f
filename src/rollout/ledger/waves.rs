//! What the ledger keeps about each wave as a whole.

use std::collections::BTreeSet;

use super::Ledger;
use crate::model::{
    id::{CommitNumber, ReservationId, UnitId},
    time::Moment,
};

/// While it stands, it is the wave's lock: no other unit of the wave is assigned.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WaveAssignment {
    pub id: ReservationId,
    /// Empty once the assignment is over.
    pub units: BTreeSet<UnitId>,
    /// In Actions, the run whose jobs have it, if that run sees to all else that is due.
    pub run: Option<u64>,
    /// The environment whose reviewers its jobs wait for, or have waited for.
    pub awaits: Option<String>,
    pub is_withdrawn: bool,
    pub laptop: Option<Laptop>,
}

/// Who applies an assignment of the branch from their own machine.
#[derive(Clone, Debug, PartialEq)]
pub struct Laptop {
    pub by: String,
    /// Nobody can ask whether it is still running. By this time it has been interrupted.
    pub until: Moment,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HealthCheck {
    /// Checks are numbered along with assignments, which tells in which run one was made.
    pub number: ReservationId,
    pub at: Moment,
    pub has_passed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GateApproval {
    /// Those that it covers. `CommitNumber::NONE` stands for work that no commit brought.
    pub commits: BTreeSet<CommitNumber>,
    pub by: Option<String>,
    /// If it was for named units or for consent, the first assignment of that request, which is all that it covers.
    pub only_for: Option<ReservationId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobsEnd {
    Reported,
    /// A person rejected or cancelled them.
    Declined,
    /// One began, and left no result.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    Declined,
    /// This alone stops nothing.
    LostOnce,
    LostTwice,
}

impl Ledger {
    pub(super) fn note_jobs_end(&mut self, wave: &str, how: JobsEnd) {
        let halt = match (how, self.halts.remove(wave)) {
            // A run for named units passes a halt, and does not lift it for the others.
            (JobsEnd::Reported, before) => before.filter(|before| *before != Halt::LostOnce),
            (JobsEnd::Declined, _) => Some(Halt::Declined),
            (JobsEnd::Lost, None) => Some(Halt::LostOnce),
            (JobsEnd::Lost, Some(_)) => Some(Halt::LostTwice),
        };
        self.halts.extend(halt.map(|halt| (wave.to_owned(), halt)));
    }
}
