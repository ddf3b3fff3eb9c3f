//! HTTP requests, and when to try one again, as GitHub documents it.

use std::{
    fmt::Display,
    num::NonZeroU32,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::{Client, ClientBuilder, Method, RequestBuilder, StatusCode, header::HeaderMap, redirect::Policy};
use serde::de::DeserializeOwned;
use tracing::info;

use super::terminal;
use crate::model::text::shorten;

const LONGEST_BACK_OFF: Duration = Duration::from_secs(20);
/// A job that would sleep longer fails instead, and says so.
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

/// Counts the tries at one request.
#[derive(Clone, Copy)]
pub struct Tries {
    made: u32,
    most: u32,
}

impl Default for Tries {
    fn default() -> Self {
        Self { made: 0, most: 5 }
    }
}

/// The timeout for one try at a request. It is a minute by default, which a slow connection may need to raise.
pub fn timeout() -> Result<Duration> {
    let text = std::env::var("FLEETRUN_HTTP_TIMEOUT").ok().filter(|text| !text.is_empty());
    let seconds = text.map(|text| text.trim().parse::<NonZeroU32>()).transpose();
    let seconds = seconds
        .ok()
        .context("FLEETRUN_HTTP_TIMEOUT is not a number above 0\n  fix: give it in seconds, such as 120")?;
    Ok(Duration::from_secs(seconds.map_or(60, NonZeroU32::get).into()))
}

impl Tries {
    /// For what must outlast an outage. These take over ten minutes.
    pub const PATIENT: Self = Self { made: 0, most: 36 };

    /// For what is not worth a wait.
    pub const ONCE: Self = Self { made: 0, most: 1 };

    /// Waits for the next try, or returns false if there is to be none. `refusal` is the reply, if one came.
    pub async fn again(&mut self, said: impl Display, refusal: Option<&Reply>) -> bool {
        let wait = match refusal {
            Some(reply) if reply.is_rate_limited() => reply.limit_ends(self.made),
            Some(reply) if !reply.status.is_server_error() => None,
            _ => Some(Duration::from_millis(500 << self.made).min(LONGEST_BACK_OFF)),
        };
        self.made += 1;
        let Some(wait) = wait.filter(|_| self.made < self.most) else { return false };
        terminal::note(&format!("{said}; trying again in {wait:.0?}"));
        tokio::time::sleep(wait).await;
        true
    }
}

impl Reply {
    pub fn is_rate_limited(&self) -> bool {
        let says_so = self.number("retry-after").is_some()
            || self.number("x-ratelimit-remaining") == Some(0)
            || self.error_text().contains("rate limit");
        self.status == StatusCode::TOO_MANY_REQUESTS || self.status == StatusCode::FORBIDDEN && says_so
    }

    fn limit_ends(&self, attempt: u32) -> Option<Duration> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs());
        let reset = self.number("x-ratelimit-reset").filter(|_| self.number("x-ratelimit-remaining") == Some(0));
        let seconds =
            self.number("retry-after").or(reset.map(|reset| reset.saturating_sub(now) + 1)).unwrap_or(60 << attempt);
        Some(Duration::from_secs(seconds)).filter(|wait| *wait <= LONGEST_WAIT)
    }

    fn number(&self, header: &str) -> Option<u64> {
        self.headers.get(header)?.to_str().ok()?.parse().ok()
    }

    /// The status, with the service's own words.
    pub fn error_text(&self) -> String {
        let body: serde_json::Value = serde_json::from_slice(&self.body).unwrap_or_default();
        match body["message"].as_str().or(body["msg"].as_str()).or(body["error"]["message"].as_str()) {
            Some(message) => format!("{}: {}", self.status, shorten(message, 300)),
            None => self.status.to_string(),
        }
    }
}

/// Headers and bodies are never logged.
pub fn log(method: &Method, address: &str, reply: Option<&Reply>, start: Instant) {
    let status = reply.map_or_else(|| "no reply".to_owned(), |reply| reply.status.to_string());
    info!("{method} {address}: {status} after {:.2?}", start.elapsed());
}

pub fn client() -> Result<Client> {
    Ok(builder()?.build()?)
}

pub fn client_without_redirects() -> Result<Client> {
    Ok(builder()?.redirect(Policy::none()).build()?)
}

fn builder() -> Result<ClientBuilder> {
    Ok(Client::builder().timeout(timeout()?).user_agent("fleetrun"))
}

/// For a request that may safely be made twice.
pub async fn bytes(what: &str, tries: Tries, request: impl Fn() -> RequestBuilder) -> Result<Vec<u8>> {
    send(what, tries, request, Some).await
}

/// As `bytes`, for a JSON reply. A reply that cannot be parsed is not quoted, as it may hold a secret.
pub async fn json<T: DeserializeOwned>(what: &str, tries: Tries, request: impl Fn() -> RequestBuilder) -> Result<T> {
    send(what, tries, request, |body| serde_json::from_slice(&body).ok()).await
}

async fn send<T>(
    what: &str,
    mut tries: Tries,
    request: impl Fn() -> RequestBuilder,
    read: impl Fn(Vec<u8>) -> Option<T>,
) -> Result<T> {
    loop {
        let (client, request) = request().build_split();
        let request = request.map_err(reqwest::Error::without_url).with_context(|| format!("{what} failed"))?;
        // The query may hold a signature.
        let address = format!("{}{}", request.url().origin().ascii_serialization(), request.url().path());
        let (method, start) = (request.method().clone(), Instant::now());
        let exchange = async {
            let response = client.execute(request).await?;
            reqwest::Result::Ok(Reply {
                status: response.status(),
                headers: response.headers().clone(),
                body: response.bytes().await?.into(),
            })
        };
        let sent = exchange.await;
        log(&method, &address, sent.as_ref().ok(), start);
        let (said, refusal) = match sent {
            Ok(reply) if reply.status.is_success() => match read(reply.body) {
                Some(read) => return Ok(read),
                None => ("the reply cannot be read".into(), None),
            },
            Ok(reply) => (reply.error_text(), Some(reply)),
            // An address may hold a signature.
            Err(error) => (format!("{:#}", anyhow!(error.without_url())), None),
        };
        let said = format!("{what} failed: {said}");
        ensure!(tries.again(&said, refusal.as_ref()).await, said);
    }
}
