//! A git repository in a temporary folder, and fleetrun run in it with a clean environment.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use serde_json::Value as Json;
use tempfile::TempDir;

/// No upkeep, which is one more process after each commit, fetch and push, no sample hooks, and no waiting for the disk.
const GIT_CONFIG: &str = "[user]\nname = test\nemail = test@example.invalid\n[gc]\nauto = 0\n\
                          [maintenance]\nauto = false\n[receive]\nautogc = false\n[core]\nfsync = none\n\
                          [init]\ntemplateDir =\n";

pub struct Repo {
    /// Holds the repository, and beside it the states, the home and the temporary folder.
    outside: TempDir,
    pub env: BTreeMap<String, String>,
    pub binary: PathBuf,
}

pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Repo {
    pub fn empty() -> Self {
        let binary = env!("CARGO_BIN_EXE_fleetrun").into();
        let mut repo = Self {
            outside: tempfile::tempdir().unwrap(),
            env: BTreeMap::new(),
            binary,
        };
        for (name, folder) in [
            ("HOME", "home"),
            ("TMPDIR", "tmp"),
            ("FLEET_STATE", "state"),
        ] {
            fs::create_dir(repo.beside(folder)).unwrap();
            repo.set(name, repo.beside(folder).display());
        }
        repo.set("PATH", super::path());
        // The benchmark is a release build, and has to measure what users get.
        if cfg!(debug_assertions) {
            // The tools run for a tenth of a second each, and start a quarter faster so.
            repo.set("GOGC", "off");
            repo.set("GOMAXPROCS", 1);
        }
        fs::create_dir(repo.path("")).unwrap();
        fs::write(repo.beside("home/.gitconfig"), GIT_CONFIG).unwrap();
        repo.git(&["init", "--quiet", "--initial-branch", "main"]);
        repo
    }

    /// The files, committed on main.
    pub fn of(files: &[(&str, &str)]) -> Self {
        let repo = Self::empty();
        for (path, text) in files {
            repo.write(path, text);
        }
        repo.commit();
        repo
    }

    /// A folder of tests/fixtures, committed on main.
    pub fn fixture(name: &str) -> Self {
        let repo = Self::empty();
        copy_folder(&fixture(name), &repo.path(""));
        repo.commit();
        repo
    }

    /// The fixture of seven clusters, cut down to the management cluster and one in prod.
    pub fn small_fleet() -> Self {
        let repo = Self::fixture("clusters");
        for folder in [
            "clusters/nonprod",
            "clusters/prod/westeurope",
            "clusters/prod/eastus/aks-prod-03",
        ] {
            repo.remove(folder);
        }
        repo.commit();
        repo
    }

    /// The small fleet, in which the prod cluster takes a plain and a sensitive output of the management cluster.
    /// Both publish one.
    pub fn hub_and_spoke() -> Self {
        let repo = Self::small_fleet();
        let cluster = "needs: [fleet, {stage: cluster, of: \"cluster.role == 'management'\", as: mgmt}]\n    \
                   publish: [{name: 'host_{{ cluster.env }}', output: aks_host, when: cluster.role == 'management'},\n      \
                   {name: HOST, output: aks_host, when: cluster.env == 'prod', environment: fleet-prod}]\n    vars:\n      \
                   hub: \"{{ needs.mgmt.aks_host if needs.mgmt else none }}\"\n      hub_ca: \"{{ needs.mgmt.aks_ca if needs.mgmt else none }}\"";
        repo.replace("fleetrun.yaml", "needs: [fleet]\n    vars:", cluster);
        repo.replace(
            "fleetrun.yaml",
            "  - name: nonprod\n    when: cluster.env == 'nonprod'\n    environment: fleet-nonprod\n",
            "",
        );
        repo.append(
            "fleetrun.yaml",
            "    secrets: {apply: {CLOUD_TOKEN: PROD_TOKEN}}\nstatus: {columns: [kubernetes.version]}\n",
        );
        let hub = "variable \"hub\" {}\nvariable \"hub_ca\" { sensitive = true }\n\
               resource \"terraform_data\" \"peer\" {\n  input = var.hub\n  triggers_replace = var.hub_ca\n}\n";
        repo.append("terraform/stages/1-cluster/main.tf", hub);
        repo
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.env.insert(name.into(), value.to_string());
    }

    pub fn beside(&self, path: &str) -> PathBuf {
        self.outside.path().canonicalize().unwrap().join(path)
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.beside("repo").join(path)
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
    }

    pub fn script(&self, path: &str, body: &str) {
        self.write(path, format!("#!/bin/sh\n{body}\n"));
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(0o755)).unwrap();
    }

    pub fn append(&self, path: &str, text: &str) {
        self.write(path, self.read(path) + text);
    }

    #[track_caller]
    pub fn replace(&self, path: &str, old: &str, new: &str) {
        let text = self.read(path);
        assert!(text.contains(old), "{path} does not hold {old:?}");
        self.write(path, text.replace(old, new));
    }

    pub fn remove(&self, path: &str) {
        fs::remove_file(self.path(path))
            .or_else(|_| fs::remove_dir_all(self.path(path)))
            .unwrap();
    }

    pub fn link(&self, path: &str, target: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::remove_file(self.path(path)).ok();
        std::os::unix::fs::symlink(target, self.path(path)).unwrap();
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        // Given a bare name and another PATH, `Command` would fork this large process.
        let program = program.as_ref();
        let found = std::env::split_paths(&self.env["PATH"])
            .map(|folder| folder.join(program))
            .find(|file| file.is_file());
        let mut command = Command::new(found.unwrap_or_else(|| program.into()));
        command
            .current_dir(self.path(""))
            .env_clear()
            .envs(&self.env);
        command
    }

    #[track_caller]
    pub fn git(&self, arguments: &[&str]) -> String {
        Ran::from(self.command("git").args(arguments).output().unwrap())
            .exits(0)
            .stdout
            .trim()
            .to_owned()
    }

    pub fn commit(&self) -> String {
        self.git(&["add", "--all"]);
        self.git(&["commit", "--quiet", "--allow-empty", "--message", "change"]);
        self.git(&["rev-parse", "HEAD"])
    }

    pub fn fleetrun(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(&self.binary);
        command.args(arguments);
        command
    }

    /// Arguments are split at spaces.
    pub fn run(&self, line: &str) -> Ran {
        self.fleetrun(&line.split(' ').collect::<Vec<_>>())
            .output()
            .unwrap()
            .into()
    }

    /// Each unit's status.
    #[track_caller]
    pub fn statuses(&self, line: &str, code: i32) -> BTreeMap<String, String> {
        self.run(&format!("{line} --format json"))
            .exits(code)
            .field("status")
    }

    /// The units' statuses on one line, in the order of their ids.
    #[track_caller]
    pub fn status_line(&self, line: &str, code: i32) -> String {
        self.statuses(line, code)
            .into_values()
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// Makes an edit, and returns what `affected` says of it, which is the same before and after it is
    /// committed. The edit stays, as the base of the next.
    #[track_caller]
    pub fn affected_by(&self, edit: impl FnOnce()) -> Ran {
        edit();
        let uncommitted = self.run("affected --base HEAD --format json").exits(0);
        self.commit();
        let committed = self
            .run("affected --base HEAD~1 --head HEAD --format json")
            .exits(0);
        assert_eq!(uncommitted.stdout, committed.stdout);
        committed
    }

    /// The units that an edit changes, adds or removes.
    #[track_caller]
    pub fn selected_by(&self, edit: impl FnOnce()) -> Vec<String> {
        self.affected_by(edit).selected()
    }

    /// Every state, as one text.
    pub fn states(&self) -> Vec<String> {
        let is_state = |file: &PathBuf| {
            file.extension()
                .is_some_and(|extension| extension == "tfstate")
        };
        files_under(&self.beside("state"))
            .into_iter()
            .filter(is_state)
            .map(|file| fs::read_to_string(file).unwrap())
            .collect()
    }

    /// All that a run left on disk apart from the states, as one text.
    pub fn leftovers(&self) -> String {
        let files = [self.path(".fleetrun"), self.beside("tmp")]
            .into_iter()
            .filter(|folder| folder.exists())
            .flat_map(|folder| files_under(&folder));
        files
            .map(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned())
            .collect()
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(self.git(&["status", "--porcelain"]), "");
    }
}

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures")
        .join(path)
}

pub fn copy_folder(from: &Path, to: &Path) {
    for file in files_under(from) {
        let copy = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::write(copy, fs::read(&file).unwrap()).unwrap();
    }
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(folder)
        .sort_by_file_name()
        .into_iter()
        .map(Result::unwrap);
    entries
        .filter(|entry| entry.file_type().is_file())
        .map(walkdir::DirEntry::into_path)
        .collect()
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout,
            stderr,
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "\n{}", self.all());
        self
    }

    pub fn all(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    pub fn json(&self) -> Json {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}:\n{}", self.all()))
    }

    pub fn unit(&self, id: &str) -> Json {
        let found = self.json()["units"]
            .as_array()
            .unwrap()
            .iter()
            .find(|unit| unit["id"] == id)
            .cloned();
        found.unwrap_or_else(|| panic!("no unit {id} in:\n{}", self.stdout))
    }

    /// One field of every unit, by id.
    pub fn field(&self, name: &str) -> BTreeMap<String, String> {
        let text = |value: &Json| value.as_str().unwrap().to_owned();
        self.json()["units"]
            .as_array()
            .unwrap()
            .iter()
            .map(|unit| (text(&unit["id"]), text(&unit[name])))
            .collect()
    }

    /// The ids whose `change` or `status` is `value`.
    pub fn with(&self, name: &str, value: &str) -> Vec<String> {
        self.field(name)
            .into_iter()
            .filter(|(_, actual)| actual == value)
            .map(|(id, _)| id)
            .collect()
    }

    pub fn selected(&self) -> Vec<String> {
        self.field("change")
            .into_iter()
            .filter(|(_, change)| change != "downstream")
            .map(|(id, _)| id)
            .collect()
    }

    pub fn reasons(&self, id: &str) -> Vec<String> {
        serde_json::from_value(self.unit(id)["reasons"].clone()).unwrap()
    }
}
