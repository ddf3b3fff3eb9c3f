//! Runs the generated apply workflow from its file, a job at a time, with what act leaves out: approvals, each job's
//! permissions, and runs that start and cancel each other.

use serde_json::{Value as Json, json};

use super::{
    Ran,
    expressions::{as_text, fill},
    github::{BOT, Job},
    runner::KEY,
    team::{Rollout, Team},
};

/// Any other key, such as `concurrency`, would mean something that is not done here.
const JOB_KEYS: [&str; 10] = [
    "name",
    "needs",
    "if",
    "environment",
    "strategy",
    "runs-on",
    "timeout-minutes",
    "permissions",
    "outputs",
    "steps",
];

pub struct Actions<'a> {
    team: &'a Team,
    pub runs: Vec<Run<'a>>,
    /// The names of the jobs that have run, and all that they printed.
    pub ran: Vec<String>,
    pub log: String,
    pub clicks: usize,
    /// A job whose name starts so gets a runner, and then stands still.
    pub hold: Option<&'static str>,
    /// These replace the action's inputs in the jobs of waves.
    pub wave_inputs: Vec<(&'static str, String)>,
    pub variables: Json,
    /// The commit that is checked out already.
    checked_out: Option<String>,
}

pub struct Run<'a> {
    pub rollout: Rollout<'a>,
    workflow: Json,
    /// The result and outputs of each entry of `jobs` that is over.
    needs: Json,
    /// The jobs of the next entry, each with its matrix entry and environment.
    current: Vec<(Job, Json, String)>,
    outputs: Json,
    over: Vec<Job>,
    pub is_cancelled: bool,
}

impl<'a> Actions<'a> {
    pub fn of(team: &'a Team) -> Self {
        Self {
            team,
            runs: Vec::new(),
            ran: Vec::new(),
            log: String::new(),
            clicks: 0,
            hold: None,
            wave_inputs: Vec::new(),
            variables: json!({}),
            checked_out: None,
        }
    }

    /// Starts it as `actor`, and runs all that can run.
    pub fn start(&mut self, rollout: Rollout<'a>, actor: &str) {
        self.add(rollout, actor);
        self.settle();
    }

    pub fn wake_up(&mut self) {
        if !self.team.github.state().is_wake_up_off {
            self.start(self.team.start("schedule", json!({})), "editor");
        }
    }

    fn add(&mut self, mut rollout: Rollout<'a>, actor: &str) {
        let name = if rollout.event.0 == "schedule" {
            "wake-up"
        } else {
            "apply"
        };
        let text = self.team.repo.git(&[
            "show",
            &format!("{}:.github/workflows/fleetrun-{name}.yml", rollout.commit),
        ]);
        let workflow: Json = serde_yaml::from_str(&text).unwrap();
        let (event, payload) = &mut rollout.event;
        let trigger = workflow["on"]
            .get(*event)
            .unwrap_or_else(|| panic!("the workflow does not run on {event}"));
        for name in payload["inputs"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, _)| name)
        {
            assert!(
                trigger["inputs"].get(name).is_some(),
                "the workflow has no input {name}"
            );
        }
        assert!(workflow.get("concurrency").is_none());
        payload["sender"] =
            json!({"login": actor, "type": if actor == BOT { "Bot" } else { "User" }});
        self.runs.push(Run {
            rollout,
            workflow,
            needs: json!({}),
            current: Vec::new(),
            outputs: json!({}),
            over: Vec::new(),
            is_cancelled: false,
        });
    }

    pub fn settle(&mut self) {
        self.checked_out = None;
        loop {
            self.obey_requests();
            if !(0..self.runs.len()).any(|index| self.advance(index)) {
                return self.publish();
            }
        }
    }

    /// The names of the jobs that wait for reviewers.
    pub fn waiting(&self) -> Vec<&str> {
        let jobs = self
            .runs
            .iter()
            .flat_map(|run| &run.current)
            .map(|(job, ..)| job);
        jobs.filter(|job| job.status == "waiting")
            .map(|job| job.name.as_str())
            .collect()
    }

    /// One click, which releases the jobs that wait now in the oldest run.
    pub fn approve(&mut self, login: &str) {
        let run = self
            .runs
            .iter_mut()
            .find(|run| run.is_waiting())
            .expect("nothing waits");
        let started_the_run = run.rollout.event.1["sender"]["login"] == login;
        assert!(
            !(started_the_run && self.team.github.state().prevents_self_review),
            "GitHub would refuse this"
        );
        self.team.github.state().approvals.push((
            run.rollout.run,
            run.current[0].2.clone(),
            login.into(),
        ));
        for (job, ..) in &mut run.current {
            job.status = "queued";
        }
        self.clicks += 1;
        self.settle();
    }

    pub fn reject(&mut self) {
        self.runs
            .iter_mut()
            .find(|run| run.is_waiting())
            .expect("nothing waits")
            .end_jobs("waiting", "failure");
        self.settle();
    }

    /// The runner of the job that is held is gone.
    pub fn lose_runner(&mut self) {
        for run in &mut self.runs {
            run.end_jobs("in_progress", "failure");
        }
        self.settle();
    }

    pub fn release(&mut self) {
        self.hold = None;
        self.settle();
    }

    /// "Re-run failed jobs" on the newest run.
    pub fn run_failed_jobs_again(&mut self) {
        let run = self.runs.last_mut().unwrap();
        let results = run.needs.as_object().unwrap().clone();
        run.needs = results
            .into_iter()
            .take_while(|(_, job)| job["result"] != "failure")
            .collect();
        run.rollout.attempt += 1;
        self.settle();
    }

    fn obey_requests(&mut self) {
        let started = std::mem::take(&mut self.team.github.state().started);
        for (what, body) in started.iter().filter_map(|request| request.split_once(' ')) {
            if let Some(id) = what.strip_suffix("/cancel") {
                let run = self
                    .runs
                    .iter_mut()
                    .find(|run| run.rollout.run.to_string() == id)
                    .unwrap();
                assert!(
                    run.current
                        .iter()
                        .all(|(job, ..)| job.status != "in_progress"),
                    "a running job was cancelled"
                );
                run.is_cancelled = true;
                run.end_jobs("waiting", "cancelled");
            } else if what.ends_with("/dispatches") {
                self.add(
                    self.team
                        .start("workflow_dispatch", serde_json::from_str(body).unwrap()),
                    BOT,
                );
            }
        }
    }

    /// Tells the fake how the runs stand.
    fn publish(&self) {
        let mut github = self.team.github.state();
        github.waiting_runs = self
            .runs
            .iter()
            .filter(|run| run.next().is_some())
            .map(|run| run.rollout.run)
            .collect();
        let jobs = |run: &Run<'_>| {
            run.over
                .iter()
                .chain(run.current.iter().map(|(job, ..)| job))
                .cloned()
                .collect()
        };
        github.jobs = self
            .runs
            .iter()
            .map(|run| (run.rollout.run, jobs(run)))
            .collect();
    }

    /// Says whether anything moved.
    fn advance(&mut self, index: usize) -> bool {
        let run = &mut self.runs[index];
        let Some((id, spec)) = run.next() else {
            return false;
        };
        if run.current.is_empty() {
            run.expand(&id, &spec, self.team);
            return true;
        }
        let is_held = |job: &Job| self.hold.is_some_and(|start| job.name.starts_with(start));
        let can_go_on =
            |job: &Job| job.status == "queued" || job.status == "in_progress" && !is_held(job);
        if let Some(position) = run.current.iter().position(|(job, ..)| can_go_on(job)) {
            let job = &mut run.current[position].0;
            job.status = "in_progress";
            job.has_started = true;
            if !is_held(job) {
                self.execute(index, position, &spec);
            }
            return true;
        }
        if run
            .current
            .iter()
            .any(|(job, ..)| job.status != "completed")
        {
            return false;
        }
        let has = |result: &&str| {
            run.current
                .iter()
                .any(|(job, ..)| job.conclusion == Some(*result))
        };
        let result = ["failure", "cancelled", "success"].into_iter().find(has);
        run.needs[id] = json!({"result": result, "outputs": run.outputs.take()});
        run.over.extend(run.current.drain(..).map(|(job, ..)| job));
        true
    }

    fn execute(&mut self, index: usize, position: usize, spec: &Json) {
        self.publish();
        let Team { repo, github, .. } = self.team;
        let run = &mut self.runs[index];
        let mut contexts = run.contexts(spec, &run.current[position].1);
        contexts["steps"] = json!({});
        contexts["vars"] = self.variables.clone();
        contexts["runner"] = json!({"temp": repo.beside("tmp")});
        contexts["secrets"] = json!({"FLEETRUN_HANDOFF_KEY": KEY});
        let ledger = || {
            repo.git(&[
                "-C",
                "../origin.git",
                "for-each-ref",
                "refs/heads/fleetrun-ledger",
            ])
        };
        let before = ledger();
        let mut has_failed = false;
        github.state().granted = Some(spec["permissions"].clone());
        let is_checkout = |step: &&Json| as_text(&step["uses"]).starts_with("actions/checkout@");
        for step in spec["steps"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|step| !is_checkout(step))
        {
            repo.write("../outputs", "");
            let mut command = repo.command("sh");
            if let Some(script) = fill(&step["run"], &contexts).as_str() {
                repo.write("../script", script);
                command
                    .args(["-e", "../script"])
                    .env("GITHUB_OUTPUT", repo.beside("outputs"));
                command.env("RUNNER_TEMP", repo.beside("tmp"));
            } else {
                let given = step["with"].as_object().into_iter().flatten();
                let given: Vec<_> = given
                    .map(|(name, value)| (name.as_str(), as_text(&fill(value, &contexts))))
                    .collect();
                let replaced = self
                    .wave_inputs
                    .iter()
                    .filter(|_| as_text(&step["with"]["step"]).contains(r#""name": "wave""#));
                let inputs: Vec<_> = given
                    .iter()
                    .chain(replaced)
                    .map(|(name, value)| (*name, value.as_str()))
                    .collect();
                let is_there = self
                    .checked_out
                    .replace(run.rollout.commit.clone())
                    .as_ref()
                    == Some(&run.rollout.commit);
                command = if is_there {
                    run.rollout.step(&inputs)
                } else {
                    run.rollout.job(&inputs)
                };
            }
            let ran = Ran::from(command.output().unwrap());
            has_failed |= ran.code != 0;
            self.log.push_str(&ran.all());
            let outputs = repo.read("../outputs");
            let outputs: Json = outputs
                .lines()
                .filter_map(|line| line.split_once('='))
                .collect();
            contexts["steps"][as_text(&step["id"])] = json!({"outputs": outputs});
        }
        github.state().granted = None;
        let job = &mut run.current[position].0;
        assert!(
            spec["permissions"]["contents"] == "write" || ledger() == before,
            "{} wrote the ledger",
            job.name
        );
        let outputs = spec["outputs"].as_object().into_iter().flatten();
        run.outputs = outputs
            .map(|(name, template)| (name.clone(), fill(template, &contexts)))
            .collect();
        // The runner would drop it if a secret were a JSON file.
        for output in run
            .outputs
            .as_object()
            .into_iter()
            .flat_map(|outputs| outputs.values())
        {
            assert!(!as_text(output).contains(['{', '}', '[', ']']), "{output}");
        }
        job.status = "completed";
        job.conclusion = Some(if has_failed { "failure" } else { "success" });
        self.ran.push(job.name.clone());
    }
}

impl Run<'_> {
    pub fn has_failed(&self) -> bool {
        self.over
            .iter()
            .any(|job| job.conclusion == Some("failure"))
    }

    fn is_waiting(&self) -> bool {
        self.current.iter().any(|(job, ..)| job.status == "waiting")
    }

    /// The file has each job after those that it needs.
    fn next(&self) -> Option<(String, Json)> {
        let mut jobs = self.workflow["jobs"].as_object().unwrap().iter();
        jobs.find(|(id, _)| self.needs.get(id).is_none())
            .map(|(id, spec)| (id.clone(), spec.clone()))
    }

    fn contexts(&self, spec: &Json, matrix: &Json) -> Json {
        let needed = spec["needs"].as_array().into_iter().flatten().map(as_text);
        let needs: Json = needed
            .map(|id| (id.clone(), self.needs[id].clone()))
            .collect();
        let run = self.rollout.run.to_string();
        let attempt = self.rollout.attempt.to_string();
        let github = json!({"run_id": run, "run_attempt": attempt, "ref": "refs/heads/main"});
        json!({"github": github, "needs": needs, "matrix": matrix, "cancelled": self.is_cancelled})
    }

    fn expand(&mut self, id: &str, spec: &Json, team: &Team) {
        assert!(
            spec.as_object()
                .unwrap()
                .keys()
                .all(|key| JOB_KEYS.contains(&key.as_str())),
            "{spec}"
        );
        let contexts = self.contexts(spec, &Json::Null);
        if fill(&spec["if"], &contexts) == false {
            self.needs[id] = json!({"result": "skipped"});
            return;
        }
        let entries = fill(&spec["strategy"]["matrix"]["include"], &contexts);
        let entries = entries.as_array().cloned().unwrap_or(vec![Json::Null]);
        assert!((1..=256).contains(&entries.len()));
        for entry in entries {
            let contexts = self.contexts(spec, &entry);
            let name = spec.get("name").cloned().unwrap_or(id.into());
            let [name, environment] = [&name, &spec["environment"]["name"]]
                .map(|template| as_text(&fill(template, &contexts)));
            let waits = team
                .github
                .state()
                .environments
                .get(&environment)
                .is_some_and(|settings| settings.has_reviewers);
            let attempt = self.rollout.attempt;
            let status = if waits { "waiting" } else { "queued" };
            self.current.push((
                Job {
                    name,
                    attempt,
                    status,
                    conclusion: None,
                    has_started: false,
                },
                entry,
                environment,
            ));
        }
    }

    fn end_jobs(&mut self, status: &str, conclusion: &'static str) {
        let jobs = self
            .current
            .iter_mut()
            .map(|(job, ..)| job)
            .filter(|job| job.status == status);
        for job in jobs {
            job.status = "completed";
            job.conclusion = Some(conclusion);
        }
    }
}
