//! The keys of fleetrun.yaml that make units: `stages` and `stacks`.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::{Frozen, RawSetupStep, Tool};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(extend("required" = ["root"]))]
#[serde(rename = "Stage")]
pub struct RawStage {
    /// The folder of the Terraform root.
    pub root: Option<String>,
    /// Whether the stage runs for each cluster, or once.
    pub scope: StageScope,
    /// With `scope: fleet`, makes a unit for each YAML file that matches. `{name}` captures a name as `each.name`.
    pub each: Option<String>,
    /// Plans its units for pull requests, and applies them only when they are named.
    pub manual: bool,
    /// Overrides the top-level `tool`.
    pub tool: Option<Tool>,
    /// Overrides the top-level `tool_version`.
    pub tool_version: Option<String>,
    /// Stages that run first and hand their outputs on.
    pub needs: Vec<RawNeed>,
    /// Templates for the root's variables.
    pub vars: IndexMap<String, Json>,
    /// Templates for `-backend-config`.
    pub backend: IndexMap<String, Json>,
    /// A template for the workspace.
    pub workspace: Option<String>,
    /// Globs of further files that the stage depends on.
    pub watch: Vec<String>,
    /// Globs of files whose changes do not select the stage, although it reads them.
    pub ignore: Vec<String>,
    /// Variables that arrive as `TF_VAR_` or from the wrapper.
    pub external_vars: Vec<String>,
    /// Variables that take an Entra token: `aks`, or a scope.
    pub tokens: IndexMap<String, String>,
    /// A condition on the cluster. Where it is false, the cluster has no such unit.
    pub when: Option<String>,
    /// The path of a map in the doc whose keys feed the variables of the same name.
    pub spread: Option<String>,
    /// Commands around the plan and the apply.
    pub hooks: Hooks,
    /// A command that must succeed after an apply, or the unit fails.
    pub verify: Option<String>,
    /// Outputs to publish as GitHub variables after an apply.
    pub publish: Vec<RawPublish>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[serde(rename = "Scope")]
pub enum StageScope {
    #[default]
    Cluster,
    Fleet,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a stage's name, or a map of `stage`, `of` and `as`"
)]
#[serde(rename = "Need")]
pub enum RawNeed {
    Stage(String),
    Detailed(DetailedNeed),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DetailedNeed {
    /// The stage that is needed.
    pub stage: String,
    /// A condition that picks the cluster whose stage is needed. `this` is the needing cluster's doc.
    pub of: Option<String>,
    /// The name under `needs` in templates. The default is the stage's.
    #[serde(rename = "as")]
    pub alias: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[serde(rename = "Publish")]
pub struct RawPublish {
    /// A template for the variable's name.
    pub name: String,
    /// The output that it takes.
    pub output: String,
    /// A condition on the cluster.
    pub when: Option<String>,
    /// A template for the GitHub Environment that gets the variable. Without one, the repository does.
    pub environment: Option<String>,
    /// What becomes of an output that is marked sensitive. The default is refuse.
    #[serde(default)]
    pub sensitive: Sensitive,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Sensitive {
    #[default]
    Refuse,
    /// It is public all the same, as a CA certificate is.
    Allow,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(extend("required" = ["path"]))]
#[serde(rename = "Stack")]
pub struct RawStack {
    /// The folders to look at. `{name}` captures a folder's name as `stack.name`; `**` matches any depth.
    pub path: Option<String>,
    /// Globs of folders, var files or unit ids to leave out.
    pub exclude: Vec<String>,
    /// Overrides the top-level `tool` for plain roots. A folder with a terragrunt.hcl runs under terragrunt.
    pub tool: Option<Tool>,
    /// Overrides the top-level `tool_version`.
    pub tool_version: Option<String>,
    /// Takes a folder whose code has no backend for a stack too.
    pub without_backend: bool,
    /// Globs of units that run first. `{name}` stands for this stack's capture, and `:NAME` picks one unit of a folder.
    pub after: Vec<String>,
    /// Globs of units that this stack does not wait for, although it reads their states.
    pub not_after: Vec<String>,
    /// Globs of further files that the stack depends on.
    pub watch: Vec<String>,
    /// Globs of files whose changes do not select the stack, although it reads them.
    pub ignore: Vec<String>,
    /// Steps that jobs with such a stack run before fleetrun.
    pub setup: Vec<RawSetupStep>,
    /// Variables that take an Entra token: `aks`, or a scope.
    pub tokens: IndexMap<String, String>,
    /// Commands around the plan and the apply.
    pub hooks: Hooks,
    /// A command that must succeed after an apply, or the unit fails.
    pub verify: Option<String>,
    /// Plans these stacks for pull requests, and applies none of them.
    pub frozen: Option<Frozen>,
    /// Plans these stacks for pull requests, and applies them only when they are named.
    pub manual: bool,
    /// Files for `-var-file`, from the stack's folder. A new `{capture}` makes one unit per matching file.
    pub var_files: Vec<String>,
    /// Files for `-backend-config`, written as `var_files` are.
    pub backend_files: Vec<String>,
    /// The workspace, or a list that makes one unit of each.
    pub workspace: Option<Workspaces>,
    /// Makes one unit of each row. A row adds to the stack's files, `backend` and `vars`, and replaces its workspace.
    pub states: Vec<RawState>,
    /// Templates for the root's variables.
    pub vars: IndexMap<String, Json>,
    /// Templates for `-backend-config`.
    pub backend: IndexMap<String, Json>,
    /// Variables that arrive as `TF_VAR_` or from the wrapper.
    pub external_vars: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[serde(rename = "State")]
pub struct RawState {
    /// The unit is called `FOLDER:NAME`. The name is captured as `state`.
    pub name: String,
    /// Files for `-var-file`, from the stack's folder.
    #[serde(default)]
    pub var_files: Vec<String>,
    /// Files for `-backend-config`, from the stack's folder.
    #[serde(default)]
    pub backend_files: Vec<String>,
    /// Templates for `-backend-config`.
    #[serde(default)]
    pub backend: IndexMap<String, Json>,
    /// A template for the workspace.
    pub workspace: Option<String>,
    /// Templates for the root's variables.
    #[serde(default)]
    pub vars: IndexMap<String, Json>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a workspace's name, or a list of them")]
pub enum Workspaces {
    One(String),
    Many(Vec<String>),
}

/// Commands for `sh`, run under the wrapper from the folder of this file.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Hooks {
    pub before_plan: Option<String>,
    pub after_plan: Option<String>,
    /// Runs if the plan has changes.
    pub before_apply: Option<String>,
    /// Runs whenever an apply brings the unit up to date, with or without changes.
    pub after_apply: Option<String>,
}
