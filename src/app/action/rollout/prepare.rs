//! Between two waves: records what the last one did, and assigns the next one its units.

use std::{collections::BTreeSet, ops::ControlFlow};

use anyhow::Result;

use super::{Layout, Rollout, report::Standing};
use crate::{
    app::{Exit, applied_configs::AppliedConfigs},
    formats::v1::artifacts::{ProgressFile, ResultFile},
    model::{id::UnitId, outcome::Outcome},
    rollout::{
        history::HistoryEvent,
        job,
        ledger::{Ledger, Record, due},
        reconcile::Wait,
        removal,
        run_results::not_run,
        wave::RunState,
    },
    system::clock,
};

impl Rollout<'_> {
    /// `results` has one for each job of the last wave. `position` is the next wave's, and past the last at the end.
    /// Breaks when the run is over.
    pub(super) async fn prepare(
        &self,
        file: &mut ProgressFile,
        results: Vec<Result<ResultFile>>,
        position: usize,
    ) -> Result<ControlFlow<Exit>> {
        let has_any_result = results.iter().any(Result::is_ok);
        let is_superseded = self.collect(file, results).await?;
        let (progress, mut ledger, mut failure) = (&mut file.progress, self.branch.read()?, None);
        if progress.is_applying() {
            self.record_moves(progress, &mut ledger)?;
            failure = self.publish_variables(&ledger).await.err();
        }
        let mut goes_on = false;
        if position < self.fleet.config.waves.len() && !is_superseded && failure.is_none() {
            match self.prepare_wave(progress, &mut ledger, position).await {
                Ok(has_work) => goes_on = has_work,
                Err(error) => failure = Some(error),
            }
        }
        let has_acted = !progress.outcomes.is_empty() || progress.has_progressed || failure.is_some();
        if !goes_on && progress.is_applying() && !is_superseded {
            self.add_waiting_units(progress, &mut ledger.clone())?;
        }
        // A run that was replaced while it waited leaves all to the one that replaced it.
        let may_go_on = failure.is_none() && (has_any_result || !is_superseded);
        let typo = progress.request.resources.failure(&self.fleet, &progress.outcomes).filter(|_| !goes_on);
        let failure = failure.map(|error| format!("{error:#}")).or(typo);
        let standing = Standing { position, is_over: !goes_on, has_acted, is_superseded, failure };
        let exit = self.report(progress, &ledger, standing).await?;
        if !goes_on && may_go_on && progress.is_applying() && self.layout == Layout::Matrix {
            self.ask_for_next_run(progress)?;
        }
        Ok(if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(exit) })
    }

    /// A removal that was left open turns out to be a move once the unit that has its state is applied.
    fn record_moves(&self, progress: &mut RunState, ledger: &mut Ledger) -> Result<()> {
        let head = self.head(ledger)?;
        let open = progress.outcomes.iter().filter(|outcome| removal::is_open(outcome)).map(|outcome| &outcome.id);
        // The old id may have had its turn in an earlier run.
        let has_arrived = |old: &&UnitId| {
            ledger.get(old).is_some_and(Record::has_run)
                && head.moves.to(old).is_some_and(|new| ledger.applied(new).is_some())
        };
        let configs =
            AppliedConfigs::load(&self.step.project, ledger, open.chain(ledger.units.keys().filter(has_arrived)));
        let moved = removal::moved(&head, &configs.units(), ledger, &Default::default());
        for outcome in progress.outcomes.iter_mut().filter(|outcome| removal::is_open(outcome)) {
            let new = moved.iter().find(|new| new.id == outcome.id);
            new.into_iter().for_each(|new| *outcome = Outcome { wave: outcome.wave.take(), ..new.clone() });
        }
        if !moved.is_empty() {
            let record = |ledger: &mut Ledger| {
                job::record_decided(ledger, &moved, clock::now());
                Ok(())
            };
            *ledger = self
                .update_with("Record moved units", &self.moves_for_the_history(progress, ledger, &moved), record)?
                .0;
        }
        Ok(())
    }

    pub(super) fn moves_for_the_history(
        &self,
        progress: &RunState,
        ledger: &Ledger,
        outcomes: &[Outcome],
    ) -> Vec<HistoryEvent> {
        let (commit, actor) = (ledger.head().and_then(|head| head.commit.clone()), self.actor(progress, ledger.head()));
        let event = |own: &Outcome| {
            HistoryEvent::of_result(&own.clone().into(), commit.clone(), ledger, actor.clone(), clock::now())
        };
        outcomes.iter().filter(|outcome| outcome.has_moved()).filter_map(event).collect()
    }

    /// Those that only wait for this run's failures are left out, since the report lists their waves as not started.
    fn add_waiting_units(&self, progress: &mut RunState, ledger: &mut Ledger) -> Result<()> {
        let head = self.head(ledger)?;
        let decisions = self.decide_at_the_end(&head, ledger, progress);
        let has_failed = progress.outcomes.iter().any(|outcome| outcome.fails_the_run(true));
        let reported: BTreeSet<UnitId> = progress.outcomes.iter().map(|outcome| outcome.id.clone()).collect();
        for (id, selected) in due::or_named(&head, ledger, &self.filter, |_| true) {
            let is_telling = |wait: &Wait| match wait {
                Wait::Frozen(..) | Wait::Manual | Wait::Paused { .. } => true,
                Wait::Excluded => false,
                _ => !has_failed,
            };
            if !reported.contains(&id) && decisions.waits.get(&id).is_some_and(is_telling) {
                let wave = &head.config.waves[due::wave_of(&head, head.units.get(&id), ledger.get(&id))];
                progress.add_outcomes(&wave.name, vec![not_run(&head, &id, &selected, &decisions, None)]);
            }
        }
        Ok(())
    }
}
