//! Whether each environment lets in what needs it, and keeps out all else.

use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::{BranchPolicy, Doctor, Environment, Use, quoted};
use crate::{
    model::problem::Problem,
    repo::config::{Wave, source::At},
};

const A_PULL_REQUEST: &str = "refs/pull/1/merge";

impl BranchPolicy {
    fn covers(&self, branch: &str) -> bool {
        let glob = globset::GlobBuilder::new(&self.pattern)
            .literal_separator(true)
            .build();
        !self.is_for_tags && glob.is_ok_and(|glob| glob.compile_matcher().is_match(branch))
    }
}

impl Doctor<'_> {
    pub(super) fn environment(&self, name: &str, used: Use, at: &At) -> Option<Problem> {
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
        let takes = |branch: &str| {
            !found.protection.limits_branches()
                || found.policies.iter().any(|policy| policy.covers(branch))
        };
        let main = &self.config.github.branch;
        if !takes(A_PULL_REQUEST) {
            Some(at.error(
                format!(
                    "`{name}` is limited to some branches, so it refuses a pull request's plans"
                ),
                fix,
            ))
        } else if !takes(main) {
            Some(at.error(
                format!(
                    "`{name}` refuses {main}, where drift, health checks and manual plans use it"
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
        let policies = found.map_or(&[][..], |found| &found.policies);
        let (for_main, for_others): (Vec<_>, Vec<_>) = policies
            .iter()
            .partition(|policy| policy.pattern == *main && !policy.is_for_tags);
        // "Protected branches only" lets every branch in as long as none has a classic protection rule.
        let by_protection = protection.takes_protected_branches && self.settings.is_main_protected;
        let lacks_reviewers = used == Use::Approval && !protection.has_reviewers();

        let message = if found.is_none() {
            format!("the environment `{name}` does not exist")
        } else if lacks_reviewers {
            format!("`{name}` has no required reviewers")
        } else if by_protection {
            return None;
        } else if !protection.has_branch_patterns {
            format!("any branch may use `{name}`, and with it what applies")
        } else if !policies.iter().any(|policy| policy.covers(main)) {
            format!("`{name}` does not let {main} deploy")
        } else if !for_others.is_empty() {
            let patterns = for_others
                .iter()
                .map(|policy| format!("`{}`", policy.pattern))
                .join(", ");
            format!("`{name}` also lets in {patterns}, and so code that is not on {main}")
        } else {
            return None;
        };

        let mut commands = Vec::new();
        if lacks_reviewers || !protection.has_branch_patterns {
            let wanted = Environment {
                has_branch_patterns: true,
                takes_protected_branches: false,
                ..protection
            };
            commands.push(self.put_environment(name, &wanted, lacks_reviewers));
        }
        if for_main.is_empty() {
            commands.push(format!(
                "gh api {} -f name={}",
                self.path_of(name, "/deployment-branch-policies"),
                quoted(main)
            ));
        }
        for policy in for_others {
            commands.push(format!(
                "gh api -X DELETE {}",
                self.path_of(name, &format!("/deployment-branch-policies/{}", policy.id))
            ));
        }
        Some(at.error(message, commands.join(" && ")))
    }

    /// A warning if a wave has a gate, and its environment has reviewers as well.
    pub(super) fn asks_twice(&self, wave: &Wave) -> Option<Problem> {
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

    /// The request repeats what is to stay. Without Enterprise, a private repository refuses any mention of a timer or of
    /// reviewers, so those are named only where they are in use.
    fn put_environment(&self, name: &str, wanted: &Environment, adds_a_reviewer: bool) -> String {
        let policy = json!({"protected_branches": wanted.takes_protected_branches, "custom_branch_policies": wanted.has_branch_patterns});
        let mut body =
            json!({"deployment_branch_policy": wanted.limits_branches().then_some(policy)});
        if wanted.wait_minutes > 0 {
            body["wait_timer"] = wanted.wait_minutes.into();
        }
        if self
            .settings
            .environments
            .get(name)
            .is_some_and(|found| found.protection.has_reviewers())
        {
            body["reviewers"] = wanted
                .reviewers
                .iter()
                .map(|(kind, id)| json!({"type": kind, "id": id}))
                .collect::<Json>();
            body["prevent_self_review"] = wanted.prevents_self_review.into();
        }
        let source = if adds_a_reviewer {
            format!(
                "gh api user --jq {}",
                quoted(&format!(
                    "{body} + {{reviewers: [{{type: \"User\", id: .id}}]}}"
                ))
            )
        } else {
            format!("echo {}", quoted(&body.to_string()))
        };
        format!(
            "{source} | gh api -X PUT {} --input -",
            self.path_of(name, "")
        )
    }
}
