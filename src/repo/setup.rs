//! Compares a repository's settings on GitHub with what its config needs. Each fix is a command of GitHub's CLI.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::config::{Config, Wave, source::At};
use crate::model::problem::{Place, Problem};

const HANDOFF_KEY: &str = "FLEETRUN_HANDOFF_KEY";
/// Each of these refuses the pushes that write the ledger.
const RULES_AGAINST_PUSHES: [&str; 6] =
    ["creation", "update", "pull_request", "required_status_checks", "required_signatures", "required_deployments"];

/// The protection of one GitHub Environment.
#[derive(Clone, Default)]
pub struct Environment {
    /// Each as `User` or `Team`, with its id.
    pub reviewers: Vec<(String, u64)>,
    pub prevents_self_review: bool,
    pub wait_minutes: u64,
    pub takes_protected_branches: bool,
    pub has_branch_patterns: bool,
}

pub struct EnvironmentSettings {
    pub protection: Environment,
    pub branch_patterns: Vec<String>,
    /// In upper case. `None` if the token may not list them.
    pub secrets: Option<BTreeSet<String>>,
}

/// What GitHub says of the repository.
pub struct RepositorySettings {
    /// `owner/name`.
    pub repository: String,
    pub default_branch: String,
    /// By the names that the config has. One that does not exist is left out.
    pub environments: BTreeMap<String, EnvironmentSettings>,
    /// The repository's, and those that its organisation shares with it.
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
}

fn uses(config: &Config) -> impl Iterator<Item = (&String, Use, At)> {
    fn of_wave(wave: &Wave) -> impl Iterator<Item = (&String, Use, At)> {
        let writes = |name| if wave.needs_reviewers_in() == Some(name) { Use::Approval } else { Use::Applies };
        let gate = wave.gate.as_ref().map(|name| (name, Use::Approval, "gate"));
        let own = wave.environment.as_ref().map(|name| (name, writes(name), "environment"));
        let plans = wave.plan_environment.as_ref().map(|name| (name, Use::Plans, "plan_environment"));
        [gate, own, plans].into_iter().flatten().map(|(name, used, key)| (name, used, wave.at.child(key)))
    }
    let app = config.github.app.as_ref().and_then(|app| app.environment.as_ref());
    let app = app.map(|name| (name, Use::Applies, config.at.child("github").child("app").child("environment")));
    config.waves.iter().flat_map(of_wave).chain(app).unique_by(|(name, used, _)| (*name, *used))
}

pub fn environments_of(config: &Config) -> impl Iterator<Item = &String> {
    uses(config).map(|(name, ..)| name).unique()
}

pub fn problems(config: &Config, settings: &RepositorySettings, names: &SetupNames<'_>) -> Vec<Problem> {
    let doctor = Doctor { config, settings };
    let environments = uses(config).filter_map(|(name, used, at)| doctor.environment(name, used, &at));
    let twice = config.waves.iter().filter_map(|wave| doctor.asks_twice(wave));
    environments.chain(twice).chain(doctor.secrets()).chain(doctor.branches(names)).collect()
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
        let (main, found) = (&self.config.github.branch, self.settings.environments.get(name));
        let protection = found.map(|found| found.protection.clone()).unwrap_or_default();
        let patterns = found.map_or(&[][..], |found| &found.branch_patterns);
        let is_limited = protection.takes_protected_branches || protection.has_branch_patterns;
        if used == Use::Plans {
            let takes_pulls = patterns.iter().any(|pattern| pattern.starts_with("refs/pull/"));
            let open = self.put_environment(name, &Environment::default(), false);
            return match found {
                None => Some(at.place().warning(format!("the environment `{name}` does not exist"), open)),
                Some(_) if is_limited && !takes_pulls => Some(at.error(
                    format!("`{name}` is limited to some branches, so it refuses a pull request's plans"),
                    open,
                )),
                Some(_) if protection.has_reviewers() => {
                    Some(at.place().warning(format!("`{name}` has reviewers, so every plan waits for them"), open))
                }
                Some(_) => None,
            };
        }
        let covers_main = |pattern: &String| {
            let glob = globset::GlobBuilder::new(pattern).literal_separator(true).build();
            glob.is_ok_and(|glob| glob.compile_matcher().is_match(main))
        };
        let refuses_main = protection.has_branch_patterns && !patterns.iter().any(covers_main);
        let lacks_reviewers = used == Use::Approval && !protection.has_reviewers();
        let wanted = Environment { has_branch_patterns: !protection.takes_protected_branches, ..protection.clone() };
        let put = (!is_limited || lacks_reviewers).then(|| self.put_environment(name, &wanted, lacks_reviewers));
        let allow_main = (!is_limited || refuses_main)
            .then(|| format!("gh api {} -f name={}", self.path_of(name, "/deployment-branch-policies"), quoted(main)));
        let fix = put.into_iter().chain(allow_main).join(" && ");
        Some(match found {
            None => at.error(format!("the environment `{name}` does not exist"), fix),
            Some(_) if lacks_reviewers => at.error(format!("`{name}` has no required reviewers"), fix),
            Some(_) if refuses_main => at.error(format!("`{name}` does not let {main} deploy"), fix),
            Some(_) if !is_limited => at.error(format!("any branch may use `{name}`, and with it what applies"), fix),
            Some(_) => return None,
        })
    }

    fn asks_twice(&self, wave: &Wave) -> Option<Problem> {
        let name = wave.environment.as_ref().filter(|_| wave.gate.is_some())?;
        let found = &self.settings.environments.get(name).filter(|found| found.protection.has_reviewers())?.protection;
        let fix = self.put_environment(
            name,
            &Environment { reviewers: Vec::new(), prevents_self_review: false, ..found.clone() },
            false,
        );
        Some(
            wave.at
                .child("gate")
                .place()
                .warning(format!("`{name}` has reviewers too, so every run asks them after the gate"), fix),
        )
    }

    fn path_of(&self, environment: &str, rest: &str) -> String {
        let name: String = form_urlencoded::byte_serialize(environment.as_bytes()).collect();
        quoted(&format!("repos/{}/environments/{}{rest}", self.settings.repository, name.replace('+', "%20")))
    }

    /// The request replaces the whole protection, so it repeats what is to stay.
    fn put_environment(&self, name: &str, wanted: &Environment, adds_a_reviewer: bool) -> String {
        let mut fields = vec![format!("-F wait_timer={}", wanted.wait_minutes)];
        let known = wanted.reviewers.iter().map(|(kind, id)| (kind.as_str(), id.to_string()));
        for (kind, id) in known.chain(adds_a_reviewer.then(|| ("User", "$(gh api user --jq .id)".to_owned()))) {
            fields.push(format!("-f {} -F \"reviewers[][id]={id}\"", quoted(&format!("reviewers[][type]={kind}"))));
        }
        fields.push(match wanted.has_reviewers() || adds_a_reviewer {
            true => format!("-F prevent_self_review={}", wanted.prevents_self_review),
            false => "-F reviewers=null".to_owned(),
        });
        fields.push(match (wanted.takes_protected_branches, wanted.has_branch_patterns) {
            (false, false) => "-F deployment_branch_policy=null".to_owned(),
            (protected, custom) => format!(
                "-F 'deployment_branch_policy[protected_branches]={protected}' -F 'deployment_branch_policy[custom_branch_policies]={custom}'"
            ),
        });
        format!("gh api -X PUT {} {}", self.path_of(name, ""), fields.join(" "))
    }

    fn secrets(&self) -> Vec<Problem> {
        let (config, repository) = (self.config, quoted(&self.settings.repository));
        let of_waves = config.waves.iter().flat_map(|wave| {
            let phases = [
                ("plan", &wave.plan_secrets, &wave.plan_environment),
                ("apply", &wave.apply_secrets, &wave.environment),
            ];
            phases.into_iter().flat_map(move |(phase, secrets, environment)| {
                let at = wave.at.child("secrets").child(phase);
                secrets
                    .iter()
                    .map(move |(variable, secret)| (secret.as_str(), environment.as_ref(), at.child(variable)))
            })
        });
        let app = config.github.app.as_ref();
        let of_app =
            app.and_then(|app| Some((app.secret()?, app.environment.as_ref(), config.at.child("github").child("app"))));
        let Some(shared) = &self.settings.secrets else {
            let fix = format!("gh secret list --repo {repository}  # as someone who administers it");
            return vec![self.whole().warning("this token may not list secrets, so they are not checked", fix)];
        };
        let problem = |(secret, environment, at): (&str, Option<&String>, At)| {
            let own =
                environment.and_then(|name| self.settings.environments.get(name)).map(|found| found.secrets.as_ref());
            let place = environment.map(|name| format!(" --env {}", quoted(name))).unwrap_or_default();
            let (fix, name) = (format!("gh secret set {secret} --repo {repository}{place}"), secret.to_uppercase());
            match own {
                _ if shared.contains(&name) || own.flatten().is_some_and(|own| own.contains(&name)) => None,
                Some(None) => {
                    Some(at.place().warning(format!("this token may not see whether the secret {secret} is set"), fix))
                }
                _ => Some(at.error(format!("the secret {secret} is not set"), fix)),
            }
        };
        let key = (!shared.contains(HANDOFF_KEY)).then(|| {
            let fix = format!("key=$(openssl rand -base64 32) && gh secret set {HANDOFF_KEY} --repo {repository} --body \"$key\" && echo \"Keep a copy: $key\"");
            self.whole().error(format!("the secret {HANDOFF_KEY} is not set"), fix)
        });
        of_waves.chain(of_app).filter_map(problem).chain(key).collect()
    }

    fn branches(&self, names: &SetupNames<'_>) -> Vec<Problem> {
        let RepositorySettings { repository, default_branch, required_checks, ledger_rules, has_destroy_label, .. } =
            self.settings;
        let (main, ledger, repository) = (&self.config.github.branch, names.ledger_branch, quoted(repository));
        let ruleset = |name: &str, branch: &str, rules: Json| {
            let conditions = json!({"ref_name": {"include": [format!("refs/heads/{branch}")], "exclude": []}});
            let body = json!({"name": name, "target": "branch", "enforcement": "active", "conditions": conditions, "rules": rules});
            format!("echo {} | gh api repos/{repository}/rulesets --input -", quoted(&body.to_string()))
        };
        let mut problems = Vec::new();
        if default_branch != main {
            let cause = format!(
                "{main} is not the default branch, from which alone GitHub starts schedules and comment commands"
            );
            problems.push(
                self.whole().warning(cause, format!("gh repo edit {repository} --default-branch {}", quoted(main))),
            );
        }
        if let Some(check) = names.check.filter(|check| !required_checks.contains(*check)) {
            let parameters =
                json!({"strict_required_status_checks_policy": false, "required_status_checks": [{"context": check}]});
            let rules = json!([{"type": "required_status_checks", "parameters": parameters}]);
            problems.push(
                self.whole().error(format!("`{check}` is not a required check on {main}"), ruleset(check, main, rules)),
            );
        }
        let blocking = RULES_AGAINST_PUSHES.into_iter().filter(|rule| ledger_rules.contains(*rule)).join(", ");
        if !blocking.is_empty() {
            let fix = format!(
                "gh ruleset check {} --repo {repository} --web  # and exclude that branch from those rulesets",
                quoted(ledger)
            );
            problems.push(
                self.whole()
                    .error(format!("rules on {ledger} refuse the pushes that write the ledger: {blocking}"), fix),
            );
        }
        if !["deletion", "non_fast_forward"].iter().all(|rule| ledger_rules.contains(*rule)) {
            let rules = json!([{"type": "deletion"}, {"type": "non_fast_forward"}]);
            problems.push(self.whole().warning(
                format!("no ruleset keeps {ledger} from being deleted or overwritten"),
                ruleset(ledger, ledger, rules),
            ));
        }
        if !has_destroy_label {
            let fix = format!("gh label create {} --repo {repository} --color b60205", quoted(names.destroy_label));
            problems.push(self.whole().warning(format!("the label {} does not exist", names.destroy_label), fix));
        }
        problems
    }

    fn whole(&self) -> Place {
        Place::file(&self.settings.repository)
    }
}
