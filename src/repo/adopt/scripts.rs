//! The pipelines, scripts and docs that show how the team runs the tool today.

use super::scaffolding::is_scaffolding;
use crate::{model::path::RepoPath, repo::tree::Tree};

const SIGNS: [&str; 7] = [
    "terraform",
    "Terraform",
    "terragrunt",
    "tofu",
    "-var-file",
    "-backend-config",
    "TF_WORKSPACE",
];

/// From the one that most surely shows what is deployed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScriptKind {
    /// Of GitHub Actions.
    Workflow,
    Pipeline,
    Makefile,
    Shell,
    Doc,
}

pub struct Script {
    pub file: RepoPath,
    pub kind: ScriptKind,
    pub text: String,
}

fn kind_of(file: &RepoPath) -> Option<ScriptKind> {
    let name = file.name().to_lowercase();
    Some(match name.rsplit('.').next()? {
        "yml" | "yaml" if file.parent().as_str() == ".github/workflows" => ScriptKind::Workflow,
        "yml" | "yaml" => ScriptKind::Pipeline,
        "mk" | "just" | "makefile" | "gnumakefile" | "justfile" => ScriptKind::Makefile,
        "sh" | "bash" | "ps1" | "groovy" | "jenkinsfile" => ScriptKind::Shell,
        "md" => ScriptKind::Doc,
        _ => return None,
    })
}

pub fn read(tree: &Tree, home: &RepoPath) -> Vec<Script> {
    let is_near =
        |file: &&RepoPath| file.below(home).is_some() || file.parts().next() == Some(".github");
    let is_in_use = |file: &&RepoPath| {
        !file.parts().any(is_scaffolding) && !file.name().starts_with("fleetrun")
    };
    let script = |file: &RepoPath| {
        let kind = kind_of(file)?;
        let text = tree
            .text(file)
            .ok()
            .filter(|text| SIGNS.iter().any(|sign| text.contains(sign)))?;
        Some(Script {
            file: file.clone(),
            kind,
            text: text.replace("\r\n", "\n"),
        })
    };
    tree.entries()
        .keys()
        .filter(is_near)
        .filter(is_in_use)
        .filter_map(script)
        .collect()
}
