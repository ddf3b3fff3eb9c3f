//! What has happened, for `fleetrun log`. Nothing is decided by it.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{
    ledger::{Command, CommandKind, Ending, Ledger},
    result::UnitResult,
};
use crate::{
    model::{
        id::{CommitId, PullNumber, UnitId},
        outcome::Status,
        plan::Counts,
        secret::{Scrub, Scrubber},
        text::shorten,
        time::Moment,
    },
    rollout::{ledger::Event, request::RunRequest, reviews::DESTROY_LABEL},
};

const MAX_ERROR_CHARS: usize = 2000;

#[derive(Clone, Debug, PartialEq)]
pub struct HistoryEvent {
    pub at: Moment,
    pub kind: EventKind,
    /// `None` for a command about waves.
    pub unit: Option<UnitId>,
    pub wave: Option<String>,
    pub commit: Option<CommitId>,
    pub result: Option<Status>,
    pub counts: Option<Counts>,
    /// Such as the tool's command, or why the unit was held.
    pub detail: Option<String>,
    /// The start of a failure's errors.
    pub errors: Option<String>,
    pub actor: Actor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    Apply,
    Destroy,
    Move,
    Exec,
    Recover,
    Forget,
    Pause,
    Resume,
    Promote,
    Abort,
    /// A wave's health check has failed, or has passed again.
    Health,
    Approve,
    Reject,
    Accept,
    /// To destroying what is removed or protected.
    Consent,
}

/// Who is behind an event, and on what grounds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Actor {
    pub name: Option<String>,
    pub reason: Option<String>,
    pub approver: Option<String>,
    pub pulls: BTreeSet<PullNumber>,
    /// The address of the run in Actions.
    pub run: Option<String>,
}

impl EventKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Apply => "apply",
            Self::Destroy => "destroy",
            Self::Move => "move",
            Self::Exec => "exec",
            Self::Recover => "recover",
            Self::Forget => "forget",
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Promote => "promote",
            Self::Abort => "abort",
            Self::Health => "health",
            Self::Approve => "approve",
            Self::Reject => "reject",
            Self::Accept => "accept",
            Self::Consent => "consent",
        }
    }
}

impl HistoryEvent {
    pub fn new(
        kind: EventKind,
        unit: Option<UnitId>,
        commit: Option<CommitId>,
        actor: Actor,
        at: Moment,
    ) -> Self {
        Self {
            at,
            kind,
            unit,
            wave: None,
            commit,
            result: None,
            counts: None,
            detail: None,
            errors: None,
            actor,
        }
    }

    /// `None` for a unit that was left alone. `ledger` is as it was before the result.
    pub fn of_result(
        result: &UnitResult,
        commit: Option<CommitId>,
        ledger: &Ledger,
        actor: Actor,
        now: Moment,
    ) -> Option<Self> {
        let outcome = &result.outcome;
        if matches!(
            Ending::of(result)?,
            Ending::Deferred | Ending::Skipped | Ending::HasChanges
        ) {
            return None;
        }
        let is_removed = ledger
            .get(&outcome.id)
            .is_some_and(|record| record.last_wave.is_some());
        let kind = if outcome.has_moved() {
            EventKind::Move
        } else if outcome.status == Status::Destroyed || is_removed {
            EventKind::Destroy
        } else {
            EventKind::Apply
        };
        let at = result.applied.as_ref().map_or(now, |applied| applied.at);
        // With picks, that is no commit of main.
        let commit = result
            .applied
            .as_ref()
            .and_then(|applied| applied.commit.clone())
            .or(commit);
        let errors = Some(outcome.errors.iter().join("\n")).filter(|errors| !errors.is_empty());
        let first_error = outcome.errors.first().map(|error| error.summary.clone());
        Some(Self {
            wave: outcome.wave.clone(),
            result: (kind != EventKind::Move).then_some(outcome.status),
            counts: outcome.counts(),
            detail: outcome
                .cause
                .as_ref()
                .map(ToString::to_string)
                .or(first_error),
            errors: errors.map(|errors| shorten(&errors, MAX_ERROR_CHARS)),
            ..Self::new(kind, Some(outcome.id.clone()), commit, actor, at)
        })
    }

    /// For an event of the ledger that is a decision, or a change of health. `ledger` is as it was before the event.
    pub fn of_event(event: &Event, ledger: &Ledger, now: Moment) -> Option<Self> {
        let head = ledger.commit_id(ledger.head_number());
        match event {
            Event::HealthChecked(wave, check) => {
                let was_well = ledger
                    .health
                    .get(wave)
                    .is_none_or(|last| last.result.has_passed);
                let has_passed = check.result.has_passed;
                (was_well != has_passed).then(|| Self {
                    wave: Some(wave.clone()),
                    detail: Some(if has_passed { "passed again" } else { "failed" }.to_owned()),
                    errors: check.output.clone(),
                    ..Self::new(
                        EventKind::Health,
                        None,
                        head,
                        Actor::default(),
                        check.result.at,
                    )
                })
            }
            Event::Approved(wave, approval) => {
                let actor = Actor {
                    name: approval.by.clone(),
                    ..Actor::default()
                };
                Some(Self {
                    wave: Some(wave.clone()),
                    ..Self::new(EventKind::Approve, None, head, actor, now)
                })
            }
            Event::Reviewed(commit, merge) if merge.has_destroy_label => {
                let is_known = ledger
                    .merges
                    .values()
                    .any(|known| known.number == merge.number && known.has_destroy_label);
                let actor = Actor {
                    pulls: [merge.number].into(),
                    ..Actor::default()
                };
                (!is_known).then(|| Self {
                    detail: Some(format!("the label {DESTROY_LABEL}")),
                    ..Self::new(EventKind::Consent, None, Some(commit.clone()), actor, now)
                })
            }
            _ => None,
        }
    }

    fn of_command(command: &Command, ledger: &Ledger) -> Self {
        let kind = match command.kind {
            CommandKind::Pause => EventKind::Pause,
            CommandKind::Resume => EventKind::Resume,
            CommandKind::Promote => EventKind::Promote,
            CommandKind::Abort => EventKind::Abort,
        };
        let change = command.change.as_ref().map(|change| &change.name);
        let commit = change.map_or_else(
            || ledger.commit_id(command.head),
            |change| change.commit.clone(),
        );
        let actor = Actor {
            name: Some(command.by.clone()),
            reason: command.reason.clone(),
            pulls: change.iter().filter_map(|change| change.pull).collect(),
            ..Actor::default()
        };
        let only = (!command.only.is_empty()).then(|| format!("only {}", command.only.join(" ")));
        let detail = change
            .map(|change| change.title.clone())
            .into_iter()
            .chain(only)
            .reduce(|title, only| format!("{title}, {only}"));
        Self {
            wave: command.wave.clone(),
            detail,
            ..Self::new(kind, None, commit, actor, command.at)
        }
    }
}

impl Scrub for HistoryEvent {
    fn scrub(&mut self, scrubber: &Scrubber) {
        for text in [&mut self.detail, &mut self.errors, &mut self.actor.reason]
            .into_iter()
            .flatten()
        {
            text.scrub(scrubber);
        }
    }
}

/// Adds what only the ledger knows: the commands, and the last apply of a unit whose events were not kept. Oldest first.
pub fn with_ledger(kept: Vec<HistoryEvent>, ledger: &Ledger) -> Vec<HistoryEvent> {
    let is_done =
        |event: &&HistoryEvent| matches!(event.result, Some(Status::Applied | Status::NoChanges));
    let known: BTreeSet<&UnitId> = kept
        .iter()
        .filter(is_done)
        .filter_map(|event| event.unit.as_ref())
        .collect();
    let mut events = Vec::new();
    for (id, record) in &ledger.units {
        if let Some(applied) = &record.applied
            && !known.contains(id)
        {
            let by = applied.by.clone().unwrap_or_default();
            let actor = Actor {
                approver: by.approver,
                pulls: by.pulls,
                ..Actor::default()
            };
            let commit = applied.commit.clone();
            let event = HistoryEvent::new(
                EventKind::Apply,
                Some(id.clone()),
                commit,
                actor,
                applied.at,
            );
            events.push(HistoryEvent {
                result: Some(Status::Applied),
                ..event
            });
        }
    }
    events.extend(kept);
    events.extend(
        ledger
            .commands
            .iter()
            .map(|command| HistoryEvent::of_command(command, ledger)),
    );
    events.sort_by_key(|event| event.at);
    events
}

/// What a person has decided by starting a run.
pub fn of_request(
    request: &RunRequest,
    commit: &CommitId,
    actor: Actor,
    now: Moment,
) -> Vec<HistoryEvent> {
    let event = |kind, detail| HistoryEvent {
        detail: Some(detail),
        ..HistoryEvent::new(kind, None, Some(commit.clone()), actor.clone(), now)
    };
    let mut events = Vec::new();
    if request.origin.is_fresh() {
        events.extend(
            request
                .accept
                .as_ref()
                .map(|id| event(EventKind::Accept, format!("the held plans {id}"))),
        );
        events.extend(
            request
                .allow_destroy
                .then(|| event(EventKind::Consent, "allow-destroy".to_owned())),
        );
    }
    events
}

/// Keeps the events of the units that `is_wanted`, with those of their `waves` and of all waves. Consent and acceptance
/// name no unit, so only the whole log has them.
pub fn keep_of_units(
    events: &mut Vec<HistoryEvent>,
    is_wanted: impl Fn(&UnitId) -> bool,
    waves: &BTreeSet<&str>,
) {
    events.retain(|event| match &event.unit {
        Some(unit) => is_wanted(unit),
        None if matches!(event.kind, EventKind::Consent | EventKind::Accept) => false,
        None => event
            .wave
            .as_deref()
            .is_none_or(|wave| waves.contains(wave)),
    });
}
