//! What `init` leaves in `.terraform`, made once for all the units of a root.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use serde_json::{Value as Json, json};
use tokio::process::Command;

use crate::{
    model::{path::RepoPath, value::Value},
    repo::hcl::terraform::LOCK_FILE,
    system::{scratch, scratch::Temporary, workdir::BACKEND_FILE},
};

const DATA: &str = ".terraform";
pub const FOLDER: &str = ".terraform/modules";
const MANIFEST: &str = "modules.json";

/// A copy of an initialised root's data. It is taken before any plan, since a unit may write into its modules.
pub struct Initialised {
    copy: Temporary,
    lock_file: Option<Vec<u8>>,
    /// The backend as `init` noted it, and the settings that it was given.
    backend: Option<(Json, Json)>,
}

/// Whether an earlier run left downloaded modules for this root. Those are the unit's own, and are not replaced.
pub fn are_in(root: &Path) -> bool {
    fs::read_to_string(root.join(FOLDER).join(MANIFEST)).is_ok_and(|manifest| manifest.contains(FOLDER))
}

fn read_manifest(root: &Path) -> Option<Json> {
    serde_json::from_slice(&fs::read(root.join(FOLDER).join(MANIFEST)).ok()?).ok()
}

/// Those of the root and of every module that `init` has installed for it.
pub fn folders(root: &Path) -> Option<Vec<PathBuf>> {
    read_manifest(root)?["Modules"].as_array()?.iter().map(|module| Some(root.join(module["Dir"].as_str()?))).collect()
}

/// The same by each module's key, with the root's too where it calls no module.
pub fn folders_by_key(root: &Path) -> BTreeMap<String, PathBuf> {
    let mut folders = BTreeMap::from([(String::new(), root.to_owned())]);
    let manifest = read_manifest(root).unwrap_or_default();
    for module in manifest["Modules"].as_array().into_iter().flatten() {
        if let Some((key, folder)) = module["Key"].as_str().zip(module["Dir"].as_str()) {
            folders.insert(key.to_owned(), root.join(folder));
        }
    }
    folders
}

/// A module outside the repository is reached through a link, which `init` resolves to an absolute path. This makes its
/// `path.module` relative again, as it is without fleetrun. `real_root` is the root's folder in the checkout.
pub fn keep_paths_relative(root: &Path, real_root: &Path) -> Option<()> {
    let mut manifest = read_manifest(root)?;
    let from_slash = |path: &str| RepoPath::default().join(path.strip_prefix('/')?);
    let (real_root, mut has_changed) = (from_slash(real_root.to_str()?)?, false);
    for module in manifest["Modules"].as_array_mut()? {
        let is_local = module["Source"].as_str().is_some_and(|source| source.starts_with('.'));
        let Some(real) = module["Dir"].as_str().filter(|_| is_local).and_then(from_slash) else { continue };
        let relative = real.seen_from(&real_root);
        if root.join(&relative).canonicalize().is_ok_and(|found| found == Path::new("/").join(real.as_str())) {
            (module["Dir"], has_changed) = (relative.into(), true);
        }
    }
    has_changed.then(|| fs::write(root.join(FOLDER).join(MANIFEST), manifest.to_string()).ok())?
}

async fn copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    let copied = Command::new("cp").arg("-RPp").args([&from.join("."), to]).output().await?;
    copied.status.success().then_some(()).ok_or_else(|| io::Error::other(String::from_utf8_lossy(&copied.stderr)))
}

impl Initialised {
    /// `given` are the backend's settings from fleetrun.yaml. `None` if it cannot be kept.
    pub async fn keep(root: &Path, given: &Value) -> Option<Self> {
        let noted = fs::read(root.join(BACKEND_FILE)).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let (lock_file, backend) = (fs::read(root.join(LOCK_FILE)).ok(), noted.map(|noted| (noted, json!(given))));
        let kept = Self { copy: scratch::temporary().ok()?, lock_file, backend };
        copy(&root.join(DATA), kept.copy.path()).await.ok()?;
        // No other unit may ever find this one's state named.
        for name in ["terraform.tfstate", "environment"] {
            fs::remove_file(kept.copy.path().join(name))
                .or_else(|error| (error.kind() == io::ErrorKind::NotFound).then_some(()).ok_or(error))
                .ok()?;
        }
        Some(kept)
    }

    /// Unless its `init` was plain, what it noted of the backend holds for no other unit.
    pub fn shared_if(self, is_plain: bool) -> Self {
        Self { backend: self.backend.filter(|_| is_plain), ..self }
    }

    /// Puts the modules and providers in place. If that fails, nothing is left of them.
    pub async fn copy_to(&self, root: &Path) -> io::Result<()> {
        let clear = || fs::remove_dir_all(root.join(DATA)).unwrap_or_default();
        clear();
        copy(self.copy.path(), &root.join(DATA)).await.inspect_err(|_| clear())
    }

    /// Completes what `copy_to` began, for a unit whose backend has these settings. False if `init` must run for it.
    pub fn give_backend(&self, root: &Path, given: &Value) -> bool {
        let noted = self.backend.as_ref().and_then(|(noted, first)| with_settings(noted, first, &json!(given)));
        let locks = || self.lock_file.iter().try_for_each(|locks| fs::write(root.join(LOCK_FILE), locks));
        noted.is_some_and(|noted| locks().and_then(|()| fs::write(root.join(BACKEND_FILE), noted.to_string())).is_ok())
    }
}

/// What `init` would have noted with the settings `own` in place of `first`. The hash in it is of the code alone. This
/// gives up unless the two differ only in texts that were noted just as they were given.
fn with_settings(noted: &Json, first: &Json, own: &Json) -> Option<Json> {
    let (empty, mut noted) = (serde_json::Map::new(), Some(noted.clone()).filter(|noted| noted["version"] == 3)?);
    let [first, own] = [first, own].map(|settings| settings.as_object().unwrap_or(&empty));
    (first.len() == own.len()).then_some(())?;
    for (name, value) in own.iter().filter(|(name, value)| first.get(*name) != Some(value)) {
        let place = noted.get_mut("backend")?.get_mut("config")?.get_mut(name)?;
        (value.is_string() && place.is_string() && first.get(name) == Some(place)).then(|| *place = value.clone())?;
    }
    Some(noted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backend_is_noted_for_another_unit_only_if_nothing_of_the_first_can_be_left_in_it() {
        let noted = json!({"version": 3, "backend": {"config": {"key": "a", "port": 1, "path": "/resolved"}}});
        let key =
            |first: Json, own: Json| Some(with_settings(&noted, &first, &own)?["backend"]["config"]["key"].clone());
        assert_eq!(key(json!({"key": "a", "port": 1}), json!({"key": "b", "port": 1})), Some(json!("b")));
        assert_eq!(key(Json::Null, Json::Null), Some(json!("a")));
        for (first, own) in [
            (json!({"key": "a"}), json!({})),
            (json!({"key": "a"}), json!({"path": "b"})),
            (json!({"key": "a"}), json!({"key": null})),
            (json!({"port": 1}), json!({"port": 2})),
            (json!({"path": "given"}), json!({"path": "other"})),
        ] {
            assert_eq!(key(first, own), None);
        }
    }
}
