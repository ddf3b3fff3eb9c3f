//! The modules that `init` downloads, fetched once for all the units of a root.

use std::{fs, io, path::Path};

use tokio::process::Command;

use crate::scratch::{self, Temporary};

const FOLDER: &str = ".terraform/modules";
const MANIFEST: &str = "modules.json";

/// A copy from before any plan, since a unit may write into its modules.
pub struct Downloads {
    copy: Temporary,
    manifest: String,
}

/// Whether an earlier run left modules for this root. Those are the unit's own, and are not shared.
pub fn are_in(root: &Path) -> bool {
    root.join(FOLDER).exists()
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
    pub async fn lend(&self, root: &Path) -> io::Result<()> {
        copy(self.copy.path(), &root.join(FOLDER)).await?;
        fs::write(root.join(FOLDER).join(MANIFEST), &self.manifest)
    }
}
