//! What to add to a cloud's refusal. A repository's subject may have ids in it that nobody knows beforehand.

use serde_json::json;

use super::{AWS_AUDIENCE, Credentials, issuer::IdTokenClaims};
use crate::rollout::inputs::identity::{AzureIdentity, Identity};

/// No federated credential matches, or the identity has none at all.
const OF_ENTRA: [&str; 2] = ["AADSTS70021", "AADSTS70025"];
const OF_AWS: [&str; 2] = ["AssumeRoleWithWebIdentity", "InvalidIdentityToken"];
const OF_GOOGLE: [&str; 4] = [
    "attribute condition",
    "iam.serviceAccounts.getAccessToken",
    "invalid_grant",
    "invalid_target",
];
const PRESENTED: &str = "GitHub's token presented:";

impl Credentials {
    /// If `error` is a refused sign-in, gives the token's claims and what must allow them.
    pub async fn advice(&self, identity: &Identity, error: &str) -> Option<String> {
        let says = |words: &[&str]| {
            words.iter().any(|word| error.contains(word)) && !error.contains(PRESENTED)
        };
        if let Some(role) = &identity.aws_role
            && says(&OF_AWS)
        {
            let (_, shown) = self.presented(AWS_AUDIENCE).await?;
            Some(format!(
                "{shown}fix: allow that subject in the trust policy of {role}"
            ))
        } else if let Some(gcp) = &identity.gcp
            && says(&OF_GOOGLE)
        {
            let (_, shown) = self.presented(&gcp.audience()).await?;
            Some(format!(
                "{shown}fix: allow that subject in the condition of {}, and on the service account",
                gcp.provider
            ))
        } else {
            self.entra_advice(&identity.azure, error).await
        }
    }

    pub(super) async fn entra_advice(&self, azure: &AzureIdentity, error: &str) -> Option<String> {
        if !OF_ENTRA.iter().any(|code| error.contains(code)) || error.contains(PRESENTED) {
            return None;
        }
        let audience = azure.cloud.audience();
        let (claims, shown) = self.presented(audience).await?;
        let credential = json!({"name": "fleetrun", "issuer": claims.iss, "subject": claims.sub, "audiences": [audience]});
        let client = azure.client_id.as_deref().unwrap_or("that signs in");
        Some(format!(
            "{shown}fix: give the identity {client} this federated credential, in exactly this case:\n  {credential}"
        ))
    }

    async fn presented(&self, audience: &str) -> Option<(IdTokenClaims, String)> {
        let claims = self.issuer.as_ref()?.token(audience).await.ok()?.claims;
        let shown = format!(
            "\n{PRESENTED}\n  issuer    {}\n  subject   {}\n  audience  {audience}\n",
            claims.iss, claims.sub
        );
        Some((claims, shown))
    }
}
