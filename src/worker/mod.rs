//! Walks the unit graph: asks `schedule` what to do, has `tool` do it, and keeps the ledger.

mod journal;
pub mod progress;
mod questions;
mod setup;
mod step;
mod supply;
mod unsaved;

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tracing::{debug, info};

pub use self::setup::{RunOptions, Setup};
use self::{progress::Progress, questions::Asked, step::Saved, supply::States};
use crate::{
    model::{
        hash_key::HashKey,
        id::UnitId,
        memo::lock,
        outcome::{Cause, Outcome, Status},
        output::OutputNames,
    },
    plan::review::{PlannedChanges, Review, ReviewedChange, ReviewedChanges},
    repo::{
        affected::Selection,
        config::template::TemplateEnv,
        fleet::{Fleet, unit::Unit},
    },
    rollout::{
        batches::{self, Brake, Turn},
        gate::{Stop, Upstream, Upstreams, gate},
        identity::Phase,
        inputs::Handed,
        queue::Queue,
        record::Ledger,
        sharing,
    },
    system::{secrets, store::Store, terminal},
};

/// All that a run is given.
#[derive(Clone)]
pub struct Job<'a> {
    pub setup: &'a Setup,
    pub fleet: &'a Fleet,
    /// The fleet as it is now, where `fleet` is that of an earlier commit.
    pub live: &'a Fleet,
    /// With `--base`, the fleet that is taken to have been applied.
    pub base: Option<&'a Fleet>,
    pub selection: &'a Selection,
    pub purpose: Purpose,
    pub phase: Phase,
    /// Whether units outside the selection may be taken as applied.
    pub rest_is_unchanged: bool,
    pub handed: BTreeMap<UnitId, Handed>,
    pub template_env: &'a TemplateEnv,
    /// `None` where another job writes the ledger, from this one's result.
    pub store: Option<&'a Store>,
    pub key: &'a HashKey,
    pub jobs: usize,
    pub allow_destroy: bool,
    /// Set where a plan is applied only within its reviews.
    pub warrants: Option<&'a BTreeMap<UnitId, ReviewedChanges>>,
    pub keeps_reviews: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Change,
    Destroy,
    Drift,
}

pub struct Run<'a> {
    job: Job<'a>,
    ledger: Mutex<Ledger>,
    /// The outputs that the ledger keeps in clear.
    shared: BTreeMap<UnitId, OutputNames>,
    states: States,
    asked: Asked,
    /// Plans that await confirmation.
    saved: Mutex<BTreeMap<UnitId, Saved<'a>>>,
    proposals: Mutex<BTreeMap<UnitId, PlannedChanges>>,
    /// Plans that no review covers.
    held: Mutex<BTreeMap<UnitId, Vec<ReviewedChange>>>,
    /// Units that an earlier walk finished for good.
    settled: Mutex<BTreeMap<UnitId, Done>>,
    /// How the last walk left each unit.
    walked: Mutex<Upstreams>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plan,
    /// Plan, and keep the plans for `ApplySaved`.
    PlanAndSave,
    /// Apply the saved plans, and leave all else for the next round.
    ApplySaved,
    /// Plan each unit when its turn comes, and apply that plan.
    Apply,
}

#[derive(Clone)]
struct Done {
    /// `None` for a unit that is not selected.
    outcome: Option<Outcome>,
    upstream: Upstream,
}

impl Mode {
    fn applies(self) -> bool {
        matches!(self, Self::ApplySaved | Self::Apply)
    }
}

impl<'a> Run<'a> {
    pub fn new(job: Job<'a>, ledger: Ledger) -> Self {
        secrets::learn(|scrubber| job.fleet.add_secrets(job.template_env, scrubber));
        let (states, asked, saved, proposals, held, walked) = Default::default();
        let elsewhere = job
            .handed
            .iter()
            .map(|(id, handed)| (id.clone(), Done { outcome: None, upstream: handed.upstream.clone() }));
        let settled = Mutex::new(elsewhere.collect());
        Self {
            shared: sharing::shared_outputs(job.fleet),
            job,
            ledger: Mutex::new(ledger),
            states,
            asked,
            saved,
            proposals,
            held,
            settled,
            walked,
        }
    }

    /// The outcome of every selected unit that is in the fleet, by id.
    pub async fn walk(&self, mode: Mode) -> Vec<Outcome> {
        let (fleet, selection) = (self.job.fleet, self.job.selection);
        let progress = Progress::new(
            selection.keys().filter(|id| fleet.units.contains_key(id) && !lock(&self.settled).contains_key(id)).count(),
        );
        let batches = match self.job.purpose {
            Purpose::Change if mode.applies() => batches::assign(fleet, selection, &lock(&self.ledger)),
            _ => BTreeMap::new(),
        };
        let mut queue = Queue::new(fleet, self.job.jobs, mode.applies().then_some(batches));
        let mut running = FuturesUnordered::new();
        let (mut upstreams, mut outcomes, mut brake) = (Upstreams::new(), Vec::<Outcome>::new(), Brake::default());
        // The last turn in which anything was applied, until it has soaked.
        let mut fresh: Option<Turn> = None;
        loop {
            while let Some((unit, turn)) = queue.start() {
                let own: Upstreams = unit
                    .needs
                    .iter()
                    .filter_map(|need| Some((need.unit.clone(), upstreams.get(&need.unit)?.clone())))
                    .collect();
                let is_braked = mode.applies() && self.job.purpose == Purpose::Change;
                let barred = brake.bar(&fleet.config, turn).filter(|_| is_braked);
                if fresh.take_if(|last| *last < turn).is_some_and(|last| last.wave == turn.wave) && barred.is_none() {
                    self.soak(fleet.config.waves[turn.wave].soak).await;
                }
                let progress = &progress;
                running.push(async move { (unit, turn, self.visit(unit, own, barred, mode, progress).await) });
            }
            let Some((unit, turn, done)) = running.next().await else { break };
            if let Some(outcome) = &done.outcome {
                brake.note(&fleet.config, unit, turn, outcome.status);
                fresh = (outcome.status == Status::Applied).then_some(turn).or(fresh);
            }
            queue.finish(&unit.id);
            upstreams.insert(unit.id.clone(), done.upstream);
            outcomes.extend(done.outcome);
        }
        *lock(&self.walked) = upstreams;
        // A secret that one unit marks may turn up unmarked in another that ran earlier.
        for outcome in outcomes.iter_mut().filter(|_| mode.applies()) {
            outcome.errors.extend(self.scrub_record(&outcome.id).err());
        }
        secrets::scrub(&mut outcomes);
        outcomes.sort_by(|a, b| a.id.cmp(&b.id));
        outcomes
    }

    async fn soak(&self, time: Duration) {
        if !time.is_zero() {
            terminal::note(&format!("Waiting {} before the next batch.", humantime::format_duration(time)));
            tokio::time::timeout(time, self.job.setup.tools.interrupt.raised()).await.ok();
        }
    }

    pub fn job(&self) -> &Job<'a> {
        &self.job
    }

    pub fn ledger(&self) -> Ledger {
        lock(&self.ledger).clone()
    }

    pub fn held(&self) -> BTreeMap<UnitId, Vec<ReviewedChange>> {
        lock(&self.held).clone()
    }

    /// What reviewers are shown of each unit, after a walk that keeps reviews.
    pub fn reviews(&self, outcomes: &[Outcome]) -> BTreeMap<UnitId, Review> {
        let mut proposals = std::mem::take(&mut *lock(&self.proposals));
        let review = |outcome: &Outcome| match self.job.fleet.units.get(&outcome.id) {
            Some(unit) if outcome.status == Status::Deferred => (unit.id.clone(), Review::Deferred(unit.fingerprint)),
            Some(unit) => {
                let proposal = secrets::scrubbed(proposals.remove(&unit.id).unwrap_or_default());
                (unit.id.clone(), Review::Planned(proposal.review(self.job.key)))
            }
            None => (outcome.id.clone(), Review::Removed),
        };
        outcomes.iter().map(review).collect()
    }

    pub fn upstream(&self, id: &UnitId) -> Upstream {
        lock(&self.walked).get(id).cloned().unwrap_or(Upstream::Untouched)
    }

    async fn visit(
        &self,
        unit: &'a Unit,
        upstreams: Upstreams,
        barred: Option<Stop>,
        mode: Mode,
        progress: &Progress,
    ) -> Done {
        if let Some(done) = lock(&self.settled).get(&unit.id) {
            return done.clone();
        }
        let change = self.job.selection.get(&unit.id).map(|selected| selected.change);
        let allowed = gate(unit, change, &upstreams, mode.applies()).and_then(|()| match barred {
            _ if self.job.setup.tools.interrupt.is_raised() => Err(Stop::skipped(Cause::Interrupted)),
            Some(stop) => Err(stop),
            None => Ok(()),
        });
        if let Some(selected) = self.job.selection.get(&unit.id) {
            let reasons =
                if selected.reasons.is_empty() { "it was asked for".into() } else { selected.reasons.join("; ") };
            match &allowed {
                Ok(()) => info!("{}: runs: {reasons}", unit.id),
                Err(stop) => info!("{}: does not run: {}", unit.id, stop.cause),
            }
            debug!(
                "{}: fingerprint {:?}, wave {}",
                unit.id,
                unit.fingerprint,
                self.job.fleet.wave_name(unit).unwrap_or("none")
            );
        }
        let saved = lock(&self.saved).remove(&unit.id).filter(|_| mode == Mode::ApplySaved);
        let mut done = match allowed {
            Ok(()) => self.step(unit, &upstreams, saved, mode, progress).await,
            Err(stop) => self.stopped(unit, stop),
        };
        let Some(outcome) = &mut done.outcome else { return done };
        if self.job.phase == Phase::Apply && matches!(outcome.status, Status::Failed | Status::Held) {
            outcome.errors.extend(self.note_trouble(&unit.id, outcome.status).err());
        }
        progress.finished(outcome);
        // A plan that failed is not tried again in the next round.
        if mode.applies() && outcome.status != Status::Deferred || outcome.status == Status::Failed {
            lock(&self.settled).insert(unit.id.clone(), done.clone());
        }
        done
    }

    fn stopped(&self, unit: &Unit, stop: Stop) -> Done {
        let upstream = stop.upstream(&unit.id);
        let outcome = self
            .job
            .selection
            .contains_key(&unit.id)
            .then(|| Outcome { cause: Some(stop.cause), ..self.outcome(unit, stop.status) });
        Done { outcome, upstream }
    }

    fn outcome(&self, unit: &Unit, status: Status) -> Outcome {
        Outcome {
            reasons: self.job.selection.get(&unit.id).map(|selected| selected.reasons.clone()).unwrap_or_default(),
            wave: self.job.fleet.wave_name(unit).map(str::to_owned),
            names: unit.own_names(),
            is_cluster: unit.cluster.is_some(),
            ..Outcome::new(unit.id.clone(), status)
        }
    }
}
