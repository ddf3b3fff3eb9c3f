//! The start of a rollout: whether its commit may go on, and which reviews it has.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::{Rollout, ensure_main_branch};
use crate::{
    model::id::{CommitId, PullNumber},
    repo::affected::filter::Filter,
    rollout::{
        baton::{Baton, Request, Task},
        book::{Book, Standpoint},
        due, order, reviews,
    },
    system::{
        clock,
        git::{Repository, remote::Depth},
        github::{environments, merges},
    },
};

/// Each commit costs up to three requests. The older ones count as not reviewed.
const MAX_LOOKUPS: usize = 100;
/// The most pull requests that are told how a rollout goes.
const MAX_TOLD: usize = 3;

impl Rollout<'_> {
    /// `None` if a newer commit has been seen.
    pub(super) async fn begin(&self, request: Request) -> Result<Option<Baton>> {
        let (fleet, commit) = (&self.fleet, &self.step.commit);
        let before = self.branch.read()?;
        Filter::new(&request.only)?.checked(fleet.units.keys().chain(before.units.keys()))?;
        if request.task != Task::Apply {
            return Ok(Some(Baton::new(
                Standpoint { commit: commit.clone(), sequence: before.front.sequence },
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
        let observe = |book: &mut Book| {
            let Some(arrived) = self.arrived(book.front.commit.as_ref())? else { return Ok(None) };
            let mut due = due::selection(fleet, &book.units);
            due.retain(|id, _| fleet.units.get(id).is_none_or(|unit| !unit.is_excluded()));
            due.extend(order::ahead(fleet, &book.units, Task::Apply, &self.filter, 0));
            Ok(Some((book.observe(fleet, commit, &arrived, &due, clock::now()), arrived)))
        };
        let (book, Some((standpoint, arrived))) = self.update("Note what is due", observe)? else { return Ok(None) };
        let pending = book.units.values().filter_map(|record| record.pending.as_ref()).collect_vec();
        if pending.is_empty() {
            return Ok(Some(Baton::new(standpoint, request)));
        }
        for wave in &fleet.config.waves {
            environments::verify(&self.api, wave).await?;
        }

        let newest_first = pending.iter().flat_map(|pending| pending.commits.iter().rev().enumerate()).sorted();
        let commits = newest_first.map(|(_, commit)| commit).unique().take(MAX_LOOKUPS).collect_vec();
        let project = self.step.runner.project();
        let (merges, numbers) =
            merges::find(&self.api, &project, &fleet.config.github.branch, commits.iter().copied()).await?;
        let mut baton = Baton::new(standpoint, request);
        baton.warrants = reviews::warrants(fleet, &book.units, &merges, baton.request.accept.as_ref());
        baton.commits = pending.iter().flat_map(|pending| &pending.commits).chain(&arrived).cloned().collect();
        // One without a review may have changed anything.
        let unreviewed = numbers.iter().filter(|(commit, _)| !merges.contains_key(commit)).map(|(_, number)| *number);
        let concerned: BTreeSet<PullNumber> =
            baton.warrants.values().flat_map(|warrant| warrant.pulls.clone()).chain(unreviewed).collect();
        baton.pulls = concerned.into_iter().rev().take(MAX_TOLD).collect();
        self.update("Note which commits matter", |book| {
            book.prune(|commit, id| merges.get(commit).is_some_and(|merge| !merge.reviews.units.contains_key(id)));
            Ok(())
        })?;
        Ok(Some(baton))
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
