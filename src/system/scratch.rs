//! Folders for what a run must keep from git and from other users.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
};

use anyhow::{Context, Result};
use tempfile::TempDir;
use tracing::info;

use crate::model::memo::lock;

const PREFIX: &str = "fleetrun-run-";

/// `.fleetrun`, created so that git ignores it.
pub fn in_project(home: &Path) -> Result<PathBuf> {
    let folder = home.join(".fleetrun");
    let create = || {
        // A unit's files may have secrets in them.
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder)?;
        fs::write(folder.join(".gitignore"), "*\n")?;
        folder.canonicalize()
    };
    create().with_context(|| format!("cannot write to {}", folder.display()))
}

/// A private folder that is removed on drop.
pub struct Temporary {
    folder: TempDir,
    _parent: Arc<RunFolder>,
}

/// Holds all of a process's temporary folders. The lock on it shows that the process is alive.
struct RunFolder {
    folder: TempDir,
    _lock: File,
}

impl Temporary {
    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

impl RunFolder {
    /// The folder that this process is using, or a new one if it is using none.
    fn shared() -> io::Result<Arc<Self>> {
        static SHARED: Mutex<Weak<RunFolder>> = Mutex::new(Weak::new());
        let mut shared = lock(&SHARED);
        if let Some(existing) = shared.upgrade() {
            return Ok(existing);
        }
        let created = Arc::new(Self::create()?);
        *shared = Arc::downgrade(&created);
        Ok(created)
    }

    fn create() -> io::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir()?;
        let handle = File::open(folder.path())?;
        // Failure is harmless: where folders cannot be locked, `sweep` removes none either.
        handle.lock().ok();
        Ok(Self {
            folder,
            _lock: handle,
        })
    }
}

pub fn temporary() -> Result<Temporary> {
    let create = || {
        let parent = RunFolder::shared()?;
        io::Result::Ok(Temporary {
            folder: tempfile::tempdir_in(parent.folder.path())?,
            _parent: parent,
        })
    };
    create().context("cannot create a temporary folder")
}

/// Removes the temporary folders of this user's runs that were killed.
pub fn sweep() {
    let entries = fs::read_dir(std::env::temp_dir())
        .into_iter()
        .flatten()
        .flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX)) {
        let folder = entry.path();
        let user = rustix::process::geteuid().as_raw();
        let belongs_to_user = entry
            .metadata()
            .is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == user);
        // An empty folder may belong to a run that has just created it and has yet to lock it.
        let is_used = || fs::read_dir(&folder).is_ok_and(|mut inside| inside.next().is_some());
        if belongs_to_user
            && is_used()
            && File::open(&folder).is_ok_and(|handle| handle.try_lock().is_ok())
        {
            info!("removing {}, which a killed run left", folder.display());
            fs::remove_dir_all(&folder).ok();
        }
    }
}
