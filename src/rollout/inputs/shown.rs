//! A unit's inputs as `render` prints them.

use std::collections::BTreeMap;

use serde_json::{Map, Value as Json, json};

use crate::{
    model::{
        id::UnitId,
        path::RepoPath,
        problem::Problem,
        secret::{MASK, Scrub, Scrubber, sounds_secret},
        value::Value,
    },
    repo::{
        config::{Tool, template::TemplateEnv},
        fleet::{
            Fleet,
            backend::{self, StateAddress},
            unit::{Link, Unit},
        },
        hcl::{constant_settings, partial::Partial},
    },
};

const MAX_DEPTH: usize = 32;

pub struct UnitInputs {
    pub id: UnitId,
    pub root: RepoPath,
    pub tool: Tool,
    pub wave: Option<String>,
    pub workspace: String,
    pub backend: Json,
    pub var_files: Vec<RepoPath>,
    pub variables: Json,
    pub env: Json,
}

impl UnitInputs {
    /// `given` is what fleetrun passes. Without it, the variables that upstream outputs feed are left open.
    pub fn of(
        fleet: &Fleet,
        unit: &Unit,
        given: Option<Value>,
        template_env: &TemplateEnv,
    ) -> Result<Self, Problem> {
        let address = StateAddress::of(unit, template_env)?;
        let env = fleet.wave_env(unit, template_env)?;
        let given = given.unwrap_or_else(|| without_upstreams(unit, template_env));
        // A remote module's marks cannot be seen, so there the name has to do.
        let is_secret = |name: &str| match unit.variable(name) {
            Some(_) => unit.secret_variables().any(|(secret, _)| secret == name),
            None => sounds_secret(name) || name.ends_with("key"),
        };
        let is_hidden =
            |name: &str| is_secret(name) || fleet.config.hiding.names("", &[name.to_owned()]);
        let env_values = env.iter().map(|(name, text)| (name.clone(), json!(text)));
        Ok(Self {
            id: unit.id.clone(),
            root: unit.root.clone(),
            tool: unit.tool,
            wave: fleet.wave_name(unit).map(str::to_owned),
            workspace: address.workspace.unwrap_or("default".into()),
            backend: masked(
                backend_settings(unit, &address.backend),
                backend::is_credential,
            ),
            var_files: unit.var_files.clone(),
            variables: masked(variables(unit, &given, &env, template_env), is_hidden),
            env: masked(env_values, |name| {
                name.strip_prefix("TF_VAR_").is_some_and(is_hidden)
            }),
        })
    }
}

fn masked(entries: impl Iterator<Item = (String, Json)>, is_secret: impl Fn(&str) -> bool) -> Json {
    let mask = |(name, value): (String, Json)| {
        if is_secret(&name) {
            (name, MASK.into())
        } else {
            (name, value)
        }
    };
    entries
        .collect::<BTreeMap<_, _>>()
        .into_iter()
        .map(mask)
        .collect::<Map<_, _>>()
        .into()
}

fn without_upstreams(unit: &Unit, template_env: &TemplateEnv) -> Value {
    let mut passed = Vec::new();
    for need in &unit.needs {
        let Link::Passed { variables, .. } = &need.link else {
            continue;
        };
        for name in variables.iter() {
            passed.push((
                name.as_str(),
                Value::text(format!("(an output of {})", need.unit)),
            ));
        }
    }
    let known = super::variables::without_upstreams(unit, template_env);
    let configured = unit
        .variables
        .entries()
        .chain(known.entries())
        .map(|(name, value)| (name, value.clone()));
    Value::map(
        passed
            .into_iter()
            .chain(configured)
            .filter(|(name, _)| unit.may_take(name)),
    )
}

/// The unit's variables, from the lowest precedence to the highest.
fn variables<'a>(
    unit: &'a Unit,
    given: &'a Value,
    wave_env: &'a BTreeMap<String, String>,
    template_env: &'a TemplateEnv,
) -> impl Iterator<Item = (String, Json)> {
    let shown =
        |(name, value): (&str, &Partial)| (name.to_owned(), json!(value.to_value(MAX_DEPTH)));
    let inputs = unit
        .code
        .terragrunt
        .iter()
        .flat_map(|settings| &settings.inputs)
        .map(|(name, value)| (&**name, value));
    let declared = unit
        .code
        .module
        .iter()
        .flat_map(|module| module.variables.keys());
    let from_env = declared.filter_map(|name| {
        let variable = format!("TF_VAR_{name}");
        Some((
            name.clone(),
            json!(
                wave_env
                    .get(&variable)
                    .map(String::as_str)
                    .or(template_env.env(&variable))?
            ),
        ))
    });
    let in_files = unit
        .code
        .auto_variables
        .iter()
        .chain(&unit.assigned)
        .map(|(name, (value, _))| (name.as_str(), value));
    let given = given
        .entries()
        .map(|(name, value)| (name.to_owned(), json!(value)));
    inputs
        .map(shown)
        .chain(from_env)
        .chain(in_files.map(shown))
        .chain(given)
}

/// The backend settings in the code, and then those of fleetrun.yaml.
fn backend_settings(unit: &Unit, given: &Value) -> impl Iterator<Item = (String, Json)> + use<> {
    let generated = unit
        .code
        .terragrunt
        .as_ref()
        .and_then(|settings| Some(settings.backend()?.1.clone()));
    let written = generated.or_else(|| {
        Some(constant_settings(
            &unit.code.module.as_ref()?.backend()?.body,
        ))
    });
    let written = written
        .map(|settings| settings.to_value(MAX_DEPTH))
        .unwrap_or_default();
    let in_files = Value::map(
        unit.backend_assigned
            .iter()
            .map(|(name, (value, _))| (name.as_str(), value.to_value(MAX_DEPTH))),
    );
    let all = written
        .entries()
        .chain(in_files.entries())
        .chain(given.entries());
    let all = all.map(|(name, value)| (name.to_owned(), json!(value)));
    all.collect::<Vec<_>>().into_iter()
}

impl Scrub for UnitInputs {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.workspace.scrub(scrubber);
        self.backend.scrub(scrubber);
        self.variables.scrub(scrubber);
        self.env.scrub(scrubber);
    }
}
