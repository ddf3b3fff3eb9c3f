//! Which parts of a copy may have been written to, so that a unit need not search a whole large repository.
//!
//! Linux reports writes. Elsewhere, or when it runs out of watches or loses an event, the whole copy may have been.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

pub struct WriteWatch {
    kernel: Option<kernel::Watches>,
    /// Each stands for all that is below it too. The empty path is the whole copy.
    suspects: BTreeSet<PathBuf>,
}

impl WriteWatch {
    /// For a copy that is yet to be made.
    pub fn new(is_worth_watching: bool) -> Self {
        Self {
            kernel: is_worth_watching.then(kernel::Watches::new).flatten(),
            suspects: [PathBuf::new()].into(),
        }
    }

    pub fn suspect(&mut self, paths: &[PathBuf]) {
        self.suspects.extend(paths.iter().cloned());
    }

    /// None of them is below another.
    pub fn suspects(&mut self) -> Vec<PathBuf> {
        match self.kernel.as_mut().and_then(kernel::Watches::written) {
            Some(written) => self.suspects.extend(written),
            None => self.suspects = [PathBuf::new()].into(),
        }
        let mut highest = Vec::from_iter(self.suspects.iter().cloned());
        highest.dedup_by(|path, above| path.starts_with(above));
        highest
    }

    /// Once the suspects have been put right. `folders` are the folders among them, from `copy`.
    pub fn clear<'a>(&mut self, copy: &Path, mut folders: impl Iterator<Item = &'a Path>) {
        self.suspects.clear();
        self.kernel
            .take_if(|kernel| !folders.all(|folder| kernel.add(copy, folder)));
    }
}

#[cfg(target_os = "linux")]
mod kernel {
    use std::{
        collections::HashMap,
        ffi::OsStr,
        mem::MaybeUninit,
        os::{fd::OwnedFd, unix::ffi::OsStrExt},
        path::{Path, PathBuf},
    };

    use rustix::{
        fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
        io::Errno,
    };

    /// A watch follows its folder when the copy is moved.
    pub struct Watches {
        queue: OwnedFd,
        folders: HashMap<i32, PathBuf>,
    }

    impl Watches {
        pub fn new() -> Option<Self> {
            let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
            Some(Self {
                queue,
                folders: HashMap::new(),
            })
        }

        pub fn add(&mut self, copy: &Path, folder: &Path) -> bool {
            let writes = WatchFlags::CREATE
                | WatchFlags::DELETE
                | WatchFlags::MOVE
                | WatchFlags::MODIFY
                | WatchFlags::CLOSE_WRITE
                | WatchFlags::ATTRIB;
            let added = inotify::add_watch(
                &self.queue,
                copy.join(folder),
                writes | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW,
            );
            added
                .map(|watch| self.folders.insert(watch, folder.to_owned()))
                .is_ok()
        }

        /// Since the last call. `None` if events were lost.
        pub fn written(&mut self) -> Option<Vec<PathBuf>> {
            let mut buffer = [MaybeUninit::uninit(); 16 << 10];
            let mut events = inotify::Reader::new(&self.queue, &mut buffer);
            let mut written = Vec::new();
            loop {
                let event = match events.next() {
                    Err(Errno::AGAIN) => return Some(written),
                    Err(Errno::INTR) => continue,
                    event => event.ok()?,
                };
                if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                    return None;
                }
                if let Some(name) = event.file_name() {
                    written.push(
                        self.folders
                            .get(&event.wd())?
                            .join(OsStr::from_bytes(name.to_bytes())),
                    );
                }
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod kernel {
    use std::path::{Path, PathBuf};

    pub enum Watches {}

    impl Watches {
        pub fn new() -> Option<Self> {
            None
        }

        pub fn add(&mut self, _: &Path, _: &Path) -> bool {
            match *self {}
        }

        pub fn written(&mut self) -> Option<Vec<PathBuf>> {
            match *self {}
        }
    }
}
