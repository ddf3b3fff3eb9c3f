//! Seeded histories of merges, reverts, failures, evictions, re-runs and late approvals, played against the
//! real ledger, orders, reviews and permits. Only GitHub and the cloud are models.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use fastrand::Rng;
use serde_json::json;

use super::{
    baton::{Task, WaveResult},
    book::{Book, Settlement, Standpoint},
    due, order,
    record::{Applied, Provenance, Ticket},
    reviews::{self, Merge, Merges, Reviews},
};
use crate::{
    model::{
        hash_key::HashKey,
        id::{CommitId, PullNumber, UnitId},
        outcome::{Outcome, Remark, RemarkKind, Status},
        path::RepoPath,
        plan::Action,
        time::Moment,
    },
    plan::{
        permit::Permit,
        review::{PlannedChange, PlannedChanges, PlannedValue, Review, ReviewedChanges},
    },
    repo::{
        affected::{Selection, filter::Filter},
        config::{Config, Unreviewed, source::Source},
        fleet::Fleet,
        tree::Tree,
    },
};

const UNITS: [&str; 3] = ["early/a", "late/b", "late/c"];
const WAVES: usize = 2;
const VERSIONS: u8 = 3;

/// Each unit's version in one commit.
type Content = [u8; UNITS.len()];
/// Each unit has two resources, so that an apply can stop half-way.
type Cloud = [[u8; 2]; UNITS.len()];

fn fleets() -> BTreeMap<Content, Fleet> {
    let text =
        "version: 1\nstacks: [{path: '{wave}/*'}]\nwaves: [{name: '0', when: stack.wave == 'early'}, {name: '1'}]\n";
    let config = Arc::new(Config::parse(&Source::new("fleetrun.yaml", text), &RepoPath::default()).unwrap());
    let load = |content: Content| {
        let code =
            |version| format!("terraform {{\n backend \"http\" {{}}\n}}\noutput \"v\" {{ value = {version} }}\n");
        let files: Vec<_> =
            UNITS.iter().zip(content).map(|(unit, version)| (format!("{unit}/main.tf"), code(version))).collect();
        let tree = Tree::of(&files.iter().map(|(path, text)| (path.as_str(), text.as_str())).collect::<Vec<_>>());
        (content, Fleet::load(&Arc::new(tree), config.clone(), &Default::default()))
    };
    itertools::iproduct!(0..VERSIONS, 0..VERSIONS, 0..VERSIONS).map(|content| load(content.into())).collect()
}

fn plan(real: [u8; 2], wanted: u8) -> PlannedChanges {
    let change = |resource: usize| PlannedChange {
        address: format!("r.{resource}"),
        action: Action::Update,
        is_output: false,
        deposed: false,
        reason: None,
        values: [("v".to_owned(), PlannedValue::Known { value: json!(wanted), is_secret: false })].into(),
    };
    PlannedChanges((0..2).filter(|resource| real[*resource] != wanted).map(change).collect())
}

fn commit(number: usize) -> CommitId {
    CommitId::new(number.to_string())
}

fn position(id: &UnitId) -> usize {
    UNITS.iter().position(|unit| *unit == id.as_str()).unwrap()
}

#[derive(Clone)]
struct Order {
    wave: usize,
    ticket: Ticket,
    units: Selection,
}

enum Job {
    Begin,
    Prepare(usize),
    AtGate(Order),
    Applying(Order),
    Record(Order, Vec<Outcome>, BTreeMap<UnitId, Applied>),
    /// With the wave whose job could be run again.
    Over(Option<Order>),
}

struct Run {
    commit: usize,
    standpoint: Standpoint,
    warrants: BTreeMap<UnitId, ReviewedChanges>,
    commits: BTreeSet<CommitId>,
    job: Job,
}

struct World<'a> {
    rng: Rng,
    fleets: &'a BTreeMap<Content, Fleet>,
    records_intent: bool,
    has_faults: bool,
    main: Vec<Content>,
    merges: Merges,
    /// Each unit, resource and value that a reviewer was shown.
    shown: BTreeSet<(usize, String, u8)>,
    cloud: Cloud,
    /// The commit that last wrote to each unit.
    writers: [usize; UNITS.len()],
    book: Book,
    runs: Vec<Run>,
}

impl<'a> World<'a> {
    fn fleet(&self, commit: usize) -> &'a Fleet {
        &self.fleets[&self.main[commit]]
    }

    fn fault(&mut self, one_in: u8) -> bool {
        self.has_faults && self.rng.u8(..one_in) == 0
    }

    /// A change, or a revert. It is planned against the cloud as it is, unless it is pushed past review.
    fn merge(&mut self) {
        let (number, old) = (self.main.len(), self.main[self.main.len() - 1]);
        let mut new = old;
        match self.rng.bool() && number > 1 {
            true => new = self.main[number - 2],
            false => new[self.rng.usize(..UNITS.len())] = self.rng.u8(..VERSIONS),
        }
        self.main.push(new);
        if !self.fault(8) {
            let mut units = BTreeMap::new();
            for unit in (0..UNITS.len()).filter(|unit| old[*unit] != new[*unit]) {
                let proposal = plan(self.cloud[unit], new[unit]);
                self.shown.extend(proposal.0.iter().map(|change| (unit, change.address.clone(), new[unit])));
                units.insert(UnitId::new(UNITS[unit]), Review::Planned(proposal.review(&HashKey::shared(None))));
            }
            let merge = Merge {
                number: PullNumber(number as u64),
                is_labelled: false,
                reviews: Reviews::new(commit(number), units),
            };
            self.merges.insert(commit(number), Arc::new(merge));
        }
        self.start(number);
    }

    fn start(&mut self, number: usize) {
        let standpoint = Standpoint { commit: commit(number), sequence: 0 };
        self.runs.push(Run {
            commit: number,
            standpoint,
            warrants: BTreeMap::new(),
            commits: BTreeSet::new(),
            job: Job::Begin,
        });
    }

    fn advance(&mut self, at: usize) -> Result<(), String> {
        let mut run = self.runs.swap_remove(at);
        run.job = match std::mem::replace(&mut run.job, Job::Begin) {
            Job::Over(Some(order)) if self.fault(2) => Job::AtGate(order),
            Job::Over(_) if self.fault(4) => Job::Begin,
            over @ Job::Over(_) => over,
            // The run is evicted, rejected or cancelled, or its runner is lost.
            Job::AtGate(order) if self.fault(8) => Job::Record(order, Vec::new(), BTreeMap::new()),
            Job::Record(order, ..) if self.fault(10) => Job::Over(Some(order)),
            Job::Begin | Job::Prepare(_) if self.fault(10) => Job::Over(None),
            Job::Begin => self.begin(&mut run),
            Job::Prepare(wave) => self.prepare(&run, wave),
            Job::AtGate(order) => self.admit(order),
            Job::Applying(order) => self.apply(&run, order)?,
            Job::Record(order, outcomes, applied) => {
                let is_sound = !outcomes.is_empty() && !outcomes.iter().any(|outcome| outcome.is_trouble(true));
                let mut result = WaveResult::new(commit(run.commit), outcomes);
                result.applied = applied;
                let provenance = &|_: &UnitId| Provenance::default();
                self.book.settle(&Settlement {
                    ticket: order.ticket,
                    result: &result,
                    commits: &run.commits,
                    provenance,
                    now: Moment(0),
                });
                if is_sound { Job::Prepare(order.wave + 1) } else { Job::Over(Some(order)) }
            }
        };
        self.runs.push(run);
        if !self.records_intent {
            self.book.units.values_mut().for_each(|record| record.begun = false);
        }
        Ok(())
    }

    fn begin(&mut self, run: &mut Run) -> Job {
        let (fleet, book) = (self.fleet(run.commit), &mut self.book);
        let seen: usize = book.front.commit.as_ref().map_or(0, |seen| seen.as_str().parse().unwrap());
        if seen > run.commit {
            return Job::Over(None);
        }
        let arrived: Vec<CommitId> = (seen + 1..=run.commit).map(commit).collect();
        run.standpoint =
            book.observe(fleet, &commit(run.commit), &arrived, &due::selection(fleet, &book.units), Moment(0));
        run.warrants = reviews::warrants(fleet, &book.units, &self.merges, None);
        run.commits = book
            .units
            .values()
            .flat_map(|record| &record.pending)
            .flat_map(|pending| pending.commits.clone())
            .collect();
        book.prune(|commit, id| self.merges.get(commit).is_some_and(|merge| !merge.reviews.units.contains_key(id)));
        Job::Prepare(0)
    }

    fn prepare(&mut self, run: &Run, wave: usize) -> Job {
        let fleet = self.fleet(run.commit);
        let mut units = order::ahead(fleet, &self.book.units, Task::Apply, &Filter::default(), wave);
        units.retain(|id, _| fleet.units[id].wave == Some(wave));
        match units.is_empty() {
            _ if wave == WAVES => Job::Over(None),
            true => Job::Prepare(wave + 1),
            false => match self.book.claim(fleet, &run.standpoint, &wave.to_string(), &units) {
                Ok(ticket) => Job::AtGate(Order { wave, ticket, units }),
                Err(_) => Job::Over(None),
            },
        }
    }

    /// GitHub's concurrency group lets one job of a wave run at a time.
    fn admit(&self, order: Order) -> Job {
        if self.runs.iter().any(|other| matches!(&other.job, Job::Applying(theirs) if theirs.wave == order.wave)) {
            return Job::AtGate(order);
        }
        match self.book.admit(&order.wave.to_string(), order.ticket, &order.units) {
            Ok(units) => Job::Applying(Order { units, ..order }),
            Err(_) => Job::Over(Some(order)),
        }
    }

    fn apply(&mut self, run: &Run, order: Order) -> Result<Job, String> {
        let (mut outcomes, mut applied, none) = (Vec::new(), BTreeMap::new(), ReviewedChanges::default());
        for id in order.units.keys() {
            let (unit, warrant) = (position(id), run.warrants.get(id).unwrap_or(&none));
            let wanted = self.main[run.commit][unit];
            let proposal = plan(self.cloud[unit], wanted);
            let excess = warrant.excess(&proposal, &HashKey::shared(None)).into_iter();
            let remarks = excess.map(|text| Remark { kind: RemarkKind::Unreviewed, text }).collect();
            let mut outcome = Outcome { remarks, ..Outcome::new(id.clone(), Status::Applied) };
            if (Permit { allow_destroy: false, warrant: Some(warrant), unreviewed: Unreviewed::Hold })
                .objection(&outcome, None)
                .is_some()
            {
                outcome.status = Status::Held;
            }
            for change in &proposal.0 {
                if outcome.status != Status::Applied || self.fault(6) {
                    outcome.status = if outcome.status == Status::Held { Status::Held } else { Status::Failed };
                    break;
                }
                if !self.shown.contains(&(unit, change.address.clone(), wanted)) {
                    return Err(format!("{id} got a value that nobody reviewed"));
                }
                if std::mem::replace(&mut self.writers[unit], run.commit) > run.commit {
                    return Err(format!("an older commit overwrote {id}"));
                }
                self.cloud[unit][usize::from(change.address == "r.1")] = wanted;
            }
            applied.insert(
                id.clone(),
                Applied { fingerprint: self.fleet(run.commit).units[id].fingerprint, ..Applied::default() },
            );
            outcomes.push(outcome);
        }
        if self.fault(10) {
            outcomes.clear();
        }
        Ok(Job::Record(order, outcomes, applied))
    }

    fn drain(&mut self) -> Result<(), String> {
        loop {
            self.runs.retain(|run| !matches!(run.job, Job::Over(_)));
            if self.runs.is_empty() {
                return Ok(());
            }
            let at = self.rng.usize(..self.runs.len());
            self.advance(at)?;
        }
    }

    /// Returns whether all units came to equal main.
    fn play(&mut self) -> Result<bool, String> {
        self.start(0);
        self.drain()?;
        self.has_faults = true;
        for _ in 0..self.rng.usize(10..60) {
            let at = self.rng.usize(..=self.runs.len());
            if at == self.runs.len() && self.main.len() < 7 {
                self.merge();
            } else if at < self.runs.len() {
                self.advance(at)?;
            }
        }
        self.has_faults = false;
        self.drain()?;
        self.start(self.main.len() - 1);
        self.drain()?;

        let (fleet, content) = (self.fleet(self.main.len() - 1), self.main[self.main.len() - 1]);
        let is_held = |id: &UnitId| self.book.units[id].trouble.as_ref().is_some_and(|trouble| trouble.is_held);
        let differing: Vec<_> = fleet
            .units
            .values()
            .filter(|unit| self.cloud[position(&unit.id)] != [content[position(&unit.id)]; 2])
            .collect();
        for unit in &differing {
            let is_behind_a_hold = fleet.units.values().any(|other| other.wave < unit.wave && is_held(&other.id));
            if due::due(unit, &self.book.units).is_none() || !is_held(&unit.id) && !is_behind_a_hold {
                return Err(format!("{} differs from main, and nothing shows it", unit.id));
            }
        }
        Ok(differing.is_empty())
    }
}

fn histories(fleets: &BTreeMap<Content, Fleet>, records_intent: bool) -> impl Iterator<Item = Result<bool, String>> {
    (0..10_000).map(move |seed| {
        let (merges, shown, cloud, writers, book, runs) = Default::default();
        let (rng, main) = (Rng::with_seed(seed), vec![Content::default()]);
        let mut world =
            World { rng, fleets, records_intent, has_faults: false, main, merges, shown, cloud, writers, book, runs };
        world.play().map_err(|broken| format!("seed {seed}: {broken}"))
    })
}

#[test]
fn nothing_unreviewed_or_older_is_applied_and_every_unit_ends_current_or_visibly_held() {
    let converged = histories(&fleets(), true).map(Result::unwrap).filter(|converged| *converged).count();
    // Holding everything would keep the promises too.
    assert!((6_000..10_000).contains(&converged), "{converged}");
}

#[test]
fn without_recorded_intent_a_unit_is_lost() {
    let broken = histories(&fleets(), false).find_map(Result::err).unwrap();
    assert!(broken.contains("differs from main, and nothing shows it"), "{broken}");
}
