//! Between two waves: records what the last one did, and prepares the next one's job.

use std::ops::ControlFlow;

use anyhow::Result;

use super::{Rollout, report::RunPosition};
use crate::{
    app::{Exit, action::output, applied_configs::AppliedConfigs},
    formats::artifacts::{ResultFile, RunStateFile},
    model::{id::UnitId, outcome::Outcome},
    rollout::{history::HistoryEvent, job, ledger::Record, removal, run_results, wave::RunState},
    system::{clock, store::Entry},
};

impl Rollout<'_> {
    /// `results` has a result for each job of the last wave. `position` is the next wave's, and past the last at the end.
    /// Breaks when the run is over.
    pub(super) async fn prepare(
        &self,
        file: &mut RunStateFile,
        results: Vec<Result<ResultFile>>,
        position: usize,
    ) -> Result<ControlFlow<Exit>> {
        let has_any_result = results.iter().any(Result::is_ok);
        self.recorder.refresh()?;
        let is_replaced = self.collect(file, results).await?;
        let state = &mut file.state;
        let mut failure = None;
        if state.is_applying() {
            self.record_moves(state)?;
            failure = self.publish_variables().await.err();
        }
        let mut goes_on = false;
        if position < self.fleet.config.waves.len() && !is_replaced && failure.is_none() {
            match self.prepare_wave(state, position).await {
                Ok(has_work) => goes_on = has_work,
                Err(error) => failure = Some(error),
            }
        }
        let has_acted = !state.outcomes.is_empty() || state.has_progressed || failure.is_some();
        // A run that was replaced while it waited leaves all to the one that replaced it.
        let may_go_on = failure.is_none() && (has_any_result || !is_replaced);
        let mut failure = failure.map(|error| format!("{error:#}"));
        if !goes_on {
            failure = failure.or(state
                .request
                .resources
                .failure(&self.fleet, &state.outcomes));
        }
        if !goes_on && state.is_applying() {
            let waiting = self.close(state, may_go_on)?;
            if !is_replaced {
                state.outcomes.extend(waiting);
            }
            failure = failure.or(run_results::failed_checks(
                &self.recorder.ledger(),
                state.first_number,
            ));
        }
        if state.is_applying()
            && let Err(error) = self.switch_wake_up_on_if_wanted(!goes_on).await
        {
            // Each later job of the run tries again, and the last one tells people.
            if goes_on {
                output::warn(&format!("{error:#}"))?;
            } else {
                failure = failure.or(Some(format!("{error:#}")));
            }
        }
        let exit = self
            .report(
                state,
                RunPosition {
                    position,
                    is_over: !goes_on,
                    has_acted,
                    is_replaced,
                    failure,
                },
            )
            .await?;
        if state.is_applying()
            && let Ok(head) = self.head()
        {
            self.messenger(&head).tell(&self.recorder).await;
        }
        Ok(if goes_on {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(exit)
        })
    }

    /// A removal that was left open turns out to be a move once the unit that has its state is applied.
    fn record_moves(&self, state: &mut RunState) -> Result<()> {
        let head = self.head()?;
        let ledger = self.recorder.ledger();
        let open = state
            .outcomes
            .iter()
            .filter(|outcome| removal::is_open(outcome))
            .map(|outcome| &outcome.id);
        // The old id may have had its turn in an earlier run.
        let has_arrived = |old: &&UnitId| {
            ledger.get(old).is_some_and(Record::has_run)
                && head
                    .moves
                    .to(old)
                    .is_some_and(|new| ledger.applied(new).is_some())
        };
        let configs = AppliedConfigs::load(
            &self.step.project,
            &ledger,
            open.chain(ledger.units.keys().filter(has_arrived)),
        );
        let moved = removal::moved(&head, &configs.units(), &ledger, &Default::default());
        drop(ledger);
        for outcome in state
            .outcomes
            .iter_mut()
            .filter(|outcome| removal::is_open(outcome))
        {
            if let Some(new) = moved.iter().find(|new| new.id == outcome.id) {
                *outcome = Outcome {
                    wave: outcome.wave.take(),
                    ..new.clone()
                };
            }
        }
        self.record_decided("Record moved units", state, &moved)
    }

    /// For removed units on which the tool was not run.
    pub(super) fn record_decided(
        &self,
        what: &str,
        state: &RunState,
        decided: &[Outcome],
    ) -> Result<()> {
        if decided.is_empty() {
            return Ok(());
        }
        self.recorder.append_entry(|ledger| {
            let mut entry = Entry::new(self.subject(what), job::decided_events(ledger, decided));
            for moved in decided.iter().filter(|outcome| outcome.has_moved()) {
                let commit = ledger.commit_id(ledger.head_number());
                let actor = self.actor(state, ledger.head());
                let event = HistoryEvent::of_result(
                    &moved.clone().into(),
                    commit,
                    ledger,
                    actor,
                    clock::now(),
                );
                entry.history.extend(event);
            }
            Ok(entry)
        })
    }
}
