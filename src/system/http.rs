//! HTTP requests, and when to try one again, as GitHub documents it.

use std::{
    fmt::Display,
    num::NonZeroU32,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use backon::{ExponentialBuilder, Retryable};
use reqwest::{
    Client, ClientBuilder, Method, Request, RequestBuilder, StatusCode, header::HeaderMap,
    redirect::Policy,
};
use serde::de::{DeserializeOwned, IgnoredAny};
use tracing::info;

use super::{clock, terminal};
use crate::model::text::shorten;

const FIRST_BACK_OFF: Duration = Duration::from_millis(500);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(20);
/// A job that would sleep longer fails instead, and says so.
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);
/// A 403 that lasts longer is the service's own, as for an address whose signature has expired.
const RETRIES_PAST_A_PROXY: u32 = 4;

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

/// How many times one request is tried at most.
#[derive(Clone, Copy)]
pub struct Tries(usize);

impl Default for Tries {
    fn default() -> Self {
        Self(5)
    }
}

/// The error of one try, and what that error means for the next try.
pub struct FailedTry<E> {
    error: E,
    next: NextTry,
}

enum NextTry {
    Never,
    AfterBackOff,
    /// A proxy has refused the request, which never reached the service.
    PastAProxy,
    /// Holds the wait that the service asked for, if the service named one.
    AfterRateLimit(Option<Duration>),
}

impl<E> FailedTry<E> {
    /// A failure that another try would not mend.
    pub fn permanent(error: E) -> Self {
        Self {
            error,
            next: NextTry::Never,
        }
    }

    /// A failure that may be gone by the next try.
    pub fn temporary(error: E) -> Self {
        Self {
            error,
            next: NextTry::AfterBackOff,
        }
    }

    /// A failure for which `reply` decides whether to try again, and when.
    pub fn refused(error: E, reply: &Reply) -> Self {
        if reply.is_rate_limited() {
            Self {
                error,
                next: NextTry::AfterRateLimit(reply.requested_wait()),
            }
        } else if reply.is_refused_by_a_proxy() {
            Self {
                error,
                next: NextTry::PastAProxy,
            }
        } else if reply.status.is_server_error() {
            Self::temporary(error)
        } else {
            Self::permanent(error)
        }
    }
}

/// The timeout for one try at a request. It is a minute by default, which a slow connection may need to raise.
pub fn timeout() -> Result<Duration> {
    let text = std::env::var("FLEETRUN_HTTP_TIMEOUT").unwrap_or_default();
    if text.is_empty() {
        return Ok(Duration::from_secs(60));
    }
    let seconds = text.trim().parse::<NonZeroU32>().ok().context(
        "FLEETRUN_HTTP_TIMEOUT is not a number above 0\n  fix: give it in seconds, such as 120",
    )?;
    Ok(Duration::from_secs(seconds.get().into()))
}

impl Tries {
    /// For a request that must outlast an outage. These tries take over ten minutes.
    pub const PATIENT: Self = Self(36);

    /// For a request that is not worth a wait.
    pub const ONCE: Self = Self(1);

    /// The waits between the tries. Each is twice the one before, up to a limit.
    pub fn back_off(self) -> ExponentialBuilder {
        ExponentialBuilder::new()
            .with_min_delay(FIRST_BACK_OFF)
            .with_max_delay(LONGEST_BACK_OFF)
            .with_max_times(self.0 - 1)
    }

    /// Calls `try_once` until it succeeds, fails for good, or has used up the tries.
    pub async fn run<T, E, F>(self, try_once: impl FnMut() -> F) -> Result<T, E>
    where
        E: Display,
        F: Future<Output = Result<T, FailedTry<E>>>,
    {
        let mut earlier_failures = 0;
        try_once
            .retry(self.back_off())
            .adjust(move |failed, back_off| {
                // There is no back-off once the tries are used up.
                let wait = failed.next.wait(back_off?, earlier_failures);
                earlier_failures += 1;
                wait
            })
            .notify(|failed, wait| note_retry(&failed.error, wait))
            .await
            .map_err(|failed| failed.error)
    }
}

impl NextTry {
    /// `None` if there is to be no next try.
    fn wait(&self, back_off: Duration, earlier_failures: u32) -> Option<Duration> {
        match self {
            Self::Never => None,
            Self::AfterBackOff => Some(back_off),
            Self::PastAProxy => (earlier_failures < RETRIES_PAST_A_PROXY).then_some(back_off),
            Self::AfterRateLimit(requested) => {
                let wait = requested.unwrap_or(Duration::from_secs(60 << earlier_failures));
                (wait <= LONGEST_WAIT).then_some(wait)
            }
        }
    }
}

pub fn note_retry(reason: impl Display, wait: Duration) {
    terminal::note(&format!("{reason}; trying again in {wait:.0?}"));
}

impl Reply {
    pub fn is_rate_limited(&self) -> bool {
        let names_a_limit = self.number("retry-after").is_some()
            || self.number("x-ratelimit-remaining") == Some(0)
            || self.error_text().contains("rate limit");
        self.status == StatusCode::TOO_MANY_REQUESTS
            || (self.status == StatusCode::FORBIDDEN && names_a_limit)
    }

    /// Now and then the proxy before the artifact service answers 403, and a second try passes.
    fn is_refused_by_a_proxy(&self) -> bool {
        let is_json = serde_json::from_slice::<IgnoredAny>(&self.body).is_ok();
        self.status == StatusCode::FORBIDDEN
            && (!is_json || self.error_text().contains("intermediary"))
    }

    /// How long the rate limit lasts, if the headers say.
    fn requested_wait(&self) -> Option<Duration> {
        if let Some(seconds) = self.number("retry-after") {
            return Some(Duration::from_secs(seconds));
        }
        if self.number("x-ratelimit-remaining") != Some(0) {
            return None;
        }
        let reset = self.number("x-ratelimit-reset")?;
        Some(Duration::from_secs(
            reset.saturating_sub(clock::now().0) + 1,
        ))
    }

    fn number(&self, header: &str) -> Option<u64> {
        self.headers.get(header)?.to_str().ok()?.parse().ok()
    }

    /// The status, with the service's own words.
    pub fn error_text(&self) -> String {
        let body: serde_json::Value = serde_json::from_slice(&self.body).unwrap_or_default();
        match body["message"]
            .as_str()
            .or(body["msg"].as_str())
            .or(body["error"]["message"].as_str())
        {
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
pub async fn bytes(
    what: &str,
    tries: Tries,
    request: impl Fn() -> RequestBuilder,
) -> Result<Vec<u8>> {
    send(what, tries, request, Some).await
}

/// As `bytes`, for a JSON reply. A reply that cannot be parsed is not quoted, as it may hold a secret.
pub async fn json<T: DeserializeOwned>(
    what: &str,
    tries: Tries,
    request: impl Fn() -> RequestBuilder,
) -> Result<T> {
    send(what, tries, request, |body| {
        serde_json::from_slice(&body).ok()
    })
    .await
}

async fn send<T>(
    what: &str,
    tries: Tries,
    request: impl Fn() -> RequestBuilder,
    read: impl Fn(Vec<u8>) -> Option<T>,
) -> Result<T> {
    tries.run(|| send_once(what, request(), &read)).await
}

async fn send_once<T>(
    what: &str,
    request: RequestBuilder,
    read: &impl Fn(Vec<u8>) -> Option<T>,
) -> Result<T, FailedTry<anyhow::Error>> {
    let (client, request) = request.build_split();
    let request = request
        .map_err(reqwest::Error::without_url)
        .with_context(|| format!("{what} failed"))
        .map_err(FailedTry::permanent)?;
    // The query may hold a signature.
    let address = format!(
        "{}{}",
        request.url().origin().ascii_serialization(),
        request.url().path()
    );
    let method = request.method().clone();
    let start = Instant::now();
    let sent = exchange(&client, request).await;
    log(&method, &address, sent.as_ref().ok(), start);

    let reply = match sent {
        Ok(reply) => reply,
        Err(error) => {
            // An address may hold a signature.
            let cause = anyhow!(error.without_url());
            return Err(FailedTry::temporary(anyhow!("{what} failed: {cause:#}")));
        }
    };
    if !reply.status.is_success() {
        return Err(FailedTry::refused(
            anyhow!("{what} failed: {}", reply.error_text()),
            &reply,
        ));
    }
    read(reply.body)
        .ok_or_else(|| FailedTry::temporary(anyhow!("{what} failed: the reply cannot be read")))
}

async fn exchange(client: &Client, request: Request) -> reqwest::Result<Reply> {
    let response = client.execute(request).await?;
    Ok(Reply {
        status: response.status(),
        headers: response.headers().clone(),
        body: response.bytes().await?.into(),
    })
}
