//! How a unit signs in, and gets a working folder in which `init` has run.

use itertools::Itertools;
use tracing::info;

use super::Worker;
use crate::{
    model::{outcome::Diagnostic, state::WholeState},
    repo::fleet::{
        backend::{self, StateAddress},
        unit::Unit,
    },
    rollout::{
        inputs::{
            environment::ToolEnvironment,
            identity::{Identity, Phase, identity},
            variables,
        },
        ownership::StateRead,
    },
    system::{
        terminal,
        tool::session::{Errors, Launch, Session},
    },
};

#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub worker: &'a Worker<'a>,
    /// Picks the wave's identity for plans, or its identity for applies.
    pub phase: Phase,
}

impl<'a> Access<'a> {
    pub fn identity(&self, unit: &Unit) -> Result<Identity, Diagnostic> {
        let Worker {
            fleet,
            template_env,
            credentials,
            ..
        } = self.worker;
        let configured = fleet
            .config
            .wave(unit.wave)
            .map_or(&fleet.config.credentials, |wave| &wave.credentials);
        identity(
            configured,
            &unit.scope,
            self.phase,
            template_env,
            credentials.is_federated(),
        )
    }

    /// How the tool of `unit` is started, when it runs for `reader`. A job has the identity of one wave, with which it
    /// reads the states of any other.
    pub async fn launch(&self, unit: &Unit, reader: &Unit) -> Result<Launch, Errors> {
        let Worker {
            fleet,
            tools,
            credentials,
            warned,
            template_env,
            ..
        } = self.worker;
        let signer = if unit.wave != reader.wave && credentials.is_federated() {
            reader
        } else {
            unit
        };
        let identity = self.identity(signer).map_err(|error| vec![error])?;
        let mut given = tools.env.clone();
        given.extend(
            fleet
                .wave_env(unit, template_env)
                .map_err(|problem| vec![problem.into()])?,
        );
        let mut environment = ToolEnvironment::of(&given, unit).map_err(|error| vec![error])?;
        if credentials.is_federated()
            && let Some(wave) = fleet.config.wave(signer.wave)
        {
            environment.drop_cloud_keys(&identity, wave);
        }
        for warning in environment.warnings {
            warned.get(warning.clone(), || {
                terminal::note(&format!("warning: {warning}"))
            });
        }
        let signed_in = credentials.env(&identity).await;
        environment.variables.extend(
            signed_in
                .map_err(|error| vec![Diagnostic::new("cannot sign in", format!("{error:#}"))])?,
        );
        Ok(Launch {
            env: environment.variables,
            wrapper: fleet.wrapper(unit).to_vec(),
            tool_version: unit.config.tool_version.clone(),
        })
    }

    pub fn address(&self, unit: &Unit) -> Result<StateAddress, Errors> {
        StateAddress::of(unit, self.worker.template_env).map_err(|problem| vec![problem.into()])
    }

    /// Enters the unit's working folder.
    pub async fn enter(&self, unit: &Unit, reader: &Unit) -> Result<Session<'a>, Errors> {
        let mut upstreams = self.worker.fleet.upstreams_sharing_files(unit);
        upstreams.extend(self.worker.fleet.moves.from(&unit.id).iter().rev());
        let launch = self.launch(unit, reader).await?;
        let mut session = Session::of_unit(&self.worker.tools, unit, &upstreams, launch).await?;
        let units = upstreams
            .iter()
            .filter_map(|id| self.worker.fleet.units.get(*id))
            .chain([unit]);
        for folder in units
            .filter_map(|unit| unit.generated_in.as_ref())
            .unique()
            .collect_vec()
        {
            session.generate_stack(folder).await?;
        }
        if unit.code.evaluates_early {
            session.set_variables(&variables::without_upstreams(
                unit,
                self.worker.template_env,
            ))?;
        }
        Ok(session)
    }

    /// A working folder with the newest commit's files, for its policies and `verify`. `None` if `unit` is of that commit.
    pub async fn enter_head(&self, unit: &Unit) -> Result<Option<Session<'a>>, Errors> {
        let Worker {
            fleet,
            head,
            tools_of_head,
            ..
        } = self.worker;
        if fleet.tree.commit == head.tree.commit {
            return Ok(None);
        }
        let tools = match tools_of_head.get() {
            Some(tools) => tools,
            None => {
                let made = self
                    .worker
                    .tools_for(head)
                    .map_err(|error| vec![Diagnostic::of_error(error)])?;
                tools_of_head.get_or_init(|| made)
            }
        };
        let mut writers = fleet.upstreams_sharing_files(unit);
        writers.push(&unit.id);
        Session::beside(tools, unit, &writers, self.launch(unit, unit).await?)
            .await
            .map(Some)
    }

    /// Enters the unit's working folder, and runs `init`.
    pub async fn open(&self, unit: &Unit, reader: &Unit) -> Result<Session<'a>, Errors> {
        self.init(self.enter(unit, reader).await?, unit).await
    }

    pub async fn init(&self, mut session: Session<'a>, unit: &Unit) -> Result<Session<'a>, Errors> {
        let address = self.address(unit)?;
        // Terragrunt reads its dependencies itself, in this working folder.
        let needed = unit
            .needs
            .iter()
            .filter(|need| !need.used.is_nothing() && unit.code.terragrunt.is_some());
        let needed = needed.filter_map(|need| self.worker.fleet.units.get(&need.unit));
        for dependency in needed
            .filter(|other| session.depends_on(&other.root))
            .collect_vec()
        {
            if backend::is_beside_the_code(dependency) {
                session.link_dependency_state(dependency)?;
            } else if dependency.config.backend.entries().next().is_some()
                || !dependency.backend_files.is_empty()
            {
                session
                    .init_dependency(dependency, &self.address(dependency)?)
                    .await?;
            }
        }
        session.init(unit, &address).await?;
        Ok(session)
    }

    pub async fn read_state(&self, unit: &Unit, reader: &Unit) -> StateRead {
        info!("{}: asking for its state, to learn whose it is", unit.id);
        let pulled = async { self.open(unit, reader).await?.pull_state().await }.await;
        pulled
            .map(|state| state.map(|(summary, _)| summary))
            .map_err(|errors| cannot_read(unit, errors))
    }

    pub async fn read_whole_state(
        &self,
        unit: &Unit,
        reader: &Unit,
    ) -> Result<Option<WholeState>, Diagnostic> {
        info!(
            "{}: asking for its state, which {} takes over",
            unit.id, reader.id
        );
        let pulled = async { self.open(unit, reader).await?.pull_whole_state().await }.await;
        pulled.map_err(|errors| cannot_read(unit, errors))
    }

    /// Where Entra refused a provider, adds the federated credential that is missing.
    pub async fn add_advice(&self, unit: &Unit, errors: &mut Errors) {
        let Ok(Identity { azure, .. }) = self.identity(unit) else {
            return;
        };
        for error in errors {
            if let Some(advice) = self
                .worker
                .credentials
                .advice(&azure, &error.to_string())
                .await
            {
                error.detail.push_str(&advice);
                return;
            }
        }
    }
}

fn cannot_read(unit: &Unit, errors: Errors) -> Diagnostic {
    Diagnostic::new(
        format!("cannot read the state of {}", unit.id),
        itertools::join(errors, "\n"),
    )
}
