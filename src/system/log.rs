//! The log that `-v` turns on. It goes to standard error, and is scrubbed like all else there.

use std::{collections::BTreeMap, io};

use anyhow::{Context, Result};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt::time::uptime, prelude::*};

use super::terminal;

const CRATE_NAME: &str = env!("CARGO_CRATE_NAME");

/// Writes log events to standard error. Each `write` gets one whole event.
struct Notes;

impl io::Write for Notes {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        terminal::note(String::from_utf8_lossy(event).trim_end());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `verbosity` counts the `-v`s, which win over the environment.
pub fn start(verbosity: u8, env: &BTreeMap<String, String>) -> Result<()> {
    let get = |name: &str| {
        env.get(name)
            .map(|value| value.trim())
            .filter(|value| !value.is_empty())
    };
    let fleetrun_at = |level: LevelFilter| Targets::new().with_target(CRATE_NAME, level);
    let targets = match (verbosity, get("FLEETRUN_LOG")) {
        (1, _) => fleetrun_at(LevelFilter::INFO),
        (2.., _) => fleetrun_at(LevelFilter::DEBUG),
        (0, Some(text)) => {
            let parsed = if text.contains('=') {
                text.parse().ok()
            } else {
                text.parse().ok().map(fleetrun_at)
            };
            parsed.context(
                "FLEETRUN_LOG is no level\n  fix: use info, debug, or a list such as fleetrun::system::tool=debug",
            )?
        }
        // GitHub sets this for a run with debug logging.
        (0, None) if get("RUNNER_DEBUG") == Some("1") => fleetrun_at(LevelFilter::DEBUG),
        (0, None) => return Ok(()),
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(|| Notes)
        .with_timer(uptime())
        .with_target(false);
    // This fails only if a program that embeds fleetrun has set its own subscriber, which is then used.
    tracing_subscriber::registry()
        .with(lines)
        .with(targets)
        .try_init()
        .ok();
    Ok(())
}
