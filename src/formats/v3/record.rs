//! One unit's record.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    formats::{
        convert::is_default,
        v1::ledger::{StoredApplied, StoredFailure, StoredState},
        v2::ledger::{StoredAttempt, StoredEnd, StoredUndo},
    },
    model::{
        digest::Digest,
        edit::ShortHash,
        id::{CommitId, CommitNumber, ReservationId, UnitId},
        time::Moment,
    },
    repo::{config::freeze::Freeze, fleet::wave_places::WavePlace},
    rollout::ledger::{
        ApplyResult, CheckResult, LeftDue, PastApply, Pick, Record, UnitChange, UnitRequest,
    },
};

stored! {
    pub struct StoredRecord for Record {
        applied: Option<StoredApplied>,
        applied_commit: CommitNumber,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        unfinished: BTreeMap<ReservationId, CommitNumber>,
        #[serde(skip_serializing_if = "Option::is_none")]
        attempted: Option<CommitId>,
        #[serde(skip_serializing_if = "Option::is_none")]
        failure: Option<StoredFailure>,
        #[serde(skip_serializing_if = "Option::is_none")]
        left_due: Option<StoredLeftDue>,
        #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
        execs: BTreeSet<ReservationId>,
        #[serde(default, skip_serializing_if = "is_default")]
        has_begun_changes: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        changed_input: Option<String>,
        state: StoredState,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        changes: Vec<StoredUnitChange>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        applies: Vec<StoredPastApply>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        previous_values: Vec<(ShortHash, ShortHash)>,
        #[serde(skip_serializing_if = "Option::is_none")]
        request: Option<StoredUnitRequest>,
        #[serde(default, skip_serializing_if = "is_default")]
        promoted_to: CommitNumber,
        #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
        rollback_of: BTreeSet<CommitNumber>,
        #[serde(default, skip_serializing_if = "is_default")]
        oldest_base: CommitNumber,
        #[serde(skip_serializing_if = "Option::is_none")]
        last_end: Option<StoredEnd>,
        #[serde(skip_serializing_if = "Option::is_none")]
        last_wave: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        last_freeze: Option<StoredFreeze>,
        #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
        stood_on: BTreeSet<UnitId>,
        #[serde(skip_serializing_if = "Option::is_none")]
        left_place: Option<StoredWavePlace>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        undo: Vec<StoredUndo>,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        published: BTreeMap<String, Digest>,
    }

    struct StoredUnitChange for UnitChange {
        commit: CommitNumber,
        fingerprint: Option<Digest>,
        #[serde(default, skip_serializing_if = "is_default")]
        is_direct: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        edit_list: usize,
        #[serde(skip_serializing_if = "Option::is_none")]
        pick: Option<StoredPick>,
    }

    struct StoredPick for Pick {
        from: ReservationId,
        until: Option<ReservationId>,
        is_had: bool,
    }

    struct StoredPastApply for PastApply {
        attempt: StoredAttempt,
        began_at: Moment,
        ended_at: Moment,
        result: StoredApplyResult,
        #[serde(default, skip_serializing_if = "is_default")]
        has_new_inputs: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        check_before: Option<StoredCheckResult>,
    }

    enum StoredApplyResult for ApplyResult {
        Begun,
        Changed,
        Empty,
        Failed,
        PlanFailed,
    }

    pub struct StoredCheckResult for CheckResult {
        number: ReservationId,
        at: Moment,
        has_passed: bool,
    }

    struct StoredUnitRequest for UnitRequest {
        number: ReservationId,
        is_by_hand: bool,
        is_promoted: bool,
        last_apply: Option<StoredPastApply>,
    }

    struct StoredFreeze for Freeze {
        until: Option<Moment>,
        reason: Option<String>,
    }

    struct StoredWavePlace for WavePlace {
        wave: String,
        bake_seconds: u64,
        needs_approval: bool,
        environment: Option<String>,
        freeze: Option<StoredFreeze>,
    }

    enum StoredLeftDue for LeftDue {
        ByExec,
        ByTarget,
    }
}
