//! The one comment on a pull request, found again by a marker on its first line.

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::api::{Api, Error, GRAPHQL};
use crate::{
    formats::v1::markers::{self, Topic},
    model::id::{ProjectKey, PullNumber, RunId},
    system::http::{FailedTry, Tries},
};

const ACTIONS_BOT: &str = "github-actions[bot]";

pub struct Thread<'a> {
    pub api: &'a Api,
    pub number: PullNumber,
    pub project: ProjectKey,
    pub topic: Topic,
    pub run: RunId,
}

pub enum PostedComment {
    At(Option<String>),
    /// A newer run has commented.
    Superseded,
    Unchanged,
    /// There is nothing to report, and no earlier comment to update.
    NotNeeded,
}

#[derive(Deserialize)]
struct ListedComment {
    id: u64,
    body: Option<String>,
    user: Option<User>,
    html_url: Option<String>,
    updated_at: Option<String>,
}

/// fleetrun's own comment.
pub struct FoundComment {
    id: u64,
    run: RunId,
    pub body: String,
    pub updated_at: Option<String>,
}

#[derive(Deserialize)]
struct User {
    login: String,
}

impl Thread<'_> {
    /// `write` makes the comment's new text from its current text.
    pub async fn post(
        &self,
        write: impl Fn(Option<&str>) -> String,
        is_news: bool,
    ) -> Result<PostedComment, Error> {
        Tries::default()
            .run(|| self.post_once(&write, is_news))
            .await
    }

    async fn post_once(
        &self,
        write: &impl Fn(Option<&str>) -> String,
        is_news: bool,
    ) -> Result<PostedComment, FailedTry<Error>> {
        let repository = &self.api.repository;
        // Runs of a rollout take turns, and each writes what the ledger says.
        let is_of_a_rollout = matches!(self.topic, Topic::Rollout);
        let found = self.find().await.map_err(FailedTry::permanent)?;
        let old = found
            .as_ref()
            .and_then(|found| Some(found.body.split_once('\n')?.1));
        let markdown = write(old);
        let (method, path) = match &found {
            Some(_) if is_of_a_rollout && old.map(str::trim_end) == Some(markdown.trim_end()) => {
                return Ok(PostedComment::Unchanged);
            }
            Some(found) if found.run > self.run && !is_of_a_rollout => {
                return Ok(PostedComment::Superseded);
            }
            Some(found) => (
                Method::PATCH,
                format!("/repos/{repository}/issues/comments/{}", found.id),
            ),
            None if !is_news => return Ok(PostedComment::NotNeeded),
            None => (
                Method::POST,
                format!("/repos/{repository}/issues/{}/comments", self.number),
            ),
        };
        let marker = markers::comment(&self.project, self.topic, self.run);
        let body = json!({"body": format!("{marker}\n{markdown}")});
        match self
            .api
            .call::<ListedComment>(method, path, Some(&body))
            .await
        {
            Ok(comment) => Ok(PostedComment::At(comment.html_url)),
            // The comment may have been made after all, or been deleted meanwhile: look again.
            Err(error @ (Error::Unsure(_) | Error::NotFound(_))) => {
                Err(FailedTry::temporary(error))
            }
            Err(error) => Err(FailedTry::permanent(error)),
        }
    }

    /// Anyone can write the marker, so the author is checked too.
    pub async fn find(&self) -> Result<Option<FoundComment>, Error> {
        let comments: Vec<ListedComment> = self
            .api
            .list(&format!(
                "/repos/{}/issues/{}/comments",
                self.api.repository, self.number
            ))
            .await?;
        let mut candidates = Vec::new();
        for comment in comments {
            if let Some(body) = comment.body
                && let Some(run) = markers::run_of_comment(&body, &self.project, self.topic)
                && let Some(user) = comment.user
            {
                candidates.push((
                    user.login,
                    FoundComment {
                        id: comment.id,
                        run,
                        body,
                        updated_at: comment.updated_at,
                    },
                ));
            }
        }
        let login = if candidates.is_empty()
            || candidates.iter().any(|(author, _)| author == ACTIONS_BOT)
        {
            Some(ACTIONS_BOT.to_owned())
        } else {
            self.login().await?
        };
        Ok(candidates
            .into_iter()
            .find(|(author, _)| Some(author) == login.as_ref())
            .map(|(_, found)| found))
    }

    /// The login that the token acts as. `/user` gives it for a person's token, and GraphQL gives an app's bot.
    async fn login(&self) -> Result<Option<String>, Error> {
        match self.api.call::<User>(Method::GET, "/user", None).await {
            Ok(user) => return Ok(Some(user.login)),
            Err(Error::Forbidden(_) | Error::NotFound(_)) => {}
            Err(error) => return Err(error),
        }
        match self
            .api
            .call::<Json>(
                Method::POST,
                GRAPHQL,
                Some(&json!({"query": "{ viewer { login } }"})),
            )
            .await
        {
            Ok(reply) => Ok(reply["data"]["viewer"]["login"]
                .as_str()
                .map(|login| format!("{}[bot]", login.trim_end_matches("[bot]")))),
            Err(Error::Forbidden(_) | Error::NotFound(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
