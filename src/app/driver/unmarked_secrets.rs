//! A secret loses its mark when it passes from one state to another. The ledger remembers where such secrets went.

use anyhow::Result;
use itertools::Itertools;

use super::Driver;
use crate::{
    model::id::UnitId,
    repo::fleet::Fleet,
    rollout::{
        assignment::{self, Assignment},
        inputs::fed,
        ledger::Ledger,
    },
};

impl Driver<'_> {
    /// `fleet` is the fleet that the assignment's units belong to.
    pub(super) fn add_unmarked_secrets(
        &self,
        fleet: &Fleet,
        assignment: &mut Assignment,
    ) -> Result<()> {
        let units = assignment
            .units
            .keys()
            .filter_map(|id| fleet.units.get(id))
            .collect_vec();
        // A pull request is planned without a ledger, and fetches the ledger only if a unit may hold a secret.
        if assignment.task.is_reviewed() {
            let upstreams = units
                .iter()
                .flat_map(|unit| &unit.needs)
                .map(|need| &need.unit);
            let concerned = assignment
                .units
                .keys()
                .chain(upstreams)
                .chain(assignment.wanted.keys())
                .unique();
            let may_hold_a_secret = |id: &&UnitId| {
                let mut sides = self.base.into_iter().chain([fleet]);
                sides.any(|side| {
                    side.units
                        .get(id)
                        .is_some_and(|unit| fed::may_take_a_secret(side, unit))
                })
            };
            let concerned = concerned.filter(may_hold_a_secret).collect_vec();
            if !concerned.is_empty() {
                let read = |ledger: &Ledger| {
                    assignment::unmarked_secrets(concerned.into_iter(), fleet, ledger)
                };
                assignment.unmarked_secrets = self.with_ledger(&assignment.task, read)?;
            }
        }
        let Some(base) = self.base else { return Ok(()) };
        for unit in units {
            let has_places = assignment
                .unmarked_secrets
                .get(&unit.id)
                .is_some_and(|known| !known.places.is_empty());
            if !has_places
                && base
                    .units
                    .get(&unit.id)
                    .is_some_and(|old| fed::drops_a_secret(base, old, unit))
            {
                assignment.hides_values.insert(unit.id.clone());
            }
        }
        Ok(())
    }
}
