//! Which change and which units a command is for, and when it is refused.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use crate::{
    model::{
        change_name::ChangeName,
        id::{CommitId, CommitNumber, UnitId},
        memo::Memo,
        text::some_of,
        time::Moment,
    },
    repo::{affected::filter::Filter, fleet::Fleet},
    rollout::{
        changes,
        ledger::{Ledger, MergedChange, Record, Verdict, due},
    },
};

/// Git's own shortest name for a commit.
const SHORTEST_PREFIX: usize = 4;
const MAX_LISTED: usize = 10;

/// `text` is `#412` or the start of a commit's id. `resolved` is the commit that git takes it for, as for `HEAD`.
pub fn find_change(
    ledger: &Ledger,
    text: &str,
    resolved: Option<&CommitId>,
) -> Result<MergedChange> {
    let all = changes::merged(ledger);
    let is_named = |change: &&MergedChange| {
        let pull = change.name.pull.map(|pull| pull.to_string());
        let mut ids = change
            .commits
            .iter()
            .filter_map(|number| ledger.commit(*number))
            .filter(|seen| !seen.is_uncommitted)
            .flat_map(|seen| seen.ids());
        pull.as_deref() == Some(text.trim_start_matches('#'))
            || ids.any(|id| {
                Some(id) == resolved
                    || text.len() >= SHORTEST_PREFIX && id.as_str().starts_with(text)
            })
    };
    let listed = || some_of(all.iter().rev().map(|change| &change.name), MAX_LISTED);
    match all.iter().filter(is_named).collect_vec()[..] {
        [only] => Ok(only.clone()),
        [] if all.is_empty() => bail!(
            "`{text}` is no change that is under way, and none is. It is rolled out, or it changes no unit\n  fix: to take back one that is rolled out, revert it on main"
        ),
        [] => bail!(
            "`{text}` is no change that is under way. It is rolled out, or it changes no unit\n  fix: name one of {}; to take back one that is rolled out, revert it on main",
            listed()
        ),
        _ => bail!(
            "`{text}` could be several changes\n  fix: name one of {}",
            listed()
        ),
    }
}

pub fn is_aborted(ledger: &Ledger, change: &MergedChange) -> bool {
    change
        .commits
        .iter()
        .any(|commit| ledger.abort_of(*commit).is_some())
}

/// The units that `rollout promote` covers, in the wave at `position`.
pub fn to_promote(
    head: &Fleet,
    ledger: &Ledger,
    position: usize,
    filter: &Filter,
    change: Option<&MergedChange>,
    now: Moment,
) -> Result<Vec<UnitId>> {
    let mut units = due::to_promote(head, ledger, position, now);
    units.retain(|id| filter.takes(id));
    let Some(change) = change else {
        let known = Memo::default();
        let is_set_aside = |failed: &UnitId, commit| {
            known.get((failed.clone(), commit), || {
                is_frozen_among_sound_units(head, ledger, failed, commit, now)
            })
        };
        for record in units.iter().filter_map(|id| ledger.get(id)) {
            ensure_nothing_has_failed(ledger, record, is_set_aside)?;
        }
        return Ok(units);
    };
    ensure!(
        !is_aborted(ledger, change),
        "{} is aborted\n  fix: resume it first, with `fleetrun rollout resume --change`",
        change.name
    );
    let lacks_it = |record: &Record| {
        record
            .pending()
            .iter()
            .any(|lacked| change.commits.contains(&lacked.commit) && !lacked.is_had_alone())
    };
    units.retain(|id| ledger.get(id).is_some_and(lacks_it));
    let comes_later = |id: &&UnitId| {
        let first = ledger.get(id).and_then(|record| record.pending().first());
        ledger.applied(id).is_none()
            && first.is_some_and(|first| !change.commits.contains(&first.commit))
    };
    if let Some(id) = units.iter().find(comes_later) {
        bail!(
            "{id} has never been applied, so it cannot get one change alone\n  fix: leave out --change, or leave that unit out with --only"
        );
    }
    Ok(units)
}

/// Whether a person has frozen the unit that failed, and the rest of its wave runs the commit.
fn is_frozen_among_sound_units(
    head: &Fleet,
    ledger: &Ledger,
    failed: &UnitId,
    commit: CommitNumber,
    now: Moment,
) -> bool {
    let is_frozen = |unit| head.freeze(unit, now).is_some();
    let Some(failed) = head.units.get(failed).filter(|unit| is_frozen(unit)) else {
        return false;
    };
    let others = head
        .units
        .values()
        .filter(|unit| unit.wave == failed.wave && !is_frozen(unit))
        .filter_map(|unit| ledger.get(&unit.id))
        .filter(|record| record.changes.iter().any(|change| change.commit == commit))
        .collect_vec();
    let runs_it = |record: &&Record| record.failure.is_none() && record.applied_commit >= commit;
    !others.is_empty() && others.iter().all(runs_it)
}

/// Refuses a value that has failed or is aborted, unless a later commit replaces it for this unit.
fn ensure_nothing_has_failed(
    ledger: &Ledger,
    record: &Record,
    is_set_aside: impl Fn(&UnitId, CommitNumber) -> bool,
) -> Result<()> {
    let mut replaced = BTreeSet::new();
    for change in record
        .pending()
        .iter()
        .rev()
        .filter(|change| change.is_direct)
    {
        for (unit_edit, edit) in ledger.edits_of(change) {
            if !unit_edit.is_direct || !replaced.insert(&edit.subject) {
                continue;
            }
            let name = || ledger.change_name(change.commit);
            ensure!(
                ledger.abort_of(change.commit).is_none(),
                "this would carry {}, which is aborted\n  fix: promote only the change that you mean, with --change",
                name()
            );
            let failed = edit.verdicts.iter().find(|(_, verdict)| match verdict {
                Verdict::Failed(unit) => !is_set_aside(unit, change.commit),
                other => **other == Verdict::Unhealthy,
            });
            if let Some((wave, _)) = failed {
                bail!(
                    "this would carry {}, which has failed in wave {wave}\n  fix: name the change that you mean with --change, also if it is that one",
                    name()
                );
            }
        }
    }
    Ok(())
}

/// The changes that `units` have yet to get, oldest first.
pub fn lacked_by<'a>(
    ledger: &Ledger,
    units: impl Iterator<Item = &'a UnitId>,
) -> Vec<MergedChange> {
    let pending = units
        .filter_map(|id| ledger.get(id))
        .flat_map(Record::pending);
    let lacked: BTreeSet<CommitNumber> = pending
        .filter(|change| change.is_direct && !change.is_had_alone())
        .map(|change| change.commit)
        .collect();
    let mut changes = changes::merged(ledger);
    changes.retain(|change| !change.commits.is_disjoint(&lacked));
    changes
}

/// The changes between a unit's `base` and its `picks` that are left out, and that `is_wanted`.
pub fn left_out(
    ledger: &Ledger,
    base: CommitNumber,
    picks: &[CommitNumber],
    is_wanted: impl Fn(CommitNumber) -> bool,
) -> Vec<ChangeName> {
    let numbers = ledger.commits.iter().map(|seen| seen.number);
    numbers
        .filter(|number| {
            base < *number
                && Some(number) < picks.last()
                && !picks.contains(number)
                && is_wanted(*number)
        })
        .map(|number| ledger.change_name(number))
        .dedup()
        .collect()
}
