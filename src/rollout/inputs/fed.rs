//! Which parts of a unit's variables come from which outputs of other units.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{hash_key::HashKey, id::UnitId, key::KeyPath, output::OutputNames},
    repo::{
        config::setting::Setting,
        fleet::{
            Fleet,
            unit::{Link, Need, Unit},
        },
        hcl::flow::{self, Parts, Purpose, Sources},
    },
    rollout::{applied::Applied, upstream::UpstreamOutputs},
};

/// Some outputs of each upstream.
type ChosenOutput<'a> = BTreeMap<&'a UnitId, Vec<&'a String>>;

/// Whether the code shows a way for another state's secret to reach the unit.
pub fn may_take_a_secret(fleet: &Fleet, unit: &Unit) -> bool {
    let has_dependencies = unit
        .code
        .terragrunt
        .as_ref()
        .is_some_and(|settings| !settings.dependencies.is_empty());
    unit.code.reads_remote_state || has_dependencies || !sources_of_secrets(fleet, unit).is_empty()
}

/// The units that `unit` takes outputs from, at any distance, and that may have a sensitive output.
pub fn sources_of_secrets<'a>(fleet: &'a Fleet, unit: &'a Unit) -> Vec<&'a Unit> {
    let mut seen = BTreeSet::new();
    let mut open = vec![unit];
    let mut sources = Vec::new();
    while let Some(next) = open.pop() {
        for need in next.needs.iter().filter(|need| !need.used.is_nothing()) {
            let Some(upstream) = fleet.units.get(&need.unit) else {
                continue;
            };
            if seen.insert(&upstream.id) {
                open.push(upstream);
                if sensitive_outputs(upstream).is_none_or(|names| !names.is_empty()) {
                    sources.push(upstream);
                }
            }
        }
    }
    sources
}

/// Whether `old`, a unit of `base`, took a sensitive output that `new` no longer takes, or read states that it no longer reads.
pub fn drops_a_secret(base: &Fleet, old: &Unit, new: &Unit) -> bool {
    let is_dropped = |need: &Need| {
        let Some(upstream) = base.units.get(&need.unit) else {
            return false;
        };
        let still_used = new
            .needs
            .iter()
            .find(|kept| kept.unit == need.unit)
            .map(|kept| &kept.used);
        match sensitive_outputs(upstream) {
            Some(names) => names
                .iter()
                .any(|name| need.used.has(name) && !still_used.is_some_and(|used| used.has(name))),
            None => !need.used.is_nothing() && still_used.is_none_or(OutputNames::is_nothing),
        }
    };
    old.reads_unknown_state && !new.code.reads_remote_state || old.needs.iter().any(is_dropped)
}

/// The outputs that the unit's code marks as sensitive. `None` if the code is remote.
fn sensitive_outputs(unit: &Unit) -> Option<Vec<&str>> {
    let outputs = unit.code.module.as_ref()?.blocks_of("output");
    Some(
        outputs
            .filter(|output| output.body.is_true("sensitive"))
            .map(|output| output.label())
            .collect(),
    )
}

/// The parts of the unit's variables that a sensitive output feeds, and that the code does not mark itself. `of_other_folders`
/// are the secret parts of Terragrunt's `dependency` that belong to no unit.
pub fn by_secrets(
    fleet: &Fleet,
    unit: &Unit,
    given: &BTreeMap<UnitId, UpstreamOutputs>,
    of_other_folders: Parts,
) -> Parts {
    let mut chosen = ChosenOutput::new();
    for (id, outputs) in given {
        chosen.insert(
            id,
            outputs
                .values
                .iter()
                .filter(|(_, output)| output.sensitive)
                .map(|(name, _)| name)
                .collect(),
        );
    }
    let is_marked = |path: &KeyPath| unit.secret_variables().any(|(name, _)| path.starts(name));
    variables(fleet, unit, &chosen, of_other_folders, Purpose::Secrets)
        .paths()
        .filter(|path| !is_marked(path))
        .cloned()
        .collect()
}

/// The outputs that differ from those of the unit's last apply, as sources of its plan.
pub fn by_new_outputs(
    fleet: &Fleet,
    unit: &Unit,
    given: &BTreeMap<UnitId, UpstreamOutputs>,
    last_applied: Option<&Applied>,
    key: &HashKey,
) -> Sources {
    let mut chosen = ChosenOutput::new();
    let mut remote_outputs = OutputNames::nothing();
    for (id, outputs) in given {
        let now = key.hash_outputs(&outputs.values, &OutputNames::All);
        let before = last_applied.and_then(|applied| applied.consumed_hashes.get(id));
        let differs =
            |name: &&String| before.is_none_or(|before| before.get(*name) != now.get(*name));
        let names: Vec<&String> = outputs.values.keys().filter(differs).collect();
        if unit
            .needs
            .iter()
            .any(|need| need.unit == *id && need.link == Link::State)
        {
            let changed = names
                .iter()
                .map(|name| (*name).clone())
                .collect::<BTreeSet<_>>();
            remote_outputs = remote_outputs.and(&OutputNames::These(changed.into()));
        }
        chosen.insert(id, names);
    }
    Sources {
        variables: variables(fleet, unit, &chosen, Parts::default(), Purpose::Effects),
        remote_outputs,
        ..Sources::default()
    }
}

/// One output of an upstream, as a source of the unit's plan.
pub fn by_output(fleet: &Fleet, unit: &Unit, upstream: &UnitId, name: &String) -> Sources {
    let chosen = ChosenOutput::from([(upstream, vec![name])]);
    Sources {
        variables: variables(fleet, unit, &chosen, Parts::default(), Purpose::Effects),
        ..Sources::default()
    }
}

/// `dependencies` are parts of `dependency` in a Terragrunt config, to which the chosen outputs are added.
fn variables(
    fleet: &Fleet,
    unit: &Unit,
    chosen: &ChosenOutput<'_>,
    mut dependencies: Parts,
    purpose: Purpose,
) -> Parts {
    let mut fed = Parts::default();
    // The parts of `needs`, as templates see it, that hold a chosen output.
    let mut needs = Parts::default();
    for need in &unit.needs {
        let names = chosen
            .get(&need.unit)
            .into_iter()
            .flatten()
            .filter(|name| need.used.has(name));
        let outputs: Parts = names.map(|name| KeyPath::from_iter([*name])).collect();
        if let Link::Passed {
            alias,
            entry,
            variables,
        } = &need.link
        {
            let is_passed = |path: &&KeyPath| {
                variables.contains(&path[0]) && unit.config.vars.get(&path[0]).is_none()
            };
            fed.add(outputs.paths().filter(is_passed).cloned().collect());
            needs.add(
                entry
                    .as_ref()
                    .map_or(outputs.clone(), |entry| outputs.under(entry))
                    .under(alias),
            );
        }
        let root = fleet.units.get(&need.unit).map(|upstream| &upstream.root);
        for dependency in unit
            .code
            .terragrunt
            .iter()
            .flat_map(|settings| &settings.dependencies)
        {
            if dependency.folder.is_none() || dependency.folder.as_ref() == root {
                dependencies.add(
                    outputs
                        .under("outputs")
                        .under(dependency.label.as_deref().unwrap_or(flow::ANY)),
                );
            }
        }
    }
    fed.add(through_templates(&unit.config.vars, &needs));
    if let Some(settings) = &unit.code.terragrunt {
        fed.add(flow::through_inputs(
            &settings.configs,
            dependencies,
            purpose,
        ));
    }
    fed
}

fn through_templates(setting: &Setting, needs: &Parts) -> Parts {
    if setting.entries().next().is_some() {
        return setting
            .entries()
            .map(|(key, inner)| through_templates(inner, needs).under(key))
            .collect();
    }
    let mut parts = Parts::default();
    for written in setting.templates() {
        for read in written
            .template
            .reads
            .iter()
            .filter(|read| read.path.starts("needs") && !read.shallow)
        {
            let taken = read.path[1..]
                .iter()
                .fold(needs.clone(), |parts, key| parts.at(key));
            let is_handed_on =
                matches!(setting, Setting::Template(_)) && written.template.path().is_some();
            parts.add(if is_handed_on { taken } else { taken.blurred() });
        }
    }
    parts
}
