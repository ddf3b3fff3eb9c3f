//! `fleetrun affected`.

use anyhow::Result;

use crate::{
    app::{
        Exit, Format, print_json,
        project::{Project, refuse_errors},
    },
    formats::v1::json,
    repo::{affected, check},
    report,
    system::{clock, secrets, terminal},
};

pub fn run(project: Project, base: &str, head: Option<&str>, format: Format) -> Result<Exit> {
    let head = head
        .map(|head| project.repository.commit(head))
        .transpose()?;
    let (base, fleet) =
        project.base_and_head(&project.merge_base(base, head.as_ref())?, head.as_ref())?;
    let warnings = refuse_errors(check::before_selecting(&fleet))?;
    let selection = secrets::scrubbed(affected::compare(&base, &fleet));
    let warnings = [
        warnings,
        affected::warnings(&base, &fleet, &selection, clock::now()),
    ]
    .concat();
    for warning in &warnings {
        terminal::note(&warning.to_string());
    }
    match format {
        Format::Json => print_json(&json::selection(&selection)),
        _ => crate::app::print_blocks(&report::selection::list(&selection), format),
    }?;
    // Freeing a large fleet piece by piece takes longer than the comparison, and the process is about to end.
    std::mem::forget((base, fleet, project));
    Ok(Exit::Success)
}
