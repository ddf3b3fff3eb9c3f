//! Whether a wave's jobs need an approval at its `gate`, and who may not give one.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{
    ledger::{Event, GateApproval, Ledger, Record, due},
    request::RunOrigin,
    wave::WaveJob,
};
use crate::{
    model::{
        id::{CommitNumber, ReservationId},
        reason::Reason,
    },
    repo::{affected::SelectedAs, config::Wave, fleet::Fleet},
};

/// The commits that `job` brings to its units.
pub fn commits_of(job: &WaveJob, head: &Fleet, ledger: &Ledger) -> BTreeSet<CommitNumber> {
    let mut commits = BTreeSet::new();
    for (id, at) in &job.reserved_at {
        let record = ledger.get(id);
        let pending = record
            .into_iter()
            .flat_map(Record::pending)
            .filter(|change| change.is_brought_at(*at));
        let has_new_inputs = head
            .units
            .get(id)
            .is_some_and(|unit| due::changed_upstream(unit, ledger).is_some());
        let is_for_its_inputs = has_new_inputs || !pending.clone().any(|change| change.is_direct);
        let mut brought = pending
            .filter(|change| change.is_direct || is_for_its_inputs)
            .peekable();
        // The approval of a change stands for taking it off again.
        let taken_off = record
            .map(|record| record.rollback_of.clone())
            .unwrap_or_default();
        let is_asked_for = record.is_some_and(|record| {
            record.open_request().is_some() && !record.has_the_request_of_a_pick()
        });
        if brought.peek().is_none() && taken_off.is_empty() || is_asked_for {
            commits.insert(CommitNumber::NONE);
        }
        commits.extend(brought.map(|change| change.commit).chain(taken_off));
    }
    commits
}

/// The request by hand that all of the job's units belong to. Its approval lasts over all the runs that it takes.
pub fn request_of(job: &WaveJob, ledger: &Ledger) -> Option<ReservationId> {
    let asked = job
        .units
        .iter()
        .filter(|(_, selected)| selected.change != SelectedAs::Downstream);
    asked
        .map(|(id, _)| ledger.get(id)?.request_by_hand())
        .all_equal_value()
        .ok()?
}

fn approved<'a>(job: &WaveJob, ledger: &'a Ledger) -> Option<&'a BTreeSet<CommitNumber>> {
    let approval = ledger
        .approvals
        .get(&job.wave)
        .filter(|approval| approval.only_for == job.only_for)?;
    Some(&approval.commits)
}

pub fn is_passed(job: &WaveJob, ledger: &Ledger) -> bool {
    approved(job, ledger).is_some_and(|approved| approved.is_superset(&job.commits))
}

/// Records that `by` has approved the job. `None` if another run has taken its wave over.
pub fn approving(job: &WaveJob, ledger: &Ledger, by: Option<String>) -> Option<Event> {
    if !job.is_open(ledger) || job.is_replaced(ledger) {
        return None;
    }
    let mut commits = job.commits.clone();
    commits.extend(approved(job, ledger).into_iter().flatten());
    let approval = GateApproval {
        commits,
        by,
        only_for: job.only_for,
    };
    Some(Event::Approved(job.wave.clone(), approval))
}

/// The logins that GitHub's "prevent self-review" would have stopped, had they started the run themselves.
pub fn may_not_approve(job: &WaveJob, origin: &RunOrigin, ledger: &Ledger) -> BTreeSet<String> {
    if origin.is_known_to_github() {
        return BTreeSet::new();
    }
    let newest = job.commits.last().and_then(|number| ledger.commit(*number));
    // A merge queue pushes the pull requests of several people at once.
    let commits = job
        .commits
        .iter()
        .filter_map(|number| ledger.commit(*number));
    let last_push =
        commits.filter(|seen| newest.is_some_and(|newest| newest.seen_at == seen.seen_at));
    let people = origin
        .human()
        .into_iter()
        .chain(last_push.filter_map(|seen| seen.pushed_by.as_ref()));
    people.map(|login| login.to_lowercase()).collect()
}

/// GitHub does not say which job an approval was for, so one by the wrong person spoils the run.
pub fn self_review(job: &WaveJob, environment: &str, approvers: &[String]) -> Option<Reason> {
    let people = job.may_not_approve.get(environment)?;
    let login = approvers
        .iter()
        .find(|login| people.contains(&login.to_lowercase()))?;
    Some(Reason::SelfApproved {
        login: login.clone(),
        environment: environment.to_owned(),
    })
}

/// Why a job may not start, although GitHub has started it. `approvers` are those of the wave's `environment`, which
/// need to be known only if the job has people who may not approve there.
pub fn refusal(
    job: &WaveJob,
    wave: &Wave,
    ledger: &Ledger,
    approvers: &[String],
) -> Option<Reason> {
    job.reservation?;
    if !job.is_open(ledger) || job.is_replaced(ledger) {
        return Some(Reason::Superseded);
    }
    if let Some(gate) = &wave.gate
        && !is_passed(job, ledger)
    {
        return Some(Reason::NoApproval(gate.clone()));
    }
    self_review(job, wave.environment.as_ref()?, approvers)
}
