//! Why a unit does not start, and how that is said to people.

use std::fmt;

use crate::{
    model::{id::UnitId, outcome::Stop, reason::Reason, time::Moment},
    repo::config::freeze::Freeze,
    rollout::ledger::Ending,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Wait {
    /// With what is frozen: `cluster`, `stack`, `wave`, or the `removal` of a unit whose freeze was deleted with it.
    Frozen(&'static str, Freeze),
    Excluded,
    Manual,
    Paused {
        wave: String,
        by: String,
        reason: String,
    },
    Window {
        wave: String,
        opens: Moment,
    },
    /// The commit has yet to be applied to a unit of an earlier wave.
    EarlierWave {
        wave: String,
        commit: String,
        unit: UnitId,
    },
    FailedEarlier {
        wave: String,
        commit: String,
        unit: UnitId,
    },
    /// The commit was taken back from that unit, and no other of its wave has it.
    RevertedEarlier {
        wave: String,
        commit: String,
        unit: UnitId,
    },
    Baking {
        wave: String,
        commit: String,
        until: Moment,
    },
    /// The first commit is undone by the second, which the unit may not have yet.
    Undone {
        commit: String,
        by: String,
    },
    /// Under `in-order`: how far an earlier wave is, whatever it is applying.
    WaveFailed(String),
    WaveDeferred(String),
    WaveUnderWay(String),
    /// For the wave at this position.
    HealthCheck(usize, String),
    Unhealthy(String),
    EarlierBatch(String),
    Soaking {
        wave: String,
        until: Moment,
    },
    OverBudget(String),
    /// A unit that it needs is yet to be applied.
    Upstream(UnitId),
    UpstreamFailed(UnitId),
    UpstreamDeferred(UnitId),
    /// It is removed, and this unit, which stays, is to be applied first.
    StayingUnit(UnitId),
    /// It is in an assignment that is not over.
    Assigned,
    /// Other units of its wave are.
    OtherAssignment(String),
    /// A person rejected or cancelled the last jobs of this wave.
    Declined(String),
    JobsLost(String),
    /// It has had its turn, and is not tried again in this run.
    Ended(Ending),
    ConfigChanged,
}

impl Wait {
    /// When it ends by itself.
    pub fn until(&self) -> Option<Moment> {
        match self {
            Self::Frozen(_, freeze) => freeze.until,
            Self::Window { opens: until, .. } | Self::Baking { until, .. } | Self::Soaking { until, .. } => {
                Some(*until)
            }
            _ => None,
        }
    }

    /// How the unit ends, if the run ends while it waits.
    pub fn into_stop(self) -> Stop {
        match self {
            Self::Frozen(..) => Stop::Skipped(Reason::Freeze(self.to_string())),
            Self::Excluded => Stop::Skipped(Reason::Excluded),
            Self::Manual => Stop::Skipped(Reason::Manual),
            Self::WaveFailed(wave) => Stop::Skipped(Reason::WaveStopped(wave)),
            Self::WaveDeferred(wave) => Stop::Deferred(Reason::WaitsForWave(wave)),
            Self::Unhealthy(wave) => Stop::Skipped(Reason::Unhealthy(wave)),
            Self::OverBudget(wave) => Stop::Skipped(Reason::BatchStopped(wave)),
            Self::UpstreamFailed(unit) => Stop::Skipped(Reason::UpstreamStopped(unit)),
            Self::UpstreamDeferred(unit) => Stop::Deferred(Reason::WaitsFor(unit, Vec::new())),
            _ => Stop::Skipped(Reason::Waiting(self.to_string())),
        }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Frozen(on, Freeze { until, reason }) => {
                write!(f, "its {on} is frozen")?;
                until.iter().try_for_each(|until| write!(f, " until {until}"))?;
                reason.iter().try_for_each(|reason| write!(f, ": {reason}"))?;
                if *on == "removal" {
                    f.write_str(
                        "; it was frozen when it was removed, so restore it, end the freeze, and then remove it",
                    )?;
                }
                Ok(())
            }
            Self::Excluded => Reason::Excluded.fmt(f),
            Self::Manual => Reason::Manual.fmt(f),
            Self::Paused { wave, by, reason } => write!(f, "wave {wave} was paused by {by}: {reason}"),
            Self::Window { wave, opens } => write!(f, "the window of wave {wave} opens at {opens}"),
            Self::EarlierWave { wave, commit, unit } => write!(f, "waits for {commit} to reach {unit} in wave {wave}"),
            Self::FailedEarlier { wave, commit, unit } => {
                write!(f, "wave {wave} did not succeed: {commit} failed in {unit}")
            }
            Self::RevertedEarlier { wave, commit, unit } => write!(
                f,
                "{commit} was taken back from {unit}, and no unit of wave {wave} has it; revert it here too, or promote it"
            ),
            Self::Baking { wave, commit, until } => write!(f, "{commit} bakes in wave {wave} until {until}"),
            Self::Undone { commit, by } => write!(f, "{commit} is undone by {by}, so they must come together"),
            Self::WaveFailed(wave) => write!(f, "wave {wave} did not succeed"),
            Self::WaveDeferred(wave) | Self::WaveUnderWay(wave) => write!(f, "waits for wave {wave}"),
            Self::HealthCheck(_, wave) => {
                write!(f, "waits for the health check of wave {wave}, which the next apply runs")
            }
            Self::Unhealthy(wave) => write!(f, "the health check of wave {wave} failed"),
            Self::EarlierBatch(wave) => write!(f, "waits for an earlier batch of wave {wave}"),
            Self::Soaking { wave, until } => write!(f, "an earlier batch of wave {wave} soaks until {until}"),
            Self::OverBudget(wave) => write!(f, "wave {wave} is stopped until its failed units succeed"),
            Self::Upstream(unit) | Self::UpstreamDeferred(unit) | Self::StayingUnit(unit) => {
                write!(f, "waits for {unit} to be applied")
            }
            Self::UpstreamFailed(unit) => write!(f, "{unit} did not succeed"),
            Self::Assigned => f.write_str("a run has taken it on, and has not finished it"),
            Self::OtherAssignment(wave) => write!(f, "waits for the run that is applying wave {wave}"),
            Self::Declined(wave) => write!(f, "the last run of wave {wave} was rejected or cancelled"),
            Self::JobsLost(wave) => write!(f, "a job of wave {wave} has twice ended without a result"),
            Self::Ended(Ending::Deferred) => f.write_str("it needs an output that is yet to be applied"),
            Self::Ended(Ending::Held) => f.write_str("its last plan was held"),
            Self::Ended(_) => f.write_str("its last attempt failed"),
            Self::ConfigChanged => {
                f.write_str("its config has changed since this run began, so a later run applies it")
            }
        }
    }
}
