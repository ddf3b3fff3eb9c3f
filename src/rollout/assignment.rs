//! What a worker is asked to do, with all that it needs to know of the past.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{
    applied::{self, Applied},
    inputs::{identity::Phase, resources::Resources},
    ledger::Ledger,
    moves::{self, Move},
    ownership::KnownStates,
    reconcile::BatchLimits,
    upstream::{OutputSource, RequiredOutputs, Upstreams},
};
use crate::{
    model::{
        hash_key::{HashKey, Hashes},
        id::{CommitId, UnitId},
        output::Outputs,
        state::SecretPlaces,
        time::Moment,
    },
    plan::approval::{Approval, Consent},
    repo::{
        affected::Selection,
        fleet::{Fleet, unit::Unit},
    },
};

/// The units are those of the worker's own commit.
pub struct Assignment {
    pub task: Task,
    pub units: Selection,
    /// The upstreams that other jobs ran or read.
    pub from_other_jobs: Upstreams,
    /// What the units that this run has applied from the same commit gave, so that no state is read twice.
    pub applied_earlier: Upstreams,
    /// The outputs that later jobs need from this one.
    pub wanted: RequiredOutputs,
    pub key: HashKey,
    /// For the assigned units, and for the units whose outputs are read. A unit that has never run has no entry.
    pub last_runs: BTreeMap<UnitId, LastRun>,
    /// The units whose last attempt failed or was held.
    pub failed_before: BTreeSet<UnitId>,
    /// The units that an edit of `waves` has moved past a bake, an approval or a freeze, each with the wave that it had.
    pub left_waves: BTreeMap<UnitId, String>,
    /// For the units and their upstreams. A unit that the ledger does not know has no entry.
    pub unmarked_secrets: BTreeMap<UnitId, UnmarkedSecrets>,
    /// The units whose states may hold secrets at places that nothing tells. Their plans show no values.
    pub hides_values: BTreeSet<UnitId>,
    /// Of every unit, since any unit may own the state that an assigned unit finds.
    pub states: KnownStates,
    /// By the new id.
    pub moves: BTreeMap<UnitId, Move>,
    /// For the units that have any.
    pub resources: BTreeMap<UnitId, Resources>,
}

#[derive(Clone)]
pub enum Task {
    Plan(OtherUnits),
    /// Plan for a pull request, and return a review of each unit.
    Review,
    /// Plan each unit on the outputs that its upstreams have now.
    Drift,
    /// Plan the destruction of each unit, and return a review of it.
    PlanRemoval,
    Apply(Approval, Consent, BatchLimits),
    /// Whoever assigns this has checked that there is consent.
    Destroy(Approval, BatchLimits),
    /// Run a person's own command.
    Exec(OtherUnits),
}

/// What a plan may assume of the units that it leaves out and that the ledger does not know.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OtherUnits {
    /// They are as at the base of a comparison, which is taken to have been applied.
    Applied,
    Unknown,
}

pub struct LastRun {
    pub applied: Option<Applied>,
    /// Whether an apply was begun after `applied`, and may have changed anything.
    pub is_unfinished: bool,
    pub is_changed_by_hand: bool,
}

impl Task {
    /// `None` for a task that only plans.
    pub fn approval(&self) -> Option<&Approval> {
        match self {
            Self::Apply(approval, ..) | Self::Destroy(approval, _) => Some(approval),
            Self::Plan(_) | Self::Review | Self::Drift | Self::PlanRemoval | Self::Exec(_) => None,
        }
    }

    pub fn changes_anything(&self) -> bool {
        self.approval().is_some() || matches!(self, Self::Exec(_))
    }

    pub fn phase(&self) -> Phase {
        if self.changes_anything() {
            Phase::Apply
        } else {
            Phase::Plan
        }
    }

    /// Whether the config is being looked at as it was applied, and not as something new.
    pub fn is_of_the_past(&self) -> bool {
        matches!(self, Self::Drift) || self.is_removal()
    }

    pub fn is_removal(&self) -> bool {
        matches!(self, Self::PlanRemoval | Self::Destroy(..))
    }

    pub fn is_reviewed(&self) -> bool {
        matches!(self, Self::Review | Self::PlanRemoval)
    }
}

/// What a unit's applies have found to be secret, and its state does not mark.
pub struct UnmarkedSecrets {
    pub outputs: BTreeSet<String>,
    pub places: SecretPlaces,
}

pub fn unmarked_secrets<'a>(
    ids: impl Iterator<Item = &'a UnitId>,
    fleet: &Fleet,
    ledger: &Ledger,
) -> BTreeMap<UnitId, UnmarkedSecrets> {
    let mut all = BTreeMap::new();
    for id in ids {
        let old_id = moves::pending_from(fleet, ledger, id);
        if let Some(record) = ledger
            .get(old_id.unwrap_or(id))
            .filter(|record| record.has_run())
        {
            let outputs = record
                .applied
                .iter()
                .flat_map(|applied| applied.secret_outputs.clone())
                .collect();
            all.insert(
                id.clone(),
                UnmarkedSecrets {
                    outputs,
                    places: record.state.secret_places.clone(),
                },
            );
        }
    }
    all
}

impl Assignment {
    /// `fleet` is the one that `units` belong to, and `head` the newest.
    pub fn new(
        task: Task,
        units: Selection,
        wanted: RequiredOutputs,
        [fleet, head]: [&Fleet; 2],
        ledger: &Ledger,
        key: HashKey,
    ) -> Self {
        let needs = units
            .keys()
            .filter_map(|id| fleet.units.get(id))
            .flat_map(|unit| &unit.needs);
        let last_run = |id: &UnitId| {
            let recorded_id = match moves::pending_from(fleet, ledger, id) {
                Some(old_id) if units.contains_key(id) => old_id,
                _ => id,
            };
            let record = ledger.get(recorded_id).filter(|record| record.has_run())?;
            let last_run = LastRun {
                applied: record.applied.clone(),
                is_unfinished: !record.unfinished.is_empty() || recorded_id != id,
                is_changed_by_hand: record.is_changed_by_hand(),
            };
            Some((id.clone(), last_run))
        };
        let left_wave = |id: &UnitId| {
            Some((
                id.clone(),
                ledger.get(id)?.left_place.as_ref()?.wave.clone(),
            ))
        };
        let concerned = units
            .keys()
            .chain(needs.map(|need| &need.unit))
            .chain(wanted.keys())
            .unique();
        let has_failed = |id: &&UnitId| {
            ledger
                .get(id)
                .is_some_and(|record| record.failure.is_some())
        };
        Self {
            unmarked_secrets: unmarked_secrets(concerned.clone(), fleet, ledger),
            hides_values: BTreeSet::new(),
            last_runs: concerned.filter_map(last_run).collect(),
            left_waves: units.keys().filter_map(left_wave).collect(),
            failed_before: units.keys().filter(has_failed).cloned().collect(),
            states: if task.changes_anything() {
                KnownStates::of(head, ledger)
            } else {
                KnownStates::default()
            },
            moves: BTreeMap::new(),
            resources: BTreeMap::new(),
            from_other_jobs: Upstreams::new(),
            applied_earlier: Upstreams::new(),
            task,
            units,
            wanted,
            key,
        }
    }

    pub fn last_applied(&self, id: &UnitId) -> Option<&Applied> {
        self.last_runs.get(id)?.applied.as_ref()
    }

    /// How far the outputs that were read from the state of `upstream` can be trusted.
    pub fn source_of_state(&self, upstream: &Unit, outputs: &Outputs) -> OutputSource {
        let others_are_applied = self.task.is_reviewed()
            || matches!(
                self.task,
                Task::Plan(OtherUnits::Applied) | Task::Exec(OtherUnits::Applied)
            );
        match self.last_runs.get(&upstream.id) {
            // A state without the outputs that it had is another state, and not one whose outputs are all null.
            Some(LastRun {
                applied: Some(applied),
                is_unfinished: false,
                ..
            }) if applied.fingerprint == upstream.fingerprint
                && applied.has_outputs() != outputs.is_empty() =>
            {
                OutputSource::Current
            }
            None if others_are_applied && !outputs.is_empty() => OutputSource::Presumed,
            _ => OutputSource::Unknown,
        }
    }

    /// The record of an apply of `unit` that has just succeeded, apart from its inputs and outputs.
    pub fn new_applied(
        &self,
        fleet: &Fleet,
        unit: &Unit,
        commit: Option<CommitId>,
        at: Moment,
    ) -> Applied {
        let last_run = self.last_runs.get(&unit.id);
        let old = self.last_applied(&unit.id);
        // An apply that did not finish may have changed a secret output unseen, so its stamp must not be kept.
        let is_sure = last_run.is_some_and(|run| !run.is_unfinished)
            && !self.failed_before.contains(&unit.id);
        let output_hashes = match old {
            Some(old) if is_sure => old.output_hashes.clone(),
            _ => Hashes::new(),
        };
        Applied {
            fingerprint: unit.fingerprint,
            commit,
            at,
            first_at: Some(old.map_or(at, |old| old.first_at.unwrap_or(old.at))),
            output_hashes,
            immutable_hashes: applied::immutable_hashes(fleet, unit, &self.key),
            ..Applied::default()
        }
    }
}
