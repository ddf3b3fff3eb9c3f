//! Whether a wave's jobs need an approval at its `gate`, and who may not give one.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{
    ledger::{GateApproval, Ledger, Record, due},
    wave::{RunState, WaveJob},
};
use crate::{
    model::id::{CommitNumber, ReservationId, UnitId},
    repo::fleet::Fleet,
};

/// The commits that `job` brings to its units. This must be asked before it is assigned, which makes them all due.
pub fn commits_of(job: &WaveJob, head: &Fleet, ledger: &Ledger) -> BTreeSet<CommitNumber> {
    let of_unit = |(id, at): (&UnitId, &CommitNumber)| {
        let pending = ledger.get(id).into_iter().flat_map(Record::pending).filter(|change| change.sequence <= *at);
        let has_new_inputs = head.units.get(id).is_some_and(|unit| due::changed_upstream(unit, ledger).is_some());
        let is_for_its_inputs = has_new_inputs || !pending.clone().any(|change| change.is_direct);
        let brought = pending.filter(|change| change.is_direct || is_for_its_inputs).map(|change| change.sequence);
        brought.pad_using(1, |_| CommitNumber::NONE).collect_vec()
    };
    job.assigned_at.iter().flat_map(of_unit).collect()
}

/// An approval of named units or of consent stands for that request alone, and no other stands for it.
fn only_for(progress: &RunState) -> Option<ReservationId> {
    progress.first_assignment.filter(|_| !progress.request.is_plain())
}

fn approved<'a>(job: &WaveJob, progress: &RunState, ledger: &'a Ledger) -> Option<&'a BTreeSet<CommitNumber>> {
    let approval = ledger.approvals.get(&job.wave).filter(|approval| approval.only_for == only_for(progress))?;
    Some(&approval.commits)
}

pub fn is_passed(job: &WaveJob, progress: &RunState, ledger: &Ledger) -> bool {
    approved(job, progress, ledger).is_some_and(|approved| approved.is_superset(&job.commits))
}

/// What stands once `job` has been approved too.
pub fn approval(job: &WaveJob, progress: &RunState, ledger: &Ledger, by: Option<String>) -> GateApproval {
    let mut commits = job.commits.clone();
    commits.extend(approved(job, progress, ledger).into_iter().flatten());
    GateApproval { commits, by, only_for: only_for(progress) }
}

/// The logins that GitHub's "prevent self-review" would have stopped, had they started the run themselves.
pub fn may_not_approve(job: &WaveJob, progress: &RunState, ledger: &Ledger) -> BTreeSet<String> {
    let origin = &progress.request.origin;
    let newest = job.commits.last().and_then(|sequence| ledger.commit(*sequence));
    // A merge queue pushes the pull requests of several people at once.
    let commits = job.commits.iter().filter_map(|sequence| ledger.commit(*sequence));
    let last_push = commits.filter(|seen| newest.is_some_and(|newest| newest.seen_at == seen.seen_at));
    let people = origin.human().into_iter().chain(last_push.filter_map(|seen| seen.pushed_by.as_ref()));
    people.filter(|_| !origin.is_known_to_github()).map(|login| login.to_lowercase()).collect()
}
