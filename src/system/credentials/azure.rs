//! Azure: what its providers read, tokens from Entra, and what to do when Entra refuses.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use azure_core::{
    cloud::CloudConfiguration,
    credentials::{AccessToken, TokenCredential},
    http::{ClientMethodOptions, ClientOptions, RetryOptions, Transport},
    time::OffsetDateTime,
};
use azure_identity::{
    AzureCliCredential, AzureCliCredentialOptions, ClientAssertion, ClientAssertionCredential,
    ClientAssertionCredentialOptions,
};
use backon::Retryable;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value as Json, json};
use tracing::info;

use super::{Credentials, forwarder, issuer::Issuer};
use crate::{
    rollout::inputs::identity::{AzureIdentity, Cloud},
    system::{http, secrets},
};

const AKS_SCOPE: &str = "6dae42f8-4368-4678-94ff-3960e28e3630/.default";
/// Units that start within this time share a token. The time is short, so that each unit still gets most of the token's hour.
const SHARED_FOR: Duration = Duration::from_secs(5 * 60);

/// A cached token, and the time until which it is reused.
pub type Slot = Arc<tokio::sync::Mutex<Option<(SecretString, Instant)>>>;

#[derive(Debug)]
struct Assertion(SecretString);

#[async_trait::async_trait]
impl ClientAssertion for Assertion {
    async fn secret(&self, _: Option<ClientMethodOptions<'_>>) -> azure_core::Result<String> {
        Ok(self.0.expose_secret().to_owned())
    }
}

/// Why one try at trading an ID token for an Entra token failed.
enum ExchangeError {
    /// Entra could not be asked.
    Setup(anyhow::Error),
    /// Entra was asked, and gave no token. Holds the first line of the error.
    NoToken(String),
}

impl ExchangeError {
    fn is_temporary(&self) -> bool {
        let Self::NoToken(message) = self else {
            return false;
        };
        // Two of Entra's own errors are retried: 70021 also occurs while a new federated credential propagates, and
        // 700024 is an expired ID token.
        !message.contains("AADSTS")
            || message.contains("AADSTS70021:")
            || message.contains("AADSTS700024:")
    }
}

impl Credentials {
    pub(super) async fn azure_env(
        &self,
        azure: &AzureIdentity,
    ) -> Result<BTreeMap<String, String>> {
        let mut env = BTreeMap::new();
        if let Some(subscription) = &azure.subscription_id {
            env.insert("ARM_SUBSCRIPTION_ID".into(), subscription.clone());
        }
        if azure.cloud != Cloud::Public {
            env.insert("ARM_ENVIRONMENT".into(), azure.cloud.name().to_owned());
        }
        if let Some(issuer) = &self.issuer
            && let Some(client) = &azure.client_id
        {
            env.insert("ARM_USE_OIDC".into(), "true".to_owned());
            env.insert("ARM_CLIENT_ID".into(), client.clone());
            if let Some(tenant) = &azure.tenant_id {
                env.insert("ARM_TENANT_ID".into(), tenant.clone());
            }
            // A token passed directly could expire during an apply. With these variables, providers request their own.
            let audience = azure.cloud.audience();
            let address = if azure.cloud == Cloud::Public {
                issuer.address(audience).into()
            } else {
                let started = self.forwarders.get(audience, Arc::default);
                started
                    .get_or_try_init(|| forwarder::start(issuer.clone(), audience))
                    .await?
                    .clone()
            };
            env.insert("ARM_OIDC_REQUEST_URL".into(), address);
            env.insert(
                "ARM_OIDC_REQUEST_TOKEN".into(),
                issuer.bearer.expose_secret().to_owned(),
            );
        }
        Ok(env)
    }

    /// `scope` is `aks`, or any Entra scope.
    pub async fn azure_token(&self, azure: &AzureIdentity, scope: &str) -> Result<SecretString> {
        let scope = if scope == "aks" { AKS_SCOPE } else { scope };
        let slot = self.tokens.get(
            json!([
                azure.tenant_id,
                azure.client_id,
                self.subscription_for_az(azure),
                scope
            ])
            .to_string(),
            Slot::default,
        );
        let mut slot = slot.lock().await;
        if let Some((token, until)) = slot.as_ref()
            && Instant::now() < *until
        {
            return Ok(token.clone());
        }
        let issued = match &self.issuer {
            Some(issuer) => self.exchange(issuer, azure, scope).await,
            None => from_az(azure, scope).await,
        };
        let issued = issued.with_context(|| format!("cannot get a token for {scope}"))?;
        let life =
            Duration::try_from(issued.expires_on - OffsetDateTime::now_utc()).unwrap_or_default();
        let token = SecretString::from(issued.token.secret());
        self.mask(&token);
        *slot = Some((token.clone(), Instant::now() + SHARED_FOR.min(life / 10)));
        Ok(token)
    }

    /// `az` gives a token of the tenant that the subscription is in.
    fn subscription_for_az<'a>(&self, azure: &'a AzureIdentity) -> Option<&'a String> {
        azure
            .subscription_id
            .as_ref()
            .filter(|_| self.issuer.is_none())
    }

    async fn exchange(
        &self,
        issuer: &Issuer,
        azure: &AzureIdentity,
        scope: &str,
    ) -> Result<AccessToken> {
        let (tenant, client) = azure.tenant_id.clone().zip(azure.client_id.clone()).context(
            "no Azure identity is set\n  fix: add `credentials: {azure: {}}` to fleetrun.yaml, and define the GitHub variables AZURE_CLIENT_ID and AZURE_TENANT_ID",
        )?;
        let cloud = match azure.cloud {
            _ if self.env.contains_key("AZURE_AUTHORITY_HOST") => None,
            Cloud::Public => Some(CloudConfiguration::AzurePublic),
            Cloud::UsGovernment => Some(CloudConfiguration::AzureGovernment),
            Cloud::China => Some(CloudConfiguration::AzureChina),
        };
        let client_options = ClientOptions {
            cloud: cloud.map(Arc::new),
            transport: Some(Transport::new(Arc::new(http::client()?))),
            // Each try needs an ID token of its own, as the last may have expired.
            retry: RetryOptions::none(),
            ..ClientOptions::default()
        };
        let try_once = || async {
            let id_token = issuer
                .token(azure.cloud.audience())
                .await
                .map_err(ExchangeError::Setup)?;
            let assertion = Assertion(id_token.text);
            let options = ClientAssertionCredentialOptions {
                client_options: client_options.clone(),
            };
            let credential = ClientAssertionCredential::new(
                tenant.clone(),
                client.clone(),
                assertion,
                Some(options),
            )
            .map_err(|error| ExchangeError::Setup(error.into()))?;
            info!("asking Entra for a token for {scope}, as {client}");
            credential
                .get_token(&[scope], None)
                .await
                .map_err(|error| ExchangeError::NoToken(first_line(&error)))
        };
        let exchanged = try_once
            .retry(http::Tries::default().back_off())
            .when(ExchangeError::is_temporary)
            .notify(|_, wait| http::note_retry("Entra gave no token", wait))
            .await;
        match exchanged {
            Ok(token) => Ok(token),
            Err(ExchangeError::Setup(error)) => Err(error),
            Err(ExchangeError::NoToken(message)) => {
                let advice = self.entra_advice(azure, &message).await.unwrap_or_default();
                Err(anyhow!("{message}{advice}"))
            }
        }
    }

    /// `address` is `https://VAULT/secrets/NAME`.
    pub async fn key_vault_secret(
        &self,
        azure: &AzureIdentity,
        address: &str,
    ) -> Result<SecretString> {
        let token = self.azure_token(azure, azure.cloud.vault_scope()).await?;
        let client = http::client()?;
        let request = || {
            client
                .get(address)
                .query(&[("api-version", "7.4")])
                .bearer_auth(token.expose_secret())
        };
        let secret: Json = http::json(
            &format!("reading {address}"),
            http::Tries::default(),
            request,
        )
        .await?;
        secrets::learn(|scrubber| scrubber.add_json(&secret["value"]));
        Ok(secret["value"]
            .as_str()
            .with_context(|| format!("{address} has no value"))?
            .into())
    }
}

async fn from_az(azure: &AzureIdentity, scope: &str) -> Result<AccessToken> {
    let options = AzureCliCredentialOptions {
        subscription: azure.subscription_id.clone(),
        ..Default::default()
    };
    let token = AzureCliCredential::new(Some(options))?
        .get_token(&[scope], None)
        .await;
    token.map_err(|error| {
        anyhow!(
            "{}\n  fix: run `az login`; in Actions, grant the job `id-token: write`",
            first_line(&error)
        )
    })
}

fn first_line(error: &azure_core::Error) -> String {
    error
        .to_string()
        .lines()
        .next()
        .unwrap_or_default()
        .to_owned()
}
