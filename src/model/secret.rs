//! Values known to be secret, and their removal from any text.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fmt,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value as Json;

use super::{digest::Digest, output::Outputs};

pub const MASK: &str = "(sensitive)";
/// A secret shorter than this is masked only where it is the whole text. Otherwise `abc` would be masked everywhere.
pub const MIN_INSIDE: usize = 5;
/// A kubeconfig in base64 has a key that is in base64 again.
const MAX_DECODINGS: usize = 3;
/// Words in an environment variable's name that make its value a secret.
const SECRET_WORDS: [&str; 11] = [
    "HANDOFF_KEY",
    "CREDENTIALS",
    "TOKEN",
    "SECRET",
    "PASSWORD",
    "PASSPHRASE",
    "ACCESS_KEY",
    "PRIVATE_KEY",
    "API_KEY",
    "CONN_STR",
    "CONNECTION_STRING",
];

pub fn sounds_secret(name: &str) -> bool {
    let name = name.to_uppercase();
    SECRET_WORDS.iter().any(|word| name.contains(word))
        && !name.ends_with("_FILE")
        && !name.ends_with("_URL")
}

fn encoded_secrets(text: &str) -> Vec<String> {
    let mut found = Vec::new();
    if let Ok(bytes) = STANDARD.decode(text.trim())
        && let Ok(decoded) = String::from_utf8(bytes)
    {
        found.push(decoded);
    }
    match serde_json::from_str(text) {
        Ok(document) => values_of_secret_keys(&document, false, &mut found),
        Err(_) => {
            let pairs = text
                .split(['\n', ';'])
                .filter_map(|line| line.split_once([':', '=']));
            let values = pairs
                .filter(|(key, _)| is_a_secret_key(key))
                .map(|(_, value)| value.trim());
            found.extend(values.map(|value| value.trim_matches(['"', '\'']).to_owned()));
            if !text.trim().contains('\n') {
                let pieces = text.split([':', ';', ',', '|', '@', '=', ' ']);
                found.extend(
                    pieces
                        .filter(|piece| *piece != text && looks_generated(piece))
                        .map(str::to_owned),
                );
            }
        }
    }
    found
}

/// As the password in `admin:Zq81xK4mPw77`, and unlike a host, a path or a user's name.
fn looks_generated(piece: &str) -> bool {
    let has = |kind: fn(&char) -> bool| piece.chars().any(|character| kind(&character));
    piece.len() >= 8
        && !piece.starts_with('/')
        && has(char::is_ascii_uppercase)
        && has(char::is_ascii_lowercase)
        && has(char::is_ascii_digit)
}

fn values_of_secret_keys(value: &Json, is_secret: bool, found: &mut Vec<String>) {
    match value {
        Json::String(text) if is_secret => found.push(text.clone()),
        Json::Array(items) => {
            for item in items {
                values_of_secret_keys(item, is_secret, found);
            }
        }
        Json::Object(entries) => {
            for (key, item) in entries {
                values_of_secret_keys(item, is_a_secret_key(key), found);
            }
        }
        _ => {}
    }
}

fn is_a_secret_key(key: &str) -> bool {
    let key = key.to_uppercase();
    ["KEY", "PASS", "PWD", "AUTH", "TOKEN", "SECRET"]
        .iter()
        .any(|word| key.contains(word))
        && !key.contains("AUTHORITY")
}

/// Data that may hold secrets, and must have them masked before it leaves the process.
pub trait Scrub {
    fn scrub(&mut self, scrubber: &Scrubber);
}

/// Masks secrets in text. It keeps only the start, length and hash of each spelling (plain, quoted, base64, ...). So a
/// kubeconfig takes no more room than a password, and adding a secret costs the same however many there are.
#[derive(Default)]
pub struct Scrubber {
    hashes: HashSet<Digest>,
    /// Maps the first bytes of a spelling to the length and last byte of each spelling that starts with them.
    shapes: HashMap<[u8; MIN_INSIDE], BTreeSet<(usize, u8)>>,
    /// A Bloom filter over the keys of `shapes`. It rules out most positions in a text without a map look-up.
    sieve: Vec<u64>,
}

const SIEVE_WORDS: usize = 1024;

fn place_in_sieve(start: &[u8; MIN_INSIDE]) -> (usize, u64) {
    let [a, b, c, d, e] = *start;
    let mixed = u64::from_le_bytes([a, b, c, d, e, 0, 0, 0]).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed >> 54) as usize, 1 << (mixed >> 48 & 63))
}

impl Scrubber {
    /// Adds the values of variables whose names suggest a secret, and the password of any variable that holds a URL.
    pub fn add_env(&mut self, env: &BTreeMap<String, String>) {
        for (name, value) in env {
            let is_a_path = name.contains("CREDENTIALS") && value.starts_with('/');
            if sounds_secret(name) && value.len() >= 8 && !is_a_path {
                self.add(value);
            }
            self.add_password_in(value);
        }
    }

    /// Adds the password of `scheme://user:password@host`. No URL parser is used, since the tools print malformed URLs
    /// in their errors.
    pub fn add_password_in(&mut self, url: &str) {
        if let Some((_, after_scheme)) = url.split_once("://")
            && let Some((login, _)) = after_scheme.rsplit_once('@')
            && let Some((user, password)) = login.split_once(':')
            && !user.contains('/')
        {
            self.add(password);
        }
    }

    /// Adds the secret, each of its lines, and the encodings in which tools may print it.
    pub fn add(&mut self, secret: &str) {
        self.add_unless(secret, |_| false);
    }

    /// As `add`, without the text or those of its lines that `is_public`.
    pub fn add_unless(&mut self, secret: &str, is_public: impl Fn(&str) -> bool) {
        let secret = secret.trim();
        if is_public(secret) {
            return;
        }
        // A secret that is known only as a line of another one still lacks its encodings, so check for its base64 too.
        let encoded = STANDARD.encode(secret);
        if secret.is_empty()
            || self.hashes.contains(&Digest::of(&encoded))
                && self.hashes.contains(&Digest::of(secret))
        {
            return;
        }
        self.add_spelling(secret);
        if secret.len() < MIN_INSIDE {
            return;
        }
        let quoted = Json::from(secret).to_string();
        let quoted = quoted[1..quoted.len() - 1].to_owned();
        let by_jsonencode = quoted
            .replace('&', "\\u0026")
            .replace('<', "\\u003c")
            .replace('>', "\\u003e");
        let in_url = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
        for spelling in [
            quoted,
            by_jsonencode,
            in_url,
            secret.to_uppercase(),
            encoded,
        ] {
            self.add_spelling(&spelling);
        }
        // When the secret is encoded as part of a longer text, its base64 depends on its offset modulo 3.
        for offset in 0..3 {
            let bytes = &secret.as_bytes()[offset..];
            let whole_groups = &bytes[..bytes.len() / 3 * 3];
            if whole_groups.len() > MIN_INSIDE {
                self.add_spelling(&STANDARD.encode(whole_groups));
            }
        }
        for line in secret.lines().map(str::trim) {
            if line.len() >= MIN_INSIDE && !is_public(line) {
                self.add_spelling(line);
            }
        }
    }

    fn add_spelling(&mut self, text: &str) {
        self.hashes.insert(Digest::of(text));
        if let Some(start) = text.as_bytes().first_chunk()
            && let Some(last) = text.as_bytes().last()
        {
            self.shapes_at(*start).insert((text.len(), *last));
        }
    }

    fn shapes_at(&mut self, start: [u8; MIN_INSIDE]) -> &mut BTreeSet<(usize, u8)> {
        let (word, bit) = place_in_sieve(&start);
        self.sieve.resize(SIEVE_WORDS, 0);
        self.sieve[word] |= bit;
        self.shapes.entry(start).or_default()
    }

    /// Adds every string and every long number in `value`.
    pub fn add_json(&mut self, value: &Json) {
        match value {
            Json::String(text) => self.add(text),
            Json::Number(number) if number.as_str().len() >= MIN_INSIDE => {
                self.add(number.as_str())
            }
            Json::Array(items) => {
                for item in items {
                    self.add_json(item);
                }
            }
            Json::Object(entries) => {
                for item in entries.values() {
                    self.add_json(item);
                }
            }
            _ => {}
        }
    }

    /// Adds the values of the sensitive outputs. A consumer may unpack such a value, so the secrets that the value
    /// encodes are added too.
    pub fn add_outputs(&mut self, outputs: &Outputs) {
        for value in outputs
            .values()
            .filter(|output| output.sensitive)
            .filter_map(|output| output.value.as_ref())
        {
            self.add_json(value);
            self.add_decoded(value, MAX_DECODINGS);
        }
    }

    /// Base64 is decoded whole. A JSON or YAML text and a connection string also hold names and hosts that are public, so
    /// only the values whose keys sound secret are taken from those, and the pieces of a line that look generated.
    fn add_decoded(&mut self, value: &Json, decodings: usize) {
        if decodings == 0 {
            return;
        }
        match value {
            Json::Array(items) => {
                for item in items {
                    self.add_decoded(item, decodings);
                }
            }
            Json::Object(entries) => {
                for item in entries.values() {
                    self.add_decoded(item, decodings);
                }
            }
            Json::String(text) => {
                self.add_password_in(text);
                for secret in encoded_secrets(text) {
                    if secret.len() >= MIN_INSIDE {
                        self.add(&secret);
                        self.add_decoded(&secret.into(), decodings - 1);
                    }
                }
            }
            _ => {}
        }
    }

    pub fn extend(&mut self, more: Self) {
        self.hashes.extend(more.hashes);
        for (start, shapes) in more.shapes {
            self.shapes_at(start).extend(shapes);
        }
    }

    /// Where the longest secret that begins at `from` ends.
    fn end_of_secret(&self, text: &[u8], from: usize, start: &[u8; MIN_INSIDE]) -> Option<usize> {
        let (word, bit) = place_in_sieve(start);
        if self.sieve[word] & bit == 0 {
            return None;
        }
        let shapes = self.shapes.get(start)?;
        let fitting = shapes
            .iter()
            .rev()
            .filter(|(length, last)| text.get(from + length - 1) == Some(last));
        fitting
            .map(|(length, _)| from + length)
            .find(|end| self.hashes.contains(&Digest::of(&text[from..*end])))
    }

    /// `None` if the text holds no secret.
    pub fn scrub(&self, text: &str) -> Option<String> {
        if text.len() < MIN_INSIDE {
            return self
                .hashes
                .contains(&Digest::of(text))
                .then(|| MASK.to_owned());
        }
        if self.shapes.is_empty() {
            return None;
        }
        let bytes = text.as_bytes();
        let mut clean: Option<String> = None;
        let mut done = 0;
        for (from, start) in bytes.array_windows().enumerate() {
            let Some(end) = self.end_of_secret(bytes, from, start) else {
                continue;
            };
            // Secrets may overlap, and a part of either must not be left standing.
            if from > done || clean.is_none() {
                clean
                    .get_or_insert_default()
                    .extend([&text[done..from], MASK]);
            }
            done = done.max(end);
        }
        Some(clean? + &text[done..])
    }

    /// Whether a secret is anywhere in `value`.
    pub fn finds(&self, value: &Json) -> bool {
        match value {
            Json::String(text) => self.scrub(text).is_some(),
            Json::Array(items) => items.iter().any(|item| self.finds(item)),
            Json::Object(entries) => entries
                .iter()
                .any(|(key, item)| self.scrub(key).is_some() || self.finds(item)),
            other => self.scrub(&other.to_string()).is_some(),
        }
    }

    /// Masks secrets in a resource address. Only its instance keys can hold one.
    pub fn scrub_keys(&self, address: &mut String) {
        if let Some(from) = address.find("[\"")
            && let Some(to) = address.rfind("\"]")
            && from + 2 <= to
            && let Some(clean) = self.scrub(&address[from + 2..to])
        {
            address.replace_range(from + 2..to, &clean);
        }
    }
}

impl Scrub for String {
    fn scrub(&mut self, scrubber: &Scrubber) {
        if let Some(clean) = scrubber.scrub(self) {
            *self = clean;
        }
    }
}

impl Scrub for Json {
    fn scrub(&mut self, scrubber: &Scrubber) {
        match self {
            Self::String(text) => text.scrub(scrubber),
            Self::Array(items) => items.scrub(scrubber),
            Self::Object(entries) if entries.keys().all(|key| scrubber.scrub(key).is_none()) => {
                for item in entries.values_mut() {
                    item.scrub(scrubber);
                }
            }
            Self::Null | Self::Bool(_) => {}
            Self::Object(_) | Self::Number(_) => {
                if scrubber.finds(self) {
                    *self = MASK.into();
                }
            }
        }
    }
}

impl<T: Scrub> Scrub for Vec<T> {
    fn scrub(&mut self, scrubber: &Scrubber) {
        for item in self {
            item.scrub(scrubber);
        }
    }
}

impl<K, T: Scrub> Scrub for BTreeMap<K, T> {
    fn scrub(&mut self, scrubber: &Scrubber) {
        for item in self.values_mut() {
            item.scrub(scrubber);
        }
    }
}

impl fmt::Debug for Scrubber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} spellings of secrets", self.hashes.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::output::Output;

    #[test]
    fn a_secret_is_removed_in_any_spelling_and_where_two_overlap() {
        let mut scrubber = Scrubber::default();
        for secret in ["{\nline-one\n}", "abcdef", "defghi", "pin"] {
            scrubber.add(secret);
        }
        assert_eq!(
            scrubber.scrub("x abcdefghi y line-one").unwrap(),
            "x (sensitive) y (sensitive)"
        );
        assert_eq!(scrubber.scrub("YWJjZGVm").unwrap(), MASK);
        assert!(
            scrubber
                .scrub(&STANDARD.encode("u:{\nline-one\n}"))
                .is_some()
        );
        assert_eq!(scrubber.scrub("pin").unwrap(), MASK);
        assert_eq!(scrubber.scrub("{ spinning }"), None);
    }

    #[test]
    fn exactly_the_characters_of_secrets_are_removed_from_any_text() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let mut word = |length| {
                (0..rng.usize(length))
                    .map(|_| ['a', 'é'][rng.usize(..2)])
                    .collect::<String>()
            };
            let secrets = [word(5..9), word(5..9), word(5..12)];
            let text = word(0..40);
            let mut scrubber = Scrubber::default();
            for secret in &secrets[1..] {
                scrubber.add(secret);
            }
            let mut other = Scrubber::default();
            other.add(&secrets[0]);
            scrubber.extend(other);
            let covers = |from: usize, at: usize| {
                secrets.iter().any(|secret| {
                    text[from..].starts_with(secret) && (from..from + secret.len()).contains(&at)
                })
            };
            let left = text
                .char_indices()
                .filter(|(at, _)| !text.char_indices().any(|(from, _)| covers(from, *at)));
            let scrubbed = scrubber.scrub(&text).unwrap_or(text.clone());
            assert_eq!(
                scrubbed.replace(MASK, ""),
                left.map(|(_, c)| c).collect::<String>()
            );
        }
    }

    #[test]
    fn what_a_sensitive_output_encodes_is_secret_and_its_host_is_not() {
        let kubeconfig = format!(
            "server: the-host\nuser:\n  client-key-data: {}\n",
            STANDARD.encode("hunter2")
        );
        for text in [
            STANDARD.encode("hunter2"),
            STANDARD.encode(kubeconfig),
            r#"{"host": "the-host", "login": {"password": "hunter2"}}"#.into(),
            "Server=the-host;Password=hunter2".into(),
            "postgres://app:hunter2@the-host/db".into(),
        ] {
            let output = Output::unchanged(text.clone().into());
            let mut scrubber = Scrubber::default();
            scrubber.add_outputs(
                &[(
                    "a".into(),
                    Output {
                        sensitive: true,
                        ..output
                    },
                )]
                .into(),
            );
            assert_eq!(
                scrubber.scrub("hunter2 the-host").unwrap(),
                "(sensitive) the-host",
                "{text}"
            );
        }
    }

    #[test]
    fn the_password_of_a_url_is_a_secret_and_its_path_is_not() {
        let mut scrubber = Scrubber::default();
        scrubber.add_password_in("postgres://ci:p@ss/w%zz@db/states");
        scrubber.add_password_in("https://registry/a:module@v1");
        assert_eq!(
            scrubber.scrub("ci:p@ss/w%zz@db module").unwrap(),
            "ci:(sensitive)@db module"
        );
    }
}
