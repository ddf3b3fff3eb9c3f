//! How each unit is looked at in a search for drift.

use super::{due, record::Ledger};
use crate::{
    model::{
        id::UnitId,
        outcome::{Cause, Outcome, Status},
    },
    repo::{affected::Selection, fleet::Fleet},
};

#[derive(Default)]
pub struct Survey {
    /// Those whose config is as it was applied.
    pub current: Selection,
    /// Those with changes that are merged and not yet applied, which are no drift.
    pub behind: Vec<UnitId>,
    pub unsettled: Vec<Outcome>,
}

impl Survey {
    pub fn of(fleet: &Fleet, ledger: &Ledger, selection: &Selection) -> Self {
        let mut survey = Self::default();
        for (id, selected) in selection {
            let Some((unit, record)) = fleet.units.get(id).zip(ledger.get(id)) else { continue };
            match due::due(unit, ledger) {
                None => drop(survey.current.insert(id.clone(), selected.clone())),
                // It may be half applied, or would be planned on inputs that it has not been applied with.
                Some(_) if record.begun || due::stale_upstream(unit, ledger).is_some() => {
                    survey.unsettled.push(Outcome::stopped(id.clone(), Status::Skipped, Cause::Unsettled));
                }
                Some(_) => survey.behind.push(id.clone()),
            }
        }
        survey
    }
}
