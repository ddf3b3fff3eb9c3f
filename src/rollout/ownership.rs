//! Whose state is whose. The code cannot say: two addresses may name one state, and a copy lists the same resources.
//! So the state is asked, and its lineage compared with those in the ledger.

use std::collections::BTreeMap;

use super::record::{Ledger, Record};
use crate::{
    model::{
        digest::Digest,
        id::UnitId,
        outcome::{Cause, Diagnostic},
        plan::{Action, Change},
        state::{StateSummary, UnsavedState},
    },
    repo::fleet::{Fleet, unit::Unit},
};

/// What asking gave: a state, none, or why it cannot be told.
pub type Answer = Result<Option<StateSummary>, Diagnostic>;
pub type Answers = BTreeMap<UnitId, Answer>;
/// Of the units whose state's address is known from their code and config.
pub type Addresses = BTreeMap<UnitId, Digest>;

/// A unit that is about to be applied or destroyed.
pub struct Claim<'a> {
    /// The units that are in the config now.
    pub live: &'a Fleet,
    pub ledger: &'a Ledger,
    pub id: &'a UnitId,
    /// What its backend holds.
    pub state: Option<&'a StateSummary>,
    /// As `StateRecord` has it.
    pub address: Option<Digest>,
    pub changes: &'a [Change],
}

impl Claim<'_> {
    fn record(&self) -> Option<&Record> {
        self.ledger.get(self.id)
    }

    fn is_removed(&self) -> bool {
        !self.live.units.contains_key(self.id)
    }

    fn resources(&self) -> impl Iterator<Item = &Change> {
        self.changes.iter().filter(|change| change.kind.is_some())
    }

    fn has_resources(&self) -> bool {
        self.state.is_some_and(|now| now.has_resources)
    }

    fn is_new(&self) -> bool {
        self.record().is_none_or(|record| record.state.last_seen.is_none() && record.applied.is_none())
    }

    /// The other units that the ledger has with this state.
    fn owners(&self) -> impl Iterator<Item = (&UnitId, &StateSummary)> {
        let recorded = self.ledger.iter().filter_map(|(id, record)| Some((id, record.state.last_seen.as_ref()?)));
        recorded.filter(|(id, theirs)| *id != self.id && self.state.is_some_and(|own| own.is_same_state_as(theirs)))
    }

    /// Why it must be held, as far as the ledger shows.
    pub fn objection(&self) -> Option<Cause> {
        if let Some(unsaved) = self.record().and_then(|record| record.state.unsaved.last()) {
            return Some(Cause::StateIsUnsaved(unsaved.place.clone()));
        }
        // A removed unit gives its state up, which is how one is moved.
        if let Some((owner, _)) = self.owners().find(|(id, _)| !self.live.has_removed(id)) {
            return Some(Cause::StateIsOwned(owner.clone()));
        }
        let is_stale = |(_, theirs): (_, &StateSummary)| self.state.is_some_and(|own| own.serial < theirs.serial);
        let stale = || self.owners().any(is_stale).then_some(Cause::StateIsOlder);
        self.difference().or_else(stale).or_else(|| self.incomplete_move())
    }

    fn difference(&self) -> Option<Cause> {
        let record = self.record()?;
        let Some(was) = &record.state.last_seen else {
            // Some backends write an empty state as soon as they are initialised.
            let is_blank = !self.has_resources() && !self.state.is_some_and(|now| now.has_outputs);
            let would_build_again =
                record.applied.is_some() && self.resources().any(|change| change.action == Action::Create);
            return (is_blank && (self.is_removed() || would_build_again)).then_some(Cause::StateIsEmpty);
        };
        match self.state.filter(|now| now.lineage == was.lineage) {
            Some(now) if now.serial < was.serial => Some(Cause::StateIsOlder),
            // It is the right state, and someone has done the work.
            Some(_) if self.is_removed() => None,
            None if self.has_resources() => Some(Cause::StateIsAnother),
            _ => (was.has_resources && !self.has_resources()).then_some(Cause::StateIsEmpty),
        }
    }

    /// A new name must not be a way round what would hold the old one.
    fn incomplete_move(&self) -> Option<Cause> {
        let mut others = self.ledger.iter().filter(|_| self.is_new() && !self.is_removed());
        let lacks_state_of = |(id, record): &(&UnitId, &Record)| {
            let theirs = &record.state;
            let is_same =
                self.state.zip(theirs.last_seen.as_ref()).is_some_and(|(own, theirs)| own.is_same_state_as(theirs));
            let is_lost = || {
                let had_resources = theirs.last_seen.as_ref().is_some_and(|was| was.has_resources);
                had_resources && !self.has_resources() && self.address.is_some() && self.address == theirs.address
            };
            let may_be_unsaved = || {
                let may_be_there = !self.has_resources() && !are_apart(self.address.as_ref(), theirs.address.as_ref());
                !theirs.unsaved.is_empty() && (is_same || may_be_there)
            };
            (is_lost() || may_be_unsaved()) && self.live.has_removed(id)
        };
        others.find(lacks_state_of).map(|(id, _)| Cause::StateOfRemovedIsMissing(id.clone()))
    }

    /// For a new unit that would change resources which are there already: the units that may own them, though the
    /// ledger has no lineage for them. `base` is a fleet that is taken to have been applied.
    pub fn possible_owners<'b>(&self, base: Option<&Fleet>, addresses: impl FnOnce() -> &'b Addresses) -> Vec<UnitId> {
        let is_new = self.is_new() && base.is_none_or(|base| !base.units.contains_key(self.id));
        if !is_new || self.is_removed() || !self.has_resources() || self.resources().next().is_none() {
            return Vec::new();
        }
        let (addresses, is_moved) = (addresses(), self.owners().next().is_some());
        let may_own = |other: &&Unit| match self.ledger.get(&other.id) {
            Some(record) if record.state.last_seen.is_some() => false,
            Some(record) if record.applied.is_some() => true,
            _ => is_moved || !are_apart(addresses.get(self.id), addresses.get(&other.id)),
        };
        self.live
            .units
            .values()
            .filter(|other| other.id != *self.id)
            .filter(may_own)
            .map(|other| other.id.clone())
            .collect()
    }

    /// Why it must be held, by what those units' states say.
    pub fn objection_among<'b>(&self, answers: &Answers, addresses: impl FnOnce() -> &'b Addresses) -> Option<Cause> {
        let own = self.state?;
        let shares = |answer: &Answer| matches!(answer, Ok(Some(theirs)) if theirs.is_same_state_as(own));
        if let Some((owner, _)) = answers.iter().find(|(_, answer)| shares(answer)) {
            return Some(Cause::StateIsOwned(owner.clone()));
        }
        let addresses = self.changes.iter().any(Change::is_dangerous).then(addresses)?;
        let mut unread = answers.iter().filter(|(_, answer)| answer.is_err()).map(|(id, _)| id);
        unread.find(|id| !are_apart(addresses.get(self.id), addresses.get(id))).cloned().map(Cause::StateMayBeOwned)
    }
}

pub fn are_apart(one: Option<&Digest>, other: Option<&Digest>) -> bool {
    one.zip(other).is_some_and(|(one, other)| one != other)
}

/// Whether the backend has taken this state since it was left, through `recover` or by hand.
pub fn is_recovered(unsaved: &UnsavedState, last_seen: Option<&StateSummary>, now: Option<&StateSummary>) -> bool {
    let Some((unsaved, now)) = unsaved.summary.as_ref().zip(now).filter(|_| now != last_seen) else { return false };
    match unsaved.lineage == now.lineage {
        true => unsaved.serial <= now.serial,
        // The ids of an encrypted state are not known.
        false => {
            now.has_resources && last_seen.is_none_or(|was| !was.has_resources) && unsaved.sample.is_subset(&now.sample)
        }
    }
}
