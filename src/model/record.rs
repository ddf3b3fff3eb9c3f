//! What the ledger knows of one unit. This is a stored format: see docs/architecture.md before changing it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::{
    digest::Digest,
    id::{CommitId, HeldId, PullNumber, UnitId},
    output::{Outputs, Used},
    review::Reviewed,
    secret::{Scrub, Scrubber},
    state::StateRecord,
    value::Value,
};

pub type Ledger = BTreeMap<UnitId, Record>;
/// Keyed hashes of outputs, by name.
pub type Seals = BTreeMap<String, Digest>;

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
    pub seals: Seals,
    /// What it took from each upstream.
    pub consumed: BTreeMap<UnitId, Seals>,
    /// Not on the branch: those of the consumed outputs that are sensitive at neither end.
    pub handed: BTreeMap<UnitId, BTreeMap<String, Json>>,
    /// The doc's value at each `immutable` path, sealed.
    pub immutable: Seals,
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
    pub changes: Vec<Reviewed>,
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

/// Seconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Moment(pub u64);

/// Makes hashes that show whether a secret changed, and from which it cannot be guessed without the key.
#[derive(Clone)]
pub struct SealKey {
    /// Without one, secrets are not hashed at all.
    pub private: Option<[u8; 32]>,
    /// For values that are in git anyway.
    config: [u8; 32],
}

impl From<SystemTime> for Moment {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs()))
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const END_OF_9999: u64 = 253_402_300_799;
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(self.0.min(END_OF_9999))).fmt(f)
    }
}

impl SealKey {
    pub fn of_store(key: [u8; 32]) -> Self {
        Self { private: Some(key), config: key }
    }

    /// Changing the hand-off key must not look like a change to an immutable value.
    pub fn shared(handoff_key: Option<&SecretString>) -> Self {
        let derive = |key: &SecretString| blake3::derive_key("fleetrun seals 1", key.expose_secret().as_bytes());
        Self { private: handoff_key.map(derive), config: [0; 32] }
    }

    /// Null and absent are one, as they are in a state.
    pub fn seal(&self, outputs: &Outputs, used: &Used) -> Seals {
        let known = outputs
            .iter()
            .filter(|(name, output)| used.has(name) && (self.private.is_some() || !output.sensitive))
            .filter_map(|(name, output)| Some((name, output.value.as_ref()?)));
        let seal = |value: &Json| Digest::keyed(&self.private.unwrap_or(self.config), Value::from(value).digest());
        known.filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.clone(), seal(value))).collect()
    }

    pub fn seal_config(&self, value: &Value) -> Digest {
        Digest::keyed(&self.config, value.digest())
    }
}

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
