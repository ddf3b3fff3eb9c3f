//! `fleetrun init`.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use include_dir::{Dir, DirEntry, include_dir};
use itertools::Itertools;

use super::plan;
use crate::{
    app::{
        Exit, Format,
        checkout::UnitChoice,
        print_blocks, print_report,
        project::{Project, ProjectLocation},
    },
    model::{
        outcome::Status,
        path::RepoPath,
        problem::Problem,
        reason::Reason,
        text::{count, some_of, suggest},
    },
    repo::{
        adopt::{self, Adoption, ProposedSetting, todo},
        check,
        config::FILE_NAME,
    },
    report::{
        self,
        workflows::{self, WorkflowKind},
    },
    system::terminal,
    worker::RunOptions,
};

static EXAMPLES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/examples");

pub fn run(
    location: &ProjectLocation,
    example: Option<&str>,
    action: Option<&str>,
) -> Result<Exit> {
    let project = Project::open(location)?;
    // A release knows where it is published.
    let action = action
        .or(option_env!("FLEETRUN_ACTION"))
        .unwrap_or(todo::NO_ACTION);
    let config_file = project.home.child(FILE_NAME);
    let mut evidence = BTreeMap::new();
    let files = match example {
        Some(name) => copy(&project, name, action)?,
        None if exists(&project, &config_file) => Vec::new(),
        None => {
            let adoption = recognise(&project, action)?;
            evidence = adoption.evidence;
            vec![(config_file.clone(), adoption.config)]
        }
    };
    if let Some((path, _)) = files.iter().find(|(path, _)| exists(&project, path)) {
        bail!("{path} exists, so nothing was written\n  fix: start an example in an empty folder");
    }
    for (path, text) in &files {
        project.write(path, text)?;
    }
    let mut said = vec![match files.as_slice() {
        [] => format!("Kept {config_file}."),
        [(path, _)] => format!("Wrote {path}."),
        _ => format!(
            "Wrote {}; start with README.md.",
            count(files.len(), "file")
        ),
    }];

    if !files.is_empty() && project.tree(None)?.kind(&config_file).is_none() {
        let arguments = ["add", "--force", "--", config_file.as_str()];
        project
            .repository
            .remote
            .git(project.repository.top(), &arguments, &[])?;
        said.push("git ignores it, so it was added with --force.".into());
    }
    let project = Project::open(location)?;
    let fleet = project.fleet(None)?;
    let problems = check::all(&fleet, None, &Default::default());
    let is_sound = !check::before_selecting(&fleet)
        .iter()
        .any(Problem::is_error);
    if is_sound && fleet.config.github.action.is_some() {
        for kind in WorkflowKind::ALL {
            let workflow = workflows::generate(&fleet, project.config_file().as_deref(), kind)?;
            let path = &workflow.path;
            let Some(text) = &workflow.text else { continue };
            if exists(&project, path) {
                said.push(format!("Kept {path}."));
            } else {
                project.write(path, text)?;
                said.push(format!("Wrote {path}."));
            }
        }
    }
    said.push(format!(
        "Found {} and {}.",
        count(fleet.clusters.len(), "cluster"),
        count(fleet.units.len(), "unit")
    ));
    terminal::print(&said.join("\n"))?;
    if !evidence.is_empty() {
        print_blocks(&[report::unit::found(&fleet, &evidence)], Format::Text)?;
    }
    let mut said: Vec<_> = problems.iter().map(ToString::to_string).collect();
    let first = if example.is_some() {
        "Try it with `fleetrun plan`"
    } else {
        "Prove it with `fleetrun init --verify`"
    };
    said.push(format!("\n{first}. To run it on GitHub:\n"));
    let repository = project
        .repository
        .remote
        .name()
        .unwrap_or("OWNER/NAME".into());
    for (step, number) in todo::steps(&fleet, &repository).iter().zip(1..) {
        said.push(format!("{number}. {step}"));
    }
    terminal::print(&said.join("\n"))?;
    Ok(if is_sound {
        Exit::Success
    } else {
        Exit::Failure
    })
}

/// True also for a file that git ignores, and for a link that leads nowhere.
fn exists(project: &Project, path: &RepoPath) -> bool {
    project
        .repository
        .top()
        .join(path.as_str())
        .symlink_metadata()
        .is_ok()
}

fn recognise(project: &Project, action: &str) -> Result<Adoption> {
    let folder = project.home_folder();
    let name = folder
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .replace(|c: char| !c.is_alphanumeric(), "-");
    let setting = ProposedSetting {
        home: &project.home,
        name: &name,
        action,
        branch: &project.repository.default_branch(),
    };
    adopt::adopt(&project.tree(None)?, &setting).map_err(|doubts| {
        let doubts: String = doubts.iter().map(|doubt| format!("\n  {doubt}")).collect();
        anyhow!("there is no terragrunt.hcl here, and no Terraform root{doubts}\n  fix: to start a new repository, run `fleetrun init --example demo`")
    })
}

/// Plans every unit. The config describes the states that exist only if each plan is empty.
pub async fn verify(project: &Project, options: &RunOptions, format: Format) -> Result<Exit> {
    let mut report = plan::report(
        project,
        &UnitChoice {
            all: true,
            ..UnitChoice::default()
        },
        options,
    )
    .await?;
    let mut from_nothing = Vec::new();
    let mut not_empty = Vec::new();
    for outcome in &report.outcomes {
        if outcome
            .plan
            .as_ref()
            .is_some_and(|plan| plan.starts_from_nothing)
        {
            from_nothing.push(outcome.id.clone());
        } else if outcome.status != Status::NoChanges && outcome.cause != Some(Reason::Excluded) {
            not_empty.push(outcome.id.clone());
        }
    }
    let findings = [
        (
            from_nothing,
            "would create everything on an empty state, so the address is probably wrong",
        ),
        (not_empty, "did not plan empty"),
    ];
    let lines = findings
        .iter()
        .filter(|(ids, _)| !ids.is_empty())
        .map(|(ids, what)| format!("{} {what}: {}", count(ids.len(), "unit"), some_of(ids, 20)))
        .join("\n");
    report.failure = if lines.is_empty() {
        None
    } else {
        Some(format!(
            "{lines}\nfix: compare `fleetrun render UNIT` with how you run it today"
        ))
    };
    print_report(report, format)
}

fn on_the_host(action: &str) -> String {
    action.replace("/host@", "@").replace('@', "/host@")
}

/// An example's workflows are written afresh, as they depend on where the project is.
fn copy(project: &Project, name: &str, action: &str) -> Result<Vec<(RepoPath, String)>> {
    let names = || EXAMPLES.dirs().filter_map(|folder| folder.path().to_str());
    ensure!(
        names().any(|known| known == name),
        "there is no example `{name}`\n  fix: {}",
        suggest(name, names())
    );
    let mut open = Vec::from_iter(EXAMPLES.get_entry(name));
    let mut files = Vec::new();
    while let Some(entry) = open.pop() {
        let path = entry.path().strip_prefix(name)?.to_string_lossy();
        if path == ".github" {
            continue;
        }
        match entry {
            DirEntry::Dir(folder) => open.extend(folder.entries()),
            DirEntry::File(file) => {
                let text =
                    String::from_utf8_lossy(file.contents()).replace(todo::NO_ACTION, action);
                files.push((
                    project.home.child(&path),
                    text.replace(&on_the_host(todo::NO_ACTION), &on_the_host(action)),
                ));
            }
        }
    }
    Ok(files)
}
