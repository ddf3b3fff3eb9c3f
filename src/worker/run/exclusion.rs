//! Terragrunt's `exclude` blocks, which only Terragrunt can evaluate.

use std::sync::Arc;

use tokio::sync::OnceCell;

use super::Work;
use crate::{
    model::{id::UnitId, memo::Memo},
    repo::{
        fleet::{Fleet, unit::Unit},
        hcl::terragrunt::Exclude,
    },
    system::tool::session::Errors,
};

pub struct Exclusions {
    /// Terragrunt is asked once for each unit.
    asked: Memo<UnitId, Arc<OnceCell<Result<Exclude, Errors>>>>,
    /// The units that may exclude their dependencies too.
    covering: Vec<UnitId>,
}

impl Exclusions {
    pub fn new(fleet: &Fleet) -> Self {
        let may_cover = |unit: &&Unit| {
            unit.code
                .terragrunt
                .as_ref()
                .is_some_and(|settings| settings.may_exclude_dependencies)
        };
        Self {
            asked: Memo::default(),
            covering: fleet
                .units
                .values()
                .filter(may_cover)
                .map(|unit| unit.id.clone())
                .collect(),
        }
    }
}

impl Work<'_> {
    /// Whether `terragrunt run --all` would leave the unit out, by its own `exclude` or by that of a unit which needs it.
    pub(super) async fn is_excluded(&self, unit: &Unit) -> Result<bool, Errors> {
        let covering = self
            .exclusions
            .covering
            .iter()
            .map(|id| &self.fleet.units[id]);
        let dependents =
            covering.filter(|other| other.needs.iter().any(|need| need.unit == unit.id));
        let has_exclude = unit
            .code
            .terragrunt
            .as_ref()
            .is_some_and(|settings| settings.has_exclude);
        let itself = has_exclude.then_some(unit);
        let action = if self.is_destroying() {
            "destroy"
        } else {
            "apply"
        };
        for other in itself.into_iter().chain(dependents) {
            let ask = || async { self.access.enter(other, unit).await?.exclusion().await };
            let exclude = self
                .exclusions
                .asked
                .get(other.id.clone(), Arc::default)
                .get_or_init(ask)
                .await
                .clone()?;
            if exclude.stops(action) && (other.id == unit.id || exclude.covers_dependencies) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
