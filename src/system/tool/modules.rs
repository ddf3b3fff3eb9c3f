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
    system::{
        scratch::{self, Temporary},
        workdir::BACKEND_FILE,
    },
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

/// Whether an earlier run left downloaded modules for this root. Such modules belong to the unit, and are not
/// replaced.
pub fn are_in(root: &Path) -> bool {
    fs::read_to_string(root.join(FOLDER).join(MANIFEST))
        .is_ok_and(|manifest| manifest.contains(FOLDER))
}

fn read_manifest(root: &Path) -> Option<Json> {
    serde_json::from_slice(&fs::read(root.join(FOLDER).join(MANIFEST)).ok()?).ok()
}

/// The folders of the root and of every module that `init` has installed for it.
pub fn folders(root: &Path) -> Option<Vec<PathBuf>> {
    read_manifest(root)?["Modules"]
        .as_array()?
        .iter()
        .map(|module| Some(root.join(module["Dir"].as_str()?)))
        .collect()
}

/// The folder of each installed module, by the module's key. The root's is there even if the root calls no module.
pub fn folders_by_key(root: &Path) -> BTreeMap<String, PathBuf> {
    let mut folders = BTreeMap::from([(String::new(), root.to_owned())]);
    let manifest = read_manifest(root).unwrap_or_default();
    for module in manifest["Modules"].as_array().into_iter().flatten() {
        if let Some(key) = module["Key"].as_str()
            && let Some(folder) = module["Dir"].as_str()
        {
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
    let real_root = from_slash(real_root.to_str()?)?;
    let mut has_changed = false;
    for module in manifest["Modules"].as_array_mut()? {
        let is_local = module["Source"]
            .as_str()
            .is_some_and(|source| source.starts_with('.'));
        if !is_local {
            continue;
        }
        let Some(real) = module["Dir"].as_str().and_then(from_slash) else {
            continue;
        };
        let relative = real.seen_from(&real_root);
        if root
            .join(&relative)
            .canonicalize()
            .is_ok_and(|found| found == Path::new("/").join(real.as_str()))
        {
            module["Dir"] = relative.into();
            has_changed = true;
        }
    }
    if !has_changed {
        return None;
    }
    fs::write(root.join(FOLDER).join(MANIFEST), manifest.to_string()).ok()
}

async fn copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    let copied = Command::new("cp")
        .arg("-RPp")
        .args([&from.join("."), to])
        .output()
        .await?;
    if !copied.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&copied.stderr)));
    }
    Ok(())
}

impl Initialised {
    /// `given` are the backend's settings from fleetrun.yaml. `None` if the copy cannot be made.
    pub async fn keep(root: &Path, given: &Value) -> Option<Self> {
        let noted = fs::read(root.join(BACKEND_FILE))
            .ok()
            .and_then(|text| serde_json::from_slice(&text).ok());
        let lock_file = fs::read(root.join(LOCK_FILE)).ok();
        let backend = noted.map(|noted| (noted, json!(given)));
        let kept = Self {
            copy: scratch::temporary().ok()?,
            lock_file,
            backend,
        };
        copy(&root.join(DATA), kept.copy.path()).await.ok()?;
        // No other unit may ever find this one's state named.
        for name in ["terraform.tfstate", "environment"] {
            if let Err(error) = fs::remove_file(kept.copy.path().join(name))
                && error.kind() != io::ErrorKind::NotFound
            {
                return None;
            }
        }
        Some(kept)
    }

    /// What `init` noted of the backend holds for other units only if that `init` was plain.
    pub fn shared_if(mut self, is_plain: bool) -> Self {
        if !is_plain {
            self.backend = None;
        }
        self
    }

    /// Puts the modules and providers in place. If copying fails, no part of the copy is left.
    pub async fn copy_to(&self, root: &Path) -> io::Result<()> {
        let data = root.join(DATA);
        fs::remove_dir_all(&data).ok();
        let copied = copy(self.copy.path(), &data).await;
        if copied.is_err() {
            fs::remove_dir_all(&data).ok();
        }
        copied
    }

    /// Completes what `copy_to` began, for a unit whose backend has the `given` settings. False if the unit needs `init`.
    pub fn give_backend(&self, root: &Path, given: &Value) -> bool {
        let Some((noted, first)) = &self.backend else {
            return false;
        };
        let Some(noted) = with_settings(noted, first, &json!(given)) else {
            return false;
        };
        if let Some(locks) = &self.lock_file
            && fs::write(root.join(LOCK_FILE), locks).is_err()
        {
            return false;
        }
        fs::write(root.join(BACKEND_FILE), noted.to_string()).is_ok()
    }
}

/// What `init` would have noted with the settings `wanted` in place of `first`. The hash in the note is of the code
/// alone. `None` unless the two settings differ only in texts that were noted just as they were given.
fn with_settings(noted: &Json, first: &Json, wanted: &Json) -> Option<Json> {
    let empty = serde_json::Map::new();
    let first = first.as_object().unwrap_or(&empty);
    let wanted = wanted.as_object().unwrap_or(&empty);
    if noted["version"] != 3 || first.len() != wanted.len() {
        return None;
    }
    let mut noted = noted.clone();
    for (name, value) in wanted {
        if first.get(name) == Some(value) {
            continue;
        }
        let place = noted.get_mut("backend")?.get_mut("config")?.get_mut(name)?;
        let was_noted_as_given = place.is_string() && first.get(name) == Some(place);
        if !value.is_string() || !was_noted_as_given {
            return None;
        }
        *place = value.clone();
    }
    Some(noted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backend_is_noted_for_another_unit_only_if_nothing_of_the_first_can_be_left_in_it() {
        let noted = json!({"version": 3, "backend": {"config": {"key": "a", "port": 1, "path": "/resolved"}}});
        let key = |first: Json, wanted: Json| {
            Some(with_settings(&noted, &first, &wanted)?["backend"]["config"]["key"].clone())
        };
        assert_eq!(
            key(
                json!({"key": "a", "port": 1}),
                json!({"key": "b", "port": 1})
            ),
            Some(json!("b"))
        );
        assert_eq!(key(Json::Null, Json::Null), Some(json!("a")));
        for (first, wanted) in [
            (json!({"key": "a"}), json!({})),
            (json!({"key": "a"}), json!({"path": "b"})),
            (json!({"key": "a"}), json!({"key": null})),
            (json!({"port": 1}), json!({"port": 2})),
            (json!({"path": "given"}), json!({"path": "other"})),
        ] {
            assert_eq!(key(first, wanted), None);
        }
    }
}
