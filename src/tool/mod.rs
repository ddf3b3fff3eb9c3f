//! Runs OpenTofu, Terraform and Terragrunt. What to run is decided elsewhere.

pub mod commands;
mod init;
pub mod messages;
mod modules;
pub mod process;
pub mod relay;
pub mod session;
mod versions;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use tempfile::TempDir;
use tokio::sync::OnceCell;

use self::{init::Fetched, process::Interrupt};
use crate::{
    config::{Config, Tool},
    memo::{Memo, lock},
    scratch,
};

/// What all the runs of the tool in one command share.
pub struct Workbench {
    top: PathBuf,
    /// The folder of fleetrun.yaml.
    home: PathBuf,
    wrapper: Vec<String>,
    env: BTreeMap<String, String>,
    pub interrupt: Interrupt,
    fetched: Fetched,
    /// For the files that sessions share.
    common: TempDir,
    /// Lock files that init will write into the checkout.
    litter: Mutex<BTreeSet<PathBuf>>,
    versions: Memo<(Tool, String), Arc<OnceCell<Provided>>>,
}

type Provided = Result<Option<PathBuf>, String>;

impl Workbench {
    /// `env` is all that the tool will see.
    pub fn new(top: &Path, config: &Config, mut env: BTreeMap<String, String>, interrupt: Interrupt) -> Result<Self> {
        let home = config.home.parts().fold(top.to_owned(), |folder, part| folder.join(part));
        let plugins = scratch::in_project(&home)?.join("plugins");
        let cache = env.entry("TF_PLUGIN_CACHE_DIR".into()).or_insert_with(|| plugins.to_string_lossy().into_owned());
        fs::create_dir_all(&cache).with_context(|| format!("cannot create the plugin cache {cache}"))?;
        let fixed =
            [("TF_IN_AUTOMATION", "1"), ("TF_INPUT", "0"), ("TG_NON_INTERACTIVE", "true"), ("TG_NO_COLOR", "true")];
        env.extend(fixed.map(|(name, value)| (name.to_owned(), value.to_owned())));
        env.entry("CHECKPOINT_DISABLE".into()).or_insert_with(|| "1".into());
        env.remove("TF_DATA_DIR");
        let (fetched, litter, versions) = Default::default();
        Ok(Self {
            top: top.to_owned(),
            home,
            wrapper: config.wrapper.clone(),
            env,
            interrupt,
            fetched,
            common: scratch::temporary()?,
            litter,
            versions,
        })
    }

    /// For another checkout. It shares the plugin cache, so the two must not run at once.
    pub fn elsewhere(&self, top: &Path, config: &Config) -> Result<Self> {
        Self::new(top, config, self.env.clone(), self.interrupt.clone())
    }
}

impl Drop for Workbench {
    fn drop(&mut self) {
        lock(&self.litter).iter().for_each(|file| drop(fs::remove_file(file)));
    }
}
