//! States that a backend would not take: noting them in the ledger, and pushing them later.

use std::{fs, path::PathBuf};

use super::Run;
use crate::{
    model::{
        id::UnitId,
        memo::lock,
        outcome::Diagnostic,
        state::{StateSummary, UnsavedState},
    },
    repo::fleet::unit::Unit,
    rollout::ownership,
    system::{tool::session::Errors, workdir::storage},
};

impl Run<'_> {
    /// Each with its file.
    fn unsaved_files(&self, id: &UnitId) -> Vec<(UnsavedState, PathBuf)> {
        let scratch = &self.job.setup.tools.workdirs.storage.folder;
        let describe = |file: PathBuf| {
            let summary = fs::read(&file).ok().and_then(|state| StateSummary::read(&state));
            let place = format!(".fleetrun/{}", file.strip_prefix(scratch).unwrap_or(&file).display());
            (UnsavedState { summary, place }, file)
        };
        storage::unsaved_states(scratch, id).into_iter().map(describe).collect()
    }

    /// Brings the unit's record in line with its files, and with the state that its backend has `now`. Returns those
    /// that are new to it.
    pub(super) fn note_unsaved(
        &self,
        id: &UnitId,
        now: Option<&StateSummary>,
    ) -> Result<Vec<UnsavedState>, Diagnostic> {
        let old = lock(&self.ledger).get(id).map(|record| record.state.clone()).unwrap_or_default();
        let is_recovered = |unsaved: &UnsavedState| ownership::is_recovered(unsaved, old.last_seen.as_ref(), now);
        let (recovered, left): (Vec<_>, Vec<_>) =
            self.unsaved_files(id).into_iter().partition(|(own, _)| is_recovered(own));
        let was_pushed = !recovered.is_empty() || old.unsaved.iter().any(is_recovered);
        for (_, file) in recovered {
            // Only its serial shows that it was pushed, which is too little to delete it on.
            fs::rename(&file, file.with_extension("recovered")).ok();
        }
        let new: Vec<_> =
            left.into_iter().map(|(unsaved, _)| unsaved).filter(|own| !old.unsaved.contains(own)).collect();
        let all: Vec<_> = old.unsaved.iter().filter(|own| !is_recovered(own)).chain(&new).cloned().collect();
        if all != old.unsaved {
            self.update(id, |record| record.state.unsaved = all)?;
        }
        now.filter(|_| was_pushed).into_iter().try_for_each(|now| self.note_state(id, now))?;
        Ok(new)
    }

    /// Pushes `state` to the unit's backend. The unit stays due, as its apply did not finish.
    pub async fn recover(&self, unit: &Unit, state: &[u8]) -> Result<(), Errors> {
        let in_clear = self.enter(unit, unit).await?.decrypted(unit, state).await?;
        let session = self.open(unit, unit).await?;
        session.push_state(&in_clear).await?;
        let Some((now, _)) = session.pull_state().await? else {
            return Err(vec![Diagnostic::new("the backend still has no state", "fix: see what it does with a write")]);
        };
        for (_, file) in
            self.unsaved_files(&unit.id).iter().filter(|(_, file)| fs::read(file).is_ok_and(|own| own == state))
        {
            fs::remove_file(file).ok();
        }
        let pushed = StateSummary::read(state);
        let noted = self.update(&unit.id, |record| {
            record.state.unsaved.retain(|unsaved| unsaved.summary != pushed);
            (record.state.last_seen, record.begun) = (Some(now), true);
        });
        noted.map_err(|error| vec![error])
    }
}

/// For the apply that left it.
pub(super) fn advice(unit: &Unit, unsaved: &UnsavedState) -> Diagnostic {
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
