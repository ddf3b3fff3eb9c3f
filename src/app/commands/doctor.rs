//! `fleetrun doctor`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::check::print_problems;
use crate::{
    app::{
        Exit, Format,
        project::{Project, refuse_errors},
    },
    repo::{
        check,
        setup::{self, SetupNames, id_tokens},
    },
    report::workflows::{self, WorkflowKind},
    rollout::reviews::DESTROY_LABEL,
    system::{
        github::{api::Api, settings},
        terminal,
    },
};

pub async fn run(
    project: &Project,
    repository: Option<String>,
    env: &BTreeMap<String, String>,
    format: Format,
) -> Result<Exit> {
    let fleet = project.fleet(None)?;
    refuse_errors(check::before_selecting(&fleet))?;
    let api = api(project, repository, env)?;
    // A team with a workflow of its own has no generated workflows, and names its check itself.
    let has_workflows = fleet.config.github.action.is_some();
    let check = workflows::name(&project.home, WorkflowKind::Plan);
    let ledger_branch = project.ledger_branch();
    let names = SetupNames {
        check: has_workflows.then_some(&check),
        ledger_branch: &ledger_branch,
        destroy_label: DESTROY_LABEL,
    };
    let settings = settings::read(&api, &fleet.config, &names).await?;
    let host = project.repository.remote.github_host();
    if let Some(text) = id_tokens::describe(&fleet.config, &host, &settings.subject_template) {
        terminal::note(&text);
    }
    let mut problems = setup::problems(&fleet.config, &settings, &names);
    for kind in WorkflowKind::ALL {
        if has_workflows && !workflows::is_declined(&fleet, kind) {
            problems.extend(workflows::staleness(
                &fleet,
                project.config_file().as_deref(),
                kind,
            )?);
        }
    }
    print_problems(&problems, &api.repository, format)
}

/// A client that is set up from the environment variables of GitHub's CLI, or else from those of Actions.
fn api(
    project: &Project,
    repository: Option<String>,
    env: &BTreeMap<String, String>,
) -> Result<Api> {
    let first = |names: &[&str]| {
        names
            .iter()
            .find_map(|name| env.get(*name).filter(|value| !value.is_empty()))
            .cloned()
    };
    let token = first(&["GH_TOKEN", "GITHUB_TOKEN"])
        .context("there is no token\n  fix: run `GH_TOKEN=$(gh auth token) fleetrun doctor`")?;
    let repository = repository
        .or(first(&["GH_REPO", "GITHUB_REPOSITORY"]))
        .or_else(|| project.repository.remote.name());
    let repository =
        repository.context("this checkout has no `origin`\n  fix: pass `--repo OWNER/NAME`")?;
    let host = project.repository.remote.github_host();
    let base = match first(&["GITHUB_API_URL"]) {
        Some(url) => url,
        None if host == "github.com" || host.ends_with(".ghe.com") => format!("https://api.{host}"),
        None => format!("https://{host}/api/v3"),
    };
    Api::new(&base, None, &repository, &token.into())
}
