//! What only a unit's state, or Terragrunt, can say. Each is asked once, however many units want to know.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock},
};

use futures_util::{StreamExt, stream};
use tokio::sync::OnceCell;
use tracing::info;

use super::{Purpose, Run};
use crate::{
    model::{
        digest::Digest,
        id::UnitId,
        memo::{Memo, lock},
        outcome::Diagnostic,
        state::StateSummary,
    },
    repo::{
        fleet::{backend, unit::Unit},
        hcl::terragrunt::Exclude,
    },
    rollout::ownership::{Addresses, Answer, Answers},
    system::tool::session::Errors,
};

#[derive(Default)]
pub struct Asked {
    states: Mutex<BTreeMap<UnitId, Arc<OnceCell<Answer>>>>,
    exclusions: Memo<UnitId, Arc<OnceCell<Result<Exclude, Errors>>>>,
    /// For each backend that had no state, the unit that began to apply on it.
    backends: Memo<Digest, UnitId>,
    addresses: OnceLock<Addresses>,
    /// The units that may exclude their dependencies.
    excluding: OnceLock<Vec<UnitId>>,
}

impl Asked {
    pub(super) fn note(&self, id: &UnitId, state: Option<StateSummary>) {
        lock(&self.states).insert(id.clone(), Arc::new(OnceCell::from(Ok(state))));
    }

    /// Another unit that got to this backend before `id`.
    pub(super) fn first_on(&self, backend: Digest, id: &UnitId) -> Option<UnitId> {
        Some(self.backends.get(backend, || id.clone())).filter(|first| first != id)
    }

    /// Its state is about to change. Whoever asks now waits for its working folder, and so for the end of the apply.
    pub(super) fn forget(&self, id: &UnitId) {
        lock(&self.states).remove(id);
    }
}

impl Run<'_> {
    /// The states of `units`. Where a job has one wave's identity, that of `reader` serves for the other waves.
    pub async fn ask_states(&self, units: &[&Unit], reader: Option<&Unit>) -> Answers {
        let ask = async |unit: &&Unit| {
            let pull = || async {
                info!("{}: asking for its state, to learn whose it is", unit.id);
                let signer = reader.map_or(*unit, |reader| self.signer(unit, reader));
                let pulled = async { self.open(unit, signer).await?.pull_state().await }.await;
                let explain = |errors| {
                    Diagnostic::new(format!("cannot read the state of {}", unit.id), itertools::join(errors, "\n"))
                };
                pulled.map(|state| state.map(|(summary, _)| summary)).map_err(explain)
            };
            let cell = lock(&self.asked.states).entry(unit.id.clone()).or_default().clone();
            (unit.id.clone(), cell.get_or_init(pull).await.clone())
        };
        stream::iter(units).map(ask).buffer_unordered(self.job.jobs).collect().await
    }

    pub(super) fn addresses(&self) -> &Addresses {
        let fleet = self.job.live;
        let address =
            |unit: &Unit| Some((unit.id.clone(), backend::identity(unit, &fleet.config, self.job.template_env)?));
        self.asked.addresses.get_or_init(|| fleet.units.values().filter_map(address).collect())
    }

    /// Whether `terragrunt run --all` would leave it out, by its own `exclude` or by that of a unit which needs it.
    pub(super) async fn is_excluded(&self, unit: &Unit) -> Result<bool, Errors> {
        let (units, is_destroying) = (&self.job.fleet.units, self.job.purpose == Purpose::Destroy);
        let may_exclude =
            |other: &&Unit| other.code.terragrunt.as_ref().is_some_and(|own| own.may_exclude_dependencies);
        let excluding = self
            .asked
            .excluding
            .get_or_init(|| units.values().filter(may_exclude).map(|unit| unit.id.clone()).collect());
        let needers =
            excluding.iter().map(|id| &units[id]).filter(|other| other.needs.iter().any(|need| need.unit == unit.id));
        let own = Some(unit).filter(|unit| unit.code.terragrunt.as_ref().is_some_and(|own| own.has_exclude));
        for other in own.into_iter().chain(needers) {
            let ask = || async { self.enter(other, self.signer(other, unit)).await?.exclusion().await };
            let exclude = self.asked.exclusions.get(other.id.clone(), Arc::default).get_or_init(ask).await.clone()?;
            if exclude.stops(if is_destroying { "destroy" } else { "apply" })
                && (other.id == unit.id || exclude.covers_dependencies)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
