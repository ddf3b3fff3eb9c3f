//! The pull requests behind commits of the main branch, and the reviews that they left.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use backon::RetryableWithContext;
use itertools::Itertools;
use serde::Deserialize;

use super::{
    api::{Api, Error, segment},
    artifacts,
    comment::Thread,
    event::EventSource,
    results,
};
use crate::{
    formats::v1::{markers::Topic, review},
    model::id::{CommitId, ProjectKey, PullNumber, RunId},
    rollout::reviews::{DESTROY_LABEL, Merge, Merges, Reviews},
    system::{
        http::{self, Tries},
        terminal,
    },
};

/// The waits for a lookup that lags.
const LAG_SECONDS: [u64; 5] = [2, 4, 8, 16, 30];
const NO_ACCESS: &str = "cannot find a commit's pull request; the job needs `pull-requests: write`";

#[derive(Clone, Deserialize)]
pub struct Pull {
    pub number: PullNumber,
    #[serde(default)]
    pub title: String,
    pub state: String,
    pub merged_at: Option<String>,
    merge_commit_sha: Option<CommitId>,
    pub head: Tip,
    base: Tip,
    labels: Vec<Label>,
}

#[derive(Clone, Deserialize)]
pub struct Tip {
    pub sha: CommitId,
    #[serde(rename = "ref")]
    pub branch: String,
    pub repo: Option<ApiRepository>,
}

#[derive(Clone, Deserialize)]
pub struct ApiRepository {
    id: Option<u64>,
    pub full_name: String,
}

#[derive(Clone, Deserialize)]
struct Label {
    name: String,
}

#[derive(Deserialize)]
struct ArtifactListing {
    artifacts: Vec<Artifact>,
}

#[derive(Deserialize)]
struct Artifact {
    id: u64,
    expired: bool,
    created_at: Option<String>,
    digest: Option<String>,
    workflow_run: Option<ApiRun>,
}

#[derive(Deserialize)]
struct ApiRun {
    head_sha: Option<CommitId>,
    head_branch: Option<String>,
    head_repository_id: Option<u64>,
}

/// Looks for the pull requests that were merged into one branch.
pub struct Lookup<'a> {
    pub api: &'a Api,
    pub project: ProjectKey,
    pub branch: &'a str,
    /// Whether the server keeps artifacts. Otherwise a review is in the plan's comment.
    pub has_artifacts: bool,
}

type PullsByCommit<'c> = BTreeMap<&'c CommitId, Pull>;

/// Why one round of looking for the commits' pull requests was not enough.
enum LookupError<'c> {
    /// GitHub does not know every pull request yet. Holds the pull requests that were found by their last commit.
    Lagging(Vec<(&'c CommitId, Pull)>),
    Failed(anyhow::Error),
}

/// The review and the pull request behind one commit.
pub enum FoundReview {
    Reviewed(Arc<Merge>),
    Unreviewed(Option<PullNumber>),
}

impl FoundReview {
    pub fn pull(&self) -> Option<PullNumber> {
        match self {
            Self::Reviewed(merge) => Some(merge.number),
            Self::Unreviewed(number) => *number,
        }
    }
}

/// Who merged the pull request. A list of pull requests leaves that out.
pub async fn merged_by(api: &Api, number: PullNumber) -> Result<Option<String>> {
    let pull: serde_json::Value = api
        .get(&format!("/repos/{}/pulls/{number}", api.repository))
        .await
        .context(NO_ACCESS)?;
    Ok(pull["merged_by"]["login"].as_str().map(str::to_owned))
}

impl Pull {
    fn has_destroy_label(&self) -> bool {
        self.labels
            .iter()
            .any(|label| label.name.eq_ignore_ascii_case(DESTROY_LABEL))
    }
}

impl Lookup<'_> {
    /// Also returns the pull request behind each commit that has one. `looks_merged` says whether a commit bears the marks of GitHub's merge button.
    pub async fn find(
        &self,
        commits: &[&CommitId],
        looks_merged: impl Fn(&CommitId) -> bool,
    ) -> Result<(BTreeMap<CommitId, FoundReview>, Vec<(CommitId, Pull)>)> {
        let pulls = self.pulls(commits, looks_merged).await?;
        let mut merges = BTreeMap::new();
        for pull in pulls.values().unique_by(|pull| pull.number) {
            let number = pull.number;
            match self.reviews(pull).await? {
                Ok(reviews) => {
                    let merge = Merge {
                        number,
                        has_destroy_label: pull.has_destroy_label(),
                        reviews,
                    };
                    merges.insert(number, Arc::new(merge));
                }
                Err(cause) => {
                    terminal::note(&format!("Pull request {number} has no review: {cause:#}"))
                }
            }
        }
        let mut found = BTreeMap::new();
        for &commit in commits {
            let number = pulls.get(commit).map(|pull| pull.number);
            let review = match number.and_then(|number| merges.get(&number)) {
                Some(merge) => FoundReview::Reviewed(merge.clone()),
                None => FoundReview::Unreviewed(number),
            };
            found.insert(commit.clone(), review);
        }
        let pulls = pulls
            .into_iter()
            .map(|(commit, pull)| (commit.clone(), pull));
        Ok((found, pulls.collect()))
    }

    /// The merges in `kept` whose label has changed. A label counts as an update, so one request finds them.
    pub async fn relabelled(&self, kept: &Merges) -> Result<BTreeMap<CommitId, FoundReview>> {
        let recent = self.recently_updated().await?;
        let mut changed = BTreeMap::new();
        for (commit, merge) in kept.iter() {
            let Some(pull) = recent.iter().find(|pull| pull.number == merge.number) else {
                continue;
            };
            let has_destroy_label = pull.has_destroy_label();
            if has_destroy_label != merge.has_destroy_label {
                let relabelled = Merge {
                    has_destroy_label,
                    ..Merge::clone(merge)
                };
                changed.insert(commit.clone(), FoundReview::Reviewed(Arc::new(relabelled)));
            }
        }
        Ok(changed)
    }

    /// For a while after a merge, GitHub may not know a commit's pull request, so a lookup that lags is repeated.
    async fn pulls<'c>(
        &self,
        commits: &[&'c CommitId],
        looks_merged: impl Fn(&CommitId) -> bool,
    ) -> Result<PullsByCommit<'c>> {
        let try_once = |mut found: PullsByCommit<'c>| async {
            let outcome = self.add_pulls(&mut found, commits, &looks_merged).await;
            (found, outcome)
        };
        let (mut found, outcome) = try_once
            .retry(LAG_SECONDS.map(Duration::from_secs).into_iter())
            .context(PullsByCommit::new())
            .when(|error| matches!(error, LookupError::Lagging(_)))
            .notify(|_, wait| {
                http::note_retry("GitHub does not know a commit's pull request yet", wait)
            })
            .await;
        match outcome {
            Ok(()) => {}
            Err(LookupError::Lagging(by_last_commit)) => found.extend(by_last_commit),
            Err(LookupError::Failed(error)) => return Err(error),
        }
        Ok(found)
    }

    /// Looks once for the pull request of each commit that `found` lacks.
    async fn add_pulls<'c>(
        &self,
        found: &mut PullsByCommit<'c>,
        commits: &[&'c CommitId],
        looks_merged: &impl Fn(&CommitId) -> bool,
    ) -> Result<(), LookupError<'c>> {
        let wanted = commits
            .iter()
            .copied()
            .filter(|commit| !found.contains_key(commit))
            .collect_vec();
        let mut missing = Vec::new();
        for commit in wanted {
            if let Some(pull) = self.pull_of(commit).await.map_err(LookupError::Failed)? {
                found.insert(commit, pull);
            } else {
                missing.push(commit);
            }
        }
        if missing.is_empty() {
            return Ok(());
        }

        // A pull request knows its last commit, even while GitHub cannot find the pull request from that commit.
        let recent = self.recently_updated().await.map_err(LookupError::Failed)?;
        let mut by_last_commit = Vec::new();
        for &commit in &missing {
            if let Some(pull) = recent
                .iter()
                .find(|pull| pull.merge_commit_sha.as_ref() == Some(commit))
            {
                by_last_commit.push((commit, pull.clone()));
            }
        }
        let is_lagging =
            !by_last_commit.is_empty() || missing.iter().any(|commit| looks_merged(commit));
        if is_lagging && by_last_commit.len() < missing.len() {
            return Err(LookupError::Lagging(by_last_commit));
        }
        found.extend(by_last_commit);
        Ok(())
    }

    async fn pull_of(&self, commit: &CommitId) -> Result<Option<Pull>> {
        let pulls: Vec<Pull> = match self
            .api
            .list(&format!(
                "/repos/{}/commits/{commit}/pulls",
                self.api.repository
            ))
            .await
        {
            // A force push may have taken the commit away.
            Err(Error::NotFound(_) | Error::Rejected(_)) => Vec::new(),
            other => other.context(NO_ACCESS)?,
        };
        Ok(pulls.into_iter().find(|pull| self.is_merged(pull)))
    }

    async fn recently_updated(&self) -> Result<Vec<Pull>> {
        let query = format!(
            "state=closed&base={}&sort=updated&direction=desc&per_page=100",
            segment(self.branch)
        );
        let pulls: Vec<Pull> = self
            .api
            .get(&format!("/repos/{}/pulls?{query}", self.api.repository))
            .await
            .context(NO_ACCESS)?;
        Ok(pulls
            .into_iter()
            .filter(|pull| self.is_merged(pull))
            .collect())
    }

    fn is_merged(&self, pull: &Pull) -> bool {
        pull.merged_at.is_some() && pull.base.branch == self.branch
    }

    /// The inner error says why there is no review. Nobody reviewed a plan that was made after the merge.
    async fn reviews(&self, pull: &Pull) -> Result<Result<Reviews>> {
        let read = |bytes: Vec<u8>| review::read(&bytes, &pull.head.sha, pull.number);
        let mut outcome = Err(anyhow!("its last commit was not planned before the merge"));
        if !self.has_artifacts {
            let thread = Thread {
                api: self.api,
                number: pull.number,
                project: self.project.clone(),
                topic: Topic::Plan,
                run: RunId { run: 0, attempt: 0 },
            };
            if let Some(comment) = thread.find().await?
                && comment.updated_at.is_some()
                && comment.updated_at <= pull.merged_at
            {
                outcome = review::from_comment(&comment.body).and_then(read);
            }
            return Ok(outcome);
        }
        let listing = ArtifactListing::of(
            self.api,
            &review::artifact_name(&self.project, &pull.head.sha),
        )
        .await;
        let listing = listing.context("cannot look for a review; the job needs `actions: read`")?;
        // Any run may upload under any name.
        let is_seen = |artifact: &&Artifact| {
            artifact
                .workflow_run
                .as_ref()
                .is_some_and(|run| run.is_for(&pull.head))
                && artifact.created_at.is_some()
                && artifact.created_at <= pull.merged_at
        };
        for artifact in listing
            .artifacts
            .iter()
            .filter(is_seen)
            .sorted_by_key(|artifact| &artifact.created_at)
            .rev()
        {
            let Some(blob) = artifact.download(self.api, Tries::PATIENT).await? else {
                return Ok(Err(anyhow!("it has expired")));
            };
            outcome =
                artifacts::unzip(blob, artifact.digest.as_deref(), review::FILE).and_then(read);
            // Only another pull request's review is passed over, since an older review of this pull request is not what
            // reviewers saw.
            if !outcome
                .as_ref()
                .is_err_and(|error| error.is::<review::OfAnotherPull>())
            {
                break;
            }
        }
        Ok(outcome)
    }
}

/// The `file` of the newest artifact of this name that a run for `source` has left. Any run may upload under any name.
pub async fn newest_artifact(
    api: &Api,
    name: &str,
    source: &EventSource,
    file: &str,
) -> Result<Option<Vec<u8>>> {
    let listing = ArtifactListing::of(api, name).await?;
    let newest = listing
        .artifacts
        .iter()
        .filter(|artifact| {
            artifact
                .workflow_run
                .as_ref()
                .is_some_and(|run| run.is_from(source))
        })
        .max_by_key(|artifact| (&artifact.created_at, artifact.id));
    let Some(newest) = newest else {
        return Ok(None);
    };
    let Some(blob) = newest.download(api, Tries::default()).await? else {
        return Ok(None);
    };
    artifacts::unzip(blob, newest.digest.as_deref(), file).map(Some)
}

impl ArtifactListing {
    async fn of(api: &Api, name: &str) -> Result<Self, Error> {
        api.get(&format!(
            "/repos/{}/actions/artifacts?name={name}&per_page=100",
            api.repository
        ))
        .await
    }
}

impl Artifact {
    /// `None` if the artifact has expired.
    async fn download(&self, api: &Api, tries: Tries) -> Result<Option<Vec<u8>>> {
        if self.expired {
            return Ok(None);
        }
        match api
            .redirect(&format!(
                "/repos/{}/actions/artifacts/{}/zip",
                api.repository, self.id
            ))
            .await
        {
            Err(Error::NotFound(_)) => Ok(None),
            address => results::fetch(&http::client()?, &address?, tries)
                .await
                .map(Some),
        }
    }
}

impl ApiRun {
    fn is_for(&self, head: &Tip) -> bool {
        let repositories = self
            .head_repository_id
            .zip(head.repo.as_ref().and_then(|repo| repo.id));
        self.head_sha.as_ref() == Some(&head.sha)
            && self
                .head_branch
                .as_ref()
                .is_none_or(|branch| *branch == head.branch)
            && repositories.is_none_or(|(of_run, of_head)| of_run == of_head)
    }

    fn is_from(&self, source: &EventSource) -> bool {
        self.head_branch.is_some()
            && self.head_branch == source.branch
            && source
                .repository
                .is_none_or(|repository| self.head_repository_id == Some(repository))
    }
}
