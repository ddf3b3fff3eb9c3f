//! The keys of fleetrun.yaml that shape a rollout.

use std::num::NonZeroUsize;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::Value as Json;
use serde_untagged::UntaggedEnumVisitor;

use super::{RawCredentials, RawSetupStep};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct WaveSecrets {
    /// For planning a pull request: each environment variable, with the name of its GitHub secret.
    pub plan: IndexMap<String, String>,
    /// For applying, likewise.
    pub apply: IndexMap<String, String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a number of clusters, or a share such as 25%"
)]
#[serde(rename = "Batch")]
pub enum RawBatch {
    Clusters(NonZeroUsize),
    Share(String),
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(extend("required" = ["name"]))]
#[serde(rename = "Wave")]
pub struct RawWave {
    /// The wave's name in reports.
    pub name: Option<String>,
    /// Takes these stages only.
    pub stages: Vec<String>,
    /// Takes only the units for which this condition holds.
    pub when: Option<String>,
    /// The GitHub Environment that gates the wave.
    pub environment: Option<String>,
    /// The GitHub Environment with a read-only identity, for plans.
    pub plan_environment: Option<String>,
    /// A GitHub Environment whose one approval stands for all of the wave's jobs for that change.
    pub gate: Option<String>,
    /// How many clusters or stacks one job applies. The default is 25.
    pub clusters_per_job: Option<NonZeroUsize>,
    /// How many units of the wave are applied at once.
    pub parallel: Option<NonZeroUsize>,
    /// Refuses to apply unless `gate`, or else `environment`, has required reviewers.
    pub approval: bool,
    /// How many clusters are done by the end of each batch: a number, or a share such as `25%`.
    pub batches: Vec<RawBatch>,
    /// The pause between batches, such as `10m`.
    pub soak: Option<String>,
    /// How long a change stays in this wave before a later wave gets it, such as `24h`.
    pub bake: Option<String>,
    /// A command that must succeed during a soak or a bake, and after each batch. It runs with the identity that reads.
    pub health: Option<String>,
    /// The hours in which applies may start.
    pub window: Option<Windows>,
    /// Plans the wave's units for pull requests, and applies none of them.
    pub frozen: Option<Frozen>,
    /// What becomes of a unit that could not be planned at review. The default is allow.
    pub deferred: Deferred,
    /// How many clusters may fail before the wave stops. With `batches`, the default is 0.
    pub max_failures: Option<usize>,
    /// What to do when `verify` or `health` fails. The default is stop.
    pub on_failure: OnFailure,
    /// How many clusters of one region are applied at once.
    pub per_region: Option<NonZeroUsize>,
    /// Overrides the top-level `credentials`, key by key.
    pub credentials: RawCredentials,
    /// The secrets that the tool gets.
    pub secrets: WaveSecrets,
    /// Steps that the wave's jobs run before fleetrun.
    pub setup: Vec<RawSetupStep>,
    /// Takes only the units whose id matches one of these globs, in which `*` matches any text.
    pub units: Vec<String>,
    /// Templates for the environment variables of the wave's tools and hooks.
    pub env: IndexMap<String, Json>,
    /// Takes the place of the top-level `wrapper`.
    pub wrapper: Option<Vec<String>>,
    /// The `runs-on` of the jobs that plan or apply the wave. The default is `github.runs_on`.
    pub runs_on: Option<Json>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Promotion {
    /// Any failed or held unit stops every later wave.
    InOrder,
    /// A unit waits only for the units that it needs, and for its own edits to be proven in earlier waves.
    #[default]
    PerChange,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Deferred {
    /// It may create anything, and update what follows from the outputs that it waited for.
    #[default]
    Allow,
    /// Its plan is held until someone accepts it.
    Hold,
}

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum Windows {
    One(RawWindow),
    Many(Vec<RawWindow>),
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[serde(rename = "Window")]
pub struct RawWindow {
    /// The days on which it opens, such as `[mon, tue]`. The default is every day.
    pub days: Option<Vec<String>>,
    /// When it opens, such as `09:00`. The default is midnight.
    pub from: Option<String>,
    /// When it closes. A time before `from` is on the next day. The default is `24:00`.
    pub to: Option<String>,
    /// An IANA time zone, such as `Europe/Oslo`. The default is UTC.
    pub zone: Option<String>,
}

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum Frozen {
    Flag(bool),
    Detailed(RawFreeze),
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[serde(rename = "Freeze")]
pub struct RawFreeze {
    /// When the freeze ends: a date, which stands for the start of that day in UTC, or an RFC 3339 time.
    pub until: Option<String>,
    /// What `status` and `rollout` show.
    pub reason: Option<String>,
}

// A derived untagged enum would hide which key of the map is wrong.
impl<'de> Deserialize<'de> for Windows {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("a map of `days`, `from`, `to` and `zone`, or a list of them")
            .map(|map| map.deserialize().map(Self::One))
            .seq(|list| list.deserialize().map(Self::Many))
            .deserialize(deserializer)
    }
}

impl<'de> Deserialize<'de> for Frozen {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("true, false, or a map of `until` and `reason`")
            .bool(|flag| Ok(Self::Flag(flag)))
            .map(|map| map.deserialize().map(Self::Detailed))
            .deserialize(deserializer)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnFailure {
    /// The change goes no further, and stays where it is.
    #[default]
    Stop,
    /// The change is aborted, and so is taken off every unit that has it.
    Rollback,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    /// The secret that holds the address: a GitHub secret in Actions, and elsewhere an environment variable.
    pub url_secret: String,
    /// What to send. The default is all of them.
    #[serde(default = "NoticeKind::all")]
    #[schemars(extend("default" = ["failed", "held", "approval", "done", "drift", "laptop"]))]
    pub events: Vec<NoticeKind>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Deserialize,
    JsonSchema,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum NoticeKind {
    /// A unit or a health check has failed.
    Failed,
    /// A plan is held.
    Held,
    /// A wave waits for its reviewers.
    Approval,
    /// Nothing of a change is left to roll out.
    Done,
    /// Drift was found.
    Drift,
    /// Someone has changed the fleet from their own machine, although its ledger is on origin.
    Laptop,
}

impl NoticeKind {
    fn all() -> Vec<Self> {
        vec![
            Self::Failed,
            Self::Held,
            Self::Approval,
            Self::Done,
            Self::Drift,
            Self::Laptop,
        ]
    }
}
