//! Loads the commits that the ledger has not seen.

use std::{collections::HashSet, mem};

use anyhow::Result;
use itertools::Itertools;

use super::{applied_configs::AppliedConfigs, project::Project};
use crate::{
    model::{id::CommitId, path::RepoPath, problem::Problem, time::Moment},
    repo::{
        affected::edits::EditFinder,
        check,
        fleet::{Fleet, cluster_edits},
    },
    rollout::{
        ledger::{Event, Ledger},
        new_commit::{self, NewCommit},
    },
    system::{
        clock,
        git::{Repository, remote::Depth},
        secrets, terminal,
    },
};

/// Of more new commits than this, the oldest count as one.
const MAX_LOADED: usize = 200;
/// A series that turns out not to be one has cost a load, so shorter ones are not tried.
const MIN_SERIES: usize = 6;
/// A head that is further back than this is taken to be on another branch.
const MAX_SEARCHED: usize = 10_000;

/// The first parents from `tip` back to `seen`, which is left out, oldest first. `None` if `seen` is not among them.
pub fn since(repository: &Repository, tip: &CommitId, seen: &CommitId) -> Option<Vec<CommitId>> {
    let parents = repository.first_parents(tip).take(MAX_SEARCHED);
    let mut commits = parents
        .take_while_inclusive(|commit| commit != seen)
        .collect_vec();
    if commits.pop()? != *seen {
        return None;
    }
    commits.reverse();
    Some(commits)
}

/// As `since`. A shallow checkout is given its history first, or no commit but the newest could ever be applied.
fn arrived_since(
    repository: &Repository,
    tip: &CommitId,
    seen: &CommitId,
) -> Result<Option<Vec<CommitId>>> {
    // The history may have been fetched since the repository was opened.
    let repository = repository.reopen()?;
    let arrived = since(&repository, tip, seen);
    if arrived.is_some() || !repository.is_shallow() {
        return Ok(arrived);
    }
    if let Err(error) = repository.remote.fetch(&[tip], Depth::Whole) {
        terminal::note(&format!(
            "warning: this checkout is too shallow to tell its new commits apart: {error:#}"
        ));
    }
    Ok(since(&repository.reopen()?, tip, seen))
}

/// Makes `head` the head of `ledger`, which is a copy, and returns the events that did so. `head` is the fleet of a
/// commit, or of the working tree.
pub fn catch_up(project: &Project, ledger: &mut Ledger, head: &Fleet) -> Result<Vec<Event>> {
    let repository = &project.repository;
    let now = clock::now();
    let tip = head.tree.commit.clone().or_else(|| repository.head());
    let is_uncommitted = head.tree.commit.is_none() && repository.clean_head()?.is_none();
    let seen = ledger.head().and_then(|head| head.commit.clone());
    let arrived = match tip.as_ref().zip(seen.as_ref()) {
        Some((tip, seen)) => arrived_since(repository, tip, seen)?,
        // The fleet was applied before its first commit, so every commit is new.
        None if ledger.head().is_some() => {
            let all = tip
                .iter()
                .flat_map(|tip| repository.first_parents(tip))
                .take(MAX_SEARCHED);
            Some(all.collect_vec().into_iter().rev().collect())
        }
        None => Some(Vec::new()),
    };
    let follows_head = arrived.is_some();
    let mut between = arrived.unwrap_or_default();
    between.retain(|commit| is_uncommitted || Some(commit) != tip.as_ref());
    let skipped = between
        .drain(..between.len().saturating_sub(MAX_LOADED))
        .collect_vec();

    let mut walk = CommitWalk {
        project,
        ledger,
        now,
        seen,
        follows_head,
        skipped,
        previous: None,
        events: Vec::new(),
    };
    let mut rest = &between[..];
    while !rest.is_empty() {
        let files = walk.edits_to_clusters(rest);
        let (series, later) = rest.split_at(files.len().max(1));
        walk.note_series(series, &files, head);
        rest = later;
    }
    walk.note(tip, is_uncommitted, head);

    // The commit before a unit's removal may not be known, as in a ledger of version 1.
    let removed = AppliedConfigs::load(
        project,
        walk.ledger,
        &new_commit::removed_from_unknown_waves(head, walk.ledger),
    );
    for (then, unit) in removed.units().into_values() {
        walk.record(new_commit::removal_events(head, then, unit));
    }
    Ok(walk.events)
}

/// Tells a ledger of new commits, oldest first.
struct CommitWalk<'a> {
    project: &'a Project,
    ledger: &'a mut Ledger,
    now: Moment,
    /// The ledger's head before the walk.
    seen: Option<CommitId>,
    /// Whether the next commit descends from the ledger's head.
    follows_head: bool,
    /// The commits that were passed over, and count as part of the next commit.
    skipped: Vec<CommitId>,
    /// The fleet of the commit that was noted last.
    previous: Option<Fleet>,
    /// All that has been recorded in `ledger`.
    events: Vec<Event>,
}

impl CommitWalk<'_> {
    /// The files of the first of `commits`, as long as each edits only clusters that none before it has edited.
    fn edits_to_clusters(&self, commits: &[CommitId]) -> Vec<Vec<RepoPath>> {
        let Some(clusters) = self
            .previous
            .as_ref()
            .and_then(|fleet| fleet.config.clusters.as_ref())
        else {
            return Vec::new();
        };
        let mut edited = HashSet::new();
        let mut is_new = |file: &RepoPath| {
            clusters.path.captures(file).is_some()
                && clusters.defaults.as_deref() != Some(file.name())
                && edited.insert(file.clone())
        };
        let files = |commit| {
            self.project
                .repository
                .modified_files(commit)
                .filter(|files| files.iter().all(&mut is_new))
        };
        commits.iter().map_while(files).collect()
    }

    /// `files` are those that each of `commits` modifies, if there are several.
    fn note_series(&mut self, commits: &[CommitId], files: &[Vec<RepoPath>], head: &Fleet) {
        if commits.len() >= MIN_SERIES {
            if self.note_at_once(commits, files).is_none() {
                let half = commits.len() / 2;
                self.note_series(&commits[..half], &files[..half], head);
                self.note_series(&commits[half..], &files[half..], head);
            }
            return;
        }
        for commit in commits {
            match load(self.project, commit, self.previous.as_ref().or(Some(head))) {
                Some(fleet) if is_sound(&fleet) => {
                    self.note(Some(commit.clone()), false, &fleet);
                    self.previous = Some(fleet);
                }
                _ => self.skipped.push(commit.clone()),
            }
        }
    }

    /// Loads only the last commit. `None` if that does not tell what each has done, and then nothing is noted.
    fn note_at_once(&mut self, commits: &[CommitId], files: &[Vec<RepoPath>]) -> Option<()> {
        let before = self.previous.as_ref().filter(|_| self.skipped.is_empty())?;
        let after = load(self.project, commits.last()?, Some(before))?;
        let units =
            cluster_edits::units_by_commit(before, &after, files).filter(|_| is_sound(&after))?;
        let before = self.previous.take()?;
        let finder = EditFinder::new(&before, &after);
        for (commit, units) in commits.iter().zip(units) {
            let new = NewCommit {
                commit: Some(commit.clone()),
                is_uncommitted: false,
                follows_head: true,
                skipped: Vec::new(),
                fleet: &after,
                previous: Some(&before),
            };
            self.record(new.events_in_a_series(self.ledger, &finder, &units, self.now));
            self.note_the_title();
        }
        drop(finder);
        self.previous = Some(after);
        Some(())
    }

    fn note(&mut self, commit: Option<CommitId>, is_uncommitted: bool, fleet: &Fleet) {
        let mut previous = self.previous.take();
        if previous.is_none()
            && let Some(seen) = &self.seen
            && new_commit::needs_previous(
                self.ledger,
                fleet,
                is_uncommitted || commit.as_ref() != Some(seen),
            )
        {
            previous = load(self.project, seen, Some(fleet));
        }
        let follows_head = mem::replace(&mut self.follows_head, true);
        let skipped = mem::take(&mut self.skipped);
        let new = NewCommit {
            commit,
            is_uncommitted,
            follows_head,
            skipped,
            fleet,
            previous: previous.as_ref(),
        };
        self.record(new.events(self.ledger, self.now));
        self.note_the_title();
    }

    fn note_the_title(&mut self) {
        if let Some(head) = self.ledger.head().filter(|head| head.title.is_empty())
            && let Some(commit) = head.commit.clone()
            && let Ok((title, pull)) = self.project.repository.title_of(&commit)
            && !title.is_empty()
        {
            self.record(vec![Event::Titled(commit, secrets::scrubbed(title), pull)]);
        }
    }

    fn record(&mut self, events: Vec<Event>) {
        self.ledger.record_all(&events, self.now);
        self.events.extend(events);
    }
}

/// `None` if the commit cannot be fetched or loaded.
fn load(project: &Project, commit: &CommitId, earlier: Option<&Fleet>) -> Option<Fleet> {
    let commit = project.fetch_commit(commit).ok()?;
    let tree = project.tree(Some(&commit)).ok()?;
    project.load(&tree, earlier).ok()
}

fn is_sound(fleet: &Fleet) -> bool {
    !check::before_running(fleet, None, &Default::default())
        .iter()
        .any(Problem::is_error)
}
