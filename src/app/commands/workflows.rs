//! `fleetrun workflows`.

use std::fs;

use anyhow::{Context, Result};

use crate::{
    app::{
        Exit,
        project::{Project, refuse_errors},
    },
    repo::check,
    report::workflows::{self, WorkflowKind, WrittenWorkflow},
    system::terminal,
};

pub fn run(project: &Project, only_check: bool) -> Result<Exit> {
    let fleet = project.fleet(None)?;
    let config_file = project.config_file();
    refuse_errors(check::before_selecting(&fleet))?;
    let mut exit = Exit::Success;
    for kind in WorkflowKind::ALL {
        let workflow = workflows::generate(&fleet, config_file.as_deref(), kind)?;
        let path = &workflow.path;
        let message = if WrittenWorkflow::read(&fleet, kind).means(&workflow) {
            if workflow.text.is_none() {
                continue;
            }
            format!("{path} is current.")
        } else if only_check && workflows::is_declined(&fleet, kind) {
            format!("{path} is absent, so merges are not applied.")
        } else if only_check {
            match workflows::staleness(&fleet, config_file.as_deref(), kind)? {
                None => format!("{path} is current."),
                Some(problem) => {
                    exit = Exit::Failure;
                    problem.to_string()
                }
            }
        } else if let Some(text) = &workflow.text {
            project.write(path, text)?;
            match kind {
                WorkflowKind::WakeUp => format!(
                    "Wrote {path}. It runs only while a change waits for a bake, a soak, a window or a thaw."
                ),
                _ => format!("Wrote {path}."),
            }
        } else {
            let file = project.repository.top().join(path.as_str());
            fs::remove_file(file).with_context(|| format!("cannot remove {path}"))?;
            format!("Removed {path}.")
        };
        terminal::print(&message)?;
    }
    Ok(exit)
}
