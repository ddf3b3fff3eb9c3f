//! Compares a repository's settings on GitHub with what its config needs. Each fix is a command of GitHub's CLI.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::config::{Config, Wave, source::At};
use crate::model::problem::{Place, Problem};

const HANDOFF_KEY: &str = "FLEETRUN_HANDOFF_KEY";
/// Each of these refuses the pushes that write the ledger.
const RULES_AGAINST_PUSHES: [&str; 6] = [
    "creation",
    "update",
    "pull_request",
    "required_status_checks",
    "required_signatures",
    "required_deployments",
];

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
    pub branch_patterns: Vec<String>,
    /// The secrets' names, in upper case. `None` if the token may not list them.
    pub secrets: Option<BTreeSet<String>>,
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
    /// The types of the rules on the ledger's branch.
    pub ledger_rules: BTreeSet<String>,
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
    fn environment(&self, name: &str, used: Use, at: &At) -> Option<Problem> {
        match used {
            Use::Plans => self.plan_environment(name, at),
            Use::Approval | Use::Applies => self.apply_environment(name, used, at),
        }
    }

    fn plan_environment(&self, name: &str, at: &At) -> Option<Problem> {
        let fix = self.put_environment(name, &Environment::default(), false);
        let Some(found) = self.settings.environments.get(name) else {
            return Some(
                at.place()
                    .warning(format!("the environment `{name}` does not exist"), fix),
            );
        };
        let takes_pulls = found
            .branch_patterns
            .iter()
            .any(|pattern| pattern.starts_with("refs/pull/"));
        if found.protection.limits_branches() && !takes_pulls {
            Some(at.error(
                format!(
                    "`{name}` is limited to some branches, so it refuses a pull request's plans"
                ),
                fix,
            ))
        } else if found.protection.has_reviewers() {
            Some(at.place().warning(
                format!("`{name}` has reviewers, so every plan waits for them"),
                fix,
            ))
        } else {
            None
        }
    }

    fn apply_environment(&self, name: &str, used: Use, at: &At) -> Option<Problem> {
        let main = &self.config.github.branch;
        let found = self.settings.environments.get(name);
        let protection = found
            .map(|found| found.protection.clone())
            .unwrap_or_default();
        let patterns = found.map_or(&[][..], |found| &found.branch_patterns);
        let covers_main = |pattern: &String| {
            let glob = globset::GlobBuilder::new(pattern)
                .literal_separator(true)
                .build();
            glob.is_ok_and(|glob| glob.compile_matcher().is_match(main))
        };
        let is_limited = protection.limits_branches();
        let refuses_main = protection.has_branch_patterns && !patterns.iter().any(covers_main);
        let lacks_reviewers = used == Use::Approval && !protection.has_reviewers();
        let message = if found.is_none() {
            format!("the environment `{name}` does not exist")
        } else if lacks_reviewers {
            format!("`{name}` has no required reviewers")
        } else if refuses_main {
            format!("`{name}` does not let {main} deploy")
        } else if !is_limited {
            format!("any branch may use `{name}`, and with it what applies")
        } else {
            return None;
        };

        let mut commands = Vec::new();
        if !is_limited || lacks_reviewers {
            let wanted = Environment {
                has_branch_patterns: !protection.takes_protected_branches,
                ..protection
            };
            commands.push(self.put_environment(name, &wanted, lacks_reviewers));
        }
        if !is_limited || refuses_main {
            commands.push(format!(
                "gh api {} -f name={}",
                self.path_of(name, "/deployment-branch-policies"),
                quoted(main)
            ));
        }
        Some(at.error(message, commands.join(" && ")))
    }

    /// A warning if a wave has a gate, and its environment has reviewers as well.
    fn asks_twice(&self, wave: &Wave) -> Option<Problem> {
        let name = wave.environment.as_ref()?;
        let protection = &self.settings.environments.get(name)?.protection;
        if wave.gate.is_none() || !protection.has_reviewers() {
            return None;
        }
        let wanted = Environment {
            reviewers: Vec::new(),
            prevents_self_review: false,
            ..protection.clone()
        };
        let message = format!("`{name}` has reviewers too, so every run asks them after the gate");
        Some(
            wave.at
                .child("gate")
                .place()
                .warning(message, self.put_environment(name, &wanted, false)),
        )
    }

    fn path_of(&self, environment: &str, rest: &str) -> String {
        let name: String = form_urlencoded::byte_serialize(environment.as_bytes()).collect();
        quoted(&format!(
            "repos/{}/environments/{}{rest}",
            self.settings.repository,
            name.replace('+', "%20")
        ))
    }

    /// The request replaces the whole protection, so it repeats what is to stay.
    fn put_environment(&self, name: &str, wanted: &Environment, adds_a_reviewer: bool) -> String {
        let mut fields = vec![format!("-F wait_timer={}", wanted.wait_minutes)];
        let mut reviewers = wanted
            .reviewers
            .iter()
            .map(|(kind, id)| (kind.as_str(), id.to_string()))
            .collect_vec();
        if adds_a_reviewer {
            reviewers.push(("User", "$(gh api user --jq .id)".to_owned()));
        }
        for (kind, id) in &reviewers {
            fields.push(format!(
                "-f {} -F \"reviewers[][id]={id}\"",
                quoted(&format!("reviewers[][type]={kind}"))
            ));
        }
        if reviewers.is_empty() {
            fields.push("-F reviewers=null".to_owned());
        } else {
            fields.push(format!(
                "-F prevent_self_review={}",
                wanted.prevents_self_review
            ));
        }
        fields.push(match (wanted.takes_protected_branches, wanted.has_branch_patterns) {
            (false, false) => "-F deployment_branch_policy=null".to_owned(),
            (protected, custom) => format!(
                "-F 'deployment_branch_policy[protected_branches]={protected}' -F 'deployment_branch_policy[custom_branch_policies]={custom}'"
            ),
        });
        format!(
            "gh api -X PUT {} {}",
            self.path_of(name, ""),
            fields.join(" ")
        )
    }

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
        let blocking = RULES_AGAINST_PUSHES
            .into_iter()
            .filter(|rule| ledger_rules.contains(*rule))
            .join(", ");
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
            .all(|rule| ledger_rules.contains(*rule))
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

    /// The place of a problem that is about the repository as a whole.
    fn whole(&self) -> Place {
        Place::file(&self.settings.repository)
    }
}
