//! The one issue that shows a project's drift, found again by its label and a marker on its first line.

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::api::{Api, Error};
use crate::{formats::v1::markers, model::id::ProjectKey, system::http::Tries};

/// Only those who may triage can set a label, so a stranger's issue is never taken for ours.
const LABEL: &str = "fleetrun:drift";

#[derive(Deserialize)]
struct Issue {
    number: u64,
    body: Option<String>,
}

/// Opens, updates or closes the issue, and returns what was done. It stays open while it names any of `unseen`, the
/// units that could not be checked.
pub async fn keep(
    api: &Api,
    project: &ProjectKey,
    title: &str,
    markdown: &str,
    is_clean: bool,
    unseen: &[String],
) -> Result<&'static str, Error> {
    let marker = markers::drift_issue(project);
    let (issues, body) = (format!("/repos/{}/issues", api.repository), format!("{marker}\n{markdown}"));
    let mut tries = Tries::default();
    loop {
        let open: Vec<Issue> = api.list(&format!("{issues}?state=open&labels={LABEL}")).await?;
        let (method, path, change, done) = match open
            .iter()
            .find(|issue| issue.body.as_ref().is_some_and(|body| body.starts_with(&marker)))
        {
            None if is_clean => return Ok("There is no drift, and no issue to close."),
            None => (
                Method::POST,
                issues.clone(),
                json!({"title": title, "body": body, "labels": [LABEL]}),
                "Opened the drift issue.",
            ),
            Some(Issue { body: Some(body), .. }) if is_clean && unseen.iter().any(|name| body.contains(name)) => {
                return Ok("The drift issue stays open, as it names a unit that could not be looked at.");
            }
            Some(issue) => {
                let (state, done) =
                    if is_clean { ("closed", "Closed the drift issue.") } else { ("open", "Updated the drift issue.") };
                (Method::PATCH, format!("{issues}/{}", issue.number), json!({"body": body, "state": state}), done)
            }
        };
        match api.call::<Json>(method, path, Some(&change)).await {
            // It may have been opened after all: look again.
            Err(Error::Unsure(said)) if tries.again(&said, None).await => {}
            other => return other.map(|_| done),
        }
    }
}
