//! The keys of `github`.

use super::{Compiler, steps};
use crate::{
    model::text::is_word,
    repo::config::{GitHub, schema, source::At},
};

impl Compiler<'_> {
    pub(super) fn github(&mut self, raw: &schema::GitHub, at: &At) -> GitHub {
        if let Some(app) = &raw.app {
            let at = at.child("app");
            if app.key_secret.as_ref().is_some_and(|secret| !is_word(secret) || app.key_vault.is_some()) {
                let fix = "name one GitHub secret here, or remove this and set `key_vault`";
                self.problems.push(at.child("key_secret").error("the app's key cannot be taken from here", fix));
            }
            if app.key_vault.as_ref().is_some_and(|address| !address.starts_with("https://")) {
                let fix = "write it as https://VAULT.vault.azure.net/secrets/NAME";
                self.problems.push(at.child("key_vault").error("this is not the address of a secret", fix));
            }
        }
        if raw.drift.as_ref().is_some_and(|cron| cron.split_whitespace().count() != 5) {
            let fix = "write five fields, as in \"17 5 * * 1-5\"";
            self.problems.push(at.child("drift").error("this is not a cron expression", fix));
        }
        GitHub {
            action: raw.action.clone(),
            runs_on: raw.runs_on.clone().unwrap_or_else(|| "ubuntu-latest".into()),
            timeout_minutes: raw.timeout_minutes.map_or(60, Into::into),
            clusters_per_leg: raw.clusters_per_leg.map_or(10, Into::into),
            setup: steps(&raw.setup),
            branch: raw.branch.clone().unwrap_or_else(|| "main".into()),
            apply_timeout_minutes: raw.apply_timeout_minutes.map_or(360, Into::into),
            drift: raw.drift.clone(),
            commands: raw.commands,
            app: raw.app.clone(),
        }
    }
}
