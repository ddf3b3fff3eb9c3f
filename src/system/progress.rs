//! Progress on standard error: a live line per running unit at a terminal, plain lines elsewhere.

use std::time::Duration;

use console::style;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use tracing::level_filters::LevelFilter;

use crate::{
    model::{
        id::UnitId,
        outcome::{Outcome, Status},
        text::visible,
    },
    report::words,
    system::terminal,
};

pub struct ProgressDisplay {
    lines: MultiProgress,
    total: ProgressBar,
}

pub struct UnitLine<'a> {
    progress: &'a ProgressDisplay,
    id: String,
    bar: ProgressBar,
}

fn styled(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner())
}

/// The outcome's cause, or else its counts of changes. Empty if the outcome has neither.
fn detail_of(outcome: &Outcome) -> String {
    if let Some(cause) = &outcome.cause {
        return cause.to_string();
    }
    let is_done = matches!(outcome.status, Status::Applied | Status::Destroyed);
    outcome
        .counts()
        .map(|counts| words::counts(&counts, is_done))
        .unwrap_or_default()
}

impl ProgressDisplay {
    pub fn new(units: usize) -> Self {
        let lines = MultiProgress::new();
        // Log lines would garble the live progress lines.
        if LevelFilter::current() >= LevelFilter::INFO {
            lines.set_draw_target(ProgressDrawTarget::hidden());
        }
        let total = ProgressBar::new(units as u64).with_style(styled(
            "{bar:30.cyan} {pos}/{len} units, {elapsed}, about {eta} left",
        ));
        Self {
            total: lines.add(total.with_finish(ProgressFinish::AndClear)),
            lines,
        }
    }

    pub fn start(&self, id: &UnitId) -> UnitLine<'_> {
        let id = visible(id.as_str());
        let bar = ProgressBar::new_spinner()
            .with_style(styled("{spinner:.cyan} {prefix} {wide_msg:.dim}"))
            .with_prefix(id.clone());
        let bar = self
            .lines
            .insert_before(&self.total, bar.with_finish(ProgressFinish::AndClear));
        if !self.lines.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(120));
        }
        UnitLine {
            progress: self,
            id,
            bar,
        }
    }

    pub fn finished(&self, outcome: &Outcome) {
        let status = style(format!("{:>10}", outcome.status)).for_stderr();
        let status = match outcome.status {
            Status::Failed | Status::Held => status.red(),
            Status::Applied | Status::Destroyed => status.green(),
            Status::Changes => status.yellow(),
            Status::Deferred | Status::NoChanges | Status::Skipped => status.dim(),
        };
        let mut headline = outcome.id.to_string();
        let detail = detail_of(outcome);
        if !detail.is_empty() {
            headline.push_str(&format!(": {detail}"));
        }
        let mut text = format!("{status} {}", visible(&headline));
        for error in &outcome.errors {
            for line in error.to_string().lines() {
                text.push_str(&format!("\n           │ {}", visible(line)));
            }
        }
        self.print(&text);
        self.total.inc(1);
    }

    fn print(&self, text: &str) {
        self.lines.suspend(|| terminal::note(text));
    }
}

impl UnitLine<'_> {
    pub fn phase(&self, phase: &str) {
        self.bar.set_message(phase.to_owned());
    }

    /// Shows the current step. Without live lines the step is printed, to show that a long apply is still running.
    pub fn detail(&self, step: &str) {
        if self.progress.lines.is_hidden() {
            self.progress
                .print(&format!("{:>10} {}: {}", "running", self.id, visible(step)));
        } else {
            self.bar.set_message(visible(step));
        }
    }
}
