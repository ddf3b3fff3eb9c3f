//! Whose state is whose. The code cannot say: two addresses may name one state, and a copy lists the same resources.
//! So the state is asked, and its lineage compared with those in the ledger.

use std::collections::BTreeMap;

use crate::{
    fleet::{Fleet, unit::Unit},
    model::{
        digest::Digest,
        id::UnitId,
        outcome::{Cause, Diagnostic},
        plan::{Action, Change},
        record::{Ledger, Record},
        state::{StateSummary, UnsavedState},
    },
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

    /// The other units that the ledger has with this state.
    fn owners(&self) -> impl Iterator<Item = (&UnitId, &StateSummary)> {
        let recorded = self.ledger.iter().filter_map(|(id, record)| Some((id, record.state.as_ref()?)));
        recorded.filter(|(id, theirs)| *id != self.id && self.state.is_some_and(|own| own.lineage == theirs.lineage))
    }

    /// Why it must be held, as far as the ledger shows.
    pub fn objection(&self) -> Option<Cause> {
        if let Some(unsaved) = self.record().and_then(|record| record.unsaved.last()) {
            return Some(Cause::StateIsUnsaved(unsaved.place.clone()));
        }
        // A removed unit gives its state up, which is how one is moved.
        if let Some((owner, _)) = self.owners().find(|(id, _)| !self.live.has_removed(id)) {
            return Some(Cause::StateIsOwned(owner.clone()));
        }
        let is_stale = |(_, theirs): (_, &StateSummary)| self.state.is_some_and(|own| own.serial < theirs.serial);
        self.difference().or_else(|| self.owners().any(is_stale).then_some(Cause::StateIsOlder))
    }

    fn difference(&self) -> Option<Cause> {
        let record = self.record()?;
        let has_resources = self.state.is_some_and(|now| now.has_resources);
        let Some(was) = &record.state else {
            // Some backends write an empty state as soon as they are initialised.
            let is_blank = !has_resources && !self.state.is_some_and(|now| now.has_outputs);
            let would_matter = self.is_removed() || self.resources().any(|change| change.action == Action::Create);
            return (record.applied.is_some() && is_blank && would_matter).then_some(Cause::StateIsEmpty);
        };
        match self.state.filter(|now| now.lineage == was.lineage) {
            Some(now) if now.serial < was.serial => Some(Cause::StateIsOlder),
            // It is the right state, and someone has done the work.
            Some(_) if self.is_removed() => None,
            None if has_resources => Some(Cause::StateIsAnother),
            _ => (was.has_resources && !has_resources).then_some(Cause::StateIsEmpty),
        }
    }

    /// For a new unit that would change resources which are there already: the units that may own them, though the
    /// ledger has no lineage for them. `base` is a fleet that is taken to have been applied.
    pub fn possible_owners<'b>(&self, base: Option<&Fleet>, addresses: impl FnOnce() -> &'b Addresses) -> Vec<UnitId> {
        let is_new = self.record().is_none_or(|record| record.state.is_none() && record.applied.is_none())
            && base.is_none_or(|base| !base.units.contains_key(self.id));
        if !is_new
            || self.is_removed()
            || !self.state.is_some_and(|state| state.has_resources)
            || self.resources().next().is_none()
        {
            return Vec::new();
        }
        let (addresses, is_moved) = (addresses(), self.owners().next().is_some());
        let may_own = |other: &&Unit| match self.ledger.get(&other.id) {
            Some(Record { state: Some(_), .. }) => false,
            Some(Record { applied: Some(_), .. }) => true,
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
        let lineage = &self.state?.lineage;
        let shares = |answer: &Answer| matches!(answer, Ok(Some(theirs)) if theirs.lineage == *lineage);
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
    let has_it =
        |(unsaved, now): (&StateSummary, &StateSummary)| unsaved.lineage == now.lineage && unsaved.serial <= now.serial;
    now != last_seen && unsaved.summary.as_ref().zip(now).is_some_and(has_it)
}
