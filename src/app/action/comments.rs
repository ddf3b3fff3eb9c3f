//! `/fleetrun` in a pull request's comments. A command only starts a run that its author could start by
//! hand, so this job never sees the pull request's code, and every gate still stands.

use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;
use serde_json::{Value as Json, json};

use super::step::Step;
use crate::{
    app::Exit,
    formats::v1::markers::Topic,
    repo::config::Config,
    report::{rollout::ACCEPT, workflows, workflows::Kind},
    system::{
        github::{
            api::{Api, Error, segment},
            comment::Thread,
            event::Comment,
            merges::Pull,
        },
        terminal,
    },
};

pub async fn run(step: &Step<'_>, comment: &Comment) -> Result<Exit> {
    let words: Vec<&str> = comment.text.lines().next().unwrap_or_default().split_whitespace().collect();
    let (Some(number), ["/fleetrun", words @ ..]) = (comment.pull, words.as_slice()) else {
        return terminal::print("This comment is no command.").map(|()| Exit::Success);
    };
    let api = step.runner.api()?;
    let repository = format!("/repos/{}", api.repository);
    let access: Json =
        match api.get(&format!("{repository}/collaborators/{}/permission", segment(&comment.author))).await {
            Err(Error::NotFound(_)) => Json::Null,
            other => other?,
        };
    if access["permission"] != "admin" && access["permission"] != "write" {
        return terminal::print("The comment's author has no write access, so nothing is done.")
            .map(|()| Exit::Success);
    }
    let config = step.project.config(&*step.project.tree(None)?)?;
    let pull = api.get(&format!("{repository}/pulls/{number}")).await?;
    let done = Command { step, api: &api, config: &config, pull }.start(words).await;
    let reaction = json!({"content": if done.is_ok() { "rocket" } else { "confused" }});
    api.repeat::<Json>(
        Method::POST,
        &format!("{repository}/issues/comments/{}/reactions", comment.id),
        Some(&reaction),
    )
    .await?;
    done.map(|()| Exit::Success)
}

struct Command<'a> {
    step: &'a Step<'a>,
    api: &'a Api,
    config: &'a Config,
    pull: Pull,
}

impl Command<'_> {
    async fn start(&self, words: &[&str]) -> Result<()> {
        let (main, pull) = (self.config.github.branch.as_str(), &self.pull);
        let is_merged = pull.merged_at.is_some();
        ensure!(is_merged || pull.state == "open", "the pull request was closed without a merge");
        let plan = |filter: &[&str]| json!({"units": filter.join(" "), "pull": pull.number.to_string()});
        match (words, is_merged) {
            (["plan"], false) => self.run_again("rerun").await,
            (["retry"], false) => self.run_again("rerun-failed-jobs").await,
            (["plan", filter @ ..], false) => {
                let is_ours = pull
                    .head
                    .repo
                    .as_ref()
                    .is_some_and(|repo| repo.full_name.eq_ignore_ascii_case(&self.api.repository));
                ensure!(is_ours, "a fork's code is not run with credentials\n  fix: leave the filter out");
                self.dispatch(&pull.head.branch, plan(filter)).await
            }
            (["plan", filter @ ..], true) => self.dispatch(main, plan(filter)).await,
            (["retry"], true) => self.dispatch(main, json!({"apply": "true"})).await,
            (["accept"], true) => self.dispatch(main, json!({"accept": self.shown_id().await?})).await,
            (["accept", id], true) => self.dispatch(main, json!({"accept": id})).await,
            (["accept", ..], false) => bail!("only a merged pull request has held plans"),
            _ => bail!(
                "there is no such command\n  fix: use `/fleetrun plan [filter]`, `/fleetrun accept [id]` or `/fleetrun retry`"
            ),
        }
    }

    /// The run keeps the rights that it had, which for a fork are none.
    async fn run_again(&self, how: &str) -> Result<()> {
        let runs = format!("{}/runs?event=pull_request&head_sha={}", self.workflow(Kind::Plan), self.pull.head.sha);
        let runs: Json = self.api.get(&runs).await?;
        let run = runs["workflow_runs"][0]["id"].as_u64().context("the last commit has no run to repeat")?;
        let path = format!("/repos/{}/actions/runs/{run}/{how}", self.api.repository);
        Ok(self.api.call::<Json>(Method::POST, path, Some(&json!({}))).await.map(drop)?)
    }

    async fn dispatch(&self, branch: &str, inputs: Json) -> Result<()> {
        let request = json!({"ref": format!("refs/heads/{branch}"), "inputs": inputs});
        Ok(self
            .api
            .call::<Json>(Method::POST, format!("{}/dispatches", self.workflow(Kind::Apply)), Some(&request))
            .await
            .map(drop)?)
    }

    fn workflow(&self, kind: Kind) -> String {
        format!("/repos/{}/actions/workflows/{}.yml", self.api.repository, workflows::name(&self.config.home, kind))
    }

    /// The held plans that this pull request shows, which are the ones that its reader means.
    async fn shown_id(&self) -> Result<String> {
        let runner = self.step.runner;
        let (number, project) = (self.pull.number, runner.project());
        let shown =
            Thread { api: self.api, number, project, topic: Topic::Rollout, run: runner.run_id() }.text().await?;
        let id = shown.as_deref().and_then(|text| Some(text.split_once(ACCEPT)?.1.split_once('`')?.0));
        Ok(id.context("this pull request shows no held plan")?.to_owned())
    }
}
