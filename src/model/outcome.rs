//! What became of one unit in a run.

use std::fmt;

use super::{
    id::UnitId,
    plan::{Change, Counts, Plan},
    problem::Problem,
    reason::Reason,
    secret::{Scrub, Scrubber},
    text::{MAX_LINE_CHARS, shorten},
};

const MAX_REMARK_CHARS: usize = 8000;
const MAX_ERROR_LINES: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Failed,
    Held,
    Applied,
    Destroyed,
    Changes,
    Deferred,
    NoChanges,
    Skipped,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub id: UnitId,
    pub status: Status,
    pub plan: Option<Plan>,
    /// Why the unit was not run to the end.
    pub cause: Option<Reason>,
    pub errors: Vec<Diagnostic>,
    /// Why the unit was selected.
    pub reasons: Vec<String>,
    pub wave: Option<String>,
    /// The unit's names and ids, by what they name: `region`, `eastus`.
    pub names: Vec<(String, String)>,
    pub is_cluster: bool,
    /// Addresses that would be destroyed, and may be only with consent.
    pub protected: Vec<String>,
    pub remarks: Vec<Remark>,
}

/// What is said of a plan by others than the tool.
#[derive(Clone, Debug)]
pub struct Remark {
    pub kind: RemarkKind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemarkKind {
    /// Of a policy.
    Denial,
    /// Of a policy.
    Warning,
    /// A change that no review covers.
    Unreviewed,
    /// Markdown from a hook.
    Note,
    /// What OpenTofu or Terraform warned of while it planned.
    ToolWarning,
}

/// How a unit ends when it is not planned or applied to the end.
pub enum Stop {
    Skipped(Reason),
    /// The unit can run once something else has been applied.
    Deferred(Reason),
    /// Its plan fails, and may succeed once this upstream has been applied.
    FailsUntilApplied(UnitId, Vec<Diagnostic>),
    /// A person must act first.
    Held(Reason),
    Failed(Vec<Diagnostic>),
}

/// An error in the tool's own words.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Diagnostic {
    pub summary: String,
    pub detail: String,
    /// From the repository's top.
    pub file: Option<String>,
    pub line: Option<usize>,
}

impl Outcome {
    pub fn new(id: UnitId, status: Status) -> Self {
        Self {
            id,
            status,
            plan: None,
            cause: None,
            errors: Vec::new(),
            reasons: Vec::new(),
            wave: None,
            names: Vec::new(),
            is_cluster: false,
            protected: Vec::new(),
            remarks: Vec::new(),
        }
    }

    pub fn stopped(id: UnitId, stop: Stop) -> Self {
        let mut outcome = Self::new(id, Status::Failed);
        outcome.stop(stop);
        outcome
    }

    pub fn failed(id: UnitId, error: Diagnostic) -> Self {
        Self::stopped(id, error.into())
    }

    /// Keeps the plan and the remarks, which the report shows however the unit ends.
    pub fn stop(&mut self, stop: Stop) {
        self.status = match stop {
            Stop::Skipped(_) => Status::Skipped,
            Stop::Deferred(_) | Stop::FailsUntilApplied(..) => Status::Deferred,
            Stop::Held(_) => Status::Held,
            Stop::Failed(_) => Status::Failed,
        };
        match stop {
            Stop::Skipped(cause) | Stop::Deferred(cause) | Stop::Held(cause) => {
                self.cause = Some(cause);
                self.errors = Vec::new();
            }
            Stop::FailsUntilApplied(upstream, errors) => {
                self.cause = Some(Reason::WaitsFor(upstream, Vec::new()));
                self.errors = errors;
            }
            Stop::Failed(errors) => {
                self.cause = None;
                self.errors = errors;
            }
        }
    }

    /// Whether the unit was removed, and another unit now has its state.
    pub fn has_moved(&self) -> bool {
        matches!(self.cause, Some(Reason::StateTakenOver(_)))
    }

    /// Whether the unit was removed, and another unit has its state or is to have it.
    pub fn is_a_move(&self) -> bool {
        self.has_moved()
            || matches!(
                self.cause,
                Some(Reason::Moved(_) | Reason::StateAwaitsApply(_))
            )
    }

    /// The cause and the errors, as text.
    pub fn problem(&self) -> String {
        let cause = self.cause.iter().map(ToString::to_string);
        itertools::join(
            cause.chain(self.errors.iter().map(ToString::to_string)),
            "\n",
        )
    }

    pub fn remarks(&self, kind: RemarkKind) -> impl Iterator<Item = &str> {
        self.remarks
            .iter()
            .filter(move |remark| remark.kind == kind)
            .map(|remark| remark.text.as_str())
    }

    /// A deferred unit is normal in a plan. In an apply it means that work is left undone.
    pub fn fails_the_run(&self, applying: bool) -> bool {
        match self.status {
            Status::Failed | Status::Held => true,
            Status::Deferred => applying,
            _ => matches!(
                self.cause,
                Some(Reason::Interrupted | Reason::Superseded | Reason::Unhealthy(_))
            ),
        }
    }

    pub fn changes(&self) -> &[Change] {
        self.plan.as_ref().map_or(&[], |plan| &plan.changes)
    }

    pub fn counts(&self) -> Option<Counts> {
        self.plan.as_ref().map(|plan| Counts::of(&plan.changes))
    }

    /// Cuts long remarks and errors. Call it after scrubbing, since a secret that is cut in two would no longer be found.
    pub fn shorten(&mut self) {
        for remark in &mut self.remarks {
            remark.text = shorten(&remark.text, MAX_REMARK_CHARS);
        }
        for text in self
            .errors
            .iter_mut()
            .flat_map(|error| [&mut error.summary, &mut error.detail])
        {
            let mut lines: Vec<String> = text
                .lines()
                .map(|line| shorten(line, MAX_LINE_CHARS))
                .collect();
            if lines.len() > MAX_ERROR_LINES {
                lines.splice(
                    MAX_ERROR_LINES / 2..lines.len() - MAX_ERROR_LINES / 2,
                    ["…".to_owned()],
                );
            }
            *text = lines.join("\n");
        }
    }
}

impl Scrub for Outcome {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.reasons.scrub(scrubber);
        if let Some(reason) = &mut self.cause {
            reason.scrub(scrubber);
        }
        for error in &mut self.errors {
            error.summary.scrub(scrubber);
            error.detail.scrub(scrubber);
        }
        for remark in &mut self.remarks {
            remark.text.scrub(scrubber);
        }
        for address in &mut self.protected {
            scrubber.scrub_keys(address);
        }
        let Some(plan) = &mut self.plan else { return };
        plan.members.scrub(scrubber);
        for check in &mut plan.failed_checks {
            scrubber.scrub_keys(&mut check.address);
            check.message.scrub(scrubber);
        }
        for change in plan.changes.iter_mut().chain(&mut plan.drift) {
            if let Some(address) = &mut change.moved_from {
                scrubber.scrub_keys(address);
            }
            scrubber.scrub_keys(&mut change.address);
            change.rewrite(&mut |text: &mut String| text.scrub(scrubber));
        }
    }
}

impl Diagnostic {
    /// The error with all of its causes.
    pub fn of_error(error: anyhow::Error) -> Self {
        Self::new(format!("{error:#}"), "")
    }

    pub fn new(summary: impl Into<String>, detail: impl Into<String>) -> Self {
        Self {
            summary: summary.into(),
            detail: detail.into(),
            ..Self::default()
        }
    }
}

impl From<Problem> for Diagnostic {
    fn from(
        Problem {
            place,
            message,
            fix,
            ..
        }: Problem,
    ) -> Self {
        let summary = if place.key.is_empty() {
            message
        } else {
            format!("{}: {message}", place.key)
        };
        Self {
            summary,
            detail: format!("fix: {fix}"),
            file: Some(place.file),
            line: place.line,
        }
    }
}

impl Stop {
    /// How a unit ends if the run ends while the unit waits.
    pub fn of_wait(reason: Reason) -> Self {
        match reason {
            Reason::WaitsFor(..) | Reason::WaitsForWave(_) => Self::Deferred(reason),
            _ => Self::Skipped(reason),
        }
    }
}

impl From<Vec<Diagnostic>> for Stop {
    fn from(errors: Vec<Diagnostic>) -> Self {
        Self::Failed(errors)
    }
}

impl From<Diagnostic> for Stop {
    fn from(error: Diagnostic) -> Self {
        Self::Failed(vec![error])
    }
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Diagnostic::from(problem).into()
    }
}

impl std::error::Error for Diagnostic {}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Error: {}", self.summary)?;
        if let Some((file, line)) = self.file.as_ref().zip(self.line) {
            write!(f, "\n  at {file}:{line}")?;
        }
        if self.detail.is_empty() {
            Ok(())
        } else {
            write!(f, "\n{}", self.detail.trim_end())
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Failed => "failed",
            Self::Held => "held",
            Self::Applied => "applied",
            Self::Destroyed => "destroyed",
            Self::Changes => "changes",
            Self::Deferred => "deferred",
            Self::NoChanges => "no changes",
            Self::Skipped => "skipped",
        })
    }
}
