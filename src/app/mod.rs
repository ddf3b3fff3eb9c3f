//! One file per verb. Each reads, asks the pure modules, and acts.

pub mod action;
pub mod cli;
mod commands;
mod past;
mod project;
mod removal;

use anyhow::Result;

use crate::{
    report::{self, Report, document::Block},
    system::{
        secrets,
        terminal::{self, print_json},
    },
};

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    Markdown,
}

/// How a command that ran to its end went.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Success,
    /// A unit failed or is held, or a check found a problem.
    Failure,
}

impl Exit {
    fn of(report: &Report) -> Self {
        if report.outcomes.iter().any(|outcome| outcome.is_trouble(report.applied)) {
            Self::Failure
        } else {
            Self::Success
        }
    }
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new()?;
    let done = runtime.block_on(work);
    // A prompt that was interrupted still waits for its line.
    runtime.shutdown_background();
    done
}

fn print_blocks(blocks: &[Block], format: Format) -> Result<()> {
    terminal::print(&if format == Format::Markdown { report::to_markdown(blocks) } else { report::to_text(blocks) })
}

fn print_report(report: Report, format: Format) -> Result<Exit> {
    let report = secrets::scrubbed(report);
    match format {
        Format::Text => terminal::print(&report.text()),
        Format::Markdown => terminal::print(&report.markdown(report::COMMENT_BYTES)),
        Format::Json => {
            report.problems.iter().for_each(|problem| terminal::note(&problem.to_string()));
            print_json(&report::json::outcomes(&report.outcomes))
        }
    }?;
    Ok(Exit::of(&report))
}
