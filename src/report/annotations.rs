//! Workflow commands that pin an error to its file and line in the pull request.

use itertools::Itertools;

use super::Report;
use crate::model::{outcome::Status, problem::Severity, text::shorten};

/// The runner keeps this many of each severity for a step.
const MOST: usize = 10;

struct Annotation<'a> {
    severity: Severity,
    file: Option<&'a str>,
    line: Option<usize>,
    title: &'a str,
    message: String,
}

pub fn of(report: &Report) -> Vec<String> {
    let mut annotations = Vec::new();
    if let Some(failure) = &report.failure {
        annotations.push(Annotation {
            severity: Severity::Error,
            file: None,
            line: None,
            title: "fleetrun",
            message: failure.clone(),
        });
    }
    for problem in &report.problems {
        let key = if problem.place.key.is_empty() {
            String::new()
        } else {
            format!("{}: ", problem.place.key)
        };
        annotations.push(Annotation {
            severity: problem.severity,
            file: Some(&problem.place.file),
            line: problem.place.line,
            title: "fleetrun",
            message: format!("{key}{}\nfix: {}", problem.summary(), problem.fix),
        });
    }
    let unit_errors = report
        .outcomes
        .iter()
        .filter(|outcome| outcome.status != Status::Deferred)
        .flat_map(|outcome| &outcome.errors);
    // Hundreds of clusters fail at one line of a shared root.
    for error in unit_errors.unique_by(|error| (&error.file, error.line, &error.summary)) {
        annotations.push(Annotation {
            severity: Severity::Error,
            file: error.file.as_deref(),
            line: error.line,
            title: &error.summary,
            message: format!("{}\n{}", error.summary, error.detail),
        });
    }
    let errors = annotations
        .iter()
        .filter(|annotation| annotation.severity == Severity::Error);
    let warnings = annotations
        .iter()
        .filter(|annotation| annotation.severity != Severity::Error);
    errors
        .take(MOST)
        .chain(warnings.take(MOST))
        .map(Annotation::command)
        .collect()
}

impl Annotation<'_> {
    fn command(&self) -> String {
        let mut properties = Vec::new();
        if let Some(file) = self.file {
            properties.push(format!("file={}", property(file)));
        }
        if let Some(line) = self.line {
            properties.push(format!("line={line}"));
        }
        properties.push(format!("title={}", property(&shorten(self.title, 200))));
        let message = data(&shorten(self.message.trim_end(), 4000));
        format!("::{} {}::{message}", self.severity, properties.join(","))
    }
}

pub fn data(text: &str) -> String {
    text.replace('%', "%25")
        .replace('\r', "%0D")
        .replace('\n', "%0A")
        .replace("##[", "## [")
}

fn property(text: &str) -> String {
    data(text).replace(':', "%3A").replace(',', "%2C")
}
