//! The providers and modules that an `init` takes from the Actions cache, and leaves there for other jobs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use itertools::Itertools;
use sha2::{Digest as _, Sha256};
use walkdir::WalkDir;

use super::{
    PLUGIN_CACHE, modules,
    session::{Errors, Session},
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

/// Local modules that call each other in a circle end here.
const MAX_CALLS: usize = 1000;

impl Session<'_> {
    /// Only a provider that has a checksum of the repository's lock file goes into the cache or comes out of it. So
    /// whoever wrote an entry, it is what the registry would give.
    pub(super) async fn with_cached_providers<T>(
        &self,
        init: impl Future<Output = Result<T, Errors>>,
    ) -> Result<T, Errors> {
        let cache = self.tools.actions_cache.as_ref().filter(|_| self.has_lock_file);
        let Some((cache, plugins)) = cache.zip(self.env.get(PLUGIN_CACHE)) else { return init.await };
        let (platform, mut missed) = (versions::platform(), Vec::new());
        for provider in read(&self.folder.join(LOCK_FILE)).iter().flat_map(pins::locked_providers) {
            let LockedProvider { address, version, .. } = &provider;
            let place = format!("{address}/{version}/{platform}");
            let label = format!("provider-{}-{version}", address.rsplit('/').next().unwrap_or(address));
            let (name, folder) = (cache.name(&label, Digest::of(&place)), self.folder.join(plugins).join(place));
            if !folder.exists() && !cache.restore(&name, &folder, |found| is_locked(&provider, found)).await {
                missed.push((provider, name, folder));
            }
        }
        let done = init.await?;
        // A link leads into a mirror on this machine.
        for (provider, name, folder) in missed.iter().filter(|(.., folder)| folder.is_dir() && !folder.is_symlink()) {
            match is_locked(provider, folder) {
                true => cache.save(name, folder).await,
                false => terminal::note(&format!(
                    "warning: {} has no `h1:` checksum of {} for {platform}, so every job downloads it\n  \
                     fix: run `fleetrun exec {} -- providers lock -platform={platform}`, and commit the file",
                    self.root.child(LOCK_FILE),
                    provider.address,
                    self.id,
                )),
            }
        }
        Ok(done)
    }

    /// Modules are saved before a plan can write into them, and only if all are pinned, at any depth.
    pub(super) async fn with_cached_modules(
        &self,
        init: impl Future<Output = Result<(), Errors>>,
    ) -> Result<(), Errors> {
        let cache = self.tools.actions_cache.as_ref();
        let cache = cache.filter(|_| self.tool != Tool::Terragrunt && !modules::are_in(&self.folder));
        let Some((cache, calls)) = cache.and_then(|cache| Some((cache, self.module_calls()?))) else {
            return init.await;
        };
        let (name, folder) = (cache.name("modules", calls), self.folder.join(modules::FOLDER));
        if cache.gives_modules && cache.restore(&name, &folder, |_| true).await {
            return init.await;
        }
        init.await?;
        if modules::folders(&self.folder).is_some_and(|all| all.iter().all(|folder| calls_in(folder).is_some())) {
            cache.save(&name, &folder).await;
        }
        Ok(())
    }

    /// A hash of the calls in the root and its local modules. `None` if one is not pinned, or none is remote.
    fn module_calls(&self) -> Option<Digest> {
        let (top, mut hasher, mut has_remote) = (self.workdir.top(), Hasher::default(), false);
        let mut open: Vec<(String, RepoPath)> = vec![(self.tool.to_string(), self.root.clone())];
        for _ in 0..MAX_CALLS {
            let Some((caller, path)) = open.pop() else { return has_remote.then(|| hasher.finish()) };
            // `init` notes where a link led, and does not look again.
            let folder =
                Some(top.join(path.as_str())).filter(|own| own.canonicalize().is_ok_and(|real| real == *own))?;
            for call in calls_in(&folder)? {
                let address = format!("{caller}.{}", call.name);
                hasher.add(&address).add(&call.source).add(&call.version);
                match call.is_local() {
                    true => open.push((address, path.join(&call.source)?)),
                    false => has_remote = true,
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
        [".tf", ".tofu"].iter().any(|end| file.to_string_lossy().trim_end_matches(".json").ends_with(end))
    };
    let files = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path()).filter(is_code);
    let calls: Option<Vec<_>> = files.map(|file| pins::pinned_calls(&read(&file)?)).collect();
    Some(calls?.into_iter().flatten().sorted().collect())
}

fn is_locked(provider: &LockedProvider, folder: &Path) -> bool {
    checksum(folder).is_some_and(|checksum| provider.hashes.contains(&checksum))
}

/// The `h1:` checksum of an unpacked provider, which is Go's hash of a folder. `None` if it holds a link.
fn checksum(folder: &Path) -> Option<String> {
    let mut files = Vec::new();
    for entry in WalkDir::new(folder) {
        let entry = entry.ok().filter(|entry| !entry.path_is_symlink())?;
        if !entry.file_type().is_dir() {
            let name = entry.path().strip_prefix(folder).ok()?.to_str().filter(|name| !name.contains('\n'))?;
            files.push((name.to_owned(), hex::encode(Sha256::digest(fs::read(entry.path()).ok()?))));
        }
    }
    let lines = files.iter().sorted().map(|(name, hash)| format!("{hash}  {name}\n")).join("");
    Some(format!("h1:{}", STANDARD.encode(Sha256::digest(lines))))
}
