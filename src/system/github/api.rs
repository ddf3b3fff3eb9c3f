//! The REST API through octocrab, with timeouts, paging and back-off.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use octocrab::Octocrab;
use reqwest::{Method, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value as Json;

use crate::system::{
    http,
    http::{FailedTry, Reply, Tries},
    secrets,
};

pub const GRAPHQL: &str = "/graphql";
const MAX_PAGES: usize = 200;

pub struct Api {
    rest: Octocrab,
    /// On GitHub Enterprise Server, GraphQL has another base than the REST API.
    graphql: Octocrab,
    /// `owner/name`.
    pub repository: String,
    timeout: Duration,
}

#[derive(Debug)]
pub enum Error {
    /// The token does not allow the request.
    Forbidden(String),
    /// 404, or 410 for what has expired.
    NotFound(String),
    /// 409 or 422: the request conflicts with something that exists, or names something that does not.
    Rejected(String),
    /// The server may or may not have carried the request out.
    Unsure(String),
    Other(String),
}

impl Error {
    /// For a caller that can safely try again when the server may have carried the request out.
    pub fn retry_if_unsure(self) -> FailedTry<Self> {
        match self {
            Self::Unsure(_) => FailedTry::temporary(self),
            _ => FailedTry::permanent(self),
        }
    }
}

impl Api {
    pub fn new(
        base: &str,
        graphql: Option<&str>,
        repository: &str,
        token: &SecretString,
    ) -> Result<Self> {
        secrets::learn(|scrubber| scrubber.add(token.expose_secret()));
        // octocrab's own client ignores the proxy variables.
        let transport = http::client_without_redirects()?;
        let client = |base: &str| {
            let builder = Octocrab::builder()
                .base_uri(base)
                .map_err(|_| anyhow!("`{base}` is not the URL of an API"))?;
            let version = ::http::HeaderName::from_static("x-github-api-version");
            let builder = builder
                .personal_token(token.clone())
                .add_header(version, "2022-11-28".into());
            let built = builder.build_with_reqwest(transport.clone());
            built.map_err(|error| anyhow!("cannot set up the GitHub client: {}", cause(&error)))
        };
        let graphql = graphql
            .and_then(|address| address.strip_suffix(GRAPHQL))
            .unwrap_or(base);
        Ok(Self {
            rest: client(base)?,
            graphql: client(graphql)?,
            repository: repository.to_owned(),
            timeout: http::timeout()?,
        })
    }

    /// A POST is never sent again after an unclear failure; the caller must first see whether it took effect.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: impl AsRef<str>,
        body: Option<&Json>,
    ) -> Result<T, Error> {
        let path = path.as_ref();
        let reply = self.send(&method, path, body).await?;
        let json: &[u8] = if reply.body.is_empty() {
            b"null"
        } else {
            &reply.body
        };
        serde_json::from_slice(json)
            .map_err(|error| Error::Unsure(format!("{method} {path}: unreadable reply: {error}")))
    }

    /// For a request that does no harm when it is made twice.
    pub async fn repeat<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<&Json>,
    ) -> Result<T, Error> {
        let try_once = || async {
            self.call(method.clone(), path, body)
                .await
                .map_err(Error::retry_if_unsure)
        };
        Tries::default().run(try_once).await
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.repeat(Method::GET, path, None).await
    }

    /// The URL that a download redirects to. It is not followed here, since the token must not be sent there.
    pub async fn redirect(&self, path: &str) -> Result<String, Error> {
        let reply = self.send(&Method::GET, path, None).await?;
        let address = reply
            .headers
            .get("location")
            .and_then(|address| address.to_str().ok());
        address
            .map(str::to_owned)
            .ok_or_else(|| Error::Other(format!("GET {path}: the reply leads nowhere")))
    }

    /// Every page of a list.
    pub async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>, Error> {
        self.pages(path, |body| serde_json::from_slice(body)).await
    }

    /// Every page of a list that each reply has under `key`.
    pub async fn list_under<T: DeserializeOwned>(
        &self,
        path: &str,
        key: &str,
    ) -> Result<Vec<T>, Error> {
        self.pages(path, |body| {
            Vec::deserialize(&serde_json::from_slice::<Json>(body)?[key])
        })
        .await
    }

    async fn pages<T>(
        &self,
        path: &str,
        read: impl Fn(&[u8]) -> serde_json::Result<Vec<T>>,
    ) -> Result<Vec<T>, Error> {
        let joint = if path.contains('?') { '&' } else { '?' };
        let mut items = Vec::new();
        for page in 1..=MAX_PAGES {
            let reply = self
                .send(
                    &Method::GET,
                    &format!("{path}{joint}per_page=100&page={page}"),
                    None,
                )
                .await?;
            let more = read(&reply.body)
                .map_err(|error| Error::Other(format!("GET {path}: unreadable reply: {error}")))?;
            items.extend(more);
            if !has_next_page(&reply) {
                return Ok(items);
            }
        }
        Err(Error::Other(format!(
            "GET {path}: more than {MAX_PAGES} pages"
        )))
    }

    async fn send(&self, method: &Method, path: &str, body: Option<&Json>) -> Result<Reply, Error> {
        Tries::default()
            .run(|| self.send_once(method, path, body))
            .await
    }

    async fn send_once(
        &self,
        method: &Method,
        path: &str,
        body: Option<&Json>,
    ) -> Result<Reply, FailedTry<Error>> {
        let start = Instant::now();
        let sent = match tokio::time::timeout(self.timeout, self.exchange(method, path, body)).await
        {
            Ok(exchanged) => exchanged.map_err(|error| cause(&error)),
            Err(_) => Err("no answer in time".to_owned()),
        };
        http::log(method, path, sent.as_ref().ok(), start);
        let reply =
            sent.map_err(|cause| unclear_failure(method, format!("{method} {path}: {cause}")))?;
        if reply.status.is_success() || reply.status == StatusCode::FOUND {
            return Ok(reply);
        }
        let message = format!("{method} {path}: {}", reply.error_text());
        Err(match reply.status {
            StatusCode::FORBIDDEN if !reply.is_rate_limited() => {
                FailedTry::permanent(Error::Forbidden(message))
            }
            StatusCode::NOT_FOUND | StatusCode::GONE => {
                FailedTry::permanent(Error::NotFound(message))
            }
            StatusCode::CONFLICT | StatusCode::UNPROCESSABLE_ENTITY => {
                FailedTry::permanent(Error::Rejected(message))
            }
            status if status.is_server_error() => unclear_failure(method, message),
            _ => FailedTry::refused(Error::Other(message), &reply),
        })
    }

    async fn exchange(
        &self,
        method: &Method,
        path: &str,
        body: Option<&Json>,
    ) -> Result<Reply, octocrab::Error> {
        let client = if path == GRAPHQL {
            &self.graphql
        } else {
            &self.rest
        };
        let head = ::http::Request::builder()
            .method(method)
            .uri(path)
            .header("accept", "application/vnd.github+json");
        let request = client.build_request(head, body)?;
        let response = client.execute(request).await?;
        let status = response.status();
        let headers = response.headers().clone();
        Ok(Reply {
            status,
            headers,
            body: client.body_to_string(response).await?.into(),
        })
    }
}

/// A failure after which the server may or may not have carried the request out, so that a POST is not sent again.
fn unclear_failure(method: &Method, message: String) -> FailedTry<Error> {
    if method == Method::POST {
        FailedTry::permanent(Error::Unsure(message))
    } else {
        FailedTry::temporary(Error::Other(message))
    }
}

fn has_next_page(reply: &Reply) -> bool {
    reply.headers.get_all("link").iter().any(|link| {
        link.to_str()
            .is_ok_and(|link| link.contains("rel=\"next\""))
    })
}

/// Encodes a name as one segment of a URL's path.
pub fn segment(name: &str) -> String {
    form_urlencoded::byte_serialize(name.as_bytes())
        .collect::<String>()
        .replace('+', "%20")
}

/// The first line of the root cause, since octocrab's own message includes a backtrace.
fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    let root = std::iter::successors(Some(error), |error| error.source()).last();
    root.unwrap_or(error)
        .to_string()
        .lines()
        .next()
        .unwrap_or_default()
        .to_owned()
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self::Forbidden(message)
        | Self::NotFound(message)
        | Self::Rejected(message)
        | Self::Unsure(message)
        | Self::Other(message)) = self;
        f.write_str(message)
    }
}

impl std::error::Error for Error {}
