//! The end of a run in Actions: whether another is to go on from it.

use super::{Action, Finish};
use crate::{
    model::{
        id::{CommitId, ReservationId},
        reason::Reason,
        time::Moment,
    },
    repo::fleet::Fleet,
    rollout::{
        ledger::{Ledger, StopReason},
        reconcile::{self, Decisions, ReconcileRequest},
        request::RunRequest,
        wave::RunState,
    },
};

pub struct Closer {
    request: RunRequest,
    first_number: ReservationId,
    commit: CommitId,
    has_progressed: bool,
    may_start_a_run: bool,
}

impl Closer {
    /// `may_start_a_run` is false if the workflow cannot, or if the run has failed as a whole or was replaced.
    pub fn new(state: &RunState, may_start_a_run: bool) -> Self {
        Self {
            request: state.request.clone(),
            first_number: state.first_number,
            commit: state.at.commit.clone(),
            has_progressed: state.has_progressed,
            may_start_a_run,
        }
    }

    pub fn note_asked(&mut self) {
        self.may_start_a_run = false;
    }

    pub(super) fn next(&self, head: &Fleet, ledger: &Ledger, now: Moment) -> Action {
        let named = self.request.named(head, ledger);
        let request = self
            .request
            .to_reconcile(ledger, named.as_ref(), self.first_number);
        let decisions = reconcile::reconcile(head, ledger, request, now);
        if !self.may_start_a_run {
            return Action::Finish(Finish {
                decisions,
                stop: None,
            });
        }
        if decisions.has_work() {
            self.go_on(decisions, Moment::default(), self.has_progressed)
        } else if let Some(until) = self.short_soak(head, ledger, &decisions) {
            self.go_on(decisions, until, true)
        } else if named.is_some() && has_plain_work(head, ledger, now) {
            // A run for named units may have kept other runs out, which then left their work to it.
            Action::StartRun(
                RunRequest::wake_up(self.request.origin.person.clone()),
                Moment::default(),
            )
        } else {
            Action::Finish(Finish {
                decisions,
                stop: None,
            })
        }
    }

    /// Starts a run for the same request once `after` has passed, unless runs keep achieving nothing.
    fn go_on(&self, decisions: Decisions, after: Moment, has_progressed: bool) -> Action {
        match self
            .request
            .continued(self.first_number, &self.commit, has_progressed)
        {
            Some(request) => Action::StartRun(request, after),
            None => Action::Finish(Finish {
                decisions,
                stop: Some(Reason::NoProgress),
            }),
        }
    }

    /// A config with no longer waits has no schedule, so a run must see to the soak.
    fn short_soak(&self, head: &Fleet, ledger: &Ledger, decisions: &Decisions) -> Option<Moment> {
        let (until, wave) = decisions.next_soak()?;
        let is_short = head.config.has_a_short_soak(wave)
            && ledger.stops.get(wave) != Some(&StopReason::Declined);
        (is_short && (self.has_progressed || !self.request.origin.is_schedule())).then_some(until)
    }
}

fn has_plain_work(head: &Fleet, ledger: &Ledger, now: Moment) -> bool {
    let decisions = reconcile::reconcile(head, ledger, ReconcileRequest::of_a_reader(ledger), now);
    decisions.has_work() || decisions.next_soak().is_some()
}
