//! The commands and their flags. The comments here are the help texts.

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};
use jiff::civil::Time;

use super::Format;
use crate::{
    model::time::{Moment, parse_duration, parse_moment},
    rollout::ledger::{CommandKind, TypedCommand},
};

/// Plan and apply Terraform, OpenTofu or Terragrunt across a fleet of clusters.
#[derive(Parser)]
#[command(
    version,
    max_term_width = 100,
    after_help = "Examples:
  fleetrun init                   write a config and the workflows for this repository
  fleetrun affected --base main   list the units that this branch changes, and why
  fleetrun plan --base main       plan them
  fleetrun apply                  apply what differs from the ledger, wave by wave
  fleetrun rollout                show where each wave stands, and what it waits for
  fleetrun exec UNIT -- output    run the tool itself, as fleetrun would for that unit

Exit status: 0 done; 1 a unit failed or is held, or a check found a problem; 2 bad usage or config."
)]
pub struct Cli {
    /// Run as if started in DIR
    #[arg(
        short = 'C',
        global = true,
        value_name = "DIR",
        default_value = ".",
        hide_default_value = true
    )]
    pub directory: PathBuf,
    /// Use FILE in place of fleetrun.yaml, for both sides of a comparison
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// How to print the result [default: text; for summarize, markdown unless at a terminal]
    #[arg(long, global = true)]
    pub format: Option<Format>,
    /// Log decisions, commands, HTTP calls and the tool's output on standard error; twice for more
    #[arg(long, short, global = true, action = clap::ArgAction::Count)]
    pub verbose: u8,
    #[command(subcommand)]
    pub command: CliCommand,
}

#[derive(Subcommand)]
pub enum CliCommand {
    /// Write a fleetrun.yaml and the workflows, and say what is left to set up
    #[command(
        after_help = "Examples:\n  fleetrun init\n  fleetrun init --verify\n  fleetrun init --example demo"
    )]
    Init {
        /// Start a new repository from demo, aks-fleet, terragrunt-envs, flat-module or one-state
        #[arg(long, value_name = "NAME")]
        example: Option<String>,
        /// The action that the workflows use
        #[arg(long, value_name = "OWNER/REPO@COMMIT")]
        action: Option<String>,
        /// Then plan every unit. If each plan is empty, write the workflow that applies
        #[arg(long, conflicts_with = "example")]
        verify: bool,
    },
    /// Print a cluster's merged config, or a unit's variables, backend and workspace, as JSON
    #[command(
        after_help = "Examples:\n  fleetrun render prod/eastus/aks-01 --explain\n  fleetrun render prod/eastus/aks-01:cluster"
    )]
    Render {
        /// The id of a cluster, such as prod/eastus/aks-01, or of a unit
        id: String,
        /// Show which file gave each value of a cluster
        #[arg(long)]
        explain: bool,
        #[command(flatten)]
        variables: VariableFlags,
    },
    /// List the units that changed since the merge base, and why
    #[command(after_help = "Examples:\n  fleetrun affected --base main --format json")]
    Affected {
        /// The branch or commit to compare with
        #[arg(long, value_name = "REV")]
        base: String,
        /// The commit to look at [default: the working tree]
        #[arg(long, value_name = "REV")]
        head: Option<String>,
    },
    /// Report every config problem at once, without running any tool
    #[command(after_help = "Examples:\n  fleetrun check --base main")]
    Check {
        /// Also check that nothing immutable changed since the merge base with REV
        #[arg(long, value_name = "REV")]
        base: Option<String>,
        #[command(flatten)]
        variables: VariableFlags,
    },
    /// Plan the units that differ from the ledger
    #[command(
        after_help = "Examples:\n  fleetrun plan --base main\n  fleetrun plan --only 'prod/*' --jobs 8"
    )]
    Plan(UnitFlags),
    /// Plan and apply the units that differ from the ledger, wave by wave
    #[command(
        after_help = "Examples:\n  fleetrun apply\n  fleetrun apply --yes --only prod/eastus/aks-01"
    )]
    Apply {
        #[command(flatten)]
        units: UnitFlags,
        /// Do not ask before applying
        #[arg(long, short)]
        yes: bool,
        /// Consent to destroying removed units, and to deleting or replacing the types that `protect` lists
        #[arg(long)]
        allow_destroy: bool,
        /// Stop at a soak, as at a bake, and leave the next batch to a later apply
        #[arg(long)]
        no_wait: bool,
        /// Insist on the ledger on origin's branch, and create it if origin has none
        #[arg(long, requires = "reason", conflicts_with = "base")]
        remote: bool,
        /// Why, for `fleetrun log`. It is required if the ledger is on origin, as this passes over reviews and approvals
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// Take the waves that another run has, if you know that it is not applying
        #[arg(long, requires = "reason")]
        take_over: bool,
    },
    /// Run a command of the tool with a unit's backend, workspace, variables and credentials
    #[command(
        after_help = "Examples:\n  fleetrun exec prod/eastus/aks-01:cluster -- state list\n  fleetrun exec live/net -- import aws_vpc.main vpc-0a1b\n  fleetrun exec --only 'prod/*:cluster' -- output -raw host\n\nIt exits as the tool does. If the state changes, the unit is due."
    )]
    Exec {
        /// The unit's id
        #[arg(required_unless_present = "only")]
        unit: Option<String>,
        /// Run it for each unit whose id or cluster matches GLOB, one after the other; may be repeated
        #[arg(long, value_name = "GLOB", conflicts_with = "unit")]
        only: Vec<String>,
        #[command(flatten)]
        ledger: WhichLedger,
        /// Why, for `fleetrun log`
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        #[command(flatten)]
        variables: VariableFlags,
        /// The tool's command and its arguments. Paths start from the unit's root
        #[arg(last = true, required = true, value_name = "ARGS")]
        arguments: Vec<String>,
    },
    /// Say why a unit is due or waits, what it reads and needs, and what needs it
    #[command(after_help = "Examples:\n  fleetrun why prod/eastus/aks-01:cluster")]
    Why {
        /// The unit's id
        unit: String,
        #[command(flatten)]
        ledger: WhichLedger,
    },
    /// List every apply and every decision, with who made it, oldest first
    #[command(
        after_help = "Examples:\n  fleetrun log 'prod/*' --since 2027-01-01 --until 2027-03-31\n  fleetrun log prod/eastus/aks-01:cluster --output"
    )]
    Log {
        /// A unit, a cluster or a glob [default: every unit]
        unit: Option<String>,
        /// Only from this day or time on, in UTC
        #[arg(long, value_name = "DATE", value_parser = |text: &str| parse_moment(text, Time::MIN))]
        since: Option<Moment>,
        /// Only up to and including this day or time
        #[arg(long, value_name = "DATE", value_parser = |text: &str| parse_moment(text, Time::MAX))]
        until: Option<Moment>,
        /// Print what the unit's tool printed in its last run, without secrets
        #[arg(long, requires = "unit")]
        output: bool,
        #[command(flatten)]
        ledger: WhichLedger,
    },
    /// Show where each wave and each change stands; or pause, resume, promote or abort
    #[command(
        after_help = "Examples:\n  fleetrun rollout\n  fleetrun rollout pause prod --reason 'error rate is up'\n  fleetrun rollout promote prod --change '#415' --reason 'urgent fix'\n  fleetrun rollout abort '#412' --reason 'ingress errors'"
    )]
    Rollout {
        #[command(subcommand)]
        command: Option<RolloutCommand>,
        /// Insist on the ledger on origin's branch, even if origin has none yet
        #[arg(long, global = true)]
        remote: bool,
    },
    /// List every unit, and whether it is current, behind, failed or held
    #[command(
        after_help = "Examples:\n  fleetrun status --column kubernetes.version\n  fleetrun status --by kubernetes.version"
    )]
    Status {
        #[command(flatten)]
        ledger: WhichLedger,
        /// Also show this doc path, as it was last applied; may be repeated
        #[arg(long = "column", value_name = "PATH")]
        columns: Vec<String>,
        /// List the clusters by the value that they run at this doc path
        #[arg(long, value_name = "PATH", conflicts_with = "columns")]
        by: Option<String>,
    },
    /// Plan every unit as it was last applied, to find what was changed by hand
    #[command(after_help = "Examples:\n  fleetrun drift --only 'prod/*'")]
    Drift {
        #[command(flatten)]
        ledger: WhichLedger,
        #[command(flatten)]
        running: Running,
    },
    /// Drop units from the ledger, and destroy nothing
    #[command(after_help = "Examples:\n  fleetrun forget prod/eastus/aks-01")]
    Forget {
        /// Their ids or clusters
        #[arg(required = true, value_name = "GLOB")]
        units: Vec<String>,
        #[command(flatten)]
        ledger: WhichLedger,
    },
    /// Push a state that an apply could not save to the unit's backend
    #[command(after_help = "Examples:\n  fleetrun recover live/net errored.tfstate")]
    Recover {
        /// The unit's id
        unit: String,
        /// The state. One that ends in .age is opened with FLEETRUN_HANDOFF_KEY
        file: PathBuf,
        #[command(flatten)]
        ledger: WhichLedger,
        #[command(flatten)]
        variables: VariableFlags,
    },
    /// Draw the stages and waves as Mermaid
    Graph,
    /// Write the pull request comment for existing `show -json` files
    #[command(after_help = "Examples:\n  fleetrun summarize plans/*.json > comment.md")]
    Summarize {
        /// One unit each, named after the file; `-` is standard input
        #[arg(required = true, value_name = "PLAN.json")]
        files: Vec<PathBuf>,
        /// Never show the values of attributes that match GLOB
        #[arg(long, value_name = "GLOB")]
        hide: Vec<String>,
        /// Show which attributes change, and no values
        #[arg(long)]
        hide_values: bool,
    },
    /// Write the repository's .github/workflows/fleetrun-*.yml
    Workflows {
        /// Write nothing, and fail if they are stale
        #[arg(long)]
        check: bool,
    },
    /// Check the repository's settings on GitHub against the config, and print a command for each fix
    #[command(after_help = "Examples:\n  GH_TOKEN=$(gh auth token) fleetrun doctor")]
    Doctor {
        /// The repository [default: that of origin]
        #[arg(long, value_name = "OWNER/NAME")]
        repo: Option<String>,
    },
    /// Print the JSON Schema of fleetrun.yaml
    Schema,
    /// Print the completions for a shell
    #[command(after_help = "Examples:\n  source <(fleetrun completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// The GitHub Action's entry: reads the event and the INPUT_* variables
    Action,
}

#[derive(Subcommand)]
pub enum RolloutCommand {
    /// Start no more applies. Those that are running finish
    Pause {
        /// The wave to pause [default: every wave]
        wave: Option<String>,
        /// Why, for whoever finds it paused
        #[arg(long, value_name = "TEXT")]
        reason: String,
    },
    /// Let applies start again, or end the abort of a change
    Resume {
        /// The wave to resume [default: every wave]
        wave: Option<String>,
        /// Roll this aborted change out again, from the first wave
        #[arg(long, conflicts_with = "wave")]
        change: Option<String>,
        /// Why, for the ledger
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Let one change, or all that is due in a wave now, skip earlier waves, bakes, soaks and its window
    Promote {
        wave: String,
        /// Ship this change alone, on top of what each unit runs: a commit, or '#412'
        #[arg(long)]
        change: Option<String>,
        /// Promote only the units whose id or cluster matches GLOB; may be repeated
        #[arg(long, value_name = "GLOB")]
        only: Vec<String>,
        /// Why, for the ledger
        #[arg(long, value_name = "TEXT")]
        reason: String,
    },
    /// Stop a change, and take it off the units that have it
    Abort {
        /// A commit, or '#412'
        change: String,
        /// Why, for whoever finds it aborted
        #[arg(long, value_name = "TEXT")]
        reason: String,
    },
}

impl From<RolloutCommand> for TypedCommand {
    fn from(command: RolloutCommand) -> Self {
        match command {
            RolloutCommand::Pause { wave, reason } => Self {
                wave,
                reason: Some(reason),
                ..Self::new(CommandKind::Pause)
            },
            RolloutCommand::Resume {
                wave,
                change,
                reason,
            } => Self {
                wave,
                change,
                reason,
                ..Self::new(CommandKind::Resume)
            },
            RolloutCommand::Promote {
                wave,
                change,
                only,
                reason,
            } => Self {
                kind: CommandKind::Promote,
                change,
                wave: Some(wave),
                only,
                reason: Some(reason),
            },
            RolloutCommand::Abort { change, reason } => Self {
                change: Some(change),
                reason: Some(reason),
                ..Self::new(CommandKind::Abort)
            },
        }
    }
}

#[derive(Args)]
pub struct UnitFlags {
    /// Run what changed since the merge base with REV
    #[arg(long, value_name = "REV", conflicts_with = "all")]
    pub base: Option<String>,
    /// Run every unit
    #[arg(long)]
    pub all: bool,
    /// Only this resource or module, as the tool's -target; the unit stays due; may be repeated
    #[arg(long = "target", value_name = "ADDR")]
    pub targets: Vec<String>,
    /// Replace this resource, as the tool's -replace; may be repeated
    #[arg(long = "replace", value_name = "ADDR", requires = "only")]
    pub replacements: Vec<String>,
    #[command(flatten)]
    pub running: Running,
}

#[derive(Args)]
pub struct WhichLedger {
    /// Insist on the ledger on origin's branch, even if origin has none yet
    #[arg(long)]
    pub remote: bool,
}

#[derive(Args)]
pub struct Running {
    /// Run only the units whose id or cluster matches GLOB; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub only: Vec<String>,
    /// How many units run at once [default: the number of cores, from 4 to 16]
    #[arg(long, short, value_name = "N")]
    pub jobs: Option<NonZeroUsize>,
    /// Interrupt the run after this long, such as 90m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub variables: VariableFlags,
}

#[derive(Args)]
pub struct VariableFlags {
    /// A value for `vars.NAME` in templates [default: the environment variable NAME]
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = parse_variable)]
    pub given: Vec<(String, String)>,
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("write it as NAME=VALUE")
}
