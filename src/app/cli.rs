//! Flags in, exit status out.

use std::{collections::BTreeMap, process::ExitCode, time::Instant};

use anyhow::Result;
use clap::Parser;

use super::{
    Exit, Format,
    checkout::UnitChoice,
    commands::{self, apply::Soaks, exec::ExecUnits, summarize::SummarizeRequest},
    completions,
    flags::{Cli, CliCommand, Running, UnitFlags, VariableFlags},
    ledger_location::LedgerLocation,
    project::{Project, ProjectLocation},
};
use crate::{
    app,
    model::problem::Refusal,
    plan::approval::{Approval, Consent},
    repo::config::{FILE_NAME, schema, template::TemplateEnv},
    rollout::{
        history::Actor,
        inputs::{command::ToolCommand, resources::Resources},
    },
    system::{log, secrets, terminal},
    worker::RunOptions,
};

pub fn main() -> ExitCode {
    completions::answer_if_asked();
    match dispatch(Cli::parse()) {
        Ok(Exit::Success) => ExitCode::SUCCESS,
        Ok(Exit::Failure) => ExitCode::FAILURE,
        Ok(Exit::Passed(status)) => ExitCode::from(status),
        Err(error) => {
            match error.downcast_ref::<Refusal>() {
                Some(refusal) => terminal::note(&refusal.to_string()),
                None => terminal::note(&format!("error: {error:#}")),
            }
            ExitCode::from(2)
        }
    }
}

/// The environment variables whose names and values are Unicode.
fn read_env() -> BTreeMap<String, String> {
    std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .collect()
}

fn template_env(env: &BTreeMap<String, String>, variables: VariableFlags) -> TemplateEnv {
    TemplateEnv::new(env, env.clone().into_iter().chain(variables.given))
}

/// For a command that has neither `--jobs` nor `--timeout`.
fn options_with_variables(env: &BTreeMap<String, String>, variables: VariableFlags) -> RunOptions {
    let template_env = template_env(env, variables);
    RunOptions {
        env: env.clone(),
        template_env,
        jobs: None,
        deadline: None,
        actions_cache: None,
    }
}

fn default_options(env: &BTreeMap<String, String>) -> RunOptions {
    options_with_variables(env, VariableFlags { given: Vec::new() })
}

/// Also returns the globs of `--only`.
fn run_options(env: &BTreeMap<String, String>, running: Running) -> (Vec<String>, RunOptions) {
    let Running {
        only,
        jobs,
        timeout,
        variables,
    } = running;
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    (
        only,
        RunOptions {
            jobs,
            deadline,
            ..options_with_variables(env, variables)
        },
    )
}

fn open_with_units(
    location: &ProjectLocation,
    env: &BTreeMap<String, String>,
    units: UnitFlags,
) -> Result<(Project, UnitChoice, RunOptions)> {
    let project = Project::open(location)?;
    let base = units
        .base
        .map(|base| project.merge_base(&base, None))
        .transpose()?;
    let (only, options) = run_options(env, units.running);
    let resources = Resources {
        targets: units.targets,
        replacements: units.replacements,
    };
    Ok((
        project,
        UnitChoice {
            base,
            all: units.all,
            only,
            resources,
        },
        options,
    ))
}

fn open_with_ledger(
    location: &ProjectLocation,
    insists_on_remote: bool,
) -> Result<(Project, LedgerLocation)> {
    let project = Project::open(location)?;
    let ledger = LedgerLocation::choose(&project, insists_on_remote)?;
    Ok((project, ledger))
}

fn user_name(project: &Project, env: &BTreeMap<String, String>) -> String {
    project
        .repository
        .user()
        .or(env.get("USER").cloned())
        .unwrap_or("someone".into())
}

fn actor(
    project: &Project,
    env: &BTreeMap<String, String>,
    reason: Option<String>,
) -> Result<Actor> {
    let reason = reason
        .as_deref()
        .map(commands::rollout::reason)
        .transpose()?;
    Ok(Actor {
        name: Some(user_name(project, env)),
        reason,
        ..Actor::default()
    })
}

fn dispatch(cli: Cli) -> Result<Exit> {
    let location = ProjectLocation {
        directory: cli.directory,
        config: cli.config,
    };
    let format = cli.format.unwrap_or_default();
    let env = read_env();
    secrets::learn(|scrubber| scrubber.add_env(&env));
    log::start(cli.verbose, &env)?;
    match cli.command {
        CliCommand::Render {
            id,
            explain,
            variables,
        } => {
            let project = Project::open(&location)?;
            commands::render::run(
                &project,
                &id,
                explain,
                &options_with_variables(&env, variables),
                format,
            )
        }
        CliCommand::Affected { base, head } => {
            commands::affected::run(Project::open(&location)?, &base, head.as_deref(), format)
        }
        CliCommand::Check { base, variables } => commands::check::run(
            &Project::open(&location)?,
            base.as_deref(),
            &template_env(&env, variables),
            format,
        ),
        CliCommand::Plan(units) => {
            let (project, choice, options) = open_with_units(&location, &env, units)?;
            app::block_on(commands::plan::run(&project, &choice, &options, format))
        }
        CliCommand::Apply {
            units,
            yes,
            allow_destroy,
            no_wait,
            remote,
            reason,
            take_over,
        } => {
            let (project, choice, options) = open_with_units(&location, &env, units)?;
            let flags = commands::apply::Flags {
                choice,
                approval: if yes {
                    Approval::InAdvance
                } else {
                    Approval::AtTerminal
                },
                consent: Consent::of_flag(allow_destroy),
                soaks: if no_wait {
                    Soaks::Leave
                } else {
                    Soaks::WaitOut
                },
                takes_over: take_over,
            };
            let actor = actor(&project, &env, reason)?;
            let ledger = LedgerLocation::choose(&project, remote)?;
            if ledger.branch().is_some() {
                app::block_on(commands::apply_remote::run(
                    &project, &ledger, &flags, options, actor, format,
                ))
            } else {
                app::block_on(commands::apply::run(
                    &project, &ledger, &flags, &options, actor, format,
                ))
            }
        }
        CliCommand::Exec {
            unit,
            only,
            ledger,
            reason,
            variables,
            arguments,
        } => {
            let command = ToolCommand::new(arguments)?;
            let (project, ledger) = open_with_ledger(&location, ledger.remote)?;
            let units = match unit {
                Some(unit) => ExecUnits::One(unit),
                None => ExecUnits::Matching(only),
            };
            let actor = actor(&project, &env, reason)?;
            let options = options_with_variables(&env, variables);
            app::block_on(commands::exec::run(
                &project, &units, &command, &ledger, actor, &options,
            ))
        }
        CliCommand::Why { unit, ledger } => {
            let (project, ledger) = open_with_ledger(&location, ledger.remote)?;
            commands::why::run(&project, &unit, &ledger, &default_options(&env), format)
        }
        CliCommand::Log {
            unit,
            since,
            until,
            output,
            ledger,
        } => {
            let (project, ledger) = open_with_ledger(&location, ledger.remote)?;
            commands::log::run(
                &project,
                &ledger,
                &commands::log::LogRequest {
                    units: unit,
                    since,
                    until,
                    wants_output: output,
                },
                format,
            )
        }
        CliCommand::Rollout { command, remote } => {
            let (project, ledger) = open_with_ledger(&location, remote)?;
            match command {
                None => commands::rollout::show(&project, &ledger, format),
                Some(command) => commands::rollout::give_by_hand(
                    &project,
                    &ledger,
                    &command.into(),
                    &user_name(&project, &env),
                ),
            }
        }
        CliCommand::Init {
            example,
            action,
            verify: false,
        } => commands::init::run(&location, example.as_deref(), action.as_deref()),
        CliCommand::Init { action, .. } => {
            let project = Project::open(&location)?;
            if !project.home_folder().join(FILE_NAME).exists() && location.config.is_none() {
                commands::init::run(&location, None, action.as_deref())?;
            }
            app::block_on(commands::verify::run(
                &project,
                default_options(&env),
                format,
            ))
        }
        CliCommand::Status {
            ledger,
            by: Some(path),
            ..
        } => {
            let (project, ledger) = open_with_ledger(&location, ledger.remote)?;
            commands::status::by(&project, &ledger, &path, &default_options(&env), format)
        }
        CliCommand::Status {
            ledger,
            columns,
            by: None,
        } => {
            let (project, ledger) = open_with_ledger(&location, ledger.remote)?;
            commands::status::run(&project, &ledger, &columns, &default_options(&env), format)
        }
        CliCommand::Drift { ledger, running } => {
            let (project, ledger) = open_with_ledger(&location, ledger.remote)?;
            let (only, options) = run_options(&env, running);
            app::block_on(commands::drift::run(
                &project, &ledger, &only, &options, format,
            ))
        }
        CliCommand::Forget { units, ledger } => {
            let (project, ledger) = open_with_ledger(&location, ledger.remote)?;
            commands::forget::run(&project, &ledger, &units, actor(&project, &env, None)?)
        }
        CliCommand::Recover {
            unit,
            file,
            ledger,
            variables,
        } => {
            let (project, ledger) = open_with_ledger(&location, ledger.remote)?;
            let file = location.directory.join(file);
            let actor = actor(&project, &env, None)?;
            let options = options_with_variables(&env, variables);
            app::block_on(commands::recover::run(
                &project, &unit, &file, &ledger, &options, actor,
            ))
        }
        CliCommand::Graph => commands::graph::run(&Project::open(&location)?, format),
        CliCommand::Completions { shell } => {
            terminal::print_verbatim(&completions::script(shell)?)?;
            Ok(Exit::Success)
        }
        CliCommand::Summarize {
            files,
            hide,
            hide_values,
        } => {
            let usual = if console::Term::stdout().is_term() {
                Format::Text
            } else {
                Format::Markdown
            };
            let request = SummarizeRequest {
                files,
                hide,
                hide_values,
            };
            commands::summarize::run(&location, &request, cli.format.unwrap_or(usual))
        }
        CliCommand::Schema => {
            terminal::print_json(&schema::json_schema())?;
            Ok(Exit::Success)
        }
        CliCommand::Workflows { check } => {
            commands::workflows::run(&Project::open(&location)?, check)
        }
        CliCommand::Doctor { repo } => app::block_on(commands::doctor::run(
            &Project::open(&location)?,
            repo,
            &env,
            format,
        )),
        CliCommand::Action => app::action::run(&location, &env),
    }
}
