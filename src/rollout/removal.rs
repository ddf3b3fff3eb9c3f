//! What becomes of the units that are in the ledger and no longer in the config.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    ownership::{Answers, are_apart},
    record::{Ledger, Record},
};
use crate::{
    model::{
        digest::Digest,
        id::UnitId,
        outcome::{Cause, Outcome, Status},
        state::StateSummary,
    },
    repo::{
        affected::{Change, Selection},
        config::template::TemplateEnv,
        fleet::{Fleet, backend, unit::Unit},
    },
};

/// Every removed unit, in the fleet that it was last applied from.
pub type Removed<'a> = BTreeMap<&'a UnitId, (&'a Fleet, &'a Unit)>;

#[derive(Default)]
pub struct Removal {
    /// To be destroyed, dependents first.
    pub doomed: Vec<UnitId>,
    pub spared: Vec<Outcome>,
}

/// What is known when removed units are decided on.
pub struct Evidence<'a> {
    pub live: &'a Fleet,
    pub removed: &'a Removed<'a>,
    pub ledger: &'a Ledger,
    pub template_env: &'a TemplateEnv,
    /// Of `units_to_ask`. A job that runs no tool has none, and leaves the last word to one that does.
    pub answers: &'a Answers,
}

impl<'a> Evidence<'a> {
    fn address(&self, fleet: &Fleet, unit: &Unit) -> Option<Digest> {
        backend::identity(unit, &fleet.config, self.template_env)
    }

    fn last_seen(&self, id: &UnitId) -> Option<&'a StateSummary> {
        self.ledger.get(id)?.state.last_seen.as_ref()
    }

    /// The live units that may have the state of one of `ids`, whatever the ledger says of them.
    pub fn units_to_ask(&self, ids: impl Fn(&UnitId) -> bool) -> Vec<&'a Unit> {
        let heirs = self.heirs();
        let open =
            self.removed.iter().filter(|(id, _)| ids(id) && !heirs.contains_key(*id) && self.last_seen(id).is_some());
        let open: Vec<_> = open.map(|(_, (fleet, unit))| (*fleet, self.address(fleet, unit))).collect();
        let must_be_asked = |unit: &&Unit| {
            let Some(record) = self.ledger.get(&unit.id).filter(|record| record.applied.is_some()) else { return true };
            // It stood beside the removed unit with a state of its own, and has kept its address since.
            let stood_beside = |(then, removed): &(&Fleet, Option<Digest>)| {
                let before = then.units.get(&unit.id).and_then(|old| self.address(then, old));
                are_apart(before.as_ref(), removed.as_ref()) && before == self.address(self.live, unit)
            };
            !(record.state.last_seen.is_some() && record.is_current(unit.fingerprint) || open.iter().all(stood_beside))
        };
        self.live.units.values().filter(|_| !open.is_empty()).filter(must_be_asked).collect()
    }

    /// For each removed unit whose state another has now, or a copy of it, that other.
    fn heirs(&self) -> BTreeMap<&'a UnitId, &'a UnitId> {
        let units = self.live.units.values().filter(|_| !self.removed.is_empty());
        let by_address: BTreeMap<_, _> =
            units.filter_map(|unit| Some((self.address(self.live, unit)?, &unit.id))).collect();
        let answered = self.answers.iter().filter_map(|(id, answer)| Some((id, answer.as_ref().ok()?.as_ref()?)));
        let kept = self.ledger.keys().filter(|id| !self.removed.is_empty() && !self.live.has_removed(id));
        let states: Vec<_> = kept.filter_map(|id| Some((id, self.last_seen(id)?))).chain(answered).collect();
        let heir = |(id, (then, unit)): (&&'a UnitId, &(&Fleet, &Unit))| {
            let by_state = self.last_seen(id).and_then(|own| {
                let came_later = |other: &UnitId| !then.units.contains_key(other);
                // Its own apply may have replaced every resource since.
                let has_lineage = |(other, theirs): &&(&UnitId, &StateSummary)| {
                    theirs.is_same_state_as(own) || theirs.lineage == own.lineage && came_later(other)
                };
                // A migration gives a new lineage. The unit then has resources that it did not build.
                let is_migrated = |(other, theirs): &&(&UnitId, &StateSummary)| {
                    let is_builder = self.ledger.get(other).is_some_and(|record| record.state.started_empty);
                    theirs.shares_ids_with(own) && came_later(other) && !is_builder
                };
                states.iter().find(has_lineage).or_else(|| states.iter().find(is_migrated)).map(|(other, _)| other)
            });
            Some((*id, *by_state.or_else(|| by_address.get(&self.address(then, unit)?))?))
        };
        self.removed.iter().filter_map(heir).collect()
    }
}

/// Decides on those of the removed units that are `asked` for.
pub fn decide(
    evidence: &Evidence<'_>,
    asked: impl Fn(&UnitId) -> bool,
    has_consent: impl Fn(&UnitId) -> bool,
) -> Removal {
    let (removed, heirs) = (evidence.removed, evidence.heirs());
    let unread = evidence.answers.iter().find_map(|(id, answer)| Some((id, answer.as_ref().err()?)));
    let mut removal = Removal::default();
    let mut standing: BTreeSet<&UnitId> = removed.keys().copied().filter(|id| !heirs.contains_key(id)).collect();
    let mut open = Vec::new();
    for id in removed.keys().filter(|id| asked(id)) {
        let stopped = |status, cause| Outcome::stopped((*id).clone(), status, cause);
        let unsaved = evidence.ledger.get(id).and_then(|record| record.state.unsaved.last());
        if let Some(unsaved) = unsaved.filter(|_| heirs.contains_key(id)) {
            removal.spared.push(stopped(Status::Held, Cause::StateIsUnsaved(unsaved.place.clone())));
            continue;
        }
        removal.spared.push(match (heirs.get(id), unread) {
            (Some(heir), _) if evidence.ledger.get(heir).is_some_and(Record::has_run) => {
                stopped(Status::Skipped, Cause::StateTakenOver((*heir).clone()))
            }
            // Its record stays until then, or nothing in the ledger would stand for what it built.
            (Some(heir), _) => stopped(Status::Skipped, Cause::StateAwaitsApply((*heir).clone())),
            _ if !has_consent(id) => stopped(Status::Held, Cause::RemovalNeedsConsent),
            (None, Some((other, error))) => Outcome {
                errors: vec![error.clone()],
                ..stopped(Status::Deferred, Cause::StateMayBeTakenOver(other.clone()))
            },
            (None, None) => {
                open.push(*id);
                continue;
            }
        });
    }
    while let Some(position) = open.iter().position(|id| needer(removed, &standing, id).is_none()) {
        standing.remove(open[position]);
        removal.doomed.push(open.remove(position).clone());
    }
    removal.spared.extend(open.into_iter().filter_map(|id| Some(waiting(id, needer(removed, &standing, id)?))));
    removal
}

/// The removed units that the ledger shows to have moved. Their records may go at once, whatever else has failed.
pub fn moved(live: &Fleet, removed: &Removed<'_>, ledger: &Ledger, template_env: &TemplateEnv) -> Vec<Outcome> {
    let evidence = Evidence { live, removed, ledger, template_env, answers: &Answers::new() };
    let mut spared = decide(&evidence, |_| true, |_| false).spared;
    spared.retain(|outcome| matches!(outcome.cause, Some(Cause::StateTakenOver(_))));
    spared
}

/// One of `standing` that needs `id`.
pub fn needer<'a>(removed: &Removed<'_>, standing: &BTreeSet<&'a UnitId>, id: &UnitId) -> Option<&'a UnitId> {
    standing.iter().copied().find(|other| removed[*other].1.needs.iter().any(|need| need.unit == *id))
}

pub fn waiting(id: &UnitId, needer: &UnitId) -> Outcome {
    Outcome::stopped(id.clone(), Status::Deferred, Cause::StillNeededBy(needer.clone()))
}

/// The outcomes of the removed units, where none is to be destroyed.
pub fn listed(selection: &Selection) -> impl Iterator<Item = Outcome> {
    selection.iter().filter(|(_, selected)| selected.change == Change::Removed).map(|(id, selected)| Outcome {
        cause: Some(Cause::Removed),
        reasons: selected.reasons.clone(),
        ..Outcome::new(id.clone(), Status::Skipped)
    })
}
