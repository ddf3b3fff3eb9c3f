//! `/fleetrun` in a pull request's comments. A command only starts a run that its author could start by
//! hand, so this job never sees the pull request's code, and every gate still stands.

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::Method;
use serde_json::{Value as Json, json};

use super::step::Step;
use crate::{
    app::Exit,
    formats::v1::markers::{LAST_RUN, Topic},
    model::id::HeldId,
    repo::config::Config,
    report::{
        rollout::ACCEPT,
        workflows::{self, WorkflowKind},
    },
    rollout::{
        comment_command::{self, Asked},
        ledger::TypedCommand,
        request::{RequestKind, RunRequest},
    },
    system::{
        github::{
            api::{Api, Error, segment},
            comment::Thread,
            event::{self, CommentEvent},
            merges::Pull,
            runs,
        },
        terminal,
    },
};

pub async fn run(step: &Step<'_>, comment: &CommentEvent) -> Result<Exit> {
    let line = comment.text.lines().next().unwrap_or_default();
    let (Some(number), Some(_)) = (comment.pull, comment_command::parse(line, None)) else {
        terminal::print("This comment is no command.")?;
        return Ok(Exit::Success);
    };
    let api = step.runner.api()?;
    let repository = format!("/repos/{}", api.repository);
    let access: Json = match api
        .get(&format!(
            "{repository}/collaborators/{}/permission",
            segment(&comment.author)
        ))
        .await
    {
        Err(Error::NotFound(_)) => Json::Null,
        other => other?,
    };
    if access["permission"] != "admin" && access["permission"] != "write" {
        terminal::print("The comment's author has no write access, so nothing is done.")?;
        return Ok(Exit::Success);
    }
    let config = step.project.config(&*step.project.tree(None)?)?;
    let pull: Pull = api.get(&format!("{repository}/pulls/{number}")).await?;
    let own_change = pull.merged_at.as_ref().map(|_| format!("#{number}"));
    let done = match comment_command::parse(line, own_change.as_deref())
        .context("this comment is no command")?
    {
        Ok(asked) => {
            CommentAction {
                step,
                api: &api,
                config: &config,
                pull,
                author: &comment.author,
            }
            .start(asked)
            .await
        }
        Err(cause) => Err(anyhow!(cause)),
    };
    let reaction = json!({"content": if done.is_ok() { "rocket" } else { "confused" }});
    api.repeat::<Json>(
        Method::POST,
        &format!("{repository}/issues/comments/{}/reactions", comment.id),
        Some(&reaction),
    )
    .await?;
    done.map(|()| Exit::Success)
}

struct CommentAction<'a> {
    step: &'a Step<'a>,
    api: &'a Api,
    config: &'a Config,
    pull: Pull,
    author: &'a str,
}

impl CommentAction<'_> {
    async fn start(&self, asked: Asked) -> Result<()> {
        let main = self.config.github.branch.as_str();
        let pull = &self.pull;
        let is_merged = pull.merged_at.is_some();
        ensure!(
            is_merged || pull.state == "open",
            "the pull request was closed without a merge"
        );
        let plan = |only| RunRequest {
            only,
            pull: Some(pull.number),
            ..RunRequest::default()
        };
        let apply = |accept| RunRequest {
            kind: RequestKind::Apply,
            accept,
            ..RunRequest::default()
        };
        match (asked, is_merged) {
            (Asked::Plan(only), false) if only.is_empty() => self.run_again("rerun").await,
            (Asked::Retry, false) => self.run_again("rerun-failed-jobs").await,
            (Asked::Plan(only), false) => {
                let is_ours =
                    pull.head.repo.as_ref().is_some_and(|repo| {
                        repo.full_name.eq_ignore_ascii_case(&self.api.repository)
                    });
                ensure!(
                    is_ours,
                    "a fork's code is not run with credentials\n  fix: leave the filter out"
                );
                self.dispatch(&pull.head.branch, plan(only), None).await
            }
            (Asked::Plan(only), true) => self.dispatch(main, plan(only), None).await,
            (Asked::Retry, true) => self.dispatch(main, apply(None), None).await,
            (Asked::Accept(None), true) => {
                self.dispatch(main, apply(Some(self.shown_id().await?)), None)
                    .await
            }
            (Asked::Accept(id), true) => self.dispatch(main, apply(id), None).await,
            (Asked::Accept(_), false) => bail!("only a merged pull request has held plans"),
            (Asked::Command(command), _) => {
                self.dispatch(main, RunRequest::default(), Some(&command))
                    .await
            }
        }
    }

    /// The run keeps the rights that it had, which for a fork are none.
    async fn run_again(&self, how: &str) -> Result<()> {
        let runs = format!(
            "{}/runs?event=pull_request&head_sha={}",
            self.workflow(WorkflowKind::Plan),
            self.pull.head.sha
        );
        let runs: Json = self.api.get(&runs).await?;
        let run = runs["workflow_runs"][0]["id"]
            .as_u64()
            .context("the last commit has no run to repeat")?;
        let path = format!("/repos/{}/actions/runs/{run}/{how}", self.api.repository);
        self.api
            .call::<Json>(Method::POST, path, Some(&json!({})))
            .await?;
        Ok(())
    }

    async fn dispatch(
        &self,
        branch: &str,
        request: RunRequest,
        command: Option<&TypedCommand>,
    ) -> Result<()> {
        let request = request.repeated_for(Some(self.author.to_owned()));
        runs::start(
            self.api,
            &workflows::name(&self.config.home, WorkflowKind::Apply),
            branch,
            event::inputs(&request, command)?,
        )
        .await
    }

    fn workflow(&self, kind: WorkflowKind) -> String {
        format!(
            "/repos/{}/actions/workflows/{}.yml",
            self.api.repository,
            workflows::name(&self.config.home, kind)
        )
    }

    /// The id of the held plans in this pull request's comment, as the command's author means the plans shown there.
    async fn shown_id(&self) -> Result<HeldId> {
        let runner = self.step.runner;
        let number = self.pull.number;
        let project = runner.project();
        let shown = Thread {
            api: self.api,
            number,
            project,
            topic: Topic::Rollout,
            run: runner.run_id(),
        }
        .find()
        .await?;
        let last_run = shown.as_ref().map(|found| {
            found
                .body
                .split_once(LAST_RUN)
                .map_or(&*found.body, |(_, rest)| rest)
        });
        let id = last_run.and_then(|text| Some(text.split_once(ACCEPT)?.1.split_once('`')?.0));
        id.map(HeldId::new)
            .context("this pull request shows no held plan")
    }
}
