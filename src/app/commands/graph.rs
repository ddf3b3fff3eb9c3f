//! `fleetrun graph`.

use anyhow::Result;

use crate::{
    app::{
        Exit, Format, print_json,
        project::{Project, refuse_errors},
    },
    formats::v1::json,
    repo::check,
    report,
    system::terminal,
};

pub fn run(project: &Project, format: Format) -> Result<Exit> {
    let fleet = project.fleet(None)?;
    refuse_errors(check::before_selecting(&fleet))?;
    let mermaid = report::graph::mermaid(&fleet);
    match format {
        Format::Text => terminal::print(&mermaid),
        Format::Markdown => terminal::print(&format!("```mermaid\n{mermaid}\n```")),
        Format::Json => print_json(&json::graph(&fleet)),
    }?;
    Ok(Exit::Success)
}
