//! fleetrun.yaml as written. The comments here become the descriptions in its JSON Schema.

mod units;
mod waves;

use std::{fmt, num::NonZeroUsize};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

pub use self::{
    units::{
        Hooks, RawNeed, RawPublish, RawStack, RawStage, RawState, Sensitive, StageScope, Workspaces,
    },
    waves::{
        Deferred, Frozen, NoticeKind, OnFailure, Promotion, RawBatch, RawWave, RawWindow, Webhook,
        Windows,
    },
};

/// fleetrun's configuration.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(title = "fleetrun.yaml", extend("required" = ["version"]))]
#[serde(rename = "File")]
pub struct RawConfig {
    /// The format of this file: 1.
    #[schemars(with = "u32", extend("const" = 1))]
    pub version: Option<u32>,
    /// Shipped config that supplies `clusters`, `rules`, `immutable` and `stepwise`. Keys here extend it.
    pub preset: Option<Preset>,
    /// What runs each unit. The default is tofu.
    pub tool: Option<Tool>,
    /// A command put before the tool, run from the folder of this file.
    pub wrapper: Vec<String>,
    /// Where clusters are, and how each one's doc is made.
    pub clusters: RawClusters,
    /// Terraform roots, run per cluster or once for the fleet.
    pub stages: IndexMap<String, RawStage>,
    /// Terragrunt units and plain roots, found by path.
    pub stacks: Vec<RawStack>,
    /// The exact version of OpenTofu or Terraform, in place of what version files say.
    pub tool_version: Option<String>,
    /// What `init` guessed or left out. A unit that an entry names is not built on an empty state until you remove it.
    pub to_confirm: Vec<String>,
    /// Globs of units or clusters that are new, although they seem renamed, or are older than this file.
    pub from_scratch: Vec<String>,
    /// Clusters, stacks, stages and units that were renamed. Each keeps its state.
    pub moved: Vec<RawMoved>,
    /// Groups that are applied in order. A unit joins the first that matches.
    pub waves: Vec<RawWave>,
    /// What a wave waits for in the waves before it. The default is per-change.
    pub promotion: Promotion,
    /// Doc paths that may not change on an existing cluster. `*` is any key.
    pub immutable: Vec<String>,
    /// Doc paths whose values every cluster gets in turn, such as its Kubernetes version. `*` is any key.
    pub stepwise: Vec<String>,
    /// Webhooks that are told when a wave or a change enters a state.
    pub notify: Vec<Webhook>,
    /// Conditions on every cluster's doc.
    pub rules: Vec<RawRule>,
    /// Resource types that are deleted or replaced only with consent, besides the built-in ones. `*` matches any text.
    pub protect: Vec<String>,
    /// Variables that arrive as `TF_VAR_` or from the wrapper.
    pub external_vars: Vec<String>,
    /// The cloud identities that units sign in as, with GitHub's OIDC.
    pub credentials: RawCredentials,
    /// Whether a run that only plans takes the state's lock, which is a write. The default is false.
    pub lock_plans: bool,
    /// Folders of Rego policies, which conftest runs on every plan.
    pub policies: Vec<String>,
    /// What becomes of a plan that no review covers, after a merge.
    pub unreviewed: Unreviewed,
    /// What `status` and the ledger's page show.
    pub status: RawStatus,
    /// What reports may show.
    pub report: RawReport,
    /// What `fleetrun workflows` writes.
    pub github: RawGitHub,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[serde(rename = "Moved")]
pub struct RawMoved {
    /// The old id of a cluster, a stack, a stage or a unit, or a folder above them.
    pub from: String,
    /// Its new one.
    pub to: String,
}

/// One step of a GitHub workflow.
pub type RawSetupStep = serde_json::Map<String, Json>;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[serde(rename = "GitHub")]
pub struct RawGitHub {
    /// The action, as `OWNER/REPO@REF`, or `OWNER/REPO/host@REF` to run without Docker.
    pub action: Option<String>,
    /// Each job's `runs-on`. The default is ubuntu-latest.
    pub runs_on: Option<Json>,
    /// Each job's time limit. The default is 60.
    pub timeout_minutes: Option<NonZeroUsize>,
    /// How many clusters or stacks one job plans. The default is 10.
    pub clusters_per_leg: Option<NonZeroUsize>,
    /// Steps that every job runs before fleetrun.
    pub setup: Vec<RawSetupStep>,
    /// The branch that is applied. The default is main.
    pub branch: Option<String>,
    /// The time limit of a job that applies a wave. The default is 360.
    pub apply_timeout_minutes: Option<NonZeroUsize>,
    /// When to look for drift, as a cron expression.
    pub drift: Option<String>,
    /// When to look whether a bake, soak, window or freeze lets a rollout go on, as a cron expression. The default is
    /// twice an hour.
    pub wake_up: Option<String>,
    /// For how long a pull request's next run may keep a plan that nothing has changed for. 12h, or 0 for never.
    pub reuse_plans: Option<Json>,
    /// Whether jobs share pinned modules through the Actions cache. They do by default.
    pub cache: Option<bool>,
    /// Whether `/fleetrun` comments are obeyed.
    pub commands: bool,
    /// The GitHub App that writes the variables that `publish` names.
    pub app: Option<App>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct App {
    /// The app's id.
    pub id: u64,
    /// The GitHub secret that holds its private key. The default is FLEETRUN_APP_KEY.
    pub key_secret: Option<String>,
    /// Or the address of a Key Vault secret: `https://VAULT.vault.azure.net/secrets/NAME`.
    pub key_vault: Option<String>,
    /// A GitHub Environment without reviewers for the jobs that get the key, which keeps it from other branches.
    pub environment: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[serde(rename = "Credentials")]
pub struct RawCredentials {
    pub azure: Option<RawAzure>,
    pub aws: Option<Aws>,
    pub gcp: Option<RawGcp>,
}

/// Templates, which also see `phase`: `plan` or `apply`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[serde(rename = "Azure")]
pub struct RawAzure {
    /// The default is the environment or GitHub variable AZURE_CLIENT_ID.
    pub client_id: Option<String>,
    /// The default is AZURE_TENANT_ID.
    pub tenant_id: Option<String>,
    /// The default is AZURE_SUBSCRIPTION_ID.
    pub subscription_id: Option<String>,
    /// `public`, `usgovernment` or `china`. The default is ARM_ENVIRONMENT.
    pub cloud: Option<String>,
}

/// Templates, which also see `phase`: `plan` or `apply`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Aws {
    /// The role to assume.
    pub role_arn: Option<String>,
}

/// Templates, which also see `phase`: `plan` or `apply`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[serde(rename = "Gcp")]
pub struct RawGcp {
    /// `projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/NAME`.
    pub provider: Option<String>,
    /// The address of a service account to impersonate.
    pub service_account: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Unreviewed {
    #[default]
    Hold,
    Warn,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[serde(rename = "Status")]
pub struct RawStatus {
    /// Doc paths to show as columns, with the values last applied.
    pub columns: Vec<String>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Preset {
    AksFleet,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Tool {
    #[default]
    Tofu,
    Terraform,
    Terragrunt,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[serde(rename = "Clusters")]
pub struct RawClusters {
    /// Each cluster's file. `{name}` captures a folder's name as `cluster.name`.
    pub path: Option<String>,
    /// A file name that is merged from every folder above the cluster's file.
    pub defaults: Option<String>,
    /// Files placed whole under a key of every doc.
    pub include: IndexMap<String, String>,
    /// Templates that `derive` reads as `let.NAME`, and that are no part of the doc.
    #[serde(rename = "let")]
    pub lets: IndexMap<String, Json>,
    /// Templates that add to the doc, in the order written.
    pub derive: IndexMap<String, Json>,
    /// A JSON Schema, in JSON or YAML, that every doc must satisfy.
    pub schema: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[serde(rename = "Rule")]
pub struct RawRule {
    /// A condition that must hold.
    pub assert: Option<String>,
    /// An expression whose value no two clusters may share.
    pub unique: Option<String>,
    /// Expressions that group clusters for `unique`.
    pub per: Vec<String>,
    /// Applies the rule only where this condition holds.
    pub when: Option<String>,
    /// What to tell someone who breaks the rule.
    pub message: Option<String>,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[serde(rename = "Report")]
pub struct RawReport {
    /// Attributes whose values are never shown: `password`, `helm_release.values`, `*.token*`.
    pub hide: Vec<String>,
    /// Shows which attributes change, and no values.
    pub hide_values: bool,
}

impl App {
    /// The GitHub secret that holds the key, unless a vault does.
    pub fn secret(&self) -> Option<&str> {
        self.key_vault
            .is_none()
            .then(|| self.key_secret.as_deref().unwrap_or("FLEETRUN_APP_KEY"))
    }
}

impl Tool {
    pub fn program(self) -> &'static str {
        match self {
            Self::Tofu => "tofu",
            Self::Terraform => "terraform",
            Self::Terragrunt => "terragrunt",
        }
    }
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.program())
    }
}

impl Preset {
    pub fn name(self) -> &'static str {
        match self {
            Self::AksFleet => "preset aks-fleet",
        }
    }

    pub fn text(self) -> &'static str {
        match self {
            Self::AksFleet => include_str!("../presets/aks-fleet.yaml"),
        }
    }
}

pub fn json_schema() -> Json {
    schemars::generate::SchemaSettings::draft07()
        .into_generator()
        .into_root_schema_for::<RawConfig>()
        .to_value()
}
