//! The results service, behind both artifacts and the Actions cache: Twirp calls, and content in Azure block blobs.

use anyhow::{Context, Result, anyhow};
use base64::{Engine, engine::general_purpose::STANDARD};
use reqwest::{Client, Url};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value as Json;

use super::runner::Runner;
use crate::system::{http, http::Tries};

const BLOCK_BYTES: usize = 8 << 20;

pub struct Service {
    client: Client,
    address: Url,
    pub token: SecretString,
    pub tries: Tries,
}

impl Service {
    /// `None` where the runner offers no results service: in a `run:` step, or on GitHub Enterprise Server.
    pub fn of(runner: &Runner<'_>, name: &str) -> Result<Option<Self>> {
        let Some((origin, token)) = runner
            .get("ACTIONS_RESULTS_URL")
            .zip(runner.get("ACTIONS_RUNTIME_TOKEN"))
        else {
            return Ok(None);
        };
        let address = Url::parse(origin).and_then(|origin| {
            origin.join(&format!("/twirp/github.actions.results.api.v1.{name}/"))
        });
        Ok(Some(Self {
            client: http::client()?,
            address: address.context("ACTIONS_RESULTS_URL is not a URL")?,
            token: token.into(),
            tries: Tries::default(),
        }))
    }

    pub async fn call(&self, method: &str, request: &Json) -> Result<Json> {
        let address = self.address.join(method)?;
        let request = || {
            self.client
                .post(address.clone())
                .bearer_auth(self.token.expose_secret())
                .json(request)
        };
        http::json(method, self.tries, request).await
    }

    /// `created` is the reply that gives the address.
    pub async fn upload(&self, created: &Json, blob: &[u8], content_type: &str) -> Result<()> {
        let address = field(created, "signed_upload_url", "signedUploadUrl")?;
        let mut list = String::new();
        for (number, block) in blob.chunks(BLOCK_BYTES).enumerate() {
            let id = STANDARD.encode(format!("{number:06}"));
            http::bytes("an upload", self.tries, || {
                self.client
                    .put(&address)
                    .query(&[("comp", "block"), ("blockid", &id)])
                    .body(block.to_vec())
            })
            .await?;
            list.push_str(&format!("<Latest>{id}</Latest>"));
        }
        let list =
            format!("<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>{list}</BlockList>");
        let commit = || {
            let request = self.client.put(&address).query(&[("comp", "blocklist")]);
            request
                .header("x-ms-blob-content-type", content_type)
                .body(list.clone())
        };
        http::bytes("an upload", self.tries, commit).await?;
        Ok(())
    }

    pub async fn download(&self, address: &str) -> Result<Vec<u8>> {
        fetch(&self.client, address, self.tries).await
    }
}

/// `address` is signed, and takes no token.
pub async fn fetch(client: &Client, address: &str, tries: Tries) -> Result<Vec<u8>> {
    http::bytes("a download", tries, || client.get(address)).await
}

/// Twirp may spell a field either way, and an int64 as a string or a number.
pub fn field(reply: &Json, snake: &str, camel: &str) -> Result<String> {
    match reply.get(snake).or(reply.get(camel)) {
        Some(Json::String(text)) => Ok(text.clone()),
        Some(Json::Number(number)) => Ok(number.to_string()),
        _ => Err(anyhow!("the service's reply has no {snake}")),
    }
}
