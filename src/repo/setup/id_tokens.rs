//! What a cloud must trust for the jobs to sign in: an issuer, and subjects.

use itertools::Itertools;
use serde_json::Value as Json;

use crate::repo::config::Config;

/// `host` is that of the GitHub server.
pub fn issuer(host: &str) -> String {
    match host {
        "github.com" => "https://token.actions.githubusercontent.com".to_owned(),
        _ if host.ends_with(".ghe.com") => format!("https://token.actions.{host}"),
        _ => format!("https://{host}/_services/token"),
    }
}

/// One line for each. `start` is as `repo:OWNER/NAME`.
pub fn subjects(config: &Config, start: &str) -> Vec<String> {
    let line = |(end, purpose)| format!("{start}:{end}  ({purpose})");
    oidc_subjects(config).into_iter().map(line).collect()
}

/// By the repository's `template` for subjects. `None` if that does not tell.
pub fn describe(config: &Config, host: &str, template: &Json) -> Option<String> {
    let claims = template["include_claim_keys"]
        .as_array()
        .filter(|_| template["use_default"] == false);
    let lines = match claims {
        Some(claims) => vec![format!(
            "made of the claims {}; a refused sign-in prints the exact one",
            claims.iter().join(", ")
        )],
        None => subjects(config, template["sub_claim_prefix"].as_str()?),
    };
    Some(format!(
        "ID tokens have the issuer {}, and these subjects:\n  {}",
        issuer(host),
        lines.join("\n  ")
    ))
}

/// The end of each subject that jobs sign in to the cloud with, and what those jobs do.
fn oidc_subjects(config: &Config) -> Vec<(String, &'static str)> {
    let branch = &config.github.branch;
    let on_main = format!("ref:refs/heads/{branch}");
    let mut subjects = Vec::new();
    for wave in &config.waves {
        match &wave.environment {
            Some(name) => subjects.push((format!("environment:{name}"), "applies")),
            None => subjects.push((on_main.clone(), "applies")),
        }
    }
    for wave in &config.waves {
        match &wave.plan_environment {
            Some(name) => subjects.push((format!("environment:{name}"), "plans")),
            None => {
                subjects.push(("pull_request".to_owned(), "plans"));
                subjects.push((on_main.clone(), "plans"));
            }
        }
    }
    if config
        .waves
        .iter()
        .any(|wave| wave.plan_environment.is_none())
    {
        // A merge queue's branch has a new name each time.
        let in_queue = format!("ref:refs/heads/gh-readonly-queue/{branch}/*");
        subjects.push((
            in_queue,
            "plans in a merge queue; if your cloud takes no `*`, set `plan_environment`",
        ));
    }
    subjects
        .into_iter()
        .unique_by(|(subject, _)| subject.clone())
        .collect()
}
