//! fleetrun.yaml, validated and with its preset folded in, and the clusters that it describes.

pub mod cluster;
mod compile;
pub mod discover;
pub mod freeze;
pub mod moved;
pub mod outline;
pub mod pattern;
pub mod protect;
pub mod schema;
pub mod setting;
pub mod source;
pub mod template;
pub mod window;
pub mod yaml;

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroUsize,
    sync::Arc,
    time::Duration,
};

use globset::GlobMatcher;
use serde_json::Value as Json;

use self::{
    freeze::Freeze,
    moved::Moved,
    pattern::{Glob, Pattern},
    protect::Protect,
    setting::{Setting, WrittenTemplate},
    source::At,
    window::Window,
};
use crate::model::{
    digest::Digest, id::StageName, key::KeyPath, path::RepoPath, plan::Hiding, text::is_word,
};

pub use self::schema::{App, Deferred, Hooks, Promotion, Sensitive, StageScope, Tool, Unreviewed};

pub const FILE_NAME: &str = "fleetrun.yaml";
/// In a wave without `max_failures`, a change stops once this many clusters have failed and none has succeeded.
pub const FAILURES_WITHOUT_SUCCESS: usize = 3;
/// Environment variables that would move files out of a unit's working folder, or hide Terragrunt's warning that it used mocks.
pub const OURS_TO_SET: [&str; 9] = [
    "TF_DATA_DIR",
    "TF_WORKSPACE",
    "TG_DOWNLOAD_DIR",
    "TG_LOG_CUSTOM_FORMAT",
    "TG_LOG_DISABLE",
    "TG_LOG_LEVEL",
    "TERRAGRUNT_DOWNLOAD",
    "TERRAGRUNT_LOG_DISABLE",
    "TERRAGRUNT_LOG_LEVEL",
];

pub struct Config {
    pub at: At,
    /// The folder that the paths in fleetrun.yaml start from.
    pub home: RepoPath,
    pub wrapper: Vec<String>,
    pub clusters: Option<Clusters>,
    pub stages: Vec<Arc<Stage>>,
    pub stacks: Vec<Stack>,
    pub moved: Vec<Moved>,
    pub to_confirm: Vec<String>,
    /// Globs of the units that a person has confirmed to be new.
    pub from_scratch: Vec<GlobMatcher>,
    /// Never empty.
    pub waves: Vec<Wave>,
    pub promotion: Promotion,
    pub immutable: Vec<GuardedPath>,
    pub stepwise: Vec<GuardedPath>,
    pub notify: Vec<schema::Webhook>,
    pub rules: Vec<Rule>,
    pub protect: Protect,
    pub hiding: Hiding,
    /// For the jobs that run no unit. Each wave has its own.
    pub credentials: Setting,
    pub lock_plans: bool,
    pub policies: Vec<RepoPath>,
    pub unreviewed: Unreviewed,
    pub columns: Vec<KeyPath>,
    pub github: GitHub,
}

pub struct GitHub {
    pub action: Option<String>,
    pub runs_on: Json,
    pub timeout_minutes: usize,
    pub clusters_per_leg: usize,
    pub setup: Vec<Json>,
    pub branch: String,
    pub apply_timeout_minutes: usize,
    pub drift: Option<String>,
    pub wake_up: Option<String>,
    pub reuse_plans: Duration,
    pub cache: bool,
    pub commands: bool,
    pub app: Option<App>,
}

pub struct Clusters {
    pub at: At,
    pub path: Pattern,
    /// False where the wildcard is in the file's name, as in `clusters/{name}.yaml`.
    pub named_by_folder: bool,
    pub defaults: Option<String>,
    pub include: Vec<(String, RepoPath)>,
    /// The `let` entries, then the `derive` entries, in the order in which they are computed.
    pub derive: Vec<Derivation>,
    pub derive_keys: Option<Vec<String>>,
    pub schema: Option<(RepoPath, At)>,
    /// The hash of the whole config file.
    pub digest: Digest,
}

pub struct Derivation {
    /// The path by which templates read the value. For a `let` entry, the path starts with `let`.
    pub target: KeyPath,
    /// The `let` or `derive` map that holds this entry.
    pub at: At,
    pub setting: Setting,
}

/// What `init` writes where the files do not say where a state is. Such a unit is neither planned nor applied.
pub const BLANK: &str = "FILL-IN";

/// How to run a root: what stages and stacks have in common.
#[derive(Clone)]
pub struct UnitConfig {
    pub at: At,
    pub tool: Tool,
    /// A map.
    pub vars: Setting,
    /// A map.
    pub backend: Setting,
    pub watch: Vec<String>,
    pub ignore: Vec<String>,
    pub tool_version: Option<String>,
    /// Only a stack has this.
    pub not_after: Vec<String>,
    pub external_vars: Vec<String>,
    /// Each variable, with the Entra scope of the token that it takes.
    pub tokens: Vec<(String, String)>,
    pub hooks: Hooks,
    pub verify: Option<String>,
    /// Only a stack has this. A cluster is frozen in its doc.
    pub freeze: Option<Freeze>,
    pub is_manual: bool,
    /// The keys that still hold a `BLANK`.
    pub blanks: Vec<String>,
}

pub struct Stage {
    pub name: StageName,
    pub root: RepoPath,
    pub scope: StageScope,
    pub each: Option<Pattern>,
    pub needs: Vec<StageNeed>,
    pub workspace: Option<Setting>,
    pub config: Arc<UnitConfig>,
    pub when: Option<WrittenTemplate>,
    /// A path as templates read it.
    pub spread: Option<KeyPath>,
    pub publish: Vec<Publish>,
}

pub struct Publish {
    pub at: At,
    pub name: Setting,
    pub environment: Option<Setting>,
    pub output: String,
    pub sensitive: Sensitive,
    pub when: Option<WrittenTemplate>,
}

pub struct StageNeed {
    pub at: At,
    pub stage: StageName,
    pub of: Option<WrittenTemplate>,
    pub alias: String,
}

pub struct Stack {
    pub path: Pattern,
    pub exclude: Vec<Glob>,
    pub is_without_backend: bool,
    pub after: Vec<String>,
    pub setup: Vec<Json>,
    /// The settings that are the same for all of its states.
    pub config: Arc<UnitConfig>,
    /// One for each row of `states`, or else one without a name.
    pub states: Vec<StackState>,
}

#[derive(Clone)]
pub struct StackState {
    pub name: Option<String>,
    pub var_files: Vec<(String, At)>,
    pub backend_files: Vec<(String, At)>,
    pub workspaces: Vec<Setting>,
    pub config: Arc<UnitConfig>,
}

pub struct Wave {
    pub at: At,
    pub name: String,
    pub units: Vec<GlobMatcher>,
    pub stages: Vec<StageName>,
    pub when: Option<WrittenTemplate>,
    pub environment: Option<String>,
    pub plan_environment: Option<String>,
    pub gate: Option<String>,
    pub clusters_per_job: Option<NonZeroUsize>,
    /// Each environment variable, with the name of its secret.
    pub plan_secrets: Vec<(String, String)>,
    pub apply_secrets: Vec<(String, String)>,
    pub setup: Vec<Json>,
    pub parallel: Option<NonZeroUsize>,
    pub approval: bool,
    pub batches: Vec<BatchSize>,
    pub soak: Duration,
    pub bake: Duration,
    pub health: Option<String>,
    /// Empty if applies may start at any time.
    pub windows: Vec<Window>,
    pub freeze: Option<Freeze>,
    pub deferred: Deferred,
    /// With `None`, only `FAILURES_WITHOUT_SUCCESS` stops a change.
    pub max_failures: Option<usize>,
    pub on_failure: schema::OnFailure,
    pub per_region: Option<NonZeroUsize>,
    /// A map of clouds, each a map of texts.
    pub credentials: Setting,
    /// A map.
    pub env: Setting,
    pub wrapper: Option<Vec<String>>,
    pub runs_on: Option<Json>,
}

/// How many of a wave's clusters are done by the end of a batch.
#[derive(Clone, Copy)]
pub enum BatchSize {
    Clusters(usize),
    Percent(usize),
}

/// An entry of `immutable` or `stepwise`.
pub struct GuardedPath {
    pub at: At,
    /// `*` stands for any key.
    pub path: KeyPath,
}

pub struct Rule {
    pub at: At,
    pub test: Test,
    pub when: Option<WrittenTemplate>,
    pub message: Option<String>,
}

pub enum Test {
    Assert(WrittenTemplate),
    Unique {
        value: WrittenTemplate,
        per: Vec<WrittenTemplate>,
    },
}

impl UnitConfig {
    /// Whether `external_vars` has this variable.
    pub fn lists_as_external(&self, name: &str) -> bool {
        let covers = |listed: &String| {
            listed == name
                || listed
                    .strip_suffix('*')
                    .is_some_and(|start| name.starts_with(start))
        };
        self.external_vars.iter().any(covers)
    }
}

impl GitHub {
    /// A longer soak is not waited out on a runner.
    pub fn longest_soak_in_a_job(&self) -> Duration {
        Duration::from_secs(
            (self.timeout_minutes as u64)
                .saturating_mul(30)
                .min(15 * 60),
        )
    }
}

impl Wave {
    /// The environment that must have required reviewers, or the wave is refused. A `gate` always must, as asking for
    /// approval is its only purpose.
    pub fn needs_reviewers_in(&self) -> Option<&String> {
        if self.gate.is_none() && self.approval {
            self.environment.as_ref()
        } else {
            self.gate.as_ref()
        }
    }

    /// The Terraform variables that the wave's `env` sets.
    pub fn tf_vars(&self) -> impl Iterator<Item = &str> {
        self.env
            .entries()
            .filter_map(|(name, _)| name.strip_prefix("TF_VAR_"))
    }

    /// The environment variables that the wave's `secrets` set.
    pub fn secret_variables(&self) -> impl Iterator<Item = &str> {
        self.plan_secrets
            .iter()
            .chain(&self.apply_secrets)
            .map(|(variable, _)| variable.as_str())
    }
}

impl Config {
    /// The waves in order, each with the environment that is sure to ask for approval.
    pub fn gates(&self) -> Vec<(String, Option<String>)> {
        self.waves
            .iter()
            .map(|wave| (wave.name.clone(), wave.needs_reviewers_in().cloned()))
            .collect()
    }

    pub fn deferred_by_wave(&self) -> BTreeMap<String, Deferred> {
        self.waves
            .iter()
            .map(|wave| (wave.name.clone(), wave.deferred))
            .collect()
    }

    /// The names of the GitHub variables that templates and sign-ins read, in upper case. `None` if a template computes
    /// a name.
    pub fn variables_read(&self) -> Option<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for written in self
            .run_time_settings()
            .into_iter()
            .flat_map(Setting::templates)
        {
            for read in written
                .template
                .reads
                .iter()
                .filter(|read| read.path.starts("vars"))
            {
                let name = read.path.get(1).filter(|name| is_word(name))?;
                names.insert(name.to_uppercase());
            }
        }
        if self
            .all_credentials()
            .any(|credentials| credentials.get("azure").is_some())
        {
            names.extend(
                [
                    "AZURE_CLIENT_ID",
                    "AZURE_TENANT_ID",
                    "AZURE_SUBSCRIPTION_ID",
                ]
                .map(str::to_owned),
            );
        }
        Some(names)
    }

    /// The settings that are rendered when a unit runs.
    pub fn run_time_settings(&self) -> Vec<&Setting> {
        let mut settings = Vec::new();
        for stage in &self.stages {
            settings.extend([&stage.config.vars, &stage.config.backend]);
            settings.extend(&stage.workspace);
            for publish in &stage.publish {
                settings.extend(&publish.environment);
                settings.push(&publish.name);
            }
        }
        for state in self.stacks.iter().flat_map(|stack| &stack.states) {
            settings.extend([&state.config.vars, &state.config.backend]);
            settings.extend(&state.workspaces);
        }
        settings.extend(self.all_credentials());
        settings.extend(self.waves.iter().map(|wave| &wave.env));
        settings
    }

    fn all_credentials(&self) -> impl Iterator<Item = &Setting> {
        self.waves
            .iter()
            .map(|wave| &wave.credentials)
            .chain([&self.credentials])
    }

    pub fn wave(&self, position: Option<usize>) -> Option<&Wave> {
        self.waves.get(position?)
    }

    pub fn wave_named(&self, name: &str) -> Option<&Wave> {
        self.waves.iter().find(|wave| wave.name == name)
    }

    /// The command that goes before the tool in the wave at `position`.
    pub fn wrapper_of(&self, position: Option<usize>) -> &[String] {
        self.wave(position)
            .and_then(|wave| wave.wrapper.as_ref())
            .unwrap_or(&self.wrapper)
    }

    /// Whether the wave's soak is short enough to be waited out on a runner.
    pub fn has_a_short_soak(&self, wave_name: &str) -> bool {
        self.wave_named(wave_name)
            .is_none_or(|wave| wave.soak <= self.github.longest_soak_in_a_job())
    }

    pub fn is_stepwise(&self, path: &[String]) -> bool {
        let matches = |pattern: &KeyPath| {
            pattern.len() <= path.len()
                && pattern
                    .iter()
                    .zip(path)
                    .all(|(wanted, key)| wanted == "*" || wanted == key)
        };
        self.stepwise.iter().any(|entry| matches(&entry.path))
    }

    pub fn position_of(&self, wave_name: &str) -> Option<usize> {
        self.waves.iter().position(|wave| wave.name == wave_name)
    }

    pub fn stage(&self, name: &StageName) -> Option<&Arc<Stage>> {
        self.stages.iter().find(|stage| stage.name == *name)
    }
}
