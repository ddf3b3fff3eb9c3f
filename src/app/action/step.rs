//! One step of a workflow: its checkout, its inputs, and the services of its runner.

use std::{
    collections::BTreeMap,
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use secrecy::SecretString;

use crate::{
    app::project::{Project, ProjectLocation},
    formats::{
        step_input::{StepInput, StepName},
        v1::handoff::Handoff,
    },
    model::id::CommitId,
    repo::config::template::TemplateEnv,
    system::{
        clock,
        git::remote::Depth,
        github::{artifacts::Artifacts, cache::ActionsCache, event::PlanEvent, runner::Runner},
        workdir::storage,
    },
    worker::RunOptions,
};

/// GitHub kills a job on a hosted runner after 360 minutes, whatever the workflow says.
const HOSTED_MINUTES: usize = 345;
/// A self-hosted job may last for days, but after 24 hours its token can no longer report what it has done.
const SELF_HOSTED_MINUTES: usize = 24 * 60 - 15;

/// What every step starts from.
pub struct Step<'a> {
    pub runner: &'a Runner<'a>,
    pub input: &'a StepInput,
    pub project: Project,
    pub commit: CommitId,
    pub options: RunOptions,
    /// The input `vars`, or what the `vars-file` holds.
    pub variables_json: Option<String>,
    pub handoff_key: Option<SecretString>,
    /// The folder `.fleetrun`, which the step cleans up. `None` if the folder was there before the step.
    scratch: Option<PathBuf>,
}

impl<'a> Step<'a> {
    pub fn new(
        runner: &'a Runner<'a>,
        input: &'a StepInput,
        location: &ProjectLocation,
    ) -> Result<Self> {
        let mut project = Project::open(location)?;
        project.repository.remote.login = runner
            .token()
            .map(|token| (runner.server().to_owned(), token));
        let variables_json = match runner.input("vars-file") {
            Some(file) => Some(
                fs::read_to_string(file)
                    .with_context(|| format!("cannot read the `vars-file` {file}"))?,
            ),
            None => runner.input("vars").map(Into::into),
        };
        let variables: BTreeMap<String, Option<String>> = match &variables_json {
            Some(text) => serde_json::from_str(text).context(
                "the `vars` input is not a JSON map of texts\n  fix: pass ${{ toJSON(vars) }}",
            )?,
            None => BTreeMap::new(),
        };
        let env = runner.env_for_tools();
        // An empty value is how a workflow passes a variable that is not defined.
        let variables = variables
            .into_iter()
            .filter_map(|(name, value)| Some((name, value.filter(|text| !text.is_empty())?)));
        Ok(Self {
            runner,
            input,
            commit: project
                .repository
                .commit("HEAD")
                .context("nothing is checked out\n  fix: run actions/checkout first")?,
            options: RunOptions {
                template_env: TemplateEnv::new(&env, variables),
                env,
                jobs: runner.number("jobs")?,
                deadline: deadline(runner)?,
                actions_cache: ActionsCache::of(runner)?.map(Arc::new),
            },
            variables_json,
            handoff_key: runner.input("handoff-key").map(Into::into),
            scratch: Some(project.scratch_folder()).filter(|scratch| !scratch.exists()),
            project,
        })
    }

    /// A re-run is given the merge commit of its first attempt. It plans the merge into today's base instead.
    pub fn for_plan(
        runner: &'a Runner<'a>,
        input: &'a StepInput,
        location: &ProjectLocation,
        event: &PlanEvent,
    ) -> Result<Self> {
        let mut step = Self::new(runner, input, location)?;
        let PlanEvent::PullRequest {
            number,
            base_branch: Some(branch),
            head,
            ..
        } = event
        else {
            return Ok(step);
        };
        let repository = &step.project.repository;
        let remote = &repository.remote;
        let chooses = matches!(input.name, None | Some(StepName::Select));
        let is_open = || {
            anyhow::Ok(
                remote
                    .resolve(&format!("refs/pull/{number}/merge"))?
                    .is_some(),
            )
        };
        let base = if chooses && runner.run_id().attempt > 1 && is_open()? {
            remote.tip(branch)?
        } else {
            input.base.as_deref().map(CommitId::new)
        };
        let parents = repository.parents(&step.commit)?;
        if let Some(base) = base
            && let [old_base, merged] = parents.as_slice()
            && merged == head
            && base != *old_base
        {
            step.commit = remote.check_out_merge(&base, head)?;
            step.project.repository = repository.reopen()?;
        }
        Ok(step)
    }

    pub fn handoff(&self) -> Result<Handoff> {
        Handoff::new(self.handoff_key.clone(), self.commit.clone())
    }

    /// The commit to compare with, fetched if the checkout is shallow.
    pub fn base(&self, event: &PlanEvent) -> Result<CommitId> {
        let project = &self.project;
        let checked_out = &self.commit;
        match (event, project.repository.parents(checked_out)?.as_slice()) {
            // In a merge queue the checkout is built on the base.
            (PlanEvent::MergeGroup { base }, _) => project.fetch_commit(base),
            // On the merge commit its first parent is the true base; the event's may be stale.
            (PlanEvent::PullRequest { head, .. }, [base, merged])
                if merged == head && head != checked_out =>
            {
                project.fetch_commit(base)
            }
            (PlanEvent::PullRequest { base, .. }, _) => {
                project.merge_base(base.as_str(), None).or_else(|_| {
                    project
                        .repository
                        .remote
                        .fetch(&[base, checked_out], Depth::Whole)?;
                    let fetched = project.repository.reopen()?;
                    fetched.merge_base(&fetched.commit(base.as_str())?, checked_out)
                })
            }
        }
    }

    pub fn artifacts(&self) -> Result<Artifacts> {
        Artifacts::of(self.runner)?.context("the runner offers no artifact service\n  fix: run fleetrun as an action, not in a `run:` step; on GitHub Enterprise Server, use one job")
    }
}

/// When to interrupt the tool.
fn deadline(runner: &Runner<'_>) -> Result<Option<Instant>> {
    let is_hosted = runner.get("RUNNER_ENVIRONMENT") == Some("github-hosted");
    let most = if is_hosted {
        HOSTED_MINUTES
    } else {
        SELF_HOSTED_MINUTES
    };
    let minutes = runner
        .number("timeout-minutes")?
        .map_or(most, |minutes| minutes.get().min(most));
    let spent = runner.number("job-started")?.map_or(0, |started| {
        clock::now().0.saturating_sub(started.get() as u64)
    });
    let seconds_left = (minutes as u64).saturating_mul(60).saturating_sub(spent);
    Ok(Instant::now().checked_add(Duration::from_secs(seconds_left)))
}

impl Drop for Step<'_> {
    /// The container writes as root, and a self-hosted runner could not clean up the scratch folder.
    fn drop(&mut self) {
        if let Some(scratch) = &self.scratch {
            storage::remove_all_but_states(scratch);
        }
    }
}
