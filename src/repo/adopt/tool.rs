//! Whether the team uses OpenTofu or Terraform, and which version.

use itertools::Itertools;

use super::{projects::ListedProject, scaffolding::is_scaffolding, scripts::Script};
use crate::{
    model::{path::RepoPath, text::is_exact_version},
    repo::{config::Tool, hcl::terraform::LOCK_FILE, tree::Tree},
};

pub struct ToolChoice {
    pub tool: Tool,
    /// The version, and the file that pins it. `None` also where fleetrun reads that file itself.
    pub version: Option<(String, RepoPath)>,
    pub doubt: Option<String>,
}

/// One sign of a tool. The lower its `rank`, the surer it is.
struct Sign {
    rank: u8,
    tool: Tool,
    version: Option<(String, RepoPath)>,
}

pub fn choose(
    tree: &Tree,
    home: &RepoPath,
    scripts: &[Script],
    projects: &[ListedProject],
) -> ToolChoice {
    let files = tree
        .entries()
        .keys()
        .filter(|file| file.below(home).is_some() || home.below(&file.parent()).is_some());
    let files = files.filter(|file| !file.parts().skip(home.parts().count()).any(is_scaffolding));
    let of_projects = projects.iter().map(|project| Sign {
        rank: 0,
        tool: project.tool,
        version: None,
    });
    let of_scripts = scripts
        .iter()
        .flat_map(|script| in_script(&script.file, &script.text));
    let signs = files
        .flat_map(|file| in_file(tree, file))
        .chain(of_projects)
        .chain(of_scripts)
        .collect_vec();
    let count_by_rank = |tool| {
        [0, 1, 2, 3].map(|rank| {
            signs
                .iter()
                .filter(|sign| sign.tool == tool && sign.rank == rank)
                .count()
        })
    };
    let tool = if count_by_rank(Tool::Terraform) > count_by_rank(Tool::Tofu) {
        Tool::Terraform
    } else {
        Tool::Tofu
    };

    let has_version_file = tree
        .under(home)
        .any(|file| [".terraform-version", ".opentofu-version"].contains(&file.name()));
    let pins = if has_version_file {
        Vec::new()
    } else {
        let pins = signs
            .iter()
            .filter(|sign| sign.tool == tool)
            .filter_map(|sign| sign.version.clone());
        pins.unique_by(|(version, _)| version.clone()).collect_vec()
    };
    let doubt = doubt_about(tool, &signs, &pins);
    ToolChoice {
        tool,
        version: pins.into_iter().exactly_one().ok(),
        doubt,
    }
}

fn doubt_about(chosen: Tool, signs: &[Sign], pins: &[(String, RepoPath)]) -> Option<String> {
    let surest = signs.iter().min_set_by_key(|sign| sign.rank);
    let names_tofu = surest.iter().any(|sign| sign.tool == Tool::Tofu);
    let names_terraform = surest.iter().any(|sign| sign.tool == Tool::Terraform);
    let of_lock_files = signs.iter().filter(|sign| sign.rank == 1).collect_vec();
    if !names_tofu && !names_terraform {
        Some("do you use OpenTofu or Terraform? No file says, so check `tool`".into())
    } else if names_tofu && names_terraform && surest[0].rank < 2 {
        Some("your files name both OpenTofu and Terraform; give the stacks of the other their own `tool`".into())
    } else if !of_lock_files.is_empty() && of_lock_files.iter().all(|sign| sign.tool != chosen) {
        Some("your lock files were written by another tool than the one in `tool`; check which you use".into())
    } else if pins.len() > 1 {
        let each = pins
            .iter()
            .map(|(version, file)| format!("{version} in {file}"))
            .join(", ");
        Some(format!(
            "your files pin several versions, so none is in `tool_version`: {each}"
        ))
    } else {
        None
    }
}

fn version_in(line: &str, file: &RepoPath) -> Option<(String, RepoPath)> {
    let words = line
        .split('#')
        .next()?
        .split(|c: char| c.is_whitespace() || "\"'=:,[]{}".contains(c));
    words
        .map(|word| word.trim_start_matches('v'))
        .find(|word| is_exact_version(word))
        .map(|version| (version.into(), file.clone()))
}

fn in_file(tree: &Tree, file: &RepoPath) -> Vec<Sign> {
    let sign = |rank, tool| {
        vec![Sign {
            rank,
            tool,
            version: None,
        }]
    };
    let text = || tree.text(file).unwrap_or_default();
    let is_of_mise = file.name().ends_with(".toml") && file.as_str().contains("mise");
    match file.name() {
        ".terraform-version" => sign(0, Tool::Terraform),
        ".opentofu-version" => sign(0, Tool::Tofu),
        LOCK_FILE if text().contains("registry.opentofu.org/") => sign(1, Tool::Tofu),
        LOCK_FILE if text().contains("registry.terraform.io/") => sign(1, Tool::Terraform),
        name if name.ends_with(".tofu") => sign(0, Tool::Tofu),
        name if name == ".tool-versions" || is_of_mise => text()
            .lines()
            .filter_map(|line| in_pin(line, file))
            .collect(),
        _ => Vec::new(),
    }
}

/// The sign in one line of a version manager's file.
fn in_pin(line: &str, file: &RepoPath) -> Option<Sign> {
    let key = line.split([' ', '=', '\t']).next()?.trim_matches('"');
    let tool = match key.rsplit(['/', ':']).next()? {
        "terraform" => Tool::Terraform,
        "opentofu" | "tofu" => Tool::Tofu,
        _ => return None,
    };
    Some(Sign {
        rank: 0,
        tool,
        version: version_in(line, file),
    })
}

fn in_script(file: &RepoPath, text: &str) -> Vec<Sign> {
    let tools = [
        (Tool::Terraform, "setup-terraform", "terraform"),
        (Tool::Tofu, "setup-opentofu", "tofu"),
    ];
    let is_a_doc = file.name().ends_with(".md");
    let is_a_workflow = file.parts().next() == Some(".github") && !is_a_doc;
    let mut signs = Vec::new();
    for (tool, action, name) in tools {
        let is_set_up = is_a_workflow && text.contains(action);
        let is_run = ["init", "plan", "apply", "-chdir"]
            .iter()
            .any(|command| text.contains(&format!("{name} {command}")));
        if !is_set_up && !is_run {
            continue;
        }
        let rank = if is_set_up {
            0
        } else if is_a_doc {
            3
        } else {
            2
        };
        let is_a_pin = |line: &&str| {
            let line = line.to_lowercase().replace('-', "_");
            line.contains(&format!("{name}_version:")) || line.contains("tf_version:")
        };
        let version = if is_a_workflow {
            text.lines()
                .filter(is_a_pin)
                .find_map(|line| version_in(line, file))
        } else {
            None
        };
        signs.push(Sign {
            rank,
            tool,
            version,
        });
    }
    signs
}
