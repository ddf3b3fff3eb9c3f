//! A repository on the fake GitHub in which pull requests are opened, merged and rolled out.

use std::{cell::Cell, collections::BTreeMap, process::Command, sync::LazyLock};

use serde_json::{Value as Json, json};

use super::{
    Ran, Repo, Snapshot,
    github::{Environment, GitHub, PullRequest},
    runner::{self, ACTION, KEY},
};

pub struct Team {
    pub repo: Repo,
    pub github: GitHub,
    /// Of pull requests and runs.
    pub last_number: Cell<u64>,
}

/// One run of a generated workflow on the main branch, a job at a time.
pub struct Rollout<'a> {
    team: &'a Team,
    pub run: u64,
    pub event: (&'static str, Json),
    pub commit: String,
    pub attempt: u64,
    /// The outputs of each `prepare` job so far.
    prepared: Vec<BTreeMap<String, String>>,
    pub inputs: Vec<(&'static str, String)>,
}

/// A root with one resource, and a second that fails while the file `broken` is beside the states.
pub const ROOT: &str = r#"terraform {
  backend "local" {}
}
variable "size" { default = 1 }
variable "zone" { default = "a" }
resource "terraform_data" "pool" {
  input = { size = var.size, zone = var.zone }
}
resource "terraform_data" "late" {
  triggers_replace = var.size
  depends_on       = [terraform_data.pool]
  provisioner "local-exec" { command = "test ! -e $FLEET_STATE/broken" }
}
"#;

impl Team {
    /// Two stacks of `ROOT`, in the waves dev and prod, applied.
    pub fn with_two_waves() -> Self {
        static RECORDED: LazyLock<Snapshot> =
            LazyLock::new(|| Snapshot::of(&Team::record_two_waves().repo));
        Self::copy_of(&RECORDED)
    }

    fn record_two_waves() -> Self {
        let config = "version: 1\ntool: terraform\nstacks: [{path: '{env}', backend: {path: '{{ env.FLEET_STATE }}/{{ stack.env }}.tfstate'}}]\n\
                      waves:\n  - {name: dev, when: stack.env == 'dev'}\n  - {name: prod, environment: prod}\n";
        Self::adopt(
            Repo::of(&[
                ("fleetrun.yaml", config),
                ("dev/main.tf", ROOT),
                ("prod/main.tf", ROOT),
            ]),
            "",
        )
        .recorded()
    }

    /// Applies the repository from a laptop, and puts it on GitHub with its workflows. `more` goes under `github`.
    pub fn adopt(repo: Repo, more: &str) -> Self {
        repo.append(
            "fleetrun.yaml",
            &format!("github:\n  action: {ACTION}\n{more}"),
        );
        repo.run("apply --yes").exits(0);
        repo.remove(".fleetrun");
        repo.run("workflows").exits(0);
        repo.commit();
        Self::on_github(repo)
    }

    /// Pushes the repository, with all its branches, to a new GitHub.
    pub fn on_github(repo: Repo) -> Self {
        repo.git(&["clone", "--quiet", "--bare", ".", "../origin.git"]);
        repo.git(&[
            "remote",
            "add",
            "origin",
            &repo.beside("origin.git").to_string_lossy(),
        ]);
        Self::with_new_github(repo)
    }

    /// From the snapshot of a team that was just `recorded`.
    pub fn copy_of(recorded: &Snapshot) -> Self {
        let repo = recorded.copy();
        repo.git(&[
            "remote",
            "set-url",
            "origin",
            &repo.beside("origin.git").to_string_lossy(),
        ]);
        Self {
            last_number: Cell::new(1),
            ..Self::with_new_github(repo)
        }
    }

    fn with_new_github(repo: Repo) -> Self {
        let github = GitHub::start();
        let names = [
            "prod",
            "fleet-stage0",
            "fleet-mgmt",
            "fleet-nonprod",
            "fleet-prod",
        ];
        github
            .state()
            .environments
            .extend(names.map(|name| (name.to_owned(), Environment::default())));
        Self {
            repo,
            github,
            last_number: Cell::new(0),
        }
    }

    /// After a first run, which finds no ledger and records every unit.
    pub fn recorded(self) -> Self {
        self.push_run().in_one_job().exits(0);
        self
    }

    pub fn next_number(&self) -> u64 {
        self.last_number.replace(self.last_number.get() + 1) + 1
    }

    /// Opens a pull request with an edit, and leaves its merge commit checked out and its event written.
    pub fn open(&self, edit: impl FnOnce(&Repo)) -> u64 {
        let repo = &self.repo;
        let number = self.next_number();
        let base = repo.git(&["rev-parse", "main"]);
        let branch = format!("topic-{number}");
        repo.git(&["switch", "--quiet", "--create", &branch, "main"]);
        edit(repo);
        let head = repo.commit();
        repo.git(&["switch", "--quiet", "--force-create", "merge", "main"]);
        repo.git(&["merge", "--quiet", "--no-ff", "--no-edit", &branch]);
        let event = json!({"number": number, "pull_request": {"number": number, "base": {"ref": "main", "sha": base}, "head": {"ref": branch, "sha": head}}});
        repo.write("../event.json", event.to_string());
        let mut state = self.github.state();
        state.runs.insert(number, head.clone());
        state.pulls.insert(
            number,
            PullRequest {
                head,
                ..PullRequest::default()
            },
        );
        number
    }

    /// Opens a pull request, and plans it in one job.
    #[track_caller]
    pub fn propose(&self, edit: impl FnOnce(&Repo)) -> u64 {
        let number = self.open(edit);
        self.plan(number).exits(0);
        number
    }

    pub fn plan(&self, number: u64) -> Ran {
        self.plan_again(number, 1)
    }

    pub fn plan_again(&self, number: u64, attempt: u64) -> Ran {
        self.repo
            .git(&["push", "--quiet", "--force", "origin", "merge"]);
        runner::check_out(&self.repo, &self.repo.beside("origin.git"), "merge");
        let mut step = runner::step(&self.repo, &self.github, "pull_request", number);
        step.env("INPUT_HANDOFF-KEY", KEY)
            .env("GITHUB_RUN_ATTEMPT", attempt.to_string())
            .output()
            .unwrap()
            .into()
    }

    /// One job of the generated plan workflow, for the pull request whose event is written.
    pub fn plan_job(&self, number: u64, inputs: &[(&str, &str)]) -> Ran {
        runner::check_out(&self.repo, &self.repo.path(""), "merge");
        let mut step = runner::step(&self.repo, &self.github, "pull_request", number);
        step.envs(runner::inputs(inputs.iter().copied()));
        step.env("INPUT_HANDOFF-KEY", KEY).output().unwrap().into()
    }

    /// Squashes it onto main. Returns the run that this starts.
    pub fn merge(&self, number: u64) -> Rollout<'_> {
        let run = self.push(|repo| {
            drop(repo.git(&["merge", "--quiet", "--squash", &format!("topic-{number}")]))
        });
        self.note_merge(number, [run.commit.as_str()]);
        run
    }

    pub fn note_merge<'a>(&self, number: u64, commits: impl IntoIterator<Item = &'a str>) {
        let mut state = self.github.state();
        let now = state.now();
        let pull = state.pulls.get_mut(&number).unwrap();
        pull.merged_at = Some(now);
        pull.commits = commits.into_iter().map(Into::into).collect();
    }

    #[track_caller]
    pub fn land(&self, edit: impl FnOnce(&Repo)) -> Rollout<'_> {
        self.merge(self.propose(edit))
    }

    /// Straight to main.
    pub fn push(&self, edit: impl FnOnce(&Repo)) -> Rollout<'_> {
        self.repo.git(&["switch", "--quiet", "main"]);
        edit(&self.repo);
        self.repo.commit();
        self.repo
            .git(&["push", "--quiet", "--force", "origin", "main"]);
        self.push_run()
    }

    pub fn push_run(&self) -> Rollout<'_> {
        self.start("push", json!({"ref": "refs/heads/main"}))
    }

    pub fn dispatch(&self, inputs: Json) -> Rollout<'_> {
        self.start(
            "workflow_dispatch",
            json!({"ref": "refs/heads/main", "inputs": inputs}),
        )
    }

    pub fn start(&self, event: &'static str, payload: Json) -> Rollout<'_> {
        let run = self.next_number();
        let commit = self.repo.git(&["rev-parse", "main"]);
        Rollout {
            team: self,
            run,
            event: (event, payload),
            commit,
            attempt: 1,
            prepared: Vec::new(),
            inputs: Vec::new(),
        }
    }

    /// Each unit's status, by the ledger on the branch.
    #[track_caller]
    pub fn status(&self) -> Vec<String> {
        self.repo.git(&["switch", "--quiet", "main"]);
        self.repo
            .statuses("status --remote", 0)
            .into_iter()
            .map(|(id, status)| format!("{id} {status}"))
            .collect()
    }

    /// Every version of every file on the ledger's branch.
    pub fn ledger_history(&self) -> String {
        self.repo
            .git(&["-C", "../origin.git", "log", "--patch", "fleetrun-ledger"])
    }

    /// A unit's record is named as if all lay in `units/` itself.
    pub fn ledger_file(&self, name: &str) -> String {
        let files = self.repo.git(&[
            "-C",
            "../origin.git",
            "ls-tree",
            "-r",
            "--name-only",
            "fleetrun-ledger",
        ]);
        let record = |file: &&str| {
            name.strip_prefix("units")
                .is_some_and(|end| file.starts_with("units/") && file.ends_with(end))
        };
        let name = files.lines().find(record).unwrap_or(name);
        self.repo.git(&[
            "-C",
            "../origin.git",
            "show",
            &format!("fleetrun-ledger:{name}"),
        ])
    }

    /// The `input` of the first resource of that name in a state, or null.
    pub fn input(&self, state: &str, resource: &str) -> Json {
        let state: Json =
            serde_json::from_str(&self.repo.read(&format!("../state/{state}.tfstate"))).unwrap();
        let found = state["resources"]
            .as_array()
            .unwrap()
            .iter()
            .find(|entry| entry["name"] == resource);
        found.map_or(Json::Null, |found| {
            found["instances"][0]["attributes"]["input"]["value"].clone()
        })
    }
}

impl Rollout<'_> {
    pub fn write_event(&self) {
        self.team
            .repo
            .write("../event.json", self.event.1.to_string());
    }

    pub fn job(&self, inputs: &[(&str, &str)]) -> Command {
        let repo = &self.team.repo;
        repo.git(&[
            "-C",
            "../origin.git",
            "branch",
            "--force",
            "checked-out",
            &self.commit,
        ]);
        runner::check_out(repo, &repo.beside("origin.git"), "checked-out");
        self.step(inputs)
    }

    /// In the checkout that the last job left.
    pub fn step(&self, inputs: &[(&str, &str)]) -> Command {
        let Team { repo, github, .. } = self.team;
        self.write_event();
        let mut command = runner::step(repo, github, self.event.0, self.run);
        let given = self
            .inputs
            .iter()
            .map(|(name, value)| (*name, value.as_str()))
            .chain(inputs.iter().copied());
        command
            .env("GITHUB_RUN_ATTEMPT", self.attempt.to_string())
            .env("GITHUB_SHA", &self.commit)
            .env("INPUT_HANDOFF-KEY", KEY);
        command.envs(runner::inputs(given));
        command
    }

    pub fn in_one_job(&self) -> Ran {
        self.job(&[]).output().unwrap().into()
    }

    /// The job before wave `number`, counted from 1.
    pub fn prepare(&mut self, number: usize) -> Ran {
        self.prepared.truncate(number - 1);
        let step = if self.event.0 == "schedule" {
            "drift"
        } else {
            "prepare"
        };
        let ran = self
            .job(&[
                ("step", step),
                ("wave", &number.to_string()),
                ("state", self.output("state")),
            ])
            .output()
            .unwrap();
        let outputs = self.team.repo.read("../outputs");
        self.prepared.push(
            outputs
                .lines()
                .filter_map(|line| line.split_once('='))
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        );
        ran.into()
    }

    /// Of the last `prepare` job.
    pub fn output(&self, name: &str) -> &str {
        self.prepared
            .last()
            .and_then(|outputs| outputs.get(name))
            .map_or("", String::as_str)
    }

    /// The first job of a wave.
    pub fn wave(&self, number: usize) -> Command {
        self.job(&[
            ("step", "wave"),
            ("state", &self.prepared[number - 1]["state"]),
            ("job", "1/1"),
        ])
    }

    /// Runs the jobs from `prepare` number `first` on, as the workflow does. Returns the last, with the output of all.
    pub fn from(&mut self, first: usize) -> Ran {
        let mut log = String::new();
        for number in first.. {
            let ran = self.prepare(number);
            if self.output("state").is_empty() {
                return Ran {
                    stderr: log + &ran.stderr,
                    ..ran
                };
            }
            log += &ran.exits(0).all();
            if !self.output("phase").is_empty() {
                log += &Ran::from(self.wave(number).output().unwrap()).all();
            }
        }
        unreachable!()
    }
}
