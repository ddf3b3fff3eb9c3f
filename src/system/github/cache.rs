//! Folders in the Actions cache. GitHub keeps what a pull request saves from every other branch.

use std::{
    fs,
    io::{self, Cursor},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result, ensure};
use reqwest::StatusCode;
use secrecy::SecretString;
use serde_json::json;
use tokio::task::spawn_blocking;
use tracing::info;
use walkdir::WalkDir;
use zip::{ZipArchive, ZipWriter, write::SimpleFileOptions};

use super::{
    results::{Service, field},
    runner::Runner,
};
use crate::{
    formats::v1::{cache::EntryName, handoff},
    model::digest::Digest,
    system::{http::Tries, terminal},
};

/// The cache only saves time. So nothing here fails, and after one error the job goes on without it.
pub struct ActionsCache {
    service: Service,
    handoff_key: SecretString,
    has_failed: AtomicBool,
    /// No checksum vouches for a module, so only the plans of a pull request take one from here.
    pub gives_modules: bool,
}

impl ActionsCache {
    pub fn of(runner: &Runner<'_>) -> Result<Option<Self>> {
        let Some(handoff_key) = runner.input("handoff-key").map(Into::into) else {
            return Ok(None);
        };
        let gives_modules = runner.get("GITHUB_EVENT_NAME") == Some("pull_request");
        let Some(mut service) = Service::of(runner, "CacheService")? else {
            return Ok(None);
        };
        service.tries = Tries::ONCE;
        Ok(Some(Self {
            service,
            handoff_key,
            has_failed: AtomicBool::default(),
            gives_modules,
        }))
    }

    pub fn name(&self, label: &str, content: Digest) -> EntryName {
        EntryName::new(label, content, &self.handoff_key)
    }

    /// Makes `folder`, whole or not at all, if the cache has the entry.
    pub async fn restore(&self, name: &EntryName, folder: &Path) -> bool {
        let restore = async {
            let request = json!({"key": name.key, "version": name.version});
            let found = self
                .service
                .call("GetCacheEntryDownloadURL", &request)
                .await?;
            if found["ok"] != true {
                return Ok(false);
            }
            let blob = self
                .service
                .download(&field(&found, "signed_download_url", "signedDownloadUrl")?)
                .await?;
            let parent = folder.parent().unwrap_or(folder);
            fs::create_dir_all(parent)?;
            let draft = tempfile::tempdir_in(parent)?;
            let key = self.handoff_key.clone();
            let place = draft.path().join("unpacked");
            let unpacked = spawn_blocking(move || unpack(&key, &blob, place)).await?;
            let unpacked = unpacked.with_context(|| format!("{} cannot be unpacked", name.key))?;
            fs::rename(unpacked, folder)?;
            info!("took {} from the Actions cache", name.key);
            Ok(true)
        };
        self.unless_failed(restore).await
    }

    /// Does nothing if the cache has the entry, or another job is saving it.
    pub async fn save(&self, name: &EntryName, folder: &Path) {
        let save = async {
            let mut request = json!({"key": name.key, "version": name.version});
            let created = match self.service.call("CreateCacheEntry", &request).await {
                Ok(created) if created["ok"] == true => created,
                Err(error)
                    if !error
                        .to_string()
                        .contains(&StatusCode::CONFLICT.to_string()) =>
                {
                    return Err(error);
                }
                _ => return Ok(()),
            };
            let key = self.handoff_key.clone();
            let folder = folder.to_owned();
            let blob = spawn_blocking(move || handoff::encrypt(&key, &pack(&folder)?)).await??;
            self.service
                .upload(&created, &blob, "application/octet-stream")
                .await?;
            request["size_bytes"] = blob.len().to_string().into();
            let saved = self
                .service
                .call("FinalizeCacheEntryUpload", &request)
                .await?;
            ensure!(saved["ok"] == true, "it did not take {}", name.key);
            info!("saved {} in the Actions cache", name.key);
            Ok(())
        };
        self.unless_failed(save).await
    }

    async fn unless_failed<T: Default>(&self, work: impl Future<Output = Result<T>>) -> T {
        if self.has_failed.load(Ordering::Relaxed) {
            return T::default();
        }
        work.await.unwrap_or_else(|error| {
            self.has_failed.store(true, Ordering::Relaxed);
            terminal::note(&format!("Going on without the Actions cache: {error:#}"));
            T::default()
        })
    }
}

fn pack(folder: &Path) -> Result<Vec<u8>> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for entry in WalkDir::new(folder).min_depth(1) {
        let entry = entry?;
        let name = entry.path().strip_prefix(folder)?;
        let metadata = entry.metadata()?;
        let options = SimpleFileOptions::default()
            .compression_level(Some(1))
            .unix_permissions(metadata.permissions().mode());
        if metadata.is_symlink() {
            // `add_symlink_from_path` would drop each `..` from the target.
            zip.add_symlink(
                name.display(),
                fs::read_link(entry.path())?.display(),
                options,
            )?;
        } else if metadata.is_dir() {
            zip.add_directory_from_path(name, options)?;
        } else {
            zip.start_file_from_path(name, options)?;
            io::copy(&mut fs::File::open(entry.path())?, &mut zip)?;
        }
    }
    Ok(zip.finish()?.into_inner())
}

fn unpack(key: &SecretString, blob: &[u8], folder: PathBuf) -> Result<PathBuf> {
    let archive = handoff::decrypt(key, blob).context("the hand-off key does not open it")?;
    ZipArchive::new(Cursor::new(archive))?.extract(&folder)?;
    Ok(folder)
}
