//! `fleetrun action`: a whole run in one job, or one step of a generated workflow.

mod comments;
mod handoff;
mod matrix;
mod proposal;
mod publish;
mod rollout;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use secrecy::SecretString;

use super::{
    Exit, block_on,
    commands::ledger,
    project::{Location, Project},
};
use crate::{
    model::{hash_key::HashKey, id::CommitId, problem::Refusal},
    repo::config::template::TemplateEnv,
    report::Report,
    rollout::legs::result::Cipher,
    system::{
        github::{artifacts::Artifacts, event::Event, runner::Runner},
        secrets,
        workdir::storage,
    },
    worker::RunOptions,
};

/// What every step starts from.
struct Step<'a> {
    runner: &'a Runner<'a>,
    project: Project,
    commit: CommitId,
    options: RunOptions,
    handoff_key: Option<SecretString>,
    /// `.fleetrun`, unless it was there before.
    scratch: Option<PathBuf>,
}

pub fn run(given: &Location, env: &BTreeMap<String, String>) -> Result<Exit> {
    let runner = Runner(env);
    secrets::learn(|scrubber| runner.secret_inputs().for_each(|secret| scrubber.add(secret)));
    let workspace = runner.get("GITHUB_WORKSPACE").filter(|_| given.directory == Path::new("."));
    let start = workspace.map_or(given.directory.as_path(), Path::new);
    let config = given.config.clone().or(runner.input("config").map(Into::into));
    let location = Location { directory: start.join(runner.input("directory").unwrap_or(".")), config };
    let step = Step::new(&runner, &location);
    block_on(async {
        match (runner.event()?, runner.input("step")) {
            (Event::Plan(proposal), Some("select")) => matrix::select(&step?, &proposal),
            (Event::Plan(proposal), Some("plan")) => matrix::plan(&step?, &proposal).await,
            (Event::Plan(proposal), Some("report") | None) => proposal::report(&runner, step, &proposal).await,
            (Event::Rollout(request), name @ (Some("prepare" | "drift" | "wave") | None)) => {
                let made = async { rollout::run(&step?, request, name).await }.await;
                made.or_else(|error| {
                    publish::show(&runner, &mut failure(error))?;
                    bail!("the run failed, as the report above says")
                })
            }
            (Event::Forget(units), Some("prepare") | None) => {
                let step = step?;
                rollout::ensure_main_branch(&step, &*step.project.config(&*step.project.tree(None)?)?)?;
                ledger::forget(&step.project, true, &units)
            }
            (Event::Comment(comment), None) => comments::obey(&step?, &comment).await,
            (_, name) => bail!(
                "there is no step `{}` for this event\n  fix: run `fleetrun workflows`, or remove the `step` input",
                name.unwrap_or_default()
            ),
        }
    })
}

impl<'a> Step<'a> {
    fn new(runner: &'a Runner<'a>, location: &Location) -> Result<Self> {
        let mut project = Project::open(location)?;
        project.repository.remote.login = runner.token().map(|token| (runner.server().to_owned(), token));
        let variables: BTreeMap<String, String> = match runner.input("vars") {
            Some(text) => serde_json::from_str(text)
                .context("the `vars` input is not a JSON map of texts\n  fix: pass ${{ toJSON(vars) }}")?,
            None => BTreeMap::new(),
        };
        let env = runner.env_for_tools();
        let minutes = runner.number("timeout-minutes")?;
        Ok(Self {
            runner,
            commit: project
                .repository
                .commit("HEAD")
                .context("nothing is checked out\n  fix: run actions/checkout first")?,
            options: RunOptions {
                template_env: TemplateEnv::new(&env, variables),
                env,
                jobs: runner.number("jobs")?,
                timeout: minutes.map(|minutes| Duration::from_secs((minutes.get() as u64).saturating_mul(60))),
            },
            handoff_key: runner.input("handoff-key").map(Into::into),
            scratch: Some(project.home_folder().join(".fleetrun")).filter(|scratch| !scratch.exists()),
            project,
        })
    }

    fn cipher(&self) -> Result<Cipher> {
        Cipher::new(self.handoff_key.clone(), self.commit.clone())
    }

    /// The cipher refuses a key that could be guessed.
    fn hash_key(&self) -> Result<HashKey> {
        self.cipher().map(|_| HashKey::shared(self.handoff_key.as_ref()))
    }

    fn artifacts(&self) -> Result<Artifacts> {
        Artifacts::of(self.runner)?.context("the runner offers no artifact service\n  fix: run fleetrun as an action, not in a `run:` step; on GitHub Enterprise Server, use one job")
    }
}

impl Drop for Step<'_> {
    /// The container writes as root, and a self-hosted runner could not clean that up.
    fn drop(&mut self) {
        self.scratch.iter().for_each(|scratch| storage::remove_all_but_states(scratch));
    }
}

/// The report of a run that could not be made.
fn failure(error: anyhow::Error) -> Report {
    match error.downcast::<Refusal>() {
        Ok(Refusal(problems)) => Report { problems, ..Report::default() },
        Err(error) => Report { failure: Some(format!("{error:#}")), ..Report::default() },
    }
}
