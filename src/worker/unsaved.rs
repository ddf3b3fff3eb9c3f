//! States that a backend would not take: finding their files, and pushing them later.

use std::{fs, path::PathBuf};

use super::Worker;
use crate::{
    model::{
        id::UnitId,
        outcome::Diagnostic,
        state::{StateSummary, UnsavedState},
    },
    repo::fleet::unit::Unit,
    rollout::inputs::identity::Phase,
    system::{tool::session::Errors, workdir::storage},
};

impl Worker<'_> {
    /// The unit's unsaved states, each with its file.
    pub(super) fn unsaved_states(&self, id: &UnitId) -> Vec<(UnsavedState, PathBuf)> {
        let scratch = &self.tools.workdirs.storage.folder;
        let describe = |file: PathBuf| {
            let summary = fs::read(&file)
                .ok()
                .and_then(|state| StateSummary::read(&state));
            let place = format!(
                ".fleetrun/{}",
                file.strip_prefix(scratch).unwrap_or(&file).display()
            );
            (UnsavedState { summary, place }, file)
        };
        storage::unsaved_states(scratch, id)
            .into_iter()
            .map(describe)
            .collect()
    }

    /// Pushes `state` to the unit's backend, and returns what the backend then has.
    pub async fn push_state(&self, unit: &Unit, state: &[u8]) -> Result<StateSummary, Errors> {
        let access = self.access(Phase::Apply);
        let in_clear = access
            .enter_for_its_state(unit, unit)
            .await?
            .decrypted(unit, state)
            .await?;
        let session = access.open(unit, unit).await?;
        session.push_state(&in_clear).await?;
        let Some((now, _)) = session.pull_state().await? else {
            return Err(vec![Diagnostic::new(
                "the backend still has no state",
                "fix: see what it does with a write",
            )]);
        };
        for (_, file) in self.unsaved_states(&unit.id) {
            if fs::read(&file).is_ok_and(|content| content == state) {
                fs::remove_file(file).ok();
            }
        }
        Ok(now)
    }
}

/// The error for the apply that left `unsaved`.
pub fn how_to_recover(unit: &Unit, unsaved: &UnsavedState) -> Diagnostic {
    let words = ["fleetrun", "recover", unit.id.as_str(), &unsaved.place];
    let command = shlex::try_join(words).unwrap_or_else(|_| words.join(" "));
    Diagnostic::new(
        format!("the state was not saved; it is kept in {}", unsaved.place),
        format!(
            "That file is the only record of what this apply did, so the unit is held until it is pushed.\n\
             fix: once the backend takes writes, run this in the project's folder. It runs `state push` with the unit's backend:\n  {command}"
        ),
    )
}
