//! Why a unit was skipped, deferred or held, and how that is said to people.

use std::fmt;

use super::id::UnitId;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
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
    /// The unit is frozen. This holds the whole sentence.
    Freeze(String),
    /// A later run will apply it. This holds the whole sentence.
    Waiting(String),
    /// The health check of this wave failed.
    Unhealthy(String),
    /// It was planned in search of a canary, and has changes.
    WaitsForCanary,
    Manual,
    /// Only the resources that `--target` names were applied.
    Targeted,
    /// Removed, and `moved` gives it this id.
    Moved(UnitId),
    /// It is moved from this unit, and its own address holds another state.
    MoveIsBlocked(UnitId),
    /// Moved to this unit, which has been applied on another state.
    MovedTooLate(UnitId),
    /// It would be built from nothing, and is like a removed unit. With the entry of `moved` that would say so.
    SeemsRenamed(String),
    /// It would be built from nothing, and this entry of `to_confirm` is about it.
    AddressIsAGuess(String),
    /// It would be built from nothing, and was in the repository before the config was.
    OlderThanTheConfig,
    /// Its state holds many clusters, and its plan may change this one, which is frozen.
    ChangesFrozenCluster(String),
    /// An edit of `waves` took it out of this wave's place, and so past a bake, an approval or a freeze.
    SkipsAGuard(String),
    /// `exec` has changed its state, and a plan that nobody is shown deletes from it.
    DeletesAfterExec,
    /// Removed, and this unit has resources with the same ids, which may or may not be the same resources.
    MayShareResources(UnitId),
}

const CONSENT: &str = "pass --allow-destroy, or label the pull request fleetrun:destroy";
const IF_NEW: &str = "or if it is new, list it in `from_scratch`";
const MEND_STATE: &str = "correct its backend or workspace, or copy the state there; if this is meant, as after `init -migrate-state`, run `fleetrun forget` on it first";

impl fmt::Display for Reason {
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
            Self::Freeze(text) | Self::Waiting(text) => f.write_str(text),
            Self::Unhealthy(wave) => write!(f, "the health check of wave {wave} failed"),
            Self::WaitsForCanary => f.write_str("waits for the canary"),
            Self::Manual => f.write_str("it is manual, so it is applied only when it is named"),
            Self::Targeted => f.write_str("only its targets were applied, so it stays due"),
            Self::Moved(unit) => write!(f, "moved to {unit}"),
            Self::MoveIsBlocked(unit) => write!(
                f,
                "it is moved from {unit}, and its own address holds another state; empty that, or to keep it instead, forget {unit} and remove the entry from `moved`"
            ),
            Self::MovedTooLate(unit) => write!(
                f,
                "moved to {unit}, which has been applied with a state of its own; remove the entry from `moved`, and then destroy or forget this unit"
            ),
            Self::SeemsRenamed(entry) => write!(
                f,
                "it would be built from nothing, and seems to be renamed; add `moved: [{entry}]` to fleetrun.yaml, {IF_NEW}"
            ),
            Self::AddressIsAGuess(entry) => write!(
                f,
                "it would be built from nothing, and `to_confirm` still says: {entry}; settle that and remove the entry, {IF_NEW}"
            ),
            Self::OlderThanTheConfig => write!(
                f,
                "it would be built from nothing, and it was in the repository before fleetrun.yaml; correct its backend or workspace, {IF_NEW}"
            ),
            Self::ChangesFrozenCluster(cluster) => {
                write!(f, "its plan may change {cluster}, which is frozen; take that change back, or end the freeze")
            }
            Self::SkipsAGuard(wave) => write!(
                f,
                "an edit of `waves` has moved it past a bake, an approval or a freeze that it had in wave {wave}; undo that, or if it is meant, {CONSENT}"
            ),
            Self::DeletesAfterExec => write!(
                f,
                "`exec` has changed its state, and this plan deletes from it, perhaps what was imported; read the plan, and if it is meant, {CONSENT}"
            ),
            Self::MayShareResources(unit) => write!(
                f,
                "removed from the config, and {unit} has resources with the same ids; if its state went there, forget it, and if not, destroy it with `fleetrun exec`"
            ),
            Self::Excluded => f.write_str("its Terragrunt config excludes it"),
            Self::Interrupted => f.write_str("the run was interrupted"),
        }
    }
}
