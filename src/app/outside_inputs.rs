//! Makes a unit due if this command can see that it would get other inputs from outside git than at its last apply.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{ledger_location::LedgerLocation, open_ledger::key_of_the_branch, project::Project};
use crate::{
    model::hash_key::HashKey,
    repo::{config::template::TemplateEnv, fleet::Fleet},
    rollout::{
        inputs::outside,
        ledger::{Event, Ledger},
    },
    system::{clock, outside_files, store::shared},
    worker::RunOptions,
};

pub fn changes(
    project: &Project,
    fleet: &Fleet,
    template_env: &TemplateEnv,
    key: &HashKey,
    ledger: &Ledger,
) -> Vec<Event> {
    let mut events = Vec::new();
    let mut var_files = BTreeMap::new();
    for unit in fleet.units.values() {
        let Some(applied) = ledger
            .applied(&unit.id)
            .and_then(|applied| applied.outside_hashes.as_ref())
        else {
            continue;
        };
        let find = || outside_files::var_files(project.repository.top(), &fleet.tree, &unit.root);
        let var_files = var_files.entry(&unit.root).or_insert_with(find);
        let now = outside::hashes(fleet, unit, template_env, var_files, key).unwrap_or_default();
        if let Some(name) = outside::changed(applied, &now) {
            events.push(Event::InputChanged(unit.id.clone(), name.to_owned()));
        }
    }
    events
}

/// For a command that only reads.
pub fn read_and_compare(
    project: &Project,
    fleet: &Fleet,
    location: &LedgerLocation,
    options: &RunOptions,
) -> Result<Ledger> {
    let (mut ledger, key) = match location.branch() {
        Some(branch) => (branch.read()?, Some(key_of_the_branch(options))),
        None => shared::read_with_key(&project.store_folder(), clock::now())?,
    };
    if let Some(key) = key {
        ledger.record_all(
            &changes(project, fleet, &options.template_env, &key, &ledger),
            clock::now(),
        );
    }
    Ok(ledger)
}
