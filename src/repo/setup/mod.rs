//! Compares a repository's settings on GitHub with what its config needs. Each fix is a command of GitHub's CLI.

mod environments;
pub mod id_tokens;
mod ledger_rules;

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::config::{Config, source::At};
use crate::model::problem::{Place, Problem};

const HANDOFF_KEY: &str = "FLEETRUN_HANDOFF_KEY";

/// The protection of one GitHub Environment.
#[derive(Clone, Default)]
pub struct Environment {
    /// Each reviewer's type, `User` or `Team`, and id.
    pub reviewers: Vec<(String, u64)>,
    pub prevents_self_review: bool,
    pub wait_minutes: u64,
    pub takes_protected_branches: bool,
    pub has_branch_patterns: bool,
}

pub struct EnvironmentSettings {
    pub protection: Environment,
    pub policies: Vec<BranchPolicy>,
    /// The secrets' names, in upper case. `None` if the token may not list them.
    pub secrets: Option<BTreeSet<String>>,
}

/// A pattern of the refs that may use an environment.
pub struct BranchPolicy {
    pub id: u64,
    pub pattern: String,
    pub is_for_tags: bool,
}

/// How the commit that `github.action` names gets its binary.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ActionBinary {
    Published,
    /// The commit holds it, as the release of a private copy does.
    Carried,
    Compiled,
}

/// What GitHub says of the repository.
pub struct RepositorySettings {
    /// `owner/name`.
    pub repository: String,
    pub default_branch: String,
    /// The environments that the config names. An environment that does not exist is left out.
    pub environments: BTreeMap<String, EnvironmentSettings>,
    /// The repository's secrets, and the secrets that its organisation shares with it.
    pub secrets: Option<BTreeSet<String>>,
    pub required_checks: BTreeSet<String>,
    /// Whether main has a classic protection rule. A ruleset is none.
    pub is_main_protected: bool,
    /// The rules on the ledger's branch, as GitHub lists them.
    pub ledger_rules: Vec<Json>,
    /// `None` if the token cannot read the action's repository.
    pub action_binary: Option<ActionBinary>,
    /// What GitHub says of the subjects of ID tokens. Null if it does not say.
    pub subject_template: Json,
    pub has_destroy_label: bool,
}

/// The names that fleetrun gives to things on GitHub.
pub struct SetupNames<'a> {
    /// `None` if the repository does not use the generated workflows.
    pub check: Option<&'a str>,
    pub ledger_branch: &'a str,
    pub destroy_label: &'a str,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Use {
    Approval,
    Applies,
    Plans,
}

impl Environment {
    pub fn has_reviewers(&self) -> bool {
        !self.reviewers.is_empty()
    }

    fn limits_branches(&self) -> bool {
        self.takes_protected_branches || self.has_branch_patterns
    }
}

/// Each environment that the config names, what it is used for, and where the config first says so.
fn uses(config: &Config) -> impl Iterator<Item = (&String, Use, At)> {
    let mut uses = Vec::new();
    for wave in &config.waves {
        if let Some(name) = &wave.gate {
            uses.push((name, Use::Approval, wave.at.child("gate")));
        }
        if let Some(name) = &wave.environment {
            let used = if wave.needs_reviewers_in() == Some(name) {
                Use::Approval
            } else {
                Use::Applies
            };
            uses.push((name, used, wave.at.child("environment")));
        }
        if let Some(name) = &wave.plan_environment {
            uses.push((name, Use::Plans, wave.at.child("plan_environment")));
        }
    }
    if let Some(app) = &config.github.app
        && let Some(name) = &app.environment
    {
        uses.push((
            name,
            Use::Applies,
            config.at.child("github").child("app").child("environment"),
        ));
    }
    uses.into_iter().unique_by(|(name, used, _)| (*name, *used))
}

pub fn environments_of(config: &Config) -> impl Iterator<Item = &String> {
    uses(config).map(|(name, ..)| name).unique()
}

pub fn problems(
    config: &Config,
    settings: &RepositorySettings,
    names: &SetupNames<'_>,
) -> Vec<Problem> {
    let doctor = Doctor { config, settings };
    let environments =
        uses(config).filter_map(|(name, used, at)| doctor.environment(name, used, &at));
    let twice = config
        .waves
        .iter()
        .filter_map(|wave| doctor.asks_twice(wave));
    environments
        .chain(twice)
        .chain(doctor.secrets())
        .chain(doctor.branches(names))
        .chain(doctor.action())
        .collect()
}

struct Doctor<'a> {
    config: &'a Config,
    settings: &'a RepositorySettings,
}

fn quoted(text: &str) -> String {
    shlex::try_quote(text).unwrap_or_default().into_owned()
}

impl Doctor<'_> {
    fn secrets(&self) -> Vec<Problem> {
        let config = self.config;
        let repository = quoted(&self.settings.repository);
        let Some(shared) = &self.settings.secrets else {
            let fix =
                format!("gh secret list --repo {repository}  # as someone who administers it");
            return vec![self.whole().warning(
                "this token may not list secrets, so they are not checked",
                fix,
            )];
        };
        let mut problems = Vec::new();
        for wave in &config.waves {
            let phases = [
                ("plan", &wave.plan_secrets, &wave.plan_environment),
                ("apply", &wave.apply_secrets, &wave.environment),
            ];
            for (phase, secrets, environment) in phases {
                for (variable, secret) in secrets {
                    let at = wave.at.child("secrets").child(phase).child(variable);
                    problems.extend(self.secret(
                        secret.as_str(),
                        shared,
                        environment.as_ref(),
                        &at,
                    ));
                }
            }
        }
        if let Some(app) = &config.github.app
            && let Some(secret) = app.secret()
        {
            let at = config.at.child("github").child("app");
            problems.extend(self.secret(secret, shared, app.environment.as_ref(), &at));
        }
        if !shared.contains(HANDOFF_KEY) {
            let fix = format!(
                "key=$(openssl rand -base64 32) && gh secret set {HANDOFF_KEY} --repo {repository} --body \"$key\" && echo \"Keep a copy: $key\""
            );
            problems.push(
                self.whole()
                    .error(format!("the secret {HANDOFF_KEY} is not set"), fix),
            );
        }
        problems
    }

    /// A problem, unless `secret` is among the `shared` secrets or the secrets of `environment`.
    fn secret(
        &self,
        secret: &str,
        shared: &BTreeSet<String>,
        environment: Option<&String>,
        at: &At,
    ) -> Option<Problem> {
        let name = secret.to_uppercase();
        if shared.contains(&name) {
            return None;
        }
        let mut fix = format!(
            "gh secret set {secret} --repo {}",
            quoted(&self.settings.repository)
        );
        if let Some(environment) = environment {
            fix += &format!(" --env {}", quoted(environment));
        }
        if let Some(found) =
            environment.and_then(|environment| self.settings.environments.get(environment))
        {
            let Some(secrets) = &found.secrets else {
                return Some(at.place().warning(
                    format!("this token may not see whether the secret {secret} is set"),
                    fix,
                ));
            };
            if secrets.contains(&name) {
                return None;
            }
        }
        Some(at.error(format!("the secret {secret} is not set"), fix))
    }

    fn branches(&self, names: &SetupNames<'_>) -> Vec<Problem> {
        let RepositorySettings {
            repository,
            default_branch,
            required_checks,
            ledger_rules,
            has_destroy_label,
            ..
        } = self.settings;
        let main = &self.config.github.branch;
        let ledger = names.ledger_branch;
        let repository = quoted(repository);
        let ruleset = |name: &str, branch: &str, rules: Json| {
            let conditions =
                json!({"ref_name": {"include": [format!("refs/heads/{branch}")], "exclude": []}});
            let body = json!({"name": name, "target": "branch", "enforcement": "active", "conditions": conditions, "rules": rules});
            format!(
                "echo {} | gh api repos/{repository}/rulesets --input -",
                quoted(&body.to_string())
            )
        };
        let mut problems = Vec::new();
        if default_branch != main {
            let cause = format!(
                "{main} is not the default branch, from which alone GitHub starts schedules and comment commands"
            );
            problems.push(self.whole().warning(
                cause,
                format!(
                    "gh repo edit {repository} --default-branch {}",
                    quoted(main)
                ),
            ));
        }
        if let Some(check) = names
            .check
            .filter(|check| !required_checks.contains(*check))
        {
            let parameters = json!({"strict_required_status_checks_policy": false, "required_status_checks": [{"context": check}]});
            let rules = json!([{"type": "required_status_checks", "parameters": parameters}]);
            problems.push(self.whole().error(
                format!("`{check}` is not a required check on {main}"),
                ruleset(check, main, rules),
            ));
        }
        let blocking = ledger_rules::refusing(ledger_rules, ledger).join(", ");
        if !blocking.is_empty() {
            let fix = format!(
                "gh ruleset check {} --repo {repository} --web  # and exclude that branch from those rulesets",
                quoted(ledger)
            );
            problems.push(self.whole().error(
                format!("rules on {ledger} refuse the pushes that write the ledger: {blocking}"),
                fix,
            ));
        }
        if !["deletion", "non_fast_forward"]
            .iter()
            .all(|kind| ledger_rules.iter().any(|rule| rule["type"] == *kind))
        {
            let rules = json!([{"type": "deletion"}, {"type": "non_fast_forward"}]);
            problems.push(self.whole().warning(
                format!("no ruleset keeps {ledger} from being deleted or overwritten"),
                ruleset(ledger, ledger, rules),
            ));
        }
        if !has_destroy_label {
            let fix = format!(
                "gh label create {} --repo {repository} --color b60205",
                quoted(names.destroy_label)
            );
            problems.push(self.whole().warning(
                format!("the label {} does not exist", names.destroy_label),
                fix,
            ));
        }
        problems
    }

    fn action(&self) -> Option<Problem> {
        let action = self.config.github.action.as_ref()?;
        let place = self.config.at.child("github").child("action").place();
        let (name, commit) = action.split_once('@')?;
        let repository = name.trim_end_matches("/host");
        match self.settings.action_binary? {
            ActionBinary::Compiled => Some(place.warning(
                "this commit is no release, so jobs compile fleetrun or build its image",
                format!("gh workflow run release.yml --repo {}  # and take the commit from that run's summary", quoted(repository)),
            )),
            ActionBinary::Carried if name == repository => Some(place.warning(
                "a private copy has no image, so every job builds one",
                format!("write {repository}/host@{commit}, and set `tool_version`"),
            )),
            ActionBinary::Carried | ActionBinary::Published => None,
        }
    }

    /// The place of a problem that is about the repository as a whole.
    fn whole(&self) -> Place {
        Place::file(&self.settings.repository)
    }
}
