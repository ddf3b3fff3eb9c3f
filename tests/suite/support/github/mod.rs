//! GitHub and Entra on loopback, with state, and strict about what they are sent.

mod artifacts;
mod contract;
mod identity;
mod rest;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
};

use axum::{
    body::{Body, Bytes},
    extract::{Query, State},
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use serde_json::{Value as Json, json};

pub use self::{
    artifacts::{Artifact, runtime_token},
    identity::{REQUEST_TOKEN, app_key, keys},
    rest::{APP, Environment, Job, PullRequest},
};

pub const TOKEN: &str = "ghs_canarytoken0123456789";
pub const BOT: &str = "github-actions[bot]";
pub const PULL: u64 = 7;

pub struct GitHub {
    pub url: String,
    /// The same services over TLS, under the authority of `keys`.
    pub secure_url: String,
    state: Arc<Mutex<Service>>,
    _runtime: tokio::runtime::Runtime,
}

#[derive(Default)]
pub struct Service {
    url: String,
    /// Whom the token belongs to.
    pub login: String,
    pub read_only: bool,
    /// Author, body and pull request. A comment's id is its position, from 1.
    pub comments: Vec<(String, String, u64)>,
    pub pulls: BTreeMap<u64, PullRequest>,
    /// Every other run is over.
    pub waiting_runs: Vec<u64>,
    pub jobs: BTreeMap<u64, Vec<Job>>,
    /// Run, environment and login.
    pub approvals: Vec<(u64, String, String)>,
    pub environments: BTreeMap<String, Environment>,
    pub prevents_self_review: bool,
    /// The `permissions` of the job that is running. Without them the token may do anything.
    pub granted: Option<Json>,
    /// Replies to reads of the repository's settings, by their paths below it.
    pub settings: BTreeMap<String, Json>,
    /// For this many more requests, a commit has no pull request.
    pub lag: usize,
    /// For this many more requests, the artifact service is down.
    pub outage: usize,
    /// The account's storage is used up.
    pub is_storage_full: bool,
    pub is_wake_up_off: bool,
    /// The names of manual runs of the apply workflow that wait for a runner.
    pub queued: Vec<&'static str>,
    /// Environments can have neither reviewers nor a timer.
    pub lacks_enterprise: bool,
    pub has_expired_downloads: bool,
    comment_times: BTreeMap<usize, String>,
    pub cache: BTreeMap<String, usize>,
    /// By name, which for an environment's starts with `ENVIRONMENT/`.
    pub variables: BTreeMap<String, String>,
    /// State and body. An issue's number is its position, from 1.
    pub issues: Vec<(String, String)>,
    pub permissions: BTreeMap<String, &'static str>,
    /// Reactions, re-runs and manual runs, each as its path's end and its body.
    pub started: Vec<String>,
    pub artifacts: Vec<Artifact>,
    /// The commit of each run.
    pub runs: BTreeMap<u64, String>,
    pub branches_of_runs: BTreeMap<u64, String>,
    /// Files under /releases.
    pub releases: BTreeMap<String, Vec<u8>>,
    pub identity: identity::Identity,
    /// Answers to the next REST calls that write.
    pub faults: VecDeque<Fault>,
    /// Befalls the first request of each kind, to any service.
    pub first_time: Option<Fault>,
    pub kinds_seen: Vec<String>,
    pub rest_calls: Vec<String>,
    /// Stands for the time.
    clock: u32,
    /// Exchanges that GitHub's own description does not allow.
    breaches: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// With `retry-after`.
    Limited(u16),
    Unavailable,
    /// The 403 of the proxy before the artifact service. Other services answer as usual.
    Intermediary,
    /// The reply never comes to an end.
    Silent,
    /// 502, although the request was carried out.
    BadGatewayAfterWrite,
    /// The request was carried out, and the connection breaks in mid-reply.
    Cut,
    /// The request was carried out, and the reply is no JSON.
    Malformed,
}

struct Request {
    method: Method,
    path: String,
    query: BTreeMap<String, String>,
    bearer: String,
    headers: HeaderMap,
    body: Bytes,
    json: Json,
}

impl GitHub {
    pub fn start() -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let [plain, secure] = [(); 2].map(|()| {
            runtime
                .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
                .unwrap()
        });
        let url = format!("http://{}", plain.local_addr().unwrap());
        let secure_url = format!("https://{}", secure.local_addr().unwrap());
        let state = Arc::new(Mutex::new(Service {
            url: url.clone(),
            login: BOT.into(),
            ..Service::default()
        }));
        let app = axum::Router::new()
            .fallback(answer)
            .layer(axum::extract::DefaultBodyLimit::disable())
            .with_state(state.clone());
        runtime.spawn(axum::serve(identity::Tls(secure), app.clone()).into_future());
        runtime.spawn(axum::serve(plain, app).into_future());
        Self {
            url,
            secure_url,
            state,
            _runtime: runtime,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, Service> {
        self.state.lock().unwrap()
    }

    #[track_caller]
    pub fn only_comment(&self) -> String {
        let comments = self.state().comments.clone();
        assert_eq!(comments.len(), 1, "{comments:#?}");
        comments[0].1.clone()
    }

    /// The comment that shows a pull request's rollout.
    #[track_caller]
    pub fn rollout_comment(&self, number: u64) -> String {
        let comments = self.state().comments.clone();
        let found = comments
            .iter()
            .find(|(_, body, pull)| *pull == number && body.contains("-rollout run="));
        found
            .unwrap_or_else(|| panic!("no rollout on {number} in {comments:#?}"))
            .1
            .clone()
    }
}

impl Drop for GitHub {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.state().breaches, [""; 0]);
        }
    }
}

fn reply(status: u16, body: Json) -> Response {
    (StatusCode::from_u16(status).unwrap(), axum::Json(body)).into_response()
}

fn refuse(status: u16, message: &str) -> Response {
    reply(
        status,
        json!({"message": message, "documentation_url": "https://docs.github.com/rest"}),
    )
}

async fn answer(
    State(state): State<Arc<Mutex<Service>>>,
    method: Method,
    uri: Uri,
    Query(query): Query<BTreeMap<String, String>>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let bearer = headers
        .get("authorization")
        .and_then(|value| value.to_str().ok())
        .and_then(|value| {
            value
                .strip_prefix("Bearer ")
                .or(value.strip_prefix("token "))
        })
        .unwrap_or_default()
        .to_owned();
    let json = serde_json::from_slice(&body).unwrap_or_default();
    let request = Request {
        method,
        path: uri.path().into(),
        query,
        bearer,
        headers,
        body,
        json,
    };
    let mut service = state.lock().unwrap();
    let is_rest = request.path.starts_with("/api/");
    service
        .rest_calls
        .extend(is_rest.then(|| format!("{} {}", request.method, request.path)));
    let writes = is_rest && request.method != Method::GET && request.path != "/api/graphql";
    let kind = request
        .path
        .split('/')
        .filter(|part| !part.starts_with(|c: char| c.is_ascii_digit()) && part.len() != 40);
    let kind = format!(
        "{} {} {:?}",
        request.method,
        itertools::join(kind, "/"),
        request.query.get("comp")
    );
    let is_new = !service.kinds_seen.contains(&kind);
    service.kinds_seen.extend(is_new.then_some(kind));
    match writes
        .then(|| service.faults.pop_front())
        .flatten()
        .or(service.first_time.filter(|_| is_new))
    {
        None if writes && service.read_only => {
            refuse(403, "Resource not accessible by integration")
        }
        None => service.serve(&request),
        Some(Fault::Limited(status)) => (
            [("retry-after", "1")],
            refuse(status, "You have exceeded a secondary rate limit."),
        )
            .into_response(),
        Some(Fault::Intermediary) if request.path.starts_with("/twirp") => reply(
            403,
            json!({"code": "permission_denied", "msg": "Error from intermediary with HTTP status code 403 \"Forbidden\""}),
        ),
        Some(Fault::Intermediary) => service.serve(&request),
        Some(Fault::Silent) => {
            Body::from_stream(futures_util::stream::pending::<std::io::Result<&str>>())
                .into_response()
        }
        Some(Fault::Unavailable) => {
            (StatusCode::SERVICE_UNAVAILABLE, "<html>Unavailable</html>").into_response()
        }
        Some(fault) => {
            service.serve(&request);
            let cut = futures_util::stream::iter([Ok("{\"a"), Err(std::io::Error::other("cut"))]);
            match fault {
                Fault::Cut => Body::from_stream(cut).into_response(),
                Fault::Malformed => "{\"value\": [canary".into_response(),
                _ => (StatusCode::BAD_GATEWAY, "<html>Bad gateway</html>").into_response(),
            }
        }
    }
}

impl Service {
    fn serve(&mut self, request: &Request) -> Response {
        let parts: Vec<&str> = request.path.split('/').skip(1).collect();
        match parts.as_slice() {
            ["twirp", ..] if self.outage > 0 => {
                self.outage -= 1;
                refuse(503, "Service Unavailable")
            }
            ["twirp", "github.actions.results.api.v1.CacheService", call] => {
                self.cache(call, request)
            }
            [
                "twirp",
                "github.actions.results.api.v1.ArtifactService",
                call,
            ] => self.twirp(call, request),
            ["blob", position] => self.blob(position.parse().unwrap(), request),
            ["api", ..] if !request.headers.contains_key("user-agent") => {
                refuse(403, "A User-Agent is required")
            }
            ["api", "graphql"] => reply(200, json!({"data": {"viewer": {"login": self.login}}})),
            // Under /api/v3, as on GitHub Enterprise Server, so that a client which drops the prefix fails.
            ["api", "v3", rest @ ..] => self.checked(rest, request),
            ["releases", name] => self.releases.get(*name).map_or_else(
                || refuse(404, "Not Found"),
                |file| file.clone().into_response(),
            ),
            other => self.identity.serve(other, request),
        }
    }

    pub fn now(&mut self) -> String {
        self.clock += 1;
        format!(
            "2026-01-01T{:02}:{:02}:{:02}Z",
            self.clock / 3600,
            self.clock / 60 % 60,
            self.clock % 60
        )
    }
}
