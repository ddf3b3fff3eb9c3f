//! What is known of a Terraform state. The ledger stores these: see docs/architecture.md before changing them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::id::Lineage;

/// Where the tools leave a state that the backend would not take.
pub const ERRORED_FILE: &str = "errored.tfstate";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StateSummary {
    /// Given to a state when it is first written. It stays when the state is moved or copied.
    pub lineage: Lineage,
    /// Rises with each change.
    pub serial: u64,
    pub has_resources: bool,
    pub has_outputs: bool,
}

/// A state that an apply could not save.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnsavedState {
    /// `None` if the file cannot be read.
    pub summary: Option<StateSummary>,
    /// A file from the project's folder, or an artifact.
    pub place: String,
}

impl StateSummary {
    /// `None` for JSON that is no state, or a state that was never written.
    pub fn read(json: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct State {
            lineage: String,
            serial: u64,
            resources: Option<Vec<Resource>>,
            outputs: Option<BTreeMap<String, IgnoredAny>>,
        }
        #[derive(Deserialize)]
        struct Resource {
            mode: String,
            instances: Option<Vec<IgnoredAny>>,
        }
        let State { lineage, serial, resources, outputs } = serde_json::from_slice(json).ok()?;
        let mut managed = resources.iter().flatten().filter(|resource| resource.mode == "managed");
        let has_resources = managed.any(|resource| resource.instances.as_ref().is_some_and(|all| !all.is_empty()));
        let has_outputs = outputs.is_some_and(|outputs| !outputs.is_empty());
        (!lineage.is_empty()).then(|| Self { lineage: Lineage::new(lineage), serial, has_resources, has_outputs })
    }
}

/// How much of a file `is_state_file` needs.
pub const START_BYTES: usize = 512;

/// By its first bytes, since a local backend's `path` may have any name.
pub fn is_state_file(content: &[u8]) -> bool {
    let start = || String::from_utf8_lossy(&content[..content.len().min(START_BYTES)]);
    content.starts_with(b"{") && ["\"lineage\":", "\"serial\":"].iter().all(|key| start().contains(key))
}
