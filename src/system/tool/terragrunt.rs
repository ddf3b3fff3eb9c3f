//! The extra steps for a unit that Terragrunt runs. What its config decides at run time is asked of Terragrunt itself.

use std::{ffi::OsString, fs, os::unix::fs::symlink};

use serde_json::Value as Json;

use super::{
    messages, relay,
    session::{Errors, Session, TRUSTS_THE_CACHE, failed, no_workdir},
};
use crate::{
    model::{
        digest::{Digest, Hasher},
        outcome::Diagnostic,
        path::RepoPath,
    },
    repo::{
        config::Tool,
        fleet::unit::Unit,
        hcl::{
            terraform::LOCK_FILE,
            terragrunt::{Exclude, TerragruntSettings},
        },
    },
};

impl Session<'_> {
    pub(super) fn install_relay(&mut self, under: Tool) {
        let scratch = &self.tools.workdirs.storage.folder;
        self.relay = self
            .env
            .get("PATH")
            .and_then(|path| relay::install(scratch, path).ok())
            .unwrap_or_default();
        if under == Tool::Terraform {
            self.env
                .entry("TG_TF_PATH".into())
                .or_insert_with(|| "terraform".into());
        }
    }

    pub(super) fn prepare_terragrunt(&mut self, unit: &Unit) -> Result<(), Errors> {
        self.source = unit.code.sources.first().cloned();
        let Some(settings) = &unit.code.terragrunt else {
            return Ok(());
        };
        // With `terraform_version_constraint`, a version manager may pick a different version for this unit. A version
        // cached from another unit could then fail Terragrunt's check.
        if !settings.constrains_version {
            self.relay.push((
                relay::VERSIONS,
                self.tools.common.path().join(unit.pins.short()).into(),
            ));
        }
        if !settings.customises_show {
            self.relay.push((relay::PLAN, self.plan_file().into()));
        }
        let named = ["TG_TF_PATH", "TERRAGRUNT_TFPATH"]
            .iter()
            .filter_map(|name| self.env.get(*name)?.to_str());
        let is_relayed = named
            .chain(settings.binary.as_deref())
            .all(|program| ["tofu", "terraform"].contains(&program));
        if is_relayed
            && self.tells_relay("PATH")
            && self.wrapper.is_empty()
            && !self.env.contains_key("GOGC")
        {
            self.relay.push((relay::RAISED_GOGC, "1".into()));
        }
        // Override `download_dir`, since an errored.tfstate outside the working folder would not be found.
        if settings.moves_cache {
            self.set_env("TG_DOWNLOAD_DIR", self.folder.join(".terragrunt-cache/own"));
        }
        let used = settings
            .dependencies
            .iter()
            .filter(|dependency| !dependency.outputs.is_nothing());
        self.dependencies = used
            .filter_map(|dependency| dependency.folder.clone())
            .collect();
        let unused = settings
            .dependencies
            .iter()
            .filter(|dependency| dependency.outputs.is_nothing());
        self.runs_after = unused
            .filter_map(|dependency| dependency.folder.clone())
            .collect();
        self.workdir
            .drop_stale_files(
                &unit.root,
                cached_files(unit, settings),
                unit.code.module.is_some(),
            )
            .map_err(no_workdir)
    }

    /// The folder of the repository that a `config_path` names.
    pub fn unit_at(&self, path: &str) -> Option<RepoPath> {
        let found = fs::canonicalize(self.folder.join(path)).ok()?;
        let folder = if found.is_file() {
            found.parent()?
        } else {
            &found
        };
        Some(RepoPath::from_clean(
            folder.strip_prefix(self.workdir.top()).ok()?.to_str()?,
        ))
    }

    pub fn depends_on(&self, folder: &RepoPath) -> bool {
        self.dependencies.contains(folder)
    }

    /// Lets Terragrunt read the state of a dependency that has no backend. That state is in the dependency's own cache,
    /// so a copy is linked into the dependency's folder, where Terragrunt also looks.
    pub fn link_dependency_state(&self, dependency: &Unit) -> Result<(), Errors> {
        let Some(state) = self
            .tools
            .workdirs
            .cached_state(&dependency.id, &dependency.root)
        else {
            return Ok(());
        };
        let copy = self.write(
            &format!("{}.tfstate", dependency.fingerprint.short()),
            state,
        )?;
        let place = self
            .workdir
            .top()
            .join(dependency.root.as_str())
            .join("terraform.tfstate");
        if place.symlink_metadata().is_ok() {
            return Ok(());
        }
        symlink(copy, &place).map_err(failed(format!("cannot write {}", place.display())))
    }

    /// Fails if Terragrunt logs that it used `mock_outputs`, in case fleetrun's own reading of the config missed it.
    pub(super) fn ensure_no_mocks(&self, stderr: &str) -> Result<(), Errors> {
        for (mocked, asker) in messages::mocked_configs(stderr) {
            let folder = self.unit_at(mocked);
            let is_used = folder
                .as_ref()
                .is_some_and(|folder| self.depends_on(folder));
            let only_sets_the_order = folder
                .as_ref()
                .is_some_and(|folder| self.runs_after.contains(folder));
            // To read a dependency, Terragrunt may evaluate its config, and with that the dependencies further up.
            let is_for_an_upstream = asker.ends_with("terragrunt.hcl")
                && self.unit_at(asker).is_some_and(|asker| asker != self.root);
            if is_used || !(only_sets_the_order || is_for_an_upstream) {
                let name = folder.map_or(self.workdir.with_real_paths(mocked), |folder| {
                    folder.to_string()
                });
                return Err(vec![Diagnostic::new(
                    format!("Terragrunt found no outputs in {name}, and used `mock_outputs`"),
                    "fix: apply that unit, and see that this one reads it with the same backend, workspace and environment",
                )]);
            }
        }
        Ok(())
    }

    /// The unit's `exclude` block, as Terragrunt evaluates it here.
    pub async fn exclusion(&self) -> Result<Exclude, Errors> {
        let found = self
            .ask_terragrunt(&["find", "--json", "--exclude"], '[')
            .await?;
        let this_unit = found
            .as_array()
            .into_iter()
            .flatten()
            .find(|unit| unit["path"] == ".");
        let exclude = this_unit
            .and_then(|unit| unit.get("exclude"))
            .map(Exclude::read);
        exclude.ok_or_else(|| {
            let fix =
                "fix: run `terragrunt find --json --exclude` in its folder; `if` must not need a dependency's outputs";
            vec![Diagnostic::new("Terragrunt does not say whether `exclude` holds", fix)]
        })
    }

    /// Writes the units of the terragrunt.stack.hcl in `folder`.
    pub async fn generate_stack(&mut self, folder: &RepoPath) -> Result<(), Errors> {
        let place = self.workdir.top().join(folder.as_str());
        let arguments = [
            "stack".into(),
            "generate".into(),
            "--working-dir".into(),
            place.into(),
        ];
        // A root that Terragrunt does not run may need a generated unit too.
        let unit_tool = std::mem::replace(&mut self.tool, Tool::Terragrunt);
        let generated = self.start("stack generate", &arguments, &|_| {}).await;
        self.tool = unit_tool;
        self.has_lock_file = self.folder.join(LOCK_FILE).exists();
        if self.has_lock_file {
            self.env.remove(TRUSTS_THE_CACHE);
        }
        generated.map(drop)
    }

    /// The unit's `dependency` blocks by name, with its includes merged in.
    pub async fn dependency_blocks(&self) -> Result<Json, Errors> {
        Ok(self.ask_terragrunt(&["render", "--json"], '{').await?["dependency"].take())
    }

    /// The unit's `inputs`, with its includes merged in.
    pub async fn inputs(&self) -> Result<Json, Errors> {
        Ok(self.ask_terragrunt(&["render", "--json"], '{').await?["inputs"].take())
    }

    pub async fn prevents_destroy(&self) -> Result<bool, Errors> {
        Ok(self.ask_terragrunt(&["render", "--json"], '{').await?["prevent_destroy"] == true)
    }

    /// Runs a Terragrunt command and parses its JSON, which comes last, after whatever `run_cmd` prints.
    async fn ask_terragrunt(&self, arguments: &[&str], start: char) -> Result<Json, Errors> {
        let mut words: Vec<OsString> = arguments.iter().map(Into::into).collect();
        words.extend(["--working-dir".into(), self.folder.clone().into()]);
        let finished = self.start(arguments[0], &words, &|_| {}).await?;
        let answer = messages::documents(&finished.stdout)
            .filter(|text| text.starts_with(start))
            .last();
        answer
            .and_then(|text| serde_json::from_str(text).ok())
            .ok_or_else(|| self.not_json(arguments[0]))
    }
}

/// Equal as long as Terragrunt puts files of the same names into its cache. `None` if only Terragrunt can tell.
fn cached_files(unit: &Unit, settings: &TerragruntSettings) -> Option<Digest> {
    if unit.code.has_unpinned_modules {
        return None;
    }
    let mut hasher = Hasher::default();
    hasher.add(settings.generated_files?);
    if let Some(source) = &settings.source {
        hasher.add(&*source.spelled());
    }
    for file in unit.reads.iter().flat_map(|reads| reads.files.keys()) {
        hasher.add(file.as_str());
    }
    Some(hasher.finish())
}
