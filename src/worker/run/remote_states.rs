//! Learns the secrets among the outputs that a plan has read through `terraform_remote_state`.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::{Value as Json, json};
use tokio::sync::OnceCell;
use tracing::info;

use super::upstreams::Given;
use crate::{
    model::{
        digest::Digest,
        memo::Memo,
        output::{Output, Outputs},
    },
    plan::json::RemoteStateRead,
    system::{secrets, tool::session::Session},
};

/// A state that belongs to no upstream is asked once, however many units read it.
#[derive(Default)]
pub struct RemoteStates(Memo<Digest, Arc<OnceCell<Option<Outputs>>>>);

impl RemoteStates {
    /// Returns the names of the secret outputs. An output is secret unless its state says that it is not.
    pub async fn learn_secrets(
        &self,
        states: &[RemoteStateRead],
        given: &Given,
        session: &Session<'_>,
    ) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        for state in states {
            let is_stored = |(name, value): &(&String, &Json)| {
                !value.is_null()
                    && state
                        .defaults
                        .as_ref()
                        .and_then(|defaults| defaults.get(*name))
                        != Some(value)
            };
            let read: Vec<(&String, &Json)> = state.outputs.iter().filter(is_stored).collect();
            let has_all_read = |outputs: &&Outputs| {
                read.iter().all(|(name, value)| {
                    outputs
                        .get(*name)
                        .is_some_and(|output| output.value.as_ref() == Some(value))
                })
            };
            let marked = match given
                .values()
                .map(|upstream| &*upstream.values)
                .find(has_all_read)
            {
                Some(outputs) => Some(outputs.clone()),
                None if read.is_empty() => continue,
                None => self.ask(state, session).await,
            };
            let mut secret = Outputs::new();
            for (name, value) in read {
                if marked
                    .as_ref()
                    .and_then(|marked| marked.get(name))
                    .is_none_or(|output| output.sensitive)
                {
                    secret.insert(
                        name.clone(),
                        Output {
                            sensitive: true,
                            ..Output::unchanged(value.clone())
                        },
                    );
                }
            }
            secrets::learn(|scrubber| scrubber.add_outputs(&secret));
            names.extend(secret.into_keys());
        }
        names
    }

    async fn ask(&self, state: &RemoteStateRead, session: &Session<'_>) -> Option<Outputs> {
        let key = Digest::of(
            json!([state.backend, state.config, state.workspace, state.outputs]).to_string(),
        );
        let outputs = self
            .0
            .get(key, Arc::default)
            .get_or_init(|| session.outputs_of(state))
            .await
            .clone();
        if outputs.is_none() {
            info!(
                "a state on the backend `{}` cannot be read by itself, so all of its outputs are hidden",
                state.backend
            );
        }
        outputs
    }
}
