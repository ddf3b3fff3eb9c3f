//! Opens a unit's session: its folders, and an `init` that shares what it can with the others.

use std::{cell::Cell, collections::BTreeMap, ffi::OsString, fs, sync::Arc};

use serde_json::json;
use tokio::sync::{OnceCell, RwLock};

use super::{
    Workbench,
    modules::{self, Downloads},
    relay,
    session::{Errors, Session, flag},
};
use crate::{
    config::Tool,
    fleet::unit::Unit,
    hcl::terraform::LOCK_FILE,
    memo::Memo,
    model::{
        digest::{Digest, Hasher},
        path::RepoPath,
    },
    schedule::inputs::StateAddress,
};

/// What the inits of one command have fetched so far.
#[derive(Default)]
pub struct Fetched {
    /// Terraform corrupts a plugin cache that two inits fill at once. So the first init for each set of providers
    /// runs alone. The rest only read the cache, and run together.
    plugin_cache: RwLock<()>,
    providers: Memo<Digest, Arc<OnceCell<()>>>,
    /// By root.
    modules: Memo<(RepoPath, Tool), Arc<OnceCell<Option<Downloads>>>>,
}

impl<'a> Session<'a> {
    /// Runs `init`, in a data folder of the unit's own.
    pub async fn open(
        bench: &'a Workbench,
        unit: &Unit,
        state: &StateAddress,
        credentials: BTreeMap<String, String>,
    ) -> Result<Self, Errors> {
        let mut session = Self::new(bench, &unit.root, unit.tool, unit.recipe.tool, credentials).await?;
        session.move_in(unit);
        let mut arguments: Vec<OsString> = ["init", "-input=false", "-no-color", "-reconfigure"].map(Into::into).into();
        arguments.extend(session.has_lock_file.then(|| "-lockfile=readonly".into()));
        if state.backend.is_true() {
            arguments.push(flag("-backend-config=", &session.write("backend.json", json!(state.backend).to_string())?));
        }
        // Other backends refuse to init on a workspace that is yet to be made.
        let is_hosted = unit.code.module.as_ref().is_some_and(|module| module.is_hosted());
        state.workspace.iter().filter(|_| is_hosted).for_each(|name| session.set_env("TF_WORKSPACE", name));
        session.init_sharing_modules(unit, &arguments).await?;
        state.workspace.iter().for_each(|name| session.set_env("TF_WORKSPACE", name));
        Ok(session)
    }

    /// For a Terragrunt folder that is no unit of ours.
    pub async fn open_foreign(
        bench: &'a Workbench,
        folder: &RepoPath,
        under: Tool,
        credentials: BTreeMap<String, String>,
    ) -> Result<Self, Errors> {
        let session = Self::new(bench, folder, Tool::Terragrunt, under, credentials).await?;
        session.init(Digest::of(folder.as_str()), &["init", "-input=false", "-no-color"].map(Into::into)).await?;
        Ok(session)
    }

    fn move_in(&mut self, unit: &Unit) {
        let (bench, name) = (self.bench, Digest::of(unit.id.as_str()).short());
        self.var_files = unit.var_files.iter().map(|file| flag("-var-file=", &bench.top.join(file.as_str()))).collect();
        if unit.tool == Tool::Terragrunt {
            self.source = unit.code.sources.first().cloned();
            // A version manager may choose by the constraint, and Terragrunt would hold another unit's version to it.
            let is_free = unit.code.terragrunt.as_ref().is_some_and(|settings| !settings.constrains_version);
            self.relay.extend(is_free.then(|| (relay::VERSIONS, bench.common.path().join(unit.pins.short()).into())));
            if unit.code.terragrunt.as_ref().is_some_and(|settings| settings.customises_show) {
                self.relay.retain(|(name, _)| *name != relay::PLAN);
            }
            // Terragrunt keeps one copy per folder, and several units may share a folder.
            if unit.stage.is_some() || unit.workspace.is_some() || !unit.var_files.is_empty() {
                self.set_env("TG_DOWNLOAD_DIR", bench.home.join(".fleetrun/terragrunt").join(name));
            }
        } else {
            // Relative, as it becomes part of `path.module` in downloaded modules, and so of plans.
            let data = bench.home.join(".fleetrun/units").join(name);
            let [to, from] = [&data, &self.folder].map(|path| RepoPath::from_clean(path.to_string_lossy()));
            self.set_env("TF_DATA_DIR", to.seen_from(&from));
            self.data = Some(data);
        }
    }

    /// Equal for units that need the same providers. A read-only lock file lists exactly those, or `init` fails.
    fn providers(&self, unit: &Unit) -> Digest {
        let mut hasher = Hasher::default();
        hasher.add(unit.tool.program()).add(unit.recipe.tool.program());
        let code = if unit.code.sources.is_empty() { std::slice::from_ref(&unit.root) } else { &unit.code.sources };
        match fs::read(self.folder.join(LOCK_FILE)).ok().filter(|_| self.has_lock_file) {
            Some(locks) => hasher.add(locks),
            None => code.iter().fold(&mut hasher, |hasher, folder| hasher.add(folder.as_str())),
        }
        .finish()
    }

    async fn init_sharing_modules(&self, unit: &Unit, arguments: &[OsString]) -> Result<(), Errors> {
        let init = || self.init(self.providers(unit), arguments);
        let has_siblings = unit.cluster.is_some() || unit.workspace.is_some() || !unit.var_files.is_empty();
        let Some(data) = self.data.as_ref().filter(|data| has_siblings && !modules::are_in(data)) else {
            return init().await;
        };
        let shelf = self.bench.fetched.modules.get((unit.root.clone(), unit.tool), Arc::default);
        let was_first = Cell::new(false);
        let download = || async {
            was_first.set(true);
            init().await?;
            Ok::<_, Errors>(Downloads::keep(data).await)
        };
        let downloads = shelf.get_or_try_init(download).await?;
        if was_first.get() {
            return Ok(());
        }
        if let Some(downloads) = downloads {
            // What cannot be copied is downloaded.
            downloads.lend(data).await.ok();
        }
        init().await
    }

    async fn init(&self, providers: Digest, arguments: &[OsString]) -> Result<(), Errors> {
        let (fetched, was_first) = (&self.bench.fetched, Cell::new(false));
        let init = || async { self.run(arguments, &|_| {}).await.map(drop) };
        let fill_cache = || async {
            let _alone = fetched.plugin_cache.write().await;
            was_first.set(true);
            init().await
        };
        fetched.providers.get(providers, Arc::default).get_or_try_init(fill_cache).await?;
        if was_first.get() {
            return Ok(());
        }
        let _together = fetched.plugin_cache.read().await;
        init().await
    }
}
