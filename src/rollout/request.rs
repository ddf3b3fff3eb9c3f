//! What a run in Actions was asked to do, and by whom.

use super::{
    inputs::resources::Resources,
    ledger::{Event, Ledger, due},
    reconcile::{Failures, ReconcileRequest},
};
use crate::{
    model::id::{CommitId, HeldId, PullNumber, ReservationId},
    repo::{
        affected::{Selection, filter::Filter},
        fleet::Fleet,
    },
    rollout::ledger::due::Naming,
};

/// A run may find that its job has nothing to do after all. A third such run in a row would be a loop.
const MAX_RUNS_WITHOUT_PROGRESS: u64 = 2;

const MERGE_QUEUE: &str = "github-merge-queue[bot]";

#[derive(Clone, Default)]
pub struct RunRequest {
    pub kind: RequestKind,
    pub only: Vec<String>,
    /// Only with `only`.
    pub resources: Resources,
    pub allow_destroy: bool,
    pub accept: Option<HeldId>,
    /// Where a plan is to be posted.
    pub pull: Option<PullNumber>,
    pub origin: RunOrigin,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum RequestKind {
    Apply,
    #[default]
    Plan,
    Drift,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunOrigin {
    /// What started the request's first run.
    pub trigger: Trigger,
    /// The login that pushed, commented or started the request's first run.
    pub person: Option<String>,
    /// Set in a run that an earlier one started, to go on with the same request.
    pub earlier: Option<EarlierRuns>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Trigger {
    #[default]
    Manual,
    Push,
    /// A workflow started the run for a person, who commented or re-ran a job.
    OnBehalf,
    /// The run only does what has become ready, and tries nothing again.
    WakeUp,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EarlierRuns {
    pub first_number: ReservationId,
    /// The commit of the last of these runs.
    pub commit: CommitId,
    /// How many runs in a row, up to the last, finished no unit.
    pub without_progress: u64,
}

impl RunRequest {
    /// Whether the request asks for what is due, and for nothing more.
    pub fn is_plain(&self) -> bool {
        self.only.is_empty() && !self.allow_destroy && self.accept.is_none()
    }

    /// The units that `only` names. `None` stands for all that is due.
    pub fn named(&self, head: &Fleet, ledger: &Ledger) -> Option<Selection> {
        if self.only.is_empty() {
            return None;
        }
        // A run checks its patterns when it begins.
        let Ok(filter) = Filter::new(&self.only) else {
            return Some(Selection::new());
        };
        let mut named = due::or_named(head, ledger, &filter, |_| true);
        self.resources.narrow(head, &mut named);
        Some(named)
    }

    pub fn to_reconcile<'a>(
        &self,
        ledger: &Ledger,
        named: Option<&'a Selection>,
        first_number: ReservationId,
    ) -> ReconcileRequest<'a> {
        ReconcileRequest {
            named,
            names_units: named.is_some(),
            first_number,
            failures: self.origin.failures(),
            ..ReconcileRequest::of_a_reader(ledger)
        }
    }

    /// What the request's first run records, once the ledger is at `head`.
    pub fn opening_events(&self, head: &Fleet, ledger: &Ledger) -> Vec<Event> {
        if !self.origin.is_fresh() {
            return Vec::new();
        }
        let asked = match self.named(head, ledger) {
            Some(named) => due::requesting(head, ledger, &named, Naming::ManualRun),
            None => Some(Event::Retried),
        };
        self.accept
            .clone()
            .map(Event::Accepted)
            .into_iter()
            .chain(asked)
            .collect()
    }

    /// An apply of what has become ready.
    pub fn wake_up(person: Option<String>) -> Self {
        let origin = RunOrigin {
            trigger: Trigger::WakeUp,
            person,
            earlier: None,
        };
        Self {
            kind: RequestKind::Apply,
            origin,
            ..Self::default()
        }
    }

    /// The same request, afresh.
    pub fn repeated_for(&self, person: Option<String>) -> Self {
        Self {
            origin: RunOrigin {
                trigger: Trigger::OnBehalf,
                person,
                earlier: None,
            },
            ..self.clone()
        }
    }

    /// For the run that goes on from this one. `None` if runs keep achieving nothing.
    pub fn continued(
        &self,
        first_number: ReservationId,
        commit: &CommitId,
        has_progressed: bool,
    ) -> Option<Self> {
        let before = self
            .origin
            .earlier
            .as_ref()
            .map_or(0, |earlier| earlier.without_progress);
        let without_progress = if has_progressed {
            0
        } else {
            before.saturating_add(1)
        };
        if without_progress > MAX_RUNS_WITHOUT_PROGRESS {
            return None;
        }
        let earlier = Some(EarlierRuns {
            first_number,
            commit: commit.clone(),
            without_progress,
        });
        Some(Self {
            origin: RunOrigin {
                earlier,
                ..self.origin.clone()
            },
            ..self.clone()
        })
    }

    /// A run can only be started on a branch, and consent must not pass to what was merged since it was given.
    pub fn at(mut self, commit: &CommitId) -> Self {
        self.allow_destroy &= self
            .origin
            .earlier
            .as_ref()
            .is_none_or(|earlier| earlier.commit == *commit);
        self
    }
}

impl RunOrigin {
    /// Whether a person has just asked for this run.
    pub fn is_fresh(&self) -> bool {
        self.earlier.is_none() && self.trigger != Trigger::WakeUp
    }

    pub fn is_schedule(&self) -> bool {
        self.trigger == Trigger::WakeUp && self.person.is_none() && self.earlier.is_none()
    }

    pub fn failures(&self) -> Failures {
        if self.trigger == Trigger::WakeUp {
            Failures::Leave
        } else {
            Failures::Retry
        }
    }

    /// Whether GitHub takes the person for the run's actor, and so keeps them from approving it.
    pub fn is_known_to_github(&self) -> bool {
        self.earlier.is_none()
            && matches!(self.trigger, Trigger::Manual | Trigger::Push)
            && self.human().is_some()
    }

    /// `person`, unless that is a merge queue, which pushes in its own name.
    pub fn human(&self) -> Option<&String> {
        self.person.as_ref().filter(|login| *login != MERGE_QUEUE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_that_achieve_nothing_stop_starting_each_other() {
        let next = |request: &RunRequest, has_progressed| {
            request.continued(ReservationId(1), &CommitId::new("a"), has_progressed)
        };
        let runs =
            |first| std::iter::successors(Some(first), |request| next(request, false)).count();
        assert_eq!(runs(RunRequest::default()), 3);
        assert_eq!(
            runs(next(&next(&RunRequest::default(), false).unwrap(), true).unwrap()),
            3
        );
    }

    #[test]
    fn consent_does_not_pass_to_a_later_commit() {
        let first = CommitId::new("a");
        let later = CommitId::new("b");
        let given = RunRequest {
            allow_destroy: true,
            ..RunRequest::default()
        }
        .at(&first);
        let next = given.continued(ReservationId(1), &first, true).unwrap();
        assert_eq!(
            [
                next.clone().at(&first).allow_destroy,
                next.at(&later).allow_destroy
            ],
            [true, false]
        );
    }
}
