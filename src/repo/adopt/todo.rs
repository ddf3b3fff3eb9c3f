//! What a person has to set up on GitHub and in the cloud, for a config to work there.

use std::{collections::BTreeSet, sync::Arc};

use itertools::Itertools;

use crate::repo::{config::App, fleet::Fleet, setup::id_tokens};

pub const NO_ACTION: &str = "OWNER/fleetrun@COMMIT";

/// `repository` is `owner/name`, on the server `host`.
pub fn steps(fleet: &Fleet, host: &str, repository: &str) -> Vec<String> {
    let config = &fleet.config;
    let mut steps = Vec::new();
    if config
        .github
        .action
        .as_ref()
        .is_some_and(|action| action.starts_with("OWNER/"))
    {
        steps.push(
            "Name the repository that you take fleetrun from in `github.action`, and run `fleetrun workflows`.".into(),
        );
    }
    let gates = config
        .waves
        .iter()
        .flat_map(|wave| wave.gate.iter().chain(&wave.environment))
        .chain(
            config
                .github
                .app
                .as_ref()
                .and_then(|app| app.environment.as_ref()),
        )
        .unique()
        .join(", ");
    if !gates.is_empty() {
        let branch = &config.github.branch;
        steps.push(format!(
            "Create these GitHub Environments, limited to {branch}, with reviewers where you want approval: {gates}."
        ));
    }
    let for_plans = config
        .waves
        .iter()
        .filter_map(|wave| wave.plan_environment.as_ref())
        .unique()
        .join(", ");
    if !for_plans.is_empty() {
        steps.push(format!(
            "Create these without reviewers, for plans: {for_plans}."
        ));
    }

    let issuer = id_tokens::issuer(host);
    let subjects = id_tokens::subjects(config, &format!("repo:{repository}")).join("\n     ");
    steps.push(format!(
        "Give your cloud identities federated credentials for the issuer {issuer}, with these \
         subjects, and name them in `credentials`. Those that plan should only read.\n     {subjects}\n   \
         A newer repository has OWNER@ID/NAME@ID in its subjects; `fleetrun doctor` prints the exact ones."
    ));
    let variables = github_variables(fleet);
    if !variables.is_empty() {
        steps.push(format!(
            "Define these GitHub variables: {}.",
            variables.iter().join(", ")
        ));
    }
    let secrets = config
        .waves
        .iter()
        .flat_map(|wave| wave.plan_secrets.iter().chain(&wave.apply_secrets))
        .map(|(_, secret)| secret.as_str());
    let secrets = secrets
        .chain(config.github.app.as_ref().and_then(App::secret))
        .unique()
        .join(", ");
    if !secrets.is_empty() {
        steps.push(format!("Set these secrets: {secrets}."));
    }
    steps.push("Set the repository secret FLEETRUN_HANDOFF_KEY to the output of `openssl rand -base64 32`.".into());
    steps.push(
        "Make `fleetrun-plan` a required check, and create the label `fleetrun:destroy`.".into(),
    );
    steps.push("Run `fleetrun doctor`. It checks the repository on GitHub, and prints a command for each fix.".into());
    steps
}

/// The GitHub variables that the config cannot do without.
fn github_variables(fleet: &Fleet) -> BTreeSet<String> {
    let waves = &fleet.config.waves;
    let unit_configs = fleet
        .units
        .values()
        .map(|unit| &unit.config)
        .unique_by(|unit_config| Arc::as_ptr(unit_config));
    let settings = unit_configs
        .flat_map(|unit_config| [&unit_config.vars, &unit_config.backend])
        .chain(waves.iter().map(|wave| &wave.credentials));
    let mut variables = BTreeSet::new();
    for written in settings.flat_map(|setting| setting.templates()) {
        for read in written
            .template
            .reads
            .iter()
            .filter(|read| read.path.starts("vars") && !read.optional)
        {
            variables.insert(match read.path.get(1) {
                Some(name) => name.to_uppercase(),
                None => format!("those of `{}`", written.template.source),
            });
        }
    }
    if let Some(azure) = waves.iter().find_map(|wave| wave.credentials.get("azure")) {
        let unset = ["client_id", "tenant_id", "subscription_id"]
            .into_iter()
            .filter(|key| azure.get(key).is_none());
        variables.extend(unset.map(|key| format!("AZURE_{}", key.to_uppercase())));
    }
    variables
}
