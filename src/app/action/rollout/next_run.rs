//! The end of a run. The last `prepare` job asks for a next run if work is ready, and a job of its own starts that.
//! Unlike `prepare`, that job does not run once a person has cancelled.

use std::time::Duration;

use anyhow::{Context, Result};

use super::Rollout;
use crate::{
    app::{Exit, action::output, standings},
    formats::v1::{
        artifacts::{ProgressFile, ResultFile},
        origin,
    },
    model::{id::ReservationId, time::Moment},
    report::workflows::{self, WorkflowKind},
    rollout::{
        ledger::{Halt, Ledger, LedgerEvent},
        reconcile::Next,
        request::{RequestKind, RunRequest},
        wave::RunState,
    },
    system::{
        clock,
        github::{event, runs},
        terminal,
    },
};

impl Rollout<'_> {
    pub(super) fn ask_for_next_run(&self, progress: &RunState) -> Result<()> {
        // Afresh, since a run that found this one's assignment standing has left its commit to it.
        let (mut ledger, request) = (self.branch.read()?, &progress.request);
        let head = self.head(&ledger)?;
        let decisions = self.decide_at_the_end(&head, &mut ledger, progress);
        let is_short =
            |name: &str| head.config.has_a_short_soak(name) && ledger.halts.get(name) != Some(&Halt::Declined);
        let (after, has_progressed) = match decisions.next() {
            Next::CheckHealth(_) | Next::Assign(_) => (Moment::default(), progress.has_progressed),
            // A config with no longer waits has no schedule.
            Next::Soak { wave, until }
                if is_short(wave) && (progress.has_progressed || !request.origin.is_schedule()) =>
            {
                (until, true)
            }
            // A run for named units may have kept others out, which then left their work to it.
            _ if !request.only.is_empty() && !matches!(standings::look(&head, &mut ledger).next(), Next::End) => {
                return self.ask_for(&RunRequest::wake_up(request.origin.person.clone()), Moment::default());
            }
            Next::Soak { .. } | Next::End => return Ok(()),
        };
        let first_assignment = progress.first_assignment.unwrap_or(ledger.next_assignment());
        self.continued(request, first_assignment, has_progressed)?.map_or(Ok(()), |next| self.ask_for(&next, after))
    }

    /// For a job that a person runs again. The wave's assignment may be over by now, so only a new run may apply.
    pub(super) async fn ask_afresh(&self, file: &mut ProgressFile, results: Vec<Result<ResultFile>>) -> Result<Exit> {
        self.collect_late(file, results).await?;
        let person = self.step.runner.get("GITHUB_TRIGGERING_ACTOR").map(str::to_owned);
        let mut request = file.progress.request.repeated_for(person);
        // The new run is on the branch as it is now, which that consent may not have been given for.
        let tip = self.step.project.repository.remote.tip(&self.fleet.config.github.branch)?;
        request.allow_destroy &= tip.as_ref() == Some(&self.step.commit);
        self.ask_for(&request, Moment::default()).map(|()| Exit::Success)
    }

    /// It also runs, with nothing asked for, if a `prepare` job has died.
    pub(super) async fn start_next_run(&self, request: RunRequest) -> Result<Exit> {
        let (inputs, after) = match &self.step.input.next {
            Some(asked) => origin::read_next_run(asked).context("cannot read the request for the next run")?,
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
        runs::start(&self.api, &workflows::name(&config.home, WorkflowKind::Apply), &config.github.branch, inputs)
            .await
            .context("cannot start the next run\n  fix: run the apply workflow by hand, with `apply`")?;
        terminal::print("Started the next run.").map(|()| Exit::Success)
    }

    /// Records what the dead job should have, and frees the wave that it may have assigned.
    async fn after_a_death(&self, request: RunRequest) -> Result<Option<RunRequest>> {
        if request.kind != RequestKind::Apply {
            return Ok(None);
        }
        let mut first_assignment = request.origin.earlier.as_ref().map(|earlier| earlier.first_assignment);
        let mut has_progressed = false;
        if let Some(name) = &self.step.input.baton {
            let mut file = self.download_progress().await?;
            let results = self.download_results(name, &file.progress).await?;
            self.collect_late(&mut file, results).await?;
            (first_assignment, has_progressed) = (file.progress.first_assignment, file.progress.has_progressed);
        }
        let free = |ledger: &mut Ledger| {
            let own = ledger.standing().filter(|(_, own)| own.run == Some(self.step.runner.run_id().run));
            let ids: Vec<ReservationId> = own.map(|(_, own)| own.id).collect();
            ids.into_iter().for_each(|id| ledger.record(LedgerEvent::AssignmentOver(id), clock::now()));
            Ok(ledger.next_assignment())
        };
        let next_assignment = self.update("End the assignments of a job that died", free)?.1;
        self.continued(&request.at(&self.step.commit), first_assignment.unwrap_or(next_assignment), has_progressed)
    }

    async fn collect_late(&self, file: &mut ProgressFile, results: Vec<Result<ResultFile>>) -> Result<()> {
        let ledger = self.branch.read()?;
        if file.progress.next_job.as_ref().is_some_and(|job| job.awaits_results(&ledger)) {
            self.collect(file, results).await?;
        }
        Ok(())
    }

    fn continued(
        &self,
        request: &RunRequest,
        first_assignment: ReservationId,
        has_progressed: bool,
    ) -> Result<Option<RunRequest>> {
        let next = request.continued(first_assignment, &self.step.commit, has_progressed);
        if next.is_none() {
            output::warn("Work is ready, and the last runs did none of it, so no more are started. See their logs.")?;
        }
        Ok(next)
    }

    fn ask_for(&self, request: &RunRequest, after: Moment) -> Result<()> {
        self.step.runner.write_outputs(&[("next", origin::write_next_run(event::inputs(request, None)?, after)?)])
    }
}
