//! Which units had another id, by the entries of `moved`.

use std::collections::BTreeMap;

use super::unit::Unit;
use crate::{
    model::id::UnitId,
    repo::config::moved::{Moved, earlier_ids},
};

#[derive(Default)]
pub struct Moves {
    /// The most recent first.
    earlier: BTreeMap<UnitId, Vec<UnitId>>,
    later: BTreeMap<UnitId, UnitId>,
}

impl Moves {
    /// A unit that is still there has not moved, as when only some of a folder's stacks have left the folder.
    pub(super) fn of(entries: &[Moved], units: &BTreeMap<UnitId, Unit>) -> Self {
        let mut moves = Self::default();
        if entries.is_empty() {
            return moves;
        }
        for new in units.keys() {
            for (old, _) in earlier_ids(entries, new, |id| units.contains_key(id)) {
                if !units.contains_key(&old) {
                    moves
                        .earlier
                        .entry(new.clone())
                        .or_default()
                        .push(old.clone());
                    moves.later.entry(old).or_insert_with(|| new.clone());
                }
            }
        }
        moves
    }

    /// The ids that `new` may have had, the most recent first.
    pub fn from(&self, new: &UnitId) -> &[UnitId] {
        self.earlier.get(new).map_or(&[], Vec::as_slice)
    }

    pub fn to(&self, old: &UnitId) -> Option<&UnitId> {
        self.later.get(old)
    }
}
