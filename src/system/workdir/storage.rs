//! The places under `.fleetrun`, and what is taken out of a working folder before it is used again or removed.
//!
//! | Path | Holds | Lasts |
//! |---|---|---|
//! | `work/UNIT` | a unit's working folder | while the unit runs |
//! | `parked/UNIT` | what the unit wrote in its working folder | while its plan awaits confirmation |
//! | `copies` | the snapshot, and working folders that are free | the run |
//! | `files/UNIT` | the tools' caches, and what the unit's applies wrote | for good |
//! | `output/UNIT` | what its tool printed, without secrets | until its next run |
//! | `unsaved/UNIT` | states that the backend would not take | until they are recovered |

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result};
use tracing::info;

use super::files::{self, ListedFile, Listing};
use crate::{
    model::{digest::Digest, id::UnitId, state::ERRORED_FILE},
    system::{clock, scratch, terminal},
};

pub const WORK: &str = "work";
pub const PARKED: &str = "parked";
pub const COPIES: &str = "copies";
pub const FILES: &str = "files";
pub const UNSAVED: &str = "unsaved";
const OUTPUT: &str = "output";

/// The `.fleetrun` folder, locked so that only one run uses it at a time.
pub struct Storage {
    /// `.fleetrun`.
    pub folder: PathBuf,
    /// The checkout's top, without its leading slash. A working folder has its copy of the checkout there.
    pub top: PathBuf,
    running: File,
}

/// Who has written a state file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StorageWriter {
    /// The tool, or an unknown writer.
    Tool,
    /// A hook, so the file may be just a backup.
    Hook,
}

/// The name of a unit's folder under `work`, `parked`, `files` and `unsaved`.
pub fn folder_name(id: &UnitId) -> String {
    let readable = id
        .as_str()
        .chars()
        .map(|c| if c.is_ascii_alphanumeric() { c } else { '-' })
        .take(48);
    format!(
        "{}-{}",
        readable.collect::<String>(),
        &Digest::of(id.as_str()).short()[..10]
    )
}

/// The real, absolute path that a path relative to a working folder mirrors.
pub fn real(path: &Path) -> PathBuf {
    Path::new("/").join(path)
}

/// Empties `file`, and returns it locked and open only for reading.
fn wait_for_lock(file: &Path) -> io::Result<File> {
    let running = File::create(file).and_then(|_| File::open(file))?;
    if let Err(fs::TryLockError::WouldBlock) = running.try_lock() {
        terminal::note(
            "Waiting for the tool of an earlier run in this checkout, which may be applying or saving its state.",
        );
        running.lock()?;
    }
    Ok(running)
}

impl Storage {
    /// Waits for the tools of a run that was killed, and then clears up after it.
    pub fn open(top: &Path, home: &Path) -> Result<Self> {
        let folder = scratch::in_project(home)?;
        let file = folder.join("running");
        let running =
            wait_for_lock(&file).with_context(|| format!("cannot lock {}", file.display()))?;
        let storage = Self {
            folder,
            top: top.strip_prefix("/").unwrap_or(top).to_owned(),
            running,
        };
        storage.sweep().with_context(|| {
            format!(
                "cannot clear what an earlier run left in {}",
                storage.folder.display()
            )
        })?;
        scratch::sweep();
        Ok(storage)
    }

    /// Lets other runs use the folder until `take_back`. No unit may be at work meanwhile.
    pub fn release(&self) {
        self.running.unlock().ok();
    }

    /// False while another run has the folder.
    pub fn take_back(&self) -> io::Result<bool> {
        match self.running.try_lock() {
            Ok(()) => self.sweep().map(|()| true),
            Err(fs::TryLockError::WouldBlock) => Ok(false),
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    }

    /// The locked, empty file `running`, as a tool's stdin. The tool then holds the lock until it exits, even if
    /// fleetrun is killed.
    pub fn stdin_for_tool(&self) -> io::Result<Stdio> {
        self.running.try_clone().map(Stdio::from)
    }

    pub fn of(&self, kind: &str, name: &str) -> PathBuf {
        self.folder.join(kind).join(name)
    }

    pub fn keep_output(&self, id: &UnitId, text: &str) -> io::Result<()> {
        fs::create_dir_all(self.folder.join(OUTPUT))?;
        fs::write(output_file(&self.folder, id), text)
    }

    fn sweep(&self) -> io::Result<()> {
        for entry in [WORK, PARKED]
            .iter()
            .flat_map(|kind| fs::read_dir(self.folder.join(kind)))
            .flatten()
        {
            let entry = entry?;
            let left = entry.path();
            let name = entry.file_name();
            info!("clearing {}, which a killed run left", left.display());
            self.put_away(
                &left,
                &name.to_string_lossy(),
                &files::list(&left)?,
                StorageWriter::Tool,
            )?;
            files::remove(&left)?;
        }
        for entry in fs::read_dir(self.folder.join(COPIES)).into_iter().flatten() {
            let copy = entry?.path();
            // A run that is waiting out a soak keeps a lock on its snapshot.
            if File::open(&copy)?.try_lock().is_ok() {
                files::remove(&copy)?;
            }
        }
        Ok(())
    }

    /// Moves the states and caches among `written` out of a working folder, so that the rest can be deleted.
    pub fn put_away(
        &self,
        folder: &Path,
        name: &str,
        written: &Listing,
        writer: StorageWriter,
    ) -> io::Result<Vec<PathBuf>> {
        let moved = self.save_states(folder, name, written, writer)?;
        for (path, _) in written
            .iter()
            .filter(|(_, entry)| **entry == ListedFile::Cache)
        {
            let Ok(inner) = path.strip_prefix(&self.top) else {
                continue;
            };
            let cache = folder.join(path);
            // `init` leaves the backend's settings in the cache, and they may hold credentials.
            for backend_file in files::find_in_cache(&cache, files::BACKEND_FILE) {
                fs::remove_file(backend_file)?;
            }
            files::move_to(&cache, &self.of(FILES, name).join(inner))?;
        }
        Ok(moved)
    }

    /// Moves each new local state to where the tool would write it without fleetrun, and returns those paths. An
    /// errored.tfstate, or a state whose destination is taken, goes to `unsaved`.
    pub fn save_states(
        &self,
        folder: &Path,
        name: &str,
        written: &Listing,
        writer: StorageWriter,
    ) -> io::Result<Vec<PathBuf>> {
        let mut moved = Vec::new();
        for (path, entry) in written {
            let file = folder.join(path);
            match entry {
                ListedFile::Cache => {
                    for errored in files::find_in_cache(&file, ERRORED_FILE) {
                        self.keep_unsaved(&errored, name)?;
                    }
                }
                ListedFile::File { .. } if path.ends_with(ERRORED_FILE) => {
                    self.keep_unsaved(&file, name)?
                }
                ListedFile::File { .. } if files::is_state(&file)? => {
                    if !fs::metadata(real(path)).is_ok_and(|taken| taken.len() > 0) {
                        info!("moving the new state {} to its place", real(path).display());
                        files::move_to(&file, &real(path))?;
                        files::link(&real(path), &file)?;
                        moved.push(path.clone());
                    } else if path
                        .extension()
                        .is_none_or(|extension| extension != "backup")
                        && writer == StorageWriter::Tool
                    {
                        self.keep_unsaved(&file, name)?;
                    }
                }
                _ => {}
            }
        }
        Ok(moved)
    }

    fn keep_unsaved(&self, file: &Path, name: &str) -> io::Result<()> {
        let time = clock::now().to_string().replace([':', '-'], "");
        let mut places = (1..).map(|number| {
            self.of(UNSAVED, name)
                .join(format!("{time}-{number}-{ERRORED_FILE}"))
        });
        if let Some(place) = places.find(|place| !place.exists()) {
            files::move_to(file, &place)?;
        }
        Ok(())
    }
}

impl Drop for Storage {
    /// Unlocks explicitly, since a daemon that a wrapper started may still have the lock file open.
    fn drop(&mut self) {
        self.running.unlock().ok();
        for kind in [WORK, PARKED, COPIES] {
            fs::remove_dir(self.folder.join(kind)).ok();
        }
    }
}

/// `scratch` is `.fleetrun`.
pub fn output_file(scratch: &Path, id: &UnitId) -> PathBuf {
    scratch.join(OUTPUT).join(folder_name(id))
}

/// The states that wait to be recovered, oldest first. `scratch` is `.fleetrun`.
pub fn unsaved_states(scratch: &Path, id: &UnitId) -> Vec<PathBuf> {
    let files = fs::read_dir(scratch.join(UNSAVED).join(folder_name(id)))
        .into_iter()
        .flatten()
        .flatten();
    itertools::sorted(files.map(|file| file.path()))
        .filter(|file| file.to_string_lossy().ends_with(ERRORED_FILE))
        .collect()
}

/// Removes `.fleetrun`, apart from the folders in which a state may be left.
pub fn remove_all_but_states(scratch: &Path) {
    let names = fs::read_dir(scratch)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name());
    let kept: Vec<&str> = [UNSAVED, WORK, PARKED, FILES]
        .into_iter()
        .filter(|kind| may_hold_state(scratch, kind))
        .collect();
    if kept.is_empty() {
        fs::remove_dir_all(scratch).ok();
        return;
    }
    for name in names {
        if name != ".gitignore" && !kept.iter().any(|kind| name == *kind) {
            files::remove(&scratch.join(name)).ok();
        }
    }
}

/// Whether a state may be left in the folder `kind` of `scratch`.
fn may_hold_state(scratch: &Path, kind: &str) -> bool {
    let folder = scratch.join(kind);
    let Ok(listing) = files::list(&folder) else {
        return false;
    };
    listing.iter().any(|(path, entry)| match entry {
        ListedFile::Cache => !files::states_in_cache(&folder.join(path)).is_empty(),
        ListedFile::Folder => false,
        _ => kind != FILES,
    })
}
