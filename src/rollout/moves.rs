//! How a unit that `moved` names takes over the state and the record of its old id.

use super::ledger::{Ledger, Record};
use crate::{
    model::{
        id::UnitId,
        outcome::{Diagnostic, Stop},
        reason::Reason,
        state::{StateRecord, WholeState},
    },
    repo::fleet::Fleet,
};

/// A move whose state may have yet to be copied.
pub struct Move {
    pub from: UnitId,
    /// False if only an earlier commit has the old id. The move may then have been finished from another checkout.
    pub is_known_to_be_open: bool,
    /// What the old address holds.
    pub state: Result<Option<WholeState>, Diagnostic>,
    /// The unit has another state already, or is to take over two.
    pub is_blocked: bool,
}

fn has_a_state(record: &Record) -> bool {
    record.applied.is_some() || record.state.last_seen.is_some()
}

/// The old id that the ledger has in place of `new`, until `new` has been applied.
pub fn pending_from<'a>(fleet: &'a Fleet, ledger: &Ledger, new: &UnitId) -> Option<&'a UnitId> {
    if ledger.applied(new).is_some() {
        return None;
    }
    let old_id_that = |test: fn(&Record) -> bool| {
        fleet
            .moves
            .from(new)
            .iter()
            .find(|old| ledger.get(old).is_some_and(test))
    };
    old_id_that(has_a_state).or_else(|| old_id_that(Record::has_run))
}

/// Whether `new` has an old id, and is not known to have a state at its own address.
pub fn may_need_a_copy(fleet: &Fleet, ledger: &Ledger, new: &UnitId) -> bool {
    !fleet.moves.from(new).is_empty() && !ledger.get(new).is_some_and(has_a_state)
}

/// The move of an old id whose state is not the one that `new` has, or takes over from another.
pub fn blocked(fleet: &Fleet, ledger: &Ledger, new: &UnitId) -> Option<Move> {
    let with_lineage = |id| {
        let state = ledger
            .get(id)?
            .state
            .last_seen
            .as_ref()
            .filter(|state| !state.is_blank())?;
        Some((id, &state.lineage))
    };
    let mut states = [new]
        .into_iter()
        .chain(fleet.moves.from(new))
        .filter_map(with_lineage);
    let (_, first) = states.next()?;
    let (other, _) = states.find(|(_, lineage)| *lineage != first)?;
    Some(Move {
        is_blocked: true,
        ..Move::new(other.clone(), true, Ok(None))
    })
}

impl Move {
    pub fn new(
        from: UnitId,
        is_known_to_be_open: bool,
        state: Result<Option<WholeState>, Diagnostic>,
    ) -> Self {
        Self {
            from,
            is_known_to_be_open,
            state,
            is_blocked: false,
        }
    }

    pub fn has_found_nothing(&self) -> bool {
        self.state
            .as_ref()
            .is_ok_and(|state| state.as_ref().is_none_or(|state| state.summary.is_blank()))
    }

    /// The state to put at the new address, which holds `current`. `known` is what the ledger says of the old address.
    pub fn to_copy(
        &self,
        current: Option<&WholeState>,
        known: &StateRecord,
    ) -> Result<Option<&WholeState>, Stop> {
        if self.is_blocked {
            return Err(Stop::Held(Reason::MoveIsBlocked(self.from.clone())));
        }
        if let Some(unsaved) = known.unsaved.last() {
            return Err(Stop::Held(Reason::StateIsUnsaved(unsaved.place.clone())));
        }
        let current = current.filter(|state| !state.summary.is_blank());
        let is_the_known_one = |state: &WholeState| {
            known
                .last_seen
                .as_ref()
                .is_some_and(|was| was.fault_in(Some(&state.summary)).is_none())
        };
        let old = match &self.state {
            Ok(old) => old.as_ref().filter(|old| !old.summary.is_blank()),
            // The state was moved by hand, and the old backend has gone since.
            Err(_)
                if current
                    .is_some_and(|state| is_the_known_one(state) || !self.is_known_to_be_open) =>
            {
                None
            }
            Err(error) => return Err(error.clone().into()),
        };
        let Some(old) = old else { return Ok(None) };
        match current {
            // A copy into an empty remote backend gets a new lineage, until it is pushed once more.
            Some(current) if current.content == old.content => {
                Ok((current.summary.lineage != old.summary.lineage).then_some(old))
            }
            Some(_) if self.is_known_to_be_open => {
                Err(Stop::Held(Reason::MoveIsBlocked(self.from.clone())))
            }
            Some(_) => Ok(None),
            None => match known
                .last_seen
                .as_ref()
                .and_then(|was| was.fault_in(Some(&old.summary)))
            {
                Some(cause) => Err(Stop::Held(cause)),
                None => Ok(Some(old)),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn state(lineage: &str, serial: u64, ids: &[&str]) -> WholeState {
        let instances: Vec<_> = ids
            .iter()
            .map(|id| json!({"attributes": {"id": id}}))
            .collect();
        let resources =
            json!([{"mode": "managed", "type": "a", "name": "b", "instances": instances}]);
        WholeState::read(
            &json!({"lineage": lineage, "serial": serial, "resources": resources}).to_string(),
        )
        .unwrap()
    }

    fn verdict(old: Result<Option<WholeState>, Diagnostic>, current: Option<WholeState>) -> String {
        let known = StateRecord {
            last_seen: Some(state("x", 5, &["1"]).summary),
            ..StateRecord::default()
        };
        match Move::new(UnitId::new("old"), true, old).to_copy(current.as_ref(), &known) {
            Ok(Some(_)) => "copy".into(),
            Ok(None) => "leave".into(),
            Err(Stop::Held(cause)) => format!("{cause:?}"),
            Err(_) => "fail".into(),
        }
    }

    #[test]
    fn a_state_goes_only_to_an_address_that_is_empty_or_has_its_content() {
        let old = || Ok(Some(state("x", 5, &["1"])));
        assert_eq!(verdict(old(), None), "copy");
        assert_eq!(verdict(old(), Some(state("y", 1, &[]))), "copy");
        assert_eq!(verdict(old(), Some(state("y", 1, &["1"]))), "copy");
        assert_eq!(verdict(old(), Some(state("x", 6, &["1"]))), "leave");
        for other in [
            state("y", 9, &["2"]),
            state("x", 5, &["1", "2"]),
            state("x", 9, &["2"]),
        ] {
            assert!(verdict(old(), Some(other)).starts_with("MoveIsBlocked"));
        }
    }

    #[test]
    fn an_old_state_that_is_not_as_it_was_left_is_not_copied() {
        assert_eq!(
            verdict(Ok(Some(state("x", 4, &["1"]))), None),
            "StateIsOlder"
        );
        assert_eq!(
            verdict(Ok(Some(state("z", 7, &["1"]))), None),
            "StateIsAnother"
        );
        let unread = || Err(Diagnostic::default());
        assert_eq!(verdict(unread(), None), "fail");
        assert_eq!(verdict(unread(), Some(state("y", 1, &["2"]))), "fail");
        assert_eq!(verdict(unread(), Some(state("x", 5, &["1"]))), "leave");
    }
}
