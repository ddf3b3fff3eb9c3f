//! The repository's workflows, made from the templates in workflows/ and its config.
//!
//! A run fails if its workflow is not the one that this release writes, so the templates may change with any release.

mod context;
pub mod jobs;
mod written;

use std::collections::BTreeMap;

use anyhow::Result;
use itertools::Itertools;
use serde_json::json;

use crate::{
    model::{
        path::RepoPath,
        problem::{Place, Problem, Refusal},
    },
    repo::{
        config::{
            Config,
            template::{from_jinja, to_jinja},
        },
        fleet::Fleet,
        tree::Tree,
    },
    rollout::split,
};

pub use self::written::{WrittenWorkflow, keys_that_one_job_cannot_keep};

const MAX_EXPRESSION_CHARS: usize = 21_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WorkflowKind {
    Plan,
    Apply,
    WakeUp,
    Drift,
    Commands,
}

/// What may differ between two workflows that both suit a config.
#[derive(Clone)]
struct Variant {
    levels: usize,
    /// What follows `actions/checkout@`.
    checkout: String,
    has_a_schedule: bool,
}

pub struct Workflow {
    pub path: RepoPath,
    /// `None` where the config calls for no such workflow.
    pub text: Option<String>,
}

impl WorkflowKind {
    pub const FOR_APPLYING: [Self; 2] = [Self::Apply, Self::WakeUp];
    pub const ALL: [Self; 5] = [
        Self::Plan,
        Self::Apply,
        Self::WakeUp,
        Self::Drift,
        Self::Commands,
    ];
}

fn slug(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

/// A wave's name as the names of its jobs have it. A `$` could begin an expression there.
fn job_label(wave: &str) -> String {
    wave.replace(|c: char| c == '$' || c.is_control(), "_")
}

/// Appends the project's folder to `start`, so that several projects in one repository get different names.
pub fn slugged(start: &str, home: &RepoPath) -> String {
    [start.to_owned()]
        .into_iter()
        .chain(home.parts().map(slug))
        .join("-")
}

pub fn name(home: &RepoPath, kind: WorkflowKind) -> String {
    let start = match kind {
        WorkflowKind::Plan => "fleetrun-plan",
        WorkflowKind::Apply => "fleetrun-apply",
        WorkflowKind::WakeUp => "fleetrun-wake-up",
        WorkflowKind::Drift => "fleetrun-drift",
        WorkflowKind::Commands => "fleetrun-commands",
    };
    slugged(start, home)
}

fn path(home: &RepoPath, kind: WorkflowKind) -> RepoPath {
    RepoPath::from_clean(format!(".github/workflows/{}.yml", name(home, kind)))
}

/// The workflow that `fleetrun workflows` writes. `config_file` is `--config`, from the project's folder.
pub fn generate(fleet: &Fleet, config_file: Option<&str>, kind: WorkflowKind) -> Result<Workflow> {
    let variant = Variant {
        levels: split::levels(&fleet.config),
        checkout: WrittenWorkflow::read(fleet, kind).checkout(),
        has_a_schedule: has_timed_waits(&fleet.config) || has_a_freeze_that_ends(fleet),
    };
    render(fleet, config_file, kind, &variant)
}

/// Why the repository's workflow of that kind does not suit the fleet.
pub fn staleness(
    fleet: &Fleet,
    config_file: Option<&str>,
    kind: WorkflowKind,
) -> Result<Option<Problem>> {
    let written = WrittenWorkflow::read(fleet, kind);
    let variant = Variant {
        levels: written.levels(),
        checkout: written.checkout(),
        // A freeze must be quick to merge, so it never makes a workflow stale.
        has_a_schedule: has_timed_waits(&fleet.config) || written.exists(),
    };
    let fitting = render(fleet, config_file, kind, &variant)?;
    let has_enough_levels =
        kind != WorkflowKind::Plan || variant.levels >= fleet.config.waves.len();
    if written.means(&fitting) && has_enough_levels {
        return Ok(None);
    }
    Ok(Some(stale(&fleet.config, kind)))
}

pub fn stale(config: &Config, kind: WorkflowKind) -> Problem {
    Place::file(path(&config.home, kind)).error(
        "this is not the workflow that the config and the fleet call for",
        "run `fleetrun workflows`, and commit the result",
    )
}

/// Whether this workflow is for applying, and the apply workflow is absent. A team that applies in another way deletes it.
pub fn is_declined(fleet: &Fleet, kind: WorkflowKind) -> bool {
    WorkflowKind::FOR_APPLYING.contains(&kind) && !exists(fleet, WorkflowKind::Apply)
}

pub fn exists(fleet: &Fleet, kind: WorkflowKind) -> bool {
    fleet.tree.kind(&path(&fleet.config.home, kind)).is_some()
}

fn has_timed_waits(config: &Config) -> bool {
    let longest = config.github.longest_soak_in_a_job();
    config
        .waves
        .iter()
        .any(|wave| !wave.bake.is_zero() || !wave.windows.is_empty() || wave.soak > longest)
}

fn has_a_freeze_that_ends(fleet: &Fleet) -> bool {
    let mut freezes = fleet
        .units
        .values()
        .filter_map(|unit| fleet.freeze(unit, Default::default()));
    freezes.any(|(_, freeze)| freeze.until.is_some())
}

fn render(
    fleet: &Fleet,
    config_file: Option<&str>,
    kind: WorkflowKind,
    variant: &Variant,
) -> Result<Workflow> {
    let config = &fleet.config;
    let github = &config.github;
    let path = path(&config.home, kind);
    let Some(action) = &github.action else {
        let fix = "name the repository that you take fleetrun from, as OWNER/REPO@COMMIT";
        let problem = config
            .at
            .child("github")
            .error("`github.action` is not set", fix);
        return Err(Refusal::from(problem).into());
    };
    ensure_name_is_free(&fleet.tree, &config.home)?;
    let (template, mut context) = match kind {
        WorkflowKind::Plan => (
            include_str!("../../../workflows/plan.yml.j2"),
            context::plan(config, variant),
        ),
        WorkflowKind::Drift if github.drift.is_none() => return Ok(Workflow { path, text: None }),
        WorkflowKind::Apply | WorkflowKind::Drift => (
            include_str!("../../../workflows/rollout.yml.j2"),
            context::rollout(fleet, kind),
        ),
        WorkflowKind::WakeUp if variant.has_a_schedule => (
            include_str!("../../../workflows/wake-up.yml.j2"),
            json!({"schedule": context::schedule(config)}),
        ),
        WorkflowKind::Commands if github.commands => (
            include_str!("../../../workflows/commands.yml.j2"),
            json!({}),
        ),
        WorkflowKind::WakeUp | WorkflowKind::Commands => return Ok(Workflow { path, text: None }),
    };
    let mut inputs = BTreeMap::new();
    if !config.home.is_top() {
        inputs.insert("directory", config.home.as_str());
    }
    if let Some(config_file) = config_file {
        inputs.insert("config", config_file);
    }
    context["name"] = json!(name(&config.home, kind));
    context["checkout_ref"] = json!(variant.checkout);
    context["action"] = json!(action);
    context["runs_on"] = json!(github.runs_on);
    context["timeout_minutes"] = json!(github.timeout_minutes);
    context["inputs"] = json!(inputs);
    context["vars"] = json!(context::vars(config));
    context["has_vars_file"] = json!(config.variables_read().is_none());
    context["setup"] = json!(github.setup);

    let mut jinja = minijinja::Environment::new();
    jinja.set_undefined_behavior(minijinja::UndefinedBehavior::Strict);
    jinja.add_function("gh", |text: &str| context::expression(text));
    jinja.add_filter("json", |value: &minijinja::Value| {
        from_jinja(value).map(|value| json!(value).to_string())
    });
    let source = [include_str!("../../../workflows/start.yml.j2"), template].concat();
    let text = jinja.render_str(&source, to_jinja(&(&context).into()))? + "\n";
    if text
        .lines()
        .any(|line| line.contains("${{") && line.len() > MAX_EXPRESSION_CHARS)
    {
        let cause = format!(
            "{path} would have an expression of over {MAX_EXPRESSION_CHARS} characters, which GitHub refuses"
        );
        let fix = "have about 100 waves at most, and divide each with `batches`";
        return Err(Refusal::from(config.at.child("waves").error(cause, fix)).into());
    }
    Ok(Workflow {
        path,
        text: Some(text),
    })
}

/// Two folders whose names differ only outside `A-Z` and `0-9` would share their workflows, and their ledger.
fn ensure_name_is_free(tree: &Tree, home: &RepoPath) -> Result<(), Refusal> {
    let file = path(home, WorkflowKind::Plan);
    let written = tree.text(&file).unwrap_or_default();
    let folders = written
        .lines()
        .filter_map(|line| line.trim().strip_prefix("directory: "));
    let mut folders = folders
        .filter_map(|json| serde_json::from_str::<String>(json).ok())
        .map(RepoPath::from_clean);
    let is_rival = |other: &RepoPath| {
        other != home && slugged("", other) == slugged("", home) && tree.is_folder(other)
    };
    if let Some(other) = folders.find(is_rival) {
        let message =
            format!("the projects in {other} and {home} would both use this workflow file");
        return Err(Place::file(file)
            .error(
                message,
                format!("rename {home}, with letters from A to Z or digits"),
            )
            .into());
    }
    Ok(())
}
