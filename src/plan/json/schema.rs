//! The parts of the tools' plan JSON that are read. Any of them may be absent.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value as Json, value::RawValue};

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a plan")]
pub struct JsonPlan {
    pub format_version: Option<String>,
    pub variables: Option<BTreeMap<String, JsonVariable>>,
    pub planned_values: Option<Values<IgnoredAny>>,
    pub resource_changes: Option<Vec<JsonResource>>,
    pub resource_drift: Option<Vec<JsonResource>>,
    pub relevant_attributes: Option<Vec<RelevantAttribute>>,
    pub output_changes: Option<BTreeMap<String, JsonChange>>,
    pub action_invocations: Option<Vec<Invocation>>,
    pub deferred_changes: Option<Vec<IgnoredAny>>,
    pub prior_state: Option<JsonState>,
    pub configuration: Option<Configuration>,
    pub checks: Option<Vec<Check>>,
    pub errored: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct JsonVariable {
    pub value: Json,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct JsonResource {
    pub address: String,
    pub module_address: Option<String>,
    pub previous_address: Option<String>,
    pub mode: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub deposed: Option<String>,
    pub action_reason: Option<String>,
    pub change: JsonChange,
}

/// A part of a resource that the planned changes depend on.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RelevantAttribute {
    pub resource: String,
    pub attribute: Option<Vec<Json>>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Invocation {
    pub address: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub config_values: Json,
    pub config_sensitive: Json,
    pub config_unknown: Json,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct JsonChange {
    pub actions: Vec<String>,
    pub before: Json,
    pub after: Json,
    pub after_unknown: Json,
    pub before_sensitive: Json,
    pub after_sensitive: Json,
    pub replace_paths: Option<Vec<Vec<Json>>>,
    pub importing: Json,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct JsonState {
    pub values: Option<Values<StateModule>>,
}

impl JsonPlan {
    /// The resources that the refresh has found to be gone.
    pub fn vanished(&self) -> impl Iterator<Item = &JsonResource> {
        self.resource_drift
            .iter()
            .flatten()
            .filter(|entry| entry.mode == "managed" && entry.change.actions == ["delete"])
    }
}

impl JsonChange {
    /// The object before and after, each with its sensitive marks.
    pub fn sides(&self) -> [(&Json, &Json); 2] {
        [
            (&self.before, &self.before_sensitive),
            (&self.after, &self.after_sensitive),
        ]
    }
}

impl JsonState {
    /// The resources of all modules.
    pub fn resources(&self) -> Vec<&StateResource> {
        let mut resources = Vec::new();
        let mut modules: Vec<&StateModule> = self
            .values
            .iter()
            .map(|values| &values.root_module)
            .collect();
        while let Some(module) = modules.pop() {
            modules.extend(&module.child_modules);
            resources.extend(&module.resources);
        }
        resources
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Values<Module: Default> {
    pub outputs: BTreeMap<String, Declared>,
    pub root_module: Module,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StateModule {
    pub resources: Vec<StateResource>,
    pub child_modules: Vec<StateModule>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StateResource {
    #[serde(rename = "type")]
    pub kind: String,
    /// Parsed only if the plan has a sensitive value, or if the resource reads another state.
    pub values: Option<Box<RawValue>>,
    pub sensitive_values: Json,
}

#[derive(Deserialize)]
#[serde(try_from = "Box<RawValue>")]
pub struct Configuration {
    pub root_module: RootModule,
    /// It has the constants of all modules, those that were downloaded too.
    pub text: Box<RawValue>,
}

impl TryFrom<Box<RawValue>> for Configuration {
    type Error = serde_json::Error;

    fn try_from(text: Box<RawValue>) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct WithRoot {
            #[serde(default)]
            root_module: RootModule,
        }
        let WithRoot { root_module } = serde_json::from_str(text.get())?;
        Ok(Self { root_module, text })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RootModule {
    pub variables: BTreeMap<String, Declared>,
    pub outputs: BTreeMap<String, Declared>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Declared {
    pub sensitive: bool,
    #[serde(rename = "type")]
    pub kind: Option<Json>,
}

/// A checkable object, or one instance of it.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Check {
    pub address: CheckAddress,
    pub status: String,
    pub instances: Option<Vec<Check>>,
    pub problems: Option<Vec<CheckProblem>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CheckAddress {
    pub to_display: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CheckProblem {
    pub message: String,
}
