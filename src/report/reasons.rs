//! The words for each reason, and for the edits that reasons name.

use std::fmt;

use crate::{
    model::{
        edit::{EditName, Subject},
        key::KeyPath,
        reason::{Countdown, Evidence, Reason},
    },
    repo::config::BLANK,
    rollout::{overview::WaveReason, status::RowReason},
};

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
            Self::BatchStopped(wave) => write!(f, "wave {wave} is stopped until its failed units succeed"),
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
            Self::LacksInput(name) => write!(f, "its last apply was given {name}, and this one is not; set that, or if it is meant, {CONSENT}"),
            Self::MayShareResources(unit) => write!(
                f,
                "removed from the config, and {unit} has resources with the same ids; if its state went there, forget it, and if not, destroy it with `fleetrun exec`"
            ),
            Self::HasBlanks => write!(f, "its config still says {BLANK}, so its state is not known"),
 Self::Excluded => f.write_str("its Terragrunt config excludes it"),
            Self::Interrupted => f.write_str("the run was interrupted"),
            Self::PlanChanged => f.write_str("its plan has changed since it was confirmed"),
            Self::NotStepwise { path, from, to } => write!(
                f,
                "{path} is stepwise, and would go from {from} to {to}; go up one minor version at a time, and never down"
            ),
            Self::Frozen { on, until, why } => {
                write!(f, "its {on} is frozen")?;
                if let Some(until) = until {
                    write!(f, " until {until}")?;
                }
                if let Some(why) = why {
                    write!(f, ": {why}")?;
                }
                if on == "removal" {
                    f.write_str("; it was frozen when it was removed, so restore it, end the freeze, and then remove it")?;
                }
                Ok(())
            }
            Self::Paused { wave, by, why } => write!(f, "wave {wave} was paused by {by}: {why}"),
            Self::WindowClosed { wave, opens } => write!(f, "the window of wave {wave} opens at {opens}"),
            Self::EarlierWave(Evidence { edit, wave }, unit) => {
                write!(f, "waits for {edit} to reach {unit} in wave {wave}")
            }
            Self::FailedEarlier(Evidence { edit, wave }, unit) => {
                write!(f, "wave {wave} did not succeed: {edit} failed in {unit}")
            }
            Self::FailedHealth(Evidence { edit, wave }) => write!(
                f,
                "{edit} failed the health check of wave {wave}, and runs there no longer; replace it here too, or promote it"
            ),
            Self::TakenBack(Evidence { edit, wave }, unit) => write!(
                f,
                "{edit} was taken back from {unit}, and no unit of wave {wave} has it; revert it here too, or promote it"
            ),
            Self::Replaced(Evidence { edit, wave }, unit) => write!(
                f,
                "{edit} was replaced in {unit} before wave {wave} had proven it; replace it here too, or promote it"
            ),
            Self::Untried(Evidence { edit, wave }, unit) => write!(
                f,
                "{edit} has run nowhere in wave {wave}, as {unit} is frozen, manual or removed; apply it there, or promote it"
            ),
            Self::Baking(Evidence { edit, wave }, countdown) => write!(f, "{edit} has run in {wave} for {countdown}"),
            Self::EarlierBatch(Evidence { edit, wave }) => {
                write!(f, "waits for {edit} to reach an earlier batch of wave {wave}")
            }
            Self::Soaking(Evidence { edit, wave }, countdown) => {
                write!(f, "{edit} has run in an earlier batch of {wave} for {countdown}")
            }
            Self::AwaitsHealth(wave) => {
                write!(f, "waits for the health check of wave {wave}, which the next apply runs")
            }
            Self::Aborted { change, by, why } => {
                write!(f, "{change} was aborted by {by}: {why}; revert it or replace its values, or resume it")
            }
            Self::PauseIsQueued => f.write_str("a pause or an abort was waiting for a runner, so its job made way"),
            Self::NoCommitToStartFrom => f.write_str(
                "it was last applied with edits that no commit has, so no change can be added to that or taken off it; merge what it is to run",
            ),
            Self::GoneBack(edit) => write!(f, "a later commit has gone back on {edit}, and cannot be applied yet"),
            Self::KeepsValue(Evidence { edit, wave }, _) => {
                write!(f, "{wave} keeps {edit} until it is proven, since later units have waited so long")
            }
            Self::CannotSkip(edit) => write!(
                f,
                "it must be applied with {edit} before it goes further, and no commit with that can be used; bring it back on main"
            ),
            Self::WaveUnderWay(wave) => write!(f, "waits for wave {wave}"),
            Self::AwaitsUnit(unit) => write!(f, "waits for {unit} to be applied"),
            Self::AwaitsRemoval(unit) => write!(f, "waits for {unit}, which is removed and needs it, to be destroyed"),
            Self::Reserved => f.write_str("a run has taken it on, and has not finished it"),
            Self::ReservedBy(by) => write!(f, "{by} applies it with `apply --remote`"),
            Self::AwaitsApproval(environment) => write!(f, "a run applies it once that is approved in {environment}"),
            Self::AwaitsAcceptance(id) => write!(f, "plan {id} awaits acceptance"),
            Self::NoProgress => f.write_str("work is ready, and the last runs did none of it"),
            Self::WaveReserved(wave) => write!(f, "waits for the run that is applying wave {wave}"),
            Self::Declined(wave) => write!(f, "the last run of wave {wave} was rejected or cancelled"),
            Self::JobsLost(wave) => write!(f, "a job of wave {wave} has twice ended without a result"),
            Self::LastAttemptFailed => f.write_str("its last attempt failed"),
            Self::LastPlanHeld => f.write_str("its last plan was held"),
            Self::LastPlanDeferred => f.write_str("it needs an output that is yet to be applied"),
            Self::ConfigChanged => f.write_str("its config has changed since this run began, so a later run applies it"),
            Self::NewerConfigHasErrors => f.write_str("the config has changed since this run began, and now has errors"),
            Self::OutOfTime => f.write_str("its job had too little time left, so a later run applies it"),
            Self::FailuresUnknown => {
                f.write_str("its job could not learn how many clusters have failed, so a later run applies it")
            }
            Self::NoApproval(gate) => write!(f, "the ledger has no approval in {gate} for these commits"),
            Self::SelfApproved { login, environment } => write!(
                f,
                "{login} approved a change that they merged or asked for, and {environment} prevents self-review; start the apply again, and have someone else approve it"
            ),
        }
    }
}

impl fmt::Display for WaveReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.unit, &self.reason, &self.output) {
            (Some(unit), Reason::LastPlanHeld, _) => write!(f, "{unit} is held"),
            (Some(unit), Reason::LastAttemptFailed, _) => write!(f, "{unit} failed"),
            (Some(unit), reason, _) => write!(f, "{unit}: {reason}"),
            (None, reason, Some(output)) => write!(
                f,
                "{reason}: {}",
                output.lines().next_back().unwrap_or_default()
            ),
            (
                None,
                reason @ (Reason::Baking(_, countdown) | Reason::Soaking(_, countdown)),
                None,
            ) => {
                write!(f, "{reason}, until {}", countdown.until)
            }
            (None, reason, None) => reason.fmt(f),
        }
    }
}

impl fmt::Display for RowReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Waits(reason) => reason.fmt(f),
            Self::IsDue(text) => f.write_str(text),
        }
    }
}

/// `kubernetes.version 1.31 (#412)`.
impl fmt::Display for EditName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match &self.subject {
            Subject::Request => return f.write_str("this apply"),
            Subject::Presence if self.is_a_removal => "the removal".to_owned(),
            Subject::Presence => "the first apply".to_owned(),
            Subject::Commit(_) => "the change".to_owned(),
            Subject::Setting(path) | Subject::Config(path) => KeyPath::from_iter(path).to_string(),
            Subject::File(name)
            | Subject::Argument(name)
            | Subject::Block(name)
            | Subject::Fallback(name) => name.clone(),
        };
        match (&self.subject, &self.value) {
            (Subject::Presence | Subject::Commit(_), _) => f.write_str(&what)?,
            _ if self.is_a_removal => write!(f, "the removal of {what}")?,
            (_, Some(value)) => write!(f, "{what} {value}")?,
            (_, None) => f.write_str(&what)?,
        }
        match (self.pull, &self.commit) {
            (Some(pull), _) => write!(f, " (#{pull})"),
            (None, Some(commit)) => write!(f, " ({})", commit.short()),
            (None, None) => f.write_str(" (not committed)"),
        }
    }
}

/// `20 h of 48`.
impl fmt::Display for Countdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = self.until.0.saturating_sub(self.since.0);
        let passed = self.now.0.saturating_sub(self.since.0);
        let is_fitting =
            |(seconds, _): &(u64, &str)| whole >= 2 * seconds && whole.is_multiple_of(*seconds);
        let (seconds, unit) = [(3600, "h"), (60, "min")]
            .into_iter()
            .find(is_fitting)
            .unwrap_or((1, "s"));
        write!(f, "{} {unit} of {}", passed / seconds, whole / seconds)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::model::{id::PullNumber, time::Moment};

    fn baking(passed: u64, whole: u64) -> Reason {
        let edit = EditName {
            subject: Subject::Setting(vec!["kubernetes".into(), "version".into()]),
            value: Some("1.31".into()),
            is_a_removal: false,
            commit: None,
            pull: Some(PullNumber(412)),
        };
        let countdown = Countdown {
            since: Moment(0),
            now: Moment(passed),
            until: Moment(whole),
        };
        Reason::Baking(
            Evidence {
                edit: Arc::new(edit),
                wave: "staging".into(),
            },
            countdown,
        )
    }

    #[test]
    fn a_bake_names_the_edit_and_its_change() {
        let reason = baking(20 * 3600 + 5, 48 * 3600);
        assert_eq!(
            reason.to_string(),
            "kubernetes.version 1.31 (#412) has run in staging for 20 h of 48"
        );
        assert_eq!(reason.code(), "baking");
    }

    #[test]
    fn a_short_bake_is_counted_in_smaller_steps() {
        assert!(baking(600, 3600).to_string().ends_with("10 min of 60"));
        assert!(baking(3, 90).to_string().ends_with("3 s of 90"));
    }
}
