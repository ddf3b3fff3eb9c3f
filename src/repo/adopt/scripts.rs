//! How the team runs the tool today, by the command lines in its scripts, pipelines and docs.

use std::sync::LazyLock;

use itertools::Itertools;
use regex::{Captures, Regex};

use super::scaffolding::is_scaffolding;
use crate::{model::path::RepoPath, repo::tree::Tree};

const ENDINGS: [&str; 9] = [
    ".sh", ".bash", ".ps1", ".mk", ".md", ".yml", ".yaml", ".just", ".groovy",
];
const NAMES: [&str; 4] = ["makefile", "justfile", "jenkinsfile", "gnumakefile"];
const SIGNS: [&str; 5] = [
    "terraform",
    "tofu",
    "-var-file",
    "-backend-config",
    "TF_WORKSPACE",
];

pub struct Script {
    pub file: RepoPath,
    pub text: String,
    /// The words of each line that passes a var file, a backend setting or a workspace.
    lines: Vec<Vec<String>>,
}

pub struct Scripts(pub Vec<Script>);

/// What command lines give to one root. Each item has the file that says so.
#[derive(Default)]
pub struct Usage {
    pub var_files: Vec<(String, RepoPath)>,
    /// Each is a file, or `NAME=VALUE`.
    pub backend: Vec<(String, RepoPath)>,
    pub workspaces: Vec<(String, RepoPath)>,
}

/// The words of a command line. A variable, in the syntax of any language, becomes `‹NAME›`.
pub fn split(line: &str) -> Vec<String> {
    static VARIABLE: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(
            r"\$?\{\{ *([\w.-]+)[^}]*\}\}|\$\$?[({]([\w.-]+)[^)}]*[)}]|\$\$?(\w+)|<(\w[\w-]*)>",
        )
        .ok()
    });
    let name = |found: &Captures<'_>| {
        let name = found
            .iter()
            .skip(1)
            .flatten()
            .next()
            .map_or("", |name| name.as_str());
        format!("‹{}›", name.rsplit('.').next().unwrap_or(name))
    };
    let line = VARIABLE
        .as_ref()
        .map_or(line.into(), |variable| variable.replace_all(line, name));
    line.replace(['"', '\'', '`'], "")
        .split([' ', '\t', ';', '(', ')'])
        .filter(|word| !word.is_empty())
        .map(str::to_owned)
        .collect()
}

/// The values of a flag, given as `-flag=VALUE` or `-flag VALUE`.
pub fn values_of<'a>(words: &'a [String], flag: &'a str) -> impl Iterator<Item = String> + 'a {
    words
        .iter()
        .enumerate()
        .filter_map(move |(position, word)| {
            match word
                .strip_prefix('-')?
                .trim_start_matches('-')
                .strip_prefix(flag)?
            {
                "" => words.get(position + 1).cloned(),
                rest => rest.strip_prefix('=').map(str::to_owned),
            }
        })
}

/// The names of the variables in a word.
pub fn variables(word: &str) -> impl Iterator<Item = &str> {
    word.split('‹')
        .skip(1)
        .filter_map(|rest| Some(rest.split_once('›')?.0))
}

/// `word`, with each variable replaced by its `value`.
pub fn filled(word: &str, value: impl Fn(&str) -> String) -> String {
    let mut filled = word.to_owned();
    for name in variables(word) {
        filled = filled.replace(&format!("‹{name}›"), &value(name));
    }
    filled
}

fn workspace_in(words: &[String]) -> Option<String> {
    if let Some(name) = words
        .iter()
        .find_map(|word| word.strip_prefix("TF_WORKSPACE="))
        && !name.is_empty()
    {
        return Some(name.to_owned());
    }
    let mut rest = words
        .iter()
        .skip_while(|word| *word != "workspace" && *word != "TF_WORKSPACE:");
    if rest.next()? == "workspace" {
        let verb = rest.next()?;
        if !verb.starts_with("select") && verb != "new" {
            return None;
        }
    }
    rest.find(|word| !word.starts_with('-')).cloned()
}

fn may_be_a_script(file: &RepoPath, home: &RepoPath) -> bool {
    let name = file.name().to_lowercase();
    let is_near = file.below(home).is_some() || file.parts().next() == Some(".github");
    is_near
        && (NAMES.iter().any(|start| name.starts_with(start))
            || ENDINGS.iter().any(|end| name.ends_with(end)))
        && !file.parts().any(is_scaffolding)
        && !file.name().starts_with("fleetrun")
}

impl Script {
    /// `None` if the file cannot be read, or does not mention the tool.
    fn read(tree: &Tree, file: &RepoPath) -> Option<Self> {
        let text = tree
            .text(file)
            .ok()
            .filter(|text| SIGNS.iter().any(|sign| text.contains(sign)))?;
        let joined = text.replace("\r\n", "\n").replace("\\\n", " ");
        let has_a_flag = |line: &&str| {
            ["-var-file", "-backend-config", "workspace ", "TF_WORKSPACE"]
                .iter()
                .any(|flag| line.contains(flag))
        };
        Some(Self {
            file: file.clone(),
            lines: joined.lines().filter(has_a_flag).map(split).collect(),
            text,
        })
    }
}

/// A line of a script that may be about a root. The lower its `rank`, the surer that is.
struct RankedLine<'a> {
    rank: u8,
    words: &'a [String],
    file: &'a RepoPath,
}

/// What `find` finds in the surest of the lines where it finds anything. Each value comes with its file.
fn surest_values(
    lines: &[RankedLine<'_>],
    find: impl Fn(&[String]) -> Vec<String>,
) -> Vec<(String, RepoPath)> {
    let found = lines
        .iter()
        .flat_map(|line| find(line.words).into_iter().map(move |value| (value, line)));
    let surest = found.min_set_by_key(|(_, line)| line.rank);
    surest
        .into_iter()
        .map(|(value, line)| (value, line.file.clone()))
        .unique_by(|(value, _)| value.clone())
        .collect()
}

impl Scripts {
    pub fn read(tree: &Tree, home: &RepoPath) -> Self {
        let files = tree
            .entries()
            .keys()
            .filter(|file| may_be_a_script(file, home));
        Self(files.filter_map(|file| Script::read(tree, file)).collect())
    }

    /// What the lines that are most surely about `root` give to it.
    pub fn usage(
        &self,
        home: &RepoPath,
        root: &RepoPath,
        is_a_root: impl Fn(&RepoPath) -> bool,
    ) -> Usage {
        let mut lines = Vec::new();
        for script in self.0.iter().filter(|script| !script.lines.is_empty()) {
            let folder = script.file.parent();
            // A path in a script may start from either of these folders.
            let starts = [&folder, home];
            let owner = folder
                .ancestors()
                .find(|above| is_a_root(above) && above != home);
            let is_in_root = match &owner {
                Some(owner) => owner == root,
                None => home == root && folder == *root,
            };
            let rank = if is_in_root {
                1
            } else if starts
                .iter()
                .any(|start| *start != root && script.text.contains(&root.seen_from(start)))
            {
                2
            } else if owner.is_none() {
                3
            } else {
                continue;
            };
            for words in &script.lines {
                let chdir = values_of(words, "chdir")
                    .next()
                    .filter(|path| !path.contains('‹'));
                let rank = match chdir {
                    None => rank,
                    Some(path)
                        if starts
                            .iter()
                            .any(|start| start.join(&path).as_ref() == Some(root)) =>
                    {
                        0
                    }
                    Some(_) => continue,
                };
                lines.push(RankedLine {
                    rank,
                    words,
                    file: &script.file,
                });
            }
        }
        Usage {
            var_files: surest_values(&lines, |words| values_of(words, "var-file").collect()),
            backend: surest_values(&lines, |words| values_of(words, "backend-config").collect()),
            workspaces: surest_values(&lines, |words| workspace_in(words).into_iter().collect()),
        }
    }
}
