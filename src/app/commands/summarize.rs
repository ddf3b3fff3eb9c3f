//! `fleetrun summarize`.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use rayon::prelude::*;

use crate::{
    app::{
        Exit, Format, print_report,
        project::{Project, ProjectLocation},
    },
    model::{
        id::UnitId,
        outcome::{Diagnostic, Outcome, Status},
        plan::Hiding,
        problem::Refusal,
        secret::Scrubber,
    },
    plan,
    repo::{config::pattern, tree},
    report::{Report, names},
    system::{secrets, tool::messages},
};

pub struct SummarizeRequest {
    pub files: Vec<PathBuf>,
    pub hide: Vec<String>,
    pub hide_values: bool,
}

pub fn run(location: &ProjectLocation, request: &SummarizeRequest, format: Format) -> Result<Exit> {
    let mut hiding = configured_hiding(location)?;
    hiding.all |= request.hide_values;
    for text in &request.hide {
        hiding
            .attributes
            .push(pattern::wildcard(text).map_err(|cause| anyhow!("--hide {text}: {cause}"))?);
    }
    let files = request.files.iter().unique().collect_vec();
    let ids = ids(&files);
    let names = names::guess(&ids.iter().map(String::as_str).collect_vec());
    let read = |((file, id), names): ((&&PathBuf, &String), _)| {
        let outcome = read(
            &location.directory.join(file),
            file,
            UnitId::new(id.as_str()),
            &hiding,
        )?;
        Ok(Outcome { names, ..outcome })
    };
    let mut outcomes = files
        .par_iter()
        .zip(&ids)
        .zip(names)
        .map(read)
        .collect::<Result<Vec<_>>>()?;
    outcomes.sort_by(|a, b| a.id.cmp(&b.id));
    print_report(
        Report {
            outcomes,
            ..Report::default()
        },
        format,
    )
}

/// Inside a project, the config's `report` settings hold for `summarize` too.
fn configured_hiding(location: &ProjectLocation) -> Result<Hiding> {
    if location.config.is_none() && !location.is_in_a_project()? {
        return Ok(Hiding::default());
    }
    let project = Project::open(location)?;
    Ok(project.config(&*project.tree(None)?)?.hiding.clone())
}

/// Each file's name without `.json`, or its path where names alone would clash.
fn ids(files: &[&PathBuf]) -> Vec<String> {
    let bare = |text: std::borrow::Cow<'_, str>| {
        if text == "-" {
            return "plan".to_owned();
        }
        text.strip_suffix(".json")
            .unwrap_or(&text)
            .trim_start_matches("./")
            .to_owned()
    };
    let stems = files
        .iter()
        .map(|file| bare(file.file_name().unwrap_or_default().to_string_lossy()))
        .collect_vec();
    if stems.iter().all_unique() {
        stems
    } else {
        files
            .iter()
            .map(|file| bare(file.to_string_lossy()))
            .collect()
    }
}

fn read(file: &Path, as_given: &Path, id: UnitId, hiding: &Hiding) -> Result<Outcome> {
    let fix = "give the output of `tofu show -json PLAN`";
    let bytes = if as_given == Path::new("-") {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes).map(|_| bytes)
    } else {
        fs::read(file)
    };
    let text = tree::text_of(as_given.display(), bytes.map(Some))
        .map_err(|problem| Refusal::from(problem.place.error(problem.message, fix)))?;
    // A wrapper may print lines around the plan. Looking for the plan costs a second pass, which most files can do without.
    let is_bare = text.starts_with('{') && text.trim_end().ends_with('}');
    let text = if is_bare {
        &text
    } else {
        messages::plan_document(&text).unwrap_or(&text)
    };
    let mut plan_secrets = Scrubber::default();
    let read = plan::json::read(text, hiding, &[], &mut plan_secrets)
        .map_err(|error| anyhow!("{error}\n  fix: {fix}"));
    secrets::learn(|scrubber| scrubber.extend(plan_secrets));
    let (plan, _) = read.with_context(|| format!("cannot read {}", as_given.display()))?;
    let mut errors = Vec::new();
    let status = if plan.errored {
        errors.push(Diagnostic::new(
            "planning failed, so this plan is incomplete and cannot be applied",
            "",
        ));
        Status::Failed
    } else if plan.changes.is_empty() && !plan.incomplete {
        Status::NoChanges
    } else {
        Status::Changes
    };
    Ok(Outcome {
        plan: Some(plan),
        errors,
        ..Outcome::new(id, status)
    })
}
