//! Reads the settings of a repository that `fleetrun doctor` checks.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value as Json;

use super::{
    api::{Api, Error, segment},
    environments,
};
use crate::repo::{
    config::Config,
    setup::{
        self, ActionBinary, BranchPolicy, EnvironmentSettings, RepositorySettings, SetupNames,
    },
};

pub async fn read(
    api: &Api,
    config: &Config,
    names: &SetupNames<'_>,
) -> Result<RepositorySettings> {
    let top = format!("/repos/{}", api.repository);
    let repository: Json = api.get(&top).await.with_context(|| {
        format!(
            "cannot read {}\n  fix: check the token; or pass `--repo OWNER/NAME`, and set GH_HOST for another server",
            api.repository
        )
    })?;
    let mut found = BTreeMap::new();
    for name in setup::environments_of(config) {
        let Some(protection) = environments::read(api, name).await? else {
            continue;
        };
        let path = format!("{top}/environments/{}", segment(name));
        let policies = if protection.has_branch_patterns {
            api.list_under::<Json>(
                &format!("{path}/deployment-branch-policies"),
                "branch_policies",
            )
            .await?
        } else {
            Vec::new()
        };
        let policy = |listed: &Json| BranchPolicy {
            id: listed["id"].as_u64().unwrap_or_default(),
            pattern: listed["name"].as_str().unwrap_or_default().to_owned(),
            is_for_tags: listed["type"] == "tag",
        };
        let policies = policies.iter().map(policy).collect();
        let secrets = secrets(api, &format!("{path}/secrets")).await?;
        found.insert(
            name.clone(),
            EnvironmentSettings {
                protection,
                policies,
                secrets,
            },
        );
    }
    let organization_secrets = if repository["owner"]["type"] == "Organization" {
        secrets(api, &format!("{top}/actions/organization-secrets")).await?
    } else {
        Some(BTreeSet::new())
    };
    let repository_secrets = secrets(api, &format!("{top}/actions/secrets")).await?;
    let all_secrets = match (repository_secrets, organization_secrets) {
        (Some(of_repository), Some(of_organization)) => Some(&of_repository | &of_organization),
        _ => None,
    };

    let rules = async |branch: &str| {
        allowed(
            api.list::<Json>(&format!("{top}/rules/branches/{}", segment(branch)))
                .await,
        )
    };
    let on_main = rules(&config.github.branch).await?;
    let on_ledger = rules(names.ledger_branch).await?;
    let by_rulesets = on_main
        .iter()
        .flatten()
        .filter_map(|rule| rule["parameters"]["required_status_checks"].as_array());
    let main = allowed(
        api.get::<Json>(&format!(
            "{top}/branches/{}",
            segment(&config.github.branch)
        ))
        .await,
    )?
    .unwrap_or_default();
    let classic = main["protection"]["required_status_checks"]["contexts"]
        .as_array()
        .into_iter()
        .flatten();
    let label = allowed(
        api.get::<Json>(&format!("{top}/labels/{}", segment(names.destroy_label)))
            .await,
    )?;
    Ok(RepositorySettings {
        repository: api.repository.clone(),
        default_branch: repository["default_branch"]
            .as_str()
            .unwrap_or_default()
            .to_owned(),
        environments: found,
        secrets: all_secrets,
        required_checks: texts(by_rulesets.flatten(), "context")
            .chain(classic.filter_map(Json::as_str).map(Into::into))
            .collect(),
        is_main_protected: main["protection"]["enabled"] == true,
        ledger_rules: on_ledger.unwrap_or_default(),
        action_binary: action_binary(api, config).await?,
        subject_template: allowed(
            api.get(&format!("{top}/actions/oidc/customization/sub"))
                .await,
        )?
        .unwrap_or_default(),
        has_destroy_label: label.is_some(),
    })
}

async fn action_binary(api: &Api, config: &Config) -> Result<Option<ActionBinary>> {
    let Some((name, commit)) = config
        .github
        .action
        .as_ref()
        .and_then(|action| action.split_once('@'))
    else {
        return Ok(None);
    };
    let repository = name.trim_end_matches("/host");
    let path = format!(
        "/repos/{repository}/contents/host/release.json?ref={}",
        segment(commit)
    );
    let Some(file) = allowed(api.get::<Json>(&path).await)? else {
        return Ok(None);
    };
    let content = STANDARD.decode(
        file["content"]
            .as_str()
            .unwrap_or_default()
            .replace('\n', ""),
    )?;
    let release: Json =
        serde_json::from_slice(&content).context("the action's release.json is no JSON")?;
    Ok(Some(if release["address"].is_string() {
        ActionBinary::Published
    } else if release["is_carried"] == true {
        ActionBinary::Carried
    } else {
        ActionBinary::Compiled
    }))
}

/// GitHub answers alike for what does not exist, what the token may not see, and what the plan does not include.
fn allowed<T>(reply: Result<T, Error>) -> Result<Option<T>, Error> {
    match reply {
        Err(Error::Forbidden(_) | Error::NotFound(_)) => Ok(None),
        other => other.map(Some),
    }
}

async fn secrets(api: &Api, path: &str) -> Result<Option<BTreeSet<String>>, Error> {
    let listed = allowed(api.list_under::<Json>(path, "secrets").await)?;
    Ok(listed.map(|listed| {
        texts(listed.iter(), "name")
            .map(|name| name.to_uppercase())
            .collect()
    }))
}

fn texts<'a>(items: impl Iterator<Item = &'a Json>, key: &str) -> impl Iterator<Item = String> {
    items.filter_map(move |item| item[key].as_str().map(str::to_owned))
}
