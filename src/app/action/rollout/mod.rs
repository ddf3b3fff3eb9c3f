//! A run on the main branch. Jobs that keep the ledger (`prepare`, `gate`) alternate with jobs that run the tool
//! (`wave`), and pass the rollout's progress along as an artifact. In one job, the same steps follow each other.

mod approval;
mod assign;
mod begin;
mod collect;
mod guard;
mod next_run;
mod prepare;
mod report;
mod take_over;
mod unsaved;
mod variables;
mod wave;

use std::{cell::RefCell, ops::ControlFlow, rc::Rc};

use anyhow::{Context, Result, ensure};

use super::{output, step::Step};
use crate::{
    app::{Exit, project::refuse_errors, standings},
    formats::{
        step_input::StepName,
        v1::artifacts::{ProgressFile, ResultFile},
    },
    model::{id::CommitId, problem::Problem},
    repo::{affected::filter::Filter, check, config::Config, fleet::Fleet},
    report::{
        Report,
        workflows::{self, WorkflowKind},
    },
    rollout::{
        gate,
        history::HistoryEvent,
        ledger::Ledger,
        request::{RequestKind, RunRequest},
    },
    system::{
        github::{api::Api, artifacts::Artifacts},
        secrets,
        store::branch::Branch,
        terminal,
    },
};

struct Rollout<'a> {
    step: &'a Step<'a>,
    /// Of the commit that is checked out.
    fleet: Rc<Fleet>,
    /// Of the newest other commit that was needed.
    other_fleet: RefCell<Option<Rc<Fleet>>>,
    warnings: Vec<Problem>,
    branch: Branch,
    api: Api,
    filter: Filter,
    layout: Layout,
}

/// The jobs that the workflow has.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    /// It has a concurrency group as its lock, and nothing goes on after it.
    OneJob,
    /// The generated workflow, with a matrix of jobs for each wave. It can also start and cancel runs.
    Matrix,
}

pub fn ensure_main_branch(step: &Step<'_>, config: &Config) -> Result<()> {
    let (branch, reference) = (&config.github.branch, step.runner.require("GITHUB_REF")?);
    ensure!(
        reference.strip_prefix("refs/heads/") == Some(branch),
        "only {branch} is applied, and this run is for {reference}\n  fix: run it on {branch}, or set `github.branch`"
    );
    Ok(())
}

pub async fn run(step: &Step<'_>, mut request: RunRequest) -> Result<Exit> {
    let name = step.input.name;
    let layout = if name.is_some() { Layout::Matrix } else { Layout::OneJob };
    // A schedule wakes the apply workflow up. In any other workflow, it looks for drift.
    match (name, request.kind) {
        (Some(StepName::Drift), _) => request.kind = RequestKind::Drift,
        (Some(StepName::Prepare | StepName::Next), RequestKind::Drift) => request.kind = RequestKind::Apply,
        _ => {}
    }
    let project = &step.project;
    // From the commit, since set-up steps may have written to the working tree of one job and not another.
    let fleet = project.fleet(Some(&step.commit))?;
    let nothing = Default::default();
    let mut problems =
        check::before_running(&fleet, None, if name.is_none() { &step.options.template_env } else { &nothing });
    if name.is_some() && step.input.baton.is_none() {
        let kind = if request.kind == RequestKind::Drift { WorkflowKind::Drift } else { WorkflowKind::Apply };
        problems.extend(workflows::staleness(&fleet, project.config_file().as_deref(), kind)?);
    }
    if request.kind == RequestKind::Apply && layout == Layout::OneJob {
        problems.extend(workflows::keys_that_one_job_cannot_keep(&fleet.config));
    }
    let rollout = Rollout {
        step,
        warnings: refuse_errors(problems)?,
        branch: project.branch()?,
        api: step.runner.api()?,
        filter: Filter::new(&request.only)?,
        layout,
        fleet: Rc::new(fleet),
        other_fleet: RefCell::default(),
    };
    match name {
        None => rollout.in_one_job(request).await,
        Some(StepName::Next) => rollout.start_next_run(request).await,
        Some(StepName::Gate) => rollout.gate_job().await,
        Some(StepName::Wave) => rollout.wave_job().await,
        Some(_) => rollout.prepare_job(request).await,
    }
}

impl Rollout<'_> {
    async fn in_one_job(&self, request: RunRequest) -> Result<Exit> {
        let Some(mut file) = self.begin(request.clone()).await? else { return self.report_superseded(&request) };
        let (mut results, mut position) = (Vec::new(), 0);
        loop {
            if let ControlFlow::Break(exit) = self.prepare(&mut file, results, position).await? {
                return Ok(exit);
            }
            results = match &file.progress.next_job {
                Some(job) => vec![self.wave(&file, job, 0).await],
                None => Vec::new(),
            };
            position += 1;
        }
    }

    async fn prepare_job(&self, request: RunRequest) -> Result<Exit> {
        let (runner, attempt) = (self.step.runner, self.step.runner.run_id().attempt);
        let position = self.step.input.wave.context("the `step` input names no wave")?.get() - 1;
        let (mut file, results) = match &self.step.input.baton {
            Some(name) => {
                let mut file = self.download_progress().await?;
                let results = self.download_results(name, &file.progress).await?;
                let is_run_again = ProgressFile::attempt_in(name) != Some(attempt);
                if is_run_again && file.progress.is_applying() {
                    return self.ask_afresh(&mut file, results).await;
                }
                (file, results)
            }
            None => match self.begin(request.clone()).await? {
                Some(file) => (file, Vec::new()),
                None => return self.report_superseded(&request),
            },
        };
        if let ControlFlow::Break(exit) = self.prepare(&mut file, results, position).await? {
            return Ok(exit);
        }
        let name = ProgressFile::artifact_name(&runner.project(), position, attempt);
        secrets::scrub(&mut file.progress.outcomes);
        self.artifacts()?.upload(&name, &[(ProgressFile::NAME, &file.write()?)]).await?;
        let progress = &file.progress;
        let phase = progress.next_job.as_ref().map_or("", |job| job.phase().name());
        runner.write_outputs(&[("baton", name), ("phase", phase.into())])?;
        if let Some(job) = &progress.next_job {
            let has_a_gate = job.assignment.is_some() && self.fleet.config.waves[position].gate.is_some();
            let is_closed = has_a_gate && !gate::is_passed(job, progress, &self.branch.read()?);
            runner.write_outputs(&[
                ("jobs", workflows::jobs::wave_entries(&self.fleet, job).to_string()),
                ("attempt", attempt.to_string()),
                ("gate", if is_closed { "closed" } else { "open" }.into()),
            ])?;
        }
        Ok(Exit::Success)
    }

    async fn wave_job(&self) -> Result<Exit> {
        let (runner, file) = (self.step.runner, self.download_progress().await?);
        let job = file.progress.next_job.as_ref().context("this wave has nothing to do")?;
        ensure!(
            job.assignment.is_none() || job.attempt == runner.run_id().attempt,
            "an apply is not run again in the same run\n  fix: re-run all failed jobs, which starts a new run"
        );
        let index = self.step.input.job.as_deref().and_then(workflows::jobs::index_in);
        let index = index.filter(|index| *index < job.count()).context("the `step` input names no job of this wave")?;
        let result = self.wave(&file, &job.part(index), index).await?;
        let name =
            format!("{}{}", ResultFile::artifact_prefix(self.progress_artifact()?, index), runner.run_id().attempt);
        self.artifacts()?.upload(&name, &[(ResultFile::NAME, &result.write(&self.step.commit)?)]).await?;
        let is_stopped = result.results.is_declined || result.results.health.is_some_and(|health| !health.has_passed);
        let report = Report {
            outcomes: result.results.units.into_iter().map(|unit| unit.outcome).collect(),
            applied: file.progress.is_applying(),
            is_drift: file.progress.request.kind == RequestKind::Drift,
            ..Report::default()
        };
        terminal::print_report(&report)?;
        Ok(if is_stopped { Exit::Failure } else { Exit::of(&report) })
    }

    fn artifacts(&self) -> Result<Artifacts> {
        self.step.artifacts().map(Artifacts::patient)
    }

    fn progress_artifact(&self) -> Result<&str> {
        self.step.input.baton.as_deref().context("the `step` input names no artifact of this run")
    }

    async fn download_progress(&self) -> Result<ProgressFile> {
        let (artifacts, name) = (self.artifacts()?, self.progress_artifact()?);
        let read = async {
            let listed = artifacts.list().await?;
            let own = listed.iter().find(|artifact| artifact.name == name).context("it is gone")?;
            ProgressFile::read(&artifacts.download(own, ProgressFile::NAME).await?, &self.step.commit)
        };
        read.await.with_context(|| format!("cannot read the artifact {name}; re-run all jobs"))
    }

    /// The run of the newer commit applies all that this one would have.
    fn report_superseded(&self, request: &RunRequest) -> Result<Exit> {
        if self.layout == Layout::Matrix && request.is_plain() {
            return terminal::print("A newer commit has been seen, and its run goes on.").map(|()| Exit::Success);
        }
        let failure = Some(
            "This run is superseded: a newer commit has been seen, and an older one is never applied over it.".into(),
        );
        output::show(self.step.runner, &mut Report { failure, ..Report::default() }).map(|()| Exit::Failure)
    }

    fn fleet_at(&self, commit: &CommitId) -> Result<Rc<Fleet>> {
        let at_hand = [Some(self.fleet.clone()), self.other_fleet.borrow().clone()];
        if let Some(fleet) = at_hand.into_iter().flatten().find(|fleet| fleet.tree.commit.as_ref() == Some(commit)) {
            return Ok(fleet);
        }
        let project = &self.step.project;
        let fleet = Rc::new(project.fleet(Some(&project.fetch_commit(commit)?))?);
        Ok(self.other_fleet.borrow_mut().insert(fleet).clone())
    }

    /// An apply works towards the newest commit that any run has seen, which may be newer than its own.
    fn head(&self, ledger: &Ledger) -> Result<Rc<Fleet>> {
        self.fleet_at(ledger.head().and_then(|head| head.commit.as_ref()).unwrap_or(&self.step.commit))
    }

    fn update<T>(&self, what: &str, change: impl FnMut(&mut Ledger) -> Result<T>) -> Result<(Ledger, T)> {
        self.update_with(what, &[], change)
    }

    /// Changes the ledger, and with it the page that its branch shows.
    fn update_with<T>(
        &self,
        what: &str,
        events: &[HistoryEvent],
        change: impl FnMut(&mut Ledger) -> Result<T>,
    ) -> Result<(Ledger, T)> {
        let page = |ledger: &Ledger| Some(standings::page_of(&self.step.project, &*self.head(ledger).ok()?, ledger));
        let message = format!("{what} at {}, in run {}", self.step.commit.short(), self.step.runner.run_id().run);
        self.branch.update(&message, change, page, events)
    }
}
