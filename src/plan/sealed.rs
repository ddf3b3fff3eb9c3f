//! Reviews are stored, and an instance key or a map's key may hold a secret. Such a name is stored masked, with a keyed
//! hash of the real one. Only that hash is compared, since two jobs may know different secrets and so mask differently.

use std::{collections::BTreeMap, mem};

use super::review::{PlannedChanges, ReviewedChange, ReviewedChanges};
use crate::model::{
    digest::Digest,
    hash_key::HashKey,
    secret::{Scrub, Scrubber},
};

const SEAL: &str = " sealed:";

/// Without a private key, a name that holds a secret matches no plan.
pub fn seal(
    mut changes: Vec<ReviewedChange>,
    scrubber: &Scrubber,
    key: &HashKey,
) -> Vec<ReviewedChange> {
    let sealed = |real: &str, masked: String| match hash(real, key) {
        Some(hash) if masked != real => format!("{masked}{SEAL}{hash}"),
        _ => masked,
    };
    for change in &mut changes {
        let mut masked = change.address.clone();
        scrubber.scrub_keys(&mut masked);
        change.address = sealed(&change.address, masked);
        for (path, value) in mem::take(&mut change.values) {
            let mut masked = path.clone();
            masked.scrub(scrubber);
            change.values.insert(sealed(&path, masked), value);
        }
    }
    changes
}

/// `reviews`, with the real name in place of each sealed one that `planned` has.
pub fn open(reviews: &ReviewedChanges, planned: &PlannedChanges, key: &HashKey) -> ReviewedChanges {
    let mut real_names = BTreeMap::new();
    for change in &planned.0 {
        let paths = change.values.keys().flat_map(|path| {
            let ends = path.match_indices(['.', '[']).map(|(end, _)| end);
            ends.chain([path.len()]).map(|end| &path[..end])
        });
        for name in paths.chain([change.address.as_str()]) {
            real_names.extend(hash(name, key).map(|hash| (hash, name)));
        }
    }
    let opened = |name: &str| {
        let real = name
            .rsplit_once(SEAL)
            .and_then(|(_, hash)| real_names.get(hash));
        real.copied().unwrap_or(name).to_owned()
    };
    let mut reviews = reviews.clone();
    for change in reviews.changes.iter_mut().chain(&mut reviews.accepted) {
        change.address = opened(&change.address);
        change.values = mem::take(&mut change.values)
            .into_iter()
            .map(|(path, value)| (opened(&path), value))
            .collect();
    }
    reviews.consented = reviews
        .consented
        .iter()
        .map(|address| opened(address))
        .collect();
    reviews
}

fn hash(name: &str, key: &HashKey) -> Option<String> {
    Some(Digest::keyed(key.private.as_ref()?, name).short())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::plan::json::PlanJson;

    #[test]
    fn a_name_that_holds_a_secret_is_not_stored_and_matches_only_itself() {
        let plan = |name: &str| {
            let change = json!({"actions": ["create"], "after": {"users": {name: 1}}});
            let text = json!({"resource_changes": [{"address": format!("a.b[\"{name}\"]"), "change": change}]});
            PlanJson::parse(&text.to_string())
                .unwrap()
                .changes(&Default::default(), &Default::default())
        };
        let key = HashKey::of_store([1; 32]);
        let mut scrubber = Scrubber::default();
        scrubber.add("hunter2");
        scrubber.add("hunter3");
        let changes = seal(plan("hunter2").review(&key), &scrubber, &key);
        assert!(!format!("{changes:?}").contains("hunter"));
        let reviews = ReviewedChanges {
            changes,
            ..Default::default()
        };
        let is_covered = |fresh: PlannedChanges| {
            open(&reviews, &fresh, &key)
                .unreviewed(&fresh, &key)
                .is_empty()
        };
        assert!(is_covered(plan("hunter2")));
        assert!(!is_covered(plan("hunter3")));
    }
}
