//! Finds the newest commit that one unit may have.

use std::cmp::Reverse;

use foldhash::{HashMap, HashMapExt};
use indexmap::IndexMap;

use super::{
    Batching,
    batches::Batches,
    candidates::Candidate,
    keeping,
    obstacles::{self, Obstacle},
    proof::Proofs,
    stops,
    trials::Trial,
};
use crate::{
    model::{
        edit::{ShortHash, Subject},
        id::CommitNumber,
        reason::Reason,
        time::Moment,
    },
    rollout::ledger::Ending,
};

/// The first commit that a unit may not have, and why. The reason is `None` if the run has no later commit.
pub struct Limit(pub CommitNumber, pub Option<Reason>);

pub struct Target<'a> {
    pub commit: CommitNumber,
    /// The edits for which the unit takes a place in a batch.
    pub edits: Vec<&'a Trial>,
    pub only_if_empty: bool,
}

pub struct Search<'s, 'a> {
    pub proofs: &'a Proofs<'a>,
    pub batches: &'s mut Batches<'a>,
    pub candidate: &'a Candidate<'a>,
    /// Whether the unit gets new inputs, so that the edits of the units that it needs reach it.
    pub counts_outputs: bool,
}

/// The commits from one of the unit's changes up to the next. The unit's config is the same at all of them.
#[derive(Clone, Copy)]
struct Stretch {
    from: CommitNumber,
    before: CommitNumber,
    /// Whether the unit exists there, and an apply would bring it something.
    is_useful: bool,
    /// Whether the outputs that the unit would be given come from no later commit. An upstream has only its present
    /// outputs, so an older commit would carry them past their proof.
    matches_its_inputs: bool,
    obstacles: ObstacleCount,
}

#[derive(Clone, Copy, Default)]
struct ObstacleCount {
    all: isize,
    searchable: isize,
    hopeless: isize,
    /// Those that forbid even passing through, on the way to a later commit.
    forbidding: isize,
}

impl Limit {
    pub fn lower(&mut self, commit: CommitNumber, reason: Reason) {
        let says_more = self
            .1
            .as_ref()
            .is_none_or(|known| obstacles::rank(&reason) < obstacles::rank(known));
        if commit < self.0 || commit == self.0 && says_more {
            *self = Self(commit, Some(reason));
        }
    }
}

impl ObstacleCount {
    fn add(&mut self, other: Self, times: isize) {
        self.all += times * other.all;
        self.searchable += times * other.searchable;
        self.hopeless += times * other.hopeless;
        self.forbidding += times * other.forbidding;
    }
}

impl<'a> Search<'_, 'a> {
    pub fn run(mut self, mut limit: Limit) -> Result<Target<'a>, Reason> {
        let stretches = self.stretches();
        for (commits, reason) in keeping::values_to_join(self.proofs, self.candidate) {
            // A unit that was renamed since, or that an edit there would harm, can never get the value.
            let can_be_had = |stretch: &Stretch| {
                commits.contains(&stretch.from)
                    && stretch.obstacles.hopeless == 0
                    && self.is_usable(stretch)
            };
            if stretches.iter().any(can_be_had) {
                limit.lower(commits.end, reason);
            }
        }
        let limit = &limit;
        let stop = stops::first(self.proofs, self.candidate, self.trials());
        let stop_before = stop
            .and_then(|trial| trial.replaced_at)
            .unwrap_or(CommitNumber::LAST);
        let (near, far) =
            stretches.split_at(stretches.partition_point(|stretch| stretch.from < stop_before));
        let is_allowed =
            |stretch: &Stretch| stretch.obstacles.all == 0 && stretch.matches_its_inputs;

        if let Some(stop) = stop
            && let Some(goal) = far
                .iter()
                .rfind(|stretch| stretch.is_useful && is_allowed(stretch))
        {
            let passable = |stretch: &Stretch| {
                stop.commit <= stretch.from && stretch.obstacles.forbidding == 0
            };
            let has_the_stop =
                |stretch: &Stretch| stop.commit <= stretch.from && stretch.obstacles.all == 0;
            if let Some((_, commit)) = self
                .newest(near, limit, has_the_stop)
                .or(self.newest(near, limit, passable))
            {
                // A job that makes its own batches can go the whole way, for one approval.
                let goes_on = self.proofs.candidates.request.batching == Batching::LeftToTheJob;
                let commit = self
                    .newest(far, limit, is_allowed)
                    .filter(|_| goes_on)
                    .map_or(commit, |(_, last)| last);
                return Ok(Target {
                    commit,
                    edits: self.lacked_at(goal.from),
                    only_if_empty: false,
                });
            }
        }
        if let Some((stretch, commit)) = self.newest(near, limit, is_allowed) {
            return Ok(Target {
                commit,
                edits: self.lacked_at(stretch.from),
                only_if_empty: false,
            });
        }
        let was_searched = self
            .candidate
            .record
            .last_end
            .is_some_and(|end| end.ending == Ending::HasChanges);
        let is_searchable = |stretch: &Stretch| {
            !was_searched
                && stretch.matches_its_inputs
                && stretch.obstacles.all == stretch.obstacles.searchable
        };
        if let Some((_, commit)) = self.newest(near, limit, is_searchable) {
            return Ok(Target {
                commit,
                edits: Vec::new(),
                only_if_empty: true,
            });
        }
        Err(self.reason_to_wait(&stretches, limit, stop))
    }

    fn trials(&self) -> impl Iterator<Item = &'a Trial> + Clone + use<'a> {
        let candidate = self.candidate;
        let counts_outputs = self.counts_outputs;
        let first_pending = candidate
            .pending
            .first()
            .map_or(CommitNumber::LAST, |change| change.commit);
        candidate.trials.iter().filter(move |trial| {
            (trial.commit == CommitNumber::NONE || first_pending <= trial.commit)
                && (trial.is_direct || counts_outputs)
        })
    }

    /// The edits whose values the unit would start to run at `commit`.
    fn lacked_at(&self, commit: CommitNumber) -> Vec<&'a Trial> {
        let mut last_edits = IndexMap::new();
        for trial in self.trials().take_while(|trial| trial.commit <= commit) {
            last_edits.insert(trial.subject, trial);
        }
        last_edits
            .into_values()
            .filter(|trial| trial.lacked_since.is_some() || trial.is_gone_back_on)
            .collect()
    }

    fn stretches(&mut self) -> Vec<Stretch> {
        let Candidate {
            record,
            pending,
            ended,
            ..
        } = self.candidate;
        let mut trials = self.trials().peekable();
        let mut by_subject: HashMap<ShortHash, ObstacleCount> = HashMap::new();
        let mut obstacles = ObstacleCount::default();
        let mut stretches = Vec::new();
        let picks = record.picks_onto(CommitNumber::NONE);
        let delivered = self.trials().filter(|trial| {
            !trial.is_direct
                && trial.commit <= self.candidate.inputs_from
                && !picks.contains(&trial.commit)
        });
        let newest_delivered = delivered.last().map(|trial| trial.commit);
        for position in 0..pending.len().max(1) {
            let change = pending.get(position);
            let from = change.map_or(record.applied_commit, |change| change.commit);
            while let Some(trial) = trials.next_if(|trial| trial.commit <= from) {
                let count = self.count(trial);
                obstacles.add(count, 1);
                obstacles.add(
                    by_subject.insert(trial.subject, count).unwrap_or_default(),
                    -1,
                );
            }
            let before = pending
                .get(position + 1)
                .map_or(CommitNumber::LAST, |next| next.commit);
            let brings_something = before == CommitNumber::LAST
                || self.counts_outputs
                || !record.unfinished.is_empty()
                || change.is_some_and(|change| change.fingerprint != record.fingerprint());
            let is_new = ended.is_none_or(|end| end.attempt.commit < from);
            let exists = change.is_none_or(|change| change.fingerprint.is_some());
            stretches.push(Stretch {
                from,
                before,
                is_useful: exists && is_new && brings_something,
                matches_its_inputs: newest_delivered <= Some(from),
                obstacles,
            });
        }
        stretches
    }

    fn count(&mut self, trial: &Trial) -> ObstacleCount {
        let Some(obstacle) = Obstacle::of(self.proofs, self.batches, self.candidate, trial) else {
            return ObstacleCount::default();
        };
        let is_forbidding = obstacle.speaks_against_the_value() && !self.belongs_to_a_stop(trial)
            || trial.lacked_since.is_some() && self.batches.is_over_budget(self.candidate, trial);
        ObstacleCount {
            all: 1,
            searchable: obstacle.may_search().into(),
            hopeless: obstacle.is_hopeless().into(),
            forbidding: is_forbidding.into(),
        }
    }

    /// A step of an upgrade is not meant to last, and nor is the file that a `moved` block is in.
    fn belongs_to_a_stop(&self, trial: &Trial) -> bool {
        let table = &self.proofs.candidates.table;
        let mut of_its_commit = self.trials().filter(|other| other.commit == trial.commit);
        match table.subject(trial) {
            Subject::Setting(_) => table.edits[trial.edit].is_stepwise,
            Subject::Config(_) | Subject::Presence | Subject::Commit(_) | Subject::Request => false,
            _ => of_its_commit.any(|other| table.subject(other).is_a_migration()),
        }
    }

    /// The newest commit before `limit` in a stretch that `is_wanted`.
    fn newest(
        &self,
        stretches: &[Stretch],
        limit: &Limit,
        is_wanted: impl Fn(&Stretch) -> bool,
    ) -> Option<(Stretch, CommitNumber)> {
        let mut wanted = stretches
            .iter()
            .rev()
            .filter(|stretch| stretch.is_useful && is_wanted(stretch));
        wanted.find_map(|stretch| Some((*stretch, self.last_commit(stretch, limit.0)?)))
    }

    /// Whether the unit could be applied there, if nothing were in the way.
    fn is_usable(&self, stretch: &Stretch) -> bool {
        stretch.is_useful
            && stretch.matches_its_inputs
            && self.last_commit(stretch, CommitNumber::LAST).is_some()
    }

    /// A unit never gets an older commit than one that it has begun.
    fn last_commit(&self, stretch: &Stretch, limit: CommitNumber) -> Option<CommitNumber> {
        let ledger = self.proofs.candidates.ledger;
        let first = stretch.from.max(self.candidate.record.begun_at());
        let end = ledger
            .commits
            .partition_point(|seen| seen.number < limit.min(stretch.before));
        let mut commits = ledger.commits[..end]
            .iter()
            .rev()
            .take_while(|seen| first <= seen.number);
        commits
            .find(|seen| seen.number == ledger.head_number() || seen.loadable().is_some())
            .map(|seen| seen.number)
    }

    /// What stands in the way of the stretch that is likely to open first.
    fn reason_to_wait(
        &mut self,
        stretches: &[Stretch],
        limit: &Limit,
        stop: Option<&Trial>,
    ) -> Reason {
        if let Some(end) = self.candidate.ended.filter(|end| !end.ending.is_success()) {
            return after(end.ending);
        }
        let mut usable = stretches.iter().filter(|stretch| self.is_usable(stretch));
        let next = usable
            .clone()
            .find(|stretch| stretch.obstacles.hopeless == 0)
            .or(usable.next_back())
            .copied();
        let Some(next) = next else {
            return limit.1.clone().unwrap_or(Reason::ConfigChanged);
        };
        let mut reasons = Vec::new();
        if self.last_commit(&next, limit.0).is_none() {
            reasons.push(limit.1.clone().unwrap_or(Reason::ConfigChanged));
        }
        reasons.extend(self.reasons_at(next.from, |_| true));
        if let Some(stop) = stop.filter(|_| reasons.is_empty()) {
            let last_with_the_stop = stretches
                .iter()
                .rfind(|stretch| Some(stretch.from) < stop.replaced_at);
            let from = last_with_the_stop.map_or(stop.commit, |stretch| stretch.from);
            reasons = self.reasons_at(from, |count| count.forbidding > 0);
            reasons.push(Reason::CannotSkip(
                self.proofs.candidates.table.name(stop.edit),
            ));
        }
        let end = |reason: &Reason| Reverse(reason.until().unwrap_or(Moment(u64::MAX)));
        reasons
            .into_iter()
            .min_by_key(|reason| (obstacles::rank(reason), end(reason)))
            .unwrap_or(Reason::ConfigChanged)
    }

    fn reasons_at(
        &mut self,
        commit: CommitNumber,
        is_wanted: impl Fn(ObstacleCount) -> bool,
    ) -> Vec<Reason> {
        let mut reasons = Vec::new();
        for trial in self.lacked_at(commit) {
            if is_wanted(self.count(trial))
                && let Some(obstacle) =
                    Obstacle::of(self.proofs, self.batches, self.candidate, trial)
            {
                reasons.extend(obstacle.reason(self.proofs, self.batches, self.candidate, trial));
            }
        }
        reasons
    }
}

/// Why a unit that has had its turn is not tried again.
pub fn after(ending: Ending) -> Reason {
    match ending {
        Ending::Deferred => Reason::LastPlanDeferred,
        Ending::Held => Reason::LastPlanHeld,
        Ending::HasChanges => Reason::WaitsForCanary,
        _ => Reason::LastAttemptFailed,
    }
}
