//! What the templates of the workflows are filled with.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::{Variant, WorkflowKind, job_label};
use crate::repo::{
    config::{Config, Wave},
    fleet::Fleet,
};

/// Away from the full hour, when GitHub drops most.
const WAKE_UP: &str = "7,37 * * * *";

/// The action's input `vars`. Linux caps it at 128 KiB, which all of a repository's variables can pass. So where
/// a template computes a name, they all go through a file instead.
pub fn vars(config: &Config) -> Option<String> {
    let names = config.variables_read().filter(|names| !names.is_empty())?;
    let mut entries = names.iter().map(|name| format!("\"{name}\": {}", expression(&format!("toJSON(vars.{name})"))));
    Some(format!("{{{} }}", entries.join(", ")))
}

pub fn plan(config: &Config, variant: &Variant) -> Json {
    let waves =
        config.waves.iter().flat_map(|wave| only_if(&wave.setup, format!("matrix.wave == {}", quoted(&wave.name))));
    let runs_on = match config.waves.iter().any(|wave| wave.runs_on.is_some()) {
        true => json!(expression("matrix.runs_on")),
        false => config.github.runs_on.clone(),
    };
    json!({"levels": variant.levels, "leg_runs_on": runs_on, "leg_setup": waves.chain(stack_setup(config)).collect_vec(), "env": leg_env(config)})
}

pub fn rollout(fleet: &Fleet, kind: WorkflowKind, variant: &Variant) -> Json {
    let github = &fleet.config.github;
    let wave = |(position, wave): (usize, &Wave)| {
        // A job that only plans uses the wave's plan environment and plan secrets, and so needs no approval.
        let by_phase = |plan: Option<String>, apply: Option<String>| {
            let mut choices = [("apply", apply.filter(|_| kind == WorkflowKind::Apply)), ("plan", plan)]
                .into_iter()
                .filter_map(|(phase, value)| {
                    Some(format!("needs.prepare-{}.outputs.phase == '{phase}' && {}", position + 1, value?))
                });
            let choices = choices.join(" || ");
            (!choices.is_empty()).then(|| expression(&format!("{choices} || ''")))
        };
        let secret = |secrets: &[(String, String)], variable: &String| {
            secrets.iter().find(|(own, _)| own == variable).map(|(_, secret)| format!("secrets.{secret}"))
        };
        let env = wave.plan_secrets.iter().chain(&wave.apply_secrets).filter_map(|(variable, _)| {
            Some((variable, by_phase(secret(&wave.plan_secrets, variable), secret(&wave.apply_secrets, variable))?))
        });
        let setup = wave.setup.iter().cloned().chain(stack_setup(&fleet.config)).collect_vec();
        json!({
            "gate": wave.gate.as_deref().filter(|_| kind == WorkflowKind::Apply).map(|name| expression(&quoted(name))),
            "label": job_label(&wave.name),
            "environment": by_phase(wave.plan_environment.as_deref().map(quoted), wave.environment.as_deref().map(quoted)),
            "runs_on": wave.runs_on.as_ref().unwrap_or(&github.runs_on),
            "setup": setup,
            "env": env.collect::<BTreeMap<_, _>>(),
        })
    };
    // A plan that is asked for on another branch publishes nothing, and the environment would refuse it.
    let main = quoted(&format!("refs/heads/{}", github.branch));
    let app_environment = |name: &str| expression(&format!("github.ref == {main} && {} || ''", quoted(name)));
    // GitHub gives a job ten seconds once its time is up, which is too few for the tool to save its state.
    let minutes = github.apply_timeout_minutes;
    json!({
        "waves": fleet.config.waves.iter().enumerate().map(wave).collect_vec(),
        "drift": github.drift.as_ref().filter(|_| kind == WorkflowKind::Drift),
        "wake_up": variant.has_a_schedule.then(|| github.wake_up.as_deref().unwrap_or(WAKE_UP)),
        "branch": github.branch,
        "app": github.app.as_ref().map(|app| json!({"in_vault": app.key_vault.is_some(), "secret": app.secret(), "environment": app.environment.as_deref().map(app_environment)})),
        "apply_minutes": minutes,
        "engine_minutes": minutes - (minutes / 4).min(15),
    })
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
    stacks.flat_map(|(position, stack)| only_if(&stack.setup, format!("contains(matrix.stacks, '[{position}]')")))
}

fn only_if(steps: &[Json], condition: String) -> impl Iterator<Item = Json> {
    steps.iter().map(move |step| {
        let own = step.get("if").map(|own| own.as_str().map_or_else(|| own.to_string(), str::to_owned));
        let own =
            own.map(|own| format!(" && ({})", own.trim().trim_start_matches("${{").trim_end_matches("}}").trim()));
        let mut step = step.clone();
        step["if"] = format!("{condition}{}", own.unwrap_or_default()).into();
        step
    })
}

/// Each secret reaches the legs of the waves that name it, and is empty in the others.
fn leg_env(config: &Config) -> BTreeMap<&str, String> {
    let named = config
        .waves
        .iter()
        .flat_map(|wave| wave.plan_secrets.iter().map(move |(variable, secret)| (variable.as_str(), (wave, secret))));
    let choose = |uses: Vec<(&Wave, &String)>| {
        let mut choices =
            uses.iter().map(|(wave, secret)| format!("matrix.wave == {} && secrets.{secret}", quoted(&wave.name)));
        expression(&format!("{} || ''", choices.join(" || ")))
    };
    named.into_group_map().into_iter().map(|(variable, uses)| (variable, choose(uses))).collect()
}
