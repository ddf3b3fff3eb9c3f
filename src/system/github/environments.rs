//! The environments that gate waves, and who approved them.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;

use super::api::{Api, Error, segment};
use crate::repo::config::Wave;

/// Checks that the wave's environment exists, since GitHub would otherwise create it without protection. Returns
/// whether it has required reviewers.
pub async fn verify(api: &Api, wave: &Wave) -> Result<bool> {
    let Some(name) = &wave.environment else { return Ok(false) };
    let environment: Json = match api.get(&format!("/repos/{}/environments/{}", api.repository, segment(name))).await {
        Err(Error::NotFound(_)) => bail!(
            "wave {} names the environment `{name}`, which does not exist\n  fix: correct the name, or create it under Settings, Environments",
            wave.name
        ),
        other => other.context("cannot check an environment; the job needs `actions: read`")?,
    };
    let mut rules = environment["protection_rules"].as_array().into_iter().flatten();
    let has_reviewers = rules.any(|rule| rule["type"] == "required_reviewers" && !rule["reviewers"][0].is_null());
    ensure!(
        has_reviewers || !wave.approval,
        "wave {} needs approval, and the environment `{name}` has no required reviewers\n  fix: add some under Settings, Environments",
        wave.name
    );
    Ok(has_reviewers)
}

pub async fn approver(api: &Api, run: u64, environment: &str) -> Result<Option<String>, Error> {
    let approvals: Vec<Json> = api.get(&format!("/repos/{}/actions/runs/{run}/approvals", api.repository)).await?;
    let is_for_it = |approval: &&Json| {
        let mut names =
            approval["environments"].as_array().into_iter().flatten().filter_map(|own| own["name"].as_str());
        approval["state"] == "approved" && names.any(|name| name.eq_ignore_ascii_case(environment))
    };
    Ok(approvals.iter().find(is_for_it).and_then(|approval| approval["user"]["login"].as_str()).map(str::to_owned))
}
