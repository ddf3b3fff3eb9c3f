//! One unit's turn: its inputs, its plan, its apply, and what its dependents get from it.

mod apply;
mod exec;
mod moved;
mod plan;
mod read;

use std::time::Instant;

use itertools::Itertools;
use serde_json::json;

use super::{Pass, Visit, Work, states::PlanOnState, upstreams::Given};
use crate::{
    model::{
        id::UnitId,
        outcome::{Diagnostic, Outcome, Remark, RemarkKind, Status, Stop},
        output::Outputs,
        plan::Plan,
        reason::Reason,
        state::{SecretPlaces, StateSummary},
        text::{MAX_LINE_CHARS, shorten},
        value::Value,
    },
    plan::review::PlannedChanges,
    repo::fleet::unit::Unit,
    rollout::{
        assignment::Task,
        doubts::Doubts,
        result::UnitResult,
        upstream::{OutputSource, Upstream, UpstreamOutputs, Upstreams},
    },
    system::{
        progress::UnitLine,
        secrets,
        tool::{
            hooks::HookEnv,
            session::{Coverage, Session},
        },
    },
};

/// Whatever the turn gathers in `result` is reported, however the turn ends.
pub struct UnitTurn<'r, 'a> {
    run: &'r Work<'a>,
    unit: &'a Unit,
    line: UnitLine<'r>,
    result: UnitResult,
    began: Instant,
    /// A unit above this one whose changes are yet to be applied.
    unapplied: Option<UnitId>,
}

/// A plan on disk, with what it was made from.
pub struct SavedPlan<'a> {
    session: Session<'a>,
    variables: Value,
    given: Given,
    /// Read only for a plan that may be applied.
    state: Option<StateSummary>,
    /// The plan was made on a private copy of a state that has yet to be moved, and cannot be applied.
    is_on_a_copy: bool,
    planned: Planned,
    remarks: Vec<Remark>,
}

/// What is read from a plan's JSON.
struct Planned {
    plan: Plan,
    coverage: Coverage,
    warnings: Vec<String>,
    outputs: Outputs,
    changes: PlannedChanges,
    secret_places: SecretPlaces,
    /// The resources that the refresh has found to be gone.
    vanished: Vec<String>,
}

impl<'r, 'a> UnitTurn<'r, 'a> {
    pub fn new(run: &'r Work<'a>, unit: &'a Unit, outcome: Outcome, line: UnitLine<'r>) -> Self {
        Self {
            run,
            unit,
            line,
            result: outcome.into(),
            began: Instant::now(),
            unapplied: None,
        }
    }

    pub fn below_unapplied(self, unapplied: Option<UnitId>) -> Self {
        Self { unapplied, ..self }
    }

    pub async fn run(
        mut self,
        upstreams: &Upstreams,
        saved: Option<SavedPlan<'a>>,
        pass: Pass,
    ) -> Visit<'a> {
        let attempt = self.attempt(upstreams, saved, pass).await;
        let Self {
            run,
            unit,
            mut result,
            ..
        } = self;
        let mut visit = match attempt {
            Ok(visit) => visit,
            Err(stop) => {
                let upstream = Upstream::of_stopped(&unit.id, &stop);
                result.outcome.stop(stop);
                Visit::new(None, upstream)
            }
        };
        if result.outcome.status == Status::Failed {
            run.access
                .add_advice(unit, &mut result.outcome.errors)
                .await;
            result.outcome.cause = run.interrupt().is_raised().then_some(Reason::Interrupted);
        }
        secrets::scrub(&mut result);
        result.outcome.shorten();
        if matches!(run.assignment.task, Task::Drift | Task::PlanRemoval) {
            // No dependent will be applied after these plans, so dependents are planned on what this unit has now.
            visit.upstream = Upstream::Untouched;
        }
        Visit {
            result: Some(result),
            ..visit
        }
    }

    async fn attempt(
        &mut self,
        upstreams: &Upstreams,
        saved: Option<SavedPlan<'a>>,
        pass: Pass,
    ) -> Result<Visit<'a>, Stop> {
        let run = self.run;
        let unit = self.unit;
        if run.is_excluded(unit).await? {
            return Err(self.excluded());
        }
        let (given, variables) = run.inputs(unit, upstreams).await?;
        let mut saved = match saved {
            Some(saved) if saved.variables == variables && saved.is_on_a_copy => {
                self.plan_after_the_move(saved).await?
            }
            Some(saved) if saved.variables == variables => saved,
            // Only what was confirmed is applied.
            _ if pass == Pass::ApplySaved => {
                let upstream = unit.needs.first().map_or(&unit.id, |need| &need.unit);
                return Err(Stop::Deferred(Reason::WaitsFor(
                    upstream.clone(),
                    Vec::new(),
                )));
            }
            _ => self.plan(variables, given.clone(), pass).await?,
        };
        self.describe(&saved)?;
        let Doubts { hold, protected } =
            (run.listener.doubts)(unit, &saved.planned.plan).map_err(Diagnostic::of_error)?;
        let all_protected = &mut self.result.outcome.protected;
        *all_protected = all_protected.drain(..).chain(protected).unique().collect();
        let Some(approval) = run.assignment.task.approval() else {
            return self.end_with_plan(saved, hold, pass);
        };
        let has_no_place = run
            .batch_limits()
            .is_some_and(|limits| limits.only_if_empty.contains(&unit.id));
        if has_no_place && self.result.outcome.status == Status::Changes {
            return Err(Stop::Skipped(Reason::WaitsForCanary));
        }
        let plan = PlanOnState {
            unit,
            state: saved.state.as_ref(),
            changes: &saved.planned.plan.changes,
        };
        let doubt = run.doubt_about(plan, &mut saved.session).await?.or(hold);
        if !pass.applies() {
            return self.end_with_plan(saved, doubt, pass);
        }
        if let Some(cause) = doubt {
            return Err(Stop::Held(cause));
        }
        saved.session.resume().await?;
        self.check_approval(&saved, approval).await?;
        let outputs = self.apply(&mut saved).await?;
        Ok(Visit::new(
            None,
            Upstream::Gave(self.end_with_apply(outputs, &given)?),
        ))
    }

    /// A unit that is held still gives its planned outputs, so that the report shows its dependents' plans too.
    fn end_with_plan(
        &mut self,
        mut saved: SavedPlan<'a>,
        doubt: Option<Reason>,
        pass: Pass,
    ) -> Result<Visit<'a>, Stop> {
        let outcome = &mut self.result.outcome;
        if let Some(cause) = doubt {
            outcome.stop(Stop::Held(cause));
        } else if outcome.remarks(RemarkKind::Denial).next().is_some() {
            outcome.stop(Stop::Held(Reason::Denied));
        }
        let outputs = UpstreamOutputs::new(saved.planned.outputs.clone(), OutputSource::Planned);
        let mut visit = Visit::new(None, Upstream::Gave(outputs));
        if pass == Pass::PlanAndSave {
            saved.session.park()?;
            visit.saved = Some(saved);
        } else if self.run.assignment.task.is_reviewed() {
            visit.changes = saved.planned.changes;
        }
        Ok(visit)
    }

    fn excluded(&self) -> Stop {
        if self.run.is_destroying() {
            Stop::Held(Reason::PreventsDestroy)
        } else {
            Stop::Skipped(Reason::Excluded)
        }
    }

    /// An apply that was cut short, or one made elsewhere, may have changed outputs that the plan shows as unchanged.
    fn compare_with_last_apply(&self, outputs: &mut Outputs) {
        let assignment = self.run.assignment;
        // Without the key, no hash that a job has made can be matched. An apply then plans the dependents once more.
        if assignment.key.private.is_none() && !assignment.task.changes_anything() {
            return;
        }
        if let Some(applied) = assignment.last_applied(&self.unit.id) {
            applied.mark_changed(outputs, &assignment.key);
        }
    }

    /// Shows a line of output, without its secrets.
    fn watcher(&self) -> impl Fn(&str) + Sync {
        let line = &self.line;
        move |text| {
            line.detail(&shorten(
                &secrets::scrubbed(text.to_owned()),
                MAX_LINE_CHARS,
            ))
        }
    }

    /// `file` is a variable that is to hold the path of a file, and that file's content.
    async fn hook(
        &self,
        session: &Session<'_>,
        name: &str,
        command: &Option<String>,
        file: Option<(&'static str, String)>,
    ) -> Result<Option<Remark>, Stop> {
        let Some(command) = command else {
            return Ok(None);
        };
        let cluster = self.unit.cluster.as_ref();
        let texts = [
            ("FLEETRUN_UNIT", self.unit.id.to_string()),
            (
                "FLEETRUN_CLUSTER",
                cluster
                    .map(|cluster| cluster.id.to_string())
                    .unwrap_or_default(),
            ),
            (
                "FLEETRUN_WAVE",
                self.result.outcome.wave.clone().unwrap_or_default(),
            ),
        ];
        let doc = self
            .unit
            .doc()
            .map(|doc| ("FLEETRUN_DOC", json!(doc).to_string()));
        self.line.phase(name);
        let hook_env = HookEnv {
            texts: texts.into(),
            files: doc.into_iter().chain(file).collect(),
        };
        Ok(session
            .hook(name, command, &hook_env, &self.watcher())
            .await?)
    }
}
