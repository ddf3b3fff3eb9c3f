//! What has become of each edit on one unit: whether the unit has run it, since when, and until when.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, LazyLock, OnceLock},
};

use crate::{
    model::{
        edit::{EditName, ShortHash, Subject},
        id::{CommitNumber, ReservationId},
        time::Moment,
    },
    repo::config::Config,
    rollout::ledger::{ApplyResult, CheckResult, Edit, Ledger, PastApply, Record, UnitRequest},
};

static REQUEST: LazyLock<Edit> = LazyLock::new(|| Edit {
    subject: Subject::Request,
    value: ShortHash::PRESENT.into(),
    verdicts: BTreeMap::new(),
});

/// A position in `EditTable::edits`.
pub type EditId = usize;

/// The edits of all commits under way, and one for each request.
pub struct EditTable<'a> {
    ledger: &'a Ledger,
    pub edits: Vec<ListedEdit<'a>>,
    /// For each of the ledger's commits, its first edit.
    first_edits: Vec<EditId>,
    requests: BTreeMap<ReservationId, EditId>,
}

pub struct ListedEdit<'a> {
    /// `CommitNumber::NONE` for a request.
    pub commit: CommitNumber,
    /// Among that commit's edits.
    pub position: usize,
    pub edit: &'a Edit,
    pub subject: ShortHash,
    pub is_stepwise: bool,
    seen_at: Moment,
    name: OnceLock<Arc<EditName>>,
}

/// One edit on one unit.
#[derive(Clone, Copy)]
pub struct Trial {
    pub edit: EditId,
    pub commit: CommitNumber,
    pub subject: ShortHash,
    pub value: ShortHash,
    pub before: ShortHash,
    pub is_direct: bool,
    /// The edit removes the unit.
    pub is_a_removal: bool,
    /// The unit was added after the commit, with the edit's value.
    pub is_inherited: bool,
    pub state: TrialState,
    /// The commit from which on main has another value for this unit.
    pub replaced_at: Option<CommitNumber>,
    /// That other value is the one from before the edit.
    pub is_taken_back: bool,
    /// `None` once the unit has passed the commit, or if it runs the edit's value anyway.
    pub lacked_since: Option<Moment>,
    /// Before the unit got the edit, main went back to a value that comes before the edit.
    pub is_gone_back_on: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TrialState {
    Due,
    /// The unit has the value without the edit, or no output has carried the edit to it.
    NotNeeded,
    /// The unit went straight to a later value.
    Skipped,
    /// An apply is running, or was cut short.
    Begun,
    Failed,
    Ran(Stint),
}

/// The time for which a unit has run one value without a break.
#[derive(Clone, Copy, PartialEq)]
pub struct Stint {
    pub since: Moment,
    pub reservation: ReservationId,
    /// An empty plan makes no canary.
    pub has_changed: bool,
    /// When an apply began to replace the value, with the last health check before that.
    pub end: Option<(Moment, Option<CheckResult>)>,
}

impl TrialState {
    pub fn stint(self) -> Option<Stint> {
        if let Self::Ran(stint) = self {
            Some(stint)
        } else {
            None
        }
    }
}

impl<'a> EditTable<'a> {
    pub fn of(config: &Config, ledger: &'a Ledger) -> Self {
        let mut table = Self {
            ledger,
            edits: Vec::new(),
            first_edits: Vec::new(),
            requests: BTreeMap::new(),
        };
        let listed = |commit, position, edit: &'a Edit, seen_at| ListedEdit {
            commit,
            position,
            edit,
            subject: edit.subject.hash(),
            is_stepwise: matches!(&edit.subject, Subject::Setting(path) if config.is_stepwise(path)),
            seen_at,
            name: OnceLock::new(),
        };
        for seen in &ledger.commits {
            table.first_edits.push(table.edits.len());
            let edits = seen.edits.iter().enumerate();
            table.edits.extend(
                edits.map(|(position, edit)| listed(seen.number, position, edit, seen.seen_at)),
            );
        }
        for request in ledger
            .units
            .values()
            .filter_map(|record| record.request.as_ref())
        {
            table.requests.entry(request.number).or_insert_with(|| {
                table
                    .edits
                    .push(listed(CommitNumber::NONE, 0, &REQUEST, Moment(0)));
                table.edits.len() - 1
            });
        }
        table
    }

    pub fn name(&self, id: EditId) -> Arc<EditName> {
        let listed = &self.edits[id];
        listed
            .name
            .get_or_init(|| Arc::new(self.ledger.name_of(listed.commit, listed.edit)))
            .clone()
    }

    pub fn subject(&self, trial: &Trial) -> &'a Subject {
        &self.edits[trial.edit].edit.subject
    }

    /// Oldest first, after that of the unit's request. `applies` are the record's, as the run counts them, and `passed`
    /// is the newest commit that the unit needs no more work for.
    pub fn trials(
        &self,
        record: &Record,
        applies: &[PastApply],
        passed: CommitNumber,
    ) -> Vec<Trial> {
        let mut trials = self.as_merged(record);
        note_successors(&mut trials);
        self.note_what_is_lacked(&mut trials, passed);
        note_applies(&mut trials, applies, passed, record.applied_commit);
        if let Some(request) = &record.request {
            let is_targeted = applies.last() != record.applies.last();
            trials.insert(
                0,
                self.of_request(request, applies.last().copied().filter(|_| is_targeted)),
            );
        }
        trials
    }

    fn new_trial(&self, edit: EditId, before: ShortHash, is_direct: bool) -> Trial {
        let listed = &self.edits[edit];
        Trial {
            edit,
            commit: listed.commit,
            subject: listed.subject,
            value: listed.edit.value.hash,
            before,
            is_direct,
            is_a_removal: listed.edit.subject == Subject::Presence
                && listed.edit.value.hash == ShortHash::ABSENT,
            is_inherited: false,
            state: TrialState::Due,
            replaced_at: None,
            is_taken_back: false,
            lacked_since: None,
            is_gone_back_on: false,
        }
    }

    fn as_merged(&self, record: &Record) -> Vec<Trial> {
        let mut trials = Vec::new();
        for change in &record.changes {
            let Some(position) = self.ledger.position(change.commit) else {
                continue;
            };
            for (unit_edit, _) in self.ledger.edits_of(change) {
                let edit = self.first_edits[position] + unit_edit.edit;
                trials.push(self.new_trial(edit, unit_edit.before.hash, unit_edit.is_direct));
            }
        }
        let presence = trials
            .iter()
            .find(|trial| *self.subject(trial) == Subject::Presence);
        if let Some(added_at) = presence
            .filter(|trial| trial.value == ShortHash::PRESENT)
            .map(|trial| trial.commit)
        {
            for trial in &mut trials {
                trial.is_inherited = trial.commit < added_at;
            }
        }
        trials
    }

    fn of_request(&self, request: &UnitRequest, targeted: Option<PastApply>) -> Trial {
        let mut trial = self.new_trial(self.requests[&request.number], ShortHash::ABSENT, true);
        trial.state = targeted
            .or(request.last_apply)
            .map_or(TrialState::Due, |apply| state_after(&apply));
        if !matches!(trial.state, TrialState::Ran(_)) {
            trial.lacked_since = Some(Moment(u64::MAX));
        }
        trial
    }

    /// Follows each subject from what the unit runs to the head, and leaves out each detour that returns to its start.
    fn note_what_is_lacked(&self, trials: &mut [Trial], passed: CommitNumber) {
        let mut ways: HashMap<ShortHash, (ShortHash, Vec<usize>)> = HashMap::new();
        for position in trials.partition_point(|trial| trial.commit <= passed)..trials.len() {
            let trial = trials[position];
            let (running, way) = ways
                .entry(trial.subject)
                .or_insert((trial.before, Vec::new()));
            // A block is meant to come and go.
            let is_at_the_start = trial.value == *running && !self.subject(&trial).is_a_migration();
            let since = way.first().and_then(|first| trials[*first].lacked_since);
            let detour = match way
                .iter()
                .position(|earlier| trials[*earlier].value == trial.value)
            {
                _ if is_at_the_start => way.split_off(0),
                Some(same) => way.split_off(same).split_off(1),
                None => Vec::new(),
            };
            for left_out in detour {
                trials[left_out].is_gone_back_on = true;
            }
            if !is_at_the_start {
                way.push(position);
            }
            if trial.value != *running {
                trials[position].lacked_since = since.or(Some(self.edits[trial.edit].seen_at));
            }
        }
    }
}

/// An edit whose value comes again later is replaced only when that is.
fn note_successors(trials: &mut [Trial]) {
    let mut next_edits: HashMap<ShortHash, (CommitNumber, ShortHash)> = HashMap::new();
    let mut successors = HashMap::new();
    for trial in trials.iter_mut().rev() {
        let next_edit = next_edits.insert(trial.subject, (trial.commit, trial.value));
        if let Some((commit, value)) = *successors
            .entry((trial.subject, trial.value))
            .or_insert(next_edit)
        {
            trial.replaced_at = Some(commit);
            trial.is_taken_back = value == trial.before;
        }
    }
}

fn state_after(apply: &PastApply) -> TrialState {
    match apply.result {
        ApplyResult::Begun => TrialState::Begun,
        ApplyResult::Failed | ApplyResult::PlanFailed => TrialState::Failed,
        ApplyResult::Changed | ApplyResult::Empty => TrialState::Ran(Stint {
            since: apply.ended_at,
            reservation: apply.attempt.reservation,
            has_changed: apply.result == ApplyResult::Changed,
            end: None,
        }),
    }
}

/// Replays the unit's applies. Each gives the unit the last value of every subject up to its commit.
fn note_applies(
    trials: &mut [Trial],
    applies: &[PastApply],
    passed: CommitNumber,
    applied: CommitNumber,
) {
    // By subject, the value that is known to run. `None` after an apply that may have changed it in part.
    let mut running: HashMap<ShortHash, Option<ShortHash>> = HashMap::new();
    // By subject and value: the commit at which that was last applied, and what came of it.
    let mut states: HashMap<(ShortHash, ShortHash), (CommitNumber, TrialState)> = HashMap::new();
    let mut first = 0;
    for apply in applies {
        let commit = apply.attempt.commit;
        let end = trials
            .partition_point(|trial| trial.commit <= commit)
            .max(first);
        let mut brought: HashMap<ShortHash, (ShortHash, bool)> = HashMap::new();
        for trial in &trials[first..end] {
            running.entry(trial.subject).or_insert(Some(trial.before));
            let is_direct = brought
                .get(&trial.subject)
                .is_some_and(|(_, is_direct)| *is_direct)
                || trial.is_direct;
            brought.insert(trial.subject, (trial.value, is_direct));
        }
        // A destroy ends every value, and runs none of those that were merged before it.
        if let Some(removal) = trials[first..end].last().filter(|last| last.is_a_removal) {
            brought.retain(|subject, _| *subject == removal.subject);
            for (subject, value) in running.iter_mut().filter(|(subject, _)| {
                **subject != removal.subject && apply.result != ApplyResult::PlanFailed
            }) {
                if let Some((_, TrialState::Ran(stint))) = value
                    .take()
                    .and_then(|old| states.get_mut(&(*subject, old)))
                {
                    stint.end = Some((apply.began_at, apply.check_before));
                }
            }
        }
        for (subject, (value, is_direct)) in brought {
            let old = running[&subject];
            if old == Some(value) {
                let kept = states
                    .entry((subject, value))
                    .or_insert((commit, TrialState::NotNeeded));
                kept.0 = commit;
                continue;
            }
            if apply.result != ApplyResult::PlanFailed {
                if let Some((_, TrialState::Ran(stint))) =
                    old.and_then(|old| states.get_mut(&(subject, old)))
                {
                    stint.end = Some((apply.began_at, apply.check_before));
                }
                running.insert(subject, apply.result.is_success().then_some(value));
            }
            let is_reached = is_direct || apply.has_new_inputs || !apply.result.is_success();
            states.insert(
                (subject, value),
                (
                    commit,
                    if is_reached {
                        state_after(apply)
                    } else {
                        TrialState::NotNeeded
                    },
                ),
            );
        }
        if apply.result.is_success() {
            first = end;
        }
    }
    for trial in trials {
        let is_running = running.get(&trial.subject) == Some(&Some(trial.value));
        trial.state = match states.get(&(trial.subject, trial.value)) {
            Some((commit, state)) if trial.commit <= *commit || is_running => *state,
            _ if trial.commit <= applied => TrialState::Skipped,
            _ if trial.commit <= passed || trial.lacked_since.is_none() => TrialState::NotNeeded,
            _ => TrialState::Due,
        };
    }
}
