//! The commits that are being rolled out, each with its edits and what the waves have shown of them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use indexmap::IndexMap;

use super::{LedgerContents, UnitChange};
use crate::{
    model::{
        change_name::ChangeName,
        digest::Digest,
        edit::{EditName, EditValue, ShortHash, Subject, ValueChange},
        id::{CommitId, CommitNumber, PullNumber, ReservationId, UnitId},
        time::Moment,
    },
    repo::fleet::Fleet,
    rollout::ledger::{Abort, MergedChange},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SeenCommit {
    pub number: CommitNumber,
    /// `None` in a folder that has no commits.
    pub commit: Option<CommitId>,
    /// The entry stands for a working tree with changes on top of `commit`.
    pub is_uncommitted: bool,
    /// The branch has been reset or switched since, so the commit is no ancestor of the head.
    pub is_abandoned: bool,
    /// The commits before this one that could not be loaded, or that were too many. Their edits count as its own.
    pub skipped: Vec<CommitId>,
    pub seen_at: Moment,
    /// That of its pull request, or else its own.
    pub title: String,
    /// The pull request that its message names. Actions learns the true one from GitHub.
    pub named_pull: Option<PullNumber>,
    pub abort: Option<Abort>,
    /// The number of the `resume` that ended its last abort.
    pub resumed_in: ReservationId,
    /// The digest of the commit's fleetrun.yaml.
    pub config: Option<Digest>,
    /// In Actions, the login that merged or pushed the commit.
    pub pushed_by: Option<String>,
    /// If the commit takes units back to a fingerprint that they had, the oldest commit that it reverts.
    pub reverts_since: Option<CommitNumber>,
    pub edits: Vec<Edit>,
    /// Thousands of units may get the same edits, so a unit's record names one of these lists.
    pub edit_lists: Vec<Vec<UnitEdit>>,
}

/// All units to which one commit gives the same value share one edit.
#[derive(Clone, Debug, PartialEq)]
pub struct Edit {
    pub subject: Subject,
    pub value: EditValue,
    /// By the wave's name. A verdict outlasts the records of the units that earned it.
    pub verdicts: BTreeMap<String, Verdict>,
    /// The waves that had proven it before they gave their present verdict.
    pub proven_before: BTreeSet<String>,
}

/// What a wave has shown of an edit, with a unit that shows it.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Proven,
    Unhealthy,
    Failed(UnitId),
    TakenBack(UnitId),
    Replaced(UnitId),
}

/// An edit as one unit gets it.
#[derive(Clone, Debug, PartialEq)]
pub struct UnitEdit {
    /// A position in the commit's `edits`.
    pub edit: usize,
    pub before: EditValue,
    /// False if the edit is to a unit that this one needs, and can reach it only through outputs.
    pub is_direct: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EditRef {
    pub commit: CommitNumber,
    /// A position in that commit's `edits`.
    pub position: usize,
}

/// The units to which a commit does the same.
#[derive(Clone, Default)]
pub struct NewChanges {
    /// Each with whether it is direct.
    pub edits: Vec<(ValueChange, bool)>,
    /// Each with its fingerprint at that commit, and whether the commit changes the unit itself.
    pub units: Vec<(UnitId, Option<Digest>, bool)>,
}

impl SeenCommit {
    /// The commit's id, and the ids of the commits that it stands for.
    pub fn ids(&self) -> impl Iterator<Item = &CommitId> {
        self.skipped.iter().chain(&self.commit)
    }

    /// The commit to load, for a unit that is to stop here and not at the head.
    pub fn loadable(&self) -> Option<&CommitId> {
        if self.is_uncommitted || self.is_abandoned {
            None
        } else {
            self.commit.as_ref()
        }
    }
}

impl LedgerContents {
    pub fn head(&self) -> Option<&SeenCommit> {
        self.commits.last()
    }

    pub fn head_number(&self) -> CommitNumber {
        self.head().map_or(CommitNumber::NONE, |head| head.number)
    }

    /// Whether `fleet` is of the commit that is the head.
    pub fn is_at(&self, fleet: &Fleet) -> bool {
        self.head()
            .is_some_and(|head| head.commit == fleet.tree.commit)
    }

    pub fn position(&self, number: CommitNumber) -> Option<usize> {
        self.commits
            .binary_search_by_key(&number, |seen| seen.number)
            .ok()
    }

    pub fn commit(&self, number: CommitNumber) -> Option<&SeenCommit> {
        self.position(number)
            .map(|position| &self.commits[position])
    }

    pub fn commit_id(&self, number: CommitNumber) -> Option<CommitId> {
        self.commit(number)?.commit.clone()
    }

    /// The commit by which people know the edits of `number`. Working trees get committed, and commits amended.
    pub fn known_as(&self, number: CommitNumber) -> Option<&SeenCommit> {
        self.commits[self.position(number)?..]
            .iter()
            .find(|seen| seen.loadable().is_some())
            .or(self.head())
    }

    /// The pull request behind a commit that is still being rolled out.
    pub fn pull_of(&self, commit: &CommitId) -> Option<PullNumber> {
        self.merges
            .get(commit)
            .map(|merge| merge.number)
            .or_else(|| *self.unreviewed.get(commit)?)
    }

    /// The change that brought the edits of `number`.
    pub fn change_name(&self, number: CommitNumber) -> ChangeName {
        let Some(seen) = self.known_as(number).filter(|seen| !seen.is_uncommitted) else {
            return ChangeName {
                title: "edits that are not committed".into(),
                ..ChangeName::default()
            };
        };
        let pull = seen.commit.as_ref().and_then(|commit| self.pull_of(commit));
        ChangeName {
            commit: seen.commit.clone(),
            pull: pull.or(seen.named_pull),
            title: seen.title.clone(),
        }
    }

    /// The whole change that `number` belongs to. A pull request that is merged by rebase has several commits.
    pub fn change_with(&self, number: CommitNumber) -> MergedChange {
        let wanted = self.change_name(number);
        let mut change = MergedChange {
            name: wanted.clone(),
            commits: BTreeSet::new(),
        };
        for seen in &self.commits {
            let name = self.change_name(seen.number);
            if name.commit == wanted.commit || name.pull.is_some() && name.pull == wanted.pull {
                change.commits.insert(seen.number);
                change.name = name;
            }
        }
        change
    }

    pub fn abort_of(&self, number: CommitNumber) -> Option<&Abort> {
        self.commit(number)?.abort.as_ref()
    }

    /// The pull requests that some unit has yet to get, each with its commits, oldest first.
    pub fn pulls_under_way(&self) -> IndexMap<PullNumber, BTreeSet<CommitNumber>> {
        let mut pulls = IndexMap::<_, BTreeSet<_>>::new();
        for seen in &self.commits {
            for pull in seen.ids().filter_map(|id| self.pull_of(id)) {
                pulls.entry(pull).or_default().insert(seen.number);
            }
        }
        pulls
    }

    /// The edits that `change` brings its unit. A damaged ledger may name some that it lacks, and those are left out.
    pub fn edits_of(
        &self,
        change: &UnitChange,
    ) -> impl Iterator<Item = (&UnitEdit, &Edit)> + use<'_> {
        let seen = self.commit(change.commit);
        let list = seen.and_then(|seen| seen.edit_lists.get(change.edit_list));
        list.into_iter()
            .flatten()
            .filter_map(move |unit_edit| Some((unit_edit, seen?.edits.get(unit_edit.edit)?)))
    }

    pub fn name_of(&self, number: CommitNumber, edit: &Edit) -> EditName {
        let seen = self.known_as(number).filter(|seen| !seen.is_uncommitted);
        let commit = seen.and_then(|seen| seen.commit.clone());
        EditName {
            subject: edit.subject.clone(),
            value: edit.value.shown.clone(),
            is_a_removal: matches!(edit.value.hash, ShortHash::ABSENT | ShortHash::OBSOLETE),
            pull: self.change_name(number).pull,
            commit,
        }
    }

    pub(super) fn push_commit(&mut self, seen: &SeenCommit, follows_head: bool) {
        for earlier in &mut self.commits {
            earlier.is_abandoned |= !follows_head;
        }
        self.commits.push(seen.clone());
    }

    pub(super) fn note_changes(&mut self, number: CommitNumber, changes: &[NewChanges]) {
        let Some(position) = self.position(number) else {
            return;
        };
        let seen = &mut self.commits[position];
        let known = seen
            .edits
            .iter()
            .map(|edit| (edit.subject.clone(), edit.value.hash));
        let mut positions: HashMap<(Subject, ShortHash), usize> = known.zip(0..).collect();
        for NewChanges { edits, units } in changes {
            let mut list = Vec::new();
            for (
                ValueChange {
                    subject,
                    before,
                    after,
                },
                is_direct,
            ) in edits
            {
                let edit = *positions
                    .entry((subject.clone(), after.hash))
                    .or_insert(seen.edits.len());
                if edit == seen.edits.len() {
                    seen.edits.push(Edit {
                        subject: subject.clone(),
                        value: after.clone(),
                        verdicts: BTreeMap::new(),
                        proven_before: BTreeSet::new(),
                    });
                }
                list.push(UnitEdit {
                    edit,
                    before: before.clone(),
                    is_direct: *is_direct,
                });
            }
            let edit_list = seen.edit_lists.len();
            seen.edit_lists.push(list);
            for (id, fingerprint, is_direct) in units {
                let change = UnitChange {
                    commit: number,
                    fingerprint: *fingerprint,
                    is_direct: *is_direct,
                    edit_list,
                    pick: None,
                };
                self.units.entry(id.clone()).or_default().set_change(change);
            }
        }
    }

    pub(super) fn note_verdict(&mut self, edit: EditRef, wave: &str, verdict: &Verdict) {
        if let Some(position) = self.position(edit.commit)
            && let Some(edit) = self.commits[position].edits.get_mut(edit.position)
        {
            let old = edit.verdicts.insert(wave.to_owned(), verdict.clone());
            if old == Some(Verdict::Proven) {
                edit.proven_before.insert(wave.to_owned());
            }
        }
    }
}
