//! Entries of the Actions cache. Each is a zip of one folder, encrypted with the hand-off key, since forks can read the
//! cache and a download may be private.

use secrecy::{ExposeSecret, SecretString};

use super::VERSION;
use crate::model::digest::Digest;

/// What the service finds an entry by. An entry cannot be replaced, so both change with the format and the hand-off key.
pub struct EntryName {
    pub key: String,
    pub version: String,
}

impl EntryName {
    /// `label` is for people, and `content` stands for all that decides what the folder holds.
    pub fn new(label: &str, content: Digest, handoff_key: &SecretString) -> Self {
        let key = blake3::derive_key(
            &format!("fleetrun cache {VERSION}"),
            handoff_key.expose_secret().as_bytes(),
        );
        let digest = Digest::keyed(&key, content);
        Self {
            key: format!("fleetrun-v{VERSION}-{label}-{}", digest.short()),
            version: hex::encode(digest),
        }
    }
}
