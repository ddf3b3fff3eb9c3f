//! What the Actions runner gives a step, and the files through which a step answers.

use std::{collections::BTreeMap, fs, io::Write, num::NonZeroUsize};

use anyhow::{Context, Result};
use secrecy::SecretString;

use super::{
    api::Api,
    event::{self, WorkflowEvent},
};
use crate::model::{
    digest::Digest,
    id::{ProjectKey, RunId},
};

pub struct Runner<'a>(pub &'a BTreeMap<String, String>);

impl Runner<'_> {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0
            .get(name)
            .map(|value| value.trim())
            .filter(|value| !value.is_empty())
    }

    pub fn require(&self, name: &str) -> Result<&str> {
        self.get(name).with_context(|| {
            format!(
                "{name} is not set\n  fix: `fleetrun action` runs inside GitHub Actions; elsewhere use `fleetrun plan`"
            )
        })
    }

    pub fn input(&self, name: &str) -> Option<&str> {
        self.get(&format!("INPUT_{}", name.to_uppercase()))
    }

    pub fn token(&self) -> Option<SecretString> {
        self.input("token").map(Into::into)
    }

    pub fn server(&self) -> &str {
        self.get("GITHUB_SERVER_URL")
            .unwrap_or("https://github.com")
    }

    pub fn project(&self) -> ProjectKey {
        let inputs = [
            self.input("directory").unwrap_or("."),
            self.input("config").unwrap_or_default(),
        ];
        ProjectKey::new(Digest::of(inputs.join("\n")).short())
    }

    pub fn run_id(&self) -> RunId {
        let number = |name| self.get(name).and_then(|text| text.parse().ok());
        RunId {
            run: number("GITHUB_RUN_ID").unwrap_or(0),
            attempt: number("GITHUB_RUN_ATTEMPT").unwrap_or(1),
        }
    }

    pub fn run_url(&self) -> Option<String> {
        Some(format!(
            "{}/{}/actions/runs/{}",
            self.server(),
            self.get("GITHUB_REPOSITORY")?,
            self.get("GITHUB_RUN_ID")?
        ))
    }

    pub fn event(&self) -> Result<WorkflowEvent> {
        let name = self.require("GITHUB_EVENT_NAME")?;
        let file = self.require("GITHUB_EVENT_PATH")?;
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(file)?)?);
        event::parse(
            name,
            &read().with_context(|| format!("cannot read the event in {file}"))?,
        )
    }

    pub fn number(&self, input: &str) -> Result<Option<NonZeroUsize>> {
        self.input(input)
            .map(str::parse)
            .transpose()
            .with_context(|| format!("the `{input}` input is not a number above 0"))
    }

    pub fn api(&self) -> Result<Api> {
        self.api_as(
            &self
                .token()
                .context("the `token` input is empty\n  fix: pass ${{ github.token }}")?,
        )
    }

    pub fn api_as(&self, token: &SecretString) -> Result<Api> {
        let base = self
            .get("GITHUB_API_URL")
            .unwrap_or("https://api.github.com");
        Api::new(
            base,
            self.get("GITHUB_GRAPHQL_URL"),
            self.require("GITHUB_REPOSITORY")?,
            token,
        )
    }

    pub fn secret_inputs(&self) -> impl Iterator<Item = &str> {
        ["token", "handoff-key", "app-key"]
            .into_iter()
            .filter_map(|input| self.input(input))
    }

    /// The environment without fleetrun's own inputs and secrets. The ID token's variables stay, as providers need them
    /// to sign in.
    pub fn env_for_tools(&self) -> BTreeMap<String, String> {
        // Through these files a provider could set variables and PATH for later steps.
        let withheld = [
            "ACTIONS_RUNTIME_TOKEN",
            "GITHUB_ENV",
            "GITHUB_PATH",
            "GITHUB_OUTPUT",
            "GITHUB_STATE",
            "GITHUB_STEP_SUMMARY",
        ];
        let is_ours = |name: &str, value: &str| {
            name.starts_with("INPUT_")
                || withheld.contains(&name)
                || self.secret_inputs().any(|secret| secret == value.trim())
        };
        self.0
            .iter()
            .filter(|(name, value)| !is_ours(name, value))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect()
    }

    pub fn write_summary(&self, markdown: &str) -> Result<()> {
        self.append("GITHUB_STEP_SUMMARY", markdown)
    }

    /// Each value is one line.
    pub fn write_outputs(&self, outputs: &[(&str, String)]) -> Result<()> {
        let lines: String = outputs
            .iter()
            .map(|(name, value)| format!("{name}={value}\n"))
            .collect();
        self.append("GITHUB_OUTPUT", &lines)
    }

    fn append(&self, variable: &str, text: &str) -> Result<()> {
        let Some(file) = self.get(variable) else {
            return Ok(());
        };
        let append = || {
            fs::OpenOptions::new()
                .append(true)
                .create(true)
                .open(file)?
                .write_all(text.as_bytes())
        };
        append().with_context(|| format!("cannot write {variable} ({file})"))
    }
}
