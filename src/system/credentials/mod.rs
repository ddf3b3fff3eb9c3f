//! Trades GitHub's ID token for access to a cloud. No secret of a cloud is stored anywhere.

mod advice;
pub mod azure;
mod forwarder;
mod issuer;

use std::{collections::BTreeMap, fs, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;
use tokio::sync::OnceCell;

use self::issuer::Issuer;
use super::{
    clock,
    scratch::{self, Temporary},
    secrets, terminal,
};
use crate::{
    model::{digest::Digest, memo::Memo},
    report::annotations,
    rollout::inputs::identity::{GcpIdentity, Identity},
};

const AWS_AUDIENCE: &str = "sts.amazonaws.com";

pub struct Credentials {
    /// `None` outside Actions, where the user's own logins are used.
    issuer: Option<Arc<Issuer>>,
    env: BTreeMap<String, String>,
    files: Temporary,
    aws_file: OnceCell<PathBuf>,
    tokens: Memo<String, azure::Slot>,
    /// By audience, the address at which its ID tokens are given out.
    forwarders: Memo<&'static str, Arc<OnceCell<String>>>,
}

impl Credentials {
    pub fn new(env: &BTreeMap<String, String>) -> Result<Self> {
        Ok(Self {
            issuer: Issuer::of(env)?.map(Arc::new),
            env: env.clone(),
            files: scratch::temporary()?,
            aws_file: OnceCell::new(),
            tokens: Memo::default(),
            forwarders: Memo::default(),
        })
    }

    pub fn is_federated(&self) -> bool {
        self.issuer.is_some()
    }

    /// What providers and backends need to sign in, and to sign in again when an apply outlasts a token.
    pub async fn env(&self, identity: &Identity) -> Result<BTreeMap<String, String>> {
        let mut env = self.azure_env(&identity.azure).await?;
        let Some(issuer) = &self.issuer else {
            return Ok(env);
        };
        if let Some(role) = &identity.aws_role {
            let file = self
                .aws_file
                .get_or_try_init(|| self.keep_fresh(issuer))
                .await?;
            let run = self.env.get("GITHUB_RUN_ID").map_or("0", String::as_str);
            env.insert("AWS_ROLE_ARN".into(), role.clone());
            env.insert("AWS_ROLE_SESSION_NAME".into(), format!("fleetrun-{run}"));
            env.insert(
                "AWS_WEB_IDENTITY_TOKEN_FILE".into(),
                file.to_string_lossy().into_owned(),
            );
        }
        if let Some(gcp) = &identity.gcp {
            let file = self
                .external_account(issuer, gcp)
                .context("cannot write the file for Google Cloud")?;
            // The first is for Google's libraries, and the second for gcloud and the GKE plugin that calls it.
            for name in [
                "GOOGLE_APPLICATION_CREDENTIALS",
                "CLOUDSDK_AUTH_CREDENTIAL_FILE_OVERRIDE",
            ] {
                env.insert(name.into(), file.to_string_lossy().into_owned());
            }
        }
        Ok(env)
    }

    /// Writes the ID token to a file and keeps renewing it. AWS rereads the file for each refresh, and cannot ask
    /// GitHub itself.
    async fn keep_fresh(&self, issuer: &Arc<Issuer>) -> Result<PathBuf> {
        let file = self.files.path().join("aws-token");
        let issuer = issuer.clone();
        let mut wait = renew(&issuer, &file).await?;
        let path = file.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(wait).await;
                if !path.exists() {
                    return;
                }
                wait = renew(&issuer, &path).await.unwrap_or_else(|error| {
                    terminal::note(&format!(
                        "warning: the token for AWS was not renewed: {error:#}"
                    ));
                    Duration::from_secs(20)
                });
            }
        });
        Ok(file)
    }

    /// Writes the credentials file that tells Google's libraries how to fetch the ID token themselves.
    fn external_account(&self, issuer: &Issuer, gcp: &GcpIdentity) -> std::io::Result<PathBuf> {
        let mut account = json!({
            "type": "external_account",
            "audience": format!("//iam.googleapis.com/{}", gcp.provider),
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": "https://sts.googleapis.com/v1/token",
            "credential_source": {
                "url": issuer.address(&gcp.audience()).as_str(),
                "headers": {"Authorization": format!("Bearer {}", issuer.bearer.expose_secret())},
                "format": {"type": "json", "subject_token_field_name": "value"},
            },
        });
        if let Some(name) = &gcp.service_account {
            account["service_account_impersonation_url"] = format!(
                "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/{name}:generateAccessToken"
            )
            .into();
        }
        let text = account.to_string();
        let file = self
            .files
            .path()
            .join(format!("gcp-{}.json", Digest::of(&text).short()));
        if !file.exists() {
            fs::write(&file, text)?;
        }
        Ok(file)
    }

    /// Masks `secret` in fleetrun's output, and has the Actions runner mask it in the output of other steps.
    fn mask(&self, secret: &SecretString) {
        secrets::learn(|scrubber| scrubber.add(secret.expose_secret()));
        if self
            .env
            .get("GITHUB_ACTIONS")
            .is_some_and(|value| value == "true")
        {
            terminal::command(&format!(
                "::add-mask::{}",
                annotations::data(secret.expose_secret())
            ));
        }
    }
}

/// Writes a new token to `file`, and returns how long to wait before the next renewal.
async fn renew(issuer: &Issuer, file: &std::path::Path) -> Result<Duration> {
    let token = issuer.token(AWS_AUDIENCE).await?;
    // A reader must never find half a token.
    let next = file.with_extension("next");
    fs::write(&next, token.text.expose_secret())
        .and_then(|()| fs::rename(&next, file))
        .context("cannot write the token for AWS")?;
    let left = token.claims.exp.saturating_sub(clock::now().0);
    Ok(Duration::from_secs((left / 3).clamp(1, 120)))
}
