//! A state that the backend would not take is the only record of an apply. It leaves the job as an encrypted artifact.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};

use super::Rollout;
use crate::{
    app::action::output,
    formats::{artifacts::states_artifact_name, v1::handoff},
    model::{id::UnitId, outcome::Diagnostic},
    rollout::{job::JobResults, ledger::UnitEvent, result::UnitResult, wave::WaveJob},
    system::{github::artifacts::Needed, terminal, workdir::storage},
};

/// A multiple of three, so that the lines can be decoded as one text.
const LOG_LINE_BYTES: usize = 750;

impl Rollout<'_> {
    /// Says in `result` where each state is to be found.
    pub(super) async fn send_unsaved_states(
        &self,
        job: &WaveJob,
        index: usize,
        result: Option<&mut JobResults>,
    ) {
        let runner = self.step.runner;
        let scratch = self.step.project.scratch_folder();
        let newest = job
            .units
            .keys()
            .filter_map(|id| Some((id, storage::unsaved_states(&scratch, id).pop()?)));
        let files: Vec<(&UnitId, PathBuf)> = newest.collect();
        if files.is_empty() {
            return;
        }
        let run = runner.run_id();
        let artifact = states_artifact_name(&runner.project(), &job.wave, index, run.attempt);
        let encrypted = match self.encrypted(&files) {
            Ok(encrypted) => encrypted,
            Err(error) => {
                let said = format!(
                    "States that were not saved are in .fleetrun/unsaved, on this runner only: {error:#}"
                );
                output::warn(&said).ok();
                return;
            }
        };
        let sent = self.upload_states(&artifact, &encrypted).await;
        if let Err(error) = &sent {
            // As on GitHub Enterprise Server. The log is then the only thing that leaves the runner.
            terminal::note(&format!(
                "The states that were not saved cannot be uploaded, so they follow, encrypted: {error:#}"
            ));
            for (name, content) in &encrypted {
                let lines = content
                    .chunks(LOG_LINE_BYTES)
                    .map(|chunk| format!("{name}: {}", STANDARD.encode(chunk)));
                terminal::print_verbatim(&(itertools::join(lines, "\n") + "\n")).ok();
            }
        }
        let holder = if sent.is_ok() {
            format!("the artifact {artifact}")
        } else {
            "the log".to_owned()
        };
        let Some(result) = result else {
            output::warn(&format!("States that were not saved are in {holder}")).ok();
            return;
        };
        for UnitResult { outcome, .. } in &mut result.units {
            let id = &outcome.id;
            if !files.iter().any(|(unsaved, _)| *unsaved == id) {
                continue;
            }
            let file = file_in_artifact(id);
            let place = format!("{file}, in {holder} of run {}", run.run);
            for told in result.events.iter_mut().filter(|told| told.unit == *id) {
                let UnitEvent::StateSeen(state) = &mut told.event else {
                    continue;
                };
                for unsaved in &mut state.unsaved {
                    unsaved.place.clone_from(&place);
                }
            }
            // The brackets keep this line of the log from matching itself.
            let download = match sent {
                Ok(()) => format!("gh run download {} --name {artifact}", run.run),
                Err(_) => format!(
                    "gh run view {} --log | sed -n 's/.*{file}[:] //p' | base64 -d >{file}",
                    run.run
                ),
            };
            let unit = shlex::try_quote(id.as_str()).unwrap_or_default();
            let error = Diagnostic::new(
                format!("an encrypted copy of the state is {place}"),
                format!(
                    "fix: in a checkout that may write the backend, with FLEETRUN_HANDOFF_KEY set, run:\n  \
                     {download}\n  fleetrun recover --remote {unit} {file}"
                ),
            );
            outcome.errors.insert(0, error);
        }
    }

    /// Each state, encrypted, with the name of its file in the artifact.
    fn encrypted(&self, files: &[(&UnitId, PathBuf)]) -> Result<Vec<(String, Vec<u8>)>> {
        let key = self
            .step
            .handoff_key
            .as_ref()
            .context("there is no FLEETRUN_HANDOFF_KEY to encrypt them with")?;
        files
            .iter()
            .map(|(id, file)| {
                Ok((
                    file_in_artifact(id),
                    handoff::encrypt(key, &fs::read(file)?)?,
                ))
            })
            .collect()
    }

    async fn upload_states(&self, artifact: &str, encrypted: &[(String, Vec<u8>)]) -> Result<()> {
        let encrypted: Vec<_> = encrypted
            .iter()
            .map(|(name, content)| (name.as_str(), content.as_slice()))
            .collect();
        self.artifacts()?
            .upload(artifact, &encrypted, Needed::AsLongAsAllowed)
            .await?;
        Ok(())
    }
}

fn file_in_artifact(id: &UnitId) -> String {
    format!("{}.tfstate.age", storage::folder_name(id))
}
