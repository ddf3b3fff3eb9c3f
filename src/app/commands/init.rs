//! `fleetrun init`.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use include_dir::{Dir, DirEntry, include_dir};
use itertools::Itertools;

use crate::{
    app::{
        Exit, Format, print_blocks,
        project::{Project, ProjectLocation},
        questions,
    },
    model::{
        path::RepoPath,
        problem::Problem,
        text::{count, suggest},
    },
    repo::{
        adopt::{self, Adoption, Answers, ProposedSetting, todo},
        check,
        config::FILE_NAME,
        fleet::Fleet,
    },
    report::{
        self,
        workflows::{self, WorkflowKind},
    },
    system::terminal,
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
    if is_sound {
        let mut kinds = WorkflowKind::ALL.to_vec();
        kinds.retain(|kind| example.is_some() || !WorkflowKind::FOR_APPLYING.contains(kind));
        said.extend(write_workflows(&project, &fleet, &kinds)?);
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
    if !is_sound {
        said.push("\nMend the errors, and run `fleetrun init` again.".into());
        terminal::print(&said.join("\n"))?;
        return Ok(Exit::Failure);
    }
    let first = if example.is_some() {
        "Try it with `fleetrun plan`"
    } else {
        "Prove it with `fleetrun init --verify`, which then writes the workflow that applies"
    };
    said.push(format!("\n{first}. To run it on GitHub:\n"));
    let repository = project
        .repository
        .remote
        .name()
        .unwrap_or("OWNER/NAME".into());
    for (step, number) in todo::steps(
        &fleet,
        &project.repository.remote.github_host(),
        &repository,
    )
    .iter()
    .zip(1..)
    {
        said.push(format!("{number}. {step}"));
    }
    terminal::print(&said.join("\n"))?;
    Ok(Exit::Success)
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
    let tree = project.tree(None)?;
    let adopt = |answers: &Answers| {
        let setting = ProposedSetting {
            home: &project.home,
            action,
            branch: &project.repository.default_branch(),
            answers,
        };
        adopt::adopt(&tree, &setting).map_err(|doubts| {
            let doubts: String = doubts.iter().map(|doubt| format!("\n  {doubt}")).collect();
            anyhow!("there is no terragrunt.hcl here, and no Terraform root{doubts}\n  fix: to start a new repository, run `fleetrun init --example demo`")
        })
    };
    let mut answers = Answers::default();
    let mut adoption = adopt(&answers)?;
    if !questions::can_be_asked() {
        return Ok(adoption);
    }
    if !adoption.unsure.is_empty() {
        let choices = adoption
            .unsure
            .iter()
            .map(|(id, files)| (id, files.as_str(), true))
            .collect_vec();
        answers.deployed = Some(questions::choose("Which of these are deployed?", &choices)?);
        adoption = adopt(&answers)?;
    }
    if !adoption.production.is_empty() {
        let choices = adoption
            .production
            .iter()
            .map(|(id, is_named_so)| (id, "", *is_named_so))
            .collect_vec();
        answers.production = Some(questions::choose("Which units are production?", &choices)?);
        adoption = adopt(&answers)?;
    }
    Ok(adoption)
}

/// Leaves those alone that exist. Returns a line about each.
pub fn write_workflows(
    project: &Project,
    fleet: &Fleet,
    kinds: &[WorkflowKind],
) -> Result<Vec<String>> {
    let mut said = Vec::new();
    for kind in kinds
        .iter()
        .filter(|_| fleet.config.github.action.is_some())
    {
        let workflow = workflows::generate(fleet, project.config_file().as_deref(), *kind)?;
        let path = &workflow.path;
        let Some(text) = &workflow.text else { continue };
        if exists(project, path) {
            said.push(format!("Kept {path}."));
        } else {
            project.write(path, text)?;
            said.push(format!("Wrote {path}."));
        }
    }
    Ok(said)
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
