//! The start of a rollout: whether its commit may go on, and which reviews it has.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::{Rollout, ensure_main_branch};
use crate::{
    app::history,
    formats::v1::{artifacts::ProgressFile, handoff::PackedOutputs},
    model::id::{AssignmentId, CommitId, PullNumber},
    repo::affected::{Selection, filter::Filter},
    rollout::{
        ledger::{Ledger, LedgerEvent, due},
        wave::{Progress, Request, RequestKind, RunCommit},
    },
    system::{
        clock,
        git::remote::Depth,
        github::{environments, merges, runs},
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
                RunCommit { commit: commit.clone(), sequence: before.head_sequence() },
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
        let mut noted = before.clone();
        if !self.note_commits(&mut noted)? {
            return Ok(None);
        }
        if !self.filter.is_everything() || !due::units(fleet, &noted, |_| true).is_empty() {
            for wave in &fleet.config.waves {
                environments::verify(&self.api, wave).await?;
            }
        }
        let (project, branch) = (self.step.runner.project(), &fleet.config.github.branch);
        let (merges, numbers) =
            merges::find(&self.api, &project, branch, &noted.merges, to_look_up(&noted).into_iter()).await?;
        let ended = self.assignments_of_ended_runs(&before).await;
        let note = |ledger: &mut Ledger| {
            if *ledger == before {
                ledger.clone_from(&noted);
            } else if !self.note_commits(ledger)? {
                return Ok(false);
            }
            merges
                .iter()
                .for_each(|(commit, merge)| ledger.record(LedgerEvent::Reviewed(commit, merge.clone()), clock::now()));
            ended.iter().for_each(|id| ledger.record(LedgerEvent::AssignmentOver(*id), clock::now()));
            Ok(true)
        };
        let (ledger, true) = self.update("Note what is due", note)? else { return Ok(None) };
        let mut progress =
            Progress::new(RunCommit { commit: commit.clone(), sequence: ledger.head_sequence() }, request);
        progress.first_assignment = Some(ledger.next_assignment());
        // One without a review may have changed anything.
        let unreviewed = numbers.iter().filter(|(commit, _)| !merges.contains_key(commit)).map(|(_, number)| *number);
        let concerned: BTreeSet<PullNumber> =
            ledger.merges.values().map(|merge| merge.number).chain(unreviewed).collect();
        progress.pulls = concerned.into_iter().rev().take(MAX_COMMENTED).collect();
        Ok(Some(progress))
    }

    /// Makes this run's commit the ledger's head. False if it is older than the head.
    fn note_commits(&self, ledger: &mut Ledger) -> Result<bool> {
        let seen = ledger.head().and_then(|head| head.commit.as_ref());
        if !seen.map_or(Ok(true), |seen| self.is_newer_than(seen))? {
            return Ok(false);
        }
        history::catch_up(&self.step.project, ledger, &self.fleet)?;
        ledger.record(LedgerEvent::Step { head: &self.fleet, requested: &Selection::new() }, clock::now());
        Ok(true)
    }

    /// Or the same. It fetches the commits between them.
    fn is_newer_than(&self, seen: &CommitId) -> Result<bool> {
        let (repository, commit) = (&self.step.project.repository, &self.step.commit);
        if history::since(repository, commit, seen).is_some() {
            return Ok(true);
        }
        if repository.is_shallow() {
            repository.remote.fetch(&[commit], Depth::Whole)?;
        }
        // After a force push, only where the branch is now counts.
        Ok(repository.reopen()?.descends(commit, seen)
            || repository.remote.tip(&self.fleet.config.github.branch)?.as_ref() == Some(commit))
    }

    /// Ending one wrongly is safe: its units stay unfinished, and its job still has the wave's concurrency group.
    async fn assignments_of_ended_runs(&self, ledger: &Ledger) -> Vec<AssignmentId> {
        let mut ended = Vec::new();
        for (_, assignment) in ledger.standing() {
            let other = assignment.run.filter(|run| *run != self.step.runner.run_id().run && !self.is_one_job);
            let is_under_way = match other {
                Some(run) => runs::is_under_way(&self.api, run).await,
                None => false,
            };
            ended.extend((!is_under_way).then_some(assignment.id));
        }
        ended
    }
}

/// The pending commits whose reviews the ledger lacks, newest first, and those that may have got the destroy label since.
fn to_look_up(ledger: &Ledger) -> Vec<&CommitId> {
    let (mut pending, mut held) = (BTreeSet::new(), BTreeSet::new());
    for record in ledger.units.values() {
        let may_lack_consent =
            record.wanted().is_none() || record.failure.as_ref().is_some_and(|failure| failure.is_held);
        pending.extend(record.pending().map(|change| change.sequence));
        held.extend(record.pending().filter(|_| may_lack_consent).map(|change| change.sequence));
    }
    let commits = ledger.commits.iter().rev().filter(|seen| pending.contains(&seen.sequence));
    let ids = commits.flat_map(|seen| seen.ids().collect_vec().into_iter().rev().map(|id| (seen.sequence, id)));
    let wanted = ids.filter(|(sequence, id)| held.contains(sequence) || !ledger.merges.contains_key(id));
    wanted.map(|(_, id)| id).take(MAX_LOOKUPS).collect()
}
