//! The modules that an `init` takes from the Actions cache, and leaves there for other jobs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use walkdir::{DirEntry, WalkDir};

use super::{
    modules,
    session::{Errors, Session, no_workdir},
};
use crate::{
    model::{
        digest::{Digest, Hasher},
        path::RepoPath,
    },
    repo::{
        config::Tool,
        hcl::{
            pins::{self, ModuleCall},
            syntax::{self, Body},
        },
    },
};

/// The limit that ends a walk through local modules that call each other in a circle.
const MAX_CALLS: usize = 1000;

impl Session<'_> {
    /// Modules are saved before a plan can write into them, and only if all are pinned, at any depth.
    pub(super) async fn with_cached_modules(
        &self,
        init: impl AsyncFn() -> Result<(), Errors>,
    ) -> Result<(), Errors> {
        let Some(cache) = &self.tools.actions_cache else {
            return init().await;
        };
        if self.tool == Tool::Terragrunt || modules::are_in(&self.folder) {
            return init().await;
        }
        let Some(calls) = self.module_calls() else {
            return init().await;
        };
        let name = cache.name("modules", calls);
        let folder = self.folder.join(modules::FOLDER);
        if cache.gives_modules && self.unless_interrupted(cache.restore(&name, &folder)).await {
            if init().await.is_ok() {
                return Ok(());
            }
            // The cache must not be what fails a unit.
            fs::remove_dir_all(&folder).map_err(no_workdir)?;
        }
        init().await?;
        let are_pinned =
            |folders: Vec<PathBuf>| folders.iter().all(|folder| calls_in(folder).is_some());
        if modules::folders(&self.folder).is_some_and(are_pinned) && may_be_saved(&folder) {
            self.unless_interrupted(cache.save(&name, &folder)).await;
        }
        Ok(())
    }

    async fn unless_interrupted<T: Default>(&self, transfer: impl Future<Output = T>) -> T {
        tokio::select! {
            biased;
            () = self.tools.interrupt.raised() => T::default(),
            done = transfer => done,
        }
    }

    /// A hash of the calls in the root and its local modules. `None` if a call is not pinned, or none is remote.
    fn module_calls(&self) -> Option<Digest> {
        let top = self.workdir.top();
        let mut hasher = Hasher::default();
        let mut has_remote = false;
        let mut open: Vec<(String, RepoPath)> = vec![(self.tool.to_string(), self.root.clone())];
        for _ in 0..MAX_CALLS {
            let Some((caller, path)) = open.pop() else {
                return has_remote.then(|| hasher.finish());
            };
            let folder = top.join(path.as_str());
            // `init` notes where a link led, and does not look again.
            if !folder.canonicalize().is_ok_and(|real| real == folder) {
                return None;
            }
            for call in calls_in(&folder)? {
                let address = format!("{caller}.{}", call.name);
                hasher.add(&address).add(&call.source).add(&call.version);
                if call.is_local() {
                    open.push((address, path.join(&call.source)?));
                } else {
                    has_remote = true;
                }
            }
        }
        None
    }
}

fn read(file: &Path) -> Option<Body> {
    syntax::parse(&file.to_string_lossy(), &fs::read_to_string(file).ok()?).ok()
}

/// As `pins::pinned_calls`, for the files that either tool would load.
fn calls_in(folder: &Path) -> Option<Vec<ModuleCall>> {
    let is_code = |file: &PathBuf| {
        [".tf", ".tofu"].iter().any(|end| {
            file.to_string_lossy()
                .trim_end_matches(".json")
                .ends_with(end)
        })
    };
    let files = fs::read_dir(folder)
        .ok()?
        .flatten()
        .map(|entry| entry.path())
        .filter(is_code);
    let calls: Option<Vec<_>> = files
        .map(|file| pins::pinned_calls(&read(&file)?))
        .collect();
    Some(calls?.into_iter().flatten().sorted().collect())
}

/// False if a `ref` such as `release/1.2.0` has turned out to be a branch, or if a link leads out of the `modules` folder.
fn may_be_saved(modules: &Path) -> bool {
    let is_sound = |entry: DirEntry| {
        let path = entry.path();
        match fs::read_link(path) {
            Ok(target) => {
                target.is_relative()
                    && path
                        .canonicalize()
                        .is_ok_and(|real| real.starts_with(modules))
            }
            Err(_) => {
                !path.ends_with(".git/HEAD")
                    || fs::read(path).is_ok_and(|head| !head.starts_with(b"ref:"))
            }
        }
    };
    WalkDir::new(modules)
        .into_iter()
        .all(|entry| entry.is_ok_and(is_sound))
}
