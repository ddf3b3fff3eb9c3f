//! One pull request, pushed to again and again.

use std::process::Command;

use serde_json::{Value as Json, json};

use super::{
    Ran, Repo,
    github::{GitHub, PULL},
    runner,
};

pub struct Pull {
    pub repo: Repo,
    pub github: GitHub,
    /// The event's base, which goes stale as main moves on.
    base: String,
}

impl Pull {
    /// Opens a pull request from the repository's main. Edits then go to its branch.
    pub fn open(repo: Repo) -> Self {
        let base = repo.commit();
        repo.git(&["switch", "--quiet", "--create", "topic"]);
        Self {
            repo,
            github: GitHub::start(),
            base,
        }
    }

    /// Commits the edits, and checks out GitHub's merge commit at depth 1, as actions/checkout does.
    pub fn push(&self) -> String {
        let repo = &self.repo;
        let head = repo.commit();
        let tree = repo.git(&["merge-tree", "--write-tree", "main", "topic"]);
        repo.git(&[
            "branch",
            "--force",
            "merge",
            &repo.git(&[
                "commit-tree",
                &tree,
                "-p",
                "main",
                "-p",
                "topic",
                "-m",
                "Merge",
            ]),
        ]);
        self.check_out("merge");
        let event = json!({"number": PULL, "pull_request": {"number": PULL, "base": {"ref": "main", "sha": self.base}, "head": {"ref": "topic", "sha": head}}});
        repo.write("../event.json", event.to_string());
        head
    }

    pub fn check_out(&self, branch: &str) {
        runner::check_out(&self.repo, &self.repo.path(""), branch);
    }

    pub fn step(&self, run: u64) -> Command {
        runner::step(&self.repo, &self.github, "pull_request", run)
    }

    /// One job of the generated workflow, on a checkout of its own.
    pub fn job(&self, step: &str, attempt: u64, inputs: &[(&str, &str)]) -> Ran {
        self.check_out("merge");
        let mut command = self.step(1);
        command.envs(runner::inputs(
            [("step", step)].into_iter().chain(inputs.iter().copied()),
        ));
        command
            .env("GITHUB_RUN_ATTEMPT", attempt.to_string())
            .output()
            .unwrap()
            .into()
    }

    /// The jobs of the plan workflow, one at a time, in a run for `head` of `branch`. Returns what the legs printed.
    pub fn run_the_workflow(&self, run: u64, head: String, branch: &str) -> String {
        self.github.state().runs.insert(run, head);
        self.github
            .state()
            .branches_of_runs
            .insert(run, branch.into());
        let job = |step: &str, inputs: &[(&str, &str)]| {
            self.check_out("merge");
            let mut command = self.step(run);
            let given = [("step", step), ("handoff-key", runner::KEY)]
                .into_iter()
                .chain(inputs.iter().copied());
            Ran::from(command.envs(runner::inputs(given)).output().unwrap())
        };
        job("select", &[]).exits(0);
        let outputs = self.repo.read("../outputs");
        let output = |name: &str| {
            outputs
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .unwrap()
        };
        let shared = [("base", output("base=")), ("kept", output("kept="))];
        let levels = outputs
            .lines()
            .filter_map(|line| Some(line.strip_prefix("level-")?.split_once('=')?.1));
        let legs = levels.flat_map(super::matrix_entries);
        let plan = |leg: Json| {
            job(
                "plan",
                &[shared[0], shared[1], ("leg", leg["leg"].as_str().unwrap())],
            )
            .all()
        };
        let log = legs.map(plan).collect();
        job("report", &shared);
        log
    }

    /// The single-job form.
    pub fn run(&self, run: u64) -> Ran {
        // Each run has artifacts of its own.
        self.github.state().artifacts.clear();
        self.step(run).output().unwrap().into()
    }
}
