//! The words that anyone can read in the repository. A value that is made of them alone is no secret.

use std::collections::HashSet;

/// What joins words to names, addresses and lines of YAML. A password has other signs too.
const JOINERS: &str = "-_./:\"',=[]{}";
/// A generated password may consist of shorter words by chance.
const TELLING_LENGTH: usize = 3;

#[derive(Default)]
pub struct PlainWords(HashSet<String>);

impl PlainWords {
    pub fn add(&mut self, text: &str) {
        for word in text.split(|character: char| !character.is_alphanumeric()) {
            if !self.0.contains(word) {
                self.0.insert(word.to_owned());
            }
        }
    }

    pub fn has(&self, word: &str) -> bool {
        ["true", "false", "null"].contains(&word) || self.0.contains(word)
    }
}

/// As `payments`, `acme-dev-backups` or `"replicas": 3`, if each of their words `is_known`.
pub fn is_made_of(text: &str, is_known: impl Fn(&str) -> bool) -> bool {
    let words: Vec<&str> = text
        .split(|character: char| character.is_whitespace() || JOINERS.contains(character))
        .filter(|word| !word.is_empty())
        .collect();
    let is_telling = |word: &&&str| word.len() >= TELLING_LENGTH || word.parse::<u8>().is_ok();
    let letters: usize = words.iter().map(|word| word.len()).sum();
    let telling: usize = words.iter().filter(is_telling).map(|word| word.len()).sum();
    (words.len() == 1 || telling * 2 >= letters) && words.iter().all(|word| is_known(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_from_the_repository_are_plain_and_no_generated_password_is() {
        let signs: Vec<char> = ('0'..='9').chain('a'..='z').chain('A'..='Z').collect();
        let mut words = PlainWords::default();
        words.add("team = \"payments\"\nreplicas: 3\nnetwork: 10.0.0.0/16 dev");
        words.add(&itertools::join(&signs, " "));
        let is_plain = |text: &str| is_made_of(text, |word| words.has(word));
        for text in [
            "payments",
            "false",
            "\"replicas\": 3",
            "dev-payments-a",
            "10.0.0.0/16",
        ] {
            assert!(is_plain(text), "{text}");
        }
        assert!(!is_plain("payments-4f7a21") && !is_plain("payments!"));

        let signs = [signs, "-_.:=#$%".repeat(4).chars().collect()].concat();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let password: String = (0..16).map(|_| signs[rng.usize(..signs.len())]).collect();
            assert!(!is_plain(&password), "{password}");
        }
    }
}
