//! What a leg leaves for later jobs. This is a stored format: see docs/architecture.md before changing it.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::Demand;
use crate::{
    model::{
        id::{CommitId, LegId, UnitId},
        outcome::{Diagnostic, Outcome},
        output::{Output, Outputs},
        secret::Scrubber,
        stored,
    },
    plan::review::Review,
    rollout::{
        gate::Upstream,
        inputs::{Handed, Standing, Supply},
    },
};

const VERSION: u32 = 1;
const MIN_KEY_CHARS: usize = 32;
/// The key is long and random, so scrypt need not slow guessing down.
const WORK_FACTOR: u8 = 10;

#[derive(Serialize, Deserialize)]
pub struct LegResult {
    version: u32,
    commit: CommitId,
    leg: LegId,
    pub outcomes: Vec<Outcome>,
    pub exports: BTreeMap<UnitId, Export>,
    #[serde(default)]
    pub reviews: BTreeMap<UnitId, Review>,
}

/// One unit, as other legs need to know it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Export {
    Outputs {
        standing: Standing,
        outputs: BTreeMap<String, Exported>,
    },
    /// Not run, and no other leg needs its values.
    Untouched,
    Deferred,
    Stopped(UnitId),
}

#[derive(Serialize, Deserialize)]
pub struct Exported {
    changed: bool,
    value: Content,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Content {
    Unknown,
    Clear(Json),
    /// age, in base64.
    Encrypted(String),
    /// Sensitive, and there was no key.
    Withheld,
    /// It has a value, which its consumers read from the state themselves.
    Present,
}

/// Encrypts sensitive outputs between the jobs of one commit.
pub struct Cipher {
    key: Option<SecretString>,
    commit: CommitId,
}

impl LegResult {
    pub fn new(
        commit: CommitId,
        leg: LegId,
        outcomes: Vec<Outcome>,
        exports: BTreeMap<UnitId, Export>,
        reviews: BTreeMap<UnitId, Review>,
    ) -> Self {
        Self { version: VERSION, commit, leg, outcomes, exports, reviews }
    }

    pub fn read(bytes: &[u8], commit: &CommitId, leg: &LegId) -> Result<Self> {
        let result: Self = stored::read(bytes, VERSION)?;
        ensure!(
            result.commit == *commit && result.leg == *leg,
            "it belongs to leg {} of commit {}",
            result.leg,
            result.commit.short()
        );
        Ok(result)
    }
}

impl Cipher {
    pub fn new(key: Option<SecretString>, commit: CommitId) -> Result<Self> {
        let is_long = key.as_ref().is_none_or(|key| key.expose_secret().len() >= MIN_KEY_CHARS);
        ensure!(
            is_long,
            "the hand-off key is shorter than {MIN_KEY_CHARS} characters\n  fix: make one with `openssl rand -base64 32`"
        );
        Ok(Self { key, commit })
    }

    /// As `age --passphrase` does.
    pub fn seal(key: &SecretString, plain: &[u8]) -> Result<Vec<u8>> {
        let mut recipient = age::scrypt::Recipient::new(key.clone());
        recipient.set_work_factor(WORK_FACTOR);
        Ok(age::encrypt(&recipient, plain)?)
    }

    pub fn open(key: &SecretString, sealed: &[u8]) -> Option<Vec<u8>> {
        let mut identity = age::scrypt::Identity::new(key.clone());
        identity.set_max_work_factor(WORK_FACTOR);
        age::decrypt(&identity, sealed).ok()
    }

    /// An output that merely holds a known secret is treated as sensitive too.
    pub fn export(&self, unit: &UnitId, supply: &Supply, demand: &Demand, scrubber: &Scrubber) -> Result<Export> {
        let one = |(name, output): (&String, &Output)| {
            let value = match (&output.value, &self.key) {
                (None, _) => Content::Unknown,
                (Some(Json::Null), _) => Content::Clear(Json::Null),
                (Some(_), _) if !demand.values.has(name) => Content::Present,
                (Some(value), _) if !output.sensitive && !scrubber.finds(value) => Content::Clear(value.clone()),
                (Some(_), None) => Content::Withheld,
                (Some(value), Some(key)) => {
                    let bound = json!([self.commit, unit, name, value]).to_string();
                    Content::Encrypted(STANDARD.encode(Self::seal(key, bound.as_bytes())?))
                }
            };
            Ok((name.clone(), Exported { changed: output.changed, value }))
        };
        let outputs =
            supply.outputs.iter().filter(|(name, _)| demand.used.has(name)).map(one).collect::<Result<_>>()?;
        Ok(Export::Outputs { standing: supply.standing, outputs })
    }

    pub fn import(&self, unit: &UnitId, export: &Export) -> Handed {
        let bare = |upstream| Handed { upstream, supply: None, unavailable: Vec::new() };
        let (standing, exported) = match export {
            Export::Outputs { standing, outputs } => (*standing, outputs),
            Export::Untouched => return bare(Upstream::Untouched),
            Export::Deferred => return bare(Upstream::Deferred),
            Export::Stopped(root) => return bare(Upstream::Stopped(root.clone())),
        };
        let (mut outputs, mut unavailable) = (Outputs::new(), Vec::new());
        for (name, Exported { changed, value }) in exported {
            let opened = match value {
                Content::Unknown => Ok(None),
                Content::Clear(value) => Ok(Some(value.clone())),
                Content::Present => Ok(Some(Json::Bool(true))),
                Content::Encrypted(text) => self.decrypt(unit, name, text).map(Some),
                Content::Withheld => Err(anyhow!("it is sensitive, and there is no key to encrypt it with")),
            };
            let sensitive = matches!(value, Content::Encrypted(_));
            let value = opened.unwrap_or_else(|cause| {
                let fix = "fix: set the repository secret FLEETRUN_HANDOFF_KEY to the output of `openssl rand -base64 32`, the same for every job";
                unavailable.push((name.clone(), Diagnostic::new(format!("`{name}` cannot cross over from the job of {unit}: {cause}"), fix)));
                Some(Json::Null)
            });
            outputs.insert(name.clone(), Output { value, sensitive, changed: *changed, before: Json::Null });
        }
        let outputs = Arc::new(outputs);
        Handed { upstream: Upstream::Planned(outputs.clone()), supply: Some(Supply { outputs, standing }), unavailable }
    }

    fn decrypt(&self, unit: &UnitId, name: &str, text: &str) -> Result<Json> {
        let plain = Self::open(self.key.as_ref().context("this job has no key")?, &STANDARD.decode(text)?)
            .context("this job's key does not open it")?;
        let (commit, own_unit, own_name, value): (CommitId, UnitId, String, Json) = serde_json::from_slice(&plain)?;
        ensure!(
            commit == self.commit && own_unit == *unit && own_name == name,
            "it was encrypted for another output or commit"
        );
        Ok(value)
    }
}
