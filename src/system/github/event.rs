//! What started the workflow.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value as Json, json};

use crate::{
    formats::v1::origin,
    model::id::{CommitId, HeldId, PullNumber},
    rollout::{
        inputs::resources::{self, Resources},
        ledger::{CommandKind, TypedCommand},
        request::{RequestKind, RunOrigin, RunRequest, Trigger},
    },
};

pub enum WorkflowEvent {
    /// A pull request or a merge queue entry, which is planned for review.
    Plan(PlanEvent),
    /// A push, a schedule or a manual run.
    Rollout(RunRequest),
    /// A manual run that drops the named units from the ledger.
    Forget(Vec<String>),
    /// A manual run that pauses, resumes, promotes or aborts, with what it is to do afterwards.
    Command(TypedCommand, RunRequest),
    Comment(CommentEvent),
}

/// Where a pull request comes from.
pub struct EventSource {
    pub branch: Option<String>,
    pub repository: Option<u64>,
}

pub enum PlanEvent {
    PullRequest {
        number: PullNumber,
        base: CommitId,
        base_branch: Option<String>,
        head: CommitId,
        source: EventSource,
    },
    MergeGroup {
        base: CommitId,
    },
}

pub struct CommentEvent {
    pub id: u64,
    /// `None` on a plain issue.
    pub pull: Option<PullNumber>,
    pub author: String,
    pub text: String,
}

pub fn parse(name: &str, payload: &Json) -> Result<WorkflowEvent> {
    let event = match name {
        "pull_request" => pull_request(payload).map(WorkflowEvent::Plan),
        "merge_group" => {
            let base = payload["merge_group"]["base_sha"]
                .as_str()
                .map(CommitId::new);
            base.map(|base| WorkflowEvent::Plan(PlanEvent::MergeGroup { base }))
        }
        "push" => {
            let origin = RunOrigin {
                trigger: Trigger::Push,
                person: sender(payload),
                earlier: None,
            };
            Some(WorkflowEvent::Rollout(RunRequest {
                kind: RequestKind::Apply,
                origin,
                ..RunRequest::default()
            }))
        }
        "schedule" => Some(WorkflowEvent::Rollout(RunRequest {
            kind: RequestKind::Drift,
            ..RunRequest::wake_up(None)
        })),
        "workflow_dispatch" => Some(dispatch(payload)?),
        "issue_comment" => comment(payload).map(WorkflowEvent::Comment),
        "pull_request_target" => {
            bail!(
                "pull_request_target would run a fork's Terraform with your secrets\n  fix: trigger on pull_request"
            )
        }
        _ => bail!(
            "the action does not handle the `{name}` event\n  fix: trigger on pull_request or push"
        ),
    };
    event.with_context(|| format!("it is not a {name} event"))
}

fn pull_request(payload: &Json) -> Option<PlanEvent> {
    let pull = &payload["pull_request"];
    let number = pull["number"].as_u64().or(payload["number"].as_u64())?;
    Some(PlanEvent::PullRequest {
        number: PullNumber(number),
        base: CommitId::new(pull["base"]["sha"].as_str()?),
        base_branch: pull["base"]["ref"].as_str().map(str::to_owned),
        head: CommitId::new(pull["head"]["sha"].as_str()?),
        source: EventSource {
            branch: pull["head"]["ref"].as_str().map(str::to_owned),
            repository: pull["head"]["repo"]["id"].as_u64(),
        },
    })
}

fn sender(payload: &Json) -> Option<String> {
    payload["sender"]["login"].as_str().map(str::to_owned)
}

/// The inputs of a manual run that `dispatch` reads as this request and this command.
pub fn inputs(request: &RunRequest, command: Option<&TypedCommand>) -> Result<Json> {
    let only = command.map_or(&request.only, |command| &command.only);
    let flag = |is_set: bool| is_set.then(|| "true".to_owned());
    let unless_empty = |text: String| if text.is_empty() { None } else { Some(text) };
    let started_by = if request.origin == RunOrigin::default() {
        None
    } else {
        Some(origin::write(&request.origin)?)
    };
    let inputs = [
        ("units", unless_empty(only.join(" "))),
        (
            "apply",
            flag(request.kind == RequestKind::Apply && request.accept.is_none()),
        ),
        ("target", unless_empty(request.resources.targets.join(" "))),
        (
            "replace",
            unless_empty(request.resources.replacements.join(" ")),
        ),
        ("accept", request.accept.as_ref().map(ToString::to_string)),
        ("allow-destroy", flag(request.allow_destroy)),
        ("pull", request.pull.map(|number| number.to_string())),
        (
            "command",
            command.map(|command| command.kind.name().to_owned()),
        ),
        ("wave", command.and_then(|command| command.wave.clone())),
        ("change", command.and_then(|command| command.change.clone())),
        ("reason", command.and_then(|command| command.reason.clone())),
        ("started-by", started_by),
    ];
    Ok(Json::Object(
        inputs
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), json!(value?))))
            .collect(),
    ))
}

fn dispatch(payload: &Json) -> Result<WorkflowEvent> {
    let inputs = &payload["inputs"];
    let text = |name: &str| {
        inputs[name]
            .as_str()
            .map(str::trim)
            .filter(|text| !text.is_empty())
    };
    // A payload spells a boolean input as text.
    let is_set = |name: &str| inputs[name] == true || inputs[name] == "true";
    let only: Vec<String> = text("units")
        .into_iter()
        .flat_map(str::split_whitespace)
        .map(str::to_owned)
        .collect();
    if is_set("forget") {
        ensure!(
            !only.is_empty(),
            "`forget` takes the units to forget\n  fix: name them in `units`"
        );
        return Ok(WorkflowEvent::Forget(only));
    }
    // Only a bot's `started-by` is believed: a person who fills that input in must not pass for another.
    let origin = if payload["sender"]["type"] == "Bot"
        && let Some(started_by) = text("started-by")
    {
        origin::read(started_by).context("cannot read the input `started-by`")?
    } else {
        RunOrigin {
            person: sender(payload),
            ..RunOrigin::default()
        }
    };
    if let Some(name) = text("command")
        && name != "none"
    {
        let kind = CommandKind::named(name).with_context(|| {
            format!("there is no command `{name}`\n  fix: use pause, resume, promote or abort")
        })?;
        let wave = text("wave").map(str::to_owned);
        let reason = text("reason").map(str::to_owned);
        let command = TypedCommand {
            kind,
            change: text("change").map(str::to_owned),
            wave,
            only,
            reason,
        };
        if let Some(input) = command.surplus() {
            bail!(
                "`{name}` cannot take a {input} like this\n  fix: leave the input `{input}` empty"
            );
        }
        if let Some(input) = command.missing() {
            bail!("`{name}` takes a {input}\n  fix: fill in the input `{input}`");
        }
        ensure!(
            kind == CommandKind::Promote || command.only.is_empty(),
            "`{name}` is for whole waves\n  fix: leave `units` empty; to stop one cluster, freeze it"
        );
        let afterwards = match kind {
            CommandKind::Pause => RunRequest::wake_up(origin.person),
            _ => RunRequest {
                kind: RequestKind::Apply,
                origin,
                ..RunRequest::default()
            },
        };
        return Ok(WorkflowEvent::Command(command, afterwards));
    }
    let accept = text("accept").map(HeldId::new);
    let resources = Resources {
        targets: resources::addresses(text("target").unwrap_or_default()),
        replacements: resources::addresses(text("replace").unwrap_or_default()),
    };
    ensure!(
        resources.is_empty() || !only.is_empty(),
        "`target` and `replace` take the units that they are for\n  fix: name them in `units`"
    );
    Ok(WorkflowEvent::Rollout(RunRequest {
        resources,
        kind: if is_set("apply") || accept.is_some() {
            RequestKind::Apply
        } else {
            RequestKind::Plan
        },
        only,
        allow_destroy: is_set("allow-destroy"),
        accept,
        pull: text("pull")
            .map(str::parse)
            .transpose()
            .context("the input `pull` is not a number")?
            .map(PullNumber),
        origin,
    }))
}

fn comment(payload: &Json) -> Option<CommentEvent> {
    let issue = &payload["issue"];
    let comment = &payload["comment"];
    Some(CommentEvent {
        id: comment["id"].as_u64()?,
        pull: if issue["pull_request"].is_null() {
            None
        } else {
            issue["number"].as_u64().map(PullNumber)
        },
        author: comment["user"]["login"].as_str()?.to_owned(),
        text: comment["body"].as_str().unwrap_or_default().to_owned(),
    })
}
