//! The results service and its blobs.

use std::{collections::BTreeMap, io::Read};

use axum::{
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use super::{Request, Service, reply};

#[derive(Default)]
pub struct Artifact {
    pub name: String,
    pub run: u64,
    job: String,
    blocks: BTreeMap<String, Vec<u8>>,
    pub blob: Vec<u8>,
    pub(super) digest: String,
    /// Set once it is finalized.
    pub(super) created_at: Option<String>,
    pub expires_at: Option<jiff::Timestamp>,
    pub is_expired: bool,
}

/// What the runner puts in ACTIONS_RUNTIME_TOKEN.
pub fn runtime_token(run: u64, job: &str) -> String {
    let claims = json!({"scp": format!("Actions.Example Actions.Results:{run}:{job}")});
    [
        json!({"alg": "RS256", "typ": "JWT"}).to_string(),
        claims.to_string(),
        "signature".into(),
    ]
    .map(|part| URL_SAFE_NO_PAD.encode(part))
    .join(".")
}

impl Artifact {
    /// Every file in it, as one text.
    pub fn text(&self) -> String {
        let mut zip = zip::ZipArchive::new(std::io::Cursor::new(&self.blob)).unwrap();
        let mut text = String::new();
        for position in 0..zip.len() {
            zip.by_index(position)
                .unwrap()
                .read_to_string(&mut text)
                .unwrap();
        }
        text
    }
}

impl Service {
    /// As if a job of `run` had uploaded it just now.
    pub fn add_artifact(&mut self, run: u64, name: &str, blob: Vec<u8>) {
        let digest = format!("sha256:{}", hex::encode(Sha256::digest(&blob)));
        let created_at = Some(self.now());
        let job = "earlier".into();
        self.artifacts.push(Artifact {
            name: name.into(),
            run,
            job,
            blob,
            digest,
            created_at,
            ..Artifact::default()
        });
    }

    pub(super) fn signed(&self, position: usize) -> String {
        format!("{}/blob/{position}?sig=canarysignature", self.url)
    }

    pub(super) fn twirp(
        &mut self,
        call: &str,
        Request {
            bearer,
            json: request,
            ..
        }: &Request,
    ) -> Response {
        let error = |status, message: &str| {
            reply(status, json!({"code": "invalid_argument", "msg": message}))
        };
        let [name, run, job] = [
            "name",
            "workflow_run_backend_id",
            "workflow_job_run_backend_id",
        ]
        .map(|key| request[key].as_str().unwrap_or_default());
        let run = run.parse().unwrap_or(0);
        let position = self
            .artifacts
            .iter()
            .position(|artifact| artifact.name == name && artifact.run == run);
        // A call about an artifact names the job that uploaded it; every other names the caller's own.
        let is_allowed = match call {
            "GetSignedArtifactURL" | "DeleteArtifact" => {
                !bearer.is_empty()
                    && position.is_none_or(|position| self.artifacts[position].job == job)
            }
            _ => *bearer == runtime_token(run, job),
        };
        let is_misnamed = name.is_empty() || name.contains(|c| "\":<>|*?\\/\r\n".contains(c));
        match (call, position) {
            _ if !is_allowed => error(403, "the ids are not the token's"),
            ("CreateArtifact", _) if self.is_storage_full => {
                error(403, "insufficient usage to create artifact")
            }
            ("CreateArtifact", Some(_)) => error(
                409,
                "an artifact with this name already exists on the workflow run",
            ),
            ("CreateArtifact", None) if is_misnamed || request["version"] != 4 => {
                error(400, "bad name or version")
            }
            ("CreateArtifact", None) => {
                self.artifacts.push(Artifact {
                    name: name.into(),
                    run,
                    job: job.into(),
                    expires_at: request["expires_at"]
                        .as_str()
                        .map(|time| time.parse().unwrap()),
                    ..Artifact::default()
                });
                reply(
                    200,
                    json!({"ok": true, "signed_upload_url": self.signed(self.artifacts.len() - 1)}),
                )
            }
            ("FinalizeArtifact", Some(position)) => {
                let now = self.now();
                let artifact = &mut self.artifacts[position];
                artifact.digest = format!("sha256:{}", hex::encode(Sha256::digest(&artifact.blob)));
                if artifact.job != job
                    || request["size"] != artifact.blob.len().to_string().as_str()
                    || request["hash"] != artifact.digest
                {
                    return error(400, "wrong size or hash");
                }
                artifact.created_at = Some(now);
                reply(
                    200,
                    json!({"ok": true, "artifact_id": (900 - position).to_string()}),
                )
            }
            ("GetSignedArtifactURL", Some(position)) => {
                reply(200, json!({"signed_url": self.signed(position)}))
            }
            ("DeleteArtifact", Some(position)) => {
                self.artifacts[position].name.clear();
                reply(
                    200,
                    json!({"ok": true, "artifact_id": (900 - position).to_string()}),
                )
            }
            ("ListArtifacts", _) => {
                // Ids say nothing of time, and neither does the order.
                let in_run = self
                    .artifacts
                    .iter()
                    .enumerate()
                    .rev()
                    .filter(|(_, artifact)| artifact.created_at.is_some() && artifact.run == run);
                let listed = in_run.map(|(position, artifact)| {
                    json!({
                        "workflow_run_backend_id": run.to_string(),
                        "workflow_job_run_backend_id": artifact.job,
                        "database_id": (900 - position).to_string(),
                        "name": artifact.name,
                        "digest": artifact.digest,
                    })
                });
                reply(200, json!({"artifacts": listed.collect::<Json>()}))
            }
            _ => error(404, "no such call or artifact"),
        }
    }

    /// The Actions cache. An entry is kept as a blob, and cannot be replaced.
    pub(super) fn cache(
        &mut self,
        call: &str,
        Request {
            bearer,
            json: request,
            ..
        }: &Request,
    ) -> Response {
        let [Some(key), Some(version)] = ["key", "version"].map(|name| request[name].as_str())
        else {
            return reply(
                400,
                json!({"code": "invalid_argument", "msg": "no key or version"}),
            );
        };
        let name = format!("{key} {version}");
        let found = self.cache.get(&format!("{key} {version}")).copied();
        match (call, found) {
            _ if key.len() > 512 || key.contains(',') => {
                reply(400, json!({"code": "invalid_argument"}))
            }
            _ if bearer.is_empty() || version.len() != 64 => {
                reply(401, json!({"code": "unauthenticated"}))
            }
            ("CreateCacheEntry", None) => {
                self.cache.insert(name, self.artifacts.len());
                self.artifacts.push(Artifact::default());
                reply(
                    200,
                    json!({"ok": true, "signed_upload_url": self.signed(self.artifacts.len() - 1)}),
                )
            }
            ("CreateCacheEntry", Some(_)) => reply(
                409,
                json!({"code": "already_exists", "msg": "cache entry exists"}),
            ),
            ("FinalizeCacheEntryUpload", Some(at))
                if request["size_bytes"] == self.artifacts[at].blob.len().to_string().as_str() =>
            {
                self.artifacts[at].created_at = Some(self.now());
                reply(200, json!({"ok": true, "entry_id": "1"}))
            }
            ("GetCacheEntryDownloadURL", Some(at)) if self.artifacts[at].created_at.is_some() => {
                reply(
                    200,
                    json!({"ok": true, "signed_download_url": self.signed(at), "matched_key": key}),
                )
            }
            _ => reply(200, json!({"ok": false})),
        }
    }

    pub(super) fn blob(
        &mut self,
        position: usize,
        Request {
            method,
            query,
            bearer,
            headers,
            body,
            ..
        }: &Request,
    ) -> Response {
        // Azure refuses a signed address that also comes with a token.
        if query
            .get("sig")
            .is_none_or(|signature| signature != "canarysignature")
            || !bearer.is_empty()
        {
            return StatusCode::FORBIDDEN.into_response();
        }
        let artifact = &mut self.artifacts[position];
        match query.get("comp").map(String::as_str) {
            None if method == Method::GET => return artifact.blob.clone().into_response(),
            None if headers
                .get("x-ms-blob-type")
                .is_some_and(|kind| kind == "BlockBlob") =>
            {
                artifact.blob = body.to_vec()
            }
            Some("block") => drop(
                artifact
                    .blocks
                    .insert(query["blockid"].clone(), body.to_vec()),
            ),
            Some("blocklist") => {
                let ids = std::str::from_utf8(body)
                    .unwrap()
                    .split("<Latest>")
                    .skip(1)
                    .map(|rest| rest.split_once("</Latest>").unwrap().0);
                artifact.blob = ids.flat_map(|id| artifact.blocks[id].clone()).collect();
            }
            _ => return StatusCode::BAD_REQUEST.into_response(),
        }
        StatusCode::CREATED.into_response()
    }
}
