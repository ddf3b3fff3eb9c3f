//! A first fleetrun.yaml for a repository that has none, and what is then left to set up.

mod clusters;
pub mod todo;

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde_json::json;

use super::{
    config::Tool,
    hcl::{Cache, module::Module, reader::Reader},
    tree::Tree,
};
use crate::model::path::RepoPath;

/// Names of environments, in the order in which they are usually rolled out. Others go before the last row.
const ENVIRONMENTS: [&[&str]; 5] = [
    &["global", "shared", "mgmt", "management", "hub"],
    &["sandbox", "dev", "development"],
    &["test", "testing", "qa", "int", "integration"],
    &["nonprod", "stage", "staging", "stg", "uat", "preprod"],
    &["prod", "production", "prd"],
];

/// What is found below the project's folder.
struct Findings<'a> {
    tree: &'a Tree,
    home: &'a RepoPath,
    reader: Reader<'a>,
    /// The folders that have a backend.
    roots: Vec<RepoPath>,
    has_terragrunt: bool,
    tool: Tool,
}

fn rank(name: &str) -> Option<usize> {
    ENVIRONMENTS.iter().position(|names| names.contains(&name))
}

/// `text` as a YAML scalar, quoted only if necessary.
fn scalar(text: &str) -> String {
    let is_plain = text.starts_with(char::is_alphabetic)
        && text.chars().all(|c| c.is_alphanumeric() || "/_-.{}*@".contains(c))
        && !["true", "false", "null"].contains(&text.to_lowercase().as_str());
    if is_plain { text.to_owned() } else { json!(text).to_string() }
}

/// Configs to try, the most specific first. Empty if there is no Terraform code.
pub fn candidates(tree: &Tree, home: &RepoPath, name: &str, action: &str) -> Vec<String> {
    let cache = Cache::default();
    let findings = Findings::of(tree, home, Reader::new(tree, &cache));
    let layouts = clusters::layouts(&findings, name).into_iter().chain(findings.stacks());
    let start =
        format!("# fleetrun's config. `fleetrun schema` describes every key.\nversion: 1\ntool: {}\n", findings.tool);
    let end = format!(
        "\n# A change that is stuck in one wave holds back only the units that it changes.\npromotion: per-change\n\
         \ngithub:\n  # The repository that you take fleetrun from, pinned to a commit.\n  action: {}\n",
        scalar(action)
    );
    layouts
        .flat_map(|(layout, waves)| [format!("{layout}{waves}"), layout])
        .dedup()
        .map(|body| format!("{start}{body}{end}"))
        .collect()
}

/// The `waves` YAML, with one wave for each environment. `subject` is the expression for a unit's environment.
fn waves<'a>(first: Option<String>, subject: &str, environments: impl Iterator<Item = &'a str>) -> String {
    let last_but_one = (ENVIRONMENTS.len() - 2, true);
    let ordered =
        environments.unique().sorted_by_key(|name| (rank(name).map_or(last_but_one, |rank| (rank, false)), *name));
    let wave = |name: &str| {
        let (own, gate) = (scalar(name), scalar(&format!("fleet-{name}")));
        format!("  - name: {own}\n    when: {subject} == {}\n    environment: {gate}\n", json!(name))
    };
    let waves: String = first.into_iter().chain(ordered.map(wave)).collect();
    match waves.is_empty() {
        true => waves,
        false => format!("\n# Applied in this order, each behind its GitHub Environment.\nwaves:\n{waves}"),
    }
}

impl<'a> Findings<'a> {
    fn of(tree: &'a Tree, home: &'a RepoPath, reader: Reader<'a>) -> Self {
        let mut findings = Self { tree, home, reader, roots: Vec::new(), has_terragrunt: false, tool: Tool::Tofu };
        let is_for_terraform = |file: &RepoPath| {
            file.name() == ".terraform-version"
                || file.name() == ".terraform.lock.hcl"
                    && tree.text(file).is_ok_and(|text| text.contains("registry.terraform.io/"))
        };
        if tree.under(home).any(is_for_terraform) {
            findings.tool = Tool::Terraform;
        }
        findings.has_terragrunt = findings.files().any(|file| file.name() == "terragrunt.hcl");
        let is_code = |file: &&RepoPath| [".tf", ".tofu", ".tf.json"].iter().any(|end| file.name().ends_with(end));
        let folders: BTreeSet<RepoPath> = findings.files().filter(is_code).map(RepoPath::parent).collect();
        findings.roots = folders
            .into_iter()
            .filter(|folder| Module::peek(&findings.reader, folder, findings.tool).backend().is_some())
            .collect();
        findings
    }

    fn files(&self) -> impl Iterator<Item = &'a RepoPath> + use<'a> {
        let skipped = self.home.parts().count();
        self.tree.under(self.home).filter(move |file| !file.parts().skip(skipped).any(|part| part.starts_with('.')))
    }

    /// The `stacks` YAML and the `waves` YAML. Each top-level folder that holds units gets one entry, which captures
    /// `{env}` if folders are named after environments.
    fn stacks(&self) -> Option<(String, String)> {
        let units = self.files().filter(|file| file.name() == "terragrunt.hcl").map(RepoPath::parent).collect_vec();
        let has_units_below =
            |folder: &RepoPath| units.iter().any(|other| other != folder && other.below(folder).is_some());
        let folders = match self.has_terragrunt {
            true => units.iter().filter(|folder| !has_units_below(folder)).collect_vec(),
            false => self.roots.iter().collect(),
        };
        let paths = folders.iter().map(|folder| folder.parts().skip(self.home.parts().count()).collect_vec());
        let groups: BTreeMap<_, _> = paths
            .into_group_map_by(|parts| parts.first().copied().filter(|top| rank(top).is_none()))
            .into_iter()
            .collect();
        let (mut entries, mut environments, mut has_others) = (String::new(), Vec::new(), false);
        // The entry with no fixed first folder would match the other entries' folders too, so it goes last.
        for paths in groups.values().rev() {
            let is_shared = |at: &usize| {
                paths.iter().map(|parts| parts.get(*at)).all_equal()
                    && paths[0].get(*at).is_some_and(|part| rank(part).is_none())
            };
            let shared = (0..).take_while(is_shared).count();
            let names: Option<Vec<&str>> = paths.iter().map(|parts| parts.get(shared).copied()).collect();
            let names = names.filter(|names| names.iter().any(|name| rank(name).is_some()));
            let pattern =
                paths[0][..shared].iter().copied().chain(names.as_ref().map(|_| "{env}")).chain(["**"]).join("/");
            entries.push_str(&format!("  - path: {}\n", scalar(&pattern)));
            has_others |= names.is_none();
            environments.extend(names.into_iter().flatten());
        }
        let first =
            has_others.then(|| "  - name: others\n    when: not stack.env\n    environment: fleet-others\n".to_owned());
        let layout = format!(
            "\n# Each folder with a terragrunt.hcl or a backend is a unit. `**` matches any depth.\nstacks:\n{entries}"
        );
        let waves = waves(first.filter(|_| !environments.is_empty()), "stack.env", environments.into_iter());
        (!entries.is_empty()).then_some((layout, waves))
    }
}
