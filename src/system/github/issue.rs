//! The one issue that shows a project's drift, found again by its label and a marker on its first line.

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::api::{Api, Error};
use crate::{
    formats::v1::markers,
    model::id::ProjectKey,
    system::http::{FailedTry, Tries},
};

/// Only those who may triage can set a label, so a stranger's issue is never taken for ours.
const LABEL: &str = "fleetrun:drift";
pub const OPENED: &str = "Opened the drift issue.";

#[derive(Deserialize)]
struct Issue {
    number: u64,
    body: Option<String>,
}

/// Opens, updates or closes the issue, and returns what was done. The issue stays open while it names any of `unseen`,
/// the units that could not be checked.
pub async fn keep(
    api: &Api,
    project: &ProjectKey,
    title: &str,
    markdown: &str,
    is_clean: bool,
    unseen: &[String],
) -> Result<&'static str, Error> {
    let marker = markers::drift_issue(project);
    let issues = format!("/repos/{}/issues", api.repository);
    let body = format!("{marker}\n{markdown}");
    // After an unclear failure the issue may have been opened after all, so each try looks for the issue again.
    let try_once = || async {
        let Some(issue) = find(api, &issues, &marker)
            .await
            .map_err(FailedTry::permanent)?
        else {
            if is_clean {
                return Ok("There is no drift, and no issue to close.");
            }
            let request = json!({"title": title, "body": body, "labels": [LABEL]});
            api.call::<Json>(Method::POST, &issues, Some(&request))
                .await
                .map_err(Error::retry_if_unsure)?;
            return Ok(OPENED);
        };
        if is_clean && issue.names_any(unseen) {
            return Ok(
                "The drift issue stays open, as it names a unit that could not be looked at.",
            );
        }
        let state = if is_clean { "closed" } else { "open" };
        let path = format!("{issues}/{}", issue.number);
        let request = json!({"body": body, "state": state});
        api.call::<Json>(Method::PATCH, path, Some(&request))
            .await
            .map_err(Error::retry_if_unsure)?;
        Ok(if is_clean {
            "Closed the drift issue."
        } else {
            "Updated the drift issue."
        })
    };
    Tries::default().run(try_once).await
}

/// The open drift issue that starts with `marker`. `issues` is the path of the repository's issues.
async fn find(api: &Api, issues: &str, marker: &str) -> Result<Option<Issue>, Error> {
    let open: Vec<Issue> = api
        .list(&format!("{issues}?state=open&labels={LABEL}"))
        .await?;
    Ok(open.into_iter().find(|issue| {
        issue
            .body
            .as_ref()
            .is_some_and(|body| body.starts_with(marker))
    }))
}

impl Issue {
    fn names_any(&self, units: &[String]) -> bool {
        self.body
            .as_ref()
            .is_some_and(|body| units.iter().any(|unit| body.contains(unit)))
    }
}
