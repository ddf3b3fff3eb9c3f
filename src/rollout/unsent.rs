//! What was done on the last copy of the ledger while origin was out of reach, and how origin's ledger learns of it.

use super::ledger::{Attempt, Event, Ledger, Record, UnitEvent};
use crate::model::id::{CommitId, CommitNumber};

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
    pub fn events(&self, ledger: &Ledger, main: Option<&CommitId>) -> Vec<Event> {
        let head = |ledger: &Ledger| ledger.head().and_then(|head| head.commit.clone());
        let is_of_main =
            head(&self.written) == head(&self.seen) || head(&self.written).as_ref() == main;
        if *ledger == self.seen && is_of_main {
            return vec![Event::CopyAdopted(Box::new(self.written.clone()))];
        }
        let attempt = Attempt {
            reservation: ledger.next_number(),
            commit: CommitNumber::NONE,
        };
        let blank = Record::default();
        let destroyed = self
            .seen
            .units
            .keys()
            .filter(|id| !self.written.units.contains_key(id));
        let mut events = Vec::new();
        for id in self.written.units.keys().chain(destroyed) {
            let old = self.seen.get(id).unwrap_or(&blank);
            let new = self.written.get(id).unwrap_or(&blank);
            if (old.fingerprint(), &old.unfinished, &old.state)
                == (new.fingerprint(), &new.unfinished, &new.state)
            {
                continue;
            }
            let commit = new.last_commit().or(old.last_commit()).cloned();
            for event in [
                UnitEvent::ExecStarted(commit),
                UnitEvent::ChangedByExec,
                UnitEvent::StateSeen(new.state.clone()),
            ] {
                events.push(Event::Unit(id.clone(), event, attempt));
            }
        }
        events
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{digest::Digest, id::UnitId, time::Moment},
        rollout::{
            applied::Applied,
            ledger::{LedgerContents, SeenCommit},
        },
    };

    /// Its head is `commit`. The unit `a` is applied with this code, and `b` always with the same.
    fn ledger(commit: &str, code: &str) -> Ledger {
        let record = |code: &str| Record {
            applied: Some(Applied {
                fingerprint: Digest::of(code),
                ..Applied::default()
            }),
            ..Record::default()
        };
        Ledger::from(LedgerContents {
            units: [
                (UnitId::new("a"), record(code)),
                (UnitId::new("b"), record("b")),
            ]
            .into(),
            commits: vec![SeenCommit {
                commit: Some(CommitId::new(commit)),
                ..SeenCommit::default()
            }],
            ..LedgerContents::default()
        })
    }

    /// After the copy has gone from commit `one` to `two`: whether it has replaced `origin`, and the units changed by hand.
    fn sent(mut origin: Ledger, main: &str) -> (bool, Vec<String>) {
        let unsent = Unsent {
            seen: ledger("one", "old"),
            written: ledger("two", "new"),
        };
        origin.record_all(
            &unsent.events(&origin, Some(&CommitId::new(main))),
            Moment(0),
        );
        let by_hand = origin
            .units
            .iter()
            .filter(|(_, record)| record.is_changed_by_hand());
        (
            origin == unsent.written,
            by_hand.map(|(id, _)| id.to_string()).collect(),
        )
    }

    #[test]
    fn an_apply_of_main_is_taken_as_it_is_if_nothing_else_has_happened() {
        assert_eq!(sent(ledger("one", "old"), "two"), (true, vec![]));
    }

    #[test]
    fn a_commit_that_main_lacks_counts_as_a_change_by_hand() {
        assert_eq!(
            sent(ledger("one", "old"), "one"),
            (false, vec!["a".to_owned()])
        );
    }

    #[test]
    fn what_a_run_has_recorded_meanwhile_is_kept() {
        assert_eq!(
            sent(ledger("three", "newer"), "two"),
            (false, vec!["a".to_owned()])
        );
    }
}
