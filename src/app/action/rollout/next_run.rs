//! The end of a run. The last `prepare` job asks for a next run if work is ready, and a separate job starts that run.
//! Unlike `prepare`, the separate job does not run once a person has cancelled.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::Rollout;
use crate::{
    app::{Exit, action::output},
    formats::{
        artifacts::{ResultFile, RunStateFile},
        job_output,
        v1::origin,
    },
    model::{outcome::Outcome, time::Moment},
    report::workflows::{self, WorkflowKind},
    rollout::{
        ledger::due,
        request::{RequestKind, RunRequest},
        run::{self, Action, Closer, Finish, Layout, Run, takeover},
        run_results,
        wave::RunState,
    },
    system::{
        clock,
        github::{event, runs},
        terminal,
    },
};

impl Rollout<'_> {
    /// Ends an apply, and returns the outcomes of the units that are left waiting.
    pub(super) fn close(&self, state: &RunState, may_go_on: bool) -> Result<Vec<Outcome>> {
        let mut closer = Closer::new(state, may_go_on && self.layout == Layout::Matrix);
        loop {
            let head = self.head()?;
            let action = run::next(
                &head,
                &self.recorder.ledger(),
                Run::Closer(&closer),
                clock::now(),
            );
            match action {
                Action::Record(what, events) => {
                    self.recorder
                        .append_unless_changed(&self.subject(&what), &events)?;
                }
                Action::StartRun(request, after) => {
                    self.ask_for(&request, after)?;
                    closer.note_asked();
                }
                Action::Finish(Finish { decisions, stop }) => {
                    if stop.is_some() {
                        warn_of_no_progress()?;
                    }
                    let ledger = self.recorder.ledger();
                    let due = due::or_named(&head, &ledger, &self.filter, |_| true);
                    return Ok(run_results::left_waiting(
                        &head,
                        &ledger,
                        &due,
                        &decisions,
                        &state.outcomes,
                    ));
                }
                _ => bail!("a run that is ending can do nothing more"),
            }
        }
    }

    /// For a job that a person runs again. The wave's reservation may be over by now, so only a new run may apply.
    pub(super) async fn ask_afresh(
        &self,
        file: &mut RunStateFile,
        results: Vec<Result<ResultFile>>,
    ) -> Result<Exit> {
        self.collect_late(file, results).await?;
        let person = self
            .step
            .runner
            .get("GITHUB_TRIGGERING_ACTOR")
            .map(str::to_owned);
        let mut request = file.state.request.repeated_for(person);
        // The new run is on the branch as it is now, and the consent to destroy may have been for an older commit.
        let tip = self
            .step
            .project
            .repository
            .remote
            .tip(&self.fleet.config.github.branch)?;
        request.allow_destroy &= tip.as_ref() == Some(&self.step.commit);
        self.ask_for(&request, Moment::default())?;
        Ok(Exit::Success)
    }

    /// This job also runs, with nothing asked for, if a `prepare` job has died.
    pub(super) async fn start_next_run(&self, request: RunRequest) -> Result<Exit> {
        let (inputs, after) = match &self.step.input.next {
            Some(asked) => job_output::read(asked)
                .and_then(|asked| origin::read_next_run(&asked))
                .context("cannot read the request for the next run")?,
            None => match self.after_a_death(request).await? {
                Some(next) => (event::inputs(&next, None)?, Moment::default()),
                None => return Ok(Exit::Success),
            },
        };
        if clock::now() <= after {
            terminal::note(&format!("Waiting for a soak, until {after}."));
        }
        while clock::now() <= after {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        let config = &self.fleet.config;
        runs::start(
            &self.api,
            &workflows::name(&config.home, WorkflowKind::Apply),
            &config.github.branch,
            inputs,
        )
        .await
        .context(
            "cannot start the next run\n  fix: run the apply workflow by hand, with `apply`",
        )?;
        terminal::print("Started the next run.")?;
        Ok(Exit::Success)
    }

    /// Records what the dead job should have, and frees the wave that it may have reserved.
    async fn after_a_death(&self, request: RunRequest) -> Result<Option<RunRequest>> {
        if request.kind != RequestKind::Apply {
            return Ok(None);
        }
        let mut first_number = request
            .origin
            .earlier
            .as_ref()
            .map(|earlier| earlier.first_number);
        let mut has_progressed = false;
        if let Some(name) = &self.step.input.state {
            let mut file = self.download_state().await?;
            let results = self.download_results(name, &file.state).await?;
            self.collect_late(&mut file, results).await?;
            first_number = Some(file.state.first_number);
            has_progressed = file.state.has_progressed;
        }
        let run = self.step.runner.run_id().run;
        let what = self.subject("End the reservations of a job that died");
        self.recorder
            .append(&what, |ledger| Ok(takeover::after_a_death(ledger, run)))?;
        let first_number = first_number.unwrap_or(self.recorder.ledger().next_number());
        let next = request.at(&self.step.commit).continued(
            first_number,
            &self.step.commit,
            has_progressed,
        );
        if next.is_none() {
            warn_of_no_progress()?;
        }
        Ok(next)
    }

    async fn collect_late(
        &self,
        file: &mut RunStateFile,
        results: Vec<Result<ResultFile>>,
    ) -> Result<()> {
        self.recorder.refresh()?;
        if file
            .state
            .next_job
            .as_ref()
            .is_some_and(|job| job.awaits_results(&self.recorder.ledger()))
        {
            self.collect(file, results).await?;
        }
        Ok(())
    }

    fn ask_for(&self, request: &RunRequest, after: Moment) -> Result<()> {
        self.step.runner.write_outputs(&[(
            "next",
            job_output::write(&origin::write_next_run(
                event::inputs(request, None)?,
                after,
            )?),
        )])
    }
}

fn warn_of_no_progress() -> Result<()> {
    output::warn(
        "Work is ready, and the last runs did none of it, so no more are started. See their logs.",
    )
}
