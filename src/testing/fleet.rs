//! A fleet from files in memory.

use crate::{
    model::problem::Refusal,
    repo::{
        config::{Config, FILE_NAME, source::SourceFile},
        fleet::Fleet,
        tree::Tree,
    },
};

/// Of two files with one name, the later counts.
pub fn try_fleet(files: &[(&str, &str)]) -> Result<Fleet, Refusal> {
    let (_, config) = files.iter().rfind(|(name, _)| *name == FILE_NAME).unwrap();
    let config = Config::parse(&SourceFile::new(FILE_NAME, *config), &Default::default())?;
    Ok(Fleet::load(
        &Tree::of(files).into(),
        config.into(),
        &Default::default(),
    ))
}

#[track_caller]
pub fn fleet(files: &[(&str, &str)]) -> Fleet {
    try_fleet(files).unwrap()
}
