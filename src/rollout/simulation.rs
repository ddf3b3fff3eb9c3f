//! Seeded histories of merges, reverts, failures, evictions, re-runs and late approvals, played against the
//! real ledger, assignments, reviews and approvals. Only GitHub and the cloud are models.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use fastrand::Rng;
use serde_json::json;

use super::{
    applied::{Applied, AppliedBy},
    due,
    ledger::{Ledger, SeenCommit, WaveRun},
    result::{UnitResult, WaveResults},
    reviews,
    reviews::{Merge, Merges},
    wave,
    wave::RequestKind,
};
use crate::{
    model::{
        hash_key::HashKey,
        id::{AssignmentId, CommitId, PullNumber, UnitId},
        outcome::{Outcome, Remark, RemarkKind, Status},
        path::RepoPath,
        plan::Action,
        time::Moment,
    },
    plan::{
        approval::{Approval, Consent},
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
struct Assigned {
    wave: usize,
    assignment: AssignmentId,
    units: Selection,
}

enum Job {
    Begin,
    Prepare(usize),
    AtGate(Assigned),
    Applying(Assigned),
    Record(Assigned, Vec<UnitResult>),
    /// With the wave whose job could be run again.
    Over(Option<Assigned>),
}

struct Run {
    commit: usize,
    at: SeenCommit,
    reviewed: BTreeMap<UnitId, ReviewedChanges>,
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
    ledger: Ledger,
    runs: Vec<Run>,
}

impl<'a> World<'a> {
    fn fleet(&self, commit: usize) -> &'a Fleet {
        &self.fleets[&self.main[commit]]
    }

    /// Without `records_intent`, what is due is decided as if no assignment had been recorded.
    fn ledger_for_selecting(&self) -> Ledger {
        let mut ledger = self.ledger.clone();
        ledger.units.values_mut().filter(|_| !self.records_intent).for_each(|record| record.unfinished.clear());
        ledger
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
                let changes = plan(self.cloud[unit], new[unit]);
                self.shown.extend(changes.0.iter().map(|change| (unit, change.address.clone(), new[unit])));
                units.insert(
                    UnitId::new(UNITS[unit]),
                    Review::Planned(changes.review(&HashKey::from_handoff_key(None))),
                );
            }
            let merge = Merge { number: PullNumber(number as u64), has_destroy_label: false, reviews: units };
            self.merges.insert(commit(number), Arc::new(merge));
        }
        self.start(number);
    }

    fn start(&mut self, number: usize) {
        let at = SeenCommit { commit: commit(number), sequence: 0 };
        self.runs.push(Run {
            commit: number,
            at,
            reviewed: BTreeMap::new(),
            commits: BTreeSet::new(),
            job: Job::Begin,
        });
    }

    fn advance(&mut self, at: usize) -> Result<(), String> {
        let mut run = self.runs.swap_remove(at);
        run.job = match std::mem::replace(&mut run.job, Job::Begin) {
            Job::Over(Some(job)) if self.fault(2) => Job::AtGate(job),
            Job::Over(_) if self.fault(4) => Job::Begin,
            over @ Job::Over(_) => over,
            // The run is evicted, rejected or cancelled, or its runner is lost.
            Job::AtGate(job) if self.fault(8) => Job::Record(job, Vec::new()),
            Job::Record(job, ..) if self.fault(10) => Job::Over(Some(job)),
            Job::Begin | Job::Prepare(_) if self.fault(10) => Job::Over(None),
            Job::Begin => self.begin(&mut run),
            Job::Prepare(wave) => self.prepare(&run, wave),
            Job::AtGate(job) => self.take_lock(job),
            Job::Applying(job) => self.apply(&run, job)?,
            Job::Record(job, units) => {
                let is_sound = !units.is_empty() && !units.iter().any(|unit| wave::stops_later_waves(&unit.outcome));
                let applied_by = &|_: &UnitId| AppliedBy::default();
                let wave_run =
                    WaveRun { assignment: Some(job.assignment), commits: &run.commits, applied_by, held_id: None };
                self.ledger.record_wave(&WaveResults { units, ..WaveResults::default() }, &wave_run, Moment(0));
                if is_sound { Job::Prepare(job.wave + 1) } else { Job::Over(Some(job)) }
            }
        };
        self.runs.push(run);
        Ok(())
    }

    fn begin(&mut self, run: &mut Run) -> Job {
        let (fleet, ledger) = (self.fleet(run.commit), &self.ledger);
        let seen: usize = ledger.head.as_ref().map_or(0, |seen| seen.commit.as_str().parse().unwrap());
        if seen > run.commit {
            return Job::Over(None);
        }
        let arrived: Vec<CommitId> = (seen + 1..=run.commit).map(commit).collect();
        let due = due::units(fleet, &self.ledger_for_selecting(), |_| true);
        let ledger = &mut self.ledger;
        run.at = ledger.note_commit(fleet, &commit(run.commit), &arrived, &due, Moment(0));
        run.reviewed = reviews::of_due_units(fleet, ledger, &self.merges, None);
        run.commits = ledger
            .units
            .values()
            .flat_map(|record| &record.pending)
            .flat_map(|pending| pending.commits.clone())
            .collect();
        ledger.drop_commits(|commit, id| self.merges.get(commit).is_some_and(|merge| !merge.reviews.contains_key(id)));
        Job::Prepare(0)
    }

    fn prepare(&mut self, run: &Run, wave: usize) -> Job {
        let fleet = self.fleet(run.commit);
        let mut units =
            wave::remaining(fleet, &self.ledger_for_selecting(), RequestKind::Apply, &Filter::default(), wave);
        units.retain(|id, _| fleet.units[id].wave == Some(wave));
        match units.is_empty() {
            _ if wave == WAVES => Job::Over(None),
            true => Job::Prepare(wave + 1),
            false => match self.ledger.assign(fleet, &run.at, &wave.to_string(), &units, Moment(0)) {
                Ok(assignment) => Job::AtGate(Assigned { wave, assignment, units }),
                Err(_) => Job::Over(None),
            },
        }
    }

    /// GitHub's concurrency group lets one job of a wave run at a time.
    fn take_lock(&self, job: Assigned) -> Job {
        if self.runs.iter().any(|other| matches!(&other.job, Job::Applying(theirs) if theirs.wave == job.wave)) {
            return Job::AtGate(job);
        }
        match self.ledger.still_assigned(&job.wave.to_string(), job.assignment, &job.units) {
            Ok(units) => Job::Applying(Assigned { units, ..job }),
            Err(_) => Job::Over(Some(job)),
        }
    }

    fn apply(&mut self, run: &Run, job: Assigned) -> Result<Job, String> {
        let (mut results, approval) = (Vec::new(), Approval::Reviews(run.reviewed.clone()));
        for id in job.units.keys() {
            let (unit, reviews) = (position(id), approval.reviews_of(id).unwrap());
            let wanted = self.main[run.commit][unit];
            let changes = plan(self.cloud[unit], wanted);
            let unreviewed = reviews.unreviewed(&changes, &HashKey::from_handoff_key(None)).into_iter();
            let remarks = unreviewed.map(|text| Remark { kind: RemarkKind::Unreviewed, text }).collect();
            let mut outcome = Outcome { remarks, ..Outcome::new(id.clone(), Status::Applied) };
            if approval.reason_to_hold(&outcome, None, Consent::NotGiven, Unreviewed::Hold).is_some() {
                outcome.status = Status::Held;
            }
            for change in &changes.0 {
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
            let applied = Applied { fingerprint: self.fleet(run.commit).units[id].fingerprint, ..Applied::default() };
            results
                .push(UnitResult { applied: (outcome.status == Status::Applied).then_some(applied), ..outcome.into() });
        }
        if self.fault(10) {
            results.clear();
        }
        Ok(Job::Record(job, results))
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
        let is_held = |id: &UnitId| self.ledger.units[id].failure.as_ref().is_some_and(|failure| failure.is_held);
        let differing: Vec<_> = fleet
            .units
            .values()
            .filter(|unit| self.cloud[position(&unit.id)] != [content[position(&unit.id)]; 2])
            .collect();
        for unit in &differing {
            let is_behind_a_hold = fleet.units.values().any(|other| other.wave < unit.wave && is_held(&other.id));
            if due::reason(unit, &self.ledger_for_selecting()).is_none() || !is_held(&unit.id) && !is_behind_a_hold {
                return Err(format!("{} differs from main, and nothing shows it", unit.id));
            }
        }
        Ok(differing.is_empty())
    }
}

fn histories(fleets: &BTreeMap<Content, Fleet>, records_intent: bool) -> impl Iterator<Item = Result<bool, String>> {
    (0..10_000).map(move |seed| {
        let (merges, shown, cloud, writers, ledger, runs) = Default::default();
        let (rng, main) = (Rng::with_seed(seed), vec![Content::default()]);
        let mut world =
            World { rng, fleets, records_intent, has_faults: false, main, merges, shown, cloud, writers, ledger, runs };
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
