//! Values known to be secret, and their removal from any text.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value as Json;

use super::output::Outputs;

pub const MASK: &str = "(sensitive)";
/// A shorter secret is removed only where it is a whole value, or `abc` would riddle every text.
const MIN_INSIDE: usize = 5;
/// Words in an environment variable's name that make its value a secret.
const SECRET_WORDS: [&str; 7] = ["TOKEN", "SECRET", "PASSWORD", "PASSPHRASE", "ACCESS_KEY", "PRIVATE_KEY", "API_KEY"];

#[derive(Clone, Default)]
pub struct Secrets(BTreeSet<String>);

pub struct Scrubber {
    inside: Option<AhoCorasick>,
    whole: BTreeSet<String>,
    /// Only if the automaton could not be built.
    masks_everything: bool,
}

impl Secrets {
    pub fn in_env(env: &BTreeMap<String, String>) -> Self {
        let mut secrets = Self::default();
        let is_secret = |name: &str| {
            SECRET_WORDS.iter().any(|word| name.to_uppercase().contains(word))
                && !name.ends_with("_FILE")
                && !name.ends_with("_URL")
        };
        env.iter()
            .filter(|(name, value)| is_secret(name) && value.len() >= 8)
            .for_each(|(_, value)| secrets.add(value));
        secrets
    }

    /// Also each of its lines, and the spellings that tools give it.
    pub fn add(&mut self, secret: &str) {
        let secret = secret.trim();
        if secret.is_empty() || !self.0.insert(secret.to_owned()) || secret.len() < MIN_INSIDE {
            return;
        }
        let quoted = Json::from(secret).to_string();
        let quoted = quoted[1..quoted.len() - 1].to_owned();
        let by_jsonencode = quoted.replace('&', "\\u0026").replace('<', "\\u003c").replace('>', "\\u003e");
        let in_url = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
        self.0.extend([quoted, by_jsonencode, in_url, secret.to_uppercase(), STANDARD.encode(secret)]);
        // Inside a longer text, its base64 depends on where it starts.
        let whole_groups = (0..3).map(|start| &secret.as_bytes()[start..]).map(|bytes| &bytes[..bytes.len() / 3 * 3]);
        self.0.extend(whole_groups.filter(|bytes| bytes.len() > MIN_INSIDE).map(|bytes| STANDARD.encode(bytes)));
        self.0.extend(secret.lines().map(str::trim).filter(|line| line.len() >= MIN_INSIDE).map(str::to_owned));
    }

    /// Every text and long number in it.
    pub fn add_json(&mut self, value: &Json) {
        match value {
            Json::String(text) => self.add(text),
            Json::Number(number) if number.as_str().len() >= MIN_INSIDE => self.add(number.as_str()),
            Json::Array(items) => items.iter().for_each(|item| self.add_json(item)),
            Json::Object(entries) => entries.values().for_each(|item| self.add_json(item)),
            _ => {}
        }
    }

    /// Those that are sensitive.
    pub fn add_outputs(&mut self, outputs: &Outputs) {
        let sensitive = outputs.values().filter(|output| output.sensitive);
        sensitive.filter_map(|output| output.value.as_ref()).for_each(|value| self.add_json(value));
    }

    pub fn extend(&mut self, more: &Secrets) {
        self.0.extend(more.0.iter().cloned());
    }

    pub fn scrubber(&self) -> Scrubber {
        let (long, short): (Vec<&String>, Vec<&String>) = self.0.iter().partition(|secret| secret.len() >= MIN_INSIDE);
        // Each unit builds several, and the default takes far longer to build than it saves.
        let inside =
            (!long.is_empty()).then(|| AhoCorasick::builder().kind(Some(AhoCorasickKind::ContiguousNFA)).build(long));
        Scrubber {
            masks_everything: matches!(inside, Some(Err(_))),
            inside: inside.and_then(Result::ok),
            whole: short.into_iter().cloned().collect(),
        }
    }
}

impl Scrubber {
    /// `None` if the text holds no secret.
    pub fn scrub(&self, text: &str) -> Option<String> {
        if self.masks_everything || self.whole.contains(text) {
            return Some(MASK.to_owned());
        }
        // Secrets may overlap, and a part of either must not be left standing.
        let mut spans: Vec<_> =
            self.inside.as_ref()?.find_overlapping_iter(text).map(|found| (found.start(), found.end())).collect();
        spans.sort_unstable();
        let (first, _) = *spans.first()?;
        let mut clean = format!("{}{MASK}", &text[..first]);
        let mut done = first;
        for (start, end) in spans {
            if start > done {
                clean.extend([&text[done..start], MASK]);
            }
            done = done.max(end);
        }
        Some(clean + &text[done..])
    }

    /// Whether a secret is anywhere in `value`.
    pub fn finds(&self, value: &Json) -> bool {
        match value {
            Json::String(text) => self.scrub(text).is_some(),
            Json::Array(items) => items.iter().any(|item| self.finds(item)),
            Json::Object(entries) => entries.iter().any(|(key, item)| self.scrub(key).is_some() || self.finds(item)),
            other => self.scrub(&other.to_string()).is_some(),
        }
    }

    pub fn scrub_in_place(&self, text: &mut String) {
        if let Some(clean) = self.scrub(text) {
            *text = clean;
        }
    }

    /// For an address, of which only the instance keys are data.
    pub fn scrub_keys(&self, address: &mut String) {
        if let Some((from, to)) = address.find("[\"").zip(address.rfind("\"]")).filter(|(from, to)| from + 2 <= *to)
            && let Some(clean) = self.scrub(&address[from + 2..to])
        {
            address.replace_range(from + 2..to, &clean);
        }
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} secrets", self.0.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_removed_in_any_spelling_and_where_two_overlap() {
        let mut secrets = Secrets::default();
        ["{\nline-one\n}", "abcdef", "defghi", "pin"].iter().for_each(|secret| secrets.add(secret));
        let scrubber = secrets.scrubber();
        assert_eq!(scrubber.scrub("x abcdefghi y line-one").unwrap(), "x (sensitive) y (sensitive)");
        assert_eq!(scrubber.scrub("YWJjZGVm").unwrap(), MASK);
        assert!(scrubber.scrub(&STANDARD.encode("u:{\nline-one\n}")).is_some());
        assert_eq!(scrubber.scrub("pin").unwrap(), MASK);
        assert_eq!(scrubber.scrub("{ spinning }"), None);
    }
}
