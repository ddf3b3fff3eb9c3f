//! Goes through a unit's applies, to find which values it has run, and when.

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};

use super::trials::{Trial, TrialState, state_after};
use crate::{
    model::{edit::ShortHash, id::CommitNumber},
    rollout::ledger::{ApplyResult, PastApply, Record},
};

/// What one apply gives one subject.
#[derive(Clone, Copy)]
struct BroughtValue {
    value: ShortHash,
    is_direct: bool,
    /// The apply's commit, or that of the pick which has the value.
    commit: CommitNumber,
}

#[derive(Default)]
struct Replay {
    /// By subject, the value that is known to run. `None` after an apply that may have changed it in part.
    running: HashMap<ShortHash, Option<ShortHash>>,
    /// By subject and value: the commit at which that was last applied, and what came of it.
    states: HashMap<(ShortHash, ShortHash), (CommitNumber, TrialState)>,
}

/// For each trial, whether `commit` with `picks` on top has its value.
///
/// A pick that follows a left-out edit of the same subject does not. Git merges the two texts, so the unit runs a value
/// that main never had.
pub fn included(trials: &[Trial], commit: CommitNumber, picks: &[CommitNumber]) -> Vec<bool> {
    if picks.is_empty() {
        return trials.iter().map(|trial| trial.commit <= commit).collect();
    }
    let mut left_out = HashSet::new();
    let mut included = Vec::new();
    for trial in trials {
        let is_picked = picks.contains(&trial.commit) && !left_out.contains(&trial.subject);
        let is_included = trial.commit <= commit || is_picked;
        if !is_included {
            left_out.insert(trial.subject);
        }
        included.push(is_included);
    }
    included
}

/// Sets the state of each trial. `passed` is the newest commit that the unit needs no more work for.
pub fn note_applies(
    trials: &mut [Trial],
    record: &Record,
    applies: &[PastApply],
    passed: CommitNumber,
) {
    let mut replay = Replay::default();
    // For each trial, whether the last apply that succeeded had it, and whether that or any later one did.
    let mut was_had = vec![false; trials.len()];
    let mut was_tried = was_had.clone();
    for apply in applies {
        let is_included = included(
            trials,
            apply.attempt.commit,
            &record.picks_in(apply.attempt),
        );
        let at = |position: usize| &trials[position];
        let taken_off =
            (0..trials.len()).filter(|position| was_tried[*position] && !is_included[*position]);
        let new =
            (0..trials.len()).filter(|position| is_included[*position] && !was_had[*position]);
        replay.note(
            apply,
            &taken_off.map(at).collect::<Vec<_>>(),
            &new.map(at).collect::<Vec<_>>(),
        );
        if apply.result.is_success() {
            was_had.clone_from(&is_included);
            was_tried = is_included;
        } else {
            for (was_tried, is_included) in was_tried.iter_mut().zip(is_included) {
                *was_tried |= is_included;
            }
        }
    }
    for trial in trials {
        let is_running = replay.running.get(&trial.subject) == Some(&Some(trial.value));
        trial.state = match replay.states.get(&(trial.subject, trial.value)) {
            Some((commit, state)) if trial.commit <= *commit || is_running => *state,
            _ if trial.commit <= record.applied_commit => TrialState::Skipped,
            _ if trial.commit <= passed || trial.lacked_since.is_none() => TrialState::NotNeeded,
            _ => TrialState::Due,
        };
    }
}

impl Replay {
    /// The apply gives each subject of `new` its last value there, and each of `taken_off` the value from before.
    fn note(&mut self, apply: &PastApply, taken_off: &[&Trial], new: &[&Trial]) {
        let commit = apply.attempt.commit;
        let mut brought: HashMap<ShortHash, BroughtValue> = HashMap::new();
        for trial in taken_off.iter().rev() {
            brought.insert(
                trial.subject,
                BroughtValue {
                    value: trial.before,
                    is_direct: trial.is_direct,
                    commit,
                },
            );
        }
        for trial in new {
            self.running
                .entry(trial.subject)
                .or_insert(Some(trial.before));
            let is_direct = trial.is_direct
                || brought
                    .get(&trial.subject)
                    .is_some_and(|earlier| earlier.is_direct);
            brought.insert(
                trial.subject,
                BroughtValue {
                    value: trial.value,
                    is_direct,
                    commit: commit.max(trial.commit),
                },
            );
        }
        // A destroy ends every value, and runs none of those that were merged before it.
        if let Some(removal) = new.last().filter(|last| last.is_a_removal) {
            brought.retain(|subject, _| *subject == removal.subject);
            let others: Vec<ShortHash> = self
                .running
                .keys()
                .copied()
                .filter(|subject| *subject != removal.subject)
                .collect();
            for subject in others {
                self.replace(subject, None, apply);
            }
        }
        for (subject, value) in brought {
            self.bring(subject, value, apply);
        }
        if apply.result.is_success() {
            for trial in taken_off {
                if self.running.get(&trial.subject) != Some(&Some(trial.value)) {
                    self.states.remove(&(trial.subject, trial.value));
                }
            }
        }
    }

    fn bring(&mut self, subject: ShortHash, brought: BroughtValue, apply: &PastApply) {
        let BroughtValue {
            value,
            is_direct,
            commit,
        } = brought;
        if self.running.get(&subject) == Some(&Some(value)) {
            let (last_at, _) = self
                .states
                .entry((subject, value))
                .or_insert((commit, TrialState::NotNeeded));
            *last_at = commit;
            return;
        }
        self.replace(subject, apply.result.is_success().then_some(value), apply);
        let is_reached = is_direct || apply.has_new_inputs || !apply.result.is_success();
        let state = if is_reached {
            state_after(apply)
        } else {
            TrialState::NotNeeded
        };
        self.states.insert((subject, value), (commit, state));
    }

    /// Ends the stint of the value that runs, unless the apply could change nothing.
    fn replace(&mut self, subject: ShortHash, value: Option<ShortHash>, apply: &PastApply) {
        if apply.result == ApplyResult::PlanFailed {
            return;
        }
        if let Some(Some(old)) = self.running.insert(subject, value)
            && let Some((_, TrialState::Ran(stint))) = self.states.get_mut(&(subject, old))
        {
            stint.end = Some((apply.began_at, apply.check_before));
        }
    }
}
