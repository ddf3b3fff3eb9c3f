//! `fleetrun workflows`.

use std::fs;

use anyhow::{Context, Result};

use crate::{
    app::{
        Exit,
        project::{Project, refuse_errors},
    },
    repo::check,
    report::{workflows, workflows::Kind},
    system::terminal,
};

pub fn run(project: &Project, only_check: bool) -> Result<Exit> {
    let (fleet, tree) = (project.fleet(None)?, project.tree(None)?);
    refuse_errors(check::before_selecting(&fleet))?;
    let mut exit = Exit::Success;
    for kind in Kind::ALL {
        let workflow = workflows::generate(&fleet, project.config_file().as_deref(), kind)?;
        let path = &workflow.path;
        terminal::print(&match (workflow.staleness(&tree), &workflow.text) {
            (None, None) => continue,
            (None, Some(_)) => format!("{path} is current."),
            (Some(_), _) if only_check && workflow.is_declined(&tree) => {
                format!("{path} is absent, so merges are not applied.")
            }
            (Some(problem), _) if only_check => {
                exit = Exit::Failure;
                problem.to_string()
            }
            (Some(_), Some(text)) => project.write(path, text).map(|()| format!("Wrote {path}."))?,
            (Some(_), None) => {
                let removed = fs::remove_file(project.repository.top().join(path.as_str()));
                removed.map(|()| format!("Removed {path}.")).with_context(|| format!("cannot remove {path}"))?
            }
        })?;
    }
    Ok(exit)
}
