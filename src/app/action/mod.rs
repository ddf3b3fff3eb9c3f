//! `fleetrun action`: a whole run in one job, or one step of a generated workflow.

mod comments;
mod matrix;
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
    secrets::learn(|scrubber| runner.secret_inputs().for_each(|secret| scrubber.add(secret)));
    let workspace = runner.get("GITHUB_WORKSPACE").filter(|_| given.directory == Path::new("."));
    let start = workspace.map_or(given.directory.as_path(), Path::new);
    let config = given.config.clone().or(runner.input("config").map(Into::into));
    let location = ProjectLocation { directory: start.join(runner.input("directory").unwrap_or(".")), config };
    let event = runner.event()?;
    let input = StepInput::read(runner.input("step"))?;
    let step = match &event {
        WorkflowEvent::Plan(event) => Step::for_plan(&runner, &input, &location, event),
        _ => Step::new(&runner, &input, &location),
    };
    let roll_out = async |step: Result<Step<'_>>, request| {
        let made = async { rollout::run(&step?, request).await }.await;
        made.or_else(|error| {
            output::show(&runner, &mut output::report_of_failure(error))?;
            bail!("the run failed, as the report above says")
        })
    };
    block_on(async {
        use StepName::{Drift, Gate, Next, Plan, Prepare, Report, Select, Wave};
        match (event, input.name) {
            (WorkflowEvent::Plan(event), Some(Select)) => matrix::select(&step?, &event).await,
            (WorkflowEvent::Plan(event), Some(Plan)) => matrix::plan(&step?, &event).await,
            (WorkflowEvent::Plan(event), Some(Report) | None) => pull_request::report(&runner, step, &event).await,
            (WorkflowEvent::Rollout(request), Some(Prepare | Drift | Gate | Wave | Next) | None) => {
                roll_out(step, request).await
            }
            (WorkflowEvent::Command(command, request), Some(Prepare | Gate | Wave | Next) | None) => {
                let is_first = input.name != Some(Next) && input.state.is_none();
                let given = |step| if is_first { give(&step, &command, &request).map(|()| step) } else { Ok(step) };
                roll_out(step.and_then(given), request).await
            }
            (WorkflowEvent::Forget(_), Some(Next)) => Ok(Exit::Success),
            (WorkflowEvent::Forget(units), Some(Prepare) | None) => {
                let step = step?;
                rollout::ensure_main_branch(&step, &*step.project.config(&*step.project.tree(None)?)?)?;
                let name = runner.get("GITHUB_TRIGGERING_ACTOR").or(runner.get("GITHUB_ACTOR")).map(str::to_owned);
                forget::run(
                    &step.project,
                    &LedgerLocation::Origin(step.project.branch()?),
                    &units,
                    Actor { name, run: runner.run_url(), ..Actor::default() },
                )
            }
            (WorkflowEvent::Comment(comment), None) => comments::run(&step?, &comment).await,
            (_, Some(_)) => {
                bail!("this step is not for this event\n  fix: run `fleetrun workflows`, or remove the `step` input")
            }
        }
    })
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
    commands::rollout::give(&step.project, &location, command, request.origin.person.as_deref().unwrap_or("someone"))
        .map(drop)
}
