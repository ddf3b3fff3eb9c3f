//! Listing, copying and moving the files of a working folder.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, ErrorKind, Read},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    time::SystemTime,
};

use walkdir::WalkDir;

use crate::model::state::{START_BYTES, is_state_file};

/// What the tools download and keep from one run to the next.
const CACHES: [&str; 2] = [".terraform", ".terragrunt-cache"];

/// A folder's entries at any depth, by their path from that folder.
pub type Listing = BTreeMap<PathBuf, ListedFile>;

/// Enough of a file's metadata to detect a write.
#[derive(Clone, PartialEq)]
pub enum ListedFile {
    Folder,
    /// A folder that is moved whole, and not looked into.
    Cache,
    Link(PathBuf),
    File {
        size: u64,
        modified: SystemTime,
        mode: u32,
    },
    /// A socket or a pipe.
    Other,
}

/// An absent folder is empty. Links are not followed.
pub fn list(folder: &Path) -> io::Result<Listing> {
    list_part(folder, Path::new(""))
}

/// The entry of `folder` at `part`, and those below it.
pub fn list_part(folder: &Path, part: &Path) -> io::Result<Listing> {
    let mut listing = Listing::new();
    let is_whole = part.as_os_str().is_empty();
    let mut walk = WalkDir::new(folder.join(part))
        .follow_root_links(is_whole)
        .min_depth(is_whole.into())
        .into_iter();
    while let Some(found) = walk.next() {
        match found
            .map_err(io::Error::from)
            .and_then(|found| describe(folder, &found))
        {
            Ok((path, entry)) => {
                if entry == ListedFile::Cache {
                    walk.skip_current_dir();
                }
                listing.insert(path, entry);
            }
            // A hook's background process may remove its files at any time.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(listing)
}

/// The path from `folder` of an entry that was found in it, and what the entry is.
fn describe(folder: &Path, found: &walkdir::DirEntry) -> io::Result<(PathBuf, ListedFile)> {
    let kind = found.file_type();
    let path = found.path();
    let entry = if kind.is_dir() && CACHES.iter().any(|name| found.file_name() == *name) {
        ListedFile::Cache
    } else if kind.is_dir() {
        ListedFile::Folder
    } else if kind.is_symlink() {
        ListedFile::Link(fs::read_link(path)?)
    } else if kind.is_file() {
        let file = found.metadata()?;
        ListedFile::File {
            size: file.len(),
            modified: file.modified()?,
            mode: file.permissions().mode(),
        }
    } else {
        ListedFile::Other
    };
    Ok((path.strip_prefix(folder).unwrap_or(path).to_owned(), entry))
}

/// The entries of `listing` that are missing from `known`, or differ there.
pub fn differing(mut listing: Listing, known: &Listing) -> Listing {
    listing.retain(|path, entry| known.get(path) != Some(entry));
    listing
}

pub fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// As `remove`, and never through a link.
pub fn remove_inside(folder: &Path, path: &Path) -> io::Result<()> {
    if path
        .ancestors()
        .skip(1)
        .any(|above| !above.as_os_str().is_empty() && folder.join(above).is_symlink())
    {
        return Ok(());
    }
    remove(&folder.join(path))
}

fn make_room(path: &Path) -> io::Result<()> {
    remove(path)?;
    fs::create_dir_all(path.parent().unwrap_or(path))
}

/// Replaces whatever is at `to`.
pub fn copy(entry: &ListedFile, from: &Path, to: &Path) -> io::Result<()> {
    match entry {
        ListedFile::Folder => fs::create_dir_all(to),
        ListedFile::Link(target) => link(target, to),
        ListedFile::File { modified, .. } => {
            make_room(to)?;
            fs::copy(from, to)?;
            File::open(to)?.set_modified(*modified)
        }
        ListedFile::Cache | ListedFile::Other => Ok(()),
    }
}

pub fn link(target: &Path, at: &Path) -> io::Result<()> {
    make_room(at)?;
    symlink(target, at)
}

/// Replaces whatever is at `to`.
pub fn move_to(from: &Path, to: &Path) -> io::Result<()> {
    make_room(to)?;
    match fs::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {
            fs::copy(from, to)?;
            File::open(to)?.sync_all()?;
            fs::remove_file(from)
        }
        renamed => renamed,
    }
}

pub fn is_state(file: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(file)?
        .take(START_BYTES as u64)
        .read_to_end(&mut start)?;
    Ok(is_state_file(&start))
}

/// The files in a cache. The modules and providers in it are passed over.
pub fn in_cache(cache: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let is_download = |entry: &walkdir::DirEntry| {
        entry.file_type().is_dir()
            && entry
                .path()
                .parent()
                .is_some_and(|parent| parent.ends_with(".terraform"))
    };
    let walk = WalkDir::new(cache)
        .into_iter()
        .filter_entry(move |entry| !is_download(entry))
        .flatten();
    walk.filter(|entry| !entry.file_type().is_dir())
        .map(walkdir::DirEntry::into_path)
}

pub fn find_in_cache(cache: &Path, name: &str) -> Vec<PathBuf> {
    in_cache(cache)
        .filter(|file| file.ends_with(name) && file.is_file())
        .collect()
}

/// Where `init` notes the backend's settings.
pub const BACKEND_FILE: &str = ".terraform/terraform.tfstate";

pub fn newest(files: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    files
        .into_iter()
        .max_by_key(|file| file.metadata().and_then(|found| found.modified()).ok())
}

/// The `BACKEND_FILE` of a root that has just been initialised, by the tool or through Terragrunt.
pub fn backend_file(root: &Path) -> Option<PathBuf> {
    newest(
        CACHES
            .iter()
            .flat_map(|cache| find_in_cache(&root.join(cache), BACKEND_FILE)),
    )
}

pub fn states_in_cache(cache: &Path) -> Vec<PathBuf> {
    find_in_cache(cache, "terraform.tfstate")
        .into_iter()
        .filter(|file| !file.ends_with(BACKEND_FILE))
        .collect()
}
