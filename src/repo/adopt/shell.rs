//! Command lines as pipelines, makefiles and scripts write them.
//!
//! A variable, in the syntax of any of those, is written `‹NAME›` here, until something gives it a value.

use std::{collections::BTreeMap, sync::LazyLock};

use itertools::Itertools;
use regex::{Captures, Regex};

use crate::{model::path::RepoPath, repo::tree::Tree};

/// Starts a path from the top of the repository.
pub const TOP: &str = "⌂";
/// A value that the file does not show.
pub const UNKNOWN: &str = "‹unknown›";
const NAMES_OF_THE_TOP: [&str; 8] = [
    "GITHUB_WORKSPACE",
    "github.workspace",
    "CI_PROJECT_DIR",
    "CODEBUILD_SRC_DIR",
    "Build.SourcesDirectory",
    "System.DefaultWorkingDirectory",
    "git_rev-parse_--show-toplevel",
    "shell_git_rev-parse_--show-toplevel",
];
/// Variables may refer to each other in a circle.
const MAX_NESTING: usize = 5;

pub type Variables = BTreeMap<String, String>;

pub fn marked(text: &str) -> String {
    static VARIABLE: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(r"\$?\{\{(.*?)\}\}|\$\$?\{([^{}\n]*)\}|\$\$?\(([^()\n]*)\)|\$\$?(\w+|[@*])|<(\w[\w-]*)>").ok()
    });
    let mark = |found: &Captures<'_>| {
        let written = found
            .iter()
            .skip(1)
            .flatten()
            .next()
            .map_or("", |name| name.as_str().trim());
        let without_default = [":-", ":=", ":?"]
            .iter()
            .find_map(|sign| written.split_once(sign));
        let name = without_default.map_or(written, |(name, _)| name);
        let name = ["env.", "variables.", "github.event.", "."]
            .iter()
            .fold(name, |name, start| name.trim_start_matches(start));
        match name
            .replace(|c: char| !c.is_alphanumeric() && !"._-".contains(c), "_")
            .as_str()
        {
            name if NAMES_OF_THE_TOP.contains(&name) => TOP.to_owned(),
            "PWD" | "pwd" | "CURDIR" | "shell_pwd" => ".".to_owned(),
            name => format!("‹{name}›"),
        }
    };
    VARIABLE.as_ref().map_or(text.into(), |variable| {
        variable.replace_all(text, mark).into()
    })
}

/// The names of the variables in a text.
pub fn variables(text: &str) -> impl Iterator<Item = &str> {
    text.split('‹')
        .skip(1)
        .filter_map(|rest| Some(rest.split_once('›')?.0))
}

pub fn has_variables(text: &str) -> bool {
    text.contains('‹')
}

/// `text`, with each variable that has a value replaced by it.
pub fn filled(text: &str, value: impl Fn(&str) -> Option<String>) -> String {
    let mut filled = text.to_owned();
    for name in variables(text).unique() {
        if let Some(value) = value(name) {
            filled = filled.replace(&format!("‹{name}›"), &value);
        }
    }
    filled
}

pub fn expanded(text: &str, known: &Variables) -> String {
    let value = |name: &str| known.get(name).filter(|value| value.len() < 2000).cloned();
    (0..MAX_NESTING).fold(text.to_owned(), |text, _| {
        if text.len() < 20_000 {
            filled(&text, value)
        } else {
            text
        }
    })
}

/// The values for the variables of `pattern` that make it `text`. `value` is a regular expression for one of them.
pub struct Matcher {
    regex: Regex,
    names: Vec<String>,
}

impl Matcher {
    pub fn new(pattern: &str, value: &str) -> Option<Self> {
        let names = variables(pattern).map(str::to_owned).collect();
        let mut parts = pattern.split(['‹', '›']).step_by(2).map(regex::escape);
        let regex = Regex::new(&format!("^{}$", parts.join(&format!("({value})")))).ok()?;
        Some(Self { regex, names })
    }

    pub fn values_in(&self, text: &str) -> Option<Variables> {
        let mut values = Variables::new();
        for (name, found) in self
            .names
            .iter()
            .zip(self.regex.captures(text)?.iter().skip(1).flatten())
        {
            if values
                .insert(name.clone(), found.as_str().into())
                .is_some_and(|other| other != found.as_str())
            {
                return None;
            }
        }
        Some(values)
    }
}

/// The files that `pattern` may name, each with the values that make it so. A variable stands for part of one name.
pub fn files_that_fit<'a>(tree: &'a Tree, pattern: &RepoPath) -> Vec<(&'a RepoPath, Variables)> {
    let fixed = pattern
        .parent()
        .ancestors()
        .find(|folder| !has_variables(folder.as_str()));
    let (Some(fixed), Some(matcher)) = (fixed, Matcher::new(pattern.as_str(), "[^/]+")) else {
        return Vec::new();
    };
    tree.under(&fixed)
        .filter_map(|file| Some((file, matcher.values_in(file.as_str())?)))
        .collect()
}

/// The variables that a file of settings assigns. One has a value only if the file is nothing but assignments, and that
/// value is plain text.
pub fn assigned_in(text: &str) -> BTreeMap<String, Option<String>> {
    let mut assigned = BTreeMap::new();
    let mut has_commands = false;
    for line in text.lines() {
        for word in words(line).iter().filter(|word| *word != "export") {
            match assignment(word) {
                Some((name, value)) => {
                    let is_plain = !value.contains(['$', '`', ';']);
                    assigned.insert(name.to_owned(), is_plain.then(|| value.to_owned()));
                }
                None => has_commands = true,
            }
        }
    }
    if has_commands {
        assigned.values_mut().for_each(|value| *value = None);
    }
    assigned
}

/// The whole lines of a script. In a group that ends with `} >> FILE`, each `echo` gets that redirection.
pub fn lines(script: &str) -> Vec<String> {
    let joined = script.replace("\\\n", " ").replace(" `\n", " ");
    let mut lines = Vec::new();
    let mut redirection = "";
    for line in joined.lines().map(str::trim).rev() {
        if let Some(rest) = line.strip_prefix('}') {
            redirection = rest;
        } else if line.ends_with('{') {
            redirection = "";
        }
        if line.starts_with("echo ") {
            lines.push(format!("{line}{redirection}"));
        } else {
            lines.push(line.to_owned());
        }
    }
    lines.reverse();
    lines
}

pub fn words(command: &str) -> Vec<String> {
    // A quote may be closed on another line, or in another command of this one.
    shlex::split(command).unwrap_or_else(|| {
        command
            .replace(['"', '\''], "")
            .split_whitespace()
            .map(Into::into)
            .collect()
    })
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

/// The name and the value of `NAME=VALUE`.
pub fn assignment(word: &str) -> Option<(&str, &str)> {
    let is_a_name = |name: &str| {
        !name.is_empty()
            && name
                .chars()
                .all(|c| c.is_alphanumeric() || "_-".contains(c))
    };
    word.split_once('=')
        .filter(|(name, _)| is_a_name(name) && !name.starts_with('-'))
}
