//! Starting points that many tests share. Each is made once, since that takes as many runs of the tool as a story does.

use std::{
    fs::{self, Permissions},
    path::{Path, PathBuf},
};

use super::Repo;

/// These name the folder that they were made in, and fleetrun or the next job makes them anew.
const LEFT_OUT: [&str; 2] = ["repo/.fleetrun/work", "workspace"];

/// A repository and all that lies beside it, without its environment.
///
/// The states of a copy are in another folder, while its ledger still has the hashes of their first addresses.
/// So it is not for a story in which one unit takes the address of another.
pub struct Snapshot(Vec<(PathBuf, Entry)>);

enum Entry {
    Folder,
    File(Vec<u8>, Permissions),
}

impl Snapshot {
    pub fn of(repo: &Repo) -> Self {
        let top = repo.beside("");
        let inside = |path: &Path| path.strip_prefix(&top).unwrap().to_owned();
        let is_kept = |found: &walkdir::DirEntry| {
            !LEFT_OUT
                .iter()
                .any(|folder| inside(found.path()) == Path::new(folder))
        };
        let read = |found: walkdir::DirEntry| {
            let entry = if found.file_type().is_dir() {
                Entry::Folder
            } else {
                Entry::File(
                    fs::read(found.path()).unwrap(),
                    found.metadata().unwrap().permissions(),
                )
            };
            (inside(found.path()), entry)
        };
        Self(
            walkdir::WalkDir::new(&top)
                .into_iter()
                .filter_entry(is_kept)
                .map(Result::unwrap)
                .map(read)
                .collect(),
        )
    }

    pub fn copy(&self) -> Repo {
        let repo = Repo::empty();
        let top = repo.beside("");
        for (path, entry) in &self.0 {
            let path = top.join(path);
            match entry {
                Entry::Folder => fs::create_dir_all(path).unwrap(),
                Entry::File(content, permissions) => {
                    fs::write(&path, content).unwrap();
                    fs::set_permissions(path, permissions.clone()).unwrap();
                }
            }
        }
        repo
    }
}
