//! What fleetrun knows of Terraform's backends: which settings say where a state is, and which are secret.
//!
//! This uses only the code and the config. Only the state itself shows for sure which unit it belongs to.

use std::{collections::BTreeMap, fmt};

use unicode_normalization::UnicodeNormalization;

use super::unit::Unit;
use crate::{
    model::{digest::Digest, path::RepoPath, problem::Problem, value::Value},
    repo::{
        config::{Config, setting::Setting, template::TemplateEnv},
        hcl::{
            constant_settings,
            partial::{Partial, TOP},
            terraform::RemoteState,
            terragrunt::TerragruntSettings,
        },
    },
};

/// Backend settings that name a state within its store.
const NAMES: [&str; 9] = [
    "key",
    "prefix",
    "path",
    "address",
    "schema_name",
    "table_name",
    "secret_suffix",
    "workspaces",
    "workspace_dir",
];
/// Backend settings that name the store. Credentials and the like are in neither list.
const STORES: [&str; 13] = [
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
    "host",
    "config_path",
    "config_context",
];

/// Whether a backend setting of this name signs in or decrypts, as opposed to saying where the state is.
pub fn is_credential(name: &str) -> bool {
    let words = [
        "password",
        "token",
        "credentials",
        "secret",
        "conn_str",
        "auth",
        "headers",
        "private_key",
    ];
    let is_harmless =
        name.starts_with("use_") || name.starts_with("skip_") || name == "secret_suffix";
    !is_harmless && (name.ends_with("_key") || words.iter().any(|word| name.contains(word)))
}

pub fn may_be_url(name: &str) -> bool {
    ["address", "endpoint", "proxy"]
        .iter()
        .any(|word| name.contains(word))
}

/// The backend settings and the workspace that a unit's `init` gets.
#[derive(Clone, PartialEq)]
pub struct StateAddress {
    /// `init` gets the files first, so `backend` wins.
    pub files: Vec<RepoPath>,
    pub backend: Value,
    pub workspace: Option<String>,
}

impl StateAddress {
    pub fn of(unit: &Unit, template_env: &TemplateEnv) -> Result<Self, Problem> {
        let scope = unit.scope.clone().within(template_env);
        let workspace = unit
            .workspace
            .as_ref()
            .map(|setting| unit.render(setting, &scope))
            .transpose()?;
        Ok(Self {
            files: unit.backend_files.clone(),
            backend: unit.render(&unit.config.backend, &scope)?,
            workspace: workspace
                .filter(|value| !value.is_null())
                .map(|name| name.to_name()),
        })
    }

    /// `None` for the default workspace, whether or not the config names it.
    pub fn named_workspace(&self) -> Option<&str> {
        self.workspace.as_deref().filter(|name| *name != "default")
    }
}

/// Whether the state is a local file in the tool's working folder, because no setting puts it elsewhere.
pub fn is_beside_the_code(unit: &Unit) -> bool {
    let is_given =
        unit.settings.get("backend").is_some_and(Value::is_true) || !unit.backend_files.is_empty();
    match (&unit.code.terragrunt, &unit.code.module) {
        (Some(settings), _) if settings.generates_code => false,
        (
            Some(TerragruntSettings {
                remote_state: Some((kind, written)),
                ..
            }),
            _,
        ) => kind.exact() == Some("local") && written.get("path") == Partial::Failed,
        (_, Some(module)) => module.backend().is_none_or(|block| {
            block.label() == "local" && block.body.attributes.is_empty() && !is_given
        }),
        (_, None) => false,
    }
}

/// Two units for which this is equal share a state. `None` when it cannot be worked out.
pub fn address_hash(unit: &Unit, config: &Config, template_env: &TemplateEnv) -> Option<Digest> {
    address(unit, config, template_env).map(|parts| parts.digest())
}

/// The settings of a backend that say where a state is. What is not known is pending.
struct Whereabouts {
    kind: String,
    parts: BTreeMap<&'static str, Value>,
    workspace: Option<Value>,
    /// False if the code writes a setting that cannot be worked out.
    is_known: bool,
}

impl Whereabouts {
    /// `given` wins over `written`.
    fn new(kind: &str, written: &Partial, given: &Value, workspace: Value) -> Self {
        let mut parts = BTreeMap::new();
        let mut is_known = true;
        for name in NAMES.into_iter().chain(STORES) {
            let value = match (given.get(name), written.get(name)) {
                (Some(value), _) => value.clone(),
                (None, Partial::Failed | Partial::Null) => continue,
                (None, value) => value.to_value(4),
            };
            is_known &= given.get(name).is_some() || !value.has_pending();
            // The tools put every text into Unicode's composed form.
            let normalised = match value.as_str() {
                Some(text) => Value::text(text.nfc().collect::<String>()),
                None => value,
            };
            parts.insert(name, normalised);
        }
        let workspace =
            Some(workspace).filter(|name| !name.is_null() && name.as_str() != Some("default"));
        Self {
            kind: kind.to_owned(),
            parts,
            workspace,
            is_known,
        }
    }

    fn of(unit: &Unit, template_env: &TemplateEnv) -> Option<Self> {
        if !unit.config.blanks.is_empty() {
            return None;
        }
        let (kind, written) = written_backend(unit)?;
        let scope = unit.scope.clone().within(template_env);
        let rendered = |setting: Option<&Setting>, key| {
            let previewed = || unit.settings.get(key).cloned().unwrap_or_default();
            setting
                .and_then(|setting| setting.render(&scope).ok()?)
                .unwrap_or_else(previewed)
        };
        let given = if has_block(unit) {
            let in_files = unit
                .backend_assigned
                .iter()
                .map(|(name, (value, _))| (name.as_str(), value.to_value(4)));
            let in_config = rendered(Some(&unit.config.backend), "backend");
            Value::map(
                in_files.chain(
                    in_config
                        .entries()
                        .map(|(name, value)| (name, value.clone())),
                ),
            )
        } else {
            Value::empty_map()
        };
        let mut whereabouts = Self::new(
            kind,
            &written,
            &given,
            rendered(unit.workspace.as_ref(), "workspace"),
        );
        whereabouts.is_known &= unit.backend_files.is_empty() || !unit.has_unread_var_file;
        Some(whereabouts)
    }

    fn missing(&self) -> Vec<&'static str> {
        required(&self.kind)
            .iter()
            .copied()
            .filter(|name| !self.parts.contains_key(name))
            .collect()
    }
}

/// The kind of the unit's backend, and the settings that its code writes. `None` if the code does not show them.
fn written_backend(unit: &Unit) -> Option<(&str, Partial)> {
    if let Some(terragrunt) = &unit.code.terragrunt {
        let (kind, settings) = terragrunt.backend()?;
        return Some((kind.exact()?, settings.clone()));
    }
    Some(match unit.code.module.as_ref()?.backend() {
        Some(block) => (block.label(), constant_settings(&block.body)),
        None => (
            "local",
            Partial::map([("path", Partial::text("terraform.tfstate"))]),
        ),
    })
}

/// Whether the unit has a backend block to take settings, or a Terragrunt config that may generate one.
pub fn has_block(unit: &Unit) -> bool {
    unit.code.terragrunt.is_some()
        || unit
            .code
            .module
            .as_ref()
            .is_some_and(|module| module.backend().is_some())
}

/// The settings without which a backend of this kind cannot find a state, and that no environment variable gives.
pub fn required(kind: &str) -> &'static [&'static str] {
    match kind {
        "s3" => &["bucket", "key"],
        "azurerm" => &["storage_account_name", "container_name", "key"],
        "gcs" | "oss" | "cos" => &["bucket"],
        "consul" => &["path"],
        "kubernetes" => &["secret_suffix"],
        _ => &[],
    }
}

/// Whether a setting of this name says where a state is.
pub fn locates(name: &str) -> bool {
    NAMES.contains(&name) || STORES.contains(&name)
}

/// The `required` settings that nothing gives.
pub fn missing(unit: &Unit) -> Vec<&'static str> {
    if kind(unit).is_none_or(|kind| required(kind).is_empty()) {
        return Vec::new();
    }
    match Whereabouts::of(unit, &Default::default()) {
        Some(whereabouts) if whereabouts.is_known => whereabouts.missing(),
        _ => Vec::new(),
    }
}

/// Where a state is, as far as that is known. One side may name a store that the other leaves to the environment.
pub struct StatePlace {
    kind: String,
    /// The state's name within its store, which includes the workspace.
    pub name: String,
    stores: BTreeMap<&'static str, String>,
}

impl StatePlace {
    pub fn of(unit: &Unit) -> Option<Self> {
        Self::new(Whereabouts::of(unit, &Default::default())?, &unit.root)
    }

    /// `root` is the root of the unit that reads `state`.
    pub fn read_by(state: &RemoteState, root: &RepoPath) -> Option<Self> {
        Self::new(
            Whereabouts::new(
                state.backend.exact()?,
                &state.config,
                &Value::Null,
                state.workspace.to_value(0),
            ),
            root,
        )
    }

    fn new(
        Whereabouts {
            kind,
            mut parts,
            workspace,
            ..
        }: Whereabouts,
        root: &RepoPath,
    ) -> Option<Self> {
        let is_unknown = |name: &&str| parts.get(name).is_some_and(Value::has_pending);
        if NAMES.iter().any(is_unknown) || workspace.as_ref().is_some_and(Value::has_pending) {
            return None;
        }
        let workspace = workspace.map(|name| name.to_name());
        let name = match parts.remove("workspaces") {
            Some(hosted) => {
                let prefix = hosted.get("prefix").map(Value::to_name).unwrap_or_default();
                hosted
                    .get("name")
                    .map(Value::to_name)
                    .or(workspace.map(|name| prefix + &name))?
            }
            None => {
                spell_out(&kind, &mut parts, workspace, root);
                let names = NAMES
                    .iter()
                    .chain(&["workspace"])
                    .filter_map(|name| parts.remove(name));
                Some(itertools::join(names.map(|name| name.to_name()), " "))
                    .filter(|name| !name.is_empty())?
            }
        };
        let stores = parts
            .iter()
            .filter_map(|(name, value)| Some((*name, value.as_str()?.to_owned())))
            .collect();
        // A `cloud` block has no label.
        Some(Self {
            kind: if kind.is_empty() {
                "remote".into()
            } else {
                kind
            },
            name,
            stores,
        })
    }

    pub fn may_be(&self, other: &Self) -> bool {
        let agrees = |(name, store): (_, &String)| {
            other
                .stores
                .get(name)
                .is_none_or(|other_store| other_store == store)
        };
        self.kind == other.kind && self.name == other.name && self.stores.iter().all(agrees)
    }
}

impl fmt::Display for StatePlace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stores = [
            "organization",
            "storage_account_name",
            "container_name",
            "bucket",
        ]
        .map(|name| self.stores.get(name));
        let start = if self.kind == "local" && !self.name.starts_with(TOP) {
            "/"
        } else {
            ""
        };
        let name = format!("{start}{}", self.name.replace(TOP, "."));
        write!(
            f,
            "{}: {}",
            self.kind,
            itertools::join(stores.into_iter().flatten().chain([&name]), "/")
        )
    }
}

fn address(unit: &Unit, config: &Config, template_env: &TemplateEnv) -> Option<Value> {
    let whereabouts =
        Whereabouts::of(unit, template_env).filter(|whereabouts| whereabouts.is_known)?;
    // A stack without a key has no state at all. For a stage, the better advice is that its clusters share a state.
    if unit.stage.is_none() && whereabouts.missing().contains(&"key") {
        return None;
    }
    let Whereabouts {
        kind,
        mut parts,
        workspace,
        ..
    } = whereabouts;
    if parts.values().chain(&workspace).any(Value::has_pending) {
        if let Some(name) = workspace {
            parts.insert("workspace", name);
        }
    } else {
        spell_out(
            &kind,
            &mut parts,
            workspace.map(|name| name.to_name()),
            &unit.root,
        );
    }
    if !NAMES.iter().any(|name| parts.contains_key(name)) {
        parts.insert("root", Value::text(unit.root.as_str()));
    }
    parts.insert("kind", Value::text(kind));
    // GitHub variables may differ from one environment to the next.
    if unit
        .config
        .backend
        .templates()
        .iter()
        .any(|written| written.template.reads_name("vars"))
    {
        let environment = config.waves.get(unit.wave?)?.environment.as_deref();
        parts.insert(
            "environment",
            environment.map(Value::text).unwrap_or_default(),
        );
    }
    Some(Value::map(parts))
}

/// Rewrites the settings as the backend of this `kind` combines them, so that two spellings of one place are equal.
fn spell_out(
    kind: &str,
    parts: &mut BTreeMap<&str, Value>,
    workspace: Option<String>,
    root: &RepoPath,
) {
    // Settings that are left out may come from the environment, so a default counts only beside the store's name.
    let has_key = parts.contains_key("key");
    let has_bucket = parts.contains_key("bucket");
    let has_database = parts.contains_key("conn_str");
    let mut take = |name: &str, default: &str| {
        parts
            .remove(name)
            .map_or(default.to_owned(), |value| value.to_name())
    };
    let (name, place) = match (kind, &workspace) {
        ("local", _) => {
            let file = take("path", "terraform.tfstate");
            let folder = take("workspace_dir", "terraform.tfstate.d");
            let path = workspace.map_or(file, |name| format!("{folder}/{name}/terraform.tfstate"));
            let whole = if path.starts_with(['/', TOP]) {
                path
            } else {
                format!("{TOP}/{root}/{path}")
            };
            let clean = RepoPath::default().join(&format!("./{whole}"));
            ("path", clean.map_or(whole, |clean| clean.to_string()))
        }
        ("s3", _) if has_key => {
            let key = take("key", "");
            let prefix = take("workspace_key_prefix", "env:");
            (
                "key",
                workspace.map_or(key.clone(), |name| format!("{prefix}/{name}/{key}")),
            )
        }
        ("azurerm", Some(name)) if has_key => ("key", format!("{}env:{name}", take("key", ""))),
        ("gcs", _) if has_bucket => (
            "prefix",
            format!(
                "{}/{}",
                take("prefix", "").trim_matches('/'),
                workspace.as_deref().unwrap_or("default")
            ),
        ),
        ("pg", _) if has_database => {
            let schema = take("schema_name", "terraform_remote_state");
            let table = take("table_name", "states");
            (
                "schema_name",
                format!(
                    "{schema}.{table}.{}",
                    workspace.as_deref().unwrap_or("default")
                ),
            )
        }
        (_, Some(name)) => ("workspace", name.clone()),
        (_, None) => return,
    };
    parts.insert(name, Value::text(place));
}

/// The label of the unit's `backend` block, or the name of the backend that Terragrunt gives it.
pub fn kind(unit: &Unit) -> Option<&str> {
    let generated = unit
        .code
        .terragrunt
        .as_ref()
        .and_then(|settings| settings.backend()?.0.exact());
    generated.or_else(|| Some(unit.code.module.as_ref()?.backend()?.label()))
}

/// Whether the unit's code, or code that Terragrunt generates for it, has an `encryption` block.
pub fn is_encrypted(unit: &Unit) -> bool {
    let mut generated = unit
        .code
        .terragrunt
        .iter()
        .flat_map(|settings| &settings.generated_code);
    let mut settings = unit
        .code
        .module
        .iter()
        .flat_map(|module| module.blocks_of("terraform"));
    generated.any(|code| code.contains("encryption"))
        || settings.any(|block| block.body.blocks_of("encryption").next().is_some())
}
