//! A run on the main branch. Jobs that keep the ledger (`prepare`) alternate with jobs that run the tool
//! (`wave`), and pass a baton along as an artifact. In one job, the same steps follow each other.

mod announce;
mod begin;
mod prepare;
mod unsaved;
mod variables;
mod wave;

use anyhow::{Context, Result, ensure};

use super::{Step, publish};
use crate::{
    app::{Exit, commands::ledger, project::refuse_errors},
    model::problem::Problem,
    repo::{affected::filter::Filter, check, config::Config, fleet::Fleet},
    report::{
        self, Report,
        workflows::{self, Kind},
    },
    rollout::{
        baton::{Baton, Request, Task, WaveResult},
        book::Book,
    },
    system::{github::api::Api, secrets, store::branch::Branch, terminal},
};

const BATON: &str = "baton.json";
const RESULT: &str = "result.json";
/// GitHub stops rendering a page at about half a megabyte.
const MAX_PAGE_ROWS: usize = 2000;

struct Rollout<'a> {
    step: &'a Step<'a>,
    fleet: Fleet,
    warnings: Vec<Problem>,
    branch: Branch,
    api: Api,
    filter: Filter,
    is_one_job: bool,
}

/// How a `prepare` step leaves the rollout.
enum Progress {
    GoesOn,
    Over(Exit),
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
        request.task = Task::Drift;
    }
    let project = &step.project;
    // From the commit, since set-up steps may have written to the working tree of one job and not another.
    let fleet = project.fleet(Some(&step.commit))?;
    let nothing = Default::default();
    let mut problems =
        check::before_running(&fleet, None, if name.is_none() { &step.options.template_env } else { &nothing });
    if name.is_some() && step.runner.input("baton").is_none() {
        let kind = if request.task == Task::Drift { Kind::Drift } else { Kind::Apply };
        problems.extend(workflows::generate(&fleet, project.config_file().as_deref(), kind)?.staleness(&fleet.tree));
    }
    let rollout = Rollout {
        step,
        warnings: refuse_errors(problems)?,
        branch: project.branch()?,
        api: step.runner.api()?,
        filter: Filter::new(&request.only)?,
        is_one_job: name.is_none(),
        fleet,
    };
    match name {
        None => rollout.in_one_job(request).await,
        Some("wave") => rollout.wave_job().await,
        Some(_) => rollout.prepare_job(request).await,
    }
}

impl Rollout<'_> {
    async fn in_one_job(&self, request: Request) -> Result<Exit> {
        let Some(mut baton) = self.begin(request).await? else { return self.stand_down() };
        let (mut result, mut position) = (None, 0);
        loop {
            if let Progress::Over(exit) = self.prepare(&mut baton, result.take(), position).await? {
                return Ok(exit);
            }
            if let Some(order) = &baton.order {
                result = Some(self.wave(&baton, order).await);
            }
            position += 1;
        }
    }

    async fn prepare_job(&self, request: Request) -> Result<Exit> {
        let (runner, commit) = (self.step.runner, &self.step.commit);
        let position = runner.number("wave")?.context("the `wave` input is empty")?.get() - 1;
        let (mut baton, mut result) = match runner.input("baton") {
            Some(name) => (self.baton(name).await?, None),
            None => match self.begin(request).await? {
                Some(baton) => (baton, None),
                None => return self.stand_down(),
            },
        };
        let artifacts = self.step.artifacts()?;
        if let Some(name) = runner.input("baton").filter(|_| baton.order.is_some()) {
            let read = artifacts.latest(&artifacts.list().await?, &format!("{name}-result-"), RESULT).await;
            result = Some(read.and_then(|bytes| WaveResult::read(&bytes, commit)));
        }
        if let Progress::Over(exit) = self.prepare(&mut baton, result, position).await? {
            return Ok(exit);
        }
        let name = format!("fleetrun-wave-{}-{}-{}", runner.project().short(), position + 1, runner.run_id().attempt);
        secrets::scrub(&mut baton.outcomes);
        artifacts.upload(&name, &[(BATON, &serde_json::to_vec(&baton)?)]).await?;
        let phase = baton.order.as_ref().map_or("", |order| order.phase().name());
        runner.write_outputs(&[("baton", name), ("phase", phase.into())]).map(|()| Exit::Success)
    }

    async fn wave_job(&self) -> Result<Exit> {
        let runner = self.step.runner;
        let name = runner.input("baton").context("the `baton` input is empty")?;
        let baton = self.baton(name).await?;
        let result = self.wave(&baton, baton.order.as_ref().context("this wave has nothing to do")?).await?;
        let name = format!("{name}-result-{}", runner.run_id().attempt);
        self.step.artifacts()?.upload(&name, &[(RESULT, &serde_json::to_vec(&result)?)]).await?;
        let task = baton.request.task;
        let report = Report {
            outcomes: result.outcomes,
            applied: task == Task::Apply,
            is_drift: task == Task::Drift,
            ..Report::default()
        };
        terminal::print(&report.text())?;
        Ok(Exit::of(&report))
    }

    async fn baton(&self, name: &str) -> Result<Baton> {
        let artifacts = self.step.artifacts()?;
        let read = async {
            let listed = artifacts.list().await?;
            let own = listed.iter().find(|artifact| artifact.name == name).context("it is gone")?;
            Baton::read(&artifacts.download(own, BATON).await?, &self.step.commit)
        };
        read.await.with_context(|| format!("cannot read the artifact {name}; re-run all jobs"))
    }

    /// The run of the newer commit applies all that this one would have.
    fn stand_down(&self) -> Result<Exit> {
        let failure = Some(
            "This run is superseded: a newer commit has been seen, and an older one is never applied over it.".into(),
        );
        publish::show(self.step.runner, &mut Report { failure, ..Report::default() }).map(|()| Exit::Failure)
    }

    /// Changes the ledger, and with it the page that its branch shows.
    fn update<T>(&self, what: &str, change: impl FnMut(&mut Book) -> Result<T>) -> Result<(Book, T)> {
        let (commit, columns) = (&self.step.commit, &self.fleet.config.columns);
        let page = |book: &Book| {
            let rows = || ledger::rows(&self.step.project, &self.fleet, &book.units, columns);
            (book.front.commit.as_ref() == Some(commit))
                .then(|| report::to_markdown(&report::status::table(&rows(), columns, MAX_PAGE_ROWS)))
        };
        self.branch.update(
            &format!("{what} at {}, in run {}", commit.short(), self.step.runner.run_id().run),
            change,
            page,
        )
    }
}
