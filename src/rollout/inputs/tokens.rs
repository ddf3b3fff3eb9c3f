//! Short-lived tokens among outputs. A data source such as `aws_eks_cluster_auth` makes a new one in every plan, and
//! the one in the state expires within minutes.

use std::collections::BTreeSet;

use super::fed;
use crate::{
    model::{id::UnitId, output::Outputs},
    repo::{
        fleet::{Fleet, unit::Unit},
        hcl::flow::{Flow, Modules, Purpose, Sources},
    },
};

/// The sensitive outputs that come straight from a data source.
pub fn among(outputs: &Outputs, mut code: Modules) -> BTreeSet<String> {
    // What has passed through a resource is true only once that resource is applied.
    for blocks in code.values_mut() {
        blocks.retain(|block| block.kind != "resource");
    }
    let sources = Sources {
        data_sources: true,
        ..Sources::default()
    };
    let flow = Flow::trace(&code, &sources, Purpose::Effects);
    let is_from_data = |name: &str| {
        flow.parts_of(&format!("output.{name}"))
            .is_some_and(|parts| !parts.is_empty())
    };
    let tokens = outputs
        .iter()
        .filter(|(name, output)| output.sensitive && is_from_data(name));
    tokens.map(|(name, _)| name.clone()).collect()
}

/// Whether the unit's root shows neither a data source nor a module that may have one.
pub fn has_none(unit: &Unit) -> bool {
    let may_read = |kind: &String| kind == "data" || kind == "module";
    unit.code
        .module
        .as_ref()
        .is_some_and(|module| !module.blocks.iter().any(|block| may_read(&block.kind)))
}

/// Whether `unit` takes the output, and it reaches nothing but providers. Only then can it be renewed without a review.
pub fn only_signs_in(fleet: &Fleet, unit: &Unit, upstream: &UnitId, output: &String) -> bool {
    let Some(module) = &unit.code.module else {
        return false;
    };
    let sources = fed::by_output(fleet, unit, upstream, output);
    let root = Modules::from([(String::new(), module.blocks.clone())]);
    !sources.is_empty()
        && Flow::trace(&root, &sources, Purpose::Effects)
            .places()
            .is_empty()
}
