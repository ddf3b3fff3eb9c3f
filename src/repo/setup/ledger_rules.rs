//! Which rules of a ruleset would refuse the pushes that write the ledger.

use itertools::Itertools;
use regex::Regex;
use serde_json::Value as Json;

/// The ledger is pushed straight to its branch, unsigned. A commit that keeps a hotfix reachable has two parents.
const ALWAYS: [&str; 10] = [
    "code_scanning",
    "creation",
    "merge_queue",
    "pull_request",
    "required_deployments",
    "required_linear_history",
    "required_signatures",
    "required_status_checks",
    "update",
    "workflows",
];
const A_MESSAGE: &str = "Note what is due";

/// The types of those rules.
pub fn refusing<'a>(rules: &'a [Json], branch: &str) -> Vec<&'a str> {
    let refuses = |rule: &&Json| match rule["type"].as_str().unwrap_or_default() {
        "branch_name_pattern" => !allows(&rule["parameters"], branch),
        "commit_message_pattern" => !allows(&rule["parameters"], A_MESSAGE),
        "commit_author_email_pattern" | "committer_email_pattern" => {
            !allows(&rule["parameters"], "")
        }
        kind => ALWAYS.contains(&kind),
    };
    rules
        .iter()
        .filter(refuses)
        .filter_map(|rule| rule["type"].as_str())
        .unique()
        .collect()
}

fn allows(rule: &Json, text: &str) -> bool {
    let pattern = rule["pattern"].as_str().unwrap_or_default();
    let is_matched = match rule["operator"].as_str() {
        Some("starts_with") => text.starts_with(pattern),
        Some("ends_with") => text.ends_with(pattern),
        Some("contains") => text.contains(pattern),
        _ => Regex::new(pattern).is_ok_and(|pattern| pattern.is_match(text)),
    };
    is_matched != (rule["negate"] == true)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pattern_refuses_the_ledger_only_if_the_ledger_does_not_meet_it() {
        let rule = |kind, operator, pattern, negate| json!({"type": kind, "parameters": {"operator": operator, "pattern": pattern, "negate": negate}});
        let rules = [
            json!({"type": "deletion"}),
            json!({"type": "required_linear_history"}),
            rule("branch_name_pattern", "regex", "^[a-z-]+$", false),
            rule("commit_message_pattern", "contains", "WIP", true),
            rule(
                "committer_email_pattern",
                "ends_with",
                "@example.com",
                false,
            ),
        ];
        assert_eq!(
            refusing(&rules, "fleetrun-ledger"),
            ["required_linear_history", "committer_email_pattern"]
        );
    }
}
