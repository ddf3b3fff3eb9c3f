//! Checks that a unit's plan is approved, and applies it.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use serde_json::{Value as Json, json};

use self::review::{ReviewedChange, ReviewedChanges};
use super::{SavedPlan, UnitTurn};
use crate::{
    model::{
        outcome::{Diagnostic, Remark, RemarkKind, Status, Stop},
        output::{Output, Outputs},
        plan::ChangeAction,
        reason::Reason,
        state::StateRecord,
    },
    plan::{
        self,
        approval::{Approval, Consent},
        review, sealed,
    },
    rollout::{
        assignment::{Assignment, Task},
        inputs::outside,
        publishing,
        result::UnreviewedPlan,
        upstream::{OutputSource, UpstreamOutputs},
    },
    system::{
        clock, outside_files, secrets,
        tool::{
            messages,
            session::{Coverage, Session},
        },
    },
    worker::{
        run::{states::PlanOnState, upstreams::Given},
        unsaved,
    },
};

/// Of the changes that no review covers, a report lists this many for each unit.
const MAX_UNREVIEWED: usize = 50;

impl<'a> UnitTurn<'_, 'a> {
    pub(super) async fn check_approval(
        &mut self,
        saved: &SavedPlan<'_>,
        approval: &Approval,
    ) -> Result<(), Stop> {
        let Assignment { task, key, .. } = self.run.assignment;
        let fleet = self.run.fleet;
        let unit = self.unit;
        let last_run = self.run.assignment.last_runs.get(&unit.id);
        let follows_an_exec = last_run.is_some_and(|last| last.is_changed_by_hand);
        let is_changed_by_hand =
            follows_an_exec || self.run.is_written_unseen(&unit.id, saved.state.as_ref());
        let approval = &match approval.reviews_of(&unit.id) {
            Some(reviews) => {
                let opened = sealed::open(reviews, &saved.planned.changes, key);
                Approval::Reviews([(unit.id.clone(), opened)].into())
            }
            None => approval.clone(),
        };
        let reviews = approval.reviews_of(&unit.id);
        let narrowed = match reviews {
            Some(all) if is_changed_by_hand => {
                Some(all.of_present_objects(&saved.planned.changes, key))
            }
            _ => None,
        };
        let reviews = narrowed.as_ref().or(reviews);
        if let Some(reviews) = reviews {
            self.list_unreviewed(saved, reviews, is_changed_by_hand);
        }

        let consent = if let Task::Apply(_, consent, _) = task {
            *consent
        } else {
            Consent::Given
        };
        let immutable = self
            .run
            .assignment
            .last_applied(&unit.id)
            .and_then(|last| last.changed_immutable(fleet, unit, key));
        let left_wave = self.run.assignment.left_waves.get(&unit.id).cloned();
        // What `exec` has imported for a branch is not in this config, and with `--yes` nobody sees it go.
        let deletes = saved
            .planned
            .changes
            .0
            .iter()
            .any(|change| !change.is_output && change.action == ChangeAction::Delete);
        let is_unseen = matches!((task, approval), (Task::Apply(..), Approval::InAdvance));
        let given_before = self
            .run
            .assignment
            .last_applied(&unit.id)
            .and_then(|last| last.outside_hashes.as_ref());
        let lacking = given_before
            .and_then(|given| outside::lacking(given, unit, self.run.access.worker.template_env));
        let needs_consent = if let Some(immutable) = immutable {
            Some(Reason::Immutable(immutable))
        } else if let Some(wave) = left_wave {
            Some(Reason::SkipsAGuard(wave))
        } else if is_unseen && follows_an_exec && deletes {
            Some(Reason::DeletesAfterExec)
        } else if is_unseen {
            lacking.cloned().map(Reason::LacksInput)
        } else {
            None
        };
        let if_unreviewed = self.run.access.worker.head.config.unreviewed;
        let Some(cause) =
            approval.reason_to_hold(&self.result.outcome, needs_consent, consent, if_unreviewed)
        else {
            return Ok(());
        };
        if cause == Reason::Unreviewed
            && let Some(reviews) = reviews
        {
            let changes = self.changes_to_accept(saved, reviews).await?;
            self.result.unreviewed = Some(UnreviewedPlan {
                fingerprint: unit.fingerprint,
                changes: self.run.sealed(changes),
            });
        }
        Err(Stop::Held(cause))
    }

    /// Adds a remark for each planned change that `reviews` do not cover.
    fn list_unreviewed(
        &mut self,
        saved: &SavedPlan<'_>,
        reviews: &ReviewedChanges,
        is_changed_by_hand: bool,
    ) {
        let key = &self.run.assignment.key;
        let mut lines = if self.run.resources(&self.unit.id).replacements.is_empty() {
            reviews.unreviewed(&saved.planned.changes, key)
        } else {
            reviews.unreviewed(&reviews.besides_replacements(&saved.planned.changes), key)
        };
        let left_out = lines.len().saturating_sub(MAX_UNREVIEWED);
        lines.truncate(MAX_UNREVIEWED);
        if is_changed_by_hand && !lines.is_empty() {
            lines.push("its state was changed outside a recorded apply, so only a review made since counts".into());
        }
        if left_out > 0 {
            lines.push(format!("… and {left_out} more"));
        }
        self.add_unreviewed(lines.into_iter());
    }

    /// A value that comes from the clock would never match an accepted plan. A second plan shows such values.
    async fn changes_to_accept(
        &mut self,
        saved: &SavedPlan<'_>,
        reviews: &ReviewedChanges,
    ) -> Result<Vec<ReviewedChange>, Stop> {
        let key = &self.run.assignment.key;
        let mut changes = saved.planned.changes.review(key);
        let mut varying = review::allow_varying_values(&mut changes, &reviews.accepted);
        if !reviews.changes.is_empty() {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let (again, _) = self.run_plan(&saved.session, &saved.given).await?;
            varying.extend(review::allow_varying_values(
                &mut changes,
                &again.changes.review(key),
            ));
        }
        self.add_unreviewed(
            varying.iter().map(|place| {
                format!("{place}: differs in every plan, so accepting allows any value")
            }),
        );
        Ok(changes)
    }

    fn add_unreviewed(&mut self, lines: impl Iterator<Item = String>) {
        self.result.outcome.remarks.extend(lines.map(|text| Remark {
            kind: RemarkKind::Unreviewed,
            text,
        }));
    }

    /// Applies the plan, and runs the hooks around the apply. Returns the outputs that the unit then has.
    pub(super) async fn apply(&mut self, saved: &mut SavedPlan<'a>) -> Result<Outputs, Stop> {
        let run = self.run;
        let unit = self.unit;
        let config = &unit.config;
        let has_changes = self.result.outcome.status == Status::Changes;
        if run.interrupt().is_raised() {
            return Err(Stop::Skipped(Reason::Interrupted));
        }
        (run.listener.may_start)(&unit.id)?;
        run.begin_apply(
            PlanOnState {
                unit,
                state: saved.state.as_ref(),
                changes: &saved.planned.plan.changes,
            },
            &saved.session,
        )?;
        if matches!(run.assignment.task.approval(), Some(Approval::Reviews(_))) {
            self.result.undo = Some(run.sealed(saved.planned.changes.undo()));
        }
        // The plan holds every other variable, and the tool refuses a new value for those.
        let is_ephemeral = |name: &str| {
            unit.variable(name)
                .is_some_and(|variable| variable.ephemeral)
        };
        self.run
            .access
            .renew_tokens(self.unit, &mut saved.session, is_ephemeral)
            .await?;
        if has_changes {
            let note = self
                .hook(
                    &saved.session,
                    "before_apply",
                    &config.hooks.before_apply,
                    None,
                )
                .await?;
            self.result.outcome.remarks.extend(note);
        }
        // An empty plan too: it may still encrypt the state, upgrade it, or store what a refresh found.
        let outputs = self.run_apply(saved).await?;
        let is_targeted = !run.resources(&unit.id).targets.is_empty();
        if saved.planned.coverage == Coverage::Part && !is_targeted {
            let fix = "fix: take `-target` and `-exclude` out of the wrapper or `extra_arguments`, and apply again";
            return Err(Diagnostic::new(
                "its plan covered only part of the code, and only that was applied",
                fix,
            )
            .into());
        }
        if has_changes {
            self.result.outcome.status = Status::Applied;
        }
        if is_targeted {
            self.result.outcome.cause = Some(Reason::Targeted);
            return Ok(outputs);
        }
        if run.is_destroying() {
            return Ok(outputs);
        }
        self.follow_up(
            &mut saved.session,
            "after_apply",
            &config.hooks.after_apply,
            &outputs,
        )
        .await?;
        // What the newest commit verifies holds for an older one too, and its script may be as new.
        let verify = &run
            .access
            .worker
            .head
            .units
            .get(&unit.id)
            .unwrap_or(unit)
            .config
            .verify;
        let mut at_head = if verify.is_some() {
            run.access.enter_head(unit).await?
        } else {
            None
        };
        if let Some(at_head) = &mut at_head {
            saved.session.lend_root_to(at_head);
        }
        let verified = self
            .follow_up(
                at_head.as_mut().unwrap_or(&mut saved.session),
                "verify",
                verify,
                &outputs,
            )
            .await;
        self.result.has_failed_verify =
            verified.is_err() && !run.access.worker.interrupt().is_raised();
        verified.map(|()| outputs)
    }

    async fn follow_up(
        &mut self,
        session: &mut Session<'_>,
        name: &str,
        command: &Option<String>,
        outputs: &Outputs,
    ) -> Result<(), Stop> {
        if command.is_none() {
            return Ok(());
        }
        self.run
            .access
            .renew_tokens(self.unit, session, |_| true)
            .await?;
        let values: BTreeMap<_, _> = outputs
            .iter()
            .map(|(name, output)| (name, &output.value))
            .collect();
        let note = self
            .hook(
                session,
                name,
                command,
                Some(("FLEETRUN_OUTPUTS", json!(values).to_string())),
            )
            .await?;
        self.result.outcome.remarks.extend(note);
        Ok(())
    }

    async fn run_apply(&self, saved: &SavedPlan<'_>) -> Result<Outputs, Stop> {
        self.line.phase("apply");
        let run = self.run;
        let unit = self.unit;
        let session = &saved.session;
        let show = self.watcher();
        let has_begun = AtomicBool::new(false);
        let watch = |line: &str| {
            has_begun.fetch_or(messages::starts_a_change(line), Ordering::Relaxed);
            if let Some(step) = messages::progress(line) {
                show(&step);
            }
        };
        let before = if saved.planned.vanished.is_empty() {
            None
        } else {
            session.pull_whole_state().await?
        };
        let mut applied = session
            .apply(session.has_ephemeral_variables(unit), &watch)
            .await;
        if let Err(errors) = &mut applied
            && let Some(before) = &before
        {
            let restored = session
                .restore_resources(before, &saved.planned.vanished)
                .await;
            errors.extend(restored.err().unwrap_or_default());
        }
        let after = session.pull_state().await;

        // An apply that was refused at once may have met a state that another unit has just made.
        let is_this_units_state =
            applied.is_ok() || saved.state.is_some() || has_begun.into_inner();
        let is_whole = applied.is_ok() && saved.planned.coverage == Coverage::Whole;
        let mut errors = applied.err().unwrap_or_default();
        if is_this_units_state && let Ok(Some((state, _))) = &after {
            let note = |record: &mut StateRecord| {
                record.last_seen = Some(state.clone());
                // An apply of a part leaves the old values in the rest.
                if is_whole {
                    record.secret_places.clear();
                }
                for (address, paths) in &saved.planned.secret_places {
                    record
                        .secret_places
                        .entry(address.clone())
                        .or_default()
                        .extend(paths.iter().cloned());
                }
            };
            if let Err(error) = run.update_state(&unit.id, note) {
                errors.push(error);
            }
        }
        match run.note_unsaved_states(&unit.id, None) {
            Ok(new) => {
                errors = new
                    .iter()
                    .map(|state| unsaved::how_to_recover(unit, state))
                    .chain(errors)
                    .collect()
            }
            Err(error) => errors.push(error),
        }
        if !errors.is_empty() {
            // The errors may quote a password that this very apply has made.
            let state = session.show_state().await.unwrap_or_default();
            secrets::learn(|scrubber| {
                plan::json::add_secrets_of_state(
                    &state,
                    &|word| run.is_in_repository(word),
                    scrubber,
                )
            });
            return Err(errors.into());
        }
        let mut outputs = match after? {
            Some((_, outputs)) => outputs,
            // Only the tool can say that a missing state means no outputs.
            None => session.outputs().await?,
        };
        for (name, planned) in &saved.planned.outputs {
            // A state leaves null outputs out.
            let real = outputs.entry(name.clone()).or_insert_with(|| Output {
                value: Some(Json::Null),
                ..planned.clone()
            });
            real.changed = real.value.as_ref() != Some(&planned.before);
            real.sensitive |= planned.sensitive;
        }
        secrets::learn(|scrubber| scrubber.add_outputs(&outputs));
        self.compare_with_last_apply(&mut outputs);
        Ok(outputs)
    }

    /// Puts what the ledger is to keep into the result, and returns what dependents get.
    pub(super) fn end_with_apply(
        &mut self,
        mut outputs: Outputs,
        given: &Given,
    ) -> Result<UpstreamOutputs, Stop> {
        let run = self.run;
        let unit = self.unit;
        let assignment = run.assignment;
        // An output that holds a known secret is as sensitive as one that says so.
        for output in outputs.values_mut() {
            output.sensitive |= output
                .value
                .as_ref()
                .is_some_and(|value| secrets::with(|scrubber| scrubber.finds(value)));
        }
        if run.is_destroying() {
            self.result.outcome.status = Status::Destroyed;
            return Ok(UpstreamOutputs::new(outputs, OutputSource::Current));
        }
        if self.result.outcome.cause == Some(Reason::Targeted) {
            return Ok(UpstreamOutputs::new(outputs, OutputSource::Unknown));
        }
        secrets::with(|scrubber| publishing::ensure_not_secret(unit, &outputs, scrubber))?;
        let mut applied = assignment.new_applied(
            run.fleet,
            unit,
            run.access.worker.commit.clone(),
            clock::now(),
        );
        let worker = run.access.worker;
        let var_files =
            outside_files::var_files(worker.repository.top(), &run.fleet.tree, &unit.root);
        applied.outside_hashes = outside::hashes(
            run.fleet,
            unit,
            worker.template_env,
            &var_files,
            &assignment.key,
        );
        applied.seconds = self.began.elapsed().as_secs();
        for (id, given) in given {
            run.tell_outputs(id, given)?;
            let upstream = given.applied.as_deref().or(assignment.last_applied(id));
            applied.set_consumed(unit, id, &given.values, upstream, &assignment.key);
        }
        let applied = self
            .result
            .applied
            .insert(run.with_outputs(&unit.id, applied, &outputs));
        Ok(UpstreamOutputs {
            applied: Some(Arc::new(applied.clone())),
            ..UpstreamOutputs::new(outputs, OutputSource::Current)
        })
    }
}
