//! What the tools print: the `-json` stream of plan and apply, `output -json` and `state pull`.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value as Json, value::RawValue};

use super::process::Finished;
use crate::model::{
    outcome::Diagnostic,
    output::{Output, Outputs},
    path::RepoPath,
};

const MAX_PLAIN_LINES: usize = 60;
const TARGETING: &str = "Resource targeting is in effect";
pub const LOCKED: &str = "Error acquiring the state lock";
const REPEATED: &str = "(repeated for Terragrunt)";

/// A line of progress for a slow resource. It is built from the address, as the tool's own message may hold an id,
/// which may be secret.
pub fn progress(line: &str) -> Option<String> {
    if !line.contains("\"apply_") {
        return None;
    }
    let message: Json = serde_json::from_str(line).ok()?;
    let address = message["hook"]["resource"]["addr"].as_str()?;
    let action = message["hook"]["action"].as_str()?;
    if message["type"] != "apply_progress" || action == "read" {
        return None;
    }
    let seconds = &message["hook"]["elapsed_seconds"];
    Some(format!("{action} {address}, {seconds}s so far"))
}

/// Whether the tool has begun to change a resource.
pub fn starts_a_change(line: &str) -> bool {
    line.contains("\"type\":\"apply_start\"")
}

/// A line of the tool's output as the log shows it. Ids, outputs and the text of errors may hold secrets that are not
/// known yet, so they are left out. The report has the errors, scrubbed.
pub fn for_the_log(line: &str) -> Option<String> {
    let line = console::strip_ansi_codes(line);
    if line.trim_start().starts_with(['{', '['])
        && let Ok(json) = serde_json::from_str::<Json>(&line)
    {
        let message = json["@message"].as_str()?;
        let without_id = message
            .split_once(" [id=")
            .map_or(message, |(start, _)| start);
        return Some(without_id.to_owned());
    }
    if line.trim().is_empty() || is_source_line(&line) || line.contains(REPEATED) {
        return None;
    }
    Some(line.into_owned())
}

/// Whether the line quotes a source file in an error, like `  12: password = "…"`. Terragrunt may add a prefix.
fn is_source_line(line: &str) -> bool {
    line.match_indices(": ").any(|(end, _)| {
        let before = line[..end].trim_end_matches(|c: char| c.is_ascii_digit());
        before.len() < end
            && (before.is_empty()
                || before.ends_with("  ")
                || before.trim_end().ends_with('│')
                || before == " ")
    })
}

/// The messages of the last try, as Terragrunt may make several.
fn last_try(stdout: &str) -> impl Iterator<Item = Json> {
    let start = stdout
        .rfind("\"type\":\"version\"")
        .map_or(0, |at| stdout[..at].rfind('\n').unwrap_or(0));
    let lines = stdout[start..]
        .lines()
        .filter(|line| line.contains("\"diagnostic\"") || line.contains("\"change_summary\""));
    lines.filter_map(|line| serde_json::from_str(line).ok())
}

pub fn has_errors(stdout: &str) -> bool {
    last_try(stdout).any(|message| message["diagnostic"]["severity"] == "error")
}

/// Whether the plan used resource targeting. OpenTofu's plan JSON does not say so, but both tools print a warning.
pub fn is_targeted(stdout: &str) -> bool {
    last_try(stdout).any(|message| message["diagnostic"]["summary"] == TARGETING)
}

/// Whether an apply began its stream, and did not get to the summary that ends it.
pub fn is_cut_short(stdout: &str) -> bool {
    let is_summary = |message: Json| {
        message["type"] == "change_summary" && message["changes"]["operation"] != "plan"
    };
    stdout.contains("\"type\":\"version\"") && !last_try(stdout).any(is_summary)
}

/// The configs for whose outputs Terragrunt says that it used mocks, each with the config that asked for them.
pub fn mocked_configs(stderr: &str) -> impl Iterator<Item = (&str, &str)> {
    let warnings = stderr
        .lines()
        .filter(|line| line.contains("but mock outputs provided"));
    warnings.filter_map(|line| {
        let (mocked, rest) = line
            .split_once("Config ")?
            .1
            .split_once(" is a dependency of ")?;
        Some((
            mocked,
            rest.split_once(" that has no outputs")
                .map_or("", |(asker, _)| asker),
        ))
    })
}

/// Whether the stream is that of OpenTofu 1.11 or later.
pub fn is_of_a_recent_tofu(stdout: &str) -> bool {
    let first = documents(stdout).find(|message| message.contains("\"type\":\"version\""));
    let version = first.and_then(|line| {
        Some(
            serde_json::from_str::<Json>(line).ok()?["tofu"]
                .as_str()?
                .to_owned(),
        )
    });
    version.is_some_and(|version| {
        version
            .split('.')
            .map_while(|part| part.parse::<u32>().ok())
            .ge([1, 11])
    })
}

/// The file names in the tool's diagnostics are relative to `root`.
fn diagnostics(stdout: &str, severity: &str, root: Option<&RepoPath>) -> Vec<Diagnostic> {
    last_try(stdout)
        .filter(|message| message["diagnostic"]["severity"] == severity)
        .map(|message| read_diagnostic(&message["diagnostic"], root))
        .collect()
}

fn read_diagnostic(diagnostic: &Json, root: Option<&RepoPath>) -> Diagnostic {
    let text = |key: &str| diagnostic[key].as_str().unwrap_or_default();
    let range = &diagnostic["range"];
    let file = range["filename"]
        .as_str()
        .and_then(|name| root?.join(name))
        .filter(|file| {
            !file
                .parts()
                .any(|part| [".fleetrun", ".terraform"].contains(&part))
        });
    let line = if file.is_some() {
        range["start"]["line"].as_u64()
    } else {
        None
    };
    let address = text("address");
    let about = if address.is_empty() {
        String::new()
    } else {
        format!("with {address}\n")
    };
    Diagnostic {
        summary: text("summary").to_owned(),
        detail: about + text("detail"),
        line: line.map(|line| line as usize),
        file: file.map(|file| file.to_string()),
    }
}

/// Why a command failed.
pub fn errors(command: &str, finished: &Finished, root: Option<&RepoPath>) -> Vec<Diagnostic> {
    let mut errors = diagnostics(&finished.stdout, "error", root);
    if errors.is_empty() {
        errors.push(plain_error(command, &finished.stderr, root));
    }
    for error in &mut errors {
        add_hint(error);
    }
    errors
}

/// One line for each warning that the report does not have in another form. Warnings with the same summary and place,
/// such as one for each instance of a resource, are given once.
pub fn warnings(stdout: &str, root: Option<&RepoPath>) -> Vec<String> {
    let is_reported_elsewhere = |warning: &Diagnostic| {
        warning.summary == TARGETING || warning.summary.starts_with("Check block assertion")
    };
    // A warning without a place is told apart by its detail.
    let identity = |warning: &Diagnostic| {
        let place = warning.file.clone().zip(warning.line);
        (warning.summary.clone(), place.ok_or(warning.detail.clone()))
    };
    diagnostics(stdout, "warning", root)
        .into_iter()
        .filter(|warning| !is_reported_elsewhere(warning))
        .unique_by(identity)
        .map(|warning| warning_line(&warning))
        .collect()
}

fn warning_line(warning: &Diagnostic) -> String {
    let place = match (&warning.file, warning.line) {
        (Some(file), Some(line)) => format!("{file}:{line}: "),
        _ => String::new(),
    };
    let first_paragraph = warning.detail.split("\n\n").next().unwrap_or_default();
    format!(
        "{place}{}: {}",
        warning.summary,
        first_paragraph.split_whitespace().join(" ")
    )
}

/// The errors of a `-json` stream, as lines that the log leaves out.
pub fn for_terragrunt(stdout: &str) -> impl Iterator<Item = String> {
    let line = |error: Diagnostic| {
        format!("Error: {} {} {REPEATED}", error.summary, error.detail).replace('\n', " ")
    };
    diagnostics(stdout, "error", None).into_iter().map(line)
}

/// The error of a command that gave none as JSON. Standard output is left out: it may hold a plan or outputs in clear.
fn plain_error(command: &str, stderr: &str, root: Option<&RepoPath>) -> Diagnostic {
    let text = console::strip_ansi_codes(stderr);
    // Quoted source lines are shown only for code. Any other file may hold secrets, which are not known to the scrubber
    // while the file cannot be parsed.
    let is_code = |name: &str| {
        [".tf", ".tofu", "terragrunt.hcl"]
            .iter()
            .any(|end| name.ends_with(end))
    };
    let mut quotes_code = true;
    let mut lines = Vec::new();
    for line in text.lines() {
        if let Some((_, place)) = line.split_once(" on ")
            && let Some((name, _)) = place.split_once(" line ")
        {
            quotes_code = is_code(name);
        }
        if !line.trim().is_empty() && (quotes_code || !is_source_line(line)) {
            lines.push(line);
        }
    }
    let first = lines
        .iter()
        .position(|line| line.starts_with("Error: "))
        .unwrap_or(lines.len().saturating_sub(MAX_PLAIN_LINES));
    let shown = lines.iter().skip(first).take(MAX_PLAIN_LINES);
    let place = shown.clone().find_map(|line| {
        let (name, rest) = line
            .trim_start()
            .strip_prefix("on ")?
            .split_once(" line ")?;
        Some((
            root?.join(name)?.to_string(),
            rest.split([',', ':']).next()?.parse().ok()?,
        ))
    });
    let (file, line) = place.unzip();
    Diagnostic {
        summary: format!("`{command}` failed"),
        detail: itertools::join(shown, "\n"),
        file,
        line,
    }
}

fn add_hint(error: &mut Diagnostic) {
    let says = |words: &str| error.summary.contains(words) || error.detail.contains(words);
    if says(LOCKED) {
        error.detail.push_str("\nfix: wait for that run to end. fleetrun never forces a lock; if its holder is gone, run `fleetrun exec UNIT -- force-unlock ID`");
    } else if says("previously recorded in the dependency lock file") {
        error.detail.push_str("\nfix: if you trust this download, run `providers lock` with a `-platform` for each machine, and commit the file");
    }
}

/// The JSON maps and lists in a command's output. Wrappers, hooks and `run_cmd` may print more around the tool's own.
/// Such extra text may lack its line break.
pub fn documents(stdout: &str) -> impl Iterator<Item = &str> {
    let mut done = 0;
    let starts = stdout.match_indices(['{', '[']).map(|(offset, _)| offset);
    starts.filter_map(move |start| {
        let before = stdout.get(done..start)?.rsplit('\n').next()?;
        let is_inside =
            before.starts_with([' ', '\t']) || before.ends_with(' ') || before.contains(['{', '[']);
        if is_inside {
            return None;
        }
        let rest = stdout.get(start..)?;
        let mut values =
            serde_json::Deserializer::from_str(rest).into_iter::<serde::de::IgnoredAny>();
        values.next()?.ok()?;
        done = start + values.byte_offset();
        Some(&stdout[start..done])
    })
}

pub fn plan_document(stdout: &str) -> Option<&str> {
    let mut maps = documents(stdout)
        .filter(|document| document.starts_with('{'))
        .peekable();
    let first = maps.peek().copied();
    maps.find(|document| document.contains("\"format_version\""))
        .or(first)
}

pub fn outputs_in_state(document: &str) -> Option<Outputs> {
    #[derive(Deserialize)]
    struct PrintedState {
        outputs: Option<Box<RawValue>>,
    }
    let state: PrintedState = serde_json::from_str(document).ok()?;
    match state.outputs {
        Some(printed) => outputs(printed.get()),
        None => Some(Outputs::new()),
    }
}

pub fn outputs(document: &str) -> Option<Outputs> {
    #[derive(Deserialize)]
    struct StoredOutput {
        #[serde(default)]
        sensitive: bool,
        value: Json,
        #[serde(rename = "type")]
        kind: Option<Json>,
    }
    let stored: BTreeMap<String, StoredOutput> = serde_json::from_str(document).ok()?;
    Some(
        stored
            .into_iter()
            .map(
                |(
                    name,
                    StoredOutput {
                        sensitive,
                        value,
                        kind,
                    },
                )| {
                    (
                        name,
                        Output {
                            before: value.clone(),
                            value: Some(value),
                            sensitive,
                            changed: false,
                            kind,
                        },
                    )
                },
            )
            .collect(),
    )
}
