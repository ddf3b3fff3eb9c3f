//! Gives one wave's jobs what `reconcile` offers.

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::{Layout, Rollout};
use crate::{
    app::{applied_configs::AppliedConfigs, driver::rollout::decide},
    model::outcome::Outcome,
    repo::{affected::Selection, fleet::Fleet, setup::Environment},
    report::workflows::{WorkflowKind, WrittenWorkflow},
    rollout::{
        gate, job,
        ledger::{Ledger, LedgerEvent, due},
        reconcile::{Batching, Decisions, Request, Scope},
        request::Trigger,
        spread::{self, Choice, JobPart},
        wave::{self, NextWave, RunState, WaveJob},
    },
    system::{clock, github::environments},
};

#[derive(Default)]
pub struct Chosen {
    pub job: WaveJob,
    /// The outcomes of the wave's units that need no job.
    decided: Vec<Outcome>,
    /// Whether this wave or a later one has anything to do.
    has_work: bool,
}

impl Rollout<'_> {
    /// Returns whether this wave or a later one has anything to do.
    pub(super) async fn prepare_wave(
        &self,
        progress: &mut RunState,
        ledger: &mut Ledger,
        position: usize,
    ) -> Result<bool> {
        let wave = &self.fleet.config.waves[position];
        let Chosen { job, decided, has_work } = match progress.is_applying() {
            true => self.prepare_apply(progress, ledger, position).await?,
            false => Chosen {
                has_work: true,
                ..self.next_job(&self.fleet, ledger, progress, position, &Decisions::default())
            },
        };
        progress.has_progressed |= !decided.is_empty();
        progress.add_outcomes(&wave.name, decided);
        progress.next_job = Some(job).filter(|job| has_work && job.is_needed());
        Ok(has_work)
    }

    async fn prepare_apply(&self, progress: &mut RunState, ledger: &mut Ledger, position: usize) -> Result<Chosen> {
        let wave = &self.fleet.config.waves[position];
        if self.layout == Layout::Matrix {
            // The next run has the workflow for that commit.
            if !self.can_apply(&*self.head(ledger)?) {
                return Ok(Chosen::default());
            }
            self.take_over(progress, ledger, position).await?;
        }
        let mut chosen = self.assign(progress, &mut ledger.clone(), position, &[])?;
        if chosen.job.units.is_empty() && chosen.decided.is_empty() {
            return Ok(chosen);
        }
        let environments = environments::verify(&self.api, wave).await?;
        if !chosen.job.units.is_empty() {
            self.ensure_one_job_is_approved(wave, &environments).await?;
        }
        let assign = |ledger: &mut Ledger| self.assign(progress, ledger, position, &environments);
        let events = self.moves_for_the_history(progress, ledger, &chosen.decided);
        (*ledger, chosen) = self.update_with(&format!("Begin wave {}", wave.name), &events, assign)?;
        let head = self.head(ledger)?;
        let reviews =
            chosen.job.assigned_at.iter().map(|(id, at)| (id.clone(), progress.reviews_of(&head, ledger, id, *at)));
        progress.reviewed.extend(reviews.collect_vec());
        Ok(chosen)
    }

    /// `environments` are the wave's gate and its environment.
    fn assign(
        &self,
        progress: &RunState,
        ledger: &mut Ledger,
        position: usize,
        environments: &[(&String, Environment)],
    ) -> Result<Chosen> {
        let (wave, now, run) = (&self.fleet.config.waves[position], clock::now(), self.step.runner.run_id().run);
        ensure!(
            self.can_apply(&*self.head(ledger)?),
            "a newer commit has changed the waves or the workflow, so this run cannot go on\n  fix: see the run of that commit"
        );
        let has_a_matrix = self.layout == Layout::Matrix;
        let standing = if has_a_matrix { None } else { ledger.set_aside_assignment(&wave.name, now) };
        let mut chosen = self.choose(progress, ledger, position)?;
        job::record_decided(ledger, &chosen.decided, now);
        let (job, request) = (&mut chosen.job, &progress.request);
        job.assign_unless_covered(
            ledger,
            standing,
            request.is_plain(),
            (has_a_matrix || request.only.is_empty()).then_some(run),
            now,
        );
        chosen.has_work |= !job.units.is_empty();
        if job.assignment.is_none() || self.layout == Layout::OneJob {
            return Ok(chosen);
        }
        let is_ahead = |name: &String| wave.gate.as_ref() != Some(name) || !gate::is_passed(job, progress, ledger);
        let asked = environments.iter().filter(|(name, own)| own.has_reviewers() && is_ahead(name)).collect_vec();
        let people = Some(gate::may_not_approve(job, progress, ledger)).filter(|people| !people.is_empty());
        let guarded = asked.iter().filter(|(_, own)| own.prevents_self_review);
        job.may_not_approve = guarded.filter_map(|(name, _)| Some(((*name).clone(), people.clone()?))).collect();
        if let Some((environment, _)) = asked.first() {
            ledger.record(LedgerEvent::AwaitsApproval { wave: &wave.name, environment }, now);
        }
        Ok(chosen)
    }

    /// Whether this run's workflow has the jobs, variables and secrets that `head` needs.
    fn can_apply(&self, head: &Fleet) -> bool {
        let [theirs, own] =
            [head, &self.fleet].map(|fleet| fleet.config.waves.iter().map(|own| (&own.name, &own.environment)));
        let [newer, written] = [head, &self.fleet].map(|fleet| WrittenWorkflow::read(fleet, WorkflowKind::Apply));
        theirs.eq(own) && (self.layout == Layout::OneJob || newer.means_the_same_as(&written))
    }

    /// The job is not assigned yet.
    pub(super) fn choose(&self, progress: &RunState, ledger: &mut Ledger, position: usize) -> Result<Chosen> {
        let head = self.head(ledger)?;
        let named = self.note_named(&head, ledger, progress, position);
        let decide =
            |batching| decide(&head, ledger, Request { batching, ..request(progress, ledger, named.as_ref()) });
        let Choice { decisions, shared_batch, checks_health } = match self.layout {
            Layout::Matrix => spread::choose(&head, position, decide),
            Layout::OneJob => Choice { decisions: decide(Batching::LeftToTheJob), ..Choice::default() },
        };
        let Chosen { mut job, decided, .. } = self.next_job(&head, ledger, progress, position, &decisions);
        (job.checks_health, job.commits) = (checks_health, gate::commits_of(&job, &head, ledger));
        match shared_batch {
            Some((limits, parts)) => (job.shared_batch, job.parts) = (Some(limits), parts),
            None if self.layout == Layout::Matrix => job.parts = vec![JobPart::default()],
            None => {}
        }
        let offered = decisions.offers.iter().chain(&decisions.removals).map(|offer| offer.wave);
        // Nothing is offered in a wave that another run has, and yet this run may take it over.
        let taken = ledger.standing().filter_map(|(wave, _)| head.config.position_of(wave));
        let taken = taken.filter(|_| progress.request.origin.trigger != Trigger::WakeUp);
        let is_ahead = offered.chain(decisions.health_checks.iter().copied()).chain(taken).any(|wave| wave > position);
        Ok(Chosen { job, has_work: is_ahead || checks_health || !decided.is_empty(), decided })
    }

    /// What is ready for the same request, and why the rest waits.
    pub(super) fn decide_at_the_end(&self, head: &Fleet, ledger: &mut Ledger, progress: &RunState) -> Decisions {
        let named = self.note_named(head, ledger, progress, head.config.waves.len());
        decide(head, ledger, request(progress, ledger, named.as_ref()))
    }

    /// Returns the units that a manual run names. They are asked for from the wave at `position` on.
    fn note_named(&self, head: &Fleet, ledger: &mut Ledger, progress: &RunState, position: usize) -> Option<Selection> {
        let mut named = (!self.filter.is_everything()).then(|| due::or_named(head, ledger, &self.filter, |_| true));
        named.iter_mut().for_each(|named| progress.request.resources.narrow(head, named));
        let mut requested = named.clone().unwrap_or_default();
        ledger.record(LedgerEvent::Step { head, requested: &requested }, clock::now());
        requested.retain(|id, _| head.units.get(id).is_some_and(|unit| unit.wave >= Some(position)));
        ledger.record(LedgerEvent::Requested(&requested), clock::now());
        named
    }

    fn next_job(
        &self,
        fleet: &Fleet,
        ledger: &Ledger,
        progress: &RunState,
        position: usize,
        decisions: &Decisions,
    ) -> Chosen {
        let remaining = wave::remaining(fleet, ledger, progress.request.kind, &self.filter, position, clock::now());
        let next = NextWave { fleet, ledger, progress, position, remaining };
        let configs = AppliedConfigs::load(&self.step.project, ledger, &next.needed_as_applied());
        let (job, decided) =
            next.job(decisions, &configs.units(), &configs.not_found, self.step.runner.run_id().attempt);
        Chosen { job, decided, has_work: false }
    }
}

fn request<'a>(progress: &RunState, ledger: &Ledger, named: Option<&'a Selection>) -> Request<'a> {
    Request {
        scope: named.map_or(Scope::Due, Scope::Named),
        names_units: named.is_some(),
        first_assignment: progress.first_assignment.unwrap_or(ledger.next_assignment()),
        failures: progress.request.origin.failures(),
        ..Request::of_a_reader(ledger)
    }
}
