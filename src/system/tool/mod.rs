//! Runs OpenTofu, Terraform and Terragrunt. What to run is decided elsewhere.

mod branches;
mod cached;
mod code;
mod empty_plan;
mod exec;
pub mod hooks;
mod init;
pub mod messages;
mod modules;
mod pipes;
pub mod process;
pub mod relay;
mod remote_state;
pub mod session;
mod setup_action;
mod state;
mod terragrunt;
mod transcript;
mod versions;

use std::{collections::BTreeMap, fs, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use tokio::sync::OnceCell;

use self::{init::FetchedDownloads, process::Interrupt, transcript::Transcripts};
use super::{
    github::cache::ActionsCache,
    scratch::{self, Temporary},
    workdir::Workdirs,
};
use crate::{
    model::{memo::Memo, path::RepoPath},
    repo::config::{Config, Tool},
};

const PLUGIN_CACHE: &str = "TF_PLUGIN_CACHE_DIR";
/// The variables that keep the tools from asking anything.
const UNATTENDED: [(&str, &str); 4] = [
    ("TF_IN_AUTOMATION", "1"),
    ("TF_INPUT", "0"),
    ("TG_NON_INTERACTIVE", "true"),
    ("TG_NO_COLOR", "true"),
];

/// What all the runs of the tool on one tree share.
pub struct Tools {
    pub workdirs: Workdirs,
    /// The folder of fleetrun.yaml.
    home: RepoPath,
    /// What each unit's environment is made from.
    pub env: BTreeMap<String, String>,
    pub interrupt: Interrupt,
    pub transcripts: Transcripts,
    pub actions_cache: Option<Arc<ActionsCache>>,
    fetched: FetchedDownloads,
    /// The folder for the files that sessions share.
    common: Temporary,
    versions: Memo<(Tool, String), Arc<OnceCell<Provided>>>,
}

/// The folder of a downloaded tool, or `None` if the installed tool has the version that is asked for.
type Provided = Result<Option<PathBuf>, String>;

impl Tools {
    /// All `Tools` use the same plugin cache but lock it separately, so two must not run at once.
    pub fn new(
        workdirs: Workdirs,
        config: &Config,
        mut env: BTreeMap<String, String>,
        interrupt: Interrupt,
        actions_cache: Option<Arc<ActionsCache>>,
    ) -> Result<Self> {
        let plugins = workdirs.storage.folder.join("plugins");
        let cache = env
            .entry(PLUGIN_CACHE.into())
            .or_insert_with(|| plugins.to_string_lossy().into_owned());
        fs::create_dir_all(&cache)
            .with_context(|| format!("cannot create the plugin cache {cache}"))?;
        if let Some(path) = env.get_mut("PATH") {
            *path = setup_action::bypassed(path, &workdirs.storage.folder)
                .context("cannot link to the tool")?;
        }
        env.extend(UNATTENDED.map(|(name, value)| (name.to_owned(), value.to_owned())));
        env.entry("CHECKPOINT_DISABLE".into())
            .or_insert_with(|| "1".into());
        Ok(Self {
            workdirs,
            home: config.home.clone(),
            env,
            interrupt,
            transcripts: Transcripts::new()?,
            actions_cache: if config.github.cache {
                actions_cache
            } else {
                None
            },
            fetched: FetchedDownloads::default(),
            common: scratch::temporary()?,
            versions: Memo::default(),
        })
    }
}
