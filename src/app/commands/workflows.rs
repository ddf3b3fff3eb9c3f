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
    let (fleet, config_file) = (project.fleet(None)?, project.config_file());
    refuse_errors(check::before_selecting(&fleet))?;
    let mut exit = Exit::Success;
    for kind in WorkflowKind::ALL {
        let (workflow, written) =
            (workflows::generate(&fleet, config_file.as_deref(), kind)?, WrittenWorkflow::read(&fleet, kind));
        let path = &workflow.path;
        terminal::print(&match (written.means(&workflow), &workflow.text) {
            (true, None) => continue,
            (true, Some(_)) => format!("{path} is current."),
            (false, _) if only_check && workflows::is_declined(&fleet, kind) => {
                format!("{path} is absent, so merges are not applied.")
            }
            (false, _) if only_check => match workflows::staleness(&fleet, config_file.as_deref(), kind)? {
                None => format!("{path} is current."),
                Some(problem) => {
                    exit = Exit::Failure;
                    problem.to_string()
                }
            },
            (false, Some(text)) => project.write(path, text).map(|()| format!("Wrote {path}."))?,
            (false, None) => {
                let removed = fs::remove_file(project.repository.top().join(path.as_str()));
                removed.map(|()| format!("Removed {path}.")).with_context(|| format!("cannot remove {path}"))?
            }
        })?;
    }
    Ok(exit)
}
