//! What a reviewer should know beyond the plans: the way that the change will take, and the other changes in that way.

use std::time::Duration;

use crate::{
    model::{
        change_name::ChangeName,
        time::{Moment, format_duration},
    },
    report::document::{Block, Line, words},
};

const MAX_CHANGES: usize = 10;

#[derive(Clone)]
pub struct WaveRoute {
    /// Set if the change goes in batches.
    pub canary: Option<String>,
    pub soak: Duration,
    pub bake: Duration,
    pub has_a_window: bool,
    pub arrival: Arrival,
}

/// When a wave would have a change that is merged now.
#[derive(Clone, Copy)]
pub enum Arrival {
    /// No clock is in the way, or the ledger cannot tell.
    Untold,
    At(Moment),
    /// A pause, a freeze, a failure or an abort is in the way.
    Blocked,
}

impl WaveRoute {
    pub fn add_to(&self, mut line: Line) -> Line {
        if self.has_a_window {
            line = line.words(", in its window");
        }
        if let Some(canary) = &self.canary {
            line = line.words(", canary ").code(canary);
            if !self.soak.is_zero() {
                line = line.words(format!(", soak {}", format_duration(self.soak)));
            }
        }
        if !self.bake.is_zero() {
            line = line.words(format!(", bake {}", format_duration(self.bake)));
        }
        line
    }

    pub fn add_arrival_to(&self, line: Line, wave: &str) -> Line {
        match self.arrival {
            Arrival::Untold => line,
            Arrival::At(time) => line
                .words(". Merged now, it could be in all of ")
                .code(wave)
                .words(format!(" by {time}.")),
            Arrival::Blocked => line
                .words(". There is no date for ")
                .code(wave)
                .words(", as a pause, a freeze, a failure or an abort is in the way."),
        }
    }
}

/// `merged` are the changes that the planned units have yet to get, and `open` the pull requests that change them too.
pub fn other_changes(merged: &[ChangeName], open: &[ChangeName]) -> Vec<Block> {
    let sections = [
        (
            "These plans include changes that are merged, and not yet applied to all of these units:",
            merged,
        ),
        ("Other open pull requests change some of these units:", open),
    ];
    let mut blocks = Vec::new();
    for (heading, changes) in sections
        .into_iter()
        .filter(|(_, changes)| !changes.is_empty())
    {
        let mut lines: Vec<Line> = changes.iter().take(MAX_CHANGES).map(line).collect();
        if changes.len() > MAX_CHANGES {
            lines.push(words(format!("… and {} more", changes.len() - MAX_CHANGES)));
        }
        blocks.push(Block::Paragraph(words(heading)));
        blocks.push(Block::List(lines));
    }
    blocks
}

fn line(change: &ChangeName) -> Line {
    let line = words(change.argument().unwrap_or_default());
    if change.title.is_empty() {
        line
    } else {
        line.words(" ").code(&change.title)
    }
}
