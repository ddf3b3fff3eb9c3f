//! Whether a unit runs, given what became of those that it needs.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    model::{
        id::UnitId,
        outcome::{Cause, Status},
        output::Outputs,
    },
    repo::{
        affected::Change,
        fleet::unit::{Link, Need, Unit},
    },
};

/// What a finished unit means for its dependents.
#[derive(Clone, Debug)]
pub enum Upstream {
    /// Not run, so its state is as it was.
    Untouched,
    /// The outputs that it will have.
    Planned(Arc<Outputs>),
    /// The outputs that it has.
    Applied(Arc<Outputs>),
    Deferred,
    /// With the unit at the root of it.
    Stopped(UnitId),
}

pub type Upstreams = BTreeMap<UnitId, Upstream>;

/// Why a unit does not run.
pub struct Stop {
    pub status: Status,
    pub cause: Cause,
}

impl Stop {
    pub fn skipped(cause: Cause) -> Self {
        Self { status: Status::Skipped, cause }
    }

    pub fn held(cause: Cause) -> Self {
        Self { status: Status::Held, cause }
    }

    pub fn deferred(cause: Cause) -> Self {
        Self { status: Status::Deferred, cause }
    }

    pub fn upstream(&self, id: &UnitId) -> Upstream {
        match &self.cause {
            _ if self.status == Status::Deferred => Upstream::Deferred,
            Cause::InputsUnchanged | Cause::Excluded => Upstream::Untouched,
            Cause::UpstreamStopped(root) => Upstream::Stopped(root.clone()),
            _ => Upstream::Stopped(id.clone()),
        }
    }
}

/// `change` is `None` for a unit that is not selected. It still passes a failure or a wait on.
pub fn gate(unit: &Unit, change: Option<Change>, upstreams: &Upstreams, applying: bool) -> Result<(), Stop> {
    let needs = || unit.needs.iter().filter_map(|need| Some((need, upstreams.get(&need.unit)?)));
    if let Some(root) =
        needs().find_map(|(_, upstream)| if let Upstream::Stopped(root) = upstream { Some(root) } else { None })
    {
        return Err(Stop::skipped(Cause::UpstreamStopped(root.clone())));
    }
    if unit.is_excluded() {
        return Err(Stop::skipped(Cause::Excluded));
    }
    let mut inputs_change = false;
    for (need, upstream) in needs() {
        let wait = |outputs: Vec<String>| Err(Stop::deferred(Cause::WaitsFor(need.unit.clone(), outputs)));
        match upstream {
            Upstream::Deferred if applying || change.is_some() && !need.used.is_nothing() => return wait(Vec::new()),
            Upstream::Planned(outputs) if change.is_some() => {
                let changed = changed(need, outputs);
                inputs_change |= !changed.is_empty();
                let is_unavailable = |name: &String| {
                    matches!(need.link, Link::State) || outputs.get(name).is_some_and(|output| output.value.is_none())
                };
                let unavailable: Vec<String> = changed.into_iter().filter(is_unavailable).collect();
                if !unavailable.is_empty() {
                    return wait(unavailable);
                }
            }
            Upstream::Applied(outputs) => inputs_change |= !changed(need, outputs).is_empty(),
            _ => {}
        }
    }
    match change {
        Some(Change::Added | Change::Changed) => Ok(()),
        Some(Change::Downstream) if inputs_change => Ok(()),
        _ => Err(Stop::skipped(Cause::InputsUnchanged)),
    }
}

fn changed(need: &Need, outputs: &Outputs) -> Vec<String> {
    outputs
        .iter()
        .filter(|(name, output)| (output.changed || output.value.is_none()) && need.used.has(name))
        .map(|(name, _)| name.clone())
        .collect()
}
