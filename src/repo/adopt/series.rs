//! Finds the pattern in the names of a root's files, such as `env/{env}.tfvars`.

use std::{cmp::Reverse, collections::BTreeMap};

use itertools::Itertools;

use super::{environments, setting_files::ENDINGS};
use crate::model::path::RepoPath;

pub const ENV: &str = "{env}";

/// Files whose paths differ in one place only.
pub struct Series {
    /// The path from the root, with `{env}` where the files differ.
    pub pattern: String,
    pub files: BTreeMap<String, RepoPath>,
}

/// Each way to see `path` as a pattern, with what then stands for `{env}`.
pub fn readings(path: &str) -> Vec<(String, String)> {
    let stem = ENDINGS
        .iter()
        .find_map(|end| path.strip_suffix(end))
        .unwrap_or(path);
    let breaks = stem
        .match_indices(['/', '.', '-', '_'])
        .map(|(position, _)| position)
        .collect_vec();
    let starts = [0]
        .into_iter()
        .chain(breaks.iter().map(|position| position + 1));
    let ends = breaks.iter().copied().chain([stem.len()]);
    let mut readings = Vec::new();
    for (start, end) in itertools::iproduct!(starts, ends).filter(|(start, end)| start < end) {
        let name = &stem[start..end];
        if !name.contains('/') && !name.starts_with('.') {
            readings.push((
                format!("{}{ENV}{}", &path[..start], &path[end..]),
                name.to_owned(),
            ));
        }
    }
    readings
}

impl Series {
    /// The series that takes in most of `files`. If `like` is given, the series must have a name in common with it.
    /// One file is enough if it is named after an environment, or fits one of the `given` patterns.
    pub fn of(
        root: &RepoPath,
        files: &[&RepoPath],
        like: Option<&Self>,
        given: &[String],
    ) -> Option<Self> {
        let mut by_pattern: BTreeMap<String, BTreeMap<String, RepoPath>> = BTreeMap::new();
        for &file in files {
            for (pattern, name) in readings(&file.seen_from(root)) {
                by_pattern
                    .entry(pattern)
                    .or_default()
                    .insert(name, file.clone());
            }
        }
        let fits = |series: &Self| match like {
            Some(like) => series.names_in_common(like) > 0,
            None => {
                series.files.len() > 1
                    || series.environment_names() > 0
                    || given.contains(&series.pattern)
            }
        };
        let candidates = by_pattern
            .into_iter()
            .map(|(pattern, files)| Self { pattern, files });
        candidates.filter(fits).max_by_key(|series| {
            // Of a name such as `eu-prod`, the whole is taken, and of `terraform.prod` the last part.
            let takes_a_whole_part = series.pattern.split(['/', '.']).contains(&ENV);
            let length_of_names: usize = series.files.keys().map(String::len).sum();
            (
                like.map_or(0, |like| series.names_in_common(like)),
                series.files.len(),
                takes_a_whole_part,
                series.environment_names(),
                Reverse(length_of_names),
                series.pattern.clone(),
            )
        })
    }

    pub fn contains(&self, file: &RepoPath) -> bool {
        self.files.values().contains(file)
    }

    fn names_in_common(&self, other: &Self) -> usize {
        self.files
            .keys()
            .filter(|name| other.files.contains_key(*name))
            .count()
    }

    /// How many of the files are named after an environment.
    fn environment_names(&self) -> usize {
        self.files
            .keys()
            .filter(|name| environments::names_an_environment(name))
            .count()
    }
}
