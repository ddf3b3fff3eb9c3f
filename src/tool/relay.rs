//! Stands in for tofu and terraform on Terragrunt's PATH, to spare work that each start of Terragrunt repeats: reading
//! the config and every dependency's outputs, and asking the tool for its version twice.
//!
//! Nothing depends on it. Where a wrapper or `terraform_binary` goes past it, Terragrunt is simply started once more.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs, io,
    io::Write,
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
};

use itertools::Itertools;
use rustix::fs::{Access, access};

use crate::{config::Tool, terminal};

/// The plan file that is to be shown as soon as it is made.
pub const PLAN: &str = "FLEETRUN_RELAY_PLAN";
/// The start of the names of the files that remember each tool's version.
pub const VERSIONS: &str = "FLEETRUN_RELAY_VERSIONS";

const TOOLS: [Tool; 2] = [Tool::Tofu, Tool::Terraform];

/// Where the relay leaves a plan's JSON.
pub fn shown(plan: &Path) -> PathBuf {
    plan.with_extension("json")
}

/// Returns `path` with `folder` in front. Only the tools on `path` get a link, since Terragrunt picks by what it finds.
pub fn install(folder: &Path, path: &OsStr) -> io::Result<OsString> {
    fs::create_dir(folder)?;
    for name in TOOLS.map(Tool::program) {
        if env::split_paths(path).any(|place| access(place.join(name), Access::EXEC_OK).is_ok()) {
            symlink(env::current_exe()?, folder.join(name))?;
        }
    }
    env::join_paths([folder.to_owned()].into_iter().chain(env::split_paths(path))).map_err(io::Error::other)
}

/// `None` unless this process was started under a tool's name.
pub fn main() -> Option<ExitCode> {
    let mut words = env::args_os();
    let called = PathBuf::from(words.next()?);
    let tool = TOOLS.into_iter().find(|tool| called.ends_with(tool.program()))?;
    Some(Relay::new(tool).and_then(|relay| relay.run(&words.collect_vec())).unwrap_or_else(|error| {
        terminal::note(&format!("Error: cannot run {tool}: {error}"));
        ExitCode::FAILURE
    }))
}

struct Relay {
    tool: Tool,
    /// Without our links, or a version manager's shim could find them again.
    path: OsString,
}

impl Relay {
    fn new(tool: Tool) -> io::Result<Self> {
        let (own, path) = (env::current_exe()?.canonicalize()?, env::var_os("PATH").unwrap_or_default());
        let is_ours = |place: &PathBuf| place.join(tool.program()).canonicalize().is_ok_and(|real| real == own);
        let path = env::join_paths(env::split_paths(&path).filter(|place| !is_ours(place)));
        Ok(Self { tool, path: path.map_err(io::Error::other)? })
    }

    fn run(&self, arguments: &[OsString]) -> io::Result<ExitCode> {
        let writes = |plan: &OsString| {
            let last = arguments.iter().rev().find_map(|word| word.as_encoded_bytes().strip_prefix(b"-out="));
            last == Some(plan.as_encoded_bytes())
        };
        match (arguments, env::var_os(VERSIONS), env::var_os(PLAN).filter(writes)) {
            ([only], Some(start), _) if only == "-version" => {
                self.version(&Path::new(&start).with_extension(self.tool.program()))
            }
            ([first, ..], _, Some(plan)) if first == "plan" => self.plan_and_show(arguments, Path::new(&plan)),
            _ => Err(self.command().args(arguments).exec()),
        }
    }

    fn command(&self) -> Command {
        let mut command = Command::new(self.tool.program());
        command.env("PATH", &self.path);
        command
    }

    fn version(&self, remembered: &Path) -> io::Result<ExitCode> {
        if !remembered.exists() && !self.save_output(&["-version".as_ref()], remembered)? {
            return Err(self.command().arg("-version").exec());
        }
        io::stdout().write_all(&fs::read(remembered)?).map(|()| ExitCode::SUCCESS)
    }

    fn plan_and_show(&self, arguments: &[OsString], plan: &Path) -> io::Result<ExitCode> {
        // Terragrunt may try a plan again, and the JSON must never be of another plan than the file.
        fs::remove_file(shown(plan)).ok();
        let planned = self.command().args(arguments).status()?;
        if planned.success() {
            // Should this fail, Terragrunt is asked, and reports why.
            self.save_output(&["show".as_ref(), "-json".as_ref(), plan.as_os_str()], &shown(plan)).ok();
        }
        Ok(planned.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
    }

    /// The file appears whole, and only if the tool succeeds.
    fn save_output(&self, arguments: &[&OsStr], file: &Path) -> io::Result<bool> {
        let draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
        let is_done = self.command().args(arguments).stdout(draft.reopen()?).stderr(Stdio::null()).status()?.success();
        if is_done {
            draft.persist(file)?;
        }
        Ok(is_done)
    }
}
