//! Shell completions. At each Tab, the shell's script runs fleetrun with `FLEETRUN_COMPLETE` set, and clap answers.

use std::{
    env,
    ffi::{OsStr, OsString},
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::{Arg, Command, CommandFactory};
use clap_complete::{
    ArgValueCompleter, CompleteEnv, CompletionCandidate, Shell, engine,
    env::{Elvish, EnvCompleter, Fish, Powershell, Shells, Zsh},
};
use itertools::Itertools;

use super::{
    flags::Cli,
    project::{Project, ProjectLocation},
};

/// Names the shell that asks for completions.
const SHELL_VARIABLE: &str = "FLEETRUN_COMPLETE";
/// Holds the command line up to the cursor. Only bash's script sets this variable.
const LINE_VARIABLE: &str = "FLEETRUN_COMPLETE_LINE";
const SHELLS: Shells<'static> = Shells(&[&WholeWordBash, &Elvish, &Fish, &Powershell, &Zsh]);
/// The arguments that take a unit or a cluster.
const TAKE_AN_ID: [&str; 4] = ["id", "unit", "units", "only"];

/// The script that a shell sources.
pub fn script(shell: Shell) -> Result<String> {
    let completer = SHELLS
        .completer(&shell.to_string())
        .with_context(|| format!("{shell} has no completions"))?;
    let mut script = Vec::new();
    completer.write_registration(
        SHELL_VARIABLE,
        "fleetrun",
        "fleetrun",
        "fleetrun",
        &mut script,
    )?;
    Ok(String::from_utf8(script)?)
}

/// If a shell's script started this process, prints the completions and exits.
pub fn answer_if_asked() {
    CompleteEnv::with_factory(|| with_id_completion(Cli::command()))
        .var(SHELL_VARIABLE)
        .shells(SHELLS)
        .complete();
}

fn with_id_completion(command: Command) -> Command {
    let add_completer = |argument: Arg| {
        if TAKE_AN_ID.contains(&argument.get_id().as_str()) {
            // Without a fleet that loads, there are no ids to offer.
            argument.add(ArgValueCompleter::new(|start: &OsStr| {
                ids_starting_with(start).unwrap_or_default()
            }))
        } else {
            argument
        }
    };
    command
        .mut_args(add_completer)
        .mut_subcommands(with_id_completion)
}

fn ids_starting_with(start: &OsStr) -> Result<Vec<CompletionCandidate>> {
    let start = start.to_string_lossy();
    let words = typed_words();
    // What follows `--` is for the tool.
    if start.starts_with('-') || words.iter().any(|word| word == "--") {
        return Ok(Vec::new());
    }
    // The line is unfinished, so errors such as a missing argument are expected.
    let matches = Cli::command()
        .ignore_errors(true)
        .try_get_matches_from(words)?;
    let location = ProjectLocation {
        directory: matches
            .get_one::<PathBuf>("directory")
            .cloned()
            .unwrap_or(".".into()),
        config: matches.get_one::<PathBuf>("config").cloned(),
    };
    let fleet = Project::open(&location)?.fleet(None)?;
    let ids = fleet
        .units
        .keys()
        .map(|id| id.as_str())
        .chain(fleet.clusters.keys().map(|id| id.as_str()));
    let offered = ids.filter(|id| id.starts_with(&*start) && is_plain(id));
    Ok(offered
        .sorted()
        .dedup()
        .map(CompletionCandidate::new)
        .collect())
}

/// A shell may put a completion on the command line unquoted, and would then misread any other character.
fn is_plain(id: &str) -> bool {
    id.chars()
        .all(|c| c.is_alphanumeric() || "/:._-+@".contains(c))
}

/// The words of the line that is being completed, without their quotes.
fn typed_words() -> Vec<String> {
    match env::var(LINE_VARIABLE) {
        Ok(line) => split_unfinished(&line).unwrap_or_default(),
        // clap's scripts run `fleetrun -- WORD...`.
        Err(_) => env::args_os()
            .skip(2)
            .map(|word| unquoted(&word.to_string_lossy()))
            .collect(),
    }
}

/// The last word may be empty, or inside a quote that is still open.
fn split_unfinished(line: &str) -> Option<Vec<String>> {
    // The NUL keeps an empty last word from being dropped.
    let mut words = ["", "'", "\""]
        .iter()
        .find_map(|quote| shlex::split(&format!("{line}\0{quote}")))?;
    words.last_mut()?.pop();
    Some(words)
}

/// zsh passes a word with its quotes, and fish without.
fn unquoted(word: &str) -> String {
    match shlex::split(word).as_deref() {
        Some([inside]) => inside.clone(),
        _ => word.to_owned(),
    }
}

/// bash splits words at `:` and `=`, so clap's own script would take a unit's id for three arguments. This script
/// passes the whole line, and the end of the last word, which is all that bash replaces.
struct WholeWordBash;

impl EnvCompleter for WholeWordBash {
    fn name(&self) -> &'static str {
        "bash"
    }

    fn is(&self, name: &str) -> bool {
        name == self.name()
    }

    fn write_registration(
        &self,
        variable: &str,
        name: &str,
        bin: &str,
        _: &str,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        writeln!(
            out,
            r#"_{name}() {{
  local candidate
  COMPREPLY=()
  while IFS= read -r candidate; do
    COMPREPLY+=("$candidate")
  done < <({variable}=bash {LINE_VARIABLE}="${{COMP_LINE:0:COMP_POINT}}" "$1" -- "$2" 2>/dev/null)
  [[ ${{COMPREPLY[0]-}} != */ ]] || compopt -o nospace 2>/dev/null
}}
complete -F _{name} -o bashdefault -o default {bin}"#
        )
    }

    fn write_complete(
        &self,
        command: &mut Command,
        arguments: Vec<OsString>,
        _: Option<&Path>,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let words = typed_words();
        let Some(last_word) = words.last() else {
            return Ok(());
        };
        let replaced = arguments
            .first()
            .map(|end| end.to_string_lossy())
            .unwrap_or_default();
        let kept = last_word.strip_suffix(&*replaced).unwrap_or_default();
        // Without a current folder clap offers no relative path. bash then offers files itself, and quotes their names.
        let candidates = engine::complete(
            command,
            words.iter().map(OsString::from).collect(),
            words.len() - 1,
            None,
        )?;
        for candidate in candidates {
            if let Some(rest) = candidate.get_value().to_string_lossy().strip_prefix(kept) {
                writeln!(out, "{rest}")?;
            }
        }
        Ok(())
    }
}
