//! GitHub's ID tokens, which a job with `id-token: write` may ask for. Each lives five minutes.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use reqwest::{Client, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::system::{http, secrets};

pub struct Issuer {
    client: Client,
    address: Url,
    pub bearer: SecretString,
}

pub struct IdToken {
    pub text: SecretString,
    pub claims: IdTokenClaims,
}

#[derive(Clone, Deserialize)]
pub struct IdTokenClaims {
    pub iss: String,
    pub sub: String,
    pub exp: u64,
}

impl Issuer {
    pub fn of(env: &BTreeMap<String, String>) -> Result<Option<Self>> {
        let get = |name| env.get(name).filter(|value| !value.is_empty());
        let Some((address, bearer)) =
            get("ACTIONS_ID_TOKEN_REQUEST_URL").zip(get("ACTIONS_ID_TOKEN_REQUEST_TOKEN"))
        else {
            return Ok(None);
        };
        let address = Url::parse(address).context("ACTIONS_ID_TOKEN_REQUEST_URL is not a URL")?;
        Ok(Some(Self {
            client: http::client()?,
            address,
            bearer: bearer.as_str().into(),
        }))
    }

    pub fn address(&self, audience: &str) -> Url {
        let mut address = self.address.clone();
        address.query_pairs_mut().append_pair("audience", audience);
        address
    }

    pub async fn token(&self, audience: &str) -> Result<IdToken> {
        #[derive(Deserialize)]
        struct Issued {
            value: String,
        }
        let request = || {
            self.client
                .get(self.address(audience))
                .bearer_auth(self.bearer.expose_secret())
        };
        let Issued { value } = http::json(
            "asking GitHub for an ID token",
            http::Tries::default(),
            request,
        )
        .await?;
        secrets::learn(|scrubber| scrubber.add(&value));
        let decoded = jsonwebtoken::dangerous::insecure_decode(&value)
            .ok()
            .context("GitHub's ID token cannot be read")?;
        Ok(IdToken {
            text: value.into(),
            claims: decoded.claims,
        })
    }
}
