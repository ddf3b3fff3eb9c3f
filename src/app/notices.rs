//! Tells people what they asked to be told. Nothing here can fail a run, and what is not delivered waits in the ledger.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::{Value as Json, json};

use crate::{
    app::driver::recorder::Recorder,
    formats::v1::json,
    model::id::UnitId,
    repo::{config::schema::NoticeKind, fleet::Fleet},
    report,
    rollout::{
        ledger::{Event, Ledger, Notice, Recipient, Situation},
        notices::{self, SituationDetails},
    },
    system::{
        github::api::{Api, Error},
        http, secrets, terminal,
    },
};

/// How long a webhook may take. It gets one try in each run.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Messenger<'a> {
    pub head: &'a Fleet,
    pub env: &'a BTreeMap<String, String>,
    /// Only in Actions.
    pub api: Option<&'a Api>,
    pub run_url: Option<String>,
}

impl<'a> Messenger<'a> {
    pub fn on_a_laptop(head: &'a Fleet, env: &'a BTreeMap<String, String>) -> Self {
        Self {
            head,
            env,
            api: None,
            run_url: None,
        }
    }

    /// Notes how things stand, and sends all that is due.
    pub async fn tell(&self, recorder: &Recorder<'_>) {
        self.note(recorder);
        self.send(recorder).await;
    }

    /// Sends what the ledger has as unsent.
    pub async fn send(&self, recorder: &Recorder<'_>) {
        let outbox = recorder.ledger().outbox.clone();
        let delivered = self.deliver(outbox).await;
        if !delivered.is_empty() {
            warn_of(recorder.append("Note what was sent", |_| {
                Ok(vec![Event::Delivered(delivered.clone())])
            }));
        }
    }

    /// Sends nothing. A change that is noted before its first apply can be told as done after its last.
    pub fn note(&self, recorder: &Recorder<'_>) {
        let kinds = self.kinds();
        if kinds.is_empty() {
            return;
        }
        let events = |ledger: &Ledger| {
            let news = notices::news(self.head, ledger, &kinds);
            let notices: Vec<Notice> = news
                .to_tell
                .iter()
                .flat_map(|(situation, details)| self.notices(situation, details))
                .collect();
            let is_news = !news.present.iter().eq(&ledger.situations);
            Vec::from_iter(is_news.then_some(Event::Noticed(news.present, notices)))
        };
        if !events(&recorder.ledger()).is_empty() {
            warn_of(
                recorder.append("Note what people are to be told", |ledger| {
                    Ok(events(ledger))
                }),
            );
        }
    }

    /// For `command`, which changes the fleet on origin's ledger from a person's own machine.
    pub fn note_by_hand(&self, recorder: &Recorder<'_>, command: &str) {
        let situation = Situation {
            kind: NoticeKind::Laptop,
            wave: None,
            change: None,
        };
        let notices = self.notices(
            &situation,
            &report::notices::by_hand(command, &recorder.actor),
        );
        if !notices.is_empty() {
            let event = |ledger: &Ledger| {
                Event::Noticed(ledger.situations.iter().cloned().collect(), notices.clone())
            };
            warn_of(
                recorder.append("Note what people are to be told", |ledger| {
                    Ok(vec![event(ledger)])
                }),
            );
        }
    }

    /// Drift is told when a search first finds any. `is_complete` says whether every unit was looked at.
    pub fn note_drift(&self, recorder: &Recorder<'_>, drifted: &[UnitId], is_complete: bool) {
        let notices = self.of_drift(drifted);
        if !self.kinds().contains(&NoticeKind::Drift) {
            return;
        }
        warn_of(
            recorder.append("Note what people are to be told", |ledger| {
                let mut situations: BTreeSet<Situation> =
                    ledger.situations.iter().cloned().collect();
                if drifted.is_empty() && is_complete && situations.remove(&DRIFT) {
                    return Ok(vec![Event::Noticed(situations, Vec::new())]);
                }
                let is_news = !drifted.is_empty() && situations.insert(DRIFT);
                Ok(Vec::from_iter(
                    is_news.then(|| Event::Noticed(situations, notices.clone())),
                ))
            }),
        );
    }

    pub fn of_drift(&self, drifted: &[UnitId]) -> Vec<Notice> {
        self.notices(
            &DRIFT,
            &SituationDetails {
                units: drifted.to_vec(),
                ..SituationDetails::default()
            },
        )
    }

    /// Returns the notices that need no further try.
    pub async fn deliver(&self, notices: Vec<Notice>) -> Vec<Notice> {
        let mut out_of_reach = BTreeSet::new();
        let mut delivered = Vec::new();
        for notice in notices {
            if out_of_reach.contains(&notice.to) {
                continue;
            }
            let sent = match &notice.to {
                Recipient::Webhook(secret) => self.post(secret, &notice).await,
                Recipient::Comment(_) if self.api.is_none() => continue,
                Recipient::Comment(login) => self.comment(&notice, login.as_deref()).await,
            };
            match sent {
                Ok(()) => delivered.push(notice),
                Err(error) => {
                    out_of_reach.insert(notice.to);
                    warn_of(Err(error.context("a notice is not sent yet")));
                }
            }
        }
        delivered
    }

    /// With no `notify`, an edited comment would be all that says a rollout has stopped, and that tells nobody.
    fn mentions(&self) -> bool {
        self.head.config.notify.is_empty() && self.api.is_some()
    }

    fn kinds(&self) -> BTreeSet<NoticeKind> {
        if self.mentions() {
            return [NoticeKind::Failed, NoticeKind::Held].into();
        }
        self.head
            .config
            .notify
            .iter()
            .flat_map(|webhook| &webhook.events)
            .copied()
            .collect()
    }

    /// One for each recipient.
    fn notices(&self, situation: &Situation, details: &SituationDetails) -> Vec<Notice> {
        let webhooks = self
            .head
            .config
            .notify
            .iter()
            .filter(|webhook| webhook.events.contains(&situation.kind));
        let mut recipients: BTreeSet<Recipient> = webhooks
            .map(|webhook| Recipient::Webhook(webhook.url_secret.clone()))
            .collect();
        if self.mentions()
            && situation
                .change
                .as_ref()
                .is_some_and(|change| change.pull.is_some())
        {
            recipients.insert(Recipient::Comment(details.merged_by.clone()));
        }
        let text = secrets::scrubbed(report::notices::text(situation, details));
        let notice = |to| Notice {
            situation: situation.clone(),
            text: text.clone(),
            url: self.run_url.clone(),
            to,
        };
        recipients.into_iter().map(notice).collect()
    }

    async fn post(&self, secret: &str, notice: &Notice) -> Result<()> {
        if self
            .head
            .config
            .notify
            .iter()
            .all(|webhook| webhook.url_secret != secret)
        {
            return Ok(());
        }
        let address = self
            .env
            .get(secret)
            .map(|address| address.trim())
            .filter(|address| !address.is_empty());
        let address = address.with_context(|| format!("{secret} is not set here"))?;
        // The address is a secret, so this does not go through the requests that are logged.
        let request = http::client_without_redirects()?
            .post(address)
            .timeout(PATIENCE)
            .json(&json::notice(notice));
        let reply = request
            .send()
            .await
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("cannot reach {secret}"))?;
        anyhow::ensure!(
            reply.status().is_success(),
            "{secret} answered {}",
            reply.status()
        );
        Ok(())
    }

    async fn comment(&self, notice: &Notice, login: Option<&str>) -> Result<()> {
        let pull = notice
            .situation
            .change
            .as_ref()
            .and_then(|change| change.pull);
        let Some((api, pull)) = self.api.zip(pull) else {
            return Ok(());
        };
        let path = format!("/repos/{}/issues/{pull}/comments", api.repository);
        let body = json!({"body": report::notices::mention(notice, login)});
        match api.call::<Json>(Method::POST, path, Some(&body)).await {
            // A locked or deleted pull request will take no comment later either.
            Ok(_) | Err(Error::Forbidden(_) | Error::NotFound(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

const DRIFT: Situation = Situation {
    kind: NoticeKind::Drift,
    wave: None,
    change: None,
};

fn warn_of(result: Result<()>) {
    if let Err(error) = result {
        terminal::note(&format!("warning: {error:#}"));
    }
}
