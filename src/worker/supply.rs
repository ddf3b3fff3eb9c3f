//! Gathers the outputs that a unit consumes. Those of units that did not run are read from their states.

use std::sync::Arc;

use tokio::sync::OnceCell;

use super::{Purpose, Run};
use crate::{
    model::{
        id::UnitId,
        memo::{Memo, lock},
        outcome::Diagnostic,
        output::{Output, Outputs},
        path::RepoPath,
    },
    repo::fleet::unit::Unit,
    rollout::{
        gate::{Upstream, Upstreams},
        inputs::{self, Handed, Standing, Supplies, Supply, Unready},
    },
    system::{
        secrets,
        tool::session::{Errors, Session},
    },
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
                (_, Some(upstream)) => self.stored(upstream, self.signer(upstream, unit)).await?,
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
            let workspace = self.address(unit)?.own_workspace().map(str::to_owned);
            let shares_workspace =
                |other: &Unit| self.address(other).is_ok_and(|address| address.own_workspace() == workspace.as_deref());
            let upstreams = supplies.iter().filter_map(|(id, supply)| Some((self.job.fleet.units.get(id)?, supply)));
            let own = upstreams
                .filter(|(upstream, _)| upstream.root == *folder)
                .min_by_key(|(upstream, _)| !shares_workspace(upstream));
            let Some((upstream, supply)) = own else {
                let outputs = self.as_terragrunt_reads(unit, folder, workspace.as_deref()).await?;
                inputs::real_outputs(
                    dependency,
                    UnitId::new(folder.seen_from(&self.job.fleet.config.home)),
                    Some(&outputs),
                )?;
                continue;
            };
            inputs::real_outputs(dependency, upstream.id.clone(), Some(&supply.outputs))?;
            // Another job hands over only which outputs there are.
            let is_comparable = !self.job.handed.contains_key(&upstream.id);
            if is_comparable && !shares_workspace(upstream) {
                let seen = self.as_terragrunt_reads(unit, folder, workspace.as_deref()).await?;
                inputs::same_outputs(dependency, &upstream.id, &supply.outputs, &seen)?;
            }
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

    async fn as_terragrunt_reads(&self, needer: &Unit, folder: &RepoPath, workspace: Option<&str>) -> Read {
        let place = folder.seen_from(&self.job.fleet.config.home);
        let id = UnitId::new(format!("{place} in the workspace {}", workspace.unwrap_or("default")));
        let read = async {
            let (tools, env) = (&self.job.setup.tools, self.environment(needer, needer).await?);
            Session::of_dependency(tools, &id, folder, needer.config.tool, workspace, env).await?.outputs().await
        };
        self.states.read(&id, read).await
    }
}
