//! How one run starts the next: the output `next`, which asks for that, and the input `started-by`, which says whose
//! request it is.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::VERSION;
use crate::{
    formats::convert::{Stored, read_versioned},
    model::{
        id::{CommitId, ReservationId},
        time::Moment,
    },
    rollout::request::{EarlierRuns, RunOrigin, Trigger},
};

#[derive(Serialize, Deserialize)]
struct StoredInput {
    version: u32,
    origin: StoredOrigin,
}

stored! {
    #[derive(Default, PartialEq)]
    pub struct StoredOrigin for RunOrigin {
        trigger: StoredTrigger,
        person: Option<String>,
        earlier: Option<StoredEarlierRuns>,
    }

    #[derive(Default, PartialEq)]
    enum StoredTrigger for Trigger {
        #[default]
        Manual,
        Push,
        OnBehalf,
        WakeUp,
    }

    #[derive(PartialEq)]
    struct StoredEarlierRuns for EarlierRuns {
        #[serde(rename = "first_assignment")]
        first_number: ReservationId,
        commit: CommitId,
        without_progress: u64,
    }
}

pub fn write(origin: &RunOrigin) -> Result<String> {
    Ok(serde_json::to_string(&StoredInput {
        version: VERSION,
        origin: Stored::store(origin),
    })?)
}

pub fn read(text: &str) -> Result<RunOrigin> {
    Ok(read_versioned::<StoredInput>(text.as_bytes(), VERSION)?
        .origin
        .load())
}

#[derive(Serialize, Deserialize)]
struct StoredNextRun {
    version: u32,
    inputs: Json,
    after: Moment,
}

/// `inputs` are those of a manual run, which is not to start until `after` has passed.
pub fn write_next_run(inputs: Json, after: Moment) -> Result<String> {
    Ok(serde_json::to_string(&StoredNextRun {
        version: VERSION,
        inputs,
        after,
    })?)
}

pub fn read_next_run(text: &str) -> Result<(Json, Moment)> {
    read_versioned(text.as_bytes(), VERSION)
        .map(|StoredNextRun { inputs, after, .. }| (inputs, after))
}
