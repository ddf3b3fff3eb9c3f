//! Stands in for tofu and terraform on Terragrunt's PATH, to spare work that each start of Terragrunt repeats: reading
//! the config and every dependency's outputs, and asking the tool for its version twice.
//!
//! If a wrapper or `terraform_binary` bypasses the relay, Terragrunt is started once more, and does not retry a failed plan.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    io::{self, Write},
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use itertools::Itertools;
use rustix::fs::{Access, access};

use super::{
    empty_plan, messages,
    process::{self, Finished, IfStuck, Interrupt},
};
use crate::{repo::config::Tool, system::terminal};

/// Names the plan file on which the relay runs `show -json` as soon as it is written.
pub const PLAN: &str = "FLEETRUN_RELAY_PLAN";
/// Names the path prefix of the files that cache each tool's `-version` output.
pub const VERSIONS: &str = "FLEETRUN_RELAY_VERSIONS";
/// Set while a local backend stands in for the unit's own, whose settings Terragrunt would still pass to `init`.
pub const NO_BACKEND: &str = "FLEETRUN_RELAY_NO_BACKEND";
/// Set if the JSON of an empty plan is not needed.
pub const SKIPS_SHOW: &str = "FLEETRUN_RELAY_SKIPS_SHOW";
/// Set if `GOGC` was raised for Terragrunt itself. A plan or an apply can hold gigabytes, and must not inherit
/// the raised value.
pub const RAISED_GOGC: &str = "FLEETRUN_RELAY_RAISED_GOGC";
/// The commands that hold little. At Go's default `GOGC` of 100 they spend a fifth of their time collecting garbage.
pub const BRIEF: [&str; 3] = ["init", "output", "show"];
pub const GOGC_WHEN_BRIEF: &str = "400";
/// Names the PATH on which the real tool is looked for, since a unit's `env_vars` may change PATH itself.
const SEARCHED: &str = "FLEETRUN_RELAY_PATH";

const TOOLS: [Tool; 2] = [Tool::Tofu, Tool::Terraform];

/// Where the relay leaves a plan's JSON.
pub fn shown(plan: &Path) -> PathBuf {
    plan.with_extension("json")
}

/// Writes a plan's JSON without the tool, if `stdout` shows the plan to be empty. Returns whether the JSON was written.
pub fn show_if_empty(stdout: &str, plan: &Path) -> bool {
    empty_plan::as_json(stdout, plan).is_some_and(|json| write_whole(&json, &shown(plan)).is_ok())
}

/// Where the relay leaves the plan's `-var` and `-var-file` flags, as JSON.
pub fn variable_flags(plan: &Path) -> PathBuf {
    plan.with_extension("flags")
}

/// Where the relay leaves the path of the folder in which Terragrunt has run the plan.
pub fn working_folder(plan: &Path) -> PathBuf {
    plan.with_extension("folder")
}

/// Notes where the plan ran, and its variables: Terragrunt gives the variables of `extra_arguments` to a plan, and not
/// to its apply.
fn keep_circumstances(arguments: &[OsString]) -> Option<()> {
    let words: Vec<&str> = arguments.iter().filter_map(|word| word.to_str()).collect();
    let plan = words
        .iter()
        .rev()
        .find_map(|word| word.strip_prefix("-out="))?;
    fs::write(
        working_folder(Path::new(plan)),
        env::current_dir().ok()?.to_str()?,
    )
    .ok()?;
    let is_kept = |(before, word): &(&str, &str)| {
        ["-var", "-var-file"]
            .iter()
            .any(|flag| before == flag || word.split('=').next() == Some(flag))
    };
    let flags = words
        .iter()
        .copied()
        .tuple_windows()
        .filter(is_kept)
        .map(|(_, word)| word)
        .collect_vec();
    fs::write(
        variable_flags(Path::new(plan)),
        serde_json::to_vec(&flags).ok()?,
    )
    .ok()
}

pub(super) fn find(tool: Tool, path: &OsStr) -> Option<PathBuf> {
    let mut files = env::split_paths(path).map(|place| place.join(tool.program()));
    files.find(|file| file.is_file() && access(file, Access::EXEC_OK).is_ok())
}

/// Returns the variables that put the relay in front of `path`. They are the same in every run, since a Terragrunt
/// config may read PATH.
pub fn install(scratch: &Path, path: &OsStr) -> io::Result<Vec<(&'static str, OsString)>> {
    // Terragrunt picks a tool by what it finds, so one that is absent gets no link.
    let names = TOOLS
        .into_iter()
        .filter(|tool| find(*tool, path).is_some())
        .map(Tool::program)
        .collect_vec();
    let folder = scratch.join("relay").join(names.join("+"));
    let fleetrun = env::current_exe()?;
    fs::create_dir_all(&folder)?;
    for name in names {
        let link = folder.join(name);
        if !fs::read_link(&link).is_ok_and(|target| target == fleetrun) {
            fs::remove_file(&link).ok();
            symlink(&fleetrun, link)?;
        }
    }
    let relayed = env::join_paths([folder].into_iter().chain(env::split_paths(path)))
        .map_err(io::Error::other)?;
    Ok(vec![("PATH", relayed), (SEARCHED, path.to_owned())])
}

/// `None` unless this process was started under a tool's name.
pub fn main() -> Option<ExitCode> {
    let mut words = env::args_os();
    let called = PathBuf::from(words.next()?);
    let tool = TOOLS
        .into_iter()
        .find(|tool| called.ends_with(tool.program()))?;
    match Relay::new(tool).and_then(|relay| relay.run(&words.collect_vec())) {
        Ok(code) => Some(code),
        Err(error) => {
            terminal::note(&format!("Error: cannot run {tool}: {error}"));
            Some(ExitCode::FAILURE)
        }
    }
}

struct Relay {
    tool: Tool,
    real: PathBuf,
    /// PATH without the relay's links, or a version manager's shim could call the relay again.
    path: OsString,
}

impl Relay {
    fn new(tool: Tool) -> io::Result<Self> {
        let fleetrun = env::current_exe()?.canonicalize()?;
        let is_ours = |place: &PathBuf| {
            place
                .join(tool.program())
                .canonicalize()
                .is_ok_and(|real| real == fleetrun)
        };
        let cleared = |path: OsString| {
            env::join_paths(env::split_paths(&path).filter(|place| !is_ours(place)))
        };
        let path = cleared(env::var_os("PATH").unwrap_or_default()).map_err(io::Error::other)?;
        let searched = cleared(env::var_os(SEARCHED).unwrap_or_else(|| path.clone()))
            .map_err(io::Error::other)?;
        Ok(Self {
            tool,
            real: find(tool, &searched).ok_or(io::ErrorKind::NotFound)?,
            path,
        })
    }

    fn run(&self, arguments: &[OsString]) -> io::Result<ExitCode> {
        let is_written = |plan: &OsString| {
            let last = arguments
                .iter()
                .rev()
                .find_map(|word| word.as_encoded_bytes().strip_prefix(b"-out="));
            last == Some(plan.as_encoded_bytes())
        };
        let runtime = || {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
        };
        let is_a_plan = arguments.first().is_some_and(|first| first == "plan");
        let success = if arguments == ["-version"]
            && let Some(prefix) = env::var_os(VERSIONS)
        {
            let remembered = Path::new(&prefix).with_extension(self.tool.program());
            runtime()?.block_on(self.version(&remembered))?
        } else if is_a_plan && arguments.iter().any(|word| word == "-json") {
            let to_show = env::var_os(PLAN).filter(is_written);
            runtime()?.block_on(self.plan(arguments, to_show.as_ref().map(Path::new)))?
        } else {
            let mut arguments = arguments.to_vec();
            if env::var_os(NO_BACKEND).is_some() {
                arguments.retain(|word| !word.as_encoded_bytes().starts_with(b"-backend-config="));
            }
            return Err(self.command(&arguments).exec());
        };
        Ok(if success {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }

    fn command(&self, arguments: &[OsString]) -> Command {
        let mut command = Command::new(&self.real);
        command.args(arguments).env("PATH", &self.path);
        let is_raised = env::var_os(RAISED_GOGC).is_some()
            && env::var("GOGC").is_ok_and(|gogc| gogc == GOGC_WHEN_BRIEF);
        if is_raised
            && !arguments
                .first()
                .is_some_and(|name| BRIEF.iter().any(|brief| name == brief))
        {
            command.env_remove("GOGC");
        }
        command
    }

    /// Passes a signal on to the tool once and waits, so that the tool can release the state lock. If the tool hangs,
    /// the fleetrun that started Terragrunt kills both the tool and this relay.
    async fn call(
        &self,
        arguments: &[OsString],
        interrupt: &Interrupt,
        watch: impl Fn(bool, &str),
    ) -> io::Result<Finished> {
        process::run(
            self.command(arguments).into(),
            interrupt,
            IfStuck::Wait,
            watch,
        )
        .await
    }

    async fn version(&self, remembered: &Path) -> io::Result<bool> {
        if let Ok(stdout) = fs::read(remembered) {
            return io::stdout().write_all(&stdout).map(|()| true);
        }
        let asked = self
            .call(&["-version".into()], &Interrupt::listen(None)?, pass_on)
            .await?;
        keep_output(&asked, remembered).ok();
        Ok(asked.success)
    }

    /// `to_show` is the plan's file, if its JSON is wanted.
    async fn plan(&self, arguments: &[OsString], to_show: Option<&Path>) -> io::Result<bool> {
        // Terragrunt may try a plan again, and the JSON must never be of another plan than the file.
        if let Some(plan) = to_show {
            fs::remove_file(shown(plan)).ok();
        }
        keep_circumstances(arguments);
        let interrupt = Interrupt::listen(None)?;
        let planned = self.call(arguments, &interrupt, pass_on).await?;
        let is_known =
            |plan| env::var_os(SKIPS_SHOW).is_some() && show_if_empty(&planned.stdout, plan);
        // `errors { retry }` looks only at standard error, where `-json` puts nothing.
        for error in messages::for_terragrunt(&planned.stdout) {
            pass_on(false, &error);
        }
        if planned.success
            && let Some(plan) = to_show
            && !is_known(plan)
        {
            // If this fails, fleetrun runs `show` through Terragrunt, which reports the error.
            let json = self
                .call(
                    &["show".into(), "-json".into(), plan.into()],
                    &interrupt,
                    |_, _| {},
                )
                .await;
            if let Ok(json) = json {
                keep_output(&json, &shown(plan)).ok();
            }
        }
        Ok(planned.success)
    }
}

fn pass_on(is_stdout: bool, line: &str) {
    if is_stdout {
        writeln!(io::stdout(), "{line}").ok();
    } else {
        writeln!(io::stderr(), "{line}").ok();
    }
}

/// Writes the tool's standard output to `file`, if the tool succeeded.
fn keep_output(finished: &Finished, file: &Path) -> io::Result<()> {
    if finished.success {
        write_whole(&finished.stdout, file)
    } else {
        Ok(())
    }
}

fn write_whole(text: &str, file: &Path) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
    draft.write_all(text.as_bytes())?;
    draft.persist(file)?;
    Ok(())
}
