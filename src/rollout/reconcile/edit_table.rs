//! Lists the edits that are under way, and makes each unit's trials of them.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock, OnceLock},
};

use foldhash::{HashMap, HashMapExt};
use itertools::Itertools;

use super::{
    replay::{included, note_applies},
    trials::{EditId, Trial, TrialState, state_after},
};
use crate::{
    model::{
        edit::{EditName, ShortHash, Subject},
        id::{CommitNumber, ReservationId},
        time::Moment,
    },
    repo::config::Config,
    rollout::ledger::{Abort, Edit, Ledger, PastApply, Record, UnitRequest},
};

static REQUEST: LazyLock<Edit> = LazyLock::new(|| Edit {
    subject: Subject::Request,
    value: ShortHash::PRESENT.into(),
    verdicts: BTreeMap::new(),
    proven_before: Default::default(),
});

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
        self.note_aborts(&mut trials);
        let had_alone = record
            .pending()
            .iter()
            .filter(|change| change.is_had_alone())
            .map(|change| change.commit);
        let is_had = included(&trials, passed, &had_alone.collect_vec());
        self.note_what_is_lacked(&mut trials, &is_had);
        note_applies(&mut trials, record, applies, passed);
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
            is_aborted: false,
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

    /// A file's later content holds its earlier edits, so only an edit that is merged after the abort replaces it.
    fn note_aborts(&self, trials: &mut [Trial]) {
        if self.ledger.commits.iter().all(|seen| seen.abort.is_none()) {
            return;
        }
        let mut aborted_files: HashMap<ShortHash, CommitNumber> = HashMap::new();
        for trial in trials {
            if let Some(abort) = self.ledger.abort_of(trial.commit) {
                trial.is_aborted = true;
                if matches!(self.subject(trial), Subject::File(_) | Subject::Commit(_))
                    && !trial.is_taken_back
                {
                    aborted_files.insert(trial.subject, abort.command.head);
                }
            } else if let Some(head) = aborted_files.get(&trial.subject) {
                trial.is_aborted = trial.commit <= *head;
            }
        }
    }

    /// The abort that a trial with `is_aborted` is under, and the commit that it names. `trials` are the unit's.
    pub fn abort_of(&self, trial: &Trial, trials: &[Trial]) -> Option<(CommitNumber, &'a Abort)> {
        let earlier = trials
            .iter()
            .rev()
            .filter(|other| other.subject == trial.subject && other.commit <= trial.commit);
        earlier
            .filter(|_| trial.is_aborted)
            .find_map(|other| Some((other.commit, self.ledger.abort_of(other.commit)?)))
    }

    /// Follows each subject from what the unit runs to the head, and leaves out each detour that returns to its start.
    fn note_what_is_lacked(&self, trials: &mut [Trial], is_had: &[bool]) {
        let mut ways: HashMap<ShortHash, (ShortHash, Vec<usize>)> = HashMap::new();
        for position in is_had.iter().positions(|is_had| !is_had) {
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
