//! Folders for what a run must keep from git and from other users.

use std::{
    fs,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::TempDir;

/// `.fleetrun`, created so that git ignores it.
pub fn in_project(home: &Path) -> Result<PathBuf> {
    let folder = home.join(".fleetrun");
    let create = || {
        // Terragrunt's copies of a unit may hold generated files with secrets in them.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        fs::write(folder.join(".gitignore"), "*\n")
    };
    create().with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(folder)
}

/// It goes when it is dropped.
pub fn temporary() -> Result<TempDir> {
    let private = fs::Permissions::from_mode(0o700);
    tempfile::Builder::new()
        .prefix("fleetrun-")
        .permissions(private)
        .tempdir()
        .context("cannot create a temporary folder")
}
