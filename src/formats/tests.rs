use std::fs;

use serde_json::{Value as Json, json};

use super::{
    v1::{ledger, review},
    v2,
};
use crate::model::id::{CommitId, PullNumber, UnitId};

const COMMIT: &str = "0000000000000000000000000000000000000001";

fn fixture(name: &str) -> Vec<u8> {
    fs::read(format!("{}/tests/fixtures/stored/{name}.json", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// A review after it has been read into the logic's types and written again, and the fixture itself.
fn rewritten(name: &str) -> (Json, Json) {
    let (bytes, commit) = (&fixture(name), &CommitId::new(COMMIT));
    let written = review::write(commit, None, &review::read(bytes, commit, PullNumber(1)).unwrap());
    (serde_json::from_slice(&written.unwrap()).unwrap(), serde_json::from_slice(bytes).unwrap())
}

/// A later release may add to a format, and must lose nothing of it.
fn holds(whole: &Json, part: &Json) -> bool {
    match (whole, part) {
        (_, Json::Object(fields)) => {
            fields.iter().all(|(name, value)| whole.get(name).is_some_and(|own| holds(own, value)))
        }
        (Json::Array(own), Json::Array(items)) => {
            own.len() == items.len() && own.iter().zip(items).all(|(own, item)| holds(own, item))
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
fn a_record_of_version_1_keeps_all_that_it_had_in_version_2() {
    let turns = json!({"version": 1, "commit": COMMIT, "sequence": 7, "last_ticket": 9, "turns": {}}).to_string();
    for name in ["record-1", "record-1-every-field"] {
        let (id, old): (_, Json) = (UnitId::new("a"), serde_json::from_slice(&fixture(name)).unwrap());
        let records = vec![(id.clone(), ledger::read_record(&fixture(name)).unwrap())];
        let ledger = ledger::from_branch(turns.as_bytes(), records).unwrap();
        let written = v2::ledger::record_for_branch(&ledger.units[&id]).unwrap();
        assert_eq!(v2::ledger::read_record(written.as_bytes()).unwrap(), ledger.units[&id]);
        let new: Json = serde_json::from_str(&written).unwrap();
        for (was, is) in [
            ("applied", "applied"),
            ("attempted", "attempted"),
            ("trouble", "failure"),
            ("state", "state"),
            ("published", "published"),
        ] {
            assert!(old[was].is_null() || holds(&new[is], &old[was]), "{was} of {name}");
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
