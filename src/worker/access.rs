//! How a unit signs in, and gets a working folder in which `init` has run.

use std::collections::BTreeMap;

use itertools::Itertools;
use secrecy::ExposeSecret;
use tracing::info;

use super::Worker;
use crate::{
    model::{outcome::Diagnostic, state::WholeState, value::Value},
    repo::{
        config::BLANK,
        fleet::{
            backend::{self, StateAddress},
            unit::{Link, Unit},
        },
    },
    rollout::{
        inputs::{
            environment::ToolEnvironment,
            identity::{Identity, Phase, identity},
            variables,
        },
        ownership::StateRead,
        upstream::{OutputSource, UpstreamOutputs},
    },
    system::{
        secrets, terminal,
        tool::session::{Errors, Launch, Session},
    },
};

/// Without these, the `pg` backend runs `CREATE … IF NOT EXISTS` each time, which a role that only reads may not do.
const PG_SKIPS_CREATION: [&str; 3] = [
    "PG_SKIP_SCHEMA_CREATION",
    "PG_SKIP_TABLE_CREATION",
    "PG_SKIP_INDEX_CREATION",
];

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
        if self.phase == Phase::Plan && backend::kind(unit) == Some("pg") {
            for name in PG_SKIPS_CREATION {
                environment
                    .variables
                    .entry(name.into())
                    .or_insert_with(|| "true".into());
            }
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
        if let Some(key) = unit.config.blanks.first() {
            let problem = unit.config.at.error(
                format!("`{key}` of {} is still {BLANK}", unit.id),
                "write where its state is",
            );
            return Err(vec![problem.into()]);
        }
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

    /// As `enter`, for commands that take no variables unless the backend, the encryption or a source reads them.
    pub async fn enter_for_its_state(
        &self,
        unit: &Unit,
        reader: &Unit,
    ) -> Result<Session<'a>, Errors> {
        let variables = if unit.code.evaluates_early {
            Box::pin(self.variables_from_states(unit, reader)).await
        } else {
            None
        };
        let mut session = self.enter(unit, reader).await?;
        if let Some(variables) = &variables {
            session.set_variables(variables)?;
        }
        Ok(session)
    }

    /// `None` if an upstream cannot be read. The variables that `enter` sets may do all the same.
    async fn variables_from_states(&self, unit: &Unit, reader: &Unit) -> Option<Value> {
        let Worker {
            fleet,
            template_env,
            ..
        } = self.worker;
        let mut given = BTreeMap::new();
        for need in &unit.needs {
            if matches!(need.link, Link::Passed { .. }) && !need.used.is_nothing() {
                let session = self.open(fleet.units.get(&need.unit)?, reader).await.ok()?;
                let outputs = session.outputs().await.ok()?;
                given.insert(
                    need.unit.clone(),
                    UpstreamOutputs::new(outputs, OutputSource::Current),
                );
            }
        }
        let variables = variables::of(fleet, unit, &given, template_env).ok()?;
        secrets::learn(|scrubber| variables::add_secrets(unit, &variables, &given, scrubber));
        Some(variables)
    }

    /// Enters the unit's working folder, and runs `init`.
    pub async fn open(&self, unit: &Unit, reader: &Unit) -> Result<Session<'a>, Errors> {
        let mut session = self.enter_for_its_state(unit, reader).await?;
        self.init(&mut session, unit).await?;
        Ok(session)
    }

    pub async fn init(&self, session: &mut Session<'a>, unit: &Unit) -> Result<(), Errors> {
        let address = self.address(unit)?;
        // Terragrunt reads its dependencies itself, in this working folder. Unless one has been initialised, that is
        // done without the code that decrypts its state.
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
                || backend::is_encrypted(dependency)
            {
                session
                    .init_dependency(dependency, &self.address(dependency)?)
                    .await?;
            }
        }
        session.init(unit, &address).await
    }

    /// Those of the unit's backend. The unit's own workspace may still be a blank.
    pub async fn workspaces(&self, unit: &Unit) -> Option<Vec<String>> {
        if unit.config.blanks.iter().any(|key| key != "workspace") {
            return None;
        }
        let address = StateAddress {
            workspace: None,
            ..StateAddress::of(unit, self.worker.template_env).ok()?
        };
        let mut session = self.enter_for_its_state(unit, unit).await.ok()?;
        session.init(unit, &address).await.ok();
        session.workspaces().await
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

    /// Gives each variable that `tokens` names, and that `is_wanted`, a token with most of its life ahead.
    pub async fn renew_tokens(
        &self,
        unit: &Unit,
        session: &mut Session<'_>,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<(), Diagnostic> {
        for (variable, scope) in unit
            .config
            .tokens
            .iter()
            .filter(|(variable, _)| is_wanted(variable))
        {
            let name = format!("TF_VAR_{variable}");
            if self.worker.template_env.env(&name).is_some() {
                continue;
            }
            let token = self
                .worker
                .credentials
                .azure_token(&self.identity(unit)?.azure, scope)
                .await;
            let token = token.map_err(|error| {
                Diagnostic::new(format!("no token for `{variable}`"), format!("{error:#}"))
            })?;
            session.set_env(name, token.expose_secret());
        }
        Ok(())
    }

    /// Where a cloud has refused the sign-in, adds the subject that it must allow.
    pub async fn add_advice(&self, unit: &Unit, errors: &mut Errors) {
        let Ok(identity) = self.identity(unit) else {
            return;
        };
        for error in errors {
            if let Some(advice) = self
                .worker
                .credentials
                .advice(&identity, &error.to_string())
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
