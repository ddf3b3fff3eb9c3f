//! What the ledger keeps of an apply that succeeded.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use serde_json::Value as Json;

use crate::{
    model::{
        digest::Digest,
        hash_key::{HashKey, Hashes},
        id::{CommitId, PullNumber, UnitId},
        output::{OutputNames, Outputs},
        secret::{Scrub, Scrubber},
        time::Moment,
    },
    repo::{
        check,
        config::Sensitive,
        fleet::{
            Fleet,
            unit::{Published, Unit},
        },
    },
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Applied {
    pub fingerprint: Digest,
    pub commit: Option<CommitId>,
    pub at: Moment,
    pub first_at: Option<Moment>,
    /// How long the plan and the apply took.
    pub seconds: u64,
    /// Where there is no key to hash a secret output with, the output has a stamp here that changes with it.
    pub output_hashes: Hashes,
    /// The outputs that another wave consumes or that are published, unless they are secret.
    pub shared_outputs: BTreeMap<String, Json>,
    /// The outputs that are published with `sensitive: allow`. Everywhere else they stay as secret as they are marked.
    pub public_outputs: BTreeMap<String, Json>,
    /// The names of the outputs that are not shared.
    pub unshared_outputs: BTreeSet<String>,
    /// The unshared outputs that are sensitive, or that hold a secret without being marked.
    pub secret_outputs: BTreeSet<String>,
    /// By upstream, the outputs that the unit consumed. The unit is due when the upstream has other values.
    pub consumed_hashes: BTreeMap<UnitId, Hashes>,
    /// The consumed outputs that are secret at neither end, for destroying the unit later. Only a laptop keeps them.
    pub consumed_values: BTreeMap<UnitId, BTreeMap<String, Json>>,
    /// The doc's value at each `immutable` path.
    pub immutable_hashes: Hashes,
    /// What the unit was given from outside git. `None` if the apply had no key, or an earlier release made it.
    pub outside_hashes: Option<Hashes>,
    pub by: Option<AppliedBy>,
}

/// What led to an apply in Actions.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AppliedBy {
    pub run: u64,
    pub pulls: BTreeSet<PullNumber>,
    pub approver: Option<String>,
}

impl Applied {
    /// `shared` are the outputs to keep in clear. A secret output keeps the stamp that it has here unless it changed.
    pub fn set_outputs(&mut self, outputs: &Outputs, shared: &OutputNames, key: &HashKey) {
        self.shared_outputs.clear();
        self.unshared_outputs.clear();
        self.secret_outputs.clear();
        for (name, output) in outputs {
            let Some(value) = output.value.as_ref().filter(|value| !value.is_null()) else {
                continue;
            };
            if !output.sensitive && shared.has(name) {
                self.shared_outputs.insert(name.clone(), value.clone());
            } else {
                self.unshared_outputs.insert(name.clone());
            }
            if output.sensitive {
                self.secret_outputs.insert(name.clone());
            }
        }
        let old_hashes = mem::replace(
            &mut self.output_hashes,
            key.hash_outputs(outputs, &OutputNames::All),
        );
        for name in &self.secret_outputs {
            if self.output_hashes.contains_key(name) {
                continue;
            }
            let stamp = match old_hashes.get(name) {
                Some(old_stamp) if !outputs[name].changed => *old_stamp,
                _ => Digest::of(format!("{name} {:?} {:?}", self.at, self.commit)),
            };
            self.output_hashes.insert(name.clone(), stamp);
        }
    }

    /// Notes what `unit` took from `outputs`, which belong to the upstream `id`. `upstream` has their stamps.
    pub fn set_consumed(
        &mut self,
        unit: &Unit,
        id: &UnitId,
        outputs: &Outputs,
        upstream: Option<&Self>,
        key: &HashKey,
    ) {
        let needs = unit.needs.iter().filter(|need| need.unit == *id);
        let used = needs.fold(OutputNames::nothing(), |used, need| used.and(&need.used));
        let feeds_a_secret = |name: &str| {
            unit.secret_variables()
                .any(|(variable, _)| variable == name)
        };
        let plain = outputs
            .iter()
            .filter(|(name, output)| used.has(name) && !output.sensitive && !feeds_a_secret(name));
        let values = plain.filter_map(|(name, output)| Some((name.clone(), output.value.clone()?)));
        self.consumed_values.insert(id.clone(), values.collect());

        let mut hashes = key.hash_outputs(outputs, &used);
        if let Some(upstream) = upstream
            && key.private.is_none()
        {
            let is_stamp = |name: &String| used.has(name) && upstream.secret_outputs.contains(name);
            hashes.extend(
                upstream
                    .output_hashes
                    .clone()
                    .into_iter()
                    .filter(|(name, _)| is_stamp(name)),
            );
        }
        self.consumed_hashes.insert(id.clone(), hashes);
    }

    /// Marks the outputs that differ from this apply's as changed. An apply that was cut short, or one made
    /// elsewhere, may have changed them without the unit's dependents following.
    pub fn mark_changed(&self, outputs: &mut Outputs, key: &HashKey) {
        let hashes = key.hash_outputs(outputs, &OutputNames::All);
        let has_a_hash =
            |name: &String| key.private.is_some() || !self.secret_outputs.contains(name);
        for (name, output) in outputs.iter_mut().filter(|(name, _)| has_a_hash(name)) {
            output.changed |= self.output_hashes.get(name) != hashes.get(name);
        }
    }

    pub fn to_publish(&self, entry: &Published) -> Option<&Json> {
        if entry.sensitive == Sensitive::Allow
            && let Some(value) = self.public_outputs.get(&entry.output)
        {
            return Some(value);
        }
        self.shared_outputs.get(&entry.output)
    }

    pub fn has_outputs(&self) -> bool {
        !self.output_hashes.is_empty() || !self.unshared_outputs.is_empty()
    }

    /// An `immutable` path whose value differs from this apply's. Without `--base`, nothing else would notice.
    pub fn changed_immutable(&self, fleet: &Fleet, unit: &Unit, key: &HashKey) -> Option<String> {
        let differs = |(path, hash): &(String, Digest)| {
            self.immutable_hashes
                .get(path)
                .is_some_and(|old| old != hash)
        };
        immutable_hashes(fleet, unit, key)
            .into_iter()
            .find(differs)
            .map(|(path, _)| path)
    }
}

pub fn immutable_hashes(fleet: &Fleet, unit: &Unit, key: &HashKey) -> Hashes {
    let Some(doc) = unit.cluster.as_ref().map(|cluster| &cluster.doc) else {
        return Hashes::new();
    };
    let paths = fleet
        .config
        .immutable
        .iter()
        .flat_map(|entry| check::expand(&entry.path, doc, doc));
    paths
        .map(|path| {
            (
                path.to_string(),
                key.hash_config(&doc.at(&path).cloned().unwrap_or_default()),
            )
        })
        .collect()
}

impl Scrub for Applied {
    /// A value may turn out to be secret only after it was recorded, when another unit marks it.
    fn scrub(&mut self, scrubber: &Scrubber) {
        for (name, _) in self
            .shared_outputs
            .extract_if(.., |_, value| scrubber.finds(value))
        {
            self.unshared_outputs.insert(name.clone());
            self.secret_outputs.insert(name);
        }
        for values in self.consumed_values.values_mut() {
            values.retain(|_, value| !scrubber.finds(value));
        }
    }
}
