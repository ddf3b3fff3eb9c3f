//! Opens a unit's session: its working folder, and an `init` that shares what it can with the others.

use std::{cell::Cell, ffi::OsString, fs, path::Path, sync::Arc};

use serde_json::json;
use tokio::sync::{OnceCell, RwLock};
use tracing::debug;

use self::backend::StateAddress;
use super::{
    Tools, messages,
    modules::{self, Initialised},
    session::{Errors, Launch, Session, flag, no_workdir},
};
use crate::{
    model::{
        digest::{Digest, Hasher},
        id::UnitId,
        memo::{Memo, lock},
        outcome::Diagnostic,
        path::RepoPath,
        value::Value,
    },
    repo::{
        config::Tool,
        fleet::{backend, unit::Unit},
        hcl::terraform::LOCK_FILE,
    },
};

const WORKSPACES: &str = "terraform.tfstate.d";

/// What the inits of one command have fetched so far.
#[derive(Default)]
pub struct FetchedDownloads {
    /// Terraform corrupts a plugin cache that two inits fill at once. So the first init for each set of providers
    /// runs alone. The rest only read the cache, and run together.
    plugin_cache: RwLock<()>,
    /// For each set of providers, the lock file as the first init left it.
    providers: Memo<Digest, Arc<OnceCell<Option<Vec<u8>>>>>,
    roots: Memo<RootKey, Arc<OnceCell<Option<Initialised>>>>,
    /// By repository and branch, the commit that the first download of a module had.
    pub(super) branches: Memo<String, String>,
}

/// A root, its tool, and the files that pin that tool's version.
type RootKey = (RepoPath, Tool, Digest);

/// The setting as a line of HCL, if it holds `${` or `%{`. In a JSON backend file, OpenTofu reads both as templates
/// and Terraform does not. The two tools read HCL's escapes alike.
fn escaped_in_hcl(name: &str, value: &Value) -> Option<String> {
    let json = json!(value).to_string();
    let escaped = json.replace("${", "$${").replace("%{", "%%{");
    (escaped != json).then(|| format!("{name} = {escaped}\n"))
}

impl<'a> Session<'a> {
    /// The unit also gets the files that the applies of `upstreams` wrote.
    pub async fn of_unit(
        tools: &'a Tools,
        unit: &Unit,
        upstreams: &[&UnitId],
        launch: Launch,
    ) -> Result<Self, Errors> {
        let workdir = tools
            .workdirs
            .open(
                &unit.id,
                &unit.root,
                &[&unit.reads[..], &unit.ignored].concat(),
                upstreams,
            )
            .await
            .map_err(no_workdir)?;
        let mut session = Self::new(
            tools,
            workdir,
            &unit.id,
            &unit.root,
            [unit.tool, unit.named_tool()],
            launch,
        )
        .await?;
        session.evaluates_early = unit.code.evaluates_early;
        let mut variables = unit
            .code
            .module
            .iter()
            .flat_map(|module| module.blocks_of("variable"));
        session.has_constants = variables.any(|variable| variable.body.is_true("const"));
        if unit.code.has_unpinned_modules {
            // An earlier run's downloads may not be what a fresh checkout gets.
            fs::remove_dir_all(session.folder.join(modules::FOLDER)).ok();
        }
        let top = session.workdir.top();
        session.var_files = unit
            .var_files
            .iter()
            .map(|file| flag("-var-file=", &top.join(file.as_str())))
            .collect();
        session.is_hosted = unit
            .code
            .module
            .as_ref()
            .is_some_and(|module| module.is_hosted());
        if unit.tool == Tool::Terragrunt {
            session.prepare_terragrunt(unit)?;
        }
        Ok(session)
    }

    /// A session for the hooks of a unit that runs from another commit than `tools` has. It gets the files that the
    /// applies of `writers` wrote.
    pub async fn beside(
        tools: &'a Tools,
        unit: &Unit,
        writers: &[&UnitId],
        launch: Launch,
    ) -> Result<Self, Errors> {
        let name = UnitId::new(format!("beside {}", unit.id));
        let workdir = tools
            .workdirs
            .open(&name, &tools.home, &[], writers)
            .await
            .map_err(no_workdir)?;
        // The newest commit may lack the root.
        fs::create_dir_all(workdir.top().join(unit.root.as_str())).map_err(no_workdir)?;
        Self::new(
            tools,
            workdir,
            &unit.id,
            &unit.root,
            [unit.tool, unit.named_tool()],
            launch,
        )
        .await
    }

    /// For a session that is `beside` this one: its hooks find the unit's initialised root in `FLEETRUN_ROOT`.
    pub fn lend_root_to(&self, other: &mut Session<'_>) {
        other.folder.clone_from(&self.folder);
        if let Some(workspace) = self.env.get("TF_WORKSPACE") {
            other.set_env("TF_WORKSPACE", workspace);
        }
    }

    /// A session for reading the outputs of a Terragrunt dependency, as a unit in `workspace` would see them.
    pub async fn of_dependency(
        tools: &'a Tools,
        id: &UnitId,
        folder: &RepoPath,
        under: Tool,
        workspace: Option<&str>,
        launch: Launch,
    ) -> Result<Self, Errors> {
        let workdir = tools
            .workdirs
            .open(id, folder, &[], &[])
            .await
            .map_err(no_workdir)?;
        let mut session = Self::new(
            tools,
            workdir,
            id,
            folder,
            [Tool::Terragrunt, under],
            launch,
        )
        .await?;
        session
            .init_sharing_providers(
                Digest::of(folder.as_str()),
                &["init", "-input=false", "-no-color"].map(Into::into),
                false,
            )
            .await?;
        if let Some(name) = workspace {
            session.set_env("TF_WORKSPACE", name);
        }
        Ok(session)
    }

    pub(super) fn init_arguments(&self, state: &StateAddress) -> Result<Vec<OsString>, Errors> {
        let mut arguments: Vec<OsString> = ["init", "-input=false", "-no-color", "-reconfigure"]
            .map(Into::into)
            .into();
        let top = self.workdir.top();
        arguments.extend(
            state
                .files
                .iter()
                .map(|file| flag("-backend-config=", &top.join(file.as_str()))),
        );
        let mut escaped = String::new();
        let mut plain = Vec::new();
        for (name, value) in state.backend.entries() {
            match escaped_in_hcl(name, value) {
                Some(line) => escaped.push_str(&line),
                None => plain.push((name, value.clone())),
            }
        }
        if !plain.is_empty() {
            arguments.push(flag(
                "-backend-config=",
                &self.write("backend.json", json!(Value::map(plain)).to_string())?,
            ));
        }
        if !escaped.is_empty() {
            arguments.push(flag(
                "-backend-config=",
                &self.write("backend.tfbackend", escaped)?,
            ));
        }
        Ok(arguments)
    }

    /// Runs `init` for a dependency, since Terragrunt would do so without the `backend` that fleetrun.yaml gives it.
    pub async fn init_dependency(
        &mut self,
        dependency: &Unit,
        state: &StateAddress,
    ) -> Result<(), Errors> {
        let arguments = self.init_arguments(state)?;
        let unit_folder = std::mem::replace(
            &mut self.folder,
            self.workdir.top().join(dependency.root.as_str()),
        );
        let var_files = std::mem::take(&mut self.var_files);
        let done = self
            .init_sharing_providers(Digest::of(dependency.root.as_str()), &arguments, false)
            .await;
        self.folder = unit_folder;
        self.var_files = var_files;
        done
    }

    pub async fn init(&mut self, unit: &Unit, state: &StateAddress) -> Result<(), Errors> {
        let arguments = self.init_arguments(state)?;
        // Most backends fail an `init` in a workspace that does not exist yet. So it is set first only where it is needed:
        // for `cloud` and `remote`, and for a source or a backend that reads it.
        let reads_it_early =
            self.evaluates_early && unit.code.reads_workspace && self.under == Tool::Tofu;
        match &state.workspace {
            Some(name) if self.is_hosted || reads_it_early => self.set_env("TF_WORKSPACE", name),
            Some(_) => drop(self.env.remove("TF_WORKSPACE")),
            None => {}
        }
        // To a first `init` of the local backend, its own workspaces look like states to be migrated.
        let workspaces = self.folder.join(WORKSPACES);
        let aside = self.folder.join("workspaces.aside");
        let is_aside =
            backend::kind(unit) == Some("local") && fs::rename(&workspaces, &aside).is_ok();
        let mut done = self.init_sharing_the_root(unit, state, &arguments).await;
        if done.is_err()
            && reads_it_early
            && let Some(name) = state.named_workspace()
            && self.create_workspace(name, &arguments).await
        {
            done = self.init_sharing_the_root(unit, state, &arguments).await;
        }
        if is_aside {
            // It holds no state, only the folder that `init` has made for its workspace.
            fs::remove_dir_all(&workspaces).ok();
            fs::rename(aside, workspaces).map_err(no_workdir)?;
        }
        done?;
        if unit.code.has_unpinned_modules {
            self.keep_to_first_commits().await?;
        }
        modules::keep_paths_relative(
            &self.folder,
            Path::new(&self.workdir.with_real_paths(&self.folder.to_string_lossy())),
        );
        if unit.tool == Tool::Terragrunt && backend::is_beside_the_code(unit) {
            self.workdir
                .link_earlier_cached_state(&unit.root)
                .map_err(no_workdir)?;
        }
        if let Some(name) = &state.workspace {
            self.set_env("TF_WORKSPACE", name);
        }
        Ok(())
    }

    /// That takes an `init` in the default workspace. It sets the backend up, even if it then finds no module.
    async fn create_workspace(&mut self, name: &str, init: &[OsString]) -> bool {
        self.env.remove("TF_WORKSPACE");
        let alone = self.tools.fetched.plugin_cache.write().await;
        self.start("init", &self.with_early_variables(init), &|_| {})
            .await
            .ok();
        drop(alone);
        self.set_env("TF_WORKSPACE", name);
        self.run(&["workspace", "new", name].map(Into::into), &|_| {})
            .await
            .is_ok()
    }

    /// A hash that is equal for units that are likely to need the same providers.
    fn providers(&self, unit: &Unit) -> Digest {
        let mut hasher = Hasher::default();
        hasher
            .add(unit.tool.program())
            .add(unit.config.tool.program());
        if let Some(locks) = self.committed_lock_file() {
            hasher.add(locks);
        } else if unit.code.sources.is_empty() {
            hasher.add(unit.root.as_str());
        } else {
            for folder in &unit.code.sources {
                hasher.add(folder.as_str());
            }
        }
        hasher.finish()
    }

    /// The content of the lock file in the working folder. `None` if the repository has no lock file for this root.
    fn committed_lock_file(&self) -> Option<Vec<u8>> {
        if self.has_lock_file {
            fs::read(self.folder.join(LOCK_FILE)).ok()
        } else {
            None
        }
    }

    async fn init_sharing_the_root(
        &self,
        unit: &Unit,
        state: &StateAddress,
        arguments: &[OsString],
    ) -> Result<(), Errors> {
        let may_wait = self.may_init_by_itself(unit, state);
        let download = async || {
            self.init_sharing_providers(self.providers(unit), arguments, may_wait)
                .await
        };
        let init = || self.with_cached_modules(download);
        let has_siblings =
            unit.stage.is_some() || unit.workspace.is_some() || !unit.var_files.is_empty();
        if unit.tool == Tool::Terragrunt
            || !has_siblings
            || self.is_on_a_local_copy
            || modules::are_in(&self.folder)
        {
            return init().await;
        }
        let kept = self
            .tools
            .fetched
            .roots
            .get((unit.root.clone(), unit.tool, unit.pins), Arc::default);
        let was_first = Cell::new(false);
        let is_plain = self.has_a_plain_init(state);
        let first = || async {
            was_first.set(true);
            init().await?;
            Ok::<_, Errors>(
                Initialised::keep(&self.folder, &state.backend)
                    .await
                    .map(|kept| kept.shared_if(is_plain)),
            )
        };
        let kept = kept.get_or_try_init(first).await?;
        if was_first.get() {
            return Ok(());
        }
        if let Some(kept) = kept
            && kept.copy_to(&self.folder).await.is_ok()
            && is_plain
            && kept.give_backend(&self.folder, &state.backend)
        {
            debug!("{}: initialised as the first unit of its root was", self.id);
            self.owe_init(arguments);
            return Ok(());
        }
        init().await
    }

    /// Whether nothing but the code and `backend` decides what `init` does.
    fn has_a_plain_init(&self, state: &StateAddress) -> bool {
        let has_flags = ["TF_CLI_ARGS", "TF_CLI_ARGS_init"]
            .iter()
            .any(|name| self.env.contains_key(*name));
        self.wrapper.is_empty()
            && state.files.is_empty()
            && !(has_flags || self.is_hosted || self.evaluates_early)
    }

    /// Terragrunt runs `init` before any command that needs it, which saves starting Terragrunt just for `init`.
    fn may_init_by_itself(&self, unit: &Unit, state: &StateAddress) -> bool {
        let notes_backend = unit
            .code
            .terragrunt
            .as_ref()
            .is_some_and(|settings| settings.remote_state.is_some());
        let is_as_written = state.workspace.is_none() && !state.backend.is_true();
        let is_needed_first = unit.config.hooks.before_plan.is_some()
            || backend::is_beside_the_code(unit)
            || unit.code.has_unpinned_modules;
        notes_backend
            && is_as_written
            && !is_needed_first
            && !self.is_on_a_local_copy
            && self.has_a_plain_init(state)
    }

    fn owe_init(&self, arguments: &[OsString]) {
        *lock(&self.owed_init) = Some(arguments.to_vec());
    }

    /// For a command that has failed. If `init` was left out and may be what is missing, runs it and returns true. A
    /// state may need a provider that the code no longer has, for one. An error at a place in the code has another cause.
    pub(super) async fn make_up_for_init(&self, errors: &Errors) -> Result<bool, Errors> {
        let has_another_cause =
            |error: &Diagnostic| error.file.is_some() || error.summary == messages::LOCKED;
        if errors.iter().all(has_another_cause) || self.tools.interrupt.is_raised() {
            return Ok(false);
        }
        self.run_owed_init().await
    }

    /// Runs the `init` that was left out, if any. Returns whether an `init` ran.
    pub(super) async fn run_owed_init(&self) -> Result<bool, Errors> {
        let Some(arguments) = lock(&self.owed_init).take() else {
            return Ok(false);
        };
        let _alone = self.tools.fetched.plugin_cache.write().await;
        self.start("init", &self.in_unit_folder(&arguments), &|_| {})
            .await
            .map(|_| true)
    }

    /// The lock file that `init` edits is the working folder's, as when it adds this platform's checksum.
    async fn init_sharing_providers(
        &self,
        providers: Digest,
        arguments: &[OsString],
        may_wait: bool,
    ) -> Result<(), Errors> {
        let fetched = &self.tools.fetched;
        let was_first = Cell::new(false);
        let file = self.folder.join(LOCK_FILE);
        let committed = self.committed_lock_file();
        let alone = || async {
            let _alone = fetched.plugin_cache.write().await;
            was_first.set(true);
            self.run(arguments, &|_| {})
                .await
                .map(|_| fs::read(&file).ok())
        };
        let first = fetched.providers.get(providers, Arc::default);
        let completed = first.get_or_try_init(alone).await?;
        if was_first.get() {
            return Ok(());
        }
        let write = |locks: &[u8]| fs::write(&file, locks).map_err(no_workdir);
        if let Some(completed) = completed
            && let Some(committed) = &committed
            && completed != committed
        {
            // With this platform's checksums, the tool can take each provider from the cache.
            write(completed)?;
        } else if may_wait {
            self.owe_init(arguments);
            return self
                .workdir
                .have_terragrunt_init(&self.root)
                .map_err(no_workdir);
        }
        let together = fetched.plugin_cache.read().await;
        let Some(committed) = committed.as_ref() else {
            return self.run(arguments, &|_| {}).await.map(drop);
        };
        match self
            .run(
                &[arguments, &["-lockfile=readonly".into()]].concat(),
                &|_| {},
            )
            .await
        {
            // This unit may need other providers than the first unit did, or other versions.
            Err(_) if !self.tools.interrupt.is_raised() => {
                drop(together);
                write(committed)?;
                alone().await.map(drop)
            }
            done => done.map(drop),
        }
    }
}
