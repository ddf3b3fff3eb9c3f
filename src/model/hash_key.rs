//! Hashes that may be stored where the value itself may not.

use std::collections::BTreeMap;

use secrecy::{ExposeSecret, SecretString};

use super::{
    digest::Digest,
    output::{OutputNames, Outputs},
    value::Value,
};

/// Keyed hashes of outputs, by name.
pub type Hashes = BTreeMap<String, Digest>;

/// Makes hashes that show whether a secret changed, and from which it cannot be guessed without the key.
#[derive(Clone)]
pub struct HashKey {
    /// The secret key. Without it, sensitive values are not hashed at all.
    pub private: Option<[u8; 32]>,
    /// The key for config values. It need not be secret, as they are in git anyway.
    config: [u8; 32],
}

impl HashKey {
    pub fn of_store(key: [u8; 32]) -> Self {
        Self {
            private: Some(key),
            config: key,
        }
    }

    /// For runs that do not use the local ledger, as in GitHub Actions. The `config` key is fixed, so that a new
    /// `FLEETRUN_HANDOFF_KEY` does not look like a change to an immutable value.
    pub fn from_handoff_key(handoff_key: Option<&SecretString>) -> Self {
        let derive = |key: &SecretString| {
            blake3::derive_key("fleetrun seals 1", key.expose_secret().as_bytes())
        };
        Self {
            private: handoff_key.map(derive),
            config: [0; 32],
        }
    }

    /// Null outputs are left out, as a state leaves them out.
    pub fn hash_outputs(&self, outputs: &Outputs, used: &OutputNames) -> Hashes {
        let key = self.private.unwrap_or(self.config);
        let mut hashes = Hashes::new();
        for (name, output) in outputs {
            let may_be_hashed = self.private.is_some() || !output.sensitive;
            if used.has(name)
                && may_be_hashed
                && let Some(value) = &output.value
                && !value.is_null()
            {
                hashes.insert(
                    name.clone(),
                    Digest::keyed(&key, Value::from(value).digest()),
                );
            }
        }
        hashes
    }

    pub fn hash_config(&self, value: &Value) -> Digest {
        Digest::keyed(&self.config, value.digest())
    }
}
