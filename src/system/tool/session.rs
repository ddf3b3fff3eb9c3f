//! One unit's commands, and the environment in which they run.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use itertools::Itertools;
use serde_json::json;
use tokio::process::Command;
use tracing::{debug, info};

use super::{
    Tools, messages,
    process::{self, Finished, IfStuck},
    relay,
};
use crate::{
    model::{
        id::UnitId,
        outcome::Diagnostic,
        path::RepoPath,
        text::{MAX_LINE_CHARS, shorten},
        value::Value,
    },
    repo::{config::Tool, hcl::terraform::LOCK_FILE},
    system::{
        scratch::{self, Temporary},
        secrets,
        workdir::{Listing, Workdir},
    },
};

pub(super) const TRUSTS_THE_CACHE: &str = "TF_PLUGIN_CACHE_MAY_BREAK_DEPENDENCY_LOCK_FILE";
const PLAN_FILE: &str = "plan";
const VARIABLES_FILE: &str = "variables.tfvars.json";
const TYPES_FILE: &str = "zz_fleetrun_types_override.tf.json";
/// The commands besides `init` for which Terraform wants its `const` variables. The others refuse `-var-file`.
const TAKE_CONSTANTS: [&str; 13] = [
    "get",
    "graph",
    "modules",
    "providers",
    "query",
    "show",
    "state mv",
    "state pull",
    "state push",
    "state replace-provider",
    "state rm",
    "taint",
    "validate",
];
/// Long enough for the plan of a pull request to let go of a state.
const LOCK_TIMEOUT: &str = "-lock-timeout=30s";

pub type Errors = Vec<Diagnostic>;
pub type Watch<'a> = &'a (dyn Fn(&str) + Sync);

/// How a unit's commands are started.
pub struct Launch {
    /// The whole environment of the commands.
    pub env: BTreeMap<String, String>,
    pub wrapper: Vec<String>,
    pub tool_version: Option<String>,
}

pub struct Session<'a> {
    pub(super) tools: &'a Tools,
    pub(super) workdir: Workdir<'a>,
    pub(super) id: UnitId,
    pub(super) tool: Tool,
    /// OpenTofu or Terraform, also where Terragrunt runs it.
    pub(super) under: Tool,
    pub(super) root: RepoPath,
    /// The root in the working folder.
    pub(super) folder: PathBuf,
    /// The folder that file names in the tool's errors are relative to.
    pub(super) source: Option<RepoPath>,
    pub(super) env: BTreeMap<String, OsString>,
    pub(super) wrapper: Vec<String>,
    /// The folder for variables, backend settings and the plan, which hold secrets in clear. Only the user can read it,
    /// and it is removed with the session.
    private: Temporary,
    pub(super) var_files: Vec<OsString>,
    /// Whether the backend, the encryption or a module's source reads variables, so that every command needs them.
    pub(super) evaluates_early: bool,
    /// Whether the root declares a `const` variable, as only Terraform 1.15 and later allow.
    pub(super) has_constants: bool,
    /// OpenTofu 1.11 reads the variables again for a saved plan, and refuses any that differ from the plan's.
    rereads_variables: AtomicBool,
    /// Whether the repository has a `.terraform.lock.hcl` for this root. One that `init` wrote does not count.
    pub(super) has_lock_file: bool,
    pub(super) is_hosted: bool,
    /// Whether a local backend stands in for the unit's own.
    pub(super) is_on_a_local_copy: bool,
    /// The arguments of an `init` that was left out.
    pub(super) owed_init: Mutex<Option<Vec<OsString>>>,
    /// The relay's variables, which hooks do not get. Empty unless Terragrunt runs.
    pub(super) relay: Vec<(&'static str, OsString)>,
    /// The folders whose outputs Terragrunt gives this unit.
    pub(super) dependencies: Vec<RepoPath>,
    /// The folders of the dependencies whose outputs this unit is known not to use.
    pub(super) runs_after: Vec<RepoPath>,
}

/// What the tool said while it planned.
#[derive(Clone)]
pub struct Planning {
    pub coverage: Coverage,
    pub warnings: Vec<String>,
}

/// How much of the code a plan covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coverage {
    Whole,
    /// A wrapper or Terragrunt passed `-target` or `-exclude`, or the tool deferred some changes.
    Part,
}

pub(super) fn failed(what: impl Into<String>) -> impl FnOnce(io::Error) -> Errors {
    move |error| vec![Diagnostic::new(what, error.to_string())]
}

pub(super) fn no_workdir(error: impl Into<anyhow::Error>) -> Errors {
    vec![Diagnostic::new(
        "cannot prepare its working folder",
        format!("{:#}", error.into()),
    )]
}

pub(super) fn cannot_run(program: &str, error: io::Error) -> Errors {
    match error.kind() {
        io::ErrorKind::NotFound => vec![Diagnostic::new(
            format!("`{program}` is not installed, or not on PATH"),
            "fix: install it, or change `tool`, `wrapper` or `policies` in fleetrun.yaml",
        )],
        _ => failed(format!("cannot run `{program}`"))(error),
    }
}

pub(super) fn flag(name: &str, path: &Path) -> OsString {
    [name.as_ref(), path.as_os_str()].into_iter().collect()
}

/// Such as `plan` or `state pull`.
fn command_name(arguments: &[OsString]) -> String {
    let length = if arguments[0] == "state" || arguments[0] == "workspace" {
        2
    } else {
        1
    };
    arguments
        .iter()
        .take(length)
        .map(|word| word.to_string_lossy())
        .join(" ")
}

/// The tool that Terragrunt will run. Left to itself, it takes OpenTofu if that is installed.
fn under_terragrunt(env: &BTreeMap<String, OsString>, named: Tool) -> Tool {
    let is_terraform = match ["TG_TF_PATH", "TERRAGRUNT_TFPATH"]
        .iter()
        .find_map(|name| env.get(*name))
    {
        Some(program) => Path::new(program).ends_with(Tool::Terraform.program()),
        None => {
            let has = |tool| {
                env.get("PATH")
                    .and_then(|path| relay::find(tool, path))
                    .is_some()
            };
            named == Tool::Terraform || !has(Tool::Tofu) && has(Tool::Terraform)
        }
    };
    if is_terraform {
        Tool::Terraform
    } else {
        Tool::Tofu
    }
}

impl<'a> Session<'a> {
    /// `named` is the tool that the unit's config names for Terragrunt to run.
    pub(super) async fn new(
        tools: &'a Tools,
        workdir: Workdir<'a>,
        id: &UnitId,
        root: &RepoPath,
        [tool, named]: [Tool; 2],
        Launch {
            env,
            wrapper,
            tool_version,
        }: Launch,
    ) -> Result<Self, Errors> {
        let top = workdir.top();
        let folder = top
            .join(root.as_str())
            .canonicalize()
            .map_err(failed(format!("cannot enter {root}")))?;
        let mut env: BTreeMap<String, OsString> = env
            .into_iter()
            .map(|(name, value)| (name, value.into()))
            .collect();
        let under = if tool == Tool::Terragrunt {
            under_terragrunt(&env, named)
        } else {
            tool
        };
        let mut needed = vec![(under, tool_version.as_deref())];
        if tool == Tool::Terragrunt {
            needed.push((tool, None));
        }
        for (tool, in_config) in needed {
            let pinned = tools.pinned([&top, &folder], tool, in_config).await;
            let pinned = pinned.map_err(|cause| {
                vec![Diagnostic::new(
                    "the pinned version is not available",
                    cause,
                )]
            })?;
            if let Some(first) = pinned {
                let rest = env.remove("PATH").unwrap_or_default();
                env.insert(
                    "PATH".into(),
                    format!("{}:{}", first.display(), rest.display()).into(),
                );
            }
        }
        let has_lock_file = folder.join(LOCK_FILE).exists();
        if !has_lock_file {
            // Without a lock file's checksums, Terraform would download each provider into the cache again every time.
            env.insert(TRUSTS_THE_CACHE.into(), "1".into());
        }
        debug!("{id}: runs in {}", folder.display());
        let mut session = Self {
            tools,
            workdir,
            id: id.clone(),
            tool,
            under,
            root: root.clone(),
            folder,
            source: Some(root.clone()),
            env,
            wrapper,
            private: scratch::temporary().map_err(no_workdir)?,
            var_files: Vec::new(),
            evaluates_early: false,
            has_constants: false,
            rereads_variables: AtomicBool::default(),
            has_lock_file,
            is_hosted: false,
            is_on_a_local_copy: false,
            owed_init: Mutex::default(),
            relay: Vec::new(),
            dependencies: Vec::new(),
            runs_after: Vec::new(),
        };
        if tool == Tool::Terragrunt {
            session.install_relay(named);
        }
        Ok(session)
    }

    /// Frees the session's working folder for others, until `resume`.
    pub fn park(&mut self) -> Result<(), Errors> {
        self.workdir.park().map_err(no_workdir)
    }

    pub async fn resume(&mut self) -> Result<(), Errors> {
        self.workdir.resume().await.map_err(no_workdir)
    }

    pub fn set_env(&mut self, name: impl Into<String>, value: impl Into<OsString>) {
        self.env.insert(name.into(), value.into());
    }

    /// Replaces any variables that were set before.
    pub fn set_variables(&mut self, variables: &Value) -> Result<(), Errors> {
        let var_file = flag(
            "-var-file=",
            &self.write(VARIABLES_FILE, json!(variables).to_string())?,
        );
        self.var_files.retain(|other| *other != var_file);
        if variables.is_true() {
            self.var_files.push(var_file);
        }
        Ok(())
    }

    /// `types` has the code of a type for some of the root's variables.
    pub fn set_variable_types(&self, types: &BTreeMap<String, String>) -> Result<(), Errors> {
        if types.is_empty() {
            return Ok(());
        }
        let variables: BTreeMap<_, _> = types
            .iter()
            .map(|(name, kind)| (name, json!({"type": kind})))
            .collect();
        fs::write(
            self.folder.join(TYPES_FILE),
            json!({"variable": variables}).to_string(),
        )
        .map_err(no_workdir)
    }

    pub fn is_hosted(&self) -> bool {
        self.is_hosted
    }

    /// From here on, the JSON of an empty plan has only its outputs and secrets.
    pub fn skip_show_if_empty(&mut self) {
        self.relay.push((relay::SKIPS_SHOW, "1".into()));
    }

    pub(super) fn tells_relay(&self, variable: &str) -> bool {
        self.relay.iter().any(|(name, _)| *name == variable)
    }

    /// `show` is never skipped where Terragrunt has a hook on it.
    fn may_skip_show(&self) -> bool {
        let has_a_hook = self.tool == Tool::Terragrunt && !self.tells_relay(relay::PLAN);
        self.tells_relay(relay::SKIPS_SHOW) && !self.is_hosted && !has_a_hook
    }

    /// Saves a plan.
    pub async fn plan(&self, flags: impl Iterator<Item = String>) -> Result<Planning, Errors> {
        fs::remove_file(relay::shown(&self.plan_file())).ok();
        fs::remove_file(self.plan_file()).ok();
        // `extra_arguments` may ask for exit status 2, which would pass for a failure.
        let mut arguments = ["plan", "-input=false", "-json", "-detailed-exitcode=false"]
            .map(OsString::from)
            .to_vec();
        arguments.push(flag("-out=", &self.plan_file()));
        arguments.extend(flags.map(Into::into));
        let Finished { stdout, stderr, .. } = self
            .run(&[&arguments[..], &self.var_files].concat(), &|_| {})
            .await?;
        self.ensure_no_mocks(&stderr)?;
        if self.may_skip_show() && !relay::shown(&self.plan_file()).exists() {
            relay::show_if_empty(&stdout, &self.plan_file());
        }
        self.rereads_variables
            .store(messages::is_of_a_recent_tofu(&stdout), Ordering::Relaxed);
        // A unit whose code cannot be seen is given every variable.
        let warnings = messages::warnings(&stdout, self.source.as_ref())
            .into_iter()
            .filter(|warning| !warning.contains(VARIABLES_FILE));
        Ok(Planning {
            coverage: if messages::is_targeted(&stdout) {
                Coverage::Part
            } else {
                Coverage::Whole
            },
            warnings: warnings
                .map(|warning| self.workdir.with_real_paths(&warning))
                .collect(),
        })
    }

    /// The saved plan as JSON. The tool saves one even when planning fails part of the way.
    pub async fn show(&self) -> Result<String, Errors> {
        let relayed = fs::read_to_string(relay::shown(&self.plan_file())).unwrap_or_default();
        match messages::plan_document(&relayed) {
            Some(document) => Ok(document.to_owned()),
            None => self.show_json(Some(self.plan_file())).await,
        }
    }

    /// The JSON of `plan`, or of the state if no plan is given.
    pub(super) async fn show_json(&self, plan: Option<PathBuf>) -> Result<String, Errors> {
        let arguments = ["show".into(), "-json".into()]
            .into_iter()
            .chain(plan.map(Into::into))
            .collect_vec();
        let stdout = self.run(&arguments, &|_| {}).await?.stdout;
        messages::plan_document(&stdout)
            .map(str::to_owned)
            .ok_or_else(|| self.not_json("show"))
    }

    pub fn has_plan(&self) -> bool {
        self.plan_file().exists()
    }

    /// Applies the saved plan. A plan omits ephemeral variables, so with `has_ephemeral` all var files are passed
    /// again. `watch` sees each line of the tool's JSON stream.
    pub async fn apply(&self, has_ephemeral: bool, watch: Watch<'_>) -> Result<(), Errors> {
        let is_needed =
            has_ephemeral || self.evaluates_early || self.rereads_variables.load(Ordering::Relaxed);
        let relayed = fs::read(relay::variable_flags(&self.plan_file())).ok();
        let relayed = relayed.and_then(|flags| serde_json::from_slice::<Vec<String>>(&flags).ok());
        let variables = relayed.map_or(self.var_files.clone(), |flags| {
            flags.into_iter().map(Into::into).collect()
        });
        let variables = if is_needed { variables.as_slice() } else { &[] };
        let arguments = [
            &["apply", "-input=false", "-json"].map(Into::into),
            variables,
            &[self.plan_file().into()],
        ]
        .concat();
        let before = self.workdir.written().map_err(no_workdir)?;
        let applied = self.run(&arguments, watch).await.and_then(|finished| {
            // A `cloud` or `remote` run does not print the same JSON stream as a local one.
            let is_cut_short = !self.is_hosted && messages::is_cut_short(&finished.stdout);
            if is_cut_short {
                Err(self.errors("apply", &finished))
            } else {
                Ok(())
            }
        });
        let kept = self.save_states(&before).and_then(|()| {
            self.workdir
                .keep_files_since(&before)
                .map_err(failed("cannot keep the files that the apply wrote"))
        });
        let errors = [applied, kept].into_iter().filter_map(Result::err).concat();
        if errors.is_empty() {
            Ok(())
        } else {
            Err(errors)
        }
    }

    pub(super) fn save_states(&self, before: &Listing) -> Result<(), Errors> {
        let what = format!(
            "cannot move its state out of {}, where it stays",
            self.workdir.top().display()
        );
        self.workdir.save_states_since(before).map_err(failed(what))
    }

    pub(super) fn plan_file(&self) -> PathBuf {
        self.private_path(PLAN_FILE)
    }

    pub(super) fn private_path(&self, name: &str) -> PathBuf {
        self.private.path().join(name)
    }

    pub(super) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf, Errors> {
        let file = self.private_path(name);
        fs::write(&file, content).map_err(failed(format!("cannot write {}", file.display())))?;
        Ok(file)
    }

    pub(super) fn not_json(&self, command: &str) -> Errors {
        vec![Diagnostic::new(
            format!(
                "`{} {command} -json` did not print the JSON that it should",
                self.tool
            ),
            "fix: see that the wrapper passes the tool's output on unchanged",
        )]
    }

    /// The folder of fleetrun.yaml, in the working folder.
    pub(super) fn home(&self) -> PathBuf {
        self.tools
            .home
            .parts()
            .fold(self.workdir.top(), |folder, part| folder.join(part))
    }

    pub(super) fn command(&self, words: &[OsString], start: &Path) -> Command {
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .current_dir(start)
            .env_clear()
            .envs(&self.env)
            .env("PWD", start)
            .stdin(Stdio::null());
        command
    }

    /// `watch` sees each line, and whether it is of standard output.
    pub(super) async fn finish(
        &self,
        command: Command,
        if_stuck: IfStuck,
        watch: impl Fn(bool, &str),
    ) -> Result<Finished, Errors> {
        let given = command.as_std();
        let start = Instant::now();
        let program = Path::new(given.get_program());
        let program = if program.is_absolute() && program.ends_with(self.tool.program()) {
            self.tool.program().to_owned()
        } else {
            program.display().to_string()
        };
        let line = self.workdir.with_real_paths(
            &given
                .get_args()
                .map(|word| word.to_string_lossy())
                .join(" "),
        );
        info!("{}: $ {program} {line}", self.id);
        let finished = process::run(command, &self.tools.interrupt, if_stuck, watch).await;
        let ending = if finished.as_ref().is_ok_and(|finished| finished.success) {
            "done"
        } else {
            "failed"
        };
        info!("{}: {ending} after {:.2?}", self.id, start.elapsed());
        finished.map_err(|error| cannot_run(&program, error))
    }

    /// Runs a command of OpenTofu or Terraform, through Terragrunt if that is the unit's tool.
    pub(super) async fn run(
        &self,
        arguments: &[OsString],
        watch: Watch<'_>,
    ) -> Result<Finished, Errors> {
        let spelled = command_name(arguments);
        let words = self.with_early_variables(arguments);
        match self.start(&spelled, &words, watch).await {
            Err(errors) if spelled != "apply" && self.make_up_for_init(&errors).await? => {
                self.start(&spelled, &words, watch).await
            }
            done => done,
        }
    }

    /// The words that run a command. `plan` and `apply` bring their own variables.
    pub(super) fn with_early_variables(&self, arguments: &[OsString]) -> Vec<OsString> {
        let name = command_name(arguments);
        let (start, rest) = arguments.split_at(name.split(' ').count());
        let variables = if name == "plan" || name == "apply" {
            &[]
        } else {
            self.early_var_files(&name)
        };
        self.in_unit_folder(&[start, variables, rest].concat())
    }

    /// For a command that does not evaluate the resources.
    pub(super) fn early_var_files(&self, command: &str) -> &[OsString] {
        let takes_them = if self.under == Tool::Tofu || command == "init" {
            self.evaluates_early
        } else {
            self.has_constants && TAKE_CONSTANTS.contains(&command)
        };
        if takes_them { &self.var_files } else { &[] }
    }

    pub(super) fn in_unit_folder(&self, arguments: &[OsString]) -> Vec<OsString> {
        let mut words: Vec<OsString> = match self.tool {
            // `--tf-forward-stdout` keeps log prefixes off the JSON.
            Tool::Terragrunt => {
                vec![
                    "run".into(),
                    "--working-dir".into(),
                    self.folder.clone().into(),
                    "--tf-forward-stdout".into(),
                    "--".into(),
                ]
            }
            _ if self.wrapper.is_empty() => Vec::new(),
            _ => vec![flag("-chdir=", &self.folder)],
        };
        words.extend_from_slice(arguments);
        words
    }

    /// Given a bare name and another PATH, `Command` forks this process, which takes the longer the larger the fleet is.
    fn tool_file(&self) -> Option<PathBuf> {
        let path = self.env.get("PATH")?;
        // A relative entry starts at the command's folder, and not at fleetrun's.
        if std::env::split_paths(path).any(|place| place.is_relative()) {
            return None;
        }
        relay::find(self.tool, path)
    }

    /// The unit's tool, under its wrapper.
    pub(super) fn tool_command(&self, arguments: &[OsString]) -> Command {
        let found = self.tool_file().filter(|_| self.wrapper.is_empty());
        let tool = found.map_or(self.tool.program().into(), OsString::from);
        let program = self.wrapper.iter().map(Into::into).chain([tool]);
        let start = if self.wrapper.is_empty() {
            self.folder.clone()
        } else {
            self.home()
        };
        self.command(
            &program.chain(arguments.iter().cloned()).collect_vec(),
            &start,
        )
    }

    /// `name` is the subcommand among `arguments`.
    pub(super) async fn start(
        &self,
        name: &str,
        arguments: &[OsString],
        watch: Watch<'_>,
    ) -> Result<Finished, Errors> {
        let mut command = self.tool_command(arguments);
        if (relay::BRIEF.contains(&name) || self.tells_relay(relay::RAISED_GOGC))
            && !self.env.contains_key("GOGC")
        {
            command.env("GOGC", relay::GOGC_WHEN_BRIEF);
        }
        if ["plan", "apply"].contains(&name) {
            // These arguments come before all others, so any of the user's own wins.
            let variable = format!("TF_CLI_ARGS_{name}");
            let user_arguments = self.env.get(&variable).cloned().unwrap_or_default();
            command.env(
                variable,
                format!("{LOCK_TIMEOUT} {}", user_arguments.display()),
            );
        }
        command.envs(self.relay.iter().cloned()).stdin(
            self.tools
                .workdirs
                .storage
                .stdin_for_tool()
                .map_err(no_workdir)?,
        );
        let if_stuck = if ["apply", "state push"].contains(&name) {
            IfStuck::Wait
        } else {
            IfStuck::Kill
        };
        // Only these commands' standard output is logged. The others print a plan, a state or outputs in clear.
        let streams = ["init", "plan", "apply"].contains(&name);
        if streams {
            self.keep_line(format!("$ {} {name}", self.tool));
        }
        let see = |is_stdout: bool, line: &str| {
            if is_stdout {
                watch(line);
            }
            if (streams || !is_stdout)
                && let Some(text) = messages::for_the_log(line)
            {
                self.log(text);
            }
        };
        let finished = self.finish(command, if_stuck, see).await?;
        // Terragrunt's `errors { ignore }` and some wrappers exit with 0 after a failure.
        if !finished.success || (streams && messages::has_errors(&finished.stdout)) {
            return Err(self.errors(name, &finished));
        }
        Ok(finished)
    }

    pub(super) fn log(&self, text: String) {
        let text = self.workdir.with_real_paths(&text);
        info!(
            "{} │ {}",
            self.id,
            shorten(&secrets::scrubbed(text.clone()), MAX_LINE_CHARS)
        );
        self.keep_line(text);
    }

    pub(super) fn keep_line(&self, text: String) {
        self.tools.transcripts.add(&self.id, text);
    }

    fn errors(&self, name: &str, finished: &Finished) -> Errors {
        let mut errors = messages::errors(
            &format!("{} {name}", self.tool),
            finished,
            self.source.as_ref(),
        );
        for error in &mut errors {
            error.detail = self.workdir.with_real_paths(&error.detail);
        }
        errors
    }
}
