//! The loop of an apply: ask `reconcile`, do what it offers, record the results, and ask again.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use itertools::Itertools;
use tracing::info;

use super::{AppliedConfigs, Driver};
use crate::{
    model::{
        id::{CommitId, CommitNumber, UnitId},
        outcome::{Diagnostic, Outcome},
        output::OutputNames,
        reason::Reason,
        text::count,
        time::Moment,
    },
    plan::approval::{Approval, Consent},
    repo::{
        affected::Selection,
        fleet::{Fleet, unit::Unit},
    },
    rollout::{
        assignment::Task,
        ledger::{Ledger, LedgerEvent},
        queue::cluster_or_stack,
        reconcile::{Decisions, Next, Offer, Request, reconcile},
        result::{Event, HealthResult, UnitResult},
        run_results::RunResults,
        upstream::{RequiredNames, Upstream, Upstreams},
    },
    system::{clock, terminal},
    worker::Results,
};

/// How often a soak looks for a `rollout promote` or `pause`.
const POLL: Duration = Duration::from_secs(1);

pub struct Rollout<'a> {
    pub request: Request<'a>,
    /// The units that the report is to account for, even if their turn does not come.
    pub selection: &'a Selection,
    pub applies: &'a dyn Fn(&Offer) -> (Approval, Consent),
    pub removals: (Approval, Consent),
    /// Whether to wait for this wave's soak, which ends then. Otherwise the run ends, and a later one goes on.
    pub waits_out: &'a dyn Fn(&str, Moment) -> bool,
    /// A job that applies lacks the identity for that.
    pub checks_health: bool,
    /// Is asked before each assignment, and told whether a soak has passed since the last.
    pub look_for_news: &'a dyn Fn(bool) -> Result<News>,
}

/// What has happened outside the run.
pub enum News {
    Nothing,
    Config(Rc<Fleet>),
    /// Nothing more may start.
    Stop(Reason),
}

/// What a run has gathered so far.
#[derive(Default)]
struct Gathered {
    results: RunResults,
    /// By commit, what the applied units give to those that need them.
    upstreams: BTreeMap<CommitNumber, Upstreams>,
    /// By wave, why its health check failed.
    unhealthy: BTreeMap<String, Vec<Diagnostic>>,
    newer: Option<Rc<Fleet>>,
}

impl Driver<'_> {
    /// Returns a result for each unit of the selection, and what the units that were applied give to others.
    pub async fn roll_out(&self, rollout: &Rollout<'_>) -> Result<Results> {
        let (head, mut gathered, mut has_soaked) = (self.worker.head, Gathered::default(), false);
        let mut last_assigned: Vec<Offer> = Vec::new();
        let (decisions, stop) = loop {
            let mut stop = self.worker.interrupt().is_raised().then_some(Reason::Interrupted);
            match (rollout.look_for_news)(mem::take(&mut has_soaked))? {
                News::Nothing => {}
                News::Config(newer) => gathered.newer = Some(newer),
                News::Stop(cause) => stop = stop.or(Some(cause)),
            }
            self.recorder.take_news()?;
            self.recorder
                .note("Note what is due", LedgerEvent::Step { head, requested: rollout.request.scope.named() })?;
            let mut decisions =
                decide(head, &self.recorder.ledger(), Request { newer: gathered.newer.as_deref(), ..rollout.request });
            decisions.health_checks.retain(|_| rollout.checks_health);
            match decisions.next() {
                _ if stop.is_some() => break (decisions, stop),
                Next::CheckHealth(wave) => {
                    if let Some((HealthResult { started_at, has_passed }, errors)) = self.check_health(wave).await {
                        let wave = &head.config.waves[wave].name;
                        gathered.unhealthy.insert(wave.clone(), errors);
                        self.recorder.note(
                            "Record a health check",
                            LedgerEvent::HealthChecked { wave, started_at, has_passed },
                        )?;
                    }
                }
                // A worker refuses only what `reconcile` then refuses too. A mistake in that must not become a loop.
                Next::Assign(offers) if offers == last_assigned => break (decisions, None),
                Next::Assign(offers) => {
                    let results = self.assign(rollout, offers, &mut gathered).await?;
                    results.into_iter().for_each(|result| gathered.results.add(result));
                    last_assigned = offers.to_vec();
                }
                Next::Soak { wave, until } if (rollout.waits_out)(wave, until) => {
                    let head_before = self.recorder.ledger().head_sequence();
                    self.soak(wave, until).await?;
                    // Another command has had the ledger meanwhile, and has seen newer files than this run has.
                    if self.recorder.ledger().head_sequence() != head_before {
                        break (decisions, Some(Reason::Superseded));
                    }
                    (has_soaked, last_assigned) = (true, Vec::new());
                }
                Next::Soak { .. } | Next::End => break (decisions, None),
            }
        };
        gathered.results.account_for(rollout.selection, head, &decisions, stop);
        let mut units = gathered.results.into_units();
        for UnitResult { outcome, .. } in &mut units {
            if let Some(Reason::Unhealthy(wave)) = &outcome.cause {
                outcome.errors = gathered.unhealthy.get(wave).cloned().unwrap_or_default();
            }
        }
        Ok(Results { units, upstreams: gathered.upstreams.into_values().flatten().collect() })
    }

    async fn assign(
        &self,
        rollout: &Rollout<'_>,
        offers: &[Offer],
        gathered: &mut Gathered,
    ) -> Result<Vec<UnitResult>> {
        let (head, first) = (self.worker.head, &offers[0]);
        let ids: BTreeSet<UnitId> = offers.iter().flat_map(|offer| offer.units.keys().cloned()).collect();
        let wave = &head.config.waves[first.wave].name;
        let assignment = self.recorder.assign(wave, &ids, first.sequence)?;
        let results = match ids.iter().any(|id| head.units.contains_key(id)) {
            true => self.apply(rollout, first, gathered.upstreams.entry(first.sequence).or_default()).await,
            false => {
                let configs = AppliedConfigs::load(self.project, &self.recorder.ledger(), &ids);
                self.remove(&configs, &ids.iter().collect(), rollout.removals.clone(), rollout.request.names_units)
                    .await
            }
        };
        // Some are decided on without the worker.
        for result in results.iter().flatten() {
            let last_end = self.recorder.ledger().get(&result.outcome.id).and_then(|record| record.last_end);
            if last_end.is_none_or(|end| end.attempt.assignment != assignment) {
                self.recorder.record(&result.outcome.id, Event::Ended(result))?;
            }
        }
        self.recorder.note(&format!("End wave {wave}"), LedgerEvent::AssignmentOver(assignment))?;
        results
    }

    async fn apply(&self, rollout: &Rollout<'_>, offer: &Offer, upstreams: &mut Upstreams) -> Result<Vec<UnitResult>> {
        let (own, is_head) = (self.worker, offer.sequence == self.recorder.ledger().head_sequence());
        let commit = self.recorder.ledger().commit(offer.sequence).and_then(|seen| seen.commit.clone());
        let (older, other);
        let fleet = match commit.filter(|_| !is_head) {
            None => own.head,
            Some(commit) => {
                let wave = &own.head.config.waves[offer.wave].name;
                terminal::note(&format!(
                    "Wave {wave} gets {}, since the commits after it have to wait.",
                    commit.short()
                ));
                match self.project.fetch_commit(&commit).and_then(|commit| self.project.fleet(Some(&commit))) {
                    Ok(fleet) => older = fleet,
                    Err(error) => return Ok(cannot_load(offer, &commit, &error)),
                }
                &older
            }
        };
        let worker = match std::ptr::eq(fleet, own.fleet) {
            true => own,
            false => {
                other = own.at(fleet)?;
                &other
            }
        };
        let (approval, consent) = (rollout.applies)(offer);
        let task = Task::Apply(approval, consent, offer.limits.clone());
        let nothing = RequiredNames { used: OutputNames::nothing(), values: OutputNames::nothing() };
        let wanted = offer.units.keys().map(|id| (id.clone(), nothing.clone())).collect();
        let results = self.run_on(worker, task, offer.units.clone(), wanted, upstreams.clone()).await?;
        upstreams.extend(results.upstreams.into_iter().filter(|(_, given)| matches!(given, Upstream::Gave(_))));
        Ok(results.units)
    }

    /// Also returns why it failed. `None` if it was interrupted.
    pub async fn check_health(&self, position: usize) -> Option<(HealthResult, Vec<Diagnostic>)> {
        let (head, started_at) = (self.worker.head, clock::now());
        let wave = &head.config.waves[position];
        let has_a_change = |unit: &&Unit| {
            let ledger = self.recorder.ledger();
            ledger
                .get(&unit.id)
                .is_some_and(|record| record.changes.iter().any(|own| own.done.is_some_and(|done| done.had_changes)))
        };
        let changed = head.units.values().filter(|unit| unit.wave == Some(position)).filter(has_a_change);
        let checked =
            self.worker.check_health(wave, &changed.filter_map(cluster_or_stack).unique().collect_vec()).await;
        if checked.is_err() && self.worker.interrupt().is_raised() {
            return None;
        }
        terminal::note(&match &checked {
            Ok(()) => format!("Wave {} is healthy.", wave.name),
            Err(errors) => format!("Wave {} is not healthy.\n{}", wave.name, errors.iter().join("\n")),
        });
        Some((HealthResult { started_at, has_passed: checked.is_ok() }, checked.err().unwrap_or_default()))
    }

    /// Ends early on an interrupt or a command. Meanwhile other commands, such as `exec`, can use the checkout.
    async fn soak(&self, wave: &str, until: Moment) -> Result<()> {
        let config = &self.worker.head.config;
        let soak = config.wave_named(wave).map(|wave| wave.soak).unwrap_or_default();
        let left = soak.min(Duration::from_secs(until.0.saturating_sub(clock::now().0).max(1)));
        terminal::note(&format!("Waiting {} before the next batch, until {until}.", humantime::format_duration(left)));
        let interrupt = self.worker.interrupt();
        self.worker.storage().release();
        self.recorder.release();
        while clock::now() <= until && !interrupt.is_raised() && !self.recorder.has_new_commands()? {
            tokio::time::timeout(POLL, interrupt.raised()).await.ok();
        }
        // The store comes first, as it does for every command.
        let mut has_said_so = false;
        while !(self.recorder.take_back()? && self.worker.storage().take_back()?) {
            ensure!(
                !interrupt.is_raised(),
                "interrupted while another fleetrun had this checkout; the next apply goes on"
            );
            if !mem::replace(&mut has_said_so, true) {
                terminal::note("Waiting for another fleetrun in this checkout.");
            }
            tokio::time::timeout(POLL, interrupt.raised()).await.ok();
        }
        Ok(())
    }
}

/// `reconcile`, with its time in the log.
pub fn decide(head: &Fleet, ledger: &Ledger, request: Request<'_>) -> Decisions {
    let start = Instant::now();
    let decisions = reconcile(head, ledger, request, clock::now());
    info!(
        "reconciled {} with {} in {:.2?}",
        count(head.units.len(), "unit"),
        count(ledger.commits.len(), "commit"),
        start.elapsed()
    );
    decisions
}

fn cannot_load(offer: &Offer, commit: &CommitId, error: &anyhow::Error) -> Vec<UnitResult> {
    let fix = "fix: fetch that commit, or skip it with `fleetrun rollout promote`";
    let error = Diagnostic::new(format!("cannot load commit {}", commit.short()), format!("{error:#}\n{fix}"));
    offer.units.keys().map(|id| Outcome::failed(id.clone(), error.clone()).into()).collect()
}
