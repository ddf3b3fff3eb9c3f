//! Cuts a pipeline, a makefile or a script into jobs: command lines that run one after the other.

use itertools::Itertools;
use serde_json::Value as Json;

use super::{
    scripts::{Script, ScriptKind},
    shell::{self, Variables},
    steps::{self, scalar},
};
use crate::repo::config::yaml;

/// GitHub's own limit on a matrix.
const MAX_COPIES: usize = 256;
const STEP_LISTS: [&str; 6] = [
    "before_script",
    "steps",
    "script",
    "commands",
    "cmds",
    "run",
];
const FOLDER_KEYS: [&str; 4] = [
    "working-directory",
    "working_directory",
    "workingDirectory",
    "dir",
];

#[derive(Clone, Default)]
pub struct ScriptJob {
    pub variables: Variables,
    pub steps: Vec<ScriptStep>,
}

/// Each step starts in its own folder.
#[derive(Clone, Default)]
pub struct ScriptStep {
    /// By which later steps read its outputs.
    pub id: String,
    pub folder: String,
    pub variables: Variables,
    pub text: String,
    pub is_conditional: bool,
}

impl ScriptStep {
    fn of(text: &str) -> Self {
        Self {
            text: text.to_owned(),
            ..Self::default()
        }
    }
}

pub fn read(script: &Script) -> Vec<ScriptJob> {
    match script.kind {
        ScriptKind::Workflow | ScriptKind::Pipeline => {
            let Ok(file) = yaml::parse(script.file.as_str(), &script.text) else {
                return Vec::new();
            };
            let mut jobs = Vec::new();
            add_jobs(&file, Variables::new(), String::new(), &mut jobs);
            let choices = choices(&file);
            jobs.into_iter()
                .flat_map(|job| copies(job, &choices))
                .collect()
        }
        ScriptKind::Makefile => recipes(&script.text),
        ScriptKind::Shell | ScriptKind::Doc => {
            vec![ScriptJob {
                variables: Variables::new(),
                steps: vec![ScriptStep::of(&script.text)],
            }]
        }
    }
}

/// Adds `value` as `name`, or each value inside it as `name.KEY`.
fn flatten(name: &str, value: &Json, variables: &mut Variables) {
    variables.extend(scalar(value).map(|text| (name.to_owned(), text)));
    for (key, inner) in value.as_object().into_iter().flatten() {
        flatten(&format!("{name}.{key}"), inner, variables);
    }
}

fn variables_of(holder: &Json) -> Variables {
    let mut variables = Variables::new();
    for key in ["env", "variables", "vars"] {
        for (name, value) in holder[key].as_object().into_iter().flatten() {
            variables.extend(scalar(value).map(|value| (name.clone(), value)));
        }
        // Azure Pipelines lists `{name, value}`, and Cloud Build `NAME=VALUE`.
        for item in holder[key].as_array().into_iter().flatten() {
            variables.extend(scalar(&item["name"]).zip(scalar(&item["value"])));
            if let Some((name, value)) = item.as_str().and_then(shell::assignment) {
                variables.insert(name.to_owned(), shell::marked(value));
            }
        }
    }
    variables
}

fn folder_of(holder: &Json) -> Option<String> {
    let holders = [holder, &holder["defaults"]["run"], &holder["inputs"]];
    holders
        .iter()
        .cartesian_product(FOLDER_KEYS)
        .find_map(|(holder, key)| scalar(&holder[key]))
}

fn add_jobs(holder: &Json, mut variables: Variables, folder: String, jobs: &mut Vec<ScriptJob>) {
    variables.extend(variables_of(holder));
    let folder = folder_of(holder).unwrap_or(folder);
    let mut steps: Vec<ScriptStep> = Vec::new();
    for key in STEP_LISTS {
        for item in holder[key].as_array().into_iter().flatten() {
            let mut step = step_of(item);
            if step.folder.is_empty() {
                step.folder.clone_from(&folder);
            }
            match steps.last_mut() {
                // The lines of a `script` or of `commands` run in one shell.
                Some(last) if item.is_string() && key != "cmds" => {
                    last.text += &format!("\n{}", step.text)
                }
                _ => steps.push(step),
            }
        }
    }
    if !steps.is_empty() {
        for row in matrix_rows(&holder["strategy"]["matrix"]) {
            let variables = variables.clone().into_iter().chain(row).collect();
            jobs.push(ScriptJob {
                variables,
                steps: steps.clone(),
            });
        }
        return;
    }
    let in_list = holder.as_array().into_iter().flatten();
    for inner in holder
        .as_object()
        .into_iter()
        .flat_map(|map| map.values())
        .chain(in_list)
    {
        add_jobs(inner, variables.clone(), folder.clone(), jobs);
    }
}

fn step_of(item: &Json) -> ScriptStep {
    let holder = if item["run"].is_object() {
        &item["run"]
    } else {
        item
    };
    ScriptStep {
        id: scalar(&item["id"]).unwrap_or_default(),
        folder: folder_of(holder).unwrap_or_default(),
        variables: variables_of(holder),
        text: steps::commands(item),
        is_conditional: !item["if"].is_null() || !item["condition"].is_null(),
    }
}

/// One set of variables for each job that a matrix makes. A matrix that is worked out at run time gives none a value.
fn matrix_rows(matrix: &Json) -> Vec<Variables> {
    let row_of = |entry: &Json| {
        let mut row = Variables::new();
        flatten("matrix", entry, &mut row);
        row
    };
    let listed = |key: &str| {
        matrix[key]
            .as_array()
            .into_iter()
            .flatten()
            .map(row_of)
            .collect_vec()
    };
    let mut rows = vec![Variables::new()];
    for (key, values) in matrix.as_object().into_iter().flatten() {
        if let Some(values) = values
            .as_array()
            .filter(|_| key != "include" && key != "exclude")
        {
            let with = |(mut row, value): (Variables, &Json)| {
                flatten(&format!("matrix.{key}"), value, &mut row);
                row
            };
            rows = rows
                .into_iter()
                .cartesian_product(values)
                .map(with)
                .take(MAX_COPIES)
                .collect();
        }
    }
    for excluded in listed("exclude") {
        rows.retain(|row| {
            excluded
                .iter()
                .any(|(name, value)| row.get(name) != Some(value))
        });
    }
    let originals = rows.clone();
    for included in listed("include") {
        let fits = |row: &Variables| {
            !row.is_empty()
                && included
                    .iter()
                    .all(|(name, value)| row.get(name).is_none_or(|known| known == value))
        };
        let fitting = originals.iter().positions(fits).collect_vec();
        for position in &fitting {
            rows[*position].extend(included.clone());
        }
        if fitting.is_empty() {
            rows.push(included);
        }
    }
    if rows.len() > 1 {
        rows.retain(|row| !row.is_empty());
    }
    rows
}

/// The inputs of a manual run that are picked from a list.
fn choices(workflow: &Json) -> Vec<(String, Vec<String>)> {
    let inputs = workflow["on"]["workflow_dispatch"]["inputs"]
        .as_object()
        .into_iter()
        .flatten();
    let choice = |(name, input): (&String, &Json)| {
        Some((
            format!("inputs.{name}"),
            input["options"]
                .as_array()?
                .iter()
                .filter_map(scalar)
                .collect(),
        ))
    };
    inputs.filter_map(choice).collect()
}

fn copies(job: ScriptJob, choices: &[(String, Vec<String>)]) -> Vec<ScriptJob> {
    let mut jobs = vec![job];
    for (name, options) in choices {
        if jobs.len() * options.len() <= MAX_COPIES {
            let with = |(mut job, option): (ScriptJob, &String)| {
                job.variables.insert(name.clone(), option.clone());
                job
            };
            jobs = jobs
                .into_iter()
                .cartesian_product(options)
                .map(with)
                .collect();
        }
    }
    jobs
}

/// A makefile's variable has a value only if one line gives it that, under no condition.
fn recipes(makefile: &str) -> Vec<ScriptJob> {
    let mut assigned = Vec::new();
    let mut recipes: Vec<Vec<ScriptStep>> = Vec::new();
    let mut conditions = 0;
    for line in makefile.replace("\\\n", " ").lines() {
        let command = line.trim_start().trim_start_matches(['@', '-', '+']);
        let first = command.split([' ', '(']).next().unwrap_or_default();
        if ["ifeq", "ifneq", "ifdef", "ifndef"].contains(&first) {
            conditions += 1;
        } else if first == "endif" {
            conditions -= 1;
        } else if line.starts_with('\t') || line.starts_with(' ') && conditions == 0 {
            let step = ScriptStep {
                is_conditional: conditions > 0,
                ..ScriptStep::of(command)
            };
            match recipes.last_mut() {
                Some(steps) if makefile.contains(".ONESHELL") && !steps.is_empty() => {
                    steps[0].text += &format!("\n{command}")
                }
                Some(steps) => steps.push(step),
                None => {}
            }
        } else if let Some((left, value)) = command
            .split('#')
            .next()
            .and_then(|line| line.split_once('='))
        {
            let names = left
                .trim_start_matches("export ")
                .trim_end_matches([':', ' ']);
            let name = names
                .trim_end_matches(['?', '+', '!', ' '])
                .rsplit([' ', ':'])
                .next()
                .unwrap_or_default();
            let is_sure = conditions == 0 && name == names;
            assigned.push((
                name.to_owned(),
                is_sure.then(|| shell::marked(value.trim())),
            ));
            if names.contains(':') {
                recipes.push(Vec::new());
            }
        } else if command.contains(':') && !command.starts_with('#') {
            recipes.push(Vec::new());
        }
    }
    let values = assigned.into_iter().into_group_map().into_iter();
    let variables: Variables = values
        .filter_map(|(name, values)| Some((name, values.into_iter().all_equal_value().ok()??)))
        .collect();
    recipes
        .into_iter()
        .map(|steps| ScriptJob {
            variables: variables.clone(),
            steps,
        })
        .collect()
}
