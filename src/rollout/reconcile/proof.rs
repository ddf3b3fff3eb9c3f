//! What each wave has shown of each edit.

use std::collections::HashSet;

use rayon::prelude::*;

use super::{
    candidates::{Candidate, Candidates, WaitProgress},
    holds,
    trials::{EditId, Trial, TrialState},
};
use crate::{
    model::{
        id::{CommitNumber, UnitId},
        reason::{Countdown, Reason},
        time::Moment,
    },
    rollout::ledger::{Ending, Verdict},
};

pub struct Proofs<'a> {
    pub candidates: &'a Candidates<'a>,
    /// By edit, and then by wave.
    all: Vec<EditInWave<'a>>,
}

/// A unit that has an edit, and what has become of the edit there.
pub type Witness<'a> = (&'a Candidate<'a>, &'a Trial);

pub struct EditInWave<'a> {
    pub witnesses: Vec<Witness<'a>>,
    pub proof: Proof<'a>,
    /// For a unit that is going back. It keeps the order of the waves, and needs nothing more.
    pub order: Proof<'a>,
    /// No plan with the edit has had changes in this wave.
    pub is_all_empty: bool,
    /// A unit of this wave runs the edit's value now.
    pub is_running: bool,
    /// Since when a unit of this wave has been without the edit or one before it, if one could take the edit now.
    pub awaited_since: Option<Moment>,
    /// The commit at which the last of the witnesses loses the value.
    last_replacement: CommitNumber,
}

/// Each has a unit that shows it. The worst is last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Proof<'a> {
    NotReached,
    Proven,
    AwaitsHealth,
    /// Since then, on the unit that got the edit last.
    Baking(Moment),
    Due(&'a UnitId),
    Untried(&'a UnitId),
    Replaced(&'a UnitId),
    Unhealthy,
    Failed(&'a UnitId),
    TakenBack(&'a UnitId),
    Aborted,
}

impl<'a> Proofs<'a> {
    pub fn of(candidates: &'a Candidates<'a>) -> Self {
        let waves = candidates.head.config.waves.len();
        let mut witnesses = vec![Vec::new(); candidates.table.edits.len() * waves];
        for candidate in &candidates.all {
            for trial in &candidate.trials {
                witnesses[trial.edit * waves + candidate.wave].push((candidate, trial));
            }
        }
        let judge = Judge::new(candidates);
        let all = witnesses.into_par_iter().enumerate();
        let all = all.map(|(position, witnesses)| {
            judge.judge(position / waves, position % waves, witnesses)
        });
        Self {
            candidates,
            all: all.collect(),
        }
    }

    pub fn get(&self, edit: EditId, wave: usize) -> &EditInWave<'a> {
        &self.all[edit * self.candidates.head.config.waves.len() + wave]
    }

    /// Why a later wave has to wait, if `proof` is what `wave` has shown of `edit`.
    pub fn reason(&self, edit: EditId, wave: usize, proof: Proof<'_>) -> Option<Reason> {
        let candidates = self.candidates;
        let evidence = candidates.evidence(edit, wave);
        Some(match proof {
            Proof::NotReached | Proof::Proven => return None,
            Proof::AwaitsHealth => Reason::AwaitsHealth(evidence.wave),
            Proof::Baking(since) => {
                let until = since.plus(candidates.wave(wave).bake);
                Reason::Baking(
                    evidence,
                    Countdown {
                        since,
                        now: candidates.now,
                        until,
                    },
                )
            }
            Proof::Due(unit) => Reason::EarlierWave(evidence, unit.clone()),
            Proof::Untried(unit) => Reason::Untried(evidence, unit.clone()),
            Proof::Replaced(unit) => Reason::Replaced(evidence, unit.clone()),
            Proof::Unhealthy if self.get(edit, wave).is_running => Reason::Unhealthy(evidence.wave),
            Proof::Unhealthy => Reason::FailedHealth(evidence),
            Proof::Failed(unit) => Reason::FailedEarlier(evidence, unit.clone()),
            Proof::TakenBack(unit) => Reason::TakenBack(evidence, unit.clone()),
            Proof::Aborted => candidates
                .ledger
                .abort_of(candidates.table.edits[edit].commit)?
                .reason(),
        })
    }
}

impl EditInWave<'_> {
    /// Whether the unit has left the value while others of its wave keep it, by a pin or by being removed.
    pub fn has_left(&self, (candidate, trial): Witness<'_>) -> bool {
        let is_pinned = trial
            .replaced_at
            .is_some_and(|commit| commit < self.last_replacement);
        is_pinned
            || candidate.unit.is_none() && !trial.is_a_removal && trial.commit != CommitNumber::NONE
    }
}

impl<'a> Proof<'a> {
    pub fn lets_through(self) -> bool {
        matches!(self, Self::NotReached | Self::Proven)
    }

    /// Whether time and further applies will not mend it.
    pub fn is_hopeless(self) -> bool {
        matches!(
            self,
            Self::Untried(_)
                | Self::Replaced(_)
                | Self::Unhealthy
                | Self::Failed(_)
                | Self::TakenBack(_)
                | Self::Aborted
        )
    }

    pub fn of_verdict(verdict: &'a Verdict) -> Self {
        match verdict {
            Verdict::Proven => Self::Proven,
            Verdict::Unhealthy => Self::Unhealthy,
            Verdict::Failed(unit) => Self::Failed(unit),
            Verdict::TakenBack(unit) => Self::TakenBack(unit),
            Verdict::Replaced(unit) => Self::Replaced(unit),
        }
    }

    /// What the ledger is to keep of it.
    pub fn verdict(self) -> Option<Verdict> {
        match self {
            Self::Proven => Some(Verdict::Proven),
            Self::Unhealthy => Some(Verdict::Unhealthy),
            Self::Failed(unit) => Some(Verdict::Failed(unit.clone())),
            Self::TakenBack(unit) => Some(Verdict::TakenBack(unit.clone())),
            Self::Replaced(unit) => Some(Verdict::Replaced(unit.clone())),
            Self::NotReached
            | Self::AwaitsHealth
            | Self::Baking(_)
            | Self::Due(_)
            | Self::Untried(_)
            | Self::Aborted => None,
        }
    }
}

struct Judge<'a> {
    candidates: &'a Candidates<'a>,
    is_paused: Vec<bool>,
    /// The removed units that a removed unit of a later wave stands on. They go last, so nobody can wait for them.
    needed_later: HashSet<&'a UnitId>,
}

/// What one witness says.
enum Testimony<'a> {
    /// The proof is at most this.
    Limits(Proof<'a>),
    /// It holds nothing back, and proves nothing. This is the proof if no other unit has more to say.
    Excused(Proof<'a>),
}

impl<'a> Judge<'a> {
    fn new(candidates: &'a Candidates<'a>) -> Self {
        let config = &candidates.head.config;
        let is_paused = config
            .waves
            .iter()
            .map(|wave| holds::pause(config, candidates.ledger, wave).is_some());
        let mut needed_later = HashSet::new();
        for removed in candidates
            .all
            .iter()
            .filter(|candidate| candidate.unit.is_none() && candidate.due.is_some())
        {
            let needed = removed
                .stood_on()
                .filter_map(|id| candidates.positions.get(id));
            let needed = needed.map(|position| &candidates.all[*position]);
            needed_later.extend(
                needed
                    .filter(|other| other.wave < removed.wave)
                    .map(|other| other.id),
            );
        }
        Self {
            candidates,
            is_paused: is_paused.collect(),
            needed_later,
        }
    }

    fn judge(&self, edit: EditId, wave: usize, witnesses: Vec<Witness<'a>>) -> EditInWave<'a> {
        let staying = witnesses
            .iter()
            .filter(|(candidate, _)| candidate.unit.is_some());
        let replacements =
            staying.map(|(_, trial)| trial.replaced_at.unwrap_or(CommitNumber::LAST));
        let is_waiting = |(candidate, trial): &&Witness<'_>| {
            candidate.is_to_get(trial)
                && candidate.set_aside.is_none()
                && !candidate.is_promoted(trial)
                && !candidate.is_going_back(trial)
                && !trial.is_gone_back_on
                && !self.is_paused[wave]
        };
        let stints = || {
            witnesses
                .iter()
                .filter_map(|(_, trial)| trial.state.stint())
        };
        let mut found = EditInWave {
            is_running: stints().any(|stint| stint.end.is_none()),
            proof: Proof::NotReached,
            order: Proof::NotReached,
            is_all_empty: !stints().any(|stint| stint.has_changed),
            awaited_since: witnesses
                .iter()
                .filter(is_waiting)
                .filter_map(|(_, trial)| trial.lacked_since)
                .min(),
            last_replacement: replacements.max().unwrap_or_default(),
            witnesses,
        };
        // A new cluster neither holds an edit back nor proves it, as long as an older one can.
        let (mut limit, mut excuse) = self.hear(&found, wave, false);
        if limit.is_none() && !matches!(excuse, Some(Proof::TakenBack(_))) {
            let (limit_of_new, excuse_of_new) = self.hear(&found, wave, true);
            limit = limit_of_new;
            excuse = excuse.max(excuse_of_new);
        }
        let settings = self.candidates.wave(wave);
        let stored = self.candidates.table.edits[edit]
            .edit
            .verdicts
            .get(&settings.name)
            .map(Proof::of_verdict);
        let live = limit
            .or(excuse.max(stored.filter(|stored| *stored != Proof::Proven)))
            .unwrap_or(Proof::NotReached);
        let commit = self.candidates.table.edits[edit].commit;
        found.proof = match live {
            _ if self.candidates.ledger.abort_of(commit).is_some() => Proof::Aborted,
            Proof::TakenBack(_) | Proof::Failed(_) | Proof::Unhealthy => live,
            _ if stored == Some(Proof::Proven) => Proof::Proven,
            Proof::Untried(_) if !self.is_guarded(edit, wave) => Proof::NotReached,
            _ => live,
        };
        found.order = self.order(&found, wave);
        found
    }

    fn is_guarded(&self, edit: EditId, wave: usize) -> bool {
        let is_a_commit = self.candidates.table.edits[edit].commit != CommitNumber::NONE;
        let settings = self.candidates.wave(wave);
        is_a_commit && (!settings.bake.is_zero() || settings.health.is_some())
    }

    /// The worst that the old witnesses, or the new ones, limit the proof to; and the worst of their excuses.
    fn hear(
        &self,
        found: &EditInWave<'a>,
        wave: usize,
        are_new: bool,
    ) -> (Option<Proof<'a>>, Option<Proof<'a>>) {
        let witnesses = found
            .witnesses
            .iter()
            .filter(|(_, trial)| trial.is_inherited == are_new);
        let has_tried = |trial: &Trial| {
            matches!(
                trial.state,
                TrialState::Ran(_) | TrialState::Failed | TrialState::Begun
            )
        };
        let mut tried = witnesses.clone().filter(|(_, trial)| has_tried(trial));
        if let Some((first, _)) = tried.clone().next()
            && tried.all(|(_, trial)| trial.is_taken_back)
        {
            return (None, Some(Proof::TakenBack(first.id)));
        }
        let mut limit = None;
        let mut excuse = None;
        // Backwards, so that of two units which say the same the first is named.
        for witness in witnesses.rev() {
            match self.testimony(found, wave, *witness) {
                Some(Testimony::Limits(proof)) => limit = Some(worse(proof, limit)),
                Some(Testimony::Excused(proof)) => excuse = Some(worse(proof, excuse)),
                None => {}
            }
        }
        (limit, excuse)
    }

    fn testimony(
        &self,
        found: &EditInWave<'a>,
        wave: usize,
        witness: Witness<'a>,
    ) -> Option<Testimony<'a>> {
        let (candidate, trial) = witness;
        let id = candidate.id;
        let is_still_wanted = trial.replaced_at.is_none();
        let proof = match trial.state {
            TrialState::NotNeeded => return None,
            TrialState::Skipped if is_still_wanted => Proof::Due(id),
            TrialState::Skipped => Proof::Replaced(id),
            TrialState::Due if trial.is_gone_back_on && !is_still_wanted => Proof::Replaced(id),
            TrialState::Due if !self.is_waited_for(witness) => return None,
            TrialState::Failed => Proof::Failed(id),
            TrialState::Begun
                if trial
                    .replaced_at
                    .is_some_and(|commit| commit <= candidate.record.applied_commit) =>
            {
                Proof::Replaced(id)
            }
            // Freezing a unit does not clear an apply that went wrong.
            TrialState::Begun if candidate.set_aside.is_some() => Proof::Failed(id),
            TrialState::Due | TrialState::Begun => Proof::Due(id),
            TrialState::Ran(stint) => {
                match self
                    .candidates
                    .progress(&stint, self.candidates.bake(trial.edit, wave), wave)
                {
                    WaitProgress::Served => Proof::Proven,
                    WaitProgress::AwaitsHealth => Proof::AwaitsHealth,
                    WaitProgress::Running(since) => Proof::Baking(since),
                    WaitProgress::CutShort if is_still_wanted => Proof::Due(id),
                    WaitProgress::CutShort => Proof::Replaced(id),
                    WaitProgress::Unhealthy => Proof::Unhealthy,
                }
            }
        };
        let has_left = found.has_left(witness);
        Some(match proof {
            Proof::Proven if has_left && trial.is_taken_back => {
                Testimony::Excused(Proof::Replaced(id))
            }
            Proof::Proven => Testimony::Limits(proof),
            Proof::Failed(_) | Proof::Unhealthy | Proof::Replaced(_) if has_left => {
                Testimony::Excused(proof)
            }
            _ if has_left => Testimony::Excused(Proof::Untried(id)),
            Proof::Due(_) if candidate.set_aside.is_some() => {
                Testimony::Excused(Proof::Untried(id))
            }
            _ => Testimony::Limits(proof),
        })
    }

    /// For a unit that has not tried the edit yet.
    fn is_waited_for(&self, (candidate, trial): Witness<'a>) -> bool {
        if !candidate.is_to_get(trial) {
            return false;
        }
        // Its state is to move to a unit that may be in a later wave.
        let is_moving = candidate
            .record
            .last_end
            .is_some_and(|end| end.ending == Ending::Skipped);
        if trial.is_a_removal && (is_moving || self.needed_later.contains(candidate.id)) {
            return false;
        }
        if candidate.is_in_scope {
            return true;
        }
        // A unit that the ledger has never applied may well have the edit already.
        let is_known_to_lack_it =
            candidate.record.applied.is_some() || candidate.is_stuck_on(trial);
        trial.commit != CommitNumber::NONE
            && (is_known_to_lack_it || self.is_guarded(trial.edit, candidate.wave))
    }

    fn order(&self, found: &EditInWave<'a>, wave: usize) -> Proof<'a> {
        let limit = |witness: &Witness<'a>| match self.testimony(found, wave, *witness)? {
            Testimony::Limits(proof @ (Proof::Due(_) | Proof::Failed(_)))
                if !witness.1.is_inherited =>
            {
                Some(proof)
            }
            _ => None,
        };
        found
            .witnesses
            .iter()
            .find_map(limit)
            .unwrap_or(Proof::Proven)
    }
}

/// Of two proofs of one kind, `proof` is kept, unless the other bakes for longer.
fn worse<'a>(proof: Proof<'a>, other: Option<Proof<'a>>) -> Proof<'a> {
    match other {
        Some(other @ Proof::Baking(_)) => proof.max(other),
        Some(other) if std::mem::discriminant(&proof) != std::mem::discriminant(&other) => {
            proof.max(other)
        }
        _ => proof,
    }
}
