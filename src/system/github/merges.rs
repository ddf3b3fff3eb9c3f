//! The pull requests behind commits of the main branch, and the reviews that they left.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{
    api::{Api, Error},
    artifacts,
};
use crate::{
    formats::v1::review,
    model::id::{CommitId, ProjectKey, PullNumber},
    rollout::reviews::{DESTROY_LABEL, Merge, Merges, Reviews},
    system::{http, terminal},
};

#[derive(Deserialize)]
pub struct Pull {
    pub number: PullNumber,
    pub state: String,
    pub merged_at: Option<String>,
    pub head: Tip,
    base: Tip,
    labels: Vec<Label>,
}

#[derive(Deserialize)]
pub struct Tip {
    pub sha: CommitId,
    #[serde(rename = "ref")]
    pub branch: String,
    pub repo: Option<Repository>,
}

#[derive(Deserialize)]
pub struct Repository {
    pub full_name: String,
}

#[derive(Deserialize)]
struct Label {
    name: String,
}

#[derive(Deserialize)]
struct Listing {
    artifacts: Vec<Artifact>,
}

#[derive(Deserialize)]
struct Artifact {
    id: u64,
    expired: bool,
    created_at: Option<String>,
    digest: Option<String>,
    workflow_run: Option<Run>,
}

#[derive(Deserialize)]
struct Run {
    head_sha: Option<CommitId>,
}

/// Finds the merged pull requests behind `commits`, with their reviews. The second map gives each commit's pull
/// request, whether or not it has a review.
/// Of a pull request whose reviews are `kept` already, only the label is read again.
pub async fn find<'a>(
    api: &Api,
    project: &ProjectKey,
    branch: &str,
    kept: &Merges,
    commits: impl Iterator<Item = &'a CommitId>,
) -> Result<(Merges, BTreeMap<CommitId, PullNumber>)> {
    let (mut merges, mut numbers) = (Merges::new(), BTreeMap::new());
    let mut known: BTreeMap<PullNumber, Option<Arc<Merge>>> = BTreeMap::new();
    for commit in commits {
        let pulls: Vec<Pull> = match api.list(&format!("/repos/{}/commits/{commit}/pulls", api.repository)).await {
            // A force push may have taken the commit away.
            Err(Error::NotFound(_) | Error::Rejected(_)) => Vec::new(),
            other => other.context("cannot find a commit's pull request; the job needs `pull-requests: write`")?,
        };
        let Some(pull) = pulls.iter().find(|pull| pull.merged_at.is_some() && pull.base.branch == branch) else {
            continue;
        };
        numbers.insert(commit.clone(), pull.number);
        if let Entry::Vacant(entry) = known.entry(pull.number) {
            let has_destroy_label = pull.labels.iter().any(|label| label.name.eq_ignore_ascii_case(DESTROY_LABEL));
            let reviews = match kept.values().find(|merge| merge.number == pull.number) {
                Some(merge) => Some(merge.reviews.clone()),
                None => reviews(api, project, pull).await?,
            };
            entry.insert(reviews.map(|reviews| Arc::new(Merge { number: pull.number, has_destroy_label, reviews })));
        }
        merges.extend(known[&pull.number].clone().map(|merge| (commit.clone(), merge)));
    }
    Ok((merges, numbers))
}

async fn reviews(api: &Api, project: &ProjectKey, pull: &Pull) -> Result<Option<Reviews>> {
    let (head, artifacts) = (&pull.head.sha, format!("/repos/{}/actions/artifacts", api.repository));
    let listing: Listing = api
        .get(&format!("{artifacts}?name={}&per_page=100", review::artifact_name(project, head)))
        .await
        .context("cannot look for a review; the job needs `actions: read`")?;
    // Check the run's commit, since any run may upload under any name. Check the time too, since nobody reviewed a plan
    // that was made after the merge.
    let is_seen = |artifact: &&Artifact| {
        artifact.workflow_run.as_ref().and_then(|run| run.head_sha.as_ref()) == Some(head)
            && artifact.created_at.is_some()
            && artifact.created_at <= pull.merged_at
    };
    let found = listing.artifacts.iter().filter(is_seen).max_by_key(|artifact| &artifact.created_at);
    let read = match found {
        None => Err(anyhow::anyhow!("its last commit was not planned before the merge")),
        Some(Artifact { expired: true, .. }) => Err(anyhow::anyhow!("it has expired")),
        Some(artifact) => {
            let address = api.redirect(&format!("{artifacts}/{}/zip", artifact.id)).await?;
            let blob = artifacts::fetch(&http::client()?, &address).await?;
            artifacts::unzip(blob, artifact.digest.as_deref(), review::FILE)
                .and_then(|bytes| review::read(&bytes, head))
        }
    };
    Ok(read.map_err(|cause| terminal::note(&format!("Pull request {} has no review: {cause:#}", pull.number))).ok())
}
