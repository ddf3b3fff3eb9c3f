//! Finds the pattern in the names of a root's files, such as `env/{env}.tfvars`.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{environments, setting_files::ENDINGS};
use crate::model::path::RepoPath;

pub const ENV: &str = "{env}";

/// Files whose paths differ in one place only.
pub struct Series {
    /// From the root, with `{env}` in that place.
    pub pattern: String,
    pub files: BTreeMap<String, RepoPath>,
}

/// Each way to see `path` as a pattern, with what then stands for `{env}`.
pub fn readings(path: &str) -> Vec<(String, String)> {
    let stem = ENDINGS.iter().find_map(|end| path.strip_suffix(end)).unwrap_or(path);
    let breaks = stem.match_indices(['/', '.', '-', '_']).map(|(position, _)| position).collect_vec();
    let (starts, ends) =
        ([0].into_iter().chain(breaks.iter().map(|end| end + 1)), breaks.iter().copied().chain([stem.len()]));
    let spans = itertools::iproduct!(starts, ends)
        .filter(|(start, end)| start < end)
        .map(|(start, end)| (start, end, &stem[start..end]));
    let spans = spans.filter(|(.., name)| !name.contains('/') && !name.starts_with('.'));
    spans.map(|(start, end, name)| (format!("{}{ENV}{}", &path[..start], &path[end..]), name.to_owned())).collect()
}

impl Series {
    /// The one that takes in most of `files`. With `like`, its names must be among those.
    /// One file is enough if it is named after an environment, or fits one of the `given` patterns.
    pub fn of(root: &RepoPath, files: &[&RepoPath], like: Option<&Self>, given: &[String]) -> Option<Self> {
        let all = files.iter().flat_map(|file| {
            readings(&file.seen_from(root)).into_iter().map(|(pattern, name)| (pattern, (name, (*file).clone())))
        });
        let all = all
            .into_group_map()
            .into_iter()
            .map(|(pattern, files)| Self { pattern, files: files.into_iter().collect() });
        let in_common =
            |own: &Self| like.map_or(0, |like| own.files.keys().filter(|name| like.files.contains_key(*name)).count());
        let known = |own: &Self| own.files.keys().filter(|name| environments::is_named_so(name)).count();
        // Of a name such as `eu-prod`, the whole is taken, and of `terraform.prod` the last part.
        let is_whole = |own: &Self| own.pattern.split(['/', '.']).contains(&ENV);
        let length = |own: &Self| own.files.keys().map(String::len).sum::<usize>();
        let fitting = all.filter(|own| {
            if like.is_some() {
                in_common(own) > 0
            } else {
                own.files.len() > 1 || known(own) > 0 || given.contains(&own.pattern)
            }
        });
        fitting.max_by_key(|own| {
            (
                in_common(own),
                own.files.len(),
                is_whole(own),
                known(own),
                std::cmp::Reverse(length(own)),
                own.pattern.clone(),
            )
        })
    }
}
