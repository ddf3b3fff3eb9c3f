//! A process that runs the tool, on a laptop or as a job. It only carries out what `run::next` asks.

use std::rc::Rc;

use super::{Guarantee, operator::Simulation, tool::Batch, world::Knowledge};
use crate::{
    model::{id::UnitId, reason::Reason, time::Moment},
    plan::approval::Approval,
    repo::fleet::Fleet,
    rollout::{
        job::{self, JobResults},
        ledger::{Attempt, Event, Ledger, UnitEnd, UnitEvent},
        result::UnitResult,
        run::{self, Action, Applier, Run},
        run_results::RunResults,
        wave::{RunState, WaveJob},
    },
    system::store::{Entry, LedgerStore, journal::Journal},
};

pub struct Process {
    pub applier: Applier,
    pub known: Knowledge,
    /// `None` on a laptop, which writes the ledger itself.
    job: Option<JobBooks>,
    batch: Option<Batch>,
    waits_until: Option<Moment>,
    results: RunResults,
}

/// A job's own copy of the ledger, and the events that it is to hand over.
struct JobBooks {
    job: WaveJob,
    copy: Ledger,
    journal: Journal,
}

impl Process {
    /// `job` has the copy of the ledger that it starts with.
    pub fn new(applier: Applier, known: Knowledge, job: Option<(WaveJob, Ledger)>) -> Self {
        let job = job.map(|(job, copy)| JobBooks {
            job,
            copy,
            journal: Journal::default(),
        });
        Self {
            applier,
            known,
            job,
            batch: None,
            waits_until: None,
            results: RunResults::default(),
        }
    }

    pub fn ledger<'s>(&'s self, sim: &'s Simulation<'_>) -> &'s Ledger {
        self.job.as_ref().map_or(&sim.ledger, |books| &books.copy)
    }

    fn head<'a>(&self, sim: &Simulation<'a>) -> &'a Rc<Fleet> {
        &sim.world.repository.commits[self.known.head].fleet
    }

    /// Returns the results once the process is over. A job has the `state` of its run.
    pub fn turn(
        &mut self,
        state: Option<&RunState>,
        sim: &mut Simulation<'_>,
    ) -> Option<JobResults> {
        if let Some(mut batch) = self.batch.take() {
            batch.turn(self, sim);
            if batch.is_done() {
                self.applier.note_applied(batch.attempt, batch.ready);
            } else {
                self.batch = Some(batch);
            }
            return None;
        }
        if let Some(until) = self.waits_until.take() {
            sim.pass(until);
            self.applier.note_waited();
        }
        self.look(sim);
        let head = self.head(sim);
        match run::next(
            head,
            self.ledger(sim),
            Run::Applier(&self.applier),
            sim.world.now,
        ) {
            Action::Record(_, events) => self.append(events, sim),
            Action::Reserve(_, events, reserved) => {
                self.append(events, sim);
                self.applier.note_reserved(reserved);
            }
            Action::Apply(attempt, ready) => {
                let approval = match self.job.as_ref().zip(state) {
                    Some((books, state)) => {
                        state.permission(&books.job, &ready, head, &books.copy).0
                    }
                    None => Approval::InAdvance,
                };
                self.batch = Some(Batch::new(attempt, ready, approval, sim));
            }
            Action::CheckHealth(wave) => {
                let check = sim.check_health(wave);
                self.append(
                    vec![Event::HealthChecked(
                        head.config.waves[wave].name.clone(),
                        check,
                    )],
                    sim,
                );
            }
            Action::Wait(_, until) => self.waits_until = Some(until),
            Action::Finish(finish) => {
                let Some(books) = &self.job else {
                    return Some(JobResults::default());
                };
                let units =
                    std::mem::take(&mut self.results).finish(&books.job.units, head, &finish);
                return Some(JobResults {
                    units,
                    events: books.journal.take(),
                    ..JobResults::default()
                });
            }
            _ => panic!("an applier was asked to keep the ledger"),
        }
        None
    }

    fn look(&mut self, sim: &Simulation<'_>) {
        if let Some(books) = self.job.as_mut().filter(|_| !sim.ignores_other_runs()) {
            books.copy.record_all(
                &job::news(&books.job, &books.copy, &sim.ledger),
                sim.world.now,
            );
        }
        if sim.world.tip() > self.known.head && sim.broken != Some(Guarantee::Forward) {
            self.applier.news.newer =
                Some(sim.world.repository.commits[sim.world.tip()].fleet.clone());
        }
    }

    fn append(&mut self, events: Vec<Event>, sim: &mut Simulation<'_>) {
        let Some(books) = &mut self.job else {
            return sim.record(events);
        };
        let entry = Entry {
            events: events
                .into_iter()
                .map(|event| (sim.world.now, event))
                .collect(),
            ..Entry::default()
        };
        books
            .journal
            .append(&mut books.copy, &mut |_| Ok(entry.clone()))
            .unwrap();
    }

    pub fn may_start(
        &mut self,
        id: &UnitId,
        attempt: Attempt,
        sim: &Simulation<'_>,
    ) -> Result<(), Reason> {
        self.look(sim);
        run::may_start(
            self.head(sim),
            self.ledger(sim),
            &self.applier,
            id,
            attempt.commit,
            sim.world.now,
        )?;
        self.applier.note_start(id, sim.world.now);
        Ok(())
    }

    pub fn tell(
        &mut self,
        id: &UnitId,
        event: UnitEvent,
        attempt: Attempt,
        sim: &mut Simulation<'_>,
    ) {
        self.append(vec![Event::Unit(id.clone(), event, attempt)], sim);
    }

    pub fn note_end(&mut self, result: UnitResult, attempt: Attempt, sim: &mut Simulation<'_>) {
        self.applier
            .note_end(self.head(sim), &result.outcome, sim.world.now);
        if let Some(end) = UnitEnd::of(&result) {
            self.tell(&result.outcome.id, UnitEvent::Ended(end), attempt, sim);
        }
        if self.job.is_none() {
            sim.world.note_told(self.known.process);
        }
        self.results.add(result);
    }
}
