//! The second half of a unit's turn: whether its plan may be applied, and the apply.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use serde_json::{Value as Json, json};

use super::{Halt, Saved, Step};
use crate::{
    model::{
        memo::lock,
        outcome::{Cause, Diagnostic, Remark, RemarkKind, Status},
        output::{Output, Outputs},
    },
    plan::{
        self,
        permit::Permit,
        review::{self, ReviewedChanges},
    },
    rollout::{gate::Stop, immutable},
    system::{
        secrets,
        tool::{messages, session::Coverage},
    },
    worker::{Purpose, unsaved},
};

/// Of the changes that no review covers, a report lists this many for each unit.
const MAX_EXCESS: usize = 50;

impl Step<'_, '_> {
    pub(super) async fn ask_leave(&mut self, saved: &mut Saved<'_>) -> Result<(), Halt> {
        let (run, unit, job) = (self.run, self.unit, &self.run.job);
        let none = ReviewedChanges::default();
        let warrant = job.warrants.map(|warrants| warrants.get(&unit.id).unwrap_or(&none));
        let mut excess = warrant.map(|warrant| warrant.excess(&saved.proposal, job.key)).unwrap_or_default();
        let rest = excess.split_off(excess.len().min(MAX_EXCESS)).len();
        self.remark(excess.into_iter().chain((rest > 0).then(|| format!("… and {rest} more"))));
        let permit = Permit { allow_destroy: job.allow_destroy, warrant, unreviewed: job.fleet.config.unreviewed };
        let mutated = immutable::mutated(job.fleet, unit, job.key, &lock(&run.ledger));
        let Some(cause) = permit.objection(&self.outcome, mutated) else { return Ok(()) };
        if let Some(warrant) = warrant.filter(|_| cause == Cause::Unreviewed) {
            let mut changes = saved.proposal.review(job.key);
            // A value from the clock or the run would never match any acceptance, unless it is let go.
            let mut varying = review::loosen(&mut changes, &warrant.accepted);
            if !warrant.reviewed.is_empty() {
                tokio::time::sleep(Duration::from_secs(1)).await;
                let again = self.plan_once(&saved.session).await?.proposal;
                varying.extend(review::loosen(&mut changes, &again.review(job.key)));
            }
            self.remark(
                varying.iter().map(|place| format!("{place}: differs in every plan, so accepting allows any value")),
            );
            lock(&run.held).insert(unit.id.clone(), changes);
        }
        Err(Halt::Stop(Stop::held(cause)))
    }

    fn remark(&mut self, lines: impl Iterator<Item = String>) {
        self.outcome.remarks.extend(lines.map(|text| Remark { kind: RemarkKind::Unreviewed, text }));
    }

    /// Returns the outputs that the unit then has.
    pub(super) async fn apply(&mut self, saved: &mut Saved<'_>) -> Result<Outputs, Halt> {
        let (run, unit, unit_config) = (self.run, self.unit, &self.unit.config);
        let has_changes = self.outcome.status == Status::Changes;
        let follow_ups = [("after_apply", &unit_config.hooks.after_apply), ("verify", &unit_config.verify)];
        let follow_ups: Vec<_> =
            follow_ups.into_iter().filter(|(_, line)| line.is_some() && run.job.purpose == Purpose::Change).collect();
        if run.job.setup.tools.interrupt.is_raised() {
            return Err(Halt::Stop(Stop::skipped(Cause::Interrupted)));
        }
        self.begin(saved)?;
        // The plan holds every other variable, and the tool refuses a new value for those.
        self.mint(&mut saved.session, |name| unit.variable(name).is_some_and(|variable| variable.ephemeral)).await?;
        if has_changes {
            let note = self.hook(&saved.session, "before_apply", &unit_config.hooks.before_apply, None).await?;
            self.outcome.remarks.extend(note);
        }
        // An empty plan too: it may still encrypt the state, upgrade it, or store what a refresh found.
        let outputs = self.apply_plan(saved).await?;
        if saved.coverage == Coverage::Part {
            let fix = "fix: take `-target` and `-exclude` out of the wrapper or `extra_arguments`, and apply again";
            return Err(
                Diagnostic::new("its plan covered only part of the code, and only that was applied", fix).into()
            );
        }
        if has_changes {
            self.outcome.status = Status::Applied;
        }
        for (name, line) in follow_ups {
            self.mint(&mut saved.session, |_| true).await?;
            let values: BTreeMap<_, _> = outputs.iter().map(|(name, output)| (name, &output.value)).collect();
            let note =
                self.hook(&saved.session, name, line, Some(("FLEETRUN_OUTPUTS", json!(values).to_string()))).await?;
            self.outcome.remarks.extend(note);
        }
        Ok(outputs)
    }

    async fn apply_plan(&mut self, saved: &Saved<'_>) -> Result<Outputs, Halt> {
        self.line.phase("apply");
        let (run, unit, session) = (self.run, self.unit, &saved.session);
        let (show, has_begun) = (self.watcher(), AtomicBool::new(false));
        let watch = |line: &str| {
            has_begun.fetch_or(messages::starts_a_change(line), Ordering::Relaxed);
            messages::progress(line).iter().for_each(|step| show(step));
        };
        let applied = session.apply(unit.secret_variables().any(|(_, variable)| variable.ephemeral), &watch).await;
        let after = session.pull_state().await;
        // An apply that was refused at once may have met a state that another unit has just made.
        let is_own = applied.is_ok() || saved.state.is_some() || has_begun.into_inner();
        let noted =
            after.iter().flatten().filter(|_| is_own).try_for_each(|(state, _)| run.note_state(&unit.id, state));
        let mut errors = applied.err().unwrap_or_default();
        errors.extend(noted.err());
        match run.note_unsaved(&unit.id, None) {
            Ok(new) => errors.splice(..0, new.iter().map(|state| unsaved::advice(unit, state))).for_each(drop),
            Err(error) => errors.push(error),
        }
        if !errors.is_empty() {
            // They may quote a password that this very apply has made.
            let state = session.show_state().await.unwrap_or_default();
            secrets::learn(|scrubber| plan::json::add_secrets_of_state(&state, scrubber));
            return Err(errors.into());
        }
        let mut outputs = match after? {
            Some((_, outputs)) => outputs,
            // Only the tool can say that this means no outputs.
            None => session.outputs().await?,
        };
        secrets::learn(|scrubber| scrubber.add_outputs(&outputs));
        for (name, planned) in &saved.outputs {
            // A state leaves null outputs out.
            let real =
                outputs.entry(name.clone()).or_insert_with(|| Output { value: Some(Json::Null), ..planned.clone() });
            real.changed = real.value.as_ref() != Some(&planned.before);
        }
        self.run.compare_with_ledger(&self.unit.id, &mut outputs);
        Ok(outputs)
    }
}
