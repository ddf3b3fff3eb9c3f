//! Flags in, exit status out.

use std::{collections::BTreeMap, process::ExitCode, time::Instant};

use anyhow::Result;
use clap::Parser;

use super::{
    Exit, Format,
    checkout::UnitChoice,
    commands::{self, apply::Soaks},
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
    match dispatch(Cli::parse()) {
        Ok(Exit::Success) => ExitCode::SUCCESS,
        Ok(Exit::Failure) => ExitCode::FAILURE,
        Ok(Exit::Passed(status)) => ExitCode::from(status),
        Err(error) => {
            terminal::note(
                &error.downcast_ref::<Refusal>().map_or_else(|| format!("error: {error:#}"), ToString::to_string),
            );
            ExitCode::from(2)
        }
    }
}

fn dispatch(cli: Cli) -> Result<Exit> {
    let location = ProjectLocation { directory: cli.directory, config: cli.config };
    let format = cli.format.unwrap_or_default();
    let text =
        |(name, value): (std::ffi::OsString, std::ffi::OsString)| name.into_string().ok().zip(value.into_string().ok());
    let env: BTreeMap<String, String> = std::env::vars_os().filter_map(text).collect();
    secrets::learn(|scrubber| scrubber.add_env(&env));
    log::start(cli.verbose, &env)?;
    let template_env =
        |variables: VariableFlags| TemplateEnv::new(&env, env.clone().into_iter().chain(variables.given));
    let options = |running: Running| {
        let Running { only, jobs, timeout, variables } = running;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        (
            only,
            RunOptions { env: env.clone(), template_env: template_env(variables), jobs, deadline, actions_cache: None },
        )
    };
    let choose = |units: UnitFlags| {
        let project = Project::open(&location)?;
        let base = units.base.map(|base| project.merge_base(&base, None)).transpose()?;
        let (only, options) = options(units.running);
        let resources = Resources { targets: units.targets, replacements: units.replacements };
        anyhow::Ok((project, UnitChoice { base, all: units.all, only, resources }, options))
    };
    let for_one_unit = |variables| options(Running { only: Vec::new(), jobs: None, timeout: None, variables }).1;
    let without_flags = || for_one_unit(VariableFlags { given: Vec::new() });
    let with_ledger = |insists: bool| {
        let project = Project::open(&location)?;
        let ledger = LedgerLocation::choose(&project, insists)?;
        anyhow::Ok((project, ledger))
    };
    let person = |project: &Project| project.repository.user().or(env.get("USER").cloned()).unwrap_or("someone".into());
    let actor = |project: &Project, reason: Option<String>| {
        let reason = reason.as_deref().map(commands::rollout::reason).transpose()?;
        anyhow::Ok(Actor { name: Some(person(project)), reason, ..Actor::default() })
    };
    match cli.command {
        CliCommand::Render { id, explain, variables } => {
            commands::render::run(&Project::open(&location)?, &id, explain, &for_one_unit(variables), format)
        }
        CliCommand::Affected { base, head } => {
            commands::affected::run(Project::open(&location)?, &base, head.as_deref(), format)
        }
        CliCommand::Check { base, variables } => {
            commands::check::run(&Project::open(&location)?, base.as_deref(), &template_env(variables), format)
        }
        CliCommand::Plan(units) => {
            let (project, choice, options) = choose(units)?;
            app::block_on(commands::plan::run(&project, &choice, &options, format))
        }
        CliCommand::Apply { units, yes, allow_destroy, no_wait, remote, reason, take_over } => {
            let (project, choice, options) = choose(units)?;
            let flags = commands::apply::Flags {
                choice,
                approval: if yes { Approval::InAdvance } else { Approval::AtTerminal },
                consent: Consent::of_flag(allow_destroy),
                soaks: if no_wait { Soaks::Leave } else { Soaks::WaitOut },
                takes_over: take_over,
            };
            let actor = actor(&project, reason)?;
            let ledger = LedgerLocation::choose(&project, remote)?;
            if ledger.branch().is_some() {
                app::block_on(commands::apply_remote::run(&project, &ledger, &flags, options, actor, format))
            } else {
                app::block_on(commands::apply::run(&project, &ledger, &flags, &options, actor, format))
            }
        }
        CliCommand::Exec { unit, only, ledger, reason, variables, arguments } => {
            let command = ToolCommand::new(arguments)?;
            let (project, ledger) = with_ledger(ledger.remote)?;
            let units = unit.map_or(commands::exec::ExecUnits::Matching(only), commands::exec::ExecUnits::One);
            let actor = actor(&project, reason)?;
            app::block_on(commands::exec::run(&project, &units, &command, &ledger, actor, &for_one_unit(variables)))
        }
        CliCommand::Why { unit, ledger } => {
            let (project, ledger) = with_ledger(ledger.remote)?;
            commands::why::run(&project, &unit, &ledger, &without_flags(), format)
        }
        CliCommand::Log { unit, output, ledger } => {
            let (project, ledger) = with_ledger(ledger.remote)?;
            commands::log::run(&project, &ledger, &commands::log::LogRequest { unit, wants_output: output }, format)
        }
        CliCommand::Rollout { command, remote } => {
            let (project, ledger) = with_ledger(remote)?;
            match command {
                None => commands::rollout::show(&project, &ledger, format),
                Some(command) => commands::rollout::give_by_hand(&project, &ledger, &command.into(), &person(&project)),
            }
        }
        CliCommand::Init { example, action, verify: false } => {
            commands::init::run(&location, example.as_deref(), action.as_deref())
        }
        CliCommand::Init { action, .. } => {
            let project = Project::open(&location)?;
            if !project.home_folder().join(FILE_NAME).exists() && location.config.is_none() {
                commands::init::run(&location, None, action.as_deref())?;
            }
            app::block_on(commands::init::verify(&project, &without_flags(), format))
        }
        CliCommand::Status { ledger, columns } => {
            let (project, ledger) = with_ledger(ledger.remote)?;
            commands::status::run(&project, &ledger, &columns, &without_flags(), format)
        }
        CliCommand::Drift { ledger, running } => {
            let (project, ledger) = with_ledger(ledger.remote)?;
            let (only, options) = options(running);
            app::block_on(commands::drift::run(&project, &ledger, &only, &options, format))
        }
        CliCommand::Forget { units, ledger } => {
            let (project, ledger) = with_ledger(ledger.remote)?;
            commands::forget::run(&project, &ledger, &units, actor(&project, None)?)
        }
        CliCommand::Recover { unit, file, ledger, variables } => {
            let (project, ledger) = with_ledger(ledger.remote)?;
            let file = location.directory.join(file);
            let actor = actor(&project, None)?;
            app::block_on(commands::recover::run(&project, &unit, &file, &ledger, &for_one_unit(variables), actor))
        }
        CliCommand::Graph => commands::graph::run(&Project::open(&location)?, format),
        CliCommand::Completions { shell } => {
            terminal::print_verbatim(&completions::script(shell)).map(|()| Exit::Success)
        }
        CliCommand::CompleteIds { line } => completions::print_ids(&line),
        CliCommand::Summarize { files, hide, hide_values } => {
            let usual = if console::Term::stdout().is_term() { Format::Text } else { Format::Markdown };
            commands::summarize::run(
                &location,
                &commands::summarize::SummarizeRequest { files, hide, hide_values },
                cli.format.unwrap_or(usual),
            )
        }
        CliCommand::Schema => terminal::print_json(&schema::json_schema()).map(|()| Exit::Success),
        CliCommand::Workflows { check } => commands::workflows::run(&Project::open(&location)?, check),
        CliCommand::Doctor { repo } => {
            app::block_on(commands::doctor::run(&Project::open(&location)?, repo, &env, format))
        }
        CliCommand::Action => app::action::run(&location, &env),
    }
}
