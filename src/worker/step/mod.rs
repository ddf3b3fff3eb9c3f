//! One unit's turn: its inputs, its plan, and what its dependents get from it.

mod apply;
mod state;

use std::sync::Arc;

use secrecy::ExposeSecret;
use serde_json::json;

use super::{
    Done, Mode, Purpose, Run,
    progress::{Line, Progress},
};
use crate::{
    model::{
        memo::lock,
        outcome::{Cause, Diagnostic, Outcome, Remark, RemarkKind, Status},
        output::Outputs,
        plan::Plan,
        state::StateSummary,
        text::{MAX_LINE_CHARS, shorten},
        value::Value,
    },
    plan::{self, review::PlannedChanges},
    repo::fleet::unit::Unit,
    rollout::{
        gate::{Stop, Upstream, Upstreams},
        identity::Phase,
        inputs::{self, Unready},
        sharing,
    },
    system::{
        secrets,
        tool::{
            hooks::HookEnv,
            session::{Coverage, Errors, Session},
        },
    },
};

/// A plan on disk, with what it was made from.
pub struct Saved<'a> {
    session: Session<'a>,
    variables: Value,
    /// What the plan was made on. A plan that is only to be shown does not ask.
    state: Option<StateSummary>,
    plan: Plan,
    coverage: Coverage,
    outputs: Outputs,
    proposal: PlannedChanges,
    remarks: Vec<Remark>,
}

struct Planned {
    json: String,
    plan: Plan,
    coverage: Coverage,
    outputs: Outputs,
    proposal: PlannedChanges,
}

pub(super) enum Halt {
    Stop(Stop),
    Failed(Errors),
}

impl From<Errors> for Halt {
    fn from(errors: Errors) -> Self {
        Self::Failed(errors)
    }
}

impl From<Diagnostic> for Halt {
    fn from(error: Diagnostic) -> Self {
        Self::Failed(vec![error])
    }
}

impl From<Unready> for Halt {
    fn from(unready: Unready) -> Self {
        match unready {
            Unready::Waits(cause) => Self::Stop(Stop::deferred(cause)),
            Unready::Fails(error) => error.into(),
        }
    }
}

/// One unit's turn. What it gathers is reported however it ends.
struct Step<'r, 'a> {
    run: &'r Run<'a>,
    unit: &'a Unit,
    line: Line<'r>,
    outcome: Outcome,
}

impl<'a> Run<'a> {
    pub(super) async fn step(
        &self,
        unit: &'a Unit,
        upstreams: &Upstreams,
        saved: Option<Saved<'a>>,
        mode: Mode,
        progress: &Progress,
    ) -> Done {
        let outcome = self.outcome(unit, Status::Failed);
        let mut step = Step { run: self, unit, line: progress.start(&unit.id), outcome };
        let result = step.attempt(upstreams, saved, mode).await;
        let Step { mut outcome, .. } = step;
        let upstream = match result {
            Ok(upstream) => upstream,
            Err(Halt::Stop(stop)) => {
                let upstream = stop.upstream(&unit.id);
                (outcome.status, outcome.cause) = (stop.status, Some(stop.cause));
                upstream
            }
            Err(Halt::Failed(errors)) => {
                (outcome.status, outcome.errors) = (Status::Failed, self.advise(unit, errors).await);
                outcome.cause = self.job.setup.tools.interrupt.is_raised().then_some(Cause::Interrupted);
                Upstream::Stopped(unit.id.clone())
            }
        };
        secrets::scrub(&mut outcome);
        outcome.shorten();
        // Drift is measured against what the upstream has, and is never applied.
        let upstream = if self.job.purpose == Purpose::Drift { Upstream::Untouched } else { upstream };
        Done { outcome: Some(outcome), upstream }
    }
}

impl<'a> Step<'_, 'a> {
    async fn attempt(&mut self, upstreams: &Upstreams, saved: Option<Saved<'a>>, mode: Mode) -> Result<Upstream, Halt> {
        let (run, unit, job) = (self.run, self.unit, &self.run.job);
        if run.is_excluded(unit).await? {
            return Err(self.excluded());
        }
        let supplies = run.supplies(unit, upstreams).await?;
        let variables = inputs::variables(job.fleet, unit, &supplies, job.template_env)?;
        secrets::learn(|scrubber| inputs::add_secrets(unit, &variables, &supplies, scrubber));
        let mut saved = match saved {
            Some(saved) if saved.variables == variables => saved,
            // Only what was confirmed is applied.
            _ if mode == Mode::ApplySaved => {
                let upstream = unit.needs.first().map_or(&unit.id, |need| &need.unit);
                return Err(Halt::Stop(Stop::deferred(Cause::WaitsFor(upstream.clone(), Vec::new()))));
            }
            _ => self.plan(variables, mode).await?,
        };
        self.describe(&saved)?;
        let doubt = if mode == Mode::Plan { None } else { self.doubt_about_state(&mut saved).await? };
        if !mode.applies() {
            let upstream = Upstream::Planned(Arc::new(saved.outputs.clone()));
            lock(&run.proposals).extend(job.keeps_reviews.then(|| (unit.id.clone(), saved.proposal.clone())));
            if mode == Mode::PlanAndSave {
                saved.session.park()?;
                lock(&run.saved).insert(unit.id.clone(), saved);
            }
            let denial = self.outcome.remarks(RemarkKind::Denial).next().map(|_| Cause::Denied);
            if let Some(cause) = doubt.or(denial) {
                (self.outcome.status, self.outcome.cause) = (Status::Held, Some(cause));
            }
            return Ok(upstream);
        }
        doubt.map_or(Ok(()), |cause| Err(Halt::Stop(Stop::held(cause))))?;
        saved.session.resume().await?;
        self.ask_leave(&mut saved).await?;
        let mut outputs = self.apply(&mut saved).await?;
        secrets::with(|scrubber| super::journal::mark_secrets(&mut outputs, scrubber));
        if job.purpose == Purpose::Destroy {
            self.outcome.status = Status::Destroyed;
            run.forget(&unit.id)?;
        } else {
            run.record(unit, &outputs, &supplies)?;
        }
        Ok(Upstream::Applied(Arc::new(outputs)))
    }

    fn excluded(&self) -> Halt {
        let is_destroying = self.run.job.purpose == Purpose::Destroy;
        Halt::Stop(if is_destroying { Stop::held(Cause::PreventsDestroy) } else { Stop::skipped(Cause::Excluded) })
    }

    async fn plan(&mut self, variables: Value, mode: Mode) -> Result<Saved<'a>, Halt> {
        let (run, unit) = (self.run, self.unit);
        self.line.phase("init");
        let mut session = run.open(unit, unit).await?;
        // Terragrunt honours this for `destroy`, and not for a saved plan that does the same.
        let may_prevent = unit.code.terragrunt.as_ref().is_some_and(|settings| settings.may_prevent_destroy);
        if run.job.purpose == Purpose::Destroy && may_prevent && session.prevents_destroy().await? {
            return Err(self.excluded());
        }
        self.mint(&mut session, |_| true).await?;
        let mut remarks =
            Vec::from_iter(self.hook(&session, "before_plan", &unit.config.hooks.before_plan, None).await?);
        session.set_variables(&variables)?;
        let state = if mode == Mode::Plan { None } else { self.ask_state(&session).await? };
        let Planned { json, plan, coverage, mut outputs, proposal } = self.plan_once(&session).await?;
        run.compare_with_ledger(&unit.id, &mut outputs);
        let policies = &run.job.fleet.config.policies;
        if !policies.is_empty() && run.job.purpose == Purpose::Change {
            let doc = unit.cluster.as_ref().map(|cluster| &cluster.doc);
            let about = json!({"unit": unit.id, "wave": self.outcome.wave, "doc": doc, "stack": unit.captures});
            remarks.extend(session.run_policies(policies, &json, &about).await?);
        }
        let hook = &unit.config.hooks.after_plan;
        remarks.extend(self.hook(&session, "after_plan", hook, Some(("FLEETRUN_PLAN_JSON", json))).await?);
        Ok(Saved { session, variables, state, plan, coverage, outputs, proposal, remarks })
    }

    async fn plan_once(&mut self, session: &Session<'_>) -> Result<Planned, Halt> {
        let job = &self.run.job;
        self.line.phase("plan");
        let is_unlocked = job.phase == Phase::Plan && !job.fleet.config.lock_plans;
        let flags = [(job.purpose == Purpose::Destroy).then_some("-destroy"), is_unlocked.then_some("-lock=false")];
        let planned = session.plan(flags.into_iter().flatten()).await;
        if !session.has_plan() {
            planned.clone()?;
        }
        let clusters = job.fleet.clusters.values().filter(|_| self.unit.cluster.is_none());
        let names: Vec<&str> = clusters
            .flat_map(|cluster| [cluster.id.as_str(), cluster.captures.get("name").map_or("", String::as_str)])
            .collect();
        // Even a failed plan is read, to learn which secrets its errors may quote.
        let read = session.show().await.and_then(|json| {
            let read = secrets::learn(|scrubber| {
                plan::json::read_with_values(&json, &job.fleet.config.hiding, &names, scrubber)
            });
            let fix = "fix: see that the wrapper passes the tool's output on unchanged";
            let read = read.map_err(|error| vec![Diagnostic::new("cannot read the plan", format!("{error:#}\n{fix}"))]);
            Ok((json, read?))
        });
        let (coverage, (json, (plan, outputs, proposal))) = (planned?, read?);
        if plan.errored {
            return Err(Diagnostic::new(
                "planning failed, though the tool exited with 0",
                "fix: run with -v to see why",
            )
            .into());
        }
        let coverage = if plan.incomplete { Coverage::Part } else { coverage };
        Ok(Planned { json, plan, coverage, outputs, proposal: secrets::scrubbed(proposal) })
    }

    fn describe(&mut self, saved: &Saved<'_>) -> Result<(), Halt> {
        let is_protected = |kind: &String| self.run.job.fleet.config.protect.iter().any(|glob| glob.is_match(kind));
        let dangers = saved.plan.changes.iter().filter(|change| change.is_dangerous());
        let protected = dangers
            .filter(|change| change.kind.as_ref().is_some_and(is_protected) || change.is_replaced_for_its_path());
        self.outcome.protected = protected.map(|change| change.address.clone()).collect();
        self.outcome.plan = Some(saved.plan.clone());
        self.outcome.remarks = saved.remarks.clone();
        self.outcome.status = if saved.plan.changes.is_empty() { Status::NoChanges } else { Status::Changes };
        Ok(secrets::with(|scrubber| sharing::publishable(self.unit, &saved.outputs, scrubber))?)
    }

    /// Shows a line of output, without its secrets.
    fn watcher(&self) -> impl Fn(&str) + Sync {
        let line = &self.line;
        move |text| line.detail(&shorten(&secrets::scrubbed(text.to_owned()), MAX_LINE_CHARS))
    }

    /// Gives the variables that `tokens` names, and that `is_wanted`, a token with most of its life ahead.
    async fn mint(&mut self, session: &mut Session<'_>, is_wanted: impl Fn(&str) -> bool) -> Result<(), Halt> {
        for (variable, scope) in self.unit.config.tokens.iter().filter(|(variable, _)| is_wanted(variable)) {
            let name = format!("TF_VAR_{variable}");
            if self.run.job.template_env.env(&name).is_some() {
                continue;
            }
            let azure = self.run.identity(self.unit)?.azure;
            let token = self.run.job.setup.credentials.azure_token(&azure, scope).await;
            let token =
                token.map_err(|error| Diagnostic::new(format!("no token for `{variable}`"), format!("{error:#}")))?;
            session.set_env(name, token.expose_secret());
        }
        Ok(())
    }

    async fn hook(
        &self,
        session: &Session<'_>,
        name: &str,
        line: &Option<String>,
        file: Option<(&'static str, String)>,
    ) -> Result<Option<Remark>, Halt> {
        let Some(line) = line else { return Ok(None) };
        let cluster = self.unit.cluster.as_ref();
        let texts = [
            ("FLEETRUN_UNIT", self.unit.id.to_string()),
            ("FLEETRUN_CLUSTER", cluster.map(|cluster| cluster.id.to_string()).unwrap_or_default()),
            ("FLEETRUN_WAVE", self.outcome.wave.clone().unwrap_or_default()),
        ];
        let doc = cluster.map(|cluster| ("FLEETRUN_DOC", json!(cluster.doc).to_string()));
        self.line.phase(name);
        let hook_env = HookEnv { texts: texts.into(), files: doc.into_iter().chain(file).collect() };
        Ok(session.hook(name, line, &hook_env, &self.watcher()).await?)
    }
}
