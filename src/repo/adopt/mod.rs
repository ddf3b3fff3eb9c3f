//! A first fleetrun.yaml for a repository that has none, and what is then left to set up.
//!
//! Nothing is made up. Where the files do not say where a state is, the config has a blank. What only the owner knows is
//! asked, or goes into `to_confirm`.

mod blanks;
mod clusters;
mod deployments;
mod entry;
mod environments;
mod jobs;
mod projects;
mod repo_scan;
mod runs;
mod scaffolding;
mod scripts;
mod setting_files;
mod shell;
mod stacks;
mod states;
mod steps;
mod terragrunt_env;
mod terramate;
pub mod todo;
mod tool;
mod versions;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;
use serde_json::json;

use self::repo_scan::RepoScan;
use super::{
    check,
    config::{Config, FILE_NAME, source::SourceFile},
    fleet::{Fleet, FleetCache},
    hcl::{self, reader::Reader},
    tree::Tree,
};
use crate::model::{id::UnitId, path::RepoPath};

/// What `init` knows beside the files.
pub struct ProposedSetting<'a> {
    pub home: &'a RepoPath,

    pub action: &'a str,
    pub branch: &'a str,
    pub answers: &'a Answers,
}

pub struct Adoption {
    pub config: String,
    /// Why each unit is taken to be one.
    pub evidence: BTreeMap<UnitId, String>,
    /// The units of which no file says that they are deployed, each with its files.
    pub unsure: BTreeMap<UnitId, String>,
    /// Each unit that may be production, and whether its name says so.
    pub production: BTreeMap<UnitId, bool>,
}

/// What the owner has said. `None` stands for a question that was not asked.
#[derive(Default)]
pub struct Answers {
    /// Which of `Adoption::unsure` are deployed.
    pub deployed: Option<BTreeSet<UnitId>>,
    pub production: Option<BTreeSet<UnitId>>,
}

/// Wraps the YAML that says where the units are in a whole config, and tries that config.
struct ConfigWriter<'a> {
    tree: &'a Arc<Tree>,
    setting: &'a ProposedSetting<'a>,
    cache: FleetCache,
    tool: tool::ToolChoice,
}

/// The error says what was found instead of units.
pub fn adopt(tree: &Arc<Tree>, setting: &ProposedSetting<'_>) -> Result<Adoption, Vec<String>> {
    let cache = hcl::CodeCache::default();
    let reader = Reader::new(tree, &cache);
    let scripts = scripts::read(tree, setting.home);
    let projects = projects::read(tree, setting.home);
    let scan = RepoScan::of(&reader, setting.home, &projects);
    let tool = tool::choose(tree, setting.home, &scripts, &projects);
    let writer = ConfigWriter {
        tree,
        setting,
        cache: FleetCache::default(),
        tool,
    };
    clusters::adopt(&writer, &scan)
        .or_else(|| stacks::adopt(&writer, &scan, &scripts, &projects))
        .ok_or(scan.doubts.clone())
}

impl ConfigWriter<'_> {
    fn config(&self, units: &str, doubts: &[String]) -> String {
        let ProposedSetting { action, branch, .. } = self.setting;
        let tool::ToolChoice {
            tool,
            version,
            doubt,
        } = &self.tool;
        let mut text = format!(
            "# fleetrun's config. `fleetrun schema` describes every key.\nversion: 1\ntool: {tool}\n"
        );
        if let Some((version, file)) = version {
            text += &format!("tool_version: \"{version}\" # as in {}\n", comment(file));
        }
        let doubts = doubt
            .iter()
            .chain(doubts)
            .unique()
            .map(|doubt| format!("  - {}\n", json!(doubt)))
            .join("");
        if !doubts.is_empty() {
            text += &format!(
                "\n# Settle each of these, and remove it. Until then, a unit that it names is not built on an empty state.\nto_confirm:\n{doubts}"
            );
        }
        text += units;
        text += &format!(
            "\ngithub:\n  # The repository that you take fleetrun from, pinned to a commit.\n  action: {}\n",
            scalar(action)
        );
        if *branch != "main" {
            text += &format!("  branch: {}\n", scalar(branch));
        }
        text
    }

    /// `None` if the config does not parse, or finds no units.
    fn load(&self, units: &str) -> Option<Fleet> {
        let config = Config::parse(
            &SourceFile::new(FILE_NAME, self.config(units, &[])),
            self.setting.home,
        )
        .ok()?;
        let fleet = Fleet::load(self.tree, Arc::new(config), &self.cache);
        if fleet.units.is_empty() {
            None
        } else {
            Some(fleet)
        }
    }

    fn count_errors(&self, units: &str) -> Option<usize> {
        let problems = check::all(&self.load(units)?, None, &Default::default());
        Some(problems.iter().filter(|problem| problem.is_error()).count())
    }
}

/// `text` as a YAML scalar, quoted only if necessary.
fn scalar(text: &str) -> String {
    let is_plain = text.starts_with(char::is_alphabetic)
        && text
            .chars()
            .all(|c| c.is_alphanumeric() || "/_-.*@".contains(c))
        && !["true", "false", "null"].contains(&text.to_lowercase().as_str());
    if is_plain {
        text.to_owned()
    } else {
        json!(text).to_string()
    }
}

/// `items` as a YAML list, on one line if they fit.
fn list<T: AsRef<str>>(items: &[T], indent: usize) -> String {
    let line = format!(
        " [{}]",
        items.iter().map(|item| scalar(item.as_ref())).join(", ")
    );
    if line.len() <= 90 {
        return line;
    }
    items
        .iter()
        .map(|item| format!("\n{:indent$}- {}", "", scalar(item.as_ref())))
        .join("")
}

fn comment(text: &impl ToString) -> String {
    text.to_string().replace(char::is_control, " ")
}

/// The runs of letters and the runs of digits in `text`, in lower case.
fn words(text: &str) -> Vec<String> {
    let runs = text
        .chars()
        .chunk_by(|c| (c.is_alphabetic(), c.is_numeric()));
    runs.into_iter()
        .filter(|(kind, _)| *kind != (false, false))
        .map(|(_, run)| run.collect::<String>().to_lowercase())
        .collect()
}

#[cfg(test)]
mod tests;
