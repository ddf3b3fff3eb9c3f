//! Provides the version of a tool that the config or a version manager's file asks for.

use std::{
    fs, io,
    io::Cursor,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value as Json;
use sha2::{Digest, Sha256};
use tokio::process::Command;

use super::Tools;
use crate::{
    model::text::is_exact_version,
    repo::{config::Tool, hcl::version_files, tree},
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
        let (name, version) = match in_config {
            Some(version) => ("`tool_version`".to_owned(), version.to_owned()),
            None => match pin_for(top, root, tool)? {
                Some(pin) => pin,
                None => return Ok(None),
            },
        };
        let version = version
            .trim_start_matches("prefix:")
            .trim_start_matches('v');
        // `latest` and ranges are for a version manager to resolve.
        let is_a_series = version.split('.').all(|part| part.parse::<u32>().is_ok());
        if !is_exact_version(version) && !is_a_series {
            return Ok(None);
        }
        let provide = || async {
            let at_hand = self.version_at_hand(root, tool).await.unwrap_or_default();
            if at_hand == version || at_hand.starts_with(&format!("{version}.")) {
                return Ok(None);
            }
            let fetched = if is_exact_version(version) {
                self.fetch(tool, version).await
            } else {
                Err(anyhow!(
                    "PATH has no such version, and only a whole one can be downloaded"
                ))
            };
            fetched.map(Some).map_err(|error| {
                format!("{name} asks for {tool} {version}: {error:#}\nfix: install that version, or correct it")
            })
        };
        self.versions
            .get((tool, version.to_owned()), Default::default)
            .get_or_init(provide)
            .await
            .clone()
    }

    async fn version_at_hand(&self, root: &Path, tool: Tool) -> Option<String> {
        let arguments: &[&str] = if tool == Tool::Terragrunt {
            &["--version"]
        } else {
            &["version", "-json"]
        };
        let mut command = Command::new(tool.program());
        let printed = command
            .args(arguments)
            .current_dir(root)
            .env_clear()
            .envs(&self.env)
            .output()
            .await
            .ok()?
            .stdout;
        if tool == Tool::Terragrunt {
            return Some(
                str::from_utf8(&printed)
                    .ok()?
                    .split_whitespace()
                    .last()?
                    .trim_start_matches('v')
                    .to_owned(),
            );
        }
        Some(
            serde_json::from_slice::<Json>(&printed).ok()?["terraform_version"]
                .as_str()?
                .to_owned(),
        )
    }

    async fn fetch(&self, tool: Tool, version: &str) -> Result<PathBuf> {
        let get = |name: &str| self.env.get(name).filter(|value| !value.is_empty());
        let cache = get("RUNNER_TOOL_CACHE")
            .or(get("XDG_CACHE_HOME"))
            .map(PathBuf::from);
        let cache = cache
            .or(get("HOME").map(|home| Path::new(home).join(".cache")))
            .context("HOME is not set")?;
        let name = format!("{tool}_{version}_{}", platform());
        let folder = cache.join("fleetrun").join(&name);
        if folder.join(tool.program()).exists() {
            return Ok(folder);
        }
        let site = get("FLEETRUN_RELEASES_MIRROR")
            .cloned()
            .unwrap_or_else(|| match tool {
                Tool::Terraform => format!("https://releases.hashicorp.com/terraform/{version}"),
                Tool::Tofu => {
                    format!("https://github.com/opentofu/opentofu/releases/download/v{version}")
                }
                Tool::Terragrunt => format!(
                    "https://github.com/gruntwork-io/terragrunt/releases/download/v{version}"
                ),
            });
        let (file, list) = match tool {
            Tool::Terragrunt => (
                format!("terragrunt_{}", platform()),
                "SHA256SUMS".to_owned(),
            ),
            Tool::Terraform | Tool::Tofu => (
                format!("{name}.zip"),
                format!("{tool}_{version}_SHA256SUMS"),
            ),
        };
        terminal::note(&format!("Downloading {file}"));
        let client = http::client()?;
        let download = async |file: String| {
            let request = || {
                client
                    .get(format!("{}/{file}", site.trim_end_matches('/')))
                    .timeout(DOWNLOAD_TIME)
            };
            http::bytes(
                &format!("downloading {file}"),
                http::Tries::default(),
                request,
            )
            .await
        };
        let sums = download(list).await?;
        let content = download(file.clone()).await?;
        let line = format!("{}  {file}", hex::encode(Sha256::digest(&content)));
        ensure!(
            String::from_utf8_lossy(&sums)
                .lines()
                .any(|listed| listed == line),
            "{file} does not have its published checksum"
        );
        install(content, tool, &folder)
            .with_context(|| format!("cannot unpack it into {}", folder.display()))?;
        Ok(folder)
    }
}

/// The nearest file that pins `tool`, by its path from `top`, and the version in it.
fn pin_for(top: &Path, root: &Path, tool: Tool) -> Result<Option<(String, String)>, String> {
    for folder in root
        .ancestors()
        .take_while(|folder| folder.starts_with(top))
    {
        let fragments = fs::read_dir(folder.join(version_files::MISE_FRAGMENTS))
            .into_iter()
            .flatten()
            .flatten();
        let fragments = fragments
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| name.ends_with(".toml"));
        for name in version_files::by_precedence(tool, fragments.collect()) {
            let file = folder.join(&name);
            let Ok(bytes) = fs::read(&file) else { continue };
            let shown = file
                .strip_prefix(top)
                .unwrap_or(&file)
                .display()
                .to_string();
            let text = tree::text_of(&shown, Ok(Some(bytes))).map_err(|problem| problem.message);
            match text.and_then(|text| version_files::pinned_in(&name, &text, tool)) {
                Ok(Some(version)) => return Ok(Some((shown, version))),
                Ok(None) => {}
                Err(cause) => return Err(format!("{shown} cannot be read: {cause}\nfix: mend it")),
            }
        }
    }
    Ok(None)
}

/// The operating system and architecture, as the tools spell them.
pub fn platform() -> String {
    let os = if cfg!(target_os = "macos") {
        "darwin"
    } else {
        "linux"
    };
    format!(
        "{os}_{}",
        if cfg!(target_arch = "aarch64") {
            "arm64"
        } else {
            "amd64"
        }
    )
}

/// Another job may share the cache, so the program appears whole or not at all.
fn install(download: Vec<u8>, tool: Tool, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    let mut download = Cursor::new(download);
    match tool {
        Tool::Terragrunt => io::copy(&mut download, &mut file)?,
        Tool::Terraform | Tool::Tofu => io::copy(
            &mut zip::ZipArchive::new(download)?.by_name(tool.program())?,
            &mut file,
        )?,
    };
    file.as_file()
        .set_permissions(fs::Permissions::from_mode(0o755))?;
    file.into_temp_path().persist(folder.join(tool.program()))?;
    Ok(())
}
