//! What each unit's tool and hooks have printed, for `fleetrun log --output`.

use std::{fs, io::Write, path::PathBuf};

use anyhow::Result;
use itertools::Itertools;

use crate::{
    model::id::UnitId,
    system::{scratch, scratch::Temporary, workdir::storage::folder_name},
};

/// How many of a unit's last lines are kept.
const MAX_LINES: usize = 5000;

/// The transcripts wait in a private folder until the run ends, as only then are all secrets known.
pub struct Transcripts(Temporary);

impl Transcripts {
    pub fn new() -> Result<Self> {
        scratch::temporary().map(Self)
    }

    fn file(&self, id: &UnitId) -> PathBuf {
        self.0.path().join(folder_name(id))
    }

    /// Errors are ignored: a run does not fail for want of a transcript.
    pub fn add(&self, id: &UnitId, line: String) {
        if let Ok(mut file) = fs::File::options()
            .append(true)
            .create(true)
            .open(self.file(id))
        {
            file.write_all((line + "\n").as_bytes()).ok();
        }
    }

    /// The text is not scrubbed of secrets yet.
    pub fn take(&self, id: &UnitId) -> Option<String> {
        let text = fs::read_to_string(self.file(id)).ok()?;
        fs::remove_file(self.file(id)).ok();
        Some(text.lines().tail(MAX_LINES).join("\n"))
    }
}
