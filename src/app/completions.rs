//! Shell completions. Commands and flags are in the script, and for ids the script asks fleetrun.

use anyhow::Result;
use clap::{Arg, CommandFactory};
use clap_complete::Shell;
use itertools::Itertools;

use super::{
    Exit,
    flags::Cli,
    project::{Project, ProjectLocation},
};
use crate::system::terminal;

/// The arguments that take a unit or a cluster.
const TAKE_AN_ID: [&str; 4] = ["id", "unit", "units", "only"];

pub fn script(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "fleetrun", &mut script);
    let ids = match shell {
        Shell::Bash => include_str!("completions/ids.bash"),
        Shell::Zsh => include_str!("completions/ids.zsh"),
        Shell::Fish => include_str!("completions/ids.fish"),
        _ => "",
    };
    format!("{}\n{ids}", String::from_utf8_lossy(&script))
}

/// `line` is what has been typed, up to the cursor. This fails if no id belongs there.
pub fn print_ids(line: &str) -> Result<Exit> {
    let Some(Typed { location, start }) = read(line) else { return Ok(Exit::Failure) };
    let fleet = Project::open(&location)?.fleet(None)?;
    let ids = fleet.units.keys().map(|id| id.as_str()).chain(fleet.clusters.keys().map(|id| id.as_str()));
    // The shell would put any other character on the command line as it is.
    let is_plain = |id: &str| id.chars().all(|c| c.is_alphanumeric() || "/:._-+@".contains(c));
    let ids = ids.filter(|id| id.starts_with(&start) && is_plain(id)).sorted().dedup().join("\n");
    if ids.is_empty() { Ok(()) } else { terminal::print_verbatim(&ids) }.map(|()| Exit::Success)
}

struct Typed {
    location: ProjectLocation,
    /// Of the id.
    start: String,
}

fn read(line: &str) -> Option<Typed> {
    // The mark keeps an empty last word, and closes a quote that is still open.
    let mut words = ["", "'", "\""].iter().find_map(|quote| shlex::split(&format!("{line}\0{quote}")))?;
    let start = words.pop()?.trim_end_matches('\0').to_owned();
    let mut root = Cli::command();
    root.build();
    let (mut command, mut open, mut positionals) = (&root, None::<&Arg>, 0);
    let mut location = ProjectLocation { directory: ".".into(), config: None };
    for word in words.iter().skip(1) {
        let is_it = |flag: &&Arg| {
            flag.get_long().is_some_and(|name| *word == format!("--{name}"))
                || flag.get_short().is_some_and(|letter| *word == format!("-{letter}"))
        };
        match open.take().map(|flag| flag.get_id().as_str()) {
            Some("directory") => location.directory = word.into(),
            Some("config") => location.config = Some(word.into()),
            Some(_) => {}
            None if word == "--" => return None,
            None if word.starts_with('-') => {
                open = command.get_arguments().find(is_it).filter(|own| own.get_action().takes_values())
            }
            None => match command.find_subcommand(word) {
                Some(inner) => command = inner,
                None => positionals += 1,
            },
        }
    }
    let is_next = |(position, own): &(usize, &Arg)| *position == positionals || own.get_id() == "units";
    let argument = open.or_else(|| command.get_positionals().enumerate().find(is_next).map(|(_, own)| own))?;
    (TAKE_AN_ID.contains(&argument.get_id().as_str()) && !start.starts_with('-')).then_some(Typed { location, start })
}
