//! Workflow artifacts, version 4. Each is a zip.

use std::{
    io::{Cursor, Read, Write},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use super::{
    results::{Service, field},
    runner::Runner,
};
use crate::system::{clock, http::Tries};

pub const DOWNLOADS_AT_ONCE: usize = 8;
const MAX_FILE_BYTES: u64 = 1 << 30;

pub struct Artifacts {
    service: Service,
    run: String,
    job: String,
    /// The repository's limit, which is also its default.
    most_days: Option<u64>,
}

/// For how long an artifact is of use. Storage is counted for the whole account, and no upload passes once it is full.
#[derive(Clone, Copy)]
pub enum Needed {
    /// Until the jobs that run now are over.
    ByRunningJobs,
    /// Until a pull request's failed jobs are run again, or its next run starts.
    ByAPullRequest,
    /// A run may wait for approvals, and ends after 35 days at the latest.
    ByARollout,
    AsLongAsAllowed,
}

pub struct Listed {
    pub name: String,
    digest: Option<String>,
    run: String,
    job: String,
}

impl Artifacts {
    pub fn of(runner: &Runner<'_>) -> Result<Option<Self>> {
        let Some(service) = Service::of(runner, "ArtifactService")? else {
            return Ok(None);
        };
        #[derive(Clone, Deserialize)]
        struct RuntimeTokenClaims {
            scp: String,
        }
        // The service checks the signature. We only need the ids that the service will expect.
        let claims: RuntimeTokenClaims =
            jsonwebtoken::dangerous::insecure_decode(service.token.expose_secret())
                .context("ACTIONS_RUNTIME_TOKEN is not a JWT with scopes")?
                .claims;
        let ids = claims
            .scp
            .split(' ')
            .find_map(|scope| scope.strip_prefix("Actions.Results:")?.split_once(':'));
        let (run, job) = ids.context("ACTIONS_RUNTIME_TOKEN has no Actions.Results scope")?;
        Ok(Some(Self {
            service,
            run: run.into(),
            job: job.into(),
            most_days: runner
                .get("GITHUB_RETENTION_DAYS")
                .and_then(|days| days.parse().ok()),
        }))
    }

    /// Keeps trying through an outage, for artifacts that a rollout cannot go on without.
    pub fn patient(mut self) -> Self {
        self.service.tries = Tries::PATIENT;
        self
    }

    /// Returns the artifact's id.
    pub async fn upload(
        &self,
        name: &str,
        files: &[(&str, &[u8])],
        needed: Needed,
    ) -> Result<String> {
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for (file, content) in files {
            zip.start_file(*file, zip::write::SimpleFileOptions::default())?;
            zip.write_all(content)?;
        }
        let blob = zip.finish()?.into_inner();

        let mut request = json!({"name": name, "version": 4});
        let days = match needed {
            Needed::ByRunningJobs => Some(2),
            Needed::ByAPullRequest => Some(7),
            Needed::ByARollout => Some(35),
            Needed::AsLongAsAllowed => None,
        };
        if let Some(days) = days.filter(|days| self.most_days.is_none_or(|most| *days < most)) {
            request["expires_at"] = clock::now()
                .plus(Duration::from_hours(days * 24))
                .to_string()
                .into();
        }
        let create = || self.call("CreateArtifact", request.clone());
        let created = match create().await {
            Ok(created) => created,
            // The name is taken: by an earlier attempt, or by this one, if the reply was lost.
            Err(_) => {
                let existing = self
                    .list()
                    .await?
                    .into_iter()
                    .find(|artifact| artifact.name == name);
                let request = match existing {
                    Some(artifact) => artifact.request(),
                    None => json!({"name": name}),
                };
                self.call("DeleteArtifact", request).await.ok();
                create().await?
            }
        };
        self.service
            .upload(&created, &blob, "application/zip")
            .await?;
        let request = json!({"name": name, "size": blob.len().to_string(), "hash": hash(&blob)});
        let finalized = self.call("FinalizeArtifact", request).await?;
        field(&finalized, "artifact_id", "artifactId")
    }

    /// The artifacts of this workflow run, from every attempt that this job can see.
    pub async fn list(&self) -> Result<Vec<Listed>> {
        let reply = self.call("ListArtifacts", json!({})).await?;
        let listed = |entry: &Json| {
            Ok(Listed {
                name: field(entry, "name", "name")?,
                digest: entry["digest"].as_str().map(str::to_owned),
                run: field(entry, "workflow_run_backend_id", "workflowRunBackendId")?,
                job: field(
                    entry,
                    "workflow_job_run_backend_id",
                    "workflowJobRunBackendId",
                )?,
            })
        };
        reply["artifacts"]
            .as_array()
            .into_iter()
            .flatten()
            .map(listed)
            .collect()
    }

    /// One file of an artifact.
    pub async fn download(&self, artifact: &Listed, file: &str) -> Result<Vec<u8>> {
        let address = field(
            &self
                .call("GetSignedArtifactURL", artifact.request())
                .await?,
            "signed_url",
            "signedUrl",
        )?;
        unzip(
            self.service.download(&address).await?,
            artifact.digest.as_deref(),
            file,
        )
    }

    /// Downloads `file` from the artifact named `prefix` plus the highest attempt number. After a partial re-run, the
    /// latest attempt differs from job to job.
    pub async fn latest(&self, listed: &[Listed], prefix: &str, file: &str) -> Result<Vec<u8>> {
        let attempts = listed.iter().filter_map(|artifact| {
            Some((
                artifact.name.strip_prefix(prefix)?.parse::<u64>().ok()?,
                artifact,
            ))
        });
        let (_, latest) = attempts
            .max_by_key(|(attempt, _)| *attempt)
            .context("it left none")?;
        self.download(latest, file).await
    }

    async fn call(&self, method: &str, mut request: Json) -> Result<Json> {
        if request.get("workflow_run_backend_id").is_none() {
            request["workflow_run_backend_id"] = self.run.as_str().into();
            request["workflow_job_run_backend_id"] = self.job.as_str().into();
        }
        let reply = self.service.call(method, &request).await?;
        ensure!(reply["ok"] != false, "{method} was refused");
        Ok(reply)
    }
}

impl Listed {
    /// Calls about an artifact take the ids of the job that uploaded it.
    fn request(&self) -> Json {
        json!({"name": self.name, "workflow_run_backend_id": self.run, "workflow_job_run_backend_id": self.job})
    }
}

pub fn unzip(blob: Vec<u8>, digest: Option<&str>, file: &str) -> Result<Vec<u8>> {
    ensure!(
        digest.is_none_or(|digest| digest == hash(&blob)),
        "it is corrupt: its hash is not the one listed"
    );
    let unzip = || {
        let mut content = Vec::new();
        zip::ZipArchive::new(Cursor::new(blob))?
            .by_name(file)?
            .take(MAX_FILE_BYTES)
            .read_to_end(&mut content)?;
        anyhow::Ok(content)
    };
    unzip().context("it is corrupt")
}

fn hash(blob: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(blob)))
}
