//! What the ledger knows of one unit. This is a stored format: see docs/architecture.md before changing it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::{
    model::{
        digest::Digest,
        hash_key::Hashes,
        id::{CommitId, HeldId, PullNumber, UnitId},
        secret::{Scrub, Scrubber},
        state::StateRecord,
        time::Moment,
    },
    plan::review::ReviewedChange,
};

pub type Ledger = BTreeMap<UnitId, Record>;
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// An apply was started and is not known to have finished.
    pub begun: bool,
    pub applied: Option<Applied>,
    /// The commit of the last apply that was begun.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempted: Option<CommitId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trouble: Option<Trouble>,
    /// On the branch: the runs that may have begun an apply since the last that is known to have finished.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub claims: BTreeSet<Ticket>,
    /// On the branch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending: Option<Pending>,
    /// On the branch: a hash of each variable's value as it was last published.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub published: BTreeMap<String, Digest>,
    #[serde(default, skip_serializing_if = "StateRecord::is_blank")]
    pub state: StateRecord,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub fingerprint: Digest,
    pub commit: Option<CommitId>,
    pub at: Moment,
    #[serde(default)]
    pub first_at: Option<Moment>,
    /// Every output, sealed.
    pub seals: Hashes,
    /// What it took from each upstream.
    pub consumed: BTreeMap<UnitId, Hashes>,
    /// Not on the branch: those of the consumed outputs that are sensitive at neither end.
    pub handed: BTreeMap<UnitId, BTreeMap<String, Json>>,
    /// The doc's value at each `immutable` path, sealed.
    pub immutable: Hashes,
    /// The outputs that another wave consumes or that are published, unless they are sensitive.
    #[serde(default)]
    pub outputs: BTreeMap<String, Json>,
    /// The names of the other outputs.
    #[serde(default)]
    pub withheld: BTreeSet<String>,
    /// Those of them that are sensitive, or hold a secret without saying so.
    #[serde(default)]
    pub secret: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<Provenance>,
}

/// What led to an apply in Actions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    pub run: u64,
    pub pulls: BTreeSet<PullNumber>,
    pub approver: Option<String>,
}

/// How the last attempt ended, where it ended badly.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trouble {
    pub since: Moment,
    pub is_held: bool,
    /// The plan that was held for want of a review.
    pub plan: Option<HeldPlan>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldPlan {
    /// Shared with the others that were held beside it.
    pub id: HeldId,
    pub fingerprint: Digest,
    pub changes: Vec<ReviewedChange>,
}

/// What the newest commit asks of a unit that is due.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pending {
    /// `None` for a unit that it removes.
    pub wanted: Option<Digest>,
    pub since: Moment,
    /// The commits that may have changed it since it was last current, oldest first.
    pub commits: Vec<CommitId>,
}

/// One run's turn at one wave. Later turns have higher numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Ticket(pub u64);

impl Scrub for Applied {
    /// For a secret that another unit made known only after this one was recorded.
    fn scrub(&mut self, scrubber: &Scrubber) {
        for (name, _) in self.outputs.extract_if(.., |_, value| scrubber.finds(value)) {
            self.withheld.insert(name.clone());
            self.secret.insert(name);
        }
        self.handed.values_mut().for_each(|outputs| outputs.retain(|_, value| !scrubber.finds(value)));
    }
}

impl Record {
    pub fn is_current(&self, fingerprint: Digest) -> bool {
        !self.begun && self.applied.as_ref().is_some_and(|applied| applied.fingerprint == fingerprint)
    }

    /// Whether anything real may have been built.
    pub fn has_run(&self) -> bool {
        self.begun || self.applied.is_some()
    }

    /// The commit whose config made what exists.
    pub fn last_commit(&self) -> Option<&CommitId> {
        self.applied.as_ref().and_then(|applied| applied.commit.as_ref()).or(self.attempted.as_ref())
    }

    pub fn held_plan(&self) -> Option<&HeldPlan> {
        self.trouble.as_ref()?.plan.as_ref()
    }

    /// Trouble of the same kind keeps its date.
    pub fn note_trouble(&mut self, is_held: bool, plan: Option<HeldPlan>, now: Moment) {
        let since = self.trouble.as_ref().filter(|old| old.is_held == is_held).map_or(now, |old| old.since);
        // An accepted plan that then fails, or lacks consent, can be accepted again.
        let plan = plan.or_else(|| self.trouble.take()?.plan);
        self.trouble = Some(Trouble { since, is_held, plan });
    }
}
