//! What started the workflow.

use anyhow::{Context, Result, bail};
use serde_json::Value as Json;

use crate::{
    model::id::{CommitId, HeldId, PullNumber},
    rollout::wave::{Request, RequestKind},
};

pub enum Event {
    /// A pull request or a merge queue entry, which is planned for review.
    Plan(PlanEvent),
    /// A push, a schedule or a manual run.
    Rollout(Request),
    /// A manual run that drops these units from the ledger.
    Forget(Vec<String>),
    Comment(Comment),
}

pub enum PlanEvent {
    PullRequest { number: PullNumber, base: CommitId, head: CommitId },
    MergeGroup { base: CommitId },
}

pub struct Comment {
    pub id: u64,
    /// `None` on a plain issue.
    pub pull: Option<PullNumber>,
    pub author: String,
    pub text: String,
}

pub fn parse(name: &str, payload: &Json) -> Result<Event> {
    let commit = |pointer: &str| payload.pointer(pointer).and_then(Json::as_str).map(CommitId::new);
    let event = match name {
        "pull_request" => {
            let number = payload["pull_request"]["number"].as_u64().or(payload["number"].as_u64()).map(PullNumber);
            let tips = commit("/pull_request/base/sha").zip(commit("/pull_request/head/sha"));
            number.zip(tips).map(|(number, (base, head))| Event::Plan(PlanEvent::PullRequest { number, base, head }))
        }
        "merge_group" => commit("/merge_group/base_sha").map(|base| Event::Plan(PlanEvent::MergeGroup { base })),
        "push" => Some(Event::Rollout(Request { kind: RequestKind::Apply, ..Request::default() })),
        "schedule" => Some(Event::Rollout(Request { kind: RequestKind::Drift, ..Request::default() })),
        "workflow_dispatch" => Some(dispatch(&payload["inputs"])?),
        "issue_comment" => comment(payload).map(Event::Comment),
        "pull_request_target" => {
            bail!("pull_request_target would run a fork's Terraform with your secrets\n  fix: trigger on pull_request")
        }
        _ => bail!("the action does not handle the `{name}` event\n  fix: trigger on pull_request or push"),
    };
    event.with_context(|| format!("it is not a {name} event"))
}

fn dispatch(inputs: &Json) -> Result<Event> {
    let text = |name: &str| inputs[name].as_str().map(str::trim).filter(|text| !text.is_empty());
    // A payload spells a boolean input as text.
    let is_set = |name: &str| inputs[name] == true || inputs[name] == "true";
    let only: Vec<String> = text("units").into_iter().flat_map(str::split_whitespace).map(str::to_owned).collect();
    if is_set("forget") {
        anyhow::ensure!(!only.is_empty(), "`forget` takes the units to forget\n  fix: name them in `units`");
        return Ok(Event::Forget(only));
    }
    let accept = text("accept").map(HeldId::new);
    Ok(Event::Rollout(Request {
        kind: if is_set("apply") || accept.is_some() { RequestKind::Apply } else { RequestKind::Plan },
        only,
        allow_destroy: is_set("allow-destroy"),
        accept,
        pull: text("pull").map(str::parse).transpose().context("the input `pull` is not a number")?.map(PullNumber),
    }))
}

fn comment(payload: &Json) -> Option<Comment> {
    let (issue, comment) = (&payload["issue"], &payload["comment"]);
    Some(Comment {
        id: comment["id"].as_u64()?,
        pull: issue["number"].as_u64().map(PullNumber).filter(|_| !issue["pull_request"].is_null()),
        author: comment["user"]["login"].as_str()?.to_owned(),
        text: comment["body"].as_str().unwrap_or_default().to_owned(),
    })
}
