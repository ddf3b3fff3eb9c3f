//! The ledger, which is saved and loaded again after each step.

use std::collections::BTreeMap;

use crate::{
    formats::{
        v2::ledger::{file_of_pull, write_merge},
        v3::ledger::{LedgerFiles, record_for_branch, write_rollout},
    },
    model::time::Moment,
    rollout::ledger::{Event, Ledger, LedgerContents},
};

/// As on the branch, only the records that have changed are written.
pub fn append(ledger: &mut Ledger, events: &[(Moment, Event)]) {
    let before = ledger.units.clone();
    for (at, event) in events {
        ledger.record(event, *at);
    }
    let changed = ledger
        .units
        .iter()
        .filter(|(id, record)| before.get(id) != Some(record));
    let records = changed.map(|(id, record)| {
        (
            id.clone(),
            id.to_string(),
            record_for_branch(record).unwrap().into_bytes(),
        )
    });
    let merges: BTreeMap<_, _> = ledger
        .merges
        .values()
        .map(|merge| (file_of_pull(merge.number), merge))
        .collect();
    let other = |name: &str| Ok(write_merge(merges[name])?.into_bytes());
    let rollout = write_rollout(ledger).unwrap();
    let files = LedgerFiles {
        version: 3,
        rollout: Some(rollout.as_bytes()),
        records: records.collect(),
        other: &other,
    };
    let mut loaded = LedgerContents::clone(&files.read().unwrap());
    for (id, record) in &ledger.units {
        loaded
            .units
            .entry(id.clone())
            .or_insert_with(|| record.clone());
    }
    *ledger = loaded.into();
}
