//! What was done on the last copy of the ledger while origin was out of reach, and how origin's ledger learns of it.

use super::{
    ledger::{Attempt, Ledger, LedgerEvent, Record},
    result::Event,
};
use crate::model::{
    id::{CommitId, CommitNumber},
    time::Moment,
};

pub struct Unsent {
    /// The copy as it was taken from origin.
    pub seen: Ledger,
    /// The copy as it is now.
    pub written: Ledger,
}

impl Unsent {
    /// `main` is where origin has the main branch now.
    ///
    /// If origin's ledger has not moved on, and nothing was applied but main, the copy takes its place. Otherwise the two
    /// cannot be told in one order. Each unit that was touched then counts as changed by hand: it is due, and no older
    /// review undoes what was done to it.
    pub fn record_in(&self, ledger: &mut Ledger, main: Option<&CommitId>, now: Moment) {
        let head = |ledger: &Ledger| ledger.head().and_then(|head| head.commit.clone());
        let is_of_main = head(&self.written) == head(&self.seen) || head(&self.written).as_ref() == main;
        if *ledger == self.seen && is_of_main {
            ledger.clone_from(&self.written);
            return;
        }
        let attempt = Attempt { assignment: ledger.next_assignment(), sequence: CommitNumber::NONE };
        let blank = Record::default();
        let destroyed = self.seen.units.keys().filter(|id| !self.written.units.contains_key(id));
        for id in self.written.units.keys().chain(destroyed) {
            let [old, new] = [&self.seen, &self.written].map(|copy| copy.get(id).unwrap_or(&blank));
            if (old.fingerprint(), &old.unfinished, &old.state) == (new.fingerprint(), &new.unfinished, &new.state) {
                continue;
            }
            let commit = new.last_commit().or(old.last_commit());
            for event in [Event::ExecStarted(commit), Event::ChangedByExec, Event::StateSeen(&new.state)] {
                ledger.record(LedgerEvent::Unit(id, event, attempt), now);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{digest::Digest, id::UnitId},
        rollout::{applied::Applied, ledger::SeenCommit},
    };

    /// Its head is `commit`. The unit `a` is applied with this code, and `b` always with the same.
    fn ledger(commit: &str, code: &str) -> Ledger {
        let record = |code: &str| Record {
            applied: Some(Applied { fingerprint: Digest::of(code), ..Applied::default() }),
            ..Record::default()
        };
        Ledger {
            units: [(UnitId::new("a"), record(code)), (UnitId::new("b"), record("b"))].into(),
            commits: vec![SeenCommit { commit: Some(CommitId::new(commit)), ..SeenCommit::default() }],
            ..Ledger::default()
        }
    }

    /// After the copy has gone from commit `one` to `two`: whether it has replaced `origin`, and the units changed by hand.
    fn sent(mut origin: Ledger, main: &str) -> (bool, Vec<String>) {
        let unsent = Unsent { seen: ledger("one", "old"), written: ledger("two", "new") };
        unsent.record_in(&mut origin, Some(&CommitId::new(main)), Moment(0));
        let by_hand = origin.units.iter().filter(|(_, record)| record.is_changed_by_hand());
        (origin == unsent.written, by_hand.map(|(id, _)| id.to_string()).collect())
    }

    #[test]
    fn an_apply_of_main_is_taken_as_it_is_if_nothing_else_has_happened() {
        assert_eq!(sent(ledger("one", "old"), "two"), (true, vec![]));
    }

    #[test]
    fn a_commit_that_main_lacks_counts_as_a_change_by_hand() {
        assert_eq!(sent(ledger("one", "old"), "one"), (false, vec!["a".to_owned()]));
    }

    #[test]
    fn what_a_run_has_recorded_meanwhile_is_kept() {
        assert_eq!(sent(ledger("three", "newer"), "two"), (false, vec!["a".to_owned()]));
    }
}
