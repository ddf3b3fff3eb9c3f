//! `fleetrun action`: a whole run in one job, or one step of a generated workflow.

mod comments;
mod matrix;
mod outlook;
mod output;
mod pull_request;
mod reuse;
mod rollout;
mod step;

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, bail, ensure};

use self::step::Step;
use super::{
    Exit, block_on,
    commands::{self, forget},
    ledger_location::LedgerLocation,
    project::ProjectLocation,
};
use crate::{
    formats::step_input::{StepInput, StepName},
    rollout::{
        history::Actor,
        ledger::{CommandKind, TypedCommand},
        request::RunRequest,
    },
    system::{
        github::{event::WorkflowEvent, runner::Runner},
        secrets,
    },
};

pub fn run(given: &ProjectLocation, env: &BTreeMap<String, String>) -> Result<Exit> {
    let runner = Runner(env);
    secrets::learn(|scrubber| {
        for secret in runner.secret_inputs() {
            scrubber.add(secret);
        }
    });
    let start = match runner.get("GITHUB_WORKSPACE") {
        Some(workspace) if given.directory == Path::new(".") => Path::new(workspace),
        _ => given.directory.as_path(),
    };
    let config = given
        .config
        .clone()
        .or(runner.input("config").map(Into::into));
    let location = ProjectLocation {
        directory: start.join(runner.input("directory").unwrap_or(".")),
        config,
    };
    let event = runner.event()?;
    let input = StepInput::read(runner.input("step"))?;
    let step = match &event {
        WorkflowEvent::Plan(event) => Step::for_plan(&runner, &input, &location, event),
        _ => Step::new(&runner, &input, &location),
    };
    block_on(async {
        use StepName::{Drift, Gate, Next, Plan, Prepare, Report, Select, WakeUp, Wave};
        match (event, input.name) {
            (WorkflowEvent::Plan(event), Some(Select)) => matrix::select(&step?, &event).await,
            (WorkflowEvent::Plan(event), Some(Plan)) => matrix::plan(&step?, &event).await,
            (WorkflowEvent::Plan(event), Some(Report) | None) => {
                pull_request::report(&runner, step, &event).await
            }
            (
                WorkflowEvent::Rollout(request),
                Some(Prepare | Drift | Gate | Wave | Next | WakeUp) | None,
            ) => roll_out(&runner, step, request).await,
            (
                WorkflowEvent::Command(command, request),
                Some(Prepare | Gate | Wave | Next) | None,
            ) => {
                let is_first = input.name != Some(Next) && input.state.is_none();
                let step = step.and_then(|step| {
                    if is_first {
                        give(&step, &command, &request)?;
                    }
                    Ok(step)
                });
                roll_out(&runner, step, request).await
            }
            (WorkflowEvent::Forget(_), Some(Next)) => Ok(Exit::Success),
            (WorkflowEvent::Forget(units), Some(Prepare) | None) => {
                let step = step?;
                rollout::ensure_main_branch(
                    &step,
                    &*step.project.config(&*step.project.tree(None)?)?,
                )?;
                let name = runner
                    .get("GITHUB_TRIGGERING_ACTOR")
                    .or(runner.get("GITHUB_ACTOR"))
                    .map(str::to_owned);
                let ledger = LedgerLocation::Origin(step.project.branch()?);
                let actor = Actor {
                    name,
                    run: runner.run_url(),
                    ..Actor::default()
                };
                forget::run(&step.project, &ledger, &units, actor)
            }
            (WorkflowEvent::Comment(comment), None) => comments::run(&step?, &comment).await,
            (_, Some(_)) => {
                bail!(
                    "this step is not for this event\n  fix: run `fleetrun workflows`, or remove the `step` input"
                )
            }
        }
    })
}

/// Any error is shown as a report, even an error in setting up the step.
async fn roll_out(
    runner: &Runner<'_>,
    step: Result<Step<'_>>,
    request: RunRequest,
) -> Result<Exit> {
    let result = match step {
        Ok(step) => rollout::run(&step, request).await,
        Err(error) => Err(error),
    };
    if let Err(error) = result {
        output::show(runner, &mut output::report_of_failure(error))?;
        bail!("the run failed, as the report above says");
    }
    result
}

fn give(step: &Step<'_>, command: &TypedCommand, request: &RunRequest) -> Result<()> {
    // A pause must work even while the config is broken, and does no harm from any branch or at any time.
    if command.kind != CommandKind::Pause {
        ensure!(
            step.runner.run_id().attempt == 1,
            "this run's `{}` was for the rollout as it stood then\n  fix: give the command anew, or start a run with `apply`",
            command.kind.name()
        );
        rollout::ensure_main_branch(step, &*step.project.config(&*step.project.tree(None)?)?)?;
    }
    let location = LedgerLocation::Origin(step.project.branch()?);
    if command.change.is_some() {
        commands::rollout::note_main(&step.project, &location)?;
    }
    let by = request.origin.person.as_deref().unwrap_or("someone");
    commands::rollout::give(&step.project, &location, command, by)?;
    Ok(())
}
