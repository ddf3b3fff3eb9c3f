//! Runs of the repository's workflows, and their jobs.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::api::{Api, Error};

#[derive(Deserialize)]
pub struct Job {
    pub name: String,
    status: String,
    conclusion: Option<String>,
    runner_name: Option<String>,
    started_at: Option<String>,
    completed_at: Option<String>,
    #[serde(default)]
    steps: Vec<Json>,
}

impl Job {
    pub fn is_running(&self) -> bool {
        self.status == "in_progress"
    }

    /// Whether the job waits for reviewers, a timer or a concurrency group.
    pub fn is_waiting(&self) -> bool {
        matches!(self.status.as_str(), "waiting" | "pending")
    }

    /// A job that is rejected, evicted or skipped never gets a runner.
    pub fn has_started(&self) -> bool {
        self.is_running()
            || !self.steps.is_empty()
            || self
                .runner_name
                .as_ref()
                .is_some_and(|name| !name.is_empty())
    }

    /// GitHub also reports a job as cancelled when its time is up, after `limit_minutes`. Such a job does not count.
    pub fn is_cancelled(&self, limit_minutes: usize) -> bool {
        let timed_out = self
            .duration()
            .is_some_and(|duration| duration.as_secs() / 60 >= limit_minutes as u64);
        self.conclusion.as_deref() == Some("cancelled") && !timed_out
    }

    fn duration(&self) -> Option<Duration> {
        let start: Timestamp = self.started_at.as_ref()?.parse().ok()?;
        let end: Timestamp = self.completed_at.as_ref()?.parse().ok()?;
        Duration::try_from(end.duration_since(start)).ok()
    }
}

/// A run that has been deleted is over.
pub async fn is_over(api: &Api, run: u64) -> Result<bool, Error> {
    match api
        .get::<Json>(&format!("/repos/{}/actions/runs/{run}", api.repository))
        .await
    {
        Err(Error::NotFound(_)) => Ok(true),
        other => Ok(other?["status"] == "completed"),
    }
}

/// The jobs of the latest attempt, unless another attempt is named.
pub async fn jobs(api: &Api, run: u64, attempt: Option<u64>) -> Result<Vec<Job>, Error> {
    let attempt = attempt
        .map(|attempt| format!("/attempts/{attempt}"))
        .unwrap_or_default();
    api.list_under(
        &format!("/repos/{}/actions/runs/{run}{attempt}/jobs", api.repository),
        "jobs",
    )
    .await
}

pub async fn cancel(api: &Api, run: u64) -> Result<(), Error> {
    let path = format!("/repos/{}/actions/runs/{run}/cancel", api.repository);
    match api.repeat::<Json>(Method::POST, &path, None).await {
        Ok(_) | Err(Error::Rejected(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Starting a run twice does no harm, since the second finds the first one's assignment.
pub async fn start(api: &Api, workflow: &str, branch: &str, inputs: Json) -> Result<()> {
    let path = format!(
        "/repos/{}/actions/workflows/{workflow}.yml/dispatches",
        api.repository
    );
    let request = json!({"ref": format!("refs/heads/{branch}"), "inputs": inputs});
    api.repeat::<Json>(Method::POST, &path, Some(&request))
        .await?;
    Ok(())
}

/// `position` is `enable` or `disable`. Enabling also revives a schedule that has expired after 60 idle days.
pub async fn switch(api: &Api, workflow: &str, position: &str) -> Result<(), Error> {
    let path = format!(
        "/repos/{}/actions/workflows/{workflow}.yml/{position}",
        api.repository
    );
    api.repeat::<Json>(Method::PUT, &path, None).await.map(drop)
}

#[derive(Deserialize)]
pub struct ListedRun {
    id: u64,
    status: String,
    pub path: String,
    pub event: String,
    pub display_title: String,
}

impl ListedRun {
    /// Whether none of its jobs has had a runner yet. Such a run may be listed as in progress.
    pub async fn is_queued(&self, api: &Api) -> Result<bool, Error> {
        Ok(match self.status.as_str() {
            "queued" => true,
            "in_progress" => !jobs(api, self.id, None).await?.iter().any(Job::has_started),
            _ => false,
        })
    }
}

/// Of any workflow.
pub async fn newest(api: &Api) -> Result<Vec<ListedRun>, Error> {
    #[derive(Deserialize)]
    struct ListedRuns {
        workflow_runs: Vec<ListedRun>,
    }
    let path = format!("/repos/{}/actions/runs?per_page=100", api.repository);
    Ok(api.get::<ListedRuns>(&path).await?.workflow_runs)
}
