//! The environment that a unit's tool gets. What a shell or an earlier step left in it never outranks the config.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::identity::Identity;
use crate::{
    model::outcome::Diagnostic,
    repo::{
        config::{OURS_TO_SET, Wave},
        fleet::unit::Unit,
        hcl::partial::{HOLE, Partial},
    },
};

/// The commands that fleetrun runs, as the names of their `TF_CLI_ARGS` end.
const COMMANDS: [&str; 9] = [
    "",
    "_init",
    "_plan",
    "_apply",
    "_show",
    "_output",
    "_state",
    "_state_pull",
    "_state_push",
];
/// Flags that change neither what is planned nor where.
const HARMLESS: [&str; 15] = [
    "auto-approve",
    "compact-warnings",
    "concise",
    "consolidate-errors",
    "consolidate-warnings",
    "deprecation",
    "get",
    "input",
    "lock-timeout",
    "lockfile",
    "no-color",
    "parallelism",
    "plugin-dir",
    "reconfigure",
    "upgrade",
];
/// Variables that would make Terragrunt run other code or other units.
const REDIRECTING: [&str; 7] = [
    "TG_SOURCE",
    "TG_CONFIG",
    "TG_ALL",
    "TG_GRAPH",
    "TG_FILTER",
    "TERRAGRUNT_SOURCE",
    "TERRAGRUNT_CONFIG",
];
/// For each cloud, the starts of the names that its providers prefer to a federated identity.
const AWS_KEYS: [&str; 6] = [
    "AWS_ACCESS_KEY",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SECRET_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_PROFILE",
    "AWS_DEFAULT_PROFILE",
];
const AZURE_KEYS: [&str; 9] = [
    "ARM_ACCESS_KEY",
    "ARM_CLIENT_CERTIFICATE",
    "ARM_CLIENT_ID_FILE_PATH",
    "ARM_CLIENT_SECRET",
    "ARM_OIDC_TOKEN",
    "ARM_SAS_TOKEN",
    "ARM_USE_AKS_WORKLOAD_IDENTITY",
    "ARM_USE_MSI",
    "ARM_ADO_PIPELINE_SERVICE_CONNECTION_ID",
];
const GCP_KEYS: [&str; 8] = [
    "CLOUDSDK_AUTH_",
    "GCLOUD_KEYFILE_JSON",
    "GOOGLE_BACKEND_CREDENTIALS",
    "GOOGLE_BACKEND_IMPERSONATE_SERVICE_ACCOUNT",
    "GOOGLE_CLOUD_KEYFILE_JSON",
    "GOOGLE_CREDENTIALS",
    "GOOGLE_IMPERSONATE_SERVICE_ACCOUNT",
    "GOOGLE_OAUTH_ACCESS_TOKEN",
];

pub struct ToolEnvironment {
    pub variables: BTreeMap<String, String>,
    /// What was left out that the user may have meant.
    pub warnings: Vec<String>,
}

impl ToolEnvironment {
    /// What only narrows or widens a plan is dropped. What gives a value or picks a state is refused, since the run
    /// could be wrong both with it and without it.
    pub fn of(given: &BTreeMap<String, String>, unit: &Unit) -> Result<Self, Diagnostic> {
        let mut environment = Self {
            variables: given.clone(),
            warnings: Vec::new(),
        };
        let is_set = |name: &str| given.get(name).is_some_and(|value| !value.is_empty());
        if is_set("TF_WORKSPACE") && given["TF_WORKSPACE"] != "default" && unit.workspace.is_none()
        {
            return Err(Diagnostic::new(
                "TF_WORKSPACE is set, and the config gives this unit no workspace",
                "fix: unset it; or if it is meant, write `workspace: \"{{ env.TF_WORKSPACE }}\"` in fleetrun.yaml",
            ));
        }
        environment.variables.retain(|name, _| {
            !OURS_TO_SET.contains(&name.as_str()) && !REDIRECTING.contains(&name.as_str())
        });
        for name in REDIRECTING {
            if is_set(name) && unit.code.terragrunt.is_some() {
                environment.warnings.push(format!(
                    "{name} is ignored, as the config decides what runs"
                ));
            }
        }
        for (name, _) in environment
            .variables
            .extract_if(.., |name, value| maps_source_to_folder(name, value))
        {
            environment.warnings.push(format!(
                "{name} is ignored, as it would run code from a local folder"
            ));
        }
        for name in COMMANDS.map(|command| format!("TF_CLI_ARGS{command}")) {
            if let Some(text) = given.get(&name) {
                let kept = environment.filter_arguments(&name, text, unit)?;
                environment.variables.insert(name, kept);
            }
        }
        Ok(environment)
    }

    fn filter_arguments(
        &mut self,
        variable: &str,
        text: &str,
        unit: &Unit,
    ) -> Result<String, Diagnostic> {
        let refuse = |what: &str, fix: &str| {
            Diagnostic::new(format!("{variable} {what}"), format!("fix: unset it{fix}"))
        };
        let words = shlex::split(text)
            .ok_or_else(|| refuse("has a quote that is not closed", ", or close the quote"))?;
        let mut words = words.into_iter().peekable();
        let mut kept = Vec::new();
        while let Some(word) = words.next() {
            let separate_value =
                words.next_if(|next| !next.starts_with('-') && !word.contains('='));
            let (flag, value) = word
                .split_once('=')
                .unwrap_or((&word, separate_value.as_deref().unwrap_or_default()));
            let key = value.split_once('=').map(|(key, _)| key);
            match flag.trim_start_matches('-') {
                name if HARMLESS.contains(&name)
                    || name == "lock" && variable.ends_with("_plan") => {}
                "var" if key.is_some_and(|name| is_external(unit, name)) => {}
                "backend-config" if !may_override_backend(unit, key) => {}
                "var" | "var-file" => {
                    let fix = ", and set the values in `vars` or `var_files`, or as TF_VAR_NAME with `external_vars`";
                    return Err(refuse(
                        &format!("has {flag}, which would outrank the config"),
                        fix,
                    ));
                }
                "backend-config" => {
                    return Err(refuse(
                        "would override the backend in the code",
                        ", and use `backend` in fleetrun.yaml",
                    ));
                }
                _ => {
                    self.warnings.push(format!(
                        "{flag} in {variable} is ignored, as the config decides what is planned"
                    ));
                    continue;
                }
            }
            kept.push(word);
            if let Some(value) = separate_value {
                kept.push(value);
            }
        }
        shlex::try_join(kept.iter().map(String::as_str))
            .map_err(|_| refuse("cannot be passed on", ""))
    }

    /// Drops the keys of each cloud that the config gives an identity in, unless the wave's `secrets` set them.
    pub fn drop_cloud_keys(&mut self, identity: &Identity, wave: &Wave) {
        let has_azure =
            identity.azure.client_id.is_some() && wave.credentials.get("azure").is_some();
        let mut prefixes = Vec::new();
        if identity.aws_role.is_some() {
            prefixes.extend(AWS_KEYS);
        }
        if has_azure {
            prefixes.extend(AZURE_KEYS);
        }
        if identity.gcp.is_some() {
            prefixes.extend(GCP_KEYS);
        }
        let is_stray = |name: &String| {
            prefixes.iter().any(|prefix| name.starts_with(prefix))
                && !wave.secret_variables().any(|secret| secret == name)
        };
        for (name, value) in self.variables.extract_if(.., |name, _| is_stray(name)) {
            if !value.is_empty() {
                self.warnings.push(format!(
                    "{name} is ignored, as `credentials` gives an identity; a wave's `secrets` may set it"
                ));
            }
        }
    }
}

/// A source map from one remote address to another is left alone, since that is how teams switch from SSH to HTTPS.
fn maps_source_to_folder(name: &str, value: &str) -> bool {
    let mut targets = value
        .split(',')
        .filter_map(|pair| Some(pair.split_once('=')?.1));
    ["TG_SOURCE_MAP", "TERRAGRUNT_SOURCE_MAP"].contains(&name)
        && targets.any(|target| !target.contains(':'))
}

/// The variables that `given` sets, that the unit's Terragrunt `inputs` may set too, and that the config does not expect.
pub fn may_outrank_inputs<'a>(
    given: &'a BTreeMap<String, String>,
    unit: &Unit,
    wave: Option<&Wave>,
) -> Vec<(&'a str, &'a str)> {
    let Some(settings) = &unit.code.terragrunt else {
        return Vec::new();
    };
    let has_unseen_inputs = settings.inputs.keys().any(|name| name.contains(HOLE))
        || unit.generated_in.is_some() && unit.code.module.is_none();
    let is_expected = |name: &str| {
        let of_wave = |wave: &Wave| {
            let secrets = wave
                .secret_variables()
                .filter_map(|variable| variable.strip_prefix("TF_VAR_"));
            wave.tf_vars()
                .chain(secrets)
                .any(|variable| variable == name)
        };
        unit.config.lists_as_external(name)
            || unit.config.tokens.iter().any(|(token, _)| token == name)
            || wave.is_some_and(of_wave)
    };
    // Shared `inputs` often name more variables than one module has.
    let may_be_declared = |name: &str| {
        settings.generates_variables
            || unit
                .code
                .module
                .as_ref()
                .is_none_or(|module| module.variables.contains_key(name))
    };
    let variables = given
        .iter()
        .filter_map(|(name, value)| Some((name.strip_prefix("TF_VAR_")?, value.as_str())));
    variables
        .filter(|(name, _)| may_be_declared(name))
        .filter(|(name, _)| {
            (has_unseen_inputs || settings.inputs.contains_key(*name)) && !is_expected(name)
        })
        .collect()
}

/// `inputs` are as Terragrunt renders them. An input that is the variable itself, through `get_env`, loses nothing.
pub fn ensure_inputs_win(stray: &[(&str, &str)], inputs: &Json) -> Result<(), Diagnostic> {
    for (name, text) in stray {
        let Some(input) = inputs.get(name) else {
            continue;
        };
        if input != text && serde_json::from_str::<Json>(text).ok().as_ref() != Some(input) {
            return Err(Diagnostic::new(
                format!("TF_VAR_{name} is set, and would outrank the value in `inputs`"),
                format!(
                    "fix: unset it; or if it is meant to win, list `{name}` in `external_vars`"
                ),
            ));
        }
    }
    Ok(())
}

/// Whether the config leaves this variable to the environment.
fn is_external(unit: &Unit, name: &str) -> bool {
    let is_input = unit
        .code
        .terragrunt
        .as_ref()
        .is_some_and(|settings| settings.inputs.contains_key(name));
    unit.config.lists_as_external(name) && !unit.code.auto_variables.contains_key(name) && !is_input
}

/// `key` is `None` for a file of settings. The settings in fleetrun.yaml are passed last, and so always win.
fn may_override_backend(unit: &Unit, key: Option<&str>) -> bool {
    if let Some(settings) = &unit.code.terragrunt
        && (settings.remote_state.is_some() || settings.generates_code)
    {
        let Some((_, written)) = &settings.remote_state else {
            return true;
        };
        return key.is_none_or(|key| written.get(key) != Partial::Failed);
    }
    let Some(module) = &unit.code.module else {
        return true;
    };
    let mut written = module
        .backend()
        .into_iter()
        .flat_map(|block| &block.body.attributes);
    written.any(|setting| key.is_none_or(|key| setting.name == key))
}
