//! The one comment on a pull request, found again by a marker on its first line.

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::api::{Api, Error, GRAPHQL};
use crate::{
    formats::v1::{markers, markers::Topic},
    model::id::{ProjectKey, PullNumber, RunId},
    system::http::Tries,
};

const ACTIONS_BOT: &str = "github-actions[bot]";

pub struct Thread<'a> {
    pub api: &'a Api,
    pub number: PullNumber,
    pub project: ProjectKey,
    pub topic: Topic,
    pub run: RunId,
}

pub enum Posted {
    At(Option<String>),
    /// A newer run has commented.
    Superseded,
    /// There is nothing to report, and no earlier comment to update.
    NotNeeded,
}

#[derive(Deserialize)]
struct Comment {
    id: u64,
    body: Option<String>,
    user: Option<User>,
    html_url: Option<String>,
}

#[derive(Deserialize)]
struct User {
    login: String,
}

impl Thread<'_> {
    pub async fn post(&self, markdown: &str, is_news: bool) -> Result<Posted, Error> {
        let body = json!({"body": format!("{}\n{markdown}", markers::comment(&self.project, self.topic, self.run))});
        let repository = &self.api.repository;
        let mut tries = Tries::default();
        loop {
            let written: Result<Comment, Error> = match self.ours().await? {
                Some((_, run, _)) if run > self.run => return Ok(Posted::Superseded),
                Some((id, ..)) => {
                    self.api
                        .call(Method::PATCH, &format!("/repos/{repository}/issues/comments/{id}"), Some(&body))
                        .await
                }
                None if !is_news => return Ok(Posted::NotNeeded),
                None => {
                    self.api
                        .call(
                            Method::POST,
                            &format!("/repos/{repository}/issues/{}/comments", self.number),
                            Some(&body),
                        )
                        .await
                }
            };
            match written {
                Ok(comment) => return Ok(Posted::At(comment.html_url)),
                // The comment may have been made after all, or been deleted meanwhile: look again.
                Err(Error::Unsure(said) | Error::NotFound(said)) if tries.again(&said, None).await => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// What our comment says now.
    pub async fn text(&self) -> Result<Option<String>, Error> {
        Ok(self.ours().await?.map(|(.., text)| text))
    }

    /// Finds fleetrun's comment. Anyone can write the marker, so the author is checked too.
    async fn ours(&self) -> Result<Option<(u64, RunId, String)>, Error> {
        let comments: Vec<Comment> =
            self.api.list(&format!("/repos/{}/issues/{}/comments", self.api.repository, self.number)).await?;
        let marked = |comment: &Comment| {
            let body = comment.body.clone()?;
            let run = markers::run_of_comment(&body, &self.project, self.topic)?;
            Some((comment.user.as_ref()?.login.clone(), comment.id, run, body))
        };
        let candidates: Vec<_> = comments.iter().filter_map(marked).collect();
        let by = |login: &str| {
            candidates.iter().find(|(author, ..)| author == login).map(|(_, id, run, text)| (*id, *run, text.clone()))
        };
        if candidates.is_empty() || by(ACTIONS_BOT).is_some() {
            return Ok(by(ACTIONS_BOT));
        }
        Ok(self.login().await?.and_then(|login| by(&login)))
    }

    /// The login that the token acts as. `/user` gives it for a person's token, and GraphQL gives an app's bot.
    async fn login(&self) -> Result<Option<String>, Error> {
        match self.api.call::<User>(Method::GET, "/user", None).await {
            Ok(user) => return Ok(Some(user.login)),
            Err(Error::Forbidden(_) | Error::NotFound(_)) => {}
            Err(error) => return Err(error),
        }
        match self.api.call::<Json>(Method::POST, GRAPHQL, Some(&json!({"query": "{ viewer { login } }"}))).await {
            Ok(reply) => Ok(reply["data"]["viewer"]["login"]
                .as_str()
                .map(|login| format!("{}[bot]", login.trim_end_matches("[bot]")))),
            Err(Error::Forbidden(_) | Error::NotFound(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
