//! `publish`: brings GitHub's variables in line with the outputs that the ledger holds.

use anyhow::{Context, Result};
use secrecy::SecretString;

use super::Rollout;
use crate::{
    model::digest::Digest,
    repo::config::{App, template::Scope},
    rollout::{
        inputs::identity::{Phase, identity},
        ledger::Event,
        publishing,
    },
    system::{credentials::Credentials, github::app::Installation, terminal},
};

impl Rollout<'_> {
    /// What fails is not recorded, so the next run tries it again.
    pub(super) async fn publish_variables(&self) -> Result<()> {
        let ledger = &self.recorder.ledger().clone();
        let unpublished = publishing::unpublished(&self.fleet, ledger);
        let Some(app) = &self.fleet.config.github.app else {
            return Ok(());
        };
        if unpublished.is_empty() {
            return Ok(());
        }
        let installation =
            Installation::open(self.step.runner, app.id, &self.app_key(app).await?).await?;
        let mut done = Vec::new();
        let mut outcome = Ok(());
        for (id, variable, value) in unpublished {
            outcome = installation.set(variable, &value).await;
            if outcome.is_err() {
                break;
            }
            terminal::note(&format!("Published {variable}."));
            done.push(Event::Published(
                id.clone(),
                variable.to_string(),
                Digest::of(value),
            ));
        }
        self.recorder
            .append(&self.subject("Record published variables"), |_| {
                Ok(done.clone())
            })?;
        outcome
    }

    async fn app_key(&self, app: &App) -> Result<SecretString> {
        let Some(address) = &app.key_vault else {
            let key = self.step.runner.input("app-key").map(Into::into);
            return key.context("the app's key is missing\n  fix: set the secret that `github.app.key_secret` names, FLEETRUN_APP_KEY by default");
        };
        let options = &self.step.options;
        let config = &self.fleet.config;
        let credentials = Credentials::new(&options.env)?;
        let identity = identity(
            &config.credentials,
            &Scope::default(),
            Phase::Apply,
            &options.template_env,
            credentials.is_federated(),
        );
        credentials
            .key_vault_secret(
                &identity.map_err(|error| anyhow::anyhow!("{error}"))?.azure,
                address,
            )
            .await
    }
}
