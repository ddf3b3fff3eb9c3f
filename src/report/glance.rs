//! A rollout in Actions at a glance: a bar for each wave, what it waits for, and what a person can do next.

use itertools::Itertools;

use super::{
    document::{Block, Line, Span, words},
    rollout::ACCEPT,
    workflows::{self, WorkflowKind, WrittenWorkflow},
};
use crate::{
    model::id::CommitId,
    repo::{config::Config, fleet::Fleet},
    rollout::{
        ledger::CommandKind,
        overview::{Remedy, WaveRow, WaveState},
    },
};

const BAR_WIDTH: usize = 10;
const MAX_WAVES: usize = 40;
const MAX_REMEDIES: usize = 10;

pub struct RolloutSummary<'a> {
    config: &'a Config,
    /// The address of the repository's page.
    repository: &'a str,
    takes_comments: bool,
    /// Whether the apply workflow can pause, resume and promote.
    takes_commands: bool,
    /// For the comment on a merged pull request, how commands name its change.
    pub own_change: Option<String>,
}

/// The bar is full only when all is done, and empty only when nothing is.
fn bar(done: usize, due: usize) -> String {
    let full = match (done, due) {
        (_, 0) => BAR_WIDTH,
        (0, _) => 0,
        _ => (done * BAR_WIDTH / (done + due)).clamp(1, BAR_WIDTH - 1),
    };
    let numbers = if done + due == 0 {
        String::new()
    } else {
        format!(" {done} of {}", done + due)
    };
    format!(
        "{}{}{numbers}",
        "█".repeat(full),
        "░".repeat(BAR_WIDTH - full)
    )
}

impl<'a> RolloutSummary<'a> {
    /// `is_a_comment` says whether the summary's reader can answer with another comment.
    pub fn new(head: &'a Fleet, repository: &'a str, is_a_comment: bool) -> Self {
        let takes_commands = WrittenWorkflow::read(head, WorkflowKind::Apply).exists();
        Self {
            config: &head.config,
            repository,
            takes_comments: is_a_comment && head.config.github.commands,
            takes_commands,
            own_change: None,
        }
    }

    /// For the comment on a merged pull request.
    pub fn of_pull(&self, rows: &[WaveRow]) -> Vec<Block> {
        let title = match rows
            .iter()
            .filter(|row| row.due > 0 || row.state == WaveState::Failed)
            .min_by_key(|row| row.state)
        {
            None => words("✅ Nothing is left to roll out"),
            Some(row) => {
                let sign = if matches!(
                    row.state,
                    WaveState::Failed | WaveState::Held | WaveState::Aborted
                ) {
                    "❌ "
                } else {
                    ""
                };
                words(format!("{sign}Rollout: {} in ", row.state.name())).code(&row.name)
            }
        };
        [vec![Block::Title(title)], self.waves(rows)].concat()
    }

    /// For a pull request whose comment is no longer kept up to date.
    pub fn see_status_page(&self, ledger_branch: &str) -> Vec<Block> {
        let page = Span::Link(
            "the status page",
            format!("{}/tree/{ledger_branch}", self.repository),
        );
        let line =
            words("Later merges have joined this rollout. Follow it on the newest of them, or on ");
        vec![Block::Paragraph(line.and(page).words("."))]
    }

    pub fn waves(&self, rows: &[WaveRow]) -> Vec<Block> {
        let code =
            |text: Option<&str>| text.map_or_else(|| words("-"), |text| Line::default().code(text));
        let cells = |row: &WaveRow| {
            vec![
                code(Some(&row.name)),
                words(bar(row.done, row.due)),
                words(row.state.name()),
                code(row.commit.as_ref().map(CommitId::short)),
                code(row.reason.as_ref().map(ToString::to_string).as_deref()),
            ]
        };
        let head = ["wave", "units", "state", "commit", "why"]
            .map(words)
            .into();
        let table = Block::Table(
            [head]
                .into_iter()
                .chain(rows.iter().take(MAX_WAVES).map(cells))
                .collect(),
        );
        let mut blocks = vec![table];
        for row in rows.iter().take(MAX_WAVES) {
            if let Some(reason) = &row.reason
                && let Some(output) = &reason.output
            {
                blocks.push(Block::Paragraph(
                    words("The health check of ")
                        .code(&row.name)
                        .words(" printed:"),
                ));
                blocks.push(Block::Quote(output.clone()));
            }
        }
        let remedies = rows.iter().flat_map(|row| {
            row.remedies
                .iter()
                .map(|remedy| self.remedy(&row.name, remedy))
        });
        let remedies: Vec<Line> = remedies.take(MAX_REMEDIES).collect();
        if !remedies.is_empty() {
            blocks.push(Block::Paragraph(Line::default().strong("Next")));
            blocks.push(Block::List(remedies));
        } else if rows
            .iter()
            .any(|row| matches!(row.state, WaveState::Running | WaveState::Due))
        {
            let pause = self.command(CommandKind::Pause, None, None);
            blocks.push(Block::Paragraph(
                words("It needs nobody now. To stop it: ").code(pause),
            ));
        }
        blocks
    }

    fn remedy(&self, wave: &str, remedy: &Remedy) -> Line {
        let line = Line::default().code(wave).words(": ");
        match remedy {
            Remedy::Resume(paused) => line.words("resume it with ").code(self.command(CommandKind::Resume, Some(paused), None)),
            Remedy::Approve { environment, run } => {
                let address =
                    format!("{}/actions{}", self.repository, run.map(|run| format!("/runs/{run}")).unwrap_or_default());
                line.words("approve ")
                    .code(environment)
                    .words(" in ")
                    .and(Span::Link("its run", address))
                    .words(", if nobody has yet")
            }
            Remedy::Accept(Some(id)) => line
                .words("read the held plans in the report of the run that held them, and apply them with ")
                .code(if self.takes_comments {
                    format!("{ACCEPT}{id}")
                } else {
                    self.manual_run(&format!("accept={id}"))
                }),
            Remedy::Accept(None) => {
                line.words("do what the report says of the held units, and then ").code(self.retry())
            }
            Remedy::FixAndRetry => {
                let line = line.words("merge a fix or a revert, or try again with ").code(self.retry());
                match &self.own_change {
                    Some(change) => line.words(". To take this change off the units that have it: ").code(self.command(CommandKind::Abort, None, Some(change))),
                    None => line,
                }
            }
            Remedy::Retry => line.words("start it again with ").code(self.retry()),
            Remedy::Promote => {
                let offer = if self.own_change.is_some() { "To ship this change alone now: " } else { "To skip the wait: " };
                line.words("it goes on by itself. ").words(offer).code(self.command(CommandKind::Promote, Some(wave), self.own_change.as_deref()))
            }
            Remedy::EndAbort(change) if self.own_change.as_ref().is_some_and(|own| own != change) => line
                .words(format!("it waits for {change} to be reverted. To ship this change alone now: "))
                .code(self.command(CommandKind::Promote, Some(wave), self.own_change.as_deref())),
            Remedy::EndAbort(change) => line
                .words("revert the aborted change or replace its values, or roll it out again with ")
                .code(self.command(CommandKind::Resume, None, Some(change))),
        }
    }

    fn command(&self, kind: CommandKind, wave: Option<&str>, change: Option<&str>) -> String {
        let quoted = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
        let reason = (kind != CommandKind::Resume).then_some("TEXT");
        if self.takes_commands && !self.takes_comments {
            let inputs = [
                ("command", Some(kind.name())),
                ("wave", wave),
                ("change", change),
                ("reason", reason),
            ];
            let mut given = inputs
                .iter()
                .filter_map(|(name, value)| Some(format!("{name}={}", quoted((*value)?))));
            return self.manual_run(&given.join(" -f "));
        }
        let is_a_comment = self.takes_commands;
        let mut words = vec![
            if is_a_comment {
                "/fleetrun"
            } else {
                "fleetrun rollout"
            }
            .to_owned(),
            kind.name().to_owned(),
        ];
        words.extend(wave.map(quoted));
        let goes_without_saying = is_a_comment && change == self.own_change.as_deref();
        if change.is_some()
            && kind != CommandKind::Abort
            && (!goes_without_saying || kind == CommandKind::Resume)
        {
            words.push("--change".to_owned());
        }
        if !goes_without_saying {
            words.extend(change.map(quoted));
        }
        words.extend(reason.map(|reason| format!("--reason {reason}")));
        words.extend((!is_a_comment).then(|| "--remote".to_owned()));
        words.join(" ")
    }

    fn retry(&self) -> String {
        if self.takes_comments {
            "/fleetrun retry".into()
        } else {
            self.manual_run("apply=true")
        }
    }

    fn manual_run(&self, inputs: &str) -> String {
        format!(
            "gh workflow run {}.yml -f {inputs}",
            workflows::name(&self.config.home, WorkflowKind::Apply)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_hides_neither_the_first_unit_nor_the_last() {
        assert_eq!(bar(0, 3), "░░░░░░░░░░ 0 of 3");
        assert_eq!(bar(1, 9_999), "█░░░░░░░░░ 1 of 10000");
        assert_eq!(bar(9_999, 1), "█████████░ 9999 of 10000");
        assert_eq!(bar(4, 0), "██████████ 4 of 4");
    }
}
