//! The start of a rollout: whether its commit may go on, and which reviews it has.

use std::collections::{BTreeMap, BTreeSet, btree_map};

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::{Rollout, ensure_main_branch, report::newest_pulls};
use crate::{
    app::new_commits,
    formats::{artifacts::RunStateFile, v1::handoff::PackedOutputs},
    model::{change_name, id::CommitId},
    repo::affected::filter::Filter,
    rollout::{
        history,
        ledger::{Event, Ledger, due},
        reconcile,
        request::{RequestKind, RunRequest, Trigger},
        run::takeover,
        wave::RunState,
    },
    system::{
        clock,
        git::remote::Depth,
        github::{
            artifacts::Artifacts,
            environments,
            merges::{self, FoundReview, Lookup, Pull},
            runs,
        },
        secrets,
        store::Entry,
    },
};

/// Each commit costs up to three requests. The older ones are left to the next run.
const MAX_LOOKUPS: usize = 100;
/// How many commits without a review a manual run looks up again.
const MAX_REPEATED_LOOKUPS: usize = 5;

impl Rollout<'_> {
    /// `None` if a newer commit has been seen.
    pub(super) async fn begin(&self, request: RunRequest) -> Result<Option<RunStateFile>> {
        let state = self.first_state(request.at(&self.step.commit)).await?;
        Ok(state.map(|state| RunStateFile {
            state,
            outputs: PackedOutputs::default(),
        }))
    }

    async fn first_state(&self, request: RunRequest) -> Result<Option<RunState>> {
        let fleet = &self.fleet;
        let commit = &self.step.commit;
        let before = self.branch.read()?;
        Filter::new(&request.only)?.checked(fleet.units.keys().chain(before.units.keys()))?;
        if request.kind != RequestKind::Apply {
            return Ok(Some(RunState::new(commit.clone(), &before, request)));
        }
        ensure_main_branch(self.step, &fleet.config)?;
        let origin = &request.origin;
        if let Some(id) = &request.accept
            && origin.earlier.is_none()
        {
            let is_held = before
                .units
                .values()
                .filter_map(|record| record.held_plan())
                .any(|held| held.id == *id);
            ensure!(
                is_held,
                "no held plan has the id `{id}`\n  fix: take the id from the newest run, as the plans may have changed"
            );
        }
        let mut pushed = Vec::new();
        if origin.trigger == Trigger::Push
            && origin.earlier.is_none()
            && let Some(login) = origin.human()
        {
            pushed.push(Event::Pushed(commit.clone(), login.clone()));
        }
        let mut noted = before.clone();
        let Some(new_commits) = self.note_commits(&mut noted)? else {
            self.recorder
                .append(&self.subject("Note who merged"), |_| Ok(pushed.clone()))?;
            return Ok(None);
        };
        // No wave is applied if a later wave cannot be. Each wave's environments are checked again when its turn comes.
        if origin.is_fresh()
            && (!self.filter.is_everything() || !due::units(fleet, &noted, |_| true).is_empty())
        {
            for wave in &fleet.config.waves {
                environments::verify(&self.api, wave).await?;
            }
        }
        let mut learned = pushed.clone();
        learned.extend(
            self.learn_of_merges(&noted, &request, !pushed.is_empty())
                .await?,
        );
        let live_runs = self.live_runs(&before).await;

        let mut state = None;
        self.recorder.append_entry(|ledger| {
            let what = self.subject("Note what is due");
            state = None;
            let mut after = noted.clone();
            let mut events = new_commits.clone();
            if *ledger != before {
                after = ledger.clone();
                let Some(new_commits) = self.note_commits(&mut after)? else {
                    return Ok(Entry::new(what, pushed.clone()));
                };
                events = new_commits;
            }
            let now = clock::now();
            let mut record = |ledger: &mut Ledger, more: Vec<Event>| {
                ledger.record_all(&more, now);
                events.extend(more);
            };
            record(&mut after, learned.clone());
            let abandoned = takeover::in_actions(&after, &before, &live_runs, now);
            record(&mut after, abandoned);
            let mut new_state = RunState::new(commit.clone(), &after, request.clone());
            let requested = request.opening_events(fleet, &after);
            record(&mut after, requested);
            // This commit may end the rollout of an earlier pull request, or take the place of its comment.
            new_state.pulls = newest_pulls(&before).chain(newest_pulls(&after)).collect();
            let history = history::of_request(&request, commit, self.actor(&new_state, None), now);
            state = Some(new_state);
            events.extend(reconcile::upkeep(fleet, &after, now));
            Ok(Entry {
                history,
                ..Entry::new(what, events)
            })
        })?;
        self.messenger(fleet).note(&self.recorder);
        Ok(state)
    }

    /// What GitHub knows of the new commits: their reviews, and who merged them.
    async fn learn_of_merges(
        &self,
        ledger: &Ledger,
        request: &RunRequest,
        is_pusher_known: bool,
    ) -> Result<Vec<Event>> {
        let origin = &request.origin;
        let (found, pulls) = self.look_up(ledger, request).await?;
        let titled = pulls.into_iter().filter(|(_, pull)| !pull.title.is_empty());
        let titles = titled.map(|(commit, pull)| {
            Event::Titled(
                commit,
                secrets::scrubbed(change_name::title(&pull.title)),
                Some(pull.number),
            )
        });
        let is_by_the_queue =
            origin.trigger == Trigger::Push && origin.person.is_some() && origin.human().is_none();
        let lacks_its_merger = |commit: &CommitId| {
            is_by_the_queue || (!is_pusher_known && *commit == self.step.commit)
        };
        let mergers = self.mergers(ledger, &found, lacks_its_merger).await?;
        let reviews = found.into_iter().map(|(commit, found)| match found {
            FoundReview::Reviewed(merge) => Event::Reviewed(commit, merge),
            FoundReview::Unreviewed(pull) => Event::Unreviewed(commit, pull),
        });
        Ok(reviews
            .chain(titles)
            .chain(
                mergers
                    .into_iter()
                    .map(|(commit, login)| Event::Pushed(commit, login)),
            )
            .collect())
    }

    /// Each commit is looked up once, so the requests do not grow with what is waiting.
    async fn look_up(
        &self,
        ledger: &Ledger,
        request: &RunRequest,
    ) -> Result<(BTreeMap<CommitId, FoundReview>, Vec<(CommitId, Pull)>)> {
        let runner = self.step.runner;
        let origin = &request.origin;
        let lookup = Lookup {
            api: &self.api,
            project: runner.project(),
            branch: &self.fleet.config.github.branch,
            has_artifacts: Artifacts::of(runner)?.is_some(),
        };
        let (again, new): (Vec<_>, Vec<_>) = without_reviews(ledger)
            .into_iter()
            .partition(|commit| ledger.unreviewed.contains_key(commit));
        let is_retry = origin.trigger != Trigger::Push || runner.run_id().attempt > 1;
        let again = again
            .into_iter()
            .filter(|commit| origin.is_fresh() && (is_retry || **commit == self.step.commit));
        let commits = again
            .take(MAX_REPEATED_LOOKUPS)
            .chain(new.iter().copied())
            .take(MAX_LOOKUPS)
            .collect_vec();
        let repository = self.step.project.repository.reopen()?;
        let may_lag =
            |commit: &CommitId| new.contains(&commit) && repository.looks_merged_on_github(commit);
        let (mut found, pulls) = lookup.find(&commits, may_lag).await?;
        let may_lack_consent = ledger.units.iter().any(|(id, record)| {
            let is_held = record
                .failure
                .as_ref()
                .is_some_and(|failure| failure.is_held);
            !record.pending().is_empty() && (is_held || !self.fleet.units.contains_key(id))
        });
        if may_lack_consent && origin.is_fresh() && !ledger.merges.is_empty() {
            found.extend(lookup.relabelled(&ledger.merges).await?);
        }
        Ok((found, pulls))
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
        let unnamed = ledger
            .commits
            .iter()
            .filter(|seen| seen.pushed_by.is_none())
            .filter_map(|seen| seen.commit.as_ref());
        for commit in unnamed.filter(|commit| is_wanted(commit)) {
            let Some(number) = found.get(commit).and_then(FoundReview::pull) else {
                continue;
            };
            if let btree_map::Entry::Vacant(entry) = by_pull.entry(number) {
                entry.insert(merges::merged_by(&self.api, number).await?);
            }
            if let Some(login) = &by_pull[&number] {
                mergers.push((commit.clone(), login.clone()));
            }
        }
        Ok(mergers)
    }

    /// Makes this run's commit the head of `ledger`, which is a copy, and returns the events that did so. `None` if the
    /// commit is older than the head.
    fn note_commits(&self, ledger: &mut Ledger) -> Result<Option<Vec<Event>>> {
        if let Some(seen) = ledger.head().and_then(|head| head.commit.as_ref())
            && !self.is_at_or_after(seen)?
        {
            return Ok(None);
        }
        new_commits::catch_up(&self.step.project, ledger, &self.fleet).map(Some)
    }

    /// Whether this run's commit is `seen` or a newer commit. This fetches the commits between the two.
    fn is_at_or_after(&self, seen: &CommitId) -> Result<bool> {
        let repository = &self.step.project.repository;
        let commit = &self.step.commit;
        if new_commits::since(repository, commit, seen).is_some() {
            return Ok(true);
        }
        if repository.is_shallow() {
            repository.remote.fetch(&[commit], Depth::Whole)?;
        }
        // After a force push, only where the branch is now counts.
        Ok(repository.reopen()?.descends(commit, seen)
            || repository
                .remote
                .tip(&self.fleet.config.github.branch)?
                .as_ref()
                == Some(commit))
    }

    /// Of the other runs that have a wave reserved, those that may not be over.
    pub(super) async fn live_runs(&self, ledger: &Ledger) -> Vec<u64> {
        let mut live = Vec::new();
        for run in takeover::runs_to_ask_about(ledger, self.layout, self.step.runner.run_id().run) {
            if !runs::is_over(&self.api, run).await.unwrap_or(false) {
                live.push(run);
            }
        }
        live
    }
}

/// The pending commits whose reviews the ledger lacks, newest first.
fn without_reviews(ledger: &Ledger) -> Vec<&CommitId> {
    let pending: BTreeSet<_> = ledger
        .units
        .values()
        .flat_map(|record| record.pending())
        .map(|change| change.commit)
        .collect();
    let commits = ledger
        .commits
        .iter()
        .filter(|seen| pending.contains(&seen.number))
        .flat_map(|seen| seen.ids());
    commits
        .filter(|id| !ledger.merges.contains_key(id))
        .collect_vec()
        .into_iter()
        .rev()
        .collect()
}
