//! Replaces a unit's own names and ids in text with placeholders such as `‹env›`, so that units can be compared.

use std::collections::BTreeSet;

use itertools::Itertools;

pub struct UnitNames(Vec<(String, String)>);

impl UnitNames {
    /// Takes `(label, value)` pairs, such as `("env", "prod")`.
    pub fn new(names: impl IntoIterator<Item = (String, String)>) -> Self {
        // A bare number could be a version or a size as well as a name.
        let usable = names
            .into_iter()
            .filter(|(_, value)| value.len() > 1 && (value.contains(char::is_alphabetic) || value.len() >= 12));
        let longest_first = usable.sorted_by_key(|(_, value)| std::cmp::Reverse(value.len()));
        Self(longest_first.map(|(label, value)| (format!("‹{label}›"), value)).collect())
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
            let fits = |(label, name): &(String, String)| {
                Some((
                    label.clone(),
                    rest.strip_prefix(name.as_str()).filter(|after| !after.starts_with(char::is_alphanumeric))?,
                ))
            };
            if let Some((label, after)) = self.0.iter().filter(|_| !in_word).find_map(fits) {
                result.push_str(&label);
                rest = after;
            } else {
                result.push(next);
                rest = &rest[next.len_utf8()..];
                in_word = next.is_alphanumeric();
            }
        }
        *text = result;
    }
}

/// Guesses `(label, value)` pairs for units that are known only by an id such as `prod-eastus-aks-01`. Each run of
/// consecutive words counts as a name, unless every id has it.
pub fn guess(ids: &[&str]) -> Vec<Vec<(String, String)>> {
    let runs = |id: &str| -> Vec<(String, String)> {
        let words = id.split(|c: char| !c.is_alphanumeric()).scan(0, |start, word| {
            let span = (*start, *start + word.len());
            *start = span.1 + id[span.1..].chars().next().map_or(0, char::len_utf8);
            Some(span)
        });
        let words = words.filter(|(start, end)| start < end).take(12).collect_vec();
        let spans = (0..words.len()).flat_map(|first| (first..words.len()).map(move |last| (first, last)));
        let label = |first: usize, last: usize| match (first, words.len() - 1 - last) {
            (0, 0) => "name".to_owned(),
            (_, 0) => format!("name, last {}", last + 1 - first),
            _ if first == last => format!("name {}", first + 1),
            _ => format!("name {}-{}", first + 1, last + 1),
        };
        spans.map(|(first, last)| (label(first, last), id[words[first].0..words[last].1].to_owned())).collect()
    };
    let all = ids.iter().map(|id| runs(id)).collect_vec();
    let sets = all.iter().map(|runs| runs.iter().map(|(_, run)| run.clone()).collect::<BTreeSet<_>>());
    let shared = sets.reduce(|shared, own| &shared & &own).unwrap_or_default();
    all.into_iter().map(|runs| runs.into_iter().filter(|(_, run)| !shared.contains(run)).collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_whole_name_is_factored_out() {
        let names = UnitNames::new(
            [("env", "prod"), ("name", "aks-prod-01")].map(|(label, value)| (label.to_owned(), value.to_owned())),
        );
        let mut text = "kv-aks-prod-01.prod.nonprod.aks-prod-011".to_owned();
        names.factor_out(&mut text);
        assert_eq!(text, "kv-‹name›.‹env›.nonprod.aks-‹env›-011");
    }
}
