//! The fleet that a unit is applied from when it gets a change alone, or loses one.

use anyhow::{Context, Result, bail};
use itertools::Itertools;

use crate::{
    app::project::Project,
    model::{
        id::{CommitId, CommitNumber, UnitId},
        problem::Problem,
        text::some_of,
    },
    repo::{check, fleet::Fleet},
    rollout::{ledger::Ledger, steering},
    system::git::picks::{CommitRange, PickResult},
};

/// The commit that has `picks` on top of `base`. The error names the changes that they depend on.
pub fn commit(
    project: &Project,
    ledger: &Ledger,
    base: CommitNumber,
    picks: &[CommitNumber],
) -> Result<CommitId> {
    let remote = &project.repository.remote;
    let onto = project.fetch_commit(
        &ledger
            .commit_id(base)
            .context("the ledger has no commit to start from")?,
    )?;
    match pick(project, ledger, &onto, picks.iter().copied())? {
        PickResult::At(commit) => Ok(commit),
        PickResult::Conflict(files) => {
            let has_changed_them = |number| {
                range(project, ledger, number)
                    .and_then(|range| remote.changes_any(&range, &files))
                    .unwrap_or(true)
            };
            let is_enough = |number| {
                let with_it = picks.iter().copied().chain([number]).sorted();
                has_changed_them(number)
                    && matches!(pick(project, ledger, &onto, with_it), Ok(PickResult::At(_)))
            };
            let mut needed = steering::left_out(ledger, base, picks, is_enough);
            if needed.is_empty() {
                needed = steering::left_out(ledger, base, picks, has_changed_them);
            }
            bail!(
                "{} depends on {}: git cannot merge {} without that",
                names(ledger, picks),
                some_of(needed, 5),
                some_of(&files, 5)
            )
        }
    }
}

fn pick(
    project: &Project,
    ledger: &Ledger,
    onto: &CommitId,
    picks: impl Iterator<Item = CommitNumber>,
) -> Result<PickResult> {
    let known = picks
        .filter_map(|pick| ledger.known_as(pick))
        .map(|seen| seen.number)
        .dedup();
    let ranges: Vec<CommitRange> = known
        .map(|number| range(project, ledger, number))
        .try_collect()?;
    project.repository.remote.pick(onto, &ranges)
}

/// As `commit`, loaded and checked. It must have each of `units`.
pub fn fleet<'a>(
    project: &Project,
    ledger: &Ledger,
    base: CommitNumber,
    picks: &[CommitNumber],
    units: impl IntoIterator<Item = &'a UnitId>,
) -> Result<Fleet> {
    let commit = commit(project, ledger, base, picks)?;
    let dependency = || {
        let left_out = steering::left_out(ledger, base, picks, |_| true);
        format!(
            "{} depends on {}",
            names(ledger, picks),
            some_of(left_out, 5)
        )
    };
    let fleet = project.fleet(Some(&commit)).with_context(dependency)?;
    if let Some(problem) = check::before_running(&fleet, None, &Default::default())
        .into_iter()
        .find(Problem::is_error)
    {
        bail!(
            "{}: without that, {}: {}",
            dependency(),
            problem.place.file,
            problem.message
        );
    }
    if let Some(id) = units.into_iter().find(|id| !fleet.units.contains_key(id)) {
        bail!("{}: without that, there is no unit {id}", dependency());
    }
    Ok(fleet)
}

pub fn names(ledger: &Ledger, commits: &[CommitNumber]) -> String {
    commits
        .iter()
        .map(|number| ledger.change_name(*number))
        .dedup()
        .join(" and ")
}

fn range(project: &Project, ledger: &Ledger, number: CommitNumber) -> Result<CommitRange> {
    let seen = ledger.commit(number).filter(|seen| !seen.is_uncommitted);
    let (first, last) = seen
        .and_then(|seen| seen.ids().next().zip(seen.commit.as_ref()))
        .context("only a change that is committed can be picked")?;
    let parents = project.repository.parents(&project.fetch_commit(first)?)?;
    let before = parents
        .first()
        .context("the first commit cannot be picked")?;
    Ok(CommitRange {
        before: project.fetch_commit(before)?,
        after: project.fetch_commit(last)?,
    })
}
