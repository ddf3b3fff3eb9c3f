//! The unit filter: `--only`, or the `units` input of a manual workflow run.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail};
use globset::GlobMatcher;
use itertools::Itertools;

use crate::{
    model::{
        id::UnitId,
        text::{nearest, some_of},
    },
    repo::config::pattern,
};

#[derive(Default)]
pub struct Filter(Vec<(String, GlobMatcher)>);

/// A cluster's id or name matches all its stages.
fn matches((text, glob): &(String, GlobMatcher), id: &UnitId) -> bool {
    let cluster = id
        .as_str()
        .rsplit_once(':')
        .map_or("", |(cluster, _)| cluster);
    [id.as_str(), cluster]
        .iter()
        .any(|name| glob.is_match(name) || *name == text.trim_end_matches('/'))
        || cluster.rsplit('/').next() == Some(text)
}

/// The one unit that `text` names: by its id, or by a cluster that has no other unit.
pub fn one_unit<'a>(
    text: &str,
    known: impl Iterator<Item = &'a UnitId> + Clone,
) -> Result<&'a UnitId> {
    let text = text.trim_start_matches("./").trim_end_matches('/');
    if let Some(exact) = known.clone().find(|id| id.as_str() == text) {
        return Ok(exact);
    }
    let by_name = |id: &&UnitId| {
        id.as_str()
            .strip_suffix(text)
            .is_some_and(|start| start.ends_with('/'))
    };
    let filter = Filter::new(&[globset::escape(text)])?;
    match known
        .clone()
        .filter(|id| by_name(id) || filter.takes(id))
        .unique()
        .collect_vec()
        .as_slice()
    {
        [only] => Ok(only),
        [] => bail!(
            "there is no unit `{text}`\n  fix: {}",
            suggest_unit(text, known)
        ),
        several => bail!(
            "`{text}` could be {}\n  fix: give the whole id",
            some_of(several, 5)
        ),
    }
}

/// A fix for `text`, which names no unit. The user may have meant a unit, a cluster, or the end of an id.
fn suggest_unit<'a>(text: &str, known: impl Iterator<Item = &'a UnitId> + Clone) -> String {
    let clusters = known
        .clone()
        .filter_map(|id| Some(id.as_str().rsplit_once(':')?.0));
    let names = known
        .clone()
        .map(UnitId::as_str)
        .chain(clusters)
        .unique()
        .collect_vec();
    let by_end: BTreeMap<&str, &str> = names
        .iter()
        .map(|name| (name.rsplit('/').next().unwrap_or(name), *name))
        .collect();
    if let Some(name) = nearest(text, names.iter().copied()) {
        format!("did you mean `{name}`?")
    } else if let Some(end) = nearest(text, by_end.keys().copied()) {
        format!("did you mean `{}`?", by_end[end])
    } else if names.is_empty() {
        "see `fleetrun status`, which lists none".into()
    } else {
        format!("use one of: {}", some_of(known.unique(), 16))
    }
}

impl Filter {
    pub fn new(texts: &[String]) -> Result<Self> {
        let mut patterns = Vec::new();
        for text in texts {
            let glob = pattern::wildcard(text).map_err(|cause| anyhow!("{text}: {cause}"))?;
            patterns.push((text.clone(), glob));
        }
        Ok(Self(patterns))
    }

    /// Fails if a pattern matches none of the `known` units.
    pub fn checked<'a>(self, known: impl Iterator<Item = &'a UnitId> + Clone) -> Result<Self> {
        for pattern in &self.0 {
            if !known.clone().any(|id| matches(pattern, id)) {
                let (text, _) = pattern;
                bail!(
                    "{text} matches no unit\n  fix: {}",
                    suggest_unit(text, known)
                );
            }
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
