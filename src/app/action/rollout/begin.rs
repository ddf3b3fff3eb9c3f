//! The start of a rollout: whether its commit may go on, and which reviews it has.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::{Rollout, ensure_main_branch};
use crate::{
    formats::v1::{artifacts::ProgressFile, handoff::PackedOutputs},
    model::id::{CommitId, PullNumber},
    repo::affected::filter::Filter,
    rollout::{
        due,
        ledger::{Ledger, SeenCommit},
        reviews, wave,
        wave::{Progress, Request, RequestKind},
    },
    system::{
        clock,
        git::{Repository, remote::Depth},
        github::{environments, merges},
    },
};

/// Each commit costs up to three requests. The older ones count as not reviewed.
const MAX_LOOKUPS: usize = 100;
/// The most pull requests that get a comment about a rollout.
const MAX_COMMENTED: usize = 3;

impl Rollout<'_> {
    /// `None` if a newer commit has been seen.
    pub(super) async fn begin(&self, request: Request) -> Result<Option<ProgressFile>> {
        Ok(self
            .first_progress(request)
            .await?
            .map(|progress| ProgressFile { progress, outputs: PackedOutputs::default() }))
    }

    async fn first_progress(&self, request: Request) -> Result<Option<Progress>> {
        let (fleet, commit) = (&self.fleet, &self.step.commit);
        let before = self.branch.read()?;
        Filter::new(&request.only)?.checked(fleet.units.keys().chain(before.units.keys()))?;
        if request.kind != RequestKind::Apply {
            return Ok(Some(Progress::new(
                SeenCommit { commit: commit.clone(), sequence: before.sequence() },
                request,
            )));
        }
        ensure_main_branch(self.step, &fleet.config)?;
        if let Some(id) = &request.accept {
            let is_held = before.units.values().filter_map(|record| record.held_plan()).any(|held| held.id == *id);
            ensure!(
                is_held,
                "no held plan has the id `{id}`\n  fix: take the id from the newest run, as the plans may have changed"
            );
        }
        let note = |ledger: &mut Ledger| {
            let Some(arrived) = self.arrived(ledger.head.as_ref().map(|head| &head.commit))? else { return Ok(None) };
            let mut due = due::units(fleet, ledger, |_| true);
            due.retain(|id, _| fleet.units.get(id).is_none_or(|unit| !unit.is_excluded()));
            due.extend(wave::remaining(fleet, ledger, RequestKind::Apply, &self.filter, 0));
            Ok(Some((ledger.note_commit(fleet, commit, &arrived, &due, clock::now()), arrived)))
        };
        let (ledger, Some((at, arrived))) = self.update("Note what is due", note)? else { return Ok(None) };
        let pending = ledger.units.values().filter_map(|record| record.pending.as_ref()).collect_vec();
        if pending.is_empty() {
            return Ok(Some(Progress::new(at, request)));
        }
        for wave in &fleet.config.waves {
            environments::verify(&self.api, wave).await?;
        }

        let newest_first = pending.iter().flat_map(|pending| pending.commits.iter().rev().enumerate()).sorted();
        let commits = newest_first.map(|(_, commit)| commit).unique().take(MAX_LOOKUPS).collect_vec();
        let project = self.step.runner.project();
        let (merges, numbers) =
            merges::find(&self.api, &project, &fleet.config.github.branch, commits.iter().copied()).await?;
        let mut progress = Progress::new(at, request);
        progress.reviewed = reviews::of_due_units(fleet, &ledger, &merges, progress.request.accept.as_ref());
        progress.commits = pending.iter().flat_map(|pending| &pending.commits).chain(&arrived).cloned().collect();
        // One without a review may have changed anything.
        let unreviewed = numbers.iter().filter(|(commit, _)| !merges.contains_key(commit)).map(|(_, number)| *number);
        let concerned: BTreeSet<PullNumber> =
            progress.reviewed.values().flat_map(|reviews| reviews.pulls.clone()).chain(unreviewed).collect();
        progress.pulls = concerned.into_iter().rev().take(MAX_COMMENTED).collect();
        self.update("Note which commits matter", |ledger| {
            ledger.drop_commits(|commit, id| merges.get(commit).is_some_and(|merge| !merge.reviews.contains_key(id)));
            Ok(())
        })?;
        Ok(Some(progress))
    }

    /// The commits since `seen`, oldest first. `None` if this run's commit is the older one.
    fn arrived(&self, seen: Option<&CommitId>) -> Result<Option<Vec<CommitId>>> {
        let (project, commit) = (&self.step.project, &self.step.commit);
        let Some(seen) = seen else { return Ok(Some(vec![commit.clone()])) };
        let since = |repository: &Repository| {
            let mut commits = repository.first_parents(commit).take_while_inclusive(|own| own != seen).collect_vec();
            commits.pop().filter(|last| last == seen).map(|_| commits.into_iter().rev().collect())
        };
        if let Some(commits) = since(&project.repository) {
            return Ok(Some(commits));
        }
        if project.repository.is_shallow() {
            project.repository.remote.fetch(&[commit], Depth::Whole)?;
        }
        let whole = project.repository.reopen()?;
        // After a force push, only where the branch is now counts.
        let is_newer = || {
            anyhow::Ok(
                whole.descends(commit, seen)
                    || project.repository.remote.tip(&self.fleet.config.github.branch)?.as_ref() == Some(commit),
            )
        };
        match since(&whole) {
            None if is_newer()? => Ok(Some(vec![commit.clone()])),
            found => Ok(found),
        }
    }
}
