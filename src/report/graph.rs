//! The unit graph as Mermaid, with a box for each wave.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;

use crate::{
    model::text::count,
    repo::fleet::{Fleet, unit::Unit},
};

/// With more units than this, those of one stage and wave are drawn as one.
const MAX_UNFOLDED: usize = 30;

/// Anything but plain characters becomes an entity, so that no name is read as Mermaid.
fn label(text: &str) -> String {
    let plain = |c: char| c.is_alphanumeric() || " /:.,_-".contains(c);
    text.chars()
        .map(|c| {
            if plain(c) {
                c.to_string()
            } else {
                format!("#{};", u32::from(c))
            }
        })
        .collect()
}

/// Units of one wave that have the same name are drawn as one node.
fn node_name(fleet: &Fleet, unit: &Unit) -> String {
    if fleet.units.len() <= MAX_UNFOLDED {
        return unit.id.to_string();
    }
    match &unit.stage {
        Some(stage) => stage.name.to_string(),
        None => unit
            .code
            .sources
            .first()
            .unwrap_or(&unit.root)
            .name()
            .to_owned(),
    }
}

pub fn mermaid(fleet: &Fleet) -> String {
    // By wave and name, how many units each node stands for.
    let mut nodes: IndexMap<(Option<usize>, String), usize> = IndexMap::new();
    let mut numbers = BTreeMap::new();
    for unit in fleet.units.values() {
        let entry = nodes.entry((unit.wave, node_name(fleet, unit)));
        numbers.insert(&unit.id, entry.index());
        *entry.or_default() += 1;
    }
    let mut lines = vec!["flowchart LR".to_owned()];
    let mut drawn = Vec::new();
    for (position, wave) in fleet.config.waves.iter().enumerate() {
        if !nodes
            .keys()
            .any(|(node_wave, _)| *node_wave == Some(position))
        {
            continue;
        }
        let gate = wave
            .environment
            .as_ref()
            .map(|name| format!(", behind {name}"))
            .unwrap_or_default();
        lines.push(format!(
            "  subgraph w{position}[\"{}\"]",
            label(&format!("wave {}{gate}", wave.name))
        ));
        for (number, ((node_wave, name), units)) in nodes.iter().enumerate() {
            if *node_wave != Some(position) {
                continue;
            }
            let text = if *units > 1 {
                format!("{name}: {}", count(*units, "unit"))
            } else {
                name.clone()
            };
            lines.push(format!("    n{number}[\"{}\"]", label(&text)));
        }
        lines.push("  end".into());
        drawn.push(position);
    }
    let needs = fleet
        .units
        .values()
        .flat_map(|unit| unit.needs.iter().map(move |need| (&need.unit, &unit.id)));
    let edges: BTreeSet<_> = needs
        .filter_map(|(from, to)| numbers.get(from).zip(numbers.get(to)))
        .collect();
    lines.extend(
        edges
            .into_iter()
            .map(|(from, to)| format!("  n{from} --> n{to}")),
    );
    lines.extend(
        drawn
            .windows(2)
            .map(|pair| format!("  w{} -. then .-> w{}", pair[0], pair[1])),
    );
    lines.join("\n")
}
