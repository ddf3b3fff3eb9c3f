//! The version of the tool that `.terraform-version` or `.opentofu-version` asks for.

use std::{
    fs, io,
    io::Cursor,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value as Json;
use sha2::{Digest, Sha256};
use tokio::process::Command;

use super::Tools;
use crate::{
    model::text::is_exact_version,
    repo::config::Tool,
    system::{http, terminal},
};

const DOWNLOAD_TIME: Duration = Duration::from_secs(10 * 60);

impl Tools {
    /// The folder to put first on PATH for a root, if the installed tool is not the version that the root pins.
    pub(super) async fn pinned(
        &self,
        [top, root]: [&Path; 2],
        tool: Tool,
        in_config: Option<&str>,
    ) -> Result<Option<PathBuf>, String> {
        let file = if tool == Tool::Terraform { ".terraform-version" } else { ".opentofu-version" };
        let mut folders = root.ancestors().take_while(|folder| folder.starts_with(top));
        let (name, text) = match in_config {
            Some(version) => ("`tool_version`", version.to_owned()),
            None => (file, folders.find_map(|folder| fs::read_to_string(folder.join(file)).ok()).unwrap_or_default()),
        };
        let line = text
            .trim_start_matches('\u{feff}')
            .lines()
            .map(|line| line.split('#').next().unwrap_or(line).trim())
            .find(|line| !line.is_empty());
        // `latest` and ranges are for a version manager to resolve.
        let Some(version) = line.map(|line| line.trim_start_matches('v')).filter(|own| is_exact_version(own)) else {
            return Ok(None);
        };
        let provide = || async {
            match self.version_at_hand(root, tool).await.as_deref() == Some(version) {
                true => Ok(None),
                false => self.fetch(tool, version).await.map(Some).map_err(|error| {
                    format!("{name} asks for {tool} {version}: {error:#}\nfix: install that version, or correct it")
                }),
            }
        };
        self.versions.get((tool, version.to_owned()), Default::default).get_or_init(provide).await.clone()
    }

    async fn version_at_hand(&self, root: &Path, tool: Tool) -> Option<String> {
        let mut command = Command::new(tool.program());
        let output =
            command.args(["version", "-json"]).current_dir(root).env_clear().envs(&self.env).output().await.ok()?;
        Some(serde_json::from_slice::<Json>(&output.stdout).ok()?["terraform_version"].as_str()?.to_owned())
    }

    async fn fetch(&self, tool: Tool, version: &str) -> Result<PathBuf> {
        let get = |name: &str| self.env.get(name).filter(|value| !value.is_empty());
        let cache = get("RUNNER_TOOL_CACHE").or(get("XDG_CACHE_HOME")).map(PathBuf::from);
        let cache = cache.or(get("HOME").map(|home| Path::new(home).join(".cache"))).context("HOME is not set")?;
        let name = format!("{tool}_{version}_{}", platform());
        let folder = cache.join("fleetrun").join(&name);
        if folder.join(tool.program()).exists() {
            return Ok(folder);
        }
        let site = get("FLEETRUN_RELEASES_MIRROR").cloned().unwrap_or_else(|| match tool {
            Tool::Terraform => format!("https://releases.hashicorp.com/terraform/{version}"),
            _ => format!("https://github.com/opentofu/opentofu/releases/download/v{version}"),
        });
        terminal::note(&format!("Downloading {name}.zip"));
        let client = http::client()?;
        let download = async |file: String| {
            let request = || client.get(format!("{}/{file}", site.trim_end_matches('/'))).timeout(DOWNLOAD_TIME);
            http::bytes(&format!("downloading {file}"), http::Tries::default(), request).await
        };
        let sums = download(format!("{tool}_{version}_SHA256SUMS")).await?;
        let archive = download(format!("{name}.zip")).await?;
        let line = format!("{}  {name}.zip", hex::encode(Sha256::digest(&archive)));
        ensure!(
            String::from_utf8_lossy(&sums).lines().any(|listed| listed == line),
            "{name}.zip does not have its published checksum"
        );
        unpack(archive, tool.program(), &folder)
            .with_context(|| format!("cannot unpack it into {}", folder.display()))?;
        Ok(folder)
    }
}

/// Another job may share the cache, so the program appears whole or not at all.
/// As the tools spell it.
pub fn platform() -> String {
    let os = if cfg!(target_os = "macos") { "darwin" } else { "linux" };
    format!("{os}_{}", if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" })
}

fn unpack(archive: Vec<u8>, program: &str, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    io::copy(&mut zip::ZipArchive::new(Cursor::new(archive))?.by_name(program)?, &mut file)?;
    file.as_file().set_permissions(fs::Permissions::from_mode(0o755))?;
    file.into_temp_path().persist(folder.join(program))?;
    Ok(())
}
