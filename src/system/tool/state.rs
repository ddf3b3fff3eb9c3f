//! Reading and pushing a unit's state.

use std::fs;

use serde_json::{Value as Json, json};

use super::{
    messages,
    session::{Errors, Session, no_workdir},
};
use crate::{
    model::{
        digest::{Digest, Hasher},
        output::Outputs,
        state::StateSummary,
        value::Value,
    },
    repo::fleet::{backend::StateAddress, unit::Unit},
    system::{secrets, workdir},
};

impl Session<'_> {
    /// `None` where there is no state yet.
    pub async fn pull_state(&self) -> Result<Option<(StateSummary, Outputs)>, Errors> {
        let stdout = self.run(&["state", "pull"].map(Into::into), &|_| {}).await?.stdout;
        let read =
            |document: &str| Some((StateSummary::read(document.as_bytes())?, messages::outputs_in_state(document)?));
        let state = messages::documents(&stdout).find_map(read);
        state.iter().for_each(|(_, outputs)| secrets::learn(|scrubber| scrubber.add_outputs(outputs)));
        Ok(state)
    }

    pub async fn show_state(&self) -> Result<String, Errors> {
        self.show_json(None).await
    }

    /// A hash of the backend and workspace as `init` resolved them. `None` for a local state, which has its own lock.
    pub fn backend(&self) -> Option<Digest> {
        let noted: Json = serde_json::from_slice(&fs::read(workdir::backend_file(&self.folder)?).ok()?).ok()?;
        let (kind, settings) =
            (noted["backend"]["type"].as_str().filter(|kind| *kind != "local")?, &noted["backend"]["config"]);
        let workspace = self.env.get("TF_WORKSPACE").map_or(&b"default"[..], |name| name.as_encoded_bytes());
        Some(Hasher::default().add(kind).add(settings.to_string()).add(workspace).finish())
    }

    /// OpenTofu encrypts errored.tfstate as it does any state, and pushes only one that is in clear. So the file is
    /// first read as a local state. That leaves this session without the unit's backend.
    pub async fn decrypted(mut self, unit: &Unit, state: &[u8]) -> Result<Vec<u8>, Errors> {
        if serde_json::from_slice::<Json>(state).is_ok_and(|state| state.get("encrypted_data").is_none()) {
            return Ok(state.to_vec());
        }
        let local = json!({"terraform": {"backend": {"local": {"path": self.write("encrypted.tfstate", state)?}}}});
        fs::write(self.folder.join("zz_fleetrun_override.tf.json"), local.to_string()).map_err(no_workdir)?;
        self.init(unit, &StateAddress { backend: Value::Null, workspace: None }).await?;
        let stdout = self.run(&["state", "pull"].map(Into::into), &|_| {}).await?.stdout;
        let in_clear = messages::documents(&stdout).find(|document| StateSummary::read(document.as_bytes()).is_some());
        in_clear.map(Into::into).ok_or_else(|| self.not_json("state pull"))
    }

    /// The tool refuses one that is older than the backend's, or of another lineage.
    pub async fn push_state(&self, state: &[u8]) -> Result<(), Errors> {
        let file = self.write("recovered.tfstate", state)?;
        let before = self.workdir.written().map_err(no_workdir)?;
        let pushed = self.run(&["state".into(), "push".into(), file.into()], &|_| {}).await;
        self.save_states(&before).and(pushed.map(drop))
    }

    pub async fn outputs(&self) -> Result<Outputs, Errors> {
        let stdout = self.run(&["output", "-json"].map(Into::into), &|_| {}).await?.stdout;
        messages::documents(&stdout).filter_map(messages::outputs).last().ok_or_else(|| self.not_json("output"))
    }
}
