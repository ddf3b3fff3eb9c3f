//! A change as people know it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::{
    id::{CommitId, PullNumber},
    secret::{Scrub, Scrubber},
    text::{shorten, visible},
};

const MAX_TITLE_CHARS: usize = 100;

/// A merge to main. With neither a commit nor a pull request, it is a request by hand, or is not committed.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ChangeName {
    /// Its last commit.
    pub commit: Option<CommitId>,
    pub pull: Option<PullNumber>,
    pub title: String,
}

impl ChangeName {
    /// What to type for it in a command.
    pub fn argument(&self) -> Option<String> {
        match (self.pull, &self.commit) {
            (Some(pull), _) => Some(format!("#{pull}")),
            (None, Some(commit)) => Some(commit.short().to_owned()),
            (None, None) => None,
        }
    }
}

/// `#412 (Upgrade to 1.31)`.
impl fmt::Display for ChangeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.argument() {
            Some(argument) if self.title.is_empty() => f.write_str(&argument),
            Some(argument) => write!(f, "{argument} ({})", self.title),
            None => f.write_str(&self.title),
        }
    }
}

impl Scrub for ChangeName {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.title.scrub(scrubber);
    }
}

/// A title as the ledger keeps it.
pub fn title(text: &str) -> String {
    shorten(&visible(text.trim()), MAX_TITLE_CHARS)
}

/// The title in a commit's message, and the pull request that it names as GitHub's merge or squash does.
pub fn title_in(message: &str) -> (String, Option<PullNumber>) {
    let mut lines = message.lines().filter(|line| !line.trim().is_empty());
    let first = lines.next().unwrap_or_default();
    if let Some(rest) = first.strip_prefix("Merge pull request #")
        && let Some(Ok(number)) = rest.split(' ').next().map(str::parse)
    {
        return (
            title(lines.next().unwrap_or(first)),
            Some(PullNumber(number)),
        );
    }
    if let Some((start, number)) = first
        .strip_suffix(')')
        .and_then(|start| start.rsplit_once(" (#"))
        && let Ok(number) = number.parse()
    {
        return (title(start), Some(PullNumber(number)));
    }
    (title(first), None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_title_is_read_from_each_kind_of_merge() {
        for (message, expected, pull) in [
            ("Upgrade\n\nWhy.", "Upgrade", None),
            ("Upgrade (#412)\r\n", "Upgrade", Some(412)),
            ("Upgrade (#next)", "Upgrade (#next)", None),
            (
                "Merge pull request #7 from a/b\n\nUpgrade",
                "Upgrade",
                Some(7),
            ),
            ("", "", None),
        ] {
            assert_eq!(
                title_in(message),
                (expected.to_owned(), pull.map(PullNumber))
            );
        }
    }
}
