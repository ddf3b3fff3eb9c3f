//! What a unit is given from outside git. No fingerprint shows it, so the ledger keeps a keyed hash of each part.

use crate::{
    model::{
        digest::Digest,
        hash_key::{HashKey, Hashes},
        path::RepoPath,
    },
    repo::{
        config::template::TemplateEnv,
        fleet::{Fleet, unit::Unit},
    },
};

/// The hash of each input, by the name that a person knows the input by. `None` without a key. `var_files` are the files
/// in the unit's root that git ignores.
pub fn hashes(
    fleet: &Fleet,
    unit: &Unit,
    template_env: &TemplateEnv,
    var_files: &[(RepoPath, Digest)],
    key: &HashKey,
) -> Option<Hashes> {
    let key = key.private.as_ref()?;
    let mut hashes = Hashes::new();
    let of_wave = fleet
        .config
        .wave(unit.wave)
        .map(|wave| wave.env.templates())
        .unwrap_or_default();
    for written in unit.config.vars.templates().into_iter().chain(of_wave) {
        for read in &written.template.reads {
            let (name, value) = match &read.path[..] {
                [holder, name, ..] if holder == "env" => {
                    (format!("env.{name}"), template_env.env(name))
                }
                [holder, name, ..] if holder == "vars" => (
                    format!("vars.{}", name.to_uppercase()),
                    template_env.variable(&name.to_uppercase()),
                ),
                _ => continue,
            };
            if let Some(value) = value {
                hashes.insert(name, Digest::keyed(key, value));
            }
        }
    }
    for (name, variable) in unit.code.module.iter().flat_map(|module| &module.variables) {
        // A token is new in every run, and a variable that fleetrun passes outranks its `TF_VAR_`.
        let is_a_token =
            variable.ephemeral || unit.config.tokens.iter().any(|(token, _)| token == name);
        if !is_a_token && unit.variables.get(name).is_none() {
            let name = format!("TF_VAR_{name}");
            if let Some(value) = template_env.env(&name) {
                hashes.insert(name, Digest::keyed(key, value));
            }
        }
    }
    hashes.extend(
        var_files
            .iter()
            .map(|(file, content)| (file.to_string(), Digest::keyed(key, content))),
    );
    Some(hashes)
}

/// An input that differs from the last apply's. One that this command lacks says nothing: `status` is given no `--var`.
pub fn changed<'a>(applied: &Hashes, now: &'a Hashes) -> Option<&'a String> {
    now.iter()
        .find(|(name, hash)| applied.get(*name) != Some(hash))
        .map(|(name, _)| name)
}

/// An input that the last apply had and that the unit still takes, but that this command lacks. The unit would go back to
/// the variable's default, which for a secret is often null.
pub fn lacking<'a>(
    applied: &'a Hashes,
    unit: &Unit,
    template_env: &TemplateEnv,
) -> Option<&'a String> {
    let is_taken = |variable: &str| {
        unit.variable(variable).is_some() && unit.variables.get(variable).is_none()
    };
    let is_read = |variable: &str| {
        let mut reads = unit
            .config
            .vars
            .templates()
            .into_iter()
            .flat_map(|written| &written.template.reads);
        reads.any(|read| {
            read.path.starts("env") && read.path.get(1).is_some_and(|name| name == variable)
        })
    };
    applied.keys().find(|name| match name.strip_prefix("env.") {
        Some(variable) => is_read(variable) && template_env.env(variable).is_none(),
        None => {
            name.strip_prefix("TF_VAR_").is_some_and(is_taken) && template_env.env(name).is_none()
        }
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::{model::id::UnitId, testing::fleet};

    /// Each of `given` is both an environment variable and a GitHub variable.
    fn hashed(given: &[(&str, &str)]) -> Hashes {
        let config = "version: 1\nstages: {a: {root: a, scope: fleet, vars: {release: '{{ vars.release }}'}}}";
        let code = "variable \"release\" {}\nvariable \"size\" {}\nvariable \"token\" { ephemeral = true }";
        let fleet = fleet(&[("fleetrun.yaml", config), ("a/main.tf", code)]);
        let env: BTreeMap<String, String> = given
            .iter()
            .map(|(name, value)| ((*name).into(), (*value).into()))
            .collect();
        let template_env = TemplateEnv::new(&env, env.clone());
        hashes(
            &fleet,
            &fleet.units[&UnitId::new("a")],
            &template_env,
            &[],
            &HashKey::of_store([1; 32]),
        )
        .unwrap()
    }

    #[test]
    fn only_an_input_that_reaches_the_unit_and_is_seen_to_differ_counts() {
        let applied = hashed(&[("RELEASE", "1")]);
        for (given, expected) in [
            (("RELEASE", "1"), None),
            (("RELEASE", "2"), Some("vars.RELEASE")),
            (("TF_VAR_size", "2"), Some("TF_VAR_size")),
            (("TF_VAR_release", "2"), None),
            (("TF_VAR_token", "2"), None),
            (("TF_VAR_other", "2"), None),
        ] {
            assert_eq!(
                changed(&applied, &hashed(&[given])).map(String::as_str),
                expected,
                "{given:?}"
            );
        }
    }
}
