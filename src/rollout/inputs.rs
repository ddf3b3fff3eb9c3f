//! The variables and backend that a unit runs with, once its upstreams' outputs are at hand.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{gate::Upstream, record::Applied};
use crate::{
    model::{
        id::UnitId,
        outcome::{Cause, Diagnostic},
        output::{Output, Outputs},
        problem::Problem,
        secret::Scrubber,
        value::Value,
    },
    repo::{
        config::{
            setting::Setting,
            template::{Scope, TemplateEnv},
        },
        fleet::{
            Fleet,
            unit::{Link, Need, Unit},
        },
        hcl::terragrunt::Dependency,
    },
};

/// An upstream's outputs.
#[derive(Clone)]
pub struct Supply {
    pub outputs: Arc<Outputs>,
    pub standing: Standing,
}

/// Whether outputs belong to their unit's present code. A state omits null outputs, so this decides
/// whether an absent one is null or yet to be applied.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
    Current,
    /// The code is as at the base, which has probably been applied. Good enough for a plan only.
    Presumed,
    Unknown,
}

pub type Supplies = BTreeMap<UnitId, Supply>;

/// An upstream that another job ran or read.
#[derive(Clone)]
pub struct Handed {
    pub upstream: Upstream,
    pub supply: Option<Supply>,
    /// The outputs that did not make it across, with why.
    pub unavailable: Vec<(String, Diagnostic)>,
}

impl Handed {
    /// An upstream as it was last applied.
    pub fn from_ledger(id: &UnitId, applied: Option<&Applied>) -> Self {
        let Some(applied) = applied else {
            return Self { upstream: Upstream::Deferred, supply: None, unavailable: Vec::new() };
        };
        let outputs = applied.outputs.iter().map(|(name, value)| (name.clone(), Output::open(value.clone())));
        let lacking = |name: &String| {
            let fix = "fix: run the workflow again, which reads it in its own wave. If that unit is removed too, restore it until this one is gone";
            (name.clone(), Diagnostic::new(format!("the ledger does not have `{name}` of {id}"), fix))
        };
        Self {
            upstream: Upstream::Untouched,
            supply: Some(Supply { outputs: Arc::new(outputs.collect()), standing: Standing::Current }),
            unavailable: applied.withheld.iter().map(lacking).collect(),
        }
    }
}

/// Where a unit's state is.
#[derive(Clone, PartialEq)]
pub struct StateAddress {
    pub backend: Value,
    pub workspace: Option<String>,
}

impl StateAddress {
    /// `None` for the default one, named or not.
    pub fn own_workspace(&self) -> Option<&str> {
        self.workspace.as_deref().filter(|name| *name != "default")
    }
}

pub enum Unready {
    Waits(Cause),
    Fails(Diagnostic),
}

impl From<Diagnostic> for Unready {
    fn from(error: Diagnostic) -> Self {
        Self::Fails(error)
    }
}

impl From<Problem> for Unready {
    fn from(problem: Problem) -> Self {
        Self::Fails(problem.into())
    }
}

impl From<Problem> for Diagnostic {
    fn from(problem: Problem) -> Self {
        let summary = if problem.place.key.is_empty() {
            problem.message
        } else {
            format!("{}: {}", problem.place.key, problem.message)
        };
        Self {
            summary,
            detail: format!("fix: {}", problem.fix),
            file: Some(problem.place.file),
            line: problem.place.line,
        }
    }
}

fn render(unit: &Unit, setting: &Setting, scope: &Scope) -> Result<Value, Problem> {
    Ok(setting.render(scope).map_err(|failure| unit.blame(failure))?.unwrap_or_default())
}

pub fn state_address(unit: &Unit, template_env: &TemplateEnv) -> Result<StateAddress, Problem> {
    let scope = unit.scope.clone().within(template_env);
    let workspace = unit.workspace.as_ref().map(|setting| render(unit, setting, &scope)).transpose()?;

    Ok(StateAddress {
        backend: render(unit, &unit.config.backend, &scope)?,
        workspace: workspace.filter(|value| !value.is_null()).map(|name| name.to_name()),
    })
}

/// A map of the variables that the root declares.
pub fn variables(
    fleet: &Fleet,
    unit: &Unit,
    supplies: &Supplies,
    template_env: &TemplateEnv,
) -> Result<Value, Unready> {
    let mut by_name: BTreeMap<&str, (&UnitId, Value)> = BTreeMap::new();
    // A need that picks no cluster is null.
    let mut needs = Value::map(
        unit.stage
            .iter()
            .flat_map(|stage| &stage.needs)
            .map(|need| (need.alias.as_str(), if need.of.is_some() { Value::Null } else { Value::empty_map() })),
    );
    for need in &unit.needs {
        let Link::Passed { alias, entry, variables } = &need.link else { continue };
        let outputs = consumed(fleet, need, supplies.get(&need.unit))?;
        for (name, value) in variables.iter().filter_map(|name| Some((name, outputs.get(name)?))) {
            if let Some((other, _)) =
                by_name.insert(name, (&need.unit, value.clone())).filter(|(_, other)| other != value)
            {
                let summary = format!("{other} and {} give different values for the variable `{name}`", need.unit);
                return Err(Unready::Fails(Diagnostic::new(
                    summary,
                    format!("fix: choose one in `{}.vars`", unit.config.at.key),
                )));
            }
        }
        // Jinja takes an empty map for false, and `if needs.x` asks only whether there is such a unit.
        let outputs = if outputs.is_true() { outputs } else { Value::map([("", Value::Null)]) };
        needs.set(
            &std::iter::once(alias.to_string()).chain(entry.iter().map(ToString::to_string)).collect::<Vec<_>>(),
            outputs,
        );
    }
    let own = render(unit, &unit.config.vars, &unit.scope.clone().within(template_env).with("needs", needs))?;
    let all = by_name
        .into_iter()
        .map(|(name, (_, value))| (name, value))
        .chain(own.entries().map(|(name, value)| (name, value.clone())));
    Ok(Value::map(all.filter(|(name, _)| unit.has_unseen_code() || unit.variable(name).is_some())))
}

/// The outputs that `need` uses, as a map.
fn consumed(fleet: &Fleet, need: &Need, supply: Option<&Supply>) -> Result<Value, Unready> {
    let Some(supply) = supply else { return Ok(Value::empty_map()) };
    let module = fleet.units.get(&need.unit).and_then(|upstream| upstream.code.module.as_ref());
    let declared = module.into_iter().flat_map(|module| module.outputs());
    let mut values = BTreeMap::new();
    for name in declared.chain(supply.outputs.keys().map(String::as_str)).filter(|name| need.used.has(name)) {
        let is_null = match supply.standing {
            Standing::Current => true,
            Standing::Presumed => module.is_some_and(|module| module.output_may_be_null(name)),
            Standing::Unknown => false,
        };
        let absent = is_null.then_some(Value::Null);
        values.insert(name, supply.outputs.get(name).map_or(absent, |output| output.value.as_ref().map(Value::from)));
    }
    let lacking: Vec<String> =
        values.iter().filter(|(_, value)| value.is_none()).map(|(name, _)| (*name).to_owned()).collect();
    if !lacking.is_empty() || module.is_none() && supply.outputs.is_empty() && supply.standing != Standing::Current {
        return Err(Unready::Waits(Cause::WaitsFor(need.unit.clone(), lacking)));
    }
    Ok(Value::map(values.into_iter().map(|(name, value)| (name, value.unwrap_or_default()))))
}

/// Terraform would apply a plan made on `mock_outputs`, so a unit runs only on real ones.
/// `outputs` is `None` where the dependency's folder is not known.
pub fn real_outputs(dependency: &Dependency, upstream: UnitId, outputs: Option<&Outputs>) -> Result<(), Unready> {
    let refuse = |message: &str, fix: &str| Err(dependency.place.clone().error(message, fix).into());
    let Some(outputs) = outputs else {
        return match dependency.has_mocks {
            true => refuse(
                "this dependency has mocks, and a path that fleetrun cannot work out",
                "write `config_path` out, or remove `mock_outputs`",
            ),
            false => Ok(()),
        };
    };
    if dependency.always_mocked {
        return refuse(
            "`skip_outputs` puts this dependency's mocks into the plan",
            "remove `skip_outputs`, or stop using its outputs",
        );
    }
    let is_real = |name: &str| {
        outputs.get(name).is_some_and(|output| output.value.as_ref().is_some_and(|value| !value.is_null()))
    };
    let mocked = dependency.merged_mocks.iter().filter(|name| dependency.outputs.has(name) && !is_real(name));
    let lacking: Vec<String> = mocked.cloned().collect();
    if lacking.is_empty() && outputs.keys().any(|name| is_real(name)) {
        Ok(())
    } else {
        Err(Unready::Waits(Cause::WaitsFor(upstream, lacking)))
    }
}

/// Terragrunt reads a dependency in the workspace of the unit that needs it. `seen` is what it finds there.
pub fn same_outputs(dependency: &Dependency, upstream: &UnitId, real: &Outputs, seen: &Outputs) -> Result<(), Unready> {
    let value = |outputs: &'_ Outputs, name: &str| {
        outputs.get(name).and_then(|output| output.value.clone()).unwrap_or_default()
    };
    let mut used = real.keys().chain(seen.keys()).filter(|name| dependency.outputs.has(name));
    if used.all(|name| value(real, name) == value(seen, name)) {
        return Ok(());
    }
    let message = format!(
        "Terragrunt reads this dependency in another workspace than {upstream} has, and finds other outputs there"
    );
    Err(dependency.place.clone().error(message, "give both units the same workspace").into())
}

/// The secrets among a unit's inputs, some of which exist only now that its upstreams have run.
pub fn add_secrets(unit: &Unit, variables: &Value, supplies: &Supplies, scrubber: &mut Scrubber) {
    supplies.values().for_each(|supply| scrubber.add_outputs(&supply.outputs));
    let given = unit.secret_variables().filter_map(|(name, _)| variables.get(name));
    given.for_each(|value| scrubber.add_json(&json!(value)));
}
