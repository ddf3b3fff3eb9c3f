//! What people read: the comment, the step summary and the terminal, all laid out from one report.

pub mod annotations;
mod changes;
mod detail;
pub mod document;
pub mod glance;
pub mod graph;
mod groups;
mod markdown;
pub mod names;
pub mod notices;
pub mod outlook;
pub mod problems;
mod reasons;
pub mod rollout;
mod sections;
pub mod selection;
pub mod status;
pub mod text;
mod title;
pub mod unit;
pub mod words;
pub mod workflows;

use std::collections::BTreeMap;

use self::{detail::Detail, document::Block, groups::Analysis, text::Colours};
use crate::{
    model::{
        id::CommitId,
        outcome::Outcome,
        problem::Problem,
        secret::{Scrub, Scrubber},
    },
    repo::config::Deferred,
};

/// GitHub refuses a comment of more than 65,536 characters. Counting bytes is safe, and leaves room for a marker.
pub const COMMENT_BYTES: usize = 65_000;
/// GitHub drops a step summary of more than 1 MiB.
pub const SUMMARY_BYTES: usize = 1_000_000;

#[derive(Clone, Default)]
pub struct Report {
    pub outcomes: Vec<Outcome>,
    pub problems: Vec<Problem>,
    /// What went wrong with the run as a whole.
    pub failure: Option<String>,
    pub applied: bool,
    pub is_drift: bool,
    /// Set if each group of drift is to have the command that repairs it.
    pub repair: Option<RepairBy>,
    /// The wave that a rollout has reached.
    pub next_wave: Option<String>,
    /// What goes between the title and the rest.
    pub preface: Vec<Block>,
    pub commit: Option<CommitId>,
    /// Whether the working tree differs from that commit.
    pub has_edits: bool,
    /// In order, each with the environment that gates it.
    pub waves: Vec<(String, Option<String>)>,
    /// For a pull request: by wave, the way that its change will take there.
    pub routes: BTreeMap<String, outlook::WaveRoute>,
    /// For a plan that is reviewed: by wave, what merging means for a unit that is deferred.
    pub deferred: BTreeMap<String, Deferred>,
    /// The command that gives this report on a laptop.
    pub command: Option<String>,
    /// Links to the full report, as label and URL.
    pub links: Vec<(&'static str, String)>,
}

#[derive(Clone)]
pub enum RepairBy {
    Terminal,
    /// With the name of the apply workflow.
    Workflow(String),
}

impl Scrub for Report {
    fn scrub(&mut self, scrubber: &Scrubber) {
        self.outcomes.scrub(scrubber);
        self.problems.scrub(scrubber);
        if let Some(failure) = &mut self.failure {
            failure.scrub(scrubber);
        }
    }
}

impl Report {
    /// As much as fits in `most_bytes`.
    pub fn markdown(&self, most_bytes: usize) -> String {
        let analysis = Analysis::of(&self.outcomes);
        let start = if most_bytes > COMMENT_BYTES {
            Detail::EVERYTHING
        } else {
            Detail::READABLE
        };
        let mut text = String::new();
        for detail in start.and_less() {
            text = markdown::write(&sections::lay_out(self, &analysis, &detail, most_bytes));
            if text.len() <= most_bytes {
                break;
            }
        }
        text
    }

    pub fn text(&self, colours: Colours) -> String {
        text::write(
            &sections::lay_out(
                self,
                &Analysis::of(&self.outcomes),
                &Detail::TERMINAL,
                usize::MAX,
            ),
            colours,
        )
    }
}

pub fn to_markdown(blocks: &[Block]) -> String {
    markdown::write(blocks)
}
