//! The modules that `init` downloads, fetched once for all the units of a root.

use std::{fs, io, path::Path};

use tempfile::TempDir;
use tokio::process::Command;

const FOLDER: &str = "modules";
const MANIFEST: &str = "modules.json";

/// A copy from before any plan, since a unit may write into its modules.
pub struct Downloads {
    copy: TempDir,
    /// It names the data folder of the unit that downloaded them.
    manifest: String,
    owner: String,
}

/// Whether an earlier run left modules in this data folder. Those are the unit's own, and are not shared.
pub fn are_in(data: &Path) -> bool {
    data.join(FOLDER).exists()
}

fn mention(data: &Path) -> String {
    format!("/{}/{FOLDER}/", data.file_name().unwrap_or_default().to_string_lossy())
}

async fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let copied = Command::new("cp").arg("-RPp").args([from, to]).output().await?;
    copied.status.success().then_some(()).ok_or_else(|| io::Error::other(String::from_utf8_lossy(&copied.stderr)))
}

impl Downloads {
    /// `None` if there are none, or they cannot be kept. Each unit then downloads its own.
    pub async fn keep(data: &Path) -> Option<Self> {
        let (folder, owner) = (data.join(FOLDER), mention(data));
        let manifest = fs::read_to_string(folder.join(MANIFEST)).ok().filter(|manifest| manifest.contains(&owner))?;
        let kept = Self { copy: tempfile::tempdir_in(data.parent()?).ok()?, manifest, owner };
        copy(&folder, kept.copy.path()).await.ok()?;
        fs::remove_file(kept.copy.path().join(FOLDER).join(MANIFEST)).ok()?;
        Some(kept)
    }

    /// The manifest goes last: without it, `init` downloads afresh over whatever a copy left half done.
    pub async fn lend(&self, data: &Path) -> io::Result<()> {
        fs::create_dir_all(data)?;
        copy(&self.copy.path().join(FOLDER), data).await?;
        fs::write(data.join(FOLDER).join(MANIFEST), self.manifest.replace(&self.owner, &mention(data)))
    }
}
