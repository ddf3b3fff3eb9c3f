//! Chooses whether to show a change literally, or with its unit's names replaced by placeholders such as `‹env›`.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use itertools::Itertools;

use super::Share;
use crate::{
    model::plan::{AttributeEdit, Change},
    report::names::UnitNames,
};

/// Each address and edit has two spellings: literal, and with placeholders for the unit's names. The one that more
/// units share is used, so `region = "eastus"` stays literal when every unit has that value.
pub(super) struct Spellings {
    hasher: RandomState,
    frequency: HashMap<u64, usize>,
}

impl Spellings {
    pub(super) fn count(shares: &[Share<'_>]) -> Self {
        let mut spellings = Self {
            hasher: RandomState::new(),
            frequency: HashMap::new(),
        };
        for share in shares {
            for change in &share.changes {
                let address = factored(&change.address, &share.names);
                let mut seen = vec![
                    spellings.hasher.hash_one(&change.address),
                    spellings.hasher.hash_one(&address),
                ];
                for edit in &change.edits {
                    seen.push(spellings.hasher.hash_one((&address, edit)));
                    seen.push(
                        spellings
                            .hasher
                            .hash_one((&address, &factored_edit(edit, &share.names))),
                    );
                }
                for hash in seen.into_iter().dedup() {
                    *spellings.frequency.entry(hash).or_default() += 1;
                }
            }
        }
        spellings
    }

    fn frequency_of(&self, item: impl std::hash::Hash) -> usize {
        self.frequency
            .get(&self.hasher.hash_one(item))
            .copied()
            .unwrap_or(0)
    }

    pub(super) fn common(&self, change: &Change, names: &UnitNames) -> Change {
        let address = factored(&change.address, names);
        let common_edit = |edit: &AttributeEdit| {
            let general = factored_edit(edit, names);
            if self.frequency_of((&address, &general)) > self.frequency_of((&address, edit)) {
                general
            } else {
                edit.clone()
            }
        };
        let mut common = Change {
            edits: change.edits.iter().map(common_edit).collect(),
            ..change.clone()
        };
        if self.frequency_of(&address) > self.frequency_of(&change.address) {
            if let Some(from) = &mut common.moved_from {
                names.factor_out(from);
            }
            common.address = address;
        }
        common
    }
}

pub(super) fn factored(text: &str, names: &UnitNames) -> String {
    let mut text = text.to_owned();
    names.factor_out(&mut text);
    text
}

fn factored_edit(edit: &AttributeEdit, names: &UnitNames) -> AttributeEdit {
    let mut edit = edit.clone();
    edit.rewrite(&mut |text| names.factor_out(text));
    edit
}
