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
    /// Of `units_to_read`. A job that runs no tool has none, so the job that destroys decides again.
    pub states_read: &'a StatesRead,
    /// As in `reconcile::Request`.
    pub names_units: bool,
}

impl<'a> RemovalFacts<'a> {
    fn address(&self, fleet: &Fleet, unit: &Unit) -> Option<Digest> {
        backend::address_hash(unit, &fleet.config, self.template_env)
    }

    fn last_seen(&self, id: &UnitId) -> Option<&'a StateSummary> {
        self.ledger.get(id)?.state.last_seen.as_ref()
    }

    /// The units that stay and may have the state of one of `ids`. Their states must be read before those are destroyed.
    pub fn units_to_read(&self, ids: impl Fn(&UnitId) -> bool) -> Vec<&'a Unit> {
        let new_owners = self.new_owners();
        let open = self
            .removed
            .iter()
            .filter(|(id, _)| ids(id) && !new_owners.contains_key(*id) && self.last_seen(id).is_some());
        let open: Vec<_> = open.map(|(_, (fleet, unit))| (*fleet, self.address(fleet, unit))).collect();
        let must_be_read = |unit: &&Unit| {
            let Some(record) = self.ledger.get(&unit.id).filter(|record| record.applied.is_some()) else { return true };
            // It stood beside the removed unit with a state of its own, and has kept its address since.
            let stood_beside = |(then, removed): &(&Fleet, Option<Digest>)| {
                let before = then.units.get(&unit.id).and_then(|old| self.address(then, old));
                are_apart(before.as_ref(), removed.as_ref()) && before == self.address(self.head, unit)
            };
            let is_known = record.state.last_seen.as_ref().is_some_and(|theirs| {
                let shares_ids = |id: &&UnitId| self.last_seen(id).is_some_and(|ours| ours.shares_ids_with(theirs));
                theirs.unique_sample.is_some() || !self.removed.keys().any(shares_ids)
            });
            !(is_known && record.is_current(unit.fingerprint) || open.iter().all(stood_beside))
        };
        self.head.units.values().filter(|_| !open.is_empty()).filter(must_be_read).collect()
    }

    /// For each removed unit whose state another has now, or a copy of it, that other.
    fn new_owners(&self) -> BTreeMap<&'a UnitId, &'a UnitId> {
        let units = self.head.units.values().filter(|_| !self.removed.is_empty());
        let by_address: BTreeMap<_, _> =
            units.filter_map(|unit| Some((self.address(self.head, unit)?, &unit.id))).collect();
        let states = self.living_states();
        let new_owner = |(id, (then, unit)): (&&'a UnitId, &(&Fleet, &Unit))| {
            let by_lineage = self.last_seen(id).and_then(|ours| {
                // Its own apply may have replaced every resource since.
                let has_lineage = |(other, theirs): &(&&UnitId, &&StateSummary)| {
                    theirs.is_same_state_as(ours) || theirs.lineage == ours.lineage && !then.units.contains_key(other)
                };
                states.iter().find(has_lineage).map(|(other, _)| *other)
            });
            let by_state = by_lineage.or_else(|| self.migrated_to(id, Overlap::Proven, &states));
            let found = || by_state.or_else(|| by_address.get(&self.address(then, unit)?).copied());
            Some((*id, self.head.moves.to(id).or_else(found)?))
        };
        self.removed.iter().filter_map(new_owner).collect()
    }

    /// Those of the units that stay, as they were just read or else as the ledger has them.
    fn living_states(&self) -> BTreeMap<&'a UnitId, &'a StateSummary> {
        let read = self.states_read.iter().filter_map(|(id, state)| Some((id, state.as_ref().ok()?.as_ref()?)));
        let kept = self.ledger.units.keys().filter(|id| !self.removed.is_empty() && !self.head.has_removed(id));
        kept.filter_map(|id| Some((id, self.last_seen(id)?))).chain(read).collect()
    }

    /// A migration gives a state a new lineage. A unit that came later then has resources which it did not build.
    fn migrated_to(
        &self,
        id: &UnitId,
        overlap: Overlap,
        states: &BTreeMap<&'a UnitId, &StateSummary>,
    ) -> Option<&'a UnitId> {
        let (ours, (then, _)) = self.last_seen(id).zip(self.removed.get(id))?;
        let is_migrated = |(other, theirs): &(&&UnitId, &&StateSummary)| {
            let is_builder = self.ledger.get(other).is_some_and(|record| record.state.started_empty);
            !then.units.contains_key(other) && !is_builder && theirs.overlap_with(ours) == overlap
        };
        states.iter().find(is_migrated).map(|(other, _)| *other)
    }

    /// A unit that may have the resources of `id`, although both states have been read as they are now.
    fn may_share_resources(&self, id: &UnitId, states: &BTreeMap<&'a UnitId, &StateSummary>) -> Option<&'a UnitId> {
        let other = self.migrated_to(id, Overlap::Possible, states)?;
        [self.last_seen(id)?, states[other]].iter().all(|state| state.unique_sample.is_some()).then_some(other)
    }

    fn end_of_move(&self, old: &UnitId, new: &UnitId) -> Stop {
        let is_there = |own: &StateSummary| {
            self.last_seen(new)
                .is_some_and(|theirs| theirs.lineage == own.lineage || theirs.overlap_with(own) != Overlap::None)
        };
        match self.last_seen(old).filter(|own| own.has_resources) {
            _ if self.ledger.applied(new).is_none() => Stop::Skipped(Reason::StateAwaitsApply(new.clone())),
            Some(own) if !is_there(own) => Stop::Held(Reason::MovedTooLate(new.clone())),
            _ => Stop::Skipped(Reason::StateTakenOver(new.clone())),
        }
    }

    /// Its stage may have become manual since it was applied.
    fn is_manual(&self, unit: &Unit) -> bool {
        let stage = unit.stage.as_ref().and_then(|stage| self.head.config.stage(&stage.name));
        stage.map_or(&unit.config, |stage| &stage.config).is_manual
    }

    /// Decides on those of the removed units that are `asked` for.
    pub fn decide(&self, asked: impl Fn(&UnitId) -> bool, has_consent: impl Fn(&UnitId) -> bool) -> Removal {
        let (removed, new_owners) = (self.removed, self.new_owners());
        let unread = self.states_read.iter().find_map(|(id, state)| Some((id, state.as_ref().err()?)));
        let states = self.living_states();
        let (mut removal, mut open) = (Removal::default(), Vec::new());
        for id in removed.keys().copied().filter(|id| asked(id)) {
            let stopped = |stop| Outcome::stopped(id.clone(), stop);
            let unsaved = self.ledger.get(id).and_then(|record| record.state.unsaved.last());
            removal.not_destroyed.push(match (new_owners.get(id).copied(), unsaved, unread) {
                (Some(_), Some(unsaved), _) => stopped(Stop::Held(Reason::StateIsUnsaved(unsaved.place.clone()))),
                (Some(new), ..) if self.head.moves.to(id).is_some() => stopped(self.end_of_move(id, new)),
                (Some(owner), ..) if self.ledger.get(owner).is_some_and(Record::has_run) => {
                    stopped(Stop::Skipped(Reason::StateTakenOver(owner.clone())))
                }
                // Its record stays until then, or nothing in the ledger would stand for what it built.
                (Some(owner), ..) => stopped(Stop::Skipped(Reason::StateAwaitsApply(owner.clone()))),
                _ if self.is_manual(removed[id].1) && !self.names_units => stopped(Stop::Skipped(Reason::Manual)),
                _ if !has_consent(id) => stopped(Stop::Held(Reason::RemovalNeedsConsent)),
                (None, _, Some((other, error))) => Outcome {
                    errors: vec![error.clone()],
                    ..stopped(Stop::Deferred(Reason::StateMayBeTakenOver(other.clone())))
                },
                _ if let Some(other) = self.may_share_resources(id, &states) => {
                    stopped(Stop::Held(Reason::MayShareResources(other.clone())))
                }
                (None, _, None) => {
                    open.push(id);
                    continue;
                }
            });
        }
        let mut remaining: BTreeSet<&UnitId> =
            removed.keys().copied().filter(|id| !new_owners.contains_key(id)).collect();
        while let Some(position) = open.iter().position(|id| needed_by(removed, &remaining, id).is_none()) {
            remaining.remove(open[position]);
            removal.to_destroy.push(open.remove(position).clone());
        }
        removal.not_destroyed.extend(open.into_iter().filter_map(|id| still_needed(removed, &remaining, id)));
        removal
    }
}

/// The removed units that the ledger shows to have moved. Their records may go at once, whatever else has failed.
pub fn moved(head: &Fleet, removed: &AsApplied<'_>, ledger: &Ledger, template_env: &TemplateEnv) -> Vec<Outcome> {
    let facts =
        RemovalFacts { head, removed, ledger, template_env, states_read: &StatesRead::new(), names_units: false };
    facts.decide(|_| true, |_| false).not_destroyed.into_iter().filter(Outcome::has_moved).collect()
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
fn needed_by<'a>(removed: &AsApplied<'_>, remaining: &BTreeSet<&'a UnitId>, id: &UnitId) -> Option<&'a UnitId> {
    remaining.iter().copied().find(|other| removed[*other].1.needs.iter().any(|need| need.unit == *id))
}

/// The outcome of a removed unit that must wait for one of `remaining` to be destroyed. `None` if it need not.
pub fn still_needed(removed: &AsApplied<'_>, remaining: &BTreeSet<&UnitId>, id: &UnitId) -> Option<Outcome> {
    let dependent = needed_by(removed, remaining, id)?.clone();
    Some(Outcome::stopped(id.clone(), Stop::Deferred(Reason::StillNeededBy(dependent))))
}

/// Gives a record to each removed unit that the ledger lacks, as if it had been applied at the base. Without consent,
/// only those that have moved need one.
pub fn presuming_applied(
    base: &Fleet,
    head: &Fleet,
    selection: &Selection,
    has_consent: bool,
    ledger: &Ledger,
) -> Vec<Event> {
    let is_open = |id: &UnitId| head.moves.to(id).map_or(has_consent, |new| ledger.applied(new).is_none());
    let removed = selection.iter().filter(|(id, selected)| selected.change == SelectedAs::Removed && is_open(id));
    let unknown = removed.filter(|(id, _)| !ledger.get(id).is_some_and(Record::has_run));
    let presumed = |unit: &Unit| {
        let applied = Applied { fingerprint: unit.fingerprint, commit: base.tree.commit.clone(), ..Applied::default() };
        Event::PresumedApplied(unit.id.clone(), Box::new(applied))
    };
    unknown.filter_map(|(id, _)| base.units.get(id)).map(presumed).collect()
}
