//! Whose state is whose. The code cannot say, since two addresses may name one state, and a copy lists the same
//! resources. So the state is read, and its lineage is compared with those that are known.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    ledger::{Ending, Ledger, Record, UnitEvent},
    moves,
};
use crate::{
    model::{
        digest::Digest,
        id::UnitId,
        outcome::Diagnostic,
        plan::{Change, ChangeAction},
        reason::Reason,
        state::{StateRecord, StateSummary, UnsavedState},
    },
    repo::fleet::Fleet,
};

/// A unit's state, or that it has none, or why it cannot be read.
pub type StateRead = Result<Option<StateSummary>, Diagnostic>;
pub type StatesRead = BTreeMap<UnitId, StateRead>;
/// A hash of each state's address, for the units whose code and config show it.
pub type Addresses = BTreeMap<UnitId, Digest>;

/// What is known of every unit's state. A worker starts from the ledger's, and adds what it sees.
#[derive(Clone, Default)]
pub struct KnownStates {
    pub units: BTreeMap<UnitId, KnownState>,
    /// The units at the `--base` commit, which are not new even if the ledger lacks them.
    pub at_base: BTreeSet<UnitId>,
}

#[derive(Clone, Default)]
pub struct KnownState {
    pub record: StateRecord,
    pub was_applied: bool,
    pub is_current: bool,
}

impl KnownStates {
    pub fn of(head: &Fleet, ledger: &Ledger) -> Self {
        let known = |(id, record): (&UnitId, &Record)| {
            let is_current = head
                .units
                .get(id)
                .is_some_and(|unit| record.is_current(unit.fingerprint));
            (
                id.clone(),
                KnownState {
                    record: record.state.clone(),
                    was_applied: record.applied.is_some(),
                    is_current,
                },
            )
        };
        let mut units: BTreeMap<_, _> = ledger.units.iter().map(known).collect();
        for new in head
            .units
            .keys()
            .filter(|id| moves::may_need_a_copy(head, ledger, id))
        {
            if let Some(old) = moves::pending_from(head, ledger, new)
                && let Some(known) = units.get(old).cloned()
            {
                units.insert(new.clone(), known);
            }
        }
        Self {
            units,
            at_base: BTreeSet::new(),
        }
    }

    pub fn record_of(&self, id: &UnitId) -> StateRecord {
        self.units
            .get(id)
            .map(|known| known.record.clone())
            .unwrap_or_default()
    }

    /// Follows the ledger, which is told of the same event.
    pub fn note(&mut self, id: &UnitId, event: &UnitEvent) {
        let known = self.units.entry(id.clone()).or_default();
        match event {
            UnitEvent::Started(_) | UnitEvent::ExecStarted(_) | UnitEvent::ChangedByExec => {
                known.is_current = false
            }
            UnitEvent::StateSeen(seen) => known.record.clone_from(seen),
            UnitEvent::Ended(end) if end.applied.is_some() => {
                known.was_applied = true;
                known.is_current = true;
            }
            UnitEvent::Ended(end) if end.ending == Ending::Done => *known = KnownState::default(),
            UnitEvent::ChangesBegun
            | UnitEvent::NotStarted
            | UnitEvent::Ended(_)
            | UnitEvent::OutputsRead(_) => {}
        }
    }

    /// The new records of units that an older fleetrun applied, which kept no lineage. They need not be read again.
    pub fn learned_from<'a>(&self, read: &'a StatesRead) -> Vec<(&'a UnitId, StateRecord)> {
        let learned = |(id, state): (&'a UnitId, &StateRead)| {
            let known = self
                .units
                .get(id)
                .filter(|known| known.is_current && known.record.last_seen.is_none())?;
            let state = state.clone().ok()?.filter(|state| state.has_resources)?;
            Some((
                id,
                StateRecord {
                    last_seen: Some(state),
                    ..known.record.clone()
                },
            ))
        };
        read.iter().filter_map(learned).collect()
    }
}

/// The check of a unit that is about to be applied or destroyed.
pub struct OwnershipCheck<'a> {
    pub head: &'a Fleet,
    pub known: &'a KnownStates,
    pub id: &'a UnitId,
    /// What the unit's backend holds now.
    pub state: Option<&'a StateSummary>,
    /// As in `StateRecord`.
    pub address: Option<Digest>,
    pub changes: &'a [Change],
}

impl OwnershipCheck<'_> {
    fn known_state(&self) -> Option<&KnownState> {
        self.known.units.get(self.id)
    }

    fn is_removed(&self) -> bool {
        !self.head.units.contains_key(self.id)
    }

    fn resource_changes(&self) -> impl Iterator<Item = &Change> {
        self.changes.iter().filter(|change| change.kind.is_some())
    }

    fn has_resources(&self) -> bool {
        self.state.is_some_and(|now| now.has_resources)
    }

    fn is_new(&self) -> bool {
        self.known_state()
            .is_none_or(|known| known.record.last_seen.is_none() && !known.was_applied)
    }

    /// The other units that are known to have this state.
    fn owners(&self) -> impl Iterator<Item = (&UnitId, &StateSummary)> {
        let seen = self
            .known
            .units
            .iter()
            .filter_map(|(id, known)| Some((id, known.record.last_seen.as_ref()?)));
        seen.filter(|(id, theirs)| {
            *id != self.id && self.state.is_some_and(|ours| ours.is_same_state_as(theirs))
        })
    }

    /// By what is known already, without reading another unit's state.
    pub fn reason_to_hold(&self) -> Option<Reason> {
        if let Some(unsaved) = self
            .known_state()
            .and_then(|known| known.record.unsaved.last())
        {
            return Some(Reason::StateIsUnsaved(unsaved.place.clone()));
        }
        // A removed unit gives its state up, which is how a unit is moved.
        if let Some((owner, _)) = self.owners().find(|(id, _)| !self.head.has_removed(id)) {
            return Some(Reason::StateIsOwned(owner.clone()));
        }
        if let Some(reason) = self.differs_from_last_time() {
            return Some(reason);
        }
        if let Some(ours) = self.state
            && self.owners().any(|(_, theirs)| ours.serial < theirs.serial)
        {
            return Some(Reason::StateIsOlder);
        }
        self.incomplete_move()
    }

    fn differs_from_last_time(&self) -> Option<Reason> {
        let known = self.known_state()?;
        let Some(last_seen) = &known.record.last_seen else {
            let is_blank = self.state.is_none_or(StateSummary::is_blank);
            let would_build_again = known.was_applied
                && self
                    .resource_changes()
                    .any(|change| change.action == ChangeAction::Create);
            return (is_blank && (self.is_removed() || would_build_again))
                .then_some(Reason::StateIsEmpty);
        };
        // The lineage shows that this is the right state. If it is empty, someone has destroyed the resources already.
        let is_gone_already = self.is_removed()
            && self
                .state
                .is_some_and(|now| now.lineage == last_seen.lineage);
        match last_seen.fault_in(self.state) {
            Some(Reason::StateIsEmpty) if is_gone_already => None,
            fault => fault,
        }
    }

    /// Renaming a unit must not lift what would hold it under its old name.
    fn incomplete_move(&self) -> Option<Reason> {
        if !self.is_new() || self.is_removed() {
            return None;
        }
        for (id, known) in &self.known.units {
            if self.lacks_state_of(&known.record) && self.head.has_removed(id) {
                return Some(Reason::StateOfRemovedIsMissing(id.clone()));
            }
        }
        None
    }

    /// Whether this unit may be taking the place of another, whose state is lost or was never saved.
    fn lacks_state_of(&self, other: &StateRecord) -> bool {
        let had_resources = other
            .last_seen
            .as_ref()
            .is_some_and(|was| was.has_resources);
        let has_same_address = self.address.is_some() && self.address == other.address;
        if had_resources && !self.has_resources() && has_same_address {
            return true;
        }
        if other.unsaved.is_empty() {
            return false;
        }
        let both = self.state.zip(other.last_seen.as_ref());
        let is_same_state = both.is_some_and(|(ours, theirs)| ours.is_same_state_as(theirs));
        let may_be_there =
            !self.has_resources() && !are_apart(self.address.as_ref(), other.address.as_ref());
        is_same_state || may_be_there
    }

    /// When a new unit would change resources that exist, some unit without a known lineage may own them.
    /// These are the units whose states must be read to rule that out.
    pub fn possible_owners<'b>(&self, addresses: impl FnOnce() -> &'b Addresses) -> Vec<UnitId> {
        let is_new = self.is_new() && !self.known.at_base.contains(self.id);
        if !is_new
            || self.is_removed()
            || !self.has_resources()
            || self.resource_changes().next().is_none()
        {
            return Vec::new();
        }
        let addresses = addresses();
        let is_moved = self.owners().next().is_some();
        let may_be_the_owner = |other: &&UnitId| match self.known.units.get(other) {
            Some(known) if known.record.last_seen.is_some() => false,
            Some(known) if known.was_applied => true,
            _ => is_moved || !are_apart(addresses.get(self.id), addresses.get(other)),
        };
        self.head
            .units
            .keys()
            .filter(|other| *other != self.id)
            .filter(may_be_the_owner)
            .cloned()
            .collect()
    }

    /// By the states of the possible owners.
    pub fn reason_to_hold_among<'b>(
        &self,
        read: &StatesRead,
        addresses: impl FnOnce() -> &'b Addresses,
    ) -> Option<Reason> {
        let ours = self.state?;
        let is_same =
            |state: &StateRead| matches!(state, Ok(Some(theirs)) if theirs.is_same_state_as(ours));
        if let Some((owner, _)) = read.iter().find(|(_, state)| is_same(state)) {
            return Some(Reason::StateIsOwned(owner.clone()));
        }
        if !self.changes.iter().any(Change::is_dangerous) {
            return None;
        }
        let addresses = addresses();
        let mut unread = read
            .iter()
            .filter(|(_, state)| state.is_err())
            .map(|(id, _)| id);
        unread
            .find(|id| !are_apart(addresses.get(self.id), addresses.get(id)))
            .cloned()
            .map(Reason::StateMayBeOwned)
    }
}

/// False if either address is not known.
pub fn are_apart(one: Option<&Digest>, other: Option<&Digest>) -> bool {
    one.zip(other).is_some_and(|(one, other)| one != other)
}

/// Whether the backend has taken this state since it was left, through `recover` or by hand.
pub fn is_recovered(
    unsaved: &UnsavedState,
    last_seen: Option<&StateSummary>,
    now: Option<&StateSummary>,
) -> bool {
    let Some((unsaved, now)) = unsaved.summary.as_ref().zip(now) else {
        return false;
    };
    if last_seen.is_some_and(|was| was.is_same_version_as(now)) {
        return false;
    }
    if unsaved.lineage == now.lineage {
        return unsaved.serial <= now.serial;
    }
    // The ids of an encrypted state are not known.
    now.has_resources
        && last_seen.is_none_or(|was| !was.has_resources)
        && unsaved.sample.is_subset(&now.sample)
}
