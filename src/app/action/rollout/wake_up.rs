//! The workflow with the schedule, and its switch.
//!
//! A run writes the ledger and then switches on. A wake-up switches off and then reads the ledger again. So however the
//! two overlap, the switch ends up on while something waits for a time.

use anyhow::{Context, Result};

use super::Rollout;
use crate::{
    app::Exit,
    report::workflows::{self, WorkflowKind},
    rollout::{
        request::RunRequest,
        run::Layout,
        wake_up::{self, WakeUpNeed},
    },
    system::{
        clock,
        github::{event, runs},
        terminal,
    },
};

impl Rollout<'_> {
    pub(super) async fn wake_up_job(&self) -> Result<Exit> {
        let config = &self.fleet.config;
        let wake_up = self.wake_up_workflow();
        let mut need = self.need().await?;
        if need == WakeUpNeed::Nothing {
            runs::switch(&self.api, &wake_up, "disable").await?;
            // A ledger that cannot be read may well have something waiting.
            need = self.need().await.unwrap_or(WakeUpNeed::AnotherLook);
            if need != WakeUpNeed::Nothing {
                self.switch_on().await?;
            }
        }
        terminal::print(match need {
            WakeUpNeed::ARunNow => {
                let apply = workflows::name(&config.home, WorkflowKind::Apply);
                let inputs = event::inputs(&RunRequest::wake_up(None), None)?;
                runs::start(&self.api, &apply, &config.github.branch, inputs).await?;
                "Started a run."
            }
            WakeUpNeed::AnotherLook => "Nothing is ready yet.",
            WakeUpNeed::Nothing => {
                "Nothing waits for a time, so this workflow is off until something does."
            }
        })?;
        Ok(Exit::Success)
    }

    async fn need(&self) -> Result<WakeUpNeed> {
        self.recorder.refresh()?;
        let ledger = self.recorder.ledger().clone();
        // The run of a push may never have started.
        if ledger.head().is_some() && !ledger.is_at(&self.fleet) {
            return Ok(WakeUpNeed::ARunNow);
        }
        let live_runs = self.live_runs(&ledger).await;
        Ok(wake_up::need(
            &self.fleet,
            &ledger,
            &live_runs,
            clock::now(),
        ))
    }

    pub(super) async fn switch_wake_up_on_if_wanted(&self, is_run_over: bool) -> Result<()> {
        let head = self.head()?;
        let is_there =
            self.layout == Layout::Matrix && workflows::exists(&head, WorkflowKind::WakeUp);
        if is_there && wake_up::is_wanted(&head, &self.recorder.ledger(), is_run_over, clock::now())
        {
            self.switch_on().await?;
        }
        Ok(())
    }

    async fn switch_on(&self) -> Result<()> {
        let name = self.wake_up_workflow();
        runs::switch(&self.api, &name, "enable").await.with_context(|| {
            format!("cannot switch the wake-up on, without which what waits for a time is not applied\n  fix: run `gh workflow enable {name}.yml`")
        })
    }

    fn wake_up_workflow(&self) -> String {
        workflows::name(&self.fleet.config.home, WorkflowKind::WakeUp)
    }
}
