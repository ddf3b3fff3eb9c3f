//! Keeps the ledger to what is still being rolled out.

use std::collections::BTreeSet;

use super::{Done, Ledger, Record, due};
use crate::{
    model::{
        id::{CommitNumber, UnitId},
        time::Moment,
    },
    repo::{
        affected::{SelectedAs, Selection},
        config::Wave,
        fleet::{Fleet, unit::Unit},
    },
};

impl Ledger {
    pub(super) fn prune(&mut self, head: &Fleet, requested: &Selection, now: Moment) {
        let due = due::units(head, self, |_| true);
        let (mut active, mut frozen) = (BTreeSet::new(), BTreeSet::new());
        let new_inputs = head.units.values().filter(|unit| due::changed_upstream(unit, self).is_some());
        let new_inputs: BTreeSet<&UnitId> = new_inputs.map(|unit| &unit.id).collect();
        for (id, record) in &mut self.units {
            let (change, is_requested) = (due.get(id).map(|selected| selected.change), requested.contains_key(id));
            if change.is_none() {
                record.settle();
                record.failure.take_if(|_| !is_requested);
            }
            match change {
                None | Some(SelectedAs::Downstream) if is_requested => {}
                None | Some(SelectedAs::Downstream) => {
                    record.changes.retain(|own| own.sequence != CommitNumber::NONE || own.done.is_some());
                }
                Some(_) if new_inputs.contains(id) && record.pending().next().is_some() => {}
                Some(_) => record.ensure_pending(),
            }
            let is_set_aside =
                |unit: &Unit| unit.is_excluded() || unit.config.is_manual || head.freeze(unit, now).is_some();
            let commits = if head.units.get(id).is_some_and(is_set_aside) { &mut frozen } else { &mut active };
            let changes = record.pending().filter(|own| own.is_direct || new_inputs.contains(id));
            commits.extend(changes.map(|change| change.sequence));
        }
        self.drop_finished_commits(head, active, &frozen, now);
    }

    /// A frozen unit may wait for a year. Meanwhile, the other units keep only what its next apply will ask about.
    fn drop_finished_commits(
        &mut self,
        head: &Fleet,
        mut active: BTreeSet<CommitNumber>,
        frozen: &BTreeSet<CommitNumber>,
        now: Moment,
    ) {
        let oldest_active = active.range(CommitNumber(1)..).next().copied().unwrap_or(self.head_sequence());
        active.extend(frozen.last());
        for seen in &self.commits {
            active
                .extend(seen.undone_by.filter(|_| active.contains(&seen.sequence) || frozen.contains(&seen.sequence)));
        }
        let longest_bake = head.config.waves.iter().map(|wave| wave.bake).max().unwrap_or_default();
        let (mut pending, mut named) = (BTreeSet::new(), BTreeSet::new());
        for (id, record) in &mut self.units {
            let wave = head.units.get(id).and_then(|unit| head.config.wave(unit.wave));
            let check = wave.and_then(|wave| self.health.get(&wave.name)).filter(|check| check.has_passed);
            let is_on_trial = |done: Done| {
                let is_checked = |wave: &Wave| check.is_some_and(|check| check.at > done.at.plus(wave.bake));
                let lacks_a_check = |wave: &Wave| wave.health.is_some() && !wave.bake.is_zero() && !is_checked(wave);
                wave.is_some_and(|wave| now <= done.at.plus(wave.soak) || lacks_a_check(wave))
            };
            record.changes.retain(|change| {
                let Some(done) = change.done else { return true };
                // A cluster that is added while a change bakes has to wait for that too.
                let is_baking = !longest_bake.is_zero()
                    && change.sequence != CommitNumber::NONE
                    && now <= done.at.plus(longest_bake);
                let will_be_asked = frozen.contains(&change.sequence) && (change.is_withdrawn() || is_on_trial(done));
                active.contains(&change.sequence) || will_be_asked || is_baking
            });
            pending.extend(record.pending().map(|change| change.sequence));
            named.extend(record.changes.iter().map(|change| change.sequence));
        }
        self.units.retain(|_, record| !record.is_unused());
        self.approvals.retain(|_, approval| {
            approval.commits.retain(|sequence| pending.contains(sequence));
            !approval.commits.is_empty()
        });
        self.commits.retain(|seen| seen.sequence >= oldest_active || named.contains(&seen.sequence));
        let mut reviewed = BTreeSet::new();
        for seen in &mut self.commits {
            match pending.contains(&seen.sequence) {
                true => reviewed.extend(seen.ids().cloned()),
                false => (seen.replaced, seen.added, seen.skipped) = Default::default(),
            }
        }
        self.merges.retain(|commit, _| reviewed.contains(commit));
        self.unreviewed.retain(|commit, _| reviewed.contains(commit));
    }
}

impl Record {
    /// The unit is current, so it has had all that its pending commits ask for since its last apply.
    fn settle(&mut self) {
        let done = Done { at: self.applied.as_ref().map_or(Moment(0), |applied| applied.at), had_changes: false };
        for change in self.changes.iter_mut().filter(|own| own.done.is_none() && own.sequence != CommitNumber::NONE) {
            change.done = Some(done);
            change.has_failed &= change.is_undone || change.is_overridden;
        }
    }
}
