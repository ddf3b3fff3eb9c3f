//! The providers and modules that an `init` takes from the Actions cache, and leaves there for other jobs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use itertools::Itertools;
use sha2::{Digest as _, Sha256};
use tokio::task::spawn_blocking;
use walkdir::{DirEntry, WalkDir};

use super::{
    PLUGIN_CACHE, modules,
    session::{Errors, Session, no_workdir},
    versions,
};
use crate::{
    model::{
        digest::{Digest, Hasher},
        path::RepoPath,
    },
    repo::{
        config::Tool,
        hcl::{
            pins,
            pins::{LockedProvider, ModuleCall},
            syntax,
            syntax::Body,
            terraform::LOCK_FILE,
        },
    },
    system::terminal,
};

/// The limit that ends a walk through local modules that call each other in a circle.
const MAX_CALLS: usize = 1000;

impl Session<'_> {
    /// Only a provider that has a checksum of the repository's lock file goes into the cache or comes out of it. So
    /// whoever wrote an entry, its content is what the registry would give.
    pub(super) async fn with_cached_providers<T>(
        &self,
        init: impl Future<Output = Result<T, Errors>>,
    ) -> Result<T, Errors> {
        if !self.has_lock_file {
            return init.await;
        }
        let Some(cache) = &self.tools.actions_cache else {
            return init.await;
        };
        let Some(plugins) = self.env.get(PLUGIN_CACHE) else {
            return init.await;
        };
        let platform = versions::platform();
        let mut missed = Vec::new();
        for provider in read(&self.folder.join(LOCK_FILE))
            .iter()
            .flat_map(pins::locked_providers)
        {
            let LockedProvider {
                address,
                version,
                hashes,
            } = &provider;
            let place = format!("{address}/{version}/{platform}");
            let label = format!(
                "provider-{}-{version}",
                address.rsplit('/').next().unwrap_or(address)
            );
            // Another root's lock file may have a checksum that this one lacks.
            let checksums = hashes
                .iter()
                .filter(|hash| hash.starts_with("h1:"))
                .sorted()
                .join(" ");
            let name = cache.name(
                &label,
                Hasher::default().add(&place).add(checksums).finish(),
            );
            let folder = self.folder.join(plugins).join(place);
            let restore = cache.restore(&name, &folder, async |found| {
                is_locked(&provider, found).await
            });
            if !folder.exists() && !self.unless_interrupted(restore).await {
                missed.push((provider, name, folder));
            }
        }
        let done = init.await?;
        for (provider, name, folder) in &missed {
            // A link leads into a mirror on this machine.
            if !folder.is_dir() || folder.is_symlink() {
                continue;
            }
            if is_locked(provider, folder.clone()).await {
                self.unless_interrupted(cache.save(name, folder)).await;
            } else {
                terminal::note(&format!(
                    "warning: {} has no `h1:` checksum of {} for {platform}, so every job downloads it\n  \
                     fix: run `fleetrun exec {} -- providers lock -platform={platform}`, and commit the file",
                    self.root.child(LOCK_FILE),
                    provider.address,
                    self.id,
                ));
            }
        }
        Ok(done)
    }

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
        if cache.gives_modules
            && self
                .unless_interrupted(cache.restore(&name, &folder, async |_| true))
                .await
        {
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

async fn is_locked(provider: &LockedProvider, folder: PathBuf) -> bool {
    let found = spawn_blocking(move || checksum(&folder))
        .await
        .ok()
        .flatten();
    found.is_some_and(|found| provider.hashes.contains(&found))
}

/// The `h1:` checksum of an unpacked provider, which is Go's hash of a folder. `None` if it holds a link.
fn checksum(folder: &Path) -> Option<String> {
    let mut files = Vec::new();
    for entry in WalkDir::new(folder) {
        let entry = entry.ok().filter(|entry| !entry.path_is_symlink())?;
        if !entry.file_type().is_dir() {
            let name = entry
                .path()
                .strip_prefix(folder)
                .ok()?
                .to_str()
                .filter(|name| !name.contains('\n'))?;
            files.push((
                name.to_owned(),
                hex::encode(Sha256::digest(fs::read(entry.path()).ok()?)),
            ));
        }
    }
    let lines = files
        .iter()
        .sorted()
        .map(|(name, hash)| format!("{hash}  {name}\n"))
        .join("");
    Some(format!("h1:{}", STANDARD.encode(Sha256::digest(lines))))
}
