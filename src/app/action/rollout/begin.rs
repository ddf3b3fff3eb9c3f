//! The start of a rollout: whether its commit may go on, and which reviews it has.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::{Layout, Rollout, ensure_main_branch, report::newest_pulls};
use crate::{
    app::new_commits,
    formats::v1::{artifacts::ProgressFile, handoff::PackedOutputs},
    model::id::{CommitId, ReservationId},
    repo::affected::{Selection, filter::Filter},
    rollout::{
        ledger::{Ledger, LedgerEvent, due},
        request::{RequestKind, RunRequest, Trigger},
        wave::{RunCommit, RunState},
    },
    system::{
        clock,
        git::remote::Depth,
        github::{
            artifacts::Artifacts,
            environments,
            merges::{self, FoundReview, Lookup},
            runs,
        },
    },
};

/// Each commit costs up to three requests. The older ones are left to the next run.
const MAX_LOOKUPS: usize = 100;
/// How many commits without a review a manual run looks up again.
const MAX_REPEATED_LOOKUPS: usize = 5;

impl Rollout<'_> {
    /// `None` if a newer commit has been seen.
    pub(super) async fn begin(&self, request: RunRequest) -> Result<Option<ProgressFile>> {
        Ok(self
            .first_progress(request.at(&self.step.commit))
            .await?
            .map(|progress| ProgressFile { progress, outputs: PackedOutputs::default() }))
    }

    async fn first_progress(&self, request: RunRequest) -> Result<Option<RunState>> {
        let (fleet, commit) = (&self.fleet, &self.step.commit);
        let before = self.branch.read()?;
        Filter::new(&request.only)?.checked(fleet.units.keys().chain(before.units.keys()))?;
        if request.kind != RequestKind::Apply {
            return Ok(Some(RunState::new(
                RunCommit { commit: commit.clone(), sequence: before.head_sequence() },
                request,
            )));
        }
        ensure_main_branch(self.step, &fleet.config)?;
        let origin = request.origin.clone();
        if let Some(id) = request.accept.as_ref().filter(|_| origin.earlier.is_none()) {
            let is_held = before.units.values().filter_map(|record| record.held_plan()).any(|held| held.id == *id);
            ensure!(
                is_held,
                "no held plan has the id `{id}`\n  fix: take the id from the newest run, as the plans may have changed"
            );
        }
        let pusher = origin.human().filter(|_| origin.trigger == Trigger::Push && origin.earlier.is_none());
        let note_pusher = |ledger: &mut Ledger| {
            pusher.iter().for_each(|login| ledger.record(LedgerEvent::Pushed(commit, login), clock::now()));
        };
        let mut noted = before.clone();
        if !self.note_commits(&mut noted)? {
            let note = |ledger: &mut Ledger| {
                note_pusher(ledger);
                Ok(())
            };
            return self.update("Note who merged", note).map(|_| None);
        }
        // So that no wave is applied if a later one cannot be. Each is checked again when its turn comes.
        if origin.is_fresh() && (!self.filter.is_everything() || !due::units(fleet, &noted, |_| true).is_empty()) {
            for wave in &fleet.config.waves {
                environments::verify(&self.api, wave).await?;
            }
        }
        let found = self.look_up(&noted, &request).await?;
        let is_by_the_queue = origin.trigger == Trigger::Push && origin.person.is_some() && origin.human().is_none();
        let mergers =
            self.mergers(&noted, &found, |seen| is_by_the_queue || pusher.is_none() && seen == commit).await?;
        let ended = self.assignments_of_ended_runs(&before).await;
        let note = |ledger: &mut Ledger| {
            if *ledger == before {
                ledger.clone_from(&noted);
            } else if !self.note_commits(ledger)? {
                note_pusher(ledger);
                return Ok(false);
            }
            note_pusher(ledger);
            let reviews = found.iter().map(|(commit, found)| match found {
                FoundReview::Reviewed(merge) => LedgerEvent::Reviewed(commit, merge.clone()),
                FoundReview::Unreviewed(pull) => LedgerEvent::Unreviewed(commit, *pull),
            });
            let reviews = reviews.chain(mergers.iter().map(|(commit, login)| LedgerEvent::Pushed(commit, login)));
            let retried = (origin.is_fresh() && request.only.is_empty()).then_some(LedgerEvent::Retried);
            let events = reviews.chain(ended.iter().map(|id| LedgerEvent::AssignmentOver(*id))).chain(retried);
            events.for_each(|event| ledger.record(event, clock::now()));
            Ok(true)
        };
        let (ledger, true) = self.update("Note what is due", note)? else { return Ok(None) };
        let mut progress =
            RunState::new(RunCommit { commit: commit.clone(), sequence: ledger.head_sequence() }, request);
        progress.first_assignment = Some(origin.earlier.map_or(ledger.next_assignment(), |own| own.first_assignment));
        // This commit may end the rollout of an earlier pull request, or take the place of its comment.
        progress.pulls = newest_pulls(&before).chain(newest_pulls(&ledger)).collect();
        Ok(Some(progress))
    }

    /// Each commit is looked up once, so the requests do not grow with what is waiting.
    async fn look_up(&self, ledger: &Ledger, request: &RunRequest) -> Result<BTreeMap<CommitId, FoundReview>> {
        let (runner, origin) = (self.step.runner, &request.origin);
        let lookup = Lookup {
            api: &self.api,
            project: runner.project(),
            branch: &self.fleet.config.github.branch,
            has_artifacts: Artifacts::of(runner)?.is_some(),
        };
        let (again, new): (Vec<_>, Vec<_>) =
            without_reviews(ledger).into_iter().partition(|commit| ledger.unreviewed.contains_key(commit));
        let is_retry = origin.trigger != Trigger::Push || runner.run_id().attempt > 1;
        let again = again.into_iter().filter(|commit| origin.is_fresh() && (is_retry || **commit == self.step.commit));
        let commits = again.take(MAX_REPEATED_LOOKUPS).chain(new.iter().copied()).take(MAX_LOOKUPS).collect_vec();
        let repository = self.step.project.repository.reopen()?;
        let may_lag = |commit: &CommitId| new.contains(&commit) && repository.looks_merged_on_github(commit);
        let mut found = lookup.find(&commits, may_lag).await?;
        let may_lack_consent = ledger.units.values().any(|record| {
            record.pending().next().is_some()
                && (record.wanted().is_none() || record.failure.as_ref().is_some_and(|failure| failure.is_held))
        });
        if may_lack_consent && origin.is_fresh() && !ledger.merges.is_empty() {
            found.extend(lookup.relabelled(&ledger.merges).await?);
        }
        Ok(found)
    }

    /// Who merged each commit that `is_wanted`, and whose push named nobody.
    async fn mergers(
        &self,
        ledger: &Ledger,
        found: &BTreeMap<CommitId, FoundReview>,
        is_wanted: impl Fn(&CommitId) -> bool,
    ) -> Result<Vec<(CommitId, String)>> {
        let mut by_pull = BTreeMap::new();
        let mut mergers = Vec::new();
        let unnamed =
            ledger.commits.iter().filter(|seen| seen.pushed_by.is_none()).filter_map(|seen| seen.commit.as_ref());
        for commit in unnamed.filter(|commit| is_wanted(commit)) {
            let Some(number) = found.get(commit).and_then(FoundReview::pull) else { continue };
            if let Entry::Vacant(entry) = by_pull.entry(number) {
                entry.insert(merges::merged_by(&self.api, number).await?);
            }
            mergers.extend(by_pull[&number].clone().map(|login| (commit.clone(), login)));
        }
        Ok(mergers)
    }

    /// Makes this run's commit the ledger's head. False if it is older than the head.
    fn note_commits(&self, ledger: &mut Ledger) -> Result<bool> {
        let seen = ledger.head().and_then(|head| head.commit.as_ref());
        if !seen.map_or(Ok(true), |seen| self.is_newer_than(seen))? {
            return Ok(false);
        }
        new_commits::catch_up(&self.step.project, ledger, &self.fleet)?;
        ledger.record(LedgerEvent::Step { head: &self.fleet, requested: &Selection::new() }, clock::now());
        Ok(true)
    }

    /// Or the same. It fetches the commits between them.
    fn is_newer_than(&self, seen: &CommitId) -> Result<bool> {
        let (repository, commit) = (&self.step.project.repository, &self.step.commit);
        if new_commits::since(repository, commit, seen).is_some() {
            return Ok(true);
        }
        if repository.is_shallow() {
            repository.remote.fetch(&[commit], Depth::Whole)?;
        }
        // After a force push, only where the branch is now counts.
        Ok(repository.reopen()?.descends(commit, seen)
            || repository.remote.tip(&self.fleet.config.github.branch)?.as_ref() == Some(commit))
    }

    async fn assignments_of_ended_runs(&self, ledger: &Ledger) -> Vec<ReservationId> {
        let mut ended = Vec::new();
        for (_, assignment) in ledger.standing() {
            let other = assignment.run.filter(|run| *run != self.step.runner.run_id().run);
            let is_over = match other.filter(|_| self.layout != Layout::OneJob) {
                // Without a concurrency group, the assignment is all that keeps two applies apart.
                Some(run) => runs::is_over(&self.api, run).await.unwrap_or(false),
                None => assignment.laptop.as_ref().is_none_or(|laptop| laptop.until < clock::now()),
            };
            ended.extend(is_over.then_some(assignment.id));
        }
        ended
    }
}

/// The pending commits whose reviews the ledger lacks, newest first.
fn without_reviews(ledger: &Ledger) -> Vec<&CommitId> {
    let pending: BTreeSet<_> =
        ledger.units.values().flat_map(|record| record.pending()).map(|own| own.sequence).collect();
    let commits = ledger.commits.iter().filter(|seen| pending.contains(&seen.sequence)).flat_map(|seen| seen.ids());
    commits.filter(|id| !ledger.merges.contains_key(id)).collect_vec().into_iter().rev().collect()
}
