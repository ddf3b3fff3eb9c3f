//! Outputs on their way out of a job.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::{
    model::{id::UnitId, outcome::Outcome},
    rollout::{
        gate::Upstream,
        legs::{
            Demand,
            result::{Cipher, Export},
        },
    },
    system::secrets,
    worker::Run,
};

/// After a walk. A unit whose outputs cannot be read fails in `outcomes`.
pub async fn export(
    run: &Run<'_>,
    demands: &BTreeMap<UnitId, Demand>,
    cipher: &Cipher,
    outcomes: &mut Vec<Outcome>,
) -> Result<BTreeMap<UnitId, Export>> {
    let (mut supplies, mut exports) = (Vec::new(), BTreeMap::new());
    for (id, demand) in demands {
        let export = match run.upstream(id) {
            Upstream::Deferred => Export::Deferred,
            Upstream::Stopped(root) => Export::Stopped(root),
            Upstream::Untouched if demand.values.is_nothing() => Export::Untouched,
            _ => match run.supply(id).await {
                Ok(supply) => {
                    supplies.push((id, supply, demand));
                    continue;
                }
                Err(error) => {
                    outcomes.retain(|outcome| outcome.id != *id);
                    outcomes.push(Outcome::failed(id.clone(), error));
                    Export::Stopped(id.clone())
                }
            },
        };
        exports.insert(id.clone(), export);
    }
    // The states that were just read may have shown new secrets.
    for (id, supply, demand) in supplies {
        exports.insert(id.clone(), secrets::with(|scrubber| cipher.export(id, &supply, demand, scrubber))?);
    }
    secrets::scrub(outcomes);
    Ok(exports)
}
