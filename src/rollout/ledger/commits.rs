//! Notes what each new commit changes, so that no later step has to load it again.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
};

use indexmap::IndexMap;
use itertools::Itertools;

use super::{Ledger, Record, UnitChange};
use crate::{
    model::{
        digest::Digest,
        id::{CommitId, CommitNumber, PullNumber, UnitId},
        time::Moment,
    },
    repo::{
        affected::{
            Selected, SelectedAs, Selection, add_downstream,
            edits::{Edits, Fact},
        },
        fleet::{Fleet, unit::Unit, wave_places::WavePlaces},
    },
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SeenCommit {
    pub sequence: CommitNumber,
    /// `None` in a folder that has no commits.
    pub commit: Option<CommitId>,
    /// It stands for a working tree with edits on top of `commit`.
    pub has_edits: bool,
    /// The branch has been reset or switched since, so it is no ancestor of the head.
    pub is_abandoned: bool,
    /// The commits before it that could not be loaded, or that were too many. Their changes count as its own.
    pub skipped: Vec<CommitId>,
    pub seen_at: Moment,
    /// Of the text of its fleetrun.yaml.
    pub config: Option<Digest>,
    /// In Actions, the login that merged or pushed it.
    pub pushed_by: Option<String>,
    /// What it took away. A later commit that brings any of this back undoes it.
    pub replaced: BTreeSet<Fact>,
    /// What it put in place. A later commit that takes any of this away overrides it.
    pub added: BTreeSet<Fact>,
    /// The newest commit that undoes it, wholly or in part, or that brings it back.
    pub undone_by: Option<CommitNumber>,
    /// If it takes units back to a fingerprint that they had, the oldest commit that it reverts.
    pub reverts_since: Option<CommitNumber>,
}

pub struct NewCommit<'a> {
    pub commit: Option<CommitId>,
    pub has_edits: bool,
    /// Whether the ledger's head is among its first parents.
    pub follows_head: bool,
    pub skipped: Vec<CommitId>,
    pub fleet: &'a Fleet,
    /// `None` if the commit before it could not be loaded. It may then undo anything.
    pub edits: Option<Edits>,
}

impl SeenCommit {
    /// Its own id, and those of the commits that it stands for.
    pub fn ids(&self) -> impl Iterator<Item = &CommitId> {
        self.skipped.iter().chain(&self.commit)
    }

    /// The commit to load, for a unit that is to stop here and not at the head.
    pub fn loadable(&self) -> Option<&CommitId> {
        self.commit.as_ref().filter(|_| !self.has_edits && !self.is_abandoned)
    }
}

impl Ledger {
    pub fn head(&self) -> Option<&SeenCommit> {
        self.commits.last()
    }

    pub fn head_sequence(&self) -> CommitNumber {
        self.head().map_or(CommitNumber::NONE, |head| head.sequence)
    }

    /// Whether `fleet` is of the commit that is the head.
    pub fn is_at(&self, fleet: &Fleet) -> bool {
        self.head().is_some_and(|head| head.commit == fleet.tree.commit)
    }

    pub fn position(&self, sequence: CommitNumber) -> Option<usize> {
        self.commits.binary_search_by_key(&sequence, |seen| seen.sequence).ok()
    }

    pub fn commit(&self, sequence: CommitNumber) -> Option<&SeenCommit> {
        self.position(sequence).map(|position| &self.commits[position])
    }

    /// The commit by which people know the changes of `sequence`. Edits get committed, and commits amended.
    pub fn known_as(&self, sequence: CommitNumber) -> Option<&SeenCommit> {
        self.commits[self.position(sequence)?..].iter().find(|seen| seen.loadable().is_some()).or(self.head())
    }

    /// The pull request behind a commit that is still being rolled out.
    pub fn pull_of(&self, commit: &CommitId) -> Option<PullNumber> {
        self.merges.get(commit).map(|merge| merge.number).or_else(|| *self.unreviewed.get(commit)?)
    }

    /// The pull requests that some unit has yet to get, each with its commits, oldest first.
    pub fn pulls_under_way(&self) -> IndexMap<PullNumber, BTreeSet<CommitNumber>> {
        let mut pulls = IndexMap::<_, BTreeSet<_>>::new();
        for seen in &self.commits {
            seen.ids()
                .filter_map(|id| self.pull_of(id))
                .for_each(|pull| pulls.entry(pull).or_default().extend([seen.sequence]));
        }
        pulls
    }

    /// Whether any unit of `fleet` is otherwise than at the ledger's head.
    pub fn differs_from(&self, fleet: &Fleet) -> bool {
        fleet.units.values().any(|unit| self.get(&unit.id).and_then(Record::wanted) != Some(unit.fingerprint))
    }

    pub(super) fn note_commit(&mut self, new: &NewCommit<'_>, now: Moment) {
        let changed = self.changed_units(new.fleet);
        let overridden = new.edits.as_ref().map(|edits| self.overridden_by(edits)).unwrap_or_default();
        let is_first = self.commits.is_empty();
        let is_same_commit = self.head().is_some_and(|head| head.commit == new.commit);
        // With the same files a unit differs only if it was forgotten, or if another config file is used.
        let has_same_files = !new.has_edits && self.head().is_some_and(|head| !head.has_edits);
        if !(is_same_commit && (has_same_files || new.has_edits && changed.is_empty())) {
            self.push_commit(new, now);
        }
        let (sequence, inherited) = (self.head_sequence(), self.changes_in_new_units(new.fleet, &changed));
        let (mut undone, mut reverted) = (BTreeSet::new(), BTreeSet::new());
        for (id, selected) in &changed {
            let (unit, record) = (new.fleet.units.get(id), self.units.entry(id.clone()).or_default());
            let (fingerprint, is_direct) =
                (unit.map(|unit| unit.fingerprint), selected.change != SelectedAs::Downstream);
            let carried = inherited.get(id).filter(|_| record.changes.is_empty());
            record.changes.extend(carried.into_iter().flatten().cloned());
            let mut change = UnitChange { sequence, fingerprint, is_direct, ..UnitChange::default() };
            // An earlier release did not keep which commit a unit had failed on.
            change.has_failed = is_first && record.has_tried();
            if is_direct {
                undone.extend(record.note_overrides(&overridden, fingerprint));
            }
            let own = record.add_change(change);
            let earlier_apply = record.undo.iter().rfind(|undo| is_direct && Some(undo.before) == fingerprint);
            reverted.extend(own.first().copied().into_iter().chain(earlier_apply.map(|undo| undo.since)));
            undone.extend(own);
            if unit.is_some() {
                record.last_wave = None;
                record.last_freeze = None;
            }
        }
        self.note_config(new.fleet, now);
        for seen in &mut self.commits {
            if seen.sequence == sequence {
                seen.reverts_since = reverted.first().copied().or(seen.reverts_since);
            } else if undone.contains(&seen.sequence) {
                seen.undone_by = Some(sequence);
            }
        }
    }

    /// Whether fleetrun.yaml may differ between the head and `fleet`.
    pub fn has_another_config_than(&self, fleet: &Fleet) -> bool {
        self.head().is_some_and(|head| head.config != Some(Digest::of(&fleet.config.at.source.text)))
    }

    /// A unit that has its guards back needs no consent.
    fn note_config(&mut self, fleet: &Fleet, now: Moment) {
        if let Some(head) = self.commits.last_mut() {
            head.config = Some(Digest::of(&fleet.config.at.source.text));
        }
        let places = LazyCell::new(|| WavePlaces::of(fleet));
        for (id, record) in self.units.iter_mut().filter(|(_, record)| record.left_place.is_some()) {
            if let Some(position) = fleet.units.get(id).and_then(|unit| unit.wave) {
                record.left_place.take_if(|place| !places.is_weaker(position, place, now));
            }
        }
    }

    /// The commits that `edits` override, each with whether they revert it.
    fn overridden_by(&self, edits: &Edits) -> BTreeMap<CommitNumber, bool> {
        let of_one = |seen: &SeenCommit| {
            let is_reverted = !edits.after.is_disjoint(&seen.replaced);
            (is_reverted || !edits.before.is_disjoint(&seen.added)).then_some((seen.sequence, is_reverted))
        };
        self.commits.iter().filter_map(of_one).collect()
    }

    fn push_commit(&mut self, new: &NewCommit<'_>, now: Moment) {
        let sequence = self.head_sequence().next();
        for earlier in &mut self.commits {
            earlier.is_abandoned |= !new.follows_head;
            if new.edits.as_ref().is_none_or(|edits| !edits.after.is_disjoint(&earlier.replaced)) {
                earlier.undone_by = Some(sequence);
            }
        }
        self.commits.push(SeenCommit {
            sequence,
            commit: new.commit.clone(),
            has_edits: new.has_edits,
            skipped: new.skipped.clone(),
            seen_at: now,
            replaced: new.edits.as_ref().map(|edits| edits.before.clone()).unwrap_or_default(),
            added: new.edits.as_ref().map(|edits| edits.after.clone()).unwrap_or_default(),
            ..SeenCommit::default()
        });
    }

    /// The units that `fleet` has otherwise than the ledger's head, and those downstream of them.
    fn changed_units(&self, fleet: &Fleet) -> Selection {
        let selected = |change| Selected { change, reasons: Vec::new() };
        let difference = |unit: &Unit| match self.get(&unit.id).and_then(Record::wanted) {
            None => Some((unit.id.clone(), selected(SelectedAs::Added))),
            Some(wanted) => (wanted != unit.fingerprint).then(|| (unit.id.clone(), selected(SelectedAs::Changed))),
        };
        let mut changed: Selection = fleet.units.values().filter_map(difference).collect();
        add_downstream(fleet, &mut changed);
        let removed = self.units.iter().filter(|(id, record)| record.wanted().is_some() && fleet.has_removed(id));
        changed.extend(removed.map(|(id, _)| (id.clone(), selected(SelectedAs::Removed))));
        changed
    }

    /// A new cluster is built from all earlier commits, and nothing says which of them shape it. It is taken to carry
    /// each commit that changed most of the units with the same root, in its wave and before. A unit that is
    /// moved carries what it had yet to get, so that a rename is no way round a bake or a failure.
    fn changes_in_new_units(&self, fleet: &Fleet, changed: &Selection) -> BTreeMap<UnitId, Vec<UnitChange>> {
        let added = changed.iter().filter(|(_, selected)| selected.change == SelectedAs::Added);
        let added = added.filter_map(|(id, _)| fleet.units.get(id)).into_group_map_by(|unit| (&unit.root, unit.wave));
        if added.is_empty() {
            return BTreeMap::new();
        }
        let applied = fleet.units.values().filter(|unit| self.applied(&unit.id).is_some());
        let (by_root, mut inherited) = (applied.into_group_map_by(|unit| &unit.root), BTreeMap::new());
        for ((root, wave), units) in added {
            let alike = by_root.get(root).into_iter().flatten().filter(|other| other.wave <= wave);
            let alike = alike.filter_map(|other| self.get(&other.id)).collect_vec();
            let is_earlier_commit =
                |sequence: &CommitNumber| (CommitNumber(1)..self.head_sequence()).contains(sequence);
            let direct = alike
                .iter()
                .flat_map(|record| &record.changes)
                .filter(|own| own.is_direct && !own.is_undone && !own.is_overridden);
            let counts = direct.map(|change| change.sequence).filter(is_earlier_commit).counts();
            let most = counts.into_iter().filter(|(_, count)| 2 * count > alike.len()).map(|(sequence, _)| sequence);
            let most =
                most.sorted().map(|sequence| UnitChange { sequence, ..UnitChange::WITHOUT_COMMIT }).collect_vec();
            for unit in units {
                let old = fleet
                    .moves
                    .from(&unit.id)
                    .iter()
                    .filter_map(|old| self.get(old))
                    .find(|old| old.wanted().is_some());
                let pending =
                    old.map(|old| old.pending().filter(|own| own.is_direct && is_earlier_commit(&own.sequence)));
                // It did not have this id at those commits, so it cannot be applied from them.
                let pending =
                    pending.map(|all| all.map(|own| UnitChange { fingerprint: None, ..own.clone() }).collect());
                inherited.insert(unit.id.clone(), pending.unwrap_or_else(|| most.clone()));
            }
        }
        inherited
    }
}

impl Record {
    /// Its fingerprint at the ledger's head. `None` if it is not there.
    pub fn wanted(&self) -> Option<Digest> {
        let last = self.pending().next_back().filter(|change| change.sequence != CommitNumber::NONE);
        last.map_or(self.fingerprint(), |change| change.fingerprint)
    }

    fn has_tried(&self) -> bool {
        !self.unfinished.is_empty() || self.failure.as_ref().is_some_and(|failure| !failure.is_held)
    }

    /// A commit gives the unit `fingerprint`. Returns the withdrawn commits that this brings back.
    fn note_overrides(
        &mut self,
        overridden: &BTreeMap<CommitNumber, bool>,
        fingerprint: Option<Digest>,
    ) -> Vec<CommitNumber> {
        let mut brought_back = Vec::new();
        for change in self.changes.iter_mut().filter(|change| change.is_direct) {
            if change.is_overridden && fingerprint.is_some() && change.fingerprint == fingerprint {
                brought_back.extend(change.is_withdrawn().then_some(change.sequence));
                (change.is_overridden, change.is_reverted) = (false, false);
                change.is_undone &= change.done.is_none();
            } else {
                change.is_overridden |= fingerprint.is_none() || overridden.contains_key(&change.sequence);
                change.is_reverted |= overridden.get(&change.sequence) == Some(&true);
            }
        }
        brought_back
    }

    /// Returns the pending commits that `new` undoes for this unit.
    fn add_change(&mut self, mut new: UnitChange) -> Vec<CommitNumber> {
        if !new.is_direct && self.changes.iter().any(|own| own.sequence == new.sequence && own.done.is_none()) {
            return Vec::new();
        }
        self.changes
            .retain(|own| own.sequence != new.sequence && !(new.is_direct && own.sequence == CommitNumber::NONE));
        let is_open = |change: &UnitChange| change.done.is_none() && change.is_direct && !change.is_undone;
        let same = |change: &UnitChange| change.fingerprint == new.fingerprint && new.fingerprint.is_some();
        let first_undone = match self.fingerprint() == new.fingerprint {
            _ if !new.is_direct => None,
            true => self.changes.iter().position(is_open),
            false => self.changes.iter().rposition(|change| is_open(change) && same(change)).map(|last| last + 1),
        };
        let Some(first_undone) = first_undone else {
            // A change that is reverted and then merged again has still failed.
            new.has_failed |= new.is_direct && self.changes.iter().any(|change| change.has_failed && same(change));
            self.changes.push(new);
            return Vec::new();
        };
        self.changes.push(new);
        let was_begun = self.begun_at() >= self.changes[first_undone].sequence;
        let undo = |change: &mut UnitChange| {
            (change.is_undone, change.is_direct) = (true, was_begun);
            change.sequence
        };
        self.changes[first_undone..].iter_mut().filter(|change| is_open(change)).map(undo).collect()
    }
}
