//! The action's input `step`: all that a generated workflow tells one of its jobs.
//!
//! A workflow and the action come from one release, so this has no version, and may change with any release.

use std::num::NonZeroUsize;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Deserializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StepName {
    Select,
    Plan,
    Report,
    Prepare,
    Drift,
    Gate,
    Wave,
    Next,
    WakeUp,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StepInput {
    /// `None` where one job does the whole run.
    pub name: Option<StepName>,
    /// The commit that `select` has merged the pull request into.
    #[serde(deserialize_with = "output_of_a_job")]
    pub base: Option<String>,
    /// The artifact with the plans that `select` has kept from an earlier run.
    #[serde(deserialize_with = "output_of_a_job")]
    pub kept: Option<String>,
    #[serde(deserialize_with = "output_of_a_job")]
    pub leg: Option<String>,
    /// The wave to prepare, counted from 1.
    pub wave: Option<NonZeroUsize>,
    /// The artifact that says how far the run has come.
    #[serde(deserialize_with = "output_of_a_job")]
    pub state: Option<String>,
    /// Which of a wave's jobs this is, as in `2/5`.
    #[serde(deserialize_with = "output_of_a_job")]
    pub job: Option<String>,
    /// The request for the next run.
    #[serde(deserialize_with = "output_of_a_job")]
    pub next: Option<String>,
}

impl StepInput {
    pub fn read(input: Option<&str>) -> Result<Self> {
        let Some(text) = input else {
            return Ok(Self::default());
        };
        serde_json::from_str(text).map_err(|_| {
            anyhow!(
                "another release of fleetrun has written this workflow\n  fix: run `fleetrun workflows` with the release that `github.action` names, and commit the result"
            )
        })
    }
}

/// An output that a job has not set arrives as null, or as an empty text.
fn output_of_a_job<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.filter(|text| !text.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_output_that_is_not_set_is_absent() {
        let input =
            StepInput::read(Some(r#"{"name": "next", "next": "", "state": null }"#)).unwrap();
        assert_eq!(
            (input.name, input.next, input.state),
            (Some(StepName::Next), None, None)
        );
    }

    #[test]
    fn the_step_of_another_release_is_refused() {
        for text in [
            "prepare",
            r#"{"name": "deploy"}"#,
            r#"{"name": "wave", "shard": 1}"#,
        ] {
            let error = StepInput::read(Some(text)).unwrap_err().to_string();
            assert!(
                error.contains("run `fleetrun workflows`"),
                "{text}: {error}"
            );
        }
    }
}
