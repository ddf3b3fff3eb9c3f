//! The outputs that leave their wave in clear: through the ledger, or as GitHub variables.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value as Json;

use super::ledger::Ledger;
use crate::{
    model::{
        digest::Digest,
        id::{GitHubVariable, UnitId},
        outcome::Diagnostic,
        output::{OutputNames, Outputs},
        secret::Scrubber,
    },
    repo::{
        config::Sensitive,
        fleet::{
            Fleet,
            unit::{Link, Published, Unit},
        },
    },
};

/// For each unit, the outputs that another wave is handed or that are published.
pub fn shared_outputs(fleet: &Fleet) -> BTreeMap<UnitId, OutputNames> {
    let mut shared: BTreeMap<UnitId, OutputNames> = BTreeMap::new();
    let mut share = |id: &UnitId, names: OutputNames| {
        shared
            .entry(id.clone())
            .and_modify(|all| *all = all.and(&names))
            .or_insert(names);
    };
    for unit in fleet.units.values() {
        let is_in_another_wave = |id: &UnitId| {
            fleet
                .units
                .get(id)
                .is_some_and(|upstream| upstream.wave != unit.wave)
        };
        for need in &unit.needs {
            if matches!(need.link, Link::Passed { .. }) && is_in_another_wave(&need.unit) {
                share(&need.unit, need.used.clone());
            }
        }
        for published in unit.publishes.iter() {
            share(
                &unit.id,
                OutputNames::These(Arc::new([published.output.clone()].into())),
            );
        }
    }
    shared
}

/// Refuses to publish a secret. `check` finds only those that the code declares.
pub fn ensure_not_secret(
    unit: &Unit,
    outputs: &Outputs,
    scrubber: &Scrubber,
) -> Result<(), Diagnostic> {
    let is_secret = |name: &String| {
        outputs.get(name).is_some_and(|output| {
            output.sensitive
                || output
                    .value
                    .as_ref()
                    .is_some_and(|value| scrubber.finds(value))
        })
    };
    for Published {
        variable,
        output,
        sensitive,
        ..
    } in unit.publishes.iter()
    {
        if *sensitive == Sensitive::Refuse && is_secret(output) {
            return Err(Diagnostic::new(
                format!("`{output}` is sensitive, so it cannot become {variable}"),
                "fix: hand it on with `needs`; or if it is public, add `sensitive: allow`",
            ));
        }
    }
    Ok(())
}

/// The outputs that are published with `sensitive: allow`.
pub fn declared_public(unit: &Unit, outputs: &Outputs) -> BTreeMap<String, Json> {
    let allowed = unit
        .publishes
        .iter()
        .filter(|published| published.sensitive == Sensitive::Allow);
    let values = allowed.filter_map(|published| {
        Some((
            published.output.clone(),
            outputs.get(&published.output)?.value.clone()?,
        ))
    });
    values.filter(|(_, value)| !value.is_null()).collect()
}

/// The variables whose value differs from the one last published, each with its unit.
pub fn unpublished<'a>(
    fleet: &'a Fleet,
    ledger: &Ledger,
) -> Vec<(&'a UnitId, &'a GitHubVariable, String)> {
    let mut differing = Vec::new();
    for unit in fleet.units.values() {
        for published in unit.publishes.iter() {
            let Some(record) = ledger.get(&unit.id) else {
                continue;
            };
            let Some(value) = record
                .applied
                .as_ref()
                .and_then(|applied| applied.to_publish(published))
            else {
                continue;
            };
            let text = value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned);
            // GitHub refuses an empty variable.
            if !text.is_empty()
                && record.published.get(&published.variable.to_string()) != Some(&Digest::of(&text))
            {
                differing.push((&unit.id, &published.variable, text));
            }
        }
    }
    differing
}
