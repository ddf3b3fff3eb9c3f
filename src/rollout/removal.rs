//! What becomes of the units that are in the ledger and no longer in the config.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    applied::Applied,
    ledger::{Event, Ledger, Record},
    ownership::{StatesRead, are_apart},
};
use crate::{
    model::{
        digest::Digest,
        id::UnitId,
        outcome::{Outcome, Stop},
        reason::Reason,
        state::{Overlap, StateSummary},
    },
    repo::{
        affected::{SelectedAs, Selection},
        config::template::TemplateEnv,
        fleet::{Fleet, backend, unit::Unit},
    },
};

/// Units, each in the fleet that it was last applied from.
pub type AsApplied<'a> = BTreeMap<&'a UnitId, (&'a Fleet, &'a Unit)>;

#[derive(Default)]
pub struct Removal {
    /// To be destroyed, dependents first.
    pub to_destroy: Vec<UnitId>,
    pub not_destroyed: Vec<Outcome>,
}

/// What is known when removed units are decided on.
pub struct RemovalFacts<'a> {
    pub head: &'a Fleet,
    pub removed: &'a AsApplied<'a>,
    pub ledger: &'a Ledger,
    pub template_env: &'a TemplateEnv,
    /// The states of `units_to_read`. A job that runs no tool has none, so the job that destroys decides again.
    pub states_read: &'a StatesRead,
    /// As in `ReconcileRequest`.
    pub names_units: bool,
}

impl<'a> RemovalFacts<'a> {
    fn address(&self, fleet: &Fleet, unit: &Unit) -> Option<Digest> {
        backend::address_hash(unit, &fleet.config, self.template_env)
    }

    fn last_seen(&self, id: &UnitId) -> Option<&'a StateSummary> {
        self.ledger.get(id)?.state.last_seen.as_ref()
    }

    /// The units that stay and may have the state of one of `ids`. Their states must be read before `ids` are destroyed.
    pub fn units_to_read(&self, ids: impl Fn(&UnitId) -> bool) -> Vec<&'a Unit> {
        let new_owners = self.new_owners();
        let mut unclaimed = Vec::new();
        for (id, (then, unit)) in self.removed {
            if ids(id) && !new_owners.contains_key(*id) && self.last_seen(id).is_some() {
                unclaimed.push((*then, self.address(then, unit)));
            }
        }
        if unclaimed.is_empty() {
            return Vec::new();
        }
        self.head
            .units
            .values()
            .filter(|unit| self.must_be_read(unit, &unclaimed))
            .collect()
    }

    /// `unclaimed` has the fleet and the address of each removed unit whose state has no known new owner.
    fn must_be_read(&self, unit: &Unit, unclaimed: &[(&Fleet, Option<Digest>)]) -> bool {
        let Some(record) = self
            .ledger
            .get(&unit.id)
            .filter(|record| record.applied.is_some())
        else {
            return true;
        };
        let is_known = record.state.last_seen.as_ref().is_some_and(|theirs| {
            let shares_ids = |id: &&UnitId| {
                self.last_seen(id)
                    .is_some_and(|ours| ours.shares_ids_with(theirs))
            };
            theirs.unique_sample.is_some() || !self.removed.keys().any(shares_ids)
        });
        if is_known && record.is_current(unit.fingerprint) {
            return false;
        }
        // The unit stood beside the removed unit with a state of its own, and has kept its address since.
        let stood_beside = |(then, removed_address): &(&Fleet, Option<Digest>)| {
            let before = then
                .units
                .get(&unit.id)
                .and_then(|old| self.address(then, old));
            are_apart(before.as_ref(), removed_address.as_ref())
                && before == self.address(self.head, unit)
        };
        !unclaimed.iter().all(stood_beside)
    }

    /// By removed unit, the unit that now has its state, or a copy of that state.
    fn new_owners(&self) -> BTreeMap<&'a UnitId, &'a UnitId> {
        let mut new_owners = BTreeMap::new();
        if self.removed.is_empty() {
            return new_owners;
        }
        let by_address: BTreeMap<_, _> = self
            .head
            .units
            .values()
            .filter_map(|unit| Some((self.address(self.head, unit)?, &unit.id)))
            .collect();
        let states = self.living_states();
        for (id, (then, unit)) in self.removed {
            let new_owner = self
                .head
                .moves
                .to(id)
                .or_else(|| self.owner_by_lineage(id, then, &states))
                .or_else(|| self.migrated_to(id, Overlap::Proven, &states))
                .or_else(|| by_address.get(&self.address(then, unit)?).copied());
            if let Some(new_owner) = new_owner {
                new_owners.insert(*id, new_owner);
            }
        }
        new_owners
    }

    /// `then` is the fleet that the removed unit `id` was last applied from.
    fn owner_by_lineage(
        &self,
        id: &UnitId,
        then: &Fleet,
        states: &BTreeMap<&'a UnitId, &StateSummary>,
    ) -> Option<&'a UnitId> {
        let ours = self.last_seen(id)?;
        for (other, theirs) in states {
            // The new owner's apply may have replaced every resource since.
            if theirs.is_same_state_as(ours)
                || theirs.lineage == ours.lineage && !then.units.contains_key(other)
            {
                return Some(other);
            }
        }
        None
    }

    /// The states of the units that stay, as they were just read or else as the ledger has them.
    fn living_states(&self) -> BTreeMap<&'a UnitId, &'a StateSummary> {
        let mut states = BTreeMap::new();
        if !self.removed.is_empty() {
            let kept = self
                .ledger
                .units
                .keys()
                .filter(|id| !self.head.has_removed(id));
            states.extend(kept.filter_map(|id| Some((id, self.last_seen(id)?))));
        }
        for (id, read) in self.states_read {
            if let Ok(Some(state)) = read {
                states.insert(id, state);
            }
        }
        states
    }

    /// A migration gives a state a new lineage. A unit that came later then has resources which it did not build.
    fn migrated_to(
        &self,
        id: &UnitId,
        overlap: Overlap,
        states: &BTreeMap<&'a UnitId, &StateSummary>,
    ) -> Option<&'a UnitId> {
        let ours = self.last_seen(id)?;
        let (then, _) = self.removed.get(id)?;
        let is_migrated = |(other, theirs): &(&&UnitId, &&StateSummary)| {
            let is_builder = self
                .ledger
                .get(other)
                .is_some_and(|record| record.state.started_empty);
            !then.units.contains_key(other) && !is_builder && theirs.overlap_with(ours) == overlap
        };
        states.iter().find(is_migrated).map(|(other, _)| *other)
    }

    /// A unit that may have the resources of `id`, although both states have been read as they are now.
    fn may_share_resources(
        &self,
        id: &UnitId,
        states: &BTreeMap<&'a UnitId, &StateSummary>,
    ) -> Option<&'a UnitId> {
        let other = self.migrated_to(id, Overlap::Possible, states)?;
        [self.last_seen(id)?, states[other]]
            .iter()
            .all(|state| state.unique_sample.is_some())
            .then_some(other)
    }

    fn end_of_move(&self, old: &UnitId, new: &UnitId) -> Stop {
        if self.ledger.applied(new).is_none() {
            return Stop::Skipped(Reason::StateAwaitsApply(new.clone()));
        }
        if let Some(old_state) = self.last_seen(old).filter(|state| state.has_resources) {
            let has_arrived = self.last_seen(new).is_some_and(|new_state| {
                new_state.lineage == old_state.lineage
                    || new_state.overlap_with(old_state) != Overlap::None
            });
            if !has_arrived {
                return Stop::Held(Reason::MovedTooLate(new.clone()));
            }
        }
        Stop::Skipped(Reason::StateTakenOver(new.clone()))
    }

    /// What becomes of the removed unit `id`, whose state `new_owner` has.
    fn end_of_handover(&self, id: &UnitId, new_owner: &UnitId) -> Stop {
        if let Some(unsaved) = self
            .ledger
            .get(id)
            .and_then(|record| record.state.unsaved.last())
        {
            Stop::Held(Reason::StateIsUnsaved(unsaved.place.clone()))
        } else if self.head.moves.to(id).is_some() {
            self.end_of_move(id, new_owner)
        } else if self.ledger.get(new_owner).is_some_and(Record::has_run) {
            Stop::Skipped(Reason::StateTakenOver(new_owner.clone()))
        } else {
            // The removed unit's record stays until that apply, or nothing in the ledger would stand for what it built.
            Stop::Skipped(Reason::StateAwaitsApply(new_owner.clone()))
        }
    }

    /// The unit's stage may have become manual since the unit was applied.
    fn is_manual(&self, unit: &Unit) -> bool {
        let stage = unit
            .stage
            .as_ref()
            .and_then(|stage| self.head.config.stage(&stage.name));
        stage.map_or(&unit.config, |stage| &stage.config).is_manual
    }

    /// Decides on those of the removed units that are `asked` for.
    pub fn decide(
        &self,
        asked: impl Fn(&UnitId) -> bool,
        has_consent: impl Fn(&UnitId) -> bool,
    ) -> Removal {
        let removed = self.removed;
        let new_owners = self.new_owners();
        let unread = self
            .states_read
            .iter()
            .find_map(|(id, state)| Some((id, state.as_ref().err()?)));
        let states = self.living_states();
        let mut removal = Removal::default();
        let mut open = Vec::new();
        for id in removed.keys().copied().filter(|id| asked(id)) {
            let stopped = |stop| Outcome::stopped(id.clone(), stop);
            let outcome = if let Some(new_owner) = new_owners.get(id) {
                stopped(self.end_of_handover(id, new_owner))
            } else if self.is_manual(removed[id].1) && !self.names_units {
                stopped(Stop::Skipped(Reason::Manual))
            } else if !has_consent(id) {
                stopped(Stop::Held(Reason::RemovalNeedsConsent))
            } else if let Some((other, error)) = unread {
                let deferred = stopped(Stop::Deferred(Reason::StateMayBeTakenOver(other.clone())));
                Outcome {
                    errors: vec![error.clone()],
                    ..deferred
                }
            } else if let Some(other) = self.may_share_resources(id, &states) {
                stopped(Stop::Held(Reason::MayShareResources(other.clone())))
            } else {
                open.push(id);
                continue;
            };
            removal.not_destroyed.push(outcome);
        }
        let mut remaining: BTreeSet<&UnitId> = removed
            .keys()
            .copied()
            .filter(|id| !new_owners.contains_key(id))
            .collect();
        while let Some(position) = open
            .iter()
            .position(|id| needed_by(removed, &remaining, id).is_none())
        {
            remaining.remove(open[position]);
            removal.to_destroy.push(open.remove(position).clone());
        }
        removal.not_destroyed.extend(
            open.into_iter()
                .filter_map(|id| still_needed(removed, &remaining, id)),
        );
        removal
    }
}

/// The removed units that the ledger shows to have moved. Their records may go at once, whatever else has failed.
pub fn moved(
    head: &Fleet,
    removed: &AsApplied<'_>,
    ledger: &Ledger,
    template_env: &TemplateEnv,
) -> Vec<Outcome> {
    let facts = RemovalFacts {
        head,
        removed,
        ledger,
        template_env,
        states_read: &StatesRead::new(),
        names_units: false,
    };
    facts
        .decide(|_| true, |_| false)
        .not_destroyed
        .into_iter()
        .filter(Outcome::has_moved)
        .collect()
}

/// Whether the unit is removed, and was neither destroyed nor found to have moved.
pub fn is_open(outcome: &Outcome) -> bool {
    matches!(
        outcome.cause,
        Some(
            Reason::Removed
                | Reason::RemovalNeedsConsent
                | Reason::StateAwaitsApply(_)
                | Reason::StateMayBeTakenOver(_)
        )
    )
}

/// One of `remaining` that needs `id`.
fn needed_by<'a>(
    removed: &AsApplied<'_>,
    remaining: &BTreeSet<&'a UnitId>,
    id: &UnitId,
) -> Option<&'a UnitId> {
    remaining
        .iter()
        .copied()
        .find(|other| removed[*other].1.needs.iter().any(|need| need.unit == *id))
}

/// The outcome of a removed unit that must wait for one of `remaining` to be destroyed. `None` if it need not.
pub fn still_needed(
    removed: &AsApplied<'_>,
    remaining: &BTreeSet<&UnitId>,
    id: &UnitId,
) -> Option<Outcome> {
    let dependent = needed_by(removed, remaining, id)?.clone();
    Some(Outcome::stopped(
        id.clone(),
        Stop::Deferred(Reason::StillNeededBy(dependent)),
    ))
}

/// Gives a record to each removed unit that the ledger lacks, as if it had been applied at the base. Without consent,
/// only the units that have moved need one.
pub fn presuming_applied(
    base: &Fleet,
    head: &Fleet,
    selection: &Selection,
    has_consent: bool,
    ledger: &Ledger,
) -> Vec<Event> {
    let is_open = |id: &UnitId| {
        head.moves
            .to(id)
            .map_or(has_consent, |new| ledger.applied(new).is_none())
    };
    let removed = selection
        .iter()
        .filter(|(id, selected)| selected.change == SelectedAs::Removed && is_open(id));
    let unknown = removed.filter(|(id, _)| !ledger.get(id).is_some_and(Record::has_run));
    let presumed = |unit: &Unit| {
        let applied = Applied {
            fingerprint: unit.fingerprint,
            commit: base.tree.commit.clone(),
            ..Applied::default()
        };
        Event::PresumedApplied(unit.id.clone(), Box::new(applied))
    };
    unknown
        .filter_map(|(id, _)| base.units.get(id))
        .map(presumed)
        .collect()
}
