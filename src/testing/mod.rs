//! What unit tests and the fuzzer share, and the tests of stored input.

mod readers;
mod tree;

use std::{fs, path::Path};

use serde::Serialize;
use serde_json::{Value as Json, json};

use crate::{
    model::id::{CommitId, LegId},
    rollout::{
        baton::{Baton, WaveResult},
        legs::result::LegResult,
        record::Record,
        reviews::Reviews,
    },
};

fn fixture(path: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)).unwrap()
}

#[test]
fn the_fuzzers_seeds_and_findings_are_read_without_a_panic() {
    let files = walkdir::WalkDir::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/fuzz")).min_depth(2);
    let files: Vec<_> = files.into_iter().map(|file| file.unwrap().into_path()).collect();
    assert!(!files.is_empty());
    for file in files {
        readers::read(file.parent().unwrap().file_name().unwrap().to_str().unwrap(), &fs::read(&file).unwrap());
    }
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
fn what_releases_stored_opens_whole() {
    fn opens<T: Serialize>(name: &str, read: impl Fn(&[u8], &CommitId) -> anyhow::Result<T>) {
        let bytes = fixture(&format!("stored/{name}.json"));
        let read = read(&bytes, &CommitId::new(readers::COMMIT)).unwrap();
        assert!(holds(&json!(read), &serde_json::from_slice(&bytes).unwrap()), "{name}");
    }
    for name in ["leg-1-without-reviews", "leg-1"] {
        opens(name, |bytes, commit| LegResult::read(bytes, commit, &LegId::new("2-1")));
    }
    opens("review-1", Reviews::read);
    opens("baton-1", Baton::read);
    opens("result-1", WaveResult::read);
    opens("record-1", |bytes, _| Ok(serde_json::from_slice::<Record>(bytes)?));
}

#[test]
fn every_field_is_written_as_it_was_read() {
    fn is_kept<T: Serialize>(name: &str, read: impl Fn(&[u8], &CommitId) -> anyhow::Result<T>) {
        let bytes = fixture(&format!("stored/{name}-1-every-field.json"));
        let read = read(&bytes, &CommitId::new(readers::COMMIT)).unwrap();
        assert_eq!(json!(read), serde_json::from_slice::<Json>(&bytes).unwrap(), "{name}");
    }
    is_kept("review", Reviews::read);
    is_kept("baton", Baton::read);
    is_kept("result", WaveResult::read);
    is_kept("record", |bytes, _| Ok(serde_json::from_slice::<Record>(bytes)?));
    let result = WaveResult::read(&fixture("stored/result-1-every-field.json"), &CommitId::new(readers::COMMIT));
    assert_eq!(result.unwrap().held_id().unwrap().as_str(), "72904ed10fb6da9d");
}
