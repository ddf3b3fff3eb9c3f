//! Replaces a unit's own names and ids in text with placeholders such as `‹env›`, so that units can be compared.

use std::{collections::BTreeSet, ops::Range};

use itertools::Itertools;

pub struct UnitNames(Vec<(String, String)>);

impl UnitNames {
    /// Takes `(label, value)` pairs, such as `("env", "prod")`.
    pub fn new(names: impl IntoIterator<Item = (String, String)>) -> Self {
        // A bare number could be a version or a size as well as a name.
        let usable = names.into_iter().filter(|(_, value)| {
            value.len() > 1 && (value.contains(char::is_alphabetic) || value.len() >= 12)
        });
        let longest_first = usable.sorted_by_key(|(_, value)| std::cmp::Reverse(value.len()));
        Self(
            longest_first
                .map(|(label, value)| (format!("‹{label}›"), value))
                .collect(),
        )
    }

    /// Replaces whole words only: `prod` is not found in `nonprod`.
    pub fn factor_out(&self, text: &mut String) {
        if !self.0.iter().any(|(_, name)| text.contains(name)) {
            return;
        }
        let mut result = String::new();
        let mut rest = text.as_str();
        let mut in_word = false;
        while let Some(next) = rest.chars().next() {
            if !in_word && let Some((placeholder, after)) = self.strip_name(rest) {
                result.push_str(placeholder);
                rest = after;
            } else {
                result.push(next);
                rest = &rest[next.len_utf8()..];
                in_word = next.is_alphanumeric();
            }
        }
        *text = result;
    }

    /// If `text` starts with a whole name: the name's placeholder, and the text after the name.
    fn strip_name<'t>(&self, text: &'t str) -> Option<(&str, &'t str)> {
        for (placeholder, name) in &self.0 {
            if let Some(after) = text.strip_prefix(name.as_str())
                && !after.starts_with(char::is_alphanumeric)
            {
                return Some((placeholder, after));
            }
        }
        None
    }
}

/// Guesses `(label, value)` pairs for units that are known only by an id such as `prod-eastus-aks-01`. Each run of
/// consecutive words counts as a name, unless every id has it.
pub fn guess(ids: &[&str]) -> Vec<Vec<(String, String)>> {
    let runs_by_id = ids.iter().map(|id| runs_of_words(id)).collect_vec();
    let sets = runs_by_id.iter().map(|runs| {
        runs.iter()
            .map(|(_, run)| run.clone())
            .collect::<BTreeSet<_>>()
    });
    let shared = sets
        .reduce(|shared, set| &shared & &set)
        .unwrap_or_default();
    runs_by_id
        .into_iter()
        .map(|runs| {
            runs.into_iter()
                .filter(|(_, run)| !shared.contains(run))
                .collect()
        })
        .collect()
}

/// Each run of consecutive words among the first twelve words of `id`, with a label that says where the run stands.
fn runs_of_words(id: &str) -> Vec<(String, String)> {
    let mut words = word_ranges(id);
    words.truncate(12);
    let mut runs = Vec::new();
    for first in 0..words.len() {
        for last in first..words.len() {
            let reaches_the_end = last + 1 == words.len();
            let label = if first == 0 && reaches_the_end {
                "name".to_owned()
            } else if reaches_the_end {
                format!("name, last {}", last + 1 - first)
            } else if first == last {
                format!("name {}", first + 1)
            } else {
                format!("name {}-{}", first + 1, last + 1)
            };
            runs.push((label, id[words[first].start..words[last].end].to_owned()));
        }
    }
    runs
}

/// Where each word of `id` stands, in bytes.
fn word_ranges(id: &str) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    let mut start = 0;
    for word in id.split(|c: char| !c.is_alphanumeric()) {
        let end = start + word.len();
        if !word.is_empty() {
            ranges.push(start..end);
        }
        let separator_bytes = id[end..].chars().next().map_or(0, char::len_utf8);
        start = end + separator_bytes;
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_whole_name_is_factored_out() {
        let names = UnitNames::new(
            [("env", "prod"), ("name", "aks-prod-01")]
                .map(|(label, value)| (label.to_owned(), value.to_owned())),
        );
        let mut text = "kv-aks-prod-01.prod.nonprod.aks-prod-011".to_owned();
        names.factor_out(&mut text);
        assert_eq!(text, "kv-‹name›.‹env›.nonprod.aks-‹env›-011");
    }
}
