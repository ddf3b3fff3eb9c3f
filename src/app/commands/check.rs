//! `fleetrun check`.

use anyhow::Result;
use itertools::Itertools;

use crate::{
    app::{Exit, Format, print_json, project::Project},
    formats::v1::json,
    model::{
        problem::{Problem, Refusal, fold},
        text::count,
    },
    repo::{
        affected::{self, Base},
        check,
        config::template::TemplateEnv,
        fleet::Fleet,
    },
    report::{
        self,
        document::{Block, words},
        workflows::{self, WorkflowKind},
    },
    system::{clock, secrets, terminal},
};

pub fn run(
    project: &Project,
    base: Option<&str>,
    template_env: &TemplateEnv,
    format: Format,
) -> Result<Exit> {
    let loaded = match base {
        Some(base) => project.base_and_head(&project.merge_base(base, None)?, None),
        None => project.fleet(None).map(|fleet| (Base::Absent, fleet)),
    };
    if format == Format::Json
        && let Err(error) = &loaded
        && let Some(Refusal(problems)) = error.downcast_ref()
    {
        print_json(&json::problems(&secrets::scrubbed(problems.clone())))?;
    }
    let (base, fleet) = loaded?;
    let warnings = affected::warnings(
        &base,
        &fleet,
        &affected::compare(&base, &fleet),
        clock::now(),
    );
    secrets::learn(|scrubber| fleet.add_secrets(template_env, scrubber));
    let problems = secrets::scrubbed(fold(
        [
            check::all(&fleet, base.fleet(), template_env),
            limits_of_workflows(&fleet),
            warnings,
        ]
        .concat(),
    ));
    let checked = format!(
        "{} and {}",
        count(fleet.clusters.len(), "cluster"),
        count(fleet.units.len(), "unit")
    );
    print_problems(&problems, &checked, format)
}

fn limits_of_workflows(fleet: &Fleet) -> Vec<Problem> {
    if fleet.config.github.action.is_none() {
        return Vec::new();
    }
    let errors = WorkflowKind::ALL
        .into_iter()
        .filter_map(|kind| workflows::generate(fleet, None, kind).err());
    let refusal = errors.filter_map(|error| error.downcast().ok()).next();
    refusal
        .map(|Refusal(problems)| problems)
        .unwrap_or_default()
}

pub fn print_problems(problems: &[Problem], checked: &str, format: Format) -> Result<Exit> {
    let errors = problems.iter().filter(|problem| problem.is_error()).count();
    let found = if problems.is_empty() {
        "no problems".to_owned()
    } else {
        format!(
            "{}, {}",
            count(errors, "error"),
            count(problems.len() - errors, "warning")
        )
    };
    let summary = format!("Checked {checked}: {found}.");
    match format {
        Format::Json => print_json(&json::problems(problems)),
        Format::Text => terminal::print(
            &problems
                .iter()
                .map(ToString::to_string)
                .chain([summary])
                .join("\n"),
        ),
        Format::Markdown => terminal::print(&report::to_markdown(&[
            Block::Paragraph(words(summary)),
            report::problems::list(problems),
        ])),
    }?;
    Ok(if errors == 0 {
        Exit::Success
    } else {
        Exit::Failure
    })
}
