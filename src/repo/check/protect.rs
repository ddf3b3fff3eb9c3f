//! Entries of `protect` that can match no resource.

use std::{collections::BTreeSet, sync::Arc};

use itertools::Itertools;

use crate::{
    model::{problem::Problem, text::nearest},
    repo::{config::protect, fleet::Fleet},
};

/// A type that the code lacks is fine: a remote module may have it, or a later change. One that is a few letters from a
/// type that the code has is taken for a typo.
pub fn problems(fleet: &Fleet) -> Vec<Problem> {
    let mut problems = Vec::new();
    let globs = &fleet.config.protect.globs;
    if globs.is_empty() {
        return problems;
    }
    let by_root = fleet
        .units
        .values()
        .flat_map(|unit| &unit.code.resource_types)
        .unique_by(|types| Arc::as_ptr(types));
    let types: BTreeSet<&str> = by_root
        .flat_map(|types| types.iter().map(String::as_str))
        .collect();
    for (position, glob) in globs.iter().enumerate() {
        if types.iter().any(|kind| glob.is_match(kind)) {
            continue;
        }
        let pattern = glob.glob().glob();
        let at = fleet.config.at.child("protect").child(position);
        let longer = || {
            types
                .iter()
                .copied()
                .find(|kind| kind.starts_with(&format!("{pattern}_")))
        };
        let may_be_a_typo = !pattern.contains(['*', '?']) && !protect::is_built_in(pattern);
        if may_be_a_typo
            && let Some(meant) = nearest(pattern, types.iter().copied()).or_else(longer)
        {
            let fix = format!("did you mean `{meant}`? If the type is right, write `{pattern}*`");
            problems.push(at.error(format!("no resource has the type `{pattern}`"), fix));
        } else if !may_be_a_type(pattern) {
            problems.push(at.error(
                format!("`{pattern}` is no resource type, so it protects nothing"),
                "write a type such as `aws_route53_zone`; to guard one resource, use `prevent_destroy` in its code",
            ));
        }
    }
    problems
}

/// A type is a provider's name and a noun, in lower case.
fn may_be_a_type(pattern: &str) -> bool {
    let is_allowed =
        |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "_-*?{},[]!".contains(c);
    pattern.chars().all(is_allowed) && pattern.contains(['_', '*'])
}
