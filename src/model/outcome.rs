//! What became of one unit in a run.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    id::UnitId,
    plan::{Change, Counts, Plan},
    secret::{Scrub, Scrubber},
    text::{MAX_LINE_CHARS, shorten},
};

const MAX_REMARK_CHARS: usize = 8000;
const MAX_ERROR_LINES: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub id: UnitId,
    pub status: Status,
    pub plan: Option<Plan>,
    /// Why it was not run to the end.
    pub cause: Option<Cause>,
    pub errors: Vec<Diagnostic>,
    /// Why it was selected.
    pub reasons: Vec<String>,
    pub wave: Option<String>,
    /// Its own names and ids, by what they name: `region`, `eastus`.
    pub names: Vec<(String, String)>,
    pub is_cluster: bool,
    /// Addresses that would be destroyed and whose type `protect` lists.
    pub protected: Vec<String>,
    #[serde(default)]
    pub remarks: Vec<Remark>,
}

/// What is said of a plan by others than the tool.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remark {
    pub kind: RemarkKind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RemarkKind {
    /// Of a policy.
    Denial,
    /// Of a policy.
    Warning,
    /// A change that no review covers.
    Unreviewed,
    /// Markdown from a hook.
    Note,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    /// With the outputs that it lacks, if particular ones.
    WaitsFor(UnitId, Vec<String>),
    WaitsForWave(String),
    InputsUnchanged,
    UpstreamStopped(UnitId),
    WaveStopped(String),
    NeedsConsent,
    Immutable(String),
    Removed,
    Excluded,
    Interrupted,
    Unreviewed,
    Denied,
    Frozen,
    /// A newer commit has been applied, or has taken over.
    Superseded,
    /// With the wave's name.
    BatchStopped(String),
    RemovalNeedsConsent,
    /// Removed, and its state belongs to this other unit.
    StateTakenOver(UnitId),
    /// Removed, and this dependent has yet to be destroyed.
    StillNeededBy(UnitId),
    /// Drift cannot be told from a half-done apply.
    Unsettled,
    /// Its state is not as the ledger has it.
    StateIsEmpty,
    StateIsAnother,
    StateIsOlder,
    /// New, and on the backend of this removed unit, whose state is not there.
    StateOfRemovedIsMissing(UnitId),
    /// With the unit whose state it is.
    StateIsOwned(UnitId),
    /// This other unit's state cannot be read, and may be the same one.
    StateMayBeOwned(UnitId),
    /// With where the state is that an earlier apply could not save.
    StateIsUnsaved(String),
    /// Removed, and its state has passed to this unit, which the ledger does not have yet.
    StateAwaitsApply(UnitId),
    /// Removed, and this unit, whose state cannot be read, may have taken its state over.
    StateMayBeTakenOver(UnitId),
    PreventsDestroy,
}

/// An error in the tool's own words.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Diagnostic {
    pub summary: String,
    pub detail: String,
    /// From the repository's top.
    pub file: Option<String>,
    pub line: Option<usize>,
}

impl Outcome {
    pub fn new(id: UnitId, status: Status) -> Self {
        let (plan, cause, errors, reasons, wave, names, protected, remarks) = Default::default();
        Self { id, status, plan, cause, errors, reasons, wave, names, is_cluster: false, protected, remarks }
    }

    pub fn stopped(id: UnitId, status: Status, cause: Cause) -> Self {
        Self { cause: Some(cause), ..Self::new(id, status) }
    }

    pub fn failed(id: UnitId, error: Diagnostic) -> Self {
        Self { errors: vec![error], ..Self::new(id, Status::Failed) }
    }

    pub fn remarks(&self, kind: RemarkKind) -> impl Iterator<Item = &str> {
        self.remarks.iter().filter(move |remark| remark.kind == kind).map(|remark| remark.text.as_str())
    }

    /// Whether it makes the command fail. `applying` tells an apply from a plan.
    pub fn is_trouble(&self, applying: bool) -> bool {
        match self.status {
            Status::Failed | Status::Held => true,
            Status::Deferred => applying,
            _ => matches!(self.cause, Some(Cause::Interrupted | Cause::Superseded)),
        }
    }

    pub fn changes(&self) -> &[Change] {
        self.plan.as_ref().map_or(&[], |plan| &plan.changes)
    }

    pub fn counts(&self) -> Option<Counts> {
        self.plan.as_ref().map(|plan| Counts::of(&plan.changes))
    }

    /// After scrubbing, since a secret that is cut in two would no longer be found.
    pub fn shorten(&mut self) {
        self.remarks.iter_mut().for_each(|remark| remark.text = shorten(&remark.text, MAX_REMARK_CHARS));
        for text in self.errors.iter_mut().flat_map(|error| [&mut error.summary, &mut error.detail]) {
            let mut lines: Vec<String> = text.lines().map(|line| shorten(line, MAX_LINE_CHARS)).collect();
            if lines.len() > MAX_ERROR_LINES {
                lines.splice(MAX_ERROR_LINES / 2..lines.len() - MAX_ERROR_LINES / 2, ["…".to_owned()]);
            }
            *text = lines.join("\n");
        }
    }
}

impl Scrub for Outcome {
    fn scrub(&mut self, scrubber: &Scrubber) {
        let mut scrub = |text: &mut String| text.scrub(scrubber);
        self.reasons.iter_mut().for_each(scrub);
        self.errors.iter_mut().flat_map(|error| [&mut error.summary, &mut error.detail]).for_each(scrub);
        self.remarks.iter_mut().map(|remark| &mut remark.text).for_each(scrub);
        self.protected.iter_mut().for_each(|address| scrubber.scrub_keys(address));
        let Some(plan) = &mut self.plan else { return };
        plan.members.iter_mut().for_each(scrub);
        for check in &mut plan.failed_checks {
            scrubber.scrub_keys(&mut check.address);
            scrub(&mut check.message);
        }
        for change in plan.changes.iter_mut().chain(&mut plan.drift) {
            change.moved_from.iter_mut().chain([&mut change.address]).for_each(|address| scrubber.scrub_keys(address));
            change.rewrite(&mut scrub);
        }
    }
}

impl Diagnostic {
    pub fn new(summary: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { summary: summary.into(), detail: detail.into(), ..Self::default() }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Error: {}", self.summary)?;
        if let Some((file, line)) = self.file.as_ref().zip(self.line) {
            write!(f, "\n  at {file}:{line}")?;
        }
        if self.detail.is_empty() { Ok(()) } else { write!(f, "\n{}", self.detail.trim_end()) }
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

const CONSENT: &str = "pass --allow-destroy, or label the pull request fleetrun:destroy";
const MEND_STATE: &str = "correct its backend or workspace, or copy the state there; if this is meant, as after `init -migrate-state`, run `fleetrun forget` on it first";

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WaitsFor(unit, outputs) if outputs.is_empty() => write!(f, "waits for {unit} to be applied"),
            Self::WaitsFor(unit, outputs) => write!(f, "waits for {} from {unit}", outputs.join(", ")),
            Self::WaitsForWave(wave) => write!(f, "waits for wave {wave}"),
            Self::InputsUnchanged => f.write_str("no output that it consumes changes"),
            Self::UpstreamStopped(unit) => write!(f, "{unit} did not succeed"),
            Self::WaveStopped(wave) => write!(f, "wave {wave} did not succeed"),
            Self::NeedsConsent => write!(f, "would destroy a protected resource; {CONSENT}"),
            Self::Immutable(path) => {
                write!(f, "{path} is immutable, and differs from the last apply; {CONSENT}")
            }
            Self::Removed => {
                write!(f, "removed from the config; for the apply to destroy all that it holds, {CONSENT}")
            }
            Self::RemovalNeedsConsent => {
                write!(f, "removed from the config; to destroy it, {CONSENT}; to keep it, forget it")
            }
            Self::StateTakenOver(unit) => write!(f, "removed from the config; its state now belongs to {unit}"),
            Self::StillNeededBy(unit) => write!(f, "removed from the config; {unit} must be destroyed first"),
            Self::Unreviewed => f.write_str("its plan goes beyond what was reviewed"),
            Self::Denied => f.write_str("a policy denies its plan"),
            Self::Frozen => f.write_str("its cluster is frozen"),
            Self::Superseded => f.write_str("superseded by a newer commit or run"),
            Self::BatchStopped(wave) => write!(f, "wave {wave} stopped before its turn"),
            Self::Unsettled => f.write_str("an apply of it is pending or did not finish"),
            Self::StateIsEmpty => write!(f, "it has been applied, and its state is now empty; {MEND_STATE}"),
            Self::StateIsAnother => write!(f, "its state has another lineage than when it was applied; {MEND_STATE}"),
            Self::StateIsOlder => write!(f, "its state is an older copy than the one last applied; {MEND_STATE}"),
            Self::StateOfRemovedIsMissing(unit) => write!(
                f,
                "it takes over from {unit}, whose state is not there; correct its backend, or recover that state; to start afresh, forget {unit}"
            ),
            Self::StateIsOwned(unit) => write!(
                f,
                "its state, or a copy of it, belongs to {unit}; give it a backend key and a state of its own, or if it is to take over, remove {unit}"
            ),
            Self::StateMayBeOwned(unit) => write!(
                f,
                "it would delete from a state that may belong to {unit}, whose own cannot be read here; apply {unit} first"
            ),
            Self::StateIsUnsaved(place) => write!(
                f,
                "an earlier apply could not save its state, which is in {place}; push that with `fleetrun recover`, or to do without it, delete it and forget the unit"
            ),
            Self::StateAwaitsApply(unit) => {
                write!(f, "removed from the config; its state now belongs to {unit}, which is yet to be applied")
            }
            Self::StateMayBeTakenOver(unit) => write!(
                f,
                "removed from the config; {unit} may have taken its state over, and its own cannot be read here; apply {unit} first"
            ),
            Self::PreventsDestroy => f.write_str(
                "removed from the config, and its Terragrunt config forbids destroying it; restore it and apply it without that setting, or forget it",
            ),
            Self::Excluded => f.write_str("its Terragrunt config excludes it"),
            Self::Interrupted => f.write_str("the run was interrupted"),
        }
    }
}
