//! Asks a state that a unit reads which of its outputs are sensitive. `terraform_remote_state` does not say.

use std::{ffi::OsString, fs};

use serde_json::{Value as Json, json};

use super::{
    messages,
    process::IfStuck,
    session::{Session, flag},
};
use crate::{model::output::Outputs, plan::json::RemoteStateRead, system::scratch};

impl Session<'_> {
    /// The state is read through an empty root that has the same backend. `None` if reading fails, as for an encrypted
    /// state.
    pub async fn outputs_of(&self, state: &RemoteStateRead) -> Option<Outputs> {
        let mut settings = state.config.clone().unwrap_or_default();
        settings.retain(|_, value| !value.is_null());
        if state.backend == "local" {
            for (name, default) in [
                ("path", "terraform.tfstate"),
                ("workspace_dir", "terraform.tfstate.d"),
            ] {
                let path = self
                    .planned_in()
                    .join(settings.get(name).and_then(Json::as_str).unwrap_or(default));
                settings.insert(name.into(), json!(path));
            }
        }
        let root = scratch::temporary().ok()?;
        let code = json!({"terraform": {"backend": {&state.backend: settings}}});
        fs::write(root.path().join("main.tf.json"), code.to_string()).ok()?;

        let run = async |arguments: &[&str], workspace: Option<&String>| {
            let mut words: Vec<OsString> = self.wrapper.iter().map(Into::into).collect();
            words.extend([self.under.program().into(), flag("-chdir=", root.path())]);
            words.extend(arguments.iter().map(Into::into));
            let start = if self.wrapper.is_empty() {
                self.folder.clone()
            } else {
                self.home()
            };
            let mut command = self.command(&words, &start);
            for name in self
                .env
                .keys()
                .filter(|name| name.starts_with("TF_CLI_ARGS") || *name == "TF_WORKSPACE")
            {
                command.env_remove(name);
            }
            if let Some(name) = workspace {
                command.env("TF_WORKSPACE", name);
            }
            self.finish(command, IfStuck::Kill, |_, _| {})
                .await
                .ok()
                .filter(|finished| finished.success)
        };
        run(&["init", "-input=false"], None).await?;
        let printed = run(&["output", "-json"], state.workspace.as_ref())
            .await?
            .stdout;
        messages::documents(&printed)
            .filter_map(messages::outputs)
            .last()
    }
}
