//! Standard output and standard error.

use std::{io, io::Write};

use anyhow::{Context, Result};

use self::text::Colours;
use super::secrets;
use crate::report::{Report, document::Block, text};

/// Breaks up what an Actions runner would obey as a command.
fn inert(text: &str) -> String {
    let mut inert = String::new();
    for line in text.replace("##[", "## [").split_inclusive(['\n', '\r']) {
        if line.trim_start().starts_with("::") {
            inert.push_str(&line.replacen("::", ": :", 1));
        } else {
            inert.push_str(line);
        }
    }
    inert
}

/// Prints progress or a diagnostic to standard error, with secrets masked. A failed write has nowhere to be reported.
pub fn note(text: &str) {
    let text = inert(&secrets::scrubbed(text.to_owned()));
    writeln!(io::stderr().lock(), "{text}").ok();
}

/// A workflow command, which the runner reads from standard error too.
pub fn command(line: &str) {
    writeln!(io::stderr().lock(), "{line}").ok();
}

/// Prints a result to standard output. The caller must scrub the data before formatting it, since masking the final
/// text could break its format.
pub fn print(text: &str) -> Result<()> {
    print_verbatim(&inert(text))
}

/// `##[` starts a runner command. In JSON it can only occur in a string, where escaping it keeps the value.
pub fn print_json(json: &impl serde::Serialize) -> Result<()> {
    print_verbatim(&serde_json::to_string_pretty(json)?.replace("##[", "##\\u005b"))
}

/// Prints without escaping, for fleetrun's own scripts and workflow commands. A closed pipe, as with `| head`, is not
/// an error.
pub fn print_verbatim(text: &str) -> Result<()> {
    match writeln!(io::stdout().lock(), "{}", text.trim_end_matches('\n')) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the result")
        }
        _ => Ok(()),
    }
}

pub fn colours() -> Colours {
    if console::colors_enabled() {
        Colours::On
    } else {
        Colours::Off
    }
}

pub fn print_blocks(blocks: &[Block]) -> Result<()> {
    print(&text::write(blocks, colours()))
}

pub fn print_report(report: &Report) -> Result<()> {
    print(&report.text(colours()))
}
