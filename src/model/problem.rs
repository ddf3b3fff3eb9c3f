//! Something wrong in the user's files, with where it is and how to mend it.

use std::{collections::BTreeMap, fmt};

use super::{
    key::KeyPath,
    secret::{Scrub, Scrubber},
    text::{some_of, visible},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Error,
    Warning,
}

/// A file, and as much as is known of the place in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: String,
    pub line: Option<usize>,
    pub key: KeyPath,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    pub severity: Severity,
    pub place: Box<Place>,
    pub message: String,
    pub fix: String,
    /// The clusters or units that the problem affects.
    pub subjects: Vec<String>,
}

impl Place {
    pub fn file(file: impl ToString) -> Self {
        Self {
            file: file.to_string(),
            ..Self::default()
        }
    }

    pub fn line(file: impl ToString, line: usize) -> Self {
        Self {
            line: Some(line),
            ..Self::file(file)
        }
    }

    pub fn error(self, message: impl Into<String>, fix: impl Into<String>) -> Problem {
        Problem {
            severity: Severity::Error,
            place: self.into(),
            message: message.into(),
            fix: fix.into(),
            subjects: vec![],
        }
    }

    pub fn warning(self, message: impl Into<String>, fix: impl Into<String>) -> Problem {
        Problem {
            severity: Severity::Warning,
            ..self.error(message, fix)
        }
    }
}

impl Problem {
    pub fn about(mut self, subject: impl ToString) -> Self {
        self.subjects.push(subject.to_string());
        self
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    /// The message, with the clusters or units that the problem affects.
    pub fn summary(&self) -> String {
        match self.subjects.as_slice() {
            [] => self.message.clone(),
            [only] if format!("/{}", self.place.file).contains(&format!("/{only}/")) => {
                self.message.clone()
            }
            subjects => format!("{} (for {})", self.message, some_of(subjects, 3)),
        }
    }
}

impl Scrub for Problem {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.message.scrub(scrubber);
        self.fix.scrub(scrubber);
    }
}

/// Sorts problems, errors first, and merges those that differ only in their subjects.
pub fn fold(problems: impl IntoIterator<Item = Problem>) -> Vec<Problem> {
    let mut folded: BTreeMap<Problem, Vec<String>> = BTreeMap::new();
    for mut problem in problems {
        let subjects = std::mem::take(&mut problem.subjects);
        folded.entry(problem).or_default().extend(subjects);
    }
    let restore = |(problem, mut subjects): (Problem, Vec<String>)| {
        subjects.sort();
        subjects.dedup();
        Problem {
            subjects,
            ..problem
        }
    };
    folded.into_iter().map(restore).collect()
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Error => "error",
            Self::Warning => "warning",
        })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        if !self.key.is_empty() {
            write!(f, ": {}", self.key)?;
        }
        Ok(())
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = visible(&format!("{}: {}", self.place, self.summary()));
        write!(
            f,
            "{}: {what}\n  fix: {}",
            self.severity,
            visible(&self.fix)
        )
    }
}

/// Problems that stop a command.
#[derive(Debug)]
pub struct Refusal(pub Vec<Problem>);

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", itertools::join(&self.0, "\n"))
    }
}

impl std::error::Error for Refusal {}
