//! The state of a Terragrunt unit without a backend. It lies in the unit's cache, under hashes of the unit's path, so
//! each copy of the repository would have a state of its own.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use tracing::info;

use super::{
    Workdir, Workdirs, files, storage,
    storage::{FILES, PARKED, WORK},
};
use crate::model::{digest::Digest, id::UnitId, path::RepoPath};

const CACHE: &str = ".terragrunt-cache";

impl Workdirs {
    pub fn cached_state(&self, id: &UnitId, root: &RepoPath) -> Option<Vec<u8>> {
        let (storage, name) = (&self.storage, storage::folder_name(id));
        let tops = [PARKED, WORK].map(|kind| storage.of(kind, &name).join(&storage.top));
        let caches = tops.into_iter().chain([storage.of(FILES, &name)]).map(|top| top.join(root.as_str()).join(CACHE));
        fs::read(files::newest(caches.flat_map(|cache| files::states_in_cache(&cache)))?).ok()
    }
}

impl Workdir<'_> {
    /// Call this after `init`. If Terragrunt has applied the unit in the checkout, directly or under an older fleetrun,
    /// this links that state into the unit's cache so that it stays in use.
    pub fn link_earlier_cached_state(&self, root: &RepoPath) -> io::Result<()> {
        let (storage, own) = (&self.all.storage, self.top().join(root.as_str()).join(CACHE));
        let real: PathBuf =
            storage::real(&storage.top).components().chain(Path::new(root.as_str()).components()).collect();
        let mut hasher = gix::hash::hasher(gix::hash::Kind::Sha1);
        hasher.update(real.as_os_str().as_encoded_bytes());
        let hashed = URL_SAFE_NO_PAD.encode(hasher.try_finalize().map_err(io::Error::other)?.as_bytes());
        let released = storage.folder.join("terragrunt");
        let caches = [released.join(Digest::of(self.id.as_str()).short()), released, real.join(CACHE)]
            .map(|cache| cache.join(&hashed));
        let earlier = caches.iter().find_map(|cache| Some((cache, files::newest(files::states_in_cache(cache))?)));
        let Some((cache, state)) = earlier.filter(|_| files::states_in_cache(&own).is_empty()) else { return Ok(()) };
        let inner: PathBuf = state.strip_prefix(cache).into_iter().flat_map(Path::components).skip(1).collect();
        let markers = files::find_in_cache(&own, ".terragrunt-source-version");
        let Some(download) = files::newest(markers).and_then(|marker| Some(marker.parent()?.to_owned())) else {
            return Err(io::Error::other(format!(
                "its state is in {}\nfix: push it with `fleetrun recover`",
                state.display()
            )));
        };
        info!("{}: going on with the state {}", self.id, state.display());
        files::link(&state, &download.join(inner))
    }
}
