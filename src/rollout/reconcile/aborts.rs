//! Which changes a wave aborts by itself, and which units lose a change that is aborted.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use itertools::Itertools;

use super::{
    candidates::{Candidate, Candidates, WaitProgress},
    trials::{Trial, TrialState},
};
use crate::{
    model::{
        edit::Subject,
        id::{CommitNumber, ReservationId, UnitId},
    },
    repo::config::{Config, schema::OnFailure},
    rollout::ledger::{Command, CommandKind, Event, Ledger, Record, Verdict},
};

/// Who the ledger says has given a command that no person gave.
const AUTOMATIC: &str = "fleetrun";

/// The aborts that `on_failure: rollback` asks for.
pub fn automatic(candidates: &Candidates<'_>) -> Vec<Event> {
    let ledger = candidates.ledger;
    let mut causes: BTreeMap<CommitNumber, (usize, String)> = BTreeMap::new();
    for candidate in &candidates.all {
        let wave = candidates.wave(candidate.wave);
        if wave.on_failure != OnFailure::Rollback {
            continue;
        }
        for commit in failed_verify(candidates, candidate) {
            causes
                .entry(commit)
                .or_insert_with(|| (candidate.wave, format!("verify failed in {}", candidate.id)));
        }
        for commit in failed_health(candidates, candidate) {
            causes.entry(commit).or_insert_with(|| {
                (
                    candidate.wave,
                    format!("the health check of wave {} failed", wave.name),
                )
            });
        }
    }
    let mut aborted = BTreeSet::new();
    let mut events = Vec::new();
    for (commit, (wave, cause)) in causes {
        if ledger.abort_of(commit).is_some() || aborted.contains(&commit) {
            continue;
        }
        let change = ledger.change_with(commit);
        aborted.extend(change.commits.iter().copied());
        let command = Command {
            kind: CommandKind::Abort,
            wave: Some(candidates.wave(wave).name.clone()),
            change: Some(change),
            only: Vec::new(),
            reason: Some(cause),
            by: AUTOMATIC.to_owned(),
            at: candidates.now,
            head: ledger.head_number(),
        };
        events.push(Event::Command(command, Vec::new()));
    }
    events
}

/// The commits that the unit was getting when its `verify` failed.
fn failed_verify(candidates: &Candidates<'_>, candidate: &Candidate<'_>) -> Vec<CommitNumber> {
    let record = candidate.record;
    let Some(end) = record.last_end else {
        return Vec::new();
    };
    if !record
        .failure
        .as_ref()
        .is_some_and(|failure| failure.is_of_verify)
    {
        return Vec::new();
    }
    let has_failed = |commit| {
        candidate
            .trials
            .iter()
            .any(|trial| trial.commit == commit && trial.state == TrialState::Failed)
    };
    let brought = record.pending().iter().filter(|change| {
        (change.is_direct || candidate.has_new_inputs)
            && (has_failed(change.commit) || change.is_due_alone() && change.is_in(end.attempt))
    });
    let is_news = |commit: &CommitNumber| {
        candidates
            .ledger
            .commit(*commit)
            .is_some_and(|seen| seen.resumed_in < end.attempt.reservation)
    };
    brought
        .map(|change| change.commit)
        .filter(is_news)
        .collect()
}

/// The commits whose values the unit runs, and that its wave had not proven when its health check failed.
fn failed_health(candidates: &Candidates<'_>, candidate: &Candidate<'_>) -> Vec<CommitNumber> {
    let wave = &candidates.wave(candidate.wave).name;
    let Some(check) = candidates.ledger.health.get(wave) else {
        return Vec::new();
    };
    let is_suspect = |trial: &&Trial| {
        let edit = candidates.table.edits[trial.edit].edit;
        let was_proven =
            edit.verdicts.get(wave) == Some(&Verdict::Proven) || edit.proven_before.contains(wave);
        trial.state.stint().is_some_and(|stint| {
            stint.has_changed
                && stint.end.is_none()
                && !was_proven
                && has_brought(candidate.record, stint.reservation, trial.commit)
                && candidates.progress(&stint, Default::default(), candidate.wave)
                    == WaitProgress::Unhealthy
        })
    };
    let mut commits = Vec::new();
    for trial in candidate.trials.iter().filter(is_suspect) {
        if trial.commit != CommitNumber::NONE {
            commits.push(trial.commit);
        } else if let Some(request) = &candidate.record.request {
            let picked = candidate.pending.iter().filter(|change| {
                change
                    .open_pick()
                    .is_some_and(|pick| pick.from == request.number)
            });
            commits.extend(picked.map(|change| change.commit));
        }
    }
    commits.retain(|commit| {
        candidates
            .ledger
            .commit(*commit)
            .is_some_and(|seen| seen.resumed_in < check.result.number)
    });
    commits
}

/// A revert that follows a rollback has the values that the unit went back to, and is not to blame for that apply.
fn has_brought(record: &Record, reservation: ReservationId, commit: CommitNumber) -> bool {
    let apply = record
        .applies
        .iter()
        .find(|apply| apply.attempt.reservation == reservation);
    apply.is_none_or(|apply| {
        commit <= apply.attempt.commit || record.picks_in(apply.attempt).contains(&commit)
    })
}

/// A unit that a job has reserved loses the change once that job has reported.
pub fn takings_off(candidates: &Candidates<'_>) -> Vec<Event> {
    let mut units: BTreeMap<CommitNumber, Vec<UnitId>> = BTreeMap::new();
    for candidate in &candidates.all {
        if candidate.unit.is_some() && candidates.ledger.reservation_of(candidate.id).is_none() {
            for commit in to_take_off(candidates, candidate) {
                units.entry(commit).or_default().push(candidate.id.clone());
            }
        }
    }
    units
        .into_iter()
        .map(|(commit, units)| Event::TakenOff(commit, units))
        .collect()
}

fn to_take_off(candidates: &Candidates<'_>, candidate: &Candidate<'_>) -> BTreeSet<CommitNumber> {
    let Candidates {
        head,
        ledger,
        table,
        ..
    } = candidates;
    let record = candidate.record;
    let can_lose = |commit| !keeps_the_change(&head.config, ledger, record, commit);
    let mut commits = BTreeSet::new();
    if ledger.commits.iter().any(|seen| seen.abort.is_some()) {
        // A unit that is as main wants it passes commits without an apply, and has nothing to lose from those.
        let last_apply = record
            .applies
            .iter()
            .rfind(|apply| apply.attempt.reservation != ReservationId::EARLIER_RUN);
        let base = record.base_for_picks().min(
            last_apply
                .map(|apply| apply.attempt.commit)
                .unwrap_or_default(),
        );
        let had = candidate.trials.iter().rev().filter(|trial| {
            trial.commit <= record.base_for_picks()
                || record.picks_onto(base).contains(&trial.commit)
        });
        for trial in had
            .unique_by(|trial| trial.subject)
            .filter(|trial| may_be_running(trial))
        {
            if let Some((commit, _)) = table
                .abort_of(trial, &candidate.trials)
                .filter(|(commit, _)| *commit <= base)
            {
                let lost = with_what_it_has_replaced(&candidate.trials, commit);
                if lost.iter().copied().all(can_lose) {
                    commits.extend(lost);
                }
            }
        }
    }
    for change in record
        .pending()
        .iter()
        .filter(|change| change.open_pick().is_some())
    {
        let is_reverted = || {
            candidate
                .trials
                .iter()
                .any(|trial| trial.commit == change.commit && trial.is_gone_back_on)
        };
        let is_aborted = ledger.abort_of(change.commit).is_some();
        let is_untouched = change.is_due_alone() && record.unfinished.is_empty();
        if (is_aborted || change.is_due_alone() && is_reverted())
            && (is_untouched || can_lose(change.commit))
        {
            commits.insert(change.commit);
        }
    }
    commits
}

fn may_be_running(trial: &Trial) -> bool {
    match trial.state {
        TrialState::Ran(stint) => stint.has_changed && stint.end.is_none(),
        TrialState::Begun | TrialState::Failed => true,
        TrialState::Due | TrialState::NotNeeded | TrialState::Skipped => false,
    }
}

/// `commit`, and the earlier commits whose values it replaced, if they are aborted or never ran here. Without it, those would come
/// to light, and one may be the very failure that `commit` was to mend.
fn with_what_it_has_replaced(trials: &[Trial], commit: CommitNumber) -> BTreeSet<CommitNumber> {
    let mut commits = BTreeSet::from([commit]);
    let mut uncovered = HashSet::new();
    for of_a_commit in trials.chunk_by(|a, b| a.commit == b.commit).rev() {
        let must_go = |trial: &Trial| {
            trial.is_aborted || !matches!(trial.state, TrialState::Ran(_) | TrialState::NotNeeded)
        };
        let number = of_a_commit[0].commit;
        if number == commit
            || of_a_commit
                .iter()
                .any(|trial| uncovered.contains(&trial.subject) && must_go(trial))
        {
            commits.insert(number);
            uncovered.extend(of_a_commit.iter().map(|trial| trial.subject));
        } else {
            for trial in of_a_commit {
                uncovered.remove(&trial.subject);
            }
        }
    }
    commits
}

/// Whether the unit, once it has `commit`, cannot be taken back to the commit before. The cloud refuses to take a
/// `stepwise` value back, and without its `moved` block, or the commit that added the unit, a plan would destroy.
pub fn keeps_the_change(
    config: &Config,
    ledger: &Ledger,
    record: &Record,
    commit: CommitNumber,
) -> bool {
    let is_for_good = |subject: &Subject| match subject {
        Subject::Setting(path) => config.is_stepwise(path),
        other => *other == Subject::Presence || other.is_a_migration(),
    };
    let mut of_the_commit = record
        .changes
        .iter()
        .filter(|change| change.commit == commit);
    commit <= record.oldest_base
        || of_the_commit.any(|change| {
            change.fingerprint.is_none()
                || ledger
                    .edits_of(change)
                    .any(|(_, edit)| is_for_good(&edit.subject))
        })
}
