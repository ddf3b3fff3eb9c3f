//! Gathers the outputs that a unit consumes. Those of units that did not run are read from their states.

use std::sync::Arc;

use tokio::sync::OnceCell;

use super::{Purpose, Run};
use crate::{
    fleet::unit::Unit,
    memo::{Memo, lock},
    model::{
        id::UnitId,
        outcome::Diagnostic,
        output::{Output, Outputs},
        path::RepoPath,
    },
    schedule::{
        gate::{Upstream, Upstreams},
        inputs::{self, Handed, Standing, Supplies, Supply, Unready},
    },
    secrets,
    tool::session::{Errors, Session},
};

/// Each state is read once, however many units ask.
#[derive(Default)]
pub struct States(Memo<UnitId, Arc<OnceCell<Read>>>);

type Read = Result<Arc<Outputs>, Diagnostic>;

impl States {
    async fn read(&self, id: &UnitId, read: impl Future<Output = Result<Outputs, Errors>>) -> Read {
        let explain =
            |errors: Errors| Diagnostic::new(format!("cannot read the outputs of {id}"), itertools::join(errors, "\n"));
        let cell = self.0.get(id.clone(), Arc::default);
        let learn = |outputs: &Outputs| secrets::learn(|scrubber| scrubber.add_outputs(outputs));
        cell.get_or_init(|| async { read.await.inspect(learn).map(Arc::new).map_err(explain) }).await.clone()
    }
}

impl Run<'_> {
    pub(super) async fn supplies(&self, unit: &Unit, upstreams: &Upstreams) -> Result<Supplies, Unready> {
        let mut supplies = Supplies::new();
        for need in unit.needs.iter().filter(|need| !need.used.is_nothing()) {
            if let Some(Handed { supply: Some(supply), unavailable, .. }) = self.job.handed.get(&need.unit) {
                if let Some((_, error)) = unavailable.iter().find(|(name, _)| need.used.has(name)) {
                    return Err(Unready::Fails(error.clone()));
                }
                supplies.insert(need.unit.clone(), supply.clone());
                continue;
            }
            let supply = match (upstreams.get(&need.unit), self.job.fleet.units.get(&need.unit)) {
                (Some(Upstream::Planned(outputs) | Upstream::Applied(outputs)), _) => {
                    Supply { outputs: outputs.clone(), standing: Standing::Current }
                }
                // A job has the identity of one wave, with which its units read any state that they depend on.
                (_, Some(upstream)) if upstream.wave != unit.wave && self.job.setup.credentials.is_federated() => {
                    self.stored(upstream, unit).await?
                }
                (_, Some(upstream)) => self.stored(upstream, upstream).await?,
                (_, None) => continue,
            };
            supplies.insert(need.unit.clone(), supply);
        }
        if self.job.purpose != Purpose::Change {
            self.add_what_was_handed(unit, &mut supplies);
        }
        for dependency in unit
            .code
            .terragrunt
            .iter()
            .flat_map(|settings| &settings.dependencies)
            .filter(|dependency| !dependency.outputs.is_nothing())
        {
            let Some(folder) = &dependency.folder else {
                inputs::real_outputs(dependency, unit.id.clone(), None)?;
                continue;
            };
            let own = supplies
                .iter()
                .find(|(id, _)| self.job.fleet.units.get(id).is_some_and(|upstream| upstream.root == *folder));
            let (id, outputs) = match own {
                Some((id, supply)) => (id.clone(), supply.outputs.clone()),
                None => self.foreign(unit, folder).await?,
            };
            inputs::real_outputs(dependency, id, Some(&outputs))?;
        }
        Ok(supplies)
    }

    /// The config of an earlier commit may consume outputs that its upstreams no longer have.
    fn add_what_was_handed(&self, unit: &Unit, supplies: &mut Supplies) {
        let Some(applied) = lock(&self.ledger).get(&unit.id).and_then(|record| record.applied.clone()) else { return };
        for (id, supply) in supplies {
            for (name, value) in applied.handed.get(id).into_iter().flatten() {
                Arc::make_mut(&mut supply.outputs).entry(name.clone()).or_insert_with(|| Output::open(value.clone()));
            }
            if !supply.outputs.is_empty() {
                supply.standing = Standing::Current;
            }
        }
    }

    /// After a walk, the outputs that a unit has or will have.
    pub async fn supply(&self, id: &UnitId) -> Result<Supply, Diagnostic> {
        let supply = match (self.upstream(id), self.job.fleet.units.get(id)) {
            (Upstream::Planned(outputs) | Upstream::Applied(outputs), _) => {
                Supply { outputs, standing: Standing::Current }
            }
            (_, Some(unit)) => {
                let supply = self.stored(unit, unit).await?;
                self.refresh(id, &supply.outputs)?;
                supply
            }
            (_, None) => Supply { outputs: Arc::default(), standing: Standing::Unknown },
        };
        Ok(supply)
    }

    async fn stored(&self, upstream: &Unit, signer: &Unit) -> Result<Supply, Diagnostic> {
        let record = lock(&self.ledger).get(&upstream.id).filter(|record| record.has_run()).cloned();
        let read = async {
            let mut outputs = self.open(upstream, signer).await?.outputs().await?;
            // Only the run that applied it knew its variables, and so which outputs hold secrets.
            let secret = record.iter().flat_map(|record| &record.applied).flat_map(|applied| &applied.secret);
            secret.for_each(|name| outputs.get_mut(name).into_iter().for_each(|output| output.sensitive = true));
            Ok(outputs)
        };
        let outputs = self.states.read(&upstream.id, read).await?;
        let standing = match record {
            // An empty state where there were outputs is another state, not one of nothing but nulls.
            Some(record)
                if record.is_current(upstream.fingerprint)
                    && record.applied.iter().all(|applied| {
                        (applied.seals.is_empty() && applied.withheld.is_empty()) == outputs.is_empty()
                    }) =>
            {
                Standing::Current
            }
            None if self.job.rest_is_unchanged && !outputs.is_empty() => Standing::Presumed,
            _ => Standing::Unknown,
        };
        Ok(Supply { outputs, standing })
    }

    async fn foreign(&self, needer: &Unit, folder: &RepoPath) -> Result<(UnitId, Arc<Outputs>), Unready> {
        let id = UnitId::new(folder.seen_from(&self.job.fleet.config.home));
        let outputs = self
            .states
            .read(&id, async {
                let credentials = self.sign_in(needer).await?;
                Session::open_foreign(&self.job.setup.bench, folder, needer.recipe.tool, credentials)
                    .await?
                    .outputs()
                    .await
            })
            .await?;
        Ok((id, outputs))
    }
}
