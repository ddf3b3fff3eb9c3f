//! Carries out what `run::next` asks of a process that runs the tool.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use anyhow::{Result, bail};
use futures_util::future::LocalBoxFuture;
use itertools::Itertools;

use super::Driver;
use crate::{
    app::{applied_configs::AppliedConfigs, picks},
    model::{
        id::{CommitNumber, ReservationId, UnitId},
        outcome::{Diagnostic, Outcome},
        output::OutputNames,
        reason::Reason,
        text::shorten,
        time::{Moment, format_duration},
    },
    plan::approval::{Approval, Consent},
    repo::{
        affected::Selection,
        fleet::{Fleet, unit::Unit},
    },
    rollout::{
        assignment::Task,
        ledger::{ApplyResult, Attempt, CheckResult, Event, HealthCheck},
        queue::cluster_or_stack,
        reconcile::ReadyUnits,
        result::UnitResult,
        run::{self, Action, Applier, News, Run},
        run_results::RunResults,
        upstream::{RequiredNames, Upstream, Upstreams},
    },
    system::{clock, secrets, terminal},
    worker::Results,
};

/// Of what a failed health check has printed, the ledger keeps this many of the last lines.
const HEALTH_LINES: usize = 10;
const HEALTH_LINE_CHARS: usize = 300;

/// What a process can learn of the world outside it while it applies.
pub trait Surroundings {
    /// Brings the recorder's ledger and the run's news up to date.
    fn look(&self, driver: &Driver<'_>, occasion: Occasion, news: &mut News) -> Result<()>;

    /// Asks a service for news, which the next `look` then has. A request has its price, so this is not done for each look.
    fn before_a_batch(&self) -> LocalBoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// Who has agreed to this batch, and to what.
    fn permission(&self, driver: &Driver<'_>, ready: &ReadyUnits) -> (Approval, Consent);

    /// Returns once `until` has passed, or earlier if there is a command or an interrupt.
    fn wait<'w>(&'w self, driver: &'w Driver<'_>, until: Moment) -> LocalBoxFuture<'w, Result<()>>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    BeforeAUnit,
    BeforeABatch,
    AfterASoak,
}

/// An apply that is under way.
pub struct Applying<'a> {
    pub applier: RefCell<Applier>,
    surroundings: &'a dyn Surroundings,
}

impl<'a> Applying<'a> {
    pub fn new(applier: Applier, surroundings: &'a dyn Surroundings) -> Self {
        Self {
            applier: applier.into(),
            surroundings,
        }
    }

    pub(super) fn look(&self, driver: &Driver<'_>, occasion: Occasion) -> Result<()> {
        let news = &mut self.applier.borrow_mut().news;
        if driver.worker.interrupt().is_raised() {
            news.stop_for(Reason::Interrupted);
        }
        self.surroundings.look(driver, occasion, news)
    }
}

impl Driver<'_> {
    /// `selection` are the units that the report is to account for, even if their turn does not come.
    pub async fn roll_out(
        &self,
        applying: &Applying<'_>,
        selection: &Selection,
    ) -> Result<Results> {
        let head = self.worker.head;
        let mut results = RunResults::default();
        // By commit and picks.
        let mut upstreams: BTreeMap<(CommitNumber, Vec<CommitNumber>), Upstreams> = BTreeMap::new();

        applying.look(self, Occasion::BeforeABatch)?;
        let finish = loop {
            let action = run::next(
                head,
                &self.recorder.ledger(),
                Run::Applier(&applying.applier.borrow()),
                clock::now(),
            );
            match action {
                Action::Record(what, events) => {
                    self.recorder.append_unless_changed(&what, &events)?;
                }
                Action::Reserve(what, events, reserved) => {
                    if self.recorder.append_unless_changed(&what, &events)? {
                        applying.applier.borrow_mut().note_reserved(reserved);
                    }
                }
                Action::Apply(attempt, ready) => {
                    applying.surroundings.before_a_batch().await;
                    let is_a_rollback = |id| {
                        self.recorder
                            .ledger()
                            .get(id)
                            .is_some_and(|record| !record.rollback_of.is_empty())
                    };
                    let is_a_rollback = ready.units.keys().any(is_a_rollback);
                    if is_a_rollback || !ready.picks.is_empty() {
                        // The outputs that units gave earlier in this run may be about to change.
                        upstreams.clear();
                    }
                    let at_commit = upstreams
                        .entry((ready.commit, ready.picks.clone()))
                        .or_default();
                    for result in self.apply(applying, attempt, &ready, at_commit).await? {
                        if !is_a_rollback
                            || !results.has_failed(&result.outcome.id)
                            || !result.is_done()
                        {
                            results.add(result);
                        }
                    }
                    applying.applier.borrow_mut().note_applied(attempt, ready);
                    applying.look(self, Occasion::BeforeABatch)?;
                }
                Action::CheckHealth(wave) => {
                    if let Some(check) = self.check_health(wave).await {
                        let event =
                            Event::HealthChecked(head.config.waves[wave].name.clone(), check);
                        self.recorder
                            .append("Record a health check", |_| Ok(vec![event.clone()]))?;
                    }
                    applying.look(self, Occasion::BeforeABatch)?;
                }
                Action::Wait(wave, until) => {
                    let soak = head
                        .config
                        .wave_named(&wave)
                        .map(|wave| wave.soak)
                        .unwrap_or_default();
                    let left = soak.min(Duration::from_secs(
                        until.0.saturating_sub(clock::now().0).max(1),
                    ));
                    terminal::note(&format!(
                        "Waiting {} before the next batch, until {until}.",
                        format_duration(left)
                    ));
                    applying.surroundings.wait(self, until).await?;
                    applying.applier.borrow_mut().note_waited();
                    applying.look(self, Occasion::AfterASoak)?;
                }
                Action::Finish(finish) => break finish,
                _ => bail!("only a job that keeps the ledger can do what comes next"),
            }
        };

        let units = results.finish(selection, head, &finish);
        Ok(Results {
            units,
            upstreams: upstreams.into_values().flatten().collect(),
        })
    }

    async fn apply(
        &self,
        applying: &Applying<'_>,
        attempt: Attempt,
        ready: &ReadyUnits,
        upstreams: &mut Upstreams,
    ) -> Result<Vec<UnitResult>> {
        self.recorder.begin(attempt);
        let (approval, consent) = applying.surroundings.permission(self, ready);
        let results = if ready
            .units
            .keys()
            .any(|id| self.worker.head.units.contains_key(id))
        {
            self.apply_at_its_commit(
                Task::Apply(approval, consent, ready.limits.clone()),
                ready,
                upstreams,
            )
            .await?
        } else {
            let configs =
                AppliedConfigs::load(self.project, &self.recorder.ledger(), ready.units.keys());
            self.remove(&configs, ready, approval, consent).await?
        };
        // Some units are decided on without the worker, so their ends are not recorded yet.
        for result in &results {
            let last_end = self
                .recorder
                .ledger()
                .get(&result.outcome.id)
                .and_then(|record| record.last_end);
            if last_end.is_none_or(|end| end.attempt != attempt) {
                self.recorder.record_end(result)?;
            }
        }
        Ok(results)
    }

    async fn apply_at_its_commit(
        &self,
        task: Task,
        ready: &ReadyUnits,
        upstreams: &mut Upstreams,
    ) -> Result<Vec<UnitResult>> {
        let head = self.worker.head;
        let older = match self.fleet_for(ready) {
            Ok(older) => older,
            Err(error) => {
                let failed = |id: &UnitId| Outcome::failed(id.clone(), error.clone()).into();
                return Ok(ready.units.keys().map(failed).collect());
            }
        };
        let fleet = older.as_ref().unwrap_or(head);
        let other_worker = if std::ptr::eq(fleet, self.worker.fleet) {
            None
        } else {
            Some(self.worker.at(fleet)?)
        };
        let worker = other_worker.as_ref().unwrap_or(self.worker);
        let nothing = RequiredNames {
            used: OutputNames::nothing(),
            values: OutputNames::nothing(),
        };
        let wanted = ready
            .units
            .keys()
            .map(|id| (id.clone(), nothing.clone()))
            .collect();
        let results = self
            .run_on(worker, task, ready.units.clone(), wanted, upstreams.clone())
            .await?;
        upstreams.extend(
            results
                .upstreams
                .into_iter()
                .filter(|(_, given)| matches!(given, Upstream::Gave(_))),
        );
        Ok(results.units)
    }

    /// `None` for the head's.
    fn fleet_for(&self, ready: &ReadyUnits) -> Result<Option<Fleet>, Diagnostic> {
        let ledger = self.recorder.ledger();
        let wave = &self.worker.head.config.waves[ready.wave].name;
        let Some(commit) = ledger
            .commit_id(ready.commit)
            .filter(|_| ready.commit != ledger.head_number())
        else {
            return Ok(None);
        };
        if ready.picks.is_empty() {
            let is_going_back = ready
                .units
                .keys()
                .filter_map(|id| ledger.get(id))
                .any(|record| !record.rollback_of.is_empty());
            terminal::note(&if is_going_back {
                format!("Wave {wave} goes back to {}.", commit.short())
            } else {
                format!(
                    "Wave {wave} gets {}, and not yet the commits after it.",
                    commit.short()
                )
            });
            let fleet = self
                .project
                .fetch_commit(&commit)
                .and_then(|commit| self.project.fleet(Some(&commit)));
            return fleet.map(Some).map_err(|error| {
                let fix = "fix: fetch that commit, or skip it with `fleetrun rollout promote`";
                Diagnostic::new(
                    format!("cannot load commit {}", commit.short()),
                    format!("{error:#}\n{fix}"),
                )
            });
        }
        let picked = picks::names(&ledger, &ready.picks);
        terminal::note(&format!(
            "Wave {wave} gets {}, with {picked} on top.",
            commit.short()
        ));
        let fleet = picks::fleet(
            self.project,
            &ledger,
            ready.commit,
            &ready.picks,
            ready.units.keys(),
        );
        fleet.map(Some).map_err(|error| {
            Diagnostic::new(
                format!("{error:#}"),
                "fix: merge what these units are to run, and promote that",
            )
        })
    }

    /// `None` if the check was interrupted.
    pub async fn check_health(&self, position: usize) -> Option<HealthCheck> {
        let head = self.worker.head;
        let wave = &head.config.waves[position];
        let at = clock::now();
        let has_a_change = |unit: &&Unit| {
            let ledger = self.recorder.ledger();
            let Some(record) = ledger.get(&unit.id) else {
                return false;
            };
            let mut applies = record.applies.iter().chain(
                record
                    .request
                    .iter()
                    .flat_map(|request| &request.last_apply),
            );
            applies.any(|apply| apply.result == ApplyResult::Changed)
        };
        let changed = head
            .units
            .values()
            .filter(|unit| unit.wave == Some(position))
            .filter(has_a_change);
        let checked = self
            .worker
            .check_health(
                wave,
                &changed.filter_map(cluster_or_stack).unique().collect_vec(),
            )
            .await;
        if checked.is_err() && self.worker.interrupt().is_raised() {
            return None;
        }
        let errors = checked.err().unwrap_or_default();
        let printed = secrets::scrubbed(errors.iter().join("\n"));
        let mut output = None;
        if errors.is_empty() {
            terminal::note(&format!("Wave {} is healthy.", wave.name));
        } else {
            terminal::note(&format!("Wave {} is not healthy.\n{printed}", wave.name));
            output = Some(
                printed
                    .lines()
                    .tail(HEALTH_LINES)
                    .map(|line| shorten(line, HEALTH_LINE_CHARS))
                    .join("\n"),
            );
        }
        let result = CheckResult {
            number: ReservationId::default(),
            at,
            has_passed: errors.is_empty(),
        };
        Some(HealthCheck { result, output })
    }
}
