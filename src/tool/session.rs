//! One unit's commands, and the environment in which they run.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
};

use serde_json::json;
use tempfile::TempDir;
use tokio::process::Command;

use super::{
    Workbench, messages,
    process::{self, Finished},
    relay,
};
use crate::{
    config::Tool,
    hcl::terraform::LOCK_FILE,
    memo::lock,
    model::{outcome::Diagnostic, output::Outputs, path::RepoPath, value::Value},
    scratch,
};

const PLAN_FILE: &str = "plan";
/// `init` is over in a moment and starts no provider, and at Go's usual 100 it spends a quarter of that on garbage.
const GOGC_FOR_INIT: &str = "400";

pub type Errors = Vec<Diagnostic>;
pub type Watch<'a> = &'a (dyn Fn(&str) + Sync);

pub struct Session<'a> {
    pub(super) bench: &'a Workbench,
    tool: Tool,
    pub(super) folder: PathBuf,
    /// Where the file names in the tool's errors start.
    pub(super) source: Option<RepoPath>,
    env: BTreeMap<String, OsString>,
    /// Variables, backend settings and the plan hold secrets in clear. Only the user can read this
    /// folder, and it goes with the session.
    private: TempDir,
    pub(super) data: Option<PathBuf>,
    pub(super) var_files: Vec<OsString>,
    /// Whether the repository has one, as opposed to one that `init` wrote.
    pub(super) has_lock_file: bool,
    /// The relay's variables, which hooks do not get. Empty unless Terragrunt runs.
    pub(super) relay: Vec<(&'static str, OsString)>,
}

fn failed(what: impl Into<String>) -> impl FnOnce(io::Error) -> Errors {
    move |error| vec![Diagnostic::new(what, error.to_string())]
}

pub(super) fn flag(name: &str, path: &Path) -> OsString {
    [name.as_ref(), path.as_os_str()].into_iter().collect()
}

impl<'a> Session<'a> {
    pub(super) async fn new(
        bench: &'a Workbench,
        root: &RepoPath,
        tool: Tool,
        under: Tool,
        credentials: BTreeMap<String, String>,
    ) -> Result<Self, Errors> {
        let folder = bench.top.join(root.as_str()).canonicalize().map_err(failed(format!("cannot enter {root}")))?;
        let private = scratch::temporary().map_err(|error| vec![Diagnostic::new(format!("{error:#}"), "")])?;
        let mut env: BTreeMap<String, OsString> =
            credentials.into_iter().map(|(name, value)| (name, value.into())).collect();
        let pinned = bench.pinned(&folder, if under == Tool::Terraform { under } else { Tool::Tofu }).await;
        if let Some(first) =
            pinned.map_err(|cause| vec![Diagnostic::new("the pinned version is not available", cause)])?
        {
            let rest = bench.env.get("PATH").map_or("", String::as_str);
            env.insert("PATH".into(), format!("{}:{rest}", first.display()).into());
        }
        let mut relay = Vec::new();
        if tool == Tool::Terragrunt {
            let path = env.get("PATH").cloned().or(bench.env.get("PATH").map(Into::into));
            relay = path.and_then(|path| relay::install(&bench.home.join(".fleetrun"), &path).ok()).unwrap_or_default();
            relay.push((relay::PLAN, private.path().join(PLAN_FILE).into()));
            let defaults = [
                ("TG_DOWNLOAD_DIR", Some(bench.home.join(".fleetrun/terragrunt").into())),
                ("TG_TF_PATH", (under == Tool::Terraform).then(|| "terraform".into())),
            ];
            env.extend(
                defaults
                    .into_iter()
                    .filter(|(name, _)| !bench.env.contains_key(*name))
                    .filter_map(|(name, value)| Some((name.to_owned(), value?))),
            );
        }
        let lock_file = folder.join(LOCK_FILE);
        let mut litter = lock(&bench.litter);
        let has_lock_file = lock_file.exists() && !litter.contains(&lock_file);
        if !has_lock_file {
            // With no checksums to hold it to, Terraform would download into the cache anew each time.
            env.insert("TF_PLUGIN_CACHE_MAY_BREAK_DEPENDENCY_LOCK_FILE".into(), "1".into());
            litter.insert(lock_file);
        }
        Ok(Self {
            bench,
            tool,
            folder,
            source: Some(root.clone()),
            env,
            private,
            data: None,
            var_files: Vec::new(),
            has_lock_file,
            relay,
        })
    }

    pub fn set_env(&mut self, name: impl Into<String>, value: impl Into<OsString>) {
        self.env.insert(name.into(), value.into());
    }

    pub fn set_variables(&mut self, variables: &Value) -> Result<(), Errors> {
        if variables.is_true() {
            self.var_files
                .push(flag("-var-file=", &self.write("variables.tfvars.json", json!(variables).to_string())?));
        }
        Ok(())
    }

    /// Saves a plan.
    pub async fn plan(&self, flags: impl Iterator<Item = &str>) -> Result<(), Errors> {
        fs::remove_file(relay::shown(&self.plan_file())).ok();
        let mut arguments =
            vec!["plan".into(), "-input=false".into(), "-json".into(), flag("-out=", &self.plan_file())];
        arguments.extend(flags.map(Into::into));
        self.run(&[&arguments[..], &self.var_files].concat(), &|_| {}).await.map(drop)
    }

    /// The saved plan as JSON. The tool saves one even when planning fails part of the way.
    pub async fn show(&self) -> Result<String, Errors> {
        let relayed = fs::read_to_string(relay::shown(&self.plan_file())).unwrap_or_default();
        match messages::document(&relayed) {
            Some(document) => Ok(document.to_owned()),
            None => self.json(&["show".into(), "-json".into(), self.plan_file().into()]).await,
        }
    }

    pub fn has_plan(&self) -> bool {
        self.plan_file().exists()
    }

    /// Applies the saved plan. It lacks the ephemeral variables, so a root that has any is given all again.
    pub async fn apply(&self, has_ephemeral: bool, progress: Watch<'_>) -> Result<(), Errors> {
        let variables = if has_ephemeral { self.var_files.as_slice() } else { &[] };
        let arguments =
            [&["apply", "-input=false", "-json"].map(Into::into), variables, &[self.plan_file().into()]].concat();
        self.run(&arguments, &|line| messages::progress(line).iter().for_each(|step| progress(step))).await.map(drop)
    }

    pub async fn outputs(&self) -> Result<Outputs, Errors> {
        let document = self.json(&["output", "-json"].map(Into::into)).await?;
        messages::outputs(&document).ok_or_else(|| self.not_json("output"))
    }

    fn plan_file(&self) -> PathBuf {
        self.private.path().join(PLAN_FILE)
    }

    pub(super) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf, Errors> {
        let file = self.private.path().join(name);
        fs::write(&file, content).map_err(failed(format!("cannot write {}", file.display())))?;
        Ok(file)
    }

    async fn json(&self, arguments: &[OsString]) -> Result<String, Errors> {
        let stdout = self.run(arguments, &|_| {}).await?;
        messages::document(&stdout).map(str::to_owned).ok_or_else(|| self.not_json(&arguments[0].to_string_lossy()))
    }

    fn not_json(&self, command: &str) -> Errors {
        vec![Diagnostic::new(
            format!("`{} {command} -json` did not print the JSON that it should", self.tool),
            "fix: see that the wrapper passes the tool's output on unchanged",
        )]
    }

    pub(super) fn command(&self, words: &[OsString], start: &Path) -> Command {
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .current_dir(start)
            .env_clear()
            .envs(&self.bench.env)
            .envs(&self.env)
            .env("PWD", start);
        command
    }

    pub(super) async fn finish(&self, command: Command, watch: Watch<'_>) -> Result<Finished, Errors> {
        let program = command.as_std().get_program().to_string_lossy().into_owned();
        process::run(command, &self.bench.interrupt, watch).await.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => vec![Diagnostic::new(
                format!("`{program}` is not installed, or not on PATH"),
                "fix: install it, or change `tool`, `wrapper` or `policies` in fleetrun.yaml",
            )],
            _ => failed(format!("cannot run `{program}`"))(error),
        })
    }

    pub(super) async fn run(&self, arguments: &[OsString], watch: Watch<'_>) -> Result<String, Errors> {
        let bench = self.bench;
        let mut words: Vec<OsString> =
            bench.wrapper.iter().map(Into::into).chain([self.tool.program().into()]).collect();
        match self.tool {
            // `--tf-forward-stdout` keeps log prefixes off the JSON.
            Tool::Terragrunt => words.extend([
                "run".into(),
                "--working-dir".into(),
                self.folder.clone().into(),
                "--tf-forward-stdout".into(),
                "--".into(),
            ]),
            _ if bench.wrapper.is_empty() => {}
            _ => words.push(flag("-chdir=", &self.folder)),
        }
        words.extend_from_slice(arguments);
        let start = if bench.wrapper.is_empty() { &self.folder } else { &bench.home };
        let mut command = self.command(&words, start);
        if arguments[0] == "init" && !bench.env.contains_key("GOGC") {
            command.env("GOGC", GOGC_FOR_INIT);
        }
        command.envs(self.relay.iter().cloned());
        let finished = self.finish(command, watch).await?;
        match finished.success {
            true => Ok(finished.stdout),
            false => Err(messages::errors(
                &format!("{} {}", self.tool, arguments[0].to_string_lossy()),
                &finished,
                self.source.as_ref(),
            )),
        }
    }
}

impl Drop for Session<'_> {
    /// init leaves the backend's settings in the data folder.
    fn drop(&mut self) {
        self.data.iter().for_each(|data| drop(fs::remove_file(data.join("terraform.tfstate"))));
    }
}
