//! Writes GitHub variables, as an app: a workflow's own token may not.

use anyhow::{Context, Result, anyhow};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use reqwest::Method;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value as Json, json};

use super::{
    api::{Api, Error, segment},
    runner::Runner,
};
use crate::{model::id::GitHubVariable, system::clock};

pub struct Installation(Api);

impl Installation {
    /// The token is for this repository alone.
    pub async fn open(runner: &Runner<'_>, id: u64, key: &SecretString) -> Result<Self> {
        let key = EncodingKey::from_rsa_pem(key.expose_secret().as_bytes()).map_err(|_| {
            anyhow!("the app's key is not an RSA key in PEM form\n  fix: store the whole .pem file")
        })?;
        // GitHub allows ten minutes, and its clock may differ from ours.
        let now = clock::now().0;
        let claims = json!({"iss": id.to_string(), "iat": now - 60, "exp": now + 540});
        let app = runner
            .api_as(&jsonwebtoken::encode(&Header::new(Algorithm::RS256), &claims, &key)?.into())?;
        let installation: Json = app
            .get(&format!("/repos/{}/installation", app.repository))
            .await
            .with_context(|| {
                format!(
                    "the app {id} is not installed on this repository, or the key is not its own"
                )
            })?;
        let path = format!("/app/installations/{}/access_tokens", installation["id"]);
        let request = json!({"repositories": [app.repository.rsplit('/').next()]});
        let granted: Json = app.repeat(Method::POST, &path, Some(&request)).await?;
        Ok(Self(
            runner.api_as(
                &granted["token"]
                    .as_str()
                    .context("GitHub granted the app no token")?
                    .into(),
            )?,
        ))
    }

    pub async fn set(&self, variable: &GitHubVariable, value: &str) -> Result<()> {
        let api = &self.0;
        let holder = match &variable.environment {
            Some(name) => format!("environments/{}", segment(name)),
            None => "actions".to_owned(),
        };
        let variables = format!("/repos/{}/{holder}/variables", api.repository);
        let body = json!({"name": variable.name, "value": value});
        let update = || {
            api.call::<Json>(
                Method::PATCH,
                format!("{variables}/{}", variable.name),
                Some(&body),
            )
        };
        let written = match update().await {
            Err(Error::NotFound(_)) => {
                match api.repeat(Method::POST, &variables, Some(&body)).await {
                    // An earlier try created the variable after all.
                    Err(Error::Rejected(_)) => update().await,
                    other => other,
                }
            }
            other => other,
        };
        written.with_context(|| format!("cannot publish {variable}; the app needs write access to variables, and for an environment's, to environments"))?;
        Ok(())
    }
}
