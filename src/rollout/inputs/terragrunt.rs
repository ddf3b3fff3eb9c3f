//! Terragrunt reads a unit's dependencies itself. These checks see that what it finds there is real.

use crate::{
    model::{id::UnitId, key::KeyPath, outcome::Stop, output::Outputs, reason::Reason},
    repo::hcl::terragrunt::Dependency,
};

/// Terraform would apply a plan made on `mock_outputs`, so a unit runs only on real ones.
/// `outputs` is `None` where the dependency's folder is not known.
pub fn ensure_not_mocked(
    dependency: &Dependency,
    upstream: UnitId,
    outputs: Option<&Outputs>,
) -> Result<(), Stop> {
    let refuse =
        |message: &str, fix: &str| Err(dependency.place.clone().error(message, fix).into());
    let Some(outputs) = outputs else {
        if dependency.has_mocks {
            return refuse(
                "this dependency has mocks, and a path that fleetrun cannot work out",
                "write `config_path` out, or remove `mock_outputs`",
            );
        }
        return Ok(());
    };
    if dependency.always_mocked {
        return refuse(
            "`skip_outputs` puts this dependency's mocks into the plan",
            "remove `skip_outputs`, or stop using its outputs",
        );
    }
    let is_real = |name: &str| {
        outputs
            .get(name)
            .is_some_and(|output| output.value.as_ref().is_some_and(|value| !value.is_null()))
    };
    let has_inner = |path: &KeyPath| {
        let value = outputs
            .get(&path[0])
            .and_then(|output| output.value.as_ref());
        value
            .and_then(|value| {
                path[1..]
                    .iter()
                    .try_fold(value, |value, key| value.get(key))
            })
            .is_some()
    };
    let is_mocked = |path: &&KeyPath| {
        dependency.outputs.has(&path[0]) && !(is_real(&path[0]) && has_inner(path))
    };
    let lacking: Vec<String> = dependency
        .merged_mocks
        .iter()
        .filter(is_mocked)
        .map(|path| path.to_string())
        .collect();
    if lacking.is_empty() && outputs.keys().any(|name| is_real(name)) {
        Ok(())
    } else {
        Err(Stop::Deferred(Reason::WaitsFor(upstream, lacking)))
    }
}

/// Terragrunt reads a dependency in the workspace of the unit that needs it. `seen` is what it finds there.
pub fn ensure_same_outputs(
    dependency: &Dependency,
    upstream: &UnitId,
    real: &Outputs,
    seen: &Outputs,
) -> Result<(), Stop> {
    let value = |outputs: &'_ Outputs, name: &str| {
        outputs
            .get(name)
            .and_then(|output| output.value.clone())
            .unwrap_or_default()
    };
    let mut used = real
        .keys()
        .chain(seen.keys())
        .filter(|name| dependency.outputs.has(name));
    if used.all(|name| value(real, name) == value(seen, name)) {
        return Ok(());
    }
    let message = format!(
        "Terragrunt reads this dependency in another workspace than {upstream} has, and finds other outputs there"
    );
    Err(dependency
        .place
        .clone()
        .error(message, "give both units the same workspace")
        .into())
}
