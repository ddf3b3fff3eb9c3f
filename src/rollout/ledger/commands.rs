//! What operators have asked for: pause, resume, promote and abort.

use std::collections::BTreeSet;

use super::LedgerContents;
use crate::{
    model::{
        change_name::ChangeName,
        id::{CommitNumber, ReservationId, UnitId},
        reason::Reason,
        time::Moment,
    },
    rollout::ledger::Record,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Command {
    pub kind: CommandKind,
    /// `None` stands for every wave.
    pub wave: Option<String>,
    /// The one change that the command is about.
    pub change: Option<MergedChange>,
    pub only: Vec<String>,
    pub reason: Option<String>,
    pub by: String,
    pub at: Moment,
    /// The ledger's head when the command was given. A promotion covers no later commit.
    pub head: CommitNumber,
}

/// A pull request or a commit, with the entries of the ledger that stand for it.
#[derive(Clone, Debug, PartialEq)]
pub struct MergedChange {
    pub name: ChangeName,
    pub commits: BTreeSet<CommitNumber>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Abort {
    /// Aborts are numbered along with reservations, which tells which applies came before one.
    pub number: ReservationId,
    /// It has a wave only if that wave's `on_failure` gave it.
    pub command: Command,
}

impl Abort {
    pub fn reason(&self) -> Reason {
        let Command {
            change, by, reason, ..
        } = self.command.clone();
        Reason::Aborted {
            change: Box::new(change.map(|change| change.name).unwrap_or_default()),
            by,
            why: reason.unwrap_or_default(),
        }
    }
}

/// A command as it was typed.
#[derive(Debug, PartialEq)]
pub struct TypedCommand {
    pub kind: CommandKind,
    /// A commit, or `#412`.
    pub change: Option<String>,
    pub wave: Option<String>,
    pub only: Vec<String>,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandKind {
    Pause,
    Resume,
    Promote,
    Abort,
}

impl CommandKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Promote => "promote",
            Self::Abort => "abort",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Pause, Self::Resume, Self::Promote, Self::Abort]
            .into_iter()
            .find(|kind| kind.name() == name)
    }
}

impl TypedCommand {
    pub fn new(kind: CommandKind) -> Self {
        Self {
            kind,
            change: None,
            wave: None,
            only: Vec::new(),
            reason: None,
        }
    }

    /// What the command lacks, if anything.
    pub fn missing(&self) -> Option<&'static str> {
        match self.kind {
            CommandKind::Promote if self.wave.is_none() => Some("wave"),
            CommandKind::Abort if self.change.is_none() => Some("change"),
            CommandKind::Pause | CommandKind::Promote | CommandKind::Abort
                if self.reason.is_none() =>
            {
                Some("reason")
            }
            _ => None,
        }
    }

    /// What the command has and cannot take, if anything.
    pub fn surplus(&self) -> Option<&'static str> {
        match self.kind {
            CommandKind::Pause if self.change.is_some() => Some("change"),
            CommandKind::Abort | CommandKind::Resume
                if self.change.is_some() && self.wave.is_some() =>
            {
                Some("wave")
            }
            _ => None,
        }
    }
}

impl LedgerContents {
    /// The command that has paused `wave`, unless it has been resumed since. A paused wave that `is_gone` may have been
    /// renamed to any other, so its pause counts for all.
    pub fn pause_of(&self, wave: &str, is_gone: impl Fn(&str) -> bool) -> Option<&Command> {
        let switches = self
            .commands
            .iter()
            .rev()
            .filter(|command| command.kind != CommandKind::Promote && command.change.is_none());
        let is_for = |command: &Command, wave: &str| {
            command.wave.as_deref().is_none_or(|named| named == wave)
        };
        let is_left_behind = |command: &Command| {
            let Some(named) = command.wave.as_deref() else {
                return false;
            };
            command.kind == CommandKind::Pause
                && is_gone(named)
                && switches.clone().find(|other| is_for(other, named)) == Some(command)
        };
        let last = switches
            .clone()
            .find(|command| is_for(command, wave) || is_left_behind(command));
        last.filter(|command| command.kind == CommandKind::Pause)
    }

    /// Whether `record` is to get at `commit` a change that was aborted after `reservation` was made.
    pub fn abort_since(
        &self,
        reservation: ReservationId,
        record: &Record,
        commit: CommitNumber,
    ) -> Option<&Abort> {
        let brought = record
            .pending()
            .iter()
            .filter(|change| change.commit <= commit || change.open_pick().is_some());
        brought
            .filter_map(|change| self.abort_of(change.commit))
            .find(|abort| abort.number > reservation)
    }

    pub(super) fn note_command(&mut self, command: &Command, promoted: &[UnitId]) {
        // A command that was left as a file is recorded again if its reader was killed.
        if self.commands.last() != Some(command) {
            self.commands.push(command.clone());
        }
        let Some(change) = &command.change else {
            return self.promote_all(command, promoted);
        };
        self.last_number = self.next_number();
        match command.kind {
            CommandKind::Promote => {
                for id in promoted {
                    if let Some(record) = self.units.get_mut(id) {
                        record.promote_alone(
                            |commit| change.commits.contains(&commit),
                            self.last_number,
                        );
                    }
                }
            }
            CommandKind::Abort => self.abort(command, change),
            CommandKind::Resume => self.resume(change),
            CommandKind::Pause => {}
        }
    }

    fn promote_all(&mut self, command: &Command, promoted: &[UnitId]) {
        for id in promoted {
            let Some(record) = self.units.get_mut(id) else {
                continue;
            };
            record.promoted_to = record.promoted_to.max(command.head);
            if let Some(request) = &mut record.request {
                request.is_promoted |= !request.is_done();
            }
        }
    }

    /// A job may be applying the change at this moment, so `upkeep` takes it off each unit when that is free.
    fn abort(&mut self, command: &Command, change: &MergedChange) {
        for seen in &mut self.commits {
            if change.commits.contains(&seen.number) {
                seen.abort.get_or_insert(Abort {
                    number: self.last_number,
                    command: command.clone(),
                });
            }
        }
        for record in self.units.values_mut() {
            if let Some(first) = record
                .changes
                .iter()
                .find(|known| change.commits.contains(&known.commit))
            {
                record.promoted_to = record
                    .promoted_to
                    .min(CommitNumber(first.commit.0.saturating_sub(1)));
            }
        }
    }

    /// The change starts again from the first wave, and what was shown of it before counts no more.
    fn resume(&mut self, change: &MergedChange) {
        for seen in &mut self.commits {
            if change.commits.contains(&seen.number) && seen.abort.take().is_some() {
                seen.resumed_in = self.last_number;
                for edit in &mut seen.edits {
                    edit.verdicts.clear();
                    edit.proven_before.clear();
                }
            }
        }
        for record in self.units.values_mut() {
            record
                .rollback_of
                .retain(|commit| !change.commits.contains(commit));
        }
    }
}
