//! The wiring: flags and events become requests, the pure layers decide, and the effects are carried out.

mod action;
mod applied_configs;
mod checkout;
pub mod cli;
mod commands;
mod completions;
mod driver;
mod flags;
mod ledger_location;
mod new_commits;
mod notices;
mod open_ledger;
mod outside_inputs;
mod picks;
mod project;
mod questions;
mod standings;

use anyhow::Result;

use crate::{
    formats::v1::json,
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
    /// The exit status of the tool that `exec` ran.
    Passed(u8),
}

impl Exit {
    fn of(report: &Report) -> Self {
        if report.failure.is_some()
            || report
                .outcomes
                .iter()
                .any(|outcome| outcome.fails_the_run(report.applied))
        {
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
    if format == Format::Markdown {
        terminal::print(&report::to_markdown(blocks))
    } else {
        terminal::print_blocks(blocks)
    }
}

fn print_report(report: Report, format: Format) -> Result<Exit> {
    let report = secrets::scrubbed(report);
    match format {
        Format::Text => terminal::print_report(&report),
        Format::Markdown => terminal::print(&report.markdown(report::COMMENT_BYTES)),
        Format::Json => {
            for problem in &report.problems {
                terminal::note(&problem.to_string());
            }
            if let Some(failure) = &report.failure {
                terminal::note(&format!("error: {failure}"));
            }
            print_json(&json::outcomes(&report.outcomes))
        }
    }?;
    Ok(Exit::of(&report))
}
