//! Destroys the removed units whose states are still their own, for a laptop and for a wave's job alike.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use itertools::Itertools;

use super::past::Past;
use crate::{
    model::{
        id::UnitId,
        outcome::{Outcome, Status},
    },
    rollout::{
        ownership::Answers,
        record::Ledger,
        removal::{self, Evidence},
    },
    worker::{Job, Purpose, Run},
};

pub struct Request<'a> {
    /// Of the units in `past`, those to decide on.
    pub units: BTreeSet<&'a UnitId>,
    pub has_consent: bool,
}

/// `live` is the run that has applied the units which stay. Returns the ledger too, or `None` if `drive` declines.
pub async fn run(
    live: &Run<'_>,
    past: &Past,
    request: &Request<'_>,
    drive: &impl AsyncFn(&Run<'_>) -> Result<Option<Vec<Outcome>>>,
) -> Result<Option<(Vec<Outcome>, Ledger)>> {
    let (job, removed) = (live.job(), past.units());
    let (mut ledger, mut outcomes) = (live.ledger(), past.lost.clone());
    outcomes.retain(|outcome| request.units.contains(&outcome.id));
    // These were applied before lineages were kept, or from another checkout.
    let unknown = request
        .units
        .iter()
        .copied()
        .filter(|id| ledger.get(id).is_some_and(|record| record.state.last_seen.is_none()));
    let ask = async |run: &Run<'_>| {
        let units = run.job().selection.keys().map(|id| &run.job().fleet.units[id]).collect_vec();
        Ok(Some(Vec::from_iter(run.ask_states(&units, None).await)))
    };
    for (id, answer) in past.run(job, &ledger, &unknown.collect_vec(), &ask).await?.into_iter().flatten() {
        match answer {
            Ok(state) => {
                ledger.entry(id).or_default().state.last_seen =
                    state.filter(|state| state.has_resources || state.has_outputs)
            }
            Err(error) if request.has_consent => outcomes.push(Outcome::failed(id, error)),
            Err(_) => {}
        }
    }
    let is_open = |id: &UnitId| request.units.contains(id) && outcomes.iter().all(|outcome| outcome.id != *id);
    let none = Answers::new();
    let evidence =
        Evidence { live: job.live, removed: &removed, ledger: &ledger, template_env: job.template_env, answers: &none };
    // A job signs in as the units that it is to destroy.
    let reader = removed.iter().find(|(id, _)| is_open(id)).and_then(|(_, (fleet, unit))| {
        job.live.units.values().find(|other| job.live.wave_name(other) == fleet.wave_name(unit))
    });
    let answers = live.ask_states(&evidence.units_to_ask(is_open), reader).await;
    live.note_answers(&answers).map_err(|error| anyhow!("{error}"))?;
    let decided = removal::decide(&Evidence { answers: &answers, ..evidence }, is_open, |_| request.has_consent);
    outcomes.extend(decided.spared);
    let Some(destroyed) = destroy(job, past, &mut ledger, &decided.doomed, drive).await? else { return Ok(None) };
    Ok(Some(([outcomes, destroyed].concat(), ledger)))
}

/// Each once its dependents are gone.
async fn destroy(
    job: &Job<'_>,
    past: &Past,
    ledger: &mut Ledger,
    doomed: &[UnitId],
    drive: &impl AsyncFn(&Run<'_>) -> Result<Option<Vec<Outcome>>>,
) -> Result<Option<Vec<Outcome>>> {
    let job = Job { purpose: Purpose::Destroy, allow_destroy: true, warrants: None, ..job.clone() };
    let with_record = async |run: &Run<'_>| {
        let outcomes = drive(run).await?;
        let mut after = run.ledger();
        Ok(outcomes.map(|outcomes| outcomes.into_iter().map(|outcome| (after.remove(&outcome.id), outcome)).collect()))
    };
    let removed = past.units();
    let mut standing: BTreeSet<&UnitId> = doomed.iter().collect();
    let (mut open, mut outcomes) = (doomed.iter().collect_vec(), Vec::new());
    loop {
        let free = open.extract_if(.., |id| removal::needer(&removed, &standing, id).is_none()).collect_vec();
        if free.is_empty() {
            outcomes.extend(
                open.iter().filter_map(|id| Some(removal::waiting(id, removal::needer(&removed, &standing, id)?))),
            );
            return Ok(Some(outcomes));
        }
        let Some(done) = past.run(&job, ledger, &free, &with_record).await? else { return Ok(None) };
        for (record, outcome) in done {
            standing.retain(|id| outcome.status != Status::Destroyed || outcome.id != **id);
            ledger.extend(record.map(|record| (outcome.id.clone(), record)));
            outcomes.push(outcome);
        }
    }
}
