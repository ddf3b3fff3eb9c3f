//! Reading and pushing a unit's state.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use secrecy::ExposeSecret;
use serde_json::{Value as Json, json};

use super::{
    messages,
    process::IfStuck,
    relay,
    session::{Errors, Session, no_workdir},
};
use crate::{
    model::{
        digest::{Digest, Hasher},
        memo::lock,
        outcome::Diagnostic,
        output::Outputs,
        path::RepoPath,
        state::{StateSummary, WholeState},
        value::Value,
    },
    repo::{
        config::Tool,
        fleet::{backend::StateAddress, unit::Unit},
    },
    system::{secrets, workdir},
};

impl Session<'_> {
    /// `None` where there is no state yet.
    pub async fn pull_state(&self) -> Result<Option<(StateSummary, Outputs)>, Errors> {
        let stdout = self
            .run(&["state", "pull"].map(Into::into), &|_| {})
            .await?
            .stdout;
        let read = |document: &str| {
            Some((
                StateSummary::read(document.as_bytes())?,
                messages::outputs_in_state(document)?,
            ))
        };
        let state = messages::documents(&stdout).find_map(read);
        if let Some((_, outputs)) = &state {
            secrets::learn(|scrubber| scrubber.add_outputs(outputs));
        }
        Ok(state)
    }

    pub async fn pull_whole_state(&self) -> Result<Option<WholeState>, Errors> {
        let stdout = self
            .run(&["state", "pull"].map(Into::into), &|_| {})
            .await?
            .stdout;
        Ok(messages::documents(&stdout).find_map(WholeState::read))
    }

    pub async fn show_state(&self) -> Result<String, Errors> {
        self.show_json(None).await
    }

    /// A hash of the backend and workspace as `init` resolved them. `None` for a local state, which has its own lock.
    pub fn backend(&self) -> Option<Digest> {
        let noted: Json =
            serde_json::from_slice(&fs::read(workdir::backend_file(&self.folder)?).ok()?).ok()?;
        let kind = noted["backend"]["type"]
            .as_str()
            .filter(|kind| *kind != "local")?;
        let settings = &noted["backend"]["config"];
        let workspace = self
            .env
            .get("TF_WORKSPACE")
            .map_or(&b"default"[..], |name| name.as_encoded_bytes());
        Some(
            Hasher::default()
                .add(kind)
                .add(settings.to_string())
                .add(workspace)
                .finish(),
        )
    }

    /// After a plan: the file that holds the state, as it is outside the working folder. `None` for a remote state.
    /// `declared` is the code's kind of backend. It counts if a wrapper has had `init` note its own somewhere else.
    pub fn local_state_file(&self, declared: Option<&str>) -> Option<PathBuf> {
        let folder = self.planned_in();
        let noted = fs::read(folder.join(workdir::BACKEND_FILE)).unwrap_or_default();
        let backend = serde_json::from_slice::<Json>(&noted).unwrap_or_default()["backend"].take();
        let kind = backend["type"].as_str().or(declared);
        if self.is_on_a_local_copy || kind.is_some_and(|kind| kind != "local") {
            return None;
        }
        let setting = |name: &str, default| {
            backend["config"][name]
                .as_str()
                .unwrap_or(default)
                .to_owned()
        };
        let path = match self
            .env
            .get("TF_WORKSPACE")
            .filter(|name| *name != "default")
        {
            Some(name) => Path::new(&setting("workspace_dir", "terraform.tfstate.d"))
                .join(name)
                .join("terraform.tfstate"),
            None => setting("path", "terraform.tfstate").into(),
        };
        let whole = self
            .workdir
            .with_real_paths(&folder.join(path).to_string_lossy());
        let file = Path::new("/").join(
            RepoPath::default()
                .join(whole.trim_start_matches('/'))?
                .as_str(),
        );
        // A link may lead to a disk that is kept.
        file.ancestors().find_map(|above| {
            Some(
                above
                    .canonicalize()
                    .ok()?
                    .join(file.strip_prefix(above).ok()?),
            )
        })
    }

    /// OpenTofu encrypts errored.tfstate as it does any state, and pushes only one that is in clear. So the file is
    /// first read as a local state. Doing so leaves this session without the unit's backend.
    pub async fn decrypted(mut self, unit: &Unit, state: &[u8]) -> Result<Vec<u8>, Errors> {
        if serde_json::from_slice::<Json>(state)
            .is_ok_and(|state| state.get("encrypted_data").is_none())
        {
            return Ok(state.to_vec());
        }
        self.use_local_backend(unit, &self.write("encrypted.tfstate", state)?, None)
            .await?;
        let in_clear = self
            .pull_whole_state()
            .await?
            .ok_or_else(|| self.not_json("state pull"))?;
        Ok(in_clear.text.expose_secret().into())
    }

    /// From here on, this session has a private copy of `state`, and not the unit's backend.
    pub async fn work_on_a_copy(
        &mut self,
        unit: &Unit,
        address: &StateAddress,
        state: &WholeState,
    ) -> Result<(), Errors> {
        self.use_local_backend(
            unit,
            &self.private_path("copy.tfstate"),
            address.workspace.clone(),
        )
        .await?;
        // The state is pushed, so that the copy is encrypted if the code says so.
        self.push_state(state.text.expose_secret().as_bytes()).await
    }

    /// From here on, this session has an empty private state, and not the unit's backend.
    pub async fn work_on_an_empty_state(
        &mut self,
        unit: &Unit,
        address: &StateAddress,
    ) -> Result<(), Errors> {
        self.use_local_backend(
            unit,
            &self.private_path("empty.tfstate"),
            address.workspace.clone(),
        )
        .await
    }

    /// The workspaces in the backend. `None` if it does not answer. This writes nothing, and works after an `init` that
    /// has failed to create a state.
    pub async fn workspaces(&self) -> Option<Vec<String>> {
        if self.tool == Tool::Terragrunt {
            self.run_owed_init().await.ok();
        }
        let mut command =
            self.tool_command(&self.with_early_variables(&["workspace", "list"].map(Into::into)));
        command.env("TG_NO_AUTO_INIT", "true");
        let listed = self
            .finish(command, IfStuck::Kill, |_, _| {})
            .await
            .ok()
            .filter(|listed| listed.success)?;
        let names = listed
            .stdout
            .lines()
            .map(|line| line.trim_start_matches('*').trim().to_owned());
        Some(names.collect())
    }

    /// After an apply that has failed. A provider may take what it cannot reach for gone, and the apply has then saved a
    /// state without it. If it is really gone, the next refresh drops it again.
    pub async fn restore_resources(
        &self,
        before: &WholeState,
        addresses: &[String],
    ) -> Result<(), Errors> {
        let now = self.pull_whole_state().await?;
        match now.and_then(|now| now.with_lost_instances(before, addresses)) {
            Some(restored) => self.push_state(restored.expose_secret().as_bytes()).await,
            None => Ok(()),
        }
    }

    async fn use_local_backend(
        &mut self,
        unit: &Unit,
        file: &Path,
        workspace: Option<String>,
    ) -> Result<(), Errors> {
        let local =
            json!({"local": {"path": file, "workspace_dir": self.private_path("workspaces")}});
        let code = json!({"terraform": {"backend": local}}).to_string();
        fs::write(self.folder.join("zz_fleetrun_override.tf.json"), code).map_err(no_workdir)?;
        self.env
            .retain(|name, _| name != "TF_WORKSPACE" && name != "TF_CLI_ARGS_init");
        // Terragrunt's usual cache outlives the session, and the override must not.
        self.set_env("TG_DOWNLOAD_DIR", self.private_path("terragrunt"));
        if unit.code.terragrunt.is_some() {
            self.relay.push((relay::NO_BACKEND, "1".into()));
        }
        lock(&self.owed_init).take();
        self.is_hosted = false;
        self.is_on_a_local_copy = true;
        self.init(
            unit,
            &StateAddress {
                files: Vec::new(),
                backend: Value::Null,
                workspace,
            },
        )
        .await
    }

    /// Puts `state` at the session's address, which holds nothing else, and reads it back.
    pub async fn copy_state(&self, state: &WholeState) -> Result<(), Errors> {
        let has_its_content =
            |now: &Option<WholeState>| now.as_ref().is_some_and(|now| now.content == state.content);
        let has_its_lineage = |now: &Option<WholeState>| {
            now.as_ref()
                .is_some_and(|now| now.summary.lineage == state.summary.lineage)
        };
        let text = state.text.expose_secret().as_bytes();
        let mut now = self.pull_whole_state().await?;
        if !has_its_content(&now) {
            self.push_state(text).await?;
            now = self.pull_whole_state().await?;
        }
        // An empty remote backend gives a pushed state a new lineage. The old lineage is what tells the copies apart from
        // other states, so it is forced back. The forced push overwrites nothing but the copy itself.
        if has_its_content(&now) && !has_its_lineage(&now) {
            self.push(text, &["-force"]).await?;
            now = self.pull_whole_state().await?;
        }
        if has_its_content(&now) && has_its_lineage(&now) {
            return Ok(());
        }
        Err(vec![Diagnostic::new(
            "the state that was copied to its new address does not read back the same",
            "The old state is as it was.\nfix: empty the new address, and apply again",
        )])
    }

    /// The tool refuses a state that is older than the backend's, or of another lineage.
    pub async fn push_state(&self, state: &[u8]) -> Result<(), Errors> {
        self.push(state, &[]).await
    }

    async fn push(&self, state: &[u8], flags: &[&str]) -> Result<(), Errors> {
        let file = self.write("pushed.tfstate", state)?;
        let before = self.workdir.written().map_err(no_workdir)?;
        let arguments: Vec<OsString> = ["state", "push"]
            .iter()
            .chain(flags)
            .map(Into::into)
            .chain([file.into()])
            .collect();
        let pushed = self.run(&arguments, &|_| {}).await;
        self.save_states(&before).and(pushed.map(drop))
    }

    pub async fn outputs(&self) -> Result<Outputs, Errors> {
        let stdout = self
            .run(&["output", "-json"].map(Into::into), &|_| {})
            .await?
            .stdout;
        messages::documents(&stdout)
            .filter_map(messages::outputs)
            .last()
            .ok_or_else(|| self.not_json("output"))
    }
}
