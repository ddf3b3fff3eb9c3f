//! What is known of a Terraform state.

use std::collections::{BTreeMap, BTreeSet};

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value as Json;

use super::{
    digest::{Digest, Hasher},
    id::Lineage,
    reason::Reason,
    value::Value,
};

/// The file to which the tools write a state that they could not save to the backend.
pub const ERRORED_FILE: &str = "errored.tfstate";
/// How much of a file `is_state_file` needs.
pub const START_BYTES: usize = 512;
const SAMPLE_SIZE: usize = 24;

/// What the ledger knows of a unit's state.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StateRecord {
    /// `None` for a unit that has no state yet, or that an older fleetrun applied.
    pub last_seen: Option<StateSummary>,
    /// A hash of the state's backend and workspace, if the code and config show them.
    pub address: Option<Digest>,
    /// Whether the state had no resources before this unit applied to it. If so, it cannot be a copy of another unit's.
    pub started_empty: bool,
    pub unsaved: Vec<UnsavedState>,
    /// Where applies have put other units' secrets. The state itself does not mark them.
    pub secret_places: SecretPlaces,
}

/// By the address of a resource or an output, without instance keys, the paths inside it.
pub type SecretPlaces = BTreeMap<String, BTreeSet<Vec<String>>>;

#[derive(Clone, Debug, PartialEq)]
pub struct StateSummary {
    /// Given to a state when it is first written. A copy of the file keeps it, but `init -migrate-state` and
    /// `state push` into an empty remote backend make a new one.
    pub lineage: Lineage,
    /// Rises with each change.
    pub serial: u64,
    pub has_resources: bool,
    pub has_outputs: bool,
    /// The lowest hashes of its resources' ids (a MinHash). States that share most resources share most of the sample.
    pub sample: BTreeSet<String>,
    /// Like `sample`, for the resources whose ids are unique in all the world. `None` in the record of an older release.
    pub unique_sample: Option<BTreeSet<String>>,
}

/// Whether two states of different lineages manage the same resources.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    Proven,
    /// The states have ids in common that may be mere names, and nothing else tells the states apart.
    Possible,
    None,
}

/// A state with all that is in it, secrets included.
#[derive(Clone)]
pub struct WholeState {
    pub summary: StateSummary,
    /// Equal for a state and its copies, whatever their lineage, and whichever version of the tool wrote them.
    pub content: Digest,
    pub text: SecretString,
}

/// A state that an apply could not save.
#[derive(Clone, Debug, PartialEq)]
pub struct UnsavedState {
    /// `None` if the file cannot be read.
    pub summary: Option<StateSummary>,
    /// Where the state is kept: a path relative to the project's folder, or an artifact.
    pub place: String,
}

/// The attributes that tell a resource from all others.
#[derive(Deserialize)]
struct ResourceIdentity {
    id: Option<Json>,
    arn: Option<Json>,
    self_link: Option<Json>,
    uid: Option<Json>,
    filename: Option<Json>,
    metadata: Option<Json>,
}

impl ResourceIdentity {
    /// An attribute that no other resource in the world shares. Many an id is only a name, which repeats in every
    /// cluster or account. `None` if nothing shows that this resource's id is more than a name.
    fn unique_mark(&self) -> Option<&Json> {
        let id = self.id.as_ref()?.as_str()?;
        let metadata = self
            .metadata
            .as_ref()
            .map(|metadata| metadata.get(0).unwrap_or(metadata));
        // A Kubernetes object has `uid`, and a Helm release has `first_deployed`.
        let in_metadata = ["uid", "first_deployed"].map(|key| metadata?.get(key));
        let marks = [&self.arn, &self.self_link, &self.uid, &self.filename]
            .map(Option::as_ref)
            .into_iter()
            .chain(in_metadata);
        if let Some(mark) = marks.flatten().find(|mark| !mark.is_null() && *mark != "") {
            return Some(mark);
        }
        let is_generated = id
            .split(|c: char| !c.is_ascii_hexdigit())
            .any(|run| run.len() >= 12);
        if is_generated || id.starts_with("projects/") {
            self.id.as_ref()
        } else {
            None
        }
    }
}

impl StateRecord {
    pub fn is_blank(&self) -> bool {
        *self == Self::default()
    }
}

impl StateSummary {
    /// `None` for JSON that is no state, or a state that was never written.
    pub fn read(json: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct StateFile {
            lineage: String,
            serial: u64,
            resources: Option<Vec<StateResource>>,
            outputs: Option<BTreeMap<String, IgnoredAny>>,
        }
        #[derive(Deserialize)]
        struct StateResource {
            mode: String,
            r#type: String,
            instances: Option<Vec<StateInstance>>,
        }
        #[derive(Deserialize)]
        struct StateInstance {
            attributes: Option<ResourceIdentity>,
        }
        let state = serde_json::from_slice::<StateFile>(json)
            .ok()
            .filter(|state| !state.lineage.is_empty())?;
        let managed = state
            .resources
            .iter()
            .flatten()
            .filter(|resource| resource.mode == "managed");
        let mut has_resources = false;
        let mut ids = BTreeSet::new();
        let mut unique_ids = BTreeSet::new();
        for resource in managed {
            let kind = &resource.r#type;
            for instance in resource.instances.iter().flatten() {
                has_resources = true;
                let Some(identity) = &instance.attributes else {
                    continue;
                };
                // Every `random_password` has the id `none`.
                let Some(id) = identity.id.as_ref().filter(|id| *id != "none") else {
                    continue;
                };
                ids.insert(
                    Hasher::default()
                        .add(kind)
                        .add(id.to_string())
                        .finish()
                        .short(),
                );
                if let Some(mark) = identity.unique_mark() {
                    let digest = Hasher::default()
                        .add(kind)
                        .add(id.to_string())
                        .add(mark.to_string())
                        .finish();
                    unique_ids.insert(digest.short());
                }
            }
        }
        Some(Self {
            serial: state.serial,
            has_resources,
            has_outputs: state
                .outputs
                .as_ref()
                .is_some_and(|outputs| !outputs.is_empty()),
            sample: ids.into_iter().take(SAMPLE_SIZE).collect(),
            unique_sample: Some(unique_ids.into_iter().take(SAMPLE_SIZE).collect()),
            lineage: Lineage::new(state.lineage.as_str()),
        })
    }

    /// Some backends write such a state as soon as they are initialised.
    pub fn is_blank(&self) -> bool {
        !self.has_resources && !self.has_outputs
    }

    /// Why the state that is there `now` cannot have come from this one.
    pub fn fault_in(&self, now: Option<&Self>) -> Option<Reason> {
        let has_resources = now.is_some_and(|now| now.has_resources);
        match now.filter(|now| now.lineage == self.lineage) {
            Some(now) if now.serial < self.serial => Some(Reason::StateIsOlder),
            None if has_resources => Some(Reason::StateIsAnother),
            _ if self.has_resources && !has_resources => Some(Reason::StateIsEmpty),
            _ => None,
        }
    }

    pub fn overlap_with(&self, other: &Self) -> Overlap {
        match self
            .unique_sample
            .as_ref()
            .zip(other.unique_sample.as_ref())
        {
            Some((ours, theirs)) if !ours.is_disjoint(theirs) => Overlap::Proven,
            Some((ours, theirs)) if !ours.is_empty() && !theirs.is_empty() => Overlap::None,
            _ if self.shares_ids_with(other) => Overlap::Possible,
            _ => Overlap::None,
        }
    }

    /// Whether both were read from a state at the same point of its life.
    pub fn is_same_version_as(&self, other: &Self) -> bool {
        self.lineage == other.lineage && self.serial == other.serial && self.sample == other.sample
    }

    /// A shared id does not prove that two states are the same: two clusters may each have a namespace `monitoring`.
    pub fn shares_ids_with(&self, other: &Self) -> bool {
        !self.sample.is_disjoint(&other.sample)
    }

    /// Whether both are one state, or copies of it. The lineage alone is not enough: a state that was split by copying
    /// leaves two with the same lineage and no resource in common.
    pub fn is_same_state_as(&self, other: &Self) -> bool {
        self.lineage == other.lineage
            && (self.sample.is_empty() || other.sample.is_empty() || self.shares_ids_with(other))
    }
}

impl WholeState {
    /// The next version of this state, with the instances at `addresses` that it has lost since `earlier`. `None` if it
    /// has lost none.
    pub fn with_lost_instances(
        &self,
        earlier: &Self,
        addresses: &[String],
    ) -> Option<SecretString> {
        let mut state: Json = serde_json::from_str(self.text.expose_secret()).ok()?;
        let earlier: Json = serde_json::from_str(earlier.text.expose_secret()).ok()?;
        let resources = state.get_mut("resources")?.as_array_mut()?;
        let mut has_lost_any = false;
        for old in earlier["resources"]
            .as_array()?
            .iter()
            .filter(|old| old["mode"] == "managed")
        {
            for instance in old["instances"].as_array()? {
                let address = instance_address(old, instance);
                if !addresses.contains(&address) {
                    continue;
                }
                let is_same = |now: &Json| {
                    ["module", "mode", "type", "name"]
                        .iter()
                        .all(|key| now[key] == old[key])
                };
                if !resources.iter().any(is_same) {
                    let mut emptied = old.clone();
                    emptied["instances"] = Json::Array(Vec::new());
                    resources.push(emptied);
                }
                let instances = resources
                    .iter_mut()
                    .find(|now| is_same(now))?
                    .get_mut("instances")?
                    .as_array_mut()?;
                if instances
                    .iter()
                    .all(|now| instance_address(old, now) != address)
                {
                    instances.push(instance.clone());
                    has_lost_any = true;
                }
            }
        }
        state["serial"] = (self.summary.serial + 1).into();
        has_lost_any.then(|| state.to_string().into())
    }

    /// Whether the root module has the resource that `attribute` starts with, and that attribute of it is null.
    pub fn has_null_at(&self, attribute: &[String]) -> bool {
        let (mode, path) = match attribute {
            [first, rest @ ..] if first == "data" => ("data", rest),
            _ => ("managed", attribute),
        };
        let [kind, name, path @ ..] = path else {
            return false;
        };
        let state: Json = serde_json::from_str(self.text.expose_secret()).unwrap_or_default();
        let is_named = |resource: &&Json| {
            resource["module"].is_null()
                && resource["mode"] == mode
                && resource["type"] == **kind
                && resource["name"] == **name
        };
        let Some(resource) = state["resources"]
            .as_array()
            .into_iter()
            .flatten()
            .find(is_named)
        else {
            return false;
        };
        for instance in resource["instances"].as_array().into_iter().flatten() {
            let index = instance
                .get("index_key")
                .map(|key| key.as_str().map_or(key.to_string(), str::to_owned));
            let keys = path.strip_prefix(index.as_slice()).unwrap_or_default();
            let pointer: String = keys
                .iter()
                .map(|key| format!("/{}", key.replace('~', "~0").replace('/', "~1")))
                .collect();
            if instance["attributes"].pointer(&pointer) == Some(&Json::Null) {
                return true;
            }
        }
        false
    }

    pub fn read(text: &str) -> Option<Self> {
        let summary = StateSummary::read(text.as_bytes())?;
        let state: Json = serde_json::from_str(text).ok()?;
        let mut parts = BTreeSet::new();
        for resource in state["resources"].as_array().into_iter().flatten() {
            for instance in resource["instances"].as_array().into_iter().flatten() {
                let names = ["module", "mode", "type", "name"].map(|key| &resource[key]);
                let values = [
                    "index_key",
                    "deposed",
                    "status",
                    "attributes",
                    "attributes_flat",
                ]
                .map(|key| &instance[key]);
                parts
                    .insert(Value::list(names.into_iter().chain(values).map(Value::from)).digest());
            }
        }
        let outputs = state["outputs"].as_object().into_iter().flatten();
        parts.insert(
            Value::map(outputs.map(|(name, output)| (name.as_str(), (&output["value"]).into())))
                .digest(),
        );
        let mut hasher = Hasher::default();
        for part in &parts {
            hasher.add(part);
        }
        let content = hasher.finish();
        Some(Self {
            summary,
            content,
            text: text.into(),
        })
    }
}

fn instance_address(resource: &Json, instance: &Json) -> String {
    let names = ["module", "type", "name"]
        .into_iter()
        .filter_map(|key| resource[key].as_str());
    let key = instance.get("index_key").map(|key| format!("[{key}]"));
    itertools::join(names, ".") + &key.unwrap_or_default()
}

/// Recognises a state by its first bytes, since a local backend's `path` may have any name.
pub fn is_state_file(content: &[u8]) -> bool {
    let start = || String::from_utf8_lossy(&content[..content.len().min(START_BYTES)]);
    content.starts_with(b"{")
        && ["\"lineage\":", "\"serial\":"]
            .iter()
            .all(|key| start().contains(key))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn state(objects: &[Json]) -> StateSummary {
        let instances: Vec<Json> = objects
            .iter()
            .map(|attributes| json!({"attributes": attributes}))
            .collect();
        let resources = json!([{"mode": "managed", "type": "a", "instances": instances}]);
        StateSummary::read(
            json!({"lineage": "x", "serial": 1, "resources": resources})
                .to_string()
                .as_bytes(),
        )
        .unwrap()
    }

    #[test]
    fn an_equal_name_does_not_prove_that_two_states_hold_one_resource() {
        let object = |uid: &str| json!({"id": "default/settings", "metadata": [{"uid": uid}]});
        let role =
            |account: &str| json!({"id": "ci", "arn": format!("arn:aws:iam::{account}:role/ci")});
        let generated = |digit: &str| json!({"id": digit.repeat(16)});
        let name = json!({"id": "monitoring"});
        for (one, other, expected) in [
            (
                vec![object("1")],
                vec![object("1"), generated("2")],
                Overlap::Proven,
            ),
            (vec![object("1")], vec![object("2")], Overlap::None),
            (vec![role("1")], vec![role("2")], Overlap::None),
            (
                vec![name.clone(), generated("1")],
                vec![name.clone(), generated("2")],
                Overlap::None,
            ),
            (
                vec![name.clone()],
                vec![name.clone(), generated("2")],
                Overlap::Possible,
            ),
            (
                vec![name.clone()],
                vec![json!({"id": "other"})],
                Overlap::None,
            ),
        ] {
            assert_eq!(
                state(&one).overlap_with(&state(&other)),
                expected,
                "{one:?} and {other:?}"
            );
        }
        let of_an_older_release = StateSummary {
            unique_sample: None,
            ..state(&[object("1")])
        };
        assert_eq!(
            of_an_older_release.overlap_with(&state(&[object("1")])),
            Overlap::Possible
        );
    }
}
