//! The unit filter: `--only`, or the `units` input of a manual workflow run.

use anyhow::{Result, anyhow, ensure};
use globset::GlobMatcher;
use itertools::Itertools;

use crate::{
    model::{id::UnitId, text::suggest},
    repo::config::pattern,
};

#[derive(Default)]
pub struct Filter(Vec<(String, GlobMatcher)>);

/// A cluster's id or name matches all its stages.
fn matches((text, glob): &(String, GlobMatcher), id: &UnitId) -> bool {
    let cluster = id.as_str().rsplit_once(':').map_or("", |(cluster, _)| cluster);
    [id.as_str(), cluster].iter().any(|name| glob.is_match(name) || *name == text.trim_end_matches('/'))
        || cluster.rsplit('/').next() == Some(text)
}

impl Filter {
    pub fn new(texts: &[String]) -> Result<Self> {
        let compile =
            |text: &String| Ok((text.clone(), pattern::wildcard(text).map_err(|cause| anyhow!("{text}: {cause}"))?));
        texts.iter().map(compile).collect::<Result<_>>().map(Self)
    }

    /// Fails if a pattern matches none of the `known` units.
    pub fn checked<'a>(self, known: impl Iterator<Item = &'a UnitId> + Clone) -> Result<Self> {
        for pattern in &self.0 {
            let fix = || suggest(&pattern.0, known.clone().map(UnitId::as_str).unique());
            ensure!(known.clone().any(|id| matches(pattern, id)), "{} matches no unit\n  fix: {}", pattern.0, fix());
        }
        Ok(self)
    }

    pub fn is_everything(&self) -> bool {
        self.0.is_empty()
    }

    pub fn takes(&self, id: &UnitId) -> bool {
        self.is_everything() || self.0.iter().any(|pattern| matches(pattern, id))
    }
}
