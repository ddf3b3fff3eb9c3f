//! The environments that gate waves, and who approved them.

use anyhow::{Context, Result, ensure};
use serde_json::Value as Json;

use super::api::{Api, Error, segment};
use crate::repo::{config::Wave, setup::Environment};

/// `None` if there is no environment of that name.
pub async fn read(api: &Api, name: &str) -> Result<Option<Environment>, Error> {
    let found: Json = match api
        .get(&format!(
            "/repos/{}/environments/{}",
            api.repository,
            segment(name)
        ))
        .await
    {
        Err(Error::NotFound(_)) => return Ok(None),
        other => other?,
    };
    let rule = |kind: &str| {
        found["protection_rules"]
            .as_array()?
            .iter()
            .find(|rule| rule["type"] == kind)
    };
    let review_rule = rule("required_reviewers");
    let mut reviewers = Vec::new();
    for entry in review_rule
        .and_then(|rule| rule["reviewers"].as_array())
        .into_iter()
        .flatten()
    {
        let kind = entry["type"].as_str().unwrap_or("User").to_owned();
        let id = entry["reviewer"]["id"].as_u64().unwrap_or(0);
        reviewers.push((kind, id));
    }
    let policy = &found["deployment_branch_policy"];
    Ok(Some(Environment {
        reviewers,
        wait_minutes: rule("wait_timer")
            .and_then(|rule| rule["wait_timer"].as_u64())
            .unwrap_or(0),
        prevents_self_review: review_rule.is_some_and(|rule| rule["prevent_self_review"] == true),
        takes_protected_branches: policy["protected_branches"] == true,
        has_branch_patterns: policy["custom_branch_policies"] == true,
    }))
}

/// The wave's `gate` and `environment`. Each must exist, since GitHub would otherwise create it without protection.
pub async fn verify<'a>(api: &Api, wave: &'a Wave) -> Result<Vec<(&'a String, Environment)>> {
    let mut all = Vec::new();
    for name in wave.gate.iter().chain(&wave.environment) {
        let found = read(api, name)
            .await
            .context("cannot check an environment; the job needs `actions: read`")?;
        let environment = found.with_context(|| {
            format!(
                "wave {} names the environment `{name}`, which does not exist\n  fix: correct the name, or create it under Settings, Environments",
                wave.name
            )
        })?;
        ensure!(
            environment.has_reviewers() || wave.needs_reviewers_in() != Some(name),
            "wave {} needs approval, and the environment `{name}` has no required reviewers\n  fix: add some under Settings, Environments",
            wave.name
        );
        all.push((name, environment));
    }
    Ok(all)
}

pub async fn approvers(api: &Api, run: u64, environment: &str) -> Result<Vec<String>, Error> {
    reviewers(api, run, environment, "approved").await
}

pub async fn rejecters(api: &Api, run: u64, environment: &str) -> Result<Vec<String>, Error> {
    reviewers(api, run, environment, "rejected").await
}

async fn reviewers(
    api: &Api,
    run: u64,
    environment: &str,
    state: &str,
) -> Result<Vec<String>, Error> {
    let approvals: Vec<Json> = api
        .get(&format!(
            "/repos/{}/actions/runs/{run}/approvals",
            api.repository
        ))
        .await?;
    let mut logins = Vec::new();
    for approval in &approvals {
        let environments = approval["environments"].as_array().into_iter().flatten();
        let mut names = environments.filter_map(|approved| approved["name"].as_str());
        if approval["state"] == state
            && names.any(|name| name.eq_ignore_ascii_case(environment))
            && let Some(login) = approval["user"]["login"].as_str()
        {
            logins.push(login.to_owned());
        }
    }
    Ok(logins)
}
