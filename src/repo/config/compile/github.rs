//! The keys of `github`.

use serde_json::Value as Json;

use super::{Compiler, cron, steps};
use crate::{
    model::text::is_word,
    repo::config::{GitHub, schema, source::At},
};

impl Compiler<'_> {
    pub(super) fn github(
        &mut self,
        raw: &schema::RawGitHub,
        waves: &[schema::RawWave],
        at: &At,
    ) -> GitHub {
        if let Some(app) = &raw.app {
            self.check_app(app, &at.child("app"));
        }
        for (key, line) in [("drift", &raw.drift), ("wake_up", &raw.wake_up)] {
            if let Some(Err(cause)) = line.as_deref().map(cron::check) {
                let fix = "write minute, hour, day, month and weekday, as in \"17 5 * * 1-5\"";
                self.problems.push(
                    at.child(key)
                        .error(format!("this is not a cron expression: {cause}"), fix),
                );
            }
        }
        let runs_on = raw
            .runs_on
            .clone()
            .unwrap_or_else(|| "ubuntu-latest".into());
        let applies_on_hosted = if waves.is_empty() {
            is_hosted(&runs_on)
        } else {
            waves
                .iter()
                .any(|wave| is_hosted(wave.runs_on.as_ref().unwrap_or(&runs_on)))
        };
        for (key, minutes, is_hosted) in [
            (
                "timeout_minutes",
                raw.timeout_minutes,
                applies_on_hosted || is_hosted(&runs_on),
            ),
            (
                "apply_timeout_minutes",
                raw.apply_timeout_minutes,
                applies_on_hosted,
            ),
        ] {
            let most = if is_hosted { 360 } else { 24 * 60 };
            if minutes.is_some_and(|minutes| minutes.get() > most) {
                let what = if is_hosted {
                    "a job on GitHub's runners is killed"
                } else {
                    "a job's token expires"
                };
                let cause = format!("{what} after {most} minutes");
                self.problems
                    .push(at.child(key).error(cause, format!("write {most} or less")));
            }
        }
        let reuse_plans = match &raw.reuse_plans {
            None => "12h".to_owned(),
            Some(Json::String(text)) => text.clone(),
            Some(other) => other.to_string(),
        };
        GitHub {
            action: raw.action.clone(),
            runs_on,
            timeout_minutes: raw.timeout_minutes.map_or(60, Into::into),
            clusters_per_leg: raw.clusters_per_leg.map_or(10, Into::into),
            setup: steps(&raw.setup),
            branch: raw.branch.clone().unwrap_or_else(|| "main".into()),
            apply_timeout_minutes: raw.apply_timeout_minutes.map_or(360, Into::into),
            drift: raw.drift.clone(),
            wake_up: raw.wake_up.clone(),
            reuse_plans: self.duration(Some(&reuse_plans), &at.child("reuse_plans")),
            cache: raw.cache.unwrap_or(true),
            commands: raw.commands,
            app: raw.app.clone(),
        }
    }

    fn check_app(&mut self, app: &schema::App, at: &At) {
        if app
            .key_secret
            .as_ref()
            .is_some_and(|secret| !is_word(secret) || app.key_vault.is_some())
        {
            let fix = "name one GitHub secret here, or remove this and set `key_vault`";
            self.problems.push(
                at.child("key_secret")
                    .error("the app's key cannot be taken from here", fix),
            );
        }
        if app
            .key_vault
            .as_ref()
            .is_some_and(|address| !address.starts_with("https://"))
        {
            let fix = "write it as https://VAULT.vault.azure.net/secrets/NAME";
            self.problems.push(
                at.child("key_vault")
                    .error("this is not the address of a secret", fix),
            );
        }
    }
}

/// Whether `runs_on` names GitHub's hosted runners. Only their standard labels can be recognized.
fn is_hosted(runs_on: &Json) -> bool {
    match runs_on {
        Json::String(label) => label.split_once('-').is_some_and(|(system, version)| {
            ["ubuntu", "macos", "windows"].contains(&system)
                && (version.starts_with("latest")
                    || version.starts_with(|c: char| c.is_ascii_digit()))
        }),
        Json::Array(labels) => labels.iter().all(is_hosted),
        _ => false,
    }
}
