use std::fs;

use serde_json::{Value as Json, json};

use super::{
    v1::review,
    v3::ledger::{LedgerFiles, record_for_branch},
};
use crate::model::id::{CommitId, PullNumber, UnitId};

const COMMIT: &str = "0000000000000000000000000000000000000001";

fn fixture(name: &str) -> Vec<u8> {
    fs::read(format!(
        "{}/tests/fixtures/stored/{name}.json",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

/// A review after it has been read into the logic's types and written again, and the fixture itself.
fn rewritten(name: &str) -> (Json, Json) {
    let bytes = &fixture(name);
    let commit = &CommitId::new(COMMIT);
    let written = review::write(
        commit,
        None,
        &review::read(bytes, commit, PullNumber(1)).unwrap(),
    );
    (
        serde_json::from_slice(&written.unwrap()).unwrap(),
        serde_json::from_slice(bytes).unwrap(),
    )
}

/// A later release may add to a format, and must lose nothing of it.
fn holds(whole: &Json, part: &Json) -> bool {
    match (whole, part) {
        (_, Json::Object(fields)) => fields
            .iter()
            .all(|(name, value)| whole.get(name).is_some_and(|kept| holds(kept, value))),
        (Json::Array(kept), Json::Array(items)) => {
            kept.len() == items.len()
                && kept.iter().zip(items).all(|(kept, item)| holds(kept, item))
        }
        _ => whole == part,
    }
}

#[test]
fn a_review_that_a_release_stored_opens_whole() {
    let (written, stored) = rewritten("review-1");
    assert!(holds(&written, &stored));
}

#[test]
fn every_field_of_a_review_is_written_as_it_was_read() {
    let (written, stored) = rewritten("review-1-every-field");
    assert_eq!(written, stored);
}

#[test]
fn a_record_of_version_1_keeps_all_that_it_had_in_todays_version() {
    let turns =
        json!({"version": 1, "commit": COMMIT, "sequence": 7, "last_ticket": 9, "turns": {}})
            .to_string();
    for name in ["record-1", "record-1-every-field"] {
        let id = UnitId::new("a");
        let old: Json = serde_json::from_slice(&fixture(name)).unwrap();
        let read = |version, rollout, record| {
            let records = vec![(id.clone(), name.to_owned(), record)];
            LedgerFiles {
                version,
                rollout,
                records,
                other: &|_| Ok(Vec::new()),
            }
            .read()
            .unwrap()
        };
        let ledger = read(1, Some(turns.as_bytes()), fixture(name));
        let written = record_for_branch(&ledger.units[&id]).unwrap();
        assert_eq!(
            read(3, None, written.clone().into_bytes()).units,
            ledger.units
        );
        let new: Json = serde_json::from_str(&written).unwrap();
        for (was, is) in [
            ("applied", "applied"),
            ("attempted", "attempted"),
            ("trouble", "failure"),
            ("state", "state"),
            ("published", "published"),
        ] {
            assert!(
                old[was].is_null() || holds(&new[is], &old[was]),
                "{was} of {name}"
            );
        }
        assert_eq!(!ledger.units[&id].unfinished.is_empty(), old["begun"]);
        assert_eq!(new["changes"][0]["fingerprint"], old["pending"]["wanted"]);
        let commits = json!(ledger.commits[0].ids().collect::<Vec<_>>());
        assert!(
            old["pending"]["commits"]
                .as_array()
                .into_iter()
                .flatten()
                .all(|id| commits.as_array().unwrap().contains(id))
        );
    }
}
