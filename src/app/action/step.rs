//! One step of a workflow: its checkout, its inputs, and the services of its runner.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use secrecy::SecretString;

use crate::{
    app::project::{Location, Project},
    formats::v1::handoff::Handoff,
    model::id::CommitId,
    repo::config::template::TemplateEnv,
    system::{
        git::remote::Depth,
        github::{artifacts::Artifacts, event::PlanEvent, runner::Runner},
        workdir::storage,
    },
    worker::RunOptions,
};

/// What every step starts from.
pub struct Step<'a> {
    pub runner: &'a Runner<'a>,
    pub project: Project,
    pub commit: CommitId,
    pub options: RunOptions,
    pub handoff_key: Option<SecretString>,
    /// `.fleetrun`, unless it was there before.
    scratch: Option<PathBuf>,
}

impl<'a> Step<'a> {
    pub fn new(runner: &'a Runner<'a>, location: &Location) -> Result<Self> {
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

    pub fn handoff(&self) -> Result<Handoff> {
        Handoff::new(self.handoff_key.clone(), self.commit.clone())
    }

    /// The commit to compare with, fetched if the checkout is shallow.
    pub fn base(&self, event: &PlanEvent) -> Result<CommitId> {
        let (project, checked_out) = (&self.project, &self.commit);
        match (event, project.repository.parents(checked_out)?.as_slice()) {
            // In a merge queue the checkout is built on the base.
            (PlanEvent::MergeGroup { base }, _) => project.fetch_commit(base),
            // On the merge commit its first parent is the true base; the event's may be stale.
            (PlanEvent::PullRequest { head, .. }, [base, merged]) if merged == head && head != checked_out => {
                project.fetch_commit(base)
            }
            (PlanEvent::PullRequest { base, .. }, _) => project.merge_base(base.as_str(), None).or_else(|_| {
                project.repository.remote.fetch(&[base, checked_out], Depth::Whole)?;
                let fetched = project.repository.reopen()?;
                fetched.merge_base(&fetched.commit(base.as_str())?, checked_out)
            }),
        }
    }

    pub fn artifacts(&self) -> Result<Artifacts> {
        Artifacts::of(self.runner)?.context("the runner offers no artifact service\n  fix: run fleetrun as an action, not in a `run:` step; on GitHub Enterprise Server, use one job")
    }
}

impl Drop for Step<'_> {
    /// The container writes as root, and a self-hosted runner could not clean that up.
    fn drop(&mut self) {
        self.scratch.iter().for_each(|scratch| storage::remove_all_but_states(scratch));
    }
}
