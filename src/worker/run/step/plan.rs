//! Makes a unit's plan, and reads it.

use std::fs;

use serde_json::json;

use super::{Planned, SavedPlan, UnitTurn, read::PlanRead};
use crate::{
    model::{
        outcome::{Diagnostic, Remark, RemarkKind, Status, Stop},
        value::Value,
    },
    repo::fleet::backend,
    rollout::{
        assignment::Task,
        inputs::{environment, identity::Phase},
        publishing,
    },
    system::{
        secrets,
        tool::session::{Coverage, Planning, Session},
    },
    worker::run::{Pass, upstreams::Given},
};

/// For each unit.
const MAX_WARNINGS: usize = 20;

impl<'a> UnitTurn<'_, 'a> {
    pub(super) async fn plan(
        &self,
        variables: Value,
        given: Given,
        pass: Pass,
    ) -> Result<SavedPlan<'a>, Stop> {
        let run = self.run;
        let unit = self.unit;
        let task = &run.assignment.task;
        self.line.phase("init");
        let (mut session, remark) = run.open_to_plan(unit, unit, &variables, &given).await?;
        // Terragrunt honours `prevent_destroy` for `destroy`, and not for a saved plan that does the same.
        let may_prevent = unit
            .code
            .terragrunt
            .as_ref()
            .is_some_and(|settings| settings.may_prevent_destroy);
        if run.is_destroying() && may_prevent && session.prevents_destroy().await? {
            return Err(self.excluded());
        }
        self.ensure_inputs_win(&session).await?;
        self.run
            .access
            .renew_tokens(self.unit, &mut session, |_| true)
            .await?;
        let hooks = &unit.config.hooks;
        let mut remarks = Vec::from_iter(remark);
        remarks.extend(
            self.hook(&session, "before_plan", &hooks.before_plan, None)
                .await?,
        );
        let policies = &run.access.worker.head.config.policies;
        // Policies, `after_plan` and the hiding of attributes read all of a plan, even an empty one.
        let has_readers = !policies.is_empty()
            || hooks.after_plan.is_some()
            || !run.fleet.config.hiding.attributes.is_empty();
        let may_pass_on_a_secret =
            unit.code.reads_remote_state || !run.secret_variables(unit, &given).is_empty();
        if !has_readers && !may_pass_on_a_secret {
            session.skip_show_if_empty();
        }
        let is_on_a_copy = self.follow_move(&mut session, pass).await?;
        let state = if task.changes_anything() {
            run.read_and_note_state(&unit.id, &session).await?
        } else {
            None
        };
        let (mut planned, json) = match (self.run_plan(&session, &given).await, &self.unapplied) {
            // The plan may need what no output tells of, as an object needs its CRD.
            (Err(Stop::Failed(errors)), Some(upstream)) if !run.interrupt().is_raised() => {
                return Err(Stop::FailsUntilApplied(upstream.clone(), errors));
            }
            (planned, _) => planned?,
        };
        self.ensure_the_state_is_kept(&session)?;
        let warnings = planned.warnings.iter().take(MAX_WARNINGS).cloned();
        remarks.extend(warnings.map(|text| Remark {
            kind: RemarkKind::ToolWarning,
            text,
        }));
        self.compare_with_last_apply(&mut planned.outputs);
        // A unit that reads this state itself finds nothing at the new address yet.
        if is_on_a_copy {
            for output in planned.outputs.values_mut() {
                output.changed = true;
            }
        }
        if !policies.is_empty() && !matches!(task, Task::Drift) {
            let doc = unit.doc();
            let about = json!({"unit": unit.id, "wave": self.result.outcome.wave, "doc": doc, "stack": unit.captures});
            let at_head = run.access.enter_head(unit).await?;
            remarks.extend(
                at_head
                    .as_ref()
                    .unwrap_or(&session)
                    .run_policies(policies, &json, &about)
                    .await?,
            );
        }
        remarks.extend(
            self.hook(
                &session,
                "after_plan",
                &hooks.after_plan,
                Some(("FLEETRUN_PLAN_JSON", json)),
            )
            .await?,
        );
        Ok(SavedPlan {
            session,
            variables,
            given,
            state,
            is_on_a_copy,
            planned,
            remarks,
        })
    }

    /// A runner's workspace is thrown away after the job.
    fn ensure_the_state_is_kept(&self, session: &Session<'_>) -> Result<(), Diagnostic> {
        let Some(workspace) = self.run.access.worker.tools.env.get("GITHUB_WORKSPACE") else {
            return Ok(());
        };
        let Some((file, workspace)) = session
            .local_state_file(backend::kind(self.unit))
            .zip(fs::canonicalize(workspace).ok())
        else {
            return Ok(());
        };
        match file.strip_prefix(workspace) {
            Ok(inside) => Err(Diagnostic::new(
                format!(
                    "its state would be kept in the job's workspace, at {}, and lost with it",
                    inside.display()
                ),
                "fix: give the root a backend; if it has been applied elsewhere, move its state there with `init -migrate-state`",
            )),
            Err(_) => Ok(()),
        }
    }

    /// Terragrunt lets a `TF_VAR_` win over its `inputs`.
    pub(super) async fn ensure_inputs_win(&self, session: &Session<'_>) -> Result<(), Stop> {
        let worker = self.run.access.worker;
        let stray = environment::may_outrank_inputs(
            &worker.tools.env,
            self.unit,
            worker.fleet.config.wave(self.unit.wave),
        );
        if !stray.is_empty() {
            environment::ensure_inputs_win(&stray, &session.inputs().await?)?;
        }
        Ok(())
    }

    /// Also returns the plan's JSON.
    pub(super) async fn run_plan(
        &self,
        session: &Session<'_>,
        given: &Given,
    ) -> Result<(Planned, String), Stop> {
        let run = self.run;
        self.line.phase("plan");
        let is_unlocked = run.access.phase == Phase::Plan && !run.fleet.config.lock_plans;
        let mut flags = Vec::new();
        if run.is_destroying() {
            flags.push("-destroy".to_owned());
        }
        if is_unlocked {
            flags.push("-lock=false".to_owned());
        }
        let resources = run.resources(&self.unit.id);
        flags.extend(resources.flags());
        run.tokens.note_plan(&self.unit.id);
        let planned = session.plan(flags.into_iter()).await;
        if !session.has_plan() {
            planned.clone()?;
        }
        // Even a failed plan is read, to learn which secrets its errors may quote.
        let read = self.read_plan(session, given).await;
        let Planning { coverage, warnings } = planned?;
        let PlanRead {
            json,
            mut plan,
            outputs,
            changes,
            secret_places,
            vanished,
        } = read?;
        if plan.errored {
            let fix = "fix: run with -v to see why";
            return Err(
                Diagnostic::new("planning failed, though the tool exited with 0", fix).into(),
            );
        }
        let coverage = if plan.incomplete {
            Coverage::Part
        } else {
            coverage
        };
        plan.incomplete &= resources.targets.is_empty();
        Ok((
            Planned {
                plan,
                coverage,
                warnings,
                outputs,
                changes: secrets::scrubbed(changes),
                secret_places,
                vanished,
            },
            json,
        ))
    }

    /// Puts the plan into the outcome.
    pub(super) fn describe(&mut self, saved: &SavedPlan<'_>) -> Result<(), Stop> {
        let Planned { plan, outputs, .. } = &saved.planned;
        let outcome = &mut self.result.outcome;
        // What the head protects is protected when an older commit is applied, too.
        let head_protects = !self.run.assignment.task.is_of_the_past();
        let is_protected = |kind: &String| {
            self.run.fleet.config.protect.covers(kind)
                || (head_protects && self.run.access.worker.head.config.protect.covers(kind))
        };
        let dangers = plan.changes.iter().filter(|change| change.is_dangerous());
        let protected = dangers.filter(|change| {
            change.kind.as_ref().is_some_and(is_protected) || change.is_replaced_for_its_path()
        });
        outcome.protected = protected.map(|change| change.address.clone()).collect();
        outcome.plan = Some(plan.clone());
        outcome.remarks = saved.remarks.clone();
        outcome.status = if plan.changes.is_empty() {
            Status::NoChanges
        } else {
            Status::Changes
        };
        Ok(secrets::with(|scrubber| {
            publishing::ensure_not_secret(self.unit, outputs, scrubber)
        })?)
    }
}
