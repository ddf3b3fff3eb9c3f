//! Runs the tools. An assignment goes in, and a result for each unit comes out. A worker never sees the ledger.
//!
//! A laptop, a pull request's plan jobs, a wave's job and a search for drift all use this one worker.

mod access;
mod run;
mod unsaved;

use std::{
    collections::BTreeMap,
    fmt,
    num::NonZeroUsize,
    path::Path,
    sync::{Arc, OnceLock},
    time::Instant,
};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use serde_json::json;
use tracing::info;

use self::{access::Access, run::Work};
use crate::{
    model::{
        id::{CommitId, UnitId},
        memo::Memo,
        outcome::{Diagnostic, Stop},
        plan::Plan,
        state::WholeState,
        value::Value,
    },
    repo::{
        config::{Wave, template::TemplateEnv},
        fleet::{Fleet, unit::Unit},
    },
    rollout::{
        assignment::Assignment,
        doubts::Doubts,
        inputs::{command::ToolCommand, identity::Phase},
        ledger::UnitEvent,
        ownership::StatesRead,
        result::UnitResult,
        upstream::Upstreams,
    },
    system::{
        capacity,
        credentials::Credentials,
        git::{Repository, copy::Extras},
        github::cache::ActionsCache,
        secrets,
        tool::{Tools, hooks::HookEnv, process::Interrupt, session::Errors},
        workdir::{Workdirs, snapshot::SnapshotSource, storage::Storage},
    },
};

/// Works on the units of one commit, or of the working tree.
pub struct Worker<'a> {
    pub fleet: &'a Fleet,
    /// The newest fleet. It differs from `fleet` in a worker for an earlier commit.
    pub head: &'a Fleet,
    pub template_env: &'a TemplateEnv,
    tools: Tools,
    /// For the files of `head`, where that is not `fleet`.
    tools_of_head: OnceLock<Tools>,
    credentials: Arc<Credentials>,
    commit: Option<CommitId>,
    jobs: usize,
    repository: Repository,
    extras: Extras,
    /// The warnings that have been printed.
    warned: Arc<Memo<String, ()>>,
}

/// How a command runs its units.
pub struct RunOptions {
    /// What the tool's environment is made from.
    pub env: BTreeMap<String, String>,
    pub template_env: TemplateEnv,
    pub jobs: Option<NonZeroUsize>,
    /// When the run is interrupted.
    pub deadline: Option<Instant>,
    pub actions_cache: Option<Arc<ActionsCache>>,
}

/// How a worker reaches whoever keeps the ledger.
#[derive(Clone, Copy)]
pub struct Listener<'a> {
    /// Is told of each event as it happens. An apply starts only after this has returned `Ok` for its `Started`.
    pub tell: &'a dyn Fn(&UnitId, &UnitEvent) -> Result<(), Diagnostic>,
    /// Is told how each unit has ended, if the assignment changes anything.
    pub tell_end: &'a dyn Fn(&UnitResult) -> Result<(), Diagnostic>,
    /// Is asked before a unit is planned, and again before it is applied.
    pub may_start: &'a dyn Fn(&UnitId) -> Result<(), Stop>,
    /// Is asked about each plan.
    pub doubts: &'a dyn Fn(&Unit, &Plan) -> Result<Doubts>,
}

impl<'a> Listener<'a> {
    /// For work that makes no plan.
    pub fn only_told(tell: &'a dyn Fn(&UnitId, &UnitEvent) -> Result<(), Diagnostic>) -> Self {
        Self {
            tell,
            tell_end: &|_| Ok(()),
            may_start: &|_| Ok(()),
            doubts: &|_, _| Ok(Doubts::default()),
        }
    }
}

#[derive(Default)]
pub struct Results {
    /// By id.
    pub units: Vec<UnitResult>,
    /// The units that the assignment's `wanted` names, as other jobs need to know them.
    pub upstreams: Upstreams,
}

/// How a person's own command ended.
pub struct Executed {
    pub status: u8,
    /// Also true if a change cannot be ruled out.
    pub has_changed_the_state: bool,
}

/// The person at the terminal did not agree to the plans.
#[derive(Debug)]
pub struct Declined;

impl<'a> Worker<'a> {
    /// `home` is the folder of fleetrun.yaml.
    pub fn open(
        repository: &Repository,
        home: &Path,
        fleet: &'a Fleet,
        options: &'a RunOptions,
    ) -> Result<Self> {
        // A job takes its fleet from the commit, and so has not seen what its set-up steps wrote.
        let extras = if fleet.tree.commit.is_some() {
            Extras::IgnoredAndSetUp
        } else {
            Extras::Ignored
        };
        let storage = Arc::new(Storage::open(repository.top(), home)?);
        let workdirs = Workdirs::new(storage, snapshot_source(repository, fleet, extras));
        let interrupt = Interrupt::listen(options.deadline)?;
        Ok(Self {
            fleet,
            head: fleet,
            template_env: &options.template_env,
            tools: Tools::new(
                workdirs,
                &fleet.config,
                options.env.clone(),
                interrupt,
                options.actions_cache.clone(),
            )?,
            tools_of_head: OnceLock::new(),
            credentials: Arc::new(Credentials::new(&options.env)?),
            commit: fleet.tree.commit.clone().or_else(|| repository.head()),
            jobs: options
                .jobs
                .map_or_else(capacity::usual_jobs, NonZeroUsize::get),
            repository: repository.clone(),
            extras,
            warned: Arc::default(),
        })
    }

    /// A worker for the fleet of another commit.
    pub fn at(&self, earlier: &'a Fleet) -> Result<Self> {
        Ok(Self {
            fleet: earlier,
            tools: self.tools_for(earlier)?,
            tools_of_head: OnceLock::new(),
            credentials: self.credentials.clone(),
            commit: earlier.tree.commit.clone(),
            repository: self.repository.clone(),
            warned: self.warned.clone(),
            ..*self
        })
    }

    fn tools_for(&self, fleet: &Fleet) -> Result<Tools> {
        let Tools {
            env,
            interrupt,
            actions_cache,
            ..
        } = &self.tools;
        let workdirs = self.tools.workdirs.of_another_commit(snapshot_source(
            &self.repository,
            fleet,
            self.extras,
        ));
        Tools::new(
            workdirs,
            &fleet.config,
            env.clone(),
            interrupt.clone(),
            actions_cache.clone(),
        )
    }

    /// A unit that fails is a result. The call itself fails only at the terminal, mostly with `Declined`.
    pub async fn run(&self, assignment: &Assignment, listener: Listener<'_>) -> Result<Results> {
        Work::new(self.access(assignment.task.phase()), assignment, listener)
            .complete()
            .await
    }

    /// What the unit would be given now. `assignment` says how far its upstreams' states can be trusted.
    pub async fn variables(
        &self,
        unit: &Unit,
        assignment: &Assignment,
        listener: Listener<'_>,
    ) -> Result<Value, Stop> {
        let work = Work::new(self.access(Phase::Plan), assignment, listener);
        let (_, variables) = work.inputs(unit, &Upstreams::new()).await?;
        Ok(variables)
    }

    pub async fn exec(
        &self,
        unit: &Unit,
        command: &ToolCommand,
        assignment: &Assignment,
        listener: Listener<'_>,
    ) -> Result<Executed, Stop> {
        Work::new(self.access(Phase::Apply), assignment, listener)
            .exec(unit, command)
            .await
    }

    /// Each pair is a unit of this fleet, and the one that it has moved to. Returns the states by the new ids.
    pub async fn read_moved_states(
        &self,
        pairs: &[(&Unit, &Unit)],
        phase: Phase,
    ) -> BTreeMap<UnitId, Result<Option<WholeState>, Diagnostic>> {
        let access = self.access(phase);
        let read = async |(old, new): &(&Unit, &Unit)| {
            (new.id.clone(), access.read_whole_state(old, new).await)
        };
        stream::iter(pairs)
            .map(read)
            .buffer_unordered(self.jobs)
            .collect()
            .await
    }

    /// Before a destroy. A job has only one wave's identity, so it reads the other waves' states as `reader`.
    pub async fn read_states(&self, units: &[&Unit], reader: Option<&Unit>) -> StatesRead {
        let access = self.access(Phase::Apply);
        let read = async |unit: &&Unit| {
            (
                unit.id.clone(),
                access.read_state(unit, reader.unwrap_or(unit)).await,
            )
        };
        stream::iter(units)
            .map(read)
            .buffer_unordered(self.jobs)
            .collect()
            .await
    }

    /// Runs the wave's `health`, signed in as its first unit is for a plan. `changed` names what the check is about.
    pub async fn check_health(&self, wave: &Wave, changed: &[&str]) -> Result<(), Errors> {
        let Some(command) = &wave.health else {
            return Ok(());
        };
        let first_of_wave = self
            .fleet
            .units
            .values()
            .find(|unit| self.fleet.wave_name(unit) == Some(&wave.name));
        let Some(unit) = first_of_wave.or(self.fleet.units.values().next()) else {
            return Err(vec![Diagnostic::new(
                "there is no unit to sign in as",
                "fix: promote the next wave",
            )]);
        };
        let session = self.access(Phase::Plan).enter(unit, unit).await?;
        let hook_env = HookEnv {
            texts: vec![("FLEETRUN_WAVE", wave.name.clone())],
            files: vec![("FLEETRUN_CLUSTERS", json!(changed).to_string())],
        };
        session
            .hook("health", command, &hook_env, &|line| {
                info!("health: {line}")
            })
            .await?;
        Ok(())
    }

    /// For each unit whose backend answers, the workspaces there.
    pub async fn workspaces<'u>(&self, units: &[&'u Unit]) -> Vec<(&'u Unit, Vec<String>)> {
        let access = self.access(Phase::Plan);
        let list = async |unit: &&'u Unit| Some((*unit, access.workspaces(unit).await?));
        let listed: Vec<_> = stream::iter(units)
            .map(list)
            .buffered(self.jobs)
            .collect()
            .await;
        listed.into_iter().flatten().collect()
    }

    pub fn run_at_most(&mut self, units_at_once: usize) {
        self.jobs = self.jobs.min(units_at_once.max(1));
    }

    pub fn storage(&self) -> &Storage {
        &self.tools.workdirs.storage
    }

    pub fn interrupt(&self) -> &Interrupt {
        &self.tools.interrupt
    }

    fn access(&self, phase: Phase) -> Access<'_> {
        secrets::learn(|scrubber| self.fleet.add_secrets(self.template_env, scrubber));
        Access {
            worker: self,
            phase,
        }
    }
}

fn snapshot_source(repository: &Repository, fleet: &Fleet, extras: Extras) -> SnapshotSource {
    let reads = fleet
        .units
        .values()
        .flat_map(|unit| &unit.reads)
        .unique_by(|reads| reads.digest)
        .cloned()
        .collect();
    SnapshotSource {
        repository: repository.clone(),
        tree: fleet.tree.clone(),
        extras,
        reads,
    }
}

impl std::error::Error for Declined {}

impl fmt::Display for Declined {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Nothing more was applied.")
    }
}
