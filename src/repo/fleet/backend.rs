//! What fleetrun knows of Terraform's backends: which settings say where a state is, and which are secret.
//!
//! This uses only the code and the config. Only the state itself shows for sure which unit it belongs to.

use super::unit::Unit;
use crate::{
    model::{digest::Digest, problem::Problem, value::Value},
    repo::{
        config::{Config, setting::Setting, template::TemplateEnv},
        hcl::{
            constant_settings,
            partial::{Partial, TOP},
            terragrunt::Settings,
        },
    },
};

/// Backend settings that name a state within its store.
const NAMES: [&str; 7] = ["key", "prefix", "path", "address", "schema_name", "secret_suffix", "workspaces"];
/// Backend settings that name the store. Credentials and the like are in neither list.
const STORES: [&str; 10] = [
    "bucket",
    "container_name",
    "storage_account_name",
    "conn_str",
    "namespace",
    "organization",
    "hostname",
    "endpoint",
    "endpoints",
    "workspace_key_prefix",
];

/// Whether a backend setting of this name signs in or decrypts, as opposed to saying where the state is.
pub fn is_credential(name: &str) -> bool {
    let words = ["password", "token", "credentials", "secret", "conn_str", "auth", "headers", "private_key"];
    let is_harmless = name.starts_with("use_") || name.starts_with("skip_") || name == "secret_suffix";
    !is_harmless && (name.ends_with("_key") || words.iter().any(|word| name.contains(word)))
}

pub fn may_be_url(name: &str) -> bool {
    ["address", "endpoint", "proxy"].iter().any(|word| name.contains(word))
}

/// The backend settings and the workspace that a unit's `init` gets.
#[derive(Clone, PartialEq)]
pub struct StateAddress {
    pub backend: Value,
    pub workspace: Option<String>,
}

impl StateAddress {
    pub fn of(unit: &Unit, template_env: &TemplateEnv) -> Result<Self, Problem> {
        let scope = unit.scope.clone().within(template_env);
        let workspace = unit.workspace.as_ref().map(|setting| unit.render(setting, &scope)).transpose()?;
        Ok(Self {
            backend: unit.render(&unit.config.backend, &scope)?,
            workspace: workspace.filter(|value| !value.is_null()).map(|name| name.to_name()),
        })
    }

    /// `None` for the default workspace, whether or not the config names it.
    pub fn own_workspace(&self) -> Option<&str> {
        self.workspace.as_deref().filter(|name| *name != "default")
    }
}

/// Whether the state is a local file in the tool's working folder, because no setting puts it elsewhere.
pub fn is_beside_the_code(unit: &Unit) -> bool {
    let is_given = unit.settings.get("backend").is_some_and(Value::is_true);
    match (&unit.code.terragrunt, &unit.code.module) {
        (Some(settings), _) if settings.generates_code => false,
        (Some(Settings { remote_state: Some((kind, written)), .. }), _) => {
            kind.exact() == Some("local") && written.get("path") == Partial::Failed
        }
        (_, Some(module)) => module
            .backend()
            .is_none_or(|block| block.label() == "local" && block.body.attributes.is_empty() && !is_given),
        (_, None) => false,
    }
}

/// Two units for which this is equal share a state. `None` when it cannot be worked out.
pub fn address_hash(unit: &Unit, config: &Config, template_env: &TemplateEnv) -> Option<Digest> {
    address(unit, config, template_env).map(|parts| parts.digest())
}

fn address(unit: &Unit, config: &Config, template_env: &TemplateEnv) -> Option<Value> {
    let (kind, written) =
        match (unit.code.terragrunt.as_ref().map(|settings| &settings.remote_state), &unit.code.module) {
            (Some(Some((kind, settings))), _) => (kind.exact()?.to_owned(), settings.clone()),
            (None, Some(module)) => match module.backend() {
                Some(block) => (block.label().to_owned(), constant_settings(&block.body)),
                None => ("local".to_owned(), Partial::map([("path", Partial::text("terraform.tfstate"))])),
            },
            _ => return None,
        };
    let scope = unit.scope.clone().within(template_env);
    let rendered = |setting: Option<&Setting>, key| {
        let previewed = || unit.settings.get(key).cloned().unwrap_or_default();
        setting.and_then(|setting| setting.render(&scope).ok()?).unwrap_or_else(previewed)
    };
    let has_block =
        unit.code.terragrunt.is_some() || unit.code.module.as_ref().is_some_and(|module| module.backend().is_some());
    let given = if has_block { rendered(Some(&unit.config.backend), "backend") } else { Value::Null };

    let workspace =
        Some(rendered(unit.workspace.as_ref(), "workspace")).filter(|name| name.as_str() != Some("default"));
    let mut parts = vec![("kind", Value::text(kind.as_str())), ("workspace", workspace.unwrap_or_default())];
    for name in NAMES.into_iter().chain(STORES) {
        match (given.get(name), written.get(name)) {
            (Some(value), _) => parts.push((name, value.clone())),
            (None, Partial::Failed) => {}
            (None, value) => parts.push((name, Some(value.to_value(4)).filter(|value| !value.has_pending())?)),
        }
    }
    let is_relative = |path: &Value| path.as_str().is_some_and(|path| !path.starts_with(['/', TOP]));
    match parts.iter_mut().find(|(name, _)| NAMES.contains(name)) {
        Some((_, path)) if kind == "local" && is_relative(path) => {
            let joined = unit.root.join(path.as_str()?).map(|joined| joined.to_string());
            *path = Value::text(joined.unwrap_or_else(|| format!("{}/{path}", unit.root)));
        }
        Some(_) => {}
        None => parts.push(("root", Value::text(unit.root.as_str()))),
    }
    // GitHub variables may differ from one environment to the next.
    if unit.config.backend.templates().iter().any(|written| written.template.reads_name("vars")) {
        let environment = config.waves.get(unit.wave?)?.environment.as_deref();
        parts.push(("environment", environment.map(Value::text).unwrap_or_default()));
    }
    Some(Value::map(parts))
}
