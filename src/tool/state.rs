//! Reading and pushing a unit's state.

use super::{
    messages,
    session::{Errors, Session},
};
use crate::{
    model::{output::Outputs, state::StateSummary},
    secrets,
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

    /// The tool refuses one that is older than the backend's, or of another lineage.
    pub async fn push_state(&self, state: &[u8]) -> Result<(), Errors> {
        let file = self.write("recovered.tfstate", state)?;
        let pushed = self.run(&["state".into(), "push".into(), file.into()], &|_| {}).await;
        self.save_states().and(pushed.map(drop))
    }

    pub async fn outputs(&self) -> Result<Outputs, Errors> {
        let stdout = self.run(&["output", "-json"].map(Into::into), &|_| {}).await?.stdout;
        messages::documents(&stdout).filter_map(messages::outputs).last().ok_or_else(|| self.not_json("output"))
    }
}
