//! The modules that `init` downloads, fetched once for all the units of a root.

use std::{fs, io, path::Path};

use serde_json::Value as Json;
use tokio::process::Command;

use crate::{
    model::path::RepoPath,
    system::{scratch, scratch::Temporary},
};

const FOLDER: &str = ".terraform/modules";
const MANIFEST: &str = "modules.json";

/// A copy of a root's downloaded modules. It is taken before any plan, since a unit may write into its modules.
pub struct Downloads {
    copy: Temporary,
    manifest: String,
}

/// Whether an earlier run left modules for this root. Those are the unit's own, and are not shared.
pub fn are_in(root: &Path) -> bool {
    root.join(FOLDER).exists()
}

/// A module outside the repository is reached through a link, which `init` resolves to an absolute path. This makes its
/// `path.module` relative again, as it is without fleetrun. `real_root` is the root's folder in the checkout.
pub fn keep_paths_relative(root: &Path, real_root: &Path) -> Option<()> {
    let file = root.join(FOLDER).join(MANIFEST);
    let mut manifest: Json = serde_json::from_slice(&fs::read(&file).ok()?).ok()?;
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
    has_changed.then(|| fs::write(file, manifest.to_string()).ok())?
}

async fn copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    let copied = Command::new("cp").arg("-RPp").args([&from.join("."), to]).output().await?;
    copied.status.success().then_some(()).ok_or_else(|| io::Error::other(String::from_utf8_lossy(&copied.stderr)))
}

impl Downloads {
    /// `None` if there are none, or they cannot be kept. Each unit then downloads its own.
    pub async fn keep(root: &Path) -> Option<Self> {
        let folder = root.join(FOLDER);
        let manifest = fs::read_to_string(folder.join(MANIFEST)).ok().filter(|manifest| manifest.contains(FOLDER))?;
        let kept = Self { copy: scratch::temporary().ok()?, manifest };
        copy(&folder, kept.copy.path()).await.ok()?;
        fs::remove_file(kept.copy.path().join(MANIFEST)).ok()?;
        Some(kept)
    }

    /// The manifest goes last: without it, `init` downloads afresh over whatever a copy left half done.
    pub async fn copy_to(&self, root: &Path) -> io::Result<()> {
        copy(self.copy.path(), &root.join(FOLDER)).await?;
        fs::write(root.join(FOLDER).join(MANIFEST), &self.manifest)
    }
}
