//! Works out what a commit does to each unit, so that no later step has to load it again.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use indexmap::IndexMap;
use itertools::Itertools;
use rayon::prelude::*;

use super::ledger::{Event, Ledger, NewChanges, Record, SeenCommit, UnitChange, due};
use crate::{
    model::{
        digest::Digest,
        edit::{EditValue, ShortHash, Subject, ValueChange},
        id::{CommitId, CommitNumber, UnitId},
        path::RepoPath,
        time::Moment,
    },
    repo::{
        affected::edits::EditFinder,
        fleet::{
            Fleet,
            graph::Along,
            unit::Unit,
            wave_places::{self, WavePlaces},
        },
    },
};

pub struct NewCommit<'a> {
    pub commit: Option<CommitId>,
    pub is_uncommitted: bool,
    /// Whether the ledger's head is among its first parents.
    pub follows_head: bool,
    pub skipped: Vec<CommitId>,
    pub fleet: &'a Fleet,
    /// The fleet of the ledger's head, if it can be loaded.
    pub previous: Option<&'a Fleet>,
}

/// Edits, each with whether it is direct.
type EditList = Vec<(ValueChange, bool)>;

/// A unit, its fingerprint at a commit, and whether that commit changes the unit itself.
type UnitWithChange = (UnitId, Option<Digest>, bool);

/// By commit, the units that get each list of edits.
#[derive(Default)]
struct ChangesByCommit(BTreeMap<CommitNumber, IndexMap<EditList, Vec<UnitWithChange>>>);

/// Whether `NewCommit::previous` could make a difference, and so is worth loading.
pub fn needs_previous(ledger: &Ledger, fleet: &Fleet, is_another_commit: bool) -> bool {
    fleet.units.values().any(|unit| has_changed(ledger, unit))
        || has_another_config(ledger, fleet)
        // The commit may have deleted the freeze of a unit that an earlier one removed.
        || is_another_commit && !due::removed(fleet, ledger).is_empty()
        || !removed_from_unknown_waves(fleet, ledger).is_empty()
}

pub fn removed_from_unknown_waves(fleet: &Fleet, ledger: &Ledger) -> Vec<UnitId> {
    let removed = due::removed(fleet, ledger).into_keys();
    removed
        .filter(|id| {
            ledger
                .get(id)
                .is_some_and(|record| record.last_wave.is_none())
        })
        .collect()
}

/// Keeps what `head` no longer says of `unit`, which it has removed. `then` is a fleet that has the unit.
pub fn removal_events(head: &Fleet, then: &Fleet, unit: &Unit) -> Vec<Event> {
    let mut events = Vec::new();
    if let Some(wave) = then.wave_name(unit) {
        let stood_on = unit.needs.iter().map(|need| need.unit.clone()).collect();
        events.push(Event::Removed {
            unit: unit.id.clone(),
            wave: wave.to_owned(),
            stood_on,
        });
    }
    // A rename deletes the old file too, and the freeze goes on under the new name.
    if head.moves.to(&unit.id).is_none()
        && let Some(freeze) = head.freeze_removed_with(then, unit)
    {
        events.push(Event::FreezeDeleted(unit.id.clone(), freeze));
    }
    events
}

fn has_changed(ledger: &Ledger, unit: &Unit) -> bool {
    ledger.get(&unit.id).and_then(Record::wanted) != Some(unit.fingerprint)
}

fn config_digest(fleet: &Fleet) -> Digest {
    Digest::of(&fleet.config.at.source.text)
}

fn has_another_config(ledger: &Ledger, fleet: &Fleet) -> bool {
    ledger
        .head()
        .is_some_and(|head| head.config != Some(config_digest(fleet)))
}

impl NewCommit<'_> {
    /// The events that make this commit the ledger's head.
    pub fn events(&self, ledger: &Ledger, now: Moment) -> Vec<Event> {
        let fleet = self.fleet;
        let changed = fleet
            .units
            .values()
            .filter(|unit| has_changed(ledger, unit))
            .collect_vec();
        let gone = ledger
            .units
            .iter()
            .filter(|(id, record)| record.wanted().is_some() && fleet.has_removed(id));
        let gone = gone.map(|(id, _)| id).collect_vec();
        let is_the_head = |head: &SeenCommit| {
            head.commit == self.commit && (self.is_uncommitted || !head.is_uncommitted)
        };
        let is_seen_already =
            ledger.head().is_some_and(is_the_head) && changed.is_empty() && gone.is_empty();
        let mut events = Vec::new();
        if !is_seen_already {
            events.push(Event::CommitSeen {
                seen: Box::new(self.seen(ledger, &changed, now)),
                follows_head: self.follows_head,
            });
            let finder = EditFinder::new(self.previous.unwrap_or(fleet), fleet);
            events.extend(self.unit_events(ledger, &finder, &changed, &gone));
        } else if has_another_config(ledger, fleet) {
            events.push(Event::ConfigSeen(config_digest(fleet)));
        }
        events.extend(self.guard_events(ledger, &gone, now));
        events
    }

    /// As `events`, for one commit of a series from `previous` to `fleet` that `cluster_edits` has accepted. `units` are
    /// those that it edits.
    pub fn events_in_a_series(
        &self,
        ledger: &Ledger,
        finder: &EditFinder<'_>,
        units: &[&Unit],
        now: Moment,
    ) -> Vec<Event> {
        let changed = units
            .iter()
            .copied()
            .filter(|unit| has_changed(ledger, unit))
            .collect_vec();
        let seen = Event::CommitSeen {
            seen: Box::new(self.seen(ledger, &changed, now)),
            follows_head: self.follows_head,
        };
        [seen]
            .into_iter()
            .chain(self.unit_events(ledger, finder, &changed, &[]))
            .collect()
    }

    fn seen(&self, ledger: &Ledger, changed: &[&Unit], now: Moment) -> SeenCommit {
        let same_commit = ledger.head().filter(|head| head.commit == self.commit);
        let reverted = changed
            .iter()
            .filter_map(|unit| reverted_since(ledger.get(&unit.id)?, unit.fingerprint));
        SeenCommit {
            number: ledger.head_number().next(),
            commit: self.commit.clone(),
            is_uncommitted: self.is_uncommitted,
            skipped: self.skipped.clone(),
            seen_at: now,
            config: Some(config_digest(self.fleet)),
            pushed_by: same_commit.and_then(|head| head.pushed_by.clone()),
            reverts_since: reverted.min(),
            ..SeenCommit::default()
        }
    }

    fn unit_events(
        &self,
        ledger: &Ledger,
        finder: &EditFinder<'_>,
        changed: &[&Unit],
        gone: &[&UnitId],
    ) -> Vec<Event> {
        let fleet = self.fleet;
        let number = ledger.head_number().next();
        let of_unit = |unit: &&Unit| {
            let edits = self
                .last_id(ledger, unit)
                .map(|id| self.direct_edits(ledger, finder, unit, id));
            (unit.id.clone(), edits)
        };
        let direct: HashMap<UnitId, Option<Vec<ValueChange>>> =
            changed.par_iter().map(of_unit).collect();

        let mut events = Vec::new();
        let mut changes = ChangesByCommit::default();
        let mut lists: HashMap<&UnitId, EditList> = HashMap::new();
        let under_way = LazyCell::new(|| EditsUnderWay::of(fleet, ledger));
        for unit in changed {
            let edits = match (self.last_id(ledger, unit), &direct[&unit.id]) {
                (Some(id), Some(edits)) => {
                    if *id != unit.id {
                        events.push(Event::Renamed(id.clone(), unit.id.clone()));
                    }
                    changes.add_first_values(ledger, id, &unit.id, edits);
                    edits.clone()
                }
                _ => {
                    for (commit, inherited) in under_way.that_shape(unit, finder) {
                        changes.add(commit, inherited, &unit.id, None, true);
                    }
                    vec![ValueChange::appears(Subject::Presence)]
                }
            };
            lists.insert(
                &unit.id,
                edits.into_iter().map(|edit| (edit, true)).collect(),
            );
        }
        add_edits_from_upstream(fleet, &mut lists);
        for (id, list) in lists.into_iter().sorted_by_key(|(id, _)| *id) {
            let is_direct = direct.contains_key(id);
            let fingerprint = if is_direct {
                Some(fleet.units[id].fingerprint)
            } else {
                ledger.get(id).and_then(Record::wanted)
            };
            changes.add(number, list, id, fingerprint, is_direct);
        }
        for id in gone {
            let is_renamed = fleet.moves.to(id).is_some();
            let list = if is_renamed {
                Vec::new()
            } else {
                vec![(ValueChange::disappears(Subject::Presence), true)]
            };
            changes.add(number, list, id, None, true);
        }
        events.extend(changes.into_events());
        events
    }

    /// The id under which the ledger's head has the unit. `None` if the unit is new.
    fn last_id<'a>(&'a self, ledger: &Ledger, unit: &'a Unit) -> Option<&'a UnitId> {
        let mut ids = [&unit.id]
            .into_iter()
            .chain(self.fleet.moves.from(&unit.id));
        ids.find(|id| {
            ledger
                .get(id)
                .is_some_and(|record| record.wanted().is_some())
        })
    }

    fn direct_edits(
        &self,
        ledger: &Ledger,
        finder: &EditFinder<'_>,
        unit: &Unit,
        last_id: &UnitId,
    ) -> Vec<ValueChange> {
        let old = self
            .previous
            .and_then(|previous| previous.units.get(last_id));
        let mut edits = old.map(|old| finder.between(old, unit)).unwrap_or_default();
        // The ledger may know better what the unit had, as after an apply of a working tree that was never committed.
        let mut known: IndexMap<&Subject, &EditValue> = IndexMap::new();
        for change in ledger
            .get(last_id)
            .iter()
            .flat_map(|record| &record.changes)
        {
            for (_, edit) in ledger
                .edits_of(change)
                .filter(|(unit_edit, _)| unit_edit.is_direct)
            {
                known.insert(&edit.subject, &edit.value);
            }
        }
        for edit in &mut edits {
            if let Some(before) = known.shift_remove(&edit.subject) {
                edit.before = before.clone();
            }
        }
        for (subject, before) in known {
            if let Some(after) = finder.value_of(unit, subject) {
                edits.push(ValueChange {
                    subject: subject.clone(),
                    before: before.clone(),
                    after,
                });
            }
        }
        edits.retain(|edit| edit.before.hash != edit.after.hash);
        if old.is_none() || edits.is_empty() {
            edits.push(ValueChange::appears(Subject::Commit(
                ledger.head_number().next(),
            )));
        }
        edits
    }

    /// What the commit does to the waves and freezes that guard each unit.
    fn guard_events(&self, ledger: &Ledger, gone: &[&UnitId], now: Moment) -> Vec<Event> {
        let fleet = self.fleet;
        let mut events = Vec::new();
        let places = LazyCell::new(|| WavePlaces::of(fleet));
        for (id, record) in &ledger.units {
            if let Some(place) = &record.left_place
                && let Some(position) = fleet.units.get(id).and_then(|unit| unit.wave)
                && !places.is_weaker(position, place, now)
            {
                events.push(Event::GuardsRestored(id.clone()));
            }
        }
        let Some(previous) = self.previous else {
            return events;
        };
        let from_unknown_waves = removed_from_unknown_waves(fleet, ledger);
        for unit in gone
            .iter()
            .copied()
            .chain(&from_unknown_waves)
            .unique()
            .filter_map(|id| previous.units.get(id))
        {
            events.extend(removal_events(fleet, previous, unit));
        }
        for id in due::removed(fleet, ledger)
            .into_keys()
            .filter(|id| fleet.moves.to(id).is_none())
        {
            if let Some(freeze) = fleet.freeze_removed_with_cluster_of(previous, &id) {
                events.push(Event::FreezeDeleted(id, freeze));
            }
        }
        if has_another_config(ledger, fleet) {
            for (unit, place) in wave_places::moved_past_a_guard(previous, fleet, now) {
                if fleet
                    .moves
                    .from(&unit.id)
                    .iter()
                    .chain([&unit.id])
                    .any(|id| ledger.applied(id).is_some())
                {
                    events.push(Event::LeftPlace(unit.id.clone(), place));
                }
            }
        }
        events
    }
}

/// The oldest commit that is taken back if the unit is given `fingerprint` again.
fn reverted_since(record: &Record, fingerprint: Digest) -> Option<CommitNumber> {
    let pending = record
        .pending()
        .iter()
        .filter(|change| change.is_direct)
        .collect_vec();
    let first_undone = if record.fingerprint() == Some(fingerprint) {
        Some(0)
    } else {
        pending
            .iter()
            .rposition(|change| change.fingerprint == Some(fingerprint))
            .map(|last| last + 1)
    };
    let of_pending = first_undone
        .and_then(|position| pending.get(position))
        .map(|change| change.commit);
    let of_applied = record
        .undo
        .iter()
        .rfind(|undo| undo.before == fingerprint)
        .map(|undo| undo.since);
    of_pending.into_iter().chain(of_applied).min()
}

/// An edit also reaches the units that consume the outputs of the unit that it changes.
fn add_edits_from_upstream<'a>(fleet: &'a Fleet, lists: &mut HashMap<&'a UnitId, EditList>) {
    let graph = fleet.graph();
    if lists.keys().all(|id| graph.dependents(id).next().is_none()) {
        return;
    }
    let downstream = graph.downstream(lists.keys().copied(), Along::ConsumedOutputs);
    lists.extend(
        downstream
            .into_iter()
            .map(|(unit, _)| (&unit.id, EditList::new())),
    );
    for unit in graph.sorted(lists.keys().copied()) {
        let Some(mut list) = lists.remove(&unit.id) else {
            continue;
        };
        for need in unit.needs.iter().filter(|need| !need.used.is_nothing()) {
            for (edit, _) in lists.get(&need.unit).into_iter().flatten() {
                let is_about_the_state =
                    edit.subject == Subject::Presence || edit.subject.is_a_migration();
                if !is_about_the_state
                    && list.iter().all(|(known, _)| known.subject != edit.subject)
                {
                    list.push((edit.clone(), false));
                }
            }
        }
        lists.insert(&unit.id, list);
    }
}

impl ChangesByCommit {
    fn add(
        &mut self,
        commit: CommitNumber,
        list: EditList,
        id: &UnitId,
        fingerprint: Option<Digest>,
        is_direct: bool,
    ) {
        self.0
            .entry(commit)
            .or_default()
            .entry(list)
            .or_default()
            .push((id.clone(), fingerprint, is_direct));
    }

    /// A unit is added with values that no edit names. When `edits` replace one while the unit's addition is still
    /// under way, that value becomes an edit of the commit that added the unit, so that it too has to be proven.
    fn add_first_values(
        &mut self,
        ledger: &Ledger,
        last_id: &UnitId,
        id: &UnitId,
        edits: &[ValueChange],
    ) {
        let changes = ledger
            .get(last_id)
            .map_or(&[][..], |record| &record.changes);
        let adds_the_unit = |change: &&UnitChange| {
            ledger.edits_of(change).any(|(_, edit)| {
                edit.subject == Subject::Presence && edit.value.hash == ShortHash::PRESENT
            })
        };
        let Some(added) = changes.iter().rfind(adds_the_unit) else {
            return;
        };
        let known: BTreeSet<&Subject> = changes
            .iter()
            .flat_map(|change| ledger.edits_of(change))
            .map(|(_, edit)| &edit.subject)
            .collect();
        let mut first_values = EditList::new();
        for edit in edits.iter().filter(|edit| !known.contains(&edit.subject)) {
            if edit.before.hash != ShortHash::ABSENT && !edit.subject.is_a_migration() {
                let before = ShortHash::ABSENT.into();
                first_values.push((
                    ValueChange {
                        subject: edit.subject.clone(),
                        before,
                        after: edit.before.clone(),
                    },
                    true,
                ));
            }
        }
        if !first_values.is_empty() {
            let list = [stored_list(ledger, added), first_values].concat();
            let fingerprint = if id == last_id {
                added.fingerprint
            } else {
                None
            };
            self.add(added.commit, list, id, fingerprint, true);
        }
    }

    fn into_events(self) -> impl Iterator<Item = Event> {
        self.0.into_iter().map(|(commit, groups)| {
            Event::UnitsChanged(
                commit,
                groups
                    .into_iter()
                    .map(|(edits, units)| NewChanges { edits, units })
                    .collect(),
            )
        })
    }
}

fn stored_list(ledger: &Ledger, change: &UnitChange) -> EditList {
    let edits = ledger.edits_of(change).map(|(unit_edit, edit)| {
        let before = unit_edit.before.clone();
        (
            ValueChange {
                subject: edit.subject.clone(),
                before,
                after: edit.value.clone(),
            },
            unit_edit.is_direct,
        )
    });
    edits.collect()
}

/// By root, the edits that its units are getting, and the waves in which it has units.
struct EditsUnderWay<'a>(HashMap<&'a RepoPath, EditsOfRoot<'a>>);

#[derive(Default)]
struct EditsOfRoot<'a> {
    /// Each with the units that it reaches.
    edits: BTreeMap<(CommitNumber, &'a Subject, ShortHash), UnitsByWave>,
    waves: UnitsByWave,
}

type UnitsByWave = BTreeMap<Option<usize>, usize>;

impl<'a> EditsUnderWay<'a> {
    fn of(fleet: &'a Fleet, ledger: &'a Ledger) -> Self {
        let mut roots: HashMap<&RepoPath, EditsOfRoot<'_>> = HashMap::new();
        for unit in fleet.units.values() {
            let Some(record) = ledger
                .get(&unit.id)
                .filter(|record| record.wanted().is_some())
            else {
                continue;
            };
            let of_root = roots.entry(&unit.root).or_default();
            *of_root.waves.entry(unit.wave).or_default() += 1;
            for change in &record.changes {
                for (unit_edit, edit) in ledger.edits_of(change) {
                    if unit_edit.is_direct && edit.subject != Subject::Presence {
                        let key = (change.commit, &edit.subject, edit.value.hash);
                        *of_root
                            .edits
                            .entry(key)
                            .or_default()
                            .entry(unit.wave)
                            .or_default() += 1;
                    }
                }
            }
        }
        Self(roots)
    }

    /// The edits whose values a new unit has, by commit. An edit that has left out the other units of the new unit's
    /// wave, or that is for one of them alone, has the same value only by chance.
    fn that_shape(&self, unit: &Unit, finder: &EditFinder<'_>) -> BTreeMap<CommitNumber, EditList> {
        let mut inherited: BTreeMap<CommitNumber, EditList> = BTreeMap::new();
        let Some(of_root) = self.0.get(&unit.root) else {
            return inherited;
        };
        let mut taken = BTreeSet::new();
        for ((commit, subject, hash), waves) in of_root.edits.iter().rev() {
            let is_meant_for_it = of_root.waves.get(&unit.wave).is_none_or(|in_the_wave| {
                waves.contains_key(&unit.wave)
                    && (*in_the_wave == 1 || waves.values().sum::<usize>() > 1)
            });
            if is_meant_for_it
                && let Some(after) = finder
                    .value_of(unit, subject)
                    .filter(|value| value.hash == *hash)
                && after.hash != ShortHash::ABSENT
                && taken.insert(*subject)
            {
                let edit = ValueChange {
                    subject: Subject::clone(subject),
                    before: ShortHash::ABSENT.into(),
                    after,
                };
                inherited.entry(*commit).or_default().push((edit, true));
            }
        }
        inherited
    }
}

#[cfg(test)]
mod tests;
