//! What a run holds on this machine while it lasts, and how a unit signs in with it.

use std::{collections::BTreeMap, num::NonZeroUsize, path::Path, sync::Arc};

use anyhow::Result;

use super::{Job, Purpose, Run};
use crate::{
    affected::Selection,
    config::template::Surroundings,
    credentials::Credentials,
    fleet::{Fleet, unit::Unit},
    model::{id::CommitId, outcome::Diagnostic, record::SealKey},
    schedule::{
        identity::{Identity, Phase, identity},
        inputs,
    },
    tool::{
        Workbench,
        process::Interrupt,
        session::{Errors, Session},
    },
};

pub struct Setup {
    pub bench: Workbench,
    pub(super) credentials: Arc<Credentials>,
    pub commit: Option<CommitId>,
    jobs: usize,
}

/// How a command runs its units.
#[derive(Clone)]
pub struct Conditions {
    /// What the tool's environment is made from.
    pub env: BTreeMap<String, String>,
    pub surroundings: Surroundings,
    pub jobs: Option<NonZeroUsize>,
    /// After this long, the run is interrupted.
    pub timeout: Option<std::time::Duration>,
}

impl Setup {
    pub fn open(top: &Path, fleet: &Fleet, commit: Option<CommitId>, conditions: &Conditions) -> Result<Self> {
        let env = &conditions.env;
        // The tools mostly wait on the network.
        let usual = || std::thread::available_parallelism().map_or(4, |cores| cores.get().clamp(4, 16));
        Ok(Self {
            bench: Workbench::new(top, &fleet.config, env.clone(), Interrupt::listen(conditions.timeout)?)?,
            credentials: Arc::new(Credentials::new(env)?),
            commit,
            jobs: conditions.jobs.map_or_else(usual, NonZeroUsize::get),
        })
    }

    /// The same, in a checkout of another commit.
    pub fn elsewhere(&self, top: &Path, fleet: &Fleet, commit: &CommitId) -> Result<Self> {
        Ok(Self {
            bench: self.bench.elsewhere(top, &fleet.config)?,
            credentials: self.credentials.clone(),
            commit: Some(commit.clone()),
            jobs: self.jobs,
        })
    }

    /// A job that plans, and that nothing is handed to.
    pub fn job<'a>(
        &'a self,
        fleet: &'a Fleet,
        selection: &'a Selection,
        surroundings: &'a Surroundings,
        key: &'a SealKey,
    ) -> Job<'a> {
        Job {
            setup: self,
            fleet,
            selection,
            purpose: Purpose::Change,
            phase: Phase::Plan,
            rest_is_unchanged: false,
            handed: BTreeMap::new(),
            surroundings,
            store: None,
            key,
            jobs: self.jobs,
            allow_destroy: false,
            warrants: None,
            keeps_reviews: false,
        }
    }
}

impl<'a> Run<'a> {
    pub(super) fn identity(&self, unit: &Unit) -> Result<Identity, Diagnostic> {
        let Job { fleet, phase, surroundings, setup, .. } = &self.job;
        let credentials = fleet.config.wave(unit.wave).map_or(&fleet.config.credentials, |wave| &wave.credentials);
        identity(credentials, &unit.scope, *phase, surroundings, setup.credentials.is_federated())
    }

    pub(super) async fn sign_in(&self, unit: &Unit) -> Result<BTreeMap<String, String>, Errors> {
        let env = self.job.setup.credentials.env(&self.identity(unit).map_err(|error| vec![error])?).await;
        env.map_err(|error| vec![Diagnostic::new("cannot sign in", format!("{error:#}"))])
    }

    /// Signs in as `signer` does, and runs `init`.
    pub(super) async fn open(&self, unit: &Unit, signer: &Unit) -> Result<Session<'a>, Errors> {
        let state = inputs::state_address(unit, self.job.surroundings).map_err(|problem| vec![problem.into()])?;
        Session::open(&self.job.setup.bench, unit, &state, self.sign_in(signer).await?).await
    }

    /// Where Entra refused a provider, adds the federated credential that is missing.
    pub(super) async fn advise(&self, unit: &Unit, mut errors: Errors) -> Errors {
        let Ok(Identity { azure, .. }) = self.identity(unit) else { return errors };
        for error in &mut errors {
            if let Some(advice) = self.job.setup.credentials.advice(&azure, &error.to_string()).await {
                error.detail.push_str(&advice);
                break;
            }
        }
        errors
    }
}
