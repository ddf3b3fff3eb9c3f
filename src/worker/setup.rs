//! What a run holds on this machine while it lasts, and how a unit signs in with it.

use std::{collections::BTreeMap, num::NonZeroUsize, path::Path, sync::Arc};

use anyhow::Result;
use itertools::Itertools;

use super::{Job, Purpose, Run};
use crate::{
    model::{hash_key::HashKey, id::CommitId, memo::Memo, outcome::Diagnostic},
    repo::{
        affected::Selection,
        config::template::TemplateEnv,
        fleet::{Fleet, backend, unit::Unit},
    },
    rollout::{
        environment::Environment,
        identity::{Identity, Phase, identity},
        inputs::{self, StateAddress},
    },
    system::{
        credentials::Credentials,
        git::{Repository, copy::Extras},
        terminal,
        tool::{
            Tools,
            process::Interrupt,
            session::{Errors, Session},
        },
        workdir::{Workdirs, snapshot::Origin, storage::Storage},
    },
};

pub struct Setup {
    pub tools: Tools,
    pub(super) credentials: Arc<Credentials>,
    pub commit: Option<CommitId>,
    jobs: usize,
    repository: Repository,
    /// The warnings that have been given.
    warned: Arc<Memo<String, ()>>,
}

/// How a command runs its units.
#[derive(Clone)]
pub struct RunOptions {
    /// What the tool's environment is made from.
    pub env: BTreeMap<String, String>,
    pub template_env: TemplateEnv,
    pub jobs: Option<NonZeroUsize>,
    /// After this long, the run is interrupted.
    pub timeout: Option<std::time::Duration>,
}

fn workdirs(storage: Arc<Storage>, repository: &Repository, fleet: &Fleet, extras: Extras) -> Workdirs {
    let reads = fleet.units.values().flat_map(|unit| &unit.reads).unique_by(|reads| reads.digest).cloned().collect();
    Workdirs::new(storage, Origin { repository: repository.clone(), tree: fleet.tree.clone(), extras, reads })
}

impl Setup {
    /// `home` is the folder of fleetrun.yaml.
    pub fn open(repository: &Repository, home: &Path, fleet: &Fleet, options: &RunOptions) -> Result<Self> {
        let env = &options.env;
        // The tools mostly wait on the network.
        let usual = || std::thread::available_parallelism().map_or(4, |cores| cores.get().clamp(4, 16));
        let commit = fleet.tree.commit.clone();
        // A job takes its fleet from the commit, and so has not seen what its set-up steps wrote.
        let extras = if commit.is_some() { Extras::IgnoredAndSetUp } else { Extras::Ignored };
        let commit = commit.or_else(|| repository.head());
        let workdirs = workdirs(Arc::new(Storage::open(repository.top(), home)?), repository, fleet, extras);
        Ok(Self {
            tools: Tools::new(workdirs, &fleet.config, env.clone(), Interrupt::listen(options.timeout)?)?,
            credentials: Arc::new(Credentials::new(env)?),
            commit,
            jobs: options.jobs.map_or_else(usual, NonZeroUsize::get),
            repository: repository.clone(),
            warned: Arc::default(),
        })
    }

    /// The same, for the fleet of an earlier commit.
    pub fn earlier(&self, fleet: &Fleet) -> Result<Self> {
        let (tools, repository) = (&self.tools, self.repository.clone());
        let workdirs = workdirs(tools.workdirs.storage.clone(), &repository, fleet, Extras::Ignored);
        Ok(Self {
            tools: Tools::new(workdirs, &fleet.config, tools.env.clone(), tools.interrupt.clone())?,
            credentials: self.credentials.clone(),
            commit: fleet.tree.commit.clone(),
            jobs: self.jobs,
            repository,
            warned: self.warned.clone(),
        })
    }

    /// A job that plans, and that nothing is handed to.
    pub fn job<'a>(
        &'a self,
        fleet: &'a Fleet,
        selection: &'a Selection,
        template_env: &'a TemplateEnv,
        key: &'a HashKey,
    ) -> Job<'a> {
        Job {
            setup: self,
            fleet,
            live: fleet,
            base: None,
            selection,
            purpose: Purpose::Change,
            phase: Phase::Plan,
            rest_is_unchanged: false,
            handed: BTreeMap::new(),
            template_env,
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
        let Job { fleet, phase, template_env, setup, .. } = &self.job;
        let credentials = fleet.config.wave(unit.wave).map_or(&fleet.config.credentials, |wave| &wave.credentials);
        identity(credentials, &unit.scope, *phase, template_env, setup.credentials.is_federated())
    }

    /// All that the tool of `unit` sees, signed in as `signer`.
    pub(super) async fn environment(&self, unit: &Unit, signer: &Unit) -> Result<BTreeMap<String, String>, Errors> {
        let (setup, identity) = (self.job.setup, self.identity(signer).map_err(|error| vec![error])?);
        let mut own = Environment::of(&setup.tools.env, unit).map_err(|error| vec![error])?;
        if let Some(wave) = self.job.fleet.config.wave(signer.wave).filter(|_| setup.credentials.is_federated()) {
            own.drop_cloud_keys(&identity, wave);
        }
        for warning in own.warnings {
            setup.warned.get(warning.clone(), || terminal::note(&format!("warning: {warning}")));
        }
        let signed_in = setup.credentials.env(&identity).await;
        own.variables.extend(signed_in.map_err(|error| vec![Diagnostic::new("cannot sign in", format!("{error:#}"))])?);
        Ok(own.variables)
    }

    /// A job has the identity of one wave, with which it reads the states of any other.
    pub(super) fn signer<'u>(&self, read: &'u Unit, reader: &'u Unit) -> &'u Unit {
        if read.wave != reader.wave && self.job.setup.credentials.is_federated() { reader } else { read }
    }

    pub(super) fn address(&self, unit: &Unit) -> Result<StateAddress, Diagnostic> {
        Ok(inputs::state_address(unit, self.job.template_env)?)
    }

    pub(super) async fn enter(&self, unit: &Unit, signer: &Unit) -> Result<Session<'a>, Errors> {
        let upstreams = self.job.fleet.upstreams_sharing_files(unit);
        Session::of_unit(&self.job.setup.tools, unit, &upstreams, self.environment(unit, signer).await?).await
    }

    /// Enters the unit's working folder, and runs `init`.
    pub(super) async fn open(&self, unit: &Unit, signer: &Unit) -> Result<Session<'a>, Errors> {
        let address = self.address(unit).map_err(|error| vec![error])?;
        let mut session = self.enter(unit, signer).await?;
        // Terragrunt reads its dependencies itself, in this working folder.
        let needed = unit.needs.iter().filter(|need| !need.used.is_nothing() && unit.code.terragrunt.is_some());
        let needed = needed.filter_map(|need| self.job.fleet.units.get(&need.unit));
        for dependency in needed.filter(|other| session.depends_on(&other.root)).collect_vec() {
            if backend::is_beside_the_code(dependency) {
                session.show_state_of(dependency)?;
            } else if dependency.config.backend.entries().next().is_some() {
                session.init_dependency(dependency, &self.address(dependency).map_err(|error| vec![error])?).await?;
            }
        }
        session.init(unit, &address).await?;
        Ok(session)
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
