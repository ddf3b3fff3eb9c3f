//! A run on the main branch. Jobs that keep the ledger (`prepare`) alternate with jobs that run the tool
//! (`wave`), and pass the rollout's progress along as an artifact. In one job, the same steps follow each other.

mod begin;
mod prepare;
mod report;
mod unsaved;
mod variables;
mod wave;

use std::{cell::RefCell, ops::ControlFlow, rc::Rc};

use anyhow::{Context, Result, ensure};

use super::{output, step::Step};
use crate::{
    app::{Exit, commands::status, project::refuse_errors},
    formats::v1::artifacts::{ProgressFile, ResultFile},
    model::{id::CommitId, problem::Problem},
    repo::{affected::filter::Filter, check, config::Config, fleet::Fleet},
    report::{Report, workflows, workflows::Kind},
    rollout::{
        ledger::Ledger,
        wave::{Request, RequestKind},
    },
    system::{github::api::Api, secrets, store::branch::Branch, terminal},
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
    is_one_job: bool,
}

pub fn ensure_main_branch(step: &Step<'_>, config: &Config) -> Result<()> {
    let (branch, reference) = (&config.github.branch, step.runner.require("GITHUB_REF")?);
    ensure!(
        reference.strip_prefix("refs/heads/") == Some(branch),
        "only {branch} is applied, and this run is for {reference}\n  fix: run it on {branch}, or set `github.branch`"
    );
    Ok(())
}

pub async fn run(step: &Step<'_>, mut request: Request, name: Option<&str>) -> Result<Exit> {
    if name == Some("drift") {
        request.kind = RequestKind::Drift;
    }
    let project = &step.project;
    // From the commit, since set-up steps may have written to the working tree of one job and not another.
    let fleet = project.fleet(Some(&step.commit))?;
    let nothing = Default::default();
    let mut problems =
        check::before_running(&fleet, None, if name.is_none() { &step.options.template_env } else { &nothing });
    if name.is_some() && step.runner.input("baton").is_none() {
        let kind = if request.kind == RequestKind::Drift { Kind::Drift } else { Kind::Apply };
        problems.extend(workflows::generate(&fleet, project.config_file().as_deref(), kind)?.staleness(&fleet.tree));
    }
    if request.kind == RequestKind::Apply {
        problems.extend(workflows::keys_that_need_a_schedule(&fleet.config));
    }
    let rollout = Rollout {
        step,
        warnings: refuse_errors(problems)?,
        branch: project.branch()?,
        api: step.runner.api()?,
        filter: Filter::new(&request.only)?,
        is_one_job: name.is_none(),
        fleet: Rc::new(fleet),
        other_fleet: RefCell::default(),
    };
    match name {
        None => rollout.in_one_job(request).await,
        Some("wave") => rollout.wave_job().await,
        Some(_) => rollout.prepare_job(request).await,
    }
}

impl Rollout<'_> {
    async fn in_one_job(&self, request: Request) -> Result<Exit> {
        let Some(mut file) = self.begin(request).await? else { return self.report_superseded() };
        let (mut result, mut position) = (None, 0);
        loop {
            if let ControlFlow::Break(exit) = self.prepare(&mut file, result.take(), position).await? {
                return Ok(exit);
            }
            if let Some(job) = &file.progress.next_job {
                result = Some(self.wave(&file, job).await);
            }
            position += 1;
        }
    }

    async fn prepare_job(&self, request: Request) -> Result<Exit> {
        let (runner, commit) = (self.step.runner, &self.step.commit);
        let position = runner.number("wave")?.context("the `wave` input is empty")?.get() - 1;
        let mut file = match runner.input("baton") {
            Some(name) => self.download_progress(name).await?,
            None => match self.begin(request).await? {
                Some(file) => file,
                None => return self.report_superseded(),
            },
        };
        let (artifacts, mut result) = (self.step.artifacts()?, None);
        if let Some(name) = runner.input("baton").filter(|_| file.progress.next_job.is_some()) {
            let read =
                artifacts.latest(&artifacts.list().await?, &ResultFile::artifact_prefix(name), ResultFile::NAME).await;
            result = Some(read.and_then(|bytes| ResultFile::read(&bytes, commit)));
        }
        if let ControlFlow::Break(exit) = self.prepare(&mut file, result, position).await? {
            return Ok(exit);
        }
        let name = ProgressFile::artifact_name(&runner.project(), position, runner.run_id().attempt);
        secrets::scrub(&mut file.progress.outcomes);
        artifacts.upload(&name, &[(ProgressFile::NAME, &file.write()?)]).await?;
        let phase = file.progress.next_job.as_ref().map_or("", |job| job.phase().name());
        runner.write_outputs(&[("baton", name), ("phase", phase.into())]).map(|()| Exit::Success)
    }

    async fn wave_job(&self) -> Result<Exit> {
        let runner = self.step.runner;
        let name = runner.input("baton").context("the `baton` input is empty")?;
        let file = self.download_progress(name).await?;
        let result = self.wave(&file, file.progress.next_job.as_ref().context("this wave has nothing to do")?).await?;
        let name = format!("{}{}", ResultFile::artifact_prefix(name), runner.run_id().attempt);
        self.step.artifacts()?.upload(&name, &[(ResultFile::NAME, &result.write(&self.step.commit)?)]).await?;
        let report = Report {
            outcomes: result.results.units.into_iter().map(|unit| unit.outcome).collect(),
            applied: file.progress.is_applying(),
            is_drift: file.progress.request.kind == RequestKind::Drift,
            ..Report::default()
        };
        terminal::print_report(&report)?;
        Ok(Exit::of(&report))
    }

    async fn download_progress(&self, name: &str) -> Result<ProgressFile> {
        let artifacts = self.step.artifacts()?;
        let read = async {
            let listed = artifacts.list().await?;
            let own = listed.iter().find(|artifact| artifact.name == name).context("it is gone")?;
            ProgressFile::read(&artifacts.download(own, ProgressFile::NAME).await?, &self.step.commit)
        };
        read.await.with_context(|| format!("cannot read the artifact {name}; re-run all jobs"))
    }

    /// The run of the newer commit applies all that this one would have.
    fn report_superseded(&self) -> Result<Exit> {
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

    /// Changes the ledger, and with it the page that its branch shows.
    fn update<T>(&self, what: &str, change: impl FnMut(&mut Ledger) -> Result<T>) -> Result<(Ledger, T)> {
        let page = |ledger: &Ledger| Some(status::page_of(&self.step.project, &*self.head(ledger).ok()?, ledger));
        let message = format!("{what} at {}, in run {}", self.step.commit.short(), self.step.runner.run_id().run);
        self.branch.update(&message, change, page)
    }
}
