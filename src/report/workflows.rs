//! The repository's workflows, made from the templates in workflows/ and its config.
//!
//! A run fails if its workflow is stale. So for a config that a release accepted, the text must stay as it was.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value as Json, json};

use crate::{
    model::{
        path::RepoPath,
        problem::{Place, Problem, Refusal},
    },
    repo::{
        config::{
            Config, UnitConfig, Wave,
            template::{from_jinja, to_jinja},
        },
        fleet::Fleet,
        tree::Tree,
    },
    rollout::{legs, legs::Leg},
};

const HEADER: &str = "# Written by `fleetrun workflows`";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plan,
    Apply,
    Drift,
    Commands,
}

pub struct Workflow {
    kind: Kind,
    pub path: RepoPath,
    /// `None` where the config calls for no such workflow.
    pub text: Option<String>,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Plan, Self::Apply, Self::Drift, Self::Commands];
}

fn slug(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

/// Appends the project's folder to `start`, so that several projects in one repository get different names.
pub fn slugged(start: &str, home: &RepoPath) -> String {
    [start.to_owned()].into_iter().chain(home.parts().map(slug)).join("-")
}

pub fn name(home: &RepoPath, kind: Kind) -> String {
    let start = match kind {
        Kind::Plan => "fleetrun-plan",
        Kind::Apply => "fleetrun-apply",
        Kind::Drift => "fleetrun-drift",
        Kind::Commands => "fleetrun-commands",
    };
    slugged(start, home)
}

/// `config_file` is `--config`, from the project's folder.
pub fn generate(fleet: &Fleet, config_file: Option<&str>, kind: Kind) -> Result<Workflow> {
    let config = &fleet.config;
    let github = &config.github;
    let action = github.action.as_ref().ok_or_else(|| {
        Refusal::from(config.at.child("github").error(
            "`github.action` is not set",
            "name the repository that you take fleetrun from, as OWNER/REPO@COMMIT",
        ))
    })?;
    let name = name(&config.home, kind);
    let path = RepoPath::from_clean(format!(".github/workflows/{name}.yml"));
    ensure_name_is_free(fleet)?;
    let (template, mut context) = match kind {
        Kind::Plan => {
            let context =
                json!({"levels": legs::levels(fleet), "leg_setup": leg_setup(config), "env": leg_env(config)});
            (include_str!("../../workflows/plan.yml.j2"), context)
        }
        Kind::Drift if github.drift.is_none() => return Ok(Workflow { kind, path, text: None }),
        Kind::Apply | Kind::Drift => (include_str!("../../workflows/rollout.yml.j2"), rollout(fleet, kind)),
        Kind::Commands if github.commands => (include_str!("../../workflows/commands.yml.j2"), json!({})),
        Kind::Commands => return Ok(Workflow { kind, path, text: None }),
    };
    let inputs = [("directory", Some(config.home.as_str()).filter(|home| !home.is_empty())), ("config", config_file)];
    context["name"] = json!(name);
    context["action"] = json!(action);
    context["runs_on"] = json!(github.runs_on);
    context["timeout_minutes"] = json!(github.timeout_minutes);
    context["inputs"] =
        json!(inputs.into_iter().filter_map(|(name, value)| Some((name, value?))).collect::<BTreeMap<_, _>>());
    context["uses_vars"] = json!(uses_vars(fleet));
    context["setup"] = json!(github.setup);

    let mut jinja = minijinja::Environment::new();
    jinja.set_undefined_behavior(minijinja::UndefinedBehavior::Strict);
    jinja.add_function("gh", |text: &str| expression(text));
    jinja.add_filter("json", |value: &minijinja::Value| from_jinja(value).map(|value| json!(value).to_string()));
    let source = [include_str!("../../workflows/start.yml.j2"), template].concat();
    Ok(Workflow { kind, path, text: Some(jinja.render_str(&source, to_jinja(&(&context).into()))? + "\n") })
}

/// Two folders whose names differ only outside `A-Z` and `0-9` would share their workflows, and their ledger.
fn ensure_name_is_free(fleet: &Fleet) -> Result<(), Refusal> {
    let (tree, home) = (&fleet.tree, &fleet.config.home);
    let file = RepoPath::from_clean(format!(".github/workflows/{}.yml", name(home, Kind::Plan)));
    let written = tree.text(&file).unwrap_or_default();
    let folders = written.lines().filter_map(|line| line.trim().strip_prefix("directory: "));
    let mut folders = folders.filter_map(|json| serde_json::from_str::<String>(json).ok()).map(RepoPath::from_clean);
    let is_rival = |other: &RepoPath| other != home && slugged("", other) == slugged("", home) && tree.is_folder(other);
    folders.find(is_rival).map_or(Ok(()), |other| {
        let message = format!("the projects in {other} and {home} would both use this workflow file");
        Err(Place::file(file).error(message, format!("rename {home}, with letters from A to Z or digits")).into())
    })
}

fn unit_configs(fleet: &Fleet, wave: Option<usize>) -> impl Iterator<Item = &Arc<UnitConfig>> {
    let units = fleet.units.values().filter(move |unit| wave.is_none() || unit.wave == wave);
    units.map(|unit| &unit.config).unique_by(|unit_config| Arc::as_ptr(unit_config))
}

fn uses_vars(fleet: &Fleet) -> bool {
    let workspaces = fleet.units.values().flat_map(|unit| &unit.workspace);
    let settings =
        unit_configs(fleet, None).flat_map(|unit_config| [&unit_config.vars, &unit_config.backend]).chain(workspaces);
    let mut signs_in = fleet.config.waves.iter().map(|wave| &wave.credentials).chain([&fleet.config.credentials]);
    signs_in.any(|credentials| credentials.entries().next().is_some())
        || settings.flat_map(|setting| setting.templates()).any(|written| written.template.reads_name("vars"))
}

fn rollout(fleet: &Fleet, kind: Kind) -> Json {
    let github = &fleet.config.github;
    let wave = |(position, wave): (usize, &Wave)| {
        // A job that only plans uses the wave's plan environment and plan secrets, and so needs no approval.
        let by_phase = |plan: Option<String>, apply: Option<String>| {
            let mut choices = [("apply", apply.filter(|_| kind == Kind::Apply)), ("plan", plan)]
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
        let unit_configs = unit_configs(fleet, Some(position)).collect_vec();
        let stacks = fleet
            .config
            .stacks
            .iter()
            .filter(|stack| unit_configs.iter().any(|unit_config| Arc::ptr_eq(unit_config, &stack.config)));
        json!({
            "slug": slug(&wave.name),
            "environment": by_phase(wave.plan_environment.as_deref().map(quoted), wave.environment.as_deref().map(quoted)),
            "setup": wave.setup.iter().chain(stacks.flat_map(|stack| &stack.setup)).unique_by(|step| step.to_string()).collect_vec(),
            "env": env.collect::<BTreeMap<_, _>>(),
        })
    };
    // GitHub gives a job ten seconds once its time is up, which is too few for the tool to save its state.
    let minutes = github.apply_timeout_minutes;
    json!({
        "waves": fleet.config.waves.iter().enumerate().map(wave).collect_vec(),
        "drift": github.drift.as_ref().filter(|_| kind == Kind::Drift),
        "branch": github.branch,
        "app": github.app.as_ref().map(|app| json!({"in_vault": app.key_vault.is_some(), "secret": app.secret(), "environment": app.environment.as_deref().map(|name| expression(&quoted(name)))})),
        "apply_minutes": minutes,
        "engine_minutes": minutes - (minutes / 4).min(15),
    })
}

fn expression(text: &str) -> String {
    format!("${{{{ {text} }}}}")
}

/// A string literal in a GitHub expression.
fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// The user's steps, each made to run only in the legs of its wave or stack.
fn leg_setup(config: &Config) -> Vec<Json> {
    let waves = config.waves.iter().map(|wave| (&wave.setup, format!("matrix.wave == {}", quoted(&wave.name))));
    let stacks = config
        .stacks
        .iter()
        .enumerate()
        .map(|(position, stack)| (&stack.setup, format!("contains(matrix.stacks, '[{position}]')")));
    let guard = |step: &Json, condition: &str| {
        let own = step.get("if").map(|own| own.as_str().map_or_else(|| own.to_string(), str::to_owned));
        let own =
            own.map(|own| format!(" && ({})", own.trim().trim_start_matches("${{").trim_end_matches("}}").trim()));
        let mut step = step.clone();
        step["if"] = format!("{condition}{}", own.unwrap_or_default()).into();
        step
    };
    waves.chain(stacks).flat_map(|(steps, condition)| steps.iter().map(move |step| guard(step, &condition))).collect()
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

/// One entry of a job's matrix.
pub fn matrix_entry(fleet: &Fleet, leg: &Leg) -> Json {
    let wave = fleet.config.waves.get(leg.wave);
    let unit_configs = leg.units.iter().filter_map(|id| fleet.units.get(id)).map(|unit| &unit.config).collect_vec();
    let stacks = fleet
        .config
        .stacks
        .iter()
        .positions(|stack| unit_configs.iter().any(|unit_config| Arc::ptr_eq(unit_config, &stack.config)));
    json!({
        "leg": leg.id,
        "wave": wave.map(|wave| &wave.name),
        // Never the wave's `environment`, which waits for reviewers and has write access.
        "environment": wave.and_then(|wave| wave.plan_environment.as_deref()).unwrap_or_default(),
        "stacks": stacks.map(|position| format!("[{position}]")).collect::<String>(),
    })
}

impl Workflow {
    /// Whether this is the apply workflow and its file is absent. A team that applies in another way deletes it.
    pub fn is_declined(&self, tree: &Tree) -> bool {
        self.kind == Kind::Apply && tree.kind(&self.path).is_none()
    }

    pub fn staleness(&self, tree: &Tree) -> Option<Problem> {
        let is_current = match (tree.text(&self.path), &self.text) {
            (Ok(found), Some(text)) => found.lines().eq(text.lines()),
            (Ok(found), None) => !found.starts_with(HEADER),
            (Err(_), text) => text.is_none(),
        };
        (!is_current).then(|| {
            Place::file(&self.path).error(
                "this is not the workflow that the config and the fleet call for",
                "run `fleetrun workflows`, and commit the result",
            )
        })
    }
}

/// The apply workflow runs on a push only, so nothing would start it when such a wait is over.
pub fn keys_that_need_a_schedule(config: &Config) -> Vec<Problem> {
    let keys = config.waves.iter().flat_map(|wave| {
        let set =
            [("bake", !wave.bake.is_zero()), ("window", !wave.windows.is_empty()), ("health", wave.health.is_some())];
        set.into_iter().filter(|(_, is_set)| *is_set).map(|(key, _)| (key, wave.at.child(key)))
    });
    let fix = "remove the key, or run `fleetrun apply --yes --no-wait` on a schedule in place of the apply workflow";
    keys.map(|(key, at)| at.error(format!("the apply workflow cannot wait for `{key}`"), fix)).collect()
}
