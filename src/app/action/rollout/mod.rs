//! A run on the main branch. Jobs that keep the ledger (`prepare`, `gate`) alternate with jobs that run the tool
//! (`wave`), and pass the run's state along as an artifact. In one job, the same steps follow each other.

mod approval;
mod begin;
mod collect;
mod fleets;
mod next_run;
mod prepare;
mod queued_pause;
mod report;
mod reserve;
mod signals;
mod surroundings;
mod unsaved;
mod variables;
mod wake_up;
mod wave;

use std::{ops::ControlFlow, rc::Rc};

use anyhow::{Context, Result, ensure};

use self::fleets::Fleets;
use super::{output, step::Step};
use crate::{
    app::{
        Exit, driver::recorder::Recorder, notices::Messenger, project::refuse_errors, standings,
    },
    formats::{
        artifacts::{ResultFile, RunStateFile},
        job_output,
        step_input::StepName,
    },
    model::problem::Problem,
    repo::{affected::filter::Filter, check, config::Config, fleet::Fleet},
    report::{
        Report,
        workflows::{self, WorkflowKind},
    },
    rollout::{
        gate,
        history::Actor,
        ledger::Ledger,
        request::{RequestKind, RunRequest},
        run::Layout,
    },
    system::{
        github::{
            api::Api,
            artifacts::{Artifacts, Needed},
        },
        secrets,
        store::branch::{Branch, BranchStore},
        terminal,
    },
};

struct Rollout<'a> {
    step: &'a Step<'a>,
    /// Of the commit that is checked out.
    fleet: Rc<Fleet>,
    fleets: &'a Fleets<'a>,
    warnings: Vec<Problem>,
    branch: &'a Branch,
    /// The recorder's ledger is empty until the first refresh.
    recorder: Recorder<'a>,
    api: Api,
    filter: Filter,
    layout: Layout,
}

pub fn ensure_main_branch(step: &Step<'_>, config: &Config) -> Result<()> {
    let branch = &config.github.branch;
    let reference = step.runner.require("GITHUB_REF")?;
    ensure!(
        reference.strip_prefix("refs/heads/") == Some(branch),
        "only {branch} is applied, and this run is for {reference}\n  fix: run it on {branch}, or set `github.branch`"
    );
    Ok(())
}

pub async fn run(step: &Step<'_>, mut request: RunRequest) -> Result<Exit> {
    let name = step.input.name;
    let layout = if name.is_some() {
        Layout::Matrix
    } else {
        Layout::OneJob
    };
    match name {
        Some(StepName::Drift) => request.kind = RequestKind::Drift,
        Some(StepName::WakeUp) => request.kind = RequestKind::Apply,
        _ => {}
    }
    let project = &step.project;
    // The commit is read, since set-up steps may have written to the working tree of one job and not another.
    let fleet = project.fleet(Some(&step.commit))?;
    let template_env = if layout == Layout::OneJob {
        &step.options.template_env
    } else {
        &Default::default()
    };
    let mut problems = check::before_running(&fleet, None, template_env);
    if layout == Layout::Matrix && step.input.state.is_none() {
        let kind = if request.kind == RequestKind::Drift {
            WorkflowKind::Drift
        } else {
            WorkflowKind::Apply
        };
        problems.extend(workflows::staleness(
            &fleet,
            project.config_file().as_deref(),
            kind,
        )?);
    }
    if request.kind == RequestKind::Apply && layout == Layout::OneJob {
        problems.extend(workflows::keys_that_one_job_cannot_keep(&fleet.config));
    }
    let warnings = refuse_errors(problems)?;
    let fleets = Fleets::new(project, fleet);
    let branch = project.branch()?;
    let page = |ledger: &Ledger| {
        Some(standings::page_of(
            project,
            &*fleets.head_of(ledger).ok()?,
            ledger,
        ))
    };
    let store = BranchStore {
        branch: &branch,
        page: Box::new(page),
    };
    let rollout = Rollout {
        step,
        fleet: fleets.checked_out.clone(),
        fleets: &fleets,
        warnings,
        branch: &branch,
        recorder: Recorder::new(&store, Ledger::default(), Actor::default()),
        api: step.runner.api()?,
        filter: Filter::new(&request.only)?,
        layout,
    };
    match name {
        None => rollout.in_one_job(request).await,
        Some(StepName::Next) => rollout.start_next_run(request).await,
        Some(StepName::WakeUp) => rollout.wake_up_job().await,
        Some(StepName::Gate) => rollout.gate_job().await,
        Some(StepName::Wave) => rollout.wave_job().await,
        Some(_) => rollout.prepare_job(request).await,
    }
}

impl Rollout<'_> {
    async fn in_one_job(&self, request: RunRequest) -> Result<Exit> {
        let Some(mut file) = self.begin(request.clone()).await? else {
            return self.report_replaced(&request);
        };
        let mut results = Vec::new();
        let mut position = 0;
        loop {
            if let ControlFlow::Break(exit) = self.prepare(&mut file, results, position).await? {
                return Ok(exit);
            }
            results = match &file.state.next_job {
                Some(job) => vec![self.wave(&file, job, 0).await],
                None => Vec::new(),
            };
            position += 1;
        }
    }

    async fn prepare_job(&self, request: RunRequest) -> Result<Exit> {
        let runner = self.step.runner;
        let attempt = runner.run_id().attempt;
        let position = self
            .step
            .input
            .wave
            .context("the `step` input names no wave")?
            .get()
            - 1;
        let (mut file, results) = match &self.step.input.state {
            Some(name) => {
                let mut file = self.download_state().await?;
                let results = self.download_results(name, &file.state).await?;
                let is_run_again = RunStateFile::attempt_in(name) != Some(attempt);
                if is_run_again && file.state.is_applying() {
                    return self.ask_afresh(&mut file, results).await;
                }
                (file, results)
            }
            None => match self.begin(request.clone()).await? {
                Some(file) => (file, Vec::new()),
                None => return self.report_replaced(&request),
            },
        };
        if let ControlFlow::Break(exit) = self.prepare(&mut file, results, position).await? {
            return Ok(exit);
        }
        let name = RunStateFile::artifact_name(&runner.project(), position, attempt);
        secrets::scrub(&mut file.state.outcomes);
        self.artifacts()?
            .upload(
                &name,
                &[(RunStateFile::NAME, &file.write()?)],
                Needed::ByARollout,
            )
            .await?;
        let state = &file.state;
        let phase = state.next_job.as_ref().map_or("", |job| job.phase().name());
        runner.write_outputs(&[("state", name), ("phase", phase.into())])?;
        if let Some(job) = &state.next_job {
            let has_a_gate =
                job.reservation.is_some() && self.fleet.config.waves[position].gate.is_some();
            let is_closed = has_a_gate && !gate::is_passed(job, &self.recorder.ledger());
            runner.write_outputs(&[
                (
                    "jobs",
                    job_output::write(&workflows::jobs::wave_entries(&self.fleet, job).to_string()),
                ),
                ("attempt", attempt.to_string()),
                ("gate", if is_closed { "closed" } else { "open" }.into()),
            ])?;
        }
        Ok(Exit::Success)
    }

    async fn wave_job(&self) -> Result<Exit> {
        let runner = self.step.runner;
        let file = self.download_state().await?;
        let job = file
            .state
            .next_job
            .as_ref()
            .context("this wave has nothing to do")?;
        ensure!(
            job.reservation.is_none() || job.attempt == runner.run_id().attempt,
            "an apply is not run again in the same run\n  fix: re-run all failed jobs, which starts a new run"
        );
        let index = self
            .step
            .input
            .job
            .as_deref()
            .and_then(workflows::jobs::index_in);
        let index = index
            .filter(|index| *index < job.count())
            .context("the `step` input names no job of this wave")?;
        let result = self.wave(&file, &job.part(index), index).await?;
        let name = format!(
            "{}{}",
            ResultFile::artifact_prefix(self.state_artifact()?, index),
            runner.run_id().attempt
        );
        self.artifacts()?
            .upload(
                &name,
                &[(ResultFile::NAME, &result.write(&self.step.commit)?)],
                Needed::ByARollout,
            )
            .await?;
        let is_stopped = result.results.is_declined
            || result
                .results
                .health
                .is_some_and(|health| !health.result.has_passed);
        let report = Report {
            outcomes: result
                .results
                .units
                .into_iter()
                .map(|unit| unit.outcome)
                .collect(),
            applied: file.state.is_applying(),
            is_drift: file.state.request.kind == RequestKind::Drift,
            ..Report::default()
        };
        terminal::print_report(&report)?;
        Ok(if is_stopped {
            Exit::Failure
        } else {
            Exit::of(&report)
        })
    }

    fn artifacts(&self) -> Result<Artifacts> {
        self.step.artifacts().map(Artifacts::patient)
    }

    fn state_artifact(&self) -> Result<&str> {
        self.step
            .input
            .state
            .as_deref()
            .context("the `step` input names no artifact of this run")
    }

    async fn download_state(&self) -> Result<RunStateFile> {
        let artifacts = self.artifacts()?;
        let name = self.state_artifact()?;
        let read = async {
            let listed = artifacts.list().await?;
            let artifact = listed
                .iter()
                .find(|listed| listed.name == name)
                .context("it is gone")?;
            RunStateFile::read(
                &artifacts.download(artifact, RunStateFile::NAME).await?,
                &self.step.commit,
            )
        };
        read.await
            .with_context(|| format!("cannot read the artifact {name}; re-run all jobs"))
    }

    /// The run of the newer commit applies all that this one would have.
    fn report_replaced(&self, request: &RunRequest) -> Result<Exit> {
        if self.layout == Layout::Matrix && request.is_plain() {
            terminal::print("A newer commit has been seen, and its run goes on.")?;
            return Ok(Exit::Success);
        }
        let failure = Some(
            "This run is superseded: a newer commit has been seen, and an older one is never applied over it.".into(),
        );
        output::show(
            self.step.runner,
            &mut Report {
                failure,
                ..Report::default()
            },
        )?;
        Ok(Exit::Failure)
    }

    /// The fleet of the ledger's head, as the recorder last saw it.
    fn head(&self) -> Result<Rc<Fleet>> {
        self.fleets.head_of(&self.recorder.ledger())
    }

    fn messenger<'m>(&'m self, head: &'m Fleet) -> Messenger<'m> {
        let runner = self.step.runner;
        Messenger {
            head,
            env: runner.0,
            api: Some(&self.api),
            run_url: runner.run_url(),
        }
    }

    /// The subject of a commit on the ledger's branch.
    fn subject(&self, what: &str) -> String {
        format!(
            "{what} at {}, in run {}",
            self.step.commit.short(),
            self.step.runner.run_id().run
        )
    }
}
