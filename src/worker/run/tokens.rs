//! Gives a unit a fresh token in place of the one that its upstream's state has.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use itertools::Itertools;

use super::{Work, upstreams::Given};
use crate::{
    model::{
        id::UnitId,
        outcome::{Diagnostic, Outcome, Stop},
        output::Outputs,
    },
    plan::json::PlanJson,
    repo::fleet::unit::Unit,
    rollout::{inputs::tokens, upstream::Upstreams},
    system::{secrets, terminal},
};

/// A token for EKS lasts 15 minutes, which must do for a plan and its apply.
const FRESH_FOR: Duration = Duration::from_secs(3 * 60);

/// By upstream, when it was last planned, and the tokens that are newer than the outputs which it gave.
#[derive(Default)]
pub struct FreshTokens(RefCell<BTreeMap<UnitId, (Instant, Outputs)>>);

impl FreshTokens {
    pub fn note_plan(&self, id: &UnitId) {
        self.0
            .borrow_mut()
            .insert(id.clone(), (Instant::now(), Outputs::new()));
    }

    fn of(&self, id: &UnitId) -> Option<Outputs> {
        let all = self.0.borrow();
        let (read_at, tokens) = all.get(id)?;
        (read_at.elapsed() < FRESH_FOR).then(|| tokens.clone())
    }
}

impl Work<'_> {
    /// For the unit's variables alone. The ledger keeps the hashes of `given`, so a new token makes no unit due.
    pub(super) async fn with_fresh_tokens(&self, unit: &Unit, given: &Given) -> Given {
        let mut fresh = given.clone();
        for (id, outputs) in &mut fresh {
            let Some(upstream) = self
                .fleet
                .units
                .get(id)
                .filter(|upstream| !tokens::has_none(upstream))
            else {
                continue;
            };
            let names = outputs
                .values
                .iter()
                .filter(|(name, output)| {
                    output.sensitive && tokens::only_signs_in(self.fleet, unit, id, name)
                })
                .map(|(name, _)| name.clone())
                .collect_vec();
            if names.is_empty() {
                continue;
            }
            let mut renewed = self.tokens_of(upstream, unit, &outputs.values).await;
            renewed.retain(|name, token| names.contains(name) && token.value.is_some());
            Arc::make_mut(&mut outputs.values).extend(renewed);
        }
        fresh
    }

    async fn tokens_of(&self, upstream: &Unit, reader: &Unit, stored: &Outputs) -> Outputs {
        if let Some(tokens) = self.tokens.of(&upstream.id) {
            return tokens;
        }
        let began = Instant::now();
        let tokens = match Box::pin(self.read_tokens(upstream, reader, stored)).await {
            Ok(tokens) => tokens,
            Err(stop) => {
                let problem = Outcome::stopped(upstream.id.clone(), stop).problem();
                terminal::note(&format!(
                    "warning: the tokens of {} cannot be renewed, so those in its state are used\n{problem}",
                    upstream.id
                ));
                Outputs::new()
            }
        };
        self.tokens
            .0
            .borrow_mut()
            .insert(upstream.id.clone(), (began, tokens.clone()));
        tokens
    }

    /// A plan without a refresh reads the data sources, and neither locks nor writes the state.
    async fn read_tokens(
        &self,
        upstream: &Unit,
        reader: &Unit,
        stored: &Outputs,
    ) -> Result<Outputs, Stop> {
        let code = self.access.open(upstream, reader).await?.planned_code();
        let names = tokens::among(stored, code.map_err(Diagnostic::of_error)?);
        if names.is_empty() {
            return Ok(Outputs::new());
        }
        let (given, variables) = self.inputs(upstream, &Upstreams::new()).await?;
        let mut session = self
            .open_to_plan(upstream, reader, &variables, &given)
            .await?
            .0;
        self.access
            .renew_tokens(upstream, &mut session, |_| true)
            .await?;
        session
            .plan(
                ["-refresh=false", "-lock=false"]
                    .map(String::from)
                    .into_iter(),
            )
            .await?;
        let plan = PlanJson::parse(&session.show().await?).map_err(Diagnostic::of_error)?;
        let (_, mut outputs) = plan.summarize(&Default::default(), &[], &Default::default());
        outputs.retain(|name, _| names.contains(name));
        secrets::learn(|scrubber| scrubber.add_outputs(&outputs));
        Ok(outputs)
    }
}
