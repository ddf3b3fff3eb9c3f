//! What the templates of the workflows are filled with.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::{Variant, WorkflowKind, job_label};
use crate::repo::{
    config::{Config, Wave, window::Window},
    fleet::Fleet,
};

/// A schedule away from the full hour, when GitHub drops the most scheduled runs.
const WAKE_UP: &str = "7,37 * * * *";

/// The action's input `vars`. Linux caps an input at 128 KiB, which all of a repository's variables together can
/// exceed. So where a template computes a variable's name, all the variables go through a file instead.
pub fn vars(config: &Config) -> Option<String> {
    let names = config.variables_read().filter(|names| !names.is_empty())?;
    let mut entries = names.iter().map(|name| {
        format!(
            "\"{name}\": {}",
            expression(&format!("toJSON(vars.{name})"))
        )
    });
    Some(format!("{{{} }}", entries.join(", ")))
}

/// The usual wake-ups, and one for each window, which may be too short for any of those to fall in it.
pub fn schedule(config: &Config) -> Vec<String> {
    let usual = config
        .github
        .wake_up
        .as_deref()
        .unwrap_or(WAKE_UP)
        .to_owned();
    let windows = config.waves.iter().flat_map(|wave| &wave.windows);
    let openings = windows
        .flat_map(Window::openings_in_utc)
        .map(|time| format!("{} {} * * *", time.minute(), time.hour()));
    [usual].into_iter().chain(openings).unique().collect()
}

pub fn plan(config: &Config, variant: &Variant) -> Json {
    let waves = config.waves.iter().flat_map(|wave| {
        only_if(
            &wave.setup,
            format!("matrix.wave == {}", quoted(&wave.name)),
        )
    });
    let runs_on = if config.waves.iter().any(|wave| wave.runs_on.is_some()) {
        json!(expression("matrix.runs_on"))
    } else {
        config.github.runs_on.clone()
    };
    json!({
        "levels": variant.levels,
        "leg_runs_on": runs_on,
        "leg_setup": waves.chain(stack_setup(config)).collect_vec(),
        "env": plan_job_env(config),
    })
}

pub fn rollout(fleet: &Fleet, kind: WorkflowKind) -> Json {
    let config = &fleet.config;
    let github = &config.github;
    let waves = config
        .waves
        .iter()
        .enumerate()
        .map(|(position, wave)| rollout_wave(config, kind, position, wave));
    let drift = if kind == WorkflowKind::Drift {
        github.drift.as_ref()
    } else {
        None
    };
    // A plan that is asked for on another branch publishes nothing, and the environment would refuse it.
    let main = quoted(&format!("refs/heads/{}", github.branch));
    let app_environment =
        |name: &str| expression(&format!("github.ref == {main} && {} || ''", quoted(name)));
    let app = github.app.as_ref().map(|app| {
        json!({
            "in_vault": app.key_vault.is_some(),
            "secret": app.secret(),
            "environment": app.environment.as_deref().map(app_environment),
        })
    });
    // GitHub gives a job ten seconds once its time is up, which is too few for the tool to save its state.
    let minutes = github.apply_timeout_minutes;
    json!({
        "waves": waves.collect_vec(),
        "drift": drift,
        "branch": github.branch,
        "app": app,
        "webhooks": config.notify.iter().map(|webhook| &webhook.url_secret).unique().collect_vec(),
        "apply_minutes": minutes,
        "engine_minutes": minutes - (minutes / 4).min(15),
    })
}

fn rollout_wave(config: &Config, kind: WorkflowKind, position: usize, wave: &Wave) -> Json {
    let mut env = BTreeMap::new();
    for (variable, _) in wave.plan_secrets.iter().chain(&wave.apply_secrets) {
        let plan_secret = secret_for(variable, &wave.plan_secrets);
        let apply_secret = secret_for(variable, &wave.apply_secrets);
        if let Some(value) = by_phase(kind, position, plan_secret, apply_secret) {
            env.insert(variable, value);
        }
    }
    let plan_environment = wave.plan_environment.as_deref().map(quoted);
    let apply_environment = wave.environment.as_deref().map(quoted);
    let gate = if kind == WorkflowKind::Apply {
        wave.gate.as_deref()
    } else {
        None
    };
    let setup = wave
        .setup
        .iter()
        .cloned()
        .chain(stack_setup(config))
        .collect_vec();
    json!({
        "gate": gate.map(|name| expression(&quoted(name))),
        "label": job_label(&wave.name),
        "environment": by_phase(kind, position, plan_environment, apply_environment),
        "runs_on": wave.runs_on.as_ref().unwrap_or(&config.github.runs_on),
        "setup": setup,
        "env": env,
    })
}

/// An expression that gives `plan` or `apply`, by the phase of the wave at `position`. A job that only plans uses the
/// wave's plan environment and plan secrets, and so needs no approval.
fn by_phase(
    kind: WorkflowKind,
    position: usize,
    plan: Option<String>,
    apply: Option<String>,
) -> Option<String> {
    let phase = format!("needs.prepare-{}.outputs.phase", position + 1);
    let mut choices = Vec::new();
    if kind == WorkflowKind::Apply
        && let Some(apply) = apply
    {
        choices.push(format!("{phase} == 'apply' && {apply}"));
    }
    if let Some(plan) = plan {
        choices.push(format!("{phase} == 'plan' && {plan}"));
    }
    if choices.is_empty() {
        return None;
    }
    Some(expression(&format!("{} || ''", choices.join(" || "))))
}

/// The secret that `secrets` names for `variable`, as a GitHub expression refers to it.
fn secret_for(variable: &str, secrets: &[(String, String)]) -> Option<String> {
    let (_, secret) = secrets.iter().find(|(name, _)| name == variable)?;
    Some(format!("secrets.{secret}"))
}

pub fn expression(text: &str) -> String {
    format!("${{{{ {text} }}}}")
}

/// A string literal in a GitHub expression.
fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// The steps of each stack, for the jobs whose matrix entry names it.
fn stack_setup(config: &Config) -> impl Iterator<Item = Json> {
    let stacks = config.stacks.iter().enumerate();
    stacks.flat_map(|(position, stack)| {
        only_if(
            &stack.setup,
            format!("contains(matrix.stacks, '[{position}]')"),
        )
    })
}

/// Adds `condition` to the `if` of each step.
fn only_if(steps: &[Json], condition: String) -> impl Iterator<Item = Json> {
    steps.iter().map(move |step| {
        let mut combined = condition.clone();
        if let Some(written) = step.get("if") {
            let written = written
                .as_str()
                .map_or_else(|| written.to_string(), str::to_owned);
            let bare = written
                .trim()
                .trim_start_matches("${{")
                .trim_end_matches("}}")
                .trim();
            combined.push_str(&format!(" && ({bare})"));
        }
        let mut step = step.clone();
        step["if"] = combined.into();
        step
    })
}

/// Each secret reaches the plan jobs of the waves that name it, and is empty in the others.
fn plan_job_env(config: &Config) -> BTreeMap<&str, String> {
    let mut choices_by_variable: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for wave in &config.waves {
        for (variable, secret) in &wave.plan_secrets {
            let choice = format!("matrix.wave == {} && secrets.{secret}", quoted(&wave.name));
            choices_by_variable
                .entry(variable)
                .or_default()
                .push(choice);
        }
    }
    choices_by_variable
        .into_iter()
        .map(|(variable, choices)| {
            (
                variable,
                expression(&format!("{} || ''", choices.join(" || "))),
            )
        })
        .collect()
}
