//! What operators have asked for: pause, resume and promote.

use super::LedgerContents;
use crate::model::{
    id::{CommitNumber, UnitId},
    time::Moment,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Command {
    pub kind: CommandKind,
    /// `None` stands for every wave.
    pub wave: Option<String>,
    pub only: Vec<String>,
    pub reason: Option<String>,
    pub by: String,
    pub at: Moment,
    /// The ledger's head when the command was given. A promotion covers no later commit.
    pub head: CommitNumber,
}

/// A command as it was typed.
#[derive(Debug, PartialEq)]
pub struct TypedCommand {
    pub kind: CommandKind,
    pub wave: Option<String>,
    pub only: Vec<String>,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandKind {
    Pause,
    Resume,
    Promote,
}

impl CommandKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Promote => "promote",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Pause, Self::Resume, Self::Promote]
            .into_iter()
            .find(|kind| kind.name() == name)
    }
}

impl TypedCommand {
    /// What the command lacks, if anything.
    pub fn missing(&self) -> Option<&'static str> {
        match self.kind {
            CommandKind::Promote if self.wave.is_none() => Some("wave"),
            CommandKind::Pause | CommandKind::Promote if self.reason.is_none() => Some("reason"),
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
            .filter(|command| command.kind != CommandKind::Promote);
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

    pub(super) fn note_command(&mut self, command: &Command, promoted: &[UnitId]) {
        self.commands.push(command.clone());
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
}
