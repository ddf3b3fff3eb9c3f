//! Outputs on their way from one job to another. Sensitive ones are encrypted with the hand-off key.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::{
    model::{
        hash_key::HashKey,
        id::{CommitId, UnitId},
        outcome::Diagnostic,
        output::{Output, Outputs},
        secret::Scrubber,
    },
    rollout::{
        inputs::identity::Phase,
        upstream::{
            OutputSource, RequiredNames, RequiredOutputs, Upstream, UpstreamOutputs, Upstreams,
        },
    },
};

const MIN_KEY_CHARS: usize = 32;
/// The key is long and random, so scrypt need not slow guessing down.
const WORK_FACTOR: u8 = 10;

/// By unit. A job that has no key can still pass these on.
#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PackedOutputs(BTreeMap<UnitId, PackedUpstream>);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum PackedUpstream {
    Outputs {
        #[serde(rename = "standing")]
        source: PackedSource,
        outputs: BTreeMap<String, PackedOutput>,
    },
    Untouched,
    Deferred,
    Stopped(UnitId),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum PackedSource {
    /// Planned, in a run that only plans.
    Current,
    Presumed,
    Unknown,
}

#[derive(Clone, Serialize, Deserialize)]
struct PackedOutput {
    changed: bool,
    value: PackedValue,
    /// The type of a secret may tell its keys, so only that of a value in clear is here.
    kind: Option<Json>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum PackedValue {
    Unknown,
    Clear(Json),
    /// age, in base64.
    Encrypted(String),
    /// Sensitive, and there was no key.
    Withheld,
    /// The output has a value, which its consumers read from the state themselves.
    Present,
}

impl PackedOutputs {
    pub fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }
}

/// As `age --passphrase` does.
pub fn encrypt(key: &SecretString, plain: &[u8]) -> Result<Vec<u8>> {
    let mut recipient = age::scrypt::Recipient::new(key.clone());
    recipient.set_work_factor(WORK_FACTOR);
    Ok(age::encrypt(&recipient, plain)?)
}

pub fn decrypt(key: &SecretString, encrypted: &[u8]) -> Option<Vec<u8>> {
    let mut identity = age::scrypt::Identity::new(key.clone());
    identity.set_max_work_factor(WORK_FACTOR);
    age::decrypt(&identity, encrypted).ok()
}

/// Packs and unpacks outputs for the jobs of one commit.
pub struct Handoff {
    key: Option<SecretString>,
    commit: CommitId,
}

impl Handoff {
    pub fn new(key: Option<SecretString>, commit: CommitId) -> Result<Self> {
        ensure!(
            key.as_ref()
                .is_none_or(|key| key.expose_secret().len() >= MIN_KEY_CHARS),
            "the hand-off key is shorter than {MIN_KEY_CHARS} characters\n  fix: make one with `openssl rand -base64 32`"
        );
        Ok(Self { key, commit })
    }

    pub fn hash_key(&self) -> HashKey {
        HashKey::from_handoff_key(self.key.as_ref())
    }

    pub fn pack(
        &self,
        upstreams: &Upstreams,
        wanted: &RequiredOutputs,
        scrubber: &Scrubber,
    ) -> Result<PackedOutputs> {
        let mut all = PackedOutputs::default();
        for (id, names) in wanted {
            let packed = match upstreams.get(id) {
                Some(Upstream::Gave(given)) => self.pack_outputs(id, given, names, scrubber)?,
                Some(Upstream::Untouched) => PackedUpstream::Untouched,
                Some(Upstream::Deferred) => PackedUpstream::Deferred,
                Some(Upstream::Stopped(first)) => PackedUpstream::Stopped(first.clone()),
                None => PackedUpstream::Stopped(id.clone()),
            };
            all.0.insert(id.clone(), packed);
        }
        Ok(all)
    }

    /// An output that merely holds a known secret is treated as sensitive too.
    fn pack_outputs(
        &self,
        id: &UnitId,
        given: &UpstreamOutputs,
        wanted: &RequiredNames,
        scrubber: &Scrubber,
    ) -> Result<PackedUpstream> {
        let mut outputs = BTreeMap::new();
        for (name, output) in given
            .values
            .iter()
            .filter(|(name, _)| wanted.used.has(name))
        {
            let value = match (&output.value, &self.key) {
                (None, _) => PackedValue::Unknown,
                (Some(Json::Null), _) => PackedValue::Clear(Json::Null),
                (Some(_), _) if !wanted.values.has(name) => PackedValue::Present,
                (Some(value), _) if !output.sensitive && !scrubber.finds(value) => {
                    PackedValue::Clear(value.clone())
                }
                (Some(_), None) => PackedValue::Withheld,
                (Some(value), Some(key)) => {
                    let with_its_place =
                        json!([self.commit, id, name, value, output.kind]).to_string();
                    PackedValue::Encrypted(
                        STANDARD.encode(encrypt(key, with_its_place.as_bytes())?),
                    )
                }
            };
            outputs.insert(
                name.clone(),
                PackedOutput {
                    changed: output.changed,
                    kind: output
                        .kind
                        .clone()
                        .filter(|_| matches!(value, PackedValue::Clear(_))),
                    value,
                },
            );
        }
        let source = match given.source {
            OutputSource::Planned | OutputSource::Current => PackedSource::Current,
            OutputSource::Presumed => PackedSource::Presumed,
            OutputSource::Unknown => PackedSource::Unknown,
        };
        Ok(PackedUpstream::Outputs { source, outputs })
    }

    /// `phase` is that of the run, since the format does not say whether outputs were applied or only planned.
    pub fn unpack(&self, packed: &PackedOutputs, id: &UnitId, phase: Phase) -> Option<Upstream> {
        let (source, outputs) = match packed.0.get(id)? {
            PackedUpstream::Outputs { source, outputs } => (source, outputs),
            PackedUpstream::Untouched => return Some(Upstream::Untouched),
            PackedUpstream::Deferred => return Some(Upstream::Deferred),
            PackedUpstream::Stopped(first) => return Some(Upstream::Stopped(first.clone())),
        };
        let mut values = Outputs::new();
        let mut missing = Vec::new();
        for (
            name,
            PackedOutput {
                changed,
                value,
                kind,
            },
        ) in outputs
        {
            let mut kind = kind.clone();
            let opened = match value {
                PackedValue::Unknown => Ok(None),
                PackedValue::Clear(value) => Ok(Some(value.clone())),
                PackedValue::Present => Ok(Some(Json::Bool(true))),
                PackedValue::Encrypted(text) => {
                    self.decrypt_output(id, name, text)
                        .map(|(value, its_kind)| {
                            kind = its_kind;
                            Some(value)
                        })
                }
                PackedValue::Withheld => Err(anyhow!(
                    "it is sensitive, and there is no key to encrypt it with"
                )),
            };
            let sensitive = matches!(value, PackedValue::Encrypted(_));
            let value = match opened {
                Ok(value) => value,
                Err(cause) => {
                    let fix = "fix: set the repository secret FLEETRUN_HANDOFF_KEY to the output of `openssl rand -base64 32`, the same for every job";
                    let summary =
                        format!("`{name}` cannot cross over from the job of {id}: {cause}");
                    missing.push((name.clone(), Diagnostic::new(summary, fix)));
                    Some(Json::Null)
                }
            };
            values.insert(
                name.clone(),
                Output {
                    value,
                    sensitive,
                    changed: *changed,
                    before: Json::Null,
                    kind,
                },
            );
        }
        let source = match (source, phase) {
            (PackedSource::Current, Phase::Plan) => OutputSource::Planned,
            (PackedSource::Current, Phase::Apply) => OutputSource::Current,
            (PackedSource::Presumed, _) => OutputSource::Presumed,
            (PackedSource::Unknown, _) => OutputSource::Unknown,
        };
        Some(Upstream::Gave(UpstreamOutputs {
            missing,
            ..UpstreamOutputs::new(values, source)
        }))
    }

    fn decrypt_output(&self, id: &UnitId, name: &str, text: &str) -> Result<(Json, Option<Json>)> {
        let key = self.key.as_ref().context("this job has no key")?;
        let plain =
            decrypt(key, &STANDARD.decode(text)?).context("this job's key does not open it")?;
        let (commit, packed_id, packed_name, value, kind): (
            CommitId,
            UnitId,
            String,
            Json,
            Option<Json>,
        ) = serde_json::from_slice(&plain)?;
        ensure!(
            commit == self.commit && packed_id == *id && packed_name == name,
            "it was encrypted for another output or commit"
        );
        Ok((value, kind))
    }
}
