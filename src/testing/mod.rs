//! What unit tests and the fuzzer share.

mod fleet;
mod readers;
pub mod story;
mod tree;

use std::fs;

pub use self::fleet::{fleet, try_fleet};

#[test]
fn the_fuzzers_seeds_and_findings_are_read_without_a_panic() {
    let files = walkdir::WalkDir::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/fuzz"))
        .min_depth(2);
    let files: Vec<_> = files
        .into_iter()
        .map(|file| file.unwrap().into_path())
        .collect();
    assert!(!files.is_empty());
    for file in files {
        readers::read(
            file.parent()
                .unwrap()
                .file_name()
                .unwrap()
                .to_str()
                .unwrap(),
            &fs::read(&file).unwrap(),
        );
    }
}
