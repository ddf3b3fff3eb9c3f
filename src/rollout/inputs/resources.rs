//! `--target` and `--replace`.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::{
    model::{outcome::Outcome, text::nearest},
    repo::{affected::Selection, fleet::Fleet, hcl::syntax::HclBlock},
};

/// The addresses of resources or modules that a person has named.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resources {
    pub targets: Vec<String>,
    pub replacements: Vec<String>,
}

/// Splits at the spaces that are outside an instance's key.
pub fn addresses(text: &str) -> Vec<String> {
    let mut is_quoted = false;
    let mut is_escaped = false;
    let ends_an_address = |c: char| {
        is_quoted ^= c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        c.is_whitespace() && !is_quoted
    };
    text.split(ends_an_address)
        .filter(|address| !address.is_empty())
        .map(str::to_owned)
        .collect()
}

fn is_within(address: &str, outer: &str) -> bool {
    address
        .strip_prefix(outer)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

impl Resources {
    pub fn is_empty(&self) -> bool {
        self.targets.is_empty() && self.replacements.is_empty()
    }

    /// Leaves out the removed units, which would be destroyed whole.
    pub fn narrow(&self, fleet: &Fleet, selection: &mut Selection) {
        selection.retain(|id, _| self.is_empty() || fleet.units.contains_key(id));
    }

    pub fn flags(&self) -> impl Iterator<Item = String> {
        let targets = self
            .targets
            .iter()
            .map(|address| format!("-target={address}"));
        targets.chain(
            self.replacements
                .iter()
                .map(|address| format!("-replace={address}")),
        )
    }

    /// The tools accept an address that names nothing, so a typo would pass for success. Returns a message about
    /// the first such address.
    pub fn failure(&self, fleet: &Fleet, outcomes: &[Outcome]) -> Option<String> {
        if self.is_empty() {
            return None;
        }
        let planned = outcomes.iter().filter(|outcome| outcome.plan.is_some());
        let units = planned
            .filter_map(|outcome| fleet.units.get(&outcome.id))
            .collect_vec();
        if units.is_empty() {
            return None;
        }
        let blocks = units
            .iter()
            .flat_map(|unit| &unit.code.module)
            .flat_map(|module| &module.blocks);
        let address = |block: &HclBlock| match block.kind.as_str() {
            "resource" => Some(block.labels.join(".")),
            kind @ ("data" | "module") => Some(format!("{kind}.{}", block.labels.join("."))),
            _ => None,
        };
        let declared: BTreeSet<String> = blocks.filter_map(address).collect();
        let is_declared = |address: &str| declared.iter().any(|outer| is_within(address, outer));
        let is_changed = |address: &str| {
            outcomes
                .iter()
                .flat_map(Outcome::changes)
                .any(|change| is_within(&change.address, address))
        };
        // A target that is up to date has no change either.
        let is_unknown = |address: &&String| {
            !is_declared(address) && !units.iter().any(|unit| unit.has_unseen_code())
        };
        let mut doubtful = self
            .targets
            .iter()
            .filter(is_unknown)
            .chain(&self.replacements);
        let address = doubtful.find(|address| !is_changed(address))?;
        let fix = match nearest(address, declared.iter().map(String::as_str)) {
            Some(close) if !is_declared(address) => format!("did you mean `{close}`?"),
            _ => "take the address from `fleetrun exec UNIT -- state list`".into(),
        };
        Some(format!(
            "`{address}` matches no resource in these units\n  fix: {fix}"
        ))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_key_may_hold_spaces_and_quotes() {
        assert_eq!(
            super::addresses(r#" a.b  m.x["p q\" r"].c.d e.f[0]"#),
            ["a.b", r#"m.x["p q\" r"].c.d"#, "e.f[0]"]
        );
    }
}
