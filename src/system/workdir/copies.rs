//! A pool of copies of one folder. Putting a used copy right costs what was written to it.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Mutex,
};

use super::{
    files::{self, ListedFile, Listing},
    watch::WriteWatch,
};
use crate::model::memo::lock;

/// To give watches up takes the kernel longer than it takes to search a small copy.
const MIN_WATCHED_ENTRIES: usize = 400;

pub struct Copies {
    /// It holds the original, and the copies that are not in use.
    folder: PathBuf,
    original: Mutex<Original>,
    free: Mutex<Vec<(PathBuf, UsedCopy)>>,
}

#[derive(Default)]
struct Original {
    listing: Listing,
    /// Each path at which `listing` has changed, oldest first.
    changes: Vec<PathBuf>,
}

pub struct UsedCopy {
    watch: WriteWatch,
    /// How many of the original's changes it has.
    changes: usize,
}

impl Copies {
    pub fn new(folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
            original: Mutex::default(),
            free: Mutex::default(),
        }
    }

    pub fn original(&self) -> PathBuf {
        self.folder.join("original")
    }

    /// Empties the original of all but the files that `is_kept`, and lets `fill` write to it.
    pub fn refill<T>(
        &self,
        is_kept: impl Fn(&Path) -> bool,
        fill: impl FnOnce() -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let folder = self.original();
        let mut original = lock(&self.original);
        for (path, entry) in original.listing.iter().rev() {
            match entry {
                ListedFile::File { .. } if is_kept(path) => {}
                ListedFile::Folder => drop(fs::remove_dir(folder.join(path))),
                _ => files::remove(&folder.join(path))?,
            }
        }
        let filled = fill()?;
        let old = std::mem::replace(&mut original.listing, files::list(&folder)?);
        if !old.is_empty() {
            let Original { listing, changes } = &mut *original;
            // A file that is written anew may have the size and the time of the old one.
            let is_as_it_was = |path: &&PathBuf| {
                let entry = old.get(*path);
                entry == listing.get(*path)
                    && (!matches!(entry, Some(ListedFile::File { .. })) || is_kept(path))
            };
            let new = listing.keys().filter(|path| !old.contains_key(*path));
            changes.extend(
                old.keys()
                    .chain(new)
                    .filter(|path| !is_as_it_was(path))
                    .cloned(),
            );
        }
        Ok(filled)
    }

    /// Makes `folder`, which does not exist, an exact copy of the original.
    pub fn copy_to(&self, folder: &Path) -> io::Result<UsedCopy> {
        let original = lock(&self.original);
        let mut copy = match lock(&self.free).pop() {
            Some((free, copy)) => files::move_to(&free, folder).map(|()| copy)?,
            None => {
                fs::create_dir_all(folder)?;
                UsedCopy {
                    watch: WriteWatch::new(original.listing.len() >= MIN_WATCHED_ENTRIES),
                    changes: original.changes.len(),
                }
            }
        };
        let changed = &original.changes[copy.changes..];
        for path in changed
            .iter()
            .filter(|path| original.listing.get(*path) != Some(&ListedFile::Folder))
        {
            files::remove_inside(folder, path)?;
        }
        copy.watch.suspect(changed);
        copy.changes = original.changes.len();

        let source = self.original();
        let mut folders = vec![Path::new("")];
        for part in copy.watch.suspects() {
            let found = files::list_part(folder, &part)?;
            for (path, entry) in &found {
                if original.listing.get(path) != Some(entry) {
                    files::remove(&folder.join(path))?;
                }
            }
            for (path, entry) in original
                .listing
                .range(part.clone()..)
                .take_while(|(path, _)| path.starts_with(&part))
            {
                if found.get(path) != Some(entry) {
                    files::copy(entry, &source.join(path), &folder.join(path))?;
                }
                if *entry == ListedFile::Folder {
                    folders.push(path);
                }
            }
        }
        copy.watch.clear(folder, folders.into_iter());
        Ok(copy)
    }

    pub fn take_back(&self, folder: &Path, copy: UsedCopy) -> io::Result<()> {
        let mut free = lock(&self.free);
        let place = self.folder.join(free.len().to_string());
        files::move_to(folder, &place)?;
        free.push((place, copy));
        Ok(())
    }

    /// The entries in `folder`, which has `copy`, that are new or differ from the original.
    pub fn written_in(&self, folder: &Path, copy: &mut UsedCopy) -> io::Result<Listing> {
        let mut found = Listing::new();
        for part in copy.watch.suspects() {
            found.append(&mut files::list_part(folder, &part)?);
        }
        Ok(files::differing(found, &lock(&self.original).listing))
    }

    pub fn entry(&self, path: &Path) -> Option<ListedFile> {
        lock(&self.original).listing.get(path).cloned()
    }

    /// Gives the copies that are made from now on a link at `path`.
    pub fn add_link(&self, path: &Path, target: PathBuf) {
        let Original { listing, changes } = &mut *lock(&self.original);
        for folder in path
            .ancestors()
            .skip(1)
            .filter(|folder| !folder.as_os_str().is_empty())
        {
            if !listing.contains_key(folder) {
                listing.insert(folder.to_owned(), ListedFile::Folder);
                changes.push(folder.to_owned());
            }
        }
        listing.insert(path.to_owned(), ListedFile::Link(target));
        changes.push(path.to_owned());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watched_copy_shows_and_loses_just_what_a_search_of_it_would() {
        let scratch = tempfile::tempdir().unwrap();
        let copies = Copies::new(scratch.path());
        let write = |file: &Path, text: &str| {
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, text))
        };
        let refill = |files: std::ops::Range<usize>, text: &str| {
            let is_kept = |path: &Path| {
                !files
                    .clone()
                    .any(|number| path.ends_with(format!("{}/{}/f", number % 3, number / 3)))
            };
            let fill = || {
                Ok(files.clone().try_for_each(|number| {
                    write(
                        &copies
                            .original()
                            .join(format!("{}/{}/f", number % 3, number / 3)),
                        text,
                    )
                })?)
            };
            copies.refill(is_kept, fill).unwrap();
        };
        refill(0..MIN_WATCHED_ENTRIES / 2, "first");
        let folder = scratch.path().join("work");
        let mut rng = fastrand::Rng::with_seed(2);
        for round in 0..60 {
            let mut copy = copies.copy_to(&folder).unwrap();
            let original = lock(&copies.original).listing.clone();
            assert!(files::list(&folder).unwrap() == original, "round {round}");
            assert_eq!(
                fs::read(folder.join("1/0/f")).unwrap(),
                fs::read(copies.original().join("1/0/f")).unwrap()
            );
            for step in 0..8 {
                let mut path = || {
                    let parts = (0..rng.usize(1..5))
                        .map(|_| rng.choice(["0", "1", "f", "new", ".terraform"]).unwrap());
                    folder.join(parts.collect::<PathBuf>())
                };
                let [first, second] = [path(), path()];
                // Many of these are impossible, as a file below a file is.
                let _ = match rng.usize(..5) {
                    0 => files::remove(&first),
                    1 => fs::rename(first, second),
                    2 => files::link(Path::new("nowhere"), &first),
                    _ => write(&first, &"x".repeat(step)),
                };
                let searched = files::differing(files::list(&folder).unwrap(), &original);
                assert!(
                    copies.written_in(&folder, &mut copy).unwrap() == searched,
                    "round {round}"
                );
            }
            copies.take_back(&folder, copy).unwrap();
            match round % 10 {
                3 => refill(0..4, &format!("{round:5}")),
                6 => copies.add_link(Path::new(&format!("states/{round}")), "there".into()),
                _ => {}
            }
        }
    }
}
